//! Keeps other web pages and other users of this machine out.
//!
//! The token travels in the link's fragment and then in a header. A cookie would also go to other ports of this
//! address, on which another user may listen.

use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ring::digest::{SHA256, digest};

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

pub struct Guard {
    port: u16,
    token: String,
}

impl Guard {
    pub fn new(port: u16) -> Result<Self> {
        Ok(Self { port, token: ashlar_client::random::random_hex::<24>()? })
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/#token={}", self.port, self.token)
    }
}

fn value(request: &Request, name: HeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Refuses requests for another host or from another origin, and adds the security headers. This defeats DNS rebinding,
/// in which another site's name resolves to this address. The port is not checked, so that SSH tunnels work.
pub async fn isolate(request: Request, next: Next) -> Response {
    let host = value(&request, header::HOST).unwrap_or_default();
    let is_local = ["127.0.0.1", "localhost"].contains(&host.split(':').next().unwrap_or_default());
    if !is_local || value(&request, header::ORIGIN).is_some_and(|origin| origin != format!("http://{host}")) {
        return StatusCode::FORBIDDEN.into_response();
    }
    let mut response = next.run(request).await;
    response.headers_mut().extend(HEADERS.map(|(name, text)| (name, HeaderValue::from_static(text))));
    response
}

pub async fn require_token(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let given =
        value(&request, header::AUTHORIZATION).and_then(|text| text.strip_prefix("Bearer ")).unwrap_or_default();
    // Digests are compared, so that the time of the comparison reveals nothing about the token.
    if digest(&SHA256, given.as_bytes()).as_ref() != digest(&SHA256, guard.token.as_bytes()).as_ref() {
        return (StatusCode::UNAUTHORIZED, "Open the link that `ashlar console` has printed.").into_response();
    }
    next.run(request).await
}
