//! Workers: the pods that run the steps. Each has a Secret of the same name with its files.
//!
//! A worker's name is derived from its step and attempt, and the pod stays until the outcome is recorded in status.
//! So the pods themselves show the progress, even to an operator that has just restarted.

mod pod;
pub mod reports;
pub mod resources;
pub mod targets;

use std::{net::SocketAddr, sync::Arc};

use ashlar_api::{Reason, Wait, keys::label};
use ashlar_kinds::{AnyObject, Key, Kind, Labels, labels};
use ashlar_protocol::{Configuration, Report, pod::AGENT_PORT};
use ashlar_runtime::{Context, Link, digest::digest};
use ashlar_shared::{
    accounts, authority::certificate_secret, deletion, index, pod_failure::pod_failure, pods, registries::create_pod,
    truncate::truncate,
};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ContainerStateTerminated, Pod, PodSpec, Secret},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Serialize;

use crate::{
    step::{Step, Stop},
    storage::Tenants,
};

pub use self::pod::{WorkerSpec, agent_task, escaped};

const RETRY_SECONDS: i64 = 5;
const REPEAT_SECONDS: i64 = 60;
const MAX_RETRIES: i32 = 20;
/// The certificate name of workers that talk only to the operator.
pub const DEFAULT_IDENTITY: &str = "worker.ashlar";

/// A worker's finished pod spec and files, ready to be created.
pub struct PreparedWorker {
    spec: PodSpec,
    files: Labels,
    /// The name in its certificate, if it talks to an agent or to the operator.
    identity: Option<String>,
    pub labels: Labels,
    /// The repository paths that the worker uses, and their owners. None for a volume, which only one namespace mounts.
    paths: Option<(Vec<String>, Tenants)>,
}

/// A worker that has succeeded.
pub struct Finished<'a> {
    pub pod: &'a Pod,
    /// The container's termination message.
    pub message: &'a str,
    pub start: Timestamp,
    pub end: Timestamp,
}

/// The workers of one object.
pub struct Workers<'a> {
    /// The object that the workers work for.
    parent: &'a dyn AnyObject,
    /// The pods' owner. It differs from `parent` for workers in another namespace.
    owner: &'a dyn AnyObject,
    pub namespace: &'a str,
    /// The value of the label by which the workers are listed.
    id: String,
}

fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

fn terminated_state(pod: &Pod) -> Option<&ContainerStateTerminated> {
    pods::statuses(pod).filter_map(|status| status.state.as_ref()?.terminated.as_ref()).last()
}

pub fn ended_at(pod: &Pod) -> Timestamp {
    terminated_state(pod).and_then(|end| end.finished_at.as_ref()).map_or(pods::readiness_since(pod), |time| time.0)
}

pub fn has_failed(pod: &Pod) -> bool {
    phase(pod) == "Failed"
}

fn failure(pod: &Pod) -> Wait {
    let end = terminated_state(pod);
    let status = pod.status.as_ref();
    let cause = end.and_then(|end| end.message.clone()).or(status.and_then(|status| status.message.clone()));
    let exit =
        || end.map(|end| format!("it has ended with code {} ({})", end.exit_code, end.reason.as_deref().unwrap_or("")));
    pod.key().wait(Reason::ActionFailed, cause.or_else(exit).unwrap_or("it has failed".into()))
}

impl<'a> Workers<'a> {
    pub fn of(parent: &'a dyn AnyObject) -> Self {
        Self { parent, owner: parent, namespace: parent.namespace(), id: parent.uid().into() }
    }

    pub fn in_namespace(self, namespace: &'a str, owner: &'a dyn AnyObject) -> Self {
        Self { owner, namespace, ..self }
    }

    /// A separate group of workers for the same object. Deleting one group leaves the other alone.
    pub fn with_id(self, id: String) -> Self {
        Self { id, ..self }
    }

    /// The name of the pod and Secret for a step. A changed name would make an upgraded operator repeat the step.
    pub fn name(&self, verb: &str, step: &impl Serialize) -> String {
        format!(
            "{}-{verb}-{:.8}",
            truncate(self.parent.name(), 40).replace('.', "-"),
            digest(&(self.parent.uid(), step))
        )
    }

