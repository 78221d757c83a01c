//! Locks and drops accounts, and recognises the database that a deleted object has left.

use anyhow::Result;
use ashlar_engine_kit::driver::{Marker, Step};
use ashlar_protocol::declaration::{Declaration, Intent};
use sha2::{Digest, Sha256};

use super::{
    catalog::Catalog,
    privileges::{Privileges, difference},
};
use crate::driver::{
    MySql,
    session::{identifier, literal},
};

impl MySql {
    async fn digest_of_tables(&self, schema: &str) -> Result<String> {
        let query = format!(
            "SELECT table_name AS name FROM information_schema.tables WHERE table_schema = {}",
            literal(schema)
        );
        let mut names = Vec::from_iter(self.declarations.rows(&query).await?.iter().map(|row| row["name"].to_owned()));
        names.sort();
        Ok(hex::encode(&Sha256::digest(names.join("\0"))[..8]))
    }

    /// Whether the declared database was retained, and has other tables now. It may then be another of the same name.
    pub(super) async fn is_replaced(&self, catalog: &Catalog, declaration: &Declaration) -> Result<bool> {
        let name =
            declaration.database.as_ref().map(|database| &database.name).filter(|name| catalog.schemas.contains(*name));
        let recorded = name.and_then(|name| catalog.markers.get(&catalog.claims.get(name)?.0)?.tables.as_ref());
        let Some((name, recorded)) = name.zip(recorded) else { return Ok(false) };
        Ok(self.digest_of_tables(name).await? != *recorded)
    }

    /// Locks an account that has the object's marker under another name. `RENAME USER` leaves it the Secret's password.
    pub(super) async fn lock_renamed(&self, catalog: &Catalog, declaration: &Declaration) -> Result<Option<Step>> {
        let renamed = catalog.accounts.iter().find(|(name, account)| {
            account.copy.as_ref().is_some_and(|copy| copy.holder.is(&declaration.holder))
                && !catalog.markers.contains_key(*name)
                && **name != declaration.login.name
                && &account.row["is_locked"] == "0"
        });
        let Some((name, _)) = renamed else { return Ok(None) };
        self.write(&format!("ALTER USER {} ACCOUNT LOCK", literal(name))).await?;
        Ok(Some(Step::Changed(format!("locked the renamed account {name}"))))
    }

    /// MySQL keeps the grants on a schema that is dropped, and they would open the next schema of that name. A login
    /// that is to have them gets them again from its own declaration.
    pub(super) async fn revoke_from_others(
        &self,
        catalog: &Catalog,
        declaration: &Declaration,
        schema: &str,
    ) -> Result<()> {
        let none = Privileges::new();
        let others = catalog
            .accounts
            .iter()
            .filter(|(name, _)| catalog.markers.contains_key(*name) && **name != declaration.login.name);
        for (name, account) in others {
            let held = difference(&account.privileges, &none)
                .filter(|(target, _)| target.schema_name().as_deref() == Some(schema));
            let held = Vec::from_iter(held);
            for (target, list) in &held {
                self.write(&format!("REVOKE IF EXISTS {list} ON {target} FROM {}", literal(name))).await?;
            }
            if !held.is_empty() {
                self.disconnect(|login| login == name).await?;
            }
        }
        Ok(())
    }

    /// Locks or drops what a deleted object has declared. Only what has that object's marker is touched.
    pub(super) async fn remove(&self, catalog: &Catalog, declaration: &Declaration) -> Result<Step> {
        let name = &declaration.login.name;
        let user = literal(name);
        let Some(marker) = catalog.marker_for(declaration).filter(|marker| marker.holder.is(&declaration.holder))
        else {
            return Ok(Step::Done(None));
        };
        self.write(&format!("ALTER USER {user} ACCOUNT LOCK")).await?;
        self.disconnect(|login| login == name).await?;
        self.declared_passwords.with(|known| known.remove(name));
        if declaration.intent != Intent::Drop {
            if let Some(database) = marker.database.as_ref().filter(|_| marker.tables.is_none()) {
                let marker = Marker { tables: Some(self.digest_of_tables(database).await?), ..marker.clone() };
                self.store_marker(name, &marker).await?;
            }
            return Ok(Step::Done(None));
        }
        if let Some(database) =
            declaration.database.as_ref().filter(|own| catalog.belongs_to(&own.name, &declaration.holder))
        {
            self.write(&format!("DROP DATABASE {}", identifier(&database.name))).await?;
            self.revoke_from_others(catalog, declaration, &database.name).await?;
        }
        // A view, routine, trigger or event stops working when its definer is dropped.
        let definer = literal(&format!("{name}@%"));
        let defined = ["views", "routines", "triggers", "events"]
            .map(|table| format!("SELECT 1 FROM information_schema.{table} WHERE CAST(definer AS BINARY) = {definer}"));
        if self.declarations.rows(&defined.join(" UNION ")).await?.is_empty() {
            self.write(&format!("DROP USER {user}")).await?;
            self.remove_marker(name).await?;
        } else {
            self.store_marker(name, &Marker { holder: marker.holder.clone(), ..Default::default() }).await?;
            tracing::warn!("the account {name} stays, locked: it is the definer of a view, routine, trigger or event");
        }
        Ok(Step::Done(None))
    }
}
