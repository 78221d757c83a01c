//! The end of a restore: the steps that need running pods.

use ashlar_api::{
    Cluster, Component, ComponentDefinition, Phase, Reason, Wait,
    backup::{
        ConnectionCredential, ExecTarget, JobTarget, ReadyConfig, ReadyExec, ReadyJob, Restore, RestorePhase,
        RestoreSpec, TargetSelector,
    },
    keys::label,
    names,
};
use ashlar_backup::backup::{Stop, restore::Source};
use ashlar_kinds::{AnyObject, Labels, labels};
use ashlar_runtime::Context;
use ashlar_shared::restore_request::RestoreRequest;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::{Member, Members, current_phase};

/// Returns whether all is restored.
pub fn finish(ctx: &mut Context, cluster: &Cluster, members: &Members) -> bool {
    let is_up = |member: &Member| {
        member.is_applied == Some(true)
            && !member.live.is_empty()
            && member.live.iter().all(|it| current_phase(it) == Some(Phase::Running))
    };
    if !members.values().filter(|member| member.is_wanted).all(is_up) {
        return false;
    }
    let mut is_done = true;
    for component in members.values().flat_map(|member| &member.live) {
        if let Some(order) = RestoreRequest::on(*component).filter(|order| order.has_later_steps) {
            let result = run_later_steps(ctx, cluster, component, &order);
            is_done &= ctx.attempt(result).is_some();
        }
    }
    is_done
}

fn run_later_steps(
    ctx: &mut Context,
    cluster: &Cluster,
    component: &Component,
    order: &RestoreRequest,
) -> Result<(), Wait> {
    let name = format!("{}-post-ready-{:.8}", component.name(), ashlar_runtime::digest::digest(order));
    if let Some(restore) = ctx.get::<Restore>(cluster.namespace(), &name) {
        ctx.check_ownership(restore, Some(&cluster.as_owner()))?;
        return match restore.status.as_ref().and_then(|status| status.waits.first()) {
            _ if restore.phase() == RestorePhase::Completed => Ok(()),
            wait => Err(wait.cloned().unwrap_or(restore.key().wait(Reason::Reconciling, "it is starting"))),
        };
    }
    let source =
        Source::find(ctx, cluster.namespace(), &order.namespace, &order.name, &order.time).map_err(Stop::into_wait)?;
    let backed_up = &source.top.target(&order.target).map_err(Stop::into_wait)?.target;
    let all: Labels =
        labels([(label::INSTANCE, cluster.name()), (label::COMPONENT, component.label(label::COMPONENT))]);
    let roles = &ctx.require::<ComponentDefinition>("", &component.spec.comp_def)?.spec.roles;
    let mut writable = all.clone();
    let leader = roles.iter().max_by_key(|role| role.update_priority).filter(|_| order.pods.is_empty());
    writable.extend(leader.map(|role| (label::ROLE.into(), role.name.clone())));
    let strategy = backed_up.pod_selector.as_ref().and_then(|selector| selector.strategy);
    let volume_mounts = source
        .top
        .status
        .backup_method
        .iter()
        .flat_map(|it| &it.basics.target_volumes)
        .flat_map(|it| it.volume_mounts.clone())
        .collect();
    let own_login = |login: &ConnectionCredential| {
        let account = login.secret_name.rsplit_once("-account-")?.1;
        Some(ConnectionCredential { secret_name: names::account_secret(component.name(), account), ..login.clone() })
    };
    let ready_config = ReadyConfig {
        connection_credential: backed_up.connection_credential.as_ref().and_then(own_login),
        exec_action: Some(ReadyExec {
            target: Some(ExecTarget {
                pod_selector: LabelSelector { match_labels: Some(all), match_expressions: None },
            }),
        }),
        job_action: Some(ReadyJob {
            target: JobTarget {
                pod_selector: TargetSelector { match_labels: writable, strategy, ..Default::default() },
                volume_mounts,
            },
            ..Default::default()
        }),
        readiness_probe: None,
    };
    let spec = RestoreSpec { ready_config: Some(ready_config), ..order.restore_spec() };
    let own = labels([(label::MANAGED_BY, label::MANAGER), (label::INSTANCE, cluster.name())]);
    let restore = Restore { metadata: cluster.child(&name, own), spec, status: None };
    ctx.create(&restore, None);
    Err(restore.key().wait(Reason::Reconciling, "it is being created"))
}
