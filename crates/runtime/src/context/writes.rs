//! The ways in which a controller changes objects.
//!
//! Each method only adds a request to the plan. A request that the API server has accepted is not repeated while its
//! object is unchanged, and one that it has refused becomes a wait until its retry is due.

use ashlar_api::{
    Reason, Wait,
    keys::{annotation, finalizer},
};
use ashlar_kinds::{AnyObject, Key, Object, json_of};
use serde::Serialize;
use serde_json::{Value, json};

use super::Context;
use crate::{
    ALLOW_ESCALATION, Event, Refusal, RefusalCause, Verb, Write, Written,
    digest::{self, digest},
};

/// How often a write may lose a race before that is reported.
const QUIET_ATTEMPTS: u32 = 5;
/// How long ordinary progress may go unreported. It leaves time to pass a cause up to the Cluster within 5 s.
const UNREPORTED_SECONDS: i64 = 3;

impl<'a> Context<'a> {
    /// Returns false if the same write was accepted before, and the object has not changed since.
    pub(super) fn write(&mut self, key: Key, verb: Verb, body: Value, events: Vec<Event>) -> bool {
        if self.pause.is_some() && verb != Verb::Report {
            return true;
        }
        let digest = digest::of_json(&body);
        let last = self.input.history.writes.get(&(key.clone(), verb));
        self.refusals += usize::from(matches!(last, Some(Written::Refused { refusal, .. }) if !refusal.is_stale()));
        match last {
            Some(Written::Accepted { digest: last, version })
                if *last == digest && self.store.version(&key) == Some(*version) =>
            {
                self.plan.skipped.push((key, verb));
                return false;
            }
            Some(Written::Refused { refusal, attempts, retry_at }) if !self.has_elapsed(*retry_at, 0) => {
                if refusal.is_stale() && *attempts < QUIET_ATTEMPTS {
                    self.retrying = true;
                } else {
                    let (reason, remedy) = match refusal.cause {
                        RefusalCause::Escalation => (Reason::Forbidden, ALLOW_ESCALATION),
                        RefusalCause::NotAuthorized => (Reason::Forbidden, "Restore the operator's ClusterRole."),
                        _ => (Reason::WriteRefused, "Remove the cause. The request is repeated."),
                    };
                    let message = format!("the API server refused to {verb} it: {}", refusal.message);
                    self.wait(key.wait(reason, message).with_remedy(remedy));
                }
            }
            _ => self.plan.writes.push(Write { key, verb, body, digest, events }),
        }
        true
    }

    /// Creates the object. An object of that name that exists already is never changed.
    pub fn create(&mut self, object: &impl Object, event: Option<Event>) {
        self.write(object.key(), Verb::Create, object.to_json(), event.into_iter().collect());
    }

    /// Asks what the API server would say to this creation. The next reconcile has the answer in
    /// [`Self::dry_run_result`].
    pub fn create_dry_run(&mut self, object: &impl Object) {
        self.write(object.key(), Verb::DryRun, object.to_json(), Vec::new());
    }

    /// Whether a creation has just been refused because its namespace does not exist, and is not yet due again.
    pub fn lacks_namespace(&self, key: &Key) -> bool {
        match self.input.history.writes.get(&(key.clone(), Verb::Create)) {
            Some(Written::Refused { refusal, retry_at, .. }) => {
                *retry_at > self.now() && refusal.cause == RefusalCause::NamespaceMissing
            }
            _ => false,
        }
    }

    /// The answer to [`Self::create_dry_run`], once there is one. See [`Verb::DryRun`].
    pub fn dry_run_result(&self, key: &Key) -> Option<Refusal> {
        match self.input.history.writes.get(&(key.clone(), Verb::DryRun))? {
            Written::Refused { refusal, .. } => Some(refusal.clone()),
            Written::Accepted { .. } => None,
        }
    }

