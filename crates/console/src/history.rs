//! A Cluster's operations, and its backups on a line of time.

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
                @for it in status.operations.iter().take(MAX_ROWS) {
                    li {
                        div { b { (it.r#type) } small { (it.name) } }
                        @if let Some((done, all)) = it.progress.split_once('/').filter(|_| it.health() == Health::Busy) {
                            progress value=(done) max=(all) aria-label="Progress" {} span.dim { (it.progress) }
                        }
                        (badge(it.phase, it.health()))
                        span.age { (age(it.created)) }
                        @if let Some(remark) = it.remark() { p { (remark) } }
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
            @if status.backups.is_empty() { p.empty { "None yet." } }
            (timeline(status).unwrap_or_default())
            ul.rows {
                @for it in status.backups.iter().take(MAX_ROWS) {
                    li {
                        div { b { (it.name) } small { (it.method) " " (it.rounded_size()) } }
                        (badge(it.phase, it.health()))
                        span.age { (age(it.created)) }
                        @if !it.message.is_empty() { p { (it.message) } }
                    }
                }
            }
        }
    }
}

/// Bars are recovery windows, and dots full backups.
fn timeline(status: &Status) -> Option<Markup> {
    let windows = Vec::from_iter(status.backups.iter().flat_map(|backup| &backup.recovery_windows));
    let full = status.backups.iter().filter(|it| !it.is_continuous && it.phase == BackupPhase::Completed);
    let points = Vec::from_iter(full.filter_map(|backup| backup.created));
    let times = windows.iter().flat_map(|it| [it.start, it.end]).chain(points.iter().copied());
    let first = times.clone().min()?;
    let last = times.max().filter(|_| !windows.is_empty())?;
    let span = last.duration_since(first).as_secs_f64().max(1.0);
    let place = |time: Timestamp| format!("{:.1}%", 2.0 + 96.0 * time.duration_since(first).as_secs_f64() / span);
    let text = |time: Timestamp| time.strftime("%Y-%m-%d %H:%M:%S").to_string();
    Some(html! {
        svg.timeline aria-hidden="true" {
            line.track x1="2%" x2="98%" y1="12" y2="12" {}
            @for it in &windows { line.window x1=(place(it.start)) x2=(place(it.end)) y1="12" y2="12" {} }
            @for time in &points { circle cx=(place(*time)) cy="12" r="6" {} }
        }
        @for it in &windows { p.window { "Restores to any time from " b { (text(it.start)) } " to " b { (text(it.end)) } " UTC" } }
    })
}
