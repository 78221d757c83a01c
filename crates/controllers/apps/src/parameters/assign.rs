//! One change to the ComponentParameters of a component or sharding, as an OpsRequest or a Parameter requests it.

use std::collections::BTreeMap;

use ashlar_api::{
    Component, ComponentDefinition, Reason, Wait,
    parameters::{
        ComponentParameter, ComponentParameterSpec, ParameterInputs, ParameterPhase, ParameterUpdate, UpdateType,
        UserTemplate,
    },
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::{Context, Event};

use super::{Catalog, Choices, ParameterError};

/// New parameter values and templates for one component or sharding.
pub struct Assignment<'a> {
    /// The one Component of a component, or all shards of a sharding.
    pub components: Vec<&'a Component>,
    /// The new values by key. None removes the key from the file.
    pub values: BTreeMap<String, Option<String>>,
    /// The user's replacements for config templates, by the template's name.
    pub templates: BTreeMap<String, UserTemplate>,
}

/// The state of an [`Assignment`] that has been written.
pub enum AssignmentStatus {
    /// Every pod runs with the new values.
    Finished,
    /// The values have not reached every pod yet.
    InProgress(Wait),
    /// The engine or the schema rejected the values, with this message.
    Rejected(String),
    /// A later request or edit has changed the same keys.
    Overridden,
}

fn phase(object: &ComponentParameter) -> Option<ParameterPhase> {
    object.status.as_ref().filter(|status| status.observed_generation == object.metadata.generation)?.phase
}

fn last_good(object: &ComponentParameter) -> Option<&ComponentParameterSpec> {
    object.status.as_ref()?.applied.as_ref()
}

