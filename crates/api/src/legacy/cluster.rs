//! Reads a Cluster's old fields as new ones, and takes an edit back to the form that is stored.

use std::{collections::BTreeMap, mem::take, sync::Arc};

use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaimSpec, ResourceRequirements, VolumeResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};

use super::{
    LegacyClusterFields, LegacyComponentFields, Remark, Remarks, Tenancy, given,
    scheduling::{self, Peers},
    successors::{self, APECLOUD_MYSQL, APECLOUD_NOTICE, Engine},
};
use crate::{
    ClaimTemplate, Cluster, ClusterComponent, ClusterSpec, ComponentSettings, CredentialSource, SchedulingPolicy,
    TerminationPolicy, UpdateStrategy,
};

/// What [`Cluster::read_legacy_fields`] remembers. It is never serialized.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredSpec(Option<Arc<(ClusterSpec, Vec<Remark>)>>);

impl Cluster {
    pub fn has_legacy_fields(&self) -> bool {
        let spec = &self.spec;
        let templates = spec.shardings.iter().flat_map(|sharding| &sharding.template);
        spec.legacy != LegacyClusterFields::default()
            || spec.termination_policy == TerminationPolicy::Halt
            || spec.services.iter().any(|service| service.sharding_selector.is_some())
            || spec
                .component_specs
                .iter()
                .chain(templates)
                .any(|entry| entry.legacy != LegacyComponentFields::default())
    }

    /// Replaces the fields of `v1alpha1` with what they mean today. Does nothing if there are none.
    pub fn read_legacy_fields(&mut self) {
        if self.has_legacy_fields() {
            let stored = self.spec.clone();
            let mut remarks = Remarks::default();
            translate(self.metadata.name.as_deref().unwrap_or_default(), &mut self.spec, &mut remarks);
            self.spec.stored = StoredSpec(Some(Arc::new((stored, remarks.0))));
        }
    }

    /// What [`Self::read_legacy_fields`] could not carry over.
    pub fn legacy_remarks(&self) -> &[Remark] {
        self.spec.stored.0.as_ref().map_or(&[], |stored| &stored.1)
    }

    /// This Cluster and an edit of its components, shardings or Services, both with the old fields that are stored. A
    /// patch between the two changes only what was edited, so the user's manifest can be applied again.
    pub fn with_edit_as_stored(&self, edited: &Self) -> [Self; 2] {
        let Some((stored, _)) = self.spec.stored.0.as_deref() else { return [self.clone(), edited.clone()] };
        let (read, edited) = (&self.spec, &edited.spec);
        let mut spec = stored.clone();
        if edited.services != read.services {
            spec.services.clone_from(&edited.services);
        }
        if edited.component_specs != read.component_specs {
            spec.component_specs.clone_from(&edited.component_specs);
            for ((edited, read), stored) in
                spec.component_specs.iter_mut().zip(&read.component_specs).zip(&stored.component_specs)
            {
                restore_fields(edited, read, stored);
            }
        }
        let old_list = spec.legacy.sharding_specs.as_mut().filter(|_| stored.shardings.is_empty());
        let shardings = old_list.unwrap_or(&mut spec.shardings);
        for ((stored, read), edited) in shardings.iter_mut().zip(&read.shardings).zip(&edited.shardings) {
            let mut edited = edited.clone();
            unless_edited(&mut edited.sharding_def, &read.sharding_def, &stored.sharding_def);
            if let (Some(edited), Some(read), Some(stored)) = (&mut edited.template, &read.template, &stored.template) {
                restore_fields(edited, read, stored);
            }
            *stored = edited;
        }
        [stored.clone(), spec].map(|spec| Self { spec, ..self.clone() })
    }
}

/// Undoes what [`translate`] does to a component, except in the fields that an edit has changed.
fn restore_fields(edited: &mut ClusterComponent, read: &ClusterComponent, stored: &ClusterComponent) {
    edited.legacy.clone_from(&stored.legacy);
    unless_edited(&mut edited.component_def, &read.component_def, &stored.component_def);
    let (edited, read, stored) = (&mut edited.settings, &read.settings, &stored.settings);
    unless_edited(&mut edited.service_version, &read.service_version, &stored.service_version);
    unless_edited(&mut edited.disable_exporter, &read.disable_exporter, &stored.disable_exporter);
    unless_edited(&mut edited.scheduling_policy, &read.scheduling_policy, &stored.scheduling_policy);
}

