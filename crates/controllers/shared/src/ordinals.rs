//! Which pods a Component or InstanceSet should have.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::{Component, InstanceSet, InstanceVariation, Ordinals, Wait, names};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;

use crate::validate::Invalid;

/// An InstanceSet's status lists every pod, and must fit in one object.
pub const MAX_REPLICAS: i32 = 1024;

/// A pod that should exist.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub name: String,
    /// Empty for the default template.
    pub template: String,
    pub ordinal: i32,
}

struct Numbering<'a> {
    base: &'a str,
    replicas: i32,
    ordinals: Option<&'a Ordinals>,
    templates: Vec<&'a InstanceVariation>,
    offline: &'a [String],
    /// In flat mode, the numbers that each template has now.
    flat: Option<BTreeMap<String, Ordinals>>,
}

/// The pods that a Component's spec asks for.
pub fn of_component(ctx: &Context, component: &Component) -> Result<Vec<Instance>, Wait> {
    let settings = &component.spec.settings;
    let ordinals = Numbering {
        base: component.name(),
        replicas: settings.replicas,
        ordinals: settings.ordinals.as_ref(),
        templates: settings.instances.iter().map(|template| &template.variation).collect(),
        offline: &settings.offline_instances,
        flat: settings.flat_instance_ordinal.then(|| assigned(ctx.get(component.namespace(), component.name()))),
    };
    ordinals.instances().map_err(|message| component.key().invalid(message).at("replicas"))
}

/// The pods that an InstanceSet's spec asks for.
pub fn of_set(set: &InstanceSet) -> Result<Vec<Instance>, Wait> {
    let spec = &set.spec;
    let ordinals = Numbering {
        base: set.name(),
        replicas: spec.replicas,
        ordinals: spec.ordinals.as_ref().or(spec.default_template_ordinals.as_ref()),
        templates: spec.instances.iter().map(|template| &template.variation).collect(),
        offline: &spec.offline_instances,
        flat: spec.flat_instance_ordinal.then(|| assigned(Some(set))),
    };
    ordinals.instances().map_err(|message| set.key().invalid(message))
}

fn assigned(set: Option<&InstanceSet>) -> BTreeMap<String, Ordinals> {
    set.and_then(|set| set.status.as_ref()).map(|status| status.assigned_ordinals.clone()).unwrap_or_default()
}

/// The number at the end of a pod's name, or zero.
pub fn ordinal_of(pod: &str) -> i32 {
    pod.rsplit_once('-').and_then(|(_, ordinal)| ordinal.parse().ok()).unwrap_or_default()
}

impl Numbering<'_> {
    fn instances(&self) -> Result<Vec<Instance>, Invalid> {
        let groups = self.groups()?;
        let offline: BTreeSet<&str> = self.offline.iter().map(String::as_str).collect();
        let reserved: Vec<&Ordinals> = groups.iter().filter_map(|group| group.ordinals).collect();
        let mut taken = BTreeSet::new();
        let mut chosen: Vec<Vec<Instance>> = vec![Vec::new(); groups.len()];
        // In flat mode every template first keeps what it has, so that no pod changes its template.
        for keeping in [true, false] {
            for (group, chosen) in groups.iter().zip(&mut chosen) {
                let candidates: Box<dyn Iterator<Item = i32>> = match (keeping, group.ordinals) {
                    (true, _) => Box::new(self.flat.iter().flat_map(|flat| flat.get(group.name)).flat_map(ascending)),
                    (false, Some(ordinals)) => Box::new(ascending(ordinals)),
                    (false, None) => Box::new(0..4 * MAX_REPLICAS),
                };
                let prefix = names::join(self.base, if self.flat.is_some() { "" } else { group.name });
                let is_allowed = |ordinal: &i32| match group.ordinals {
                    Some(own) => contains(own, *ordinal),
                    None => self.flat.is_none() || !reserved.iter().any(|other| contains(other, *ordinal)),
                };
                let named = candidates.filter(is_allowed).map(|ordinal| (ordinal, format!("{prefix}-{ordinal}")));
                let free = named.filter(|(_, name)| !offline.contains(name.as_str()) && taken.insert(name.clone()));
                let instance = |(ordinal, name)| Instance { name, template: group.name.into(), ordinal };
                chosen.extend(free.take(group.replicas - chosen.len()).map(instance));
            }
        }
        if let Some((group, chosen)) = groups.iter().zip(&chosen).find(|(group, chosen)| chosen.len() < group.replicas)
        {
            let whose = if group.name.is_empty() { "the default" } else { group.name };
            return Err(Invalid::new(format!(
                "template {whose} has {} replicas but {} free ordinals",
                group.replicas,
                chosen.len()
            )));
        }
        let mut all = chosen.concat();
        all.sort_by_key(|instance| (self.flat.is_none().then(|| instance.template.clone()), instance.ordinal));
        Ok(all)
    }

    /// In the order of their names, so the default template comes first.
    fn groups(&self) -> Result<Vec<Group<'_>>, Invalid> {
        if !(0..=MAX_REPLICAS).contains(&self.replicas) {
            return Err(Invalid::new(format!("replicas must be between 0 and {MAX_REPLICAS}")));
        }
        let mut groups = Vec::new();
        for template in &self.templates {
            let replicas = usize::try_from(template.replicas.unwrap_or(1));
            let replicas =
                replicas.map_err(|_| Invalid::new(format!("template {} has negative replicas", template.name)))?;
            groups.push(Group::new(&template.name, replicas, template.ordinals.as_ref()));
        }
        let claimed: usize = groups.iter().map(|group| group.replicas).sum();
        let rest = (self.replicas as usize).checked_sub(claimed).ok_or_else(|| {
            Invalid::new(format!(
                "the instance templates have {claimed} replicas, but there are only {} in all",
                self.replicas
            ))
        })?;
        groups.push(Group::new("", rest, self.ordinals));
        groups.sort_by_key(|group| group.name);
        match groups.windows(2).find(|pair| pair[0].name == pair[1].name) {
            Some(pair) => Err(Invalid::new(format!("two instance templates are named {:?}", pair[0].name))),
            None => Ok(groups),
        }
    }
}

