//! The certificate that a pod has while its Component has `tls: true`.

use std::{path::PathBuf, sync::Arc};

use anyhow::Context as _;
use ashlar_agent::Context;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::Shared;

/// Where the certificate is mounted.
pub const TLS_FOLDER: &str = "/etc/pki/tls";

/// The paths of the mounted files.
#[derive(Clone)]
pub struct Certificates {
    pub authorities: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Certificates {
    /// Looks at the mount, which is fixed for the pod's life. A var would change before the pod is replaced.
    pub fn find(context: &Context) -> Option<Self> {
        Self::find_named(context, ["ca.crt", "tls.crt", "tls.key"])
    }

    /// The same, with the file names of the authorities, the certificate and the key.
    pub fn find_named(context: &Context, names: [&str; 3]) -> Option<Self> {
        let [authorities, certificate, key] = names.map(|name| context.path(TLS_FOLDER).join(name));
        key.exists().then_some(Self { authorities, certificate, key })
    }

    /// Changes when the kubelet brings new files.
    fn fingerprint(&self) -> anyhow::Result<Vec<u8>> {
        Ok([std::fs::read(&self.authorities)?, std::fs::read(&self.certificate)?].concat())
    }

    /// Starts TLS on a socket. Replicas know each other by addresses, which no certificate names, so only the signature
    /// is checked. This pod's own server is not checked at all: its certificate may have expired, and the driver must
    /// still be able to make it load the next one.
    pub async fn connect(&self, socket: TcpStream, is_own: bool) -> anyhow::Result<TlsStream<TcpStream>> {
        let authorities: Vec<_> = CertificateDer::pem_file_iter(&self.authorities)?.flatten().collect();
        let provider = CryptoProvider::get_default().context("no cryptography is installed")?.clone();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let verifier = Arc::new(AnyName { authorities: (!is_own).then_some(authorities), algorithms });
        let config = builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
        let name = ServerName::from(socket.peer_addr()?.ip());
        TlsConnector::from(Arc::new(config)).connect(name, socket).await.context("no TLS connection comes about")
    }
}

/// Remembers which certificate the engine has loaded, so that a renewed one is loaded once.
#[derive(Default)]
pub struct CertificateWatch {
    loaded: Shared<Vec<u8>>,
}

impl CertificateWatch {
    /// Records that the engine reads the present files, as it does at its start.
    pub fn mark_loaded(&self, files: &Certificates) -> anyhow::Result<()> {
        self.loaded.set(files.fingerprint()?);
        Ok(())
    }

    /// Runs `reload` if the files differ from those last loaded. After a failure, the next call tries again.
    pub async fn reload_if_changed(
        &self,
        files: Option<&Certificates>,
        reload: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        let Some(files) = files else { return Ok(()) };
        let fingerprint = files.fingerprint()?;
        if self.loaded.with(|loaded| *loaded != fingerprint) {
            reload.await?;
            self.loaded.set(fingerprint);
        }
        Ok(())
    }
}

/// Accepts a certificate for any name. Without authorities, it accepts any certificate.
#[derive(Debug)]
struct AnyName {
    authorities: Option<Vec<CertificateDer<'static>>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // A certificate that is its own authority has no chain to follow.
        if let Some(authorities) = self.authorities.as_ref().filter(|authorities| !authorities.contains(leaf)) {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(authorities.iter().cloned());
            let leaf = ParsedCertificate::try_from(leaf)?;
            verify_server_cert_signed_by_trust_anchor(&leaf, &roots, intermediates, now, self.algorithms.all)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
