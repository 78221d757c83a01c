//! One change to the ComponentParameters of a member, as an OpsRequest or a Parameter asks for it.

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

use super::{Catalog, Choices};

pub struct Assignment<'a> {
    /// The member's one, or its shards.
    pub components: Vec<&'a Component>,
    /// None takes the key out of the file.
    pub values: BTreeMap<String, Option<String>>,
    pub templates: BTreeMap<String, UserTemplate>,
}

pub enum Verdict {
    Finished,
    Underway(Wait),
    /// With what the engine, or the schema, had against it.
    Refused(String),
    /// Someone has written something else meanwhile.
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

    /// `spec` with what `source` has for this change's keys.
    fn carry(&self, source: &ParameterInputs, spec: &ComponentParameterSpec) -> ComponentParameterSpec {
        let mut inputs = spec.desired.clone().unwrap_or_default();
        let is_own = |key: &String| self.values.contains_key(key);
        inputs.assignments.retain(|key, _| !is_own(key));
        inputs.assignments.extend(source.assignments.clone().into_iter().filter(|(key, _)| is_own(key)));
        inputs.updates.retain(|update| !is_own(&update.key) || source.updates.contains(update));
        let lacking = source.updates.iter().filter(|it| is_own(&it.key) && !inputs.updates.contains(it));
        inputs.updates.extend(lacking.cloned().collect::<Vec<_>>());
        for name in self.templates.keys() {
            inputs.user_config_templates.remove(name);
            inputs
                .user_config_templates
                .extend(source.user_config_templates.get(name).map(|it| (name.clone(), it.clone())));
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
        self.carry(&own, spec)
    }

    /// What can be refused without rendering a file.
    pub fn check(&self, ctx: &Context<'a>) -> Result<(), String> {
        for component in &self.components {
            let engine =
                ctx.require::<ComponentDefinition>("", &component.spec.comp_def).map_err(|it| it.to_string())?;
            let object = ctx.get::<ComponentParameter>(component.namespace(), component.name());
            let spec = object.map(|it| it.spec.clone()).unwrap_or_default();
            let good = object.and_then(last_good);
            Catalog::of(ctx, engine).check(good.map(Choices::of).as_ref(), &Choices::of(&self.added_to(&spec)))?;
        }
        Ok(())
    }

    /// Succeeds once every ComponentParameter has the change.
    pub fn write(&self, ctx: &mut Context<'a>) -> Result<(), Wait> {
        let objects = self.objects(ctx)?;
        let pending = objects.iter().filter(|object| change(ctx, object, self.added_to(&object.spec))).last();
        pending.map_or(Ok(()), |object| Err(object.key().wait(Reason::Reconciling, "it is being written")))
    }

    /// The worst of several.
    pub fn verdict_of(ctx: &Context<'a>, all: &[Self]) -> Verdict {
        let gravity = |verdict: &Verdict| match verdict {
            Verdict::Finished => 0,
            Verdict::Underway(_) => 1,
            Verdict::Overridden => 2,
            Verdict::Refused(_) => 3,
        };
        all.iter().map(|it| it.verdict(ctx)).max_by_key(gravity).unwrap_or(Verdict::Finished)
    }

    pub fn verdict(&self, ctx: &Context<'a>) -> Verdict {
        let objects = match self.objects(ctx) {
            Ok(objects) => objects,
            Err(wait) => return Verdict::Underway(wait),
        };
        let message =
            |object: &ComponentParameter| object.status.as_ref().map(|it| it.message.clone()).unwrap_or_default();
        if objects.iter().any(|object| self.added_to(&object.spec) != object.spec) {
            Verdict::Overridden
        } else if let Some(failed) = objects.iter().find(|it| phase(it).is_some_and(ParameterPhase::is_failure)) {
            Verdict::Refused(message(failed))
        } else if let Some(unseen) = objects.iter().find(|it| phase(it).is_none()) {
            Verdict::Underway(unseen.key().wait(Reason::Reconciling, "its new spec is being applied"))
        } else if let Some(busy) = objects.iter().find(|it| phase(it) != Some(ParameterPhase::Finished)) {
            Verdict::Underway(busy.key().wait(Reason::Updating, "its pods are taking the new settings"))
        } else {
            Verdict::Finished
        }
    }

    /// Takes a refused change out again, so that it does not spoil the next. Returns whether that is done.
    ///
    /// One that has refused it is the only witness of what was before, so it comes last.
    pub fn take_back(&self, ctx: &mut Context<'a>) -> bool {
        let mut objects = self.objects(ctx).unwrap_or_default();
        let failed = objects.iter().position(|it| phase(it).is_some_and(ParameterPhase::is_failure));
        let Some(witness) = failed.map(|index| objects.remove(index)) else { return true };
        let before = last_good(witness).and_then(|spec| spec.desired.clone()).unwrap_or_default();
        let mut undo = |object: &ComponentParameter| change(ctx, object, self.carry(&before, &object.spec));
        objects.into_iter().filter(|object| undo(object)).count() == 0 && !undo(witness)
    }
}

/// Returns whether a write is needed.
fn change(ctx: &mut Context, object: &ComponentParameter, spec: ComponentParameterSpec) -> bool {
    let event = Event::normal("Applied", format!("changed the spec of {}", object.key()));
    spec != object.spec && ctx.edit(object, &ComponentParameter { spec, ..object.clone() }, event)
}
