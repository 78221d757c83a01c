//! The `prepareData` steps, which write a backup onto PVCs.

use ashlar_api::{
    InstanceSet, Reason,
    backup::{ClaimOrder, PrepareData, Restore, RestoredClaim, VolumeSnapshot},
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_protocol::pod::AGENT_PATH;
use ashlar_runtime::Context;
use ashlar_shared::{
    restore_request::{RestoreRequest, Snapshot},
    scheduling::schedule,
};
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, VolumeMount},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use super::{RestoreContext, Stage, imitate_engine, prepare_worker, source::Layer, source_pod, variables, worker_spec};
use crate::{
    definitions,
    step::{Step, Stop},
    worker::{Workers, targets},
};

impl<'a> RestoreContext<'_, 'a> {
    pub(super) fn prepare(&mut self, config: &'a PrepareData) -> Step {
        let mut groups = Vec::from_iter(Some(config.volume_claims.clone()).filter(|claims| !claims.is_empty()));
        for template in config.volume_claims_template.iter() {
            for ordinal in
                (template.starting_index.unwrap_or(0)..i32::MAX).take(template.replicas.clamp(0, 1024) as usize)
            {
                let mut claims = template.templates.clone();
                for claim in &mut claims {
                    claim.metadata.name += &format!("-{ordinal}");
                }
                groups.push(claims);
            }
        }
        let mut results = Vec::new();
        for (index, claims) in groups.iter().enumerate() {
            let source = self.source;
            results.push(source.layers.iter().try_for_each(|layer| self.restore_layer(config, layer, claims, index)));
            if config.volume_claim_restore_policy == ClaimOrder::Serial && results.iter().any(Result::is_err) {
                break;
            }
        }
        targets::combine(self.ctx, results)
    }

    fn restore_layer(
        &mut self,
        config: &PrepareData,
        layer: &Layer<'a>,
        claims: &[RestoredClaim],
        index: usize,
    ) -> Step {
        let restore = self.restore;
        let source = self.source;
        let name = format!("prepareData-{index}");
        let snapshots = match source.snapshot().and_then(|backup| backup.status.as_ref()) {
            Some(status) => {
                Layer::snapshots(status, &layer.target(&restore.spec.backup.source_target_name)?.target.name)
            }
            None => Vec::new(),
        };
        let ensure_claims = |ctx: &mut Context<'a>| {
            let live =
                claims.iter().map(|claim| ensure_claim(ctx, restore, claim, &snapshots, index)).collect::<Vec<_>>();
            live.into_iter().collect::<Step<Vec<_>>>()
        };
        let Some(step) = layer.set.spec.restore.as_ref().and_then(|steps| steps.prepare_data.as_ref()) else {
            if layer.status.is_snapshot() {
                self.run_once(layer, &name, Stage::PrepareData, |context| {
                    ensure_claims(context.ctx).map(|_| Default::default())
                })?;
            }
            return Ok(());
        };
        let build = |ctx: &mut Context<'a>, name: &str| {
            let live = ensure_claims(ctx)?;
            if let Some(claim) = live.iter().find(|claim| claim.annotation(annotation::RESTORE_STARTED).is_some()) {
                let message = "it was made from a snapshot, and an attempt that did not finish has changed it";
                return Err(Stop::Fail(claim.key().wait(Reason::Conflict, message)));
            }
            let set_name = live.first().map_or("", |claim| claim.label(label::SET));
            let database_pod =
                ctx.get::<InstanceSet>(restore.namespace(), set_name).and_then(|set| set.spec.template.spec.as_ref());
            let mut worker = worker_spec(restore, layer, &step.program);
            worker.database_pod = database_pod;
            if step.program.command.first().is_some_and(|program| program == AGENT_PATH) {
                imitate_engine(&mut worker, restore)?;
            }
            let known = layer
                .status
                .backup_method
                .iter()
                .flat_map(|method| &method.basics.target_volumes)
                .flat_map(|volumes| &volumes.volume_mounts);
            for (position, claim) in claims.iter().enumerate() {
                let volume = &claim.volume.volume_source;
                let path = &claim.volume.mount_path;
                let volume = if volume.is_empty() { format!("claim-{position}") } else { volume.clone() };
                let given = (!path.is_empty()).then(|| VolumeMount {
                    name: volume.clone(),
                    mount_path: path.clone(),
                    ..Default::default()
                });
                let mounts = given.map_or_else(
                    || known.clone().filter(|mount| mount.name == volume).cloned().collect(),
                    |mount| vec![mount],
                );
                worker.attach_claim(&volume, &claim.metadata.name, mounts);
                if !worker.container().volume_mounts.iter().flatten().any(|mount| mount.name == volume) {
                    return Err(Stop::Fail(
                        restore.key().invalid(format!("nothing says where claim {} is mounted", claim.metadata.name)),
                    ));
                }
            }
            if let Some(policy) = &config.scheduling_spec {
                schedule(&mut worker.spec, policy);
            }
            worker.set(variables::all(
                ctx,
                restore,
                source,
                layer,
                source_pod(&config.required_policy_for_all_pod_selection, index),
            )?);
            let mut prepared = prepare_worker(ctx, restore, layer, worker, name)?;
            prepared.labels.insert(label::RESTORE_TARGET.into(), set_name.into());
            Ok(prepared)
        };
        self.run_once(layer, &name, Stage::PrepareData, |context| {
            let step = ("restore", (layer.backup.uid(), index));
            let workers = Workers::of(restore);
            let mut retries = restore.spec.backoff_limit.unwrap_or(1);
            // A built-in engine's worker changes the files of a snapshot, and cannot get them back for another attempt.
            if !snapshots.is_empty() && definitions::is_built_in(layer.set) {
                retries = 0;
                if context.ctx.exists(&Key::new(Kind::Pod, restore.namespace(), &workers.name(step.0, &(step.1, 0)))) {
                    for claim in ensure_claims(context.ctx)? {
                        context.ctx.annotate(claim, annotation::RESTORE_STARTED, "true", None);
                    }
                }
            }
            Ok((workers.run(context.ctx, step, retries, build)?.pod.name().into(), None))
        })
    }
}

