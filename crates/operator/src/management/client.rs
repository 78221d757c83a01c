//! Requests to one broker, and what its refusals mean.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use ashlar_planner::broker::{Connection, Failure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{
    Method, StatusCode, Url,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

use crate::web::{self, unreachable};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const READ_TIMEOUT: Duration = Duration::from_secs(15);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(30);
/// The broker closes a connection that has been idle for a minute.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_ANSWER_MEBIBYTES: usize = 128;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base: String,
    connection: Arc<Connection>,
    /// The last answer that was not a 404 was a success, so the path prefix is right.
    has_answered: Arc<AtomicBool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ErrorBody {
    error: String,
    reason: Value,
}

/// Parses an item by way of a JSON value, because the broker repeats some keys and a derived parser would fail.
struct Item<T>(T);

impl<'de, T: DeserializeOwned> Deserialize<'de> for Item<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(Value::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

/// Connects to this host whatever the URL names, so that the URL can hold the name in the certificate.
struct FixedHost(String);

impl Resolve for FixedHost {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((host, 0)).await?) as Addrs) })
    }
}

pub fn path(segments: &[&str]) -> String {
    let encode = |segment: &&str| utf8_percent_encode(segment, NON_ALPHANUMERIC).to_string();
    segments.iter().map(encode).collect::<Vec<_>>().join("/")
}

impl Client {
    pub fn new(connection: Arc<Connection>) -> Result<Self, Failure> {
        let mut url = Url::parse(&connection.url).map_err(|error| unreachable(&error))?;
        let mut builder = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if url.scheme() == "http" {
            builder = builder.tls_certs_only([]);
        } else {
            let damaged = |_| Failure::Unreachable("its ca.crt is not PEM".into());
            builder = web::trusting(builder, connection.authorities.as_bytes()).map_err(damaged)?;
            if !connection.server_name.is_empty() {
                let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
                builder = builder.dns_resolver(FixedHost(host));
                let invalid = |_| Failure::Unreachable("its TLS server name is not a host name".into());
                url.set_host(Some(&connection.server_name)).map_err(invalid)?;
            }
        }
        let base = format!("{}/api/", url.as_str().trim_end_matches('/'));
        Ok(Self {
            http: builder.build().map_err(|error| unreachable(&error))?,
            base,
            connection,
            has_answered: Arc::default(),
        })
    }

    /// None if the broker has no such entity.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Failure> {
        Ok(self.read(path).await?.map(|Item(item)| item))
    }

    /// Empty if the broker has no such list.
    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<impl Iterator<Item = T> + use<T>, Failure> {
        Ok(self.read::<Vec<_>>(path).await?.into_iter().flatten().map(|Item(item)| item))
    }

    async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Failure> {
        match self.exchange(Method::GET, path, None).await? {
            (StatusCode::NOT_FOUND, body) if is_from_broker(&body) => self.confirm_path().await.map(|()| None),
            (status, body) if status.is_success() => serde_json::from_slice(&body)
                .map(Some)
                .map_err(|_| Failure::Unreachable("its answer is not that of a management API".into())),
            (status, body) => Err(self.refusal(status, &body)),
        }
    }

    /// Returns the answer's body. To delete what does not exist is no failure.
    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Vec<u8>, Failure> {
        match self.exchange(method.clone(), path, body).await? {
            (StatusCode::NOT_FOUND, body) if method == Method::DELETE && is_from_broker(&body) => Ok(body),
            (status, body) if status.is_success() => Ok(body),
            (status, body) => Err(self.refusal(status, &body)),
        }
    }

    /// The broker gives the same 404 for an entity that it lacks and for a wrong path prefix.
    async fn confirm_path(&self) -> Result<(), Failure> {
        if !self.has_answered.load(Relaxed) {
            self.exchange(Method::GET, "whoami", None).await?;
        }
        if self.has_answered.load(Relaxed) {
            Ok(())
        } else {
            Err(Failure::Unreachable("it has no management API at this path".into()))
        }
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(StatusCode, Vec<u8>), Failure> {
        let time = if method == Method::GET { READ_TIMEOUT } else { CHANGE_TIMEOUT };
        let request = self.http.request(method, format!("{}{path}", self.base)).timeout(time);
        let request = request.basic_auth(&self.connection.username, Some(&self.connection.password));
        let request = if let Some(body) = body { request.json(body) } else { request };
        let answer = request.send().await;
        if !answer.as_ref().is_ok_and(|answer| answer.status() == StatusCode::NOT_FOUND) {
            self.has_answered.store(answer.as_ref().is_ok_and(|answer| answer.status().is_success()), Relaxed);
        }
        let mut answer = answer.map_err(web::request_failure)?;
        Ok((answer.status(), web::body(&mut answer, MAX_ANSWER_MEBIBYTES).await?))
    }

    /// Only the broker's own words are quoted, so nobody can use the operator to read another server's pages.
    fn refusal(&self, status: StatusCode, body: &[u8]) -> Failure {
        let ErrorBody { error, reason } = serde_json::from_slice(body).unwrap_or_default();
        let reason = reason.as_str().map_or_else(|| reason.to_string(), unescape);
        match status.as_u16() {
            // `not_authorised`, spelt with an s, means that the login is good and lacks a right.
            401 if error != "not_authorised" => {
                let Connection { username, password, .. } = &*self.connection;
                let hint = if password.ends_with('\n') { ", whose password ends with a line break" } else { "" };
                Failure::Unreachable(format!("it refuses the login of {username:?}{hint}"))
            }
            _ if is_from_broker(body) => Failure::Refused(format!("{} ({error}): {}", status.as_u16(), reason.trim())),
            405 | 500 => Failure::Refused(status.to_string()),
            _ => Failure::Unreachable(format!("it answers {status}")),
        }
    }
}

/// A proxy that has lost its backend gives a 404 that says nothing about the broker.
fn is_from_broker(body: &[u8]) -> bool {
    serde_json::from_slice::<ErrorBody>(body).is_ok_and(|body| !body.error.is_empty() && !body.reason.is_null())
}

/// Versions before 4 escape their reasons for HTML.
fn unescape(text: &str) -> String {
    let entities = [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#39;", "'"), ("&amp;", "&")];
    entities.iter().fold(text.into(), |text: String, (entity, character)| text.replace(entity, character))
}
