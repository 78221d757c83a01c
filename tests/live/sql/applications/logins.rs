//! Databases and DatabaseUsers on both engines: access, drift, rotation, adoption, deletion and restores.

use std::{cell::Cell, time::Instant};

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, eventually};
use serde_json::json;

use super::{Application, DRIFT_SECONDS, manifest, wait_mentions, wait_ready};
use crate::{
    backup::{self, Store},
    sql::{Database, Engine, PASSWORD},
};

const AWKWARD_NAME: &str = r#"Ä "b`; --'\_%/?$NAME"#;

async fn access_is_as_declared(server: Database<'_>, shop: &Application) -> Result<()> {
    let t = server.t;
    let id = server.choose("serial", "int AUTO_INCREMENT");
    shop.run(&format!(
        "CREATE TABLE orders (id {id} PRIMARY KEY, item text); INSERT INTO orders (item) VALUES ('tea')"
    ))
    .await?;
    shop.is_denied("CREATE DATABASE more").await?;
    shop.is_denied("CREATE USER friend").await?;
    let name = server.choose(AWKWARD_NAME.into(), AWKWARD_NAME.replace(['"', '\'', '\\'], ""));
    let blog = server.declare("Database", "blog", json!({"name": name, "owner": AWKWARD_NAME})).await?;
    blog.run("CREATE TABLE posts (id int PRIMARY KEY)").await?;
    assert_eq!(blog.run(server.choose("SELECT current_database()", "SELECT database()")).await?, name);
    blog.in_database("shop").is_denied("SELECT 1").await?;

    let user = async |name, access| server.declare("DatabaseUser", name, json!({"access": [access]})).await;
    let reader = user("reader", json!({"database": "shop", "level": "ReadOnly"})).await?;
    let writer = user("writer", json!({"database": "shop", "level": "ReadWrite"})).await?;
    let migrator = user("migrator", json!({"database": "shop", "level": "Owner"})).await?;
    let clerk =
        user("clerk", json!({"database": "shop", "grants": [{"tables": ["orders"], "privileges": ["INSERT"]}]}))
            .await?;
    migrator.run(&format!("CREATE TABLE later (id {id} PRIMARY KEY, item text)")).await?;
    writer.run("INSERT INTO later (item) VALUES ('cake')").await?;
    assert_eq!(reader.run("SELECT item FROM later").await?, "cake");
    clerk.run("INSERT INTO orders (item) VALUES ('milk')").await?;
    shop.run("ALTER TABLE later ADD price int").await?;
    reader.is_denied("DELETE FROM orders").await?;
    writer.is_denied("DROP TABLE orders").await?;
    writer.is_denied("CREATE TABLE own (id int PRIMARY KEY)").await?;
    clerk.is_denied("SELECT item FROM orders").await?;

    t.set("DatabaseUser", "writer", "/spec/access", json!([{"database": "blog", "level": "ReadWrite"}])).await?;
    t.set("DatabaseUser", "clerk", "/spec/limits", json!({"connections": 1})).await?;
    wait_ready(t, "DatabaseUser", "writer").await?;
    wait_ready(t, "DatabaseUser", "clerk").await?;
    writer.is_denied("SELECT 1").await?;
    Application::of(t, "writer").await?.run("INSERT INTO posts VALUES (1)").await?;
    let _first = eventually("the one connection", 10, async || clerk.connect().await).await?;
    ensure!(clerk.connect().await.is_err(), "the limit does not hold");

    // What it has created outlives it.
    t.patch("DatabaseUser", "migrator", json!({"spec": {"deletionPolicy": "Delete"}})).await?;
    t.delete("DatabaseUser", "migrator").await?;
    t.wait_gone("DatabaseUser", "migrator").await?;
    migrator.is_denied("SELECT 1").await?;
    assert_eq!(shop.run("SELECT item FROM later").await?, "cake");
    Ok(())
}

