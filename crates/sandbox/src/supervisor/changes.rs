//! The watch loop that the supervisor's small controllers share.

use std::collections::HashMap;
use std::fmt::Debug;
use std::pin::pin;

use anyhow::Result;
use futures::StreamExt;
use kube::runtime::watcher::Event;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::{MissedTickBehavior, interval};

/// Calls `act` for every object of a kind and for each change to it. A failed call is repeated until it succeeds or
/// the object is gone, and does not delay other objects.
pub async fn for_each_change<K>(client: &Client, act: impl AsyncFn(&K) -> Result<()>)
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut events = pin!(watcher(Api::<K>::all(client.clone()), Default::default()).default_backoff());
    let mut retry = interval(super::RETRY_DELAY * 5);
    retry.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut failed = HashMap::new();
    loop {
        let due = tokio::select! {
            _ = retry.tick() => failed.drain().map(|(_, object)| object).collect(),
            Some(event) = events.next() => match event {
                Ok(Event::Apply(object) | Event::InitApply(object)) => vec![object],
                Ok(Event::Delete(object)) => {
                    failed.remove(&object.uid());
                    continue;
                }
                Ok(Event::Init) => {
                    failed.clear();
                    continue;
                }
                Ok(Event::InitDone) | Err(_) => continue,
            },
        };
        for object in due {
            failed.remove(&object.uid());
            if let Err(error) = act(&object).await {
                tracing::warn!("{} {}: {error:#}", K::kind(&()), object.name_any());
                failed.insert(object.uid(), object);
            }
        }
    }
}
