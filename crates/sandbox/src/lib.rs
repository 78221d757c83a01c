//! A local Kubernetes in namespaces of its own, and its images.
//!
//! ```text
//! ashlar up ── starts ──> supervisor ──> control machine: etcd, API server, controllers, DNS
//!                           │       └──> node machines:   containerd, kubelet, kube-proxy, pods
//!                           └── serves volumes, load balancers and images
//! ```
//!
//! The supervisor and the machines are the calling program itself, started again with a special argument.

#[cfg(not(target_os = "linux"))]
compile_error!(
    "Ashlar's sandbox is made of Linux namespaces and cgroups. Build and run it in a Linux virtual machine."
);

mod cgroup;
mod containers;
mod faults;
mod home;
mod host;
mod images;
mod lifecycle;
mod machine;
mod network;
mod packages;
mod pki;
mod process;
mod progress;
mod readiness;
mod supervisor;

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, setns};

pub use faults::Loss;
use home::{Boot, State};
pub use images::{ImageReport, ImageState, archive_programs, has_recipe};
pub use machine::MAX_NODES;
use machine::Machine;
use packages::BuildContext;
pub use pki::install_tls_provider;
use process::PidLock;
pub use progress::{OnProgress, Progress};
pub use supervisor::object_store::Bucket;

const DEFAULT_HOME: &str = "/var/lib/ashlar";
const DEFAULT_CACHE: &str = "/var/cache/ashlar";

/// Call first in `main`, before any thread or runtime starts. Returns `Some` when this process was one of the
/// sandbox's own helpers and has finished.
pub fn run_helper() -> Option<ExitCode> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [marker, role, folder] = arguments.as_slice() else { return None };
    if marker != process::HELPER_ARGUMENT {
        return None;
    }
    match run_role(&role.to_string_lossy(), &State::new(folder.into())) {
        Ok(()) => Some(ExitCode::SUCCESS),
        Err(error) => {
            eprintln!("{error:#}");
            Some(ExitCode::FAILURE)
        }
    }
}

fn run_role(role: &str, state: &State) -> Result<()> {
    ensure!(std::process::id() == 1, "only `ashlar up` starts the sandbox's processes");
    match Machine::named(role) {
        Some(machine) => machine.run(state),
        None if role == process::SUPERVISOR_ROLE => supervisor::run(state),
        None => bail!("the sandbox has no process called {role}"),
    }
}

/// A sandbox, running or not. Any number may run side by side, each in its own home.
#[derive(Clone, Debug)]
pub struct Sandbox {
    home: PathBuf,
    state: State,
    /// The folder of downloads and built images, which all sandboxes share.
    cache: PathBuf,
}

impl Sandbox {
    /// The sandbox in `ASHLAR_HOME`, or in the default place.
    pub fn from_env() -> Result<Self> {
        Self::at(folder_setting("ASHLAR_HOME", DEFAULT_HOME))
    }

