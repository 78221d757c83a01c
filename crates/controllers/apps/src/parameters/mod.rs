//! Parameters: which files a definition lets users set, what they have chosen, and how a request adds to that.
//!
//! A ComponentParameter is the one record of a Component's settings. The Component's planner merges it into the files,
//! and the InstanceSet's takes them to the pods.

mod assign;
mod catalog;
mod request;

use ashlar_api::parameters::{ComponentParameter, ComponentParameterStatus, ParameterPhase};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::choices::Choices;

pub use self::{
    assign::{Assignment, Verdict},
    catalog::{Catalog, Merged, format, schema},
    request::plan as plan_request,
};

/// While there is a Component, that reports.
pub fn plan_unclaimed(ctx: &mut Context, object: &ComponentParameter) {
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
