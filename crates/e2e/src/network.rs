//! Puts a test's thread where an application would be: pods, Services and cluster DNS are in reach.

use std::fs;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::Test;

pub fn enter(test: &Test) -> Result<()> {
    test.sandbox.enter_network()?;
    let server = test.sandbox.name_server();
    // The file is never deleted, because a test that reconnects could not mount over a deleted file.
    let file = crate::paths::scratch().join(format!("resolv-{}.conf", test.namespace));
    let search = format!("{}.svc.cluster.local svc.cluster.local cluster.local", test.namespace);
    fs::write(&file, format!("nameserver {server}\nsearch {search}\noptions ndots:4 timeout:2\n"))?;
    // Only this thread sees the mount, so the host's resolver is untouched.
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
    mount(Some(&file), "/etc/resolv.conf", None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .context("cannot give the test the cluster's resolver")
}
