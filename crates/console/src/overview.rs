//! The page that lists all Clusters, with those that need attention first.

use ashlar_client::status::{Health, Summary};
use ashlar_client::text::age;
use ashlar_client::why;
use axum::extract::{Query, State};
use maud::{Markup, html};
use serde::Deserialize;

use crate::page::{Page, badge, banner, link, page};
use crate::state::Shared;

/// More rows take a browser long to lay out, so they are shown only on request.
const MAX_ROWS: usize = 200;
const GROUPS: [(Health, &str); 4] = [
    (Health::Attention, "Need attention"),
    (Health::Busy, "In progress"),
    (Health::Healthy, "Running"),
    (Health::Stopped, "Stopped"),
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    find: String,
    all: bool,
}

pub async fn show(State(console): Shared, Query(search): Query<Search>) -> Page {
    let mut all = Vec::from_iter(console.cache.clusters().iter().map(|cluster| Summary::of(cluster)));
    all.sort_by(|a, b| (a.health, &a.namespace, &a.name).cmp(&(b.health, &b.namespace, &b.name)));
    let find = search.find.to_lowercase();
    let is_found = |summary: &&Summary| {
        let reason = summary.cause.as_ref().map(|wait| wait.reason.to_string()).unwrap_or_default();
        let text = format!(
            "{}/{} {} {} {} {} {reason}",
            summary.namespace, summary.name, summary.engine, summary.version, summary.phase, summary.health
        )
        .to_lowercase();
        find.split_whitespace().all(|word| text.contains(word))
    };
    let found = Vec::from_iter(all.iter().filter(is_found));
    let shown = if search.all { found.len() } else { found.len().min(MAX_ROWS) };
    let absence = why::absent_operator(&console.connection).await;
    // A watch that has recovered sends no event until a Cluster changes, so its last error may be out of date.
    let watch_error = console.cache.last_error();
    let is_unreachable = watch_error.is_some() && console.connection.client.apiserver_version().await.is_err();
    page(html! {
        section #head {
            h1 { "Clusters" small { "in the context " (console.connection.context) } }
            @if let Some(wait) = &absence { (banner(wait)) }
            @if let Some(watch_error) = watch_error.filter(|_| is_unreachable) { p.banner role="alert" { "This may be out of date: " (watch_error) } }
            .tiles {
                @for (health, title) in GROUPS {
                    @let number = all.iter().filter(|summary| summary.health == health).count();
                    button id={ "tile-" (health) } class={ "tile " @if number > 0 { (health) } } data-find=(health) { b { (number) } (title) }
                }
            }
        }
        section #fleet .card {
            @if all.is_empty() {
                p.empty { "There are no Clusters yet. " code { "ashlar create postgresql pg" } " makes one." }
            } @else if found.is_empty() {
                p.empty { "No Cluster matches." }
            } @else {
                table {
                    thead { tr { @for head in ["Cluster", "Engine", "Status", "Waiting for", "Age"] { th scope="col" { (head) } } } }
                    tbody { @for summary in &found[..shown] { (row(summary)) } }
                }
                @if shown < found.len() { p.empty { button #more data-all { "Show " (found.len() - shown) " more" } } }
            }
        }
    })
}

fn row(summary: &Summary) -> Markup {
    html! {
        tr {
            th scope="row" { a.row id={ (summary.namespace) "/" (summary.name) } href=(link(&summary.namespace, &summary.name)) { (summary.name) } small { (summary.namespace) } }
            td { (summary.engine) " " span.dim { (summary.version) } }
            td { (badge(&summary.phase, summary.health)) }
            td.trouble { @if let Some(wait) = &summary.cause { strong { (wait.reason) } " " } (summary.trouble()) }
            td.dim { (age(summary.created)) }
        }
    }
}