fn ensure_claim<'a>(
    ctx: &mut Context<'a>,
    restore: &Restore,
    desired: &RestoredClaim,
    snapshots: &[Snapshot],
    index: usize,
) -> Step<&'a PersistentVolumeClaim> {
    let own = Vec::from_iter(snapshots.iter().filter(|snapshot| snapshot.volume == desired.volume.volume_source));
    if own.is_empty() && !snapshots.is_empty() && restore.controller().is_none() {
        let message = format!("the volumeSource of claim {} names no volume of the snapshot", desired.metadata.name);
        return Err(Stop::Fail(restore.key().invalid(message)));
    }
    let Some(claim) = ctx.get::<PersistentVolumeClaim>(restore.namespace(), &desired.metadata.name) else {
        let labels = Some(desired.metadata.labels.clone());
        let annotations = Some(desired.metadata.annotations.clone());
        let name = Some(desired.metadata.name.clone());
        let namespace = restore.metadata.namespace.clone();
        let metadata = ObjectMeta { name, namespace, labels, annotations, ..Default::default() };
        let mut spec = desired.volume_claim_spec.clone();
        if let Some(snapshot) = own.get(index).or(own.first()) {
            spec.data_source = Some(VolumeSnapshot::data_source(&snapshot.name));
        }
        let claim = PersistentVolumeClaim { metadata, spec: Some(spec), status: None };
        // An InstanceSet creates its own PVCs, with the annotation that holds back their pod.
        if restore.controller().is_none() {
            ctx.create(&claim, None);
        }
        return Err(claim.key().wait(Reason::Reconciling, "it is being created").into());
    };
    let source = claim.spec.as_ref().and_then(|spec| spec.data_source.as_ref()).map(|source| &source.name);
    let belongs_to_replica = !claim.label(label::SET).is_empty() && RestoreRequest::on(claim).is_none();
    match ctx.get::<InstanceSet>(restore.namespace(), claim.label(label::SET)).filter(|_| belongs_to_replica) {
        Some(set) => Err(Stop::Fail(claim.key().wait(Reason::Conflict, format!("it holds the data of {}", set.key())))),
        None if claim.is_terminating() => Err(ashlar_shared::deletion::terminating(claim).into()),
        None if !own.is_empty() && !own.iter().any(|snapshot| source == Some(&snapshot.name)) => {
            Err(Stop::Fail(claim.key().wait(Reason::NameTaken, "it exists, and was not made from the snapshot")))
        }
        None => Ok(claim),
    }
}
