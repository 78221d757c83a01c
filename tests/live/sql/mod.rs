//! PostgreSQL and MySQL.

pub mod applications;
pub mod backups;
mod client;
mod corpus;
mod damage;
mod day_two;
mod faults;
mod mysql_state;
mod postgresql_state;
mod restores;
mod speed;
mod writers;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Test, eventually};
use serde_json::{Value, json};

use self::{
    client::{Engine, Login},
    writers::Writers,
};

const ENGINES: [Engine; 2] = [Engine::Postgres, Engine::MySql];
const PASSWORD: &str = r#"a@b&c$NAME "d" 'e' \f: and more than 32 bytes"#;

/// The Cluster of an engine's example.
#[derive(Clone, Copy)]
struct Database<'a> {
    t: &'a Test,
    engine: Engine,
    cluster: &'static str,
    component_name: &'static str,
}

impl<'a> Database<'a> {
    /// `changes` are merged into the example's component.
    async fn create(t: &'a Test, engine: Engine, changes: Value) -> Result<Self> {
        let (example, cluster, component_name) = match engine {
            Engine::Postgres => (include_str!("../../../examples/postgresql.yaml"), "pg", "postgresql"),
            Engine::MySql => (include_str!("../../../examples/mysql.yaml"), "my", "mysql"),
        };
        let mut manifest: Value = serde_saphyr::from_str(example)?;
        json_patch::merge(&mut manifest["spec"]["componentSpecs"][0], &changes);
        t.create(manifest).await?;
        t.wait_running(cluster).await?;
        Ok(Self { t, engine, cluster, component_name })
    }

    fn component(self) -> String {
        format!("{}-{}", self.cluster, self.component_name)
    }

    fn service(self) -> String {
        self.component() + if self.engine == Engine::Postgres { "-postgresql" } else { "" }
    }

    fn choose<T>(self, postgres: T, mysql: T) -> T {
        if self.engine == Engine::Postgres { postgres } else { mysql }
    }

    async fn login_as(self, user: &str) -> Result<Login> {
        let host =
            self.t.get("Service", &self.service()).await?["spec"]["clusterIP"].as_str().context("no address")?.into();
        let password = self.t.secret(&format!("{}-account-{user}", self.component()), "password").await?;
        Ok(Login { engine: self.engine, host, user: user.into(), password })
    }

    async fn login(self) -> Result<Login> {
        self.login_as(self.engine.administrator()).await
    }

    async fn login_at(self, pod: &str) -> Result<Login> {
        let host = self.t.get("Pod", pod).await?["status"]["podIP"].as_str().context("no address")?.into();
        Ok(Login { host, ..self.login().await? })
    }

    async fn writers(self) -> Result<Writers> {
        let login = self.login().await?;
        eventually("the Service", 30, async || login.run("SELECT 1").await).await?;
        Writers::start(self.t, login).await
    }

    async fn replication(self) -> Result<Value> {
        Ok(self.t.get("Cluster", self.cluster).await?["status"]["components"][self.component_name]["replication"]
            .clone())
    }

    async fn primary(self) -> Result<String> {
        Ok(self.replication().await?["primary"].as_str().context("there is no primary")?.into())
    }

    async fn replicas(self) -> Result<Vec<String>> {
        Ok(self.replication().await?["lagSeconds"]
            .as_object()
            .context("there is no replica")?
            .keys()
            .cloned()
            .collect())
    }

    async fn epoch(self) -> Result<i64> {
        self.t.get("InstanceSet", &self.component()).await?["status"]["failover"]["epoch"].as_i64().context("no epoch")
    }

    /// Waits until the Cluster is healthy in an epoch after `epoch`, and its own status says so.
    async fn wait_healthy_after(self, epoch: i64) -> Result<()> {
        eventually(&format!("{} to be healthy", self.cluster), 240, async || {
            let set = self.t.get("InstanceSet", &self.component()).await?["status"].clone();
            let cluster = self.t.get("Cluster", self.cluster).await?["status"].clone();
            ensure!(
                set["failover"]["epoch"].as_i64() > Some(epoch) && set["waits"].is_null(),
                "{} {}",
                set["failover"],
                set["waits"]
            );
            // The record moves first, and the rest of the status follows.
            let is_told = set["failover"]["stage"] == "Serving"
                && set["failover"]["primary"]["pod"] == set["replication"]["primary"];
            ensure!(is_told && (set["failover"]["covered"] == true || set["replication"]["synchronous"].is_null()));
            ensure!(
                cluster["phase"] == "Running"
                    && cluster["components"][self.component_name]["replication"] == set["replication"]
            );
            Ok(())
        })
        .await
    }

    async fn shell(self, pod: &str, script: &str) -> Result<String> {
        self.t.kubectl(&["exec", pod, "--container", self.component_name, "--", "sh", "-c", script]).await
    }

    /// Makes an OpsRequest, and waits for it to succeed. `spec` is its one item, without the component's name.
    async fn operate(self, kind: &str, field: &str, mut spec: Value) -> Result<()> {
        let name = format!("{}-{}-{:06x}", self.cluster, kind.to_lowercase(), fastrand::u32(..1 << 24));
        spec["componentName"] = self.component_name.into();
        let items = if kind == "Upgrade" { json!({"components": [spec]}) } else { json!([spec]) };
        crate::operations::request(self.t, self.cluster, &name, kind, json!({field: items})).await?;
        crate::operations::ends(self.t, &name, "Succeed", "").await.map(drop)
    }

    async fn switch_to(self, candidate: &str) -> Result<()> {
        let epoch = self.epoch().await?;
        self.operate(
            "Switchover",
            "switchover",
            json!({"instanceName": self.primary().await?, "candidateName": candidate}),
        )
        .await?;
        self.wait_healthy_after(epoch).await
    }

    async fn set_durability(self, durability: &str) -> Result<()> {
        let annotations = json!({"ashlar.dev/durability": durability});
        self.t.set("Cluster", self.cluster, "/spec/componentSpecs/0/annotations", annotations).await?;
        self.t.wait_running(self.cluster).await.map(drop)
    }
}