fn unless_edited<T: Clone + PartialEq>(edited: &mut T, read: &T, stored: &T) {
    if edited == read {
        edited.clone_from(stored);
    }
}

/// A component, or the template of a sharding, with the old fields taken out of it.
struct Entry<'a> {
    path: String,
    name: String,
    is_sharding: bool,
    old: LegacyComponentFields,
    component: &'a mut ClusterComponent,
}

fn translate(cluster: &str, spec: &mut ClusterSpec, remarks: &mut Remarks) {
    let mut old = take(&mut spec.legacy);
    let engine = given(&old.cluster_definition_ref).and_then(Engine::named);
    if spec.termination_policy == TerminationPolicy::Halt {
        spec.termination_policy = TerminationPolicy::DoNotTerminate;
        let message = "Halt acts as DoNotTerminate; to keep only the volumes, use Delete with a \
            persistentVolumeClaimRetentionPolicy";
        remarks.substituted("spec.terminationPolicy", message);
    }
    let mut shardings_field = "shardings";
    match old.sharding_specs.take().filter(|shardings| !shardings.is_empty()) {
        Some(shardings) if spec.shardings.is_empty() => {
            (spec.shardings, shardings_field) = (shardings, "shardingSpecs")
        }
        Some(_) => remarks.ignored("spec.shardingSpecs", "shardings is used instead"),
        None => {}
    }
    expand_short_form(spec, &old, engine, remarks);
    name_ignored_cluster_fields(&old, remarks);

    let mut entries = Vec::new();
    for (index, component) in spec.component_specs.iter_mut().enumerate() {
        let (path, name) = (format!("spec.componentSpecs[{index}]"), component.name.clone());
        entries.push(Entry { path, name, is_sharding: false, old: take(&mut component.legacy), component });
    }
    for (index, sharding) in spec.shardings.iter_mut().enumerate() {
        let Some(component) = &mut sharding.template else { continue };
        let (path, name) = (format!("spec.{shardings_field}[{index}].template"), sharding.name.clone());
        entries.push(Entry { path, name, is_sharding: true, old: take(&mut component.legacy), component });
    }
    for entry in &mut entries {
        entry.choose_definition(engine, remarks);
        let settings = &mut entry.component.settings;
        settings.disable_exporter = settings.disable_exporter.or(entry.old.monitor.map(|is_on| !is_on));
        entry.name_ignored_fields(remarks);
    }
    set_versions(&old, engine, &mut entries, remarks);
    let common = place(cluster, &old, spec.scheduling_policy.is_some(), &mut entries, remarks);
    let needs_topology = entries.iter().any(|entry| entry.component.component_def.is_empty());
    let main = engine.and_then(|engine| entries.iter().find(|entry| entry.is_main(engine)));
    let main = main.map(|entry| CredentialSource { component_name: entry.name.clone() });

    spec.scheduling_policy = spec.scheduling_policy.take().or(common);
    spec.connection_credential = spec.connection_credential.take().or(main);
    choose_topology(spec, &old, needs_topology, remarks);
    for sharding in spec.shardings.iter_mut().filter(|sharding| sharding.sharding_def.is_empty()) {
        let template = sharding.template.as_ref().filter(|_| shardings_field == "shardingSpecs");
        let definition = template.and_then(|template| successors::sharding_def(&template.component_def));
        sharding.sharding_def = definition.unwrap_or_default().into();
    }
    for service in &mut spec.services {
        if let Some(sharding) = service.sharding_selector.take().filter(|_| service.component_selector.is_empty()) {
            service.component_selector = sharding;
        }
        if engine.is_some_and(|engine| engine.has_primary) {
            service.role_selector = successors::role(&service.role_selector).into();
        }
    }
}

