//! Making the requests that a user has agreed to, as long as what they were shown still holds.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ashlar_api::{Reason, keys::annotation, operations::OpsRequest};
use ashlar_planner::AnyObject;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::api_error::explain;
use crate::connection::Connection;
use crate::status::Status;

/// What a plan or a question depends on.
#[derive(Clone, Default)]
pub struct Basis {
    cluster: OwnerReference,
    generation: Option<i64>,
    is_paused: bool,
    leaders: BTreeSet<String>,
    queue: BTreeSet<String>,
}

impl Basis {
    pub fn of(status: &Status) -> Self {
        let cluster = &status.cluster;
        let pods = status.members.iter().flat_map(|member| member.pods());
        Self {
            cluster: OwnerReference { controller: None, block_owner_deletion: None, ..cluster.as_owner() },
            generation: cluster.metadata.generation,
            is_paused: cluster.flag(annotation::PAUSED)
                || status.why.waits.iter().any(|it| it.reason == Reason::Paused),
            leaders: pods.filter(|pod| pod.is_leader).map(|pod| pod.name.clone()).collect(),
            queue: status.queue.iter().map(|request| request.name().into()).collect(),
        }
    }

    /// Fails if the Cluster is not as it was.
    pub async fn confirm(&self, connection: &Connection) -> Result<()> {
        match self.change(&Self::of(&Status::read(connection, &self.cluster.name).await?)) {
            Some(change) => bail!("the Cluster has changed since this plan: {change}. Nothing was done; ask again"),
            None => Ok(()),
        }
    }

    /// The end of a pause, or of a request that the plan has counted in, is no change.
    fn change(&self, now: &Self) -> Option<String> {
        Some(match now.queue.difference(&self.queue).next() {
            _ if now.cluster.uid != self.cluster.uid => "it was deleted and created again".into(),
            Some(request) => format!("the request {request} was made"),
            _ if now.generation != self.generation => "its spec was edited".into(),
            _ if now.leaders != self.leaders => "another pod is the primary, or none is".into(),
            _ if now.is_paused && !self.is_paused => "it was paused".into(),
            _ => return None,
        })
    }

    /// Requests of the same second go by their names, so one that is to follow others must be made in a later second.
    pub fn delay(&self) -> Duration {
        Duration::from_secs((!self.queue.is_empty()).into())
    }

    /// Ties requests to this very Cluster, so that they cannot act on a later one of its name.
    pub fn bind(&self, requests: &mut [OpsRequest]) {
        requests.iter_mut().for_each(|request| request.metadata.owner_references = Some(vec![self.cluster.clone()]));
    }
}

/// The request of this name may have been made or not.
#[derive(Debug)]
pub struct Unanswered(String);

impl fmt::Display for Unanswered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the result is unknown; see whether ops/{} exists before you ask again", self.0)
    }
}

pub async fn submit(connection: &Connection, request: &OpsRequest) -> Result<()> {
    let Err(error) = connection.api().create(&Default::default(), request).await else { return Ok(()) };
    if matches!(&error, kube::Error::Api(status) if status.code < 500) {
        return Err(explain(error)).context("cannot make the request");
    }
    Err(explain(error)).context(Unanswered(request.name().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_made_in_a_later_second_than_those_that_it_follows() {
        let busy = Basis { queue: BTreeSet::from(["stop".to_owned()]), ..Default::default() };
        assert_eq!([Basis::default().delay().as_secs(), busy.delay().as_secs()], [0, 1]);
    }

    #[test]
    fn a_plan_is_stale_once_what_it_counted_on_has_changed() {
        let names = |name: &str| BTreeSet::from([name.to_owned()]);
        let shown = Basis { leaders: names("db-0"), queue: names("restart"), ..Default::default() };
        let another = OwnerReference { uid: "2".into(), ..Default::default() };
        for (now, words) in [
            (Basis { leaders: names("db-2"), ..shown.clone() }, "another pod is the primary"),
            (Basis { queue: names("scale"), ..shown.clone() }, "the request scale was made"),
            (Basis { generation: Some(2), ..shown.clone() }, "its spec was edited"),
            (Basis { is_paused: true, ..shown.clone() }, "it was paused"),
            (Basis { cluster: another, ..shown.clone() }, "created again"),
        ] {
            assert!(shown.change(&now).is_some_and(|change| change.contains(words)), "{words}");
        }
        let paused = Basis { is_paused: true, ..shown.clone() };
        assert_eq!(paused.change(&Basis { queue: BTreeSet::new(), ..shown }), None);
    }
}
