//! Changes. One is made only under the id of a plan that has been shown.

use anyhow::Context;
use ashlar_client::plan::live::forecast_requests;
use ashlar_client::request::submission::{Basis, submit};
use ashlar_client::request::{Change, Wish};
use ashlar_client::status::Status;
use axum::Json;
use axum::extract::{Path, State};
use maud::{Markup, html};

use crate::page::{Page, page};
use crate::state::{Plan, Shared};

pub fn button(id: &str, title: &str, member: Option<&str>, change: Change) -> Markup {
    let wish = serde_json::json!(Wish { member: member.map(Into::into), change });
    html! { button id=(id) data-wish=(wish) { (title) } }
}

pub async fn plan(
    State(console): Shared,
    Path((namespace, name)): Path<(String, String)>,
    Json(wish): Json<Wish>,
) -> Page {
    let connection = console.connection_for(&namespace, &name)?;
    let status = Status::read(&connection, &name).await?;
    let mut errand = wish.errand(&status)?;
    let forecast = forecast_requests(&connection, &name, &errand.requests).await?;
    let id = ashlar_client::random::random_hex::<8>()?;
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
    console.keep_plan(Plan { id, connection, basis, requests: errand.requests }).await;
    page(markup)
}

pub async fn run(State(console): Shared, Path(id): Path<String>) -> Page {
    let plan = console.take_plan(&id).await;
    let Plan { connection, basis, requests, .. } = plan.context("this plan has been run, or is too old")?;
    basis.confirm(&connection).await?;
    for request in &requests {
        submit(&connection, request).await?;
    }
    page(html! {})
}
