//! The `postReady` steps, which run against ready pods.

use ashlar_api::{
    Reason,
    backup::{JobStep, ReadyConfig, TargetSelector},
    ops_definition::PodChoice,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;

use super::{RestoreContext, Stage, prepare_worker, source::Layer, source_pod, variables, worker_spec};
use crate::{
    step::{Step, Stop},
    worker::{Workers, targets},
};

const PROBE_RETRIES: i32 = 20;

impl<'a> RestoreContext<'_, 'a> {
    pub(super) fn finish(&mut self, config: &'a ReadyConfig) -> Step {
        let restore = self.restore;
        let source = self.source;
        let hooks =
            |layer: &'_ Layer<'a>| layer.set.spec.restore.iter().flat_map(|steps| &steps.post_ready).enumerate();
        if let Some(probe) =
            config.readiness_probe.as_ref().filter(|_| source.layers.iter().any(|layer| hooks(layer).next().is_some()))
        {
            let step = JobStep { program: probe.exec.clone(), ..Default::default() };
            self.run_job(config, &source.top, "probe", &step, PROBE_RETRIES)?;
        }
        for (layer, (index, hook)) in source.layers.iter().flat_map(|layer| hooks(layer).map(move |hook| (layer, hook)))
        {
            let name = format!("postReady-{index}");
            if let Some(step) = &hook.job {
                self.run_job(config, layer, &name, step, restore.spec.backoff_limit.unwrap_or(1))?;
            } else if let Some(step) = &hook.exec {
                let target = config.exec_action.as_ref().and_then(|action| action.target.as_ref());
                let labels = &target
                    .ok_or_else(|| Stop::Fail(restore.key().invalid("its readyConfig has no execAction")))?
                    .pod_selector;
                let selector = TargetSelector {
                    match_labels: labels.match_labels.clone().unwrap_or_default(),
                    match_expressions: labels.match_expressions.clone().unwrap_or_default(),
                    strategy: Some(PodChoice::All),
                    ..Default::default()
                };
                for pod in targets::select(self.ctx, &restore.key(), &selector)? {
                    let name = format!("{name}-{}", pod.name());
                    let before = self.steps(Stage::PostReady).len();
                    self.run_once(layer, &name, Stage::PostReady, |context| {
                        let result = targets::execute(
                            context.ctx,
                            pod,
                            step,
                            &format!("{}/{}/{name}", restore.uid(), layer.backup.name()),
                        );
                        Ok((pod.name().into(), targets::tolerate(result, step.on_error)?))
                    })?;
                    // A command in a pod leaves no trace, so its end is recorded before the next step starts.
                    if self.steps(Stage::PostReady).len() > before {
                        return Err(restore
                            .key()
                            .wait(Reason::Reconciling, format!("{name} is being recorded"))
                            .into());
                    }
                }
            }
        }
        Ok(())
    }

    fn run_job(
        &mut self,
        config: &'a ReadyConfig,
        layer: &Layer<'a>,
        name: &str,
        step: &JobStep,
        retries: i32,
    ) -> Step {
        let restore = self.restore;
        let source = self.source;
        let action = config
            .job_action
            .as_ref()
            .ok_or_else(|| Stop::Fail(restore.key().invalid("its readyConfig has no jobAction")))?;
        let selector = &action.target.pod_selector;
        // A step may restart the pods, so they are selected only when a worker is created.
        let count = if selector.strategy == Some(PodChoice::All) {
            targets::select(self.ctx, &restore.key(), selector)?.len()
        } else {
            1
        };
        let run = |index: usize| {
            let build = |ctx: &mut Context<'a>, name: &str| {
                let pods = targets::select(ctx, &restore.key(), selector)?;
                let pod = pods[index.min(pods.len() - 1)];
                let mut worker = worker_spec(restore, layer, &step.program);
                let port = layer.target(&restore.spec.backup.source_target_name)?.target.container_port.as_ref();
                worker.database_pod = pod.spec.as_ref();
                targets::connect(ctx, &mut worker, pod, config.connection_credential.as_ref(), port);
                if step.run_on_target_pod_node {
                    targets::share_volumes(&mut worker, pod, &action.target.volume_mounts);
                }
                worker.set(variables::all(
                    ctx,
                    restore,
                    source,
                    layer,
                    source_pod(&action.required_policy_for_all_pod_selection, index),
                )?);
                prepare_worker(ctx, restore, layer, worker, name)
            };
            self.run_once(layer, &format!("{name}-{index}"), Stage::PostReady, |context| {
                let result = Workers::of(restore).run(
                    context.ctx,
                    ("finish", (layer.backup.uid(), name, index)),
                    retries,
                    build,
                );
                let pod = result.as_ref().map(|finished| finished.pod.name().to_owned()).unwrap_or_default();
                Ok((pod, targets::tolerate(result.map(drop), step.on_error)?))
            })
        };
        let results = (0..count).map(run).collect();
        targets::combine(self.ctx, results)
    }
}
