//! The programs that the sandbox's machines run.

use std::path::{Path, PathBuf};

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::conda::{Conda, PREFIX};
use super::{Workshop, debian};

const KUBERNETES: &str = "1.34.3";
const COREDNS: &str = "1.8.4";
const SEAWEEDFS: &str = "4.18";
const DEBIAN_PACKAGES: [&str; 9] = [
    "containerd",
    "containernetworking-plugins",
    "etcd-server",
    "iproute2",
    "mount",
    "netbase",
    "nftables",
    "runc",
    "tzdata",
];

/// Returns the root of a tree with all of them, which is named after its contents.
pub fn install(workshop: &Workshop) -> Result<PathBuf> {
    let mut specs = ["server", "node", "client"].map(|part| format!("kubernetes-{part} =={KUBERNETES}")).to_vec();
    specs.push(format!("coredns =={COREDNS}"));
    let contents = Sha256::digest(format!("{specs:?} {} {DEBIAN_PACKAGES:?}", debian::SUITE));
    let programs = workshop.cache.join(format!("kubernetes-{KUBERNETES}-{}", hex::encode(&contents[..4])));
    workshop.once(&programs, |scratch| {
        let root = scratch.join("root");
        workshop.step("Downloading containerd and etcd");
        debian::install(workshop, &DEBIAN_PACKAGES, &root)?;
        workshop.step(format!("Downloading Kubernetes {KUBERNETES}"));
        let specs: Vec<_> = specs.iter().map(String::as_str).collect();
        Conda::new(workshop)?.install(&specs, &[], &conda_folder(&root))?;
        Ok(root)
    })?;
    Ok(programs)
}

/// Returns its one program.
pub fn seaweedfs(workshop: &Workshop) -> Result<PathBuf> {
    let folder = workshop.cache.join(format!("seaweedfs-{SEAWEEDFS}"));
    workshop.once(&folder, |scratch| {
        let root = scratch.join("root");
        workshop.step(format!("Downloading SeaweedFS {SEAWEEDFS}"));
        Conda::new(workshop)?.install(&[&format!("seaweedfs =={SEAWEEDFS}")], &[], &root)?;
        Ok(root)
    })?;
    Ok(folder.join("bin/weed"))
}

pub fn kubectl(programs: &Path) -> PathBuf {
    conda_folder(programs).join("bin/kubectl")
}

/// Where conda's packages belong in the tree at `root`.
pub fn conda_folder(root: &Path) -> PathBuf {
    root.join(PREFIX.trim_start_matches('/'))
}
