//! One broker from three sides: manifests, its management API, and AMQP.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Test, eventually, resource};
use lapin::{BasicProperties, Channel, Connection, options::BasicGetOptions};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

pub struct Broker<'a> {
    pub t: &'a Test,
    pub reference: Value,
    pub host: String,
    /// What precedes `/api/`.
    pub url: String,
    pub login: [String; 2],
    pub http: reqwest::Client,
}

pub fn encode(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

pub fn manifest(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": resource(kind).api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
        && object["status"]["observedGeneration"] == object["metadata"]["generation"]
}

pub async fn put_secret(t: &Test, name: &str, data: Value) -> Result<()> {
    match t.find("Secret", name).await? {
        Some(_) => t.patch("Secret", name, json!({"stringData": data})).await,
        None => {
            t.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}))
                .await
        }
    }
}

impl<'a> Broker<'a> {
    pub async fn of_cluster(t: &'a Test) -> Result<Self> {
        let host = t.host("broker-rabbitmq");
        let password = t.secret("broker-rabbitmq-account-root", "password").await?;
        let url = format!("http://{host}:15672");
        let http = reqwest::Client::builder().no_proxy().build()?;
        let broker =
            Self { t, reference: json!({"name": "broker"}), host, url, login: ["root".into(), password], http };
        broker.wait_held("vhosts/%2F", |_| true).await?;
        Ok(broker)
    }

    pub fn manifest(&self, kind: &str, name: &str, mut spec: Value) -> Value {
        spec.as_object_mut().map(|spec| spec.entry("rabbitmqClusterReference").or_insert(self.reference.clone()));
        manifest(kind, name, spec)
    }

    pub async fn create(&self, kind: &str, name: &str, spec: Value) -> Result<()> {
        self.t.create(self.manifest(kind, name, spec)).await
    }

    pub async fn declare(&self, kind: &str, name: &str, spec: Value) -> Result<Value> {
        self.create(kind, name, spec).await?;
        self.ready(kind, name).await
    }

    pub async fn edit(&self, kind: &str, name: &str, spec: Value) -> Result<Value> {
        self.t.patch(kind, name, json!({"spec": spec})).await?;
        self.ready(kind, name).await
    }

    pub async fn remove(&self, kind: &str, name: &str) -> Result<()> {
        self.t.delete(kind, name).await?;
        self.t.wait_gone(kind, name).await
    }

    pub async fn ready(&self, kind: &str, name: &str) -> Result<Value> {
        self.t.wait_for(kind, name, 90, is_ready).await
    }

    pub async fn waiting(&self, kind: &str, name: &str, reason: &str, words: &str) -> Result<Value> {
        let is_it = |it: &Value| {
            let wait = &it["status"]["waits"][0];
            !is_ready(it) && wait["reason"] == reason && wait.to_string().contains(words)
        };
        self.t.wait_for(kind, name, 90, is_it).await.with_context(|| format!("expected {reason} with {words:?}"))
    }

    /// None for a 404.
    pub async fn request(&self, method: Method, path: &str, body: Option<Value>) -> Result<Option<Value>> {
        let request = self
            .http
            .request(method, format!("{}/api/{path}", self.url))
            .basic_auth(&self.login[0], Some(&self.login[1]));
        let answer = body.iter().fold(request, |request, body| request.json(body)).send().await?;
        let status = answer.status();
        let text = answer.text().await?;
        ensure!(status.is_success() || status == StatusCode::NOT_FOUND, "{path}: {status} {text}");
        Ok(status.is_success().then(|| text.parse().unwrap_or_default()))
    }

    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        self.request(Method::GET, path, None).await
    }

    pub async fn held(&self, path: &str) -> Result<Value> {
        self.get(path).await?.with_context(|| format!("the broker has no {path}"))
    }

    pub async fn put(&self, path: &str, body: Value) -> Result<()> {
        self.request(Method::PUT, path, Some(body)).await?.with_context(|| format!("cannot put {path}")).map(drop)
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.request(Method::DELETE, path, None).await?.with_context(|| format!("the broker has no {path}")).map(drop)
    }

    pub async fn wait_held(&self, path: &str, is_right: impl Fn(&Value) -> bool) -> Result<()> {
        eventually(path, 120, async || {
            let held = self.held(path).await?;
            ensure!(is_right(&held), "it is {held}");
            Ok(())
        })
        .await
    }

    pub async fn client_as(&self, user: &str, password: &str, vhost: &str) -> Result<Client> {
        let url = format!("amqp://{}:{}@{}:5672/{}", encode(user), encode(password), self.host, encode(vhost));
        let connection = Connection::connect(&url, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Client { _connection: connection, channel })
    }

    pub async fn client(&self, vhost: &str) -> Result<Client> {
        self.client_as(&self.login[0], &self.login[1], vhost).await
    }
}

pub struct Client {
    _connection: Connection,
    pub channel: Channel,
}

impl Client {
    pub async fn publish(&self, exchange: &str, key: &str, text: &str) -> Result<()> {
        let persistent = BasicProperties::default().with_delivery_mode(2);
        let sent =
            self.channel.basic_publish(exchange.into(), key.into(), Default::default(), text.as_bytes(), persistent);
        ensure!(sent.await?.await?.is_ack(), "the message was refused");
        Ok(())
    }

    /// None if the queue is empty.
    pub async fn take(&self, queue: &str) -> Result<Option<String>> {
        let message = self.channel.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await?;
        Ok(message.map(|message| String::from_utf8_lossy(&message.delivery.data).into()))
    }

    pub async fn expect(&self, queue: &str, text: &str) -> Result<()> {
        let taken =
            eventually(&format!("a message in {queue}"), 60, async || self.take(queue).await?.context("it is empty"))
                .await?;
        ensure!(taken == text, "{queue} held {taken:?}, not {text:?}");
        Ok(())
    }

    /// The first message of a stream.
    pub async fn first(&self, stream: &str) -> Result<String> {
        let mut from_the_start = lapin::types::FieldTable::default();
        from_the_start.insert("x-stream-offset".into(), lapin::types::AMQPValue::LongString("first".into()));
        self.channel.basic_qos(1, Default::default()).await?;
        let mut deliveries =
            self.channel.basic_consume(stream.into(), "".into(), Default::default(), from_the_start).await?;
        let next = tokio::time::timeout(std::time::Duration::from_secs(60), futures::StreamExt::next(&mut deliveries));
        Ok(String::from_utf8(next.await?.context("the stream has ended")??.data)?)
    }
}
