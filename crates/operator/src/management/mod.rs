//! RabbitMQ's management API. It reads and changes what plans ask for, and makes no choice of its own.

mod changes;
mod client;
mod guards;
mod reads;

use std::{collections::HashMap, sync::Arc};

use ashlar_api::topology::EntityKind;
use ashlar_planner::{
    broker::{Broker, Change, Failure, Listing, MutationResult, Query},
    external::ServerId,
};
use tokio::sync::RwLock;

use self::client::Client;

/// A client for each broker, so that connections are reused. The second map holds those not used since the last sweep.
#[derive(Default)]
pub struct Clients([HashMap<ServerId, Management>; 2]);

#[derive(Clone)]
pub struct Management {
    client: Result<Client, Failure>,
    /// Each change holds this lock: exclusively if it [`applies_to_others`], and otherwise shared.
    changes: Arc<RwLock<()>>,
}

/// RabbitMQ applies a policy or an upstream to what exists when it is set, and reads them just before it stores a new
/// queue or exchange. A queue or exchange that is declared in between misses it, and nothing shows that.
fn applies_to_others(change: &Change) -> bool {
    matches!(change.id().kind, EntityKind::Policy | EntityKind::OperatorPolicy | EntityKind::FederationUpstream)
}

impl Clients {
    pub fn get(&mut self, broker: &Broker) -> Management {
        let [new, old] = &mut self.0;
        let make = || old.remove(&broker.id).unwrap_or_else(|| Management::new(broker));
        new.entry(broker.id).or_insert_with(make).clone()
    }

    /// Drops the clients that have not been used since the previous call.
    pub fn forget_unused(&mut self) {
        self.0[1] = std::mem::take(&mut self.0[0]);
    }
}

impl Management {
    fn new(broker: &Broker) -> Self {
        Self { client: Client::new(broker.connection.clone()), changes: Arc::default() }
    }

    fn client(&self) -> Result<&Client, Failure> {
        self.client.as_ref().map_err(Failure::clone)
    }

    /// Answers the queries in order, and stops at the first that finds the broker unreachable.
    pub async fn poll(&self, queries: &[Query]) -> Vec<Listing> {
        let mut listings = Vec::new();
        for query in queries {
            listings.push(async { reads::list(self.client()?, query).await }.await);
            if matches!(listings.last(), Some(Err(Failure::Unreachable(_)))) {
                break;
            }
        }
        listings
    }

    async fn make(&self, change: &Change) -> Result<(), Failure> {
        if applies_to_others(change) {
            let _alone = self.changes.write().await;
            changes::make(self.client()?, change).await
        } else {
            let _shared = self.changes.read().await;
            changes::make(self.client()?, change).await
        }
    }

    /// Makes the change, and then reads the entity back.
    pub async fn change(&self, change: &Change) -> MutationResult {
        let result = self.make(change).await;
        let observation = match &result {
            Err(failure @ Failure::Unreachable(_)) => Err(failure.clone()),
            _ => async { reads::one(self.client()?, change.id()).await }.await,
        };
        MutationResult { result, observation }
    }
}
