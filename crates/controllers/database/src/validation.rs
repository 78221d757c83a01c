//! Checks an object's spec against what its Cluster's engine supports.

use std::collections::BTreeSet;

use ashlar_api::{
    ClientFeature, Reason, Wait,
    database::{AccessLevel, Acl, DatabaseUserSpec},
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::declaration::ALTERNATE_SUFFIX;
use ashlar_shared::versions::Pattern;

use crate::{Resource, target::Target};

/// The most databases, privileges on tables, patterns or extensions of one object.
const MAX_ITEMS: usize = 1000;
/// For a pattern, a table, a schema or an extension.
const MAX_TEXT_BYTES: usize = 256;

struct Checker<'a> {
    resource: Resource<'a>,
    target: Target<'a>,
}

pub fn check(resource: Resource, target: Target) -> Result<(), Wait> {
    let checker = Checker { resource, target };
    let login_field = if resource.database.is_some() { "owner" } else { "name" };
    if let Some(database) = resource.database {
        checker.require(ClientFeature::Databases, true, "Databases", "clusterRef")?;
        checker.name("name", database.database_name(), target.clients.max_database_name)?;
        if let Some(character) =
            database.database_name().chars().find(|c| target.clients.forbidden_characters.contains(*c))
        {
            return Err(checker.invalid("name", format!("a database's name cannot hold {character} in this engine")));
        }
        let extensions = &database.spec.extensions;
        checker.require(ClientFeature::Extensions, !extensions.is_empty(), "extensions", "extensions")?;
        checker.texts("extensions", extensions)?;
    }
    checker.name(login_field, resource.login, target.clients.max_login_name)?;
    let is_account = target.definition.spec.system_accounts.iter().any(|account| account.name == resource.login);
    if is_account || resource.login.ends_with(ALTERNATE_SUFFIX) {
        return Err(checker.reserved(login_field, resource.login));
    }
    checker.limits()?;
    if resource.settings.pooled && resource.has_connection_limit() {
        let wait = checker
            .invalid("pooled", "the idle connections of one pooler pod could use up its limits.connections".into());
        return Err(wait.with_remedy("Remove one of the two. The pooler's default_pool_size limits pooled logins."));
    }
    resource.user.map_or(Ok(()), |user| checker.user(&user.spec))
}

