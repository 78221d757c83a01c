//! gRPC actions: one plaintext call, whose messages are built from the server's reflection service.

use std::collections::BTreeMap;

use anyhow::Context as _;
use ashlar_protocol::{Grpc, MAX_MESSAGE_BYTES};
use bytes::{BufMut, Bytes};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, ReflectMessage, Value};
use tokio::{net::TcpStream, task::JoinSet};

use super::{Environment, http::authority, reflection};
use crate::capture::MAX_KEPT_BYTES;

/// The length of each message's prefix, which says whether the message is compressed and how long it is.
const PREFIX_BYTES: usize = 5;

pub async fn call(action: &Grpc, environment: &Environment) -> anyhow::Result<String> {
    let mut channel = Channel::open(&action.host, action.port).await?;
    let method = reflection::find_method(&mut channel, &action.service, &action.method).await?;
    let mut request = DynamicMessage::new(method.input());
    for (name, template) in &action.request {
        let field = find_field(&method.input(), name)?;
        let text = ashlar_config::render(name, template, environment)?;
        let value = parse(&field, &text).with_context(|| format!("the value of {name} does not fit its type"))?;
        request.try_set_field(&field, value).ok().with_context(|| format!("the type of {name} is not supported"))?;
    }
    let response = channel.call(&action.service, &action.method, &request).await?;
    let response = DynamicMessage::decode(method.output(), response)?;
    let status = read(&response, action.status_field.as_deref())?;
    let mut message = read(&response, action.message_field.as_deref())?;
    anyhow::ensure!(status.is_empty(), "{status} {message}");
    message.truncate(message.floor_char_boundary(MAX_KEPT_BYTES));
    Ok(message)
}

fn find_field(message: &MessageDescriptor, name: &str) -> anyhow::Result<FieldDescriptor> {
    let field = message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name));
    field.with_context(|| format!("{} has no field {name}", message.full_name()))
}

fn parse(field: &FieldDescriptor, text: &str) -> anyhow::Result<Value> {
    Ok(match field.kind() {
        Kind::Message(_) if field.is_map() => {
            let entries: BTreeMap<String, String> =
                serde_json::from_str(text).ok().context("expected a JSON object")?;
            Value::Map(entries.into_iter().map(|(key, value)| (MapKey::String(key), Value::String(value))).collect())
        }
        Kind::Bool => Value::Bool(text.parse()?),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => Value::I32(text.parse()?),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => Value::I64(text.parse()?),
        Kind::Uint32 | Kind::Fixed32 => Value::U32(text.parse()?),
        Kind::Uint64 | Kind::Fixed64 => Value::U64(text.parse()?),
        _ => Value::String(text.to_owned()),
    })
}

/// A field of the response as text. It is empty when no field is named, or when the field has its default value.
fn read(response: &DynamicMessage, name: Option<&str>) -> anyhow::Result<String> {
    let Some(name) = name else { return Ok(String::new()) };
    let field = find_field(&response.descriptor(), name)?;
    Ok(match response.get_field(&field).as_ref() {
        value if value.is_default_for_field(&field) => String::new(),
        Value::String(text) => text.clone(),
        Value::Bytes(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        Value::Bool(flag) => flag.to_string(),
        Value::I32(number) | Value::EnumNumber(number) => number.to_string(),
        Value::I64(number) => number.to_string(),
        Value::U32(number) => number.to_string(),
        Value::U64(number) => number.to_string(),
        _ => anyhow::bail!("the type of {name} is not supported"),
    })
}

pub struct Channel {
    authority: String,
    sender: SendRequest<Full<Bytes>>,
    _connection: JoinSet<hyper::Result<()>>,
}

impl Channel {
    async fn open(host: &str, port: u16) -> anyhow::Result<Self> {
        let authority = authority(host, port);
        let socket =
            TcpStream::connect((host, port)).await.with_context(|| format!("cannot connect to {authority}"))?;
        socket.set_nodelay(true)?;
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
        Ok(Self { authority, sender, _connection: JoinSet::from_iter([connection]) })
    }

    /// Sends one message and returns the one that answers it.
    pub async fn call(&mut self, service: &str, method: &str, message: &impl Message) -> anyhow::Result<Bytes> {
        let mut body = vec![0];
        body.put_u32(message.encoded_len().try_into()?);
        message.encode(&mut body)?;
        let request = ::http::Request::post(format!("http://{}/{service}/{method}", self.authority))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(Full::from(body))?;
        let (head, body) = self.sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_MESSAGE_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;

        // A call that fails at once has no trailers: its status is among the headers.
        let trailers = body.trailers().unwrap_or(&head.headers);
        let trailer = |name| trailers.get(name).and_then(|value| value.to_str().ok());
        let status = trailer("grpc-status").context("the server does not speak gRPC")?;
        let cause = percent_encoding::percent_decode_str(trailer("grpc-message").unwrap_or_default());
        anyhow::ensure!(status == "0", "{method} failed with gRPC status {status}: {}", cause.decode_utf8_lossy());
        let body = body.to_bytes();
        anyhow::ensure!(body.len() >= PREFIX_BYTES, "{method} returned no message");
        Ok(body.slice(PREFIX_BYTES..))
    }
}
