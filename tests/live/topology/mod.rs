//! The `rabbitmq.com` kinds, against real brokers and with real clients.

mod backups;
pub mod broker;
mod corpus;
mod edits;
mod effects;
mod fleet;
mod foreign;
mod guards;
mod repairs;
mod vault;

use anyhow::Result;
use ashlar_e2e::{Live, Test};

use self::broker::Broker;

const CLUSTER: &str = include_str!("../../../examples/rabbitmq.yaml");
const EXAMPLE: &str = include_str!("../../../examples/rabbitmq-topology.yaml");

async fn start_cluster(t: &Test, version: &str, memory: &str) -> Result<()> {
    t.apply(
        &CLUSTER
            .replace("replicas: 3", &format!("replicas: 1\n      serviceVersion: {version}"))
            .replace("512Mi", memory),
    )
    .await
}

/// The parts share a broker, since it is most of what they cost, and so all 13 kinds are busy at once.
fn in_a_cluster(version: &str) {
    Live::concurrent().run(async |t| {
        t.apply(EXAMPLE).await?;
        repairs::expect_root(t, "binding/orders", ["MissingObject", "Cluster", "broker"]).await?;
        start_cluster(t, version, "512Mi").await?;
        t.wait_running("broker").await?;
        let broker = &Broker::of_cluster(t).await?;
        tokio::try_join!(
            effects::a_user_publishes_where_it_may(broker),
            effects::links_move_messages(broker),
            effects::a_super_stream_routes_by_key(broker),
            effects::settings_arrive(broker),
            effects::odd_names_come_and_go(broker),
            edits::credentials_follow_their_secret(broker),
            edits::bindings_and_permissions_move(broker),
            edits::the_api_server_refuses_what_cannot_change(broker),
            guards::no_guard_loses_a_message(broker),
            guards::shared_things_stay(broker),
            repairs::drift_is_repaired(broker),
            repairs::waits_are_explained(broker),
        )?;
        repairs::log_lines_name_their_kind(t).await?;
        repairs::the_namespace_goes_although_the_login_went_first(t).await
    });
}

#[test]
fn declared_things_work_and_are_kept_in_rabbitmq_4() {
    in_a_cluster("4.2.1");
}

#[test]
fn declared_things_work_and_are_kept_in_rabbitmq_3_13() {
    in_a_cluster("3.13.7");
}

#[test]
fn declared_things_work_and_are_kept_in_rabbitmq_3_12() {
    in_a_cluster("3.12.14");
}
