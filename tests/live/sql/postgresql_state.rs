//! What clients can make or change in PostgreSQL, followed through every action.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Database, Engine, Login};
use crate::{
    backup::{self, Store},
    operations,
};

struct Item {
    /// Each in a transaction of its own.
    make: &'static [&'static str],
    holds: &'static str,
    /// What holds in a restored copy, if that is something else.
    restored: Option<&'static str>,
}

const fn item(make: &'static [&'static str], holds: &'static str) -> Item {
    Item { make, holds, restored: None }
}

const FAILOVER: &str = "a failover";
const NO_SLOTS: &str = "NOT EXISTS (SELECT FROM pg_replication_slots)";
const STALLED_CONSUMER: &str = "pg_recvlogical -U kbadmin -d postgres -S stalled --start -o proto_version=1 \
    -o publication_names=everything -f - >/dev/null 2>&1 & sleep 2; kill -STOP $!";

const ITEMS: &[Item] = &[
    item(
        &["CREATE TABLE orders (id serial PRIMARY KEY)", "INSERT INTO orders DEFAULT VALUES"],
        "nextval('orders_id_seq') > 1",
    ),
    item(
        &["CREATE DATABASE shop", "ALTER DATABASE shop SET work_mem = '5MB'"],
        "'{work_mem=5MB}' IN (SELECT setconfig FROM pg_db_role_setting)",
    ),
    item(
        &["CREATE ROLE app", "ALTER ROLE app SET work_mem = '6MB'"],
        "(SELECT rolconfig = '{work_mem=6MB}' FROM pg_roles WHERE rolname = 'app')",
    ),
    item(&["SELECT lo_from_bytea(4242, 'large')"], "lo_get(4242) = 'large'"),
    item(&["CREATE EXTENSION citext"], "'a'::citext = 'A'"),
    item(&["CREATE UNLOGGED TABLE cache (id serial)"], "NOT EXISTS (SELECT FROM cache)"),
    item(&["CREATE PUBLICATION everything FOR TABLE orders"], "EXISTS (SELECT FROM pg_publication_tables)"),
    item(&["BEGIN; CREATE TABLE pending (); PREPARE TRANSACTION 'pending'"], "EXISTS (SELECT FROM pg_prepared_xacts)"),
    item(
        &["ALTER SYSTEM SET temp_buffers = '9MB'", "SELECT pg_reload_conf()"],
        "current_setting('temp_buffers') = '9MB'",
    ),
    Item {
        make: &[
            "CREATE SUBSCRIPTION inflow CONNECTION 'host=127.0.0.1 port=1' PUBLICATION theirs WITH (connect = false)",
            "ALTER SUBSCRIPTION inflow ENABLE",
        ],
        holds: "(SELECT subenabled AND subslotname = 'inflow' FROM pg_subscription)",
        restored: Some("(SELECT NOT subenabled AND subslotname IS NULL FROM pg_subscription)"),
    },
    Item {
        make: &["SELECT pg_create_physical_replication_slot('outside', true)"],
        holds: "(SELECT wal_status IN ('reserved', 'extended') FROM pg_replication_slots WHERE slot_name = 'outside')",
        restored: Some(NO_SLOTS),
    },
];

/// What an administrator may do to Ashlar's roles and settings, and what holds once that is undone.
const CHANGES: &[(&str, &str)] = &[
    (
        "ALTER ROLE ashlar_agent NOLOGIN NOSUPERUSER",
        "(SELECT rolcanlogin AND rolsuper FROM pg_roles WHERE rolname = 'ashlar_agent')",
    ),
    (
        "ALTER ROLE kbreplicator NOREPLICATION PASSWORD 'imported'",
        "(SELECT rolreplication FROM pg_roles WHERE rolname = 'kbreplicator')",
    ),
    ("ALTER SYSTEM SET recovery_min_apply_delay = '1h'", "pg_read_file('postgresql.auto.conf') NOT LIKE '%delay%'"),
    ("ALTER SYSTEM SET max_prepared_transactions = 0", "pg_read_file('postgresql.auto.conf') NOT LIKE '%prepared%'"),
];

