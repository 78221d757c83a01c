//! The read-only registry that nodes ask for every image, whichever registry its name says.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame};
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use oci_spec::distribution::Reference;
use oci_spec::image::{Digest, MediaType};
use serde_json::json;
use tokio_util::io::ReaderStream;

use super::store::{Image, Store};
use super::{Builds, ImageState, parse_name, recipes};
use crate::home::{self, State};
use crate::packages::BuildContext;
use crate::progress::Progress;

type Reply = Response<BoxBody<Bytes, io::Error>>;

/// Serves loaded and built images, and builds an image when it is first requested.
pub struct Registry {
    state: State,
    cache: PathBuf,
    builds: Mutex<Builds>,
}

/// What a request asks for.
#[derive(Debug, PartialEq)]
enum Target {
    Name(Reference),
    Manifest(Digest),
    Blob(Digest),
}

impl Target {
    /// containerd passes the name of the original registry in the query parameter `ns`.
    fn parse(uri: &Uri) -> Option<Self> {
        let (rest, last) = uri.path().strip_prefix("/v2/")?.rsplit_once('/')?;
        match (rest.rsplit_once('/')?, last.parse()) {
            ((_, "blobs"), Ok(digest)) => Some(Self::Blob(digest)),
            ((_, "manifests"), Ok(digest)) => Some(Self::Manifest(digest)),
            ((repository, "manifests"), Err(_)) => {
                let registry = uri.query()?.split('&').find_map(|pair| pair.strip_prefix("ns="))?.replace("%3A", ":");
                parse_name(&format!("{registry}/{repository}:{last}")).ok().map(Self::Name)
            }
            _ => None,
        }
    }
}

impl Registry {
    pub fn new(state: &State, cache: &Path) -> Arc<Self> {
        Arc::new(Self { state: state.clone(), cache: cache.to_owned(), builds: Mutex::default() })
    }

    pub async fn serve(self: Arc<Self>, listener: std::net::TcpListener) -> Result<()> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        loop {
            let Ok((connection, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let registry = self.clone();
            let service = service_fn(move |request| {
                let is_read = [Method::GET, Method::HEAD].contains(request.method());
                let registry = registry.clone();
                let target = Target::parse(request.uri()).filter(|_| is_read);
                async move { Ok::<_, Infallible>(registry.respond(target).await.unwrap_or_else(not_found)) }
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(connection), service));
        }
    }

    async fn respond(self: Arc<Self>, target: Option<Target>) -> Result<Reply> {
        match target.context("this registry only hands out images")? {
            Target::Name(name) => {
                // The build is a separate task, so that it continues when the node stops waiting.
                let manifest = tokio::spawn(self.clone().find_or_build(name)).await??.manifest;
                self.send(manifest.digest(), manifest.media_type().as_ref()).await
            }
            Target::Manifest(digest) => {
                let document = self.store_with(&digest)?.document(&digest)?;
                let guess =
                    if document["manifests"].is_null() { MediaType::ImageManifest } else { MediaType::ImageIndex };
                self.send(&digest, document["mediaType"].as_str().unwrap_or(guess.as_ref())).await
            }
            Target::Blob(digest) => self.send(&digest, "application/octet-stream").await,
        }
    }

    fn stores(&self) -> impl Iterator<Item = Store> {
        [Store::loaded(&self.state), Store::built(&self.cache)].into_iter()
    }

    fn store_with(&self, digest: &Digest) -> Result<Store> {
        self.stores().find(|store| store.blob(digest).exists()).with_context(|| format!("there is no blob {digest}"))
    }

    async fn send(&self, digest: &Digest, kind: &str) -> Result<Reply> {
        let file = tokio::fs::File::open(self.store_with(digest)?.blob(digest)).await?;
        let reply = Response::builder().header(CONTENT_TYPE, kind).header("Docker-Content-Digest", digest.as_ref());
        let reply = reply.header(CONTENT_LENGTH, file.metadata().await?.len());
        Ok(reply.body(StreamBody::new(ReaderStream::with_capacity(file, 1 << 18).map_ok(Frame::data)).boxed())?)
    }

    async fn find_or_build(self: Arc<Self>, name: Reference) -> Result<Image> {
        if let Some(image) = self.stores().find_map(|store| store.find(&name)) {
            return Ok(image);
        }
        let progress = |progress| {
            if let Progress::Step(step) = progress {
                self.record(&name, ImageState::Building { step });
            }
        };
        let requested = name.clone();
        let built = BuildContext::run(&self.cache, &progress, move |ctx| recipes::build(ctx, &requested)).await;
        let outcome = match &built {
            Ok(image) => ImageState::Ready { notice: image.notice.clone() },
            Err(error) => ImageState::Failed { reason: format!("{error:#}") },
        };
        self.record(&name, outcome);
        built
    }

    fn record(&self, name: &Reference, state: ImageState) {
        tracing::info!("{name}: {state:?}");
        let mut builds = self.builds.lock().unwrap_or_else(PoisonError::into_inner);
        builds.insert(name.whole(), state);
        if let Err(error) = home::write_json(&self.state.image_reports(), &*builds) {
            tracing::warn!("{error:#}");
        }
    }
}

fn not_found(error: anyhow::Error) -> Reply {
    let body = json!({"errors": [{"code": "MANIFEST_UNKNOWN", "message": format!("{error:#}")}]}).to_string();
    let mut reply = Response::new(Full::from(body).map_err(|never| match never {}).boxed());
    *reply.status_mut() = StatusCode::NOT_FOUND;
    reply
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(uri: &str) -> Option<Target> {
        Target::parse(&uri.parse().unwrap())
    }

    #[test]
    fn a_name_combines_the_path_and_the_original_registry() {
        let expected = Target::Name(parse_name("example.org:5000/a/manifests:1").unwrap());
        assert_eq!(target("/v2/a/manifests/manifests/1?ns=example.org%3A5000"), Some(expected));
    }

    #[test]
    fn only_a_well_formed_digest_names_a_blob() {
        let digest = format!("sha256:{}", "0".repeat(64));
        assert_eq!(target(&format!("/v2/a/blobs/{digest}")), Some(Target::Blob(digest.parse().unwrap())));
        for uri in ["/v2/a/blobs/sha256:00", "/v2/a/blobs/other:..", "/v2/a/blobs/..", "/v2/", "/"] {
            assert_eq!(target(uri), None, "{uri}");
        }
    }
}
