//! The role and availability probes. They keep running while the operator is away.

use std::{convert::Infallible, time::Duration};

use ashlar_protocol::{Configuration, Outcome, Probe, ProbeResult, Report};
use tokio::time::{Instant, timeout};

use crate::{
    Context, Parameters,
    action::{Attempt, Purpose, Runner},
};

/// How often a failure is reported again only because its text has changed. Error text often holds the time of day,
/// and every report costs a status write.
const REWORDING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Role,
    Available,
}

impl Kind {
    fn definition(self, configuration: Option<&Configuration>) -> Option<&Probe> {
        match self {
            Self::Role => configuration?.role_probe.as_ref(),
            Self::Available => configuration?.available_probe.as_ref(),
        }
    }

    fn result(self, report: &mut Report) -> &mut Option<ProbeResult> {
        match self {
            Self::Role => &mut report.role,
            Self::Available => &mut report.available,
        }
    }
}

/// Runs whichever probe of this kind the configuration holds, for ever.
pub async fn run(runner: Runner, kind: Kind) {
    let boot = Instant::now();
    let mut configurations = runner.context.watch_configuration();
    loop {
        let probe = kind.definition(configurations.borrow_and_update().as_deref()).cloned();
        let probing = async {
            let Some(probe) = &probe else {
                runner.context.update_report(|report| *kind.result(report) = None);
                return std::future::pending().await;
            };
            tokio::time::sleep(Duration::from_secs(probe.initial_delay_seconds).saturating_sub(boot.elapsed())).await;
            repeat(&runner, kind, probe).await
        };
        tokio::select! {
            never = probing => match never {},
            _ = configurations.wait_for(|newest| kind.definition(newest.as_deref()) != probe.as_ref()) => {}
        }
    }
}

async fn repeat(runner: &Runner, kind: Kind, probe: &Probe) -> Infallible {
    let mut requests = runner.context.probe_requests();
    let mut history = History::default();
    loop {
        let start = Instant::now();
        let attempt = runner.run(&probe.action, &Parameters::new(), Purpose::Probe).await;
        let result = to_result(&runner.context, kind, &attempt);
        if history.should_report(probe, &result, Instant::now()) {
            runner.context.update_report(|report| *kind.result(report) = Some(result));
        }
        let period = Duration::from_secs(probe.period_seconds.max(1));
        let _ = timeout(period.saturating_sub(start.elapsed()), requests.changed()).await;
    }
}

/// Turns an attempt into a result without secrets.
fn to_result(context: &Context, kind: Kind, attempt: &Attempt) -> ProbeResult {
    let succeeded = matches!(attempt.outcome, Outcome::Succeeded(_));
    // A short password may happen to be part of a role's name, which masking would then spoil.
    let is_plain = |word: &str| word.chars().all(|c| c.is_alphanumeric() || c == '-') && !context.secrets().has(word);
    let words: Vec<_> = attempt.stdout.split_whitespace().take(3).collect();
    let is_role = kind == Kind::Role && succeeded && words.len() <= 2 && words.into_iter().all(is_plain);
    let stdout = if is_role { crate::text::shorten(&attempt.stdout) } else { context.sanitize(&attempt.stdout) };
    ProbeResult { succeeded, stdout, stderr: context.sanitize(&attempt.stderr) }
}

/// The recent results of a probe, which decide whether a new result is reported.
#[derive(Default)]
struct History {
    last_succeeded: bool,
    streak: u32,
    reported: Option<(ProbeResult, Instant)>,
}

impl History {
    fn should_report(&mut self, probe: &Probe, result: &ProbeResult, now: Instant) -> bool {
        self.streak = if result.succeeded == self.last_succeeded { self.streak.saturating_add(1) } else { 1 };
        self.last_succeeded = result.succeeded;
        let threshold = if result.succeeded { probe.success_threshold } else { probe.failure_threshold };
        let has_changed = self.reported.as_ref().is_none_or(|(reported, at)| {
            let same_meaning =
                reported.succeeded == result.succeeded && (!result.succeeded || reported.stdout == result.stdout);
            !same_meaning || (reported != result && now - *at >= REWORDING_INTERVAL)
        });
        let report = self.streak >= threshold && has_changed;
        if report {
            self.reported = Some((result.clone(), now));
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use ashlar_protocol::{Action, Handler};

    use super::*;

    /// Feeds one result every 20 seconds, `!` marking a failure, and returns the positions of those reported.
    fn reported(success_threshold: u32, failure_threshold: u32, results: &[&str]) -> Vec<usize> {
        let handler = Handler::Exec(vec![]);
        let action = Action { handler, timeout_seconds: None, retries: 0, retry_interval_millis: 0 };
        let probe =
            Probe { action, initial_delay_seconds: 0, period_seconds: 20, success_threshold, failure_threshold };
        let mut history = History::default();
        let start = Instant::now();
        let is_reported = |&index: &usize| {
            let text = results[index];
            let result = ProbeResult { succeeded: !text.starts_with('!'), stdout: text.into(), stderr: String::new() };
            history.should_report(&probe, &result, start + Duration::from_secs(20 * index as u64))
        };
        (0..results.len()).filter(is_reported).collect()
    }

    #[test]
    fn a_result_changes_only_after_its_threshold() {
        assert_eq!(reported(2, 3, &["a", "a", "!", "!", "a", "!", "!", "!", "a", "a"]), [1, 7, 9]);
    }

    #[test]
    fn a_new_role_is_reported_at_once_and_a_reworded_failure_once_a_minute() {
        assert_eq!(reported(1, 1, &["a", "a", "b", "!1", "!2", "!3", "!4", "!5"]), [0, 2, 3, 6]);
    }
}
