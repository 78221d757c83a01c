//! The instance templates that a Rollout's new pods belong to: one for each that had old pods, named after both.

use ashlar_api::{
    ClusterComponent, InstanceTemplate, Rollout, RolloutComponent, SchedulingPolicy, keys::annotation::MADE_BY_ROLLOUT,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::digest::digest;

pub struct Templates<'a> {
    wish: &'a RolloutComponent,
    suffix: String,
}

fn replicas(template: &InstanceTemplate) -> i32 {
    template.variation.replicas.unwrap_or(1)
}

impl<'a> Templates<'a> {
    pub fn of(rollout: &Rollout, wish: &'a RolloutComponent) -> Self {
        Self { wish, suffix: format!("{:.8}", digest(&rollout.uid())) }
    }

    pub fn is_own(&self, name: &str) -> bool {
        name.rsplit('-').next() == Some(&self.suffix)
    }

    fn count(&self, spec: &ClusterComponent, test: fn(&InstanceTemplate) -> bool) -> i32 {
        let own = spec.settings.instances.iter().filter(|it| self.is_own(&it.variation.name) && test(it));
        own.map(replicas).fold(0, i32::saturating_add)
    }

    pub fn replicas(&self, spec: &ClusterComponent) -> i32 {
        self.count(spec, |_| true)
    }

    pub fn canaries(&self, spec: &ClusterComponent) -> i32 {
        self.count(spec, |template| template.canary)
    }

    /// Adds pods that are like those of the template `old`, but for what the Rollout changes.
    pub fn grow(
        &self,
        spec: &mut ClusterComponent,
        old: &str,
        count: i32,
        policy: &Option<SchedulingPolicy>,
        canary: bool,
    ) {
        let settings = &mut spec.settings;
        (settings.flat_instance_ordinal, settings.replicas) = (true, settings.replicas + count);
        let mut new = settings.instances.iter().find(|it| it.variation.name == old).cloned().unwrap_or_default();
        // The name does not grow from one Rollout to the next.
        let is_from_rollout = new.variation.annotations.contains_key(MADE_BY_ROLLOUT);
        let stem = if is_from_rollout { old.rsplit_once('-').map_or("", |(stem, _)| stem) } else { old };
        let name = if stem.is_empty() { self.suffix.clone() } else { format!("{stem}-{}", self.suffix) };
        if let Some(own) = settings.instances.iter_mut().find(|it| it.variation.name == name) {
            own.variation.replicas = Some(replicas(own) + count);
            return;
        }
        let given = |wished: &String, held: String| if wished.is_empty() { held } else { wished.clone() };
        new.comp_def = given(&self.wish.comp_def, new.comp_def);
        new.service_version = given(&self.wish.service_version, new.service_version);
        new.canary = canary;
        let marks = self.wish.instance_meta.clone().and_then(|it| it.canary).unwrap_or_default();
        let variation = &mut new.variation;
        variation.labels.extend(marks.labels);
        variation.annotations.extend(marks.annotations.into_iter().chain([(MADE_BY_ROLLOUT.into(), "yes".into())]));
        variation.scheduling_policy = policy.clone().or(variation.scheduling_policy.take());
        variation.name = name;
        variation.replicas = Some(count);
        variation.ordinals = None;
        settings.instances.push(new);
    }

    pub fn promote(&self, spec: &mut ClusterComponent) {
        spec.settings.instances.iter_mut().for_each(|it| it.canary &= !self.is_own(&it.variation.name));
    }

    /// Once the member has the version itself, its pods follow it in later upgrades. Emptied templates go.
    pub fn unpin(&self, spec: &mut ClusterComponent) {
        let templates = &mut spec.settings.instances;
        for own in templates.iter_mut().filter(|it| self.is_own(&it.variation.name)) {
            if own.comp_def == self.wish.comp_def {
                own.comp_def.clear();
            }
            if own.service_version == self.wish.service_version {
                own.service_version.clear();
            }
        }
        templates.retain(|it| replicas(it) > 0 || !it.variation.annotations.contains_key(MADE_BY_ROLLOUT));
    }
}

/// Takes one pod of `template` out of each Component.
pub fn shrink(spec: &mut ClusterComponent, template: &str, pods: &[String]) {
    let settings = &mut spec.settings;
    settings.replicas -= 1;
    settings.offline_instances.extend_from_slice(pods);
    for old in settings.instances.iter_mut().filter(|it| it.variation.name == template) {
        old.variation.replicas = Some(replicas(old) - 1);
    }
}
