//! The ways in which a planner changes objects. None of them writes when nothing would change.

use ashlar_api::{
    Reason, Wait,
    keys::{annotation, finalizer},
};
use ashlar_kinds::{AnyObject, Key, Object, json_of};
use serde::Serialize;
use serde_json::{Value, json};

use super::Context;
use crate::{
    Event, Verb, Write, Written,
    digest::{self, digest},
};

/// How often a write may lose a race before that is reported.
const QUIET_ATTEMPTS: u32 = 5;
/// How long ordinary progress may go unreported. It leaves time to pass a cause up to the Cluster within 5 s.
const UNREPORTED_SECONDS: i64 = 3;
/// How the API server refuses a role, or a binding, that has more rights than the operator.
pub const ESCALATION_REFUSED: &str = "is attempting to grant RBAC permissions not currently held";
pub const ALLOW_ESCALATION: &str = "Set the installation's value addOnRoles to true. In the sandbox, run `ashlar up`.";

impl<'a> Context<'a> {
    /// Returns false if this very write was accepted before and the object has not changed since.
    pub(super) fn write(&mut self, key: Key, verb: Verb, body: Value, events: Vec<Event>) -> bool {
        if self.pause.is_some() && verb != Verb::Report {
            return true;
        }
        let digest = digest::of_json(&body);
        let last = self.input.history.writes.get(&(key.clone(), verb));
        self.refusals += usize::from(matches!(last, Some(Written::Refused { stale: false, .. })));
        match last {
            Some(Written::Accepted { digest: last, version })
                if *last == digest && self.store.version(&key) == Some(*version) =>
            {
                self.plan.spared.push((key, verb));
                return false;
            }
            Some(Written::Refused { message, stale, attempts, retry_at }) if !self.has_elapsed(*retry_at, 0) => {
                if *stale && *attempts < QUIET_ATTEMPTS {
                    self.retrying = true;
                } else {
                    let (reason, remedy) = match message.contains("is forbidden: User ") && message.contains(" cannot ")
                    {
                        _ if message.contains(ESCALATION_REFUSED) => (Reason::Forbidden, ALLOW_ESCALATION),
                        true => (Reason::Forbidden, "Restore the operator's ClusterRole."),
                        false => (Reason::WriteRefused, "Remove the cause. The request is repeated."),
                    };
                    self.wait(
                        key.wait(reason, format!("the API server refused to {verb} it: {message}")).with_remedy(remedy),
                    );
                }
            }
            _ => self.plan.writes.push(Write { key, verb, body, digest, events }),
        }
        true
    }

    pub fn create(&mut self, object: &impl Object, event: Option<Event>) {
        self.write(object.key(), Verb::Create, object.to_json(), event.into_iter().collect());
    }

    /// Asks what the API server would say to this creation. The next pass has the answer.
    pub fn create_dry_run(&mut self, object: &impl Object) {
        self.write(object.key(), Verb::DryRun, object.to_json(), Vec::new());
    }

    /// Whether a creation has just been refused for want of its namespace, and is not yet due to be tried again.
    pub fn lacks_namespace(&self, key: &Key) -> bool {
        let absence = format!("namespaces {:?} not found", key.namespace);
        match self.input.history.writes.get(&(key.clone(), Verb::Create)) {
            Some(Written::Refused { message, retry_at, .. }) => *retry_at > self.now() && message.contains(&absence),
            _ => false,
        }
    }

    pub fn dry_run_result(&self, key: &Key) -> Option<crate::Refusal> {
        let Written::Refused { message, stale, .. } = self.input.history.writes.get(&(key.clone(), Verb::DryRun))?
        else {
            return None;
        };
        Some(crate::Refusal { message: message.clone(), stale: *stale })
    }

