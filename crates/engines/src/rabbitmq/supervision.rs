//! Starting the broker, watching it, and saying how it is.

use std::{process::ExitStatus, time::Duration};

use anyhow::Context as _;
use ashlar_protocol::Waiting;

use super::{
    COOKIE, PASSWORD, RETRY_INTERVAL, RabbitMq, USER,
    bridge::{Change, Status},
    launch::write_cookie,
    quorum::{FAULT_TOLERANT_SIZE, NodeName, pods},
    volume::Stage,
    waiting,
};
use crate::tls::Certificates;

const IDLE_INTERVAL: Duration = Duration::from_secs(3);
/// Within the pod's grace period.
const SHUTDOWN_TIME: Duration = Duration::from_secs(50);
/// A broker that waits for its peers does not heed SIGTERM.
const BOOT_SHUTDOWN_TIME: Duration = Duration::from_secs(5);

/// What is known about one run of the broker.
#[derive(Default)]
struct Run {
    has_booted: bool,
    awaits_mates: bool,
    applied_account: Option<(String, String)>,
    applied_cookie: Option<String>,
    applied_certificate: Vec<u8>,
}

impl RabbitMq {
    pub(super) async fn supervise(&self) -> anyhow::Result<ExitStatus> {
        loop {
            tokio::select! {
                cleared = self.await_clearance() => cleared?,
                () = self.context.stopping() => return Ok(ExitStatus::default()),
            }
            let process = self.launch()?;
            let mut run = Run::default();
            let exit = tokio::select! {
                status = process.wait() => Some(status),
                () = self.tend(&mut run) => None,
                () = self.context.stopping() => None,
            };
            self.context.set_ready(false);
            let status = process.terminate(if run.has_booted { SHUTDOWN_TIME } else { BOOT_SHUTDOWN_TIME }).await;
            if self.context.is_stopping() {
                return Ok(status);
            }
            if matches!(self.volume.stage(), Stage::Joining { .. }) {
                self.volume.erase()?;
            }
            // The kubelet's growing back-off could keep nodes that wait for each other from ever meeting.
            if exit.is_some() && !run.awaits_mates {
                let when = if run.has_booted { "stopped" } else { "did not start" };
                anyhow::bail!("RabbitMQ {when} ({status}); its log has the cause");
            }
        }
    }

    /// Returns when the broker must stop, and start again as an empty node.
    async fn tend(&self, run: &mut Run) {
        let mut configurations = self.context.watch_configuration();
        loop {
            // The socket appears only once Erlang runs.
            let (status, failure) = match self.bridge.status().await {
                Ok(status) => (status, None),
                Err(error) => (Status::default(), self.bridge.socket.exists().then_some(error)),
            };
            run.has_booted |= status.running;
            let must_start_over = match self.volume.stage() {
                // When its peers do not answer, RabbitMQ carries on alone.
                Stage::Joining { .. } => status.running && status.members.len() == 1,
                Stage::Left => self.is_wanted() == Some(true),
                _ => false,
            };
            if must_start_over {
                return;
            }
            let advanced = self.advance(run, &status).await;
            let problem = failure.map_or(advanced, Err).unwrap_or_else(|error| {
                Some(waiting(format!("{error:#}"), "This is tried again. If it lasts, see the pod's log."))
            });
            let interval = if problem.is_some() { RETRY_INTERVAL } else { IDLE_INTERVAL };
            self.context.set_waiting(problem);
            self.context.set_notices(self.notices(&status));
            let _ = tokio::time::timeout(interval, configurations.changed()).await;
        }
    }

    async fn advance(&self, run: &mut Run, status: &Status) -> anyhow::Result<Option<Waiting>> {
        run.awaits_mates = false;
        self.context.set_ready(status.running && !status.drained && self.volume.stage().is_member());
        if self.volume.stage() == Stage::Left {
            return Ok(Some(waiting("this pod is being removed", "")));
        }
        if status.named {
            self.apply_cookie(run).await?;
        }
        if !status.running {
            return Ok(Some(self.explain_absence(run, status)));
        }
        self.record_membership(run, status).await?;
        self.context.set_ready(!status.drained && self.volume.stage().is_member());
        if status.drained {
            return Ok(Some(waiting("this node is in maintenance mode", "Run `rabbitmq-upgrade revive` in the pod.")));
        }
        self.apply_account(run).await?;
        self.apply_certificate(run).await?;
        // The next upgrade needs them, so this one is not over before. A user who lists flags decides alone.
        if status.lacks_flags && self.context.var("RABBITMQ_FEATURE_FLAGS").is_none() {
            self.context.set_waiting(Some(waiting("this version's feature flags are being enabled", "")));
            self.bridge.change(Change::EnableFlags).await.context("cannot enable the feature flags")?;
        }
        if self.volume.stage() == Stage::Growing && self.is_wanted() != Some(false) {
            if !self.grow().await? {
                return Ok(Some(waiting("this node is taking its replicas of the queues", "")));
            }
            self.volume.update(|record| {
                if record.stage == Stage::Growing {
                    record.stage = Stage::Member;
                }
            })?;
        }
        match self.find_rift(status).await {
            None => self.import_restored(status).await,
            rift => Ok(rift),
        }
    }

