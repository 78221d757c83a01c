//! A node: containerd, the kubelet and kube-proxy, in a network namespace of its own.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use super::control::BRIDGE;
use super::init::{self, Daemon, StopSignal};
use super::{CONFIGURATION, Files, Machine, forward_packets, ip, root};
use crate::home::{self, Boot};
use crate::images::PAUSE_IMAGE;
use crate::network::{self, API_PORT, GATEWAY, PODS, REGISTRY_PORT};
use crate::pki::Authority;
use crate::process;

/// The folder of volumes, below the node's `/var/lib`.
pub const VOLUMES: &str = "volumes";
pub const REGISTRY_HOSTS: &str = "/etc/kubernetes/registries";
/// How long containers get to save their data when the sandbox stops.
pub const CONTAINER_GRACE: Duration = Duration::from_secs(20);

const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
/// Manifests request CPU for production. Advertising this many CPUs lets their pods be scheduled on a small host.
const ADVERTISED_CPUS: usize = 16;

/// The kubelet would write these settings to the host's kernel, unless it finds that they have these values already.
const KUBELET_TUNABLES: [(&str, &str); 6] = [
    ("/proc/sys/vm/overcommit_memory", "1"),
    ("/proc/sys/vm/panic_on_oom", "0"),
    ("/proc/sys/kernel/panic", "10"),
    ("/proc/sys/kernel/panic_on_oops", "1"),
    ("/proc/sys/kernel/keys/root_maxkeys", "1000000"),
    ("/proc/sys/kernel/keys/root_maxbytes", "25000000"),
];

pub fn configure(number: u8, files: &Files, authority: &Authority) -> Result<()> {
    let name = Machine::Node(number).to_string();
    let api = (GATEWAY, API_PORT);
    files.credential("server", authority.server(&name, &[name.clone(), network::node_address(number).to_string()])?)?;
    files.write("kubelet.conf", authority.kubeconfig(api, &format!("system:node:{name}"), "system:nodes")?)?;
    files.write("kube-proxy.conf", authority.kubeconfig(api, "system:kube-proxy", "ashlar")?)?;
    files.write("kubelet.json", kubelet_configuration())?;
    files.write("containerd.toml", containerd_configuration())?;
    // containerd ignores a file without the table of hosts, even an empty one.
    files
        .write("registries/_default/hosts.toml", format!("server = \"http://{GATEWAY}:{REGISTRY_PORT}\"\n[host]\n"))?;
    // Routed links need no bridge filtering in the kernel. Address leases are in memory, so a restart frees them.
    let pods = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": {
        "type": "host-local", "dataDir": "/run/leases",
        "subnet": network::pod_range(number), "routes": [{"dst": "0.0.0.0/0"}],
    }}]});
    files.write("cni/pods.conflist", pods)
}

fn kubelet_configuration() -> serde_json::Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
        "authentication": {"x509": {"clientCAFile": "ca.crt"}},
        "tlsCertFile": "server.crt",
        "tlsPrivateKeyFile": "server.key",
        "clusterDNS": [GATEWAY],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/run/volume-plugins",
        "makeIPTablesUtilChains": false,
        "failSwapOn": false,
        "serializeImagePulls": false,
        "registryPullQPS": 0,
        "runtimeRequestTimeout": "10m",
        "syncFrequency": "15s",
        // The disk and the memory are the host's. Evicting pods or images would not relieve them.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        // These two settings let the kubelet run without CAP_SYS_RESOURCE.
        "oomScoreAdj": 0,
        "featureGates": {"KubeletInUserNamespace": true},
    })
}

fn containerd_configuration() -> String {
    format!(
        r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.internal.v1.restart",
  "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.zfs"]
[debug]
level = "warn"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
stats_collect_period = 60
image_pull_progress_timeout = "30m"
[plugins."io.containerd.grpc.v1.cri".containerd]
discard_unpacked_layers = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "{CONFIGURATION}/cni"
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "{REGISTRY_HOSTS}"
"#
    )
}

