//! Stopping, starting and breaking a sandbox. Each test has a private sandbox.

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, PrivateSandbox, Test, eventually, is_full_size};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::WEB;

/// What the kubelet and kube-proxy set on a machine of their own.
const HOST_SETTINGS: [&str; 5] =
    ["vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops", "kernel/keys/root_maxkeys", "net/ipv4/ip_forward"];

/// A private sandbox, with access to its processes and files.
struct Inspected<'a>(PrivateSandbox<'a>);

impl<'a> Deref for Inspected<'a> {
    type Target = PrivateSandbox<'a>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Inspected<'_> {
    fn write_web(&self) -> Result<()> {
        self.write("web.yaml", &WEB.replace("__NS__", "default"))
    }

    /// Starts the web server if need be, and returns what is on its volume.
    async fn up_with_web(&self, nodes: &str) -> Result<String> {
        self.write_web()?;
        self.run(&["up", "--nodes", nodes, "-f", "web.yaml"]).await?.success()?;
        self.kubectl(&["exec", "web", "--", "cat", "/data/born"]).await
    }

    fn state(&self) -> PathBuf {
        self.sandbox.home().join("sandbox")
    }

    /// The first process, or a machine, of this sandbox and no other.
    fn process(&self, role: &str) -> Result<Pid> {
        let wanted = format!("ashlar\0--sandbox-helper\0{role}\0{}\0", self.state().display());
        let mut processes = fs::read_dir("/proc")?.flatten();
        let found = processes.find(|it| fs::read_to_string(it.path().join("cmdline")).is_ok_and(|line| line == wanted));
        Ok(Pid::from_raw(found.with_context(|| format!("no {role} runs"))?.file_name().to_string_lossy().parse()?))
    }

    fn daemon(&self, machine: &str, program: &str) -> Result<Pid> {
        let parent = self.process(machine)?;
        let children = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"))?;
        let is_wanted =
            |pid: &&str| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it.trim() == program);
        Ok(Pid::from_raw(children.split(' ').find(is_wanted).with_context(|| format!("no {program} runs"))?.parse()?))
    }

    fn cgroups(&self) -> Result<Vec<PathBuf>> {
        let boot = fs::read_to_string(self.state().join("boot.json"))?;
        Ok(boot.split('"').filter(|text| text.starts_with("/sys/fs/cgroup/")).map(PathBuf::from).collect())
    }
}

async fn host_settings(test: &Test) -> Result<Vec<String>> {
    let read = |setting| Ok(fs::read_to_string(Path::new("/proc/sys").join(setting))?);
    test.on_host(async move { HOST_SETTINGS.into_iter().map(read).collect() }).await
}

#[test]
fn a_sandbox_recovers_from_the_death_of_its_processes() {
    Live::concurrent().run(async |t| {
        let private = Inspected(PrivateSandbox::new(t)?);
        let born = private.up_with_web("1").await?;
        let is_back = async |what: &str| {
            let read = async || private.kubectl(&["exec", "web", "--", "cat", "/data/born"]).await;
            assert_eq!(eventually(what, 120, read).await?, born);
            anyhow::Ok(())
        };
        for (machine, program) in [("control", "etcd"), ("node1", "kubelet"), ("node1", "containerd")] {
            kill(private.daemon(machine, program)?, Signal::SIGKILL)?;
        }
        is_back("the daemons to be restarted").await?;
        for machine in ["control", "node1"] {
            kill(private.process(machine)?, Signal::SIGKILL)?;
        }
        is_back("the machines to be restarted").await?;

        kill(private.process("keeper")?, Signal::SIGKILL)?;
        assert_eq!(private.up_with_web("1").await?, born);
        Ok(())
    });
}

#[test]
fn the_control_plane_runs_alone_admits_no_stranger_and_survives_the_loss_of_its_folder() {
    Live::concurrent().run(async |t| {
        let private = Inspected(PrivateSandbox::new(t)?);
        private.write_web()?;
        let summary = private.run(&["up", "--nodes", "0", "-f", "web.yaml"]).await?.success()?;
        assert!(summary.contains("with 0 nodes"), "{summary}");
        assert_eq!(private.kubectl(&["get", "nodes,pods,clusters", "-o=name"]).await?, "pod/web\n");

        let server = private.kubectl(&["config", "view", "-o=jsonpath={.clusters[0].cluster.server}"]).await?;
        assert!(server.starts_with("https://127.0.0.1:"), "{server}");
        let stranger = ["--kubeconfig=/dev/null", "--insecure-skip-tls-verify", "--token=guess", "--server", &server];
        let refusal = private.kubectl(&[&stranger[..], &["get", "--raw=/api"]].concat()).await.unwrap_err();
        assert!(refusal.to_string().contains("must be logged in"), "{refusal}");

        let keeper = private.process("keeper")?;
        eventually("the folder to go", 30, async || Ok(fs::remove_dir_all(private.state())?)).await?;
        private.run(&["up", "--nodes", "0"]).await?.success()?;
        ensure!(private.process("keeper")? != keeper, "the abandoned sandbox still runs");
        assert_eq!(private.kubectl(&["get", "pods", "-o=name"]).await?, "");
        Ok(())
    });
}

mod exclusive {
    use super::*;

    #[test]
    fn data_outlives_a_stop_a_warm_start_is_quick_and_a_wipe_leaves_nothing() {
        Live::exclusive().run(async |t| {
            let private = Inspected(PrivateSandbox::new(t)?);
            let settings = host_settings(t).await?;
            let born = private.up_with_web("3").await?;
            let cgroups = private.cgroups()?;
            let kubeconfig = fs::read_to_string(private.sandbox.kubeconfig()?)?;
            assert_eq!(private.state().metadata()?.permissions().mode() & 0o077, 0, "other users can enter the state");
            assert!(!cgroups.is_empty() && cgroups.iter().all(|cgroup| cgroup.exists()));

            private.run(&["down"]).await?.success()?;
            assert!(private.process("keeper").is_err() && !cgroups.iter().any(|cgroup| cgroup.exists()));
            private.run(&["sandbox", "kubeconfig"]).await?.assert_failure(&["ashlar up"]);

            let began = Instant::now();
            assert_eq!(private.up_with_web("3").await?, born);
            println!("the warm start took {:.1?}", began.elapsed());
            assert!(began.elapsed() <= Duration::from_secs(30) || !is_full_size(), "the warm start is too slow");
            fs::write(private.folder.path().join("copy"), kubeconfig)?;
            assert_eq!(private.kubectl(&["--kubeconfig=copy", "get", "nodes", "-o=name"]).await?.lines().count(), 3);

            private.run(&["down", "--wipe"]).await?.success()?;
            assert!(!private.sandbox.home().exists() && !cgroups.iter().any(|cgroup| cgroup.exists()));
            assert_eq!(host_settings(t).await?, settings);
            assert!(t.sandbox.is_running(), "the other sandbox was stopped too");
            Ok(())
        });
    }
}
