//! A component's `podSpec`, which is merged into its pods as Kubernetes merges a strategic patch.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use ashlar_api::Wait;
use ashlar_shared::pods;
use k8s_openapi::{
    DeepMerge,
    api::core::v1::{Container, PodSpec, VolumeMount},
};

use super::ResolvedComponent;

/// Refuses what would give the pods rights that the user may lack, or take the engine away from its agent.
pub fn check(resolved: &ResolvedComponent) -> Result<(), Wait> {
    check_data_mounts(resolved)?;
    let Some(given) = &resolved.settings.pod_spec else { return Ok(()) };
    let fault = privilege(given).map(|what| (format!("its pods may not {what}"), "Remove that.")).or_else(|| {
        let own = &resolved.defined.runtime;
        let agent = pods::agent_container(own).map(|container| &container.name);
        let replaces_agent = |container: &Container| {
            Some(&container.name) == agent && (container.command.is_some() || container.args.is_some())
        };
        let lacks_image = |container: &&Container| {
            container.image.is_none() && pods::containers(own).all(|defined| defined.name != container.name)
        };
        if given.containers.iter().any(replaces_agent) {
            Some(("the command of the engine's container cannot be replaced".into(), "Remove command and args."))
        } else if given.containers.iter().any(|container| Some(&container.name) == agent && container.image.is_some()) {
            Some(("the image of the engine's container is not set here".into(), "Use the component's image."))
        } else if given.service_account_name.is_some() {
            Some(("the ServiceAccount is not set here".into(), "Use the component's serviceAccountName."))
        } else if given.subdomain.is_some() || given.hostname.is_some() {
            Some(("the pods' DNS names cannot be changed".into(), "Remove subdomain and hostname."))
        } else {
            let container = pods::containers(given).find(lacks_image)?;
            Some((format!("the added container {:?} has no image", container.name), "Add one, or correct the name."))
        }
    });
    fault.map_or(Ok(()), |(message, remedy)| Err(resolved.invalid(message).with_remedy(remedy).at("podSpec")))
}

/// Refuses mounts that would hide the engine's data, or put it on a volume that is lost with the pod.
fn check_data_mounts(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let own = &resolved.defined.runtime;
    if resolved.settings.pod_spec.is_none() && !pods::has_driver(own) {
        return Ok(());
    }
    let Some(engine) = own.containers.first() else { return Ok(()) };
    let is_data = |name: &str| resolved.defined.volumes.iter().any(|volume| volume.name == name);
    let folders = Vec::from_iter(engine.volume_mounts.iter().flatten().filter(|mount| is_data(&mount.name)));
    let in_data_folders = |spec: &PodSpec| {
        let container = spec.containers.iter().find(|container| container.name == engine.name);
        let mut mounts = container.and_then(|container| container.volume_mounts.clone()).unwrap_or_default();
        mounts.retain(|mount| folders.iter().any(|data| Path::new(&mount.mount_path).starts_with(&data.mount_path)));
        let place =
            |mount: VolumeMount| (mount.name, PathBuf::from(mount.mount_path), mount.sub_path, mount.sub_path_expr);
        BTreeSet::from_iter(mounts.into_iter().map(place))
    };
    let mut merged = own.clone();
    merge(&mut merged, resolved.settings.pod_spec.clone().unwrap_or_default());
    let wanted = in_data_folders(&merged);
    let running = resolved.set.filter(|_| resolved.has_served()).and_then(|set| set.spec.template.spec.as_ref());
    let running = running.filter(|spec| spec.containers.iter().any(|container| container.name == engine.name));
    let is_claim = |name: &str| resolved.settings.volume_claim_templates.iter().any(|claim| claim.name == name);
    let fault = match running.map(in_data_folders) {
        Some(running) => wanted
            .symmetric_difference(&running)
            .next()
            .map(|(_, path, ..)| format!("the mount at {} cannot change, because the data is there", path.display())),
        None => wanted.difference(&in_data_folders(own)).find(|(name, ..)| !is_claim(name)).map(|(name, path, ..)| {
            format!("the volume {name} would hold data at {}, and has no volume claim template", path.display())
        }),
    };
    fault.map_or(Ok(()), |message| Err(resolved.invalid(message).with_remedy("Take that change back.").at("podSpec")))
}

/// The first privilege that the spec asks for.
fn privilege(spec: &PodSpec) -> Option<String> {
    if [spec.host_network, spec.host_pid, spec.host_ipc].contains(&Some(true)) {
        return Some("share a namespace with their node".into());
    }
    if let Some(volume) = spec.volumes.iter().flatten().find(|volume| volume.host_path.is_some()) {
        return Some(format!("have the hostPath volume {}", volume.name));
    }
    if spec.security_context.as_ref().is_some_and(|context| context.run_as_user == Some(0)) {
        return Some("run as root".into());
    }
    pods::containers(spec).find_map(|container| {
        let context = container.security_context.as_ref()?;
        let added = context.capabilities.as_ref().and_then(|capabilities| capabilities.add.as_ref());
        let how = if context.run_as_user == Some(0) {
            "as root"
        } else if [context.privileged, context.allow_privilege_escalation].contains(&Some(true)) {
            "with privileges"
        } else {
            added.filter(|added| !added.is_empty()).map(|_| "with added capabilities")?
        };
        Some(format!("run the container {} {how}", container.name))
    })
}

