//! Custom requests: runs the actions of an OpsDefinition in order for each component.
//!
//! Each attempt is recorded in status before it is made.

mod env;
mod task;

use ashlar_api::{
    Component, Reason, Wait,
    keys::label,
    operations::{
        ActionTask, ComponentProgress, CustomComponent, CustomOps, OpsRequest, OpsType, Progress, ProgressDetail,
    },
    ops_definition::{ComponentInfo, FailurePolicy, OpsAction, OpsDefinition, PodChoice, PodInfoExtractor},
};
use ashlar_config::Schema;
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{
    lookup, pods,
    validate::{self, Invalid},
    versions::Pattern,
};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::util::intstr::IntOrString};
use serde_json::json;

use super::{Halt, Operation, Step, created, now};

/// What a custom request does to one component.
struct CustomJob<'a> {
    request: &'a OpsRequest,
    custom: &'a CustomOps,
    definition: &'a OpsDefinition,
    requested: &'a CustomComponent,
    /// The Component, or all shards of a sharding.
    components: Vec<&'a Component>,
    first: &'a Component,
    info: Option<&'a ComponentInfo>,
}

impl<'a> CustomJob<'a> {
    fn extractor(&self, action: &OpsAction) -> Option<&'a PodInfoExtractor> {
        let name = action.workload.as_ref().map(|workload| &workload.pod_info_extractor_name);
        let name = name.or(action.exec.as_ref().map(|exec| &exec.pod_info_extractor_name))?;
        self.definition.spec.pod_info_extractors.iter().find(|extractor| extractor.name == *name)
    }

    /// One task for each pod that the action selects, or a single task if it has no pod selector.
    fn tasks(&self, ctx: &Context, action: &OpsAction) -> Result<Vec<ActionTask>, Wait> {
        let task = |pod: &str| ActionTask {
            namespace: self.request.namespace().into(),
            status: Progress::Processing.to_string(),
            target_pod_name: pod.into(),
            ..Default::default()
        };
        let Some(selector) = self.extractor(action).map(|extractor| &extractor.pod_selector) else {
            return Ok(vec![task("")]);
        };
        let mut found: Vec<&Pod> = self
            .components
            .iter()
            .flat_map(|component| pods::of_set(ctx, component.namespace(), component.name()))
            .collect();
        let has_role =
            |pod: &Pod| selector.role.is_empty() || pod.label(label::ROLE).eq_ignore_ascii_case(&selector.role);
        found.retain(|pod| !pod.is_terminating() && has_role(pod));
        if selector.multi_pod_selection_policy != Some(PodChoice::All) {
            found = found.into_iter().min_by_key(|pod| !pods::is_ready(pod)).into_iter().collect();
        }
        let role = if selector.role.is_empty() { String::new() } else { format!(" with the role {}", selector.role) };
        let missing =
            || self.first.key().wait(Reason::MissingObject, format!("it has no pod{role} for action {}", action.name));
        if found.is_empty() {
            return Err(missing());
        }
        Ok(found.iter().map(|pod| task(pod.name())).collect())
    }

    fn check_parameters(&self) -> Result<(), Invalid> {
        let given = &self.requested.parameters;
        validate::distinct("parameters", given.iter().map(|parameter| &parameter.name))?;
        let Some(open_api) =
            self.definition.spec.parameters_schema.as_ref().and_then(|schema| schema.open_api.as_ref())
        else {
            let is_listed = |name| self.definition.spec.actions.iter().any(|action| action.parameters.contains(name));
            let unknown = given.iter().find(|parameter| !is_listed(&parameter.name));
            return unknown.map_or(Ok(()), |parameter| {
                Err(Invalid::new(format!("no action takes a parameter named {}", parameter.name)))
            });
        };
        let mut required = open_api["required"].as_array().into_iter().flatten().filter_map(|name| name.as_str());
        if let Some(name) = required.find(|name| given.iter().all(|parameter| parameter.name != *name)) {
            return Err(Invalid::new(format!("the parameter {name} is required")));
        }
        let schema = Schema::from_open_api(open_api).map_err(|error| Invalid::new(error.to_string()))?;
        // Every name becomes an environment variable, so an undeclared one such as PATH could run any program.
        let mut checked =
            given.iter().filter(|parameter| parameter.value_from.is_none() || !schema.knows(&parameter.name));
        checked
            .try_for_each(|parameter| schema.check(&parameter.name, &parameter.value).map(drop))
            .map_err(|error| Invalid::new(error.to_string()))
    }

    fn unmet_precondition(&self, cluster: &ashlar_api::Cluster) -> Result<Option<&'a str>, Wait> {
        let parameters: serde_json::Map<_, _> = self
            .requested
            .parameters
            .iter()
            .map(|parameter| (parameter.name.clone(), json!(parameter.value)))
            .collect();
        for rule in self.definition.spec.pre_conditions.iter().flat_map(|condition| &condition.rule) {
            for component in &self.components {
                let data = json!({"cluster": cluster, "component": component, "parameters": parameters});
                let answer = ashlar_config::render_objects("of a precondition", &rule.expression, &data);
                let answer =
                    answer.map_err(|error| self.definition.key().wait(Reason::TemplateFailed, error.to_string()))?;
                if answer.trim() != "true" {
                    return Ok(Some(&rule.message));
                }
            }
        }
        Ok(None)
    }
}

