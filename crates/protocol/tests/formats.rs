//! Pins the JSON of every message. Running agents, files on volumes, backups and stored digests depend on each
//! spelling and on the order of the fields, whatever the Rust names are.

use ashlar_protocol::{
    FromAgent, ToAgent,
    backup::{Extract, FullBackup, Mark, WorkerReport},
    failover::{DesiredRole, State},
    gateway::Grant,
    peer::{Reply, Request},
    pod::LoadTask,
};
use serde::{Serialize, de::DeserializeOwned};

/// Asserts that each text is read as a `T` and written back byte for byte. Whitespace in a text is only layout.
#[track_caller]
fn assert_stable<T: Serialize + DeserializeOwned>(texts: &[&str]) {
    for text in texts {
        let text: String = text.split_whitespace().collect();
        let value: T = serde_json::from_str(&text).unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!(serde_json::to_string(&value).unwrap(), text);
    }
}

#[test]
fn messages_to_the_agent_keep_their_format() {
    assert_stable::<ToAgent>(&[
        r#"{"type":"hello","version":1}"#,
        r#"{"type":"hello","version":1,"capabilities":["actions","failover","rejections"]}"#,
        r#"{"type":"rejected","messageType":"report"}"#,
        r#"{"type":"ping"}"#,
        r#"{"type":"configure","vars":{},"credentials":{},"members":[],"durable":false,"provisioned":false,
            "roleProbe":null,"availableProbe":null,"dataDump":null}"#,
        r#"{"type":"configure","vars":{"A":"1"},"credentials":{"B":"2"},"accounts":{"root":"3"},
            "members":[{"name":"db-0","fqdn":"db-0.db"}],"durable":true,"provisioned":true,"archived":true,
            "roleProbe":{
                "action":{"handler":{"driver":"role"},"timeoutSeconds":1,"retries":2,"retryIntervalMillis":3},
                "initialDelaySeconds":4,"periodSeconds":5,"successThreshold":6,"failureThreshold":7},
            "availableProbe":null,
            "dataDump":{"handler":{"exec":["cat"]},"timeoutSeconds":null,"retries":0,"retryIntervalMillis":0},
            "orders":{"term":{"epoch":1,"revision":2},"part":{"detach":{"founds":true}},"challenge":"c","isSole":true}}"#,
        r#"{"type":"call","id":"a-1","name":"a","action":{
                "handler":{"http":{"https":true,"host":"h","port":1,"method":"GET","path":"/","headers":[["k","v"]],"body":"b"}},
                "timeoutSeconds":null,"retries":0,"retryIntervalMillis":0},
            "parameters":{"P":"1"},"files":{"/f":"00"}}"#,
        r#"{"type":"call","id":"a-1","name":"a","action":{
                "handler":{"grpc":{"host":"h","port":1,"service":"s","method":"m","request":{"k":"v"},
                    "statusField":"e","messageField":"o"}},
                "timeoutSeconds":null,"retries":0,"retryIntervalMillis":0},
            "parameters":{}}"#,
    ]);
}

#[test]
fn messages_from_the_agent_keep_their_format() {
    assert_stable::<FromAgent>(&[
        r#"{"type":"hello","version":1,"podUid":"u","boot":"b"}"#,
        r#"{"type":"hello","version":1,"podUid":"u","boot":"b","capabilities":["actions","failover","rejections"]}"#,
        r#"{"type":"rejected","messageType":"configure"}"#,
        r#"{"type":"pong"}"#,
        r#"{"type":"finished","id":"a-1","outcome":{"succeeded":"o"}}"#,
        r#"{"type":"finished","id":"a-1","outcome":{"failed":"o"}}"#,
        r#"{"type":"finished","id":"a-1","outcome":{"notYet":"o"}}"#,
        r#"{"type":"report","sequence":1,"report":{
            "role":{"succeeded":true,"stdout":"primary","stderr":"e"},"available":null,
            "waiting":{"message":"m","remedy":"r"},"notices":["n"],"reconfigures":true,"revision":1,
            "rejectsConfiguration":true,"soleCopies":{"db-0":"q"},
            "standing":{"copy":"d","hasData":true,"term":{"epoch":1,"revision":2},"reign":{"epoch":1,"primary":"db-0"},
                "state":"starting","echo":"c","changes":3,"isStopping":true,"isCopying":true},
            "findings":{"accounts":{"root":"p"}}}}"#,
    ]);
}

