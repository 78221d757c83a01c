//! The address that a server announces to peers and clients: its pod's, or that of the pod's own Service.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::Context as _;
use ashlar_agent::Context;
use tokio::{net::TcpStream, time::timeout};

use super::list;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ports {
    pub client: u16,
    /// The cluster bus port, which only Redis Cluster uses.
    pub bus: u16,
}

/// The host and ports at which others should reach this pod's server.
#[derive(Clone, Debug, PartialEq)]
pub struct Advertised {
    host: String,
    pub ports: Ports,
    /// The pod's load balancer has no address yet, so the pod's own address is announced.
    pub pending: bool,
}

impl Advertised {
    /// Reads the address from the pod's vars. `listening` are the pod's ports, and `standard` those of its Services.
    pub fn desired(context: &Context, listening: Ports, standard: Ports) -> Self {
        let pod = context.pod();
        let mut pending = false;
        for service in ["LB_ADVERTISED", "ADVERTISED"] {
            let own = |what: &str| entry_of(context, &format!("{service}_{what}"));
            let port = |what: &str| own(what).and_then(|port| port.parse().ok());
            match (context.var(&format!("{service}_TYPE")).as_deref(), own("HOSTS"), port("PORTS")) {
                (Some("LoadBalancer"), Some(host), _) => return Self { host, ports: standard, pending: false },
                (Some("LoadBalancer"), None, _) => pending = true,
                (Some("NodePort"), _, Some(client)) => {
                    let ports = Ports { client, bus: port("BUS_PORTS").unwrap_or(listening.bus) };
                    return Self { host: pod.host_ip.clone(), ports, pending };
                }
                _ => {}
            }
        }
        Self { host: pod.ip.clone(), ports: listening, pending }
    }

    /// Resolves the host, because some load balancers have only a name and Redis needs an IP address.
    pub async fn resolve(&self) -> anyhow::Result<SocketAddr> {
        let found = tokio::net::lookup_host((self.host.as_str(), self.ports.client)).await;
        found.ok().and_then(Iterator::min).with_context(|| format!("cannot resolve {:?}", self.host))
    }
}

/// Resolves a name. The result is empty if the lookup fails or times out.
pub async fn addresses_of(host: &str) -> Vec<IpAddr> {
    let found = timeout(RESPONSE_TIMEOUT, tokio::net::lookup_host((host, 0))).await;
    found.into_iter().flatten().flatten().map(|address| address.ip()).collect()
}

/// Whether a pod has this address, even if its container is not running. DNS cannot tell, because it still lists
/// the pods of a lost node.
pub async fn is_in_use(ip: IpAddr, port: u16) -> bool {
    let attempt = timeout(RESPONSE_TIMEOUT, TcpStream::connect((ip, port))).await;
    attempt.is_ok_and(|result| result.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused))
}

/// This pod's value in a list of `service:value`. The Service of pod `F-0` is named `F-…advertised-0`.
fn entry_of(context: &Context, variable: &str) -> Option<String> {
    let pod = context.pod();
    let suffix = pod.name.strip_prefix(component_of(&pod.fqdn)?)?;
    let ending = format!("advertised{suffix}");
    list(context, variable).iter().find_map(|entry| {
        let (service, value) = entry.split_once(':')?;
        service.ends_with(&ending).then(|| value.to_owned())
    })
}

/// The full name of the Component, read from `POD.COMPONENT-headless.…`.
pub fn component_of(fqdn: &str) -> Option<&str> {
    fqdn.split('.').nth(1)?.strip_suffix("-headless")
}

#[cfg(test)]
mod tests {
    use ashlar_protocol::pod::env;

    use super::*;

    fn desired(vars: &[(&str, &str)]) -> (String, u16, u16, bool) {
        let pod = [
            (env::POD_NAME, "c-redis-1"),
            (env::POD_FQDN, "c-redis-1.c-redis-headless.ns.svc.cluster.local"),
            (env::POD_IP, "10.1.0.5"),
            (env::HOST_IP, "10.0.0.2"),
        ];
        let context = Context::new(pod.iter().chain(vars).map(|(k, v)| (k.to_string(), v.to_string())).collect());
        let found = Advertised::desired(&context, Ports { client: 1, bus: 2 }, Ports { client: 3, bus: 4 });
        (found.host, found.ports.client, found.ports.bus, found.pending)
    }

    #[test]
    fn a_node_port_is_this_pods_own() {
        let vars = [
            ("ADVERTISED_TYPE", "NodePort"),
            ("ADVERTISED_PORTS", "c-redis-redis-advertised-11:30011,c-redis-redis-advertised-1:30001"),
            ("ADVERTISED_BUS_PORTS", "c-redis-redis-advertised-big-1:31009,c-redis-redis-advertised-1:31001"),
        ];
        assert_eq!(desired(&vars), ("10.0.0.2".into(), 30001, 31001, false));
    }

    #[test]
    fn the_pod_stands_in_until_its_load_balancer_has_an_address() {
        let balanced = ("LB_ADVERTISED_TYPE", "LoadBalancer");
        assert_eq!(desired(&[]), ("10.1.0.5".into(), 1, 2, false));
        assert_eq!(desired(&[balanced]), ("10.1.0.5".into(), 1, 2, true));
        let hosts = ("LB_ADVERTISED_HOSTS", "c-redis-redis-lb-advertised-1:2001:db8::7");
        assert_eq!(desired(&[balanced, hosts]), ("2001:db8::7".into(), 3, 4, false));
    }
}
