//! Images and layers without an engine: BusyBox, the pause container, and the Debian base layer of the engines.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use oci_spec::image::Descriptor;

use super::{Builder, Contents, Made, config};
use crate::packages::debian;

/// The tools of Debian's slim image that scripts rely on.
const DEBIAN_PACKAGES: [&str; 15] = [
    "base-files",
    "bash",
    "coreutils",
    "dash",
    "diffutils",
    "findutils",
    "grep",
    "gzip",
    "hostname",
    "libc-bin",
    "libstdc++6",
    "mawk",
    "netbase",
    "sed",
    "tar",
];

pub fn debian_layer(builder: &Builder) -> Result<Descriptor> {
    builder.layer("debian", |tree| {
        debian::install(builder.workshop, &DEBIAN_PACKAGES, &tree.path("/"))?;
        tree.link("/usr/bin/awk", "mawk")?;
        tree.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")?;
        ["/tmp", "/var/tmp"].into_iter().try_for_each(|folder| tree.open_folder(folder, 0))?;
        tree.users(&[])
    })
}

pub fn busybox(builder: &Builder) -> Result<Made> {
    let contents = Contents { layers: vec![busybox_layer(builder)?], config: config(&["sh"], "/", &[]) };
    Ok(Made { contents, release: None })
}

pub fn pause(builder: &Builder) -> Result<Made> {
    let mut config = config(&["sleep", "inf"], "/", &[]);
    config.set_user(Some("65535:65535".into()));
    Ok(Made { contents: Contents { layers: vec![busybox_layer(builder)?], config }, release: None })
}

fn busybox_layer(builder: &Builder) -> Result<Descriptor> {
    builder.layer("busybox", |tree| {
        debian::install(builder.workshop, &["busybox-static"], &tree.tools)?;
        let program = tree.tools.join("usr/bin/busybox");
        let applets = Command::new(&program).arg("--list").output().context("cannot run busybox")?.stdout;
        let applets = String::from_utf8(applets)?;
        let mut applets = applets.lines().filter(|applet| *applet != "busybox");
        applets.try_for_each(|applet| tree.link(&format!("/bin/{applet}"), "busybox"))?;
        fs::rename(program, tree.path("/bin/busybox"))?;
        tree.link("/usr/bin/env", "/bin/busybox")?;
        tree.open_folder("/tmp", 0)?;
        tree.users(&[])
    })
}
