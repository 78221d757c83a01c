//! Serves the driver's metrics at `/metrics`.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::{Driver, Metrics};

const COLLECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Anyone may scrape, so the engine is queried at most once in this time.
const CACHE_TTL: Duration = Duration::from_secs(1);
const MAX_REQUEST_BYTES: usize = 8 << 10;

/// Serves a driver's metrics over HTTP.
pub struct Exporter {
    driver: Arc<dyn Driver>,
    cached: Mutex<Option<(Instant, String)>>,
}

impl Exporter {
    pub fn new(driver: Arc<dyn Driver>) -> Arc<Self> {
        Arc::new(Self { driver, cached: Mutex::default() })
    }

    async fn read(&self) -> String {
        let mut cached = self.cached.lock().await;
        if let Some((_, text)) = cached.as_ref().filter(|(time, _)| time.elapsed() < CACHE_TTL) {
            return text.clone();
        }
        let mut metrics = Metrics::default();
        if let Ok(Err(error)) = timeout(COLLECT_TIMEOUT, self.driver.collect_metrics(&mut metrics)).await {
            tracing::debug!("cannot collect the metrics: {error:#}");
        }
        cached.insert((Instant::now(), metrics.text())).1.clone()
    }

    pub async fn serve(self: Arc<Self>, socket: TcpStream) {
        let service = service_fn(|request: Request<_>| {
            let exporter = self.clone();
            let is_known = request.uri().path() == "/metrics";
            async move {
                let mut response = Response::new(if is_known { exporter.read().await } else { String::new() });
                *response.status_mut() = if is_known { StatusCode::OK } else { StatusCode::NOT_FOUND };
                response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4"));
                Ok::<_, Infallible>(response)
            }
        });
        let mut server = http1::Builder::new();
        server.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
        let _ = timeout(REQUEST_TIMEOUT, server.serve_connection(TokioIo::new(socket), service)).await;
    }
}
