//! A machine's file system. Only `/dev` comes from the host, so the host's distribution does not matter.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{chdir, pivot_root};
use sha2::{Digest, Sha256};

use super::{CONFIGURATION, Machine, init};
use crate::home::write;

/// Builds the root in memory from the shared programs and the machine's own folders, and pivots into it.
pub fn enter(machine: Machine, machine_folder: &Path, transient: &Path, programs: &Path) -> Result<()> {
    let root = machine_folder.join("root");
    let inside = |path: &str| root.join(path.trim_start_matches('/'));
    set_mount_flags(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    mount_new("tmpfs", &root, "mode=755")?;

    bind_folder(&programs.join("usr"), &inside("/usr"))?;
    set_mount_flags(&inside("/usr"), MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY)?;
    for name in ["bin", "sbin", "lib", "lib64"] {
        symlink(format!("usr/{name}"), inside(name))?;
    }
    for (folder, target) in [("etc", CONFIGURATION), ("lib", "/var/lib"), ("log", "/var/log")] {
        fs::create_dir_all(machine_folder.join(folder))?;
        bind_folder(&machine_folder.join(folder), &inside(target))?;
    }
    bind_folder(transient, &inside(init::REPORTS))?;
    bind_folder(Path::new("/dev"), &inside("/dev"))?;
    mount_new("proc", &inside("/proc"), "")?;
    mount_new("sysfs", &inside("/sys"), "")?;
    mount_new("tmpfs", &inside("/run"), "mode=755")?;
    mount_new("tmpfs", &inside("/tmp"), "mode=1777")?;
    symlink("../run", inside("/var/run"))?;

    write(&inside("/etc/passwd"), "root:x:0:0::/:/bin/false\n")?;
    write(&inside("/etc/group"), "root:x:0:\n")?;
    write(&inside("/etc/hosts"), "127.0.0.1 localhost\n::1 localhost\n")?;
    write(&inside("/etc/resolv.conf"), format!("nameserver {}\n", crate::network::GATEWAY))?;
    write(&inside("/etc/os-release"), "PRETTY_NAME=\"Ashlar sandbox\"\n")?;
    write(&inside("/etc/machine-id"), hex::encode(&Sha256::digest(machine.to_string())[..16]))?;
    fs::copy(programs.join("etc/protocols"), inside("/etc/protocols"))?;
    symlink("/usr/share/zoneinfo/Etc/UTC", inside("/etc/localtime"))?;

    chdir(&root)?;
    pivot_root(".", ".").context("cannot change to the machine's root")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    chdir("/")?;
    // The kubelet's mounts must propagate to containers. They cannot reach the host, since `/` was made private above.
    set_mount_flags(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_SHARED)
}

/// Mounts a file with `content` over one of the kernel's files, so that writes to it do not reach the kernel.
pub fn override_file(file: &str, content: &str) -> Result<()> {
    let substitute = Path::new("/run/covers").join(file.trim_start_matches('/'));
    write(&substitute, format!("{content}\n"))?;
    bind(&substitute, Path::new(file))
}

pub fn mount_new(kind: &str, target: &Path, options: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(Some(kind), target, Some(kind), MsFlags::empty(), Some(options))
        .with_context(|| format!("cannot mount {kind} at {}", target.display()))
}

fn bind_folder(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    bind(source, target)
}

fn bind(source: &Path, target: &Path) -> Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
        .with_context(|| format!("cannot mount {} at {}", source.display(), target.display()))
}

fn set_mount_flags(target: &Path, flags: MsFlags) -> Result<()> {
    mount(None::<&str>, target, None::<&str>, flags, None::<&str>)
        .with_context(|| format!("cannot change the mount at {}", target.display()))
}
