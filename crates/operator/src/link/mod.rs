//! The operator's connection to one agent: dialling, dialling again when it breaks, and the messages on it.
//!
//! Every message to an agent passes [`Session::forward`], which holds back what the agent has no capability for.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use ashlar_planner::Authority;
use ashlar_protocol::{
    Capabilities, Capability, FromAgent, MAX_MESSAGE_BYTES, Outcome, PING_SECONDS, Rejection, ToAgent, VERSION, pod,
};
use futures::{SinkExt, StreamExt};
use jiff::Timestamp;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::mpsc,
    time::{Instant, interval_at, sleep, sleep_until, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::codec::{Framed, LinesCodec};

use crate::inbox::{AgentEvent, Inbox, Origin};

const PING_INTERVAL: Duration = Duration::from_secs(PING_SECONDS);
/// This can be short, because dialling again costs little and no pod loses its role meanwhile.
const MAX_SILENCE: Duration = Duration::from_secs(PING_SECONDS + 5);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

#[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Dials agents with the operator's certificate.
#[derive(Clone)]
pub struct Dialer(TlsConnector);

impl Dialer {
    pub fn new(authority: &Authority) -> anyhow::Result<Self> {
        let own = authority.issue(pod::OPERATOR_IDENTITY, crate::entropy(), Timestamp::now())?;
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority.certificate().as_bytes())?)?;
        let chain = vec![CertificateDer::from_pem_slice(own.certificate.as_bytes())?];
        let config = ClientConfig::builder_with_provider(cryptography().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(own.key.as_bytes())?)?;
        Ok(Self(Arc::new(config).into()))
    }

    /// Keeps a connection to the agent until the future is dropped. `identity` is the name in the agent's certificate.
    pub async fn stay_connected(self, origin: Origin, address: SocketAddr, identity: String, inbox: Inbox) {
        let mut delay = MIN_RETRY_DELAY;
        loop {
            let opening =
                async { Session::open(self.dial(address, &identity).await?, &origin, &identity, &inbox).await };
            let error = match timeout(DIAL_TIMEOUT, opening).await.context("no answer in time").flatten() {
                Ok(session) => {
                    let connected = Instant::now();
                    let Err(error) = session.run().await;
                    if connected.elapsed() > MAX_RETRY_DELAY {
                        delay = MIN_RETRY_DELAY;
                    }
                    error
                }
                Err(error) => error,
            };
            origin.notify(&inbox, AgentEvent::Lost(format!("{address}: {error:#}"))).await;
            sleep(delay).await;
            delay = MAX_RETRY_DELAY.min(delay * 3 / 2);
        }
    }

    async fn dial(&self, address: SocketAddr, identity: &str) -> anyhow::Result<TlsStream<TcpStream>> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        Ok(self.0.connect(identity.to_owned().try_into()?, socket).await?)
    }
}

/// One connection to an agent.
struct Session<'a, S> {
    lines: Framed<S, LinesCodec>,
    origin: &'a Origin,
    /// Names the agent's Component in the log.
    identity: &'a str,
    inbox: &'a Inbox,
    /// The agent's capabilities.
    capabilities: Capabilities,
    /// Why the latest configuration is held back, if it is.
    missing_capability: Option<Capability>,
    /// Whether any configuration has been sent on this connection.
    is_configured: bool,
}

