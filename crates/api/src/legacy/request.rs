//! From an old OpsRequest to today's.

use super::{
    Effect, LegacyOpsSpec, LegacyReconfigure, LegacyRestore, LegacySwitchover, LegacyUpgrade, Remark, Remarks, given,
    successors::{self, Engine},
};
use crate::{
    ClusterComponent, ClusterSpec,
    operations::{ComponentUpgrade, CustomOps, Expose, OpsSpec, OpsType, Reconfigure, RestoreOps, Switchover, Upgrade},
};

impl LegacyOpsSpec {
    pub fn cluster(&self) -> &str {
        given(&self.cluster_ref).filter(|_| self.cluster_name.is_empty()).unwrap_or(&self.cluster_name)
    }

    /// Today's request, or the field that makes one impossible. Without the Cluster's spec, its components are taken
    /// to have their usual names.
    pub fn translate(&self, cluster: Option<&ClusterSpec>) -> Result<(OpsSpec, Vec<Remark>), Remark> {
        let mut remarks = Remarks::default();
        let old = self.clone();
        let listed =
            old.reconfigures.iter().enumerate().map(|(index, own)| (format!("spec.reconfigures[{index}]"), own));
        let all = listed.chain(old.reconfigure.iter().map(|own| ("spec.reconfigure".into(), own)));
        let mut spec = OpsSpec {
            backup: old.backup.or(old.backup_spec),
            cancel: old.cancel,
            cluster_name: self.cluster().into(),
            custom: old.custom,
            enqueue_on_force: old.enqueue_on_force,
            expose: old.expose.into_iter().map(|own| expose(own, cluster)).collect(),
            force: old.force,
            horizontal_scaling: old.horizontal_scaling,
            pre_condition_deadline_seconds: old
                .pre_condition_deadline_seconds
                .max(old.ttl_seconds_before_abort.unwrap_or(0)),
            rebuild_from: old.rebuild_from,
            reconfigures: all.map(|(path, own)| reconfigure(&path, own, &mut remarks)).collect::<Result<_, _>>()?,
            restart: old.restart,
            restore: old.restore.or_else(|| old.restore_spec.map(|own| restore(own, &mut remarks))),
            start: old.start,
            stop: old.stop,
            switchover: old.switchover.into_iter().map(switchover).collect(),
            timeout_seconds: old.timeout_seconds,
            ttl_seconds_after_succeed: old.ttl_seconds_after_succeed,
            ttl_seconds_after_unsuccessful_completion: old.ttl_seconds_after_unsuccessful_completion,
            r#type: old.r#type,
            upgrade: old.upgrade.map(|own| upgrade(own, cluster, &mut remarks)).transpose()?,
            vertical_scaling: old.vertical_scaling,
            volume_expansion: old.volume_expansion,
        };
        if let Some(switchovers) =
            spec.custom.as_ref().filter(|_| spec.r#type == OpsType::Custom).and_then(as_switchovers)
        {
            remarks.substituted("spec.custom", "the OpsDefinition switchover runs as a request of the type Switchover");
            spec = OpsSpec { r#type: OpsType::Switchover, custom: None, switchover: switchovers, ..spec };
        }
        Ok((spec, remarks.0))
    }
}

fn impossible(field: String, message: &str) -> Remark {
    Remark { effect: Effect::Ignored, field, message: message.into() }
}

/// The name of each component and sharding, with the name that tells its engine.
fn parts(cluster: &ClusterSpec) -> impl Iterator<Item = (&str, &str)> {
    let components = cluster.component_specs.iter().map(|component| (&component.name, component));
    let shardings = cluster.shardings.iter().filter_map(|sharding| Some((&sharding.name, sharding.template.as_ref()?)));
    components.chain(shardings).map(|(name, ClusterComponent { component_def, .. })| {
        (name.as_str(), if component_def.is_empty() { name.as_str() } else { component_def.as_str() })
    })
}

fn expose(mut expose: Expose, cluster: Option<&ClusterSpec>) -> Expose {
    let own = cluster.into_iter().flat_map(parts).find(|(name, _)| *name == expose.component_name);
    let definition = own.map_or(expose.component_name.as_str(), |(_, definition)| definition);
    let has_primary = Engine::in_name(definition).is_some_and(|engine| {
        engine.has_primary && engine.is_versioned(definition) && !definition.contains("sentinel")
    });
    for service in expose.services.iter_mut().filter(|_| has_primary) {
        let has_no_selector = service.role_selector.is_empty() && service.pod_selector.is_none();
        service.role_selector =
            if has_no_selector { "primary" } else { successors::role(&service.role_selector) }.into();
    }
    expose
}

fn reconfigure(path: &str, old: &LegacyReconfigure, remarks: &mut Remarks) -> Result<Reconfigure, Remark> {
    let mut parameters = Vec::new();
    for (index, config) in old.configurations.iter().enumerate() {
        let path = format!("{path}.configurations[{index}]");
        if !config.policy.is_empty() {
            remarks.ignored(format!("{path}.policy"), "pods restart only for a parameter that needs it");
        }
        if let Some(index) = config.keys.iter().position(|file| !file.file_content.is_empty()) {
            let message = "a request cannot replace a whole file; list the parameters, or use the Cluster's configs";
            return Err(impossible(format!("{path}.keys[{index}].fileContent"), message));
        }
        parameters.extend(config.keys.iter().flat_map(|file| file.parameters.clone()));
    }
    Ok(Reconfigure { component_name: old.component_name.clone(), parameters })
}

fn restore(old: LegacyRestore, remarks: &mut Remarks) -> RestoreOps {
    let mut restore = old.common;
    if old.effective_common_component_def {
        remarks.ignored("spec.restoreSpec.effectiveCommonComponentDef", "only the Backup's own component is restored");
    }
    if restore.restore_point_in_time.is_empty() {
        restore.restore_point_in_time = old.restore_time_str;
    }
    restore.defer_post_ready_until_cluster_running |= old.do_ready_restore_after_cluster_running;
    restore
}

/// The old `instanceName` is the candidate. Today's is the pod that gives up the role.
fn switchover(old: LegacySwitchover) -> Switchover {
    Switchover {
        candidate_name: if old.instance_name == "*" { String::new() } else { old.instance_name },
        component_name: old.component_name,
        component_object_name: old.component_object_name,
        instance_name: String::new(),
    }
}

/// MySQL's old add-on switched over through an OpsDefinition, with the parameters `primary` and `candidate`.
fn as_switchovers(custom: &CustomOps) -> Option<Vec<Switchover>> {
    let mut switchovers = Vec::new();
    for component in &custom.components {
        let mut switchover = Switchover { component_name: component.component_name.clone(), ..Default::default() };
        for parameter in &component.parameters {
            match (parameter.name.as_str(), &parameter.value_from) {
                ("primary", None) => switchover.instance_name.clone_from(&parameter.value),
                ("candidate", None) => switchover.candidate_name.clone_from(&parameter.value),
                _ => return None,
            }
        }
        switchovers.push(switchover);
    }
    (custom.ops_definition_name == "switchover").then_some(switchovers)
}

fn upgrade(old: LegacyUpgrade, cluster: Option<&ClusterSpec>, remarks: &mut Remarks) -> Result<Upgrade, Remark> {
    const FIELD: &str = "spec.upgrade.clusterVersionRef";
    let Some(name) = given(&old.cluster_version_ref) else { return Ok(Upgrade { components: old.components }) };
    if !old.components.is_empty() {
        remarks.ignored(FIELD, "components is used instead");
        return Ok(Upgrade { components: old.components });
    }
    let (engine, version) = Engine::in_name(name).zip(successors::version_in(name)).ok_or_else(|| {
        impossible(FIELD.into(), "it names no version of a built-in engine; give components with a serviceVersion")
    })?;
    let names: Vec<&str> = match cluster {
        Some(cluster) => parts(cluster).filter(|(_, part)| engine.is_versioned(part)).map(|(name, _)| name).collect(),
        None => {
            let usual = engine.main_part();
            remarks.substituted(FIELD, format!("the Cluster is not known, so its component is taken to be {usual}"));
            vec![usual]
        }
    };
    if names.is_empty() {
        return Err(impossible(FIELD.into(), "the Cluster has no component of that engine"));
    }
    let upgrade = |name: &str| ComponentUpgrade {
        component_name: name.into(),
        service_version: Some(version.into()),
        component_definition_name: None,
    };
    Ok(Upgrade { components: names.into_iter().map(upgrade).collect() })
}
