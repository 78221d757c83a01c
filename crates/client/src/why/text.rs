//! An explanation as text for a terminal.

use ashlar_api::Wait;
use jiff::{SignedDuration, Timestamp};

use super::Explanation;

pub fn describe(explanation: &Explanation) -> String {
    let Explanation { object, phase, chain, events, waits, .. } = explanation;
    let phase = match (phase, &explanation.cluster) {
        (Some(phase), _) => phase.clone(),
        (None, Some(_)) => "new".into(),
        (None, None) => if waits.is_empty() { "Ready" } else { "not Ready" }.into(),
    };
    let Some(cause) = &explanation.cause else { return format!("{object} is {phase}, and waits for nothing.\n") };
    let mut lines = vec![format!("{object} is {phase}")];
    lines.extend(chain.iter().skip(1).enumerate().map(|(depth, link)| format!("{}└─ {link}", "   ".repeat(depth))));
    lines.extend([String::new(), format!("{}{}: {}", cause.reason, age(cause), cause.message)]);
    lines.extend(events.iter().map(|event| format!("Event: {event}")));
    if !cause.field.is_empty() {
        lines.push(format!("From: {}", cause.field));
    }
    lines.push(format!("What to do: {}", advice(cause)));

    let others: Vec<&Wait> = waits.iter().filter(|wait| *wait != cause).collect();
    if !others.is_empty() {
        lines.extend([String::new(), format!("{object} also waits for:")]);
        let first_line = |wait: &Wait| wait.message.lines().next().unwrap_or_default().to_owned();
        lines.extend(others.into_iter().map(|wait| format!("  {}{}: {}", wait.object, age(wait), first_line(wait))));
    }
    crate::screen::printable(&(lines.join("\n") + "\n"))
}

/// The wait's own remedy, or else the general advice for its reason.
pub fn advice(wait: &Wait) -> &str {
    if wait.remedy.is_empty() { wait.reason.info().advice } else { &wait.remedy }
}

/// The wait in one line, for a list or for progress.
pub fn one_line(wait: &Wait) -> String {
    format!("{} {}: {}", wait.object.kind, wait.object.name, wait.message.lines().next().unwrap_or_default())
}

fn age(wait: &Wait) -> String {
    let age = wait
        .since
        .as_ref()
        .map(|since| SignedDuration::from_secs((Timestamp::now().as_second() - since.0.as_second()).max(0)));
    age.map(|age| format!(" (for {age:#}{})", if wait.overdue { ", overdue" } else { "" })).unwrap_or_default()
}
