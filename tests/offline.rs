//! The commands that need no cluster, as a user runs them.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use serde_json::{Value, json};

const REDIS: &str = include_str!("../examples/redis.yaml");

/// Runs in a folder with these files, as a user who is not root.
fn ashlar(files: &[(&str, &[u8])], args: &[&str]) -> (Option<i32>, String, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    files.iter().for_each(|(name, content)| fs::write(folder.path().join(name), content).unwrap());
    // The user may not be able to enter the folders above the program, so it runs from an open file.
    let program = fs::File::open(env!("CARGO_BIN_EXE_ashlar")).unwrap();
    let mut command = Command::new(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&program)));
    if nix::unistd::geteuid().is_root() {
        command.uid(65534).gid(65534);
    }
    command.args(args).current_dir(&folder).env("ASHLAR_HOME", "/nonexistent");
    command.stdin(fs::File::open(folder.path().join(files[0].0)).unwrap());
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn check_reports_every_file_of_a_folder_and_exits_with_1_only_for_faults() {
    let typo = REDIS.replace("replicas:", "replcas:");
    let bomb: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    let bomb = format!("a0: &a0 x\n{bomb}");
    let files = [("bomb.yaml", bomb.as_bytes()), ("broken.yml", b"a: 1\nb: c: d"), ("typo.yaml", typo.as_bytes())];
    let (code, output, _) = ashlar(&files, &["check", "-f", ".", "-o", "json"]);
    let report: Value = output.parse().unwrap();
    let findings = report["findings"].as_array().unwrap();
    assert!(code == Some(1) && report["ok"] == false && findings.len() == 3, "{report}");
    assert!(findings[0]["message"].as_str().unwrap().contains("limit"), "{report}");
    assert_eq!([&findings[1]["file"], &findings[2]["field"]], ["./broken.yml", "spec.componentSpecs[0].replcas"]);
    assert_eq!([&findings[1]["line"], &findings[2]["line"]], [2, 12]);

    let (code, output, _) = ashlar(&[("proxy", include_bytes!("../examples/camellia.yaml"))], &["check", "-f", "-"]);
    assert!(code == Some(0) && output.starts_with("standard input:12: note: Cluster front"), "{output}");
}

#[test]
fn plan_prints_the_same_however_the_file_was_saved_and_nothing_for_a_faulty_one() {
    let windows = format!("\u{feff}{}", REDIS.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let plan = |content: &[u8]| ashlar(&[("a", content)], &["plan", "-f", "a"]);
    let clean = plan(REDIS.as_bytes());
    assert!(clean.0 == Some(0) && clean.1.contains("name: cache-redis-0"), "{clean:?}");
    assert!(plan(windows.as_bytes()) == clean && plan(&utf16) == clean);

    let (code, output, error) = plan(REDIS.replace("replicas: 1", "replicas: 5000").as_bytes());
    assert!(code == Some(1) && output.is_empty() && error.contains("a:12: fault"), "{error}");
}

#[test]
fn a_proxy_is_used_where_kubectl_would_use_it() {
    for (is_in_kubeconfig, exempt, wanted) in
        [(false, "127.0.0.1", "server"), (false, "", "server"), (true, "", "proxy")]
    {
        let listeners = ["server", "proxy"].map(|name| (name, TcpListener::bind("127.0.0.1:0").unwrap()));
        listeners.iter().for_each(|(_, it)| it.set_nonblocking(true).unwrap());
        let [server, proxy] = listeners.each_ref().map(|(_, it)| format!("http://{}", it.local_addr().unwrap()));
        let kubeconfig = json!({
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": server, "proxy-url": is_in_kubeconfig.then_some(&proxy)}}],
            "users": [{"name": "a", "user": {}}],
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, kubeconfig.to_string()).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_ashlar"));
        command.args(["list", "--context", "a", "--kubeconfig"]).arg(file.path()).stderr(Stdio::null());
        command.env("HTTPS_PROXY", &proxy).env("NO_PROXY", exempt).env_remove("no_proxy");
        let mut child = command.spawn().unwrap();
        let reached = (0..600).find_map(|_| {
            thread::sleep(Duration::from_millis(50));
            listeners.iter().find(|(_, it)| it.accept().is_ok()).map(|(name, _)| *name)
        });
        let _ = child.kill();
        child.wait().unwrap();
        assert_eq!(reached, Some(wanted), "NO_PROXY={exempt}");
    }
}

/// `ASHLAR_ADD_ONS` holds a folder for each add-on, with its rendered chart and a Cluster.
#[test]
#[ignore = "needs ASHLAR_ADD_ONS"]
fn each_add_on_is_accepted_and_its_cluster_gets_pods() {
    let folders = fs::read_dir(env::var("ASHLAR_ADD_ONS").expect("ASHLAR_ADD_ONS")).unwrap();
    let folders = Vec::from_iter(folders.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()));
    let mut misses = 0;
    for folder in &folders {
        let plan = Command::new(env!("CARGO_BIN_EXE_ashlar")).args(["plan", "-f"]).arg(folder).output().unwrap();
        let objects = String::from_utf8_lossy(&plan.stdout);
        let remarks = String::from_utf8_lossy(&plan.stderr);
        if !objects.contains("\nkind: Pod\n") || remarks.contains("it is not in the input") {
            println!("{}:\n{remarks}", folder.display());
            misses += 1;
        }
    }
    println!("{} of {} are planned", folders.len() - misses, folders.len());
    assert!(misses == 0 && !folders.is_empty());
}

/// `ASHLAR_RABBITMQ_EXAMPLES` is the folder `docs/examples` of RabbitMQ's cluster operator.
#[test]
#[ignore = "needs ASHLAR_RABBITMQ_EXAMPLES"]
fn the_examples_of_the_cluster_operator_pass_the_check() {
    let folders = fs::read_dir(env::var("ASHLAR_RABBITMQ_EXAMPLES").expect("ASHLAR_RABBITMQ_EXAMPLES")).unwrap();
    let files = folders.flatten().flat_map(|folder| fs::read_dir(folder.path())).flatten().flatten();
    let is_broker = |path: &_| fs::read_to_string(path).is_ok_and(|text| text.contains("\nkind: RabbitmqCluster\n"));
    let paths = files.map(|file| file.path()).filter(|path| path.extension().is_some_and(|ending| ending == "yaml"));
    let paths = Vec::from_iter(paths.filter(is_broker));
    let check = |path| Command::new(env!("CARGO_BIN_EXE_ashlar")).args(["check", "-f"]).arg(path).output().unwrap();
    let misses = paths.iter().map(check).filter(|output| !output.status.success());
    let misses = Vec::from_iter(misses.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()));
    println!("{} of {} pass\n{}", paths.len() - misses.len(), paths.len(), misses.concat());
    assert!(paths.len() > 20 && misses.iter().all(|miss| miss.contains("has RabbitMQ 3.9")));
}
