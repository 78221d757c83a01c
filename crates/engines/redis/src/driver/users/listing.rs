//! Parsing `ACL LIST`, and merging the changes to ACL users that different pods have seen.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// A disabled user whose key patterns hold the revision of every other user, so that one `ACL LIST` tells a peer
/// everything. The agents of different shards have no other channel to each other.
pub const REVISIONS_USER: &str = "ashlar-revisions";

/// How many deletions are remembered, so that a pod that was down does not bring a deleted user back.
const DELETIONS_KEPT: usize = 1000;

/// Users by name. In names and rules each character stands for one byte, since patterns need not be UTF-8.
pub type Users = BTreeMap<String, User>;
pub type Rules = BTreeMap<String, String>;
pub type Revisions = BTreeMap<String, u64>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    /// The time of the last change, in milliseconds. The later of two wins.
    pub revision: u64,
    /// None for a user that was deleted.
    pub rules: Option<String>,
}

/// A parsed `ACL LIST`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    /// Each user's rules, except the driver's own users. `default` has only its rights, since the Secret sets its
    /// password.
    pub rules: Rules,
    /// None for a server whose users no agent tracks.
    pub revisions: Option<Revisions>,
    /// The rights of the driver's user, if that user exists.
    pub own_rights: Option<String>,
    /// The password hashes and the `on`, `off` and `nopass` flags: first of the driver's user, then of `default`.
    pub logins: [BTreeSet<String>; 2],
}

pub fn to_bytes(text: &str) -> Vec<u8> {
    text.chars().map(|c| u8::try_from(c).unwrap_or(b'?')).collect()
}

pub fn to_text(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

impl Listing {
    pub fn parse(lines: &[Vec<u8>], own_user: &str) -> Self {
        let mut listing = Self::default();
        for line in lines.iter().map(|line| to_text(line)) {
            let mut words = line.split(' ').skip(1);
            let name = words.next().unwrap_or_default();
            let is_login = |word: &&str| matches!(*word, "on" | "off" | "nopass") || word.starts_with('#');
            let (login, rights): (Vec<_>, Vec<_>) = words.clone().partition(is_login);
            let login = login.into_iter().map(str::to_owned).collect();
            match name {
                REVISIONS_USER => listing.revisions = Some(words.filter_map(revision).collect()),
                "default" => {
                    listing.logins[1] = login;
                    listing.rules.insert(name.into(), rights.join(" "));
                }
                _ if name == own_user => {
                    listing.logins[0] = login;
                    listing.own_rights = Some(rights.join(" "));
                }
                _ => {
                    listing.rules.insert(name.into(), Vec::from_iter(words).join(" "));
                }
            }
        }
        listing
    }

    /// The users to which the pod's own agent has given a revision.
    pub fn users(&self) -> Users {
        let revisions = self.revisions.iter().flatten();
        let user = |name: &String, revision| User { revision, rules: self.rules.get(name).cloned() };
        revisions.map(|(name, revision)| (name.clone(), user(name, *revision))).collect()
    }
}

fn revision(pattern: &str) -> Option<(String, u64)> {
    let (name, revision) = pattern.strip_prefix('~')?.split_once(':')?;
    Some((to_text(&hex::decode(name).ok()?), revision.parse().ok()?))
}

pub fn patterns(revisions: &Revisions) -> Vec<String> {
    revisions.iter().map(|(name, revision)| format!("~{}:{revision}", hex::encode(to_bytes(name)))).collect()
}

/// Records the differences between two listings of one server. Each gets a revision above the known one, even if this
/// pod's clock is behind.
pub fn note_changes(users: &mut Users, before: &Rules, after: &Rules, now: u64) -> Revisions {
    let names = BTreeSet::from_iter(before.keys().chain(after.keys()));
    let changed = names.into_iter().filter(|name| before.get(*name) != after.get(*name));
    let note = |name: &String| {
        let revision = users.get(name).map_or(now, |known| now.max(known.revision.saturating_add(1)));
        users.insert(name.clone(), User { revision, rules: after.get(name).cloned() });
        (name.clone(), revision)
    };
    changed.map(note).collect()
}

/// The users that must be applied to a server. Most versions replay the AOF's transactions with the rights of
/// `default`, and silently drop what those forbid. So `default` keeps all rights while the server may be loading.
pub fn due<'a>(known: &'a Users, applied: &Revisions, may_be_loading: bool) -> Vec<(&'a String, &'a User)> {
    let lacking = known.iter().filter(|(name, user)| applied.get(*name) != Some(&user.revision));
    lacking.filter(|(name, _)| !may_be_loading || *name != "default").collect()
}

