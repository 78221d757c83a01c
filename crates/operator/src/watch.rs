//! The watches: of whole objects for our own, and of names alone for all others.

use std::{collections::HashMap, fmt::Debug, sync::Arc, time::Duration};

use ashlar_api::keys::label;
use ashlar_planner::{Document, Family, Key, Kind, Settings, Source, Store, WatchFailure, Watched, registry};
use futures::StreamExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client, Resource,
    core::{ApiResource, DynamicObject, DynamicResourceScope, PartialObjectMeta},
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use crate::{
    inbox::{Inbox, Message, Watch, WatchEvent, WatchRefusal},
    unparsed::Unparsed,
};

/// Small pages keep the peak of memory low while a watch starts.
const PAGE_SIZE: u32 = 100;
/// For kinds whose objects are small and many.
const BULK_PAGE_SIZE: u32 = 1000;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(8);

/// Applies the watches' events to the store. A list replaces what its watch delivered before.
pub struct Watches {
    /// For each watch that is listing, the stored objects that the list has not mentioned yet.
    unconfirmed: HashMap<Watch, HashMap<Key, u64>>,
    never_listed: Vec<Watch>,
    refused: HashMap<Watch, WatchRefusal>,
}

impl Watches {
    pub fn start(client: &Client, settings: &Settings, inbox: &Inbox, tasks: &mut JoinSet<()>) -> Self {
        let mut never_listed = Vec::new();
        let scopes = |&kind: &Kind| match &settings.watched_namespaces {
            names if names.is_empty() || !kind.is_namespaced() => vec![(kind, None)],
            names => names.iter().map(|name| (kind, Some(Arc::from(name.as_str())))).collect(),
        };
        let kinds =
            Kind::ALL.iter().filter(|kind| settings.controllers.iter().any(|family| registry().reads(*family, **kind)));
        for (kind, namespace) in kinds.flat_map(scopes) {
            let registration = registry().get(kind);
            let watch = |source| Watch { kind, source, namespace: namespace.clone() };
            let selector = |relation| {
                if registration.cache.watched == Watched::All {
                    String::new()
                } else {
                    format!("{}{relation}{}", label::MANAGED_BY, label::MANAGER)
                }
            };
            let whole = |object: Unparsed| Some(object.document);
            tasks.spawn(run_watch(client.clone(), watch(Source::Managed), selector("="), inbox.clone(), whole));
            never_listed.push(watch(Source::Managed));
            if registration.cache.watched == Watched::OursAndNamesOfOthers {
                let name_only = |_: PartialObjectMeta<DynamicObject>| None;
                tasks.spawn(run_watch(
                    client.clone(),
                    watch(Source::Foreign),
                    selector("!="),
                    inbox.clone(),
                    name_only,
                ));
                never_listed.push(watch(Source::Foreign));
            }
        }
        Self { unconfirmed: HashMap::new(), never_listed, refused: HashMap::new() }
    }

    /// Whether every watch has been listed or refused. No controller may run before that.
    pub fn have_started(&self) -> bool {
        self.never_listed.iter().all(|watch| self.refused.contains_key(watch))
    }

    pub fn apply(&mut self, store: &mut Store, watch: Watch, watch_event: WatchEvent) {
        let Watch { kind, source, .. } = watch;
        let had_started =
            matches!(watch_event, WatchEvent::Listed | WatchEvent::Refused(_)).then(|| self.have_started());
        match watch_event {
            WatchEvent::Listing => {
                let mut keys = store.keys(kind, source);
                keys.retain(|key, _| watch.namespace.as_deref().is_none_or(|namespace| key.namespace == namespace));
                self.unconfirmed.insert(watch, keys);
            }
            WatchEvent::Seen(key, version, object) => {
                if let Some(keys) = self.unconfirmed.get_mut(&watch) {
                    keys.remove(&key);
                }
                match object {
                    Some(object) => store.put_document(kind, &object),
                    None => store.put_name(key, version),
                }
            }
            WatchEvent::Listed => {
                for (key, version) in self.unconfirmed.remove(&watch).unwrap_or_default() {
                    store.remove_from_watch(key, version, source);
                }
                self.never_listed.retain(|other| *other != watch);
            }
            WatchEvent::Deleted(key, version) => store.remove_from_watch(key, version, source),
            WatchEvent::Refused(Some(refusal)) => _ = self.refused.insert(watch, refusal),
            WatchEvent::Refused(None) => _ = self.refused.remove(&watch),
        }
        let Some(had_started) = had_started else { return };
        if !had_started && self.have_started() {
            tracing::info!("the caches are filled");
        }
        for family in Family::ALL {
            store.set_watch_failure(family, self.watch_failure(family));
        }
    }

