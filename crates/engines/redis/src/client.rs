//! `redis-cli` and `valkey-cli`, for `ashlar connect` and for the conformance test.

use ashlar_engine_kit::{
    client::{Client, Ports, Program},
    conformance::Conformance,
    definitions::strings,
};

pub const REDIS_CLI: Client = client(&["redis", "redis-sentinel"], &[]);
/// With `-c`, the client follows a key to its shard.
pub const REDIS_CLUSTER_CLI: Client = client(&["redis-cluster"], &["-c"]);
pub const VALKEY_CLI: Client = client(&["valkey", "valkey-sentinel"], &[]);

const SCRIPT: &str = r#"tls=/etc/pki/tls
if [ -f $tls/ca.crt ]; then set -- --tls --cacert $tls/ca.crt --cert $tls/tls.crt --key $tls/tls.key "$@"; fi
REDISCLI_AUTH=$password exec "$(command -v valkey-cli || echo redis-cli)" -e -p "$port" --user "$user" "$@""#;

const fn client(service_kinds: &'static [&'static str], flags: &'static [&'static str]) -> Client {
    Client {
        service_kinds,
        program: Program::Interactive {
            names: &["redis-cli", "valkey-cli"],
            script: SCRIPT,
            flags,
            statement_flag: None,
        },
        ports: Ports::First { scheme: "redis", tls_scheme: "rediss" },
        url_has_user: true,
        url_path: "",
    }
}

pub const fn conformance(example: &'static str) -> Conformance {
    Conformance {
        example,
        needs: &[],
        write: |key, value| strings(&["SET", key, value]),
        read: |key| strings(&["GET", key]),
        skips: &[],
    }
}
