//! The sandbox's addresses. They exist only in its own network namespaces, so they never clash with the host's.

use std::net::Ipv4Addr;

/// The control machine's address: API server, DNS, image registry, and every node's gateway. It has no route out.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 1);
pub const API_PORT: u16 = 6443;
pub const REGISTRY_PORT: u16 = 5000;
pub const S3_PORT: u16 = 9000;
pub const S3_TLS_PORT: u16 = 9443;

pub const PODS: &str = "10.244.0.0/16";
pub const SERVICES: &str = "10.96.0.0/16";
pub const BALANCERS: &str = "10.97.0.0/16";
pub const API_SERVICE: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 1);

pub fn node_address(node: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 200, 0, 10 + node)
}

pub fn pod_range(node: u8) -> String {
    format!("10.244.{node}.0/24")
}

/// A load balancer's address is derived from the Service's cluster IP, so it is unique without any bookkeeping.
pub fn balancer_address(cluster_address: Ipv4Addr) -> Ipv4Addr {
    let [_, _, high, low] = cluster_address.octets();
    Ipv4Addr::new(10, 97, high, low)
}

/// A machine's MAC address is fixed, so that its neighbours' ARP entries stay valid when it restarts.
pub fn hardware_address(address: Ipv4Addr) -> String {
    format!("02:00:0a:c8:00:{:02x}", address.octets()[3])
}
