//! `ashlar connect`.

mod engine;
mod session;

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use ashlar_api::{ComponentDefinition, names};
use ashlar_client::api_error::explain;
use ashlar_client::connection::Connection;
use ashlar_client::screen::Screen;
use ashlar_client::status::{Group, Instance, Member, Status};
use ashlar_client::why;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Container, Pod, Secret};
use kube::Api;
use tokio::net::{TcpListener, TcpStream};

use self::engine::Engine;
use crate::output::{Answer, print};
use crate::target::Subject;

const MAX_CONNECTIONS: usize = 512;

#[derive(clap::Args)]
pub struct Options {
    /// A component or sharding [default: the one with the primary]
    #[arg(long, value_name = "NAME")]
    component: Option<String>,
    /// A pod's name or number [default: the primary]
    #[arg(long)]
    pod: Option<String>,
    /// Bring its port to this machine, and print a URL
    #[arg(long, conflicts_with = "command")]
    forward: bool,
    /// The local port for that [default: any free one]
    #[arg(long, requires = "forward")]
    port: Option<u16>,
    /// Put the password in the URL
    #[arg(long, conflicts_with = "command")]
    show_password: bool,
    #[command(flatten)]
    subject: Subject,
    /// A statement, or flags for the engine's client
    #[arg(last = true, help_heading = None)]
    command: Vec<String>,
}

/// A way into one pod.
struct Door {
    engine: Engine,
    pod: String,
    container: Container,
    entrances: Vec<(&'static str, u16)>,
    user: String,
    password: String,
}

pub async fn run(options: Options) -> Result<Answer> {
    let connection = options.subject.place.connect().await?;
    let door = options.door(&connection).await?;
    if options.forward || options.show_password || (options.command.is_empty() && !door.engine.has_prompt()) {
        return options.forward(&connection, &door).await.map(|()| Answer::new(String::new(), true));
    }
    let (script, arguments) = door.engine.command(&options.command);
    let code = session::run(&connection.api(), &door, script, arguments).await;
    Ok(Answer { text: String::new(), code: code.with_context(|| format!("cannot connect to the pod {}", door.pod))? })
}

impl Options {
    /// A replica is never taken for a primary that is missing.
    fn choose<'a>(&self, status: &'a Status) -> Result<(&'a Member, &'a Group, &'a Instance)> {
        if let Some(name) = &self.pod {
            return status.pod(self.component.as_deref(), name);
        }
        let member = status.member(self.component.as_deref())?;
        let mut pods =
            member.components.iter().flat_map(|group| group.pods.iter().map(move |pod| (member, group, pod)));
        let is_alike = |pod: &Instance| pod.ready && member.pods().all(|other| other.role.is_empty());
        let found = pods.clone().find(|(.., pod)| pod.is_leader).or_else(|| pods.find(|(.., pod)| is_alike(pod)));
        let lack = || {
            format!(
                "no pod of {} serves as its primary; --pod takes any other\n{}",
                member.name,
                why::text::describe(&status.why).trim_end()
            )
        };
        found.with_context(lack)
    }

    async fn door(&self, connection: &Connection) -> Result<Door> {
        let status = Status::read(connection, &self.subject.name).await?;
        let (member, group, instance) = self.choose(&status)?;
        anyhow::ensure!(!member.definition.is_empty(), "Ashlar has not reported on {} yet", status.why.object);
        let definitions = Api::<ComponentDefinition>::all(connection.client.clone());
        let definition = definitions.get(&member.definition).await.map_err(explain)?.spec;
        let pod = connection.api::<Pod>().get(&instance.name).await.map_err(explain)?;
        let container = pod.spec.and_then(|spec| spec.containers.into_iter().next()).context("the pod is empty")?;
        let accounts = &definition.system_accounts;
        let mut login = match accounts.iter().find(|account| account.init_account).or(accounts.first()) {
            Some(account) => {
                let secret = connection.api::<Secret>().get(&names::account_secret(&group.name, &account.name)).await;
                secret.map_err(explain).context("cannot read the password")?.data.unwrap_or_default()
            }
            None => Default::default(),
        };
        let mut text = |key| String::from_utf8(login.remove(key).unwrap_or_default().0);
        let has_tls = definition
            .tls
            .iter()
            .any(|tls| container.volume_mounts.iter().flatten().any(|it| it.name == tls.volume_name));
        let engine = Engine::of(&definition.service_kind);
        let entrances = engine.entrances(&container, has_tls);
        let user = text("username")?;
        let password = text("password")?;
        Ok(Door { engine, pod: instance.name.clone(), container, entrances, user, password })
    }

    async fn forward(&self, connection: &Connection, door: &Door) -> Result<()> {
        let mut arrivals = Vec::new();
        let screen = Screen::new();
        for (index, &(scheme, remote)) in door.entrances.iter().enumerate() {
            let wanted = self.port.filter(|_| index == 0).unwrap_or(0);
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, wanted))
                .await
                .with_context(|| format!("cannot listen on port {wanted}"))?;
            let password = self.show_password.then_some(door.password.as_str());
            print(&(door.engine.url(scheme, &door.user, password, listener.local_addr()?.port()) + "\n"))?;
            arrivals.push(stream::poll_fn(move |task| listener.poll_accept(task).map(|it| Some((it, remote)))));
        }
        anyhow::ensure!(!arrivals.is_empty(), "the container {} names no port", door.container.name);
        let hint = if self.show_password { "" } else { " --show-password puts the password in the URL." };
        screen.notice(&format!("this forwards until you press Ctrl-C.{hint}"));
        let serve = async |(accepted, remote): (std::io::Result<(TcpStream, _)>, u16)| {
            if let Err(error) = async { self.relay(connection, accepted?.0, remote).await }.await {
                screen.notice(&format!("{error:#}"));
            }
        };
        stream::select_all(arrivals).for_each_concurrent(MAX_CONNECTIONS, serve).await;
        Ok(())
    }

    /// Each connection goes to the primary of its time.
    async fn relay(&self, connection: &Connection, mut socket: TcpStream, port: u16) -> Result<()> {
        let status = Status::read(connection, &self.subject.name).await?;
        let mut tunnel =
            connection.api::<Pod>().portforward(&self.choose(&status)?.2.name, &[port]).await.map_err(explain)?;
        let mut remote = tunnel.take_stream(port).context("the pod's port is not forwarded")?;
        socket.set_nodelay(true)?;
        // Clients end their connections in any way.
        let _ = tokio::io::copy_bidirectional(&mut socket, &mut remote).await;
        tunnel.abort();
        Ok(())
    }
}
