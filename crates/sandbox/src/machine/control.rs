//! The control machine: etcd, the API server, its controllers and DNS, on the bridge that joins the nodes.

use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;

use anyhow::Result;

use super::init::{self, Daemon, StopSignal};
use super::{Files, forward_packets, ip};
use crate::home::Boot;
use crate::network::{self, API_PORT, API_SERVICE, BALANCERS, GATEWAY, SERVICES};
use crate::pki::{ADMINISTRATORS, Authority, CONTEXT};

pub const BRIDGE: &str = "nodes";
const ETCD_PORT: u16 = 2379;

pub fn configure(files: &Files, authority: &Authority) -> Result<()> {
    let names = ["localhost", "kubernetes", "kubernetes.default", "kubernetes.default.svc"];
    let mut hosts: Vec<_> = names.map(String::from).into();
    hosts.push("kubernetes.default.svc.cluster.local".into());
    hosts.extend([GATEWAY, API_SERVICE, Ipv4Addr::LOCALHOST].map(|address| address.to_string()));
    files.credential("server", authority.server("kube-apiserver", &hosts)?)?;
    files.credential("client", authority.client("kube-apiserver", ADMINISTRATORS)?)?;
    files.write("token.key", &authority.token_key)?;
    files.write("token.pub", &authority.token_public_key)?;
    for user in ["kube-controller-manager", "kube-scheduler", "coredns"] {
        let kubeconfig = authority.kubeconfig((GATEWAY, API_PORT), &format!("system:{user}"), ADMINISTRATORS)?;
        files.write(&format!("{user}.conf"), kubeconfig)?;
    }
    // There is no cache and the TTL is one second, for negative answers too, so a new pod's name resolves at once.
    let corefile = format!(
        "cluster.local in-addr.arpa {{
            errors
            kubernetes {{
                kubeconfig coredns.conf {CONTEXT}
                pods insecure
                ttl 1
            }}
        }}
        . {{
            template ANY ANY {{
                rcode NXDOMAIN
            }}
        }}\n"
    );
    files.write("Corefile", corefile)
}

pub fn run(boot: &Boot, stop: &StopSignal) -> Result<()> {
    connect(boot.nodes)?;
    let mut daemons = vec![etcd(), api_server(), controller_manager(), scheduler()];
    if boot.nodes > 0 {
        daemons.push(Daemon::new("coredns", "-conf Corefile").after(api_is_ready));
    }
    init::supervise(daemons, stop)
}

/// Sets up the bridge and the routes. The network namespace belongs to the supervisor and outlives this machine, so
/// after a restart they exist already.
fn connect(nodes: u8) -> Result<()> {
    if !Path::new("/sys/class/net").join(BRIDGE).exists() {
        ip(None, &[format!("link add {BRIDGE} address {} type bridge", network::hardware_address(GATEWAY))])?;
    }
    let mut lines = vec![
        "link set lo up".into(),
        format!("address replace {GATEWAY}/24 dev {BRIDGE}"),
        format!("link set {BRIDGE} up"),
    ];
    let route = |range: &str, node| format!("route replace {range} via {}", network::node_address(node));
    lines.extend((1..=nodes).map(|node| route(&network::pod_range(node), node)));
    lines.extend([SERVICES, BALANCERS].map(|range| route(range, 1)));
    ip(None, &lines)?;
    forward_packets()
}

/// etcd listens on this namespace's loopback, which neither pods nor the host's users can reach.
fn etcd() -> Daemon {
    let url = format!("http://127.0.0.1:{ETCD_PORT}");
    let arguments = format!(
        "--data-dir=/var/lib/etcd --listen-client-urls={url} --advertise-client-urls={url} --log-level=warn
         --snapshot-count=5000 --max-snapshots=2 --max-wals=2 --experimental-warning-apply-duration=5s
         --experimental-watch-progress-notify-interval=5s"
    );
    Daemon::new("etcd", &arguments)
}

fn api_server() -> Daemon {
    let arguments = format!(
        "--etcd-servers=http://127.0.0.1:{ETCD_PORT} --advertise-address={GATEWAY} --secure-port={API_PORT}
         --tls-cert-file=server.crt --tls-private-key-file=server.key --client-ca-file=ca.crt
         --anonymous-auth=false --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction
         --allow-privileged --service-cluster-ip-range={SERVICES} --profiling=false
         --etcd-healthcheck-timeout=10s --etcd-readycheck-timeout=10s
         --kubelet-preferred-address-types=InternalIP --kubelet-certificate-authority=ca.crt
         --kubelet-client-certificate=client.crt --kubelet-client-key=client.key
         --service-account-issuer=https://kubernetes.default.svc.cluster.local
         --service-account-key-file=token.pub --service-account-signing-key-file=token.key"
    );
    Daemon::new("kube-apiserver", &arguments).after(|| TcpStream::connect((Ipv4Addr::LOCALHOST, ETCD_PORT)).is_ok())
}

/// Leader election is off: there is only one controller manager, and on a busy host it could lose its lease.
fn controller_manager() -> Daemon {
    let arguments = "--kubeconfig=kube-controller-manager.conf --leader-elect=false --secure-port=0
         --root-ca-file=ca.crt --service-account-private-key-file=token.key --flex-volume-plugin-dir=/run/volume-plugins
         --kube-api-qps=200 --kube-api-burst=400 --node-monitor-grace-period=1m --pvclaimbinder-sync-period=5s";
    Daemon::new("kube-controller-manager", arguments).after(api_is_ready)
}

fn scheduler() -> Daemon {
    Daemon::new("kube-scheduler", "--kubeconfig=kube-scheduler.conf --leader-elect=false --secure-port=0")
        .after(api_is_ready)
}

fn api_is_ready() -> bool {
    Path::new(init::REPORTS).join(super::API_READY).exists()
}