    fn watch_failure(&self, family: Family) -> Option<WatchFailure> {
        let matters = |watch: &Watch| {
            let is_absent = self.refused.get(watch).is_some_and(|refusal| refusal.is_absent);
            registry().reads(family, watch.kind) && (!is_absent || registry().requires(family, watch.kind))
        };
        let refused = self.refused.iter().filter(|(watch, _)| matters(watch));
        let (kind, message) = refused.map(|(watch, refusal)| (watch.kind, &refusal.message)).min()?;
        Some(WatchFailure { kind, message: message.clone(), is_total: self.never_listed.iter().any(matters) })
    }
}

async fn run_watch<K>(client: Client, watch: Watch, selector: String, inbox: Inbox, content: fn(K) -> Option<Document>)
where
    K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>
        + Clone
        + DeserializeOwned
        + Debug
        + Send
        + 'static,
{
    let kind = watch.kind;
    let page_size = if registry().get(kind).is_bulk { BULK_PAGE_SIZE } else { PAGE_SIZE };
    let config = watcher::Config::default().labels(&selector).page_size(page_size);
    let api = match &watch.namespace {
        Some(namespace) => Api::<K>::namespaced_with(client.clone(), namespace, &kind.resource()),
        None => Api::all_with(client.clone(), &kind.resource()),
    };
    let mut events = watcher::watcher(api.clone(), config.clone()).boxed();
    let identify = |object: &K| {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        let metadata = object.meta();
        let key = Key { kind, namespace: text(&metadata.namespace), name: text(&metadata.name) };
        (key, text(&metadata.resource_version).parse().unwrap_or_default())
    };
    let mut delay = FIRST_RETRY_DELAY;
    let mut failed_at = tokio::time::Instant::now();
    let mut is_refused = false;
    while let Some(event) = events.next().await {
        let watch_event = match event {
            Ok(Event::Init) => WatchEvent::Listing,
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let (key, version) = identify(&object);
                WatchEvent::Seen(key, version, content(object))
            }
            Ok(Event::InitDone) => WatchEvent::Listed,
            Ok(Event::Delete(object)) => {
                let (key, version) = identify(&object);
                WatchEvent::Deleted(key, version)
            }
            Err(error) => {
                let refusal = refusal_of(&error);
                let is_absent = refusal.as_ref().is_some_and(|refusal| refusal.is_absent);
                if is_absent {
                    tracing::info!("there is no CRD for {}; waiting for one", kind.resource().plural);
                } else {
                    tracing::warn!("cannot watch {}: {error}", kind.resource().plural);
                }
                delay = if failed_at.elapsed() > 2 * MAX_RETRY_DELAY {
                    FIRST_RETRY_DELAY
                } else {
                    MAX_RETRY_DELAY.min(2 * delay)
                };
                failed_at = tokio::time::Instant::now();
                if refusal.is_some() {
                    inbox.send(Message::Changed(watch.clone(), WatchEvent::Refused(refusal))).await;
                    // A watch that merely resumes says nothing until something changes, so it starts over with a list.
                    events = watcher::watcher(api.clone(), config.clone()).boxed();
                    is_refused = true;
                }
                if is_absent {
                    await_crd(&client, kind).await;
                }
                tokio::time::sleep(delay).await;
                continue;
            }
        };
        let has_recovered = is_refused && matches!(watch_event, WatchEvent::Listed);
        inbox.send(Message::Changed(watch.clone(), watch_event)).await;
        if has_recovered {
            inbox.send(Message::Changed(watch.clone(), WatchEvent::Refused(None))).await;
            is_refused = false;
        }
    }
}

/// Returns when the CRD exists, or cannot be watched.
async fn await_crd(client: &Client, kind: Kind) {
    let ApiResource { plural, group, .. } = kind.resource();
    let crds = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client.clone());
    let mut events =
        watcher::watcher(crds, watcher::Config::default().fields(&format!("metadata.name={plural}.{group}"))).boxed();
    while let Some(Ok(Event::Init | Event::InitDone | Event::Delete(_))) = events.next().await {}
}

fn refusal_of(error: &watcher::Error) -> Option<WatchRefusal> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    let status = match error {
        InitialListFailed(kube::Error::Api(status)) | WatchStartFailed(kube::Error::Api(status)) => status,
        WatchFailed(kube::Error::Api(status)) | WatchError(status) => status,
        _ => return None,
    };
    matches!(status.code, 403 | 404)
        .then(|| WatchRefusal { message: status.message.clone(), is_absent: status.code == 404 })
}
