//! The steps of a Rollout for one component.

use ashlar_api::{
    Cluster, ClusterComponent, ClusterSharding, CreateStrategy, Phase, Reason, ReplaceStrategy, Rollout,
    RolloutComponent, RolloutProgress, Wait,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{lookup, ordinals};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::Time, util::intstr::IntOrString};

use super::templates::{self, Templates};

#[derive(PartialEq)]
pub enum Next {
    /// Only the Rollout's status has changed.
    Record,
    /// The Cluster was edited. The text describes the edit for an Event.
    Edit(String),
    Done,
}

#[derive(Clone, Copy)]
enum Strategy<'a> {
    InPlace,
    Replace(&'a ReplaceStrategy),
    Create(&'a CreateStrategy),
}

/// One entry of a Rollout, with the component that it changes.
pub struct ComponentRollout<'a> {
    rollout: &'a Rollout,
    cluster: &'a Cluster,
    desired: &'a RolloutComponent,
    /// The component as the Cluster has it now. For a sharding, its template.
    spec: &'a ClusterComponent,
    sharding: Option<&'a ClusterSharding>,
    strategy: Strategy<'a>,
    templates: Templates<'a>,
}

impl<'a> ComponentRollout<'a> {
    pub fn new(rollout: &'a Rollout, cluster: &'a Cluster, desired: &'a RolloutComponent) -> Result<Self, Wait> {
        let given = &desired.strategy;
        let strategy = match (&given.inplace, &given.replace, &given.create) {
            (Some(_), None, None) => Strategy::InPlace,
            (None, Some(replace), None) => Strategy::Replace(replace),
            (None, None, Some(create)) => Strategy::Create(create),
            _ => {
                return Err(rollout
                    .key()
                    .invalid(format!("{} needs one of inplace, replace and create", desired.name)));
            }
        };
        let sharding = cluster.spec.shardings.iter().find(|sharding| sharding.name == desired.name);
        let spec = lookup::spec(cluster, &desired.name)?;
        let templates = Templates::of(rollout, desired);
        Ok(Self { rollout, cluster, desired, spec, sharding, strategy, templates })
    }

