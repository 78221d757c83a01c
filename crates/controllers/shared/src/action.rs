//! Running a definition's actions in pods.

use std::collections::BTreeMap;

use ashlar_api::{Action, HttpScheme, Probe, Reason, TargetPods, Wait, keys::label};
use ashlar_kinds::{AnyObject, Key};
use ashlar_protocol::{self as protocol, Handler, Outcome, pod::AGENT_PATH};
use ashlar_runtime::{CallId, Context};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};

use crate::{kbagent, ordinals::ordinal_of, pods, validate::Invalid};

const DEFAULT_TIMEOUT_SECONDS: u64 = 30;
const DEFAULT_PERIOD_SECONDS: u64 = 60;

/// Translates an action into the form that an agent takes. `spec` resolves the names of ports.
pub fn translate(action: &Action, spec: &PodSpec) -> Result<protocol::Action, Invalid> {
    let port = |text: &str| {
        let named = || spec.containers.iter().find_map(|container| pods::port(container, text));
        text.parse().ok().or_else(named).ok_or_else(|| Invalid::new(format!("no container has a port named {text:?}")))
    };
    let or = |text: &str, default: &str| if text.is_empty() { default } else { text }.to_owned();
    let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let handler = match (&action.exec, &action.http, &action.grpc) {
        (Some(exec), ..) if !exec.command.is_empty() => match [&exec.command[..], &exec.args].concat().as_slice() {
            [program, word, operation] if program == AGENT_PATH && word == "driver" => {
                Handler::Driver(operation.clone())
            }
            command => Handler::Exec(command.into()),
        },
        (_, Some(http), _) => Handler::Http(protocol::Http {
            https: http.scheme == Some(HttpScheme::Https),
            host: or(&http.host, "127.0.0.1"),
            port: port(&http.port)?,
            method: http.method.map_or("GET".into(), |method| method.to_string()),
            path: or(&http.path, "/"),
            headers: http.headers.iter().map(|header| (header.name.clone(), header.value.clone())).collect(),
            body: http.body.clone(),
        }),
        (.., Some(grpc)) => Handler::Grpc(protocol::Grpc {
            host: or(&grpc.host, "127.0.0.1"),
            port: port(&grpc.port)?,
            service: grpc.service.clone(),
            method: grpc.method.clone(),
            request: grpc.request.clone(),
            status_field: grpc.response.as_ref().and_then(|response| given(&response.status)),
            message_field: grpc.response.as_ref().and_then(|response| given(&response.message)),
        }),
        _ => return Err(Invalid::new("it has no command, http or grpc")),
    };
    let retry = action.retry_policy.clone().unwrap_or_default();
    let seconds = retry.retry_interval_seconds.map(|seconds| seconds.saturating_mul(1000));
    let millis = seconds.or(retry.retry_interval.map(|nanoseconds| nanoseconds / 1_000_000));
    Ok(protocol::Action {
        handler,
        timeout_seconds: match action.timeout_seconds {
            None | Some(0) => Some(DEFAULT_TIMEOUT_SECONDS),
            Some(seconds) => seconds.try_into().ok(),
        },
        retries: retry.max_retries.unwrap_or(0).try_into().unwrap_or(0),
        retry_interval_millis: millis.unwrap_or(0).try_into().unwrap_or(0),
    })
}

/// As [`translate`], for a probe.
pub fn translate_probe(probe: &Probe, spec: &PodSpec) -> Result<protocol::Probe, Invalid> {
    let positive =
        |number: Option<i32>| number.and_then(|number| u32::try_from(number).ok()).filter(|number| *number > 0);
    Ok(protocol::Probe {
        action: translate(&probe.action, spec)?,
        initial_delay_seconds: positive(probe.initial_delay_seconds).map_or(0, u64::from),
        period_seconds: positive(probe.period_seconds).map_or(DEFAULT_PERIOD_SECONDS, u64::from),
        success_threshold: positive(probe.success_threshold).unwrap_or(1),
        failure_threshold: positive(probe.failure_threshold).unwrap_or(1),
    })
}

/// Which pods run the action, and the role or ordinal that they must have.
pub fn selector(action: &Action) -> (Option<TargetPods>, &str) {
    match &action.exec {
        Some(exec) if action.target_pod_selector.is_none() => (exec.target_pod_selector, &exec.matching_key),
        _ => (action.target_pod_selector, &action.matching_key),
    }
}

/// One use of an action.
pub struct Request<'a> {
    pub name: &'a str,
    pub action: &'a Action,
    pub parameters: BTreeMap<String, String>,
    /// The InstanceSet whose pods run it.
    pub set: Key,
    pub pods: &'a [&'a Pod],
    /// The pod that the action is about. The action runs there unless its selector says otherwise.
    pub subject: Option<&'a str>,
}

