//! A connection that speaks the clone plugin's commands. The client library gives no access to raw packets.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use ashlar_agent::cryptography;
use mysql_common::scramble::{scramble_native, scramble_sha256};
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::super::session::{ADDRESS, PORT, USER};

/// Protocol 4.1, TLS, a length before the password's proof, and authentication plugins.
const CAPABILITIES: u32 = 0x200 | 0x800 | 0x8000 | 0x8_0000;
const UTF8MB4: u8 = 255;
const MAX_PACKET_BYTES: usize = 0xff_ffff;
const DEFAULT_PLUGIN: &[u8] = b"caching_sha2_password";
const COM_QUERY: u8 = 3;
const COM_CLONE: u8 = 32;
const OK: u8 = 0;
const AUTH_SWITCH: u8 = 0xfe;
const ERROR: u8 = 0xff;
const COMPLETE: u8 = 99;
const ERROR_FOLLOWS: u8 = 100;
/// The worker reads nothing while it waits for the store, and the agent decides when that has lasted too long.
const SETUP: &[u8] = b"SET net_write_timeout = 3600, net_read_timeout = 3600, wait_timeout = 3600";

#[derive(Debug, thiserror::Error)]
#[error("error {code}: {message}")]
pub struct ServerError {
    pub code: u16,
    message: String,
}

pub struct Connection {
    pub id: u32,
    packets: Packets<TlsStream<TcpStream>>,
}

struct Packets<S> {
    stream: S,
    sequence: u8,
    last: Vec<u8>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Packets<S> {
    async fn read(&mut self) -> Result<&[u8]> {
        self.last.clear();
        loop {
            let [low, middle, high, sequence] =
                self.stream.read_u32().await.context("the server has hung up")?.to_be_bytes();
            let length = u32::from_le_bytes([low, middle, high, 0]) as usize;
            self.sequence = sequence.wrapping_add(1);
            let end = self.last.len() + length;
            self.last.reserve(length);
            while self.last.len() < end {
                let mut rest = (&mut self.stream).take((end - self.last.len()) as u64);
                ensure!(rest.read_buf(&mut self.last).await? > 0, "the server has hung up");
            }
            if length < MAX_PACKET_BYTES {
                break;
            }
        }
        if let [ERROR, low, high, rest @ ..] = &self.last[..] {
            let message = rest.strip_prefix(b"#").and_then(|rest| rest.get(5..)).unwrap_or(rest);
            bail!(ServerError {
                code: u16::from_le_bytes([*low, *high]),
                message: String::from_utf8_lossy(message).into()
            });
        }
        Ok(&self.last)
    }

    async fn write(&mut self, payload: &[u8]) -> Result<()> {
        let [low, middle, high, _] = (payload.len() as u32).to_le_bytes();
        self.stream.write_all(&[&[low, middle, high, self.sequence], payload].concat()).await?;
        self.sequence = self.sequence.wrapping_add(1);
        Ok(self.stream.flush().await?)
    }
}

/// The connection's ID and the nonce, from the server's greeting.
fn parse_greeting(greeting: &[u8]) -> Option<(u32, Vec<u8>)> {
    let rest = &greeting[greeting.iter().position(|byte| *byte == 0)? + 1..];
    Some((u32::from_le_bytes(*rest.first_chunk()?), [rest.get(4..12)?, rest.get(31..43)?].concat()))
}

/// The answer to an authentication plugin's challenge.
fn prove(plugin: &[u8], nonce: &[u8], password: &str) -> Vec<u8> {
    match plugin {
        DEFAULT_PLUGIN => scramble_sha256(nonce, password.as_bytes()).map(Vec::from).unwrap_or_default(),
        b"mysql_native_password" => scramble_native(nonce, password.as_bytes()).map(Vec::from).unwrap_or_default(),
        _ => [password.as_bytes(), &[0]].concat(),
    }
}

impl Connection {
    /// Logs in as the agent, and hands the connection to the clone plugin.
    pub async fn open(password: &str) -> Result<Self> {
        let stream = TcpStream::connect((ADDRESS, PORT)).await?;
        stream.set_nodelay(true)?;
        let mut plain = Packets { stream, sequence: 0, last: Vec::new() };
        let (id, nonce) = parse_greeting(plain.read().await?).context("the server's greeting is not understood")?;
        let start = [&CAPABILITIES.to_le_bytes()[..], &(1_u32 << 30).to_le_bytes(), &[UTF8MB4], &[0; 23]].concat();
        plain.write(&start).await?;
        let config = ClientConfig::builder_with_provider(cryptography().into())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Loopback))
            .with_no_client_auth();
        let stream = TlsConnector::from(Arc::new(config)).connect(ServerName::try_from(ADDRESS)?, plain.stream).await?;
        let mut packets = Packets { stream, sequence: plain.sequence, last: plain.last };
        let proof = prove(DEFAULT_PLUGIN, &nonce, password);
        packets
            .write(&[&start, USER.as_bytes(), &[0, proof.len() as u8], &proof, DEFAULT_PLUGIN, &[0]].concat())
            .await?;
        loop {
            let answer = match packets.read().await? {
                [OK, ..] => break,
                // The server's cache knew the password.
                [1, 3] => continue,
                [1, 4] => [password.as_bytes(), &[0]].concat(),
                [AUTH_SWITCH, request @ ..] => {
                    let mut parts = request.splitn(2, |byte| *byte == 0);
                    let plugin = parts.next().unwrap_or_default();
                    prove(plugin, parts.next().and_then(|nonce| nonce.get(..20)).unwrap_or_default(), password)
                }
                _ => bail!("the server's way of logging in is not understood"),
            };
            packets.write(&answer).await?;
        }
        let mut connection = Self { id, packets };
        for (command, payload) in [(COM_QUERY, SETUP), (COM_CLONE, &[][..])] {
            connection.send(command, payload).await?;
            connection.packets.read().await?;
        }
        Ok(connection)
    }

    pub async fn send(&mut self, command: u8, payload: &[u8]) -> Result<()> {
        self.packets.sequence = 0;
        self.packets.write(&[&[command], payload].concat()).await
    }

    /// The next response to the last command, or None once the command has succeeded.
    pub async fn response(&mut self) -> Result<Option<&[u8]>> {
        match self.packets.read().await? {
            [COMPLETE] => Ok(None),
            [ERROR_FOLLOWS] => self.packets.read().await.and_then(|_| bail!("the clone has failed")),
            _ => Ok(Some(&self.packets.last)),
        }
    }

    /// Waits for the last command to succeed.
    pub async fn finish(&mut self) -> Result<()> {
        while self.response().await?.is_some() {}
        Ok(())
    }
}

/// The user may demand TLS. On loopback there is nothing for a certificate to prove.
#[derive(Debug)]
struct Loopback;

impl ServerCertVerifier for Loopback {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        cryptography().signature_verification_algorithms.supported_schemes()
    }
}
