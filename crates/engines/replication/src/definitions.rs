//! What the definitions of these engines have in common. There is one ComponentDefinition for each series of versions.

use ashlar_api::{
    AccountStatements, Action, Availability, ComponentDefinition, ComponentDefinitionSpec, ComponentService,
    ComponentVersion, ImageRule, LifecycleActions, PodManagementPolicy, PodUpdatePolicy, SystemAccount, TargetPods,
    UpdateStrategy,
    keys::annotation,
    parameters::{ParametersDefinition, ParametersDefinitionSpec},
};
use ashlar_engine_kit::{
    OperationName, Revision,
    definitions::{
        PRIMARY, Releases, SECONDARY, component_definition, component_version, data_volume, driver_action,
        driver_container, init_account, memory_parameter, primary_and_secondary, readiness_probe, restricted_pod,
        role_probe, service, tls_files, upgrade_paths,
    },
    every_revision,
    parameters::parameters_definition,
};
use k8s_openapi::api::core::v1::{Container, PodSpec, Probe, ServicePort};

/// The user of the official images.
const USER: i64 = 999;

/// The versions of an engine, and what the operator must know about its settings.
pub struct Catalog {
    /// The name of the engine, of its container and of its driver.
    pub name: &'static str,
    /// The image's name without a tag.
    pub repository: &'static str,
    pub series: &'static [Series],
    /// The images of a series' other patch releases, and those with extensions.
    pub image_rules: fn(&Series) -> Vec<ImageRule>,
    /// Versions that the later ones of their series cannot go back to, each with that series.
    pub no_downgrade_to: &'static [(&'static str, &'static str)],
    /// The port of the engine's usual exporter.
    pub metrics_port: u16,
    /// Variables that only the image's entrypoint would read.
    pub ignored_env: &'static [&'static str],
    /// The parameter that must fit into a pod's memory, and its unit in bytes.
    pub memory_parameter: (&'static str, u32),
}

/// Versions that share a data format.
pub struct Series {
    pub name: &'static str,
    /// Each version with its image's tag, oldest first.
    pub releases: &'static [(&'static str, &'static str)],
}

impl Series {
    fn newest(&self) -> (&'static str, &'static str) {
        self.releases.last().copied().unwrap_or_default()
    }
}

impl Catalog {
    /// The engine's container, without its ports and mounts.
    pub fn container(&self, series: &Series) -> Container {
        let (_, tag) = series.newest();
        // Roles steer the clients. A busy primary must not drop out of its Service, so readiness is slow to fail.
        let probe = Probe { timeout_seconds: Some(5), failure_threshold: Some(3), ..readiness_probe() };
        Container { readiness_probe: Some(probe), ..driver_container(self.name, &self.image(tag)) }
    }

    /// The fields that the failover relies on.
    pub fn spec(&self, series: &Series) -> ComponentDefinitionSpec {
        let (version, _) = series.newest();
        let actions = LifecycleActions {
            role_probe: Some(role_probe()),
            switchover: Some(Action { timeout_seconds: Some(300), ..driver_action(OperationName::Switchover) }),
            account_provision: Some(Action {
                target_pod_selector: Some(TargetPods::Role),
                matching_key: PRIMARY.into(),
                ..driver_action(OperationName::Account)
            }),
            ..Default::default()
        };
        ComponentDefinitionSpec {
            provider: "ashlar".into(),
            service_kind: self.name.into(),
            service_version: version.into(),
            pod_management_policy: Some(PodManagementPolicy::Parallel),
            update_strategy: Some(UpdateStrategy::Serial),
            pod_update_policy: Some(PodUpdatePolicy::PreferInPlace),
            pod_upgrade_policy: Some(PodUpdatePolicy::ReCreate),
            available: Some(Availability { with_role: PRIMARY.into(), ..Default::default() }),
            tls: Some(tls_files("ca.pem", "cert.pem", "key.pem")),
            volumes: vec![data_volume()],
            roles: primary_and_secondary(),
            lifecycle_actions: Some(actions),
            ..Default::default()
        }
    }

    /// Names the definition, and tells the operator to decide its failovers.
    pub fn definition(
        &self,
        series: &Series,
        revision: Revision,
        spec: ComponentDefinitionSpec,
    ) -> ComponentDefinition {
        let within_series = self.series.iter().map(|series| (series.name, &[][..]));
        let one_way = self.no_downgrade_to.iter().map(|(version, series)| (*version, std::slice::from_ref(series)));
        let (parameter, unit_bytes) = self.memory_parameter;
        let traits = [
            (annotation::FAILOVER, "true"),
            (annotation::IGNORED_ENV, &self.ignored_env.join(", ")),
            (annotation::MEMORY_PARAMETERS, &memory_parameter(parameter, unit_bytes)),
            (annotation::METRICS_PORT, &self.metrics_port.to_string()),
            (annotation::RELOADS_CREDENTIALS, "true"),
            (annotation::RELOADS_CERTIFICATES, "true"),
            (annotation::UPGRADE_PATHS, &upgrade_paths(within_series.chain(one_way))),
        ];
        component_definition(&revision.name(&self.base_name(series)), &traits, spec)
    }

    pub fn component_version(&self, revisions: &[Revision]) -> ComponentVersion {
        let releases = |series: &Series| Releases {
            definitions: every_revision(revisions, &self.base_name(series)),
            images: series.releases.iter().map(|&(version, tag)| (version, self.image(tag))).collect(),
            rules: (self.image_rules)(series),
        };
        component_version(self.name, self.series.iter().map(releases))
    }

    /// One for each series. `file` names the template, the file and its format.
    pub fn parameters(
        &self,
        revisions: &[Revision],
        table: &str,
        file: &ParametersDefinitionSpec,
    ) -> Vec<ParametersDefinition> {
        let definition = |series| {
            let base = self.base_name(series);
            let file = ParametersDefinitionSpec { component_def: every_revision(revisions, &base), ..file.clone() };
            parameters_definition(&Revision::FIRST.name(&base), table, &base, file)
        };
        self.series.iter().map(definition).collect()
    }

    fn base_name(&self, series: &Series) -> String {
        format!("{}-{}", self.name, series.name)
    }

    fn image(&self, tag: &str) -> String {
        format!("{}:{tag}", self.repository)
    }
}

/// The pod around [`Catalog::container`].
pub fn pod(container: Container) -> PodSpec {
    PodSpec { termination_grace_period_seconds: Some(70), ..restricted_pod(USER, container) }
}

/// The Service that leads to the replicas.
pub fn read_only_service(ports: Vec<ServicePort>) -> ComponentService {
    ComponentService { role_selector: SECONDARY.into(), ..service("ro", ports) }
}

/// An account that the driver creates when it bootstraps the database. `update` sets its password, unless the driver
/// does that too.
pub fn bootstrap_account(name: &str, update: Option<&str>) -> SystemAccount {
    let statements = AccountStatements { update: update.unwrap_or_default().into(), ..Default::default() };
    SystemAccount { statement: Some(statements), ..init_account(name) }
}

/// An account that the operator has the primary create. The statements may use `$NAME` and `$PASSWORD`.
pub fn provisioned_account(name: &str, statements: AccountStatements) -> SystemAccount {
    SystemAccount { init_account: false, statement: Some(statements), ..init_account(name) }
}
