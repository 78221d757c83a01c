//! What is installed: the CRDs, the operator with its permissions, and the built-in engines.

pub mod chart;
mod commands;
mod engines;
pub mod images;
mod installation;
mod survey;
mod values;

use anyhow::{Context, Result};
use ashlar_model::OPERATOR_NAMESPACE;
use serde_json::{Value, json};

pub use self::commands::{Choices, Destination, Options, install, uninstall};
pub use self::engines::{definitions, leave_out_namesakes};
pub use self::installation::{Installation, Purpose};
pub use self::survey::GENERATOR;
use self::values::{Controller, Values};
use crate::apply::Applier;
use crate::manifest::{self, Manifest};
use crate::screen::Screen;

pub fn crds() -> Result<Vec<Manifest>> {
    ashlar_api::crds().iter().map(|crd| built_in(serde_json::to_value(crd)?)).collect()
}

fn controller_of(crd: &Manifest) -> Controller {
    Controller::of_group(crd.body["spec"]["group"].as_str().unwrap_or_default())
}

/// The kinds of a controller that is off may be another operator's.
fn crds_for(values: &Values) -> Result<Vec<Manifest>> {
    Ok(crds()?.into_iter().filter(|crd| values.runs(controller_of(crd))).collect())
}

fn own_namespace(name: &str) -> Result<Manifest> {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    built_in(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}))
}

fn built_in(object: Value) -> Result<Manifest> {
    let mut manifests = Vec::new();
    manifest::collect("built-in", &Default::default(), object, &mut manifests)?;
    manifests.pop().context("a built-in list is empty")
}

pub fn as_yaml(manifests: &[Manifest]) -> Result<String> {
    Ok(serde_saphyr::to_string_multiple(&Vec::from_iter(manifests.iter().map(|manifest| &manifest.body)))?)
}

/// Turns off each built-in engine that would overwrite an object of an add-on.
async fn yield_to_add_ons(applier: &mut Applier, values: &mut Values, screen: &Screen) -> Result<()> {
    for (engine, object) in survey::add_ons(applier).await? {
        if values.engines.contains(&engine) {
            screen.notice(&format!("the built-in {engine} is left out, because {object} is an add-on's"));
            values.engines.retain(|other| *other != engine);
        }
    }
    Ok(())
}

/// Unless the values say, the operator may escalate only while an add-on is installed that could need it.
async fn fit_add_on_roles(client: &kube::Client, values: &mut Values, screen: &Screen) -> Result<()> {
    if values.add_on_roles.is_none()
        && values.runs(Controller::Clusters)
        && let Some(name) = survey::add_on_with_roles(client).await?
    {
        screen.notice(&format!("addOnRoles is turned on, because the ComponentDefinition {name} has policyRules"));
        values.add_on_roles = Some(true);
    }
    Ok(())
}

/// All that `ashlar up` installs. Without an image there is no operator, as for a sandbox without nodes.
#[cfg(target_os = "linux")]
pub async fn for_sandbox(
    client: &kube::Client,
    image: Option<String>,
    coming: &[Manifest],
    screen: &Screen,
) -> Result<Vec<Manifest>> {
    let mut values = Values::new(&Default::default())?;
    values.image = image.unwrap_or_default();
    values.replicas = 1;
    yield_to_add_ons(&mut Applier::new(client.clone()), &mut values, screen).await?;
    values.add_on_roles = coming.iter().any(|it| it.body["spec"]["policyRules"][0].is_object()).then_some(true);
    fit_add_on_roles(client, &mut values, screen).await?;
    let mut manifests = chart::render(&values, OPERATOR_NAMESPACE)?;
    manifests.retain(|manifest| manifest.kind.kind != "Deployment" || !values.image.is_empty());
    let crds = survey::outdated_crds(client).await?.into_iter().map(|crd| built_in(serde_json::to_value(crd)?));
    Ok([vec![own_namespace(OPERATOR_NAMESPACE)?], crds.collect::<Result<_>>()?, manifests].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printed_crds_read_back_as_they_were() {
        let crds = crds().unwrap();
        let read = manifest::parse("crds", &as_yaml(&crds).unwrap()).unwrap();
        assert_eq!(read.len(), crds.len());
        // A whole number loses its point when read, as it does for kubectl.
        let text = |value: &Value| value.to_string().replace(".0,", ",").replace(".0}", "}");
        for (read, crd) in read.iter().zip(&crds) {
            assert!(text(&read.body) == text(&crd.body), "{read}");
        }
    }
}
