//! Changes. One is made only under the id of a plan that has been shown.

use std::collections::VecDeque;

use anyhow::Context;
use ashlar_api::operations::OpsRequest;
use axum::Json;
use axum::extract::{Path, State};
use maud::{Markup, html};
use tokio::sync::Mutex;

use super::{Page, Shared, page};
use crate::apply::explain;
use crate::daily::wish::{Change, Wish};
use crate::plan::live::forecast_requests;
use crate::target::Connection;
use crate::view::Status;

const MAX_PLANS: usize = 32;

struct Plan {
    id: String,
    connection: Connection,
    cluster: String,
    /// The Cluster's UID and generation.
    basis: (Option<String>, Option<i64>),
    requests: Vec<OpsRequest>,
}

#[derive(Default)]
pub struct Plans(Mutex<VecDeque<Plan>>);

pub fn button(id: &str, title: &str, member: Option<&str>, change: Change) -> Markup {
    let wish = serde_json::json!(Wish { member: member.map(Into::into), change });
    html! { button id=(id) data-wish=(wish) { (title) } }
}

pub async fn plan(
    State(console): Shared,
    Path((namespace, name)): Path<(String, String)>,
    Json(wish): Json<Wish>,
) -> Page {
    let connection = console.at(&namespace, &name)?;
    let status = Status::read(&connection, &name).await?;
    let errand = wish.errand(&status)?;
    let forecast = forecast_requests(&connection, &name, &errand.requests).await?;
    let id = crate::random_hex::<8>()?;
    let markup = html! {
        h2 #dialog-title { (errand.title) }
        p.dim { (connection.title(&name)) }
        ol.steps tabindex="0" { @for step in forecast.steps() { li { (step) } } }
        @for line in forecast.totals() { p { (line) } }
        @if let Some(loss) = &errand.loss { p.banner { "Data is destroyed: " (loss) "." } }
        footer {
            button data-close autofocus { "Cancel" }
            button #run class=(if errand.loss.is_some() { "danger" } else { "primary" }) data-run=(id) { "Run" }
        }
    };
    let basis = (status.cluster.metadata.uid, status.cluster.metadata.generation);
    let mut plans = console.plans.0.lock().await;
    plans.push_front(Plan { id, connection, cluster: name, basis, requests: errand.requests });
    plans.truncate(MAX_PLANS);
    page(markup)
}

pub async fn run(State(console): Shared, Path(id): Path<String>) -> Page {
    let plan = {
        let mut plans = console.plans.0.lock().await;
        plans.iter().position(|plan| plan.id == id).and_then(|index| plans.remove(index))
    };
    let Plan { connection, cluster, basis, requests, .. } = plan.context("this plan has been run, or is too old")?;
    let now = connection.cluster(&cluster).await?.metadata;
    ((now.uid, now.generation) == basis).then_some(()).context("the Cluster has changed since this plan; ask again")?;
    for request in &requests {
        connection.api().create(&Default::default(), request).await.map_err(explain)?;
    }
    page(html! {})
}
