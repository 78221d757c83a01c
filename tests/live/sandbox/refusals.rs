//! Hosts on which the sandbox cannot start. Each gets a message with the remedy, and nothing is left running.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::Result;
use ashlar_e2e::Output;
use tempfile::TempDir;

use crate::ASHLAR;

fn folder() -> Result<TempDir> {
    Ok(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?)
}

fn run(command: &mut Command, home: &Path) -> Result<Output> {
    Ok(command.env("ASHLAR_HOME", home).output()?.into())
}

#[test]
fn a_user_who_is_not_root_is_told_to_use_sudo() -> Result<()> {
    // The build folder may be closed to that user.
    let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir()?;
    let program = folder.path().join("ashlar");
    assert!(Command::new("install").arg(ASHLAR).arg(&program).status()?.success());
    for args in [&["up"][..], &["down"], &["sandbox", "kubeconfig"]] {
        run(Command::new(&program).args(args).uid(65534), &folder.path().join("home"))?.assert_failure(&["sudo"]);
    }
    Ok(())
}

#[test]
fn a_full_disk_is_named() -> Result<()> {
    let folder = folder()?;
    let script = r#"mount -t tmpfs -o size=8m,mode=700 tmpfs "$ASHLAR_HOME" && exec "$0" up"#;
    let output = run(Command::new("unshare").args(["--mount", "sh", "-c", script, ASHLAR]), folder.path())?;
    output.assert_failure(&["not enough disk space", "ASHLAR_HOME"]);
    Ok(())
}

#[test]
fn a_failed_download_is_named_and_leaves_no_half_made_files() -> Result<()> {
    let folder = folder()?;
    let mirror = TcpListener::bind("127.0.0.1:0")?;
    let address = format!("http://{}", mirror.local_addr()?);
    let cache = folder.path().join("cache");
    thread::spawn(move || {
        for mut connection in mirror.incoming().flatten().take(20) {
            BufReader::new(&connection).lines().map_while(Result::ok).find(String::is_empty);
            let _ = connection.write_all(b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\r\n");
        }
    });
    let mut up = Command::new(ASHLAR);
    up.arg("up").env("ASHLAR_CACHE", &cache).env("ASHLAR_DEBIAN", &address).env("NO_PROXY", "127.0.0.1");
    run(&mut up, &folder.path().join("home"))?.assert_failure(&["cannot download", "503", &address, "ASHLAR_DEBIAN"]);
    assert_eq!(fs::read_dir(cache.join("scratch"))?.count(), 0);
    Ok(())
}

#[test]
fn a_folder_with_other_files_is_neither_used_nor_wiped() -> Result<()> {
    let folder = folder()?;
    let notes = folder.path().join("sandbox/notes");
    fs::create_dir(folder.path().join("sandbox"))?;
    fs::write(&notes, "mine")?;
    run(Command::new(ASHLAR).arg("up"), folder.path())?.assert_failure(&["not a sandbox's", "ASHLAR_HOME"]);
    run(Command::new(ASHLAR).args(["down", "--wipe"]), folder.path())?.assert_failure(&["not a sandbox's"]);
    assert_eq!(fs::read_to_string(notes)?, "mine");
    Ok(())
}

#[test]
fn a_home_that_kubectl_would_misread_is_refused() -> Result<()> {
    run(Command::new(ASHLAR).arg("up"), &folder()?.path().join("a:b"))?.assert_failure(&["colon", "ASHLAR_HOME"]);
    Ok(())
}