/// A Cluster that lists no components has one, whose size the Cluster itself gives.
fn expand_short_form(
    spec: &mut ClusterSpec,
    old: &LegacyClusterFields,
    engine: Option<&Engine>,
    remarks: &mut Remarks,
) {
    let is_set = |amount: &Quantity| !["", "0"].contains(&amount.0.as_str());
    let amounts = old.resources.iter().flat_map(|given| [("cpu", &given.cpu), ("memory", &given.memory)]);
    let limits: BTreeMap<String, Quantity> =
        amounts.filter_map(|(name, amount)| Some((name.into(), amount.clone().filter(is_set)?))).collect();
    let size = old.storage.as_ref().and_then(|storage| storage.size.clone()).filter(is_set);
    let Some(engine) = engine.filter(|_| spec.component_specs.is_empty() && spec.shardings.is_empty()) else {
        let fields =
            [("replicas", old.replicas.is_some()), ("resources", !limits.is_empty()), ("storage", size.is_some())];
        for (field, _) in fields.into_iter().filter(|(_, is_set)| *is_set) {
            remarks.ignored(format!("spec.{field}"), "set it on each component instead");
        }
        return;
    };
    let claim = |size| {
        let requests = Some([("storage".into(), size)].into());
        let resources = Some(VolumeResourceRequirements { requests, limits: None });
        let spec = Some(PersistentVolumeClaimSpec { resources, ..Default::default() });
        ClaimTemplate { name: "data".into(), spec, ..Default::default() }
    };
    let settings = ComponentSettings {
        replicas: old.replicas.unwrap_or(1),
        resources: (!limits.is_empty()).then(|| ResourceRequirements { limits: Some(limits), ..Default::default() }),
        volume_claim_templates: Vec::from_iter(size.map(claim)),
        ..Default::default()
    };
    let name = engine.main_part().to_owned();
    let legacy = LegacyComponentFields { component_def_ref: Some(name.clone()), ..Default::default() };
    spec.component_specs.push(ClusterComponent { name, settings, legacy, ..Default::default() });
}

/// The old parts could have any names, which a topology forbids. So one is used only where it was before.
fn choose_topology(spec: &mut ClusterSpec, old: &LegacyClusterFields, needs_topology: bool, remarks: &mut Remarks) {
    let Some(name) = given(&old.cluster_definition_ref) else { return };
    let engine = Engine::named(name);
    if name == APECLOUD_MYSQL {
        remarks.substituted("spec.clusterDefinitionRef", APECLOUD_NOTICE);
    }
    if spec.cluster_def.is_empty() && (needs_topology || !spec.topology.is_empty()) {
        spec.cluster_def = engine.map_or(name, |engine| engine.cluster_def).into();
    }
    match engine {
        Some(engine) => spec.topology = engine.topology(&spec.topology).into(),
        None => remarks.substituted(
            "spec.clusterDefinitionRef",
            format!(
                "{name} is not built in, so it needs its add-on for KubeBlocks 1.0, and gets no conn-credential Secret"
            ),
        ),
    }
}

fn set_versions(old: &LegacyClusterFields, engine: Option<&Engine>, entries: &mut [Entry], remarks: &mut Remarks) {
    let Some(name) = given(&old.cluster_version_ref) else { return };
    let Some(version) = successors::version_in(name) else {
        return remarks.ignored("spec.clusterVersionRef", "it has no version number; set serviceVersion instead");
    };
    let count = entries.len();
    for entry in entries {
        let applies = engine.map_or(count == 1, |engine| engine.is_versioned(entry.definition_or_name()));
        let (name, own) = (&entry.name, &mut entry.component.settings.service_version);
        match (applies, own.is_empty()) {
            (true, true) => *own = version.into(),
            (true, false) if own != version => {
                remarks.ignored("spec.clusterVersionRef", format!("{name} has the serviceVersion {own} instead"));
            }
            (false, true) if engine.is_none() => {
                remarks.ignored("spec.clusterVersionRef", format!("set serviceVersion on {name} instead"));
            }
            _ => {}
        }
    }
}

/// Gives each component its scheduling policy. If all have the same, it is returned for the Cluster instead.
fn place(
    cluster: &str,
    old: &LegacyClusterFields,
    has_common_policy: bool,
    entries: &mut [Entry],
    remarks: &mut Remarks,
) -> Option<SchedulingPolicy> {
    let mut policies = Vec::new();
    for entry in entries.iter() {
        let peers = Peers { cluster, name: &entry.name, is_sharding: entry.is_sharding };
        let own = entry.old.tolerations.as_deref().filter(|own| !own.is_empty());
        let tolerations = own.or(old.tolerations.as_deref()).unwrap_or_default();
        let policy = scheduling::policy(&peers, entry.old.affinity.as_ref().or(old.affinity.as_ref()), tolerations);
        let is_overridden = has_common_policy || entry.component.settings.scheduling_policy.is_some();
        if is_overridden && policy.is_some() {
            remarks.ignored(&entry.path, "a schedulingPolicy is used instead of affinity and tolerations");
        }
        policies.push(policy.filter(|_| !is_overridden));
    }
    let names_component = policies.iter().flatten().any(|policy| !policy.topology_spread_constraints.is_empty());
    if !names_component && policies.iter().all(|policy| Some(policy) == policies.first()) {
        return policies.pop().flatten();
    }
    for (entry, policy) in entries.iter_mut().zip(policies).filter(|(_, policy)| policy.is_some()) {
        entry.component.settings.scheduling_policy = policy;
    }
    None
}

