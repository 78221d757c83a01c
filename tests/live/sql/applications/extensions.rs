//! Extensions by one field, and images that are checked before a replica gets them.

use anyhow::Result;
use ashlar_e2e::{Live, Test, uid};
use serde_json::json;

use super::{Application, wait_ready};
use crate::{
    backup::Store,
    sql::{Database, Engine},
};

const NEAREST: &str =
    "SELECT name FROM places WHERE ST_DWithin(place, 'POINT(1 1)', 5) ORDER BY embedding <-> '[1,2]' LIMIT 1";

async fn pod_uids(t: &Test) -> Result<Vec<String>> {
    Ok(t.pods("pg").await?.iter().map(|pod| uid(pod).to_owned()).collect())
}

#[test]
fn postgresql_gets_pgvector_and_postgis_and_refuses_an_image_without_them() {
    Live::concurrent().run(async |t| {
        // No release lists this version.
        let changes = json!({"replicas": 2, "serviceVersion": "18.3"});
        let (store, server) = tokio::try_join!(Store::start(t), Database::create(t, Engine::Postgres, changes))?;
        assert_eq!(server.login().await?.value("SELECT count(*) > 0 FROM pg_stat_statements").await?, "t");
        let shop = server.declare("Database", "shop", json!({"extensions": ["vector", "postgis"]})).await?;
        t.wait_running("pg").await?;
        shop.run(
            "CREATE TABLE places (name text, embedding vector(2), place geometry); \
             CREATE INDEX ON places USING hnsw (embedding vector_l2_ops); \
             INSERT INTO places VALUES ('near', '[1,3]', 'POINT(2 2)'), ('far', '[9,9]', 'POINT(2 2)')",
        )
        .await?;
        Application(t.secret("shop-credentials", "ro-uri").await?).comes_to_see(NEAREST, "near").await?;

        let before = pod_uids(t).await?;
        for (image, words) in [
            ("docker.io/library/postgres:18.3-bookworm", "it lacks the extension postgis"),
            ("docker.io/library/postgres:17.10-bookworm", "of the series 17"),
        ] {
            t.set("Cluster", "pg", "/spec/componentSpecs/0/image", json!(image)).await?;
            t.wait_for("Cluster", "pg", 300, |cluster| ashlar_e2e::waits(cluster).contains(words)).await?;
        }
        t.set("Cluster", "pg", "/spec/componentSpecs/0/image", json!("")).await?;
        // The tables still need the image when no manifest asks for it.
        t.patch("Database", "shop", json!({"spec": {"extensions": null}})).await?;
        wait_ready(t, "Database", "shop").await?;
        t.wait_running("pg").await?;
        assert_eq!(pod_uids(t).await?, before);

        store.serve("pg", json!({"enabled": true, "method": server.method()}), None).await?;
        t.ashlar(&["backup", "pg", "--name", "full", "-n", &t.namespace]).await?.success()?;
        t.ashlar(&["restore", "copy", "--backup", "full", "-n", &t.namespace]).await?.success()?;
        Application(shop.0.replace("@pg-", "@copy-")).comes_to_see(NEAREST, "near").await
    });
}
