//! Backups and restores against pgBackRest, a dump, and unpacking the files.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, eventually, is_full_size, size};
use ashlar_sandbox::Bucket;
use serde_json::json;

use super::{figure, resources};
use crate::backup::{self, Store, workers::watch_worker};
use crate::sql::{Database, Engine};

const CORES: u8 = 2;
const MAX_MEBIBYTES: u64 = 256;
/// The table is filled in ten parts. One part shows the worker's memory at a tenth of the data.
const PARTS: u64 = 10;
const WORDS: &str = "order parcel customer refund address delivery invoice payment courier warehouse damaged missing \
    please before after weekend monday evening leave with neighbour call ring twice gift wrap receipt discount the a to of";
const TABLE: &str = "CREATE TABLE shop.orders (id BIGINT PRIMARY KEY, customer INT NOT NULL, status VARCHAR(12), \
    amount DECIMAL(10, 2), email VARCHAR(60), token CHAR(32), note VARCHAR(600))";

fn rows() -> u64 {
    size(40_000, 3_600_000)
}

fn seconds(time: Duration) -> String {
    format!("{:.1} s", time.as_secs_f64())
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<Duration> {
    let start = Instant::now();
    work.await.map(|_| start.elapsed())
}

impl<'a> Database<'a> {
    /// Creates the table of orders, and the seeded phrases that their notes are made of.
    async fn create_orders(self) -> Result<()> {
        let words = Vec::from_iter(WORDS.split_whitespace());
        let mut random = fastrand::Rng::with_seed(23);
        let mut phrase = |id| {
            let text = Vec::from_iter((0..30).map(|_| words[random.usize(..words.len())])).join(" ");
            format!("({id}, '{:.200}')", text)
        };
        let phrases = Vec::from_iter((0..4000).map(&mut phrase)).join(", ");
        let mut client = self.login().await?.connect().await?;
        for statement in [
            "CREATE SCHEMA shop",
            TABLE,
            "CREATE INDEX by_customer ON shop.orders (customer)",
            "CREATE TABLE shop.phrases (id INT PRIMARY KEY, phrase VARCHAR(200))",
            &format!("INSERT INTO shop.phrases VALUES {phrases}"),
        ] {
            client.column(statement).await?;
        }
        Ok(())
    }

    async fn fill(self, parts: std::ops::Range<u64>) -> Result<()> {
        let mut client = self.login().await?.connect().await?;
        let thousands = rows() / PARTS / 1000;
        for part in parts {
            let insert = format!(
                "INSERT INTO shop.orders SELECT n, n / 40 + n * 7919 % 500, 'paid', n * 31 % 50000 / 100.0, \
                 concat('user', n * 104729 % 1000003, '@example.com'), md5(concat(n)), concat(a.phrase, b.phrase, c.phrase) \
                 FROM (SELECT CAST(({} + x.id) * 1000 + y.id AS {}) AS n FROM shop.phrases x, shop.phrases y \
                 WHERE x.id < {thousands} AND y.id < 1000) numbers \
                 JOIN shop.phrases a ON a.id = n * 13 % 3989 JOIN shop.phrases b ON b.id = n * 17 % 3967 \
                 JOIN shop.phrases c ON c.id = n * 19 % 3947 ORDER BY n",
                part * thousands,
                self.choose("BIGINT", "SIGNED"),
            );
            client.column(&insert).await?;
        }
        self.settle().await
    }

    /// Leaves the engine nothing to write in the background.
    async fn settle(self) -> Result<()> {
        let login = self.login().await?;
        for statement in
            self.choose(["VACUUM (ANALYZE) shop.orders", "CHECKPOINT"], ["FLUSH TABLES shop.orders FOR EXPORT", "DO 0"])
        {
            login.run(statement).await?;
        }
        self.bash("sync").await.map(drop)
    }

    async fn digest(self) -> Result<String> {
        self.login()
            .await?
            .value("SELECT concat(count(*), ' ', sum(amount), ' ', sum(length(note))) FROM shop.orders")
            .await
    }

    /// Returns the worker's time and the stored bytes.
    async fn measure_backup(self, name: &str, method: &str) -> Result<(Duration, u64)> {
        let (time, peak) = watch_worker("take", backup::take(self.t, name, &self.component(), method)).await?;
        let status = self.t.get("Backup", name).await?["status"].take();
        let bytes: u64 = status["totalSize"].as_str().context("it has no size")?.parse()?;
        figure(
            &format!("{:?} backup {name}", self.engine),
            format!("{}, {:.1} MB, {peak} MiB of memory", seconds(time), bytes as f64 / 1e6),
        );
        ensure!(peak < MAX_MEBIBYTES, "the worker took {peak} MiB");
        Ok((time, bytes))
    }

    /// Returns the worker's time, and the time from the creation of the Cluster to its first write.
    async fn measure_restore(self, name: &str, digest: &str) -> Result<(Duration, Duration)> {
        let t = self.t;
        let copy = Self { cluster: "copy", ..self };
        let manifest =
            backup::copy_of(t, self.cluster, copy.cluster, json!({"spec": {"restore": backup::source(name, "")}}))
                .await?;
        let start = Instant::now();
        t.create(manifest).await?;
        let mut has_progress = false;
        let write = eventually("a write", 1800, async || {
            let restores = t.list("Restore", "app.kubernetes.io/instance=copy").await?;
            has_progress |= restores.iter().any(|it| it["status"]["progress"]["secondsLeft"].is_number());
            // A connection that is begun before the Service has a pod can hang for seconds.
            let login = copy.login().await?;
            let mut client = tokio::time::timeout(Duration::from_millis(500), login.connect()).await??;
            client.column("CREATE TABLE shop.written (id INT PRIMARY KEY)").await
        });
        let (time, peak) = watch_worker("restore", write).await?;
        let whole = start.elapsed();
        let text = format!("{} in the worker, {} until a write, {peak} MiB of memory", seconds(time), seconds(whole));
        figure(&format!("{:?} restore of {name}", self.engine), text);
        ensure!(peak < MAX_MEBIBYTES && copy.digest().await? == digest);
        ensure!(has_progress || time < Duration::from_secs(60), "it showed no progress");
        backup::remove_cluster(t, copy.cluster).await?;
        self.bash("sync").await?;
        Ok((time, whole))
    }

    /// Fills the table, and takes the backups `tenth` and `full`. Returns the time and the bytes of the last.
    async fn measure_full_backups(self, store: &Store<'_>) -> Result<(Duration, u64)> {
        let t = self.t;
        // pgBackRest has the store's keys too, and a gateway would share the cores with both ends.
        t.patch("BackupRepo", &t.namespace, json!({"spec": {"directAccessNamespaces": [t.namespace]}})).await?;
        store.use_tls().await?;
        store.serve(self.cluster, json!({"method": self.method(), "cores": CORES}), None).await?;
        self.create_orders().await?;
        self.fill(0..1).await?;
        if is_full_size() {
            self.measure_backup("tenth", self.method()).await?;
        }
        self.fill(1..PARTS).await?;
        let bytes = self.choose(
            "SELECT pg_total_relation_size('shop.orders')",
            "SELECT file_size FROM information_schema.innodb_tablespaces WHERE name = 'shop/orders'",
        );
        let bytes: u64 = self.login().await?.value(bytes).await?.parse()?;
        figure(&format!("{:?} table", self.engine), format!("{} rows, {:.2} GB", rows(), bytes as f64 / 1e9));
        ensure!(bytes >= 2_000_000_000 || !is_full_size());
        self.measure_backup("full", self.method()).await
    }

    /// Changes the newest hundredth of the rows, and then every hundredth row. The last backup is named `scattered`.
    async fn measure_increments(self, full_bytes: u64) -> Result<()> {
        for (name, which) in [("recent", format!("id >= {}", rows() / 100 * 99)), ("scattered", "id % 100 = 7".into())]
        {
            let update = format!("UPDATE shop.orders SET status = 'sent', amount = amount + 1 WHERE {which}");
            self.login().await?.run(&update).await?;
            self.settle().await?;
            let (_, bytes) = self.measure_backup(name, &format!("{}-inc", self.method())).await?;
            figure(
                &format!("{:?} increment of {name} rows to the full backup", self.engine),
                format!("{:.3}", bytes as f64 / full_bytes as f64),
            );
        }
        Ok(())
    }
}

fn ratio(what: &str, ours: Duration, theirs: Duration) {
    figure(
        what,
        format!("{:.2} ({} to {})", ours.as_secs_f64() / theirs.as_secs_f64(), seconds(ours), seconds(theirs)),
    );
}

fn pgbackrest(Bucket { tls_endpoint, name, access_key_id, secret_access_key, .. }: &Bucket, folder: &str) -> String {
    format!(
        "export PGBACKREST_REPO1_S3_KEY={access_key_id} PGBACKREST_REPO1_S3_KEY_SECRET={secret_access_key}; \
         pgbackrest --stanza=shop --repo1-type=s3 --repo1-s3-endpoint={tls_endpoint} --repo1-s3-bucket={name} \
         --repo1-s3-region=us-east-1 --repo1-s3-uri-style=path --no-repo1-storage-verify-tls --repo1-path={folder} \
         --lock-path=/tmp/lock --log-level-file=off"
    )
}

mod exclusive {
    use super::*;

    #[test]
    fn postgresql_against_pgbackrest() {
        Live::exclusive().run(async |t| {
            let changes = json!({"replicas": 1, "serviceVersion": "17.10.0", "image": "ashlar.local/pgbackrest:17.10", "resources": resources()});
            let (store, database) = tokio::try_join!(Store::start(t), Database::create(t, Engine::Postgres, changes))?;
            let (mut ours, bytes) = database.measure_full_backups(&store).await?;
            let digest = database.digest().await?;

            let folder = format!("/site/{}/pgbackrest", t.namespace);
            let program = pgbackrest(&store.bucket, &folder);
            let sockets = database.login().await?.value("SHOW unix_socket_directories").await?;
            let server = format!("--pg1-path=$PGDATA --pg1-user=postgres --pg1-socket-path={}", sockets.split(',').next().unwrap_or_default());
            database.bash(&format!("{program} {server} stanza-create")).await?;
            let back_up = format!(
                "{program} {server} --process-max={CORES} --compress-type=zst --compress-level=1 --repo1-bundle --start-fast \
                 --no-archive-check --repo1-retention-full=9 --type=full backup"
            );
            let mut theirs = timed(database.bash(&back_up)).await?;
            for round in 1..size(1, 3) {
                ours = ours.min(database.measure_backup(&format!("full-{round}"), database.method()).await?.0);
                theirs = theirs.min(timed(database.bash(&back_up)).await?);
            }
            ratio("PostgreSQL backup to pgBackRest's", ours, theirs);

            let restore = format!("{program} --pg1-path=$PGDATA.copy --process-max={CORES} restore");
            let (mut ours, mut theirs) = (Duration::MAX, Duration::MAX);
            for _ in 0..size(1, 2) {
                ours = ours.min(database.measure_restore("full", &digest).await?.0);
                theirs = theirs.min(timed(database.bash(&restore)).await?);
                database.bash("rm -r $PGDATA.copy; sync").await?;
            }
            ratio("PostgreSQL restore to pgBackRest's", ours, theirs);

            database.measure_increments(bytes).await?;
            database.measure_restore("scattered", &database.digest().await?).await?;
            store.repository()?.remove_all(&folder).await?;
            store.empty().await
        });
    }

    #[test]
    fn mysql_against_a_dump_and_unpacking() {
        Live::exclusive().run(async |t| {
            let changes = json!({"replicas": 1, "resources": resources()});
            let (store, database) = tokio::try_join!(Store::start(t), Database::create(t, Engine::MySql, changes))?;
            let (_, bytes) = database.measure_full_backups(&store).await?;
            let digest = database.digest().await?;
            let (worker, physical) = database.measure_restore("full", &digest).await?;

            let Bucket { endpoint, name, access_key_id, secret_access_key, .. } = &store.bucket;
            let keys = format!("access_key_id = {access_key_id}\nsecret_access_key = {secret_access_key}");
            database.bash(&format!("echo '[storage]\ntype = s3\nendpoint = {endpoint}\nroot = {name}\n{keys}' >/tmp/conf")).await?;
            let file = store.files("/full/data").await?.concat();
            let unpack = format!(
                "cd /var/lib/mysql; mkdir unpacked; /ashlar/bin/datasafed -c /tmp/conf pull -d zstd /{file} - | tar -xC unpacked; sync -f ."
            );
            let unpacking = timed(database.bash(&unpack)).await?;
            database.bash("rm -r /var/lib/mysql/unpacked").await?;
            ratio("MySQL restore until a write to unpacking", physical, unpacking);
            ratio("MySQL restore worker to unpacking", worker, unpacking);

            database.measure_backup("dump", "mysqldump").await?;
            ratio("MySQL restore until a write to the dump's", physical, database.measure_restore("dump", &digest).await?.1);
            database.measure_increments(bytes).await?;
            database.measure_restore("scattered", &database.digest().await?).await?;
            store.empty().await
        });
    }
}
