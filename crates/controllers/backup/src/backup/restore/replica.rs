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

use crate::backup::{Stop, definitions, restore::Source};

/// The backup that a request gives the new pods of a member, by the member's name.
fn wishes(request: &OpsRequest) -> Vec<(&str, RestoreRequest)> {
    let rebuilds = request.spec.rebuild_from.iter().filter(|it| !it.backup_name.is_empty()).map(|it| {
        let name = it.backup_name.clone();
        let target = it.source_backup_target_name.clone();
        let env = it.restore_env.clone();
        (it.component_name.as_str(), RestoreRequest { name, target, env, ..Default::default() })
    });
    let scalings = request.spec.horizontal_scaling.iter().filter_map(|it| {
        let from = it.scale_out.as_ref()?.from_backup.clone()?;
        let order = RestoreRequest {
            namespace: from.namespace,
            name: from.name,
            time: from.restore_point_in_time,
            env: from.restore_env,
            ..Default::default()
        };
        Some((it.component_name.as_str(), order))
    });
    match request.spec.r#type {
        OpsType::RebuildInstance => rebuilds.collect(),
        OpsType::HorizontalScaling => scalings.collect(),
        _ => Vec::new(),
    }
}

fn replica_order(ctx: &Context, set: &InstanceSet, mut wish: RestoreRequest) -> Result<RestoreRequest, Stop> {
    let source = Source::find(ctx, set.namespace(), &wish.namespace, &wish.name, &wish.time)?;
    let target = source.top.target(if wish.target.is_empty() { set.label(label::COMPONENT) } else { &wish.target })?;
    wish.env.push(literal(env::AS_REPLICA, "true"));
    let mut order = source.order(target, &wish);
    order.pods.truncate(1);
    let backup = source.top.backup;
    let cluster = set.annotation(annotation::CLUSTER_UID);
    let is_foreign =
        cluster != Some(backup.label(label::BACKUP_CLUSTER_UID)) || lookup::name_of(backup) != lookup::name_of(set);
    let fault = match () {
        () if order.volumes.is_empty() => "its method does not restore onto volumes",
        () if is_foreign && definitions::is_built_in(source.top.set) => {
            "it is of another database, whose data could not follow this one"
        }
        () => return Ok(order),
    };
    Err(Stop::Fail(backup.key().invalid(fault).with_remedy("Name another backup, or none.")))
}

/// Before a request changes anything.
pub fn check_seeds(ctx: &Context, request: &OpsRequest, cluster: &Cluster) -> Result<(), Wait> {
    for (member, wish) in wishes(request) {
        for set in
            ctx.list::<InstanceSet>(&lookup::scope(cluster)).into_iter().filter(|set| lookup::name_of(*set) == member)
        {
            replica_order(ctx, set, wish.clone()).map_err(Stop::into_wait)?;
        }
    }
    Ok(())
}

/// What a request wants the claims of a pod filled from, when they are about to be made.
pub fn seed(ctx: &Context, set: &InstanceSet, pod: &str) -> Result<Option<RestoreRequest>, Wait> {
    let requests = ctx.list::<OpsRequest>(&index::cluster(set.namespace(), set.label(label::INSTANCE)));
    let is_about_pod = |request: &&OpsRequest| {
        let mut details =
            request.status.iter().flat_map(|it| it.components.values()).flat_map(|it| &it.progress_details);
        matches!(request.phase(), OpsPhase::Creating | OpsPhase::Running)
            && details.any(|it| it.object_key.strip_prefix("Pod/") == Some(pod))
    };
    let wish =
        requests.into_iter().filter(is_about_pod).flat_map(wishes).find(|(member, _)| *member == lookup::name_of(set));
    wish.map(|(_, wish)| replica_order(ctx, set, wish).map_err(Stop::into_wait)).transpose()
}