/// Takes each user's later revision, and drops the oldest deletions beyond `DELETIONS_KEPT`.
pub fn merge(users: &mut Users, others: Users) {
    for (name, other) in others {
        if users.get(&name).is_none_or(|known| known.revision < other.revision) {
            users.insert(name, other);
        }
    }
    let deleted = users.iter().filter(|(_, user)| user.rules.is_none());
    let deleted = BTreeSet::from_iter(deleted.map(|(name, user)| (user.revision, name.clone())));
    for (_, name) in deleted.iter().rev().skip(DELETIONS_KEPT) {
        users.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(lines: &[&[u8]]) -> Listing {
        Listing::parse(&Vec::from_iter(lines.iter().map(|line| line.to_vec())), "ashlar-1")
    }

    fn rules(pairs: &[(&str, &str)]) -> Rules {
        pairs.iter().map(|(name, rules)| (name.to_string(), rules.to_string())).collect()
    }

    #[test]
    fn a_peer_reads_users_and_deletions_but_no_system_password() {
        let revisions = Revisions::from([("a\u{ff}".into(), 5), ("gone".into(), 6), ("default".into(), 7)]);
        let marker = format!("user {REVISIONS_USER} off {} resetchannels -@all", patterns(&revisions).join(" "));
        let found = listing(&[
            b"user a\xff on #11 ~k\xfe* +get (~b +set)",
            b"user ashlar-1 on #22 ~* +@all",
            b"user default off #22 #33 ~* +@all -flushall",
            b"user unnoted on nopass",
            marker.as_bytes(),
        ]);
        let users = Vec::from_iter(found.users().into_values().map(|user| (user.revision, user.rules)));
        let text = |rules: &str| Some(rules.to_owned());
        assert_eq!(users, [(5, text("on #11 ~k\u{fe}* +get (~b +set)")), (7, text("~* +@all -flushall")), (6, None)]);
        assert_eq!(to_bytes("k\u{fe}"), b"k\xfe");
        assert_eq!(found.logins.map(|login| Vec::from_iter(login).join(" ")), ["#22 on", "#22 #33 off"]);
    }

    #[test]
    fn changes_on_different_pods_all_survive_and_a_deleted_user_stays_deleted() {
        let mut one = Users::new();
        let start = rules(&[("old", "on")]);
        note_changes(&mut one, &Rules::new(), &start, 100);
        let mut other = one.clone();
        let away = one.clone();
        // This pod's clock is behind.
        note_changes(&mut one, &start, &rules(&[("a", "on")]), 50);
        note_changes(&mut other, &start, &rules(&[("old", "on"), ("b", "on")]), 200);
        merge(&mut one, other.clone());
        merge(&mut other, one.clone());
        merge(&mut other, away);
        let live = other.iter().filter(|(_, user)| user.rules.is_some()).map(|(name, _)| name.as_str());
        assert_eq!(Vec::from_iter(live), ["a", "b"]);
        assert_eq!(one, other);
    }

    #[test]
    fn default_loses_no_right_while_the_aof_is_replayed() {
        let mut users = Users::new();
        let mut applied = note_changes(&mut users, &Rules::new(), &rules(&[("app", "on"), ("default", "-@all")]), 1);
        let names = |applied: &Revisions, may_be_loading| {
            Vec::from_iter(due(&users, applied, may_be_loading).into_iter().map(|(name, _)| name.clone()))
        };
        assert_eq!(names(&Revisions::new(), true), ["app"]);
        applied.remove("default");
        assert_eq!(names(&applied, false), ["default"]);
    }

    #[test]
    fn only_the_latest_deletions_are_remembered() {
        let mut users = Users::from([("kept".into(), User { revision: 0, rules: Some("on".into()) })]);
        merge(&mut users, (1..=1002).map(|revision| (revision.to_string(), User { revision, rules: None })).collect());
        assert_eq!(["kept", "2", "3"].map(|name| users.contains_key(name)), [true, false, true]);
    }
}
