//! The programs that the sandbox's machines run.

use std::path::{Path, PathBuf};

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::conda::{Conda, PREFIX};
use super::{BuildContext, debian};

const KUBERNETES: &str = "1.34.3";
const COREDNS: &str = "1.8.4";
const SEAWEEDFS: &str = "4.18";
const MINIO: &str = "2025.01.20.14.49.07";
const HELM: &str = "4.2.0";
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

/// Installs the machines' programs, and returns the root of their tree. Its name includes a hash of the package list.
pub fn install(ctx: &BuildContext) -> Result<PathBuf> {
    let mut specs = ["server", "node", "client"].map(|part| format!("kubernetes-{part} =={KUBERNETES}")).to_vec();
    specs.push(format!("coredns =={COREDNS}"));
    let contents = Sha256::digest(format!("{specs:?} {} {DEBIAN_PACKAGES:?}", debian::SUITE));
    let programs = ctx.cache.join(format!("kubernetes-{KUBERNETES}-{}", hex::encode(&contents[..4])));
    ctx.once(&programs, |scratch| {
        let root = scratch.join("root");
        ctx.step("Downloading containerd and etcd");
        debian::install(ctx, &DEBIAN_PACKAGES, &root)?;
        ctx.step(format!("Downloading Kubernetes {KUBERNETES}"));
        let specs: Vec<_> = specs.iter().map(String::as_str).collect();
        Conda::new(ctx)?.install(&specs, &[], &conda_folder(&root))?;
        Ok(root)
    })?;
    Ok(programs)
}

/// Installs SeaweedFS, and returns the path of its program.
pub fn seaweedfs(ctx: &BuildContext) -> Result<PathBuf> {
    Ok(package(ctx, "SeaweedFS", "seaweedfs", SEAWEEDFS)?.join("bin/weed"))
}

/// Installs MinIO, which has the server-side encryption and Object Lock that tests need.
pub fn minio(ctx: &BuildContext) -> Result<PathBuf> {
    Ok(package(ctx, "MinIO", "minio-server", MINIO)?.join("bin/minio"))
}

pub fn helm(ctx: &BuildContext) -> Result<PathBuf> {
    Ok(package(ctx, "Helm", "kubernetes-helm", HELM)?.join("bin/helm"))
}

fn package(ctx: &BuildContext, title: &str, name: &str, version: &str) -> Result<PathBuf> {
    let folder = ctx.cache.join(format!("{name}-{version}"));
    ctx.once(&folder, |scratch| {
        let root = scratch.join("root");
        ctx.step(format!("Downloading {title} {version}"));
        Conda::new(ctx)?.install(&[&format!("{name} =={version}")], &[], &root)?;
        Ok(root)
    })?;
    Ok(folder)
}

pub fn kubectl(programs: &Path) -> PathBuf {
    conda_folder(programs).join("bin/kubectl")
}

/// Where conda's packages belong in the tree at `root`.
pub fn conda_folder(root: &Path) -> PathBuf {
    root.join(PREFIX.trim_start_matches('/'))
}
