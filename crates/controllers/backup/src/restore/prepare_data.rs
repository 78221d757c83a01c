//! The `prepareData` steps, which write a backup onto PVCs.

use ashlar_api::{
    InstanceSet, Reason,
    backup::{ClaimOrder, PrepareData, Restore, RestoredClaim},
    keys::label,
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::pod::AGENT_PATH;
use ashlar_runtime::Context;
use ashlar_shared::{restore_request::RestoreRequest, scheduling::schedule};
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, VolumeMount},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use super::{RestoreContext, Stage, prepare_worker, source::Layer, source_pod, variables, worker_spec};
use crate::{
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
        let Some(step) = layer.set.spec.restore.as_ref().and_then(|steps| steps.prepare_data.as_ref()) else {
            return Ok(());
        };
        let restore = self.restore;
        let source = self.source;
        let name = format!("prepareData-{index}");
        let build = |ctx: &mut Context<'a>, name: &str| {
            let live = claims.iter().map(|claim| ensure_claim(ctx, restore, claim)).collect::<Vec<_>>();
            let live = live.into_iter().collect::<Step<Vec<_>>>()?;
            let set_name = live.first().map_or("", |claim| claim.label(label::SET));
            let database_pod =
                ctx.get::<InstanceSet>(restore.namespace(), set_name).and_then(|set| set.spec.template.spec.as_ref());
            let mut worker = worker_spec(restore, layer, &step.program);
            worker.database_pod = database_pod;
            // The worker starts a built-in engine, so it needs the environment and volumes of the engine's pods.
            if step.program.command.first().is_some_and(|program| program == AGENT_PATH) {
                let unsupported = || {
                    Stop::Fail(restore.key().invalid("a built-in engine is restored through a Cluster's spec.restore"))
                };
                let (database_pod, engine) = database_pod
                    .zip(database_pod.and_then(ashlar_shared::pods::agent_container))
                    .ok_or_else(unsupported)?;
                let own = worker.container();
                own.env = engine.env.clone();
                own.env_from = engine.env_from.clone();
                own.volume_mounts = engine.volume_mounts.clone();
                own.resources = own.resources.take().or(engine.resources.clone());
                worker.spec.volumes.clone_from(&database_pod.volumes);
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
            let retries = restore.spec.backoff_limit.unwrap_or(1);
            Ok((Workers::of(restore).run(context.ctx, step, retries, build)?.pod.name().into(), None))
        })
    }
}

fn ensure_claim<'a>(
    ctx: &mut Context<'a>,
    restore: &Restore,
    desired: &RestoredClaim,
) -> Step<&'a PersistentVolumeClaim> {
    let Some(claim) = ctx.get::<PersistentVolumeClaim>(restore.namespace(), &desired.metadata.name) else {
        let labels = Some(desired.metadata.labels.clone());
        let annotations = Some(desired.metadata.annotations.clone());
        let name = Some(desired.metadata.name.clone());
        let namespace = restore.metadata.namespace.clone();
        let metadata = ObjectMeta { name, namespace, labels, annotations, ..Default::default() };
        let claim = PersistentVolumeClaim { metadata, spec: Some(desired.volume_claim_spec.clone()), status: None };
        // An InstanceSet creates its own PVCs, with the annotation that holds back their pod.
        if restore.controller().is_none() {
            ctx.create(&claim, None);
        }
        return Err(claim.key().wait(Reason::Reconciling, "it is being created").into());
    };
    let belongs_to_replica = !claim.label(label::SET).is_empty() && RestoreRequest::on(claim).is_none();
    match ctx.get::<InstanceSet>(restore.namespace(), claim.label(label::SET)).filter(|_| belongs_to_replica) {
        Some(set) => Err(Stop::Fail(claim.key().wait(Reason::Conflict, format!("it holds the data of {}", set.key())))),
        None if claim.is_terminating() => Err(ashlar_shared::deletion::terminating(claim).into()),
        None => Ok(claim),
    }
}
