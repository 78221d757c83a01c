//! Whether an operator looks after an object, as its lease tells.

use ashlar_api::{ObjectName, Reason, Wait, keys::annotation, names};
use ashlar_planner::Key;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, ResourceExt};

/// For this machine's clock, which may differ from the operator's.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Attendance {
    Present,
    /// It runs, and watches other namespaces.
    Elsewhere,
    Absent,
}

/// None if the lease may not be read.
pub async fn attendance(client: &Client, operator_namespace: &str, key: &Key) -> Option<Attendance> {
    let leases = Api::<Lease>::namespaced(client.clone(), operator_namespace);
    let mut held = leases.get_opt(names::LEASE).await.ok()?.filter(is_held);
    if held.is_none() && key.kind.is_topology() {
        held = leases.get_opt(names::TOPOLOGY_LEASE).await.ok()?.filter(is_held);
    }
    let Some(lease) = held else { return Some(Attendance::Absent) };
    let watched = lease.annotations().get(annotation::WATCHED_NAMESPACES).filter(|_| key.kind.is_namespaced());
    let is_seen = watched.is_none_or(|names| names.split(',').any(|name| name == key.namespace));
    Some(if is_seen { Attendance::Present } else { Attendance::Elsewhere })
}

fn is_held(lease: &Lease) -> bool {
    let held = lease.spec.as_ref().filter(|spec| spec.holder_identity.as_ref().is_some_and(|it| !it.is_empty()));
    let term = held.and_then(|spec| spec.renew_time.as_ref().zip(spec.lease_duration_seconds));
    term.is_some_and(|(renewed, seconds)| {
        Timestamp::now().duration_since(renewed.0) < SignedDuration::from_secs(seconds.into()) + CLOCK_SLACK
    })
}

impl Attendance {
    pub fn wait(self, operator_namespace: &str, key: &Key) -> Option<Wait> {
        let (message, remedy) = match self {
            Self::Present => return None,
            Self::Elsewhere => (
                format!("the operator does not watch the namespace {}", key.namespace),
                "Add it to the installation's watchNamespaces.",
            ),
            Self::Absent => (
                "no operator is running, so nothing is changed or repaired, and status may be out of date".into(),
                "Look at its pods, or run `ashlar up` or `ashlar install`.",
            ),
        };
        let object = ObjectName {
            kind: "Deployment".into(),
            namespace: operator_namespace.into(),
            name: "ashlar-operator".into(),
        };
        Some(Wait { reason: Reason::NoOperator, object, message, ..Default::default() }.with_remedy(remedy))
    }
}