impl<'a> Request<'a> {
    /// The pods that the action's selector chooses. Never empty.
    pub fn targets(&self) -> Result<Vec<&'a Pod>, Wait> {
        let live = self.pods.iter().copied().filter(|pod| !pod.is_terminating());
        let is_subject = |pod: &Pod| Some(pod.name()) == self.subject;
        let (selector, wanted) = selector(self.action);
        // `min_by_key` takes the first of equals, so every reconcile makes the same choice.
        let one = |prefer_subject: bool| {
            let running = live.clone().filter(|pod| pods::running_agent(pod).is_some());
            let rank = |pod: &&Pod| (!pods::is_ready(pod), is_subject(pod) != prefer_subject);
            running.min_by_key(rank).into_iter().collect()
        };
        let targets: Vec<&Pod> = match selector {
            None => one(true),
            Some(TargetPods::Any) => one(false),
            Some(TargetPods::All) => live.collect(),
            Some(TargetPods::Role) => live.filter(|pod| pod.label(label::ROLE) == wanted).collect(),
            Some(TargetPods::Ordinal) => live.filter(|pod| wanted.parse() == Ok(ordinal_of(pod.name()))).collect(),
        };
        if targets.is_empty() {
            let which = match selector {
                Some(by @ (TargetPods::Role | TargetPods::Ordinal)) => format!("with {by} {wanted}").to_lowercase(),
                _ => "that is running".into(),
            };
            return Err(self.set.wait(Reason::ActionRunning, format!("{} needs a pod {which}", self.name)));
        }
        Ok(targets)
    }

    /// Asks each target to run the action. Once it has succeeded on all, returns when it last did.
    pub fn run(&self, ctx: &mut Context) -> Result<Timestamp, Wait> {
        self.run_with(ctx, &BTreeMap::new())
    }

    /// As [`Self::run`], but each agent first waits until it sees the files with these digests.
    pub fn run_with(&self, ctx: &mut Context, files: &BTreeMap<String, String>) -> Result<Timestamp, Wait> {
        let targets = self.current_target(ctx).map_or_else(|| self.targets(), |pod| Ok(vec![pod]))?;
        let results: Vec<_> = targets.into_iter().map(|pod| self.run_on(ctx, pod, files)).collect();
        results.into_iter().try_fold(Timestamp::MIN, |latest, result| Ok(latest.max(result?)))
    }

    /// Runs the action in this pod, and returns its output once it has succeeded.
    pub fn output<'c>(&self, ctx: &mut Context<'c>, pod: &Pod) -> Result<&'c str, Wait> {
        self.run_on(ctx, pod, &BTreeMap::new())?;
        let id = CallId { pod_uid: pod.uid().into(), id: self.call_id(ctx) };
        Ok(match ctx.input.history.calls.get(&id).map(|answer| &answer.outcome) {
            Some(Outcome::Succeeded(output)) => output,
            _ => "",
        })
    }

    /// For an action that any pod may run, the pod that is running it or has just done so. Choosing afresh whenever a
    /// pod becomes ready would run the action twice at once.
    fn current_target(&self, ctx: &Context) -> Option<&'a Pod> {
        let history = ctx.input.history;
        if history.requested_calls.is_empty() || !matches!(selector(self.action).0, None | Some(TargetPods::Any)) {
            return None;
        }
        let own = self.call_id(ctx);
        let id = history
            .requested_calls
            .iter()
            .find(|id| id.id == own && self.pods.iter().any(|pod| pod.uid() == id.pod_uid))?;
        let is_good = match history.calls.get(id) {
            Some(answer) => matches!(answer.outcome, Outcome::Succeeded(_)),
            None => ctx.agent(&id.pod_uid).is_some_and(|agent| agent.report.is_some()),
        };
        self.pods.iter().copied().find(|pod| is_good && pod.uid() == id.pod_uid && !pod.is_terminating())
    }

    /// The role is left out of the ID, because a switchover changes it and must remain the same call.
    fn call_id(&self, ctx: &Context) -> String {
        let parameters: Vec<_> = self.parameters.iter().filter(|(name, _)| *name != "KB_SWITCHOVER_ROLE").collect();
        format!("{}-{}", self.name, ctx.settings().authority.fingerprint(&(self.action, parameters)))
    }

    fn run_on(&self, ctx: &mut Context, pod: &Pod, files: &BTreeMap<String, String>) -> Result<Timestamp, Wait> {
        let about = self.subject.filter(|subject| *subject != pod.name());
        let title = about.map_or(self.name.to_owned(), |subject| format!("{} for {subject}", self.name));
        let action = translate(self.action, pod.spec.as_ref().unwrap_or(&PodSpec::default()));
        let action = action.map_err(|cause| self.set.invalid(format!("{title} cannot run: {cause}")))?;

        let id = CallId { pod_uid: pod.uid().into(), id: self.call_id(ctx) };
        let answer = ctx.input.history.calls.get(&id);
        let call = protocol::Call {
            id: id.id.clone(),
            name: self.name.into(),
            action,
            parameters: self.parameters.clone(),
            files: files.clone(),
        };
        ctx.plan.calls.push((id, kbagent::adapt(pod, call)?));

        let key = pod.key();
        match answer.map(|answer| (&answer.outcome, answer.at)) {
            Some((Outcome::Succeeded(_), at)) => Ok(at),
            Some((Outcome::NotYet(cause), _)) => {
                Err(key.wait(Reason::ActionRunning, format!("{title} waits: {cause}")))
            }
            Some((Outcome::Failed(cause), _)) => Err(key
                .wait(Reason::ActionFailed, format!("{title} failed: {cause}"))
                .with_remedy("Remove the cause. The action is repeated.")),
            None if ctx.agent(pod.uid()).is_some_and(|agent| agent.report.is_some()) => {
                Err(key.wait(Reason::ActionRunning, format!("{title} is running")))
            }
            None => Err(key.wait(Reason::ActionRunning, format!("{title} waits for a connection to the pod's agent"))),
        }
    }
}
