//! The Component controller: from a definition and a user's settings to an InstanceSet and the objects its pods need.

mod access;
mod accounts;
mod actions;
mod availability;
mod checks;
mod files;
mod host_ports;
mod image_check;
mod images;
pub mod mistakes;
mod parameters;
mod plugins;
mod pod;
mod pod_spec;
mod rbac;
mod rendering;
mod services;
mod status;
mod teardown;
mod tls;
mod upgrades;
mod vars;
mod volumes;
mod workload;

use ashlar_api::{
    Cluster, Component, ComponentDefinition, ComponentDefinitionSpec, ComponentSettings, InstanceSet,
    InstanceSetStatus, Membership, Reason, SidecarDefinition, Var, Wait,
    keys::{finalizer, label},
};
use ashlar_kinds::{AnyObject, Labels, labels};
use ashlar_runtime::{Context, Scope};
use ashlar_shared::{
    index,
    lookup::cluster_of,
    ordinals::{self, Instance},
    precondition::Precondition,
    validate,
};
use k8s_openapi::{api::core::v1::Volume, apimachinery::pkg::apis::meta::v1::ObjectMeta};

pub use self::{actions::run as run_action, image_check::IMAGE_FIELD};

/// A Component with the definitions that it names, and the related objects that exist.
struct ResolvedComponent<'a> {
    object: &'a Component,
    settings: &'a ComponentSettings,
    definition: &'a ComponentDefinition,
    /// The spec of `definition`.
    defined: &'a ComponentDefinitionSpec,
    sidecars: Vec<&'a SidecarDefinition>,
    cluster: Option<&'a Cluster>,
    set: Option<&'a InstanceSet>,
    /// The pods that the spec asks for.
    instances: Vec<Instance>,
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a Component) {
    if object.is_terminating() {
        teardown::reconcile(ctx, object);
        return status::report(ctx, object, false);
    }
    let resolved = if ctx.add_finalizer(object, finalizer::COMPONENT) {
        let observed = ResolvedComponent::observe(ctx, object);
        ctx.attempt(observed)
    } else {
        None
    };
    if resolved.is_none() {
        tls::renew_certificate(ctx, object);
    }
    let mut change = None;
    let spec = resolved.as_ref().and_then(|resolved| ensure(ctx, resolved, &mut change));
    let is_applied = workload::apply(ctx, object, resolved.as_ref().zip(spec));
    if let Some(resolved) = resolved.filter(|_| !ctx.repair_only) {
        actions::post_provision(ctx, &resolved);
        accounts::provision(ctx, &resolved);
        if let Some(change) = change {
            parameters::report(ctx, &resolved, change, is_applied);
        }
    }
    status::report(ctx, object, is_applied);
}

/// Validates a Component that has not been written yet.
pub fn dry_run<'a>(ctx: &Context<'a>, object: &'a Component) -> Result<(), Wait> {
    let resolved = ResolvedComponent::of(ctx, object)?;
    validate::usable(resolved.definition, resolved.definition.status.as_ref().map(|status| &status.common))?;
    checks::check(ctx, &resolved)
}

/// Checks that the existing data survives a Component that has not been written yet, and that its image and its access
/// can be worked out. Ignores all other faults, which the Component reports itself.
pub fn check_data<'a>(ctx: &Context<'a>, object: &'a Component) -> Result<(), Wait> {
    let Ok(resolved) = ResolvedComponent::of(ctx, object) else { return Ok(()) };
    upgrades::check(ctx, &resolved)?;
    images::check(ctx, &resolved)?;
    access::check(&resolved)?;
    plugins::check(&resolved)?;
    pod_spec::check(&resolved)?;
    volumes::check(&resolved)?;
    volumes::check_scale_in(&resolved)
}

/// Recreates the missing objects that a Component's pods need, and changes nothing else.
fn repair<'a>(ctx: &mut Context<'a>, object: &'a Component) {
    ctx.repair_only = true;
    if let Ok(resolved) = ResolvedComponent::observe(ctx, object) {
        ensure(ctx, &resolved, &mut None);
    }
}

/// Creates the objects that the pods need, carrying on past a failure where it can. Returns the InstanceSet's spec
/// once all of its inputs are stored.
fn ensure<'a>(
    ctx: &mut Context<'a>,
    resolved: &ResolvedComponent<'a>,
    change: &mut Option<parameters::ParameterChange<'a>>,
) -> Option<ashlar_api::InstanceSetSpec> {
    rbac::ensure(ctx, resolved);
    accounts::ensure(ctx, resolved);
    services::ensure(ctx, resolved);
    let certificate = tls::ensure(ctx, resolved);
    let certificate = ctx.attempt(certificate);
    let ports = host_ports::allocate(ctx, resolved);
    let ports = ctx.attempt(ports)?;
    let vars = vars::resolve(ctx, resolved);
    let vars = ctx.attempt(vars)?;
    let is_stored = vars.store(ctx, resolved);
    let inputs = rendering::Inputs { resolved, vars: &vars, ports: &ports };
    let mut files = files::ensure(ctx, resolved, &inputs, change)?;
    let certificate = certificate?;
    files.configs.extend(certificate.configs);
    files.annotations.extend(certificate.annotations);
    let spec = workload::build(ctx, resolved, &vars, &files, &ports);
    let spec = ctx.attempt(spec).filter(|_| is_stored && !ctx.repair_only)?;
    let admitted = image_check::admit(ctx, resolved, &spec);
    ctx.attempt(admitted).map(|()| spec)
}