pub fn merge(spec: &mut PodSpec, mut given: PodSpec) {
    merge_containers(&mut spec.containers, std::mem::take(&mut given.containers));
    if let Some(containers) = given.init_containers.take() {
        merge_containers(spec.init_containers.get_or_insert_default(), containers);
    }
    // A volume has one source, so it is replaced as a whole.
    if let Some(volumes) = &mut spec.volumes {
        volumes.retain(|own| given.volumes.iter().flatten().all(|volume| volume.name != own.name));
    }
    if given.security_context.take_if(|context| *context == Default::default()).is_some() {
        spec.security_context = None;
    }
    spec.merge_from(given);
}

fn merge_containers(containers: &mut Vec<Container>, all: Vec<Container>) {
    for mut given in all {
        let Some(own) = containers.iter_mut().find(|own| own.name == given.name) else {
            containers.push(given);
            continue;
        };
        // A probe has one handler and a variable one source, so these are replaced as a whole.
        own.liveness_probe = given.liveness_probe.take().or(own.liveness_probe.take());
        own.readiness_probe = given.readiness_probe.take().or(own.readiness_probe.take());
        own.startup_probe = given.startup_probe.take().or(own.startup_probe.take());
        pods::merge_env(own, given.env.take().into_iter().flatten());
        if let Some(sources) = given.env_from.take() {
            own.env_from.get_or_insert_default().splice(0..0, sources);
        }
        if given.security_context.take_if(|context| *context == Default::default()).is_some() {
            own.security_context = None;
        }
        // A path with another spelling would be mounted a second time, over the first.
        for mount in given.volume_mounts.iter_mut().flatten() {
            let is_same = |other: &&VolumeMount| Path::new(&other.mount_path) == Path::new(&mount.mount_path);
            if let Some(same) = own.volume_mounts.iter().flatten().find(is_same) {
                mount.mount_path.clone_from(&same.mount_path);
            }
        }
        own.merge_from(given);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(json: Value) -> PodSpec {
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn lists_merge_by_their_keys_and_an_empty_security_context_removes_ours() {
        let mut merged = spec(json!({
            "securityContext": {"runAsUser": 999},
            "volumes": [{"name": "a", "emptyDir": {}}, {"name": "b", "emptyDir": {}}],
            "containers": [{
                "name": "engine",
                "env": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
                "envFrom": [{"configMapRef": {"name": "ours"}}],
                "readinessProbe": {"httpGet": {"port": 1}},
                "volumeMounts": [{"name": "a", "mountPath": "/a"}],
            }],
        }));
        let given = json!({
            "securityContext": {},
            "volumes": [{"name": "a", "secret": {"secretName": "s"}}],
            "containers": [{"name": "sidecar"}, {
                "name": "engine",
                "env": [{"name": "A", "value": "1"}],
                "envFrom": [{"secretRef": {"name": "theirs"}}],
                "readinessProbe": {"tcpSocket": {"port": 2}},
                "volumeMounts": [{"name": "b", "mountPath": "/b"}],
            }],
        });
        merge(&mut merged, spec(given));
        let expected = json!({
            "volumes": [{"name": "b", "emptyDir": {}}, {"name": "a", "secret": {"secretName": "s"}}],
            "containers": [{
                "name": "engine",
                "env": [{"name": "A", "value": "1"}],
                "envFrom": [{"secretRef": {"name": "theirs"}}, {"configMapRef": {"name": "ours"}}],
                "readinessProbe": {"tcpSocket": {"port": 2}},
                "volumeMounts": [{"name": "a", "mountPath": "/a"}, {"name": "b", "mountPath": "/b"}],
            }, {"name": "sidecar"}],
        });
        assert_eq!(merged, spec(expected));
    }

    #[test]
    fn each_privilege_is_named() {
        let container = |context: Value| json!({"initContainers": [{"name": "c", "securityContext": context}]});
        for (given, words) in [
            (json!({"hostPID": true}), "namespace"),
            (json!({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}), "hostPath volume v"),
            (json!({"securityContext": {"runAsUser": 0}}), "as root"),
            (container(json!({"runAsUser": 0})), "c as root"),
            (container(json!({"privileged": true})), "privileges"),
            (container(json!({"capabilities": {"add": ["SYS_ADMIN"]}})), "capabilities"),
        ] {
            assert!(privilege(&spec(given)).is_some_and(|what| what.contains(words)), "{words}");
        }
        assert_eq!(privilege(&spec(container(json!({"runAsUser": 1, "capabilities": {"add": []}})))), None);
    }
}
