//! An S3 server for backups, started on request. Its data is outside the sandbox's folder, and survives a wipe.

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

use super::RETRY_DELAY;
use crate::home::{self, State};
use crate::network::{GATEWAY, S3_PORT, S3_TLS_PORT};
use crate::pki::Authority;

const BUCKET: &str = "backups";
const FILER_PORT: u16 = 19335;
const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The address and credentials with which pods reach the S3 server.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bucket {
    pub endpoint: String,
    pub name: String,
    pub access_key_id: String,
    pub secret_access_key: String,
    /// The same server over TLS.
    #[serde(default)]
    pub tls_endpoint: String,
    /// The certificate of the private authority that has signed the server's, in PEM.
    #[serde(default)]
    pub authority: String,
}

/// The file by which a command asks the supervisor for the server.
#[derive(Serialize, Deserialize)]
struct Request {
    program: PathBuf,
    folder: PathBuf,
}

fn request_file(state: &State) -> PathBuf {
    state.folder().join("s3.json")
}

fn ready_file(state: &State) -> PathBuf {
    state.transient().join("s3-ready.json")
}

/// Asks the supervisor to run the server, and waits until the server is ready.
pub async fn request(state: &State, program: PathBuf, folder: PathBuf) -> Result<Bucket> {
    let log = folder.join("log");
    let start = Instant::now();
    home::write_json(&request_file(state), &Request { program, folder })?;
    loop {
        if let Some(bucket) = home::read_json(&ready_file(state))? {
            return Ok(bucket);
        }
        anyhow::ensure!(start.elapsed() < START_TIMEOUT, "the S3 server does not start: {}", home::last_line(&log));
        sleep(POLL_INTERVAL).await;
    }
}

/// Keeps the server running once it has been requested.
pub async fn run(state: &State) {
    loop {
        if let Err(error) = serve_if_requested(state).await {
            tracing::warn!("the S3 server has stopped: {error:#}");
        }
        sleep(RETRY_DELAY).await;
    }
}

async fn serve_if_requested(state: &State) -> Result<()> {
    match home::read_json(&request_file(state))? {
        Some(request) => serve(state, &request).await,
        None => Ok(()),
    }
}

/// Reads the bucket's credentials. They are generated once, and stored with the data.
fn bucket(folder: &Path) -> Result<Bucket> {
    let path = folder.join("bucket.json");
    if let Some(bucket) = home::read_json(&path)? {
        return Ok(bucket);
    }
    let random = || std::fs::read_to_string("/proc/sys/kernel/random/uuid").map(|id| id.trim().replace('-', ""));
    let endpoint = format!("http://{GATEWAY}:{S3_PORT}");
    let bucket = Bucket {
        endpoint,
        name: BUCKET.into(),
        access_key_id: random()?,
        secret_access_key: random()?,
        ..Default::default()
    };
    home::write_json(&path, &bucket).map(|()| bucket)
}

async fn serve(state: &State, Request { program, folder }: &Request) -> Result<()> {
    home::create_private(folder)?;
    let authority = Authority::load_or_create(&folder.join("authority.json"))?;
    let credential = authority.server("s3", &[GATEWAY.to_string()])?;
    home::write(&folder.join("tls.crt"), credential.certificate)?;
    home::write(&folder.join("tls.key"), credential.key)?;
    let tls_endpoint = format!("https://{GATEWAY}:{S3_TLS_PORT}");
    let bucket = Bucket { tls_endpoint, authority: authority.certificate, ..bucket(folder)? };
    let keys = json!({"accessKey": bucket.access_key_id, "secretKey": bucket.secret_access_key});
    let identity = json!({"name": "ashlar", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]});
    home::write_json(&folder.join("identities.json"), &json!({"identities": [identity]}))?;
    // Only the S3 port requires credentials, so the other ports listen on loopback.
    let flags = format!(
        "server -dir=. -ip=127.0.0.1 -master.port=19333 -master.peers=none -master.volumeSizeLimitMB=1024 \
         -volume.port=19334 -volume.max=0 -filer -filer.port={FILER_PORT} -filer.localSocket=filer.sock \
         -s3 -s3.ip.bind={GATEWAY} -s3.port={S3_PORT} -s3.port.iceberg=0 -s3.localSocket=s3.sock \
         -s3.config=identities.json -s3.port.https={S3_TLS_PORT} -s3.cert.file=tls.crt -s3.key.file=tls.key"
    );
    let mut command = Command::new(program);
    let log = home::open_log(&folder.join("log"))?;
    command.args(flags.split_whitespace()).current_dir(folder).env("TMPDIR", folder).kill_on_drop(true);
    let mut server =
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn().context("cannot start it")?;
    let announce = async {
        while create_bucket().await.is_err() {
            sleep(POLL_INTERVAL).await;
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
    TcpStream::connect((GATEWAY, S3_PORT)).await?;
    let mut filer = TcpStream::connect(("127.0.0.1", FILER_PORT)).await?;
    filer.write_all(format!("POST /buckets/{BUCKET}/ HTTP/1.0\r\nContent-Length: 0\r\n\r\n").as_bytes()).await?;
    filer.read_to_end(&mut Vec::new()).await.map(drop)
}
