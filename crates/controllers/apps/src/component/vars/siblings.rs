//! Selects the Components that a var reads, and combines their values.

use ashlar_api::{
    Cluster, Component, ComponentDefinition, ComponentDefinitionSpec, MultipleOption, MultipleStrategy, Reason,
    Referent, Wait, keys::label, names,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{index, versions::Pattern};

use super::{Resolution, ResolvedComponent, Unresolved, Value};

/// The spec of the Component's definition.
pub fn defined<'a>(ctx: &Context<'a>, component: &Component) -> Result<&'a ComponentDefinitionSpec, Wait> {
    Ok(&ctx.require::<ComponentDefinition>("", &component.spec.comp_def)?.spec)
}

/// Reads each Component that `referent` selects. Returns the vars that result.
pub fn read(
    ctx: &Context,
    resolved: &ResolvedComponent,
    name: &str,
    referent: &Referent,
    read_one: impl Fn(&Component) -> Resolution,
) -> Result<Vec<(String, Value)>, Wait> {
    let components = select(ctx, resolved, referent)?;
    let mut values = Vec::new();
    for component in &components {
        if let Some(value) = tolerate(read_one(component), referent.optional)? {
            values.push((component.label(label::COMPONENT), value));
        }
    }
    match &referent.multiple_cluster_object_option {
        Some(option) if components.len() > 1 && !values.is_empty() => combine(name, option, values)
            .ok_or_else(|| resolved.invalid("credentials cannot be combined into one value")),
        _ => Ok(values.into_iter().map(|(_, value)| (name.to_owned(), value)).collect()),
    }
}

/// Turns a tolerated miss into None, and any other miss into a wait.
pub fn tolerate(found: Resolution, is_optional: bool) -> Result<Option<Value>, Wait> {
    match found {
        Ok(value) => Ok(Some(value)),
        Err(Unresolved::Tolerated) => Ok(None),
        Err(Unresolved::Object(_)) if is_optional => Ok(None),
        Err(Unresolved::Object(wait) | Unresolved::Blocked(wait)) => Err(wait),
    }
}

fn select<'a>(
    ctx: &Context<'a>,
    resolved: &ResolvedComponent<'a>,
    referent: &Referent,
) -> Result<Vec<&'a Component>, Wait> {
    let pattern = Pattern::new(&referent.comp_def);
    let option = referent.multiple_cluster_object_option.as_ref();
    if referent.comp_def.is_empty() || (option.is_none() && pattern.matches(resolved.definition.name())) {
        return Ok(vec![resolved.object]);
    }
    let mut found =
        ctx.list_specs::<Component>(index::cluster(resolved.namespace(), resolved.object.label(label::INSTANCE)));
    // A Component that was deleted by accident still counts: it is about to be recreated, and its pods keep running.
    let is_retired =
        |component: &Component| component.is_terminating() && !ashlar_shared::deletion::leaves_orphans(ctx, component);
    found.retain(|component| pattern.matches(&component.spec.comp_def) && !is_retired(component));

    let expected = resolved.cluster.map_or(0, |cluster| expected(cluster, &pattern));
    let is_all_required = option.is_some_and(|option| option.require_all_component_objects);
    if found.len() < expected && is_all_required {
        let message = format!("it needs all {expected} Components of {}, and {} exist", referent.comp_def, found.len());
        return Err(resolved.object.key().wait(Reason::Predecessor, message));
    }
    // Waiting here keeps pods from being recreated with other vars while a sibling is briefly missing.
    if found.len() < expected
        && resolved.set.is_some()
        && resolved.cluster.is_some_and(|cluster| has_been_created(cluster, &pattern))
    {
        return Err(resolved.object.key().wait(Reason::Reconciling, "a Component that it reads is being created"));
    }
    match (found.len(), option) {
        (0, _) if !referent.optional => {
            let statuses =
                resolved.cluster.iter().flat_map(|cluster| &cluster.status).flat_map(|status| &status.components);
            if let Some((name, _)) = statuses.into_iter().find(|(_, component)| pattern.matches(&component.comp_def)) {
                let name = names::join(resolved.object.label(label::INSTANCE), name);
                return Err(Key::new(Kind::Component, resolved.namespace(), &name)
                    .wait(Reason::Predecessor, "it has not been created yet"));
            }
            let message = format!("no Component of the Cluster has the definition {}", referent.comp_def);
            Err(resolved
                .object
                .key()
                .wait(Reason::MissingObject, message)
                .with_remedy("Add such a component to the Cluster."))
        }
        (2.., None) => Err(resolved.invalid(format!(
            "{} matches several Components, and needs multipleClusterObjectOption",
            referent.comp_def
        ))),
        _ => Ok(found),
    }
}

/// How many Components the Cluster should have of the definitions that match.
fn expected(cluster: &Cluster, pattern: &Pattern) -> usize {
    let Some(status) = &cluster.status else { return 0 };
    let statuses = status.components.values().filter(|component| pattern.matches(&component.comp_def)).count();
    let matches =
        |name: &String| status.shardings.get(name).is_some_and(|sharding| pattern.matches(&sharding.common.comp_def));
    let shardings = cluster.spec.shardings.iter().filter(|sharding| matches(&sharding.name));
    statuses + shardings.map(|sharding| usize::try_from(sharding.shards).unwrap_or_default()).sum::<usize>()
}

/// Whether every matching component has been created before, and so does not wait for the topology's order.
fn has_been_created(cluster: &Cluster, pattern: &Pattern) -> bool {
    let statuses = cluster.status.iter().flat_map(|status| {
        status.components.values().chain(status.shardings.values().map(|sharding| &sharding.common))
    });
    statuses.filter(|component| pattern.matches(&component.comp_def)).all(|component| component.phase.is_some())
}

fn combine(name: &str, option: &MultipleOption, values: Vec<(&str, Value)>) -> Option<Vec<(String, Value)>> {
    let empty = (name.to_owned(), Value::Text(String::new()));
    if option.strategy == MultipleStrategy::Individual {
        let each = values
            .into_iter()
            .map(|(short, value)| (format!("{name}_{}", short.to_uppercase().replace('-', "_")), value));
        return Some(each.chain([empty]).collect());
    }
    let combined = option.combined_option.clone().unwrap_or_default();
    let format = combined.flatten_format.unwrap_or_default();
    let between = format.delimiter.unwrap_or(",".into());
    let within = format.key_value_delimiter.unwrap_or(":".into());
    let pair = |(short, value): (&str, Value)| match value {
        Value::Text(text) => Some(format!("{short}{within}{text}")),
        _ => None,
    };
    let joined = Value::Text(values.into_iter().map(pair).collect::<Option<Vec<_>>>()?.join(&between));
    Some(match combined.new_var_suffix.as_str() {
        "" => vec![(name.into(), joined)],
        suffix => vec![empty, (format!("{name}_{suffix}"), joined)],
    })
}