impl<'a> ResolvedComponent<'a> {
    fn of(ctx: &Context<'a>, object: &'a Component) -> Result<Self, Wait> {
        let definition = ctx.require::<ComponentDefinition>("", &object.spec.comp_def)?;
        Ok(Self {
            object,
            settings: &object.spec.settings,
            definition,
            defined: &definition.spec,
            sidecars: object
                .spec
                .sidecars
                .iter()
                .map(|sidecar| ctx.require("", &sidecar.sidecar_def))
                .collect::<Result<_, _>>()?,
            cluster: cluster_of(ctx, object),
            set: ctx.get(object.namespace(), object.name()),
            instances: ordinals::of_component(ctx, object)?,
        })
    }

    /// Resolves and validates a Component. If its definition is not usable, an existing workload is only repaired.
    fn observe(ctx: &mut Context<'a>, object: &'a Component) -> Result<Self, Wait> {
        let resolved = Self::of(ctx, object)?;
        let definition = resolved.definition;
        let usable = validate::usable(definition, definition.status.as_ref().map(|status| &status.common));
        let is_usable = |sidecar: &&SidecarDefinition| {
            validate::usable(*sidecar, sidecar.status.as_ref().map(|status| &status.common))
        };
        if let Err(wait) = usable.and_then(|()| resolved.sidecars.iter().try_for_each(is_usable)) {
            if resolved.set.is_none() {
                return Err(wait);
            }
            ctx.wait(wait);
            ctx.repair_only = true;
        }
        checks::check(ctx, &resolved)?;
        // A Cluster writes its status once it has created all the Components that it can. Until then, an optional var
        // would miss the siblings that do not exist yet.
        let is_current = |cluster: &&Cluster| {
            cluster.status.as_ref().is_some_and(|status| status.observed_generation == cluster.metadata.generation)
        };
        if let Some(cluster) = resolved.cluster.filter(|cluster| resolved.set.is_none() && !is_current(cluster)) {
            return Err(cluster.key().wait(Reason::Reconciling, "its components are being created"));
        }
        Ok(resolved)
    }

    fn name(&self) -> &'a str {
        self.object.name()
    }

    fn namespace(&self) -> &'a str {
        self.object.namespace()
    }

    /// The vars of the definition, then those of the sidecars.
    fn vars(&self) -> impl Iterator<Item = &'a Var> {
        self.defined.vars.iter().chain(self.sidecars.iter().flat_map(|sidecar| &sidecar.spec.vars))
    }

    /// The InstanceSet's status, if it describes the InstanceSet's current generation.
    fn workload(&self) -> Option<&'a InstanceSetStatus> {
        let set = self.set?;
        set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation)
    }

    /// Whether any pod has ever served.
    fn has_served(&self) -> bool {
        let mut records = self.set.iter().flat_map(|set| &set.status).flat_map(|status| &status.instance_status);
        records.any(|record| record.membership == Some(Membership::Member))
    }

    /// The volumes in the InstanceSet's current pod template.
    fn mounted(&self) -> impl Iterator<Item = &'a Volume> + use<'a> {
        self.set.into_iter().flat_map(|set| &set.spec.template.spec).flat_map(|spec| spec.volumes.iter().flatten())
    }

    fn invalid(&self, message: impl Into<String>) -> Wait {
        self.object.key().invalid(message)
    }

    /// The metadata of an owned object, with the definition's labels and annotations.
    fn child(&self, name: &str) -> ObjectMeta {
        let mut labels = self.defined.labels.clone();
        labels.extend(base_labels(self.object));
        ObjectMeta { annotations: Some(self.defined.annotations.clone()), ..self.object.child(name, labels) }
    }

    /// The definition's labels, then the user's, then ours.
    fn all_labels(&self) -> Labels {
        [self.defined.labels.clone(), self.settings.labels.clone(), base_labels(self.object)]
            .into_iter()
            .flatten()
            .collect()
    }

    fn all_annotations(&self) -> Labels {
        self.defined.annotations.clone().into_iter().chain(self.settings.annotations.clone()).collect()
    }
}

fn base_labels(component: &Component) -> Labels {
    let own = |name| (name, component.label(name));
    labels([(label::MANAGED_BY, label::MANAGER), own(label::INSTANCE), own(label::COMPONENT)])
}

fn scope(component: &Component) -> Scope {
    index::component(component.namespace(), component.name())
}
