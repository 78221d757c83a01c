//! What the driver reports about the server: its role, readiness, wait reason and notices.

use std::time::Duration;

use ashlar_protocol::{Outcome, Waiting};
use tokio::time::Instant;

use super::{
    Shared, info::Info, maintenance::is_refusal, memory::Fit, replica::State, server::Server,
    volume::SUPERSEDED_FOLDER, waiting,
};

/// A server that does not answer for this long loses its role and its readiness.
const UNRESPONSIVE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long the notice stays after `maxclients` was reached, so that status does not change with each client.
const MAXCLIENTS_NOTICE_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReportedRole {
    Primary,
    Secondary,
}

#[derive(Default)]
pub struct Reported {
    role: Shared<Option<ReportedRole>>,
    last_answer: Shared<Option<Instant>>,
    last_out_of_connections: Shared<Option<Instant>>,
    last_error: Shared<String>,
}

impl Server {
    pub fn report(&self, role: Option<ReportedRole>, ready: bool, reason: Option<Waiting>) {
        self.reported.last_answer.set(Some(Instant::now()));
        self.context.set_ready(ready);
        self.context.set_waiting(reason);
        if self.reported.role.set(role) != role {
            self.context.probe_now();
        }
    }

    /// Reports a server that holds data. Loading, a failing disk and a lack of memory take precedence over `reason`.
    pub fn report_data(&self, info: &Info, role: Option<ReportedRole>, reason: Option<Waiting>) {
        if info.out_of_connections {
            self.reported.last_out_of_connections.set(Some(Instant::now()));
        }
        let reason = if info.loading {
            Some(waiting("the server is loading its data", "This takes longer the more data there is."))
        } else if info.disk_failing {
            Some(waiting("the server cannot write its log", "Check that the volume is not full."))
        } else if self.fit() == Fit::TooLarge {
            let message = "the data does not fit in maxmemory, so nothing is evicted and a primary refuses writes";
            Some(waiting(message, "Raise the memory limit or maxmemory, or delete keys."))
        } else {
            reason
        };
        self.report(role, role.is_some() && !info.loading, reason);
    }

    /// A replica serves reads while it is in sync, even if its primary is down.
    pub fn replica_role(&self) -> Option<ReportedRole> {
        (self.state() == State::InSync).then_some(ReportedRole::Secondary)
    }

    pub fn replica_problem(&self, info: &Info) -> Option<Waiting> {
        const LOG: &str = "If this lasts, read this pod's log.";
        match (info.linked, self.state()) {
            (false, _) if info.syncing => Some(waiting("this replica is copying its primary's data", LOG)),
            (false, _) => Some(waiting("the link to the primary is down", LOG)),
            (true, State::Behind) => Some(waiting(
                "this replica has stopped applying its primary's writes",
                "Look for CLIENT PAUSE on it, or delete the pod.",
            )),
            (true, _) => None,
        }
    }

    /// Logs the error, and withdraws the role and readiness once `UNRESPONSIVE_TIMEOUT` has passed.
    pub fn report_unresponsive(&self, error: &anyhow::Error) {
        self.log_error(error);
        let last_answer = self.reported.last_answer.get();
        if last_answer.is_some_and(|time| time.elapsed() >= UNRESPONSIVE_TIMEOUT) {
            let reason = if is_refusal(error) {
                waiting(
                    "the server turns its agent away",
                    "Close connections if maxclients is reached, or give user default its password and rights back.",
                )
            } else {
                waiting("the server does not answer", "Look for a long command or script in the pod's log.")
            };
            self.report(None, false, Some(reason));
            self.reported.last_answer.set(last_answer);
        }
    }

    /// Logs an error that a loop will retry, unless it repeats the last one.
    pub fn log_error(&self, error: &anyhow::Error) {
        let text = format!("{error:#}");
        if self.reported.last_error.set(text.clone()) != text {
            tracing::warn!("{text}");
        }
    }

    /// Publishes the notices. `if_lost` says what happens when no pod is left to sync from, and is None for a Sentinel.
    pub fn update_notices(&self, if_lost: Option<&str>) {
        let mut notices = self.users.notices();
        if let Some(if_lost) =
            if_lost.filter(|_| self.context.configuration().is_some_and(|configuration| !configuration.durable))
        {
            notices.push(format!("Data is not kept: there is no volume claim template named data. {if_lost}"));
        }
        if self.advertised().pending {
            notices.push("A load balancer has no address yet, so clients outside cannot follow redirections.".into());
        }
        if self.account.desired().is_none() {
            notices.push("The new password of account default is empty, so the last one stays in force.".into());
        }
        let overridden = self.overridden.get();
        if !overridden.is_empty() {
            notices.push(format!(
                "CONFIG SET has changed {} in a pod. That ends with the pod, so use `ashlar configure`.",
                overridden.join(", ")
            ));
        }
        if self.reported.last_out_of_connections.get().is_some_and(|time| time.elapsed() < MAXCLIENTS_NOTICE_TIME) {
            notices.push("A server has used up its connections. Close some, or raise maxclients.".into());
        }
        if self.context.path(SUPERSEDED_FOLDER).exists() {
            let pod = &self.context.pod().name;
            notices.push(format!("Pod {pod} had data that the primary never had. It is in {SUPERSEDED_FOLDER}."));
        }
        self.context.set_notices(notices);
    }

    pub fn role(&self) -> Option<ReportedRole> {
        self.reported.role.get()
    }

    pub fn role_probe(&self) -> Outcome {
        Outcome::Succeeded(match self.role() {
            Some(ReportedRole::Primary) => "primary".into(),
            Some(ReportedRole::Secondary) => "secondary".into(),
            None => String::new(),
        })
    }
}
