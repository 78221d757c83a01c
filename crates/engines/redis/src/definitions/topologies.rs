//! The ClusterDefinitions. Sentinels and servers find each other in any order, so no topology has `orders`.

use ashlar_api::{ClusterDefinition, Topology, TopologySharding};
use ashlar_engine_kit::{
    Revision,
    definitions::{cluster_definition, topology},
};

use super::cluster;

pub fn redis() -> ClusterDefinition {
    let servers = ("redis", r"^redis-\d+");
    let sentinels = ("redis-sentinel", r"^redis-sentinel-\d+");
    // No built-in definition matches this. A Cluster that asks for twemproxy is told so.
    let twemproxy = ("redis-twemproxy", "redis-twemproxy");
    let shards = TopologySharding { name: "shard".into(), sharding_def: cluster::NAME.into() };
    let topologies = vec![
        topology("standalone", &[servers]),
        topology("replication", &[servers, sentinels]),
        topology("replication-twemproxy", &[servers, sentinels, twemproxy]),
        Topology { shardings: vec![shards], ..topology("cluster", &[]) },
    ];
    cluster_definition("redis", topologies)
}

pub fn valkey(revisions: &[Revision]) -> ClusterDefinition {
    // Only exact names, because a prefix would prefer a user's copy such as `valkey-9-custom`, which has no backups.
    let exactly = |base: String| match revisions {
        [only] => only.name_unless_first(&base),
        _ => format!(
            "^({})$",
            Vec::from_iter(revisions.iter().map(|revision| revision.name_unless_first(&base))).join("|")
        ),
    };
    let replication = |name: &str, major: u8| {
        let servers = exactly(format!("valkey-{major}"));
        let sentinels = exactly(format!("valkey-sentinel-{major}"));
        topology(name, &[("valkey", &servers), ("valkey-sentinel", &sentinels)])
    };
    let topologies = vec![
        topology("standalone", &[("valkey", r"^valkey-\d+")]),
        replication("replication", 9),
        replication("replication-8", 8),
        replication("replication-9", 9),
    ];
    cluster_definition("valkey", topologies)
}