struct Group<'a> {
    name: &'a str,
    replicas: usize,
    ordinals: Option<&'a Ordinals>,
}

impl<'a> Group<'a> {
    fn new(name: &'a str, replicas: usize, ordinals: Option<&'a Ordinals>) -> Self {
        Self {
            name,
            replicas,
            ordinals: ordinals.filter(|ordinals| !ordinals.discrete.is_empty() || !ordinals.ranges.is_empty()),
        }
    }
}

fn contains(ordinals: &Ordinals, ordinal: i32) -> bool {
    ordinals.discrete.contains(&ordinal)
        || ordinals.ranges.iter().any(|range| (range.start..=range.end).contains(&ordinal))
}

/// The ordinals in order, each once. The iterator is lazy, since a range may hold billions.
fn ascending(ordinals: &Ordinals) -> impl Iterator<Item = i32> {
    let single = ordinals.discrete.iter().map(|&ordinal| (ordinal, ordinal));
    let mut ranges: Vec<_> = single.chain(ordinals.ranges.iter().map(|range| (range.start, range.end))).collect();
    ranges.sort_unstable();
    let mut next = 0i64;
    ranges.into_iter().flat_map(move |(start, end)| {
        let range = next.max(start.into())..=end.into();
        next = next.max(i64::from(end) + 1);
        range.map(|ordinal| ordinal as i32)
    })
}

#[cfg(test)]
mod tests {
    use ashlar_api::OrdinalRange;

    use super::*;

    fn template(name: &str, replicas: i32, ordinals: Option<Ordinals>) -> InstanceVariation {
        InstanceVariation { name: name.into(), replicas: Some(replicas), ordinals, ..Default::default() }
    }

    fn discrete(numbers: &[i32]) -> Ordinals {
        Ordinals { discrete: numbers.into(), ranges: Vec::new() }
    }

    fn pods(replicas: i32, templates: &[InstanceVariation], flat: Option<&[(&str, &[i32])]>) -> Result<String, String> {
        let flat = flat.map(|flat| flat.iter().map(|(name, numbers)| (name.to_string(), discrete(numbers))).collect());
        let offline = ["db-0".to_owned()];
        let templates = templates.iter().collect();
        let instances =
            Numbering { base: "db", replicas, ordinals: None, templates, offline: &offline, flat }.instances()?;
        Ok(instances
            .iter()
            .map(|instance| format!("{}:{}", instance.name, instance.template))
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn a_flat_pod_keeps_its_template_when_another_grows_or_shrinks() {
        let held: &[(&str, &[i32])] = &[("", &[1, 3]), ("big", &[2])];
        assert_eq!(pods(4, &[template("big", 1, None)], Some(held)).unwrap(), "db-1: db-2:big db-3: db-4:");
        assert_eq!(pods(2, &[template("big", 1, None)], Some(held)).unwrap(), "db-1: db-2:big");
    }

    #[test]
    fn huge_and_overlapping_ranges_cost_nothing() {
        let ranges = vec![OrdinalRange { start: 5, end: i32::MAX }, OrdinalRange { start: i32::MIN, end: 0 }];
        let templates = [template("a", 3, Some(Ordinals { discrete: vec![5], ranges }))];
        assert_eq!(pods(4, &templates, None).unwrap(), "db-1: db-a-0:a db-a-5:a db-a-6:a");
    }

    #[test]
    fn counts_that_cannot_be_met_are_named() {
        assert!(pods(2, &[template("a", 2, Some(discrete(&[1])))], None).unwrap_err().contains("1 free ordinals"));
        assert!(pods(1, &[template("a", 2, None)], None).unwrap_err().contains("only 1 in all"));
        assert!(pods(2, &[template("a", 1, None), template("a", 1, None)], None).unwrap_err().contains("two"));
    }
}
