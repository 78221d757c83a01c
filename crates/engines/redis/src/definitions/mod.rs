//! The definitions, under the names that KubeBlocks' add-ons use. The folder `rendered` has them as YAML.

mod cluster;
mod common;
mod sentinel;
mod server;
mod topologies;

use ashlar_api::{
    ComponentVersion,
    parameters::{FileFormat, ParametersDefinition, ParametersDefinitionSpec},
};
use ashlar_engine_kit::{
    PodDefinitions, Revision, SharedDefinitions,
    definitions::{Releases, component_version, minor_versions, patch_releases},
    parameters::{file_format, parameters_definition},
};

use crate::{
    backup,
    versions::{Product, REDIS, Series, VALKEY},
};

pub fn for_pods(product: &Product, revision: Revision) -> PodDefinitions {
    let mut all = PodDefinitions::default();
    all.templates.push(server::template(product, revision));
    for series in product.series {
        all.components.push(server::definition(product, series, revision));
        all.components.push(sentinel::definition(product, series, revision));
    }
    if product.has_cluster_mode {
        all.templates.push(cluster::template(revision));
        all.components.extend(product.series.iter().map(|series| cluster::definition(product, series, revision)));
    }
    all
}

pub fn shared_by_redis(_: &[Revision]) -> SharedDefinitions {
    let of_servers = parameters(&REDIS, REDIS.name, &server::config_name(&REDIS));
    let of_shards = parameters(&REDIS, cluster::NAME, cluster::CONFIG);
    SharedDefinitions {
        clusters: vec![topologies::redis()],
        shardings: vec![cluster::sharding_definition()],
        versions: [REDIS.name, &sentinel::name(&REDIS), cluster::NAME].map(|name| versions(&REDIS, name)).into(),
        parameters: [of_servers, of_shards].into_iter().flatten().collect(),
        backups: vec![backup::REDIS, backup::REDIS_CLUSTER],
    }
}

pub fn shared_by_valkey(revisions: &[Revision]) -> SharedDefinitions {
    SharedDefinitions {
        clusters: vec![topologies::valkey(revisions)],
        shardings: Vec::new(),
        versions: [VALKEY.name, &sentinel::name(&VALKEY)].map(|name| versions(&VALKEY, name)).into(),
        parameters: parameters(&VALKEY, VALKEY.name, &server::config_name(&VALKEY)),
        backups: vec![backup::VALKEY],
    }
}

/// A definition's name without its revision. As a pattern, it matches every revision.
fn base_name(container: &str, series: &Series) -> String {
    format!("{container}-{}", series.major)
}

fn versions(product: &Product, container: &str) -> ComponentVersion {
    let releases = |series: &Series| Releases {
        definitions: base_name(container, series),
        images: series.versions.iter().map(|&version| (version, product.image(version))).collect(),
        rules: vec![patch_releases(minor_versions(series.versions), product.image("${1}"))],
    };
    component_version(container, product.series.iter().map(releases))
}

fn parameters(product: &Product, container: &str, config: &str) -> Vec<ParametersDefinition> {
    let definition = |series| {
        let base = base_name(container, series);
        let file = ParametersDefinitionSpec {
            component_def: base.clone(),
            template_name: config.into(),
            file_name: format!("{}.conf", product.name),
            file_format_config: Some(file_format(FileFormat::Redis)),
            // This overrides the template, where a change would restart the pods.
            default_values: [("maxmemory-policy".into(), "noeviction".into())].into(),
            ..Default::default()
        };
        let name = (product.definition_name)(Revision::FIRST, &base);
        parameters_definition(&name, include_str!("../../parameters.tsv"), &base_name(product.name, series), file)
    };
    product.series.iter().map(definition).collect()
}
