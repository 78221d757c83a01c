//! Fake agents. They speak the protocol over mutual TLS, and report whichever role they are given.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use anyhow::{Context, Result};
use ashlar_api::keys::label;
use ashlar_planner::{Authority, Key, Kind};
use ashlar_protocol::{FromAgent, ProbeResult, Report, ToAgent, VERSION, pod};
use futures::{SinkExt, StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};
use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{
    codec::{Framed, LinesCodec},
    task::AbortOnDropHandle,
};

use super::{
    kubelet,
    server::{CONCURRENCY, NAMESPACE, Server},
};

/// The agents of a Cluster whose name has this prefix accept the connection, and never answer.
pub const SILENT: &str = "silent";
pub const FIRST_ROLE: &str = "follower";

struct FakeAgent {
    uid: String,
    /// `None` for a silent agent.
    acceptor: Option<TlsAcceptor>,
    role: watch::Receiver<&'static str>,
}

pub struct Agents {
    /// Sets the role that an agent reports, by the name of its pod.
    pub roles: HashMap<String, watch::Sender<&'static str>>,
    /// How many connections have received a `Hello` so far.
    pub connections_seen: watch::Receiver<usize>,
    _task: AbortOnDropHandle<()>,
}

impl Agents {
    /// Gives every existing pod an address, and serves an agent there.
    pub async fn start(server: &Server) -> Result<Self> {
        let key = ashlar_planner::authority::key("ashlar-system");
        let secret = Api::<Secret>::namespaced(server.0.clone(), &key.namespace).get(&key.name).await?;
        let authority =
            ashlar_planner::authority::from_secret(&secret).context("the operator's authority cannot be read")?;
        let mut agents = HashMap::new();
        let mut roles = HashMap::new();
        let mut addresses = Vec::new();
        let pods = server.api(Kind::Pod).list_metadata(&Default::default()).await?;
        for (pod, number) in pods.into_iter().zip(u32::from(Ipv4Addr::new(10, 128, 0, 1))..) {
            let name = pod.name_any();
            let address = Ipv4Addr::from(number);
            let (sender, role) = watch::channel(FIRST_ROLE);
            let set = pod.labels().get(label::SET).context("a pod has no set")?;
            let acceptor = (!name.starts_with(SILENT)).then(|| acceptor(&authority, set)).transpose()?;
            agents.insert(address.into(), Arc::new(FakeAgent { uid: pod.uid().unwrap_or_default(), acceptor, role }));
            addresses.push((name.clone(), kubelet::address(address)));
            roles.insert(name, sender);
        }
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, pod::AGENT_PORT)).await?;
        let (count, connections_seen) = watch::channel(0);
        let _task = AbortOnDropHandle::new(tokio::spawn(accept(listener, agents, count)));
        let assign = |(name, status): (String, _)| async move {
            server.set_status(&Key::new(Kind::Pod, NAMESPACE, &name), &status).await
        };
        stream::iter(addresses).map(assign).buffer_unordered(CONCURRENCY).try_collect::<()>().await?;
        Ok(Self { roles, connections_seen, _task })
    }
}

fn acceptor(authority: &Authority, set: &str) -> Result<TlsAcceptor> {
    let credential = authority.issue(&pod::agent_identity(NAMESPACE, set), [7; 32], jiff::Timestamp::now())?;
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.certificate().as_bytes())?)?;
    let chain = vec![CertificateDer::from_pem_slice(credential.certificate.as_bytes())?];
    let provider = CryptoProvider::get_default().context("no cryptography is chosen")?;
    let config = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?)
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(credential.key.as_bytes())?)?;
    Ok(Arc::new(config).into())
}

async fn accept(listener: TcpListener, agents: HashMap<IpAddr, Arc<FakeAgent>>, count: watch::Sender<usize>) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        if let Some(agent) = socket.local_addr().ok().and_then(|address| agents.get(&address.ip())) {
            connections.spawn(serve(agent.clone(), socket, count.clone()));
        }
    }
}

async fn serve(agent: Arc<FakeAgent>, mut socket: TcpStream, count: watch::Sender<usize>) -> Result<()> {
    let Some(acceptor) = &agent.acceptor else {
        return Ok(tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop)?);
    };
    socket.set_nodelay(true)?;
    let mut lines = Framed::new(acceptor.accept(socket).await?, LinesCodec::new());
    let mut role = agent.role.clone();
    let mut sequence = 0;
    let hello = FromAgent::Hello {
        version: VERSION,
        pod_uid: agent.uid.clone(),
        boot: "1".into(),
        capabilities: Default::default(),
    };
    lines.send(serde_json::to_string(&hello)?).await?;
    count.send_modify(|count| *count += 1);
    role.mark_changed();
    loop {
        let message = tokio::select! {
            line = lines.next() => match serde_json::from_str(&line.context("closed")??)? {
                ToAgent::Ping => FromAgent::Pong,
                _ => continue,
            },
            change = role.changed() => {
                change?;
                sequence += 1;
                let result = ProbeResult { succeeded: true, stdout: role.borrow().to_string(), stderr: String::new() };
                FromAgent::Report { sequence, report: Report { role: Some(result), ..Default::default() } }
            }
        };
        lines.send(serde_json::to_string(&message)?).await?;
    }
}
