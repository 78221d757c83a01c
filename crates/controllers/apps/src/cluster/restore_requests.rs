//! Restoring a new Cluster. No Component is created until the backup is known to fit. Each Component with data in the
//! backup is then created with a restore request. The `Restore` condition records the end.

use ashlar_api::{
    Cluster, Component, ComponentDefinition, Reason, Wait,
    keys::{annotation, label},
    operations::OpsRequest,
};
use ashlar_backup::{Source, Stop};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    conditions::Conditions,
    deletion, index, lookup,
    restore_request::{InPlaceRestore, NO_BACKUP, RESTORED, RestoreRequest},
};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::{
    ComponentGroup, ComponentGroups, components, full_name,
    layout::{DesiredComponent, Layout},
};
use crate::restore::{
    Progress, progress, recorded,
    requests::{Request, requests},
    search,
};

impl ComponentGroup<'_> {
    /// Whether none of the group's Components has ever been created.
    pub(super) fn is_new(&self) -> bool {
        self.live.is_empty() && self.record().phase.is_none()
    }

    /// Annotates a Component with the restore request that it already has, or else with one that no other shard has. A
    /// shard for which none is left starts empty. A restore in place may also stop the Component.
    pub fn assign_restore_request(&mut self, component: &mut Component) {
        if self.is_held_stopped {
            component.spec.settings.stop = Some(true);
        }
        let Some(first) = self.restore_requests.first().cloned() else { return };
        let target_of = |component: &Component| RestoreRequest::on(component).map(|request| request.target);
        let own = self.live.iter().find(|live| live.name() == component.name()).and_then(|live| target_of(live));
        let is_free = |request: &RestoreRequest| {
            !self.assigned_targets.contains(&request.target)
                && self.live.iter().all(|live| target_of(live).as_ref() != Some(&request.target))
        };
        let found = self
            .restore_requests
            .iter()
            .find(|request| own.as_ref() == Some(&request.target))
            .or(self.restore_requests.iter().find(|request| is_free(request)));
        let request = found.cloned().unwrap_or(RestoreRequest {
            target: "-".into(),
            volumes: Vec::new(),
            has_later_steps: false,
            inherits_passwords: false,
            snapshots: Vec::new(),
            ..first
        });
        self.assigned_targets.push(request.target.clone());
        component
            .metadata
            .annotations
            .get_or_insert_default()
            .insert(annotation::RESTORE_REQUEST.into(), request.text());
    }
}

/// Whether the Cluster is new, or has been restoring since it was. A Component that was deleted by accident does not
/// make the Cluster new.
pub fn is_in_progress(cluster: &Cluster, groups: &ComponentGroups) -> bool {
    let has_requests = groups.values().flat_map(|group| &group.live).any(|live| RestoreRequest::on(*live).is_some());
    // The requests in a Cluster that was too late for its own are those of a restore in place.
    let has_requests = has_requests && recorded(cluster) != Some("False");
    groups.values().all(ComponentGroup::is_new) || has_requests || recorded(cluster) == Some("Unknown")
}

