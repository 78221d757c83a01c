//! `ashlar connect`.

mod engine;
mod session;

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use ashlar_api::topology::{RabbitmqCluster, server};
use ashlar_api::{ComponentDefinition, names};
use ashlar_client::api_error::explain;
use ashlar_client::connection::Connection;
use ashlar_client::screen::Screen;
use ashlar_client::status::{Component, PodGroup, Replica, Status};
use ashlar_client::why;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Container, Pod, Secret};
use kube::Api;
use tokio::net::{TcpListener, TcpStream};

use self::engine::Engine;
use crate::output::{Answer, print};
use crate::target::ClusterArgs;

const MAX_CONNECTIONS: usize = 512;

#[derive(clap::Args)]
pub struct Options {
    /// A component or sharding [default: the one with the primary]
    #[arg(long, value_name = "NAME")]
    component: Option<String>,
    /// A pod's name or number [default: the primary]
    #[arg(long)]
    pod: Option<String>,
    /// Forward the engine's port to this machine, and print a URL
    #[arg(long, conflicts_with = "command")]
    forward: bool,
    /// The local port for that [default: any free one]
    #[arg(long, requires = "forward")]
    port: Option<u16>,
    /// Put the password in the URL
    #[arg(long, conflicts_with = "command")]
    show_password: bool,
    #[command(flatten)]
    subject: ClusterArgs,
    /// A statement, or flags for the engine's client
    #[arg(last = true, help_heading = None)]
    command: Vec<String>,
}

/// What is needed to log in to the engine in one pod.
struct Login {
    engine: Engine,
    pod: String,
    container: Container,
    entrances: Vec<(&'static str, u16)>,
    user: String,
    password: String,
}

pub async fn run(options: Options) -> Result<Answer> {
    let connection = options.subject.scope.connect().await?;
    let login = options.login(&connection).await?;
    if options.forward || options.show_password || (options.command.is_empty() && !login.engine.has_prompt()) {
        return options.forward(&connection, &login).await.map(|()| Answer::new(String::new(), true));
    }
    let (script, arguments) = login.engine.command(&options.command);
    let code = session::run(&connection.api(), &login, script, arguments).await;
    Ok(Answer { text: String::new(), code: code.with_context(|| format!("cannot connect to the pod {}", login.pod))? })
}

impl Options {
    /// The pod to connect to. If the primary is missing, this fails and does not fall back to a replica.
    fn choose<'a>(&self, status: &'a Status) -> Result<(&'a Component, &'a PodGroup, &'a Replica)> {
        if let Some(name) = &self.pod {
            return status.pod(self.component.as_deref(), name);
        }
        let component = status.component(self.component.as_deref())?;
        let mut pods =
            component.groups.iter().flat_map(|group| group.pods.iter().map(move |pod| (component, group, pod)));
        let is_equal_peer = |pod: &Replica| pod.ready && component.pods().all(|other| other.role.is_empty());
        let found = pods.clone().find(|(.., pod)| pod.is_leader).or_else(|| pods.find(|(.., pod)| is_equal_peer(pod)));
        let no_primary = || {
            format!(
                "no pod of {} serves as its primary; --pod takes any other\n{}",
                component.name,
                why::text::describe(&status.why).trim_end()
            )
        };
        found.with_context(no_primary)
    }

    async fn login(&self, connection: &Connection) -> Result<Login> {
        let status = Status::read(connection, &self.subject.name).await?;
        let (component, group, replica) = self.choose(&status)?;
        anyhow::ensure!(!component.definition.is_empty(), "Ashlar has not reported on {} yet", status.why.object);
        let definitions = Api::<ComponentDefinition>::all(connection.client.clone());
        let definition = definitions.get(&component.definition).await.map_err(explain)?.spec;
        let pod = connection.api::<Pod>().get(&replica.name).await.map_err(explain)?;
        let container = pod.spec.and_then(|spec| spec.containers.into_iter().next()).context("the pod is empty")?;
        let accounts = &definition.system_accounts;
        let account = accounts.iter().find(|account| account.init_account).or(accounts.first());
        let mut secret = account.map(|account| names::account_secret(&group.name, &account.name));
        let mut tls_volume = definition.tls.as_ref().map(|tls| tls.volume_name.as_str());
        // The one account of a RabbitmqCluster's definition is the Erlang cookie.
        if component.definition.starts_with(server::DEFINITION) {
            let broker = connection.api::<RabbitmqCluster>().get_opt(&self.subject.name).await.map_err(explain)?;
            secret = broker.and_then(|broker| Some(broker.status?.binding?.name));
            tls_volume = Some(server::TLS_VOLUME);
        }
        let mut credentials = match secret {
            Some(name) => {
                let secret = connection.api::<Secret>().get(&name).await;
                secret.map_err(explain).context("cannot read the password")?.data.unwrap_or_default()
            }
            None => Default::default(),
        };
        let mut text = |key| String::from_utf8(credentials.remove(key).unwrap_or_default().0);
        let has_tls = container.volume_mounts.iter().flatten().any(|mount| Some(mount.name.as_str()) == tls_volume);
        let engine = Engine::of(&definition.service_kind);
        let entrances = engine.entrances(&container, has_tls);
        let user = text("username")?;
        let password = text("password")?;
        Ok(Login { engine, pod: replica.name.clone(), container, entrances, user, password })
    }

    async fn forward(&self, connection: &Connection, login: &Login) -> Result<()> {
        let mut listeners = Vec::new();
        let screen = Screen::new();
        for (index, &(scheme, remote)) in login.entrances.iter().enumerate() {
            let wanted = self.port.filter(|_| index == 0).unwrap_or(0);
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, wanted))
                .await
                .with_context(|| format!("cannot listen on port {wanted}"))?;
            let password = self.show_password.then_some(login.password.as_str());
            print(&(login.engine.url(scheme, &login.user, password, listener.local_addr()?.port()) + "\n"))?;
            listeners
                .push(stream::poll_fn(move |task| listener.poll_accept(task).map(|accepted| Some((accepted, remote)))));
        }
        anyhow::ensure!(!listeners.is_empty(), "the container {} names no port", login.container.name);
        let hint = if self.show_password { "" } else { " --show-password puts the password in the URL." };
        screen.notice(&format!("this forwards until you press Ctrl-C.{hint}"));
        let serve = async |(accepted, remote): (std::io::Result<(TcpStream, _)>, u16)| {
            if let Err(error) = async { self.relay(connection, accepted?.0, remote).await }.await {
                screen.notice(&format!("{error:#}"));
            }
        };
        stream::select_all(listeners).for_each_concurrent(MAX_CONNECTIONS, serve).await;
        Ok(())
    }

    /// Relays one connection. The pod is chosen anew each time, so new connections follow a failover.
    async fn relay(&self, connection: &Connection, mut socket: TcpStream, port: u16) -> Result<()> {
        let status = Status::read(connection, &self.subject.name).await?;
        let mut tunnel =
            connection.api::<Pod>().portforward(&self.choose(&status)?.2.name, &[port]).await.map_err(explain)?;
        let mut remote = tunnel.take_stream(port).context("the pod's port is not forwarded")?;
        socket.set_nodelay(true)?;
        // A client that resets its connection is not an error worth reporting.
        let _ = tokio::io::copy_bidirectional(&mut socket, &mut remote).await;
        tunnel.abort();
        Ok(())
    }
}
