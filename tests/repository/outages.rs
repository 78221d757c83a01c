//! A store that is down, slow, full or overloaded in the middle of an upload.

use std::{
    io::Cursor,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use ashlar_repository::{Repository, Settings};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    time::sleep,
};

use super::*;

const FAULT_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Down,
    Slow,
    Answer(&'static str),
}

#[derive(Default)]
struct Proxy {
    fault: Mutex<Option<Fault>>,
    /// The bytes that have reached the store.
    passed: AtomicUsize,
}

impl Proxy {
    async fn relay(self: Arc<Self>, mut client: TcpStream, store: SocketAddr) -> std::io::Result<()> {
        let mut store = TcpStream::connect(store).await?;
        let mut upwards = vec![0; 1 << 16];
        let mut downwards = vec![0; 1 << 16];
        loop {
            let count = tokio::select! {
                count = client.read(&mut upwards) => count?,
                count = store.read(&mut downwards) => match count? {
                    0 => return Ok(()),
                    count => { client.write_all(&downwards[..count]).await?; continue }
                },
            };
            let fault = *self.fault.lock().unwrap();
            match fault {
                _ if count == 0 => return Ok(()),
                Some(Fault::Down) => return Ok(()),
                Some(Fault::Answer(status)) => {
                    client
                        .write_all(
                            format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").as_bytes(),
                        )
                        .await?;
                    return tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop);
                }
                Some(Fault::Slow) => sleep(Duration::from_millis(500)).await,
                None => {}
            }
            self.passed.fetch_add(count, Relaxed);
            store.write_all(&upwards[..count]).await?;
        }
    }
}

pub fn an_upload_goes_on_where_it_was(server: &Server) {
    let data = noise().repeat(12);
    Runtime::new().unwrap().block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let store = server.address();
        let direct = server.settings(false) + "low_level_retries = 0\n";
        let settings = direct.replace(&store.to_string(), &listener.local_addr().unwrap().to_string());
        let open = |settings: &str| {
            Repository::open(&Settings::parse(settings).unwrap().location().unwrap().0, "outages", None).unwrap()
        };
        let proxy = Arc::new(Proxy::default());
        let shared = proxy.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(shared.clone().relay(client, store));
            }
        });
        for fault in
            [Fault::Down, Fault::Slow, Fault::Answer("507 Insufficient Storage"), Fault::Answer("503 Slow Down")]
        {
            proxy.passed.store(0, Relaxed);
            let repository = open(&settings).outlasting(Duration::from_secs(60));
            let disturb = async {
                while proxy.passed.load(Relaxed) < data.len() * 6 / 10 {
                    sleep(Duration::from_millis(1)).await;
                }
                *proxy.fault.lock().unwrap() = Some(fault);
                sleep(FAULT_TIME).await;
                assert!(!open(&direct).has("file").await.unwrap(), "half of a file counts");
                *proxy.fault.lock().unwrap() = None;
            };
            let (pushed, ()) =
                tokio::join!(repository.push("file", Cursor::new(data.clone()), None, std::future::pending()), disturb);
            pushed.unwrap();
            let passed = proxy.passed.load(Relaxed);
            println!("{fault:?}: {} of {} MiB were sent", passed / MIB, data.len() / MIB);
            assert!(passed < data.len() * 15 / 10, "the upload began again");
            let read = |file: &mut dyn Read| {
                let mut bytes = Vec::new();
                Ok(file.read_to_end(&mut bytes).map(|_| bytes)?)
            };
            assert!(repository.read("file", false, read).await.unwrap() == data);
            repository.remove("file").await.unwrap();
        }
    });
}
