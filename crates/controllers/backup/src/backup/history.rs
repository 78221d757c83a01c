//! The settings that a Backup records of its Cluster: the spec, the parameters and the user's own templates.
//!
//! A full backup records them once. The archive of a log records each change, so that a restore to any time finds the
//! settings of that time. They are in status, and so in the description that an import reads.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Component, Phase, Reason,
    backup::{BackupPhase, ClusterRecord},
    keys::{annotation, label},
    parameters::{ComponentParameter, ComponentParameterSpec},
};
use ashlar_kinds::{AnyObject, json_of};
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts,
    choices::Choices,
    conditions, lookup,
    restore_request::{InPlaceRestore, NO_BACKUP, RESTORED},
};
use k8s_openapi::api::core::v1::ConfigMap;

use super::BackupContext;
use crate::{
    catalog::is_continuous,
    cluster_spec::{
        self,
        recorded::{template_key, templates},
    },
    step::Step,
    time::floor_to_second,
};

/// The description of a Backup must fit into its worker's Secret, which holds 1 MiB.
const MAX_HISTORY_BYTES: usize = 384 << 10;
const MAX_TEMPLATE_BYTES: usize = 256 << 10;

/// The parameters that all pods have applied, by component. A sharding has those of its first shard. A
/// ComponentParameter that is briefly missing keeps its value from `last`.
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

/// The contents of the user's templates. One that is too large or binary is left out, and a restored Cluster then
/// refers to the original ConfigMap.
fn config_maps(
    ctx: &Context,
    cluster: &Cluster,
    mut parameters: BTreeMap<String, ComponentParameterSpec>,
    last: &ClusterRecord,
) -> BTreeMap<String, BTreeMap<String, String>> {
    let own = cluster.namespace();
    let mut copy = cluster.clone();
    let configs = cluster_spec::components_mut(&mut copy).flat_map(|(_, component)| component.settings.configs.clone());
    let mut keys = Vec::from_iter(configs.filter_map(|config| Some(template_key(own, "", &config.config_map?.name))));
    keys.extend(
        parameters
            .values_mut()
            .flat_map(templates)
            .map(|template| template_key(own, &template.namespace, &template.template_ref)),
    );
    let mut all = BTreeMap::new();
    let mut remaining_bytes = MAX_TEMPLATE_BYTES;
    for key in keys {
        let found = key.split_once('/').and_then(|(namespace, name)| ctx.get::<ConfigMap>(namespace, name));
        let files = match found.filter(|config_map| config_map.namespace() == own || accounts::allows(*config_map, own))
        {
            Some(found) => found.data.as_ref().filter(|_| found.binary_data.is_none()),
            None => last.config_maps.get(&key),
        };
        let Some(files) = files.filter(|_| !all.contains_key(&key)) else { continue };
        if let Some(rest) = remaining_bytes.checked_sub(json_of(files).to_string().len()) {
            remaining_bytes = rest;
            all.insert(key, files.clone());
        }
    }
    all
}

/// Whether the pods run what the spec says. A refused or unschedulable spec is not recorded: it could not be restored.
fn runs_its_spec(cluster: &Cluster) -> bool {
    cluster.status.as_ref().is_some_and(|status| {
        status.phase == Some(Phase::Running)
            && status.observed_generation == cluster.metadata.generation
            && !status.waits.iter().any(|wait| wait.reason.is_refusal())
    })
}

impl BackupContext<'_, '_> {
    /// Succeeds once the Cluster's current settings are recorded in status.
    pub(super) fn record_cluster(&mut self) -> Step {
        let backup = self.backup;
        let history = &mut self.status.cluster_history;
        let is_being_made = backup.phase() == BackupPhase::Running
            && backup.annotation(annotation::ORIGIN).is_none()
            && !backup.is_terminating();
        if !is_being_made || self.ctx.pause.is_some() || !(is_continuous(backup) || history.is_empty()) {
            return Ok(());
        }
        let cluster = self.ctx.get::<Cluster>(backup.namespace(), backup.label(label::INSTANCE));
        // A Cluster that is being deleted loses its ComponentParameters, which is no change of its settings.
        let cluster = cluster
            .filter(|cluster| cluster.uid() == backup.label(label::BACKUP_CLUSTER_UID) && !cluster.is_terminating());
        let Some(cluster) = cluster else { return Ok(()) };
        let last = history.last().cloned().unwrap_or_default();
        let text = match runs_its_spec(cluster).then(|| cluster_spec::serialize(cluster)) {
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
            was_restored: cluster.annotation(annotation::RESTORED_IN_PLACE).is_some()
                || InPlaceRestore::on(cluster).is_some_and(|own| !own.requests.is_empty())
                || restore.is_some_and(|condition| condition.status != "False" && condition.reason != NO_BACKUP),
        };
        if history.last() == Some(&record) {
            return Ok(());
        }
        history.push(ClusterRecord { since: floor_to_second(self.ctx.now()), ..record });
        let start = self.status.time_range.as_ref().and_then(|range| range.start.clone());
        while history.len() > 1
            && (history[1].since <= start || json_of(&*history).to_string().len() > MAX_HISTORY_BYTES)
        {
            history.remove(0);
        }
        Err(backup.key().wait(Reason::Reconciling, "its Cluster's settings are being recorded").into())
    }
}
