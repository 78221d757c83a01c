//! The progress of a new Cluster's restore, which the Cluster and its Components both read.

pub mod requests;
pub mod search;

use ashlar_api::{
    Cluster, Component, Wait,
    keys::annotation,
    parameters::{ComponentParameterSpec, ParameterInputs},
};
use ashlar_backup::{Source, Stop};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{
    conditions::{self},
    lookup,
    restore_request::{NO_BACKUP, RESTORED, RestoreRequest},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use self::requests::{Request, requests};

/// Whether the Cluster is created from a backup. If so, it may repeat mistakes of the Cluster that was backed up.
pub fn is_restored(cluster: &Cluster) -> bool {
    cluster.spec.restore.is_some() || cluster.annotation(annotation::RESTORE).is_some()
}

/// The state of a Cluster's restore.
#[derive(Clone, Default, PartialEq)]
pub enum Progress {
    #[default]
    NotRequested,
    Running,
    Done,
    /// The BackupRepo had no backup of the Cluster, which has started empty.
    NoBackup,
    /// The restore was requested after the Cluster's Components had been created.
    TooLate,
}

fn condition(cluster: &Cluster) -> Option<&Condition> {
    conditions::find(&cluster.status.as_ref()?.conditions, RESTORED)
}

/// The status of the Cluster's `Restore` condition, if it has one.
pub fn recorded(cluster: &Cluster) -> Option<&str> {
    condition(cluster).map(|condition| condition.status.as_str())
}

pub fn progress(cluster: &Cluster) -> Progress {
    match recorded(cluster) {
        Some("True") if condition(cluster).is_some_and(|condition| condition.reason == NO_BACKUP) => Progress::NoBackup,
        Some("True") => Progress::Done,
        Some("False") if is_restored(cluster) => Progress::TooLate,
        _ if is_restored(cluster) => Progress::Running,
        _ => Progress::NotRequested,
    }
}

/// The parameters that a Component starts with, if its Cluster is being restored. `own` are those in the new spec.
pub fn restored_parameters(
    ctx: &Context,
    cluster: &Cluster,
    component: &Component,
    own: Option<&ParameterInputs>,
) -> Result<Option<ComponentParameterSpec>, Wait> {
    if progress(cluster) != Progress::Running {
        return Ok(None);
    }
    let assigned = RestoreRequest::on(component);
    let name = lookup::name_of(component);
    for Request { requested, .. } in requests(ctx, cluster)? {
        let source = Source::find(ctx, cluster.namespace(), &requested.namespace, &requested.name, &requested.time);
        let found = match &assigned {
            Some(assigned) if assigned.answers(&requested) => {
                let moment = source.map_err(Stop::into_wait)?.recorded_cluster();
                moment.parameters(lookup::name_of(moment.backup), cluster.name(), own)
            }
            Some(_) => None,
            // One without data, such as a proxy, takes those of its namesake.
            None => source.ok().map(|source| source.recorded_cluster()).and_then(|moment| {
                let original = moment.cluster().ok()?;
                let is_alike = lookup::spec(&original, name).ok()?.component_def == component.spec.comp_def;
                moment.parameters(name, cluster.name(), own).filter(|_| is_alike)
            }),
        };
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}
