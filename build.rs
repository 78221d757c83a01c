//! Links the agent and the operator statically: one runs in other people's images, the other in an empty one.
//!
//! The usual switch, `crt-static`, lives in Cargo's configuration, which `cargo install --git` ignores. So these two
//! programs get a library folder in which each shared library is a linker script that names the static archive.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

const STATIC_PROGRAMS: [&str; 2] = ["ashlar-agent", "ashlar-operator"];

/// The libraries that Rust's standard library asks for, and the archives that replace each.
const REPLACEMENTS: [(&str, &[&str]); 7] = [
    ("libc.so", &["libc.a", "libgcc_eh.a", "libgcc.a"]),
    ("libgcc_s.so", &["libgcc_eh.a", "libgcc.a"]),
    ("libdl.so", &["libdl.a"]),
    ("libm.so", &["libm.a"]),
    ("libpthread.so", &["libpthread.a"]),
    ("librt.so", &["librt.a"]),
    ("libutil.so", &["libutil.a"]),
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |key: &str| env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    let needed = target("OS") == "linux" && target("ENV") == "gnu" && !target("FEATURE").contains("crt-static");
    if needed && let Err(error) = link_statically() {
        println!("cargo::error={error}");
    }
}

fn link_statically() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    for (library, archives) in REPLACEMENTS {
        let paths = archives.iter().map(|name| locate(name)).collect::<Result<Vec<_>, _>>()?;
        fs::write(folder.join(library), format!("GROUP ( \"{}\" )\n", paths.join("\" \"")))?;
    }
    for program in STATIC_PROGRAMS {
        println!("cargo::rustc-link-arg-bin={program}=-static-pie");
        println!("cargo::rustc-link-arg-bin={program}=-L{}", folder.display());
    }
    Ok(())
}

fn locate(archive: &str) -> Result<String, Box<dyn Error>> {
    let linker = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    let answer = Command::new(&linker).arg(format!("-print-file-name={archive}")).output();
    let answer = answer.map_err(|error| format!("cannot run the C compiler `{linker}`: {error}"))?;
    let path = String::from_utf8(answer.stdout)?.trim().to_owned();
    // The compiler echoes the bare name when it finds nothing.
    if !path.starts_with('/') {
        let remedy = "Install libc6-dev and gcc (Debian, Ubuntu) or glibc-static (Fedora, RHEL)";
        return Err(format!("Ashlar links statically, but `{linker}` cannot find {archive}. {remedy}.").into());
    }
    Ok(path)
}