/// Assigns the restore requests to the groups. If this fails, no Component may be created.
pub fn assign(
    ctx: &mut Context,
    cluster: &Cluster,
    layout: &Layout,
    groups: &mut ComponentGroups,
) -> Result<Progress, Wait> {
    let progress = progress(cluster);
    let has_ended = matches!(progress, Progress::Done | Progress::NoBackup);
    if let Some(in_place) = InPlaceRestore::on(cluster) {
        assign_in_place(ctx, cluster, in_place, groups);
        return Ok(if progress == Progress::Running { Progress::TooLate } else { progress });
    }
    if progress == Progress::NotRequested {
        return Ok(progress);
    }
    if has_ended || !is_in_progress(cluster, groups) {
        let mut named = requests(ctx, cluster).unwrap_or_default().into_iter().filter_map(|request| request.component);
        let is_added = |name: &String| {
            layout.components.iter().any(|desired| desired.name == *name)
                && groups.get(name).is_none_or(ComponentGroup::is_new)
        };
        if let Some(name) = named.find(is_added) {
            let wait = cluster
                .key()
                .wait(Reason::Unsupported, format!("only a new Cluster is restored, so {name} would start empty"));
            return Err(wait.with_remedy("Remove the request to restore."));
        }
        return Ok(if has_ended { progress } else { Progress::TooLate });
    }
    if let Some(repo) = search::repo_name(cluster) {
        // Volumes that an earlier Cluster has left are newer than any backup.
        let claims = ctx.list::<PersistentVolumeClaim>(&lookup::scope(cluster));
        if !claims.is_empty() && groups.values().all(ComponentGroup::is_new) {
            let leaving = claims.into_iter().find(|claim| claim.is_terminating());
            return leaving.map_or(Ok(Progress::TooLate), |claim| Err(deletion::terminating(claim)));
        }
        search::start(ctx, cluster, repo);
    }
    let all = requests(ctx, cluster)?;
    if all.is_empty() {
        return Ok(Progress::NoBackup);
    }
    for Request { component, requested } in all {
        let source = Source::find(ctx, cluster.namespace(), &requested.namespace, &requested.name, &requested.time);
        // Once the PVCs are filled, the Backup may be deleted, or the requested time may leave its recovery window.
        if source.is_err() && reuse_requests(layout, groups, component.as_deref(), &requested) {
            continue;
        }
        let source = source.map_err(|stop| stop.into_wait().at("spec.restore"))?;
        if source.is_latest && !source.is_open_ended() {
            let message = format!("an add-on's log is restored only to a time, such as {}", source.time_text());
            return Err(cluster.key().invalid(message).at("spec.restore"));
        }
        let chosen = choose_component(ctx, cluster, layout, groups, &source, component.as_deref(), &requested.target)?;
        let restore_requests = build_requests(cluster, chosen, &source, &requested)?;
        let group = groups.entry(chosen.name.clone()).or_default();
        let own = index::component(cluster.namespace(), &full_name(cluster, &chosen.name));
        if let Some(claim) = ctx.names(Kind::PersistentVolumeClaim, &own).next().filter(|_| group.is_new()) {
            let wait = claim.wait(Reason::NameTaken, "it is left from an earlier Cluster, and is not restored over");
            return Err(wait.with_remedy("Delete it, give the Cluster another name, or remove the request to restore."));
        }
        if let Some(first) = restore_requests.first() {
            check_unmixed(ctx, cluster, group, first)?;
        }
        group.restore_requests = restore_requests;
        // The data needs the extensions that the original had, even if the new Cluster's manifest names none.
        if let Ok(original) = source.recorded_cluster().cluster()
            && let Ok(spec) = lookup::spec(&original, lookup::name_of(source.recorded_cluster().backup))
            && group.is_new()
        {
            group.status.common.extensions.clone_from(&spec.settings.extensions);
        }
        // The backed-up config templates are created once. After that, the user may edit them.
        for template in source.recorded_cluster().templates(cluster) {
            if !ctx.exists(&template.key()) {
                ctx.create(&template, None);
            }
        }
    }
    // The condition is written first. Otherwise a component without data could be created before the others, and would
    // make the Cluster look like an existing one.
    if recorded(cluster).is_none() && groups.values().all(ComponentGroup::is_new) {
        return Err(cluster.key().wait(Reason::Reconciling, "its restore is about to begin"));
    }
    Ok(Progress::Running)
}

fn assign_in_place(ctx: &mut Context, cluster: &Cluster, in_place: InPlaceRestore, groups: &mut ComponentGroups) {
    let key = Key::new(Kind::OpsRequest, cluster.namespace(), &in_place.ops_request);
    let request = ctx.get::<OpsRequest>(&key.namespace, &key.name);
    if !in_place.stopped.is_empty() && request.is_none_or(|request| request.phase().is_final()) {
        let remedy = format!(
            "Restore in place again. Or put the right volumes in place, of which those set aside have the label {}, and \
             remove the annotation {}.",
            label::KEPT_FROM,
            annotation::IN_PLACE_RESTORE
        );
        let wait = key.wait(
            Reason::RestoreFailed,
            "it has ended in the middle of a restore in place, so the Cluster stays stopped",
        );
        ctx.wait(wait.with_remedy(remedy));
    }
    for (name, group) in groups {
        group.is_held_stopped = in_place.stopped.contains(name);
        group.restore_requests = in_place.requests.get(name).cloned().unwrap_or_default();
    }
}

/// Reuses the restore requests of a group whose Components all carry the requested one. Returns whether there is such a
/// group.
fn reuse_requests(
    layout: &Layout,
    groups: &mut ComponentGroups,
    named: Option<&str>,
    requested: &RestoreRequest,
) -> bool {
    layout.components.iter().filter(|desired| named.is_none_or(|name| desired.name == name)).any(|desired| {
        let Some(group) = groups.get_mut(&desired.name) else { return false };
        let count = desired.sharding.as_ref().map_or(1, |sharding| usize::try_from(sharding.shards).unwrap_or(0));
        let restore_requests = Vec::from_iter(
            group.live.iter().filter_map(|live| RestoreRequest::on(*live)).filter(|request| request.answers(requested)),
        );
        let is_complete = restore_requests.len() >= count.max(group.live.len()).max(1);
        if is_complete {
            group.restore_requests = restore_requests;
        }
        is_complete
    })
}

