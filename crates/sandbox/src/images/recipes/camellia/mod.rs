//! Camellia's Redis proxy, which has no image of its own: a small Java runtime, and jars in `/opt/camellia/lib`.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::{Builder, Contents, Made, PATH, Tree, config, system};
use crate::packages::conda::Conda;
use crate::packages::{Download, Source};
use crate::{home, process};

const RELEASE: &str = "1.4.0";
/// The release's own jars. `libraries-1.4.0.sha256` pins what they need.
const PARTS: [&str; 6] = ["redis-proxy-core", "redis-base", "core", "tools", "http-console", "naming-core"];
/// For mirrors that lack the release. `stand-in.sha256` pins it whole.
const STAND_IN: &str = "1.1.1";
/// Names a folder that holds the release's own jars.
const JARS_VARIABLE: &str = "ASHLAR_CAMELLIA_JARS";
const JDK: &str = "openjdk 21.*";
const MODULES: &str = "java.base,java.logging,java.management,java.naming,java.sql,jdk.crypto.ec,jdk.unsupported";
const LIBRARIES: &str = "/opt/camellia/lib";
const USER: u32 = 1000;

pub fn camellia(builder: &Builder) -> Result<Made> {
    let is_to_be_had = env::var_os(JARS_VARIABLE).is_some()
        || builder.workshop.is_served(Source::MavenCentral, &place_of(PARTS[0]))?;
    let (release, pinned, parts) = match is_to_be_had {
        true => (RELEASE, include_str!("libraries-1.4.0.sha256"), &PARTS[..]),
        false => (STAND_IN, include_str!("stand-in.sha256"), &[][..]),
    };
    let proxy = builder.layer(&format!("camellia-{release}"), |tree| {
        Conda::new(builder.workshop)?.install(&[JDK], &[], &tree.tools)?;
        let jdk = tree.tools.join("lib/jvm/bin");
        let mut jlink = Command::new(jdk.join("jlink"));
        jlink.args(["--add-modules", MODULES, "--no-header-files", "--no-man-pages", "--strip-java-debug-attributes"]);
        process::run(jlink.arg("--output").arg(tree.path("/opt/java")))?;
        add_jars(builder, tree, pinned)?;
        parts.iter().try_for_each(|part| add_part(builder, tree, part))?;
        add_launcher(&jdk, tree)?;
        tree.folder("/data", USER)?;
        tree.users(&[("camellia", USER, "/data")])
    })?;
    let environment = [&format!("PATH=/opt/java/bin:{PATH}"), "JAVA_HOME=/opt/java", "LANG=C.UTF-8"];
    let class_path = format!("{LIBRARIES}/*");
    let command = ["java", "--add-opens=java.base/java.lang=ALL-UNNAMED", "-cp", &class_path, "Launcher"];
    let mut config = config(&command, "/data", &environment);
    config.set_user(Some(format!("{USER}:{USER}")));
    let contents = Contents { layers: vec![system::debian_layer(builder)?, proxy], config };
    Ok(Made { contents, release: Some(release.parse()?) })
}

fn place_of(part: &str) -> String {
    format!("com/netease/nim/camellia-{part}/{RELEASE}/camellia-{part}-{RELEASE}.jar")
}

fn add_part(builder: &Builder, tree: &Tree, part: &str) -> Result<()> {
    let name = format!("camellia-{part}-{RELEASE}.jar");
    let content = match env::var_os(JARS_VARIABLE) {
        Some(folder) => fs::read(Path::new(&folder).join(&name))
            .with_context(|| format!("cannot read {name} in {JARS_VARIABLE}"))?,
        None => builder.workshop.fetch(Source::MavenCentral, &place_of(part))?,
    };
    tree.write(&format!("{LIBRARIES}/{name}"), content)
}

fn add_jars(builder: &Builder, tree: &Tree, pinned: &str) -> Result<()> {
    let lines = pinned.lines().filter_map(|line| line.split_once("  "));
    let jars: Vec<_> = lines.map(|(sha256, path)| Download { path: path.into(), sha256: sha256.into() }).collect();
    fs::create_dir_all(tree.path(LIBRARIES))?;
    for (jar, file) in jars.iter().zip(builder.workshop.download(Source::MavenCentral, &jars)?) {
        fs::copy(file, tree.path(LIBRARIES).join(Path::new(&jar.path).file_name().context("a jar has no name")?))?;
    }
    Ok(())
}

fn add_launcher(jdk: &Path, tree: &Tree) -> Result<()> {
    let source = tree.tools.join("Launcher.java");
    let classes = tree.tools.join("classes");
    home::write(&source, include_str!("Launcher.java"))?;
    let libraries = tree.path(LIBRARIES);
    let mut javac = Command::new(jdk.join("javac"));
    process::run(javac.current_dir(&libraries).args(["-proc:none", "-cp", "*", "-d"]).arg(&classes).arg(source))?;
    let mut jar = Command::new(jdk.join("jar"));
    process::run(jar.args(["--create", "--file"]).arg(libraries.join("launcher.jar")).arg("-C").arg(classes).arg("."))
}
