//! Carries out a plan's requests, one after the other, and makes no choice of its own.

use std::{sync::Arc, time::Duration};

use ashlar_planner::{
    Document, Event, Key, Kind, Refusal, Verb, Write,
    broker::{Change, Failure, Mutation, Poll},
    vault,
};
use http::{HeaderValue, header::CONTENT_TYPE};
use jiff::Timestamp;
use kube::{
    Client, Resource,
    api::{Patch, PatchParams, PostParams},
    core::{DynamicObject, Request},
};
use serde_json::{Value, json};

use crate::{
    inbox::{Inbox, Message},
    log::Reconcile,
    management::Management,
    refusal,
    vault::VaultReader,
};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MANAGER: &str = "ashlar";

#[derive(Clone)]
pub struct Executor {
    pub client: Client,
    pub inbox: Inbox,
}

impl Executor {
    /// Reads foreign objects, each with the version that the store has of its name.
    pub async fn fetch(self, reconcile: Reconcile, keys: Vec<(Key, u64)>) {
        for (key, version) in keys {
            let result = self.send(requests(&key).get(&key.name, &Default::default())).await;
            if let Some(refusal) = result.as_ref().err().filter(|refusal| !refusal.is_stale()) {
                reconcile.warn(format_args!("cannot read {key}: {}", refusal.message));
                tokio::time::sleep(Duration::from_secs(2)).await;
            } else {
                self.inbox.send(Message::Fetched(key, version, result.ok())).await;
            }
        }
        self.inbox.send(Message::Finished(reconcile.key)).await;
    }

    /// Sends the writes, and then the Events of those that succeeded. `uid` is that of the reconciled object.
    pub async fn write(self, reconcile: Reconcile, uid: String, writes: Vec<Write>) {
        let mut events = Vec::new();
        for mut write in writes {
            let key = &write.key;
            let verb = write.verb;
            let mut result = self.send(request(&write)).await;
            match &mut result {
                Ok(_) if verb == Verb::Report => {
                    reconcile.info(format_args!("status: {}", summary(&write.body["status"])))
                }
                Ok(_) => reconcile.info(format_args!("{verb} {key}")),
                Err(refusal) => {
                    // The server quotes the whole object when it cannot decode a patch.
                    if key.kind == Kind::Secret && refusal.message.contains('{') {
                        refusal.message.truncate(refusal.message.find('{').unwrap_or_default());
                    }
                    let log = if refusal.is_stale() { Reconcile::debug } else { Reconcile::warn };
                    log(&reconcile, format_args!("cannot {verb} {key}: {}", refusal.message));
                }
            }
            if result.is_ok() {
                events.append(&mut write.events);
            }
            self.inbox.send(Message::Wrote(reconcile.key.clone(), Box::new(write), result)).await;
        }
        // The next reconcile does not wait for the Events. One that is lost costs nothing: the status says the same.
        self.inbox.send(Message::Finished(reconcile.key.clone())).await;
        for event in events {
            self.record(&reconcile, &uid, event).await;
        }
    }

    pub async fn poll(self, broker: Management, poll: Poll) {
        let listings = broker.poll(&poll.queries).await;
        self.inbox.send(Message::Polled(poll, listings)).await;
    }

    pub async fn poll_vault(self, reader: Arc<VaultReader>, poll: vault::Poll) {
        let listings = vault::listings(&poll, reader.read(&poll.server.connection).await);
        self.inbox.send(Message::PolledVault(poll, listings)).await;
    }

    pub async fn mutate(self, broker: Management, reconcile: Reconcile, uid: String, mut mutation: Mutation) {
        let outcome = broker.change(&mutation.change).await;
        let id = mutation.change.id();
        let verb = if matches!(mutation.change, Change::Put(..)) { "declare" } else { "delete" };
        match &outcome.result {
            Ok(()) => reconcile.info(format_args!("{verb} {id}")),
            Err(Failure::Guarded(cause)) => reconcile.debug(format_args!("cannot {verb} {id} yet: {cause}")),
            Err(Failure::Unreachable(cause) | Failure::Refused(cause) | Failure::NotTaken(cause)) => {
                reconcile.warn(format_args!("cannot {verb} {id}: {cause}"))
            }
        }
        let event = mutation.event.take().filter(|_| outcome.failure(&mutation.change).is_none());
        self.inbox.send(Message::Mutated(reconcile.key.clone(), Box::new((mutation, outcome)))).await;
        if let Some(event) = event {
            self.record(&reconcile, &uid, event).await;
        }
    }

