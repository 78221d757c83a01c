//! Creates the requests that a user has confirmed, provided that the Cluster is still as it was shown to them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ashlar_api::{Reason, keys::annotation, operations::OpsRequest};
use ashlar_planner::AnyObject;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::api_error::explain;
use crate::connection::Connection;
use crate::status::Status;

/// The state of a Cluster that a plan or a confirmation was based on.
#[derive(Clone, Default)]
pub struct Baseline {
    cluster: OwnerReference,
    generation: Option<i64>,
    is_paused: bool,
    leaders: BTreeSet<String>,
    queue: BTreeSet<String>,
}

impl Baseline {
    pub fn of(status: &Status) -> Self {
        let cluster = &status.cluster;
        let pods = status.components.iter().flat_map(|component| component.pods());
        Self {
            cluster: OwnerReference { controller: None, block_owner_deletion: None, ..cluster.as_owner() },
            generation: cluster.metadata.generation,
            is_paused: cluster.flag(annotation::PAUSED)
                || status.why.waits.iter().any(|wait| wait.reason == Reason::Paused),
            leaders: pods.filter(|pod| pod.is_leader).map(|pod| pod.name.clone()).collect(),
            queue: status.queue.iter().map(|request| request.name().into()).collect(),
        }
    }

    /// Fails if the Cluster has changed in a way that makes the plan out of date.
    pub async fn confirm(&self, connection: &Connection) -> Result<()> {
        match self.change(&Self::of(&Status::read(connection, &self.cluster.name).await?)) {
            Some(change) => bail!("the Cluster has changed since this plan: {change}. Nothing was done; ask again"),
            None => Ok(()),
        }
    }

    /// Describes what has changed. The end of a pause, or of a request that the plan took into account, does not count.
    fn change(&self, now: &Self) -> Option<String> {
        if now.cluster.uid != self.cluster.uid {
            Some("it was deleted and created again".into())
        } else if let Some(request) = now.queue.difference(&self.queue).next() {
            Some(format!("the request {request} was made"))
        } else if now.generation != self.generation {
            Some("its spec was edited".into())
        } else if now.leaders != self.leaders {
            Some("another pod is the primary, or none is".into())
        } else if now.is_paused && !self.is_paused {
            Some("it was paused".into())
        } else {
            None
        }
    }

    /// How long to wait before creating a request. The operator orders requests of the same second by name, so a
    /// request that must follow others has to be created in a later second.
    pub fn delay(&self) -> Duration {
        if self.queue.is_empty() { Duration::ZERO } else { Duration::from_secs(1) }
    }

    /// Makes this Cluster the owner of the requests, so that they cannot act on a later Cluster of the same name.
    pub fn bind(&self, requests: &mut [OpsRequest]) {
        for request in requests {
            request.metadata.owner_references = Some(vec![self.cluster.clone()]);
        }
    }
}

/// The API server gave no clear answer, so the request of this name may or may not have been created.
#[derive(Debug, thiserror::Error)]
#[error("the result is unknown; see whether ops/{0} exists before you ask again")]
pub struct UnknownOutcome(String);

/// Creates the request. Any failure but a refusal by the API server carries [`UnknownOutcome`].
pub async fn submit(connection: &Connection, request: &OpsRequest) -> Result<()> {
    let Err(error) = connection.api().create(&Default::default(), request).await else { return Ok(()) };
    if matches!(&error, kube::Error::Api(status) if status.code < 500) {
        return Err(explain(error)).context("cannot make the request");
    }
    Err(explain(error)).context(UnknownOutcome(request.name().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_made_in_a_later_second_than_those_that_it_follows() {
        let busy = Baseline { queue: BTreeSet::from(["stop".to_owned()]), ..Default::default() };
        assert_eq!([Baseline::default().delay().as_secs(), busy.delay().as_secs()], [0, 1]);
    }

    #[test]
    fn a_plan_is_stale_once_what_it_counted_on_has_changed() {
        let names = |name: &str| BTreeSet::from([name.to_owned()]);
        let shown = Baseline { leaders: names("db-0"), queue: names("restart"), ..Default::default() };
        let another = OwnerReference { uid: "2".into(), ..Default::default() };
        for (now, words) in [
            (Baseline { leaders: names("db-2"), ..shown.clone() }, "another pod is the primary"),
            (Baseline { queue: names("scale"), ..shown.clone() }, "the request scale was made"),
            (Baseline { generation: Some(2), ..shown.clone() }, "its spec was edited"),
            (Baseline { is_paused: true, ..shown.clone() }, "it was paused"),
            (Baseline { cluster: another, ..shown.clone() }, "created again"),
        ] {
            assert!(shown.change(&now).is_some_and(|change| change.contains(words)), "{words}");
        }
        let paused = Baseline { is_paused: true, ..shown.clone() };
        assert_eq!(paused.change(&Baseline { queue: BTreeSet::new(), ..shown }), None);
    }
}
