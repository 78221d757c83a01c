//! The last part of a restore: the `postReady` steps, which need running pods.

use ashlar_api::{
    Cluster, Component, ComponentDefinition, Phase, Reason, Wait,
    backup::{
        ConnectionCredential, ExecTarget, JobTarget, ReadyConfig, ReadyExec, ReadyJob, Restore, RestorePhase,
        RestoreSpec, TargetSelector,
    },
    keys::label,
    names,
};
use ashlar_backup::{Source, Stop};
use ashlar_kinds::{AnyObject, Labels, labels};
use ashlar_runtime::Context;
use ashlar_shared::restore_request::RestoreRequest;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::{ComponentGroup, ComponentGroups, current_phase};

/// Runs the steps once every Component is running. Returns whether the restore is complete.
pub fn finish(ctx: &mut Context, cluster: &Cluster, groups: &ComponentGroups) -> bool {
    let is_up = |group: &ComponentGroup| {
        group.is_applied == Some(true)
            && !group.live.is_empty()
            && group.live.iter().all(|component| current_phase(component) == Some(Phase::Running))
    };
    if !groups.values().filter(|group| group.is_wanted).all(is_up) {
        return false;
    }
    let mut is_done = true;
    for component in groups.values().flat_map(|group| &group.live) {
        if let Some(request) = RestoreRequest::on(*component).filter(|request| request.has_later_steps) {
            let result = run_later_steps(ctx, cluster, component, &request);
            is_done &= ctx.attempt(result).is_some();
        }
    }
    is_done
}

fn run_later_steps(
    ctx: &mut Context,
    cluster: &Cluster,
    component: &Component,
    request: &RestoreRequest,
) -> Result<(), Wait> {
    let name = format!("{}-post-ready-{:.8}", component.name(), ashlar_runtime::digest::digest(request));
    if let Some(restore) = ctx.get::<Restore>(cluster.namespace(), &name) {
        ctx.check_ownership(restore, Some(&cluster.as_owner()))?;
        if restore.phase() == RestorePhase::Completed {
            return Ok(());
        }
        let wait = restore.status.as_ref().and_then(|status| status.waits.first());
        return Err(wait.cloned().unwrap_or(restore.key().wait(Reason::Reconciling, "it is starting")));
    }
    let source = Source::find(ctx, cluster.namespace(), &request.namespace, &request.name, &request.time)
        .map_err(Stop::into_wait)?;
    let backed_up = &source.top.target(&request.target).map_err(Stop::into_wait)?.target;
    let all: Labels =
        labels([(label::INSTANCE, cluster.name()), (label::COMPONENT, component.label(label::COMPONENT))]);
    let roles = &ctx.require::<ComponentDefinition>("", &component.spec.comp_def)?.spec.roles;
    let mut writable = all.clone();
    let leader = roles.iter().max_by_key(|role| role.update_priority).filter(|_| request.pods.is_empty());
    if let Some(role) = leader {
        writable.insert(label::ROLE.into(), role.name.clone());
    }
    let strategy = backed_up.pod_selector.as_ref().and_then(|selector| selector.strategy);
    let volume_mounts = source
        .top
        .status
        .backup_method
        .iter()
        .flat_map(|method| &method.basics.target_volumes)
        .flat_map(|volumes| volumes.volume_mounts.clone())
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
    let spec = RestoreSpec { ready_config: Some(ready_config), ..request.restore_spec() };
    let own = labels([(label::MANAGED_BY, label::MANAGER), (label::INSTANCE, cluster.name())]);
    let restore = Restore { metadata: cluster.child(&name, own), spec, status: None };
    ctx.create(&restore, None);
    Err(restore.key().wait(Reason::Reconciling, "it is being created"))
}
