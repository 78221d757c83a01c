//! Component: from a definition and a user's settings to an InstanceSet and all that its pods need.

mod accounts;
mod actions;
mod availability;
mod checks;
mod files;
mod host_ports;
pub mod mistakes;
mod parameters;
mod pod;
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

pub use self::actions::run as run_action;

/// A Component with what it is made from.
struct Subject<'a> {
    object: &'a Component,
    settings: &'a ComponentSettings,
    definition: &'a ComponentDefinition,
    defined: &'a ComponentDefinitionSpec,
    sidecars: Vec<&'a SidecarDefinition>,
    cluster: Option<&'a Cluster>,
    set: Option<&'a InstanceSet>,
    instances: Vec<Instance>,
}

pub fn plan<'a>(ctx: &mut Context<'a>, object: &'a Component) {
    if object.is_terminating() {
        teardown::plan(ctx, object);
        return status::report(ctx, object, false);
    }
    let subject = ctx.add_finalizer(object, finalizer::COMPONENT).then(|| Subject::observe(ctx, object));
    let subject = subject.and_then(|subject| ctx.attempt(subject));
    if subject.is_none() {
        tls::keep_valid(ctx, object);
    }
    let mut course = None;
    let spec = subject.as_ref().and_then(|subject| provide(ctx, subject, &mut course));
    let is_applied = workload::apply(ctx, object, subject.as_ref().zip(spec));
    if let Some(subject) = subject.filter(|_| !ctx.repair_only) {
        actions::post_provision(ctx, &subject);
        accounts::provision(ctx, &subject);
        course.into_iter().for_each(|course| parameters::report(ctx, &subject, course, is_applied));
    }
    status::report(ctx, object, is_applied);
}

/// What would be refused in a Component that is not written yet.
pub fn rehearse<'a>(ctx: &Context<'a>, object: &'a Component) -> Result<(), Wait> {
    let subject = Subject::of(ctx, object)?;
    validate::usable(subject.definition, subject.definition.status.as_ref().map(|status| &status.common))?;
    checks::check(ctx, &subject)
}

/// What the data that exists has against a Component that is not written yet. Other faults are the Component's to report.
pub fn check_data<'a>(ctx: &Context<'a>, object: &'a Component) -> Result<(), Wait> {
    let Ok(subject) = Subject::of(ctx, object) else { return Ok(()) };
    upgrades::check(ctx, &subject)?;
    volumes::check(&subject)?;
    volumes::check_scale_in(&subject)
}

fn repair<'a>(ctx: &mut Context<'a>, object: &'a Component) {
    ctx.repair_only = true;
    if let Ok(subject) = Subject::observe(ctx, object) {
        provide(ctx, &subject, &mut None);
    }
}

/// Makes what pods need, each part whatever becomes of the others. Returns the workload once its inputs are in place.
fn provide<'a>(
    ctx: &mut Context<'a>,
    subject: &Subject<'a>,
    course: &mut Option<parameters::Course<'a>>,
) -> Option<ashlar_api::InstanceSetSpec> {
    rbac::provide(ctx, subject);
    accounts::provide(ctx, subject);
    services::provide(ctx, subject);
    let certificate = tls::provide(ctx, subject);
    let certificate = ctx.attempt(certificate);
    let ports = host_ports::allocate(ctx, subject);
    let ports = ctx.attempt(ports)?;
    let vars = vars::resolve(ctx, subject);
    let vars = ctx.attempt(vars)?;
    let is_stored = vars.store(ctx, subject);
    let inputs = rendering::Inputs { subject, vars: &vars, ports: &ports };
    let (mut files, certificate) = files::provide(ctx, subject, &inputs, course).zip(certificate)?;
    files.configs.extend(certificate.configs);
    files.annotations.extend(certificate.annotations);
    let spec = workload::build(ctx, subject, &vars, &files, &ports);
    ctx.attempt(spec).filter(|_| is_stored && !ctx.repair_only)
}

impl<'a> Subject<'a> {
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
                .map(|it| ctx.require("", &it.sidecar_def))
                .collect::<Result<_, _>>()?,
            cluster: cluster_of(ctx, object),
            set: ctx.get(object.namespace(), object.name()),
            instances: ordinals::of_component(ctx, object)?,
        })
    }

    fn observe(ctx: &mut Context<'a>, object: &'a Component) -> Result<Self, Wait> {
        let subject = Self::of(ctx, object)?;
        let definition = subject.definition;
        let usable = validate::usable(definition, definition.status.as_ref().map(|status| &status.common));
        let is_usable = |it: &&SidecarDefinition| validate::usable(*it, it.status.as_ref().map(|it| &it.common));
        if let Err(wait) = usable.and_then(|()| subject.sidecars.iter().try_for_each(is_usable)) {
            subject.set.ok_or(wait.clone())?;
            ctx.wait(wait);
            ctx.repair_only = true;
        }
        checks::check(ctx, &subject)?;
        // A Cluster reports once it has created all that it can. Before that, optional vars would miss siblings.
        let is_current =
            |it: &&Cluster| it.status.as_ref().is_some_and(|s| s.observed_generation == it.metadata.generation);
        if let Some(cluster) = subject.cluster.filter(|cluster| subject.set.is_none() && !is_current(cluster)) {
            return Err(cluster.key().wait(Reason::Reconciling, "its members are being created"));
        }
        Ok(subject)
    }

    fn name(&self) -> &'a str {
        self.object.name()
    }

    fn namespace(&self) -> &'a str {
        self.object.namespace()
    }

    /// The definition's, then its sidecars'.
    fn vars(&self) -> impl Iterator<Item = &'a Var> {
        self.defined.vars.iter().chain(self.sidecars.iter().flat_map(|it| &it.spec.vars))
    }

    /// The InstanceSet's status, if that is about its present spec.
    fn workload(&self) -> Option<&'a InstanceSetStatus> {
        let set = self.set?;
        set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation)
    }

    /// Whether any pod has ever served.
    fn has_members(&self) -> bool {
        let mut records = self.set.iter().flat_map(|set| &set.status).flat_map(|status| &status.instance_status);
        records.any(|record| record.membership == Some(Membership::Member))
    }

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
