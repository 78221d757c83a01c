//! The operator's token in Vault, which it gets through the Kubernetes auth method.
//!
//! The token is not renewed. A new login works for every type of token, and picks up changes to the role.

use std::{sync::Arc, time::Duration};

use ashlar_planner::{external::Failure, vault::VaultPath};
use reqwest::StatusCode;
use serde::Deserialize;
use tokio::{sync::Mutex, time::Instant};

use super::{
    Options,
    client::{Client, LoginRequest},
};

/// The reads that have queued behind a failed login share its failure, and do not each try again.
const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Token {
    pub text: String,
    issued: Instant,
    /// Zero if the token never expires.
    lifetime: Duration,
}

#[derive(Default)]
enum State {
    #[default]
    LoggedOut,
    LoggedIn(Arc<Token>),
    Failed(Instant, Failure),
}

#[derive(Default)]
pub struct Login(Mutex<State>);

#[derive(Deserialize)]
struct Response {
    auth: Auth,
}

#[derive(Deserialize)]
struct Auth {
    client_token: String,
    lease_duration: u32,
}

impl Token {
    pub fn age(&self) -> Duration {
        self.issued.elapsed()
    }

    fn is_fresh(&self) -> bool {
        self.lifetime.is_zero() || self.age() < self.lifetime * 2 / 3
    }
}

impl Login {
    /// Logs in if there is no token yet, or its end is near.
    pub async fn token(&self, client: &Client, options: &Options) -> Result<Arc<Token>, Failure> {
        let mut state = self.0.lock().await;
        match &*state {
            State::LoggedIn(token) if token.is_fresh() => return Ok(token.clone()),
            State::Failed(time, failure) if time.elapsed() < RETRY_DELAY => return Err(failure.clone()),
            _ => {}
        }
        let result = log_in(client, options).await.map(Arc::new);
        let is_repeated = |failure: &Failure| matches!(&*state, State::Failed(_, last) if last == failure);
        match &result {
            Ok(_) => tracing::debug!("logged in to Vault"),
            Err(failure @ Failure::Unreachable(cause)) if !is_repeated(failure) => tracing::warn!("{cause}"),
            Err(_) => {}
        }
        *state = result.clone().map_or_else(|failure| State::Failed(Instant::now(), failure), State::LoggedIn);
        result
    }

    /// Gives up the token, unless another read has done so already.
    pub async fn discard(&self, client: &Client, token: &Arc<Token>) {
        let mut state = self.0.lock().await;
        if matches!(&*state, State::LoggedIn(current) if Arc::ptr_eq(current, token)) {
            *state = State::LoggedOut;
            drop(state);
            // Otherwise a path that stays forbidden would fill Vault with tokens. If this fails, the token expires.
            let _ = client.revoke(&token.text).await;
        }
    }
}

async fn log_in(client: &Client, options: &Options) -> Result<Token, Failure> {
    let path: VaultPath =
        options.auth_path().parse().map_err(|fault| client.outage(format!("the auth path {fault}")))?;
    // The kubelet replaces this file before its token expires.
    let jwt = tokio::fs::read_to_string(&options.jwt_file).await.map_err(|error| {
        client.outage(format!("the service account token {} cannot be read: {error}", options.jwt_file.display()))
    })?;
    let request = LoginRequest { role: options.role(), jwt: jwt.trim() };
    let issued = Instant::now();
    let answer = client.log_in(&path, &request).await?;
    if !answer.status.is_success() {
        let mut cause = answer.summary();
        if !request.jwt.is_empty() {
            cause = cause.replace(request.jwt, "********");
        }
        return Err(client.outage(match answer.status {
            // Vault is sealed, or has no active node. The role is not at fault.
            StatusCode::SERVICE_UNAVAILABLE => format!("it answers {cause}"),
            _ => format!("it refuses the login with the role {:?} at {path}: {cause}", request.role),
        }));
    }
    let Response { auth } = answer.parse().ok_or_else(|| client.outage("its answer to the login has no token"))?;
    Ok(Token { text: auth.client_token, issued, lifetime: Duration::from_secs(auth.lease_duration.into()) })
}
