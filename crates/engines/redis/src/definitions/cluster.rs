//! The shards of a Redis Cluster.

use ashlar_api::{
    Action, AgentRevision, CombinedOption, ComponentDefinition, ComponentDefinitionSpec, ComponentVar, FlattenFormat,
    MultipleOption, MultipleStrategy, Referent, ShardDefinition, ShardingAccount, ShardingAction, ShardingActions,
    ShardingDefinition, ShardingDefinitionSpec, ShardingTls, ShardsLimit, UpdateStrategy, Var,
};
use ashlar_engine_kit::{
    OperationName, Revision,
    definitions::{REQUIRED, config_template, driver_action, mount, primary_and_secondary, reloadable_config, var},
};
use k8s_openapi::api::core::v1::ConfigMap;

use super::common::{
    self, ACCOUNT, Advertised, CONFIG_VOLUME, PORT, Purpose, advertised_port, host_port, optional_own, renamed_port,
    role_actions,
};
use crate::versions::{Product, Series};

/// The name of the ShardingDefinition, of the container, of its client port and of the driver.
pub const NAME: &str = "redis-cluster";
pub const CONFIG: &str = "redis-cluster-config";
const TEMPLATE: &str = "redis-cluster-config-template";
/// The prefix of the ComponentDefinitions' names.
const DEFINITIONS: &str = "redis-cluster-";
const BUS: &str = "cluster-bus";
const BUS_PORT: i32 = 16379;
const ADVERTISED: Advertised = Advertised("redis");
const ADVERTISED_BUS: &str = "advertised-bus";

pub fn template(revision: Revision) -> ConfigMap {
    config_template(&revision.name(TEMPLATE), &[("redis.conf", include_str!("../../templates/cluster.conf"))])
}

pub fn definition(product: &Product, series: &Series, revision: Revision) -> ComponentDefinition {
    let ports = [renamed_port(&ADVERTISED.node_port(), NAME, PORT), renamed_port(ADVERTISED_BUS, BUS, BUS_PORT)];
    let spec = ComponentDefinitionSpec {
        description: "One shard of a Redis Cluster.".into(),
        agent_revisions: vec![AgentRevision {
            revision: 1,
            protections: "ACL users that are kept, the repair of passwords and overridden settings, the checks that \
                keep a replica without data from leading, the repair of damaged files, and the check that the data \
                fits a smaller limit or fewer shards"
                .into(),
        }],
        service_kind: NAME.into(),
        configs: vec![reloadable_config(CONFIG, &revision.name(TEMPLATE), CONFIG_VOLUME)],
        services: ADVERTISED.services(&ports),
        vars: [vars(), common::vars(NAME, &ADVERTISED)].concat(),
        clients: Some(common::clients("")),
        roles: primary_and_secondary(),
        lifecycle_actions: Some(role_actions()),
        ..common::spec(product, series, NAME, &[(NAME, PORT), (BUS, BUS_PORT)], mount(CONFIG_VOLUME, "/etc/conf"))
    };
    common::definition(product, series, revision, Purpose::Data, spec)
}

fn vars() -> Vec<Var> {
    let format = FlattenFormat { delimiter: Some(";".into()), key_value_delimiter: Some("@".into()) };
    let combined = MultipleOption {
        strategy: MultipleStrategy::Combined,
        combined_option: Some(CombinedOption { flatten_format: Some(format), ..Default::default() }),
        require_all_component_objects: false,
    };
    let shards = |option| Referent {
        comp_def: DEFINITIONS.into(),
        multiple_cluster_object_option: Some(option),
        ..Default::default()
    };
    // Slots that no listed pod serves are assigned again, so the list of pods must never leave out a shard.
    let all_shards = shards(MultipleOption { require_all_component_objects: true, ..combined.clone() });
    let any_shards = Referent { optional: true, ..shards(combined) };
    vec![
        var(
            "ALL_SHARDS_POD_FQDN_LIST",
            ComponentVar { referent: all_shards, pod_fqdns: REQUIRED, ..Default::default() },
        ),
        var("ALL_SHARDS_HOST_NETWORK_PORT", host_port(any_shards, NAME, NAME)),
        var("REDIS_HOST_NETWORK_BUS_PORT", host_port(optional_own(""), NAME, BUS)),
        var("ADVERTISED_BUS_PORTS", advertised_port(&ADVERTISED.node_port(), ADVERTISED_BUS)),
        var("LB_ADVERTISED_BUS_PORTS", advertised_port(&ADVERTISED.load_balancer(), ADVERTISED_BUS)),
    ]
}

pub fn sharding_definition() -> ShardingDefinition {
    // Each call moves slots for a few seconds. A timeout would only cut one short in the middle of a slot.
    let reshard = |operation| ShardingAction {
        action: Action { timeout_seconds: Some(-1), ..driver_action(operation) },
        target_shard_selector: None,
    };
    let spec = ShardingDefinitionSpec {
        template: ShardDefinition { comp_def: DEFINITIONS.into() },
        shards_limit: Some(ShardsLimit { min_shards: 3, max_shards: 64 }),
        provision_strategy: Some(UpdateStrategy::Parallel),
        update_strategy: Some(UpdateStrategy::Parallel),
        system_accounts: vec![ShardingAccount { name: ACCOUNT.into(), shared: true }],
        tls: Some(ShardingTls { shared: true }),
        lifecycle_actions: Some(ShardingActions {
            shard_add: Some(reshard(OperationName::AddShard)),
            shard_remove: Some(reshard(OperationName::RemoveShard)),
            ..Default::default()
        }),
    };
    ShardingDefinition::new(NAME, spec)
}
