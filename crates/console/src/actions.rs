//! Changes to a Cluster. A change runs only by the ID of a plan that has been shown to the user.

use anyhow::Context;
use ashlar_client::plan::live::forecast_requests;
use ashlar_client::request::submission::{Baseline, submit};
use ashlar_client::request::{Change, ChangeRequest};
use ashlar_client::status::Status;
use axum::Json;
use axum::extract::{Path, State};
use maud::{Markup, html};

use crate::page::{Page, page};
use crate::state::{Plan, Shared};

/// A button that asks for the plan of a change.
pub fn button(id: &str, title: &str, component: Option<&str>, change: Change) -> Markup {
    let request = serde_json::json!(ChangeRequest { component: component.map(Into::into), change });
    html! { button id=(id) data-request=(request) { (title) } }
}

/// Shows what a change would do, and keeps it as a plan that the user can confirm.
pub async fn plan(
    State(console): Shared,
    Path((namespace, name)): Path<(String, String)>,
    Json(request): Json<ChangeRequest>,
) -> Page {
    let connection = console.connection_for(&namespace, &name)?;
    let status = Status::read(&connection, &name).await?;
    let mut batch = request.prepare(&status)?;
    let forecast = forecast_requests(&connection, &name, &batch.requests).await?;
    let id = ashlar_client::random::random_hex::<8>()?;
    let loss = batch.loss(Some(&forecast));
    let markup = html! {
        h2 #dialog-title { (batch.title) }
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
    let baseline = Baseline::of(&status);
    baseline.bind(&mut batch.requests);
    console.keep_plan(Plan { id, connection, baseline, requests: batch.requests }).await;
    page(markup)
}

/// Creates the requests of a plan, unless the Cluster has changed since it was shown.
pub async fn run(State(console): Shared, Path(id): Path<String>) -> Page {
    let plan = console.take_plan(&id).await;
    let Plan { connection, baseline, requests, .. } = plan.context("this plan has been run, or is too old")?;
    baseline.confirm(&connection).await?;
    for request in &requests {
        submit(&connection, request).await?;
    }
    page(html! {})
}
