//! The pod of a ComponentDefinition.

use ashlar_api::keys::label;
use ashlar_protocol::pod::{AGENT_PATH, HEALTH_PORT_NAME};
use k8s_openapi::{
    api::core::v1::{
        Affinity, Capabilities, Container, ContainerPort, EnvVar, EnvVarSource, HTTPGetAction, ObjectFieldSelector,
        PodAffinityTerm, PodAntiAffinity, PodSecurityContext, PodSpec, Probe, ResourceFieldSelector, SeccompProfile,
        SecurityContext, VolumeMount, WeightedPodAffinityTerm,
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};

use super::strings;

/// A pod that meets the `restricted` Pod Security Standard, and has no token for the API server.
pub fn restricted_pod(user: i64, container: Container) -> PodSpec {
    PodSpec {
        automount_service_account_token: Some(false),
        // The engine could take a Service's variables for its own settings.
        enable_service_links: Some(false),
        security_context: Some(restricted_user(user)),
        containers: vec![container],
        ..Default::default()
    }
}

/// Runs as this user and the group of the same number, which also owns the volumes.
pub fn restricted_user(user: i64) -> PodSecurityContext {
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: Some(user),
        run_as_group: Some(user),
        fs_group: Some(user),
        fs_group_change_policy: Some("OnRootMismatch".into()),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), ..Default::default() }),
        ..Default::default()
    }
}

/// A container in which the agent runs the driver of the same name. Its root file system is read-only.
pub fn driver_container(name: &str, image: &str) -> Container {
    let security_context = SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(strings(&["ALL"])), add: None }),
        ..Default::default()
    };
    Container {
        name: name.into(),
        image: Some(image.into()),
        command: Some(strings(&[AGENT_PATH, "run", name])),
        security_context: Some(security_context),
        readiness_probe: Some(readiness_probe()),
        ..Default::default()
    }
}

/// Asks the agent whether the driver has reported the engine ready.
pub fn readiness_probe() -> Probe {
    let port = IntOrString::String(HEALTH_PORT_NAME.into());
    Probe {
        http_get: Some(HTTPGetAction { path: Some("/ready".into()), port, ..Default::default() }),
        period_seconds: Some(2),
        timeout_seconds: Some(3),
        ..Default::default()
    }
}

/// Prefers a node that has no other pod of the Component.
pub fn spread_over_nodes() -> Affinity {
    let managed = [(label::MANAGED_BY.to_owned(), label::MANAGER.to_owned())];
    let pod_affinity_term = PodAffinityTerm {
        topology_key: "kubernetes.io/hostname".into(),
        label_selector: Some(LabelSelector { match_labels: Some(managed.into()), ..Default::default() }),
        match_label_keys: Some(strings(&[label::INSTANCE, label::COMPONENT])),
        ..Default::default()
    };
    let preferred = vec![WeightedPodAffinityTerm { weight: 100, pod_affinity_term }];
    let anti_affinity =
        PodAntiAffinity { preferred_during_scheduling_ignored_during_execution: Some(preferred), ..Default::default() };
    Affinity { pod_anti_affinity: Some(anti_affinity), ..Default::default() }
}

pub fn container_port(name: &str, number: i32) -> ContainerPort {
    ContainerPort { name: Some(name.into()), container_port: number, ..Default::default() }
}

/// The operator adds an `emptyDir` for a volume that neither the definition nor the Cluster provides.
pub fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume.into(), mount_path: path.into(), ..Default::default() }
}

pub fn env(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value.into()), value_from: None }
}

/// A variable with a field of the pod, such as `metadata.name`.
pub fn env_from_field(name: &str, path: &str) -> EnvVar {
    let field = ObjectFieldSelector { field_path: path.into(), api_version: None };
    env_from(name, EnvVarSource { field_ref: Some(field), ..Default::default() })
}

/// A variable with a resource of the container, such as `limits.memory`. Without a limit, it has what the node can give.
pub fn env_from_resource(name: &str, resource: &str, divisor: Option<&str>) -> EnvVar {
    let divisor = divisor.map(|divisor| Quantity(divisor.into()));
    let field = ResourceFieldSelector { resource: resource.into(), divisor, container_name: None };
    env_from(name, EnvVarSource { resource_field_ref: Some(field), ..Default::default() })
}

fn env_from(name: &str, source: EnvVarSource) -> EnvVar {
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}