    async fn record_membership(&self, run: &mut Run, status: &Status) -> anyhow::Result<()> {
        if self.volume.stage() == Stage::Founding {
            self.apply_account(run).await?;
            self.bridge.change(Change::FinishFounding { user: &self.context.require(USER)? }).await?;
        }
        self.volume.update(|record| {
            record.stage = match &record.stage {
                Stage::Founding => Stage::Member,
                Stage::Joining { .. } => Stage::Growing,
                // Should the scale-in be called off, the node takes back the replicas that it gave up.
                Stage::Member if self.is_wanted() == Some(false) => Stage::Growing,
                other => other.clone(),
            };
            record.cluster_id.clone_from(&status.cluster_id);
            record.mates = status.members.iter().filter(|member| **member != self.node).cloned().collect();
            record.mates.sort();
        })
    }

    async fn apply_account(&self, run: &mut Run) -> anyhow::Result<()> {
        let account = (self.context.require(USER)?, self.context.require(PASSWORD)?);
        if run.applied_account.as_ref() != Some(&account) {
            let change = Change::SetAccount { user: &account.0, password: &account.1 };
            self.bridge.change(change).await.context("cannot set the account's password")?;
            run.applied_account = Some(account);
        }
        Ok(())
    }

    async fn apply_certificate(&self, run: &mut Run) -> anyhow::Result<()> {
        let edition = Certificates::find(&self.context).map(|it| it.edition()).transpose()?;
        if let Some(edition) = edition.filter(|edition| *edition != run.applied_certificate) {
            self.bridge.change(Change::ReloadCertificates).await.context("cannot reload the certificate")?;
            run.applied_certificate = edition;
        }
        Ok(())
    }

    /// Connections that are open stay so, and every node gets the new cookie before it needs another.
    async fn apply_cookie(&self, run: &mut Run) -> anyhow::Result<()> {
        let cookie = self.context.require(COOKIE)?;
        if run.applied_cookie.as_ref() != Some(&cookie) {
            write_cookie(&self.context, &cookie)?;
            self.bridge.change(Change::SetCookie { cookie: &cookie }).await.context("cannot set the cookie")?;
            run.applied_cookie = Some(cookie);
        }
        Ok(())
    }

    fn explain_absence(&self, run: &mut Run, status: &Status) -> Waiting {
        let mates = self.volume.record().mates;
        let absent: Vec<_> = mates.iter().filter(|mate| !status.connected.contains(mate)).collect();
        // Before Erlang has a name it is connected to nobody, and a failure then is the node's own.
        run.awaits_mates = !run.has_booted && status.named && !absent.is_empty();
        if status.named && !absent.is_empty() {
            let remedy = "Bring those pods back. If their data is gone, see \"Lost volumes\" in docs/rabbitmq.md.";
            waiting(format!("RabbitMQ is not serving, and cannot reach {}", pods(absent)), remedy)
        } else if run.has_booted {
            waiting("RabbitMQ has stopped serving", "See the pod's log. Deleting the pod restarts it.")
        } else {
            waiting("RabbitMQ is starting", "If this lasts, see the pod's log.")
        }
    }

    /// Looks for what no pod's readiness shows: nodes that each run, but not together.
    async fn find_rift(&self, status: &Status) -> Option<Waiting> {
        let is_linked = |node: &NodeName| status.members.contains(node) && status.connected.contains(node);
        let mut others = [status.members.clone(), self.wanted().unwrap_or_default()].concat();
        others.retain(|node| *node != self.node && !is_linked(node));
        others.sort();
        others.dedup();
        let survey = self.survey(&others).await;
        if let Some((node, _)) = survey.running().find(|(_, cluster)| cluster.id != status.cluster_id) {
            let remedy = "Save the messages of the side that you give up, then delete its volume claims and pods.";
            return Some(waiting(format!("{} runs a separate cluster", node.pod()), remedy));
        }
        let mut cut_off: Vec<_> = survey.running().map(|(node, _)| node).chain(&survey.silent).collect();
        cut_off.retain(|node| status.members.contains(node));
        let remedy = "If those pods run, check that ports 4369 and 25672 are open between the pods.";
        (!cut_off.is_empty()).then(|| waiting(format!("this node cannot reach {}", pods(cut_off)), remedy))
    }

    /// An alarm is no wait, since it must not hold up the update that raises the limit.
    fn notices(&self, status: &Status) -> Vec<String> {
        let pod = self.node.pod();
        let alarm = |resource| format!("{pod} is short of {resource}, so RabbitMQ blocks all publishers.");
        let mut notices: Vec<_> = status.alarms.iter().map(alarm).collect();
        let Some(configuration) = self.context.configuration() else { return notices };
        if configuration.members.len() < FAULT_TOLERANT_SIZE {
            notices.push("With fewer than three members, queues are unavailable while any member restarts.".into());
        }
        if !configuration.durable {
            notices.push("There is no volume claim named data, so a pod loses its data when it is replaced.".into());
        }
        notices
    }
}
