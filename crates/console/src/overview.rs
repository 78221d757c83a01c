//! The page that lists all Clusters, with those that need attention first.

use ashlar_client::status::{Health, Summary};
use ashlar_client::text::age;
use ashlar_client::why;
use axum::extract::{Query, State};
use maud::{Markup, html};
use serde::Deserialize;

use crate::page::{Page, badge, banner, link, page};
use crate::state::Shared;

/// A browser takes long to lay out more, and nobody reads them.
const MAX_ROWS: usize = 200;
const GROUPS: [(Health, &str); 4] = [
    (Health::Attention, "Need attention"),
    (Health::Busy, "In progress"),
    (Health::Well, "Running"),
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
    let is_found = |it: &&Summary| {
        let reason = it.cause.as_ref().map(|wait| wait.reason.to_string()).unwrap_or_default();
        let text =
            format!("{}/{} {} {} {} {} {reason}", it.namespace, it.name, it.engine, it.version, it.phase, it.health)
                .to_lowercase();
        find.split_whitespace().all(|word| text.contains(word))
    };
    let found = Vec::from_iter(all.iter().filter(is_found));
    let shown = if search.all { found.len() } else { found.len().min(MAX_ROWS) };
    let absence = why::absent_operator(&console.connection).await;
    // A watch that has recovered says nothing until a Cluster changes.
    let fault = console.cache.last_error();
    let is_cut_off = fault.is_some() && console.connection.client.apiserver_version().await.is_err();
    page(html! {
        section #head {
            h1 { "Clusters" small { "in the context " (console.connection.context) } }
            @if let Some(wait) = &absence { (banner(wait)) }
            @if let Some(fault) = fault.filter(|_| is_cut_off) { p.banner role="alert" { "This may be out of date: " (fault) } }
            .tiles {
                @for (health, title) in GROUPS {
                    @let number = all.iter().filter(|it| it.health == health).count();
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

fn row(it: &Summary) -> Markup {
    html! {
        tr {
            th scope="row" { a.row id={ (it.namespace) "/" (it.name) } href=(link(&it.namespace, &it.name)) { (it.name) } small { (it.namespace) } }
            td { (it.engine) " " span.dim { (it.version) } }
            td { (badge(&it.phase, it.health)) }
            td.trouble { @if let Some(wait) = &it.cause { strong { (wait.reason) } " " } (it.trouble()) }
            td.dim { (age(it.created)) }
        }
    }
}