impl Checker<'_> {
    fn invalid(&self, field: &str, message: String) -> Wait {
        self.resource.object.key().invalid(message).at(format!("spec.{field}"))
    }

    fn reserved(&self, field: &str, name: &str) -> Wait {
        self.invalid(field, format!("the name {name:?} is reserved"))
            .with_remedy(format!("Set spec.{field} to another."))
    }

    fn require(&self, feature: ClientFeature, is_used: bool, what: &str, field: &str) -> Result<(), Wait> {
        if !is_used || self.target.has(feature) {
            return Ok(());
        }
        let message =
            format!("{} runs {}, which has no {what}", self.target.cluster.key(), self.target.clients.binding_type);
        Err(Wait { reason: Reason::Unsupported, remedy: String::new(), ..self.invalid(field, message) })
    }

    /// An engine would cut a longer name short, and so take two names for one.
    fn name(&self, field: &str, name: &str, max_bytes: Option<i32>) -> Result<(), Wait> {
        let most = max_bytes.and_then(|most| usize::try_from(most).ok()).unwrap_or(MAX_TEXT_BYTES);
        let reserved = &self.target.clients.reserved_names;
        if name.len() > most {
            let wait = self.invalid(field, format!("the name {name:?} is longer than {most} bytes"));
            Err(wait.with_remedy(format!("Set spec.{field} to a shorter one.")))
        } else if name.trim() != name || name.contains(char::is_control) {
            Err(self.invalid(field, format!("the name {name:?} has a control character, or white space at an end")))
        } else if name.contains(|character| character > '\u{ffff}') {
            // MySQL would store a question mark.
            Err(self.invalid(field, format!("the name {name:?} has a character beyond U+FFFF, such as an emoji")))
        } else if !reserved.is_empty() && Pattern::new(reserved).matches_without_prefix(name) {
            Err(self.reserved(field, name))
        } else {
            Ok(())
        }
    }

    fn texts(&self, field: &str, texts: &[String]) -> Result<(), Wait> {
        if texts.len() > MAX_ITEMS {
            return Err(self.invalid(field, format!("it has more than {MAX_ITEMS} entries in {field}")));
        }
        let is_faulty = |text: &&String| !(1..=MAX_TEXT_BYTES).contains(&text.len()) || text.contains(char::is_control);
        texts.iter().find(is_faulty).map_or(Ok(()), |text| {
            Err(self.invalid(field, format!("{text:.80?} is empty, has a control character, or is too long")))
        })
    }

    fn limits(&self) -> Result<(), Wait> {
        let limits = self.resource.settings.limits.clone().unwrap_or_default();
        for (name, value, feature) in [
            ("connections", limits.connections, ClientFeature::ConnectionLimit),
            ("queriesPerHour", limits.queries_per_hour, ClientFeature::QueryLimit),
            ("statementTimeoutSeconds", limits.statement_timeout_seconds, ClientFeature::Timeouts),
            ("idleInTransactionSeconds", limits.idle_in_transaction_seconds, ClientFeature::Timeouts),
        ] {
            let field = format!("limits.{name}");
            self.require(feature, value.is_some(), &field, &field)?;
            // To the engines, 0 means no limit in some places and no access in others.
            if value.is_some_and(|value| value < 1) {
                return Err(self.invalid(&field, format!("{field} must be at least 1; leave it out for no limit")));
            }
        }
        Ok(())
    }

    fn user(&self, spec: &DatabaseUserSpec) -> Result<(), Wait> {
        self.require(ClientFeature::Databases, !spec.access.is_empty(), "databases to give access to", "access")?;
        self.require(ClientFeature::Acl, spec.acl.is_some(), "acl", "acl")?;
        let certificate = "clientCertificate";
        self.require(ClientFeature::ClientCertificates, spec.client_certificate, certificate, certificate)?;
        if spec.client_certificate && self.resource.settings.pooled {
            return Err(self.invalid("pooled", "a pooler cannot pass a client certificate on".into()));
        }
        if spec.client_certificate && !self.target.has_tls() {
            let wait =
                self.target.cluster.key().wait(Reason::MissingValue, "it has no TLS, which a client certificate needs");
            return Err(wait.with_remedy("Set `tls: true` in it.").at("spec.clientCertificate"));
        }
        if self.target.has(ClientFeature::Acl) {
            let missing = || self.invalid("acl", "it has no acl, so it could use no key".into());
            return self.acl(spec.acl.as_ref().ok_or_else(missing)?);
        }
        let grants = spec.access.iter().flat_map(|access| &access.grants);
        if spec.access.len() + grants.map(|grant| grant.tables.len().max(1)).sum::<usize>() > MAX_ITEMS {
            return Err(self.invalid("access", format!("it names more than {MAX_ITEMS} databases and tables")));
        }
        let mut seen = BTreeSet::new();
        for (index, access) in spec.access.iter().enumerate() {
            let field = format!("access[{index}]");
            if !seen.insert(&access.database) {
                return Err(self.invalid(&field, format!("it names the Database {} twice", access.database)));
            }
            if access.level.is_none() && access.grants.is_empty() {
                return Err(
                    self.invalid(&field, format!("its access to {} has no level and no grants", access.database))
                );
            }
            for grant in &access.grants {
                self.require(ClientFeature::Schemas, !grant.schema.is_empty(), "schemas", &field)?;
                self.texts(&field, &grant.tables)?;
                self.texts(&field, &Vec::from_iter(Some(grant.schema.clone()).filter(|schema| !schema.is_empty())))?;
            }
        }
        Ok(())
    }

    /// The engine has one space of keys, so a prefix is what keeps namespaces apart.
    fn acl(&self, acl: &Acl) -> Result<(), Wait> {
        let prefix = format!("{}:", self.resource.object.namespace());
        let is_local = self.resource.is_local();
        for (field, texts) in
            [("acl.keys", &acl.keys), ("acl.channels", &acl.channels), ("acl.commands", &acl.commands)]
        {
            self.texts(field, texts)?;
            if let Some(text) = texts.iter().find(|text| text.contains(char::is_whitespace)) {
                return Err(self.invalid(field, format!("{text:?} holds white space; give one rule in each entry")));
            }
        }
        if let Some(pattern) = acl.keys.iter().chain(&acl.channels).find(|pattern| pattern.starts_with(['~', '&'])) {
            return Err(self.invalid("acl", format!("write the pattern {pattern:?} without its first character")));
        }
        if let Some(rule) = acl.commands.iter().find(|rule| !rule.starts_with(['+', '-'])) {
            return Err(self.invalid("acl.commands", format!("the rule {rule:?} starts with neither + nor -")));
        }
        let grants_more =
            acl.level == Some(AccessLevel::Owner) || acl.commands.iter().any(|rule| rule.starts_with('+'));
        if !is_local && grants_more {
            let message = "only the Cluster's namespace may have the level Owner, or allow further commands";
            return Err(self.invalid("acl", message.into()));
        }
        match acl.keys.iter().chain(&acl.channels).find(|pattern| !is_local && !pattern.starts_with(&prefix)) {
            Some(pattern) => {
                let message =
                    format!("the pattern {pattern:?} must start with {prefix:?}, as its Cluster is elsewhere");
                Err(self.invalid("acl", message))
            }
            None => Ok(()),
        }
    }
}