async fn drift_is_repaired(server: Database<'_>, shop: &Application) -> Result<()> {
    let t = server.t;
    let reader = Application::of(t, "reader").await?;
    let changes = server.choose(
        "ALTER ROLE shop PASSWORD 'x' SUPERUSER; GRANT DELETE ON orders TO reader; REVOKE SELECT ON later FROM reader",
        "ALTER USER shop IDENTIFIED BY 'x'; GRANT CREATE USER ON *.* TO shop; DROP USER reader; \
         CREATE USER reader; GRANT DELETE ON shop.orders TO reader",
    );
    server.as_administrator("shop").await?.run(changes).await?;
    let began = Instant::now();
    eventually("the repair", DRIFT_SECONDS, async || {
        shop.run("SELECT 1").await?;
        reader.run("SELECT item FROM later").await?;
        reader.is_denied("DELETE FROM orders WHERE id = 0").await
    })
    .await?;
    println!("the drift was repaired in {:.1?}", began.elapsed());
    shop.is_denied("CREATE USER friend").await?;
    t.wait_for("Database", "shop", 10, |database| database["status"]["lastRepair"].is_string()).await?;

    t.delete("Secret", "shop-credentials").await?;
    assert_eq!(eventually("the Secret", 10, async || Application::of(t, "shop").await).await?.0, shop.0);
    Ok(())
}

/// A client logs in all the time, with the Secret as it was one rotation ago.
async fn rotation_fails_no_login(server: Database<'_>) -> Result<()> {
    let t = server.t;
    t.patch("Database", "shop", json!({"spec": {"rotation": {"gracePeriod": "1h"}}})).await?;
    let mut held = Application::of(t, "shop").await?;
    for revision in 1..=2 {
        let is_done = Cell::new(false);
        let log_in = async {
            while !is_done.get() {
                held.run("SELECT 1").await?;
            }
            held.run("SELECT 1").await
        };
        let rotate = async {
            t.patch("Database", "shop", json!({"spec": {"rotation": {"revision": revision}}})).await?;
            t.wait_for("Database", "shop", 30, |database| database["status"]["password"]["changes"] == revision)
                .await?;
            is_done.set(true);
            Application::of(t, "shop").await
        };
        let (_, new) = tokio::try_join!(log_in, rotate)?;
        ensure!(new.0 != held.0, "the Secret has not changed");
        new.run(&format!("CREATE TABLE after_{revision} (id int PRIMARY KEY)")).await?;
        held.run(&format!("DROP TABLE after_{revision}")).await?;
        if revision == 2 {
            t.patch("Database", "shop", json!({"spec": {"rotation": {"gracePeriod": "1m"}}})).await?;
            eventually("the end of the old password", 90, async || held.is_denied("SELECT 1").await).await?;
        }
        held = new;
    }
    held.run("SELECT 1").await.map(drop)
}

async fn data_outlives_its_object(server: Database<'_>) -> Result<()> {
    let t = server.t;
    let administrator = server.as_administrator(server.choose("postgres", "mysql")).await?;
    administrator.run("CREATE DATABASE legacy").await?;
    administrator
        .in_database("legacy")
        .run("CREATE TABLE old (id int PRIMARY KEY); INSERT INTO old VALUES (7)")
        .await?;
    backup::put_secret(t, "given", json!({"password": PASSWORD})).await?;
    let spec = json!({"passwordSecretRef": {"name": "given"}, "deletionPolicy": "Delete"});
    t.create(manifest("Database", "legacy", server.cluster, spec.clone())).await?;
    wait_mentions(t, "Database", "legacy", "exists already").await?;
    let why = t.ashlar(&["why", "database/legacy", "-n", &t.namespace]).await?;
    ensure!(why.stdout.contains("adopt: true"), "{}", why.stdout);
    // An object that never had the database drops nothing.
    t.delete("Database", "legacy").await?;
    t.wait_gone("Database", "legacy").await?;

    let legacy =
        server.declare("Database", "legacy", json!({"adopt": true, "passwordSecretRef": {"name": "given"}})).await?;
    assert_eq!(t.secret("legacy-credentials", "password").await?, PASSWORD);
    legacy.run("ALTER TABLE old ADD note text").await?;
    t.delete("Database", "legacy").await?;
    t.wait_gone("Secret", "legacy-credentials").await?;
    legacy.is_denied("SELECT 1").await?;
    assert_eq!(server.declare("Database", "legacy", spec).await?.run("SELECT id FROM old").await?, "7");
    t.delete("Database", "legacy").await?;
    t.wait_gone("Database", "legacy").await?;
    let count = server.choose("pg_database WHERE datname", "information_schema.schemata WHERE schema_name");
    assert_eq!(administrator.run(&format!("SELECT count(*) FROM {count} = 'legacy'")).await?, "0");
    Ok(())
}

