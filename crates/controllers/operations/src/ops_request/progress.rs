//! Follows the effect of a request. A request succeeds only when its whole effect has been observed.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Component, DesiredState, InstanceSet, InstanceStatus, Membership, Phase, Presence, Reason, Wait,
    keys::annotation,
    operations::{ComponentProgress, OpsPhase, OpsType, Progress, ProgressDetail},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_shared::{lookup, ordinals};
use k8s_openapi::api::core::v1::Pod;

use super::{FAILURE_TIMEOUT_SECONDS, Halt, Operation, Step, edits, now, targets};

/// How long a Service may take to get its address or to go away.
const ADDRESS_SECONDS: i64 = 600;

/// The progress of one pod, PVC, Service or shard.
pub struct Observation {
    pub component: String,
    pub object: Key,
    pub progress: Progress,
}

pub fn object_key(key: &Key) -> String {
    match key.kind {
        Kind::PersistentVolumeClaim => format!("PVC/{}", key.name),
        kind => format!("{kind}/{}", key.name),
    }
}

/// Whether a wait needs a person to act, unless it clears soon.
pub fn needs_intervention(reason: Reason) -> bool {
    use Reason::*;
    let is_listed = matches!(
        reason,
        Forbidden | MissingKey | MissingObject | TemplateFailed | Unschedulable | VolumeNotBound | WriteRefused
    );
    reason.is_failure() || reason.is_refusal() || is_listed
}

