//! Tracks the readiness of all objects of one kind through a watch. Names must be unique across namespaces.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ashlar_planner::Kind;
use futures::StreamExt;
use kube::{
    ResourceExt,
    core::DynamicObject,
    runtime::{
        WatchStreamExt,
        watcher::{Event, watcher},
    },
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::server::Server;

/// A wait fails when no object has changed for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Default)]
pub struct States {
    /// The ready objects, with the time at which each became ready.
    pub ready: HashMap<String, Instant>,
    /// The objects that are not ready, with the reason of their first wait.
    pub waiting: HashMap<String, String>,
    /// The role label of each pod.
    pub roles: HashMap<String, String>,
}

pub struct Tracker {
    states: watch::Receiver<States>,
    _task: AbortOnDropHandle<()>,
}

impl Tracker {
    pub fn watch(server: &Server, kind: Kind) -> Self {
        let (sender, states) = watch::channel(States::default());
        let events = watcher(server.everywhere(kind), Default::default()).default_backoff().for_each(move |event| {
            match event {
                Ok(Event::Apply(object) | Event::InitApply(object)) => {
                    sender.send_modify(|states| states.update(kind, &object))
                }
                Ok(Event::Delete(object)) => sender.send_modify(|states| states.remove(&object.name_any())),
                _ => {}
            }
            std::future::ready(())
        });
        Self { states, _task: AbortOnDropHandle::new(tokio::spawn(events)) }
    }

    pub async fn until(&self, test: impl Fn(&States) -> bool) -> Result<()> {
        let mut states = self.states.clone();
        while !test(&states.borrow_and_update()) {
            let change = tokio::time::timeout(STALL_TIMEOUT, states.changed()).await;
            let stuck = || format!("{:?}", Vec::from_iter(self.states.borrow().waiting.iter().take(5)));
            change.with_context(|| format!("nothing moves, and these are not ready: {}", stuck()))??;
        }
        Ok(())
    }

    pub async fn until_ready(&self, name: &str) -> Result<()> {
        self.until(|states| states.ready.contains_key(name)).await
    }

    /// Returns how long after `start` each object became ready, in ascending order.
    pub fn times(&self, start: Instant) -> Vec<Duration> {
        let mut times = Vec::from_iter(self.states.borrow().ready.values().map(|time| time.duration_since(start)));
        times.sort();
        times
    }
}

impl States {
    fn update(&mut self, kind: Kind, object: &DynamicObject) {
        let name = object.name_any();
        let status = &object.data["status"];
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        let is_ready = match kind {
            Kind::Cluster => status["phase"] == "Running",
            _ => conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True"),
        };
        let since = self.ready.get(&name).copied().unwrap_or_else(Instant::now);
        self.remove(&name);
        if let Some(role) = object.labels().get(ashlar_api::keys::label::ROLE) {
            self.roles.insert(name.clone(), role.clone());
        }
        if is_ready {
            self.ready.insert(name, since);
        } else {
            self.waiting.insert(name, status["waits"][0]["reason"].as_str().unwrap_or_default().into());
        }
    }

    fn remove(&mut self, name: &str) {
        self.ready.remove(name);
        self.waiting.remove(name);
        self.roles.remove(name);
    }
}
