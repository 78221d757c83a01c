//! The objects of an installation that the chart's templates do not hold: the CRDs and the operator's namespace.

use anyhow::Result;
use ashlar_manifests::Manifest;
use serde_json::{Value, json};

use crate::values::{Controller, Values};

pub fn crds() -> Result<Vec<Manifest>> {
    ashlar_planner::crds().iter().map(|crd| built_in(serde_json::to_value(crd)?)).collect()
}

pub(crate) fn controller_of(crd: &Manifest) -> Controller {
    Controller::of_group(crd.body["spec"]["group"].as_str().unwrap_or_default())
}

/// The CRDs of the controllers that are turned on. Another operator may own the others.
pub(crate) fn crds_for(values: &Values) -> Result<Vec<Manifest>> {
    Ok(crds()?.into_iter().filter(|crd| values.runs(controller_of(crd))).collect())
}

pub(crate) fn own_namespace(name: &str) -> Result<Manifest> {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    built_in(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}))
}

pub(crate) fn built_in(object: Value) -> Result<Manifest> {
    ashlar_manifests::from_value("built-in", object)
}

pub fn as_yaml(manifests: &[Manifest]) -> Result<String> {
    Ok(serde_saphyr::to_string_multiple(&Vec::from_iter(manifests.iter().map(|manifest| &manifest.body)))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printed_crds_read_back_as_they_were() {
        let crds = crds().unwrap();
        let read = ashlar_manifests::parse("crds", &as_yaml(&crds).unwrap()).unwrap();
        assert_eq!(read.len(), crds.len());
        // A whole number loses its point when read, as it does for kubectl.
        let text = |value: &Value| value.to_string().replace(".0,", ",").replace(".0}", "}");
        for (read, crd) in read.iter().zip(&crds) {
            assert!(text(&read.body) == text(&crd.body), "{read}");
        }
    }
}
