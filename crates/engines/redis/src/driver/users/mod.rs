//! ACL users. The engine neither stores nor replicates them, so each agent keeps them on its volume and reads its
//! peers'. A user may be changed on any pod of any shard, and its last change wins everywhere.

mod listing;
mod peers;

use std::{fs, io::ErrorKind, time::Duration};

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
const SPREAD_TIME: Duration = Duration::from_secs(3);

pub struct Keeper {
    known: Shared<Users>,
    local: tokio::sync::Mutex<Local>,
    stored: Shared<Users>,
    last_change: Shared<Option<Instant>>,
    /// The users that the server does not take, as after a change of version.
    refused: Shared<Vec<String>>,
    was_unreadable: bool,
}

/// What the running server has.
#[derive(Default)]
struct Local {
    /// As the server spells them, which differs between versions. None until it has listed them.
    rules: Option<Rules>,
    revisions: Revisions,
}

fn now() -> u64 {
    jiff::Timestamp::now().as_millisecond().try_into().unwrap_or_default()
}

pub fn store(context: &Context, users: &Users) -> Result<()> {
    write_durably(&context.path(FILE), &serde_json::to_vec(users)?).with_context(|| format!("cannot write {FILE}"))
}

impl Keeper {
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
        }
    }

    /// A server that starts has no users, and that is no deletion.
    pub async fn forget_server(&self) {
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
    pub async fn spread(&self) {
        if let Some(time) = self.last_change.get() {
            tokio::time::sleep_until(time + SPREAD_TIME).await;
        }
    }
}

impl Server {
    pub async fn list_users(&self) -> Result<Listing> {
        let lines: Vec<Vec<u8>> = self.link.ask(("ACL", "LIST")).await?;
        Ok(Listing::parse(&lines, &self.account.user))
    }

    /// Notes what clients have changed here, gives the server what is newer, and stores the result.
    pub async fn keep_users(&self) -> Result<Users> {
        let keeper = &self.users;
        let mut guard = self.users.local.lock().await;
        let local = &mut *guard;
        let found = self.list_users().await?;
        let default = || found.rules.clone().into_iter().filter(|(name, _)| name == "default").collect();
        let before = local.rules.replace(found.rules.clone()).unwrap_or_else(default);
        let (noted, known) = keeper.known.with(|known| {
            let noted = listing::note_changes(known, &before, &found.rules, now());
            listing::merge(known, Users::new());
            (noted, known.clone())
        });
        if !noted.is_empty() {
            keeper.last_change.set(Some(Instant::now()));
        }
        local.revisions.extend(noted);
        local.revisions.retain(|name, _| known.contains_key(name));
        self.apply_users(&known, local).await?;
        // Only after the users themselves: a revision without its user reads as a deletion.
        if found.revisions.as_ref() != Some(&local.revisions) {
            let patterns = listing::patterns(&local.revisions);
            self.link.run(("ACL", "SETUSER", REVISIONS_USER, "reset", patterns)).await?;
        }
        if keeper.stored.with(|stored| *stored != known) {
            // A full volume must not keep the users from the server, from its peers or from a backup.
            match store(&self.context, &known) {
                Ok(()) => _ = keeper.stored.set(known.clone()),
                Err(error) => self.complain(&error),
            }
        }
        Ok(known)
    }

    async fn apply_users(&self, known: &Users, local: &mut Local) -> Result<()> {
        let due = listing::due(known, &local.revisions, self.may_be_loading());
        let mut refused = Vec::new();
        for &(name, user) in &due {
            let result = match &user.rules {
                None => self.link.run(("ACL", "DELUSER", to_bytes(name))).await,
                Some(rules) => {
                    let login = if name == "default" { self.account.login() } else { Default::default() };
                    let words = Vec::from_iter(login.iter().map(String::as_str).chain(rules.split(' ')).map(to_bytes));
                    self.link.run(("ACL", "SETUSER", to_bytes(name), "reset", words)).await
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
