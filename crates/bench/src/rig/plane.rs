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

use super::{Rig, audit::Audit, contestant::Contestant, eventually, process::Process, server::Server};

/// The contestant is subject to the flow control of any operator's account. The others are exempt.
const USERS: &str = "admin,admin,1,system:masters\ncontestant,contestant,2,system:serviceaccounts\n";
const RIGHTS: &str = "
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: contestant}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: User, name: contestant}]";
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived, ResponseStarted]
rules: [{level: Metadata, users: [contestant]}]";

const ETCD: &str = "--data-dir=etcd --listen-client-urls=http://127.0.0.1:2379 --log-level=error
    --advertise-client-urls=http://127.0.0.1:2379 --quota-backend-bytes=8000000000
    --experimental-watch-progress-notify-interval=5s";
const API_SERVER: &str = "--etcd-servers=http://127.0.0.1:2379 --advertise-address=10.0.0.1 --cert-dir=.
    --token-auth-file=users.csv --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/16
    --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=token.pub
    --service-account-signing-key-file=token.key --audit-policy-file=audit.yaml --audit-log-path=audit.log
    --audit-log-maxsize=100000";
/// The binder would put the claims back to Pending.
const CONTROLLER_MANAGER: &str = "--kubeconfig=admin.conf --leader-elect=false --secure-port=0
    --controllers=*,-persistentvolume-binder-controller --kube-api-qps=200 --kube-api-burst=400
    --flex-volume-plugin-dir=plugins";

pub struct Plane {
    pub admin: Server,
    pub audit: Audit,
    pub api_server: Process,
    _others: [Process; 2],
    folder: TempDir,
}

impl Plane {
    /// With the contestant's CRDs. One network holds one plane at a time.
    pub async fn start(rig: &Rig, contestant: Contestant<'_>) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("ashlar-bench-").tempdir_in("/var/tmp")?;
        let place = folder.path();
        let key = rcgen::KeyPair::generate()?;
        let files = [
            ("users.csv", USERS.into()),
            ("audit.yaml", AUDIT_POLICY.into()),
            ("token.key", key.serialize_pem()),
            ("token.pub", key.public_key_pem()),
            ("admin.conf", kubeconfig("admin")),
            ("contestant.conf", kubeconfig("contestant")),
        ];
        files.iter().try_for_each(|(name, text)| fs::write(place.join(name), text))?;
        let start = |program: &str, arguments: &str| {
            let program = rig.kubernetes.join(program);
            let log = place.join(program.file_name().unwrap_or_default()).with_extension("log");
            Process::start(Command::new(program).args(arguments.split_whitespace()).current_dir(place), &log)
        };
        let etcd = start("usr/bin/etcd", ETCD)?;
        let api_server = start("usr/local/bin/kube-apiserver", API_SERVER)?;
        let admin = eventually("the API server", 120, || async {
            let admin = connect(&place.join("admin.conf")).await?;
            admin.0.request_text(kube::core::Request::new("").get("readyz", &Default::default())?).await?;
            Ok(admin)
        });
        let admin = admin.await.map_err(|error| error.context(api_server.log().unwrap_or_default()))?;
        admin.create_yaml(RIGHTS).await?;
        admin.create_all(contestant.crds()?.into_iter()).await?;
        eventually("the CRDs", 60, || admin.list(contestant.subject())).await?;
        // It starts last, so that its garbage collector knows every kind from the beginning.
        let controllers = start("usr/local/bin/kube-controller-manager", CONTROLLER_MANAGER)?;
        eventually("the controller manager", 120, || async {
            ensure!(!admin.list(Kind::ServiceAccount).await?.is_empty(), "{}", controllers.log()?);
            Ok(())
        })
        .await?;
        Ok(Self { admin, audit: Audit::new(place.join("audit.log")), api_server, _others: [controllers, etcd], folder })
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A client whose requests are counted.
    pub async fn contestant(&self) -> Result<Server> {
        connect(&self.file("contestant.conf")).await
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
