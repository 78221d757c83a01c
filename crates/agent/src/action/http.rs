//! HTTP actions.

use std::net::Ipv6Addr;

use anyhow::Context as _;
use ashlar_protocol::Http;
use reqwest::{Client, redirect::Policy};

use super::Environment;
use crate::capture::MAX_KEPT_BYTES;

pub async fn call(action: &Http, environment: &Environment) -> anyhow::Result<String> {
    // An action names no certificate authority, so HTTPS encrypts but does not verify, as in the kubelet's probes.
    let client = Client::builder().tls_danger_accept_invalid_certs(true).no_proxy().redirect(Policy::none()).build()?;
    let scheme = if action.https { "https" } else { "http" };
    let url = format!("{scheme}://{}/{}", authority(&action.host, action.port), action.path.trim_start_matches('/'));
    let mut request = client.request(action.method.parse().context("the method is not valid")?, url);
    for (name, value) in &action.headers {
        request = request.header(name, ashlar_config::render(name, value, environment)?);
    }
    let mut response = request.body(ashlar_config::render("body", &action.body, environment)?).send().await?;

    let mut body = Vec::new();
    while body.len() < MAX_KEPT_BYTES
        && let Some(chunk) = response.chunk().await?
    {
        body.extend(chunk.iter().take(MAX_KEPT_BYTES - body.len()));
    }
    let body = String::from_utf8_lossy(&body).into_owned();
    anyhow::ensure!(response.status().is_success(), "HTTP {}: {body}", response.status());
    Ok(body)
}

pub fn authority(host: &str, port: u16) -> String {
    if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
