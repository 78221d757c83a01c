//! The web console. The server renders each page from the status model, and a small script swaps it into the document.

mod actions;
mod cache;
mod cluster;
mod component;
mod connection;
mod guard;
mod history;
mod log;
mod overview;
mod page;
mod routing;
mod state;

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use ashlar_client::connection::Connection;
use axum::extract::DefaultBodyLimit;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};
use axum::{Router, middleware};
use tokio::net::TcpListener;

use self::cache::ClusterCache;
use self::guard::Guard;
use self::state::Console;

const MAX_BODY_BYTES: usize = 16 << 10;

/// A console that listens on 127.0.0.1, and acts with the Kubernetes rights of its connection.
pub struct Server {
    listener: TcpListener,
    guard: Arc<Guard>,
    console: Console,
}

impl Server {
    /// Shows the connection's namespace if `is_namespaced`, and otherwise all. Without a port, it takes a free one.
    pub async fn bind(connection: Connection, is_namespaced: bool, port: Option<u16>) -> Result<Self> {
        let cache = ClusterCache::watch(&connection, is_namespaced).await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.unwrap_or(0))).await.context("cannot listen")?;
        let guard = Arc::new(Guard::new(listener.local_addr()?.port())?);
        Ok(Self { listener, guard, console: Console::new(connection, cache) })
    }

    /// The link that opens the console. It holds the access token.
    pub fn url(&self) -> String {
        self.guard.url()
    }

    /// Serves until the process ends.
    pub async fn run(self) -> Result<()> {
        Ok(axum::serve(self.listener, routes(self.guard).with_state(Arc::new(self.console))).await?)
    }
}

fn routes(guard: Arc<Guard>) -> Router<Arc<Console>> {
    let file = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/view/fleet", get(overview::show))
        .route("/view/cluster/{namespace}/{name}", get(cluster::show))
        .route("/view/log/{namespace}/{name}", get(log::show))
        .route("/plan/{namespace}/{name}", post(actions::plan))
        .route("/run/{id}", post(actions::run))
        .layer(middleware::from_fn_with_state(guard, guard::require_token))
        .route("/", file("text/html; charset=utf-8", include_str!("assets/index.html")))
        .route("/console.css", file("text/css", include_str!("assets/console.css")))
        .route("/console.js", file("text/javascript", include_str!("assets/console.js")))
        .route("/icon.svg", file("image/svg+xml", include_str!("assets/icon.svg")))
        .layer(middleware::from_fn(guard::isolate))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}
