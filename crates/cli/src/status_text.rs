//! The status model as text for a terminal.

use ashlar_client::screen::printable;
use ashlar_client::status::{Address, Health, Login, Replica, Status, Summary, history};
use ashlar_client::text::{age, count};
use ashlar_client::why;
use console::style;

use crate::output::table;

/// For each list below the pods.
const MAX_ROWS: usize = 5;

fn cell(text: &str) -> String {
    printable(text).replace('\n', " ")
}

fn coloured(text: impl ToString, health: Health) -> String {
    let text = style(cell(&text.to_string()));
    match health {
        Health::Attention => text.red().bold(),
        Health::Busy => text.yellow(),
        Health::Healthy => text.green(),
        Health::Stopped => text.dim(),
    }
    .to_string()
}

pub fn list(clusters: &[Summary], has_namespaces: bool) -> String {
    let skipped = usize::from(!has_namespaces);
    let row = |cluster: &Summary| {
        let phase = coloured(&cluster.phase, cluster.health);
        let trouble = cell(&cluster.trouble());
        let cells = [
            cell(&cluster.namespace),
            cell(&cluster.name),
            cell(&cluster.engine),
            cell(&cluster.version),
            phase,
            age(cluster.created),
            trouble,
        ];
        cells[skipped..].to_vec()
    };
    table(
        &["NAMESPACE", "NAME", "ENGINE", "VERSION", "STATUS", "AGE", "WAITING FOR"][skipped..],
        clusters.iter().map(row).collect(),
    )
}

/// Each item of a tree's level, with the prefix of its own line and the indentation of its children.
fn branches<T>(items: &[T]) -> impl Iterator<Item = (&T, &'static str, &'static str)> {
    let last = items.len().saturating_sub(1);
    items
        .iter()
        .enumerate()
        .map(move |(index, item)| if index == last { (item, "└─ ", "   ") } else { (item, "├─ ", "│  ") })
}

fn pod_rows(pods: &[Replica], indent: &str) -> Vec<Vec<String>> {
    let row = |(pod, branch, _): (&Replica, &str, &str)| {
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
    for (component, branch, indent) in branches(&status.components) {
        let shards = component.is_sharding.then(|| format!(", {}", count(component.groups.len(), "shard")));
        let about = cell(&format!("{} {}{}", component.definition, component.version, shards.unwrap_or_default()));
        text += &format!("{branch}{}  {}\n", style(cell(&component.name)).bold(), style(about).dim());
        for (group, branch, inner) in branches(&component.groups) {
            if component.is_sharding {
                text += &format!("{indent}{branch}{}\n", cell(&group.name));
            }
            text +=
                &table(&[], pod_rows(&group.pods, &[indent, if component.is_sharding { inner } else { "" }].concat()));
        }
    }
    let operation = |operation: &history::Operation| {
        let cause = cell(&operation.remark().unwrap_or_default());
        vec![
            format!("  {}", operation.name),
            operation.r#type.to_string(),
            coloured(operation.phase, operation.health()),
            cell(&operation.progress),
            age(operation.created),
            cause,
        ]
    };
    let backup = |backup: &history::BackupSummary| {
        vec![
            format!("  {}", backup.name),
            cell(&backup.method),
            coloured(backup.phase, backup.health()),
            cell(&backup.rounded_size()),
            age(backup.created),
            cell(&backup.message),
        ]
    };
    let address = |address: &Address| vec![format!("  {}", cell(&address.text())), cell(&address.target)];
    let login = |login: &Login| {
        let place =
            if login.namespace == summary.namespace { String::new() } else { format!(" -n {}", login.namespace) };
        let secret = if login.secret.is_empty() { String::new() } else { format!("Secret {}", login.secret) };
        vec![
            cell(&format!("  {}/{}{place}", login.kind.to_lowercase(), login.name)),
            coloured(login.state(), login.health),
            cell(&secret),
            cell(login.cause.as_ref().map_or("", |wait| &wait.message)),
        ]
    };
    let windows = status.backups.iter().flat_map(|backup| &backup.recovery_windows);
    let lines = |lines: Vec<String>| lines.iter().map(|line| format!("  {}\n", cell(line))).collect::<String>();
    for (heading, total, body) in [
        ("Connect", 0, table(&[], status.addresses.iter().map(address).collect())),
        (
            "Databases and users",
            status.logins.len(),
            table(&[], status.logins.iter().take(MAX_ROWS).map(login).collect()),
        ),
        (
            "Uses",
            0,
            lines(
                status
                    .uses
                    .iter()
                    .map(|reference| format!("Cluster {}/{}", reference.namespace, reference.name))
                    .collect(),
            ),
        ),
        (
            "Operations",
            status.operations.len(),
            table(&[], status.operations.iter().take(MAX_ROWS).map(operation).collect()),
        ),
        ("Backups", status.backups.len(), table(&[], status.backups.iter().take(MAX_ROWS).map(backup).collect())),
        ("Transfers", 0, lines(status.transfers.iter().map(|transfer| transfer.line()).collect())),
        (
            "Restores to any time",
            0,
            lines(windows.map(|window| format!("from {} to {}", window.start, window.end)).collect()),
        ),
        ("Scheduled backups", 0, lines(summary.backup_trouble.iter().cloned().collect())),
        ("Notices", 0, lines(status.notices.clone())),
        ("Not shown", 0, lines(status.unreadable.clone())),
    ] {
        let rest = if total > MAX_ROWS { format!(" ({MAX_ROWS} of {total})") } else { String::new() };
        if !body.is_empty() {
            text += &format!("\n{}{rest}\n{body}", style(heading).bold());
        }
    }
    if explanation.cause.is_some() {
        text += &format!("\n{}", why::text::describe(explanation));
    }
    text
}
