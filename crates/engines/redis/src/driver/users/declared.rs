//! The ACL users that the operator declares. One server gets them, and the other pods read them from it as they do any
//! user. A change on another pod reaches this server the same way, and is undone here.

use anyhow::Result;
use ashlar_engine_kit::driver::{Logins, Step, check_claim};
use ashlar_protocol::declaration::{Acl, Declaration, Holder, Intent, Level};
use async_trait::async_trait;
use sha2::{Digest, Sha256};

use super::listing::{Rules, to_text};
use crate::driver::server::Server;

/// An ACL user has no comment, so its marker is a password hash that no password has. After this prefix come a digit
/// for [`Holder::is_local`], digests of the namespace and of the kind and name, and the end of the password's serial.
const MARKER: &str = "#a5b1a400000000a";
const DIGEST_DIGITS: usize = 22;

/// Clients ask for these when they connect.
const DISCOVERY: &str = "+info +cluster|info +cluster|keyslot +cluster|nodes +cluster|shards +cluster|slots";
const READ_ONLY: &str = "+@read +@connection +@transaction +@pubsub -publish -spublish +eval_ro +evalsha_ro +fcall_ro \
    -@admin -@dangerous";
/// Functions and cached scripts are shared by all users.
const READ_WRITE: &str = "+@all -@admin -@dangerous -function -script|flush -script|kill -script|debug";
const OWNER: &str = "+@all -@admin";

/// The rules that a declared user was last given.
pub struct Applied {
    sent: Vec<String>,
    /// How the server has listed them since.
    listed: Option<String>,
}

/// The holder as a marker has it.
fn digested(holder: &Holder) -> Holder {
    let digest = |text: &str| hex::encode(&Sha256::digest(text)[..DIGEST_DIGITS / 2]);
    let name = digest(&format!("{}/{}", holder.kind, holder.name));
    Holder { kind: String::new(), namespace: digest(&holder.namespace), name, is_local: holder.is_local }
}

fn marker(holder: &Holder, serial: i64) -> String {
    format!("{MARKER}{}{}{}{:04x}", u8::from(holder.is_local), holder.namespace, holder.name, serial & 0xffff)
}

fn holder_in(rules: &str) -> Option<Holder> {
    let (flag, digests) = rules.split(' ').find_map(|word| word.strip_prefix(MARKER))?.split_at_checked(1)?;
    let (namespace, name) = digests.split_at_checked(DIGEST_DIGITS)?;
    let name = name.get(..DIGEST_DIGITS)?;
    Some(Holder { kind: String::new(), namespace: namespace.into(), name: name.into(), is_local: flag == "1" })
}

/// The words of `ACL SETUSER`, after `reset` and the marker. `held` are the user's present rules.
fn words(declaration: &Declaration, held: &str) -> Vec<String> {
    let Acl { level, keys, channels, commands } = declaration.acl.clone().unwrap_or_default();
    let current = format!("#{}", hex::encode(Sha256::digest(&declaration.login.password)));
    // The server lists hashes in the order in which it got them.
    let earlier = held.split(' ').filter(|word| word.starts_with('#') && !word.starts_with(MARKER));
    // After a restore the user may be several passwords behind, and those have been retired.
    let serial = declaration.login.serial;
    let is_recent = [serial, serial - 1].iter().any(|serial| held.contains(&marker(&declaration.holder, *serial)));
    let previous =
        earlier.take_while(|hash| *hash != current).last().filter(|_| declaration.login.keeps_previous && is_recent);
    let of_level = match level {
        Level::ReadOnly => READ_ONLY,
        Level::ReadWrite => READ_WRITE,
        Level::Owner => OWNER,
    };
    let fixed = previous
        .into_iter()
        .chain([&current, "on", "resetchannels"])
        .chain(of_level.split(' '))
        .chain(DISCOVERY.split(' '));
    let patterns = keys.iter().map(|key| format!("~{key}")).chain(channels.iter().map(|channel| format!("&{channel}")));
    fixed.map(String::from).chain(patterns).chain(commands).collect()
}

