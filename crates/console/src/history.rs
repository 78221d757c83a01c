//! A Cluster's operations, and its backups with a timeline.

use ashlar_api::backup::BackupPhase;
use ashlar_client::status::{Health, Status};
use ashlar_client::text::age;
use jiff::Timestamp;
use maud::{Markup, html};

use crate::page::badge;

const MAX_ROWS: usize = 8;

fn more(total: usize) -> Markup {
    html! { @if total > MAX_ROWS { small { (MAX_ROWS) " of " (total) } } }
}

pub fn operations(status: &Status) -> Markup {
    html! {
        .card {
            h2 { "Operations" (more(status.operations.len())) }
            @if status.operations.is_empty() { p.empty { "None yet." } }
            ul.rows {
                @for operation in status.operations.iter().take(MAX_ROWS) {
                    li {
                        div { b { (operation.r#type) } small { (operation.name) } }
                        @if let Some((done, all)) = operation.progress.split_once('/').filter(|_| operation.health() == Health::Busy) {
                            progress value=(done) max=(all) aria-label="Progress" {} span.dim { (operation.progress) }
                        }
                        (badge(operation.phase, operation.health()))
                        span.age { (age(operation.created)) }
                        @if let Some(remark) = operation.remark() { p { (remark) } }
                    }
                }
            }
        }
    }
}

pub fn backups(status: &Status) -> Markup {
    html! {
        .card {
            h2 { "Backups" (more(status.backups.len())) }
            @if let Some(trouble) = &status.summary.backup_trouble { p.banner { (trouble) } }
            @if status.backups.is_empty() && status.transfers.is_empty() { p.empty { "None yet." } }
            (timeline(status).unwrap_or_default())
            ul.rows {
                @for transfer in &status.transfers {
                    li {
                        div { b { (transfer.kind) " " (transfer.name) } small { (transfer.text()) } }
                        @if let Some(total) = transfer.progress.total_bytes {
                            progress value=(transfer.progress.bytes) max=(total) aria-label="Progress" {}
                        }
                    }
                }
                @for backup in status.backups.iter().take(MAX_ROWS) {
                    li {
                        div { b { (backup.name) } small { (backup.method) " " (backup.rounded_size()) } }
                        (badge(backup.phase, backup.health()))
                        span.age { (age(backup.created)) }
                        @if !backup.message.is_empty() { p { (backup.message) } }
                    }
                }
            }
        }
    }
}

/// Bars are recovery windows, and dots are full backups.
fn timeline(status: &Status) -> Option<Markup> {
    let windows = Vec::from_iter(status.backups.iter().flat_map(|backup| &backup.recovery_windows));
    let full = status.backups.iter().filter(|backup| !backup.is_continuous && backup.phase == BackupPhase::Completed);
    let points = Vec::from_iter(full.filter_map(|backup| backup.created));
    let times = windows.iter().flat_map(|window| [window.start, window.end]).chain(points.iter().copied());
    let first = times.clone().min()?;
    let last = times.max().filter(|_| !windows.is_empty())?;
    let span = last.duration_since(first).as_secs_f64().max(1.0);
    let position = |time: Timestamp| format!("{:.1}%", 2.0 + 96.0 * time.duration_since(first).as_secs_f64() / span);
    let text = |time: Timestamp| time.strftime("%Y-%m-%d %H:%M:%S").to_string();
    Some(html! {
        svg.timeline aria-hidden="true" {
            line.track x1="2%" x2="98%" y1="12" y2="12" {}
            @for window in &windows { line.window x1=(position(window.start)) x2=(position(window.end)) y1="12" y2="12" {} }
            @for time in &points { circle cx=(position(*time)) cy="12" r="6" {} }
        }
        @for window in &windows { p.window { "Restores to any time from " b { (text(window.start)) } " to " b { (text(window.end)) } " UTC" } }
    })
}