/// Returns how many rows the consumer of the logical slot has got since the last call.
async fn consume(login: &Login) -> Result<String> {
    let changes = "pg_logical_slot_get_binary_changes('feed', NULL, NULL, 'proto_version', '1', 'publication_names', 'everything')";
    login.value(&format!("SELECT count(*) FROM {changes} WHERE get_byte(data, 0) = ascii('I')")).await
}

async fn until(login: &Login, condition: &str) -> Result<()> {
    eventually(condition, 90, async || {
        ensure!(login.value(&format!("SELECT coalesce({condition}, false)")).await? == "t", "it does not hold");
        Ok(())
    })
    .await
}

async fn until_noticed(database: Database<'_>, words: &str) -> Result<()> {
    let says =
        |it: &Value| backup::condition(it, "Notice")["message"].as_str().is_some_and(|text| text.contains(words));
    database.t.wait_for("Cluster", database.cluster, 90, says).await.map(drop)
}

/// A row is written before the action, and its consumer must get it afterwards, once.
async fn survives(database: Database<'_>, name: &str, action: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    let login = database.login().await?;
    login.run("INSERT INTO orders DEFAULT VALUES").await?;
    let record = "pg_read_file('../../ashlar-slots.json')::json -> 'logical' -> 0 ->> 'confirmed'";
    if name == FAILOVER {
        // Only a switchover waits for the replicas to learn how far the consumer is.
        let confirmed = login.value("SELECT max(confirmed_flush_lsn) - '0/0' FROM pg_replication_slots").await?;
        for replica in database.replicas().await? {
            until(&database.login_at(&replica).await?, &format!("{record} = '{confirmed}'")).await?;
        }
    }
    let end = login.value("SELECT pg_current_wal_lsn()").await?;
    action().await.with_context(|| name.to_owned())?;
    database.wait_healthy_after(0).await?;
    if name == FAILOVER {
        until(&login, &format!("pg_current_wal_lsn() - '{end}' > pg_size_bytes('16MB')")).await?;
    }
    for item in ITEMS {
        until(&login, item.holds).await.with_context(|| format!("after {name}"))?;
    }
    ensure!(consume(&login).await? == "1", "the logical slot has not given one row after {name}");

    let replicas = database.replicas().await?;
    let names = Vec::from_iter(replicas.iter().map(|pod| format!("ashlar_pod_{}", pod.replace('-', "_")))).join(" ");
    let own = "SELECT string_agg(slot_name, ' ' ORDER BY slot_name) FROM pg_replication_slots WHERE slot_name LIKE 'ashlar_pod%'";
    until(&login, &format!("({own}) = '{names}' AND ({own} AND active) = '{names}'")).await?;
    for replica in replicas {
        let none_behind = "NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'logical')";
        until(&database.login_at(&replica).await?, none_behind).await?;
    }
    println!("everything has survived {name}");
    Ok(())
}

async fn create(t: &Test) -> Result<Database<'_>> {
    let mut manifest: Value = serde_saphyr::from_str(include_str!("../../../examples/postgresql.yaml"))?;
    let assignments = json!({"wal_level": "logical", "max_prepared_transactions": "5", "max_connections": "20", "max_logical_replication_workers": "0"});
    let parameters = json!({"postgresql": {"assignments": assignments}}).to_string();
    manifest["metadata"]["annotations"] = json!({"config.kubeblocks.io/init-parameters": parameters});
    manifest["spec"]["componentSpecs"][0]["replicas"] = 2.into();
    t.create(manifest).await?;
    t.wait_running("pg").await?;
    Ok(Database { t, engine: Engine::Postgres, cluster: "pg", component_name: "postgresql" })
}

