//! Changes. One is made only under the id of a plan that has been shown.

use std::collections::VecDeque;

use anyhow::Context;
use ashlar_api::operations::OpsRequest;
use axum::Json;
use axum::extract::{Path, State};
use maud::{Markup, html};
use tokio::sync::Mutex;

use super::{Page, Shared, page};
use crate::daily::submission::{Basis, submit};
use crate::daily::wish::{Change, Wish};
use crate::plan::live::forecast_requests;
use crate::target::Connection;
use crate::view::Status;

const MAX_PLANS: usize = 32;

struct Plan {
    id: String,
    connection: Connection,
    basis: Basis,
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
    let mut errand = wish.errand(&status)?;
    let forecast = forecast_requests(&connection, &name, &errand.requests).await?;
    let id = crate::random_hex::<8>()?;
    let loss = errand.loss(Some(&forecast));
    let markup = html! {
        h2 #dialog-title { (errand.title) }
        p.dim { (connection.title(&name)) }
        @for line in forecast.delays() { p.notice { (line) } }
        ol.steps tabindex="0" { @for step in forecast.steps() { li { (step) } } }
        @for line in forecast.totals() { p { (line) } }
        @if let Some(loss) = &loss { p.banner { "Data is destroyed: " (loss) "." } }
        footer {
            button data-close autofocus { "Cancel" }
            button #run class=(if loss.is_some() { "danger" } else { "primary" }) data-run=(id) { "Run" }
        }
    };
    let basis = Basis::of(&status);
    basis.bind(&mut errand.requests);
    let mut plans = console.plans.0.lock().await;
    plans.push_front(Plan { id, connection, basis, requests: errand.requests });
    plans.truncate(MAX_PLANS);
    page(markup)
}

pub async fn run(State(console): Shared, Path(id): Path<String>) -> Page {
    let plan = {
        let mut plans = console.plans.0.lock().await;
        plans.iter().position(|plan| plan.id == id).and_then(|index| plans.remove(index))
    };
    let Plan { connection, basis, requests, .. } = plan.context("this plan has been run, or is too old")?;
    basis.confirm(&connection).await?;
    for request in &requests {
        submit(&connection, request).await?;
    }
    page(html! {})
}
