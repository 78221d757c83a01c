//! Who may connect: required TLS, rules, and client certificates. The clients are the engines' own.

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, eventually};
use serde_json::{Value, json};

use super::{in_client, start_pod};
use crate::sql::{Database, Engine};

/// A Cluster with TLS, the Database `shop`, the user `batch` who needs a certificate, and a pod with their Secrets.
async fn start<'a>(t: &'a Test, engine: Engine, image: &str) -> Result<Database<'a>> {
    let server =
        Database::create(t, engine, json!({"replicas": 2, "tls": true, "issuer": {"name": "KubeBlocks"}})).await?;
    server.declare("Database", "shop", json!({})).await?;
    let batch = json!({"clientCertificate": true, "access": [{"database": "shop", "level": "ReadOnly"}]});
    server.declare("DatabaseUser", "batch", batch).await?;
    start_pod(t, "client", image, &["shop", "batch"], "sleep 3600").await?;
    Ok(server)
}

async fn is_refused(t: &Test, script: &str, words: &str) -> Result<()> {
    let result = in_client(t, script).await.map_err(|error| format!("{error:#}").replace(script, ""));
    ensure!(result.as_ref().is_err_and(|message| message.contains(words)), "{script} gives {result:?}");
    Ok(())
}

/// The Cluster is `Running` once every pod has the access, and no pod has restarted for it.
async fn set_access(server: Database<'_>, access: Value) -> Result<()> {
    let containers = async || {
        let pods = server.t.pods(server.cluster).await?;
        anyhow::Ok(Vec::from_iter(pods.iter().map(|pod| pod["status"]["containerStatuses"][0]["containerID"].clone())))
    };
    let before = containers().await?;
    server.t.set("Cluster", server.cluster, "/spec/componentSpecs/0/access", access).await?;
    server.t.wait_running(server.cluster).await?;
    assert_eq!(containers().await?, before);
    Ok(())
}

#[test]
fn postgresql_and_its_pooler_require_tls_and_follow_the_rules() {
    Live::concurrent().run(async |t| {
        let server = start(t, Engine::Postgres, "docker.io/library/postgres:18.4-bookworm").await?;
        t.set("Cluster", "pg", "/spec/componentSpecs/-", json!({"name": "pooler", "replicas": 2})).await?;
        t.wait_running("pg").await?;
        let psql = |options: &str| {
            format!("PGPASSWORD=$DB_password psql -Atc 'SELECT 1' \"host=$DB_host user=shop dbname=shop sslrootcert=/secrets/shop/ca.crt {options}\"")
        };
        let pooler = format!("host={} port=6432", t.secret("shop-credentials", "pooler-host").await?);
        let batch = "user=batch password=$(cat /secrets/batch/password) sslmode=verify-full";
        in_client(t, "psql -c 'SELECT 1' \"$DB_uri\"").await?;
        in_client(t, &psql(&format!("{batch} sslcert=/secrets/batch/tls.crt sslkey=/secrets/batch/tls.key"))).await?;
        is_refused(t, &psql(batch), "certificate").await?;
        is_refused(t, &psql("sslmode=disable"), "rejects connection").await?;
        eventually("the pooler", 90, async || in_client(t, &psql(&format!("{pooler} sslmode=verify-full"))).await).await?;
        is_refused(t, &psql(&format!("{pooler} sslmode=disable")), "SSL required").await?;
        is_refused(t, &psql(&format!("{pooler} {batch}")), "FATAL").await?;

        let verifiers = "psql -U postgres -Atc \"SELECT count(*) FROM ashlar_pooler.look_up('batch')\"";
        assert_eq!(server.shell(&server.primary().await?, verifiers).await?.trim(), "0");

        let rule = json!({"users": ["shop"], "addresses": [format!("{}/30", t.pod_ip("client").await?)], "method": "Reject"});
        set_access(server, json!({"rules": [rule]})).await?;
        is_refused(t, &psql("sslmode=require"), "rejects connection").await?;
        eventually("the pooler's rule", 5, async || is_refused(t, &psql(&pooler), "FATAL").await).await?;
        set_access(server, json!({"requireTLS": false})).await?;
        in_client(t, &psql("sslmode=disable")).await?;
        eventually("plain text", 5, async || in_client(t, &psql(&format!("{pooler} sslmode=disable"))).await).await.map(drop)
    });
}

#[test]
fn mysql_requires_tls_and_a_certificate() {
    Live::concurrent().run(async |t| {
        let server = start(t, Engine::MySql, "docker.io/library/mysql:8.4.10").await?;
        let mysql = |user: &str, options: &str| {
            format!(
                "MYSQL_PWD=$(cat /secrets/{user}/password) mysql -h $DB_host -u {user} {options} -e 'SELECT 1' shop"
            )
        };
        let plain = mysql("shop", "--ssl-mode=DISABLED --get-server-public-key");
        in_client(t, &mysql("shop", "--ssl-mode=VERIFY_IDENTITY --ssl-ca=/secrets/shop/ca.crt")).await?;
        in_client(t, &mysql("batch", "--ssl-cert=/secrets/batch/tls.crt --ssl-key=/secrets/batch/tls.key")).await?;
        is_refused(t, &mysql("batch", ""), "Access denied").await?;
        is_refused(t, &plain, "insecure transport").await?;
        server.switch_to(&server.replicas().await?[0]).await?;
        eventually("the new primary", 10, async || is_refused(t, &plain, "insecure transport").await).await?;
        set_access(server, json!({"requireTLS": false})).await?;
        in_client(t, &plain).await.map(drop)
    });
}
