//! The objects of an installation that the chart's templates do not hold: the CRDs and the operator's namespace.

use anyhow::Result;
use ashlar_api::topology::{self, server};
use ashlar_manifests::Manifest;
use serde_json::{Value, json};

use crate::values::{Controller, Values};

/// Whether to include the CRD of RabbitmqCluster. Applying it would take it from RabbitMQ's cluster operator, if that is
/// installed.
#[derive(Clone, Copy, PartialEq)]
pub enum BrokerCrd {
    Included,
    LeftOut,
}

pub fn crds(broker: BrokerCrd) -> Result<Vec<Manifest>> {
    let mut crds = ashlar_planner::crds();
    crds.retain(|crd| broker == BrokerCrd::Included || crd.metadata.name.as_deref() != Some(server::CRD));
    crds.iter().map(|crd| built_in(serde_json::to_value(crd)?)).collect()
}

pub(crate) fn controller_of(crd: &Manifest) -> Controller {
    let is_topology = crd.body["spec"]["group"] == topology::GROUP && crd.name != server::CRD;
    if is_topology { Controller::Topology } else { Controller::Clusters }
}

/// The CRDs of the controllers that are turned on. Another operator may own the others.
pub(crate) fn crds_for(values: &Values, broker: BrokerCrd) -> Result<Vec<Manifest>> {
    Ok(crds(broker)?.into_iter().filter(|crd| values.runs(controller_of(crd))).collect())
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
    fn the_crd_of_brokers_comes_with_clusters_and_only_when_asked_for() {
        for (controllers, broker, is_expected) in [
            ("clusters", BrokerCrd::Included, true),
            ("clusters", BrokerCrd::LeftOut, false),
            ("topology", BrokerCrd::Included, false),
        ] {
            let values = Values::new(&[("controllers".into(), json!([controllers]))].into_iter().collect()).unwrap();
            let crds = crds_for(&values, broker).unwrap();
            assert_eq!(crds.iter().any(|crd| crd.name == server::CRD), is_expected, "{controllers}");
        }
    }

    #[test]
    fn printed_crds_read_back_as_they_were() {
        let crds = crds(BrokerCrd::Included).unwrap();
        let read = ashlar_manifests::parse("crds", &as_yaml(&crds).unwrap()).unwrap();
        assert_eq!(read.len(), crds.len());
        // A whole number loses its point when read, as it does for kubectl.
        let text = |value: &Value| value.to_string().replace(".0,", ",").replace(".0}", "}");
        for (read, crd) in read.iter().zip(&crds) {
            assert!(text(&read.body) == text(&crd.body), "{read}");
        }
    }
}