impl<'a> Assignment<'a> {
    fn objects(&self, ctx: &Context<'a>) -> Result<Vec<&'a ComponentParameter>, Wait> {
        let object = |component: &&Component| {
            let key = Key::new(Kind::ComponentParameter, component.namespace(), component.name());
            ctx.get(&key.namespace, &key.name).ok_or_else(|| key.wait(Reason::Reconciling, "it is being created"))
        };
        self.components.iter().map(object).collect()
    }

    /// Returns `spec` with the values that `source` has for this assignment's keys and templates.
    fn with_values_from(&self, source: &ParameterInputs, spec: &ComponentParameterSpec) -> ComponentParameterSpec {
        let mut inputs = spec.desired.clone().unwrap_or_default();
        let is_own = |key: &String| self.values.contains_key(key);
        inputs.assignments.retain(|key, _| !is_own(key));
        inputs.assignments.extend(source.assignments.clone().into_iter().filter(|(key, _)| is_own(key)));
        inputs.updates.retain(|update| !is_own(&update.key) || source.updates.contains(update));
        let lacking = source.updates.iter().filter(|update| is_own(&update.key) && !inputs.updates.contains(update));
        inputs.updates.extend(lacking.cloned().collect::<Vec<_>>());
        for name in self.templates.keys() {
            inputs.user_config_templates.remove(name);
            if let Some(template) = source.user_config_templates.get(name) {
                inputs.user_config_templates.insert(name.clone(), template.clone());
            }
        }
        let is_worth_writing = spec.desired.is_some() || inputs != ParameterInputs::default();
        ComponentParameterSpec { desired: is_worth_writing.then_some(inputs), ..spec.clone() }
    }

    fn added_to(&self, spec: &ComponentParameterSpec) -> ComponentParameterSpec {
        let mut own = ParameterInputs { user_config_templates: self.templates.clone(), ..Default::default() };
        for (key, value) in self.values.clone() {
            match value {
                Some(value) => _ = own.assignments.insert(key, value),
                None => own.updates.push(ParameterUpdate { key, r#type: UpdateType::Remove, value: None }),
            }
        }
        self.with_values_from(&own, spec)
    }

    /// Runs the checks that need no rendered file.
    pub fn check(&self, ctx: &Context<'a>) -> Result<(), ParameterError> {
        for component in &self.components {
            let engine = ctx
                .require::<ComponentDefinition>("", &component.spec.comp_def)
                .map_err(|wait| ParameterError::MissingDefinition(Box::new(wait)))?;
            let object = ctx.get::<ComponentParameter>(component.namespace(), component.name());
            let spec = object.map(|object| object.spec.clone()).unwrap_or_default();
            let good = object.and_then(last_good);
            Catalog::of(ctx, engine).check(good.map(Choices::of).as_ref(), &Choices::of(&self.added_to(&spec)))?;
        }
        Ok(())
    }

    /// Writes the change. Succeeds once every ComponentParameter has it.
    pub fn write(&self, ctx: &mut Context<'a>) -> Result<(), Wait> {
        let mut result = Ok(());
        for object in self.objects(ctx)? {
            if change(ctx, object, self.added_to(&object.spec)) {
                result = Err(object.key().wait(Reason::Reconciling, "it is being written"));
            }
        }
        result
    }

    /// The worst status among several assignments.
    pub fn combined_status(ctx: &Context<'a>, all: &[Self]) -> AssignmentStatus {
        let severity = |status: &AssignmentStatus| match status {
            AssignmentStatus::Finished => 0,
            AssignmentStatus::InProgress(_) => 1,
            AssignmentStatus::Overridden => 2,
            AssignmentStatus::Rejected(_) => 3,
        };
        all.iter().map(|assignment| assignment.status(ctx)).max_by_key(severity).unwrap_or(AssignmentStatus::Finished)
    }

    fn status(&self, ctx: &Context<'a>) -> AssignmentStatus {
        let objects = match self.objects(ctx) {
            Ok(objects) => objects,
            Err(wait) => return AssignmentStatus::InProgress(wait),
        };
        let message = |object: &ComponentParameter| {
            object.status.as_ref().map(|status| status.message.clone()).unwrap_or_default()
        };
        if objects.iter().any(|object| self.added_to(&object.spec) != object.spec) {
            AssignmentStatus::Overridden
        } else if let Some(failed) = objects.iter().find(|object| phase(object).is_some_and(ParameterPhase::is_failure))
        {
            AssignmentStatus::Rejected(message(failed))
        } else if let Some(unseen) = objects.iter().find(|object| phase(object).is_none()) {
            AssignmentStatus::InProgress(unseen.key().wait(Reason::Reconciling, "its new spec is being applied"))
        } else if let Some(busy) = objects.iter().find(|object| phase(object) != Some(ParameterPhase::Finished)) {
            AssignmentStatus::InProgress(busy.key().wait(Reason::Updating, "its pods are taking the new settings"))
        } else {
            AssignmentStatus::Finished
        }
    }

    /// Reverts a rejected change, so that the next change does not fail because of it. Returns whether that is done.
    ///
    /// Only a ComponentParameter that rejected the change still records the earlier values, so it is reverted last.
    pub fn revert(&self, ctx: &mut Context<'a>) -> bool {
        let mut objects = self.objects(ctx).unwrap_or_default();
        let failed = objects.iter().position(|object| phase(object).is_some_and(ParameterPhase::is_failure));
        let Some(rejecting) = failed.map(|index| objects.remove(index)) else { return true };
        let before = last_good(rejecting).and_then(|spec| spec.desired.clone()).unwrap_or_default();
        let mut undo = |object: &ComponentParameter| change(ctx, object, self.with_values_from(&before, &object.spec));
        let mut is_pending = false;
        for object in objects {
            is_pending |= undo(object);
        }
        !is_pending && !undo(rejecting)
    }
}

/// Writes `spec` if it differs from the object's. Returns whether a write is needed.
fn change(ctx: &mut Context, object: &ComponentParameter, spec: ComponentParameterSpec) -> bool {
    let event = Event::normal("Applied", format!("changed the spec of {}", object.key()));
    spec != object.spec && ctx.edit(object, &ComponentParameter { spec, ..object.clone() }, event)
}
