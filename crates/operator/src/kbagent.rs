//! The connection to KubeBlocks' agent in an adopted pod: plain HTTP, with a request for each action.
//!
//! That agent reports roles in Kubernetes Events, which are expensive to watch. Its probes can be called like actions,
//! so this module polls them. No credentials are sent: the pod has them in its environment.

use std::{collections::BTreeMap, convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use ashlar_protocol::{Call, Configuration, Handler, Outcome, PING_SECONDS, Probe, ProbeResult, Report, ToAgent};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};

use crate::inbox::{AgentEvent, Inbox, Origin};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long the answer may take beyond the action's own timeout.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 1 << 20;
const MAX_OUTPUT_CHARS: usize = 2000;
/// KubeBlocks' agent runs an action only once it sees the files that this variable lists.
const AWAITED_FILES: &str = "KB_CONFIG_FILES_UPDATED";

type Variables = BTreeMap<String, String>;

#[derive(Default, Serialize)]
struct Request<'a> {
    action: &'a str,
    parameters: Variables,
    /// The action runs once for each row.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    arguments: Vec<&'a [String]>,
    /// Without this, an action that runs in the background gives its last result again.
    rerun: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    error: Option<Refusal>,
    message: String,
    /// In base64.
    output: String,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Refusal {
    Busy,
    InProgress,
    PreconditionFailed,
    TimedOut,
    #[serde(other)]
    Other,
}

struct Kbagent {
    http: reqwest::Client,
    address: SocketAddr,
    configuration: watch::Sender<Configuration>,
    report: watch::Sender<Report>,
}

/// Keeps in contact with the agent until the future is dropped, and sends the same events as for Ashlar's own agent.
pub async fn stay_connected(origin: Origin, address: SocketAddr, inbox: Inbox) {
    loop {
        let Err(error) = run_session(address, &origin, &inbox).await;
        let cause = format!("KubeBlocks' agent at {address}: {}", error.root_cause());
        origin.notify(&inbox, AgentEvent::Lost(cause)).await;
        sleep(RETRY_DELAY).await;
    }
}

async fn run_session(address: SocketAddr, origin: &Origin, inbox: &Inbox) -> Result<Infallible> {
    let http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).tls_certs_only([]);
    let agent = Kbagent { http: http.build()?, address, configuration: Default::default(), report: Default::default() };
    agent.ping().await?;
    let (sender, mut outbox) = mpsc::unbounded_channel();
    origin.notify(inbox, AgentEvent::Connected(sender)).await;
    let serving = async {
        let mut reports = agent.report.subscribe();
        let mut calls = FuturesUnordered::new();
        reports.mark_changed();
        loop {
            let event = tokio::select! {
                Some(message) = outbox.recv() => {
                    match message {
                        ToAgent::Configure(configuration) => _ = agent.configuration.send_replace(*configuration),
                        ToAgent::Call(call) => calls.push(agent.run(*call)),
                        _ => {}
                    }
                    continue;
                }
                Some(finished) = calls.next() => finished?,
                _ = reports.changed() => AgentEvent::Reported(reports.borrow_and_update().clone()),
            };
            origin.notify(inbox, event).await;
        }
    };
    let pinging = async {
        loop {
            sleep(Duration::from_secs(PING_SECONDS)).await;
            agent.ping().await?;
        }
    };
    tokio::select! {
        end = serving => end,
        end = pinging => end,
        end = agent.poll_probe("roleProbe", |configuration| &configuration.role_probe, |report| &mut report.role) => end,
        end = agent.poll_probe(
            "availableProbe",
            |configuration| &configuration.available_probe,
            |report| &mut report.available,
        ) => end,
    }
}

