//! The harness of the live tests. It gives each test a running sandbox, a namespace, and a thread inside the
//! cluster's network.
//!
//! ```ignore
//! #[test]
//! fn a_cache_starts() {
//!     Live::concurrent().run(async |t| {
//!         t.apply(include_str!("../../examples/redis.yaml")).await?;
//!         t.wait_running("cache").await?;
//!         Ok(())
//!     });
//! }
//! ```
//!
//! The tests are modules of `tests/live`, in the root package, and not in this crate: Cargo rebuilds the three
//! programs only for tests of the package that owns them. `docs/testing.md` says how to run and add tests.

mod diagnostics;
mod host;
mod network;
mod objects;
mod paths;
mod private;
mod size;
mod waiting;

use std::fs::File;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::path::Path;
use std::sync::{Mutex, PoisonError, RwLock};
use std::time::{Duration, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ashlar_sandbox::Sandbox;
use futures::FutureExt;
use serde_json::{Value, json};

pub use host::{Forward, Output, ashlar};
pub use objects::{TOPOLOGY_KINDS, name, resource, uid};
pub use paths::{repository, scenario, shared};
pub use private::PrivateSandbox;
pub use size::{is_full_size, size};
pub use waiting::{eventually, is_pod_ready, waits};

const POD_SECURITY: &str = "pod-security.kubernetes.io/enforce";
pub const SYSTEM_NAMESPACE: &str = "ashlar-system";

/// Keeps exclusive tests alone under `cargo test`, where all tests are threads of one process. nextest gives each
/// test a process, and does this job itself.
static RUNNING: RwLock<()> = RwLock::new(());

/// How a test is to be run.
pub struct Live {
    is_exclusive: bool,
    namespace: Option<&'static str>,
    pod_security: &'static str,
}

impl Live {
    /// For a test that stays in its namespace, and so can run beside others.
    pub fn concurrent() -> Self {
        Self { is_exclusive: false, namespace: None, pod_security: "restricted" }
    }

    /// For a test that restarts the sandbox or the operator, or that measures time. The test must be in a module
    /// named `exclusive`, which is how nextest knows to run it alone.
    pub fn exclusive() -> Self {
        assert!(has_exclusive_name(), "an exclusive test must be in a module named `exclusive`");
        Self { is_exclusive: true, ..Self::concurrent() }
    }

    /// For manifests that name their namespace. A test waits while another test uses that namespace.
    pub fn in_namespace(self, namespace: &'static str) -> Self {
        Self { namespace: Some(namespace), ..self }
    }

    /// For host networking, and for other people's definitions that run as root.
    pub fn unrestricted(self) -> Self {
        Self { pod_security: "privileged", ..self }
    }

    /// Runs `body` on a thread that reaches pods, Services and their DNS names directly. An error or a panic
    /// fails the test and prints the state of its namespace.
    pub fn run(self, body: impl AsyncFnOnce(&Test) -> Result<()> + Send) {
        let sandbox = host::sandbox();
        let namespace = self.namespace.map_or_else(fresh_namespace, str::to_owned);
        let _alone = self.is_exclusive.then(|| RUNNING.write().unwrap_or_else(PoisonError::into_inner));
        let _beside_others = (!self.is_exclusive).then(|| RUNNING.read().unwrap_or_else(PoisonError::into_inner));
        let _namespace = self.namespace.map(|name| reserve_namespace(name).expect("cannot reserve the namespace"));
        // A thread of its own, because it never leaves the sandbox's network.
        let outcome = thread::scope(|scope| scope.spawn(|| self.run_here(sandbox, namespace, body)).join());
        if let Err(error) = outcome.unwrap_or_else(|panic| resume_unwind(panic)) {
            panic!("{error:#}");
        }
    }

    fn run_here(&self, sandbox: Sandbox, namespace: String, body: impl AsyncFnOnce(&Test) -> Result<()>) -> Result<()> {
        // An idle helper thread would stay in the old network when the sandbox restarts.
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().thread_keep_alive(Duration::ZERO).build()?;
        runtime.block_on(async {
            let test = Test { namespace, client: host::client(), sandbox, definitions: Mutex::default() };
            test.reconnect().await?;
            test.create_namespace(self.pod_security).await?;
            let started = std::time::Instant::now();
            let outcome = AssertUnwindSafe(body(&test)).catch_unwind().await;
            println!("the test took {:.0?} in the namespace {}", started.elapsed(), test.namespace);
            let has_passed = matches!(outcome, Ok(Ok(())));
            if !has_passed {
                test.print_diagnostics().await;
            }
            let is_kept = !has_passed && env::var_os("ASHLAR_TEST_KEEP").is_some();
            let cleaned = if is_kept { Ok(()) } else { test.clean_up().await.context("cleaning up") };
            outcome.unwrap_or_else(|panic| resume_unwind(panic)).and(cleaned)
        })
    }
}

fn has_exclusive_name() -> bool {
    thread::current().name().is_some_and(|test| test.split("::").any(|module| module == "exclusive"))
}

/// Blocks while another test holds the namespace. A nextest group cannot express this, as a test is in only one group.
fn reserve_namespace(name: &str) -> Result<File> {
    let lock = File::create(paths::scratch().join(format!("namespace-{name}.lock")))?;
    lock.lock()?;
    Ok(lock)
}
/// Names the namespace after the running test.
fn fresh_namespace() -> String {
    let thread = thread::current();
    let words = thread.name().unwrap_or("test").replace("exclusive::", "").replace("::", "-").replace('_', "-");
    let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    format!("{words:.20}-{:06x}", micros & 0xff_ffff)
}

/// A running test. Its methods act in its namespace.
pub struct Test {
    pub namespace: String,
    /// Keeps working when the sandbox restarts.
    pub client: kube::Client,
    pub sandbox: Sandbox,
    /// The objects that the test applied outside its namespace, as kubectl names them.
    definitions: Mutex<Vec<String>>,
}

impl Test {
    /// Runs the `ashlar` command, as a user on the host would.
    pub async fn ashlar(&self, args: &[&str]) -> Result<Output> {
        host::run(host::ashlar(&self.sandbox, args), "").await
    }

    /// Runs `ashlar up` on manifests, with `__NS__` replaced by the test's namespace.
    pub async fn up(&self, manifests: &str, timeout: &str) -> Result<Output> {
        let command = host::ashlar(&self.sandbox, &["up", "--timeout", timeout, "-f", "-"]);
        host::run(command, &manifests.replace("__NS__", &self.namespace)).await
    }

    /// Starts a shell command that runs `kubectl port-forward` on the host, and waits until it listens.
    pub async fn port_forward(&self, command: &str) -> Result<Forward> {
        host::port_forward(&self.sandbox, command).await
    }

    /// Runs a program on the host, with this sandbox's kubectl first on its PATH and `input` as standard input.
    pub async fn run(&self, mut command: std::process::Command, input: &str) -> Result<Output> {
        let kubectl = self.sandbox.kubectl()?;
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = kubectl.parent().map(Path::to_owned).into_iter().chain(env::split_paths(&path));
        command.env("PATH", env::join_paths(folders)?).env("KUBECONFIG", self.sandbox.kubeconfig()?);
        command.env("KUBECACHEDIR", paths::scratch().join("kubectl"));
        command.env("ASHLAR_HOME", self.sandbox.home());
        host::run(command, input).await
    }

    /// Runs `work` in the host's network.
    pub async fn on_host<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        host::spawn(work).await
    }

    /// Runs kubectl in the test's namespace, and returns what it printed.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.kubectl_with_input(args, "").await
    }

    pub async fn kubectl_with_input(&self, args: &[&str], input: &str) -> Result<String> {
        let mut command = std::process::Command::new(self.sandbox.kubectl()?);
        command.args(["--namespace", &self.namespace]).args(args);
        self.run(command, input).await?.success().with_context(|| format!("kubectl {}", args.join(" ")))
    }

    /// Runs `ashlar down`, then `ashlar up` with `up_args`. Only for [`Live::exclusive`] tests.
    pub async fn restart_sandbox(&self, up_args: &[&str]) -> Result<()> {
        self.ashlar(&["down"]).await?.success()?;
        let up = self.ashlar(&[&["up"], up_args].concat()).await?;
        self.reconnect().await?;
        up.success().map(drop)
    }

    /// Wipes the sandbox, and starts it with `up_args` and the test's namespace. Only for [`Live::exclusive`] tests.
    pub async fn renew_sandbox(&self, up_args: &[&str]) -> Result<()> {
        self.ashlar(&["down", "--wipe"]).await?.success()?;
        self.ashlar(&[&["up", "--nodes", "3"], up_args].concat()).await?.success()?;
        self.reconnect().await?;
        self.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}})).await
    }

    /// Enters the sandbox's network again, for a test that has restarted the sandbox in its own way.
    pub async fn reconnect(&self) -> Result<()> {
        host::reconnect(&self.sandbox).await?;
        network::enter(self)
    }

    /// Sends SIGKILL to a container's first process. The kubelet starts the container again.
    pub async fn kill_container(&self, pod: &str, container: &str) -> Result<()> {
        self.signal_container(pod, container, "SIGKILL").await
    }

    pub async fn signal_container(&self, pod: &str, container: &str, signal: &'static str) -> Result<()> {
        let sandbox = self.sandbox.clone();
        let namespace = self.namespace.clone();
        let pod = pod.to_owned();
        let container = container.to_owned();
        host::spawn(async move { sandbox.signal_container(&namespace, &pod, &container, signal).await }).await
    }

    /// Only for [`Live::exclusive`] tests.
    pub async fn connect_node(&self, node: &str, is_connected: bool) -> Result<()> {
        let sandbox = self.sandbox.clone();
        let node = node.to_owned();
        host::spawn(async move { sandbox.connect_node(&node, is_connected) }).await
    }

    pub async fn operator_metrics(&self) -> Result<String> {
        let path =
            format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/pods/{}:8081/proxy/metrics", self.operator_pod().await?);
        self.kubectl(&["get", "--raw", &path]).await
    }

    /// Sends SIGKILL to the operator. Only for [`Live::exclusive`] tests.
    pub async fn kill_operator(&self) -> Result<()> {
        let sandbox = self.sandbox.clone();
        let pod = self.operator_pod().await?;
        host::spawn(async move { sandbox.kill_container(SYSTEM_NAMESPACE, &pod, "operator").await }).await
    }

    /// The operator's log since its last start, a JSON object on each line.
    pub async fn operator_log(&self) -> Result<String> {
        self.kubectl(&["logs", "--namespace", SYSTEM_NAMESPACE, &self.operator_pod().await?]).await
    }

    /// Only for [`Live::exclusive`] tests.
    pub async fn scale_operator(&self, replicas: u8) -> Result<()> {
        let operator = ["--namespace", SYSTEM_NAMESPACE, "deployment/ashlar-operator"];
        self.kubectl(&[&["scale", &format!("--replicas={replicas}")], &operator[..]].concat()).await?;
        self.kubectl(&[&["rollout", "status", "--timeout=120s"], &operator[..]].concat()).await.map(drop)
    }

    pub async fn operator_mebibytes(&self) -> Result<u64> {
        let metrics = self.operator_metrics().await?;
        let bytes = metrics.lines().find_map(|line| line.strip_prefix("process_resident_memory_bytes "));
        Ok(bytes.context("no such metric")?.parse::<u64>()? >> 20)
    }

    async fn operator_pod(&self) -> Result<String> {
        let pods = self.list_in(SYSTEM_NAMESPACE, "Pod", "app.kubernetes.io/name=ashlar-operator").await?;
        let pod = pods.iter().find(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        Ok(name(pod.context("the operator has no pod")?).to_owned())
    }

    async fn create_namespace(&self, pod_security: &str) -> Result<()> {
        let labels = json!({"metadata": {"labels": {POD_SECURITY: pod_security}}});
        if self.namespace == "default" {
            self.empty_default_namespace().await?;
        } else {
            self.delete("Namespace", &self.namespace).await?;
            self.wait_gone("Namespace", &self.namespace).await?;
            self.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}})).await?;
        }
        self.patch("Namespace", &self.namespace, labels).await?;
        self.wait_for("ServiceAccount", "default", 60, |_| true).await.map(drop)
    }

    async fn empty_default_namespace(&self) -> Result<()> {
        self.kubectl(&["delete", "clusters.apps.kubeblocks.io", "--all", "--timeout=180s"]).await.map(drop)
    }

    async fn clean_up(&self) -> Result<()> {
        if self.namespace == "default" {
            self.empty_default_namespace().await?;
            self.patch("Namespace", "default", json!({"metadata": {"labels": {POD_SECURITY: null}}})).await?;
        } else {
            self.delete("Namespace", &self.namespace).await?;
        }
        let definitions = self.definitions.lock().unwrap().clone();
        if !definitions.is_empty() {
            let names = definitions.iter().map(String::as_str);
            let args: Vec<_> = ["delete", "--wait=false", "--ignore-not-found"].into_iter().chain(names).collect();
            self.kubectl(&args).await?;
        }
        // An engine still uses the processor while it stops, which would slow the next test down.
        let runs_an_engine = |pod: &Value| !pod["spec"]["containers"][0]["image"].to_string().contains("local/");
        eventually("the test's pods to end", 180, async || {
            let mut pods = self.list("Pod", "").await?;
            pods.retain(runs_an_engine);
            ensure!(pods.is_empty(), "{:?} remain", pods.iter().map(name).collect::<Vec<_>>());
            Ok(())
        })
        .await
    }
}
