//! An application: it publishes numbers to a quorum queue, and remembers which the broker confirmed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Test, eventually};
use futures::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection};
use tokio::time::{sleep, timeout};

pub const QUEUE: &str = "orders";
const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_MESSAGES: u64 = 200_000;

pub struct Client {
    url: String,
    next: Cell<u64>,
    confirmed: RefCell<BTreeSet<u64>>,
    /// How often [`Self::publish_during`] has had to connect again.
    pub failures: Cell<u32>,
}

impl Client {
    /// Logs in with the generated account, and declares the queue.
    pub async fn new(t: &Test, cluster: &str) -> Result<Self> {
        Self::with_secret(t, &format!("{cluster}-rabbitmq"), &format!("{cluster}-rabbitmq-account-root")).await
    }

    pub async fn with_secret(t: &Test, service: &str, secret: &str) -> Result<Self> {
        let user = t.secret(secret, "username").await?;
        let password = t.secret(secret, "password").await?;
        let url = format!("amqp://{user}:{password}@{}:5672/%2f", t.host(service));
        let client = Self { url, next: Cell::default(), confirmed: RefCell::default(), failures: Cell::default() };
        eventually("the queue to be declared", 60, async || client.open().await.map(drop)).await?;
        Ok(client)
    }

    async fn open(&self) -> Result<(Connection, Channel, u32)> {
        let open = async {
            let connection = Connection::connect(&self.url, Default::default()).await?;
            let channel = connection.create_channel().await?;
            channel.confirm_select(Default::default()).await?;
            let mut arguments = FieldTable::default();
            arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
            let queue = channel.queue_declare(QUEUE.into(), QueueDeclareOptions::durable(), arguments).await?;
            Ok((connection, channel, queue.message_count()))
        };
        timeout(TIMEOUT, open).await?
    }

    async fn publish_while(&self, pause: Duration, goes_on: impl Fn() -> bool) -> Result<()> {
        let (_connection, channel, _) = self.open().await?;
        while goes_on() {
            let number = self.next.replace(self.next.get() + 1);
            let body = number.to_string();
            let persistent = BasicProperties::default().with_delivery_mode(2);
            let publish = async {
                channel
                    .basic_publish("".into(), QUEUE.into(), Default::default(), body.as_bytes(), persistent)
                    .await?
                    .await
            };
            ensure!(timeout(TIMEOUT, publish).await??.is_ack(), "message {number} was refused");
            self.confirmed.borrow_mut().insert(number);
            sleep(pause).await;
        }
        Ok(())
    }

    /// Returns once `count` more messages are confirmed.
    pub async fn publish(&self, count: usize) -> Result<()> {
        let goal = self.confirmed.borrow().len() + count;
        let goes_on = || self.confirmed.borrow().len() < goal;
        eventually("messages to be confirmed", 120, async || self.publish_while(Duration::ZERO, goes_on).await).await
    }

    /// Keeps publishing, through failures, for as long as `work` takes.
    pub async fn publish_during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let publishing = async {
            while self.publish_while(Duration::from_millis(20), || self.next.get() < MAX_MESSAGES).await.is_err() {
                self.failures.update(|count| count + 1);
                sleep(Duration::from_millis(300)).await;
            }
        };
        self.publish(100).await?;
        tokio::select! {
            result = work => result,
            () = publishing => anyhow::bail!("the work outlasted {MAX_MESSAGES} messages"),
        }
    }

    /// Empties the queue, and fails unless every confirmed message was in it.
    pub async fn read_all_back(&self) -> Result<()> {
        let total = self.confirmed.borrow().len();
        ensure!(total > 0, "nothing was published");
        eventually("every confirmed message", 120, async || {
            let (_connection, channel, _) = self.open().await?;
            channel.basic_qos(200, Default::default()).await?;
            let mut deliveries = channel
                .basic_consume(QUEUE.into(), "".into(), BasicConsumeOptions::default(), Default::default())
                .await?;
            while !self.confirmed.borrow().is_empty() {
                let delivery = timeout(TIMEOUT, deliveries.next()).await.ok().flatten();
                let delivery =
                    delivery.with_context(|| format!("{} of {total} are missing", self.confirmed.borrow().len()))??;
                self.confirmed.borrow_mut().remove(&str::from_utf8(&delivery.data)?.parse()?);
                delivery.ack(Default::default()).await?;
            }
            Ok(())
        })
        .await?;
        println!("read back all {total} confirmed messages");
        Ok(())
    }
}
