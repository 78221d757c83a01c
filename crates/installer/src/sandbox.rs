//! The installation that `ashlar up` applies to the local sandbox.

use anyhow::Result;
use ashlar_client::apply::Applier;
use ashlar_client::screen::Screen;
use ashlar_manifests::Manifest;
use ashlar_model::OPERATOR_NAMESPACE;

use crate::add_ons::{detect_add_on_roles, disable_replaced_engines};
use crate::objects::{built_in, own_namespace};
use crate::values::Values;
use crate::{chart, existing};

/// Everything that `ashlar up` installs. Without an image there is no operator, as in a sandbox without nodes.
/// `user_manifests` are those that will be applied afterwards, which may hold add-ons.
pub async fn for_sandbox(
    client: &kube::Client,
    image: Option<String>,
    user_manifests: &[Manifest],
    screen: &Screen,
) -> Result<Vec<Manifest>> {
    let mut values = Values::new(&Default::default())?;
    values.image = image.unwrap_or_default();
    values.replicas = 1;
    disable_replaced_engines(&mut Applier::new(client.clone()), &mut values, screen).await?;
    values.add_on_roles =
        user_manifests.iter().any(|manifest| manifest.body["spec"]["policyRules"][0].is_object()).then_some(true);
    detect_add_on_roles(client, &mut values, screen).await?;
    let mut manifests = chart::render(&values, OPERATOR_NAMESPACE)?;
    manifests.retain(|manifest| manifest.kind.kind != "Deployment" || !values.image.is_empty());
    let crds = existing::outdated_crds(client).await?.into_iter().map(|crd| built_in(serde_json::to_value(crd)?));
    Ok([vec![own_namespace(OPERATOR_NAMESPACE)?], crds.collect::<Result<_>>()?, manifests].concat())
}
