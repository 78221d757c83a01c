//! The settings that a Cluster had at the point in time that is restored.

use ashlar_api::{
    Cluster, Wait,
    backup::{Backup, ClusterRecord},
    keys::annotation,
    parameters::{ComponentParameterSpec, ParameterInputs, UserTemplate},
};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_runtime::digest::digest;
use ashlar_shared::truncate::truncate;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;

/// A Cluster's spec, parameters and templates, as a Backup recorded them.
pub struct RecordedCluster<'a> {
    /// The Backup to restore.
    pub backup: &'a Backup,
    /// The Backup that has the settings: `backup` itself, or the base backup of an archive.
    recorded_in: &'a Backup,
    /// None for a Backup that has only the Cluster's spec.
    pub record: Option<&'a ClusterRecord>,
}

fn history(backup: &Backup) -> &[ClusterRecord] {
    backup.status.as_ref().map_or(&[], |status| &status.cluster_history)
}

impl<'a> RecordedCluster<'a> {
    /// The last settings that the Backup recorded.
    pub fn of(backup: &'a Backup) -> Self {
        Self { backup, recorded_in: backup, record: history(backup).last() }
    }

    /// The settings at `time` in an archive, or else those of its `base` backup.
    ///
    /// With `is_latest`, `time` is the end of the last recovery window. Unless a gap follows, the archive reaches
    /// further than its status shows, so the newest record applies.
    pub fn at_time(log: &'a Backup, base: Option<&'a Backup>, time: Timestamp, is_latest: bool) -> Self {
        let end = log.status.as_ref().and_then(|status| status.time_range.as_ref()?.end.as_ref());
        let time = if is_latest && end.is_some_and(|end| end.0 <= time) { Timestamp::MAX } else { time };
        let record = history(log).iter().rfind(|record| record.since.as_ref().is_some_and(|since| since.0 <= time));
        match base.filter(|_| record.is_none()) {
            Some(base) => Self { backup: log, ..Self::of(base) },
            None => Self { backup: log, recorded_in: log, record },
        }
    }

    /// The recorded Cluster as JSON. Empty if there is none.
    pub fn cluster_text(&self) -> &'a str {
        let own = self.record.map(|record| record.cluster.as_str()).filter(|text| !text.is_empty());
        own.or(self.recorded_in.annotation(annotation::CLUSTER_SNAPSHOT)).unwrap_or_default()
    }

    pub fn cluster(&self) -> Result<Cluster, Wait> {
        serde_json::from_str(self.cluster_text()).map_err(|_| self.missing_spec())
    }

    /// The error for a Backup without a readable Cluster.
    pub fn missing_spec(&self) -> Wait {
        self.recorded_in
            .key()
            .invalid("it has no snapshot of its Cluster")
            .with_remedy("Write a Cluster with spec.restore.")
    }

    /// The name of a template's copy, if the record has its files. The original may be gone or may have changed.
    pub fn template_copy_name(&self, cluster: &str, namespace: &str, name: &str) -> Option<String> {
        let key = template_key(self.recorded_in.namespace(), namespace, name);
        self.record?
            .config_maps
            .contains_key(&key)
            .then(|| format!("{cluster}-{}-{:.6}", truncate(name, 63), digest(&key)))
    }

    /// Copies of the recorded templates, owned by the new `cluster`.
    pub fn templates(&self, cluster: &Cluster) -> Vec<ConfigMap> {
        let copy = |(key, files): (&String, &Labels)| {
            let (namespace, name) = key.split_once('/')?;
            let metadata = cluster.child(&self.template_copy_name(cluster.name(), namespace, name)?, Labels::new());
            Some(ConfigMap { metadata, data: Some(files.clone()), ..Default::default() })
        };
        self.record.iter().flat_map(|record| &record.config_maps).filter_map(copy).collect()
    }

    /// The recorded parameters of `component`, for the new `cluster`. Its initial parameters, `own`, override them.
    pub fn parameters(
        &self,
        component: &str,
        cluster: &str,
        own: Option<&ParameterInputs>,
    ) -> Option<ComponentParameterSpec> {
        let mut spec = self.record?.parameters.get(component)?.clone();
        for template in templates(&mut spec) {
            if let Some(copy) = self.template_copy_name(cluster, &template.namespace, &template.template_ref) {
                template.namespace = String::new();
                template.template_ref = copy;
            }
        }
        if let Some(own) = own.cloned() {
            let desired = spec.desired.get_or_insert_default();
            let unmanaged = desired.unmanaged_updates.iter_mut().flat_map(|file| &mut file.updates);
            for updates in unmanaged.map(|section| &mut section.updates).chain([&mut desired.updates]) {
                updates.retain(|update| !own.assignments.contains_key(&update.key));
            }
            desired.assignments.extend(own.assignments);
            desired.updates.extend(own.updates);
            desired.unmanaged_updates.extend(own.unmanaged_updates);
            desired.user_config_templates.extend(own.user_config_templates);
        }
        Some(spec)
    }
}

/// The user's own configuration templates that the parameters refer to.
pub fn templates(spec: &mut ComponentParameterSpec) -> impl Iterator<Item = &mut UserTemplate> {
    let by_file = spec.config_item_details.iter_mut().flat_map(|item| &mut item.user_config_templates);
    let inputs = spec.initial.iter_mut().chain(&mut spec.desired);
    by_file.chain(inputs.flat_map(|input| input.user_config_templates.values_mut()))
}

/// The key of a ConfigMap in a record. `own` is the namespace to use if `namespace` is empty.
pub fn template_key(own: &str, namespace: &str, name: &str) -> String {
    format!("{}/{name}", if namespace.is_empty() { own } else { namespace })
}
