//! The gateway to a store: it holds the store's keys, and serves each worker only the folders in its [`Grant`].
//!
//! It speaks the part of S3 that a [`crate::Repository`] uses, whatever the store behind it is. The access key of a
//! request is the signed grant. The request's own signature is not checked, so the connection must be encrypted.
//! Nothing is kept between requests, so an upload goes on after the gateway has been replaced.

mod xml;

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Result, bail};
use ashlar_protocol::gateway::{BUCKET, Grant};
use bytes::Bytes;
use futures::TryStreamExt;
use http::{HeaderMap, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Body, Frame, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use jiff::Timestamp;
use object_store::{GetOptions, GetRange, ObjectStoreExt, list::PaginatedListOptions, path::Path};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{OwnedSemaphorePermit, Semaphore},
};

use crate::{
    Layout, Location,
    connect::Remote,
    error::{STORE_FAILED, describe},
    names,
};

/// Request bodies are buffered, so that a request to the store can be retried. No one namespace can fill the buffer.
const TOTAL_BUFFER_BYTES: usize = 8 * Layout::STORED.part_bytes;
const NAMESPACE_BUFFER_BYTES: usize = 3 * Layout::STORED.part_bytes;
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

type Payload = UnsyncBoxBody<Bytes, object_store::Error>;
type Response = http::Response<Payload>;
type Query = BTreeMap<String, String>;

struct ErrorResponse(StatusCode, String);

impl From<object_store::Error> for ErrorResponse {
    fn from(error: object_store::Error) -> Self {
        let is_absent = matches!(error, object_store::Error::NotFound { .. });
        Self(if is_absent { StatusCode::NOT_FOUND } else { STORE_FAILED }, describe(&error.into()))
    }
}

impl From<http::Error> for ErrorResponse {
    fn from(error: http::Error) -> Self {
        Self(STORE_FAILED, format!("the store's answer cannot be passed on: {error}"))
    }
}

fn malformed(what: &str) -> ErrorResponse {
    ErrorResponse(StatusCode::BAD_REQUEST, format!("the request's {what} cannot be used"))
}

fn payload(text: impl Into<Bytes>) -> Payload {
    Full::new(text.into()).map_err(|never| match never {}).boxed_unsync()
}

/// The response to a write. S3 clients require an ETag in it.
fn stored(tag: &str) -> Result<Response, ErrorResponse> {
    Ok(http::Response::builder().header(header::ETAG, tag).body(payload(""))?)
}

/// Extracts the access key from the Authorization header's `Credential=KEY/DATE/...`.
fn access_key(headers: &HeaderMap) -> Option<&str> {
    headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once("Credential=")?.1.split('/').next()
}

/// Parses the Range header, which a client sends when it resumes a download.
fn range(headers: &HeaderMap) -> Result<Option<GetRange>, ErrorResponse> {
    let parse = |value: &http::HeaderValue| {
        Some(match value.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')? {
            ("", count) => GetRange::Suffix(count.parse().ok()?),
            (first, "") => GetRange::Offset(first.parse().ok()?),
            (first, last) => GetRange::Bounded(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?),
        })
    };
    headers.get(header::RANGE).map(|value| parse(value).ok_or_else(|| malformed("range"))).transpose()
}

/// An S3 server in front of one store.
pub struct Gateway {
    store: Arc<dyn Remote>,
    /// The folder of the bucket that the store's settings name.
    root: Vec<String>,
    /// The key that grants are signed with.
    key: Vec<u8>,
    total_buffer: Arc<Semaphore>,
    namespace_buffers: Mutex<HashMap<String, Arc<Semaphore>>>,
    report: Box<dyn Fn(&str) -> String + Send + Sync>,
}

impl Gateway {
    /// `report` receives each error of the store, which may quote its credentials, and returns what a worker is told.
    pub fn new(
        location: &Location,
        key: Vec<u8>,
        report: impl Fn(&str) -> String + Send + Sync + 'static,
    ) -> Result<Self> {
        let Location::Bucket(bucket) = location else { bail!("only an object store can have a gateway") };
        Ok(Self {
            store: crate::connect::open(bucket)?,
            root: names::segments(&bucket.prefix)?,
            key,
            total_buffer: Arc::new(Semaphore::new(TOTAL_BUFFER_BYTES)),
            namespace_buffers: Mutex::default(),
            report: Box::new(report),
        })
    }