impl<'a> Operation<'_, 'a> {
    fn jobs(&self) -> Step<Vec<CustomJob<'a>>> {
        let request = self.request;
        let Some(custom) = request.spec.custom.as_ref().filter(|_| request.spec.r#type == OpsType::Custom) else {
            return Ok(Vec::new());
        };
        let definition = self.ctx.require::<OpsDefinition>("", &custom.ops_definition_name)?;
        validate::usable(definition, definition.status.as_ref())
            .map_err(|wait| if wait.reason == Reason::Reconciling { Halt::Wait(wait) } else { wait.into() })?;
        let job = |requested: &'a CustomComponent| {
            let name = &requested.component_name;
            lookup::spec(self.cluster, name)?;
            let components = lookup::components(self.ctx, self.cluster, name);
            let missing =
                || self.cluster.key().wait(Reason::WrongPhase, format!("its component {name} does not exist yet"));
            let first = *components.first().ok_or_else(missing)?;
            let infos = &definition.spec.component_infos;
            let info =
                infos.iter().find(|info| Pattern::new(&info.component_definition_name).matches(&first.spec.comp_def));
            if info.is_none() && !infos.is_empty() {
                return Err(request.key().invalid(format!("{} is not for {}", definition.key(), first.spec.comp_def)));
            }
            Ok(CustomJob { request, custom, definition, requested, components, first, info })
        };
        Ok(custom.components.iter().map(job).collect::<Result<_, Wait>>()?)
    }

    /// Checks parameters and preconditions, and returns each component's initial progress.
    pub fn initial_custom_progress(&mut self) -> Step<Vec<(String, ComponentProgress)>> {
        let mut records = Vec::new();
        for job in self.jobs()? {
            let actions = &job.definition.spec.actions;
            job.check_parameters().map_err(|fault| self.request.key().invalid(fault).at("spec.custom"))?;
            if let Some(message) = job.unmet_precondition(self.cluster)? {
                let wait =
                    job.definition.key().wait(Reason::WrongPhase, format!("a precondition does not hold: {message}"));
                let timeout = self.request.spec.pre_condition_deadline_seconds.into();
                return Err(if self.ctx.has_elapsed(created(self.request), timeout) {
                    wait.into()
                } else {
                    Halt::Wait(wait)
                });
            }
            let detail = |action: &OpsAction| ProgressDetail { action_name: action.name.clone(), ..Default::default() };
            let record =
                ComponentProgress { progress_details: actions.iter().map(detail).collect(), ..Default::default() };
            records.push((job.requested.component_name.clone(), record));
        }
        Ok(records)
    }

    pub fn follow_custom(&mut self) -> Step {
        let jobs = self.jobs()?;
        let mut waits = Vec::new();
        let mut failure = None;
        let max_concurrent =
            match self.request.spec.custom.as_ref().and_then(|custom| custom.max_concurrent_components.as_ref()) {
                Some(IntOrString::Int(number)) => usize::try_from(*number).ok(),
                Some(IntOrString::String(text)) => text
                    .trim_end_matches('%')
                    .parse::<usize>()
                    .ok()
                    .map(|percent| (percent.min(100) * jobs.len()).div_ceil(100)),
                None => None,
            };
        for job in &jobs {
            if waits.len() >= max_concurrent.filter(|max_concurrent| *max_concurrent > 0).unwrap_or(usize::MAX) {
                break;
            }
            match self.advance_job(job) {
                Err(Halt::Wait(wait)) => waits.push(wait),
                Err(halt) => failure = failure.or(Some(halt)),
                Ok(()) => {}
            }
        }
        match waits.into_iter().min_by_key(|wait| wait.reason.info().depth) {
            Some(wait) => self.wait_or_fail(wait),
            None => failure.map_or(Ok(()), Err),
        }
    }

    fn advance_job(&mut self, job: &CustomJob<'a>) -> Step {
        let record = self.status.components.entry(job.requested.component_name.clone()).or_default();
        for detail in &mut record.progress_details {
            let name = detail.action_name.clone();
            let action = job.definition.spec.actions.iter().find(|action| action.name == name);
            let action =
                action.ok_or_else(|| job.definition.key().invalid(format!("it no longer has the action {name}")))?;
            let recorded = || {
                Err(Halt::Wait(job.request.key().wait(Reason::Reconciling, format!("action {name} is being recorded"))))
            };
            match detail.status {
                Progress::Succeed => {}
                Progress::Failed if action.failure_policy == Some(FailurePolicy::Ignore) => {}
                Progress::Failed => {
                    return Err(job
                        .first
                        .key()
                        .wait(Reason::ActionFailed, format!("action {name} failed: {}", detail.message))
                        .into());
                }
                Progress::Pending => {
                    detail.action_tasks = job.tasks(self.ctx, action).map_err(Halt::Wait)?;
                    detail.status = Progress::Processing;
                    detail.start_time = now(self.ctx);
                    return recorded();
                }
                Progress::Processing => {
                    let mut waits = Vec::new();
                    for task in &mut detail.action_tasks {
                        waits.extend(task::advance(self.ctx, job, action, task, &mut detail.message).err());
                    }
                    if let Some(wait) = waits.into_iter().min_by_key(|wait| wait.reason.info().depth) {
                        return Err(Halt::Wait(wait));
                    }
                    let has_failed = detail.action_tasks.iter().any(|task| task.status == Progress::Failed.to_string());
                    detail.status = if has_failed { Progress::Failed } else { Progress::Succeed };
                    detail.end_time = now(self.ctx);
                    return recorded();
                }
            }
        }
        Ok(())
    }
}

/// Deletes the running pods of a request that has ended. Finished pods stay for their logs until the request is deleted.
pub fn stop(ctx: &mut Context, request: &OpsRequest) {
    let details = request
        .status
        .iter()
        .flat_map(|status| status.components.values())
        .flat_map(|progress| &progress.progress_details);
    for task in
        details.flat_map(|detail| &detail.action_tasks).filter(|task| task.status == Progress::Processing.to_string())
    {
        let pod = ctx.get::<Pod>(request.namespace(), task.object_key.trim_start_matches("Pod/"));
        if let Some(pod) = pod.filter(|pod| pod.is_owned_by(request)) {
            ctx.delete(pod, None);
        }
    }
}
