//! `/healthz`, `/readyz` and `/metrics`. They share the event loop's thread, so they fail if the loop hangs.

use std::{
    convert::Infallible,
    future::ready,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use futures::StreamExt;
use http::{HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::{TcpListener, TcpStream};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_CONNECTIONS: usize = 64;

/// Whether the operator is ready. One that stands by is ready too, or no new operator could replace an old one.
#[derive(Clone, Default)]
pub struct Readiness(Arc<AtomicBool>);

impl Readiness {
    pub fn set(&self, is_ready: bool) {
        self.0.store(is_ready, Ordering::Relaxed);
    }
}

/// Serves the endpoints in a task of their own. `/readyz` fails until the returned flag is set.
pub async fn serve(address: SocketAddr, registry: Registry) -> anyhow::Result<Readiness> {
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let readiness = Readiness::default();
    let shared = readiness.clone();
    let registry = Arc::new(registry);
    let accepted = futures::stream::poll_fn(move |context| listener.poll_accept(context).map(Some));
    tokio::spawn(
        accepted
            .for_each_concurrent(MAX_CONNECTIONS, move |accepted| answer(accepted, shared.clone(), registry.clone())),
    );
    Ok(readiness)
}

async fn answer(accepted: std::io::Result<(TcpStream, SocketAddr)>, readiness: Readiness, registry: Arc<Registry>) {
    let Ok((socket, _)) = accepted else { return tokio::time::sleep(REQUEST_TIMEOUT).await };
    let service = service_fn(|request: Request<_>| {
        let mut response = Response::new(String::new());
        *response.status_mut() = match request.uri().path() {
            "/healthz" => StatusCode::OK,
            "/readyz" if readiness.0.load(Ordering::Relaxed) => StatusCode::OK,
            "/readyz" => StatusCode::SERVICE_UNAVAILABLE,
            "/metrics" => {
                response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
                encode(response.body_mut(), &registry).map_or(StatusCode::INTERNAL_SERVER_ERROR, |()| StatusCode::OK)
            }
            _ => StatusCode::NOT_FOUND,
        };
        ready(Ok::<_, Infallible>(response))
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
    let _ = tokio::time::timeout(REQUEST_TIMEOUT, server.serve_connection(TokioIo::new(socket), service)).await;
}
