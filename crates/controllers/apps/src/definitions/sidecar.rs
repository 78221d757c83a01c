//! Checking a SidecarDefinition, and which ComponentDefinitions it concerns.

use ashlar_api::{SidecarDefinition, SidecarDefinitionSpec, SidecarDefinitionStatus};
use ashlar_kinds::Kind;
use ashlar_runtime::Context;
use ashlar_shared::{index, versions::Pattern};

use super::{Invalid, distinct, require, status};

pub fn is_owner(spec: &SidecarDefinitionSpec, definition: &str) -> bool {
    Pattern::new(&spec.owner).matches_without_prefix(definition)
}

pub fn selects(spec: &SidecarDefinitionSpec, definition: &str) -> bool {
    spec.selectors.iter().any(|selector| Pattern::new(selector).matches_without_prefix(definition))
}

pub fn plan(ctx: &mut Context, definition: &SidecarDefinition) {
    let spec = &definition.spec;
    let all = Vec::from_iter(ctx.names(Kind::ComponentDefinition, &index::cluster_wide()).map(|key| key.name.as_str()));
    let those = |test: &dyn Fn(&str) -> bool| Vec::from_iter(all.iter().copied().filter(|it| test(it))).join(",");
    let both = those(&|name| is_owner(spec, name) && selects(spec, name));
    let verdict = check(spec).and(require(both.is_empty(), || format!("{both} is both owner and selected")));
    let owners = those(&|name| is_owner(spec, name));
    let selectors = those(&|name| selects(spec, name));
    let idle = [("owner", &owners), ("selectors", &selectors)].into_iter().find(|(_, matched)| matched.is_empty());
    let remark = idle.map(|(field, _)| format!("no ComponentDefinition has the name in {field}, or matches it"));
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