async fn a_reused_name_is_not_taken_back(server: Database<'_>) -> Result<()> {
    let t = server.t;
    server.declare("Database", "reused", json!({})).await?;
    t.delete("Database", "reused").await?;
    t.wait_gone("Database", "reused").await?;
    let administrator = server.as_administrator(server.choose("postgres", "mysql")).await?;
    administrator.run("DROP DATABASE reused").await?;
    administrator.run("CREATE DATABASE reused").await?;
    administrator.in_database("reused").run("CREATE TABLE payroll (id int PRIMARY KEY)").await?;
    t.create(manifest("Database", "reused", server.cluster, json!({}))).await?;
    wait_mentions(t, "Database", "reused", "exists already").await
}

async fn secrets_open_a_restored_copy(server: Database<'_>, store: &Store<'_>) -> Result<()> {
    let t = server.t;
    store.serve(server.cluster, json!({"enabled": true, "method": server.method()}), None).await?;
    let scope = ["-n", &t.namespace];
    t.ashlar(&[&["backup", server.cluster, "--name", "full"], &scope[..]].concat()).await?.success()?;
    t.ashlar(&[&["restore", "copy", "--backup", "full"], &scope[..]].concat()).await?.success()?;
    let copy = Database { cluster: "copy", ..server };
    let before = Application::of(t, "shop").await?;
    let moved = Application(before.0.replace(&format!("@{}", server.service()), &format!("@{}", copy.service())));
    moved.comes_to_see("SELECT item FROM orders ORDER BY id", "tea,milk").await?;
    // The copy's password is retired meanwhile, and the grace period of a later one is no reason to keep it.
    for revision in 3..=5 {
        t.patch("Database", "shop", json!({"spec": {"rotation": {"revision": revision, "gracePeriod": "1h"}}})).await?;
        t.wait_for("Database", "shop", 30, |database| database["status"]["password"]["changes"] == revision).await?;
    }
    t.patch("Database", "shop", json!({"spec": {"clusterRef": {"name": "copy"}}})).await?;
    wait_ready(t, "Database", "shop").await?;
    let current = Application::of(t, "shop").await?;
    ensure!(current.0.contains("@copy-"), "the Secret does not lead to the copy");
    assert_eq!(current.run("SELECT count(*) FROM orders").await?, "2");
    moved.is_denied("SELECT 1").await?;
    Ok(())
}

fn keeps_its_logins(engine: Engine) {
    Live::concurrent().run(async |t| {
        let (store, server) = tokio::try_join!(Store::start(t), Database::create(t, engine, json!({"replicas": 2})))?;
        let shop = server.declare("Database", "shop", json!({})).await?;
        access_is_as_declared(server, &shop).await?;
        server.switch_to(&server.replicas().await?[0]).await?;
        shop.comes_to_see("SELECT count(*) FROM orders", "2").await?;
        Application(t.secret("reader-credentials", "ro-uri").await?)
            .comes_to_see("SELECT count(*) FROM orders", "2")
            .await?;
        drift_is_repaired(server, &shop).await?;
        tokio::try_join!(
            rotation_fails_no_login(server),
            data_outlives_its_object(server),
            a_reused_name_is_not_taken_back(server)
        )?;
        let status = t.ashlar(&["status", server.cluster, "-n", &t.namespace]).await?.success()?;
        ensure!(
            status.contains("Secret shop-credentials") && status.contains(&format!("{}.", server.service())),
            "{status}"
        );
        crate::redis::assert_not_leaked(t, &t.secret("shop-credentials", "password").await?).await?;
        secrets_open_a_restored_copy(server, &store).await
    });
}

#[test]
fn postgresql_keeps_the_declared_databases_and_users() {
    keeps_its_logins(Engine::Postgres);
}

#[test]
fn mysql_keeps_the_declared_databases_and_users() {
    keeps_its_logins(Engine::MySql);
}
