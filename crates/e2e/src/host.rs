//! What has to happen in the host's network while a test's thread is in the sandbox's: commands and API requests.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, OnceLock, RwLock};

use anyhow::{Context, Result, ensure};
use ashlar_sandbox::Sandbox;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::runtime::{Builder, Runtime};

use crate::paths::{ASHLAR, scratch};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());
static CLIENT: RwLock<Option<kube::Client>> = RwLock::new(None);

/// How a program ended.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Output {
    /// Asserts that `ashlar` failed in an orderly way, with each of `words` in its error.
    #[track_caller]
    pub fn assert_failure(&self, words: &[&str]) {
        let error = self.stderr.split_once("error: ").map_or("", |(_, error)| error);
        assert!(self.status.code() == Some(1) && self.stdout.is_empty(), "{self:#?}");
        assert!(words.iter().all(|word| error.contains(word)), "{words:?} are not all in:\n{}", self.stderr);
    }

    /// Standard output, if the program succeeded.
    pub fn success(self) -> Result<String> {
        ensure!(self.status.success(), "{}\n{}{}", self.status, self.stdout, self.stderr);
        Ok(self.stdout)
    }
}

/// Starts the sandbox on the first call. Must first be called from the host's network.
pub fn sandbox() -> Sandbox {
    static STARTED: OnceLock<Result<Sandbox>> = OnceLock::new();
    match STARTED.get_or_init(|| RUNTIME.block_on(start())) {
        Ok(sandbox) => sandbox.clone(),
        Err(error) => panic!("the sandbox did not start: {error:#}"),
    }
}

async fn start() -> Result<Sandbox> {
    let sandbox = if env::var_os("ASHLAR_HOME").is_some() {
        Sandbox::from_env()?
    } else {
        let sandbox = Sandbox::at(scratch().join("live"))?;
        // Under nextest, the sandbox must outlive this process for the other tests.
        if env::var_os("NEXTEST").is_none() {
            static WIPER: OnceLock<Child> = OnceLock::new();
            let wiper = wipe_at_exit(&sandbox)?;
            WIPER.get_or_init(|| wiper);
        }
        sandbox
    };
    if env::var_os("ASHLAR_TEST_REUSE").is_none() || !sandbox.is_running() {
        run(ashlar(&sandbox, &["up", "--nodes", "3"]), "").await?.success()?;
    }
    Ok(sandbox)
}

/// Wipes the sandbox when this process ends, however it ends: the child's input closes then.
fn wipe_at_exit(sandbox: &Sandbox) -> Result<Child> {
    let mut command = Command::new("sh");
    command.args(["-c", r#"read -r _; exec "$0" down --wipe"#]).arg(&*ASHLAR).env("ASHLAR_HOME", sandbox.home());
    Ok(command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?)
}

/// The `ashlar` command, aimed at `sandbox`.
pub fn ashlar(sandbox: &Sandbox, args: &[&str]) -> Command {
    let mut command = Command::new(&*ASHLAR);
    // `ashlar` would prefer a kubeconfig to the sandbox.
    command.args(args).env("ASHLAR_HOME", sandbox.home()).env_remove("KUBECONFIG");
    command
}

pub async fn spawn<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    RUNTIME.spawn(work).await?
}

pub async fn run(command: Command, input: &str) -> Result<Output> {
    let input = input.to_owned();
    spawn(async move {
        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
        let mut stdin = child.stdin.take().context("no standard input")?;
        // A program may end without reading its input.
        tokio::spawn(async move { stdin.write_all(input.as_bytes()).await });
        Ok(child.wait_with_output().await?.into())
    })
    .await
}

/// A `kubectl port-forward`, which ends when this is dropped.
pub struct Forward {
    /// On the host's loopback.
    pub address: String,
    _process: tokio::process::Child,
}

pub async fn port_forward(sandbox: &Sandbox, command: &str) -> Result<Forward> {
    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", &format!("exec {command}")]).env("ASHLAR_HOME", sandbox.home());
    spawn(async move {
        let mut process = shell.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut line = String::new();
        // Borrowed, because kubectl would die of a closed pipe when it reports the first connection.
        BufReader::new(process.stdout.as_mut().context("no output")?).read_line(&mut line).await?;
        let address = line.split(' ').nth(2).with_context(|| format!("port-forward printed {line:?}"))?.to_owned();
        Ok(Forward { address, _process: process })
    })
    .await
}

/// Reads the kubeconfig again, which may change when the sandbox restarts.
pub async fn reconnect(sandbox: &Sandbox) -> Result<()> {
    let sandbox = sandbox.clone();
    let client = spawn(async move { sandbox.client().await }).await?;
    *CLIENT.write().unwrap() = Some(client);
    Ok(())
}

/// A client whose connections are made from the host's network, whichever thread uses it.
pub fn client() -> kube::Client {
    let forward = tower::service_fn(|request| {
        spawn(async move {
            let client = CLIENT.read().unwrap().clone().context("not connected")?;
            Ok(client.send(request).await?)
        })
    });
    kube::Client::new(forward, "default")
}
