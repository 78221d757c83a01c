//! Follows a `rabbitmq.com` object to the object that declares what it lacks, and on into its broker's Cluster.

use std::sync::Arc;

use ashlar_api::{ObjectName, Reason, Wait, names};
use ashlar_planner::{AnyObject, Kind, declared_by, topology_status};
use kube::Client;

use crate::stored::api;

type Object = Arc<dyn AnyObject>;

pub fn waits_of(object: &dyn AnyObject) -> Vec<Wait> {
    let status = topology_status(object).cloned().unwrap_or_default();
    let is_ready = status.holds("Ready") && status.observed_generation == object.metadata().generation;
    if is_ready || !status.waits.is_empty() {
        status.waits
    } else {
        vec![super::unseen_change(object.key().object_name())]
    }
}

pub async fn trace(client: &Client, mut object: Object) -> (Vec<ObjectName>, Option<Wait>) {
    let mut chain = Vec::new();
    // The loop ends, because an object depends only on objects of an earlier kind.
    let wait = loop {
        chain.push(object.key().object_name());
        let Some(wait) = waits_of(&*object).into_iter().next() else { return (chain, None) };
        match declarer(client, &*object, &wait).await {
            Some(declarer) => object = declarer,
            None => break wait,
        }
    };
    let ObjectName { kind, namespace, name } = &wait.object;
    let candidates: Vec<&str> = match kind.parse() {
        Ok(Kind::Cluster | Kind::RabbitmqCluster)
            if !matches!(wait.reason, Reason::NotAllowed | Reason::BrokerStopped) =>
        {
            vec![name]
        }
        Ok(Kind::Secret) if wait.reason == Reason::MissingObject => names::prefixes(name).collect(),
        _ => Vec::new(),
    };
    let candidates = candidates.into_iter().map(|name| (namespace.clone(), name.into())).collect();
    super::trace_on(client, chain, wait, candidates).await
}

/// The object in the same namespace that declares the missing vhost, user, exchange or queue, if it is waiting too.
async fn declarer(client: &Client, waiter: &dyn AnyObject, wait: &Wait) -> Option<Object> {
    let mut kinds =
        [Kind::Vhost, Kind::User, Kind::Exchange, Kind::Queue].into_iter().filter(|kind| *kind < waiter.kind());
    let kind = kinds
        .find(|kind| wait.reason == Reason::MissingObject && kind.to_string().to_lowercase() == wait.object.kind)?;
    let broker = |object: &dyn AnyObject| {
        let reference = object.to_json()["spec"]["rabbitmqClusterReference"].take();
        (reference["name"].clone(), reference["connectionSecret"].clone())
    };
    let objects = api(client, kind, waiter.namespace()).list(&Default::default()).await.ok()?;
    objects.into_iter().filter_map(|object| kind.parse(serde_json::to_value(object).ok()?).ok()).find(|other| {
        declared_by(&**other).iter().any(|id| id.object_name() == wait.object)
            && broker(&**other) == broker(waiter)
            && !waits_of(&**other).is_empty()
    })
}
