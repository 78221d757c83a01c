//! Validation of a SidecarDefinition, and matching it against ComponentDefinitions.

use ashlar_api::{SidecarDefinition, SidecarDefinitionSpec, SidecarDefinitionStatus};
use ashlar_kinds::Kind;
use ashlar_runtime::Context;
use ashlar_shared::{index, versions::Pattern};

use super::{Invalid, distinct, require, status};

/// Whether a component of this ComponentDefinition brings the sidecar into its Cluster.
pub fn is_owner(spec: &SidecarDefinitionSpec, definition: &str) -> bool {
    Pattern::new(&spec.owner).matches_without_prefix(definition)
}

/// Whether the pods of this ComponentDefinition run the sidecar.
pub fn selects(spec: &SidecarDefinitionSpec, definition: &str) -> bool {
    spec.selectors.iter().any(|selector| Pattern::new(selector).matches_without_prefix(definition))
}

pub fn reconcile(ctx: &mut Context, definition: &SidecarDefinition) {
    let spec = &definition.spec;
    let all = Vec::from_iter(ctx.names(Kind::ComponentDefinition, &index::cluster_wide()).map(|key| key.name.as_str()));
    let matching =
        |test: &dyn Fn(&str) -> bool| Vec::from_iter(all.iter().copied().filter(|name| test(name))).join(",");
    let both = matching(&|name| is_owner(spec, name) && selects(spec, name));
    let verdict = check(spec).and(require(both.is_empty(), || format!("{both} is both owner and selected")));
    let owners = matching(&|name| is_owner(spec, name));
    let selectors = matching(&|name| selects(spec, name));
    let unmatched = [("owner", &owners), ("selectors", &selectors)].into_iter().find(|(_, matched)| matched.is_empty());
    let remark = unmatched.map(|(field, _)| format!("no ComponentDefinition has the name in {field}, or matches it"));
    let new =
        SidecarDefinitionStatus { common: status(definition, verdict, remark.unwrap_or_default()), owners, selectors };
    ctx.report(definition, definition.status.as_ref(), &new, Vec::new());
}

fn check(spec: &SidecarDefinitionSpec) -> Result<(), Invalid> {
    require(!spec.containers.is_empty(), || "it has no container".into())?;
    for container in &spec.containers {
        require(container.image.is_some(), || format!("container {} has no image", container.name))?;
    }
    distinct("containers", spec.containers.iter().map(|container| &container.name))?;
    distinct("vars", spec.vars.iter().map(|var| &var.name))?;
    distinct("configs and scripts", spec.configs.iter().chain(&spec.scripts).map(|template| &template.name))
}
