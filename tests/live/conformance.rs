//! The test that every built-in engine must pass, and CI's smoke test of each.
//!
//! There is one test for each folder under `crates/engines`, and it runs the folder's engines side by side. An engine
//! supplies only its [`Conformance`].

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ashlar_api::keys::label;
use ashlar_e2e::{Live, Test, eventually, is_pod_ready, name, uid};
use ashlar_engines::conformance::{Conformance, Step};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::backup::{self, Store};

macro_rules! conformance_test {
    ($test:ident, $folder:literal) => {
        #[test]
        fn $test() {
            test_folder($folder);
        }
    };
}

ashlar_engines::for_each_folder!(conformance_test);

fn test_folder(folder: &str) {
    let (_, engines) = ashlar_engines::FOLDERS.iter().find(|(name, _)| *name == folder).unwrap();
    Live::concurrent().run(async |t| {
        let store = OnceCell::new();
        let tests =
            engines.iter().map(async |engine| conform(t, &engine.conformance, &store).await.context(engine.name));
        try_join_all(tests).await?;
        match store.get() {
            Some(store) => store.empty().await,
            None => Ok(()),
        }
    });
}

async fn conform<'a>(t: &'a Test, conformance: &Conformance, store: &OnceCell<Store<'a>>) -> Result<()> {
    let mut subject = Subject::create(t, conformance).await?;
    subject.write_and_read_all().await.context("after its creation")?;
    for step in [Step::KillLeader, Step::Scale, Step::Update, Step::BackUpAndRestore] {
        if let Some(reason) = conformance.skip_reason(step) {
            println!("{}: {step:?} does not apply, because {reason}", subject.cluster);
            continue;
        }
        let started = Instant::now();
        let outcome = match step {
            Step::KillLeader => subject.kill_leader().await,
            Step::Scale => subject.scale().await,
            Step::Update => subject.update().await,
            Step::BackUpAndRestore => {
                subject.back_up_and_restore(store.get_or_try_init(|| Store::start(t)).await?).await
            }
        };
        outcome.with_context(|| format!("in the step {step:?}"))?;
        subject.write_and_read_all().await.with_context(|| format!("after the step {step:?}"))?;
        println!("{}: {step:?} took {:.0?}", subject.cluster, started.elapsed());
    }
    Ok(())
}

/// The Cluster under test.
struct Subject<'a> {
    t: &'a Test,
    conformance: &'a Conformance,
    cluster: String,
    component: String,
    /// How many keys have been written.
    keys: usize,
}

impl<'a> Subject<'a> {
    async fn create(t: &'a Test, conformance: &'a Conformance) -> Result<Self> {
        let manifest = |file| Ok::<_, anyhow::Error>(ashlar_engines::example(file).context(file)?.manifest);
        for file in conformance.needs {
            t.apply(manifest(*file)?).await?;
        }
        t.apply(manifest(conformance.example)?).await?;
        let objects: Vec<Value> = serde_saphyr::from_multiple(manifest(conformance.example)?)?;
        let cluster =
            objects.iter().find(|object| object["kind"] == "Cluster").context("the example has no Cluster")?;
        let component =
            cluster["spec"]["componentSpecs"][0]["name"].as_str().context("the example has no component")?;
        t.wait_running(name(cluster)).await?;
        Ok(Self { t, conformance, cluster: name(cluster).into(), component: component.into(), keys: 0 })
    }

    /// Runs `ashlar COMMAND CLUSTER` on the component.
    async fn ashlar(&self, command: &str, arguments: &[&str]) -> Result<String> {
        let start = [command, &self.cluster, "--namespace", &self.t.namespace, "--component", &self.component];
        self.t.ashlar(&[&start, arguments].concat()).await?.success()
    }

    /// Runs the engine's client. A failure is tried again, as a client would while roles and Services settle.
    async fn connect(&self, words: Vec<String>) -> Result<String> {
        let arguments = Vec::from_iter(["--"].into_iter().chain(words.iter().map(String::as_str)));
        eventually("the engine's client", 60, async || self.ashlar("connect", &arguments).await).await
    }

    /// Writes one more key, and checks that every key still has its value.
    async fn write_and_read_all(&mut self) -> Result<()> {
        let entry = |number| (format!("key{number}"), format!("value{number}"));
        let (key, value) = entry(self.keys);
        self.connect((self.conformance.write)(&key, &value)).await?;
        self.keys += 1;
        for (key, value) in (0..self.keys).map(entry) {
            let output = self.connect((self.conformance.read)(&key)).await?;
            ensure!(output.contains(&value), "{key} has lost its value {value}: the client printed {output:?}");
        }
        Ok(())
    }

    async fn pods(&self) -> Result<Vec<Value>> {
        let selector = format!("{}={},{}={}", label::INSTANCE, self.cluster, label::COMPONENT, self.component);
        self.t.list("Pod", &selector).await
    }

    async fn kill_leader(&self) -> Result<()> {
        let component = self.t.get("Component", &format!("{}-{}", self.cluster, self.component)).await?;
        let definition = self.t.get("ComponentDefinition", component["spec"]["compDef"].as_str().unwrap_or("")).await?;
        let roles = definition["spec"]["roles"].as_array().into_iter().flatten();
        let leading = roles.max_by_key(|role| role["updatePriority"].as_i64()).map(|role| &role["name"]);
        let pods = self.pods().await?;
        let is_leader = |pod: &&Value| leading.is_none_or(|role| pod["metadata"]["labels"][label::ROLE] == *role);
        let leader = pods.iter().find(is_leader).context("no pod is the leader")?;
        let container = leader["spec"]["containers"][0]["name"].as_str().context("the pod has no container")?;
        self.t.kill_container(name(leader), container).await?;
        self.t.wait_restarted(name(leader)).await?;
        self.t.wait_running(&self.cluster).await.map(drop)
    }

    async fn scale(&self) -> Result<()> {
        let replicas = self.pods().await?.len() + 1;
        self.ashlar("scale", &["--replicas", &replicas.to_string()]).await?;
        let ready = self.pods().await?.into_iter().filter(is_pod_ready).count();
        ensure!(ready == replicas, "{ready} of {replicas} pods are ready");
        Ok(())
    }

    async fn update(&self) -> Result<()> {
        let before = self.pods().await?;
        self.ashlar("restart", &[]).await?;
        for pod in self.pods().await? {
            ensure!(before.iter().all(|old| uid(old) != uid(&pod)), "{} was not replaced", name(&pod));
        }
        Ok(())
    }

    /// Afterwards the restored Cluster is the subject. The original is deleted first, so it can be no source of data.
    async fn back_up_and_restore(&mut self, store: &Store<'_>) -> Result<()> {
        let backup = format!("{}-backup", self.cluster);
        let policy = format!("{}-{}-backup-policy", self.cluster, self.component);
        let policy = self.t.get("BackupPolicy", &policy).await?;
        store.serve(&self.cluster, json!({"method": policy["spec"]["backupMethods"][0]["name"]}), None).await?;
        self.ashlar("backup", &["--name", &backup]).await?;
        backup::remove_cluster(self.t, &self.cluster).await?;
        self.cluster += "-copy";
        let restore = ["restore", &self.cluster, "--namespace", &self.t.namespace, "--backup", &backup];
        self.t.ashlar(&restore).await?.success().map(drop)
    }
}