impl<'a, S: AsyncRead + AsyncWrite + Unpin> Session<'a, S> {
    /// Exchanges greetings, and checks that the right pod answers.
    async fn open(stream: S, origin: &'a Origin, identity: &'a str, inbox: &'a Inbox) -> anyhow::Result<Self> {
        let mut session = Self {
            lines: Framed::with_capacity(stream, LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES), 512),
            origin,
            identity,
            inbox,
            capabilities: Capabilities::default(),
            missing_capability: None,
            is_configured: false,
        };
        session.send(&ToAgent::Hello { version: VERSION, capabilities: Capabilities::current() }).await?;
        let line = session.next_line().await?;
        let Ok(FromAgent::Hello { pod_uid, capabilities, .. }) = serde_json::from_str(&line) else {
            bail!("expected a greeting, but got {}", Rejection::of(line.as_bytes()));
        };
        ensure!(pod_uid == origin.pod_uid, "another pod answers");
        session.capabilities = capabilities;
        Ok(session)
    }

    /// Passes messages in both directions until the connection fails.
    async fn run(mut self) -> anyhow::Result<Infallible> {
        let (sender, mut outbox) = mpsc::unbounded_channel();
        self.origin.notify(self.inbox, AgentEvent::Connected(sender)).await;
        let mut pings = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
        let mut last_heard = Instant::now();
        loop {
            tokio::select! {
                // Reading goes first, so that the operator's own delays are not taken for the agent's silence.
                biased;
                line = self.next_line() => {
                    self.receive(&line?).await?;
                    last_heard = Instant::now();
                }
                Some(message) = outbox.recv() => self.forward(message).await?,
                _ = pings.tick() => self.send(&ToAgent::Ping).await?,
                () = sleep_until(last_heard + MAX_SILENCE) => bail!("it has fallen silent"),
            }
        }
    }

    async fn receive(&mut self, line: &str) -> anyhow::Result<()> {
        match serde_json::from_str(line) {
            Ok(FromAgent::Report { report, .. }) => self.origin.notify(self.inbox, AgentEvent::Reported(report)).await,
            Ok(FromAgent::Finished { id, outcome }) => {
                self.origin.notify(self.inbox, AgentEvent::Finished(id, outcome)).await;
            }
            Ok(FromAgent::Hello { .. } | FromAgent::Pong) => {}
            Ok(FromAgent::Rejected(rejection)) => self.warn(format_args!("an agent does not understand {rejection}")),
            Ok(FromAgent::Unknown) => self.reject(Rejection::of(line.as_bytes())).await?,
            // The line may have been a report or an outcome. Closing the connection discards the stale report before
            // a failover can rely on it, repeats the unfinished calls, and puts the cause into the status.
            Err(_) => {
                let rejection = Rejection::of(line.as_bytes());
                self.reject(rejection.clone()).await?;
                bail!("the operator does not understand {rejection}");
            }
        }
        Ok(())
    }

    async fn reject(&mut self, rejection: Rejection) -> anyhow::Result<()> {
        self.warn(format_args!("the operator does not understand {rejection} from an agent"));
        self.forward(ToAgent::Rejected(rejection)).await
    }

    /// Sends a message if the agent has the capabilities for it, and otherwise tells the event loop why it must wait.
    async fn forward(&mut self, message: ToAgent) -> anyhow::Result<()> {
        let mut missing = self.capabilities.missing_for(&message);
        match &message {
            ToAgent::Configure(_) => {
                self.is_configured |= missing.is_none();
                if missing != self.missing_capability {
                    self.missing_capability = missing;
                    self.origin.notify(self.inbox, AgentEvent::MissingCapability(missing)).await;
                }
            }
            ToAgent::Call(call) => {
                // Before the first configuration, a call would run without its vars.
                if !self.is_configured {
                    missing = missing.or(self.missing_capability);
                }
                if let Some(capability) = missing {
                    let reason = format!(
                        "the pod's agent lacks the capability `{capability}`; a new pod gets the current agent"
                    );
                    self.origin
                        .notify(self.inbox, AgentEvent::Finished(call.id.clone(), Outcome::NotYet(reason)))
                        .await;
                }
            }
            _ => {}
        }
        if missing.is_none() {
            self.send(&message).await?;
        }
        Ok(())
    }

    async fn send(&mut self, message: &ToAgent) -> anyhow::Result<()> {
        let line = serde_json::to_string(message)?;
        Ok(timeout(MAX_SILENCE, self.lines.send(line)).await.context("it has stopped reading")??)
    }

    /// Reads one line. This is cancel safe.
    async fn next_line(&mut self) -> anyhow::Result<String> {
        Ok(self.lines.next().await.context("the connection was closed")??)
    }

    fn warn(&self, message: std::fmt::Arguments) {
        tracing::warn!(agent = self.identity, podUID = self.origin.pod_uid, "{message}");
    }
}

#[cfg(test)]
mod tests;