    /// Makes the object so. Returns it once it is, and until then the reason why it is not.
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
        let is_so =
            |live: &&T| self.store.meets(&key, &desired, || covers(&live.to_json(), body.insert(stamped(&desired))));
        if let Some(live) = live.filter(is_so) {
            return Ok(live);
        }
        let mut body = body.unwrap_or_else(|| stamped(&desired));
        live.into_iter().for_each(|live| body["metadata"]["uid"] = live.uid().into());
        let is_pending = self.write(key.clone(), Verb::Apply, body, Vec::new());
        live.filter(|_| !is_pending).ok_or_else(|| key.wait(Reason::Reconciling, "it is being written"))
    }

    /// Whether [`Self::ensure`] would have nothing of ours to change.
    pub fn is_applied(&self, desired: &impl Object) -> bool {
        let key = desired.key();
        let applied = self.get_any(&key).and_then(|live| live.annotation(annotation::APPLIED));
        self.store.meets(&key, desired, || false) || Some(digest(desired).as_str()) == applied
    }

    /// Like [`Self::ensure`], where nothing depends on the result.
    pub fn apply<T: Object>(&mut self, desired: T) {
        let result = self.ensure(desired);
        self.attempt(result);
    }

    /// Merges `patch` into this very object, and not into a successor of the same name.
    pub fn patch(&mut self, object: &dyn AnyObject, patch: Value, event: Option<Event>) {
        self.modify(object, Verb::Patch, patch, event);
    }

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
    /// Returns false once the server has shown that it makes nothing more of this.
    pub fn edit<T: Object>(&mut self, object: &T, edited: &T, event: Event) -> bool {
        let version =
            json!({"op": "replace", "path": "/metadata/resourceVersion", "value": object.metadata().resource_version});
        let changes = json_patch::diff(&object.to_json(), &edited.to_json());
        // The types fill in defaults that the stored object may lack, and `add` also replaces a field.
        let lenient = |mut change: Value| {
            let is_field = change["path"].as_str().is_some_and(|path| !path.ends_with(|it: char| it.is_ascii_digit()));
            if change["op"] == "replace" && is_field {
                change["op"] = "add".into();
            }
            change
        };
        let body = changes.0.iter().map(json_of).map(lenient).chain([version]).collect();
        self.write(object.key(), Verb::Edit, body, vec![event])
    }

    /// Returns whether the annotation is on record.
    pub fn annotate(&mut self, object: &dyn AnyObject, name: &str, value: &str, event: Option<Event>) -> bool {
        let is_set = object.annotation(name) == Some(value);
        if !is_set {
            self.patch(object, json!({"metadata": {"annotations": {name: value}}}), event);
        }
        is_set
    }

    pub fn delete(&mut self, object: &dyn AnyObject, event: Option<Event>) {
        if !object.is_terminating() {
            let options = json!({"preconditions": {"uid": object.uid()}, "propagationPolicy": "Background"});
            self.write(object.key(), Verb::Delete, options, event.into_iter().collect());
        }
    }

    /// For a deletion that is right only as long as the object is as it was seen.
    pub fn delete_unchanged(&mut self, object: &dyn AnyObject, event: Event) {
        let preconditions = json!({"uid": object.uid(), "resourceVersion": object.metadata().resource_version});
        let options = json!({"preconditions": preconditions, "propagationPolicy": "Background"});
        self.write(object.key(), Verb::Delete, options, vec![event]);
    }

    /// Adds a finalizer. Returns whether it is there.
    pub fn add_finalizer(&mut self, object: &dyn AnyObject, name: &str) -> bool {
        let is_held = object.has_finalizer(name);
        if !is_held && !object.is_terminating() {
            let finalizers: Vec<&str> = finalizers(object).chain([name]).collect();
            self.patch_if_unchanged(object, json!({"metadata": {"finalizers": finalizers}}));
        }
        is_held
    }

    /// Removes all of our finalizers.
    pub fn remove_our_finalizers(&mut self, object: &dyn AnyObject) {
        self.remove_finalizers(object, &finalizer::ALL);
    }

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

    /// Gives the object this controller, or none. Returns whether it is so.
    pub fn set_owner(&mut self, object: &dyn AnyObject, owner: Option<&dyn AnyObject>) -> bool {
        let is_so = object.controller().map(|controller| controller.uid.as_str()) == owner.map(AnyObject::uid);
        if !is_so {
            let others = object.metadata().owner_references.iter().flatten().filter(|it| it.controller != Some(true));
            let owners: Vec<_> = others.cloned().chain(owner.map(AnyObject::as_owner)).collect();
            self.patch_if_unchanged(object, json!({"metadata": {"ownerReferences": owners}}));
        }
        is_so
    }

    /// Whether this pass has found nothing to write so far.
    pub fn is_settled(&self) -> bool {
        self.plan.writes.is_empty() && self.plan.mutation.is_none() && !self.retrying
    }

    /// Only a pass that writes nothing else reports, so a status never describes a state that is about to change.
    pub fn report<S>(&mut self, object: &dyn AnyObject, old: Option<&S>, new: &S, events: Vec<Event>)
    where
        S: Serialize + PartialEq,
    {
        if self.is_settled() {
            self.report_now(object, old, new, events);
        }
    }

    /// For a step on the way. If the next comes soon enough, it is never written.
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

    /// For another planner's object, whatever else this pass writes.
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

    /// Stores one field of the status whatever else the pass writes, and only if nobody has changed the object.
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

fn stamped(desired: &impl Object) -> Value {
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