impl Kbagent {
    async fn request(&self, request: &Request<'_>, limit: Option<u64>) -> Result<Answer> {
        let exchange = async {
            let response = self.http.post(format!("http://{}/v1.0/action", self.address)).json(request).send().await?;
            ensure!(
                response.content_length().is_some_and(|length| length <= MAX_ANSWER_BYTES),
                "its answer is too long"
            );
            Ok(response.error_for_status()?.json().await?)
        };
        let limit = limit.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds).saturating_add(TIMEOUT_MARGIN));
        timeout(limit, exchange).await.ok().context("no answer in time")?
    }

    /// Checks that the agent answers. It refuses an action without a name at once, and any answer will do.
    async fn ping(&self) -> Result<()> {
        self.request(&Request::default(), Some(0)).await.map(drop)
    }

    /// Keeps one probe's result in the report up to date. A timeout is not reported, so it takes no role away.
    async fn poll_probe(
        &self,
        action: &str,
        probe: fn(&Configuration) -> &Option<Probe>,
        result: fn(&mut Report) -> &mut Option<ProbeResult>,
    ) -> Result<Infallible> {
        let mut configurations = self.configuration.subscribe();
        let mut last_succeeded = true;
        let mut streak = 0_u32;
        loop {
            let configuration = configurations.borrow_and_update().clone();
            let mut period = Duration::MAX;
            if let Some(probe) = probe(&configuration) {
                period = Duration::from_secs(probe.period_seconds.max(1));
                let request = Request { action, parameters: configuration.vars.clone(), ..Default::default() };
                let answer = self.request(&request, probe.action.timeout_seconds).await?;
                let succeeded = answer.error.is_none();
                let has_timed_out = answer.error == Some(Refusal::TimedOut);
                streak = if succeeded == last_succeeded { streak.saturating_add(1) } else { 1 };
                last_succeeded = succeeded;
                let threshold = if succeeded { probe.success_threshold } else { probe.failure_threshold };
                let stdout = self.sanitize(&answer.output(), None);
                let stderr = self.sanitize(&answer.message, None);
                self.report.send_if_modified(|report| {
                    let reported = result(report);
                    // `stderr` is not compared: the text of a failure may hold the time, and each report costs a write.
                    let has_changed =
                        reported.as_ref().is_none_or(|old| old.succeeded != succeeded || old.stdout != stdout);
                    let should_report = has_changed && streak >= threshold && !has_timed_out;
                    if should_report {
                        *reported = Some(ProbeResult { succeeded, stdout, stderr });
                    }
                    should_report
                });
            }
            let _ = timeout(period, configurations.changed()).await;
        }
    }

    async fn run(&self, call: Call) -> Result<AgentEvent> {
        let mut parameters = self.configuration.borrow().vars.clone();
        parameters.extend(call.parameters.clone());
        let files = Vec::from_iter(call.files.iter().map(|(path, sum)| format!("{path}:{sum}")));
        if !files.is_empty() {
            parameters.entry(AWAITED_FILES.into()).or_insert(files.join(","));
        }
        let arguments = match &call.action.handler {
            Handler::Exec(words) if !words.is_empty() => vec![&words[..]],
            _ => Vec::new(),
        };
        let mut request = Request { action: &call.name, parameters, arguments, rerun: true };
        let answer = loop {
            let answer = self.request(&request, call.action.timeout_seconds).await?;
            if answer.error != Some(Refusal::InProgress) {
                break answer;
            }
            request.rerun = false;
            sleep(RETRY_DELAY).await;
        };
        let password = call.parameters.get("KB_ACCOUNT_PASSWORD");
        let outcome = match answer.error {
            None => Outcome::Succeeded(self.sanitize(&answer.output(), password)),
            Some(Refusal::Busy | Refusal::PreconditionFailed) => {
                Outcome::NotYet(self.sanitize(&answer.message, password))
            }
            Some(_) => Outcome::Failed(self.sanitize(&answer.message, password)),
        };
        // This runs the probes at once: a switchover may just have moved the role, and Services should follow.
        self.configuration.send_modify(|_| ());
        Ok(AgentEvent::Finished(call.id, outcome))
    }

    /// Masks the passwords in a text, and keeps only its end.
    fn sanitize(&self, text: &str, password: Option<&String>) -> String {
        let configuration = self.configuration.borrow();
        let secrets =
            configuration.credentials.iter().filter(|(name, _)| !name.contains("USER")).map(|(_, value)| value);
        let secrets = secrets.chain(password).filter(|secret| secret.len() >= 4);
        let text = secrets.fold(text.trim().to_owned(), |text, secret| text.replace(secret, "***"));
        text.chars().skip(text.chars().count().saturating_sub(MAX_OUTPUT_CHARS)).collect()
    }
}

impl Answer {
    fn output(&self) -> String {
        String::from_utf8_lossy(&BASE64_STANDARD.decode(&self.output).unwrap_or_default()).into()
    }
}