const NO_DEDICATED_NODES: &str = "no node is set aside; use node labels and taints";

fn name_ignored_cluster_fields(old: &LegacyClusterFields, remarks: &mut Remarks) {
    let is_exposed = old.network.as_ref().is_some_and(|network| *network != Default::default());
    let has_interval = old.monitor.as_ref().is_some_and(|monitor| monitor.monitoring_interval.is_some());
    let tenancy = old.affinity.as_ref().and_then(|affinity| affinity.tenancy);
    let fields = [
        ("affinity.tenancy", tenancy == Some(Tenancy::DedicatedNode), NO_DEDICATED_NODES),
        ("monitor", has_interval, "set the interval in Prometheus"),
        ("network", is_exposed, "no load balancer is made; add one under services"),
        ("tenancy", old.tenancy == Some(Tenancy::DedicatedNode), NO_DEDICATED_NODES),
    ];
    for (field, _, message) in fields.into_iter().filter(|(_, is_set, _)| *is_set) {
        remarks.ignored(format!("spec.{field}"), message);
    }
}

impl Entry<'_> {
    /// Only a known engine's parts are looked up: another add-on's `mysql` must not become the built-in one.
    fn choose_definition(&mut self, engine: Option<&Engine>, remarks: &mut Remarks) {
        let own = Some(self.component.component_def.as_str()).filter(|own| !own.is_empty());
        match (engine, own.or(given(&self.old.component_def_ref))) {
            (Some(engine), Some(part)) => {
                self.component.component_def = engine.component_def(part).unwrap_or(part).into()
            }
            (None, Some(_)) if own.is_none() => {
                let message = "it is read only for a built-in engine in clusterDefinitionRef; use componentDef";
                remarks.ignored(format!("{}.componentDefRef", self.path), message);
            }
            _ => {}
        }
    }

    /// A component without a definition has the name that its topology gives it.
    fn definition_or_name(&self) -> &str {
        Some(&self.component.component_def).filter(|definition| !definition.is_empty()).unwrap_or(&self.name)
    }

    /// Whether clients connect to this component.
    fn is_main(&self, engine: &Engine) -> bool {
        let rest = self.definition_or_name().strip_prefix(engine.main_part());
        !self.is_sharding && rest.is_some_and(|rest| !rest.trim_start_matches('-').starts_with(char::is_alphabetic))
    }

    fn name_ignored_fields(&self, remarks: &mut Remarks) {
        let old = &self.old;
        let has_items = |list: &Option<Vec<String>>| list.as_ref().is_some_and(|list| !list.is_empty());
        let has_class = old.class_def_ref.iter().flatten().any(|(_, name)| !name.is_empty());
        let is_parallel = old.update_strategy.is_some_and(|strategy| strategy != UpdateStrategy::Serial);
        let tenancy = old.affinity.as_ref().and_then(|affinity| affinity.tenancy);
        let fields = [
            ("affinity.tenancy", tenancy == Some(Tenancy::DedicatedNode), NO_DEDICATED_NODES),
            ("classDefRef", has_class, "there are no classes; set resources"),
            ("enabledLogs", has_items(&old.enabled_logs), "the engine logs to its container's output"),
            ("noCreatePDB", old.no_create_pdb == Some(true), "the operator keeps its disruption budgets"),
            ("nodes", has_items(&old.nodes), "use schedulingPolicy"),
            ("rsmTransformPolicy", given(&old.rsm_transform_policy).is_some(), "an InstanceSet runs the pods"),
            ("switchPolicy", old.switch_policy.is_some(), "failover is always automatic"),
            ("updateStrategy", is_parallel, "use instanceUpdateStrategy"),
            ("userResourceRefs", old.user_resource_refs.is_some(), "nothing is mounted"),
        ];
        for (field, _, message) in fields.into_iter().filter(|(_, is_set, _)| *is_set) {
            remarks.ignored(format!("{}.{field}", self.path), message);
        }
    }
}
