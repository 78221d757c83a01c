//! `/ready` and `/live` for the kubelet. Anyone may ask, so the answers hold nothing but a status.

use std::{convert::Infallible, future::ready, time::Duration};

use http::{Request, Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::Context;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: usize = 8 << 10;

pub async fn serve(context: Context, socket: TcpStream) {
    let service = service_fn(|request: Request<_>| {
        let mut response = Response::new(String::new());
        *response.status_mut() = match request.uri().path() {
            "/live" => StatusCode::OK,
            "/ready" if context.is_ready() => StatusCode::OK,
            "/ready" => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::NOT_FOUND,
        };
        ready(Ok::<_, Infallible>(response))
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
    let _ = tokio::time::timeout(REQUEST_TIMEOUT, server.serve_connection(TokioIo::new(socket), service)).await;
}
