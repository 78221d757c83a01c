//! RebuildInstance: a member starts again without its data, and copies that from the others.
//!
//! In place, it is the one request that deletes something itself, and only what it has on record by UID.

use ashlar_api::{
    Cluster, InstanceSet, Membership, Reason, Wait,
    keys::label,
    operations::{OpsRequest, Progress, ProgressDetail, Rebuild},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_protocol::Report;
use ashlar_runtime::Event;
use ashlar_shared::{index, lookup, pods, validate};
use ashlar_workload::instance_set;
use k8s_openapi::api::core::v1::{Node, Pod};

use super::{Operation, progress::Sighting};

/// One that is not rebuilt in place goes offline, and so gets a successor, which joins before it leaves.
pub fn apply(request: &OpsRequest, cluster: &mut Cluster, rebuild: &Rebuild) -> Result<(), Wait> {
    if rebuild.in_place {
        return Ok(());
    }
    if cluster.spec.shardings.iter().any(|it| it.name == rebuild.component_name) {
        return Err(request
            .key()
            .invalid("the pods of a sharding can be rebuilt only in place")
            .with_remedy("Set inPlace."));
    }
    let offline = &mut lookup::spec_mut(cluster, &rebuild.component_name)?.settings.offline_instances;
    for instance in &rebuild.instances {
        offline.extend((!offline.contains(&instance.name)).then(|| instance.name.clone()));
    }
    Ok(())
}

impl<'a> Operation<'_, 'a> {
    fn home_of(&self, member: &str, pod: &str) -> Result<&'a InstanceSet, Wait> {
        let mut sets = self.ctx.list::<InstanceSet>(&lookup::scope(self.cluster));
        sets.retain(|set| lookup::name_of(*set) == member);
        let names =
            |set: &'a InstanceSet| set.status.iter().flat_map(|it| &it.instance_status).map(|it| it.pod_name.as_str());
        sets.iter().copied().find(|set| names(set).any(|name| name == pod)).ok_or_else(|| {
            let known: Vec<&str> = sets.iter().copied().flat_map(names).take(32).collect();
            self.request.key().invalid(format!("{member} has no pod {pod}; it has {}", known.join(", ")))
        })
    }

    /// The claims first.
    fn parts(&self, set: &InstanceSet, pod: &str) -> Vec<&'a dyn AnyObject> {
        let scope = index::instance_set(set.namespace(), set.name());
        let all = [Kind::PersistentVolumeClaim, Kind::Pod].into_iter().flat_map(|kind| self.ctx.list_any(kind, &scope));
        all.filter(|object| object.label(label::POD) == pod).collect()
    }

    /// Not even `force` gives up data that may exist nowhere else.
    fn check_dispensable(&self, set: &InstanceSet, pod: &str) -> Result<(), Wait> {
        let records = set.status.iter().flat_map(|status| &status.instance_status);
        let members: Vec<&str> =
            records.filter(|it| it.membership == Some(Membership::Member)).map(|it| &*it.pod_name).collect();
        let mut others = pods::of_set(self.ctx, set.namespace(), set.name());
        others.retain(|other| other.name() != pod && pods::is_ready(other) && members.contains(&other.name()));
        // A copy whose claim is being deleted goes with its pod.
        let is_going = |name: &str| self.parts(set, name).iter().any(|part| part.is_terminating());
        others.retain(|other| !is_going(other.name()));
        let fault = match set.spec.roles.iter().any(|role| instance_set::is_leading(set, &role.name)) {
            _ if instance_set::is_relied_on(self.ctx, set, pod) => "no primary is known to serve without it",
            true if others.iter().any(|it| instance_set::is_leading(set, it.label(label::ROLE))) => return Ok(()),
            true => "no other pod is ready, leads and keeps its volume",
            false if !others.is_empty() && 2 * others.len() >= members.len() => return Ok(()),
            false => "fewer than half of the members are ready without it",
        };
        let wait = self.request.key().invalid(format!("{pod} may hold the only copy of some data: {fault}"));
        Err(wait
            .with_remedy("Switch over, or mend the others, first. To give the data up, delete its claims and the pod."))
    }

    /// What the agents of the ready pods have reported.
    fn reports(&self, set: &InstanceSet) -> Vec<Option<&'a Report>> {
        let mut all = pods::of_set(self.ctx, set.namespace(), set.name());
        all.retain(|pod| pods::is_ready(pod) && pods::agent_port(pod).is_some());
        all.iter().map(|pod| self.ctx.agent(pod.uid())?.report.as_ref()).collect()
    }

    /// An engine whose members each hold other data says what would go with a pod's volume.
    fn check_sole_copies(&self, set: &InstanceSet, pod: &str) -> Result<(), Wait> {
        let Some(data) = self.reports(set).into_iter().flatten().find_map(|it| it.unreplicated_data.get(pod)) else {
            return Ok(());
        };
        let remedy = "Rebuild it without inPlace, so that its data moves first. To give the data up, delete its claims and the pod.";
        Err(self.request.key().invalid(format!("{pod} cannot be rebuilt in place: {data}")).with_remedy(remedy))
    }

    pub fn foresee_rebuild(&self, edited: &Cluster, rebuild: &Rebuild) -> Result<Vec<ProgressDetail>, Wait> {
        let member = &rebuild.component_name;
        let mut details = Vec::new();
        let (before, after) = self.pods_before_and_after(edited, member)?;
        let mut successors = after.iter().filter(|pod| !before.contains(pod));
        let detail = |pod: &str| ProgressDetail { object_key: format!("Pod/{pod}"), ..Default::default() };
        validate::distinct("instances", rebuild.instances.iter().map(|it| &it.name))
            .map_err(|fault| self.request.key().invalid(fault))?;
        for instance in &rebuild.instances {
            let name = &instance.name;
            let target_node = instance.target_node_name.clone();
            let set = self.home_of(member, name)?;
            let mut records = set.status.iter().flat_map(|status| &status.instance_status);
            if !self.request.spec.force && records.any(|it| it.pod_name == *name && it.available) {
                return Err(self
                    .request
                    .key()
                    .invalid(format!("{name} is serving"))
                    .with_remedy("Set force if it is meant."));
            }
            if !target_node.is_empty() {
                self.ctx.require::<Node>("", &target_node)?;
            }
            self.check_dispensable(set, name)?;
            if rebuild.in_place {
                self.check_sole_copies(set, name)?;
                let replaced = self.parts(set, name).into_iter().map(|it| it.uid().into()).collect();
                details.push(ProgressDetail { replaced, target_node, ..detail(name) });
            } else {
                details.push(detail(name));
                details.extend(successors.next().map(|pod| ProgressDetail { target_node, ..detail(pod) }));
            }
        }
        let nothing = || self.request.key().invalid(format!("it names no instances of {member}"));
        Some(details).filter(|details| !details.is_empty()).ok_or_else(nothing)
    }

    /// One pod at a time.
    pub fn rebuild(&mut self) -> Result<Vec<Sighting>, Wait> {
        let mut sightings = Vec::new();
        let mut is_turn = true;
        for (member, progress) in self.status.components.clone() {
            let offline = &lookup::spec(self.cluster, &member)?.settings.offline_instances;
            for detail in &progress.progress_details {
                let name = detail.object_key.trim_start_matches("Pod/");
                let pod = self.ctx.get::<Pod>(self.cluster.namespace(), name);
                let set = self.home_of(&member, name).ok();
                let parts = set.map(|set| self.parts(set, name)).unwrap_or_default();
                let old: Vec<_> =
                    parts.into_iter().filter(|it| detail.replaced.iter().any(|uid| uid == it.uid())).collect();
                if let Some(set) = set.filter(|_| is_turn && !old.is_empty()) {
                    self.discard(set, name, &old, pod)?;
                }
                // A pod may be ready before it has its copy.
                let mut records = set.iter().flat_map(|set| &set.status).flat_map(|status| &status.instance_status);
                let is_whole = records.any(|it| it.pod_name == name && it.available);
                let is_gone = || pod.is_none() && set.is_none();
                let is_done = if offline.iter().any(|it| it == name) {
                    is_gone()
                } else {
                    old.is_empty() && pod.is_some_and(pods::is_ready) && is_whole
                };
                let progress = match is_done {
                    true => Progress::Succeed,
                    false if is_turn => Progress::Processing,
                    false => Progress::Pending,
                };
                is_turn &= is_done || detail.replaced.is_empty();
                sightings.push(Sighting {
                    member: member.clone(),
                    object: Key::new(Kind::Pod, self.cluster.namespace(), name),
                    progress,
                });
            }
        }
        Ok(sightings)
    }

    /// The pod goes once its claims are being deleted, or its successor would find them.
    fn discard(
        &mut self,
        set: &InstanceSet,
        name: &str,
        old: &[&dyn AnyObject],
        pod: Option<&Pod>,
    ) -> Result<(), Wait> {
        // The data lasts as long as the pod does, which may have been promoted since its claims were deleted.
        let has_begun = old.iter().any(|object| object.kind() != Kind::Pod && object.is_terminating());
        let leads = |pod: &Pod| !pod.is_terminating() && instance_set::is_leading(set, pod.label(label::ROLE));
        if !has_begun || pod.is_some_and(leads) {
            self.check_dispensable(set, name)?;
        }
        if !has_begun {
            // Replicas may still be returning to the pod that was rebuilt before this one.
            let reports = self.reports(set);
            let is_unheard = !reports.is_empty() && reports.iter().all(Option::is_none);
            let unheard = is_unheard.then(|| set.key().wait(Reason::Reconciling, "its agents have not reported yet"));
            if let Some(wait) = self.check_sole_copies(set, name).err().or(unheard) {
                self.ctx.wait(Wait { reason: Reason::Reconciling, ..wait });
                return Ok(());
            }
        }
        let claims = old.iter().copied().filter(|it| it.kind() != Kind::Pod && !it.is_terminating());
        let mut due: Vec<&dyn AnyObject> = claims.collect();
        due.extend(pod.filter(|_| due.is_empty()).map(|pod| pod as &dyn AnyObject));
        for object in due {
            self.ctx.delete(object, Some(Event::normal("Rebuilding", format!("deleted {}", object.key()))));
        }
        Ok(())
    }
}
