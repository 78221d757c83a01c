//! The held connection to one agent: dialled until it stands, and again when it breaks.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use ashlar_planner::Authority;
use ashlar_protocol::{FromAgent, MAX_MESSAGE_BYTES, Outcome, PING_SECONDS, Report, ToAgent, VERSION, pod};
use futures::{SinkExt, StreamExt};
use jiff::Timestamp;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    net::TcpStream,
    sync::mpsc,
    time::{Instant, interval_at, sleep, sleep_until, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::codec::{Framed, LinesCodec};

use crate::controller::{Inbox, Message};

const PING: Duration = Duration::from_secs(PING_SECONDS);
/// Dialling again costs little, and no role is lost meanwhile.
const MAX_SILENCE: Duration = Duration::from_secs(PING_SECONDS + 5);
const DIAL_TIME: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

type Lines = Framed<TlsStream<TcpStream>, LinesCodec>;

#[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub enum News {
    Connected(mpsc::UnboundedSender<ToAgent>),
    Reported(Report),
    Finished(String, Outcome),
    Lost(String),
}

/// Which agent, and which attempt to stay connected to it: news from an earlier one may still be in the inbox.
#[derive(Clone)]
pub struct Origin {
    pub pod_uid: String,
    pub serial: u64,
}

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

    pub async fn stay_connected(self, origin: Origin, address: SocketAddr, identity: String, inbox: Inbox) {
        let tell = async |news| inbox.send(Message::Heard(origin.clone(), news)).await;
        let mut pause = FIRST_RETRY;
        loop {
            let dialled = timeout(DIAL_TIME, self.dial(&origin.pod_uid, address, &identity)).await;
            let error = match dialled.context("no answer in time").flatten() {
                Ok(lines) => {
                    let connected = Instant::now();
                    let Err(error) = converse(lines, &origin, &inbox).await;
                    pause = if connected.elapsed() > LAST_RETRY { FIRST_RETRY } else { pause };
                    error
                }
                Err(error) => error,
            };
            tell(News::Lost(format!("{address}: {error:#}"))).await;
            sleep(pause).await;
            pause = LAST_RETRY.min(pause * 3 / 2);
        }
    }

    async fn dial(&self, pod_uid: &str, address: SocketAddr, identity: &str) -> anyhow::Result<Lines> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let stream = self.0.connect(identity.to_owned().try_into()?, socket).await?;
        let mut lines = Framed::with_capacity(stream, LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES), 512);
        send(&mut lines, &ToAgent::Hello { version: VERSION }).await?;
        let FromAgent::Hello { pod_uid: answering, .. } = receive(&mut lines).await? else { bail!("no greeting") };
        ensure!(answering == pod_uid, "another pod answers");
        Ok(lines)
    }
}

async fn converse(mut lines: Lines, origin: &Origin, inbox: &Inbox) -> anyhow::Result<Infallible> {
    let (sender, mut outbox) = mpsc::unbounded_channel();
    inbox.send(Message::Heard(origin.clone(), News::Connected(sender))).await;
    let mut pings = interval_at(Instant::now() + PING, PING);
    let mut last_heard = Instant::now();
    loop {
        tokio::select! {
            // Reading goes first, so that our own delays are not taken for the agent's silence.
            biased;
            message = receive(&mut lines) => {
                let news = match message? {
                    FromAgent::Report { report, .. } => Some(News::Reported(report)),
                    FromAgent::Finished { id, outcome } => Some(News::Finished(id, outcome)),
                    FromAgent::Hello { .. } | FromAgent::Pong | FromAgent::Unknown => None,
                };
                if let Some(news) = news {
                    inbox.send(Message::Heard(origin.clone(), news)).await;
                }
                last_heard = Instant::now();
            }
            Some(message) = outbox.recv() => send(&mut lines, &message).await?,
            _ = pings.tick() => send(&mut lines, &ToAgent::Ping).await?,
            () = sleep_until(last_heard + MAX_SILENCE) => bail!("it has fallen silent"),
        }
    }
}

async fn send(lines: &mut Lines, message: &ToAgent) -> anyhow::Result<()> {
    Ok(timeout(MAX_SILENCE, lines.send(serde_json::to_string(message)?)).await.context("it has stopped reading")??)
}

async fn receive(lines: &mut Lines) -> anyhow::Result<FromAgent> {
    let line = lines.next().await.context("the connection was closed")??;
    // The parser's error would quote the message.
    serde_json::from_str(&line).ok().context("its message cannot be understood")
}