    /// Creates or updates the object by server-side apply. Returns the live object once it has all that `desired` has.
    ///
    /// Fields that others have added are kept. An object that [belongs to someone else](Self::check_ownership) is never
    /// written. Until the object is as desired, the result is the reason why it is not.
    pub fn ensure<T: Object>(&mut self, desired: T) -> Result<&'a T, Wait> {
        let key = desired.key();
        let live = self.get::<T>(&key.namespace, &key.name);
        if let Some(live) = live {
            self.check_ownership(live, desired.controller())?;
            if self.repair_only && live.controller().is_some() {
                return Ok(live);
            }
        }
        // The digest notices what we no longer want; the comparison notices what others have changed.
        let mut body = None;
        let is_satisfied = |live: &&T| {
            self.store.satisfies(&key, &desired, || covers(&live.to_json(), body.insert(with_digest(&desired))))
        };
        if let Some(live) = live.filter(is_satisfied) {
            return Ok(live);
        }
        let mut body = body.unwrap_or_else(|| with_digest(&desired));
        if let Some(live) = live {
            body["metadata"]["uid"] = live.uid().into();
        }
        let is_pending = self.write(key.clone(), Verb::Apply, body, Vec::new());
        live.filter(|_| !is_pending).ok_or_else(|| key.wait(Reason::Reconciling, "it is being written"))
    }

    /// Whether `desired` is what was last applied. Changes that others have made since do not count.
    pub fn is_applied(&self, desired: &impl Object) -> bool {
        let key = desired.key();
        let applied = self.get_any(&key).and_then(|live| live.annotation(annotation::APPLIED));
        self.store.satisfies(&key, desired, || false) || Some(digest(desired).as_str()) == applied
    }

    /// As [`Self::ensure`], where nothing depends on the result. An obstacle is recorded as a wait.
    pub fn apply<T: Object>(&mut self, desired: T) {
        let result = self.ensure(desired);
        self.attempt(result);
    }

    /// Merges `patch` into this object. The write fails if another object has taken its name.
    pub fn patch(&mut self, object: &dyn AnyObject, patch: Value, event: Option<Event>) {
        self.modify(object, Verb::Patch, patch, event);
    }

    /// As [`Self::patch`], with another kind of patch.
    pub fn modify(&mut self, object: &dyn AnyObject, verb: Verb, mut patch: Value, event: Option<Event>) {
        patch["metadata"]["uid"] = object.uid().into();
        self.write(object.key(), verb, patch, event.into_iter().collect());
    }

    /// Merges `patch` only if nobody has changed the object since it was read.
    pub fn patch_if_unchanged(&mut self, object: &dyn AnyObject, mut patch: Value) {
        patch["metadata"]["resourceVersion"] = json!(object.metadata().resource_version);
        self.patch(object, patch, None);
    }

    /// Changes only what differs, also inside lists, and only if nobody has changed the object since it was read.
    /// Returns false once the API server has accepted this same edit, and the object has not changed since.
    pub fn edit<T: Object>(&mut self, object: &T, edited: &T, event: Event) -> bool {
        let version =
            json!({"op": "replace", "path": "/metadata/resourceVersion", "value": object.metadata().resource_version});
        let changes = json_patch::diff(&object.to_json(), &edited.to_json());
        // The types fill in defaults that the stored object may lack, and `add` also replaces a field.
        let lenient = |mut change: Value| {
            let is_field = change["path"]
                .as_str()
                .is_some_and(|path| !path.ends_with(|character: char| character.is_ascii_digit()));
            if change["op"] == "replace" && is_field {
                change["op"] = "add".into();
            }
            change
        };
        let body = changes.0.iter().map(json_of).map(lenient).chain([version]).collect();
        self.write(object.key(), Verb::Edit, body, vec![event])
    }

    /// Sets an annotation. Returns whether the object has it already, so that a step can wait until it is stored.
    pub fn annotate(&mut self, object: &dyn AnyObject, name: &str, value: &str, event: Option<Event>) -> bool {
        let is_set = object.annotation(name) == Some(value);
        if !is_set {
            self.patch(object, json!({"metadata": {"annotations": {name: value}}}), event);
        }
        is_set
    }

    /// Deletes this object, and never another that has taken its name. Does nothing if it is terminating.
    pub fn delete(&mut self, object: &dyn AnyObject, event: Option<Event>) {
        if !object.is_terminating() {
            let options = json!({"preconditions": {"uid": object.uid()}, "propagationPolicy": "Background"});
            self.write(object.key(), Verb::Delete, options, event.into_iter().collect());
        }
    }

    /// Deletes the object only if nobody has changed it since it was read.
    pub fn delete_unchanged(&mut self, object: &dyn AnyObject, event: Event) {
        let preconditions = json!({"uid": object.uid(), "resourceVersion": object.metadata().resource_version});
        let options = json!({"preconditions": preconditions, "propagationPolicy": "Background"});
        self.write(object.key(), Verb::Delete, options, vec![event]);
    }

    /// Adds a finalizer, unless the object is terminating. Returns whether the object has it already.
    pub fn add_finalizer(&mut self, object: &dyn AnyObject, name: &str) -> bool {
        let is_present = object.has_finalizer(name);
        if !is_present && !object.is_terminating() {
            let finalizers: Vec<&str> = finalizers(object).chain([name]).collect();
            self.patch_if_unchanged(object, json!({"metadata": {"finalizers": finalizers}}));
        }
        is_present
    }

    /// Removes all of our finalizers.
    pub fn remove_our_finalizers(&mut self, object: &dyn AnyObject) {
        self.remove_finalizers(object, &finalizer::ALL);
    }

    /// Removes these finalizers, only if nobody has changed the object since it was read.
    pub fn remove_finalizers(&mut self, object: &dyn AnyObject, names: &[&str]) {
        self.remove_finalizers_with_event(object, names, None);
    }

    pub fn remove_finalizers_with_event(&mut self, object: &dyn AnyObject, names: &[&str], event: Option<Event>) {
        if names.iter().any(|name| object.has_finalizer(name)) {
            let rest: Vec<&str> = finalizers(object).filter(|name| !names.contains(name)).collect();
            let metadata = json!({"finalizers": rest, "resourceVersion": object.metadata().resource_version});
            self.patch(object, json!({"metadata": metadata}), event);
        }
    }

    /// Makes `owner` the object's controller, or leaves it with none. Returns whether that is so already.
    pub fn set_owner(&mut self, object: &dyn AnyObject, owner: Option<&dyn AnyObject>) -> bool {
        let is_set = object.controller().map(|controller| controller.uid.as_str()) == owner.map(AnyObject::uid);
        if !is_set {
            let others =
                object.metadata().owner_references.iter().flatten().filter(|owner| owner.controller != Some(true));
            let owners: Vec<_> = others.cloned().chain(owner.map(AnyObject::as_owner)).collect();
            self.patch_if_unchanged(object, json!({"metadata": {"ownerReferences": owners}}));
        }
        is_set
    }

    /// Whether this reconcile has found nothing to write so far, and waits to retry no write.
    pub fn is_settled(&self) -> bool {
        self.plan.writes.is_empty() && self.plan.mutation.is_none() && !self.retrying
    }

    /// Replaces the status, if it differs and nobody has changed the object since it was read.
    ///
    /// Does nothing unless the reconcile [is settled](Self::is_settled), so a status never describes a state that is
    /// about to change.
    pub fn report<S>(&mut self, object: &dyn AnyObject, old: Option<&S>, new: &S, events: Vec<Event>)
    where
        S: Serialize + PartialEq,
    {
        if self.is_settled() {
            self.report_now(object, old, new, events);
        }
    }

    /// As [`Self::report`], after a delay of a few seconds. A status that is outdated by then is never written.
    pub fn report_in_time<S>(&mut self, object: &dyn AnyObject, old: Option<&S>, new: &S)
    where
        S: Serialize + PartialEq,
    {
        if self.is_settled() && old != Some(new) {
            let since = self.first_seen("unreported progress".into());
            if self.has_elapsed(since, UNREPORTED_SECONDS) {
                self.report(object, old, new, Vec::new());
            }
        }
    }

    /// Merges these fields into the status of an object whose controller does not run, and keeps the others.
    pub fn patch_status(&mut self, key: &Key, status: Value) {
        self.write(key.clone(), Verb::Report, json!({"status": status}), Vec::new());
    }

    /// As [`Self::report`], whatever else this reconcile writes. This is for an object of another controller.
    pub fn report_now<S>(&mut self, object: &dyn AnyObject, old: Option<&S>, new: &S, events: Vec<Event>)
    where
        S: Serialize + PartialEq,
    {
        if old != Some(new) {
            let mut status = json_of(new);
            mark_removals(&json_of(&old), &mut status);
            let patch = json!({"metadata": {"resourceVersion": object.metadata().resource_version}, "status": status});
            self.write(object.key(), Verb::Report, patch, events);
        }
    }

    /// Stores one field of the status whatever else the reconcile writes, and only if nobody has changed the object.
    pub fn report_field<S: Serialize>(
        &mut self,
        object: &dyn AnyObject,
        name: &str,
        old: Option<&S>,
        new: &S,
        event: Option<Event>,
    ) {
        let mut field = json_of(new);
        mark_removals(&json_of(&old), &mut field);
        let metadata = json!({"resourceVersion": object.metadata().resource_version});
        let patch = json!({"metadata": metadata, "status": {name: field}});
        self.write(object.key(), Verb::Report, patch, event.into_iter().collect());
    }
}

