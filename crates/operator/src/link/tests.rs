//! The operator's side of a session, against a scripted agent on an in-memory pipe.

use ashlar_protocol::{
    Action, Call, Configuration, Handler,
    failover::{DesiredRole, Role, Term},
};
use serde_json::{Value, json};
use tokio::{io::DuplexStream, task::JoinHandle};

use super::*;
use crate::inbox::Message;

struct FakeAgent {
    lines: Framed<DuplexStream, LinesCodec>,
    inbox: mpsc::Receiver<Message>,
    outbox: mpsc::UnboundedSender<ToAgent>,
    session: JoinHandle<anyhow::Result<Infallible>>,
}

impl FakeAgent {
    /// Opens a session. Without `capabilities`, the greeting is that of the first release.
    async fn connect(capabilities: Option<&[&str]>) -> Self {
        let (operator, agent) = tokio::io::duplex(64 << 10);
        let (sender, mut inbox) = Inbox::channel();
        let session = tokio::spawn(async move {
            let origin = Origin { pod_uid: "uid".into(), serial: 1 };
            Session::open(operator, &origin, "db.default.agent.ashlar", &sender).await?.run().await
        });
        let mut hello = json!({"type": "hello", "version": 1, "podUid": "uid", "boot": "1"});
        if let Some(capabilities) = capabilities {
            hello["capabilities"] = json!(capabilities);
        }
        let mut lines = Framed::new(agent, LinesCodec::new());
        lines.send(hello.to_string()).await.unwrap();
        let Some(Message::Heard(_, AgentEvent::Connected(outbox))) = inbox.recv().await else {
            panic!("not connected")
        };
        let mut agent = Self { lines, inbox, outbox, session };
        assert_eq!(
            agent.received().await["capabilities"],
            json!(["actions", "failover", "declarations", "rejections"])
        );
        agent
    }

    async fn say(&mut self, line: &str) {
        self.lines.send(line).await.unwrap();
    }

    async fn received(&mut self) -> Value {
        serde_json::from_str(&self.lines.next().await.unwrap().unwrap()).unwrap()
    }

    async fn event(&mut self) -> AgentEvent {
        let Some(Message::Heard(_, event)) = self.inbox.recv().await else { panic!("no event") };
        event
    }
}

fn configuration(role: Option<Role>) -> ToAgent {
    let desired_role =
        role.map(|role| DesiredRole { term: Term::default(), role, challenge: String::new(), is_only_replica: false });
    ToAgent::Configure(Box::new(Configuration { desired_role, ..Default::default() }))
}

fn with_role() -> ToAgent {
    configuration(Some(Role::Detached { bootstrap: false }))
}

fn call() -> ToAgent {
    let handler = Handler::Exec(vec!["true".into()]);
    ToAgent::Call(Box::new(Call {
        id: "join-1".into(),
        name: "join".into(),
        action: Action { handler, timeout_seconds: None, retries: 0, retry_interval_millis: 0 },
        parameters: Default::default(),
        files: Default::default(),
    }))
}

#[track_caller]
fn assert_waits_for(event: AgentEvent, capability: &str) {
    let AgentEvent::Finished(id, Outcome::NotYet(reason)) = event else { panic!("{event:?}") };
    assert_eq!(id, "join-1");
    assert!(reason.contains(&format!("lacks the capability `{capability}`")), "{reason}");
}

#[tokio::test]
async fn an_agent_of_the_first_release_gets_roles_and_calls_but_no_rejections() {
    let mut agent = FakeAgent::connect(None).await;
    agent.say(r#"{"type":"gossip"}"#).await;
    agent.say(r#"{"type":"report","sequence":1,"report":{"notices":["n"],"reconfigures":true}}"#).await;
    assert!(matches!(agent.event().await, AgentEvent::Reported(report) if report.notices == ["n"]));
    agent.outbox.send(with_role()).unwrap();
    agent.outbox.send(call()).unwrap();
    assert_eq!(agent.received().await["orders"]["part"], json!({"detach": {"founds": false}}));
    assert_eq!(agent.received().await["id"], "join-1");
}

#[tokio::test]
async fn a_configuration_is_held_back_while_it_needs_a_capability_that_the_agent_lacks() {
    let mut agent = FakeAgent::connect(Some(&["actions", "teleport"])).await;
    agent.outbox.send(with_role()).unwrap();
    assert!(matches!(agent.event().await, AgentEvent::MissingCapability(Some(Capability::Failover))));
    agent.outbox.send(call()).unwrap();
    assert_waits_for(agent.event().await, "failover");

    agent.outbox.send(configuration(None)).unwrap();
    assert!(matches!(agent.event().await, AgentEvent::MissingCapability(None)));
    let first = agent.received().await;
    assert_eq!((&first["type"], &first["orders"]), (&json!("configure"), &Value::Null));

    // The agent now has its vars, so calls go on while a later configuration is held back.
    agent.outbox.send(with_role()).unwrap();
    agent.outbox.send(call()).unwrap();
    assert_eq!(agent.received().await["type"], "call");
}

#[tokio::test]
async fn a_call_waits_if_the_agent_lacks_its_capability() {
    let mut agent = FakeAgent::connect(Some(&["failover"])).await;
    agent.outbox.send(call()).unwrap();
    assert_waits_for(agent.event().await, "actions");
    agent.outbox.send(with_role()).unwrap();
    assert_eq!(agent.received().await["type"], "configure");
}

#[tokio::test]
async fn rejections_in_both_directions_are_logged_without_the_message() {
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).init();
    let mut agent = FakeAgent::connect(Some(&["rejections"])).await;
    agent.say(r#"{"type":"rejected","messageType":"configure"}"#).await;
    agent.say(r#"{"type":"gossip","password":"hunter2"}"#).await;
    assert_eq!(agent.received().await, json!({"type": "rejected", "messageType": "gossip"}));

    // A report that cannot be parsed also ends the session.
    agent.say(r#"{"type":"report","sequence":1,"report":{"standing":{"state":"hunter2"}}}"#).await;
    assert_eq!(agent.received().await, json!({"type": "rejected", "messageType": "report"}));
    let Err(error) = agent.session.await.unwrap();
    assert_eq!(format!("{error:#}"), "the operator does not understand a message of type report");

    let text = std::fs::read_to_string(log.path()).unwrap();
    assert!(text.contains("an agent does not understand a message of type configure"), "{text}");
    assert!(text.contains("the operator does not understand a message of type gossip"), "{text}");
    assert!(!text.contains("hunter2"), "{text}");
}
