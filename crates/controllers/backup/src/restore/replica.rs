//! Restores single replicas: an OpsRequest can ask that new or rebuilt pods start from a Backup.

use ashlar_api::{
    Cluster, InstanceSet, Wait,
    keys::{annotation, label},
    operations::{OpsPhase, OpsRequest, OpsType},
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::backup::env;
use ashlar_runtime::Context;
use ashlar_shared::{index, lookup, pods::literal, restore_request::RestoreRequest};

use super::Source;
use crate::{definitions, step::Stop};

/// The backups that an OpsRequest names for new pods, by component name.
fn requested_restores(request: &OpsRequest) -> Vec<(&str, RestoreRequest)> {
    let rebuilds = request.spec.rebuild_from.iter().filter(|rebuild| !rebuild.backup_name.is_empty()).map(|rebuild| {
        let name = rebuild.backup_name.clone();
        let target = rebuild.source_backup_target_name.clone();
        let env = rebuild.restore_env.clone();
        (rebuild.component_name.as_str(), RestoreRequest { name, target, env, ..Default::default() })
    });
    let scalings = request.spec.horizontal_scaling.iter().filter_map(|scaling| {
        let from = scaling.scale_out.as_ref()?.from_backup.clone()?;
        let resolved = RestoreRequest {
            namespace: from.namespace,
            name: from.name,
            time: from.restore_point_in_time,
            env: from.restore_env,
            ..Default::default()
        };
        Some((scaling.component_name.as_str(), resolved))
    });
    match request.spec.r#type {
        OpsType::RebuildInstance => rebuilds.collect(),
        OpsType::HorizontalScaling => scalings.collect(),
        _ => Vec::new(),
    }
}

fn resolve(ctx: &Context, set: &InstanceSet, mut requested: RestoreRequest) -> Result<RestoreRequest, Stop> {
    let source = Source::find(ctx, set.namespace(), &requested.namespace, &requested.name, &requested.time)?;
    let target =
        source.top.target(if requested.target.is_empty() { set.label(label::COMPONENT) } else { &requested.target })?;
    requested.env.push(literal(env::AS_REPLICA, "true"));
    let mut resolved = source.request_for(target, &requested);
    resolved.pods.truncate(1);
    let backup = source.top.backup;
    let cluster = set.annotation(annotation::CLUSTER_UID);
    let is_foreign =
        cluster != Some(backup.label(label::BACKUP_CLUSTER_UID)) || lookup::name_of(backup) != lookup::name_of(set);
    let fault = if resolved.volumes.is_empty() {
        "its method does not restore onto volumes"
    } else if is_foreign && definitions::is_built_in(source.top.set) {
        "it is of another database, whose data could not follow this one"
    } else {
        return Ok(resolved);
    };
    Err(Stop::Fail(backup.key().invalid(fault).with_remedy("Name another backup, or none.")))
}

/// Checks, before an OpsRequest changes anything, that the Backups it names can be restored onto its replicas.
pub fn check_replica_restores(ctx: &Context, request: &OpsRequest, cluster: &Cluster) -> Result<(), Wait> {
    for (component, requested) in requested_restores(request) {
        for set in ctx
            .list::<InstanceSet>(&lookup::scope(cluster))
            .into_iter()
            .filter(|set| lookup::name_of(*set) == component)
        {
            resolve(ctx, set, requested.clone()).map_err(Stop::into_wait)?;
        }
    }
    Ok(())
}

/// The restore that a running OpsRequest asks for on the new PVCs of `pod`, if any.
pub fn replica_restore_request(ctx: &Context, set: &InstanceSet, pod: &str) -> Result<Option<RestoreRequest>, Wait> {
    let requests = ctx.list::<OpsRequest>(&index::cluster(set.namespace(), set.label(label::INSTANCE)));
    let is_about_pod = |request: &&OpsRequest| {
        let mut details = request
            .status
            .iter()
            .flat_map(|status| status.components.values())
            .flat_map(|progress| &progress.progress_details);
        matches!(request.phase(), OpsPhase::Creating | OpsPhase::Running)
            && details.any(|detail| detail.object_key.strip_prefix("Pod/") == Some(pod))
    };
    let requested = requests
        .into_iter()
        .filter(is_about_pod)
        .flat_map(requested_restores)
        .find(|(component, _)| *component == lookup::name_of(set));
    requested.map(|(_, requested)| resolve(ctx, set, requested).map_err(Stop::into_wait)).transpose()
}
