//! The checks that come before a restore in place stops anything.

use ashlar_api::{
    Component, ComponentDefinition, Reason,
    keys::{annotation, finalizer, label},
    operations::{InPlaceStatus, OpsPhase, OpsRequest, RestoreOps},
};
use ashlar_backup::Source;
use ashlar_kinds::AnyObject;
use ashlar_shared::{
    conditions, lookup,
    restore_request::{InPlaceRestore, RESTORED, RestoreRequest},
};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim};

use super::volumes::volume_name;
use crate::ops_request::{Halt, Operation, Step, now};

impl Operation<'_, '_> {
    /// Checks everything that can be checked while the Cluster still runs.
    pub(super) fn start_in_place(&mut self, restore: &RestoreOps) -> Step<OpsPhase> {
        let cluster = self.cluster;
        if let Some(cause) = self.interruption(&[]) {
            return Err(Halt::End(OpsPhase::Cancelled, cause));
        }
        self.await_queue()?;
        let source = self.source(restore)?;
        let components = self.replaced_components(&source)?;
        let conditions = cluster.status.as_ref().map_or(&[][..], |status| &status.conditions);
        if conditions::find(conditions, RESTORED).is_some_and(|condition| condition.status == "Unknown") {
            let wait = cluster.key().wait(Reason::WrongPhase, "it is being restored as a new Cluster");
            return Err(wait.with_remedy("Change its spec.restore instead.").into());
        }
        let holder = InPlaceRestore::on(cluster)
            .and_then(|own| self.ctx.get::<OpsRequest>(cluster.namespace(), &own.ops_request));
        if let Some(holder) = holder.filter(|holder| !holder.phase().is_final()) {
            return Err(Halt::Wait(holder.key().wait(Reason::Predecessor, "this restore in place comes first")));
        }
        if let Some(name) = self.stopped_by_user(&components) {
            return Err(cluster
                .key()
                .wait(Reason::WrongPhase, format!("{name} is stopped"))
                .with_remedy("Start it first.")
                .into());
        }
        self.check_version(&source, &components[0])?;
        let requests = self.restore_requests(restore, &source, &components[0])?;
        let templates = &lookup::spec(cluster, &components[0])?.settings.volume_claim_templates;
        if !templates.iter().any(|template| requests.iter().any(|request| request.volumes.contains(&template.name))) {
            return Err(cluster.key().invalid("it has no volume to restore onto").into());
        }
        for name in self.of_components::<Claim>(&components).into_iter().filter_map(volume_name) {
            self.ctx.require::<PersistentVolume>("", name)?;
        }
        if !self.ctx.add_finalizer(self.request, finalizer::OPS_REQUEST) {
            return Err(Halt::Acting);
        }
        self.enter_queue()?;
        self.status.start_timestamp = now(self.ctx);
        self.status.in_place = Some(InPlaceStatus { components, ..Default::default() });
        Ok(OpsPhase::Running)
    }

    /// The component that is restored, and then those that hold only what they know of it.
    fn replaced_components(&self, source: &Source) -> Step<Vec<String>> {
        let backup = source.top.backup;
        let prefixes = source.top.set.annotation(annotation::RESTORES_IN_PLACE);
        let prefixes: Vec<String> = prefixes.and_then(|text| serde_json::from_str(text).ok()).ok_or_else(|| {
            let wait = backup.key().wait(Reason::Unsupported, "its method cannot replace all of a Cluster's data");
            wait.with_remedy("Restore it into a new Cluster.")
        })?;
        let mut names = vec![self.receiving_component(source)?.to_owned()];
        for component in self.ctx.list::<Component>(&lookup::scope(self.cluster)) {
            let name = lookup::name_of(component).to_owned();
            if prefixes.iter().any(|prefix| component.spec.comp_def.starts_with(prefix)) && !names.contains(&name) {
                names.push(name);
            }
        }
        Ok(names)
    }

    pub(super) fn restore_requests(
        &self,
        restore: &RestoreOps,
        source: &Source,
        component: &str,
    ) -> Step<Vec<RestoreRequest>> {
        let requested =
            RestoreRequest { env: restore.env.clone(), parameters: restore.parameters.clone(), ..Default::default() };
        let requests =
            Vec::from_iter(source.top.status.all_targets().map(|target| source.request_for(target, &requested)));
        let count = lookup::components(self.ctx, self.cluster, component).len();
        let is_sharded = self.cluster.spec.shardings.iter().any(|sharding| sharding.name == component);
        if count != requests.len() || is_sharded == source.top.backup.label(label::SHARDING).is_empty() {
            let message =
                format!("the backup has {} shards or components, and {component} has {count}", requests.len());
            return Err(self.cluster.key().invalid(message).with_remedy("Restore it into a new Cluster.").into());
        }
        Ok(requests)
    }

    /// The files of PostgreSQL and MySQL fit only their own major version.
    fn check_version(&self, source: &Source, name: &str) -> Step {
        let Ok(original) = source.recorded_cluster().cluster() else { return Ok(()) };
        let Ok(stored) = lookup::spec(&original, lookup::name_of(source.top.backup)) else { return Ok(()) };
        let Some(component) = lookup::components(self.ctx, self.cluster, name).pop() else { return Ok(()) };
        let definition = self.ctx.get::<ComponentDefinition>("", &component.spec.comp_def);
        let versions = [&stored.settings.service_version, &component.spec.settings.service_version];
        let [theirs, ours] = versions.map(|version| version.split('.').next().unwrap_or_default());
        if theirs != ours
            && !theirs.is_empty()
            && definition.is_some_and(|definition| definition.flag(annotation::FAILOVER))
        {
            let wait = self.cluster.key().invalid(format!("it runs version {ours}, and the backup is of {theirs}"));
            return Err(wait.with_remedy("Restore it into a new Cluster.").into());
        }
        Ok(())
    }
}
