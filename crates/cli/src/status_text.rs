//! The status model, for a terminal.

use ashlar_client::screen::printable;
use ashlar_client::status::{Health, Instance, Status, Summary, history};
use ashlar_client::text::{age, count};
use ashlar_client::why;
use console::style;

use crate::output::table;

const MAX_HISTORY: usize = 5;

fn cell(text: &str) -> String {
    printable(text).replace('\n', " ")
}

fn coloured(text: impl ToString, health: Health) -> String {
    let text = style(cell(&text.to_string()));
    match health {
        Health::Attention => text.red().bold(),
        Health::Busy => text.yellow(),
        Health::Well => text.green(),
        Health::Stopped => text.dim(),
    }
    .to_string()
}

pub fn list(clusters: &[Summary], has_namespaces: bool) -> String {
    let skipped = usize::from(!has_namespaces);
    let row = |it: &Summary| {
        let phase = coloured(&it.phase, it.health);
        let trouble = cell(&it.trouble());
        let cells =
            [cell(&it.namespace), cell(&it.name), cell(&it.engine), cell(&it.version), phase, age(it.created), trouble];
        cells[skipped..].to_vec()
    };
    table(
        &["NAMESPACE", "NAME", "ENGINE", "VERSION", "STATUS", "AGE", "WAITING FOR"][skipped..],
        clusters.iter().map(row).collect(),
    )
}

/// What stands before an item of a tree, and before what lies under it.
fn branches<T>(items: &[T]) -> impl Iterator<Item = (&T, &'static str, &'static str)> {
    let last = items.len().saturating_sub(1);
    items
        .iter()
        .enumerate()
        .map(move |(index, item)| if index == last { (item, "└─ ", "   ") } else { (item, "├─ ", "│  ") })
}

fn pod_rows(pods: &[Instance], indent: &str) -> Vec<Vec<String>> {
    let row = |(pod, branch, _): (&Instance, &str, &str)| {
        let role = if pod.is_leader { style(cell(&pod.role)).bold().to_string() } else { cell(&pod.role) };
        let restarts =
            usize::try_from(pod.restarts).ok().filter(|number| *number > 0).map(|number| count(number, "restart"));
        let name = format!("{indent}{branch}{}", cell(&pod.name));
        let state = coloured(&pod.state, pod.health);
        vec![name, role, state, cell(&pod.version), cell(&pod.node), pod.replication(), restarts.unwrap_or_default()]
    };
    branches(pods).map(row).collect()
}

pub fn tree(status: &Status) -> String {
    let Status { summary, why: explanation, .. } = status;
    let title = style(format!("Cluster {}/{}", summary.namespace, summary.name)).bold();
    let mut text = format!("{title}  {}  {}\n", coloured(&summary.phase, summary.health), age(summary.created));
    for (member, branch, indent) in branches(&status.members) {
        let shards = member.is_sharding.then(|| format!(", {}", count(member.components.len(), "shard")));
        let about = cell(&format!("{} {}{}", member.definition, member.version, shards.unwrap_or_default()));
        text += &format!("{branch}{}  {}\n", style(cell(&member.name)).bold(), style(about).dim());
        for (group, branch, inner) in branches(&member.components) {
            text.extend(member.is_sharding.then(|| format!("{indent}{branch}{}\n", cell(&group.name))));
            text += &table(&[], pod_rows(&group.pods, &[indent, if member.is_sharding { inner } else { "" }].concat()));
        }
    }
    let operation = |it: &history::Operation| {
        let cause = cell(&it.remark().unwrap_or_default());
        vec![
            format!("  {}", it.name),
            it.r#type.to_string(),
            coloured(it.phase, it.health()),
            cell(&it.progress),
            age(it.created),
            cause,
        ]
    };
    let backup = |it: &history::Copy| {
        vec![
            format!("  {}", it.name),
            cell(&it.method),
            coloured(it.phase, it.health()),
            cell(&it.rounded_size()),
            age(it.created),
            cell(&it.message),
        ]
    };
    let windows = status.backups.iter().flat_map(|backup| &backup.recovery_windows);
    let lines = |lines: Vec<String>| lines.iter().map(|line| format!("  {}\n", cell(line))).collect::<String>();
    for (heading, total, body) in [
        ("Uses", 0, lines(status.uses.iter().map(|it| format!("Cluster {}/{}", it.namespace, it.name)).collect())),
        (
            "Operations",
            status.operations.len(),
            table(&[], status.operations.iter().take(MAX_HISTORY).map(operation).collect()),
        ),
        ("Backups", status.backups.len(), table(&[], status.backups.iter().take(MAX_HISTORY).map(backup).collect())),
        ("Restores to any time", 0, lines(windows.map(|it| format!("from {} to {}", it.start, it.end)).collect())),
        ("Scheduled backups", 0, lines(summary.backup_trouble.iter().cloned().collect())),
        ("Notices", 0, lines(status.notices.clone())),
        ("Not shown", 0, lines(status.unreadable.clone())),
    ] {
        let rest = if total > MAX_HISTORY { format!(" ({MAX_HISTORY} of {total})") } else { String::new() };
        text.extend((!body.is_empty()).then(|| format!("\n{}{rest}\n{body}", style(heading).bold())));
    }
    text.extend(explanation.cause.as_ref().map(|_| format!("\n{}", why::text::describe(explanation))));
    text
}
