//! The `datasafed` command as add-ons' scripts call it, on a real S3 server and on a folder.

mod gateway;
mod outages;
mod server;
mod stores;

use std::{
    fs,
    io::{Read, Write},
    process::{Child, Command, Output, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use self::server::{SECRET, Server, until};

const MIB: usize = 1 << 20;

struct Script {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl Script {
    fn new(settings: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("conf"), settings).unwrap();
        Self { folder, variables: vec![("DATASAFED_BACKEND_BASE_PATH", "/demo/backup-1".into())] }
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    fn encrypted_with(self, passphrase: &str) -> Self {
        self.with("DATASAFED_ENCRYPTION_ALGORITHM", "AES-256-CFB").with("DATASAFED_ENCRYPTION_PASS_PHRASE", passphrase)
    }

    fn spawn(&self, line: &str) -> Child {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ashlar-agent"));
        std::os::unix::process::CommandExt::arg0(&mut command, "datasafed");
        command.args(line.split(' ')).args(["-c", "conf"]).env_clear().envs(self.variables.clone());
        command.current_dir(&self.folder).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    }

    fn feed(&self, line: &str, input: &[u8]) -> String {
        let mut child = self.spawn(line);
        child.stdin.as_mut().unwrap().write_all(input).unwrap();
        success(child)
    }

    fn run(&self, line: &str) -> String {
        self.feed(line, b"")
    }

    fn fails(&self, line: &str, expected: &str) {
        failure(self.spawn(line), expected);
    }
}

fn success(child: Child) -> String {
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    assert!(status.success() && stderr.is_empty(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn failure(child: Child, expected: &str) {
    let output = child.wait_with_output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(expected) && !message.contains(SECRET), "{message}");
    println!("{message}");
}

/// Longer than zstd looks back, so that repeating it gives data that does not shrink.
fn noise() -> Vec<u8> {
    let mut bytes = vec![0; 10 * MIB];
    fastrand::Rng::with_seed(8).fill(&mut bytes);
    bytes
}

fn peak_mib(child: &Child) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    kib.trim().parse::<usize>().unwrap() >> 10
}

fn answers_as_scripts_expect(script: &Script) {
    assert_eq!([script.run("list /"), script.run("list absent")], ["", ""]);
    script.feed("push - wal/2026/b.log", b"second");
    script.feed("push - /wal/a+é%20.log", b"1st");
    fs::write(script.folder.path().join("data"), "data ".repeat(1000)).unwrap();
    script.run("push -z zstd-fastest data base.tar.zst");

    assert_eq!(script.run("list base.tar.zst"), "base.tar.zst\n");
    assert_eq!(script.run("list /"), "base.tar.zst\nwal/\n");
    assert_eq!(script.run("list wal -d"), "wal/2026/\n");
    assert_eq!(script.run("list -f --recursive /wal/"), "wal/2026/b.log\nwal/a+é%20.log\n");
    assert_eq!(script.run("list -r --max-depth 1 wal"), "wal/2026/\nwal/a+é%20.log\n");
    assert_eq!(script.run("list -r --name *.log -s size /"), "wal/a+é%20.log\nwal/2026/b.log\n");
    let listed: Value = serde_json::from_str(&script.run("list wal/2026 -o json")).unwrap();
    let time = listed[0]["mtime"].as_i64().unwrap();
    let text = jiff::Timestamp::from_second(time).unwrap().to_string();
    assert_eq!(
        listed,
        json!([{"path": "wal/2026/b.log", "size": 6, "mtime": time, "mtime_str": text, "is_dir": false}])
    );
    assert_eq!(script.run("list -o long wal/2026"), format!("{text}\t6\twal/2026/b.log\n"));
    for (filter, time, count) in
        [("older", time, 0), ("older", time + 1, 1), ("newer", time, 0), ("newer", time - 1, 1)]
    {
        assert_eq!(script.run(&format!("list --{filter}-than {time} wal/2026")).lines().count(), count);
    }
    assert_eq!(script.run("stat wal"), "TotalSize: 9\nEntries: 3\nDirs: 1\nFiles: 2\n");
    assert_eq!(script.run("stat --json wal/2026/b.log"), "{\"dirs\":0,\"entries\":1,\"files\":1,\"total_size\":6}\n");

    assert_eq!(script.run("pull wal/a+é%20.log -"), "1st");
    script.run("pull -d zstd base.tar.zst new/data");
    script.fails("pull absent new/data", "the repository has no such file");
    script.fails("pull -d zstd wal/2026/b.log new/data", "not compressed with zstd");
    assert_eq!(fs::read_to_string(script.folder.path().join("new/data")).unwrap(), "data ".repeat(1000));
    assert_eq!(fs::read_dir(script.folder.path().join("new")).unwrap().count(), 1);

    for line in ["rm absent", "rm base.tar.zst", "mkdir empty", "rmdir wal", "rm -r wal/2026"] {
        script.run(line);
    }
    assert_eq!(script.run("list -r -f /"), "wal/a+é%20.log\n");
    script.run("rm -r /");
    assert_eq!(script.run("list -r -f /"), "");
}

fn streams_in_bounded_memory(script: &Script, times: usize) {
    let noise = noise();
    let mut push = script.spawn("push -z zstd-fastest - large");
    (0..times).for_each(|_| push.stdin.as_mut().unwrap().write_all(&noise).unwrap());
    let pushing = peak_mib(&push);
    success(push);

    let mut pull = script.spawn("pull -d zstd large -");
    let mut read = vec![0; noise.len()];
    let mut pulling = 0;
    for _ in 0..times {
        pulling = peak_mib(&pull);
        pull.stdout.as_mut().unwrap().read_exact(&mut read).unwrap();
        assert!(read == noise);
    }
    assert_eq!(success(pull), "");
    println!("{} MiB: {pushing} MiB of memory to push, {pulling} to pull", times * noise.len() / MIB);
    assert!(pushing < 160 && pulling < 100);
}

fn begin_upload(script: &Script, server: &Server) -> Child {
    let mut push = script.spawn("push - file");
    push.stdin.as_mut().unwrap().write_all(&noise().repeat(2)).unwrap();
    until("the upload", || server.unfinished_uploads() == 1);
    push
}

#[test]
fn scripts_work_on_a_volume() {
    let volume = TempDir::new().unwrap();
    let at = |path: &std::path::Path| Script::new("").with("DATASAFED_LOCAL_BACKEND_PATH", path.to_str().unwrap());
    answers_as_scripts_expect(&at(volume.path()));
    at(&volume.path().join("unmounted")).fails("push - file", "unmounted does not exist");
    at(volume.path()).encrypted_with("").fails("push - file", "DATASAFED_ENCRYPTION_PASS_PHRASE is not");
    at(volume.path()).with("DATASAFED_KOPIA_REPO_ROOT", "kopia").fails("push - file", "Kopia");
}

#[test]
fn scripts_work_on_s3_and_no_fault_leaves_a_file_that_looks_whole() {
    let mut server = Server::new();
    let settings = server.settings(false);
    let secure = server.settings(true);
    let script = Script::new(&settings);
    answers_as_scripts_expect(&script);
    assert_eq!(script.run("getconf storage.secret_access_key").trim(), SECRET);

    streams_in_bounded_memory(&Script::new(&settings).encrypted_with("right"), ashlar_e2e::size(25, 410));
    Script::new(&settings).encrypted_with("wrong").fails("pull large -", "the passphrase is not the one");
    for line in ["push - file", "pull file -", "list file", "stat /", "rm file"] {
        Script::new(&settings.replace(SECRET, "wrong")).fails(line, "403 Forbidden");
    }
    Script::new(&settings.replace("backups", "absent")).fails("list /", "NoSuchBucket");

    Script::new(&(secure.clone() + "low_level_retries = 0\n")).fails("list /", "invalid peer certificate");
    Script::new(&format!("{secure}ca_cert = {}/cert.pem\n", server.folder.path().display()))
        .feed("push - file", b"old");
    assert_eq!(Script::new(&(secure + "no_check_certificate = true\n")).run("pull file -"), "old");

    let mut push = begin_upload(&script, &server);
    let _input = push.stdin.take();
    kill(Pid::from_raw(push.id() as i32), Signal::SIGTERM).unwrap();
    failure(push, "cannot store file: it was interrupted");
    assert_eq!((server.unfinished_uploads(), &*script.run("pull file -")), (0, "old"));

    gateway::serves_each_namespace_its_own_folders(&server);

    outages::an_upload_goes_on_where_it_was(&server);

    let push = begin_upload(&Script::new(&(settings + "low_level_retries = 2\n")), &server);
    server.kill();
    failure(push, "the store may be left with an unfinished upload");
    server.start();
    assert_eq!((server.unfinished_uploads(), &*script.run("pull file -")), (1, "old"));
    script.run("rm -r /");
    assert_eq!(server.unfinished_uploads(), 0);
}
