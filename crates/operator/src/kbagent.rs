//! The link to KubeBlocks' agent in an adopted pod: plain HTTP, with a request for each action.
//!
//! That agent reports roles in Kubernetes' events, which are dear to watch. Its probes are actions too, so they are
//! asked for here. No credentials are sent, which the pod has in its environment.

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

use crate::{
    controller::{Inbox, Message},
    link::{News, Origin},
};

const RETRY: Duration = Duration::from_secs(1);
/// On top of an action's own limit.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 1 << 20;
const MAX_OUTPUT_CHARS: usize = 2000;
/// With this variable it runs an action only once it sees these files.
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

pub async fn stay_connected(origin: Origin, address: SocketAddr, inbox: Inbox) {
    let tell = async |news| inbox.send(Message::Heard(origin.clone(), news)).await;
    loop {
        let Err(error) = converse(address, &origin, &inbox).await;
        tell(News::Lost(format!("KubeBlocks' agent at {address}: {}", error.root_cause()))).await;
        sleep(RETRY).await;
    }
}

async fn converse(address: SocketAddr, origin: &Origin, inbox: &Inbox) -> Result<Infallible> {
    let http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).tls_certs_only([]);
    let agent = Kbagent {
        http: http.build()?,
        address,
        configuration: Default::default(),
        report: watch::Sender::new(Report { reconfigures: true, ..Default::default() }),
    };
    agent.ping().await?;
    let (sender, mut outbox) = mpsc::unbounded_channel();
    inbox.send(Message::Heard(origin.clone(), News::Connected(sender))).await;
    let serving = async {
        let mut reports = agent.report.subscribe();
        let mut calls = FuturesUnordered::new();
        reports.mark_changed();
        loop {
            let news = tokio::select! {
                Some(message) = outbox.recv() => {
                    match message {
                        ToAgent::Configure(configuration) => _ = agent.configuration.send_replace(*configuration),
                        ToAgent::Call(call) => calls.push(agent.run(*call)),
                        _ => {}
                    }
                    continue;
                }
                Some(finished) = calls.next() => finished?,
                _ = reports.changed() => News::Reported(reports.borrow_and_update().clone()),
            };
            inbox.send(Message::Heard(origin.clone(), news)).await;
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
        end = agent.follow("roleProbe", |it| &it.role_probe, |it| &mut it.role) => end,
        end = agent.follow("availableProbe", |it| &it.available_probe, |it| &mut it.available) => end,
    }
}

impl Kbagent {
    async fn ask(&self, request: &Request<'_>, limit: Option<u64>) -> Result<Answer> {
        let exchange = async {
            let response = self.http.post(format!("http://{}/v1.0/action", self.address)).json(request).send().await?;
            ensure!(response.content_length().is_some_and(|it| it <= MAX_ANSWER_BYTES), "its answer is too long");
            Ok(response.error_for_status()?.json().await?)
        };
        let limit = limit.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds).saturating_add(PATIENCE));
        timeout(limit, exchange).await.ok().context("no answer in time")?
    }

    /// Any answer will do, and it refuses an action without a name at once.
    async fn ping(&self) -> Result<()> {
        self.ask(&Request::default(), Some(0)).await.map(drop)
    }

    /// Keeps one result of the report up to date. A probe that timed out has said nothing, so it takes no role away.
    async fn follow(
        &self,
        action: &str,
        probe: fn(&Configuration) -> &Option<Probe>,
        result: fn(&mut Report) -> &mut Option<ProbeResult>,
    ) -> Result<Infallible> {
        let mut configurations = self.configuration.subscribe();
        let mut streak = (true, 0);
        loop {
            let configuration = configurations.borrow_and_update().clone();
            let mut period = Duration::MAX;
            if let Some(probe) = probe(&configuration) {
                period = Duration::from_secs(probe.period_seconds.max(1));
                let request = Request { action, parameters: configuration.vars.clone(), ..Default::default() };
                let answer = self.ask(&request, probe.action.timeout_seconds).await?;
                let succeeded = answer.error.is_none();
                let is_silent = answer.error == Some(Refusal::TimedOut);
                streak = (succeeded, if streak.0 == succeeded { u32::saturating_add(streak.1, 1) } else { 1 });
                let threshold = if succeeded { probe.success_threshold } else { probe.failure_threshold };
                let stdout = self.present(&answer.output(), None);
                let stderr = self.present(&answer.message, None);
                self.report.send_if_modified(|report| {
                    let held = result(report);
                    // The text of a failure may hold the time, and each report costs a write.
                    let is_news = held.as_ref().is_none_or(|it| (it.succeeded, &it.stdout) != (succeeded, &stdout));
                    let counts = is_news && streak.1 >= threshold && !is_silent;
                    counts.then(|| *held = Some(ProbeResult { succeeded, stdout, stderr })).is_some()
                });
            }
            let _ = timeout(period, configurations.changed()).await;
        }
    }

    async fn run(&self, call: Call) -> Result<News> {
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
            let answer = self.ask(&request, call.action.timeout_seconds).await?;
            if answer.error != Some(Refusal::InProgress) {
                break answer;
            }
            request.rerun = false;
            sleep(RETRY).await;
        };
        let password = call.parameters.get("KB_ACCOUNT_PASSWORD");
        let outcome = match answer.error {
            None => Outcome::Succeeded(self.present(&answer.output(), password)),
            Some(Refusal::Busy | Refusal::PreconditionFailed) => {
                Outcome::NotYet(self.present(&answer.message, password))
            }
            Some(_) => Outcome::Failed(self.present(&answer.message, password)),
        };
        // A switchover has just moved the role, and Services should follow at once.
        self.configuration.send_modify(|_| ());
        Ok(News::Finished(call.id, outcome))
    }

    /// The end of a text, without passwords.
    fn present(&self, text: &str, password: Option<&String>) -> String {
        let configuration = self.configuration.borrow();
        let secrets = configuration.credentials.iter().filter(|(name, _)| !name.contains("USER")).map(|(_, it)| it);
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
