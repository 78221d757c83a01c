//! The custom resources that Ashlar serves, with their names and labels.
//!
//! As in the Go types that these manifests were written for, an empty string, list or map means "not set".

/// Gives structs the derives and the JSON conventions that all API types share.
macro_rules! api_structs {
    ($($item:item)*) => {$(
        #[serde_with::apply(
            Option => #[serde(default, skip_serializing_if = "Option::is_none")],
            String => #[serde(default, skip_serializing_if = "String::is_empty")],
            Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")],
            BTreeMap => #[serde(default, skip_serializing_if = "BTreeMap::is_empty")],
            bool => #[serde(default, skip_serializing_if = "std::ops::Not::not")],
        )]
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase")]
        $item
    )*};
}

/// The same for enums whose values are plain strings.
macro_rules! api_enums {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $item
    )*};
}

mod action;
pub mod backup;
mod cluster;
mod component;
mod component_definition;
mod crd;
mod definitions;
mod failover;
mod instance_set;
pub mod keys;
pub mod names;
pub mod operations;
pub mod ops_definition;
pub mod parameters;
mod reason;
mod rollout;
mod settings;
mod status;
pub mod topology;
mod vars;

pub use action::*;
pub use cluster::*;
pub use component::*;
pub use component_definition::*;
pub use crd::{Served, crds, served};
pub use definitions::*;
pub use failover::*;
pub use instance_set::*;
pub use reason::{Reason, ReasonInfo};
pub use rollout::*;
pub use settings::*;
pub use status::*;
pub use vars::*;

/// Marks a field that manifests must give, of a type that is otherwise optional.
pub type Required<T> = T;

fn one() -> i32 {
    1
}