    /// Runs a step until it succeeds, or has failed once more than `retries`.
    pub fn run(
        &self,
        ctx: &mut Context<'a>,
        (verb, step): (&str, impl Serialize),
        retries: i32,
        build: impl FnOnce(&mut Context<'a>, &str) -> Step<PreparedWorker>,
    ) -> Step<Finished<'a>> {
        let name = |attempt: i32| self.name(verb, &(&step, attempt));
        let find = |ctx: &Context<'a>, attempt| ctx.get::<Pod>(self.namespace, &name(attempt));
        let last = (0..=retries.clamp(0, MAX_RETRIES)).rev().find_map(|attempt| Some((attempt, find(ctx, attempt)?)));
        let Some((attempt, pod)) = last else { return Err(self.create(ctx, &name(0), build)) };
        if !matches!(phase(pod), "Succeeded" | "Failed")
            && let Some(stop) = reports::obstacle(ctx, pod)
        {
            return Err(stop);
        }
        match phase(pod) {
            "Succeeded" => {
                let end = terminated_state(pod);
                let start = end.and_then(|end| end.started_at.as_ref()).map_or(ended_at(pod), |time| time.0);
                Ok(Finished {
                    pod,
                    message: end.and_then(|end| end.message.as_deref()).unwrap_or(""),
                    start,
                    end: ended_at(pod),
                })
            }
            _ if pod.is_terminating() => Err(deletion::terminating(pod).into()),
            "Failed" if attempt >= retries.min(MAX_RETRIES) => Err(Stop::Fail(failure(pod))),
            "Failed" => {
                ctx.wait(failure(pod).with_remedy("It is tried again."));
                if ctx.has_elapsed(ended_at(pod), RETRY_SECONDS) {
                    Err(self.create(ctx, &name(attempt + 1), build))
                } else {
                    Err(pod.key().wait(Reason::Reconciling, "its successor is due").into())
                }
            }
            _ => Err(pending_wait(pod, verb).into()),
        }
    }

    /// Runs a step without a limit on retries. A failure is reported for a minute, and then the step starts again.
    pub fn run_until_success(
        &self,
        ctx: &mut Context<'a>,
        (verb, step): (&str, impl Serialize),
        build: impl FnOnce(&mut Context<'a>, &str) -> Step<PreparedWorker>,
    ) -> Step<Finished<'a>> {
        let pod = ctx.get::<Pod>(self.namespace, &self.name(verb, &(&step, 0)));
        if let Some(pod) = pod.filter(|pod| has_failed(pod) && ctx.has_elapsed(ended_at(pod), REPEAT_SECONDS)) {
            ctx.delete(pod, None);
        }
        self.run(ctx, (verb, step), 0, build)
    }

