//! The instance templates of a Rollout's new pods: one for each template of old pods, named after it and the Rollout.

use ashlar_api::{
    ClusterComponent, InstanceTemplate, Rollout, RolloutComponent, SchedulingPolicy, keys::annotation::MADE_BY_ROLLOUT,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::digest::digest;

pub struct Templates<'a> {
    desired: &'a RolloutComponent,
    suffix: String,
}

fn replicas(template: &InstanceTemplate) -> i32 {
    template.variation.replicas.unwrap_or(1)
}

impl<'a> Templates<'a> {
    pub fn of(rollout: &Rollout, desired: &'a RolloutComponent) -> Self {
        Self { desired, suffix: format!("{:.8}", digest(&rollout.uid())) }
    }

    /// Whether this Rollout created the template of this name.
    pub fn is_own(&self, name: &str) -> bool {
        name.rsplit('-').next() == Some(&self.suffix)
    }

    fn count(&self, spec: &ClusterComponent, test: fn(&InstanceTemplate) -> bool) -> i32 {
        let own =
            spec.settings.instances.iter().filter(|template| self.is_own(&template.variation.name) && test(template));
        own.map(replicas).fold(0, i32::saturating_add)
    }

    pub fn replicas(&self, spec: &ClusterComponent) -> i32 {
        self.count(spec, |_| true)
    }

    pub fn canaries(&self, spec: &ClusterComponent) -> i32 {
        self.count(spec, |template| template.canary)
    }

    /// Adds `count` pods that are like those of the template `old`, with the Rollout's changes.
    pub fn grow(
        &self,
        spec: &mut ClusterComponent,
        old: &str,
        count: i32,
        policy: &Option<SchedulingPolicy>,
        canary: bool,
    ) {
        let settings = &mut spec.settings;
        settings.flat_instance_ordinal = true;
        settings.replicas += count;
        let mut new =
            settings.instances.iter().find(|template| template.variation.name == old).cloned().unwrap_or_default();
        // An earlier Rollout's suffix is replaced, so that the name does not grow each time.
        let is_from_rollout = new.variation.annotations.contains_key(MADE_BY_ROLLOUT);
        let base = if is_from_rollout { old.rsplit_once('-').map_or("", |(base, _)| base) } else { old };
        let name = if base.is_empty() { self.suffix.clone() } else { format!("{base}-{}", self.suffix) };
        if let Some(own) = settings.instances.iter_mut().find(|template| template.variation.name == name) {
            own.variation.replicas = Some(replicas(own) + count);
            return;
        }
        let given =
            |requested: &String, current: String| if requested.is_empty() { current } else { requested.clone() };
        new.comp_def = given(&self.desired.comp_def, new.comp_def);
        new.service_version = given(&self.desired.service_version, new.service_version);
        new.canary = canary;
        let metadata = self.desired.instance_meta.clone().and_then(|meta| meta.canary).unwrap_or_default();
        let variation = &mut new.variation;
        variation.labels.extend(metadata.labels);
        variation.annotations.extend(metadata.annotations.into_iter().chain([(MADE_BY_ROLLOUT.into(), "yes".into())]));
        variation.scheduling_policy = policy.clone().or(variation.scheduling_policy.take());
        variation.name = name;
        variation.replicas = Some(count);
        variation.ordinals = None;
        settings.instances.push(new);
    }

    pub fn promote(&self, spec: &mut ClusterComponent) {
        for template in &mut spec.settings.instances {
            if self.is_own(&template.variation.name) {
                template.canary = false;
            }
        }
    }

    /// Removes the version from this Rollout's templates, so that their pods follow the component in later upgrades.
    /// Also removes the templates of Rollouts that have no pods left.
    pub fn unpin(&self, spec: &mut ClusterComponent) {
        let templates = &mut spec.settings.instances;
        for own in templates.iter_mut().filter(|template| self.is_own(&template.variation.name)) {
            if own.comp_def == self.desired.comp_def {
                own.comp_def.clear();
            }
            if own.service_version == self.desired.service_version {
                own.service_version.clear();
            }
        }
        templates
            .retain(|template| replicas(template) > 0 || !template.variation.annotations.contains_key(MADE_BY_ROLLOUT));
    }
}

/// Takes one pod of `template` out of each Component.
pub fn shrink(spec: &mut ClusterComponent, template: &str, pods: &[String]) {
    let settings = &mut spec.settings;
    settings.replicas -= 1;
    settings.offline_instances.extend_from_slice(pods);
    for old in settings.instances.iter_mut().filter(|instance| instance.variation.name == template) {
        old.variation.replicas = Some(replicas(old) - 1);
    }
}
