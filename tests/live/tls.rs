//! A client that verifies, for the engines' own tests.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Test, eventually};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

/// Succeeds only if the server's certificate is signed by `authorities` and valid for `name`.
pub async fn connect(address: (&str, u16), name: &str, authorities: &str) -> Result<TlsStream<TcpStream>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authorities.as_bytes()).flatten());
    let provider = rustls::crypto::CryptoProvider::get_default().context("no cryptography is installed")?;
    let config = rustls::ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let connector = TlsConnector::from(Arc::new(config.with_root_certificates(roots).with_no_client_auth()));
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    Ok(connector.connect(name.to_owned().try_into()?, socket).await?)
}

/// Waits until each pod of a Component shows, under its own name, the certificate that is in the Secret.
pub async fn wait_shown(t: &Test, component: &str, port: u16) -> Result<String> {
    let secret = format!("{component}-tls-certs");
    eventually(&format!("{component} to show its certificate"), 240, async || {
        let authorities = t.secret(&secret, "ca.crt").await?;
        let stored = t.secret(&secret, "tls.crt").await?;
        let pods = t.list("Pod", &format!("workloads.kubeblocks.io/instance={component}")).await?;
        ensure!(!pods.is_empty(), "it has no pods");
        for pod in pods.iter().map(ashlar_e2e::name) {
            let host = t.host(&format!("{pod}.{component}-headless"));
            let stream = connect((&host, port), &host, &authorities).await?;
            let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).context("no certificate")?;
            ensure!(*shown == CertificateDer::from_pem_slice(stored.as_bytes())?, "{pod} shows another");
        }
        Ok(stored)
    })
    .await
}

/// A shorter life makes the certificates of a Cluster due at once. Returns when each component shows its new one.
pub async fn renew(t: &Test, cluster: &str, components: &[(&str, u16)]) -> Result<()> {
    let mut before = Vec::new();
    for (component, port) in components {
        before.push(wait_shown(t, component, *port).await?);
    }
    t.patch("Cluster", cluster, json!({"metadata": {"annotations": {"ashlar.dev/certificate-lifetime": "30d"}}}))
        .await?;
    for ((component, port), old) in components.iter().zip(before) {
        eventually("a new certificate", 300, async || {
            ensure!(wait_shown(t, component, *port).await? != old, "it is the old one");
            Ok(())
        })
        .await?;
    }
    Ok(())
}
