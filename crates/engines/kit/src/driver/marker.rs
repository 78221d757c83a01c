//! Whose a login or a database is. The record is in the engine, so it travels with replicas and backups.

use ashlar_protocol::declaration::{Declaration, Holder, Problem};
use serde::{Deserialize, Serialize};

/// What a driver stores with each login that it keeps. Stored markers must stay readable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Marker {
    #[serde(rename = "ashlar")]
    pub holder: Holder,
    /// The database that the login owns. A database has no marker of its own, since its owner could rewrite that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
    /// The number of the login's password. It tells the previous password from one that a restore has brought back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serial: Option<i64>,
    /// For an engine whose databases have no owner: a digest of the tables' names when the object was deleted. It tells
    /// the retained database from a later one of the same name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tables: Option<String>,
}

impl Marker {
    pub fn of(declaration: &Declaration) -> Self {
        let database = declaration.database.as_ref().map(|database| database.name.clone());
        Self { holder: declaration.holder.clone(), database, ..Default::default() }
    }

    /// None for any other text, such as an administrator's comment.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    pub fn text(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// Whether a declaration may have a name. `subject` is such as `the database "shop"`, and `holder` is from its marker.
pub fn check_claim(
    declaration: &Declaration,
    subject: &str,
    exists: bool,
    holder: Option<&Holder>,
) -> Result<(), Problem> {
    const RENAME: &str = "Delete this object, and create it with another name in its spec.";
    const ADOPT: &str = "Set `adopt: true` to take it over, or use another name.";
    let own = &declaration.holder;
    let conflict = |state: &str, remedy: &str| {
        Err(Problem::Conflict { message: format!("{subject} {state}"), remedy: remedy.into() })
    };
    match holder {
        Some(holder) if holder.is(own) => Ok(()),
        Some(holder) if !holder.shares_namespace(own) => conflict("belongs to another namespace", RENAME),
        Some(_) if declaration.may_adopt => Ok(()),
        Some(_) => conflict("was made for another object in this namespace", ADOPT),
        None if !exists || declaration.was_applied || (declaration.may_adopt && own.is_local) => Ok(()),
        None if own.is_local => conflict("exists already", ADOPT),
        None => conflict("exists already, and only the Cluster's own namespace can adopt it", RENAME),
    }
}

/// Fails if the login, whose marker is given, owns another database than the declared one. That would be left to
/// nobody.
pub fn check_reuse(
    declaration: &Declaration,
    marker: Option<&Marker>,
    exists: impl Fn(&String) -> bool,
) -> Result<(), Problem> {
    let declared = declaration.database.as_ref().map(|database| &database.name);
    match marker.and_then(|marker| marker.database.as_ref()).filter(|owned| Some(*owned) != declared && exists(owned)) {
        Some(owned) => Err(Problem::Conflict {
            message: format!("the login {:?} owns the retained database {owned:?}", declaration.login.name),
            remedy: "Use another name for the login, or drop that database.".into(),
        }),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holder(namespace: &str, name: &str, is_local: bool) -> Holder {
        Holder { kind: "Database".into(), namespace: namespace.into(), name: name.into(), is_local }
    }

    #[test]
    fn what_exists_is_taken_only_on_request_and_never_from_another_namespace() {
        let local = holder("db", "shop", true);
        let tenant = holder("web", "shop", false);
        // The object, the marker, and whether the object gets the name without and with `adopt`.
        for (own, marked, expected) in [
            (&local, None, [false, true]),
            (&tenant, None, [false, false]),
            (&local, Some(local.clone()), [true, true]),
            (&local, Some(holder("before-the-restore", "shop", true)), [true, true]),
            (&local, Some(holder("db", "earlier", true)), [false, true]),
            (&local, Some(tenant.clone()), [false, false]),
            (&tenant, Some(local.clone()), [false, false]),
            (&tenant, Some(holder("web", "earlier", false)), [false, true]),
            (&tenant, Some(holder("other", "shop", false)), [false, false]),
        ] {
            let may = |may_adopt| {
                let declaration = Declaration { holder: own.clone(), may_adopt, ..Default::default() };
                check_claim(&declaration, "it", true, marked.as_ref()).is_ok()
            };
            assert_eq!([false, true].map(may), expected, "{own:?} {marked:?}");
        }
    }

    #[test]
    fn the_stored_form_is_read() {
        let text = r#"{"ashlar":{"kind":"Database","namespace":"db","name":"shop","isLocal":true},"database":"shop"}"#;
        let marker = Marker { holder: holder("db", "shop", true), database: Some("shop".into()), ..Default::default() };
        assert_eq!((Marker::parse(text), marker.text()), (Some(marker), text.into()));
        assert_eq!(["", "{}", "the shop's owner"].map(Marker::parse), [None, None, None]);
    }
}
