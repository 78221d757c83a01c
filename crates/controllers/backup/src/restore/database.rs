//! Copies one database of a backup into a running Cluster.
//!
//! The worker restores the whole backup onto an ephemeral volume, which goes with its pod, and copies from there.

use ashlar_api::{
    InstanceSet, Reason, Wait,
    backup::{RestoredDatabase, VolumeSnapshot},
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, json_of};
use ashlar_protocol::backup::{DatabaseCopy, env};
use ashlar_runtime::Context;
use ashlar_shared::index;
use k8s_openapi::api::core::v1::{EphemeralVolumeSource, PersistentVolumeClaimTemplate, Service, Volume};

use super::{
    RestoreContext, Source, SourcePod, Stage, imitate_engine, prepare_worker, source::Layer, variables, worker_spec,
};
use crate::{
    step::{Step, Stop},
    worker::{Workers, escaped},
};

impl Source<'_> {
    /// Refuses a backup from which no single database can be taken.
    pub fn check_has_databases(&self) -> Result<(), Wait> {
        if self.top.set.flag(annotation::RESTORES_DATABASE) {
            return Ok(());
        }
        let wait = self.top.backup.key().wait(Reason::Unsupported, "its engine cannot restore one database alone");
        Err(wait.with_remedy("Restore it into a new Cluster."))
    }
}

/// The Service that leads to the pod which takes writes, also after a failover.
fn primary_service<'a>(ctx: &Context<'a>, set: &InstanceSet) -> Result<&'a Service, Wait> {
    let role = set.spec.roles.iter().max_by_key(|role| role.update_priority).map(|role| &role.name);
    let selects_role =
        |service: &&Service| service.spec.as_ref().and_then(|spec| spec.selector.as_ref()?.get(label::ROLE)) == role;
    let services = ctx.list::<Service>(&index::component(set.namespace(), set.name()));
    services
        .into_iter()
        .find(selects_role)
        .ok_or_else(|| set.key().wait(Reason::MissingObject, "no Service leads to its primary"))
}

impl<'a> RestoreContext<'_, 'a> {
    pub(super) fn copy_database(&mut self, database: &RestoredDatabase) -> Step {
        let restore = self.restore;
        let source = self.source;
        let layer = &source.top;
        source.check_has_databases().map_err(Stop::Fail)?;
        let step = layer.set.spec.restore.as_ref().and_then(|steps| steps.prepare_data.as_ref());
        let step = step.ok_or_else(|| Stop::Fail(layer.set.key().invalid("it has no prepareData")))?;
        let build = |ctx: &mut Context<'a>, name: &str| {
            let set = ctx.require::<InstanceSet>(restore.namespace(), &database.instance_set_name)?;
            let pod = set.spec.template.spec.as_ref();
            let mut worker = worker_spec(restore, layer, &step.program);
            worker.database_pod = pod;
            worker.spec.node_selector = pod.and_then(|pod| pod.node_selector.clone());
            imitate_engine(&mut worker, restore)?;
            let snapshots = source.snapshot().and_then(|backup| backup.status.as_ref());
            let snapshots = snapshots.map(|status| Layer::snapshots(status, "")).unwrap_or_default();
            for template in &set.spec.volume_claim_templates {
                let name = template.metadata.as_ref().map(|metadata| metadata.name.clone()).unwrap_or_default();
                let mut spec = template.spec.clone().unwrap_or_default();
                let snapshot = snapshots.iter().find(|snapshot| snapshot.volume == name);
                spec.data_source = snapshot.map(|snapshot| VolumeSnapshot::data_source(&snapshot.name));
                let volume_claim_template = Some(PersistentVolumeClaimTemplate { metadata: None, spec });
                let ephemeral = Some(EphemeralVolumeSource { volume_claim_template });
                worker.attach(Volume { name, ephemeral, ..Default::default() }, []);
            }
            worker.set(variables::all(ctx, restore, source, layer, SourcePod::Index(0))?);
            let copy = DatabaseCopy {
                name: database.name.clone(),
                target_name: database.target_name.clone(),
                host: format!("{}.{}.svc", primary_service(ctx, set)?.name(), set.namespace()),
            };
            worker.set([escaped(env::DATABASE_COPY, &json_of(&copy).to_string())]);
            prepare_worker(ctx, restore, layer, worker, name)
        };
        let mut notice = "";
        self.run_once(layer, "database", Stage::PrepareData, |context| {
            let retries = restore.spec.backoff_limit.unwrap_or(0);
            let finished = Workers::of(restore).run(context.ctx, ("database", ()), retries, build)?;
            notice = finished.message;
            Ok((finished.pod.name().into(), None))
        })?;
        if let Some(step) = self.steps(Stage::PrepareData).last_mut() {
            step.message.push_str(notice);
        }
        Ok(())
    }
}
