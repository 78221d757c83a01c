//! Connections to the operator and to peers: lines of JSON over mutual TLS.

use std::sync::Arc;

use anyhow::Context as _;
use ashlar_protocol::{MAX_MESSAGE_BYTES, Rejection, peer::Reply, pod};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::verify_server_name,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpStream, ToSocketAddrs},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Context, context::cryptography};

/// By itself rustls reads 4 KiB and writes 64 KiB in a system call, which would limit the speed of a backup.
const BUFFER_BYTES: usize = 512 << 10;

/// Who is at the other end, by the name in its certificate.
#[derive(Clone, Copy)]
pub enum Caller {
    Operator,
    Peer,
}

/// The byte stream under a [`Link`].
pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static> Transport for T {}

pub struct Link {
    pub stream: BufReader<Box<dyn Transport>>,
    partial_line: Vec<u8>,
}

impl Link {
    /// Completes the handshake with a caller, which must be the operator or an agent of this Component.
    pub async fn accept(context: &Context, socket: TcpStream) -> anyhow::Result<(Self, Caller)> {
        let Certificates { roots, chain, key } = Certificates::read(context)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, cryptography().into()).build()?;
        let mut config = ServerConfig::builder_with_provider(cryptography().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)?;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;

        socket.set_nodelay(true)?;
        let mut stream = TlsAcceptor::from(Arc::new(config)).accept(socket).await?;
        stream.get_mut().1.set_buffer_limit(Some(BUFFER_BYTES));
        let presented = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).context("no certificate")?;
        let presented = ParsedCertificate::try_from(presented)?;
        let caller = if verify_server_name(&presented, &ServerName::try_from(pod::OPERATOR_IDENTITY)?).is_ok() {
            Caller::Operator
        } else {
            verify_server_name(&presented, &identity(context)?).context("neither the operator nor a peer")?;
            Caller::Peer
        };
        Ok((Self::new(stream), caller))
    }

    /// Dials another agent of this Component.
    pub async fn connect(context: &Context, address: impl ToSocketAddrs) -> anyhow::Result<Self> {
        let Certificates { roots, chain, key } = Certificates::read(context)?;
        let config = ClientConfig::builder_with_provider(cryptography().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let socket = BufReader::with_capacity(BUFFER_BYTES, socket);
        Ok(Self::new(TlsConnector::from(Arc::new(config)).connect(identity(context)?, socket).await?))
    }

    fn new(stream: impl Transport) -> Self {
        Self { stream: BufReader::new(Box::new(stream)), partial_line: Vec::new() }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> anyhow::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.stream.write_all(&line).await?;
        Ok(self.stream.flush().await?)
    }

    /// Reads one line. This is cancel safe: the next call continues a line that was partly read.
    pub async fn next_line(&mut self) -> anyhow::Result<Vec<u8>> {
        let room = (MAX_MESSAGE_BYTES + 1).saturating_sub(self.partial_line.len());
        (&mut self.stream).take(room as u64).read_until(b'\n', &mut self.partial_line).await?;
        let line = std::mem::take(&mut self.partial_line);
        match line.last() {
            Some(b'\n') => Ok(line),
            _ if line.len() > MAX_MESSAGE_BYTES => anyhow::bail!("a message is longer than {MAX_MESSAGE_BYTES} bytes"),
            _ => anyhow::bail!("the connection was closed"),
        }
    }

    /// Reads the line that ends a request to a peer. A failure on the other side becomes an error.
    pub async fn receive_reply(&mut self) -> anyhow::Result<Value> {
        match self.receive().await? {
            Reply::Done(answer) => Ok(answer),
            Reply::Failed(cause) => anyhow::bail!(cause),
        }
    }

    pub async fn receive<M: DeserializeOwned>(&mut self) -> anyhow::Result<M> {
        let line = self.next_line().await?;
        // The parser's error would quote the message, which may hold a secret.
        serde_json::from_slice(&line).ok().with_context(|| format!("cannot understand {}", Rejection::of(&line)))
    }
}

#[cfg(test)]
impl Link {
    /// The two ends of an in-memory connection.
    pub fn pair() -> (Self, Self) {
        let (one, other) = tokio::io::duplex(64 << 10);
        (Self::new(one), Self::new(other))
    }

    pub async fn send_line(&mut self, line: &str) {
        self.stream.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }
}

fn identity(context: &Context) -> anyhow::Result<ServerName<'static>> {
    let name = context.container_environment().get(pod::env::IDENTITY);
    Ok(name.with_context(|| format!("{} is not set", pod::env::IDENTITY))?.clone().try_into()?)
}

/// The agent's certificate and authority. They are read for each connection, so that renewal needs no restart.
struct Certificates {
    roots: Arc<RootCertStore>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Certificates {
    fn read(context: &Context) -> anyhow::Result<Self> {
        let folder = context.path(pod::TLS_DIR);
        let read_all = |name: &str| {
            let certificates = CertificateDer::pem_file_iter(folder.join(name));
            certificates.and_then(Iterator::collect::<Result<Vec<_>, _>>).with_context(|| format!("cannot read {name}"))
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(read_all("ca.crt")?);
        let key = PrivateKeyDer::from_pem_file(folder.join("tls.key")).context("cannot read tls.key")?;
        Ok(Self { roots: Arc::new(roots), chain: read_all("tls.crt")?, key })
    }
}
