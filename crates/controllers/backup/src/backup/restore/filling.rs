//! The steps that put a backup onto volume claims.

use ashlar_api::{
    InstanceSet, Reason,
    backup::{ClaimOrder, PrepareData, Restore, RestoredClaim},
    keys::label,
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::pod::AGENT_PATH;
use ashlar_runtime::Context;
use ashlar_shared::scheduling::schedule;
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, VolumeMount},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use super::{RESTORE_TARGET, RestoreRequest, Subject, blueprint, build_job, paired, source::Layer, variables};
use crate::backup::{Step, Stop, targets, worker::Crew};

impl<'a> Subject<'_, 'a> {
    pub(super) fn prepare(&mut self, config: &'a PrepareData) -> Step {
        let mut groups = Vec::from_iter(Some(config.volume_claims.clone()).filter(|claims| !claims.is_empty()));
        for template in config.volume_claims_template.iter() {
            for ordinal in
                (template.starting_index.unwrap_or(0)..i32::MAX).take(template.replicas.clamp(0, 1024) as usize)
            {
                groups.push(template.templates.clone());
                groups.last_mut().into_iter().flatten().for_each(|claim| claim.metadata.name += &format!("-{ordinal}"));
            }
        }
        let mut results = Vec::new();
        for (index, claims) in groups.iter().enumerate() {
            let source = self.source;
            results.push(source.layers.iter().try_for_each(|layer| self.fill(config, layer, claims, index)));
            if config.volume_claim_restore_policy == ClaimOrder::Serial && results.iter().any(Result::is_err) {
                break;
            }
        }
        targets::combine(self.ctx, results)
    }

    fn fill(&mut self, config: &PrepareData, layer: &Layer<'a>, claims: &[RestoredClaim], index: usize) -> Step {
        let Some(step) = layer.set.spec.restore.as_ref().and_then(|steps| steps.prepare_data.as_ref()) else {
            return Ok(());
        };
        let restore = self.restore;
        let source = self.source;
        let name = format!("prepareData-{index}");
        let build = |ctx: &mut Context<'a>, name: &str| {
            let live = claims.iter().map(|claim| provide_claim(ctx, restore, claim)).collect::<Vec<_>>();
            let live = live.into_iter().collect::<Step<Vec<_>>>()?;
            let set_name = live.first().map_or("", |claim| claim.label(label::SET));
            let model =
                ctx.get::<InstanceSet>(restore.namespace(), set_name).and_then(|set| set.spec.template.spec.as_ref());
            let mut worker = blueprint(restore, layer, &step.program);
            worker.model = model;
            // A built-in engine is started in the worker, so that gets all that its pods have.
            if step.program.command.first().is_some_and(|program| program == AGENT_PATH) {
                let lack = || {
                    Stop::Fail(restore.key().invalid("a built-in engine is restored through a Cluster's spec.restore"))
                };
                let (model, engine) =
                    model.zip(model.and_then(ashlar_shared::pods::agent_container)).ok_or_else(lack)?;
                let own = worker.container();
                own.env = engine.env.clone();
                own.env_from = engine.env_from.clone();
                own.volume_mounts = engine.volume_mounts.clone();
                own.resources = own.resources.take().or(engine.resources.clone());
                worker.spec.volumes.clone_from(&model.volumes);
            }
            let known = layer
                .status
                .backup_method
                .iter()
                .flat_map(|it| &it.basics.target_volumes)
                .flat_map(|it| &it.volume_mounts);
            for (place, claim) in claims.iter().enumerate() {
                let volume = &claim.volume.volume_source;
                let path = &claim.volume.mount_path;
                let volume = if volume.is_empty() { format!("claim-{place}") } else { volume.clone() };
                let given = (!path.is_empty()).then(|| VolumeMount {
                    name: volume.clone(),
                    mount_path: path.clone(),
                    ..Default::default()
                });
                let mounts = given
                    .map_or_else(|| known.clone().filter(|it| it.name == volume).cloned().collect(), |it| vec![it]);
                worker.attach_claim(&volume, &claim.metadata.name, mounts);
                if !worker.container().volume_mounts.iter().flatten().any(|mount| mount.name == volume) {
                    return Err(Stop::Fail(
                        restore.key().invalid(format!("nothing says where claim {} is mounted", claim.metadata.name)),
                    ));
                }
            }
            config.scheduling_spec.iter().for_each(|policy| schedule(&mut worker.spec, policy));
            worker.set(variables::all(
                ctx,
                restore,
                source,
                layer,
                paired(&config.required_policy_for_all_pod_selection, index),
            )?);
            let mut job = build_job(ctx, restore, layer, worker, name)?;
            job.labels.insert(RESTORE_TARGET.into(), set_name.into());
            Ok(job)
        };
        self.once(layer, &name, false, |own| {
            let step = ("restore", (layer.backup.uid(), index));
            let retries = restore.spec.backoff_limit.unwrap_or(1);
            Ok((Crew::of(restore).run(own.ctx, step, retries, build)?.pod.name().into(), None))
        })
    }
}

fn provide_claim<'a>(
    ctx: &mut Context<'a>,
    restore: &Restore,
    wish: &RestoredClaim,
) -> Step<&'a PersistentVolumeClaim> {
    let Some(claim) = ctx.get::<PersistentVolumeClaim>(restore.namespace(), &wish.metadata.name) else {
        let labels = Some(wish.metadata.labels.clone());
        let annotations = Some(wish.metadata.annotations.clone());
        let name = Some(wish.metadata.name.clone());
        let namespace = restore.metadata.namespace.clone();
        let metadata = ObjectMeta { name, namespace, labels, annotations, ..Default::default() };
        let claim = PersistentVolumeClaim { metadata, spec: Some(wish.volume_claim_spec.clone()), status: None };
        // An InstanceSet makes its own, with the mark that keeps its pod away.
        if restore.controller().is_none() {
            ctx.create(&claim, None);
        }
        return Err(claim.key().wait(Reason::Reconciling, "it is being created").into());
    };
    let is_members = !claim.label(label::SET).is_empty() && RestoreRequest::on(claim).is_none();
    match ctx.get::<InstanceSet>(restore.namespace(), claim.label(label::SET)).filter(|_| is_members) {
        Some(set) => Err(Stop::Fail(claim.key().wait(Reason::Conflict, format!("it holds the data of {}", set.key())))),
        None if claim.is_terminating() => Err(ashlar_shared::deletion::terminating(claim).into()),
        None => Ok(claim),
    }
}
