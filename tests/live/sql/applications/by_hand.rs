//! What administrators and applications do by hand around a declared database.

use anyhow::Result;
use ashlar_e2e::{Live, eventually};
use serde_json::json;

use super::{Application, DRIFT_SECONDS, manifest, wait_mentions, wait_ready};
use crate::sql::{Database, Engine};

async fn settings_survive_a_rotation(server: Database<'_>) -> Result<()> {
    let t = server.t;
    let first = server.declare("Database", "shop", json!({"rotation": {}})).await?;
    first.run(r#"CREATE SCHEMA "App"; ALTER ROLE shop SET search_path = "App", public; ALTER ROLE shop SET timezone = 'Asia/Tokyo'"#).await?;
    first.run("CREATE TABLE orders AS SELECT 1 AS id").await?;
    t.patch("Database", "shop", json!({"spec": {"rotation": {"revision": 1}}})).await?;
    t.wait_for("Database", "shop", 30, |database| database["status"]["password"]["changes"] == 1).await?;
    let second = Application::of(t, "shop").await?;
    assert_eq!(second.run("SELECT session_user; SHOW timezone; SELECT id FROM orders").await?, "shop__2,Asia/Tokyo,1");
    wait_ready(t, "Database", "shop").await.map(drop)
}

async fn an_adopted_application_goes_on_working(server: Database<'_>) -> Result<()> {
    let administrator = server.as_administrator("postgres").await?;
    administrator
        .run("CREATE ROLE staff; CREATE ROLE old LOGIN IN ROLE staff; CREATE ROLE bi LOGIN PASSWORD 'bi'")
        .await?;
    administrator.run("CREATE DATABASE old OWNER staff").await?;
    let inside = administrator.in_database("old");
    inside
        .run(
            "SET ROLE staff; CREATE TABLE a AS SELECT 1 AS i; GRANT SELECT ON a TO bi; SELECT lo_from_bytea(4242, 'x'); \
             CREATE FUNCTION f() RETURNS int SECURITY DEFINER LANGUAGE sql AS 'SELECT i FROM public.a'; \
             CREATE TABLE r AS SELECT 2 AS i; ALTER TABLE r ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; \
             CREATE POLICY p ON r TO staff USING (true)",
        )
        .await?;
    let old = server.declare("Database", "old", json!({"adopt": true})).await?;
    assert_eq!(old.run("SELECT f(); SELECT i FROM r; SELECT length(lo_get(4242))").await?, "1,2,1");
    assert_eq!(Application(format!("postgresql://bi:bi@{}/old", server.service())).run("SELECT i FROM a").await?, "1");
    inside.run("CREATE TABLE imported (id serial)").await?;
    old.comes_to_see("ALTER TABLE imported ADD note text; SELECT 1", "1").await
}

async fn a_renamed_role_is_replaced(server: Database<'_>) -> Result<()> {
    let owner = server.declare("Database", "blog", json!({})).await?;
    owner.run("CREATE TABLE posts AS SELECT 1 AS id; COMMENT ON SCHEMA public IS 'mine'").await?;
    owner.in_database("template1").is_denied("SELECT 1").await?;
    let reader = server
        .declare("DatabaseUser", "reader", json!({"access": [{"database": "blog", "level": "ReadOnly"}]}))
        .await?;
    owner.run("GRANT UPDATE (id) ON posts TO reader").await?;
    eventually("the repair", DRIFT_SECONDS, async || reader.is_denied("UPDATE posts SET id = 1").await).await?;
    server.login().await?.run("ALTER ROLE reader RENAME TO r2; ALTER ROLE blog RENAME TO b2").await?;
    reader.comes_to_see("SELECT id FROM posts", "1").await?;
    owner.comes_to_see("ALTER TABLE posts ADD title text; SELECT 1", "1").await?;
    Application(reader.0.replacen("reader", "r2", 1)).is_denied("SELECT 1").await
}

#[test]
fn postgresql_14_keeps_applications_working_through_changes_by_hand() {
    Live::concurrent().run(async |t| {
        let server = Database::create(t, Engine::Postgres, json!({"replicas": 1, "serviceVersion": "14.23.0"})).await?;
        tokio::try_join!(
            settings_survive_a_rotation(server),
            an_adopted_application_goes_on_working(server),
            a_renamed_role_is_replaced(server),
        )
        .map(drop)
    });
}

/// MySQL lets an account set its own attributes, keeps the grants on a dropped schema, and has wildcards in grants.
#[test]
fn mysql_keeps_applications_apart_through_changes_by_hand() {
    Live::concurrent().run(async |t| {
        let server = Database::create(t, Engine::MySql, json!({"replicas": 1})).await?;
        let administrator = server.as_administrator("mysql").await?;
        let shop = server.declare("Database", "shop", json!({"deletionPolicy": "Delete"})).await?;
        let reader = json!({"access": [{"database": "shop", "level": "ReadOnly"}]});
        let forger = server.declare("DatabaseUser", "zz", reader.clone()).await?;
        let holder = json!({"kind": "Database", "namespace": "other", "name": "claim", "isLocal": false});
        let attribute = json!({"ashlar": json!({"ashlar": holder, "database": "shop"}).to_string()}).to_string();
        let password = t.secret("zz-credentials", "password").await?;
        forger
            .run(&format!("ALTER USER zz IDENTIFIED BY '{password}' ATTRIBUTE '{}'", attribute.replace('\\', r"\\")))
            .await?;
        administrator.run("ALTER USER shop FAILED_LOGIN_ATTEMPTS 1 PASSWORD_LOCK_TIME UNBOUNDED").await?;
        assert!(Application(shop.0.replace("shop:", "shop:wrong")).run("SELECT 1").await.is_err());
        shop.comes_to_see("SELECT 1", "1").await?;
        wait_ready(t, "Database", "shop").await?;
        assert_eq!(administrator.run("SELECT count(*) FROM user WHERE user_attributes LIKE '%claim%'").await?, "0");

        administrator.run("CREATE DATABASE app_1; CREATE USER wild, near@'10.%'; GRANT ALL ON app_1.* TO wild").await?;
        let wild = server.declare("DatabaseUser", "wild", json!({"adopt": true})).await?;
        server.declare("Database", "app-1", json!({})).await?;
        wild.in_database("app_1").run("SELECT 1").await?;
        wild.in_database("app-1").is_denied("SELECT 1").await?;
        t.create(manifest("DatabaseUser", "near", "my", reader)).await?;
        wait_mentions(t, "DatabaseUser", "near", "10.%").await?;

        // An invalid object declares nothing, so nothing else would take its grants.
        t.patch("DatabaseUser", "zz", json!({"spec": {"passwordSecretRef": {"name": "gone"}}})).await?;
        wait_mentions(t, "DatabaseUser", "zz", "gone").await?;
        t.delete("Database", "shop").await?;
        t.wait_gone("Database", "shop").await?;
        server.declare("Database", "second", json!({"name": "shop"})).await?;
        forger.is_denied("SELECT 1").await
    });
}
