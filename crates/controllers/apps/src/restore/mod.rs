//! How far the restore of a new Cluster has come, which the Cluster and its Components both need to know.

pub mod requests;

use ashlar_api::{
    Cluster, Component, Wait,
    keys::annotation,
    parameters::{ComponentParameterSpec, ParameterInputs},
};
use ashlar_backup::backup::{Stop, restore::Source};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{
    conditions::{self},
    lookup,
    restore_request::{RESTORED, RestoreRequest},
};

use self::requests::{Request, requests};

/// Whether it is made from a backup, and so may have the mistakes of the Cluster that was backed up.
pub fn is_restored(cluster: &Cluster) -> bool {
    cluster.spec.restore.is_some() || cluster.annotation(annotation::RESTORE).is_some()
}

#[derive(Clone, Default, PartialEq)]
pub enum Progress {
    #[default]
    NotAsked,
    Going,
    Done,
    /// The request came when the member was there already.
    TooLate,
}

pub fn recorded(cluster: &Cluster) -> Option<&str> {
    conditions::find(&cluster.status.as_ref()?.conditions, RESTORED).map(|condition| condition.status.as_str())
}

pub fn progress(cluster: &Cluster) -> Progress {
    match recorded(cluster) {
        Some("True") => Progress::Done,
        _ if cluster.spec.restore.is_none() && cluster.annotation(annotation::RESTORE).is_none() => Progress::NotAsked,
        Some("False") => Progress::TooLate,
        _ => Progress::Going,
    }
}

/// The parameters that a Component starts with, if its Cluster is being restored. `own` are those that it asks for.
pub fn restored_parameters(
    ctx: &Context,
    cluster: &Cluster,
    component: &Component,
    own: Option<&ParameterInputs>,
) -> Result<Option<ComponentParameterSpec>, Wait> {
    if progress(cluster) != Progress::Going {
        return Ok(None);
    }
    let order = RestoreRequest::on(component);
    let name = lookup::name_of(component);
    for Request { wish, .. } in requests(cluster)? {
        let source = Source::find(ctx, cluster.namespace(), &wish.namespace, &wish.name, &wish.time);
        let found = match &order {
            Some(order) if order.answers(&wish) => {
                let moment = source.map_err(Stop::into_wait)?.moment();
                moment.parameters(lookup::name_of(moment.backup), cluster.name(), own)
            }
            Some(_) => None,
            // One without data, such as a proxy, takes those of its namesake.
            None => source.ok().map(|source| source.moment()).and_then(|moment| {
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
