//! Switchover requests. They change no spec, but run the definition's switchover action until the role has moved.

use ashlar_api::{
    Action, InstanceSet, Reason, Wait,
    keys::label,
    names,
    operations::{OpsPhase, Progress, Switchover},
};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_shared::{action::Request, lookup, ordinals, pods};
use ashlar_workload::instance_set;
use k8s_openapi::api::core::v1::Pod;

use super::{Halt, Operation, Step, progress::Observation, time};

const TIMEOUT_SECONDS: i64 = 300;

fn names_set(switchover: &Switchover, set: &InstanceSet) -> bool {
    [set.name(), ""].contains(&switchover.component_object_name.as_str())
        && [lookup::name_of(set), set.label(label::COMPONENT), ""].contains(&switchover.component_name.as_str())
}

impl<'a> Operation<'_, 'a> {
    /// Fills in the pod that gives up its role. Once the request has started, that is the one in its status.
    pub fn with_primary(&self, switchover: &Switchover) -> Result<Switchover, Wait> {
        if !switchover.instance_name.is_empty() {
            return Ok(switchover.clone());
        }
        let details = self.status.components.values().flat_map(|progress| &progress.progress_details);
        let recorded = Vec::from_iter(details.filter_map(|detail| detail.object_key.strip_prefix("Pod/")));
        let mut primaries = Vec::new();
        for set in self.ctx.list::<InstanceSet>(&lookup::scope(self.cluster)) {
            let members = set.status.iter().flat_map(|status| &status.instance_status);
            let members = Vec::from_iter(members.map(|record| record.pod_name.as_str()));
            // The candidate tells which shard is meant.
            let is_other_shard = !set.label(label::SHARDING).is_empty()
                && !switchover.candidate_name.is_empty()
                && !members.contains(&switchover.candidate_name.as_str());
            if !names_set(switchover, set) || is_other_shard {
                continue;
            }
            if recorded.is_empty() {
                let pods = pods::of_set(self.ctx, set.namespace(), set.name()).into_iter();
                let leading = pods.filter(|pod| instance_set::is_leading(set, pod.label(label::ROLE)));
                primaries.extend(leading.map(|pod| pod.name()));
            } else {
                primaries.extend(members.into_iter().filter(|pod| recorded.contains(pod)));
            }
        }
        let [primary] = primaries[..] else {
            let fault = format!("what it names must have exactly one primary, and has {primaries:?}");
            return Err(self
                .request
                .key()
                .invalid(fault)
                .with_remedy("Name the component, or the pod in instanceName."));
        };
        Ok(Switchover { instance_name: primary.into(), ..switchover.clone() })
    }

    fn set_of(&self, switchover: &Switchover) -> Result<(&'a InstanceSet, Vec<&'a Pod>, &'a Action), Wait> {
        let name = &switchover.instance_name;
        let sets = self.ctx.list::<InstanceSet>(&lookup::scope(self.cluster));
        let is_named = |set: &&InstanceSet| names_set(switchover, set);
        let pods_of = |set: &'a InstanceSet| {
            set.status.iter().flat_map(|status| &status.instance_status).map(|record| record.pod_name.as_str())
        };
        let set =
            sets.iter().copied().filter(is_named).find(|set| pods_of(set).any(|pod| pod == name)).ok_or_else(|| {
                let known: Vec<&str> = sets.iter().copied().filter(is_named).flat_map(pods_of).take(32).collect();
                self.request.key().invalid(format!("the component that it names has no pod {name}; it has {known:?}"))
            })?;
        let action = instance_set::switchover_action(set).filter(|_| set.spec.roles.len() > 1);
        let fault =
            || self.request.key().invalid(format!("{} has no roles to switch", lookup::name_of(set))).with_remedy("");
        Ok((set, pods::of_set(self.ctx, set.namespace(), set.name()), action.ok_or_else(fault)?))
    }

    /// Returns the component, and the role that is to move.
    pub fn check_switchover(&self, switchover: &Switchover) -> Result<(&'a str, &'a str), Wait> {
        let (set, pods, _) = self.set_of(switchover)?;
        let name = &switchover.instance_name;
        let candidate = &switchover.candidate_name;
        let (primaries, others): (Vec<&Pod>, Vec<&Pod>) =
            pods.iter().partition(|pod| instance_set::is_leading(set, pod.label(label::ROLE)));
        let Some(primary) = primaries.iter().find(|pod| pod.name() == name) else {
            let primaries: Vec<&str> = primaries.iter().map(|pod| pod.name()).collect();
            return Err(self
                .request
                .key()
                .invalid(format!("{name} does not lead; {primaries:?} does"))
                .with_remedy("Name that one."));
        };
        let ready: Vec<&str> = others.iter().filter(|pod| pods::is_ready(pod)).map(|pod| pod.name()).collect();
        if !ready.iter().any(|pod| candidate.is_empty() || pod == candidate) {
            let who = if candidate.is_empty() { "no pod is able".into() } else { format!("{candidate} is not able") };
            return Err(self
                .request
                .key()
                .invalid(format!("{who} to take over; the others that are ready are {ready:?}")));
        }
        Ok((lookup::name_of(set), primary.label(label::ROLE)))
    }

    pub fn switch(&mut self, switchover: &Switchover) -> Step<Observation> {
        let switchover = &self.with_primary(switchover)?;
        let (set, pods, action) = self.set_of(switchover)?;
        let name = &switchover.instance_name;
        let candidate = &switchover.candidate_name;
        let object = Key::new(Kind::Pod, set.namespace(), name);
        let mut details = self.status.components.values().flat_map(|progress| &progress.progress_details);
        let detail = details
            .find(|detail| detail.object_key == super::progress::object_key(&object))
            .cloned()
            .unwrap_or_default();
        let holders: Vec<&str> =
            pods.iter().filter(|pod| pod.label(label::ROLE) == detail.group).map(|pod| pod.name()).collect();
        let has_left = !holders.is_empty() && !holders.contains(&name.as_str());
        let is_done = detail.status == Progress::Succeed
            || (has_left && (candidate.is_empty() || holders.contains(&candidate.as_str())));
        let observation =
            |progress| Observation { component: lookup::name_of(set).into(), object: object.clone(), progress };
        if is_done {
            return Ok(observation(Progress::Succeed));
        }
        if has_left {
            let message = format!("its role went to {holders:?}, and not to {candidate}");
            return Err(object.wait(Reason::Overtaken, message).into());
        }
        // The request ends if the candidate is scaled away: a later pod of that name is not the one that was asked for.
        let wanted = ordinals::of_set(set)?;
        if !wanted.iter().any(|pod| pod.name != *name && (candidate.is_empty() || pod.name == *candidate)) {
            let who = if candidate.is_empty() { "every other pod" } else { candidate.as_str() };
            let wait = object.wait(Reason::Overtaken, format!("it keeps its role, since {who} has been scaled away"));
            return Err(Halt::End(OpsPhase::Aborted, wait));
        }
        let fqdn = |pod: &str| names::pod_fqdn(pod, set.name(), set.namespace(), &self.ctx.settings().cluster_domain);
        let mut parameters = labels([
            ("KB_SWITCHOVER_CURRENT_NAME", name),
            ("KB_SWITCHOVER_CURRENT_FQDN", &fqdn(name)),
            ("KB_SWITCHOVER_ROLE", &detail.group),
            // This distinguishes the call from an earlier request's, whose result the agent may still have.
            ("ASHLAR_REQUEST_UID", self.request.uid()),
        ]);
        if !candidate.is_empty() {
            parameters.extend(labels([
                ("KB_SWITCHOVER_CANDIDATE_NAME", candidate),
                ("KB_SWITCHOVER_CANDIDATE_FQDN", &fqdn(candidate)),
            ]));
        }
        let call = Request { name: "switchover", action, parameters, set: set.key(), pods: &pods, subject: Some(name) };
        let unmoved = || object.wait(Reason::ActionRunning, "switchover has run, and the role has not moved");
        let wait = call.run(self.ctx).err().unwrap_or_else(unmoved);
        if self.ctx.has_elapsed(time(&self.status.start_timestamp), TIMEOUT_SECONDS) {
            return Err(wait.with_remedy("It was given up after five minutes.").into());
        }
        self.ctx.wait(wait);
        Ok(observation(Progress::Processing))
    }
}