pub fn run(number: u8, boot: &Boot, control_network: &File, stop: &StopSignal) -> Result<()> {
    connect(number, boot.nodes, control_network)?;
    for (file, value) in KUBELET_TUNABLES.into_iter().filter(|(file, _)| Path::new(file).exists()) {
        root::override_file(file, value)?;
    }
    root::override_file("/proc/sys/kernel/random/boot_id", &boot.id)?;
    advertise_cpus()?;

    let address = network::node_address(number);
    let kubelet =
        format!("--config=kubelet.json --kubeconfig=kubelet.conf --node-ip={address} --housekeeping-interval=1m");
    // The zeros keep kube-proxy from tuning connection tracking, which is partly the host's.
    let proxy = format!(
        "--kubeconfig=kube-proxy.conf --proxy-mode=nftables --cluster-cidr={PODS} --oom-score-adj=0
         --iptables-min-sync-period=100ms
         --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0"
    );
    let daemons = vec![
        Daemon::new("containerd", "--config=containerd.toml"),
        Daemon::new("kubelet", &kubelet).after(|| Path::new(CONTAINERD_SOCKET).exists()),
        Daemon::new("kube-proxy", &proxy),
    ];
    init::supervise(daemons, stop)?;
    stop_containers();
    Ok(())
}

fn connect(number: u8, nodes: u8, control_network: &File) -> Result<()> {
    let name = Machine::Node(number);
    let address = network::node_address(number);
    // The kernel takes a moment to remove the link of a node that has just died. Usually no such link exists.
    let _ = ip(Some(control_network), &[format!("link delete {name}")]);
    ip(Some(control_network), &[format!("link add {name} up master {BRIDGE} type veth peer name eth0 netns 1")])?;
    let mut lines = vec![
        "link set lo up".into(),
        format!("link set eth0 address {} up", network::hardware_address(address)),
        format!("address add {address}/24 dev eth0"),
        format!("route add default via {GATEWAY}"),
    ];
    let others = (1..=nodes).filter(|other| *other != number);
    lines.extend(
        others.map(|other| format!("route add {} via {}", network::pod_range(other), network::node_address(other))),
    );
    ip(None, &lines)?;
    forward_packets()
}

/// Makes the node advertise [`ADVERTISED_CPUS`]. The kubelet counts the CPU folders in sysfs, but confines pods to
/// the CPUs that have a topology. Containers mount their own sysfs, so they still see the real CPUs.
fn advertise_cpus() -> Result<()> {
    let allowed = sched_getaffinity(Pid::this())?;
    let real: BTreeSet<_> = (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).collect();
    let fake = (0..).filter(|cpu| !real.contains(cpu)).take(ADVERTISED_CPUS.saturating_sub(real.len()));
    let system = Path::new("/sys/devices/system");
    root::mount_new("tmpfs", system, "mode=755")?;
    for cpu in fake {
        fs::create_dir_all(system.join(format!("cpu/cpu{cpu}")))?;
    }
    for cpu in &real {
        let topology = system.join(format!("cpu/cpu{cpu}/topology"));
        home::write(&topology.join("core_id"), format!("{cpu}\n"))?;
        home::write(&topology.join("physical_package_id"), "0\n")?;
    }
    home::write(&system.join("cpu/online"), real.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
}

/// Sends SIGTERM to each container and waits, as in a shutdown. Containers that remain die with this process.
fn stop_containers() {
    let bundles = fs::read_dir("/run/containerd/io.containerd.runtime.v2.task/k8s.io").into_iter().flatten().flatten();
    let mut running: Vec<_> = bundles.filter_map(|bundle| workload_process(&bundle.path())).collect();
    // PID 1 never sees a signal for which it has no handler, so such containers are not waited for.
    running.retain(|pid| handles_termination(*pid) && kill(*pid, Signal::SIGTERM).is_ok());
    let deadline = Instant::now() + CONTAINER_GRACE;
    while running.iter().any(|pid| process::is_alive(*pid)) && Instant::now() < deadline {
        init::reap();
        std::thread::sleep(init::TICK);
    }
}

/// Returns a container's first process. Skips pause containers, whose end could kill the pod's other containers.
fn workload_process(bundle: &Path) -> Option<Pid> {
    let config: serde_json::Value = home::read_json(&bundle.join("config.json")).ok()??;
    let pid = fs::read_to_string(bundle.join("init.pid")).ok()?.trim().parse().ok()?;
    (config["annotations"]["io.kubernetes.cri.container-type"] == "container").then(|| Pid::from_raw(pid))
}

fn handles_termination(pid: Pid) -> bool {
    let mask = |field| process::status_field(pid, field).and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    // A process that waits for signals blocks them instead, and the kernel hides that mask while it waits.
    let waits = fs::read_to_string(format!("/proc/{pid}/wchan")).is_ok_and(|place| place.contains("sigtimedwait"));
    waits || ["SigCgt", "SigBlk"].into_iter().filter_map(mask).any(|mask| mask >> (Signal::SIGTERM as u64 - 1) & 1 == 1)
}