    pub fn name(&self) -> &'a str {
        &self.desired.name
    }

    pub fn is_sharding(&self) -> bool {
        self.sharding.is_some()
    }

    fn shards(&self) -> i32 {
        self.sharding.map_or(1, |sharding| sharding.shards.max(1))
    }

    fn invalid(&self, fault: impl std::fmt::Display) -> Wait {
        self.rollout.key().invalid(format!("{}: {fault}", self.name()))
    }

    /// Refuses a rollout that could not be finished.
    pub fn check(&self, ctx: &Context) -> Result<(), Wait> {
        let settings = &self.spec.settings;
        let has_own_pods = |sharding: &ClusterSharding| {
            sharding
                .shard_templates
                .iter()
                .any(|template| template.replicas.is_some() || !template.instances.is_empty())
        };
        match self.strategy {
            Strategy::InPlace => {}
            Strategy::Create(create)
                if create.promotion.as_ref().is_some_and(|promotion| promotion.condition.is_some()) =>
            {
                return Err(Wait {
                    reason: Reason::Unsupported,
                    ..self.invalid("promotion.condition is not acted on")
                });
            }
            _ if !settings.instances.is_empty() && !settings.flat_instance_ordinal => {
                return Err(self.invalid("it has instance templates without flatInstanceOrdinal, so use inplace"));
            }
            _ if self.sharding.is_some_and(has_own_pods) => {
                return Err(self.invalid("a shard template has its own replicas or instances, so use inplace"));
            }
            _ => {}
        }
        let mut finished = self.cluster.clone();
        self.set_version(&mut finished)?;
        ashlar_apps::dry_run(ctx, &finished, &[self.name()])
    }

    pub fn await_running(&self, ctx: &Context) -> Result<(), Wait> {
        let cluster = self.cluster;
        let name = self.name();
        let status =
            lookup::status(cluster, name).filter(|status| status.observed_generation == cluster.metadata.generation);
        if status.is_some_and(|status| status.up_to_date && status.phase == Some(Phase::Running)) {
            return Ok(());
        }
        let components = lookup::components(ctx, cluster, name);
        let own = components.iter().flat_map(|component| &component.status).flat_map(|status| &status.waits);
        let cause = own.chain(cluster.status.iter().flat_map(|status| &status.waits)).next().cloned();
        Err(cause.unwrap_or_else(|| cluster.key().wait(Reason::WrongPhase, format!("{name} is not Running"))))
    }

    /// The component as it is before the first step.
    pub fn first_record(&self) -> RolloutProgress {
        let chosen = lookup::status(self.cluster, self.name()).cloned().unwrap_or_default();
        RolloutProgress {
            name: self.name().into(),
            replicas: self.spec.settings.replicas.saturating_mul(self.shards()),
            comp_def: chosen.comp_def,
            service_version: chosen.service_version,
            sharding_def: self.sharding.map(|sharding| sharding.sharding_def.clone()).unwrap_or_default(),
            ..Default::default()
        }
    }

    /// How many pods of each Component are to be new, out of `before`.
    fn goal(&self, before: i32) -> Result<i32, Wait> {
        let is_partial = matches!(self.strategy, Strategy::Create(_));
        let percent =
            |text: &str| Some((text.trim().strip_suffix('%')?.parse::<u16>().ok()? as i64 * before as i64 + 99) / 100);
        let goal = match &self.desired.replicas {
            None | Some(IntOrString::Int(0)) => Some(if is_partial { 1 } else { before }),
            Some(IntOrString::Int(number)) => Some(*number),
            Some(IntOrString::String(text)) => text.trim().parse().ok().or_else(|| percent(text)?.try_into().ok()),
        };
        match goal {
            Some(goal) if goal == before || (is_partial && (1..before).contains(&goal)) => Ok(goal),
            _ if is_partial => Err(self.invalid(format!("replicas must be from 1 to {before}, or a percentage"))),
            _ => Err(self.invalid(format!("only create takes some pods; replicas must be {before}, or left out"))),
        }
    }

    /// Plans the next step. The component must be Running and up to date.
    pub fn next(&self, ctx: &mut Context, record: &mut RolloutProgress, edited: &mut Cluster) -> Result<Next, Wait> {
        let before = record.replicas / self.shards();
        let goal = self.goal(before)?;
        let new = self.templates.replicas(self.spec);
        let extra = self.spec.settings.replicas - before;
        let step = match self.strategy {
            Strategy::InPlace => None,
            _ if !(0..=new).contains(&extra) => {
                let wait = self.invalid(format!("it had {before} replicas, and something else has changed that"));
                return Err(wait.with_remedy("Undo that, or delete the Rollout."));
            }
            Strategy::Replace(replace) => {
                self.record_counts(ctx, record, new, extra);
                self.replace(ctx, replace, record, (new < goal, extra > 0), edited)?
            }
            Strategy::Create(create) => {
                self.record_counts(ctx, record, new, extra);
                self.create(ctx, create, record, (goal - new, extra > 0), edited)?
            }
        };
        step.map_or_else(|| self.finish(record, goal == before, edited), Ok)
    }

    fn record_counts(&self, ctx: &Context, record: &mut RolloutProgress, new: i32, extra: i32) {
        let [new, rolled_out, canaries] =
            [new, new - extra, self.templates.canaries(self.spec)].map(|count| count.saturating_mul(self.shards()));
        if new > record.new_replicas {
            record.last_scale_up_timestamp = now(ctx);
        }
        if rolled_out > record.rolled_out_replicas {
            record.last_scale_down_timestamp = now(ctx);
        }
        record.new_replicas = new;
        record.rolled_out_replicas = rolled_out;
        record.canary_replicas = canaries;
    }

    fn replace(
        &self,
        ctx: &mut Context,
        strategy: &ReplaceStrategy,
        record: &mut RolloutProgress,
        (lacks_new, has_extra): (bool, bool),
        edited: &mut Cluster,
    ) -> Result<Option<Next>, Wait> {
        if has_extra {
            self.delay(
                ctx,
                "scaleDownDelaySeconds",
                strategy.scale_down_delay_seconds,
                &record.last_scale_up_timestamp,
            )?;
            return self.remove_one(ctx, record, edited).map(Some);
        }
        let Some((old, _)) = self.next_to_remove(ctx)?.filter(|_| lacks_new) else { return Ok(None) };
        let interval = strategy.per_instance_interval_seconds;
        self.delay(ctx, "perInstanceIntervalSeconds", interval, &record.last_scale_down_timestamp)?;
        self.templates.grow(lookup::spec_mut(edited, self.name())?, &old, 1, &strategy.scheduling_policy, false);
        Ok(Some(Next::Edit(format!("added a new pod to {}", self.name()))))
    }

    fn create(
        &self,
        ctx: &mut Context,
        strategy: &CreateStrategy,
        record: &mut RolloutProgress,
        (missing, has_extra): (i32, bool),
        edited: &mut Cluster,
    ) -> Result<Option<Next>, Wait> {
        let name = self.name();
        let spec = lookup::spec_mut(edited, self.name())?;
        if missing > 0 {
            let old = self.next_to_remove(ctx)?.map(|(template, _)| template).unwrap_or_default();
            self.templates.grow(spec, &old, missing, &strategy.scheduling_policy, strategy.canary);
            return Ok(Some(Next::Edit(format!("added {missing} to the pods of {name}"))));
        } else if !has_extra {
            return Ok(None);
        }
        let promotion = strategy.promotion.as_ref().filter(|promotion| promotion.auto).ok_or_else(|| {
            let wait = self.rollout.key().wait(Reason::UpdateHeld, format!("the new pods of {name} await promotion"));
            wait.with_remedy("Set strategy.create.promotion.auto to true.")
        })?;
        self.delay(ctx, "delaySeconds", Some(promotion.delay_seconds), &record.last_scale_up_timestamp)?;
        if self.templates.canaries(self.spec) > 0 {
            self.templates.promote(spec);
            return Ok(Some(Next::Edit(format!("let the new pods of {name} serve"))));
        }
        record.promotion_timestamp = record.promotion_timestamp.take().or(now(ctx));
        self.delay(
            ctx,
            "scaleDownDelaySeconds",
            Some(promotion.scale_down_delay_seconds),
            &record.promotion_timestamp,
        )?;
        self.remove_one(ctx, record, edited).map(Some)
    }

    /// Waits until `seconds` after `since`. `field` names the setting in the message.
    fn delay(&self, ctx: &mut Context, field: &str, seconds: Option<i32>, since: &Option<Time>) -> Result<(), Wait> {
        let held = |message: String| self.rollout.key().wait(Reason::UpdateHeld, format!("{}: {message}", self.name()));
        let (Some(seconds), Some(since)) = (seconds, since) else { return Ok(()) };
        if seconds < 0 {
            Err(held(format!("{field} is negative")).with_remedy("Set it to 0 or more to go on."))
        } else if !ctx.has_elapsed(since.0, seconds.into()) {
            Err(held(format!("it waits for {field}, which is {seconds}")))
        } else {
            Ok(())
        }
    }

    /// The template of the old pod with the highest ordinal, and each Component's last pod of that template.
    fn next_to_remove(&self, ctx: &Context) -> Result<Option<(String, Vec<String>)>, Wait> {
        let components = lookup::components(ctx, self.cluster, self.name()).into_iter();
        let all = components.map(|component| ordinals::of_component(ctx, component)).collect::<Result<Vec<_>, _>>()?;
        let old =
            all.first().and_then(|first| first.iter().rfind(|instance| !self.templates.is_own(&instance.template)));
        Ok(old.map(|old| {
            let pods =
                all.iter().filter_map(|instances| instances.iter().rfind(|instance| instance.template == old.template));
            (old.template.clone(), pods.map(|pod| pod.name.clone()).collect())
        }))
    }

    /// Takes an old pod offline by name, so that no new pod gets its name and with that its retained volume.
    fn remove_one(&self, ctx: &Context, record: &mut RolloutProgress, edited: &mut Cluster) -> Result<Next, Wait> {
        let (template, pods) = self.next_to_remove(ctx)?.ok_or_else(|| self.invalid("it has no old pod to remove"))?;
        let unrecorded = Vec::from_iter(pods.iter().filter(|pod| !record.scale_down_instances.contains(pod)).cloned());
        record.scale_down_instances.extend(unrecorded);
        templates::shrink(lookup::spec_mut(edited, self.name())?, &template, &pods);
        Ok(Next::Edit(format!("removed {}", pods.join(", "))))
    }

    fn finish(&self, record: &mut RolloutProgress, is_full: bool, edited: &mut Cluster) -> Result<Next, Wait> {
        let unfinished = edited.spec.clone();
        if is_full {
            self.set_version(edited)?;
        }
        let settings = &mut lookup::spec_mut(edited, self.name())?.settings;
        settings.offline_instances.retain(|pod| !record.scale_down_instances.contains(pod));
        if edited.spec != unfinished {
            return Ok(Next::Edit(format!("took the last step for {}", self.name())));
        }
        if is_full {
            record.rolled_out_replicas = record.replicas;
        }
        Ok(Next::Done)
    }

    /// Sets the version of the component, and of each template that would otherwise keep its own.
    fn set_version(&self, cluster: &mut Cluster) -> Result<(), Wait> {
        let desired = self.desired;
        let spec = lookup::spec_mut(cluster, self.name())?;
        let set = |field: &mut String, given: &String, is_optional: bool| {
            if !given.is_empty() && (!is_optional || !field.is_empty()) {
                field.clone_from(given);
            }
        };
        set(&mut spec.component_def, &desired.comp_def, false);
        set(&mut spec.settings.service_version, &desired.service_version, false);
        for template in &mut spec.settings.instances {
            set(&mut template.comp_def, &desired.comp_def, true);
            set(&mut template.service_version, &desired.service_version, true);
        }
        self.templates.unpin(spec);
        for sharding in cluster.spec.shardings.iter_mut().filter(|sharding| sharding.name == desired.name) {
            set(&mut sharding.sharding_def, &desired.sharding_def, false);
            for template in &mut sharding.shard_templates {
                set(&mut template.comp_def, &desired.comp_def, true);
                set(&mut template.service_version, &desired.service_version, true);
                set(&mut template.sharding_def, &desired.sharding_def, true);
            }
        }
        Ok(())
    }
}

/// Rounded down, because the API stores whole seconds.
fn now(ctx: &Context) -> Option<Time> {
    Timestamp::from_second(ctx.now().as_second()).ok().map(Time)
}
