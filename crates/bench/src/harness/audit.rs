//! The operator's requests, read from the API server's audit log. Watches and leases are left out.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, bail};
use serde::Deserialize;

/// The time without a request after which the operator counts as idle. It delays a status write for less than this.
const QUIET: Duration = Duration::from_secs(4);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    verb: String,
    #[serde(default)]
    object_ref: Target,
    response_status: Outcome,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Target {
    resource: String,
    subresource: String,
}

#[derive(Deserialize)]
struct Outcome {
    code: u16,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    pub verb: String,
    pub resource: String,
    pub code: u16,
}

/// The number of requests by verb, resource and status code.
#[derive(Debug, Default)]
pub struct Requests(pub BTreeMap<Request, usize>);

impl Requests {
    pub fn count(&self, test: impl Fn(&Request) -> bool) -> usize {
        self.0.iter().filter(|(request, _)| test(request)).map(|(_, count)| count).sum()
    }

    pub fn total(&self) -> usize {
        self.count(|_| true)
    }

    pub fn writes(&self) -> usize {
        self.count(|request| !matches!(request.verb.as_str(), "get" | "list"))
    }

    pub fn print(&self) {
        for (Request { verb, resource, code }, count) in &self.0 {
            eprintln!("    {count:6} {verb} {resource} {code}");
        }
    }
}

pub struct Audit {
    file: PathBuf,
    offset: u64,
}

impl Audit {
    pub fn new(file: PathBuf) -> Self {
        Self { file, offset: 0 }
    }

    /// Returns the requests that have completed since the last call.
    pub fn take(&mut self) -> Result<Requests> {
        let mut requests = Requests::default();
        self.read(&mut requests)?;
        Ok(requests)
    }

    /// Like [`Self::take`], but first waits until the requests stop.
    pub async fn take_when_idle(&mut self) -> Result<Requests> {
        let mut requests = self.take()?;
        for _ in 0..150 {
            let before = requests.total();
            tokio::time::sleep(QUIET).await;
            self.read(&mut requests)?;
            if requests.total() == before {
                return Ok(requests);
            }
        }
        bail!("the requests do not end: {requests:?}")
    }

    fn read(&mut self, requests: &mut Requests) -> Result<()> {
        let mut file = BufReader::new(File::open(&self.file)?);
        let mut line = String::new();
        file.seek(SeekFrom::Start(self.offset))?;
        while file.read_line(&mut line)? > 0 && line.ends_with('\n') {
            self.offset += line.len() as u64;
            let Entry { verb, object_ref: target, response_status } = serde_json::from_str(&std::mem::take(&mut line))?;
            if verb != "watch" && target.resource != "leases" {
                let resource = format!("{}/{}", target.resource, target.subresource).trim_end_matches('/').into();
                *requests.0.entry(Request { verb, resource, code: response_status.code }).or_default() += 1;
            }
        }
        Ok(())
    }
}
