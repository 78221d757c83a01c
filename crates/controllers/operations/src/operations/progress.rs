//! How far the effect of a request has come. It has succeeded only when all of it has been observed.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Component, DesiredState, InstanceSet, InstanceStatus, Membership, Phase, Presence, Reason, Wait,
    keys::annotation,
    operations::{ComponentProgress, OpsPhase, OpsType, Progress, ProgressDetail},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_shared::{lookup, ordinals};
use k8s_openapi::api::core::v1::Pod;

use super::{Halt, Operation, Step, TROUBLE_SECONDS, edits, now, targets};

const ADDRESS_SECONDS: i64 = 600;

/// How far one pod, claim, Service or shard is.
pub struct Sighting {
    pub member: String,
    pub object: Key,
    pub progress: Progress,
}

pub fn object_key(key: &Key) -> String {
    match key.kind {
        Kind::PersistentVolumeClaim => format!("PVC/{}", key.name),
        kind => format!("{kind}/{}", key.name),
    }
}

/// Whether a wait needs a person, unless it passes soon.
pub fn is_hopeless(reason: Reason) -> bool {
    use Reason::*;
    let is_listed = matches!(
        reason,
        Forbidden | MissingKey | MissingObject | TemplateFailed | Unschedulable | VolumeNotBound | WriteRefused
    );
    reason.is_failure() || reason.is_refusal() || is_listed
}

