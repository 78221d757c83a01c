//! RabbitMQ: programs in `/opt/rabbitmq` and `/opt/erlang`, data in `/var/lib/rabbitmq`, user 999.

use std::fs;

use anyhow::Result;

use super::{Builder, Contents, Made, PATH, Tree, config, system};
use crate::home;

const USER: u32 = 999;
const DATA: &str = "/var/lib/rabbitmq";
/// Packages that are declared as dependencies, but that the broker never uses.
const UNWANTED: [&str; 4] = ["gettext", "gettext-tools", "perl", "socat"];

pub fn rabbitmq(builder: &Builder) -> Result<Made> {
    let (release, engine) = builder.engine_layer(&["rabbitmq-server"], &UNWANTED, arrange)?;
    let (kind, plugins) = if builder.tag.contains("management") {
        ("management", "[rabbitmq_management,rabbitmq_prometheus].\n")
    } else {
        ("plain", "[rabbitmq_prometheus].\n")
    };
    let settings = builder.layer(&format!("rabbitmq-{kind}"), |tree| {
        tree.write("/etc/rabbitmq/enabled_plugins", plugins)?;
        tree.write("/etc/rabbitmq/conf.d/10-defaults.conf", "loopback_users.guest = false\nlog.console = true\n")?;
        for folder in ["/etc/rabbitmq", DATA, "/var/log/rabbitmq"] {
            tree.open_folder(folder, USER)?;
        }
        tree.users(&[("rabbitmq", USER, DATA)])
    })?;
    let environment = [
        &format!("PATH=/opt/rabbitmq/sbin:/opt/erlang/bin:{PATH}"),
        &format!("HOME={DATA}"),
        &format!("RABBITMQ_DATA_DIR={DATA}"),
        &format!("RABBITMQ_VERSION={release}"),
        "RABBITMQ_HOME=/opt/rabbitmq",
        "LANG=C.UTF-8",
        "LC_ALL=C.UTF-8",
    ];
    let layers = vec![system::debian_layer(builder)?, engine, settings];
    Ok(Made {
        contents: Contents { layers, config: config(&["rabbitmq-server"], "/", &environment) },
        release: Some(release),
    })
}

/// Moves conda's files to where the official image has them.
fn arrange(tree: &Tree) -> Result<()> {
    tree.link("/opt/erlang", "/usr/local/lib/erlang")?;
    fs::rename(tree.path("/usr/local/lib/rabbitmq"), tree.path("/opt/rabbitmq"))?;
    for program in fs::read_dir(tree.path("/usr/local/bin"))?.flatten() {
        if program.file_name().to_string_lossy().starts_with("rabbitmq") {
            fs::remove_file(program.path())?;
        }
    }
    // The scripts put SYS_PREFIX before `/etc` and `/var`. It is empty in the official image.
    let defaults = "/opt/rabbitmq/sbin/rabbitmq-defaults";
    let script = fs::read_to_string(tree.path(defaults))?;
    let lines = script.lines().map(|line| if line.starts_with("SYS_PREFIX=") { "SYS_PREFIX=" } else { line });
    tree.write(defaults, lines.map(|line| format!("{line}\n")).collect::<String>())?;
    // Unused files are removed, because every node unpacks its own copy of the layer.
    for application in fs::read_dir(tree.path("/usr/local/lib/erlang/lib"))?.flatten() {
        ["doc", "examples", "src"].iter().try_for_each(|unused| home::remove_tree(&application.path().join(unused)))?;
    }
    Ok(())
}
