//! A fresh etcd, API server and controller manager, with no nodes.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use ashlar_planner::Kind;
use kube::{Config, config::Kubeconfig};
use serde_json::json;
use tempfile::TempDir;

use super::{Harness, audit::Audit, eventually, operator::Operator, process::Process, server::Server};

/// The operator is subject to flow control, like any service account. The administrator is exempt.
const USERS: &str = "admin,admin,1,system:masters\noperator,operator,2,system:serviceaccounts\n";
const ROLE_BINDING: &str = "
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: User, name: operator}]";
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived, ResponseStarted]
rules: [{level: Metadata, users: [operator]}]";

const ETCD: &str = "--data-dir=etcd --listen-client-urls=http://127.0.0.1:2379 --log-level=error
    --advertise-client-urls=http://127.0.0.1:2379 --quota-backend-bytes=8000000000
    --experimental-watch-progress-notify-interval=5s";
const API_SERVER: &str = "--etcd-servers=http://127.0.0.1:2379 --advertise-address=10.0.0.1 --cert-dir=.
    --token-auth-file=users.csv --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/16
    --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=token.pub
    --service-account-signing-key-file=token.key --audit-policy-file=audit.yaml --audit-log-path=audit.log
    --audit-log-maxsize=100000";
/// The volume binder is disabled, because it would set the PVCs back to Pending.
const CONTROLLER_MANAGER: &str = "--kubeconfig=admin.conf --leader-elect=false --secure-port=0
    --controllers=*,-persistentvolume-binder-controller --kube-api-qps=200 --kube-api-burst=400
    --flex-volume-plugin-dir=plugins";

pub struct ControlPlane {
    pub admin: Server,
    pub audit: Audit,
    pub api_server: Process,
    _others: [Process; 2],
    folder: TempDir,
}

impl ControlPlane {
    /// Starts a control plane with the operator's CRDs. Its ports are fixed, so a network holds only one at a time.
    pub async fn start(harness: &Harness, under_test: Operator<'_>) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("ashlar-bench-").tempdir_in("/var/tmp")?;
        let path = folder.path();
        let key = rcgen::KeyPair::generate()?;
        let files = [
            ("users.csv", USERS.into()),
            ("audit.yaml", AUDIT_POLICY.into()),
            ("token.key", key.serialize_pem()),
            ("token.pub", key.public_key_pem()),
            ("admin.conf", kubeconfig("admin")),
            ("operator.conf", kubeconfig("operator")),
        ];
        files.iter().try_for_each(|(name, text)| fs::write(path.join(name), text))?;
        let start = |program: &str, arguments: &str| {
            let program = harness.kubernetes.join(program);
            let log = path.join(program.file_name().unwrap_or_default()).with_extension("log");
            Process::start(Command::new(program).args(arguments.split_whitespace()).current_dir(path), &log)
        };
        let etcd = start("usr/bin/etcd", ETCD)?;
        let api_server = start("usr/local/bin/kube-apiserver", API_SERVER)?;
        let admin = eventually("the API server", 120, || async {
            let admin = connect(&path.join("admin.conf")).await?;
            admin.0.request_text(kube::core::Request::new("").get("readyz", &Default::default())?).await?;
            Ok(admin)
        });
        let admin = admin.await.map_err(|error| error.context(api_server.log().unwrap_or_default()))?;
        admin.create_yaml(ROLE_BINDING).await?;
        admin.create_all(under_test.crds()?.into_iter()).await?;
        eventually("the CRDs", 60, || admin.list(under_test.served_kind())).await?;
        // The controller manager starts last, so that its garbage collector knows every kind from the beginning.
        let controllers = start("usr/local/bin/kube-controller-manager", CONTROLLER_MANAGER)?;
        eventually("the controller manager", 120, || async {
            ensure!(!admin.list(Kind::ServiceAccount).await?.is_empty(), "{}", controllers.log()?);
            Ok(())
        })
        .await?;
        Ok(Self { admin, audit: Audit::new(path.join("audit.log")), api_server, _others: [controllers, etcd], folder })
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns a client with the operator's identity, whose requests are counted.
    pub async fn audited_client(&self) -> Result<Server> {
        connect(&self.file("operator.conf")).await
    }
}

fn kubeconfig(user: &str) -> String {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "bench",
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": user}}],
        "clusters": [{"name": "bench", "cluster": {"server": "https://localhost:6443", "certificate-authority": "apiserver.crt"}}],
        "users": [{"name": user, "user": {"token": user}}],
    });
    config.to_string()
}

async fn connect(kubeconfig: &Path) -> Result<Server> {
    let mut config = Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &Default::default()).await?;
    config.proxy_url = None;
    Ok(Server(config.try_into()?))
}
