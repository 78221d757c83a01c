//! What a member remembers of the last comparison of its rows with a primary's. Transaction ids do not tell.

use std::{fs, path::PathBuf};

use anyhow::Result;
use ashlar_engine_kit::driver::write_durably;
use serde::{Deserialize, Serialize};

use super::MySql;

/// It lies with the logs, which are discarded with the data.
const FILE: &str = "ashlar-rows-v1.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Same,
    /// It is to be copied again.
    Differs,
    /// It may have the only rows of these tables, if the primary is a clone that was promoted without them.
    HasMore(Vec<String>),
}

impl MySql {
    fn verdict_file(&self) -> PathBuf {
        self.logs.join(FILE)
    }

    /// None for data that has not been compared.
    pub fn verdict(&self) -> Option<Verdict> {
        serde_json::from_slice(&fs::read(self.verdict_file()).ok()?).ok()
    }

    pub fn set_verdict(&self, verdict: &Verdict) -> Result<()> {
        if self.verdict().as_ref() != Some(verdict) {
            write_durably(&self.verdict_file(), &serde_json::to_vec(verdict)?)?;
        }
        Ok(())
    }
}
