//! What took the place of the names in KubeBlocks' old add-ons. They are listed here so that no controller names an
//! engine.

/// An add-on of KubeBlocks 0.8 or 0.9 that a built-in engine stands in for.
pub struct Engine {
    /// Its `clusterDefinitionRef`.
    pub name: &'static str,
    /// Today's ClusterDefinition.
    pub cluster_def: &'static str,
    /// Each old `componentDefRef` or `componentDef`, with today's `componentDef`. The first is the one that clients use.
    parts: &'static [(&'static str, &'static str)],
    /// The topologies that have another name today.
    topologies: &'static [(&'static str, &'static str)],
    pub has_primary: bool,
}

pub const APECLOUD_MYSQL: &str = "apecloud-mysql";
pub const APECLOUD_NOTICE: &str = "apecloud-mysql runs as the built-in MySQL, with semi-synchronous replication in \
    place of Raft, the roles primary and secondary, and no SmartEngine";
const MYSQL_8_0: &str = "mysql-8.0";
const REDIS_CLUSTER: &str = "redis-cluster";

const ENGINES: [Engine; 5] = [
    Engine {
        name: "postgresql",
        cluster_def: "postgresql",
        parts: &[("postgresql", "postgresql")],
        topologies: &[("standalone", "replication")],
        has_primary: true,
    },
    Engine {
        name: "mysql",
        cluster_def: "mysql",
        parts: &[("mysql", "mysql-8")],
        topologies: &[
            ("replication", "semisync"),
            ("replication-orc", "orc"),
            ("replication-proxy", "semisync-proxysql"),
        ],
        has_primary: true,
    },
    Engine {
        name: APECLOUD_MYSQL,
        cluster_def: "mysql",
        parts: &[("mysql", MYSQL_8_0), (APECLOUD_MYSQL, MYSQL_8_0)],
        topologies: &[],
        has_primary: true,
    },
    Engine {
        name: "redis",
        cluster_def: "redis",
        parts: &[("redis", "redis-7"), ("redis-sentinel", "redis-sentinel-7"), (REDIS_CLUSTER, "redis-cluster-7")],
        topologies: &[],
        has_primary: true,
    },
    Engine {
        name: "rabbitmq",
        cluster_def: "rabbitmq",
        parts: &[("rabbitmq", "rabbitmq")],
        topologies: &[],
        has_primary: false,
    },
];

fn renamed(table: &[(&str, &'static str)], old: &str) -> Option<&'static str> {
    table.iter().find(|(known, _)| *known == old).map(|(_, new)| *new)
}

impl Engine {
    pub fn named(name: &str) -> Option<&'static Self> {
        ENGINES.iter().find(|engine| engine.name == name)
    }

    /// The engine that a ClusterVersion, a definition or a component is named after.
    pub fn in_name(name: &str) -> Option<&'static Self> {
        let name = name.strip_prefix("ac-").unwrap_or(name);
        ENGINES.iter().find(|engine| name.trim_start_matches('^').starts_with(engine.name))
    }

    /// The usual name of the component that clients use.
    pub fn main_part(&self) -> &'static str {
        self.parts.first().map_or(self.name, |(name, _)| name)
    }

    pub fn component_def(&self, part: &str) -> Option<&'static str> {
        renamed(self.parts, part)
    }

    pub fn topology<'a>(&self, old: &'a str) -> &'a str {
        renamed(self.topologies, old).unwrap_or(old)
    }

    /// Whether a definition or component of this name runs the engine's own program, and so has its version.
    pub fn is_versioned(&self, name: &str) -> bool {
        Self::in_name(name).is_some_and(|engine| engine.cluster_def == self.cluster_def) && !name.contains("proxy")
    }
}

/// The ShardingDefinition for shards of this definition. There was none before 1.0.
pub fn sharding_def(component_def: &str) -> Option<&'static str> {
    component_def.starts_with(REDIS_CLUSTER).then_some(REDIS_CLUSTER)
}

/// The engine's version in a ClusterVersion's name: `8.0.30` in `ac-mysql-8.0.30-auditlog`.
pub fn version_in(name: &str) -> Option<&str> {
    let is_version = |word: &&str| word.contains('.') && word.split('.').all(|part| part.parse::<u32>().is_ok());
    name.split('-').map(|word| word.trim_start_matches('v')).find(is_version)
}

/// The name, without a chart version, of the built-in definition that stands in for a missing one.
pub fn definition(name: &str) -> Option<&str> {
    let is_chart_version = |text: &str| {
        let numbers = text.split('-').next().unwrap_or_default().split('.');
        numbers.clone().count() == 3 && numbers.into_iter().all(|part| part.parse::<u32>().is_ok())
    };
    let unversioned = name.match_indices('-').map(|(at, _)| name.split_at(at));
    let base = unversioned.into_iter().find(|(_, rest)| is_chart_version(&rest[1..])).map(|(base, _)| base);
    if base.unwrap_or(name) == APECLOUD_MYSQL { Some(MYSQL_8_0) } else { base }
}

/// The role of an engine with a primary that a role of `apecloud-mysql` stands for.
pub fn role(old: &str) -> &str {
    renamed(&[("leader", "primary"), ("follower", "secondary")], old).unwrap_or(old)
}

/// The backup method that runs where a policy lacks the one of this name.
pub fn backup_method(name: &str) -> Option<&'static str> {
    let methods =
        [("wal-g", "pg-basebackup"), ("wal-g-archive", "archive-wal"), ("wal-g-incremental", "pg-basebackup-inc")];
    renamed(&methods, name)
}
