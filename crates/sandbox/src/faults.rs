//! Faults that tests inject: one-way packet loss and a crash of the API server.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::Sandbox;
use crate::machine::Machine;
use crate::process::{self, PidLock};

/// The direction in which a node's packets are dropped.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    Inbound,
    Outbound,
}

impl Sandbox {
    fn init_process(&self, machine: Machine) -> Result<Pid> {
        PidLock::holder(&machine.pid_lock(&self.state)).with_context(|| format!("{machine} is not running"))
    }

    fn init_process_of_node(&self, name: &str) -> Result<Pid> {
        self.init_process(Machine::named(name).with_context(|| format!("there is no node {name}"))?)
    }

    /// Like [`Self::enter_network`], but enters a node's network, so that a client is on its side of a partition.
    pub fn enter_node_network(&self, name: &str) -> Result<()> {
        let network = process::namespace(self.init_process_of_node(name)?, "net")?;
        setns(network, CloneFlags::CLONE_NEWNET).with_context(|| format!("cannot enter the network of {name}"))
    }

    /// Drops a node's packets in one direction. `None` stops dropping them.
    pub fn lose_packets(&self, name: &str, loss: Option<Loss>) -> Result<()> {
        let rule = match loss {
            Some(Loss::Inbound) => "prerouting priority -400; }; add rule inet loss lost iifname eth0 drop",
            Some(Loss::Outbound) => "postrouting priority 400; }; add rule inet loss lost oifname eth0 drop",
            None => "",
        };
        let mut script = "add table inet loss; delete table inet loss".to_owned();
        if loss.is_some() {
            script += &format!("; add table inet loss; add chain inet loss lost {{ type filter hook {rule}");
        }
        let init = self.init_process_of_node(name)?;
        let namespaces = vec![process::namespace(init, "net")?, process::namespace(init, "mnt")?];
        process::run(process::program("nft", namespaces).arg(script))
    }

    /// Sends SIGKILL to the API server. The control machine restarts it a moment later.
    pub fn kill_api_server(&self) -> Result<()> {
        let namespace = |pid: Pid| Some(process::namespace(pid, "pid").ok()?.metadata().ok()?.ino());
        let control = namespace(self.init_process(Machine::Control)?).context("the control machine has gone")?;
        let all = fs::read_dir("/proc")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .map(Pid::from_raw);
        let mut own = all.filter(|pid| namespace(*pid) == Some(control));
        let server = own.find(|pid| process::status_field(*pid, "Name").as_deref() == Some("kube-apiserver"));
        Ok(kill(server.context("the API server is not running")?, Signal::SIGKILL)?)
    }
}
