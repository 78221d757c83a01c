//! Adjusts an installation's values to the KubeBlocks add-ons that the cluster already has.

use anyhow::Result;
use ashlar_client::apply::Applier;
use ashlar_client::screen::Screen;

use crate::existing;
use crate::values::{Controller, Values};

/// Turns off each built-in engine that would overwrite an object of an add-on.
pub async fn disable_replaced_engines(applier: &mut Applier, values: &mut Values, screen: &Screen) -> Result<()> {
    for (engine, object) in existing::add_ons(applier).await? {
        if values.engines.contains(&engine) {
            screen.notice(&format!("the built-in {engine} is left out, because {object} is an add-on's"));
            values.engines.retain(|other| *other != engine);
        }
    }
    Ok(())
}

/// If the values leave `addOnRoles` unset, turns it on only when an installed add-on needs RBAC rules for its pods.
pub async fn detect_add_on_roles(client: &kube::Client, values: &mut Values, screen: &Screen) -> Result<()> {
    if values.add_on_roles.is_none()
        && values.runs(Controller::Clusters)
        && let Some(name) = existing::add_on_with_roles(client).await?
    {
        screen.notice(&format!("addOnRoles is turned on, because the ComponentDefinition {name} has policyRules"));
        values.add_on_roles = Some(true);
    }
    Ok(())
}
