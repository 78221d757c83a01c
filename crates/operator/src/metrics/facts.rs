//! What one object contributes to the metrics. Times are in seconds since 1970.

use ashlar_api::{
    Cluster, Component,
    backup::{Backup, BackupPhase},
    keys::label,
    names,
};
use ashlar_planner::{AnyObject, Key, Kind, LoginResource, Store, end_of_certificates, topology_status};
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time};

/// The gauges that are computed from objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Metric {
    Phase,
    Waits,
    OverdueWaits,
    WaitingSince,
    DatabaseWaits,
    OverdueDatabaseWaits,
    TopologyWaits,
    OverdueTopologyWaits,
    LastBackup,
    BackupsFailing,
    CertificateEnd,
}

pub type Labels = Vec<(&'static str, String)>;
pub type Sample = (Metric, Labels, i64);

impl Metric {
    /// The metric's name and its help.
    pub fn description(self) -> (&'static str, &'static str) {
        match self {
            Self::Phase => ("ashlar_cluster_phase", "1 for the phase that a Cluster is in."),
            Self::Waits => ("ashlar_cluster_waits", "The waits in a Cluster's status."),
            Self::OverdueWaits => ("ashlar_cluster_overdue_waits", "Those that have outlasted their normal time."),
            Self::WaitingSince => ("ashlar_cluster_wait_start_timestamp_seconds", "When the oldest of them began."),
            Self::DatabaseWaits => ("ashlar_database_waits", "The Databases and DatabaseUsers that wait."),
            Self::OverdueDatabaseWaits => {
                ("ashlar_database_overdue_waits", "Those that have waited longer than is normal.")
            }
            Self::TopologyWaits => ("ashlar_topology_waits", "The rabbitmq.com objects that wait."),
            Self::OverdueTopologyWaits => {
                ("ashlar_topology_overdue_waits", "Those that have waited longer than is normal.")
            }
            Self::LastBackup => (
                "ashlar_backup_last_timestamp_seconds",
                "When the newest backup ended, or how far the log is archived.",
            ),
            Self::BackupsFailing => ("ashlar_backup_failing", "Whether a scheduled backup of a Cluster is in trouble."),
            Self::CertificateEnd => {
                ("ashlar_certificate_expiry_timestamp_seconds", "When a certificate or its authority expires.")
            }
        }
    }

    /// Combines the values of two samples that have the same labels.
    pub fn merge(self, one: i64, other: i64) -> i64 {
        match self {
            Self::WaitingSince | Self::CertificateEnd => one.min(other),
            Self::LastBackup => one.max(other),
            _ => one + other,
        }
    }
}

fn seconds(time: &Option<Time>) -> Option<i64> {
    time.as_ref().map(|time| time.0.as_second())
}

/// The samples of one object. None if it is gone, or contributes none.
pub fn of(store: &Store, key: &Key) -> Option<Vec<Sample>> {
    let labels = |cluster: &str, more: &[(&'static str, &str)]| {
        let own = [("namespace", key.namespace.as_str()), ("cluster", cluster)];
        Labels::from_iter(own.iter().chain(more).map(|(name, text)| (*name, escape(text))))
    };
    Some(match key.kind {
        Kind::Cluster => {
            let status = store.get::<Cluster>(key)?.status.as_ref()?;
            let phase =
                status.phase.map(|phase| (Metric::Phase, labels(&key.name, &[("phase", &phase.to_string())]), 1));
            let backups = status.conditions.iter().find(|condition| condition.type_ == "Backup");
            let backups = backups
                .map(|condition| (Metric::BackupsFailing, labels(&key.name, &[]), (condition.status != "True").into()));
            let mut samples = Vec::from_iter(phase.into_iter().chain(backups));
            for wait in &status.waits {
                let labels = labels(&key.name, &[("reason", &wait.reason.to_string())]);
                samples.extend(seconds(&wait.since).map(|since| (Metric::WaitingSince, labels.clone(), since)));
                samples
                    .extend([(Metric::Waits, labels.clone(), 1), (Metric::OverdueWaits, labels, wait.overdue.into())]);
            }
            samples
        }
        Kind::Component => {
            let component = store.get::<Component>(key)?;
            component.spec.tls_config.as_ref().filter(|tls| tls.enable)?;
            let secret = store.get::<Secret>(&Key::new(Kind::Secret, &key.namespace, &names::tls_secret(&key.name)))?;
            let end = secret.data.as_ref()?.values().filter_map(|file| end_of_certificates(&file.0)).min()?;
            let labels = labels(component.label(label::INSTANCE), &[("component", component.label(label::COMPONENT))]);
            vec![(Metric::CertificateEnd, labels, end.as_second())]
        }
        Kind::Backup => {
            let backup = store.get::<Backup>(key)?;
            let status = backup.status.as_ref()?;
            let time = match backup.phase() {
                BackupPhase::Completed | BackupPhase::Running if backup.label(label::BACKUP_TYPE) == "Continuous" => {
                    &status.time_range.as_ref()?.end
                }
                BackupPhase::Completed => &status.completion_timestamp,
                _ => return None,
            };
            let labels = labels(backup.label(label::INSTANCE), &[("method", &backup.spec.backup_method)]);
            vec![(Metric::LastBackup, labels, seconds(time)?)]
        }
        // Without the object's name: a dead broker would make a series of each of its queues.
        kind if kind.is_topology() || kind.is_login() => {
            let object = store.object(key)?;
            let (waits, all, overdue) = match LoginResource::of(object) {
                Some(login) => (&login.status?.waits, Metric::DatabaseWaits, Metric::OverdueDatabaseWaits),
                None => (&topology_status(object)?.waits, Metric::TopologyWaits, Metric::OverdueTopologyWaits),
            };
            let wait = waits.first()?;
            let labels = vec![
                ("namespace", key.namespace.clone()),
                ("kind", kind.to_string()),
                ("reason", wait.reason.to_string()),
            ];
            vec![(all, labels.clone(), 1), (overdue, labels, wait.overdue.into())]
        }
        _ => return None,
    })
}

/// Makes a label value safe. The encoder escapes nothing, and a backup method's name may hold anything.
fn escape(text: &str) -> String {
    text.replace(['"', '\\', '\n'], "_")
}
