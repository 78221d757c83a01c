//! MinIO, for server-side encryption and Object Lock, and Microsoft's emulator of Azure Blob Storage.

use std::net::{TcpListener, TcpStream};

use ashlar_repository::{Repository, Settings};
use ashlar_sandbox::Sandbox;
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use tokio::runtime::Runtime;

use super::*;

/// A server on a loopback port, which ends with this value.
struct Store {
    process: Child,
    folder: TempDir,
    port: u16,
}

impl Store {
    fn start(folder: TempDir, command: impl FnOnce(u16) -> Command) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let process = command(port).current_dir(&folder).env("HOME", folder.path()).stdout(Stdio::null()).spawn();
        let store =
            Self { process: process.expect("docs/testing.md lists the programs that tests need"), folder, port };
        until("the server", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        store
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

/// Returns the headers and the body of the answer.
fn curl(args: &[&str]) -> String {
    let output =
        Command::new("curl").args(["--silent", "--include", "--insecure", "--noproxy", "*"]).args(args).output();
    String::from_utf8_lossy(&output.unwrap().stdout).to_lowercase()
}

#[test]
fn minio_encrypts_and_locks_what_it_is_given_over_tls() {
    let runtime = Runtime::new().unwrap();
    let program = runtime.block_on(Sandbox::from_env().unwrap().minio(&drop)).unwrap();
    let folder = TempDir::new().unwrap();
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    fs::write(folder.path().join("public.crt"), own.cert.pem()).unwrap();
    fs::write(folder.path().join("private.key"), own.signing_key.serialize_pem()).unwrap();
    let store = Store::start(folder, |port| {
        let mut command = Command::new(program);
        command.args(["server", "data", "--certs-dir", ".", "--address", &format!("127.0.0.1:{port}")]);
        command.envs([
            ("MINIO_ROOT_USER", "test"),
            ("MINIO_ROOT_PASSWORD", SECRET),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ]);
        command.env("MINIO_KMS_SECRET_KEY", format!("own-key:{}", BASE64_STANDARD.encode([7; 32])));
        command
    });
    let endpoint = format!("https://127.0.0.1:{}", store.port);
    let ask = |path: &str, args: &[&str]| {
        let signed = [
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            &format!("test:{SECRET}"),
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ];
        curl(&[&signed[..], args, &[&format!("{endpoint}/{path}")]].concat())
    };
    until("the bucket", || ask("open", &["-XPUT"]).contains(" 200"));
    assert!(ask("locked", &["-XPUT", "-H", "x-amz-bucket-object-lock-enabled: true"]).contains(" 200"));
    let settings = |bucket: &str, more: &str| {
        format!(
            "[storage]\ntype = s3\nprovider = Minio\naccess_key_id = test\nsecret_access_key = {SECRET}\nendpoint = {endpoint}\n\
             root = {bucket}\nca_cert = {}/public.crt\n{more}\n",
            store.folder.path().display()
        )
    };

    for (setting, header) in [("server_side_encryption = AES256", "aes256"), ("sse_kms_key_id = own-key", "aws:kms")] {
        let script = Script::new(&settings("open", setting));
        script.feed("push - small", b"secret");
        streams_in_bounded_memory(&script, 3);
        for file in ["small", "large"] {
            let headers = ask(&format!("open/demo/backup-1/{file}"), &["--head"]);
            assert!(headers.contains(&format!("x-amz-server-side-encryption: {header}")), "{headers}");
        }
    }

    let locking = settings("locked", "object_lock = true");
    let script = Script::new(&locking);
    let check = || {
        script.feed("push - probe", b"probe");
        let location = Settings::parse(&locking).unwrap().location().unwrap().0;
        let repository = Repository::open(&location, "demo/backup-1", None).unwrap();
        runtime.block_on(repository.check_object_lock(&location, "probe"))
    };
    assert!(check().unwrap_err().to_string().contains("default retention"));
    let rule = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>\
                <Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>";
    assert!(ask("locked?object-lock=", &["-XPUT", "--data-binary", rule]).contains(" 200"));
    check().unwrap();
    streams_in_bounded_memory(&script, 3);
    answers_as_scripts_expect(&Script::new(&locking).with("DATASAFED_BACKEND_BASE_PATH", "/demo/other"));
    // Deleting only hides a file. Its version stays, and not even the store's administrator can remove that.
    script.run("rm large");
    let versions = ask("locked?prefix=demo%2Fbackup-1%2Flarge&versions=", &[]);
    let version =
        versions.split_once("<version>").and_then(|(_, rest)| rest.split_once("<versionid>")?.1.split('<').next());
    let refusal = ask(&format!("locked/demo/backup-1/large?versionId={}", version.expect(&versions)), &["-XDELETE"]);
    assert!(refusal.contains("worm protected"), "{refusal}");
}

#[test]
fn scripts_work_on_azure() {
    let key = BASE64_STANDARD.encode(SECRET);
    let store = Store::start(TempDir::new().unwrap(), |port| {
        let mut command = Command::new("azurite-blob");
        command.args([
            "--silent",
            "--disableTelemetry",
            "--skipApiVersionCheck",
            "--blobHost",
            "127.0.0.1",
            "--blobPort",
            &port.to_string(),
        ]);
        command.env("AZURITE_ACCOUNTS", format!("test:{key}"));
        command
    });
    let endpoint = format!("http://127.0.0.1:{}/test", store.port);
    let date = format!("x-ms-date:{}", jiff::Timestamp::now().strftime("%a, %d %b %Y %H:%M:%S GMT"));
    let version = "x-ms-version:2023-11-03";
    let signed = format!("PUT{}{date}\n{version}\n/test/test/backups\nrestype:container", "\n".repeat(12));
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), signed.as_bytes());
    let login = format!("Authorization: SharedKey test:{}", BASE64_STANDARD.encode(signature));
    let answer =
        curl(&["-XPUT", "-H", &date, "-H", version, "-H", &login, &format!("{endpoint}/backups?restype=container")]);
    assert!(answer.contains(" 201"), "{answer}");

    let settings =
        format!("[storage]\ntype = azureblob\naccount = test\nkey = {key}\nendpoint = {endpoint}\nroot = backups\n");
    answers_as_scripts_expect(&Script::new(&settings));
    streams_in_bounded_memory(&Script::new(&settings).encrypted_with("right"), 5);
    Script::new(&settings.replace(&key, "d3Jvbmc=")).fails("list /", "403");
}
