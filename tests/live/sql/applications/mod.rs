//! What an application gets: Databases and DatabaseUsers, a pooler, extensions, and rules for who may connect.

mod access;
mod by_hand;
mod extensions;
mod fleet;
mod gitea;
mod logins;
mod pooler;

use anyhow::{Result, bail, ensure};
use ashlar_e2e::{Test, eventually};
use serde_json::{Value, json};

use super::{Database, client::Client};

/// How long a change by hand may last.
const DRIFT_SECONDS: u64 = 30;

/// A Database or DatabaseUser of a Cluster.
pub fn manifest(kind: &str, name: &str, cluster: &str, mut spec: Value) -> Value {
    json_patch::merge(&mut spec, &json!({"clusterRef": {"name": cluster}}));
    json!({"apiVersion": "ashlar.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    object["status"]["observedGeneration"] == object["metadata"]["generation"]
        && conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

pub async fn wait_ready(t: &Test, kind: &str, name: &str) -> Result<Value> {
    t.wait_for(kind, name, 420, is_ready).await
}

pub async fn wait_mentions(t: &Test, kind: &str, name: &str, words: &str) -> Result<()> {
    t.wait_for(kind, name, 300, |object| ashlar_e2e::waits(object).contains(words)).await.map(drop)
}

/// A client that has nothing but the `uri` of a Secret.
#[derive(Clone)]
struct Application(String);

impl Application {
    async fn of(t: &Test, name: &str) -> Result<Self> {
        t.secret(&format!("{name}-credentials"), "uri").await.map(Self)
    }

    fn in_database(&self, name: &str) -> Self {
        Self(format!("{}/{name}", Vec::from_iter(self.0.split('/').take(3)).join("/")))
    }

    /// The same login at another `HOST` or `HOST:PORT`.
    fn at(&self, address: &str) -> Self {
        let (login, rest) = self.0.split_once('@').unwrap_or_default();
        Self(format!("{login}@{address}/{}", rest.split_once('/').unwrap_or_default().1))
    }

    async fn connect(&self) -> Result<Client> {
        if self.0.starts_with("mysql:") {
            let options = mysql_async::OptsBuilder::from_opts(mysql_async::Opts::from_url(&self.0)?);
            return Ok(Client::MySql(Box::new(mysql_async::Conn::new(options.prefer_socket(false)).await?)));
        }
        let (client, connection) = tokio_postgres::connect(&self.0, tokio_postgres::NoTls).await?;
        tokio::spawn(connection);
        Ok(Client::Postgres(client))
    }

    /// The first value of each row, with commas between them.
    async fn run(&self, statements: &str) -> Result<String> {
        Ok(self.connect().await?.column(statements).await?.join(","))
    }

    /// Fails unless the server refuses for want of a login or a privilege.
    async fn is_denied(&self, statements: &str) -> Result<()> {
        // To a user that it does not know, MySQL names an authentication plugin at random, even one that it lacks.
        let refusals = [
            "is not loaded",
            "Unknown authentication plugin",
            "denied",
            "authentication failed",
            "must be owner",
            "is locked",
        ];
        match self.run(statements).await.map_err(|error| format!("{error:#}")) {
            Err(message) if refusals.iter().any(|words| message.contains(words)) => Ok(()),
            other => bail!("{statements} gives {other:?}"),
        }
    }

    async fn comes_to_see(&self, query: &str, expected: &str) -> Result<()> {
        eventually(query, DRIFT_SECONDS, async || {
            let found = self.run(query).await?;
            ensure!(found == expected, "it gives {found}");
            Ok(())
        })
        .await
    }
}

impl Database<'_> {
    /// Creates a Database or DatabaseUser, and waits until it is ready.
    async fn declare(self, kind: &str, name: &str, spec: Value) -> Result<Application> {
        self.t.create(manifest(kind, name, self.cluster, spec)).await?;
        wait_ready(self.t, kind, name).await?;
        Application::of(self.t, name).await
    }

    async fn as_administrator(self, database: &str) -> Result<Application> {
        let login = self.login().await?;
        let scheme = self.choose("postgresql", "mysql");
        Ok(Application(format!("{scheme}://{}:{}@{}/{database}", login.user, login.password, login.host)))
    }
}

/// Starts a pod with the keys of a Secret as its variables, such as `$DB_uri`, and with the files of others in
/// `/secrets/NAME`.
async fn start_pod(t: &Test, name: &str, image: &str, secrets: &[&str], script: &str) -> Result<()> {
    let mounts =
        Vec::from_iter(secrets.iter().map(|name| json!({"name": name, "mountPath": format!("/secrets/{name}")})));
    let volume = |name: &&str| json!({"name": name, "secret": {"secretName": format!("{name}-credentials"), "defaultMode": 0o440}});
    let container = json!({
        "name": "main", "image": image, "command": ["bash", "-ec", script], "volumeMounts": mounts,
        "envFrom": [{"prefix": "DB_", "secretRef": {"name": format!("{}-credentials", secrets[0])}}],
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let user = if image.contains("gitea") { 1000 } else { 999 };
    let spec = json!({
        "containers": [container], "volumes": Vec::from_iter(secrets.iter().map(volume)), "terminationGracePeriodSeconds": 1,
        "securityContext": {"runAsNonRoot": true, "runAsUser": user, "fsGroup": user, "seccompProfile": {"type": "RuntimeDefault"}},
    });
    t.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})).await?;
    t.wait_for("Pod", name, 420, ashlar_e2e::is_pod_ready).await.map(drop)
}

/// Runs a script in the pod `client`.
async fn in_client(t: &Test, script: &str) -> Result<String> {
    Ok(t.exec("client", "main", &["bash", "-ec", script]).await?.trim().into())
}
