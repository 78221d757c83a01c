//! SeaweedFS, on loopback ports of its own.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command},
    thread::sleep,
    time::{Duration, Instant},
};

use ashlar_sandbox::Sandbox;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const SECRET: &str = "s3cret/+key";
const ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// How far each port is from the first. The server also takes the one that is 10,000 higher.
const FILER: u16 = 2;
const S3: u16 = 3;
const S3_TLS: u16 = 4;

pub struct Server {
    program: PathBuf,
    port: u16,
    pub folder: TempDir,
    process: Option<Child>,
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "no sign of {what}");
        sleep(Duration::from_millis(200));
    }
}

impl Server {
    /// It has the bucket `backups`.
    pub fn new() -> Self {
        let program = tokio::runtime::Runtime::new().unwrap().block_on(Sandbox::from_env().unwrap().seaweedfs(&drop));
        let is_free = |first: &u16| {
            (0..=S3_TLS)
                .all(|it| [0, 10_000].iter().all(|more| TcpListener::bind((ADDRESS, first + it + more)).is_ok()))
        };
        let port = std::iter::repeat_with(|| fastrand::u16(20_000..22_000)).take(100).find(is_free).unwrap();
        let mut server = Self { program: program.unwrap(), port, folder: TempDir::new().unwrap(), process: None };
        let identity = json!({"name": "test", "credentials": [{"accessKey": "test", "secretKey": SECRET}], "actions": ["Admin", "Read", "Write", "List"]});
        let own = rcgen::generate_simple_self_signed([ADDRESS.to_string()]).unwrap();
        for (name, content) in [
            ("s3.json", json!({"identities": [identity]}).to_string()),
            ("cert.pem", own.cert.pem()),
            ("key.pem", own.signing_key.serialize_pem()),
        ] {
            fs::write(server.folder.path().join(name), content).unwrap();
        }
        server.start();
        server
    }

    pub fn start(&mut self) {
        let [master, volume, filer, s3, s3_tls] = [0, 1, FILER, S3, S3_TLS].map(|it| self.port + it);
        let flags = format!(
            "server -dir=. -ip={ADDRESS} -master.port={master} -master.peers=none -master.volumeSizeLimitMB=1024 \
             -volume.port={volume} -volume.max=32 -filer -filer.port={filer} -filer.localSocket=filer.sock \
             -s3 -s3.port={s3} -s3.port.https={s3_tls} -s3.port.iceberg=0 -s3.localSocket=s3.sock \
             -s3.config=s3.json -s3.cert.file=cert.pem -s3.key.file=key.pem"
        );
        let log = File::create(self.folder.path().join("log")).unwrap();
        let mut command = Command::new(&self.program);
        command.args(flags.split_whitespace()).current_dir(&self.folder).env("TMPDIR", self.folder.path());
        self.process = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        until("the filer", || self.ask_filer("POST", "/buckets/backups/").is_some());
        until("the S3 ports", || [s3, s3_tls].iter().all(|port| TcpStream::connect((ADDRESS, *port)).is_ok()));
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    fn ask_filer(&self, method: &str, path: &str) -> Option<String> {
        let mut stream = TcpStream::connect((ADDRESS, self.port + FILER)).ok()?;
        let mut answer = String::new();
        write!(stream, "{method} {path} HTTP/1.0\r\nAccept: application/json\r\nContent-Length: 0\r\n\r\n").ok()?;
        stream.read_to_string(&mut answer).ok()?;
        Some(answer.split_once("\r\n\r\n")?.1.into())
    }

    pub fn unfinished_uploads(&self) -> usize {
        let listing = self.ask_filer("GET", "/buckets/backups/.uploads/").unwrap();
        serde_json::from_str::<Value>(&listing).unwrap_or_default()["Entries"].as_array().map_or(0, Vec::len)
    }

    pub fn address(&self) -> std::net::SocketAddr {
        (ADDRESS, self.port + S3).into()
    }

    /// As upstream's `minio` provider writes them.
    pub fn settings(&self, with_tls: bool) -> String {
        let (scheme, port) = if with_tls { ("https", S3_TLS) } else { ("http", S3) };
        format!(
            "[storage]\ntype = s3\nprovider = Minio\nenv_auth = false\naccess_key_id = test\n\
             secret_access_key = {SECRET}\nregion = \nendpoint = {scheme}://{ADDRESS}:{}\nroot = backups\n\
             no_check_certificate = \nno_check_bucket = \nchunk_size = 50Mi\n",
            self.port + port
        )
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            Vec::from_iter(log.lines().rev().take(20)).iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}
