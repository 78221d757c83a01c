//! Requests to Vault's HTTP API.

use std::time::Duration;

use ashlar_planner::{external::Failure, vault::VaultPath};
use reqwest::{Method, StatusCode, Url, redirect};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::sync::Mutex;

use super::Options;
use crate::web;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_MEBIBYTES: usize = 2;

pub struct Client {
    address: Url,
    namespace: Option<String>,
    ca_file: Option<String>,
    /// The content of the CA file, and the client that trusts it.
    http: Mutex<Option<(Vec<u8>, reqwest::Client)>>,
}

#[derive(Serialize)]
pub struct LoginRequest<'a> {
    pub role: &'a str,
    pub jwt: &'a str,
}

pub struct Answer {
    pub status: StatusCode,
    pub body: Vec<u8>,
}

#[derive(Default, Deserialize)]
struct Remarks {
    errors: Option<Vec<String>>,
    warnings: Option<Vec<String>>,
}

impl Client {
    pub fn new(options: &Options) -> Result<Self, Failure> {
        let unusable = |message: &str| Failure::Unreachable(message.into());
        let address = options.address().ok_or_else(|| unusable("the operator has no vault.address or VAULT_ADDR"))?;
        let address = Url::parse(address).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        Ok(Self {
            address: address.ok_or_else(|| unusable("the address of Vault is not a URL such as https://vault:8200"))?,
            namespace: options.namespace().map(Into::into),
            ca_file: options.ca_file().map(Into::into),
            http: Mutex::default(),
        })
    }

    /// Vault as a whole is of no use, for this cause.
    pub fn outage(&self, cause: impl AsRef<str>) -> Failure {
        Failure::Unreachable(format!("Vault at {}: {}", self.address.origin().ascii_serialization(), cause.as_ref()))
    }

    pub async fn get(&self, path: &VaultPath, token: &str) -> Result<Answer, Failure> {
        self.send(Method::GET, self.url(path.segments()), Some(token), None::<&()>).await
    }

    pub async fn log_in(&self, auth_path: &VaultPath, request: &LoginRequest<'_>) -> Result<Answer, Failure> {
        let url = self.url(auth_path.segments().chain(["login"]));
        self.send(Method::POST, url, None, Some(request)).await
    }

    pub async fn revoke(&self, token: &str) -> Result<Answer, Failure> {
        self.send(Method::POST, self.url(["auth", "token", "revoke-self"]), Some(token), None::<&()>).await
    }

    /// Fails only if there is no answer.
    async fn send(
        &self,
        method: Method,
        url: Url,
        token: Option<&str>,
        body: Option<&impl Serialize>,
    ) -> Result<Answer, Failure> {
        let exchange = async {
            // A Vault Proxy can be set to insist on this header.
            let mut request = self.http().await?.request(method, url).header("X-Vault-Request", "true");
            for (name, value) in [("X-Vault-Token", token), ("X-Vault-Namespace", self.namespace.as_deref())] {
                if let Some(value) = value {
                    request = request.header(name, value);
                }
            }
            if let Some(body) = body {
                request = request.json(body);
            }
            let mut answer = request.send().await.map_err(web::request_failure)?;
            Ok(Answer { status: answer.status(), body: web::body(&mut answer, MAX_ANSWER_MEBIBYTES).await? })
        };
        exchange.await.map_err(|failure| match failure {
            Failure::Unreachable(cause) => self.outage(cause),
            failure => failure,
        })
    }

    /// Each segment is encoded, so none can become a query, a fragment or another host.
    fn url<'a>(&self, path: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.address.clone();
        // This fails only for a URL without a host, and an HTTP URL has one.
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(path);
        }
        url
    }

    /// The CA file is read for each request, because it may appear or change while the operator runs.
    async fn http(&self) -> Result<reqwest::Client, Failure> {
        let mut authorities = Vec::new();
        if let Some(file) = &self.ca_file {
            let unreadable = |error| Failure::Unreachable(format!("its CA file {file} cannot be read: {error}"));
            authorities = tokio::fs::read(file).await.map_err(unreadable)?;
        }
        let mut cached = self.http.lock().await;
        if let Some((_, http)) = cached.as_ref().filter(|(trusted, _)| *trusted == authorities) {
            return Ok(http.clone());
        }
        let builder = reqwest::Client::builder()
            .redirect(redirect::Policy::custom(follow_to_active_node))
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT);
        let damaged = |_| Failure::Unreachable("its CA file is not PEM".into());
        let http = web::trusting(builder, &authorities).map_err(damaged)?.build().map_err(web::request_failure)?;
        *cached = Some((authorities, http.clone()));
        Ok(http)
    }
}

/// A standby that does not forward requests redirects them. The token goes along, so never from TLS to plain HTTP.
fn follow_to_active_node(attempt: redirect::Attempt) -> redirect::Action {
    let is_safe =
        matches!(attempt.previous(), [first] if first.scheme() == "http" || attempt.url().scheme() == "https");
    if is_safe && attempt.status() == StatusCode::TEMPORARY_REDIRECT { attempt.follow() } else { attempt.stop() }
}

impl Answer {
    /// The parser's error is dropped, because it may quote a secret.
    pub fn parse<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }

    /// Vault's errors and warnings, on one line. Nothing else of an answer may be shown.
    pub fn remarks(&self) -> String {
        let Remarks { errors, warnings } = self.parse().unwrap_or_default();
        let remarks = Vec::from_iter(errors.into_iter().chain(warnings).flatten());
        // Vault puts several errors into one text, as a list under a heading that counts them.
        let lines = remarks.iter().flat_map(|remark| remark.lines()).map(|line| line.trim().trim_start_matches("* "));
        Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.ends_with(" occurred:"))).join("; ")
    }

    /// The status, with Vault's remarks if it has any.
    pub fn summary(&self) -> String {
        match self.remarks().as_str() {
            "" => self.status.to_string(),
            remarks => format!("{remarks} ({})", self.status.as_u16()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::tests::options, *};

    #[test]
    fn a_path_from_a_manifest_stays_a_path() {
        let client = Client::new(&options(&["--vault-address=https://vault.test:8200/behind/"])).unwrap();
        for (path, encoded) in [
            ("secret/data/mq-1", "secret/data/mq-1"),
            ("a?version=1#b", "a%3Fversion=1%23b"),
            ("//other.test/a", "other.test/a"),
            ("%2e%2e/..\\a b", "%252e%252e/..%5Ca%20b"),
        ] {
            let url = client.url(path.parse::<VaultPath>().unwrap().segments());
            assert_eq!(url.as_str(), format!("https://vault.test:8200/behind/v1/{encoded}"));
        }
    }

    #[test]
    fn a_message_has_no_password_from_the_address() {
        let client = Client::new(&options(&["--vault-address=https://me:s3cret@vault.test:8200"])).unwrap();
        assert_eq!(client.outage("down"), Failure::Unreachable("Vault at https://vault.test:8200: down".into()));
    }
}