async fn undoes_changes(database: Database<'_>) -> Result<()> {
    let login = database.login().await?;
    let administrator = database.login_as("kbadmin").await?;
    login.run("ALTER ROLE postgres PASSWORD 'imported'; ALTER ROLE kbadmin PASSWORD 'imported'").await?;
    until(&administrator, "true").await?;
    until(&login, "true").await?;
    for (change, _) in CHANGES {
        login.run(change).await?;
    }
    for (_, undone) in CHANGES {
        until(&login, undone).await?;
    }

    login.run("ALTER SYSTEM SET work_mem = '1MB'").await?;
    until_noticed(database, "ALTER SYSTEM has set temp_buffers, work_mem").await?;
    database
        .operate("Reconfiguring", "reconfigures", json!({"parameters": [{"key": "work_mem", "value": "7MB"}]}))
        .await?;
    assert_eq!(login.value("SHOW work_mem").await?, "7MB");

    database.shell(&database.primary().await?, "mkdir /tmp/space").await?;
    let refusal =
        login.run("CREATE TABLESPACE space LOCATION '/tmp/space'").await.err().context("it has a tablespace")?;
    ensure!(format!("{refusal:#}").contains("pg_tblspc"), "{refusal:#}");
    Ok(())
}

/// The switchover waits for the unlogged table to be emptied, and then goes ahead though clients hold every connection.
async fn switch_over(database: Database<'_>) -> Result<()> {
    let t = database.t;
    let former = database.primary().await?;
    let epoch = database.epoch().await?;
    let login = database.login_at(&former).await?;
    let mut clients = vec![];
    let mut first = login.connect().await?;
    first.column("INSERT INTO cache DEFAULT VALUES").await?;
    let switchover = json!({"switchover": [{"componentName": database.component_name, "instanceName": former}]});
    operations::request(t, database.cluster, "held", "Switchover", switchover).await?;
    t.wait_for("OpsRequest", "held", 90, |it| it["status"].to_string().contains("empty postgres.public.cache")).await?;
    first.column("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'ashlar_agent'").await?;
    for _ in 0..30 {
        clients.extend(login.connect().await);
    }
    ensure!(clients.len() < 20, "a connection is left");
    first.column("TRUNCATE cache").await?;
    operations::ends(t, "held", "Succeed", "").await?;
    database.wait_healthy_after(epoch).await
}

async fn scale(database: Database<'_>, replicas: usize) -> Result<()> {
    database.t.set("Cluster", database.cluster, "/spec/componentSpecs/0/replicas", json!(replicas)).await?;
    database.t.wait_running(database.cluster).await?;
    ensure!(database.t.pods(database.cluster).await?.len() == replicas);
    Ok(())
}

async fn promote_by_hand(database: Database<'_>) -> Result<()> {
    let replica = database.login_at(&database.replicas().await?[0]).await?;
    let age = "(pg_stat_file('PG_VERSION')).modification";
    let old = replica.value(&format!("SELECT {age}")).await?;
    replica.run("SELECT pg_promote(false)").await?;
    until(&replica, &format!("{age} > '{old}' AND pg_is_in_recovery()")).await
}

/// Whichever pod is up first, the primary stays, and with it the unlogged row.
async fn stop_and_start(database: Database<'_>) -> Result<()> {
    database.login().await?.run("INSERT INTO cache DEFAULT VALUES").await?;
    for (name, kind) in [("stop", "Stop"), ("start", "Start")] {
        operations::request(database.t, database.cluster, name, kind, json!({})).await?;
        operations::ends(database.t, name, "Succeed", "").await?;
    }
    until(&database.login().await?, "EXISTS (SELECT FROM cache)").await
}

