//! The state of one agent, and the services that it offers to a driver.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context as _;
use ashlar_protocol::{Configuration, REVISION, Report, Waiting, access::Access, failover::ReplicaStatus, pod};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{Declarations, text::Secrets};

/// For running outside a pod: a folder that stands in for `/`. The agent then listens on the pod's address only.
pub const ROOT_VARIABLE: &str = "ASHLAR_ROOT";

/// The identity of this pod. A field is empty when its variable is not set.
#[derive(Clone, Debug)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub namespace: String,
    pub fqdn: String,
    pub ip: String,
    pub host_ip: String,
    pub node: String,
}

/// A cheap handle to the agent.
#[derive(Clone)]
pub struct Context(Arc<State>);

struct State {
    pod: Pod,
    environment: BTreeMap<String, String>,
    configuration: watch::Sender<Option<Arc<Configuration>>>,
    report: watch::Sender<Report>,
    declarations: Declarations,
    ready: watch::Sender<bool>,
    probe_requests: watch::Sender<()>,
    stopping: CancellationToken,
    secrets: Secrets,
}

#[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

impl Context {
    /// Takes the container's environment. Tests pass their own, with [`ROOT_VARIABLE`] in it.
    pub fn new(environment: BTreeMap<String, String>) -> Self {
        // HTTP clients, which drivers make too, take the process's default.
        let _ = cryptography().install_default();
        let get = |name: &str| environment.get(name).cloned().unwrap_or_default();
        let pod = Pod {
            name: get(pod::env::POD_NAME),
            uid: get(pod::env::POD_UID),
            namespace: get(pod::env::NAMESPACE),
            fqdn: get(pod::env::POD_FQDN),
            ip: get(pod::env::POD_IP),
            host_ip: get(pod::env::HOST_IP),
            node: get(pod::env::NODE_NAME),
        };
        let secrets = Secrets::default();
        secrets.add_passwords(&environment);
        Self(Arc::new(State {
            pod,
            environment,
            configuration: watch::Sender::default(),
            report: watch::Sender::new(Report { revision: REVISION, ..Default::default() }),
            declarations: Declarations::default(),
            ready: watch::Sender::new(false),
            probe_requests: watch::Sender::default(),
            stopping: CancellationToken::new(),
            secrets,
        }))
    }

    pub fn pod(&self) -> &Pod {
        &self.0.pod
    }

    /// Resolves an absolute path of the pod. The path is unchanged unless [`ROOT_VARIABLE`] is set.
    pub fn path(&self, in_pod: &str) -> PathBuf {
        let root = self.0.environment.get(ROOT_VARIABLE).map_or("/", String::as_str);
        Path::new(root).join(in_pod.trim_start_matches('/'))
    }

    /// A variable's newest value: from the operator's last configuration, or else from the container's environment.
    pub fn var(&self, name: &str) -> Option<String> {
        let configuration = self.configuration();
        let pushed = configuration
            .as_ref()
            .and_then(|configuration| configuration.credentials.get(name).or_else(|| configuration.vars.get(name)));
        pushed.or_else(|| self.0.environment.get(name)).cloned()
    }

    /// Like [`Self::var`], with an error that names the variable.
    pub fn require(&self, name: &str) -> anyhow::Result<String> {
        self.var(name).with_context(|| format!("the variable {name} is not set"))
    }

    /// The container's environment as it was at the start.
    pub fn container_environment(&self) -> &BTreeMap<String, String> {
        &self.0.environment
    }

    /// None until the operator has connected for the first time since this container started.
    pub fn configuration(&self) -> Option<Arc<Configuration>> {
        self.0.configuration.borrow().clone()
    }

    /// A receiver that is notified whenever [`Self::configuration`], and so perhaps [`Self::var`], changes.
    pub fn watch_configuration(&self) -> watch::Receiver<Option<Arc<Configuration>>> {
        self.0.configuration.subscribe()
    }

    /// Puts a configuration in force, as the operator does.
    pub fn configure(&self, configuration: Configuration) {
        self.update_report(|report| report.rejects_configuration = false);
        self.0.secrets.add_credentials(&configuration.credentials);
        for password in configuration.accounts.values().chain(&configuration.pooler_password) {
            self.add_secret(password);
        }
        self.0.configuration.send_if_modified(|current| replace(current, Some(Arc::new(configuration))));
    }

