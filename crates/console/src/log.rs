//! The end of a pod's log, for the dialog.

use ashlar_client::api_error::explain;
use axum::extract::{Path, State};
use futures::AsyncReadExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use maud::html;

use crate::page::{Page, page};
use crate::state::Shared;

const LOG_LINES: i64 = 200;
const LOG_BYTES: i64 = 1 << 20;

pub async fn show(State(console): Shared, Path((namespace, name)): Path<(String, String)>) -> Page {
    let pods = console.connection_for(&namespace, &name)?.api::<Pod>();
    let container =
        pods.get(&name).await.map_err(explain)?.spec.and_then(|spec| Some(spec.containers.into_iter().next()?.name));
    let wanted =
        LogParams { container, tail_lines: Some(LOG_LINES), limit_bytes: Some(LOG_BYTES), ..Default::default() };
    let mut bytes = Vec::new();
    Box::pin(pods.log_stream(&name, &wanted).await.map_err(explain)?).read_to_end(&mut bytes).await?;
    page(html! {
        h2 #dialog-title { "Log of " (name) }
        pre.log tabindex="0" autofocus { (String::from_utf8_lossy(&bytes)) }
        footer { button data-close { "Close" } }
    })
}
