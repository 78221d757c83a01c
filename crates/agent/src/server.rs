//! The agent's ports, and the tasks behind them.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context as _;
use ashlar_protocol::pod;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{
    Context, Driver, ROOT_VARIABLE,
    action::Runner,
    exporter::Exporter,
    health,
    link::{Caller, Link},
    peer, probe,
    session::Sessions,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The agent shares the engine's memory limit, so unauthenticated callers must not be able to make it grow.
const MAX_CONNECTIONS: usize = 256;

/// Opens the ports and starts the probes. They run until the returned tasks are dropped.
pub async fn listen(context: &Context, driver: Option<Arc<dyn Driver>>) -> anyhow::Result<JoinSet<()>> {
    let agent_port = bind(context, context.port(pod::env::AGENT_PORT, pod::AGENT_PORT)?).await?;
    let health_port = bind(context, context.port(pod::env::HEALTH_PORT, pod::HEALTH_PORT)?).await?;
    let runner = Runner::new(context.clone(), driver.clone());
    let sessions = Arc::new(Sessions::new(runner.clone()));
    let context = context.clone();

    let mut tasks = JoinSet::new();
    let metrics_port = context.port(pod::env::METRICS_PORT, 0)?;
    if let Some(exporter) = driver.filter(|_| metrics_port != 0).map(Exporter::new) {
        match bind(&context, metrics_port).await {
            Ok(listener) => {
                tasks.spawn(accept(listener, move |socket| exporter.clone().serve(socket)));
            }
            Err(error) => tracing::warn!("there are no metrics: {error:#}"),
        }
    }
    tasks.spawn(probe::run(runner.clone(), probe::Kind::Role));
    tasks.spawn(probe::run(runner.clone(), probe::Kind::Available));
    tasks.spawn(accept(health_port, move |socket| health::serve(context.clone(), socket)));
    tasks.spawn(accept(agent_port, move |socket| serve_connection(runner.clone(), sessions.clone(), socket)));
    Ok(tasks)
}

async fn bind(context: &Context, port: u16) -> anyhow::Result<TcpListener> {
    let address = match context.pod().ip.parse() {
        Ok(own) if context.container_environment().contains_key(ROOT_VARIABLE) => own,
        Ok(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    TcpListener::bind((address, port)).await.with_context(|| format!("cannot listen on port {port}"))
}

async fn accept<F: Future<Output = ()> + Send + 'static>(listener: TcpListener, serve: impl Fn(TcpStream) -> F) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((socket, _)) => {
                    connections.spawn(serve(socket));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

async fn serve_connection(runner: Runner, sessions: Arc<Sessions>, socket: TcpStream) {
    let Ok(Some(handshake)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake(&runner.context, socket)).await else {
        return;
    };
    match handshake {
        Ok((link, Caller::Operator)) => {
            let Err(error) = sessions.serve(link).await;
            tracing::info!("the operator is gone: {error:#}");
        }
        Ok((link, Caller::Peer)) => {
            if let Err(error) = peer::serve(&runner, link).await {
                tracing::info!("a peer's request broke off: {error:#}");
            }
        }
        Err(error) => tracing::warn!("refused a connection: {error:#}"),
    }
}

/// Returns `None` for a caller that sends nothing, as a TCP probe does.
async fn handshake(context: &Context, socket: TcpStream) -> Option<anyhow::Result<(Link, Caller)>> {
    socket.peek(&mut [0]).await.ok().filter(|&length| length > 0)?;
    Some(Link::accept(context, socket).await)
}