impl Operation<'_, '_> {
    /// The last checks before the start, and the details that could not be told afterwards.
    pub fn foresee(&self, edited: &Cluster) -> Result<BTreeMap<String, ComponentProgress>, Wait> {
        let spec = &self.request.spec;
        let mut members = BTreeMap::<String, ComponentProgress>::new();
        let mut note = |member: &str, pod: &str, role: &str| {
            let detail = ProgressDetail { object_key: format!("Pod/{pod}"), group: role.into(), ..Default::default() };
            members.entry(member.into()).or_default().progress_details.push(detail);
        };
        let result = match spec.r#type {
            OpsType::VolumeExpansion => self.check_volumes(),
            OpsType::Reconfiguring => self.check_parameters(),
            OpsType::RebuildInstance => spec.rebuild_from.iter().try_for_each(|rebuild| {
                let progress_details = self.foresee_rebuild(edited, rebuild)?;
                members.insert(
                    rebuild.component_name.clone(),
                    ComponentProgress { progress_details, ..Default::default() },
                );
                Ok(())
            }),
            OpsType::Switchover => spec.switchover.iter().try_for_each(|switchover| {
                self.check_switchover(switchover).map(|(member, role)| note(member, &switchover.instance_name, role))
            }),
            OpsType::HorizontalScaling => spec.horizontal_scaling.iter().try_for_each(|scaling| {
                let (before, after) = self.pods_before_and_after(edited, &scaling.component_name)?;
                let mut named = scaling.scale_in.iter().flat_map(|it| &it.online_instances_to_offline);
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
                changing.for_each(|pod| note(&scaling.component_name, pod, ""));
                Ok(())
            }),
            _ => Ok(()),
        };
        result
            .and_then(|()| self.check_started())
            .map(|()| members)
            .map_err(|fault| fault.at(targets::field(self.request)))
    }

    pub fn pods_before_and_after(&self, edited: &Cluster, member: &str) -> Result<(Vec<String>, Vec<String>), Wait> {
        let mut before = Vec::new();
        let mut after = Vec::new();
        for live in lookup::components(self.ctx, self.cluster, member) {
            let mut next = Component { status: None, ..live.clone() };
            next.spec.settings = lookup::spec(edited, member)?.settings.clone();
            before.extend(ordinals::of_component(self.ctx, live)?.into_iter().map(|pod| pod.name));
            after.extend(ordinals::of_component(self.ctx, &next)?.into_iter().map(|pod| pod.name));
        }
        Ok((before, after))
    }

    /// What a request does to pods cannot be observed while there are none.
    fn check_started(&self) -> Result<(), Wait> {
        let needs_pods = !matches!(
            self.request.spec.r#type,
            OpsType::Start | OpsType::Stop | OpsType::Expose | OpsType::VolumeExpansion | OpsType::Custom
        );
        let is_stopped =
            |name: &&str| needs_pods && lookup::spec(self.cluster, name).is_ok_and(|it| it.settings.is_stopped());
        let stopped = targets::named(self.request, self.cluster).into_iter().find(is_stopped);
        stopped.map_or(Ok(()), |name| {
            Err(self
                .cluster
                .key()
                .wait(Reason::WrongPhase, format!("{name} is stopped"))
                .with_remedy("Start it first."))
        })
    }

    pub fn follow(&mut self) -> Step {
        self.check_started().map_err(|wait| Halt::End(OpsPhase::Aborted, wait))?;
        let spec = &self.request.spec;
        let unfinished = if spec.r#type == OpsType::Reconfiguring { self.await_parameters()? } else { None };
        let (sightings, concerns_pods) = match spec.r#type {
            OpsType::Expose => (self.sight_services(), false),
            OpsType::VolumeExpansion => (self.sight_claims()?, false),
            OpsType::Switchover => (spec.switchover.iter().map(|it| self.switch(it)).collect::<Result<_, _>>()?, false),
            OpsType::RebuildInstance => (self.rebuild()?, true),
            _ => (self.sight_pods(), true),
        };
        let pending = sightings.iter().find(|it| it.progress != Progress::Succeed).map(|it| it.object.clone());
        sightings.into_iter().for_each(|sighting| self.record(sighting));
        if concerns_pods {
            self.await_members()?;
        }
        unfinished.map_or(Ok(()), |wait| self.stall(wait))?;
        let Some(key) = pending else { return self.await_cluster() };
        if key.kind == Kind::Service && self.ctx.has_elapsed(super::time(&self.status.start_timestamp), ADDRESS_SECONDS)
        {
            let wait = key.wait(Reason::MissingValue, "it has not come about in ten minutes");
            return Err(wait.with_remedy("See the Service's events.").into());
        }
        let own =
            self.cluster.status.iter().flat_map(|it| &it.waits).find(|wait| wait.object == key.object_name()).cloned();
        let plain = if key.kind == Kind::Service {
            "it has no address yet, or has not gone yet"
        } else {
            "it does not have the change yet"
        };
        self.stall(own.unwrap_or_else(|| key.wait(Reason::Reconciling, plain)))
    }

    fn record(&mut self, Sighting { member, object, progress }: Sighting) {
        let now = now(self.ctx);
        let object_key = object_key(&object);
        let details = &mut self.status.components.entry(member).or_default().progress_details;
        if details.iter().all(|detail| detail.object_key != object_key) {
            details.push(ProgressDetail { object_key: object_key.clone(), ..Default::default() });
        }
        for detail in details.iter_mut().filter(|it| it.object_key == object_key && it.status != progress) {
            detail.status = progress;
            detail.start_time = detail.start_time.take().or(now.clone());
            detail.end_time = now.clone().filter(|_| progress == Progress::Succeed);
        }
    }

    fn sight_pods(&self) -> Vec<Sighting> {
        let spec = &self.request.spec;
        let mut sightings = Vec::new();
        for member in targets::named(self.request, self.cluster) {
            let mut sight = |object, progress| sightings.push(Sighting { member: member.into(), object, progress });
            let key = |pod: &str| Key::new(Kind::Pod, self.cluster.namespace(), pod);
            let mut pods: BTreeMap<&str, Progress> = BTreeMap::new();
            for component in lookup::components(self.ctx, self.cluster, member) {
                let set = self.ctx.get::<InstanceSet>(component.namespace(), component.name());
                let status = set.and_then(|set| set.status.as_ref());
                let is_current = self.has_taken_in(member)
                    && status.is_some_and(|it| Some(it.observed_generation) == set.map(|it| it.metadata.generation));
                pods.extend(
                    status
                        .iter()
                        .flat_map(|it| &it.instance_status)
                        .map(|pod| (pod.pod_name.as_str(), self.judge(pod, is_current))),
                );
                if spec.horizontal_scaling.iter().any(|it| it.component_name == member && it.shards.is_some()) {
                    let is_done = is_current
                        && component.annotation(annotation::SHARD_STATE).is_none()
                        && !component.is_terminating();
                    sight(component.key(), if is_done { Progress::Succeed } else { Progress::Processing });
                }
            }
            let recorded = self.status.components.get(member).into_iter().flat_map(|it| &it.progress_details);
            for (kind, name) in recorded.filter_map(|detail| detail.object_key.split_once('/')) {
                let object = Key { kind: kind.parse().unwrap_or(Kind::Pod), ..key(name) };
                let is_gone = !self.ctx.exists(&object) && self.is_at_rest(member);
                match pods.get(name) {
                    Some(progress) if spec.r#type == OpsType::HorizontalScaling => sight(object, *progress),
                    None if is_gone => sight(object, Progress::Succeed),
                    _ => {}
                }
            }
            pods.into_iter()
                .filter(|_| spec.r#type != OpsType::HorizontalScaling)
                .for_each(|(pod, progress)| sight(key(pod), progress));
        }
        sightings
    }

    /// `is_current` says whether the record is about the spec that has the change.
    fn judge(&self, record: &InstanceStatus, is_current: bool) -> Progress {
        let pod = self.ctx.get::<Pod>(self.cluster.namespace(), &record.pod_name);
        let is_serving = record.available
            && record.desired_state == Some(DesiredState::Active)
            && record.membership == Some(Membership::Member);
        let is_done = match self.request.spec.r#type {
            OpsType::Stop => record.current_state == Some(Presence::Absent),
            OpsType::Restart => {
                is_serving
                    && record.up_to_date
                    && pod.and_then(|it| it.annotation(annotation::RESTART)) == Some(&edits::restart_mark(self.status))
            }
            OpsType::Start | OpsType::HorizontalScaling => is_serving,
            _ => is_serving && record.up_to_date,
        };
        match (is_current && is_done, record.available && self.request.spec.r#type != OpsType::Stop) {
            (true, _) => Progress::Succeed,
            (false, true) => Progress::Pending,
            (false, false) => Progress::Processing,
        }
    }

    /// The next request looks at the Cluster's phase, so that must be about the present spec.
    pub fn await_cluster(&self) -> Step {
        let is_current =
            self.cluster.status.as_ref().is_some_and(|it| it.observed_generation == self.cluster.metadata.generation);
        is_current
            .then_some(())
            .ok_or_else(|| Halt::Wait(self.cluster.key().wait(Reason::Reconciling, "its new spec is being applied")))
    }

    fn has_taken_in(&self, member: &str) -> bool {
        lookup::status(self.cluster, member)
            .is_some_and(|it| it.up_to_date && it.observed_generation == self.cluster.metadata.generation)
    }

    fn is_at_rest(&self, member: &str) -> bool {
        self.has_taken_in(member)
            && matches!(
                lookup::status(self.cluster, member).and_then(|it| it.phase),
                Some(Phase::Running | Phase::Stopped)
            )
    }

    pub fn await_members(&mut self) -> Step {
        let names = targets::named(self.request, self.cluster);
        for name in &names {
            self.status.components.entry((*name).into()).or_default().phase =
                lookup::status(self.cluster, name).and_then(|it| it.phase);
        }
        self.await_cluster()?;
        let busy: Vec<&str> = names.into_iter().filter(|name| !self.is_at_rest(name)).collect();
        let Some(first) = busy.first() else { return Ok(()) };
        let components: Vec<&Component> =
            busy.iter().flat_map(|name| lookup::components(self.ctx, self.cluster, name)).collect();
        let mut waits = self.cluster.status.iter().flat_map(|it| &it.waits);
        let own = waits.clone().find(|wait| components.iter().any(|it| it.name() == wait.component));
        self.stall(
            own.or(waits.next())
                .cloned()
                .unwrap_or_else(|| self.cluster.key().wait(Reason::Reconciling, format!("{first} is being updated"))),
        )
    }

    /// What will not end by itself fails the request in time, so that it cannot block the queue for ever.
    pub fn stall(&mut self, wait: Wait) -> Step {
        if is_hopeless(wait.reason) && self.has_lasted(wait.reason, TROUBLE_SECONDS) {
            let remedy = format!("{} The change stays in the Cluster until it is taken back.", wait.remedy);
            return Err(wait.with_remedy(remedy.trim()).into());
        }
        Err(Halt::Wait(wait))
    }
}