fn with_digest(desired: &impl Object) -> Value {
    let mut body = desired.to_json();
    body["metadata"]["annotations"][annotation::APPLIED] = digest::of_json(&body).into();
    body
}

fn finalizers(object: &dyn AnyObject) -> impl Iterator<Item = &str> {
    object.metadata().finalizers.iter().flatten().map(String::as_str)
}

/// Whether `live` has all that `desired` has.
fn covers(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (Value::Object(live), Value::Object(desired)) => desired.iter().all(|(name, value)| {
            let held = live.get(name).unwrap_or(&Value::Null);
            // A selector with a further label selects something else.
            if name == "selector" { held == value } else { covers(held, value) }
        }),
        (Value::Array(live), Value::Array(desired)) => {
            let mut rest = live.iter();
            desired.iter().all(|value| rest.any(|held| covers(held, value)))
        }
        (Value::Null, Value::Object(desired)) => desired.is_empty(),
        (Value::Null, Value::Array(desired)) => desired.is_empty(),
        _ => live == desired,
    }
}

/// Turns `new` into the merge patch that leads to it from `old`.
pub fn mark_removals(old: &Value, new: &mut Value) {
    if let (Value::Object(old), Value::Object(new)) = (old, new) {
        for (name, value) in old {
            mark_removals(value, new.entry(name).or_insert(Value::Null));
        }
    }
}
