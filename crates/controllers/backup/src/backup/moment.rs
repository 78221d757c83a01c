//! The settings that a Cluster had at the time that is restored.

use ashlar_api::{
    Cluster, Wait,
    backup::{Backup, ClusterRecord},
    keys::annotation,
    parameters::{ComponentParameterSpec, ParameterInputs},
};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_runtime::digest::digest;
use ashlar_shared::truncate::truncate;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;

use super::history::{template_key, templates};

pub struct Moment<'a> {
    /// The Backup that is asked for.
    pub backup: &'a Backup,
    /// The one that has the settings: that, or the full backup under a log.
    holder: &'a Backup,
    /// None for a Backup that has only the Cluster's spec.
    pub record: Option<&'a ClusterRecord>,
}

fn history(backup: &Backup) -> &[ClusterRecord] {
    backup.status.as_ref().map_or(&[], |status| &status.cluster_history)
}

impl<'a> Moment<'a> {
    pub fn of(backup: &'a Backup) -> Self {
        Self { backup, holder: backup, record: history(backup).last() }
    }

    /// For [`LATEST`], `time` is the end of the last recovery window. Unless a gap follows that, the archive goes
    /// further than its status shows.
    pub fn in_log(log: &'a Backup, base: Option<&'a Backup>, time: Timestamp, is_latest: bool) -> Self {
        let end = log.status.as_ref().and_then(|status| status.time_range.as_ref()?.end.as_ref());
        let time = if is_latest && end.is_some_and(|end| end.0 <= time) { Timestamp::MAX } else { time };
        let record = history(log).iter().rfind(|it| it.since.as_ref().is_some_and(|since| since.0 <= time));
        match base.filter(|_| record.is_none()) {
            Some(base) => Self { backup: log, ..Self::of(base) },
            None => Self { backup: log, holder: log, record },
        }
    }

    pub fn cluster_text(&self) -> &'a str {
        let own = self.record.map(|record| record.cluster.as_str()).filter(|text| !text.is_empty());
        own.or(self.holder.annotation(annotation::CLUSTER_SNAPSHOT)).unwrap_or_default()
    }

    pub fn cluster(&self) -> Result<Cluster, Wait> {
        serde_json::from_str(self.cluster_text()).map_err(|_| self.lack())
    }

    pub fn lack(&self) -> Wait {
        self.holder.key().invalid("it has no snapshot of its Cluster").with_remedy("Write a Cluster with spec.restore.")
    }

    /// The name of a template's copy, if the record has its files. The original may be gone, or have changed since.
    pub fn copy_of(&self, cluster: &str, namespace: &str, name: &str) -> Option<String> {
        let key = template_key(self.holder.namespace(), namespace, name);
        self.record?
            .config_maps
            .contains_key(&key)
            .then(|| format!("{cluster}-{}-{:.6}", truncate(name, 63), digest(&key)))
    }

    pub fn templates(&self, cluster: &Cluster) -> Vec<ConfigMap> {
        let copy = |(key, files): (&String, &Labels)| {
            let (namespace, name) = key.split_once('/')?;
            let metadata = cluster.child(&self.copy_of(cluster.name(), namespace, name)?, Labels::new());
            Some(ConfigMap { metadata, data: Some(files.clone()), ..Default::default() })
        };
        self.record.iter().flat_map(|record| &record.config_maps).filter_map(copy).collect()
    }

    /// Those of the original's `member`, for the new `cluster`. What that asks to start with overrides them.
    pub fn parameters(
        &self,
        member: &str,
        cluster: &str,
        own: Option<&ParameterInputs>,
    ) -> Option<ComponentParameterSpec> {
        let mut spec = self.record?.parameters.get(member)?.clone();
        for template in templates(&mut spec) {
            if let Some(copy) = self.copy_of(cluster, &template.namespace, &template.template_ref) {
                template.namespace = String::new();
                template.template_ref = copy;
            }
        }
        if let Some(own) = own.cloned() {
            let desired = spec.desired.get_or_insert_default();
            let unmanaged = desired.unmanaged_updates.iter_mut().flat_map(|file| &mut file.updates);
            for updates in unmanaged.map(|section| &mut section.updates).chain([&mut desired.updates]) {
                updates.retain(|it| !own.assignments.contains_key(&it.key));
            }
            desired.assignments.extend(own.assignments);
            desired.updates.extend(own.updates);
            desired.unmanaged_updates.extend(own.unmanaged_updates);
            desired.user_config_templates.extend(own.user_config_templates);
        }
        Some(spec)
    }
}