impl Operation<'_, '_> {
    /// Runs the last checks before the start, and returns the progress details that could not be derived afterwards.
    pub fn initial_progress(&self, edited: &Cluster) -> Result<BTreeMap<String, ComponentProgress>, Wait> {
        let spec = &self.request.spec;
        let mut components = BTreeMap::<String, ComponentProgress>::new();
        let mut add_pod = |component: &str, pod: &str, role: &str| {
            let detail = ProgressDetail { object_key: format!("Pod/{pod}"), group: role.into(), ..Default::default() };
            components.entry(component.into()).or_default().progress_details.push(detail);
        };
        let result = match spec.r#type {
            OpsType::VolumeExpansion => self.check_volumes(),
            OpsType::Reconfiguring => self.check_parameters(),
            OpsType::RebuildInstance => spec.rebuild_from.iter().try_for_each(|rebuild| {
                let progress_details = self.initial_rebuild_progress(edited, rebuild)?;
                components.insert(
                    rebuild.component_name.clone(),
                    ComponentProgress { progress_details, ..Default::default() },
                );
                Ok(())
            }),
            OpsType::Switchover => spec.switchover.iter().try_for_each(|switchover| {
                let switchover = &self.with_primary(switchover)?;
                self.check_switchover(switchover)
                    .map(|(component, role)| add_pod(component, &switchover.instance_name, role))
            }),
            OpsType::HorizontalScaling => spec.horizontal_scaling.iter().try_for_each(|scaling| {
                let (before, after) = self.pods_before_and_after(edited, &scaling.component_name)?;
                let mut named = scaling.scale_in.iter().flat_map(|scale_in| &scale_in.online_instances_to_offline);
                if let Some(pod) = named.find(|pod| !before.contains(pod)) {
                    return Err(self
                        .request
                        .key()
                        .invalid(format!("there is no pod {pod}; there are {}", before.join(", "))));
                }
                let leaving: Vec<&String> = before.iter().filter(|pod| !after.contains(pod)).collect();
                let only_removes = scaling.scale_in.is_some() && scaling.scale_out.is_none();
                if only_removes && after.iter().any(|pod| !before.contains(pod)) {
                    let fault = self.request.key().invalid(format!("it would remove {leaving:?}, and add other pods"));
                    return Err(fault.with_remedy("Name the pods' template in scaleIn.instances."));
                }
                let changing = before.iter().chain(&after).filter(|pod| before.contains(pod) != after.contains(pod));
                changing.for_each(|pod| add_pod(&scaling.component_name, pod, ""));
                Ok(())
            }),
            _ => Ok(()),
        };
        result
            .and_then(|()| self.check_started())
            .map(|()| components)
            .map_err(|fault| fault.at(targets::field(self.request)))
    }

    pub fn pods_before_and_after(&self, edited: &Cluster, component: &str) -> Result<(Vec<String>, Vec<String>), Wait> {
        let mut before = Vec::new();
        let mut after = Vec::new();
        for live in lookup::components(self.ctx, self.cluster, component) {
            let mut next = Component { status: None, ..live.clone() };
            next.spec.settings = lookup::spec(edited, component)?.settings.clone();
            before.extend(ordinals::of_component(self.ctx, live)?.into_iter().map(|pod| pod.name));
            after.extend(ordinals::of_component(self.ctx, &next)?.into_iter().map(|pod| pod.name));
        }
        Ok((before, after))
    }

    /// Refuses a request that needs pods while its component is stopped.
    fn check_started(&self) -> Result<(), Wait> {
        let needs_pods = !matches!(
            self.request.spec.r#type,
            OpsType::Start | OpsType::Stop | OpsType::Expose | OpsType::VolumeExpansion | OpsType::Custom
        );
        let is_stopped = |name: &&str| {
            needs_pods && lookup::spec(self.cluster, name).is_ok_and(|component| component.settings.is_stopped())
        };
        match targets::named(self.request, self.cluster).into_iter().find(is_stopped) {
            Some(name) => Err(self
                .cluster
                .key()
                .wait(Reason::WrongPhase, format!("{name} is stopped"))
                .with_remedy("Start it first.")),
            None => Ok(()),
        }
    }

    /// Records the progress in status. Succeeds once the whole effect has been observed.
    pub fn follow(&mut self) -> Step {
        self.check_started().map_err(|wait| Halt::End(OpsPhase::Aborted, wait))?;
        let spec = &self.request.spec;
        let unfinished = if spec.r#type == OpsType::Reconfiguring { self.await_parameters()? } else { None };
        let (observations, concerns_pods) = match spec.r#type {
            OpsType::Expose => (self.observe_services(), false),
            OpsType::VolumeExpansion => (self.observe_claims()?, false),
            OpsType::Switchover => {
                (spec.switchover.iter().map(|switchover| self.switch(switchover)).collect::<Result<_, _>>()?, false)
            }
            OpsType::RebuildInstance => (self.rebuild()?, true),
            _ => (self.observe_pods(), true),
        };
        let pending = observations
            .iter()
            .find(|observation| observation.progress != Progress::Succeed)
            .map(|observation| observation.object.clone());
        for observation in observations {
            self.record(observation);
        }
        if concerns_pods {
            self.await_components()?;
        }
        if let Some(wait) = unfinished {
            self.wait_or_fail(wait)?;
        }
        let Some(key) = pending else { return self.await_cluster() };
        if key.kind == Kind::Service && self.ctx.has_elapsed(super::time(&self.status.start_timestamp), ADDRESS_SECONDS)
        {
            let wait = key.wait(Reason::MissingValue, "it has not come about in ten minutes");
            return Err(wait.with_remedy("See the Service's events.").into());
        }
        let own = self
            .cluster
            .status
            .iter()
            .flat_map(|status| &status.waits)
            .find(|wait| wait.object == key.object_name())
            .cloned();
        let plain = if key.kind == Kind::Service {
            "it has no address yet, or has not gone yet"
        } else {
            "it does not have the change yet"
        };
        self.wait_or_fail(own.unwrap_or_else(|| key.wait(Reason::Reconciling, plain)))
    }

    fn record(&mut self, Observation { component, object, progress }: Observation) {
        let now = now(self.ctx);
        let object_key = object_key(&object);
        let details = &mut self.status.components.entry(component).or_default().progress_details;
        if details.iter().all(|detail| detail.object_key != object_key) {
            details.push(ProgressDetail { object_key: object_key.clone(), ..Default::default() });
        }
        for detail in details.iter_mut().filter(|detail| detail.object_key == object_key && detail.status != progress) {
            detail.status = progress;
            detail.start_time = detail.start_time.take().or(now.clone());
            detail.end_time = now.clone().filter(|_| progress == Progress::Succeed);
        }
    }

    fn observe_pods(&self) -> Vec<Observation> {
        let spec = &self.request.spec;
        let mut observations = Vec::new();
        for component in targets::named(self.request, self.cluster) {
            let mut observe =
                |object, progress| observations.push(Observation { component: component.into(), object, progress });
            let key = |pod: &str| Key::new(Kind::Pod, self.cluster.namespace(), pod);
            let mut pods: BTreeMap<&str, Progress> = BTreeMap::new();
            for live in lookup::components(self.ctx, self.cluster, component) {
                let set = self.ctx.get::<InstanceSet>(live.namespace(), live.name());
                let status = set.and_then(|set| set.status.as_ref());
                let is_current = self.has_applied_spec(component)
                    && status.is_some_and(|status| {
                        Some(status.observed_generation) == set.map(|set| set.metadata.generation)
                    });
                pods.extend(
                    status
                        .iter()
                        .flat_map(|status| &status.instance_status)
                        .map(|pod| (pod.pod_name.as_str(), self.pod_progress(pod, is_current))),
                );
                if spec
                    .horizontal_scaling
                    .iter()
                    .any(|scaling| scaling.component_name == component && scaling.shards.is_some())
                {
                    let is_done =
                        is_current && live.annotation(annotation::SHARD_STATE).is_none() && !live.is_terminating();
                    observe(live.key(), if is_done { Progress::Succeed } else { Progress::Processing });
                }
            }
            let recorded =
                self.status.components.get(component).into_iter().flat_map(|progress| &progress.progress_details);
            for (kind, name) in recorded.filter_map(|detail| detail.object_key.split_once('/')) {
                let object = Key { kind: kind.parse().unwrap_or(Kind::Pod), ..key(name) };
                let is_gone = !self.ctx.exists(&object) && self.is_stable(component);
                match pods.get(name) {
                    Some(progress) if spec.r#type == OpsType::HorizontalScaling => observe(object, *progress),
                    None if is_gone => observe(object, Progress::Succeed),
                    _ => {}
                }
            }
            if spec.r#type != OpsType::HorizontalScaling {
                for (pod, progress) in pods {
                    observe(key(pod), progress);
                }
            }
        }
        observations
    }

    /// `is_current` says whether `record` describes the spec that has the change.
    fn pod_progress(&self, record: &InstanceStatus, is_current: bool) -> Progress {
        let pod = self.ctx.get::<Pod>(self.cluster.namespace(), &record.pod_name);
        let is_serving = record.available
            && record.desired_state == Some(DesiredState::Active)
            && record.membership == Some(Membership::Member);
        let is_done = match self.request.spec.r#type {
            OpsType::Stop => record.current_state == Some(Presence::Absent),
            OpsType::Restart => {
                is_serving
                    && record.up_to_date
                    && pod.and_then(|pod| pod.annotation(annotation::RESTART))
                        == Some(&edits::restart_annotation(self.status))
            }
            OpsType::Start | OpsType::HorizontalScaling => is_serving,
            _ => is_serving && record.up_to_date,
        };
        if is_current && is_done {
            Progress::Succeed
        } else if record.available && self.request.spec.r#type != OpsType::Stop {
            Progress::Pending
        } else {
            Progress::Processing
        }
    }

    /// Waits until the Cluster's status describes its current spec, because the next request relies on its phase.
    pub fn await_cluster(&self) -> Step {
        let is_current = self
            .cluster
            .status
            .as_ref()
            .is_some_and(|status| status.observed_generation == self.cluster.metadata.generation);
        if is_current {
            Ok(())
        } else {
            Err(Halt::Wait(self.cluster.key().wait(Reason::Reconciling, "its new spec is being applied")))
        }
    }

    fn has_applied_spec(&self, component: &str) -> bool {
        lookup::status(self.cluster, component)
            .is_some_and(|status| status.up_to_date && status.observed_generation == self.cluster.metadata.generation)
    }

    fn is_stable(&self, component: &str) -> bool {
        self.has_applied_spec(component)
            && matches!(
                lookup::status(self.cluster, component).and_then(|status| status.phase),
                Some(Phase::Running | Phase::Stopped)
            )
    }

    pub fn await_components(&mut self) -> Step {
        let names = targets::named(self.request, self.cluster);
        for name in &names {
            self.status.components.entry((*name).into()).or_default().phase =
                lookup::status(self.cluster, name).and_then(|status| status.phase);
        }
        self.await_cluster()?;
        let busy: Vec<&str> = names.into_iter().filter(|name| !self.is_stable(name)).collect();
        let Some(first) = busy.first() else { return Ok(()) };
        let components: Vec<&Component> =
            busy.iter().flat_map(|name| lookup::components(self.ctx, self.cluster, name)).collect();
        let mut waits = self.cluster.status.iter().flat_map(|status| &status.waits);
        let own = waits.clone().find(|wait| components.iter().any(|component| component.name() == wait.component));
        self.wait_or_fail(
            own.or(waits.next())
                .cloned()
                .unwrap_or_else(|| self.cluster.key().wait(Reason::Reconciling, format!("{first} is being updated"))),
        )
    }

    /// Waits, but fails the request if the cause needs a person and lasts, so that it cannot block the queue for ever.
    pub fn wait_or_fail(&mut self, wait: Wait) -> Step {
        if needs_intervention(wait.reason) && self.has_lasted(wait.reason, FAILURE_TIMEOUT_SECONDS) {
            let remedy = format!("{} The change stays in the Cluster until it is taken back.", wait.remedy);
            return Err(wait.with_remedy(remedy.trim()).into());
        }
        Err(Halt::Wait(wait))
    }
}
