//! Everyday use: the README's quick start, the other commands, the console and the metrics.

mod browser;
mod console;
mod fleet;
mod monitoring;

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Output, Test, eventually, name};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::ASHLAR;

/// A shell in an empty folder, whose kube context has the test's namespace.
pub struct User<'a> {
    t: &'a Test,
    folder: TempDir,
}

/// A command that goes on until this is dropped, and the first line that it has printed.
pub struct Background {
    line: String,
    _process: tokio::process::Child,
}

impl<'a> User<'a> {
    pub async fn new(t: &'a Test) -> Result<Self> {
        let user = Self { t, folder: tempfile::tempdir()? };
        std::fs::copy(t.sandbox.kubeconfig()?, user.path("config"))?;
        for alias in ["ashlar", "kubectl-ashlar"] {
            std::os::unix::fs::symlink(ASHLAR, user.path(alias))?;
        }
        std::os::unix::fs::symlink(t.sandbox.kubectl()?, user.path("kubectl"))?;
        user.ok(&format!("kubectl config set-context --current --namespace {}", t.namespace)).await?;
        Ok(user)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    fn shell(&self, line: &str) -> Command {
        let mut shell = Command::new("sh");
        let start = r#"export PATH="$PWD:$PATH" KUBECONFIG="$PWD/config" KUBECACHEDIR="$PWD/cache""#;
        shell
            .args(["-c", &format!("{start}\n{line}")])
            .current_dir(&self.folder)
            .env("ASHLAR_HOME", self.t.sandbox.home());
        shell
    }

    async fn run(&self, line: &str) -> Result<Output> {
        let output = self.t.run(self.shell(line), "").await?;
        println!("$ {line}\n{}{}", output.stderr, output.stdout);
        Ok(output)
    }

    pub async fn ok(&self, line: &str) -> Result<String> {
        self.run(line).await?.success().with_context(|| line.to_owned())
    }

    async fn start(&self, line: &str) -> Result<Background> {
        let mut shell = tokio::process::Command::from(self.shell(&format!("exec {line}")));
        let started = async move {
            let mut process = shell.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
            let mut line = String::new();
            BufReader::new(process.stdout.as_mut().context("no output")?).read_line(&mut line).await?;
            Ok(Background { line: line.trim().into(), _process: process })
        };
        self.t.on_host(started).await
    }

    async fn status(&self, cluster: &str) -> Result<Value> {
        Ok(self.t.run(self.shell(&format!("ashlar status {cluster} -o json")), "").await?.success()?.parse()?)
    }

    async fn primary(&self, cluster: &str) -> Result<String> {
        let status = self.status(cluster).await?;
        let mut pods = status["members"][0]["components"][0]["pods"].as_array().into_iter().flatten();
        Ok(pods
            .find(|pod| pod["isLeader"] == true)
            .and_then(|pod| pod["name"].as_str())
            .context("no pod leads")?
            .into())
    }
}

fn quick_start() -> Vec<&'static str> {
    let section = include_str!("../../../README.md").split("\n## ").find(|it| it.starts_with("Quick start")).unwrap();
    let lines =
        section.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix("sh\n")).flat_map(str::lines);
    // The harness builds the programs, and stops the sandbox.
    lines.filter(|line| !["cargo ", "ashlar down"].iter().any(|start| line.starts_with(start))).collect()
}

#[test]
fn the_quick_start_works_and_prometheus_sees_it() {
    Live::concurrent().run(async |t| {
        let user = User::new(t).await?;
        let mut printed = String::new();
        for line in quick_start() {
            if line.starts_with("ashlar delete") && t.find("Cluster", "pg").await?.is_some() {
                monitoring::check(t, &["pg_"], &["ashlar_backup_last_timestamp_seconds", "pg_replication_is_replica"])
                    .await?;
                reports_without_secrets(&user).await?;
            }
            if line.starts_with("ashlar why") {
                t.wait_reason("pg", &["Unschedulable"]).await?;
            }
            let output = user.run(line).await?;
            ensure!(
                output.status.success() != line.starts_with("ashlar why") && !output.stderr.contains('\x1b'),
                "{line}"
            );
            printed += &output.stdout;
        }
        assert!(printed.contains("Insufficient memory") && printed.contains(" hello\n(1 row)"), "{printed}");
        assert!(t.list("Cluster", "").await?.is_empty() && t.list("PersistentVolumeClaim", "").await?.is_empty());
        Ok(())
    });
}

