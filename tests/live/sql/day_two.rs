//! Accounts, clients, parameters, TLS and upgrades, on two replicas.

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name};
use serde_json::json;

use super::{Database, Engine, Login, PASSWORD};

/// Runs the engine's own client in a replica, through a Service, and has it check the certificate if there is one.
async fn use_client(database: Database<'_>, has_tls: bool) -> Result<()> {
    let service = database.service();
    let component_name = database.component_name;
    let script = match (database.engine, has_tls) {
        (Engine::Postgres, _) => format!(
            "export PGHOST={service} PGPASSWORD=\"$POSTGRES_PASSWORD\" PGSSLMODE={} PGSSLROOTCERT=/etc/pki/tls/ca.pem; \
             pgbench -i -q && pgbench -t 100 >/dev/null && psql -Atc 'SELECT count(*) FROM pgbench_history'",
            if has_tls { "verify-full" } else { "disable" }
        ),
        (Engine::MySql, _) => format!(
            "MYSQL_PWD=\"$MYSQL_ROOT_PASSWORD\" mysql -u root -h {service} {} -Ne 'CREATE DATABASE IF NOT EXISTS shop; SELECT 100'",
            if has_tls { "--ssl-mode=VERIFY_IDENTITY --ssl-ca=/etc/pki/tls/ca.pem" } else { "" }
        ),
    };
    let printed = database.shell(&database.replicas().await?[0], &script).await?;
    ensure!(printed.trim() == "100", "the client of {component_name} printed {printed}");
    Ok(())
}

async fn check_accounts(database: Database<'_>) -> Result<()> {
    let t = database.t;
    let component = database.component();
    for user in ["kbadmin", "kbdataprotection", "kbprobe", "kbmonitoring"] {
        database.login_as(user).await?.run("SELECT 1").await?;
    }
    let old = database.login().await?;
    for user in [database.engine.administrator(), "kbreplicator"] {
        t.patch("Secret", &format!("{component}-account-{user}"), json!({"stringData": {"password": PASSWORD}}))
            .await?;
    }
    let reader = Login { host: format!("{component}-ro"), password: PASSWORD.into(), ..old.clone() };
    eventually("the new password on a replica", 60, async || reader.run("SELECT 1").await).await?;
    // Only MySQL can hold two passwords, and does so for a minute.
    eventually("the end of the old password", database.choose(2, 120), async || {
        ensure!(old.run("SELECT 1").await.is_err(), "the old password still works");
        Ok(())
    })
    .await?;
    let refusal = reader.run("CREATE SCHEMA stray").await.err().map(|error| format!("{error:#}")).unwrap_or_default();
    ensure!(refusal.contains("read-only"), "a replica took a write: {refusal}");
    Ok(())
}

async fn reconfigure(database: Database<'_>, key: &str, value: &str, shown: &str) -> Result<()> {
    database.operate("Reconfiguring", "reconfigures", json!({"parameters": [{"key": key, "value": value}]})).await?;
    let query = database.choose(format!("SHOW {key}"), format!("SELECT @@{key}"));
    for pod in database.t.pods(database.cluster).await? {
        eventually(&format!("{key} in {}", name(&pod)), 30, async || {
            let held = database.login_at(name(&pod)).await?.value(&query).await?;
            ensure!(held == shown, "it is {held}");
            Ok(())
        })
        .await?;
    }
    database.t.wait_running(database.cluster).await.map(drop)
}