    /// Serves one connection until the worker closes it, or has sent no request for 30 s.
    pub async fn serve(self: Arc<Self>, connection: impl AsyncRead + AsyncWrite + Unpin) {
        let service = hyper::service::service_fn(move |request| {
            let gateway = self.clone();
            async move {
                Ok::<_, Infallible>(
                    gateway.respond(request).await.unwrap_or_else(|error| gateway.error_response(error)),
                )
            }
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        let _ = server.timer(TokioTimer::new()).serve_connection(TokioIo::new(connection), service).await;
    }

    fn error_response(&self, ErrorResponse(status, message): ErrorResponse) -> Response {
        let message = match status {
            STORE_FAILED => (self.report)(&message),
            StatusCode::NOT_FOUND => "the store does not have it".into(),
            _ => message,
        };
        let mut response = Response::new(payload(message));
        *response.status_mut() = status;
        response
    }

    async fn respond(&self, request: Request<Incoming>) -> Result<Response, ErrorResponse> {
        let (head, body) = request.into_parts();
        let grant = access_key(&head.headers).and_then(|token| Grant::verify(token, &self.key));
        let grant =
            grant.ok_or_else(|| ErrorResponse(StatusCode::FORBIDDEN, "the gateway does not know the key".into()))?;
        let query: Query =
            url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8();
        let path = path.map_err(|_| malformed("path"))?;
        let (bucket, key) = path.trim_start_matches('/').split_once('/').unwrap_or((path.trim_start_matches('/'), ""));
        if bucket != BUCKET || head.headers.contains_key("x-amz-copy-source") {
            return Err(malformed("bucket or source"));
        }
        if key.is_empty() && head.method == Method::GET {
            return self.list(&grant, &query).await;
        }
        let is_read = [Method::GET, Method::HEAD].contains(&head.method);
        let object = self.locate(&grant, key, is_read)?;
        if is_read {
            return self.get(&object, head.method == Method::HEAD, range(&head.headers)?).await;
        }
        let (bytes, _permits) = self.receive(&grant, body).await?;
        match (head.method, query.get("uploadId")) {
            (Method::PUT, None) => stored(&self.store.put(&object, bytes.into()).await?.e_tag.unwrap_or_default()),
            (Method::DELETE, None) => self.store.delete(&object).await.map(|()| stored(""))?,
            // The id is the store's own, so that a worker with the store's keys can abort the upload.
            (Method::POST, None) if query.contains_key("uploads") => {
                Ok(Response::new(payload(xml::begun(&self.store.create_multipart(&object).await?))))
            }
            (Method::PUT, Some(id)) => {
                let index = query.get("partNumber").and_then(|number| number.parse::<usize>().ok()?.checked_sub(1));
                let index = index.filter(|index| *index < Layout::STORED.parts_per_piece);
                let index = index.ok_or_else(|| malformed("partNumber"))?;
                stored(&xml::part_tag(&self.store.put_part(&object, id, index, bytes.into()).await?))
            }
            (Method::POST, Some(id)) => {
                let parts = xml::parts(&bytes).ok_or_else(|| malformed("list of parts"))?;
                let tag = self.store.complete_multipart(&object, id, parts).await?.e_tag.unwrap_or_default();
                Ok(Response::new(payload(xml::completed(&tag))))
            }
            (Method::DELETE, Some(id)) => self.store.abort_multipart(&object, id).await.map(|()| stored(""))?,
            _ => Err(malformed("method")),
        }
    }

    /// Checks `key` against the grant, and returns its path in the store. Every request to the store goes through here.
    fn locate(&self, grant: &Grant, key: &str, is_read: bool) -> Result<Path, ErrorResponse> {
        if !(if is_read { grant.may_read(key, Timestamp::now()) } else { grant.may_write(key) }) {
            let message = format!("/{key} is outside the folders of the namespace {}", grant.namespace);
            return Err(ErrorResponse(StatusCode::FORBIDDEN, message));
        }
        let parts = self.root.iter().map(String::as_str).chain(ashlar_protocol::gateway::segments(key));
        Path::parse(Vec::from_iter(parts).join("/")).map_err(|_| malformed("path"))
    }

    /// Reads a request's body once there is buffer space for it. The permits hold that space.
    async fn receive(
        &self,
        grant: &Grant,
        mut body: Incoming,
    ) -> Result<(Bytes, [OwnedSemaphorePermit; 2]), ErrorResponse> {
        let length = body.size_hint().exact().and_then(|length| u32::try_from(length).ok());
        let length =
            length.filter(|length| *length as usize <= Layout::STORED.part_bytes).ok_or_else(|| malformed("size"))?;
        let namespace_buffer = {
            let mut namespace_buffers = self.namespace_buffers.lock().unwrap_or_else(PoisonError::into_inner);
            namespace_buffers
                .entry(grant.namespace.clone())
                .or_insert(Arc::new(Semaphore::new(NAMESPACE_BUFFER_BYTES)))
                .clone()
        };
        let work = async {
            let namespace_permit = namespace_buffer.acquire_many_owned(length).await.ok()?;
            let total_permit = self.total_buffer.clone().acquire_many_owned(length).await.ok()?;
            let mut bytes = Vec::with_capacity(length as usize);
            let read = async {
                while let Some(frame) = body.frame().await {
                    bytes.extend_from_slice(&frame.ok()?.into_data().unwrap_or_default());
                }
                Some(())
            };
            tokio::time::timeout(BODY_TIMEOUT, read).await.ok()??;
            Some((Bytes::from(bytes), [namespace_permit, total_permit]))
        };
        work.await.ok_or_else(|| ErrorResponse(StatusCode::REQUEST_TIMEOUT, "the request's body did not arrive".into()))
    }

    async fn get(&self, object: &Path, head: bool, range: Option<GetRange>) -> Result<Response, ErrorResponse> {
        let is_partial = range.is_some();
        let found = self.store.get_opts(object, GetOptions::new().with_head(head).with_range(range)).await?;
        let meta = &found.meta;
        let range = &found.range;
        let modified = xml::modified(meta).strftime("%a, %d %b %Y %H:%M:%S GMT").to_string();
        let mut response = http::Response::builder()
            .header(header::CONTENT_LENGTH, range.end - range.start)
            .header(header::LAST_MODIFIED, modified);
        if let Some(tag) = &meta.e_tag {
            response = response.header(header::ETAG, tag);
        }
        if is_partial {
            let extent = format!("bytes {}-{}/{}", range.start, range.end.saturating_sub(1), meta.size);
            response = response.status(StatusCode::PARTIAL_CONTENT).header(header::CONTENT_RANGE, extent);
        }
        let body =
            if head { payload("") } else { StreamBody::new(found.into_stream().map_ok(Frame::data)).boxed_unsync() };
        Ok(response.body(body)?)
    }

    /// Lists one page of a folder. The prefix ends with a slash, or it would also match folders with longer names.
    async fn list(&self, grant: &Grant, query: &Query) -> Result<Response, ErrorResponse> {
        let folder = self.locate(grant, query.get("prefix").map_or("", String::as_str), true)?;
        let options = PaginatedListOptions {
            delimiter: query.contains_key("delimiter").then(|| "/".into()),
            page_token: query.get("continuation-token").cloned(),
            ..Default::default()
        };
        let mut page = self.store.list_paginated(Some(&format!("{folder}/")), options).await?;
        // The worker chooses the continuation token, which could belong to another folder.
        page.result.objects.retain(|object| object.location.prefix_matches(&folder));
        page.result.common_prefixes.retain(|inner| inner.prefix_matches(&folder));
        Ok(Response::new(payload(xml::listing(&page, self.root.len()))))
    }
}
