//! `/metrics`: the engine's metrics, under the names that its usual exporter gives them.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::Driver;

const COLLECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Anyone may scrape, so the engine is queried at most once in this time.
const CACHE_TTL: Duration = Duration::from_secs(1);
const MAX_REQUEST_BYTES: usize = 8 << 10;

/// The samples of one scrape. They have no type, because the exporters' names do not follow the rules for counters.
#[derive(Default)]
pub struct Metrics(BTreeMap<String, BTreeMap<String, f64>>);

impl Metrics {
    /// Characters that a name cannot hold become underscores. A sample replaces one with the same labels.
    pub fn set(&mut self, name: &str, labels: &[(&str, &str)], value: f64) {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_").to_lowercase();
        let quoted = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels = Vec::from_iter(labels.iter().map(|(name, text)| format!("{name}=\"{}\"", quoted(text))));
        self.0.entry(name).or_default().insert(labels.join(","), value);
    }

    /// The samples in Prometheus' text format.
    pub fn text(&self) -> String {
        let samples = self.0.iter().flat_map(|(name, samples)| samples.iter().map(move |sample| (name, sample)));
        let line = |(name, (labels, value)): (&String, (&String, &f64))| match labels.as_str() {
            "" => format!("{name} {value}\n"),
            _ => format!("{name}{{{labels}}} {value}\n"),
        };
        samples.map(line).collect()
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_labels_cannot_add_a_sample() {
        let mut metrics = Metrics::default();
        metrics.set("up", &[], 0.0);
        metrics.set("Size.of x", &[("name", "a\"} 1\nb\\")], 1.5);
        metrics.set("up", &[], 1.0);
        assert_eq!(metrics.text(), concat!(r#"size_of_x{name="a\"} 1\nb\\"} 1.5"#, "\nup 1\n"));
    }
}
