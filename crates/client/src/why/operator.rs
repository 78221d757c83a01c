//! Whether an operator is running and watches an object, according to its Lease.

use ashlar_api::{ObjectName, Reason, Wait, keys::annotation, names};
use ashlar_planner::Key;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, ResourceExt};

/// Allows for a difference between this machine's clock and the operator's.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum OperatorState {
    Watching,
    /// The operator runs, but does not watch the object's namespace.
    WatchingOthers,
    Absent,
}

/// `None` if the user may not read the Lease.
pub async fn state(client: &Client, operator_namespace: &str, key: &Key) -> Option<OperatorState> {
    let leases = Api::<Lease>::namespaced(client.clone(), operator_namespace);
    let mut held = leases.get_opt(names::LEASE).await.ok()?.filter(is_held);
    if held.is_none() && key.kind.is_topology() {
        held = leases.get_opt(names::TOPOLOGY_LEASE).await.ok()?.filter(is_held);
    }
    let Some(lease) = held else { return Some(OperatorState::Absent) };
    let watched = lease.annotations().get(annotation::WATCHED_NAMESPACES).filter(|_| key.kind.is_namespaced());
    let is_seen = watched.is_none_or(|names| names.split(',').any(|name| name == key.namespace));
    Some(if is_seen { OperatorState::Watching } else { OperatorState::WatchingOthers })
}

fn is_held(lease: &Lease) -> bool {
    let held =
        lease.spec.as_ref().filter(|spec| spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()));
    let Some(spec) = held else { return false };
    let (Some(renewed), Some(seconds)) = (&spec.renew_time, spec.lease_duration_seconds) else { return false };
    Timestamp::now().duration_since(renewed.0) < SignedDuration::from_secs(seconds.into()) + CLOCK_SLACK
}

impl OperatorState {
    /// The wait to show in place of the object's own, if no operator will act on the object.
    pub fn wait(self, operator_namespace: &str, key: &Key) -> Option<Wait> {
        let (message, remedy) = match self {
            Self::Watching => return None,
            Self::WatchingOthers => (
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
