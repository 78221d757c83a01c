//! Engine parameters: the files that a definition lets users set, the values they set, and requests to change those.
//!
//! A ComponentParameter is the only record of a Component's settings. The Component's controller merges it into the
//! config files, and the InstanceSet's controller applies those to the pods.

mod assign;
mod catalog;
mod error;
mod request;

use ashlar_api::parameters::{ComponentParameter, ComponentParameterStatus, ParameterPhase};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::choices::Choices;

pub use self::{
    assign::{Assignment, AssignmentStatus},
    catalog::{Catalog, Merged, format, schema},
    error::ParameterError,
    request::reconcile as reconcile_request,
};

/// Reports that a ComponentParameter has no Component. If it has one, the Component's controller writes its status.
pub fn report_missing_component(ctx: &mut Context, object: &ComponentParameter) {
    let component = Key::new(Kind::Component, object.namespace(), object.name());
    if !ctx.exists(&component) {
        let new = ComponentParameterStatus {
            phase: Some(ParameterPhase::Pending),
            message: component.missing().with_remedy("The two must have the same name.").to_string(),
            observed_generation: object.metadata.generation,
            ..object.status.clone().unwrap_or_default()
        };
        ctx.report(object, object.status.as_ref(), &new, Vec::new());
    }
}