/// Rejects a restore into PVCs that another backup or time has already filled.
fn check_unmixed(
    ctx: &Context,
    cluster: &Cluster,
    group: &ComponentGroup,
    request: &RestoreRequest,
) -> Result<(), Wait> {
    let scopes = group.live.iter().map(|live| index::component(cluster.namespace(), live.name()));
    let mut claims = scopes.flat_map(|scope| ctx.list::<PersistentVolumeClaim>(&scope));
    let wanted = request.receipt(cluster.uid());
    let uid = cluster.uid();
    let other = claims.find_map(|claim| {
        Some((
            claim,
            claim.annotation(annotation::RESTORED_FROM).filter(|receipt| *receipt != wanted)?.strip_prefix(uid)?,
        ))
    });
    other.map_or(Ok(()), |(claim, origin)| {
        let wait = claim.key().invalid(format!("it has already been filled from{origin}")).at("spec.restore");
        Err(wait.with_remedy("Ask for that again, or delete the Cluster and make it anew."))
    })
}

/// The component to restore into: one of the backup's engine that has the original's name, or else the only one of that
/// engine.
fn choose_component<'l>(
    ctx: &Context,
    cluster: &Cluster,
    layout: &'l Layout,
    groups: &ComponentGroups,
    source: &Source,
    named: Option<&str>,
    target: &str,
) -> Result<&'l DesiredComponent, Wait> {
    let backup = source.top.backup;
    let wanted = backup.annotation(annotation::SERVICE_KIND).unwrap_or_default();
    let mut fitting = Vec::new();
    for desired in layout.components.iter().filter(|desired| named.is_none_or(|name| desired.name == name)) {
        let choice = components::predict_choice(ctx, cluster, desired, groups.get(&desired.name))?;
        let kind = &ctx.require::<ComponentDefinition>("", &choice.definition)?.spec.service_kind;
        if wanted.is_empty() || kind.eq_ignore_ascii_case(wanted) {
            fitting.push(desired);
        }
    }
    let by_name = [lookup::name_of(backup), target]
        .into_iter()
        .find_map(|name| fitting.iter().find(|desired| desired.name == name));
    by_name.or(fitting.first().filter(|_| fitting.len() == 1)).copied().ok_or_else(|| {
        let which = named.map_or("not exactly one component".into(), |name| format!("no component {name}"));
        let message = format!(
            "{} is of {wanted} component {}, and the Cluster has {which} of that engine",
            backup.key(),
            lookup::name_of(backup)
        );
        cluster.key().invalid(message).at("spec.restore")
    })
}

/// One restore request for each target of the backup.
fn build_requests(
    cluster: &Cluster,
    desired: &DesiredComponent,
    source: &Source,
    requested: &RestoreRequest,
) -> Result<Vec<RestoreRequest>, Wait> {
    let invalid = |fault: String| Err(cluster.key().invalid(fault).at("spec.restore"));
    let targets = match &desired.sharding {
        Some(_) => Vec::from_iter(source.top.status.all_targets()),
        None => vec![source.top.target(&requested.target).map_err(Stop::into_wait)?],
    };
    if let Some(sharding) =
        desired.sharding.as_ref().filter(|sharding| usize::try_from(sharding.shards).unwrap_or(0) < targets.len())
    {
        return invalid(format!(
            "the backup has {} shards, and {} only {}",
            targets.len(),
            sharding.name,
            sharding.shards
        ));
    }
    let mut restore_requests = Vec::from_iter(targets.into_iter().map(|target| source.request_for(target, requested)));
    for request in &mut restore_requests {
        let claims = &desired.component.settings.volume_claim_templates;
        if let Some(volume) =
            request.volumes.first().filter(|_| !claims.iter().any(|claim| request.volumes.contains(&claim.name)))
        {
            return invalid(format!(
                "{} needs a volume claim template named {volume} to be restored onto",
                desired.name
            ));
        }
        if request.volumes.is_empty() && !request.has_later_steps {
            return invalid(format!("the method of {} names no targetVolumes", source.top.backup.key()));
        }
        if let Some(pod) = requested.pods.first().filter(|_| !request.pods.is_empty()) {
            request.pods = vec![pod.clone(); desired.component.settings.replicas.clamp(1, 1024) as usize];
        }
    }
    Ok(restore_requests)
}

/// Records the progress in the `Restore` condition.
pub fn set_condition(conditions: &mut Conditions, progress: &Progress, wait: Option<&Wait>) {
    match progress {
        Progress::NotRequested => {}
        Progress::Running => conditions.set_unknown(RESTORED, wait.map_or(Reason::Reconciling, |wait| wait.reason)),
        Progress::Done => conditions.set(RESTORED, true, "Restored", ""),
        Progress::NoBackup => conditions.set(
            RESTORED,
            true,
            NO_BACKUP,
            "it has started empty, because its BackupRepo had no backup of it",
        ),
        Progress::TooLate => {
            conditions.set(RESTORED, false, "NotNew", "only a new Cluster is restored, and this one keeps its data")
        }
    }
}