    /// The databases and logins that the operator has declared.
    pub fn declarations(&self) -> &Declarations {
        &self.0.declarations
    }

    /// Reports which [`Configuration::access`] is in force.
    pub fn set_access(&self, access: Option<Access>) {
        self.0.report.send_if_modified(|report| replace(&mut report.access, access.map(Box::new)));
    }

    /// Sets the answer of `/ready`, which starts as false.
    pub fn set_ready(&self, ready: bool) {
        self.0.ready.send_if_modified(|current| replace(current, ready));
    }

    pub fn is_ready(&self) -> bool {
        *self.0.ready.borrow()
    }

    /// Reports why the engine is not serving, or is degraded. Repeating the same value costs nothing.
    pub fn set_waiting(&self, waiting: Option<Waiting>) {
        let waiting = waiting.map(|Waiting { message, remedy }| Waiting {
            message: self.sanitize(&message),
            remedy: self.sanitize(&remedy),
        });
        if self.0.report.send_if_modified(|report| replace(&mut report.waiting, waiting.clone())) {
            match waiting {
                Some(waiting) => tracing::info!("waiting: {}", waiting.message),
                None => tracing::info!("no longer waiting"),
            }
        }
    }

    /// Replaces the lasting facts that users should know.
    pub fn set_notices(&self, notices: Vec<String>) {
        let notices = notices.iter().map(|notice| self.sanitize(notice)).collect();
        self.0.report.send_if_modified(|report| replace(&mut report.notices, notices));
    }

    /// Reports, for each pod, the data that would be lost with that pod's volume.
    pub fn set_unreplicated_data(&self, by_pod: BTreeMap<String, String>) {
        let by_pod = by_pod.into_iter().map(|(pod, data)| (pod, self.sanitize(&data))).collect();
        self.0.report.send_if_modified(|report| replace(&mut report.unreplicated_data, by_pod));
    }

    /// Reports how far the engine has come with its desired role.
    pub fn set_replica_status(&self, status: ReplicaStatus) {
        self.0.report.send_if_modified(|report| replace(&mut report.replica_status, Some(Box::new(status))));
    }

    /// Runs the probes now instead of at their next period, so that a new role reaches the operator at once.
    pub fn probe_now(&self) {
        self.0.probe_requests.send_replace(());
    }

    /// A receiver of the report that the operator gets.
    pub fn watch_report(&self) -> watch::Receiver<Report> {
        self.0.report.subscribe()
    }

    /// Resolves once the pod has been asked to stop.
    pub async fn stopping(&self) {
        self.0.stopping.cancelled().await;
    }

    pub fn is_stopping(&self) -> bool {
        self.0.stopping.is_cancelled()
    }

    /// Asks the driver to stop, as SIGTERM does.
    pub fn stop(&self) {
        self.0.stopping.cancel();
    }

    /// Masks a value in all reports and logs from now on. The configuration's credentials are masked without this.
    pub fn add_secret(&self, value: &str) {
        self.0.secrets.add(value);
    }

    pub(crate) fn secrets(&self) -> &Secrets {
        &self.0.secrets
    }

    /// Masks and shortens a text for the status. Masking comes first, because shortening could cut a secret in two.
    pub(crate) fn sanitize(&self, text: &str) -> String {
        crate::text::shorten(&self.0.secrets.mask(text))
    }

    pub(crate) fn update_report(&self, change: impl FnOnce(&mut Report)) {
        self.0.report.send_if_modified(|report| {
            let mut changed = report.clone();
            change(&mut changed);
            replace(report, changed)
        });
    }

    pub(crate) fn probe_requests(&self) -> watch::Receiver<()> {
        self.0.probe_requests.subscribe()
    }

    pub(crate) fn port(&self, variable: &str, default: u16) -> anyhow::Result<u16> {
        let Some(text) = self.0.environment.get(variable) else { return Ok(default) };
        text.parse().with_context(|| format!("{variable} is not a port: {text:?}"))
    }
}

/// Stores a value, and returns whether it differs from the old one.
fn replace<T: PartialEq>(current: &mut T, new: T) -> bool {
    let differs = *current != new;
    *current = new;
    differs
}
