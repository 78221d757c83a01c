//! What a handler returns, and the pieces of HTML that several pages use.

use ashlar_api::Wait;
use ashlar_client::request::submission::UnknownOutcome;
use ashlar_client::status::Health;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use maud::{Markup, html};

pub type Page = Result<Html<String>, Failure>;

pub struct Failure(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let code =
            if self.0.is::<UnknownOutcome>() { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::UNPROCESSABLE_ENTITY };
        (code, format!("{:#}", self.0)).into_response()
    }
}

pub fn page(markup: Markup) -> Page {
    Ok(Html(markup.into_string()))
}

pub fn badge(text: impl ToString, health: Health) -> Markup {
    html! { span class={ "badge " (health) } { (text.to_string()) } }
}

pub fn link(namespace: &str, name: &str) -> String {
    format!("#/{namespace}/{name}")
}

pub fn banner(wait: &Wait) -> Markup {
    html! { p.banner role="alert" { strong { (wait.reason) } ": " (wait.message) ". " (wait.remedy) } }
}
