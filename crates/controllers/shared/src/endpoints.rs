//! Whether Kubernetes has brought a Service's endpoints up to date.
//!
//! After an outage of the API server, its controller may put a Service off for a quarter of an hour, or give it up. Any
//! change to the Service makes it try again.

use std::collections::{HashMap, HashSet};

use ashlar_api::{Reason, keys::annotation};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Scope};
use k8s_openapi::api::{
    core::v1::{Pod, Service},
    discovery::v1::EndpointSlice,
};

use crate::pods;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
/// Far more than an update of the endpoints takes. It is also the first interval between reminders.
const TIMEOUT_SECONDS: i64 = 10;
/// The interval doubles until it is this many times as long.
const MAX_INTERVAL_PERIODS: i64 = 32;

type ByLabel<'a> = HashMap<(&'a String, &'a String), Vec<&'a Pod>>;

/// Reports each Service whose endpoints have lacked a ready pod for too long, and annotates it as a reminder.
///
/// `scope` holds the pods that the Services select, and the slices, which inherit their Service's labels.
pub fn follow_up(ctx: &mut Context, scope: &Scope, services: &[&Service]) {
    if services.is_empty() {
        return;
    }
    let mut slices = HashMap::<&str, Vec<&EndpointSlice>>::new();
    for slice in ctx.list::<EndpointSlice>(scope) {
        slices.entry(slice.label(SERVICE_LABEL)).or_default().push(slice);
    }
    let mut ready = ByLabel::new();
    // Kubernetes lists no pod that lacks an address.
    let is_due = |pod: &&Pod| pods::is_ready(pod) && pod.status.as_ref().is_some_and(|status| status.pod_ip.is_some());
    for pod in ctx.list::<Pod>(scope).into_iter().filter(is_due) {
        for label in pod.metadata.labels.iter().flatten() {
            ready.entry(label).or_default().push(pod);
        }
    }
    for service in services {
        // A Service with no slice at all is not judged: the operator's watch may be the one that is behind.
        let Some(pod) = slices.get(service.name()).and_then(|own| left_out(service, own, &ready)) else { continue };
        let since = ctx.first_seen(format!("{} lacks {}", service.uid(), pod.uid()));
        let (last, next) = reminders(ctx.now().duration_since(since).as_secs() / TIMEOUT_SECONDS);
        ctx.has_elapsed(since, next * TIMEOUT_SECONDS);
        if last > 0 {
            ctx.annotate(*service, annotation::RESYNC, &format!("{since:.0}/{last}"), None);
            let message = format!("Kubernetes has not added the ready pod {} to its endpoints", pod.name());
            let wait = service.key().wait(Reason::EndpointsStale, message);
            ctx.wait(wait.with_remedy("If this lasts, check kube-controller-manager."));
        }
    }
}

/// When the last reminder was due and when the next is, in periods of [`TIMEOUT_SECONDS`].
fn reminders(periods: i64) -> (i64, i64) {
    let Some(doublings) = periods.checked_ilog2() else { return (0, 1) };
    let interval = MAX_INTERVAL_PERIODS.min(1 << doublings);
    let last = periods - periods % interval;
    (last, last + interval)
}

fn left_out<'a>(service: &'a Service, slices: &[&EndpointSlice], ready: &ByLabel<'a>) -> Option<&'a Pod> {
    let selector = service.spec.as_ref()?.selector.as_ref()?;
    // With a Service for each pod, its rarest label leaves one pod to look at.
    let candidates = selector.iter().map(|label| ready.get(&label)).min_by_key(|pods| pods.map(Vec::len))??;
    let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
    let serving = endpoints
        .filter(|endpoint| endpoint.conditions.as_ref().is_none_or(|conditions| conditions.ready != Some(false)));
    let listed: HashSet<&str> = serving.filter_map(|endpoint| endpoint.target_ref.as_ref()?.uid.as_deref()).collect();
    let is_selected = |pod: &Pod| {
        pod.metadata
            .labels
            .as_ref()
            .is_some_and(|own| selector.iter().all(|(name, value)| own.get(name) == Some(value)))
    };
    candidates.iter().copied().find(|pod| is_selected(pod) && !listed.contains(pod.uid()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_interval_between_reminders_doubles_up_to_a_limit() {
        let times = std::iter::successors(Some(0), |periods| Some(super::reminders(*periods).1));
        assert_eq!(Vec::from_iter(times.take(10)), [0, 1, 2, 4, 8, 16, 32, 64, 96, 128]);
        assert_eq!([-3, 3, 100].map(super::reminders), [(0, 1), (2, 4), (96, 128)]);
    }
}