    /// Keeps a worker running, and returns what it reports.
    pub fn keep_running(
        &self,
        ctx: &mut Context<'a>,
        name: &str,
        (identity, vars): (&str, Labels),
        build: impl FnOnce(&mut Context<'a>, &str) -> Step<PreparedWorker>,
    ) -> Step<&'a Report> {
        let Some(pod) = ctx.get::<Pod>(self.namespace, name) else { return Err(self.create(ctx, name, build)) };
        if pod.is_terminating() {
            return Err(deletion::terminating(pod).into());
        }
        if matches!(phase(pod), "Failed" | "Succeeded") {
            if ctx.has_elapsed(ended_at(pod), REPEAT_SECONDS / 4) {
                ctx.delete(pod, None);
            }
            return Err(Stop::Fail(failure(pod).with_remedy("Remove the cause. It is tried again.")));
        }
        let container = pod.status.iter().flat_map(|status| &status.container_statuses).flatten().next();
        let running = container.filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
        let address = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse().ok());
        let Some((container, address)) = running.zip(address) else { return Err(pending_wait(pod, "").into()) };
        ctx.plan.links.push(Link {
            pod_uid: pod.uid().into(),
            address: SocketAddr::new(address, AGENT_PORT),
            identity: identity.into(),
            is_kbagent: false,
            container_id: container.container_id.clone().unwrap_or_default(),
            configuration: Some(Arc::new(Configuration { vars, ..Default::default() })),
        });
        let not_reported = || {
            let wait = pod.key().wait(Reason::PodStarting, "it has not reported yet");
            wait.with_remedy(format!("If this lasts, let the operator reach its port {AGENT_PORT}.")).into()
        };
        ctx.agent(pod.uid()).and_then(|agent| agent.report.as_ref()).ok_or_else(not_reported)
    }

    /// Creates the worker's Secret and, in a later reconcile, its pod. Returns what to wait for.
    pub fn create(
        &self,
        ctx: &mut Context<'a>,
        name: &str,
        build: impl FnOnce(&mut Context<'a>, &str) -> Step<PreparedWorker>,
    ) -> Stop {
        let job = match build(ctx, name) {
            Ok(job) => job,
            Err(stop) => return stop,
        };
        // A namespace controls its objects' variables and status, and some workers have keys to the whole store.
        if let Some((paths, tenants)) = job.paths.as_ref().filter(|_| !self.parent.namespace().is_empty())
            && let Err(fault) = paths.iter().try_for_each(|path| tenants.check(self.parent, path))
        {
            return Stop::Fail(fault);
        }
        let own = labels([(label::MANAGED_BY, label::MANAGER), (label::WORKER_OF, &self.id)]);
        let metadata = ObjectMeta { namespace: Some(self.namespace.into()), ..self.owner.child(name, own) };
        match ctx.get::<Secret>(self.namespace, name) {
            Some(existing) if job.files.iter().any(|(key, text)| accounts::text(existing, key) != Some(text)) => {
                ctx.delete(existing, None)
            }
            Some(_) => {
                let mut pod = Pod { metadata, spec: Some(job.spec), status: None };
                pod.metadata.labels.get_or_insert_default().extend(job.labels);
                create_pod(ctx, pod, None);
            }
            None => {
                let authority = &ctx.settings().authority;
                let issue = |identity: String| authority.issue(&identity, ctx.random(name), ctx.now());
                let mut secret = match job.identity.map(issue).transpose() {
                    Ok(Some(certificate)) => certificate_secret(authority, metadata, &certificate),
                    Ok(None) => Secret { metadata, ..Default::default() },
                    Err(error) => {
                        return self
                            .parent
                            .key()
                            .invalid(format!("its worker can have no certificate: {error}"))
                            .into();
                    }
                };
                let files = job.files.into_iter().map(|(name, text)| (name, ByteString(text.into())));
                secret.data.get_or_insert_default().extend(files);
                ctx.create(&secret, None);
            }
        }
        Key::new(Kind::Pod, self.namespace, name).wait(Reason::Reconciling, "it is being created").into()
    }

    pub fn pods(&self, ctx: &Context<'a>) -> Vec<&'a Pod> {
        ctx.list(&index::workers(&self.id))
    }

    /// Deletes the workers that mount a terminating PVC. Kubernetes keeps a PVC while any pod names it, even a finished one.
    pub fn free_claims(&self, ctx: &mut Context<'a>) {
        for pod in self.pods(ctx) {
            let mut claims = pod
                .spec
                .iter()
                .flat_map(|spec| spec.volumes.iter().flatten())
                .flat_map(|volume| &volume.persistent_volume_claim);
            let find = |name: &str| ctx.get_any(&Key::new(Kind::PersistentVolumeClaim, pod.namespace(), name));
            if claims.any(|claim| find(&claim.claim_name).is_some_and(|claim| claim.is_terminating())) {
                ctx.delete(pod, None);
            }
        }
    }

    /// Deletes the workers and their Secrets, except those that `keep` accepts. Succeeds once they are gone.
    pub fn delete_except(&self, ctx: &mut Context<'a>, keep: impl Fn(&dyn AnyObject) -> bool) -> Result<(), Wait> {
        let scope = index::workers(&self.id);
        let mut all: Vec<_> =
            [Kind::Pod, Kind::Secret].into_iter().flat_map(|kind| ctx.list_any(kind, &scope)).collect();
        all.retain(|object| !keep(*object));
        for object in &all {
            ctx.delete(*object, None);
        }
        all.first().map_or(Ok(()), |object| Err(deletion::terminating(*object)))
    }
}

/// The wait for a worker that is starting or running.
pub fn pending_wait(pod: &Pod, verb: &str) -> Wait {
    pod_failure(pod).unwrap_or_else(|| match phase(pod) {
        "Running" if !verb.is_empty() => pod.key().wait(Reason::Transferring, format!("it runs the step {verb}")),
        _ => pod.key().wait(Reason::PodStarting, "it is starting"),
    })
}
