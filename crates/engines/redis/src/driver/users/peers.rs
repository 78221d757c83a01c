//! Reading the ACL users that were changed on other pods. An agent never writes to another pod's server.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures::future::join_all;

use super::{
    listing::{self, Listing, Rules, User},
    now,
};
use crate::driver::{connection::Connection, info::Info, server::Server};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// A pod's name or IP address, and its server's port.
pub type Address = (String, u16);

struct Peer {
    connection: Connection,
    /// For a server that publishes no revisions: its run ID, and the rules that it last listed.
    last: Option<(String, Rules)>,
}

#[derive(Default)]
pub struct Peers(BTreeMap<Address, Peer>);

/// The pods 1, 2, 4 and so on places after this one in the list. A change thus reaches every pod in a few rounds, over
/// few connections, even if some pods are down.
pub fn neighbours(all: &[Address], own_host: &str) -> Vec<Address> {
    let Some(own) = all.iter().position(|(host, _)| host == own_host) else {
        return all.iter().take(2).cloned().collect();
    };
    let steps = (0..usize::BITS).map(|power| 1 << power).take_while(|step| *step < all.len());
    steps.filter_map(|step: usize| all.get((own + step) % all.len()).cloned()).collect()
}

impl Peers {
    /// Merges the users of the servers at `addresses`. A server that does not answer is asked again in the next round.
    pub async fn read(&mut self, server: &Server, addresses: Vec<Address>) {
        self.0.retain(|address, _| addresses.contains(address));
        for (host, port) in addresses.into_iter().filter(|(host, _)| *host != server.context.pod().fqdn) {
            let connection = Connection::new(&host, port, &server.account);
            self.0.entry((host, port)).or_insert(Peer { connection, last: None });
        }
        let reading =
            Vec::from_iter(self.0.values_mut().map(|peer| tokio::time::timeout(RESPONSE_TIMEOUT, peer.read(server))));
        join_all(reading).await;
    }
}

impl Peer {
    async fn read(&mut self, server: &Server) -> Result<()> {
        let lines: Vec<Vec<u8>> = self.connection.ask(("ACL", "LIST")).await?;
        let found = Listing::parse(&lines, &server.account.user);
        if found.revisions.is_some() {
            self.last = None;
            server.users.known.with(|known| listing::merge(known, found.users()));
            return Ok(());
        }
        // A server without revisions loses its users when it restarts. The run ID tells that from a deletion.
        let mut questions = redis::pipe();
        questions.cmd("INFO").arg(("server", "replication")).cmd("ACL").arg("LIST");
        let (info, lines): (String, Vec<Vec<u8>>) = self.connection.send(&questions, RESPONSE_TIMEOUT).await?;
        let info = Info::parse(&info);
        let rules = Listing::parse(&lines, &server.account.user).rules;
        let before =
            self.last.replace((info.run_id.clone(), rules.clone())).filter(|(run_id, _)| *run_id == info.run_id);
        server.users.known.with(|known| match before {
            Some((_, before)) => _ = listing::note_changes(known, &before, &rules, now()),
            None => {
                // These users' age is unknown, so any recorded change beats them, and a primary's beat a replica's.
                let user = |rules| User { revision: 1 + u64::from(info.primary), rules: Some(rules) };
                listing::merge(known, rules.into_iter().map(|(name, rules)| (name, user(rules))).collect());
            }
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_few_and_spread_out() {
        let of = |count: u16, own: &str| {
            let all = Vec::from_iter((0..count).map(|number| (number.to_string(), number)));
            Vec::from_iter(neighbours(&all, own).into_iter().map(|(_, number)| number))
        };
        assert!(of(1, "0").is_empty());
        assert_eq!(of(2, "1"), [0]);
        assert_eq!(of(128, "120"), [121, 122, 124, 0, 8, 24, 56]);
        assert_eq!(of(1, "leaving"), [0]);
    }
}
