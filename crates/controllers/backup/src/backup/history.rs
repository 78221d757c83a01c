//! The settings that a Backup records of its Cluster: the spec, the parameters and the user's own templates.
//!
//! A full backup records them once. The archive of a log records each change, so that a restore to any time finds the
//! settings of that time. They are in status, and so in the description that an import reads.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Component, Phase, Reason,
    backup::{BackupPhase, ClusterRecord},
    keys::{annotation, label},
    parameters::{ComponentParameter, ComponentParameterSpec, UserTemplate},
};
use ashlar_kinds::{AnyObject, json_of};
use ashlar_runtime::Context;
use ashlar_shared::{accounts, choices::Choices, conditions, lookup, restore_request::RESTORED};
use k8s_openapi::api::core::v1::ConfigMap;

use super::{Step, Subject, is_log, snapshot, whole};

/// The description of a Backup must fit into its worker's Secret, which holds 1 MiB.
const MAX_HISTORY_BYTES: usize = 384 << 10;
const MAX_TEMPLATE_BYTES: usize = 256 << 10;

pub fn templates(spec: &mut ComponentParameterSpec) -> impl Iterator<Item = &mut UserTemplate> {
    let by_file = spec.config_item_details.iter_mut().flat_map(|it| &mut it.user_config_templates);
    let inputs = spec.initial.iter_mut().chain(&mut spec.desired);
    by_file.chain(inputs.flat_map(|it| it.user_config_templates.values_mut()))
}

/// The key of a ConfigMap in a record. One that names no namespace is in `own`.
pub fn template_key(own: &str, namespace: &str, name: &str) -> String {
    format!("{}/{name}", if namespace.is_empty() { own } else { namespace })
}

/// Those that all pods have taken. Of shards, the first one's. What is missing for a moment stays as in `last`.
fn parameters(ctx: &Context, cluster: &Cluster, last: &ClusterRecord) -> BTreeMap<String, ComponentParameterSpec> {
    let mut all = last.parameters.clone();
    for component in ctx.list_specs::<Component>(lookup::scope(cluster)).into_iter().rev() {
        let Some(object) = ctx.get::<ComponentParameter>(component.namespace(), component.name()) else { continue };
        let spec = object.status.as_ref().and_then(|status| status.applied.as_ref()).unwrap_or(&object.spec);
        let spec =
            ComponentParameterSpec { cluster_name: String::new(), component_name: String::new(), ..spec.clone() };
        all.insert(lookup::name_of(component).to_owned(), spec);
    }
    all.retain(|_, spec| !Choices::of(spec).is_empty());
    all
}

/// A template that is too large or not text is left out, and a restored Cluster then names the original.
fn config_maps(
    ctx: &Context,
    cluster: &Cluster,
    mut parameters: BTreeMap<String, ComponentParameterSpec>,
    last: &ClusterRecord,
) -> BTreeMap<String, BTreeMap<String, String>> {
    let own = cluster.namespace();
    let mut copy = cluster.clone();
    let configs = snapshot::all_members(&mut copy).flat_map(|(_, member)| member.settings.configs.clone());
    let mut keys = Vec::from_iter(configs.filter_map(|it| Some(template_key(own, "", &it.config_map?.name))));
    keys.extend(
        parameters.values_mut().flat_map(templates).map(|it| template_key(own, &it.namespace, &it.template_ref)),
    );
    let mut all = BTreeMap::new();
    let mut room = MAX_TEMPLATE_BYTES;
    for key in keys {
        let found = key.split_once('/').and_then(|(namespace, name)| ctx.get::<ConfigMap>(namespace, name));
        let files = match found.filter(|it| it.namespace() == own || accounts::allows(*it, own)) {
            Some(found) => found.data.as_ref().filter(|_| found.binary_data.is_none()),
            None => last.config_maps.get(&key),
        };
        let Some(files) = files.filter(|_| !all.contains_key(&key)) else { continue };
        if let Some(rest) = room.checked_sub(json_of(files).to_string().len()) {
            room = rest;
            all.insert(key, files.clone());
        }
    }
    all
}

/// Whether its pods run what its spec says. A spec that was refused, or that no node has room for, restores nothing.
fn has_arrived(cluster: &Cluster) -> bool {
    cluster.status.as_ref().is_some_and(|status| {
        status.phase == Some(Phase::Running)
            && status.observed_generation == cluster.metadata.generation
            && !status.waits.iter().any(|wait| wait.reason.is_refusal())
    })
}

impl Subject<'_, '_> {
    /// Succeeds once the present settings are on record.
    pub(super) fn record_cluster(&mut self) -> Step {
        let backup = self.backup;
        let history = &mut self.status.cluster_history;
        let is_being_made = backup.phase() == BackupPhase::Running
            && backup.annotation(annotation::ORIGIN).is_none()
            && !backup.is_terminating();
        if !is_being_made || self.ctx.pause.is_some() || !(is_log(backup) || history.is_empty()) {
            return Ok(());
        }
        let cluster = self.ctx.get::<Cluster>(backup.namespace(), backup.label(label::INSTANCE));
        // A Cluster that is being deleted loses its ComponentParameters, which is no change of its settings.
        let cluster = cluster.filter(|it| it.uid() == backup.label(label::BACKUP_CLUSTER_UID) && !it.is_terminating());
        let Some(cluster) = cluster else { return Ok(()) };
        let last = history.last().cloned().unwrap_or_default();
        let text = match has_arrived(cluster).then(|| snapshot::of(cluster)) {
            Some(text) if backup.annotation(annotation::CLUSTER_SNAPSHOT) == Some(&text) => String::new(),
            Some(text) => text,
            None => last.cluster.clone(),
        };
        let parameters = parameters(self.ctx, cluster, &last);
        let restore = cluster.status.as_ref().and_then(|status| conditions::find(&status.conditions, RESTORED));
        let record = ClusterRecord {
            cluster: text,
            config_maps: config_maps(self.ctx, cluster, parameters.clone(), &last),
            parameters,
            since: last.since.clone(),
            was_restored: restore.is_some_and(|condition| condition.status != "False"),
        };
        if history.last() == Some(&record) {
            return Ok(());
        }
        history.push(ClusterRecord { since: whole(self.ctx.now()), ..record });
        let start = self.status.time_range.as_ref().and_then(|range| range.start.clone());
        while history.len() > 1
            && (history[1].since <= start || json_of(&*history).to_string().len() > MAX_HISTORY_BYTES)
        {
            history.remove(0);
        }
        Err(backup.key().wait(Reason::Reconciling, "its Cluster's settings are being recorded").into())
    }
}
