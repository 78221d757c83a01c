//! Which Components a var reads, and how their values are put together.

use ashlar_api::{
    Cluster, Component, ComponentDefinition, ComponentDefinitionSpec, MultipleOption, MultipleStrategy, Reason,
    Referent, Wait, keys::label, names,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{index, versions::Pattern};

use super::{Found, Miss, Subject, Value};

pub fn defined<'a>(ctx: &Context<'a>, component: &Component) -> Result<&'a ComponentDefinitionSpec, Wait> {
    Ok(&ctx.require::<ComponentDefinition>("", &component.spec.comp_def)?.spec)
}

/// Reads each Component that `referent` selects. Returns the vars that result.
pub fn read(
    ctx: &Context,
    subject: &Subject,
    name: &str,
    referent: &Referent,
    read_one: impl Fn(&Component) -> Found,
) -> Result<Vec<(String, Value)>, Wait> {
    let components = select(ctx, subject, referent)?;
    let mut values = Vec::new();
    for component in &components {
        if let Some(value) = settle(read_one(component), referent.optional)? {
            values.push((component.label(label::COMPONENT), value));
        }
    }
    match &referent.multiple_cluster_object_option {
        Some(option) if components.len() > 1 && !values.is_empty() => combine(name, option, values)
            .ok_or_else(|| subject.invalid("credentials cannot be combined into one value")),
        _ => Ok(values.into_iter().map(|(_, value)| (name.to_owned(), value)).collect()),
    }
}

pub fn settle(found: Found, is_optional: bool) -> Result<Option<Value>, Wait> {
    match found {
        Ok(value) => Ok(Some(value)),
        Err(Miss::Tolerated) => Ok(None),
        Err(Miss::Object(_)) if is_optional => Ok(None),
        Err(Miss::Object(wait) | Miss::Blocked(wait)) => Err(wait),
    }
}

fn select<'a>(ctx: &Context<'a>, subject: &Subject<'a>, referent: &Referent) -> Result<Vec<&'a Component>, Wait> {
    let pattern = Pattern::new(&referent.comp_def);
    let option = referent.multiple_cluster_object_option.as_ref();
    if referent.comp_def.is_empty() || (option.is_none() && pattern.matches(subject.definition.name())) {
        return Ok(vec![subject.object]);
    }
    let mut found =
        ctx.list_specs::<Component>(index::cluster(subject.namespace(), subject.object.label(label::INSTANCE)));
    // One that is deleted by accident is about to come back, and its pods run on meanwhile.
    let is_retired = |it: &Component| it.is_terminating() && !ashlar_shared::deletion::leaves_orphans(ctx, it);
    found.retain(|component| pattern.matches(&component.spec.comp_def) && !is_retired(component));

    let expected = subject.cluster.map_or(0, |cluster| expected(cluster, &pattern));
    let is_all_required = option.is_some_and(|option| option.require_all_component_objects);
    if found.len() < expected && is_all_required {
        let message = format!("it needs all {expected} Components of {}, and {} exist", referent.comp_def, found.len());
        return Err(subject.object.key().wait(Reason::Predecessor, message));
    }
    // Pods that were made with a sibling's vars are not recreated for the moment in which that sibling is missing.
    if found.len() < expected
        && subject.set.is_some()
        && subject.cluster.is_some_and(|it| has_been_created(it, &pattern))
    {
        return Err(subject.object.key().wait(Reason::Reconciling, "a Component that it reads is being created"));
    }
    match (found.len(), option) {
        (0, _) if !referent.optional => {
            let members = subject.cluster.iter().flat_map(|it| &it.status).flat_map(|status| &status.components);
            if let Some((name, _)) = members.into_iter().find(|(_, member)| pattern.matches(&member.comp_def)) {
                let name = names::join(subject.object.label(label::INSTANCE), name);
                return Err(Key::new(Kind::Component, subject.namespace(), &name)
                    .wait(Reason::Predecessor, "it has not been created yet"));
            }
            let message = format!("no Component of the Cluster has the definition {}", referent.comp_def);
            Err(subject
                .object
                .key()
                .wait(Reason::MissingObject, message)
                .with_remedy("Add such a member to the Cluster."))
        }
        (2.., None) => Err(subject.invalid(format!(
            "{} matches several Components, and needs multipleClusterObjectOption",
            referent.comp_def
        ))),
        _ => Ok(found),
    }
}

/// How many Components the Cluster should have of the definitions that match.
fn expected(cluster: &Cluster, pattern: &Pattern) -> usize {
    let Some(status) = &cluster.status else { return 0 };
    let members = status.components.values().filter(|member| pattern.matches(&member.comp_def)).count();
    let matches = |name: &String| status.shardings.get(name).is_some_and(|it| pattern.matches(&it.common.comp_def));
    let shardings = cluster.spec.shardings.iter().filter(|sharding| matches(&sharding.name));
    members + shardings.map(|sharding| usize::try_from(sharding.shards).unwrap_or_default()).sum::<usize>()
}

/// Whether the members that match are past their turn in the topology's order.
fn has_been_created(cluster: &Cluster, pattern: &Pattern) -> bool {
    let members =
        cluster.status.iter().flat_map(|it| it.components.values().chain(it.shardings.values().map(|it| &it.common)));
    members.filter(|member| pattern.matches(&member.comp_def)).all(|member| member.phase.is_some())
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
