//! The table that says whose each login and database is.
//!
//! An account has a copy of its marker as an attribute, but MySQL lets any account rewrite its own attributes. So the
//! copy only shows that the account is the one that was marked, and holds the serial of its password.

use std::collections::BTreeMap;

use anyhow::Result;
use ashlar_engine_kit::driver::Marker;
use serde_json::json;

use crate::driver::{
    MySql,
    session::{NO_SUCH_TABLE, Session, error_code, literal},
};

const TABLE: &str = "mysql.ashlar_logins";

/// By the login's name.
pub async fn read(session: &Session) -> Result<BTreeMap<String, Marker>> {
    let rows = match session.rows(&format!("SELECT name AS name, marker AS marker FROM {TABLE}")).await {
        Err(error) if error_code(&error) == Some(NO_SUCH_TABLE) => Vec::new(),
        rows => rows?,
    };
    Ok(rows.iter().filter_map(|row| Some((row["name"].into(), Marker::parse(&row["marker"])?))).collect())
}

/// The clause that stores an account's copy. It is one string, because `ATTRIBUTE` would merge objects.
pub fn attribute(marker: &Marker, serial: Option<i64>) -> String {
    let copy = Marker { holder: marker.holder.clone(), serial, ..Default::default() };
    format!("ATTRIBUTE {}", literal(&json!({"ashlar": copy.text()}).to_string()))
}

impl MySql {
    pub(super) async fn store_marker(&self, login: &str, marker: &Marker) -> Result<()> {
        let replace = format!("REPLACE INTO {TABLE} VALUES ({}, {})", literal(login), literal(&marker.text()));
        match self.write(&replace).await {
            Err(error) if error_code(&error) == Some(NO_SUCH_TABLE) => {
                let columns = "name VARBINARY(255) PRIMARY KEY, marker BLOB NOT NULL";
                self.write(&format!("CREATE TABLE {TABLE} ({columns}) ENGINE = InnoDB")).await?;
                self.write(&replace).await
            }
            result => result,
        }
    }

    pub(super) async fn remove_marker(&self, login: &str) -> Result<()> {
        self.write(&format!("DELETE FROM {TABLE} WHERE name = {}", literal(login))).await
    }
}