async fn operate(t: &Test, engine: Engine, [old, new]: [&str; 2]) -> Result<()> {
    let database = Database::create(t, engine, json!({"replicas": 2, "serviceVersion": old})).await?;
    use_client(database, false).await?;
    check_accounts(database).await?;
    let writers = database.writers().await?;
    let epoch = database.epoch().await?;

    let [key, value, shown] = database.choose(
        ["default_transaction_isolation", "repeatable read", "repeatable read"],
        ["max_allowed_packet", "2M", "2097152"],
    );
    reconfigure(database, key, value, shown).await?;
    assert_eq!(database.epoch().await?, epoch, "a dynamic parameter needs no switchover");
    database.operate("Upgrade", "upgrade", json!({"serviceVersion": new})).await?;
    assert_eq!(database.epoch().await?, epoch + 1, "an upgrade takes one switchover");
    let version = database.login().await?.value("SELECT version()").await?;
    ensure!(version.contains(new.trim_end_matches(".0")), "it runs {version}");
    // A PostgreSQL standby does not start with a lower limit than its primary's.
    reconfigure(database, database.choose("max_connections", "back_log"), "90", "90").await?;

    // The writers use no TLS.
    t.set("Cluster", database.cluster, "/spec/componentSpecs/0/access", json!({"requireTLS": false})).await?;
    t.set("Cluster", database.cluster, "/spec/componentSpecs/0/issuer", json!({"name": "KubeBlocks"})).await?;
    t.set("Cluster", database.cluster, "/spec/componentSpecs/0/tls", json!(true)).await?;
    t.wait_running(database.cluster).await?;
    use_client(database, true).await?;
    writers.resume_everywhere().await?;
    let (rows, lost) = writers.count_lost().await?;
    println!("{engine:?} {old} to {new}: {lost} of {rows} rows lost");
    assert_eq!(lost, 0);

    // Settings that the agent's own connections must not depend on.
    drop(writers);
    let [key, value] =
        database.choose(["default_transaction_isolation", "serializable"], ["require_secure_transport", "ON"]);
    database.operate("Reconfiguring", "reconfigures", json!({"parameters": [{"key": key, "value": value}]})).await?;
    let epoch = database.epoch().await?;
    database.shell(&database.primary().await?, "kill -s KILL -- -1").await?;
    database.wait_healthy_after(epoch).await
}

#[test]
fn postgresql_serves_its_accounts_and_its_own_clients() {
    Live::concurrent().run(async |t| {
        let database = Database::create(t, Engine::Postgres, json!({"replicas": 2})).await?;
        use_client(database, false).await?;
        check_accounts(database).await?;
        reconfigure(database, "work_mem", "8MB", "8MB").await
    });
}

#[test]
fn postgresql_is_upgraded_reconfigured_and_given_tls_without_loss() {
    Live::concurrent().run(async |t| operate(t, Engine::Postgres, ["18.1.0", "18.4.0"]).await);
}

#[test]
fn mysql_is_upgraded_reconfigured_and_given_tls_without_loss() {
    Live::concurrent().run(async |t| operate(t, Engine::MySql, ["8.4.0", "8.4.2"]).await);
}

fn fails_over_and_takes_its_old_primary_back(engine: Engine, versions: &[&str]) {
    Live::concurrent().run(async |t| {
        for version in versions {
            let database = Database::create(t, engine, json!({"replicas": 2, "serviceVersion": version})).await?;
            let writers = database.writers().await?;
            let epoch = database.epoch().await?;
            let first = database.primary().await?;
            database.shell(&first, "kill -s KILL -- -1").await?;
            database.wait_healthy_after(epoch).await?;
            database.switch_to(&first).await?;
            writers.resume_everywhere().await?;
            assert_eq!(writers.count_lost().await?.1, 0, "{version}");
            t.delete("Cluster", database.cluster).await?;
            t.wait_gone("Cluster", database.cluster).await?;
        }
        Ok(())
    });
}

#[test]
fn each_older_postgresql_fails_over_and_takes_its_old_primary_back() {
    fails_over_and_takes_its_old_primary_back(Engine::Postgres, &["14.23.0", "15.18.0", "16.14.0", "17.10.0"]);
}

#[test]
fn mysql_8_0_fails_over_and_takes_its_old_primary_back() {
    fails_over_and_takes_its_old_primary_back(Engine::MySql, &["8.0.33"]);
}
