//! A machine is a process tree with namespaces and a root of its own: the control plane, or one node.

mod control;
mod init;
mod node;
mod root;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::sethostname;

use crate::home::{self, State};
use crate::pki::{Authority, Credential};
use crate::process::{self, PidLock};

pub use node::{CONTAINER_GRACE, REGISTRY_HOSTS, VOLUMES};

/// The most nodes that a sandbox can have. Each node runs a kubelet and a containerd on the host.
pub const MAX_NODES: u8 = 9;
/// Where a machine sees its folder `etc`.
const CONFIGURATION: &str = "/etc/kubernetes";
const API_READY: &str = "api-ready";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    Control,
    /// A node with its number, starting at 1.
    Node(u8),
}

impl fmt::Display for Machine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Control => write!(out, "control"),
            Self::Node(number) => write!(out, "node{number}"),
        }
    }
}

impl Machine {
    pub fn named(name: &str) -> Option<Self> {
        let mut all = [Self::Control].into_iter().chain(Self::nodes(MAX_NODES));
        all.find(|machine| machine.to_string() == name)
    }

    pub fn nodes(count: u8) -> impl Iterator<Item = Self> {
        (1..=count).map(Self::Node)
    }

    /// The folder of the machine's configuration, data and logs.
    pub fn folder(self, state: &State) -> PathBuf {
        state.folder().join(self.to_string())
    }

    /// The file that the machine's first process keeps locked for as long as it lives.
    pub fn pid_lock(self, state: &State) -> PathBuf {
        self.transient(state).join("presence")
    }

    /// The file that holds the reason while the machine cannot start, or while one of its daemons keeps failing.
    pub fn failure(self, state: &State) -> PathBuf {
        self.transient(state).join(init::FAILURE)
    }

    /// Tells the control machine that the API server is ready, so that it starts the API server's clients.
    pub fn announce_api(state: &State) -> Result<()> {
        home::write(&Self::Control.transient(state).join(API_READY), "")
    }

    fn transient(self, state: &State) -> PathBuf {
        state.transient().join(self.to_string())
    }

    /// Runs as the machine's first process, until it is told to stop.
    pub fn run(self, state: &State) -> Result<()> {
        let stop = init::StopSignal::listen()?;
        let boot = state.boot()?.context("the sandbox has no record of this boot")?;
        home::create_private(&self.transient(state))?;
        let _lock = PidLock::acquire(&self.pid_lock(state))?;
        self.configure(state)?;

        let cgroup = boot.cgroup.child(&self.to_string());
        cgroup.remove()?;
        cgroup.create()?;
        cgroup.join()?;
        let control_network = std::fs::File::open("/proc/self/ns/net")?;
        let mut namespaces =
            CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWCGROUP;
        namespaces.set(CloneFlags::CLONE_NEWNET, self != Self::Control);
        unshare(namespaces).context("cannot create namespaces")?;
        sethostname(self.to_string())?;
        root::enter(self, &self.folder(state), &self.transient(state), &boot.programs)?;
        cgroup.mount_as_root()?;

        match self {
            Self::Control => control::run(&boot, &stop),
            Self::Node(number) => node::run(number, &boot, &control_network, &stop),
        }
    }

    fn configure(self, state: &State) -> Result<()> {
        let authority = Authority::load_or_create(&state.authority())?;
        let files = Files(self.folder(state).join("etc"));
        home::remove_tree(&files.0)?;
        files.write("ca.crt", &authority.certificate)?;
        match self {
            Self::Control => control::configure(&files, &authority),
            Self::Node(number) => node::configure(number, &files, &authority),
        }
    }
}

/// A machine's configuration folder, as the host sees it.
struct Files(PathBuf);

impl Files {
    fn write(&self, name: &str, content: impl ToString) -> Result<()> {
        home::write(&self.0.join(name), content.to_string())
    }

    fn credential(&self, name: &str, credential: Credential) -> Result<()> {
        self.write(&format!("{name}.crt"), credential.certificate)?;
        self.write(&format!("{name}.key"), credential.key)
    }
}

/// Runs `ip` once for each line, in this network namespace or the given one.
fn ip(namespace: Option<&std::fs::File>, lines: &[String]) -> Result<()> {
    lines.iter().try_for_each(|line| {
        let namespaces = namespace.map(std::fs::File::try_clone).transpose()?.into_iter().collect();
        process::run(process::program("ip", namespaces).args(line.split(' ')))
    })
}

/// Runs `ip` on the control machine, from anywhere.
pub fn control_ip(state: &State, arguments: &[&str]) -> Result<()> {
    let init_pid = PidLock::holder(&Machine::Control.pid_lock(state)).context("the control machine is not running")?;
    let namespaces = vec![process::namespace(init_pid, "net")?, process::namespace(init_pid, "mnt")?];
    process::run(process::program("ip", namespaces).args(arguments))
}

/// Turns on IP forwarding, in the current network namespace only.
fn forward_packets() -> Result<()> {
    home::write(Path::new("/proc/sys/net/ipv4/ip_forward"), "1")
}