#[test]
fn desired_roles_keep_their_format() {
    let roles = [
        r#"{"detach":{"founds":false}}"#,
        r#"{"lead":{"copy":"d","commits":"alone"}}"#,
        r#"{"lead":{"copy":"d","commits":{"with":["e"]}}}"#,
        r#"{"yield":{"address":"a"}}"#,
        r#"{"follow":{"primary":"db-0","address":"a","standby":"e","synchronous":true}}"#,
    ];
    for role in roles {
        let text = format!(r#"{{"term":{{"epoch":1,"revision":2}},"part":{role},"challenge":"","isSole":false}}"#);
        assert_stable::<DesiredRole>(&[&text]);
    }
}

#[test]
fn replica_states_keep_their_format() {
    assert_stable::<State>(&[
        r#""starting""#,
        r#""down""#,
        r#""yielded""#,
        r#"{"detached":null}"#,
        r#"{"detached":{"log":{"branch":1,"offset":2}}}"#,
        r#"{"detached":{"transactions":{"s":[[1,2]]}}}"#,
        r#"{"leading":{"isConfirmed":true,"missing":["d"],"overdue":["e"],"handsTo":"db-1"}}"#,
        r#"{"following":{"link":"catchingUp","lagSeconds":5}}"#,
        r#"{"following":{"link":"inStep","lagSeconds":0}}"#,
        r#"{"following":{"link":"broken","lagSeconds":0}}"#,
        r#"{"following":{"link":"lost","lagSeconds":0}}"#,
    ]);
}

#[test]
fn messages_between_peers_keep_their_format() {
    assert_stable::<Request>(&[
        r#"{"type":"ask","question":"q"}"#,
        r#"{"type":"dump","targetPod":"db-1"}"#,
        r#"{"type":"extract","what":"full"}"#,
    ]);
    assert_stable::<Reply>(&[r#"{"done":1}"#, r#"{"failed":"f"}"#]);
    assert_stable::<LoadTask>(&[r#"{"source":"h:1",
        "load":{"handler":{"exec":["cat"]},"timeoutSeconds":null,"retries":0,"retryIntervalMillis":0}}"#]);
}

#[test]
fn backup_messages_keep_their_format() {
    assert_stable::<Extract>(&[r#"{"mark":{"since":1,"waitSeconds":2}}"#, r#"{"log":{"from":1,"to":2}}"#]);
    assert_stable::<FullBackup>(&[r#"{"start":"2026-01-01T00:00:00Z","end":"2026-01-02T00:00:00Z","facts":1}"#]);
    assert_stable::<Mark>(&[
        r#"{"time":"2026-01-01T00:00:00Z","cursor":1,"advance":"none","hasWaited":true,"isStopping":true,"isLast":true}"#,
        r#"{"time":"2026-01-01T00:00:00Z","cursor":1,"advance":"whole","hasWaited":true,"isStopping":true,"isLast":true}"#,
        r#"{"time":"2026-01-01T00:00:00Z","cursor":1,"advance":"broken","hasWaited":true,"isStopping":true,"isLast":true}"#,
    ]);
    assert_stable::<WorkerReport>(&[
        r#"{"archive":{"spans":[{"start":"2026-01-01T00:00:00Z","end":"2026-01-02T00:00:00Z"}],"size":"1","isFlushed":true}}"#,
        r#"{"backups":{"found":[{"folder":"/f","description":{"version":1,"uid":"u","backup":{}},"archive":null}],
            "unreadable":["/g"]}}"#,
    ]);
    assert_stable::<Grant>(&[
        r#"{"namespace":"n","owned":["/a"],"readable":["/b"],"readableUntil":"2026-01-01T00:00:00Z"}"#,
    ]);
}
