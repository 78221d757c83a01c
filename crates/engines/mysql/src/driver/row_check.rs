//! The stored result of the last comparison of a replica's rows with the primary's. GTIDs do not show such differences.

use std::{fs, path::PathBuf};

use anyhow::Result;
use ashlar_engine_kit::driver::write_durably;
use serde::{Deserialize, Serialize};

use super::MySql;

/// The file is in the binlog folder, which is discarded with the data.
const FILE: &str = "ashlar-rows-v1.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RowCheck {
    Same,
    /// The replica must be cloned again.
    Differs,
    /// The replica may have the only rows of these tables, if the primary is a clone that was promoted without them.
    #[serde(rename = "hasMore")]
    HasExtraRows(Vec<String>),
}

impl MySql {
    fn row_check_file(&self) -> PathBuf {
        self.logs.join(FILE)
    }

    /// None for data that has not been compared.
    pub fn row_check(&self) -> Option<RowCheck> {
        serde_json::from_slice(&fs::read(self.row_check_file()).ok()?).ok()
    }

    pub fn set_row_check(&self, row_check: &RowCheck) -> Result<()> {
        if self.row_check().as_ref() != Some(row_check) {
            write_durably(&self.row_check_file(), &serde_json::to_vec(row_check)?)?;
        }
        Ok(())
    }
}
