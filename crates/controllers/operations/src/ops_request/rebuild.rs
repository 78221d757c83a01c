//! RebuildInstance requests: a replica starts again without its data, and copies it from the others.
//!
//! A rebuild in place is the only request that deletes objects itself, and only those whose UIDs it has recorded.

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

use super::{Operation, progress::Observation};

/// Takes the pods offline unless they are rebuilt in place. Each then gets a successor, which joins before it leaves.
pub fn apply(request: &OpsRequest, cluster: &mut Cluster, rebuild: &Rebuild) -> Result<(), Wait> {
    if rebuild.in_place {
        return Ok(());
    }
    if cluster.spec.shardings.iter().any(|sharding| sharding.name == rebuild.component_name) {
        return Err(request
            .key()
            .invalid("the pods of a sharding can be rebuilt only in place")
            .with_remedy("Set inPlace."));
    }
    let offline = &mut lookup::spec_mut(cluster, &rebuild.component_name)?.settings.offline_instances;
    for instance in &rebuild.instances {
        if !offline.contains(&instance.name) {
            offline.push(instance.name.clone());
        }
    }
    Ok(())
}

impl<'a> Operation<'_, 'a> {
    fn set_of_pod(&self, component: &str, pod: &str) -> Result<&'a InstanceSet, Wait> {
        let mut sets = self.ctx.list::<InstanceSet>(&lookup::scope(self.cluster));
        sets.retain(|set| lookup::name_of(*set) == component);
        let names = |set: &'a InstanceSet| {
            set.status.iter().flat_map(|status| &status.instance_status).map(|record| record.pod_name.as_str())
        };
        sets.iter().copied().find(|set| names(set).any(|name| name == pod)).ok_or_else(|| {
            let known: Vec<&str> = sets.iter().copied().flat_map(names).take(32).collect();
            self.request.key().invalid(format!("{component} has no pod {pod}; it has {}", known.join(", ")))
        })
    }

    /// The pod's PVCs, followed by the pod.
    fn claims_and_pod(&self, set: &InstanceSet, pod: &str) -> Vec<&'a dyn AnyObject> {
        let scope = index::instance_set(set.namespace(), set.name());
        let all = [Kind::PersistentVolumeClaim, Kind::Pod].into_iter().flat_map(|kind| self.ctx.list_any(kind, &scope));
        all.filter(|object| object.label(label::POD) == pod).collect()
    }

    /// Refuses to delete data that may exist nowhere else, even with `force`.
    fn check_data_is_elsewhere(&self, set: &InstanceSet, pod: &str) -> Result<(), Wait> {
        let records = set.status.iter().flat_map(|status| &status.instance_status);
        let joined: Vec<&str> = records
            .filter(|record| record.membership == Some(Membership::Member))
            .map(|record| &*record.pod_name)
            .collect();
        let mut others = pods::of_set(self.ctx, set.namespace(), set.name());
        others.retain(|other| other.name() != pod && pods::is_ready(other) && joined.contains(&other.name()));
        // A replica whose PVC is terminating loses its data when its pod goes.
        let is_terminating = |name: &str| self.claims_and_pod(set, name).iter().any(|object| object.is_terminating());
        others.retain(|other| !is_terminating(other.name()));
        let has_primary = set.spec.roles.iter().any(|role| instance_set::is_leading(set, &role.name));
        let fault = if instance_set::is_relied_on(self.ctx, set, pod) {
            "no primary is known to serve without it"
        } else if has_primary {
            if others.iter().any(|other| instance_set::is_leading(set, other.label(label::ROLE))) {
                return Ok(());
            }
            "no other pod is a ready primary that keeps its volume"
        } else {
            if !others.is_empty() && 2 * others.len() >= joined.len() {
                return Ok(());
            }
            "fewer than half of the replicas are ready without it"
        };
        let wait = self.request.key().invalid(format!("{pod} may hold the only copy of some data: {fault}"));
        Err(wait.with_remedy(
            "Switch over, or repair the others, first. To give the data up, delete its claims and the pod.",
        ))
    }

    /// What the agents of the ready pods have reported.
    fn reports(&self, set: &InstanceSet) -> Vec<Option<&'a Report>> {
        let mut all = pods::of_set(self.ctx, set.namespace(), set.name());
        all.retain(|pod| pods::is_ready(pod) && pods::agent_port(pod).is_some());
        all.iter().map(|pod| self.ctx.agent(pod.uid())?.report.as_ref()).collect()
    }

    /// Refuses if the engine reports data that only this pod has, as RabbitMQ does for an unreplicated queue.
    fn check_sole_copies(&self, set: &InstanceSet, pod: &str) -> Result<(), Wait> {
        let Some(data) = self.reports(set).into_iter().flatten().find_map(|report| report.unreplicated_data.get(pod))
        else {
            return Ok(());
        };
        let remedy = "Rebuild it without inPlace, so that its data moves first. To give the data up, delete its claims and the pod.";
        Err(self.request.key().invalid(format!("{pod} cannot be rebuilt in place: {data}")).with_remedy(remedy))
    }

    pub fn initial_rebuild_progress(&self, edited: &Cluster, rebuild: &Rebuild) -> Result<Vec<ProgressDetail>, Wait> {
        let component = &rebuild.component_name;
        let mut details = Vec::new();
        let (before, after) = self.pods_before_and_after(edited, component)?;
        let mut successors = after.iter().filter(|pod| !before.contains(pod));
        let detail = |pod: &str| ProgressDetail { object_key: format!("Pod/{pod}"), ..Default::default() };
        validate::distinct("instances", rebuild.instances.iter().map(|instance| &instance.name))
            .map_err(|fault| self.request.key().invalid(fault))?;
        for instance in &rebuild.instances {
            let name = &instance.name;
            let target_node = instance.target_node_name.clone();
            let set = self.set_of_pod(component, name)?;
            let mut records = set.status.iter().flat_map(|status| &status.instance_status);
            if !self.request.spec.force && records.any(|record| record.pod_name == *name && record.available) {
                return Err(self
                    .request
                    .key()
                    .invalid(format!("{name} is serving"))
                    .with_remedy("Set force if it is meant."));
            }
            if !target_node.is_empty() {
                self.ctx.require::<Node>("", &target_node)?;
            }
            self.check_data_is_elsewhere(set, name)?;
            if rebuild.in_place {
                self.check_sole_copies(set, name)?;
                let replaced = self.claims_and_pod(set, name).into_iter().map(|object| object.uid().into()).collect();
                details.push(ProgressDetail { replaced, target_node, ..detail(name) });
            } else {
                details.push(detail(name));
                details.extend(successors.next().map(|pod| ProgressDetail { target_node, ..detail(pod) }));
            }
        }
        if details.is_empty() {
            return Err(self.request.key().invalid(format!("it names no instances of {component}")));
        }
        Ok(details)
    }

    /// Advances the rebuild. Pods that are rebuilt in place go one at a time.
    pub fn rebuild(&mut self) -> Result<Vec<Observation>, Wait> {
        let mut observations = Vec::new();
        let mut is_next = true;
        for (component, progress) in self.status.components.clone() {
            let offline = &lookup::spec(self.cluster, &component)?.settings.offline_instances;
            for detail in &progress.progress_details {
                let name = detail.object_key.trim_start_matches("Pod/");
                let pod = self.ctx.get::<Pod>(self.cluster.namespace(), name);
                let set = self.set_of_pod(&component, name).ok();
                let objects = set.map(|set| self.claims_and_pod(set, name)).unwrap_or_default();
                let old: Vec<_> = objects
                    .into_iter()
                    .filter(|object| detail.replaced.iter().any(|uid| uid == object.uid()))
                    .collect();
                if let Some(set) = set.filter(|_| is_next && !old.is_empty()) {
                    self.discard(set, name, &old, pod)?;
                }
                // A pod may be ready before it has copied the data.
                let mut records = set.iter().flat_map(|set| &set.status).flat_map(|status| &status.instance_status);
                let is_available = records.any(|record| record.pod_name == name && record.available);
                let is_gone = || pod.is_none() && set.is_none();
                let is_done = if offline.iter().any(|other| other == name) {
                    is_gone()
                } else {
                    old.is_empty() && pod.is_some_and(pods::is_ready) && is_available
                };
                let progress = if is_done {
                    Progress::Succeed
                } else if is_next {
                    Progress::Processing
                } else {
                    Progress::Pending
                };
                is_next &= is_done || detail.replaced.is_empty();
                observations.push(Observation {
                    component: component.clone(),
                    object: Key::new(Kind::Pod, self.cluster.namespace(), name),
                    progress,
                });
            }
        }
        Ok(observations)
    }

    /// Deletes the PVCs and only then the pod, because the pod's successor would otherwise reuse them.
    fn discard(
        &mut self,
        set: &InstanceSet,
        name: &str,
        old: &[&dyn AnyObject],
        pod: Option<&Pod>,
    ) -> Result<(), Wait> {
        // The data lasts as long as the pod, and the pod may have been promoted since its PVCs were deleted.
        let has_begun = old.iter().any(|object| object.kind() != Kind::Pod && object.is_terminating());
        let is_primary = |pod: &Pod| !pod.is_terminating() && instance_set::is_leading(set, pod.label(label::ROLE));
        if !has_begun || pod.is_some_and(is_primary) {
            self.check_data_is_elsewhere(set, name)?;
        }
        if !has_begun {
            // Replicas may still be returning to the pod that was rebuilt before this one.
            let reports = self.reports(set);
            let has_no_reports = !reports.is_empty() && reports.iter().all(Option::is_none);
            let no_reports =
                has_no_reports.then(|| set.key().wait(Reason::Reconciling, "its agents have not reported yet"));
            if let Some(wait) = self.check_sole_copies(set, name).err().or(no_reports) {
                self.ctx.wait(Wait { reason: Reason::Reconciling, ..wait });
                return Ok(());
            }
        }
        let claims = old.iter().copied().filter(|object| object.kind() != Kind::Pod && !object.is_terminating());
        let mut due: Vec<&dyn AnyObject> = claims.collect();
        if due.is_empty()
            && let Some(pod) = pod
        {
            due.push(pod);
        }
        for object in due {
            self.ctx.delete(object, Some(Event::normal("Rebuilding", format!("deleted {}", object.key()))));
        }
        Ok(())
    }
}