    async fn record(&self, reconcile: &Reconcile, uid: &str, Event { warning, reason, message }: Event) {
        let key = &reconcile.key;
        let now = format!("{:.0}", Timestamp::now());
        let event = json!({
            "metadata": {"generateName": format!("{}-", key.name)},
            "involvedObject": {
                "apiVersion": key.kind.resource().api_version,
                "kind": key.kind.resource().kind,
                "namespace": key.namespace,
                "name": key.name,
                "uid": uid,
            },
            "type": if warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message,
            "source": {"component": MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let namespace = if key.namespace.is_empty() { "default" } else { &key.namespace };
        let events = Request::new(format!("/api/v1/namespaces/{namespace}/events"));
        if let Err(refusal) = self.send(events.create(&Default::default(), event.to_string().into())).await {
            reconcile.debug(format_args!("cannot record an event: {}", refusal.message));
        }
    }

    async fn send(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Document, Refusal> {
        let request = request.map_err(|error| Refusal::other(error.to_string()))?;
        match tokio::time::timeout(REQUEST_TIMEOUT, self.client.request_text(request)).await {
            // The parser's error might quote a Secret.
            Ok(Ok(answer)) => Document::parse(&answer).map_err(|_| Refusal::other("its answer cannot be understood")),
            Ok(Err(kube::Error::Api(status))) => Err(refusal::from_status(&status)),
            Ok(Err(error)) => Err(Refusal::other(error.to_string())),
            Err(_) => Err(Refusal::other("no answer in time")),
        }
    }
}

fn requests(key: &Key) -> Request {
    let namespace = Some(key.namespace.as_str()).filter(|namespace| !namespace.is_empty());
    Request::new(DynamicObject::url_path(&key.kind.resource(), namespace))
}

fn request(Write { key, verb, body, .. }: &Write) -> Result<http::Request<Vec<u8>>, kube::core::request::Error> {
    let requests = requests(key);
    let name = &key.name;
    let bytes = || body.to_string().into_bytes();
    // Validation is off: to warn of unknown fields, which nobody would read, the server parses an applied object twice.
    let own = PatchParams { field_manager: Some(MANAGER.into()), ..Default::default() }.validation_ignore();
    match verb {
        Verb::Create | Verb::DryRun => {
            requests.create(&PostParams { field_manager: own.field_manager, dry_run: *verb == Verb::DryRun }, bytes())
        }
        Verb::Apply => requests.patch(name, &own.force(), &Patch::Apply(body)),
        Verb::Patch => requests.patch(name, &own, &Patch::Merge(body)),
        Verb::Edit => requests.patch(name, &own, &Patch::Merge(body)).map(|mut request| {
            request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json-patch+json"));
            request
        }),
        Verb::Update => requests.patch(name, &own, &Patch::Strategic(body)),
        Verb::Resize => requests.patch_subresource("resize", name, &own, &Patch::Strategic(body)),
        Verb::Report => requests.patch_subresource("status", name, &own, &Patch::Merge(body)),
        Verb::Delete => Ok(requests.delete(name, &Default::default())?.map(|_| bytes())),
    }
}

fn summary(status: &Value) -> String {
    let wait = serde_json::from_value::<ashlar_api::Wait>(status["waits"][0].clone()).ok();
    let wait = wait.map(|wait| format!("waiting for {wait}"));
    let parts = [status["phase"].as_str(), wait.as_deref().or(status["message"].as_str())];
    let summary = parts.into_iter().flatten().collect::<Vec<_>>().join(", ");
    if summary.is_empty() { "in order".into() } else { summary }
}