    /// The sandbox in `home`. Nothing is created or started.
    pub fn at(home: impl AsRef<Path>) -> Result<Self> {
        let absolute = |path: &Path| std::path::absolute(path).with_context(|| format!("cannot locate {path:?}"));
        let home = absolute(home.as_ref())?;
        let cache = absolute(&folder_setting("ASHLAR_CACHE", DEFAULT_CACHE))?;
        // kubectl would read the kubeconfig's path as a list, find none of it, and try a default server instead.
        ensure!(
            !home.to_string_lossy().contains(':'),
            "the path {} has a colon. Set ASHLAR_HOME to one without",
            home.display()
        );
        Ok(Self { state: State::new(home.join("sandbox")), home, cache })
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn is_running(&self) -> bool {
        PidLock::holder(&self.state.pid_lock()).is_some()
    }

    /// Starts or repairs the sandbox, and returns its number of nodes once it can run pods.
    ///
    /// Without `nodes`, the sandbox keeps the number of nodes that it had last time.
    pub async fn up(&self, nodes: Option<u8>, progress: OnProgress<'_>) -> Result<u8> {
        lifecycle::up(self, nodes, progress).await
    }

    /// Stops the sandbox. With `wipe`, removes its data too.
    pub async fn down(&self, wipe: bool, progress: OnProgress<'_>) -> Result<()> {
        lifecycle::down(self, wipe, progress).await
    }

    /// Returns the path of the administrator's kubeconfig. Fails when the sandbox is not running.
    pub fn kubeconfig(&self) -> Result<PathBuf> {
        self.boot()?;
        // Given a path without a file, kubectl would try a default server instead.
        let path = self.state.kubeconfig();
        ensure!(path.exists(), "{} is missing. `ashlar up` writes it again", path.display());
        Ok(path)
    }

    pub async fn client(&self) -> Result<kube::Client> {
        pki::client(&self.kubeconfig()?).await
    }

    /// The kubectl of the sandbox's version of Kubernetes.
    pub fn kubectl(&self) -> Result<PathBuf> {
        Ok(packages::programs::kubectl(&self.boot()?.programs))
    }

    /// Returns the root of the tree that holds Kubernetes and etcd, after downloading them if needed.
    pub async fn programs(&self, progress: OnProgress<'_>) -> Result<PathBuf> {
        BuildContext::run(&self.cache, progress, packages::programs::install).await
    }

    /// Returns the path of SeaweedFS, an S3 server, after downloading it if needed. The sandbox need not be running.
    pub async fn seaweedfs(&self, progress: OnProgress<'_>) -> Result<PathBuf> {
        BuildContext::run(&self.cache, progress, packages::programs::seaweedfs).await
    }

    /// Returns the path of MinIO, after downloading it if needed.
    pub async fn minio(&self, progress: OnProgress<'_>) -> Result<PathBuf> {
        BuildContext::run(&self.cache, progress, packages::programs::minio).await
    }

    /// Returns the path of Helm, after downloading it if needed.
    pub async fn helm(&self, progress: OnProgress<'_>) -> Result<PathBuf> {
        BuildContext::run(&self.cache, progress, packages::programs::helm).await
    }

    /// Starts an S3 server that pods can reach. From now on it starts with the sandbox.
    pub async fn start_object_store(&self, progress: OnProgress<'_>) -> Result<Bucket> {
        self.boot()?;
        let program = self.seaweedfs(progress).await?;
        progress(Progress::Step("Starting the S3 server".into()));
        supervisor::object_store::request(&self.state, program, self.object_store_folder()).await
    }

    /// Installs the snapshot CRDs. The sandbox imitates their controller and driver from then on.
    pub async fn enable_snapshots(&self, progress: OnProgress<'_>) -> Result<()> {
        self.boot()?;
        let crds = BuildContext::run(&self.cache, progress, supervisor::snapshots::download_crds).await?;
        supervisor::snapshots::install(&self.client().await?, &crds).await
    }

    pub fn object_store_folder(&self) -> PathBuf {
        self.home.join("s3")
    }

    /// Imports an OCI or `docker save` archive into every node, and returns the names of its images.
    pub async fn load(&self, archive: &Path) -> Result<Vec<String>> {
        let state = self.state.clone();
        let nodes = self.boot()?.nodes;
        let archive = archive.to_owned();
        let load = move || {
            let names = images::import(&state, &archive)?;
            for node in Machine::nodes(nodes) {
                names.iter().try_for_each(|name| containers::pull(&state, node, name))?;
            }
            Ok(names)
        };
        tokio::task::spawn_blocking(load).await?
    }

    /// Writes one of the images that the sandbox builds to an archive. The sandbox need not be running.
    pub async fn save(&self, image: &str, archive: &Path, progress: OnProgress<'_>) -> Result<()> {
        host::require_root()?;
        let name = images::parse_name(image)?;
        let archive = archive.to_owned();
        BuildContext::run(&self.cache, progress, move |ctx| images::export(ctx, &name, &archive)).await
    }

    /// Makes an image that holds only the given programs, and returns its name, `repository:<content hash>`.
    ///
    /// Each entry of `programs` is a path in the image and a file on the host.
    pub async fn image_from_files(&self, repository: &str, programs: &[(&str, &Path)]) -> Result<String> {
        let state = self.state.clone();
        let repository = repository.to_owned();
        let programs: Vec<_> =
            programs.iter().map(|(destination, file)| (PathBuf::from(destination), file.to_path_buf())).collect();
        tokio::task::spawn_blocking(move || images::of_programs(&state, &repository, &programs)).await?
    }

    /// The reports for those of `images` (as pods spell them) that the sandbox has built or tried to build.
    pub fn image_reports<'a>(&self, images: impl IntoIterator<Item = &'a str>) -> Vec<ImageReport> {
        let Ok(boot) = self.boot() else { return Vec::new() };
        images.into_iter().filter_map(|image| images::report(&self.state, &boot.cache, image)).collect()
    }

    /// Moves the calling thread, and threads and processes that it starts later, into the sandbox's network.
    pub fn enter_network(&self) -> Result<()> {
        let supervisor = PidLock::holder(&self.state.pid_lock()).ok_or_else(|| self.not_running())?;
        setns(process::namespace(supervisor, "net")?, CloneFlags::CLONE_NEWNET)
            .context("cannot enter the sandbox's network")
    }

    /// The address of the cluster's DNS server, inside the sandbox's network.
    pub fn name_server(&self) -> std::net::Ipv4Addr {
        network::GATEWAY
    }

    /// Sends SIGKILL to the first process of a container.
    pub async fn kill_container(&self, namespace: &str, pod: &str, container: &str) -> Result<()> {
        self.signal_container(namespace, pod, container, "SIGKILL").await
    }

    /// Sends a signal, such as `SIGSTOP`, to the first process of a container.
    pub async fn signal_container(&self, namespace: &str, pod: &str, container: &str, signal: &str) -> Result<()> {
        containers::signal(&self.state, self.client().await?, [namespace, pod, container], signal).await
    }

    /// Disconnects a node from the network, or reconnects it. Its pods keep running.
    pub fn connect_node(&self, name: &str, is_connected: bool) -> Result<()> {
        let node = machine::Machine::named(name).with_context(|| format!("there is no node {name}"))?;
        machine::control_ip(&self.state, &["link", "set", &node.to_string(), if is_connected { "up" } else { "down" }])
    }

    /// The record of the running boot.
    fn boot(&self) -> Result<Boot> {
        host::require_root()?;
        let boot = if self.is_running() { self.state.boot()? } else { None };
        boot.ok_or_else(|| self.not_running())
    }

    fn not_running(&self) -> anyhow::Error {
        anyhow::anyhow!("no sandbox is running in {}. Start it with `ashlar up`", self.home.display())
    }
}

fn folder_setting(variable: &str, default: &str) -> PathBuf {
    env::var_os(variable).filter(|value| !value.is_empty()).unwrap_or_else(|| default.into()).into()
}