#[async_trait]
impl Logins for Server {
    type Catalog = Rules;

    async fn read_catalog(&self) -> Result<Rules> {
        self.sync_users().await?;
        Ok(self.list_users().await?.rules)
    }

    async fn advance(&self, catalog: &mut Rules, declaration: &Declaration) -> Result<Step> {
        let name = &declaration.login.name;
        let listed_name = to_text(name.as_bytes());
        let held = catalog.get(&listed_name).cloned();
        let holder = held.as_deref().and_then(holder_in);
        let own = Declaration { holder: digested(&declaration.holder), ..declaration.clone() };
        let mut wanted = vec!["reset".to_owned(), marker(&own.holder, declaration.login.serial)];
        if declaration.intent == Intent::Keep {
            if let Err(conflict) = check_claim(&own, &format!("the ACL user {name:?}"), held.is_some(), holder.as_ref())
            {
                return Ok(Step::Done(Some(conflict)));
            }
            wanted.extend(words(&own, held.as_deref().unwrap_or_default()));
        } else if !holder.is_some_and(|holder| holder.is(&own.holder)) {
            self.users.await_propagation().await;
            return Ok(Step::Done(None));
        } else if declaration.intent == Intent::Drop {
            self.connection.run(("ACL", "DELUSER", name)).await?;
            self.users.declared.with(|declared| declared.remove(name));
            return Ok(Step::Changed(format!("deleted the ACL user {name}")));
        }

        // Each version lists the same rules in its own words, so they are compared with the first listing after a
        // change.
        let is_in_order = self.users.declared.with(|declared| {
            let last = declared.get_mut(name).filter(|last| last.sent == wanted).zip(held);
            last.is_some_and(|(last, held)| *last.listed.get_or_insert(held.clone()) == held)
        });
        if is_in_order {
            self.users.await_propagation().await;
            return Ok(Step::Done(None));
        }
        self.connection.run(("ACL", "SETUSER", name, &wanted)).await?;
        catalog.insert(listed_name, wanted.join(" "));
        self.users.declared.with(|declared| declared.insert(name.clone(), Applied { sent: wanted, listed: None }));
        Ok(Step::Changed(format!("set the ACL user {name}")))
    }
}

#[cfg(test)]
mod tests {
    use ashlar_protocol::declaration::Login;

    use super::*;

    #[test]
    fn a_marker_has_the_form_of_a_hash_and_is_read_back() {
        let holder = digested(&Holder {
            kind: "DatabaseUser".into(),
            namespace: "web".into(),
            name: "shop".into(),
            is_local: true,
        });
        let marker = marker(&holder, 70_000);
        assert!(marker.len() == 65 && hex::decode(&marker[1..]).is_ok(), "{marker}");
        assert_eq!(holder_in(&format!("on {marker} ~* +@all")), Some(holder));
    }

    #[test]
    fn only_the_password_before_the_current_one_is_kept() {
        let hashes = |password: &str, keeps_previous, held: &str| {
            // The held rules are those of the serial 0.
            let serial = if password == "d" { 2 } else { 1 };
            let login = Login { password: password.into(), keeps_previous, serial, ..Default::default() };
            let held = format!("{} {held}", marker(&Holder::default(), 0));
            let mut words = words(&Declaration { login, ..Default::default() }, &held);
            words.retain(|word| word.starts_with('#'));
            words.join(" ")
        };
        let [a, b, c, d] = ["a", "b", "c", "d"].map(|password| hashes(password, false, ""));
        assert_eq!(hashes("b", true, &a), format!("{a} {b}"));
        assert_eq!(hashes("b", true, &format!("{a} {b} #added")), format!("{a} {b}"));
        assert_eq!(hashes("c", true, &format!("{a} {b}")), format!("{b} {c}"));
        assert_eq!(hashes("d", true, &format!("{a} {b}")), d);
        assert_eq!(hashes("b", false, &format!("{a} {b}")), b);
    }
}
