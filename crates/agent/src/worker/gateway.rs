//! A BackupRepo's gateway, through which the workers of other namespaces reach its store.

use std::{
    convert::Infallible,
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result};
use ashlar_protocol::{
    backup::{FILES_DIR, SETTINGS_FILE},
    gateway::{KEY_FILE, PORT},
};
use ashlar_repository::{Gateway, datasafed};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{net::TcpListener, task::JoinSet, time::timeout};
use tokio_rustls::TlsAcceptor;

use crate::{Context, context::cryptography};

/// Each archive worker keeps a connection open.
const MAX_CONNECTIONS: usize = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

fn acceptor(folder: &Path) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(folder.join("tls.crt"))?.collect::<Result<_, _>>()?;
    let config = ServerConfig::builder_with_provider(cryptography().into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(folder.join("tls.key"))?)?;
    Ok(Arc::new(config).into())
}

pub async fn serve(context: &Context) -> Result<Infallible> {
    let folder = Path::new(FILES_DIR);
    let own = context.clone();
    let report = move |fault: &str| {
        let fault = own.sanitize(fault);
        tracing::warn!("the store has failed: {fault}");
        fault
    };
    let (location, _) = datasafed::settings(&folder.join(SETTINGS_FILE))?.location()?;
    let key = fs::read(folder.join(KEY_FILE)).with_context(|| format!("cannot read {KEY_FILE}"))?;
    let gateway = Arc::new(Gateway::new(&location, key, report)?);
    let acceptor = acceptor(folder).context("cannot use the gateway's certificate")?;
    let address: IpAddr = match context.pod().ip.parse() {
        Ok(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    let listener = TcpListener::bind((address, PORT)).await.with_context(|| format!("cannot listen on port {PORT}"))?;
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((socket, _)) => {
                    let _ = socket.set_nodelay(true);
                    let gateway = gateway.clone();
                    let handshake = acceptor.accept(socket);
                    connections.spawn(async move {
                        if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, handshake).await {
                            gateway.serve(stream).await;
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}
