//! How `ashlar connect` and the conformance test reach the proxy, whose image has no client.

use ashlar_engine_kit::{
    client::{Client, Ports, Program},
    conformance::{Conformance, Step},
    definitions::strings,
};

pub const CLIENT: Client = Client {
    service_kinds: &[crate::PROXY],
    program: Program::None,
    ports: Ports::First { scheme: "redis", tls_scheme: "rediss" },
    url_has_user: false,
    url_path: "",
};

pub const CONFORMANCE: Conformance = Conformance {
    example: "camellia-standalone.yaml",
    needs: &["redis.yaml"],
    write: |key, value| strings(&["bash", "-c", SEND, "bash", "SET", key, value]),
    read: |key| strings(&["bash", "-c", SEND, "bash", "GET", key]),
    skips: &[(Step::BackUpAndRestore, "the proxy has no data of its own")],
};

/// Logs in, sends its arguments as one command, and prints the reply. It fails if the reply is an error.
const SEND: &str = r#"set -e
exec 3<>/dev/tcp/127.0.0.1/6380
send() {
    { printf '*%d\r\n' $#; for word; do printf '$%d\r\n%s\r\n' ${#word} "$word"; done; } >&3
    read -r -t 5 reply <&3
    case $reply in
        -*) echo "$reply" >&2; return 1 ;;
        '$'[0-9]*) read -r -t 5 reply <&3 ;;
    esac
}
send AUTH "$REDIS_DEFAULT_PASSWORD"
send "$@"
echo "$reply""#;
