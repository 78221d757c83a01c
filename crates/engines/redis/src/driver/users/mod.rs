//! ACL users. The engine neither stores nor replicates them, so each agent stores them on its volume and reads those
//! of its peers. A user may be changed on any pod of any shard, and the last change wins everywhere.

mod declared;
mod listing;
mod peers;

use std::{collections::BTreeMap, fs, io::ErrorKind, time::Duration};

use anyhow::{Context as _, Result};
use ashlar_agent::Context;
use ashlar_engine_kit::driver::write_durably;
use tokio::time::Instant;

use self::listing::{Revisions, Rules, to_bytes};
pub use self::{
    listing::{Listing, REVISIONS_USER, Users},
    peers::{Address, Peers, neighbours},
};
use super::{Shared, server::Server};

const FILE: &str = "/data/ashlar-users-v1.json";

/// Time for the other pods to read a change.
pub const PROPAGATION_TIME: Duration = Duration::from_secs(3);

/// The ACL users that this pod knows of, and how far the server and the volume have them.
pub struct UserStore {
    known: Shared<Users>,
    local: tokio::sync::Mutex<Local>,
    stored: Shared<Users>,
    last_change: Shared<Option<Instant>>,
    /// The users whose rules the server rejects, as can happen after a change of version.
    refused: Shared<Vec<String>>,
    was_unreadable: bool,
    /// By the name of a declared user.
    declared: Shared<BTreeMap<String, declared::Applied>>,
}

/// The users that the running server has.
#[derive(Default)]
struct Local {
    /// The rules as the server lists them, which differs between versions. None before the first listing.
    rules: Option<Rules>,
    revisions: Revisions,
}

fn now() -> u64 {
    jiff::Timestamp::now().as_millisecond().try_into().unwrap_or_default()
}

pub fn store(context: &Context, users: &Users) -> Result<()> {
    write_durably(&context.path(FILE), &serde_json::to_vec(users)?).with_context(|| format!("cannot write {FILE}"))
}

impl UserStore {
    pub fn read(context: &Context) -> Self {
        let path = context.path(FILE);
        let users: Option<Users> = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Some(Users::new()),
            read => read.ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()),
        };
        if users.is_none() {
            let _ = fs::rename(&path, path.with_extension("damaged"));
        }
        Self {
            was_unreadable: users.is_none(),
            known: Shared::new(users.clone().unwrap_or_default()),
            stored: Shared::new(users.unwrap_or_default()),
            local: Default::default(),
            last_change: Shared::default(),
            refused: Shared::default(),
            declared: Shared::default(),
        }
    }

    /// Called at each start of the server, so that its empty list of users is not mistaken for deletions.
    pub async fn reset_applied(&self) {
        *self.local.lock().await = Local::default();
    }

    pub fn notices(&self) -> Vec<String> {
        let mut notices = Vec::new();
        if self.was_unreadable {
            notices.push(format!("{FILE} was damaged, so a pod has only the ACL users that the other pods have."));
        }
        if let Some(name) = self.refused.get().first() {
            notices.push(format!("A server refuses the rules of ACL user {name:?}. Set that user again."));
        }
        notices
    }

    /// Resolves once the other pods have had time to read what was last changed here.
    pub async fn await_propagation(&self) {
        if let Some(time) = self.last_change.get() {
            tokio::time::sleep_until(time + PROPAGATION_TIME).await;
        }
    }
}

impl Server {
    pub async fn list_users(&self) -> Result<Listing> {
        let lines: Vec<Vec<u8>> = self.connection.ask(("ACL", "LIST")).await?;
        Ok(Listing::parse(&lines, &self.account.user))
    }

    /// Records clients' changes on this server, applies newer changes from peers, and stores the result.
    pub async fn sync_users(&self) -> Result<Users> {
        let user_store = &self.users;
        let mut guard = self.users.local.lock().await;
        let local = &mut *guard;
        let found = self.list_users().await?;
        let default = || found.rules.clone().into_iter().filter(|(name, _)| name == "default").collect();
        let before = local.rules.replace(found.rules.clone()).unwrap_or_else(default);
        let (noted, known) = user_store.known.with(|known| {
            let noted = listing::note_changes(known, &before, &found.rules, now());
            listing::merge(known, Users::new());
            (noted, known.clone())
        });
        if !noted.is_empty() {
            user_store.last_change.set(Some(Instant::now()));
        }
        local.revisions.extend(noted);
        local.revisions.retain(|name, _| known.contains_key(name));
        self.apply_users(&known, local).await?;
        // Revisions are published after the users, because a peer reads a revision without its user as a deletion.
        if found.revisions.as_ref() != Some(&local.revisions) {
            let patterns = listing::patterns(&local.revisions);
            self.connection.run(("ACL", "SETUSER", REVISIONS_USER, "reset", patterns)).await?;
        }
        if user_store.stored.with(|stored| *stored != known) {
            // A full volume must not keep the users from the server, from its peers or from a backup.
            match store(&self.context, &known) {
                Ok(()) => _ = user_store.stored.set(known.clone()),
                Err(error) => self.log_error(&error),
            }
        }
        Ok(known)
    }

    async fn apply_users(&self, known: &Users, local: &mut Local) -> Result<()> {
        let due = listing::due(known, &local.revisions, self.may_be_loading());
        let mut refused = Vec::new();
        for &(name, user) in &due {
            let result = match &user.rules {
                None => self.connection.run(("ACL", "DELUSER", to_bytes(name))).await,
                Some(rules) => {
                    let login = if name == "default" { self.account.login() } else { Default::default() };
                    let words = Vec::from_iter(login.iter().map(String::as_str).chain(rules.split(' ')).map(to_bytes));
                    self.connection.run(("ACL", "SETUSER", to_bytes(name), "reset", words)).await
                }
            };
            match result {
                Ok(()) => _ = local.revisions.insert(name.clone(), user.revision),
                Err(error) if error.to_string().contains("ACL SETUSER") => refused.push(name.clone()),
                Err(error) => return Err(error),
            }
        }
        self.users.refused.set(refused);
        if !due.is_empty() {
            let mut listed = self.list_users().await?.rules;
            let rules = local.rules.get_or_insert_default();
            for (name, _) in due {
                rules.remove(name);
                rules.extend(listed.remove_entry(name));
            }
        }
        Ok(())
    }
}
