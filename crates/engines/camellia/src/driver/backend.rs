//! Discovers what kind of Redis the serviceRef points to, and the route that Camellia needs for it.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context as _, bail, ensure};
use ashlar_agent::Context;
use redis::{AsyncConnectionConfig, Client, InfoDict, aio::MultiplexedConnection};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);
const STANDARD_PORT: &str = "6379";

#[derive(Clone, PartialEq)]
pub struct Login {
    pub user: String,
    pub password: String,
}

/// Where the proxy sends commands. It holds a password, so it has no `Debug`.
#[derive(Clone, PartialEq)]
pub struct Route {
    is_cluster: bool,
    login: Login,
    /// `host:port`, or for a cluster several, joined by commas.
    pub addresses: String,
}

impl Route {
    /// Camellia splits the login at its first colon and decodes nothing, so the URL always names the user.
    pub fn url(&self) -> String {
        let scheme = if self.is_cluster { "redis-cluster" } else { "redis" };
        format!("{scheme}://{}:{}@{}", self.login.user, self.login.password, self.addresses)
    }
}

pub async fn connect(address: &str) -> anyhow::Result<MultiplexedConnection> {
    let (host, port) = address
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host, port.parse().ok()?)))
        .context("it is not HOST:PORT")?;
    let limits = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(RESPONSE_TIMEOUT))
        .set_response_timeout(Some(RESPONSE_TIMEOUT));
    Ok(Client::open((host, port))?.get_multiplexed_async_connection_with_config(&limits).await?)
}

/// Finds the route from the first seed address that works. `logins` are tried in order on each server, because
/// Sentinels have their own password.
pub async fn discover(context: &Context, logins: &[Login]) -> anyhow::Result<Route> {
    let seeds = seeds(context);
    let mut result = Err(anyhow::anyhow!("the serviceRef named redis gives no address"));
    for seed in &seeds {
        result = route_from(context, seed, &seeds, logins).await.with_context(|| format!("Redis at {seed}"));
        if result.is_ok() {
            break;
        }
    }
    result
}

fn seeds(context: &Context) -> Vec<String> {
    let given = |name| context.var(name).filter(|value| !value.is_empty());
    let port = given("BACKEND_PORT").unwrap_or(STANDARD_PORT.into());
    let listed = given("BACKEND_ENDPOINT").or(given("BACKEND_HOST")).unwrap_or_default();
    let with_port = |seed: &str| if seed.contains(':') { seed.to_owned() } else { format!("{seed}:{port}") };
    listed
        .split(',')
        .map(|seed| seed.trim().trim_start_matches("redis://"))
        .filter(|seed| !seed.is_empty())
        .map(with_port)
        .collect()
}

async fn route_from(context: &Context, seed: &str, seeds: &[String], logins: &[Login]) -> anyhow::Result<Route> {
    let (mut connection, login, info) = log_in(seed, logins).await?;
    let field = |name| info.get::<String>(name).unwrap_or_default();
    let primary = match &*info.get::<String>("redis_mode").unwrap_or(field("server_mode")) {
        "cluster" => {
            let state: InfoDict = redis::cmd("CLUSTER").arg("INFO").query_async(&mut connection).await?;
            ensure!(state.get("cluster_slots_ok") == Some(16384), "its cluster does not serve all slots");
            return Ok(Route { is_cluster: true, login, addresses: seeds.join(",") });
        }
        // Camellia supports Sentinel itself, but some releases cannot log in to one that requires a password.
        "sentinel" => watched_primary(context, &mut connection).await?,
        _ if field("role") == "master" => return Ok(Route { is_cluster: false, login, addresses: seed.into() }),
        _ => format!("{}:{}", field("master_host"), field("master_port")),
    };
    let (_, login, info) = log_in(&primary, logins).await.context("the primary that it names")?;
    ensure!(info.get::<String>("role").as_deref() == Some("master"), "the primary that it names has stepped down");
    Ok(Route { is_cluster: false, login, addresses: primary })
}

async fn log_in(address: &str, logins: &[Login]) -> anyhow::Result<(MultiplexedConnection, Login, InfoDict)> {
    let mut connection = connect(address).await.context("it cannot be reached")?;
    for login in logins {
        match redis::cmd("AUTH").arg(&login.user).arg(&login.password).exec_async(&mut connection).await {
            Ok(()) => {
                let info = redis::cmd("INFO").query_async(&mut connection).await?;
                return Ok((connection, login.clone(), info));
            }
            Err(error) if error.is_io_error() => return Err(error).context("it does not answer"),
            Err(_) => {}
        }
    }
    bail!("it refuses the password")
}

async fn watched_primary(context: &Context, sentinel: &mut MultiplexedConnection) -> anyhow::Result<String> {
    let mut watched: Vec<BTreeMap<String, String>> =
        redis::cmd("SENTINEL").arg("MASTERS").query_async(sentinel).await?;
    let wanted = context.var("CUSTOM_SENTINEL_MASTER_NAME").filter(|name| !name.is_empty());
    watched.retain(|primary| wanted.is_none() || primary.get("name") == wanted.as_ref());
    match watched.as_slice() {
        [] => bail!("its Sentinel watches no such primary"),
        [primary] => primary
            .get("ip")
            .zip(primary.get("port"))
            .map(|(ip, port)| format!("{ip}:{port}"))
            .context("its primary has no address"),
        _ => bail!("its Sentinel watches several primaries; name one in the variable CUSTOM_SENTINEL_MASTER_NAME"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_gives_its_addresses_in_any_usual_form() {
        for (vars, expected) in [
            (&[("BACKEND_ENDPOINT", "a:1, b:2"), ("BACKEND_HOST", "a,b")][..], "a:1 b:2"),
            (&[("BACKEND_ENDPOINT", "redis://a:1")], "a:1"),
            (&[("BACKEND_ENDPOINT", ""), ("BACKEND_HOST", "a"), ("BACKEND_PORT", "7")], "a:7"),
            (&[("BACKEND_HOST", "a")], "a:6379"),
            (&[], ""),
        ] {
            let context =
                Context::new(vars.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect());
            assert_eq!(seeds(&context).join(" "), expected);
        }
    }
}
