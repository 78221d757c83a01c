//! What the HTTP clients for brokers and for Vault share.

use std::error::Error;

use ashlar_planner::external::Failure;
use reqwest::{Certificate, ClientBuilder, Response};

/// Trusts the CAs in the PEM text `authorities`, besides the public ones.
pub fn trusting(builder: ClientBuilder, authorities: &[u8]) -> reqwest::Result<ClientBuilder> {
    // The operator's image has no file of public authorities.
    let public = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().flat_map(|root| Certificate::from_der(root));
    Ok(builder.tls_certs_merge(Certificate::from_pem_bundle(authorities)?.into_iter().chain(public)))
}

/// The body of an answer, unless it exceeds `max_mebibytes`.
pub async fn body(answer: &mut Response, max_mebibytes: usize) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    while let Some(chunk) = answer.chunk().await.map_err(request_failure)? {
        if bytes.len() + chunk.len() > max_mebibytes << 20 {
            return Err(Failure::Unreachable(format!("its answer exceeds {max_mebibytes} MiB")));
        }
        bytes.extend(chunk);
    }
    Ok(bytes)
}

pub fn request_failure(error: reqwest::Error) -> Failure {
    if error.is_timeout() {
        Failure::Unreachable("no answer in time".into())
    } else {
        unreachable(&error.without_url())
    }
}

pub fn unreachable(error: &dyn Error) -> Failure {
    let root = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string();
    // The time of day would make each attempt's message a new one.
    Failure::Unreachable(root.split(": verification time").next().unwrap_or_default().into())
}
