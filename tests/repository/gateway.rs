//! The same command through a gateway, as a worker outside the operator's namespace has it.

use std::sync::Arc;

use ashlar_protocol::gateway::{BUCKET, Grant};
use ashlar_repository::{Gateway, Settings};
use jiff::Timestamp;
use tokio::{net::TcpListener, runtime::Runtime};

use super::*;

const KEY: &[u8] = b"the gateway's key";

/// Starts a gateway in front of the store, and returns its endpoint.
fn start(runtime: &Runtime, settings: &str) -> String {
    let location = Settings::parse(settings).unwrap().location().unwrap().0;
    let gateway = Arc::new(Gateway::new(&location, KEY.into(), str::to_owned).unwrap());
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    runtime.spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(gateway.clone().serve(socket));
        }
    });
    endpoint
}

fn worker(endpoint: &str, token: &str) -> Script {
    Script::new(&format!(
        "[storage]\ntype = s3\nprovider = Other\nendpoint = {endpoint}\nroot = {BUCKET}\n\
         access_key_id = {token}\nsecret_access_key = {token}\n"
    ))
}

fn grant(namespace: &str) -> Grant {
    Grant { namespace: namespace.into(), owned: vec![format!("/{namespace}")], ..Default::default() }
}

pub fn serves_each_namespace_its_own_folders(server: &Server) {
    let runtime = Runtime::new().unwrap();
    let settings = server.settings(false).replace("backups", "backups/site");
    let endpoint = start(&runtime, &settings);
    let own = worker(&endpoint, &grant("demo").sign(KEY));
    answers_as_scripts_expect(&own);
    streams_in_bounded_memory(&worker(&endpoint, &grant("demo").sign(KEY)).encrypted_with("right"), 4);
    own.feed("push - file", b"mine");
    assert_eq!(Script::new(&settings).run("pull file -"), "mine");

    let mut push = begin_upload(&own, server);
    let _input = push.stdin.take();
    kill(Pid::from_raw(push.id() as i32), Signal::SIGTERM).unwrap();
    failure(push, "it was interrupted");
    assert_eq!(server.unfinished_uploads(), 0);

    let lent = |until| Grant { readable: vec!["/demo/backup-1".into()], readable_until: Some(until), ..grant("b") };
    for token in [grant("dem").sign(KEY), grant("demo").sign(b"a guess"), lent(Timestamp::UNIX_EPOCH).sign(KEY)] {
        for line in ["push - file", "pull file -", "list /", "rm file", "rm -r /"] {
            worker(&endpoint, &token).fails(line, "403 Forbidden");
        }
    }
    let reader = worker(&endpoint, &lent(Timestamp::MAX).sign(KEY));
    assert_eq!(reader.run("pull file -"), "mine");
    ["push - file", "rm file", "rm -r /"].iter().for_each(|line| reader.fails(line, "outside the folders"));
    own.with("DATASAFED_BACKEND_BASE_PATH", "/").fails("list /", "outside the folders of the namespace demo");

    let refused = worker(&start(&runtime, &settings.replace(SECRET, "wrong")), &grant("demo").sign(KEY));
    refused.fails("pull file -", "403 Forbidden");
    refused.fails("list file", "its log has the cause");
}
