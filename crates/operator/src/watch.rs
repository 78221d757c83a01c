//! Watches: our own objects whole, and of everybody else's only the names.

use std::{collections::HashMap, fmt::Debug, time::Duration};

use ashlar_api::keys::label;
use ashlar_planner::{Key, Kind, Source, Store};
use futures::StreamExt;
use kube::{
    Api, Client, Resource,
    core::{ApiResource, DynamicObject, PartialObjectMeta},
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::controller::{Inbox, Message};

/// Small pages keep the peak of memory low while a watch starts.
const PAGE_SIZE: u32 = 100;
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(8);

pub type Watch = (Kind, Source);

pub enum Change {
    Listing,
    /// With the object, unless it is someone else's.
    Seen(Key, u64, Option<Value>),
    Listed,
    Deleted(Key, u64),
}

/// Applies changes to the store. A list replaces what its watch delivered before.
pub struct Watches {
    /// For each watch that is listing, what it has not mentioned yet.
    unconfirmed: HashMap<Watch, HashMap<Key, u64>>,
    never_listed: Vec<Watch>,
}

impl Watches {
    pub fn start(client: &Client, inbox: &Inbox, tasks: &mut JoinSet<()>) -> Self {
        let mut never_listed = Vec::new();
        for &kind in Kind::ALL {
            let selector = |relation| {
                if kind.is_cached_whole() {
                    String::new()
                } else {
                    format!("{}{relation}{}", label::MANAGED_BY, label::MANAGER)
                }
            };
            let whole = |object: DynamicObject| serde_json::to_value(object).ok();
            tasks.spawn(follow(client.clone(), (kind, Source::Managed), selector("="), inbox.clone(), whole));
            never_listed.push((kind, Source::Managed));
            // Other people's pods change all the time, and no planner reads them.
            if !kind.is_cached_whole() && kind != Kind::Pod {
                let outline = |_: PartialObjectMeta<DynamicObject>| None;
                tasks.spawn(follow(client.clone(), (kind, Source::Foreign), selector("!="), inbox.clone(), outline));
                never_listed.push((kind, Source::Foreign));
            }
        }
        Self { unconfirmed: HashMap::new(), never_listed }
    }

    /// Until then, an object that is not in the store may well exist.
    pub fn are_synced(&self) -> bool {
        self.never_listed.is_empty()
    }

    pub fn apply(&mut self, store: &mut Store, watch: Watch, change: Change) {
        let (kind, source) = watch;
        match change {
            Change::Listing => _ = self.unconfirmed.insert(watch, store.keys(kind, source)),
            Change::Seen(key, version, object) => {
                self.unconfirmed.get_mut(&watch).map(|keys| keys.remove(&key));
                match object {
                    Some(object) => store.put(kind, object),
                    None => store.put_outline(key, version),
                }
            }
            Change::Listed => {
                for (key, version) in self.unconfirmed.remove(&watch).unwrap_or_default() {
                    store.remove(key, version, source);
                }
                self.never_listed.retain(|other| *other != watch);
            }
            Change::Deleted(key, version) => store.remove(key, version, source),
        }
    }
}

async fn follow<K>(client: Client, watch: Watch, selector: String, inbox: Inbox, content: fn(K) -> Option<Value>)
where
    K: Resource<DynamicType = ApiResource> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let kind = watch.0;
    let config = watcher::Config::default().labels(&selector).page_size(PAGE_SIZE);
    let mut events = watcher::watcher(Api::<K>::all_with(client, &kind.resource()), config).boxed();
    let identify = |object: &K| {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        let metadata = object.meta();
        let key = Key { kind, namespace: text(&metadata.namespace), name: text(&metadata.name) };
        (key, text(&metadata.resource_version).parse().unwrap_or_default())
    };
    let (mut pause, mut failed_at) = (FIRST_RETRY, tokio::time::Instant::now());
    while let Some(event) = events.next().await {
        let change = match event {
            Ok(Event::Init) => Change::Listing,
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let (key, version) = identify(&object);
                Change::Seen(key, version, content(object))
            }
            Ok(Event::InitDone) => Change::Listed,
            Ok(Event::Delete(object)) => {
                let (key, version) = identify(&object);
                Change::Deleted(key, version)
            }
            Err(error) => {
                tracing::warn!("cannot watch {}: {error}", kind.resource().plural);
                pause = if failed_at.elapsed() > 2 * LAST_RETRY { FIRST_RETRY } else { LAST_RETRY.min(2 * pause) };
                failed_at = tokio::time::Instant::now();
                tokio::time::sleep(pause).await;
                continue;
            }
        };
        inbox.send(Message::Changed(watch, change)).await;
    }
}