async fn reports_without_secrets(user: &User<'_>) -> Result<()> {
    let password = user.t.secret("pg-postgresql-account-postgres", "password").await?;
    // The server logs a statement that fails.
    let failed = user.t.run(user.shell("ashlar connect pg"), &format!("select no_such_{password};")).await?;
    assert!(failed.stderr.contains("does not exist"), "{failed:?}");
    eventually("the log", 20, async || {
        let log = user.t.run(user.shell("ashlar logs pg --tail 20"), "").await?.success()?;
        log.contains("no_such_").then_some(()).context(log)
    })
    .await?;
    user.ok("ashlar report pg -f report.tar.gz").await?;
    let all = user.t.run(user.shell("tar -xzOf report.tar.gz"), "").await?.success()?;
    assert!(all.contains("no_such_********") && all.contains("kind: InstanceSet") && all.contains("reconcileID"));
    assert!(!all.contains(&password) && !all.contains("PRIVATE KEY"));
    Ok(())
}

#[test]
fn the_other_commands_and_the_console_run_a_redis() {
    Live::concurrent().run(async |t| {
        let user = User::new(t).await?;
        user.ok("ashlar create redis db --topology replication --version 8.4 --memory 256Mi --storage 1Gi").await?;
        user.run("ashlar create redis db").await?.assert_failure(&["already exists"]);
        assert!(user.ok("kubectl ashlar list -A").await?.contains(&t.namespace));
        assert_eq!(user.ok("ashlar connect db -- set '$(key)' 'a b'").await?, "OK\n");
        assert_eq!(user.run("ashlar connect db -- no-such-command").await?.status.code(), Some(1));
        let on_a_terminal =
            user.ok("echo 'get $(key)' | script -qec 'ashlar connect db -- get \"\\$(key)\"' /dev/null").await?;
        assert!(on_a_terminal.contains("\"a b\""), "{on_a_terminal}");

        let forward = user.start("ashlar connect db --forward --show-password").await?;
        let old = user.primary("db").await?;
        user.ok("ashlar switchover db").await?;
        assert_ne!(user.primary("db").await?, old);
        user.ok("ashlar configure db maxmemory-policy=allkeys-lru").await?;
        let url = forward.line.clone();
        let policy = t.on_host(async move {
            let mut redis = redis::Client::open(url)?
                .get_multiplexed_async_connection_with_config(
                    &redis::AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None),
                )
                .await?;
            redis::cmd("SET").arg(&["only a primary", "takes this"]).exec_async(&mut redis).await?;
            Ok(redis::cmd("CONFIG").arg(&["GET", "maxmemory-policy"]).query_async::<Vec<String>>(&mut redis).await?)
        });
        assert_eq!(policy.await?[1], "allkeys-lru");
        user.run("ashlar configure db maxmemory-polcy=x").await?.assert_failure(&["maxmemory-policy"]);

        console::tour(&user).await?;
        monitoring::check(
            t,
            &["redis_"],
            &["ashlar_switchovers_total", "redis_sentinel_master_status", "redis_db_keys"],
        )
        .await?;

        user.run("ashlar scale db --replicas 1").await?.assert_failure(&[
            "/db in the context",
            "deletes 2 volumes",
            "--yes",
        ]);
        user.run("echo other | script -qec 'ashlar delete db' /dev/null").await?.success().expect_err("it was deleted");
        assert_eq!(t.list("Pod", "apps.kubeblocks.io/component-name=redis").await?.iter().map(name).count(), 3);
        user.ok("echo db | script -qec 'ashlar delete db' /dev/null").await?;
        assert!(t.find("Cluster", "db").await?.is_none());
        Ok(())
    });
}
