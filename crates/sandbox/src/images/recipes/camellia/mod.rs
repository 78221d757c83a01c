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
/// The artifacts of the release itself. `libraries-1.4.0.sha256` pins their dependencies.
const PARTS: [&str; 6] = ["redis-proxy-core", "redis-base", "core", "tools", "http-console", "naming-core"];
/// The version to use when the mirror lacks the release. `stand-in.sha256` pins all of its jars.
const FALLBACK_RELEASE: &str = "1.1.1";
/// The environment variable that names a folder with the release's own jars.
const JARS_VARIABLE: &str = "ASHLAR_CAMELLIA_JARS";
const JDK: &str = "openjdk 21.*";
const MODULES: &str = "java.base,java.logging,java.management,java.naming,java.sql,jdk.crypto.ec,jdk.unsupported";
const LIBRARIES: &str = "/opt/camellia/lib";
const USER: u32 = 1000;

pub fn camellia(builder: &Builder) -> Result<Made> {
    let is_available = env::var_os(JARS_VARIABLE).is_some()
        || builder.workshop.is_served(Source::MavenCentral, &maven_path(PARTS[0]))?;
    let (release, pinned, parts) = if is_available {
        (RELEASE, include_str!("libraries-1.4.0.sha256"), &PARTS[..])
    } else {
        (FALLBACK_RELEASE, include_str!("stand-in.sha256"), &[][..])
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

fn maven_path(part: &str) -> String {
    format!("com/netease/nim/camellia-{part}/{RELEASE}/camellia-{part}-{RELEASE}.jar")
}

fn add_part(builder: &Builder, tree: &Tree, part: &str) -> Result<()> {
    let name = format!("camellia-{part}-{RELEASE}.jar");
    let content = match env::var_os(JARS_VARIABLE) {
        Some(folder) => fs::read(Path::new(&folder).join(&name))
            .with_context(|| format!("cannot read {name} in {JARS_VARIABLE}"))?,
        None => builder.workshop.fetch(Source::MavenCentral, &maven_path(part))?,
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