/// A single replica, which no switchover protects.
async fn check_copy(copy: Database<'_>) -> Result<()> {
    let t = copy.t;
    let login = copy.login().await?;
    for item in ITEMS {
        until(&login, item.restored.unwrap_or(item.holds)).await.context("in the restored copy")?;
    }
    until_noticed(copy, "Subscription inflow is off").await?;

    let administrator = copy.login_as("kbadmin").await?;
    login.run("INSERT INTO cache DEFAULT VALUES; ALTER ROLE postgres NOLOGIN").await?;
    // A consumer that confirms nothing must not turn the shutdown into a crash.
    administrator.run("ROLLBACK PREPARED 'pending'").await?;
    administrator.run("SELECT pg_create_logical_replication_slot('stalled', 'pgoutput')").await?;
    copy.shell("copy-postgresql-0", STALLED_CONSUMER).await?;
    administrator.run("INSERT INTO orders DEFAULT VALUES").await?;
    let pod = t.get("Pod", "copy-postgresql-0").await?;
    t.delete("Pod", "copy-postgresql-0").await?;
    t.wait_replaced(&pod).await?;
    until(&administrator, "EXISTS (SELECT FROM cache) AND NOT pg_is_in_recovery()").await?;
    until_noticed(copy, "Role postgres has NOLOGIN").await?;

    administrator.run("ALTER SYSTEM SET wal_keep_size = 0").await?;
    administrator.run("ALTER SYSTEM SET max_slot_wal_keep_size = 0").await?;
    administrator.run("SELECT pg_reload_conf()").await?;
    eventually("the slot to be lost", 90, async || {
        administrator.run("SELECT pg_switch_wal(); CHECKPOINT").await?;
        ensure!(administrator.value("SELECT wal_status FROM pg_replication_slots").await? == "lost");
        Ok(())
    })
    .await?;
    until_noticed(copy, "Replication slot stalled can no longer be read").await?;

    administrator
        .run("ALTER ROLE kbadmin NOLOGIN; ALTER ROLE kbdataprotection NOLOGIN; DROP ROLE ashlar_agent")
        .await?;
    until(&copy.login_as("kbprobe").await?, "to_regrole('ashlar_agent') IS NOT NULL").await
}

#[test]
fn postgresql_keeps_what_clients_make_through_every_action() {
    Live::concurrent().run(async |t| {
        let (store, database) = tokio::try_join!(Store::start(t), create(t))?;
        let login = database.login().await?;
        until(&login, "true").await?;
        // Creating a slot waits for open transactions, so it comes before the prepared transaction.
        login.run("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')").await?;
        for statement in ITEMS.iter().flat_map(|item| item.make) {
            login.run(statement).await.with_context(|| statement.to_string())?;
        }
        login.run("SELECT pg_replication_slot_advance('feed', pg_current_wal_lsn())").await?;
        undoes_changes(database).await?;
        // No server starts with this. It is in the backup too.
        login.run("ALTER SYSTEM SET shared_preload_libraries = 'pg_stat_statements,auto_explain'").await?;
        until(
            &database.login_at(&database.replicas().await?[0]).await?,
            "pg_read_file('postgresql.auto.conf') LIKE '%preload%'",
        )
        .await?;
        store
            .serve(database.cluster, json!({"enabled": true, "method": "pg-basebackup", "pitrEnabled": true}), None)
            .await?;
        let log = backup::archive_with_window(t).await?;
        let has_archive_slot = "EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = 'ashlar_archive')";
        until(&database.login_at(&database.replicas().await?[0]).await?, has_archive_slot).await?;

        survives(database, "a switchover", async || switch_over(database).await).await?;
        survives(database, "a restart", async || database.operate("Restart", "restart", json!({})).await).await?;
        survives(database, FAILOVER, async || {
            let epoch = database.epoch().await?;
            t.kill_container(&database.primary().await?, database.component_name).await?;
            database.wait_healthy_after(epoch).await
        })
        .await?;
        let time = Timestamp::now().to_string();
        survives(database, "a scale-out", async || scale(database, 3).await).await?;
        survives(database, "a scale-in", async || scale(database, 2).await).await?;
        survives(database, "the rebuild of a replica that was promoted", async || promote_by_hand(database).await)
            .await?;

        let mut manifest =
            backup::copy_of(t, database.cluster, "copy", json!({"spec": {"restore": backup::source(&log, &time)}}))
                .await?;
        manifest["spec"]["componentSpecs"][0]["replicas"] = 1.into();
        t.create(manifest).await?;
        backup::restored(t, "copy").await?;
        assert!(t.get("Backup", &log).await?["status"]["gaps"].is_null());
        store.serve(database.cluster, json!({"enabled": false, "pitrEnabled": false}), None).await?;
        for pod in [database.primary().await?, database.replicas().await?.concat()] {
            until(&database.login_at(&pod).await?, &format!("NOT {has_archive_slot}")).await?;
        }
        let copy = Database { cluster: "copy", ..database };
        tokio::try_join!(check_copy(copy), stop_and_start(database), store.empty()).map(drop)
    });
}
