//! What a user chooses for an installation.

use std::time::Duration;

use anyhow::{Result, ensure};
use ashlar_manifests::Manifest;

use crate::chart;
use crate::objects::{BrokerCrd, crds_for, own_namespace};
use crate::values::{Overrides, Values};

#[derive(Clone)]
pub struct Settings {
    /// Where the operator runs.
    pub namespace: String,
    /// Takes the place of the image in the values.
    pub image: Option<String>,
    /// `None` keeps the values of the last installation.
    pub overrides: Option<Overrides>,
    /// How long to wait for the operator to start.
    pub timeout: Duration,
}

impl Settings {
    /// The chart's defaults with `overrides` and the image. Fails if neither gives an image.
    pub(crate) fn values(&self, overrides: &Overrides) -> Result<Values> {
        let mut values = Values::new(overrides)?;
        values.image = self.image.clone().unwrap_or(values.image);
        ensure!(!values.image.is_empty(), "give --image, the name under which your nodes pull Ashlar's image");
        Ok(values)
    }

    /// Finds mistakes without reading a cluster.
    pub fn validate(&self) -> Result<()> {
        self.values(&self.overrides.clone().unwrap_or_default()).map(drop)
    }

    /// Everything that an installation applies to an empty cluster.
    pub fn render(&self, broker: BrokerCrd) -> Result<Vec<Manifest>> {
        let values = self.values(&self.overrides.clone().unwrap_or_default())?;
        let namespace = &self.namespace;
        Ok([vec![own_namespace(namespace)?], crds_for(&values, broker)?, chart::render(&values, namespace)?].concat())
    }
}
