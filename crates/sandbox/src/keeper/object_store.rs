//! An S3 server for backups, once one has been asked for. Its folder lies outside the sandbox's own, and outlives a wipe.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use super::RETRY;
use crate::home::{self, State};
use crate::network::{HUB, S3_PORT};

const BUCKET: &str = "backups";
const FILER_PORT: u16 = 19335;
const START_TIME: Duration = Duration::from_secs(120);
const GLANCE: Duration = Duration::from_millis(200);

/// How pods reach the server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bucket {
    pub endpoint: String,
    pub name: String,
    pub access_key_id: String,
    pub secret_access_key: String,
}

#[derive(Serialize, Deserialize)]
struct Wish {
    program: PathBuf,
    folder: PathBuf,
}

fn wish_file(state: &State) -> PathBuf {
    state.folder().join("s3.json")
}

fn ready_file(state: &State) -> PathBuf {
    state.transient().join("s3-ready.json")
}

/// Returns once the keeper has the server running.
pub async fn request(state: &State, program: PathBuf, folder: PathBuf) -> Result<Bucket> {
    let log = folder.join("log");
    let start = Instant::now();
    home::write_json(&wish_file(state), &Wish { program, folder })?;
    loop {
        if let Some(bucket) = home::read_json(&ready_file(state))? {
            return Ok(bucket);
        }
        anyhow::ensure!(start.elapsed() < START_TIME, "the S3 server does not start: {}", home::last_line(&log));
        sleep(GLANCE).await;
    }
}

pub async fn provide(state: &State) {
    loop {
        let wish = home::read_json::<Wish>(&wish_file(state));
        if let Err(error) = async { if let Some(wish) = wish? { serve(state, &wish).await } else { Ok(()) } }.await {
            tracing::warn!("the S3 server has stopped: {error:#}");
        }
        sleep(RETRY).await;
    }
}

/// The keys are made once, and stay with the data.
fn bucket(folder: &Path) -> Result<Bucket> {
    let path = folder.join("bucket.json");
    if let Some(bucket) = home::read_json(&path)? {
        return Ok(bucket);
    }
    let random = || std::fs::read_to_string("/proc/sys/kernel/random/uuid").map(|id| id.trim().replace('-', ""));
    let endpoint = format!("http://{HUB}:{S3_PORT}");
    let bucket = Bucket { endpoint, name: BUCKET.into(), access_key_id: random()?, secret_access_key: random()? };
    home::write_json(&path, &bucket).map(|()| bucket)
}

async fn serve(state: &State, Wish { program, folder }: &Wish) -> Result<()> {
    home::create_private(folder)?;
    let bucket = bucket(folder)?;
    let keys = json!({"accessKey": bucket.access_key_id, "secretKey": bucket.secret_access_key});
    let identity = json!({"name": "ashlar", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]});
    home::write_json(&folder.join("identities.json"), &json!({"identities": [identity]}))?;
    // Only the S3 port asks for a key, so the others stay on loopback.
    let flags = format!(
        "server -dir=. -ip=127.0.0.1 -master.port=19333 -master.peers=none -master.volumeSizeLimitMB=1024 \
         -volume.port=19334 -volume.max=0 -filer -filer.port={FILER_PORT} -filer.localSocket=filer.sock \
         -s3 -s3.ip.bind={HUB} -s3.port={S3_PORT} -s3.port.iceberg=0 -s3.localSocket=s3.sock -s3.config=identities.json"
    );
    let mut command = Command::new(program);
    let log = home::open_log(&folder.join("log"))?;
    command.args(flags.split_whitespace()).current_dir(folder).env("TMPDIR", folder).kill_on_drop(true);
    let mut server =
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn().context("cannot start it")?;
    let announce = async {
        while create_bucket().await.is_err() {
            sleep(GLANCE).await;
        }
        home::write_json(&ready_file(state), &bucket)?;
        std::future::pending().await
    };
    let status = tokio::select! {
        status = server.wait() => status.map_err(Into::into),
        failure = announce => failure,
    };
    let _ = std::fs::remove_file(ready_file(state));
    anyhow::bail!("{}", status.map_or_else(|error: anyhow::Error| error.to_string(), |status| status.to_string()))
}

async fn create_bucket() -> std::io::Result<()> {
    TcpStream::connect((HUB, S3_PORT)).await?;
    let mut filer = TcpStream::connect(("127.0.0.1", FILER_PORT)).await?;
    filer.write_all(format!("POST /buckets/{BUCKET}/ HTTP/1.0\r\nContent-Length: 0\r\n\r\n").as_bytes()).await?;
    filer.read_to_end(&mut Vec::new()).await.map(drop)
}
