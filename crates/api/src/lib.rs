//! The custom resources that Ashlar serves, with their names and labels.
//!
//! As in the Go types that these manifests were written for, an empty string, list or map means "not set".
//!
//! The doc comments of fields and enum values are written for users: they become the descriptions in the CRDs and the
//! pages under `docs/reference`. They use the JSON names of fields, and a test fails if one is missing. After a change,
//! run `UPDATE_EXPECT=1 cargo test -p ashlar-planner`.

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

/// Gives enums whose values are plain strings the derives that all API types share.
macro_rules! api_enums {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $item
    )*};
}

mod action;
pub mod backup;
mod clients;
mod cluster;
mod component;
mod component_definition;
mod crd;
pub mod database;
mod definitions;
mod failover;
mod instance_set;
pub mod keys;
pub mod legacy;
pub mod names;
pub mod operations;
pub mod ops_definition;
pub mod parameters;
mod reason;
mod rollout;
pub mod schema;
mod settings;
mod status;
pub mod topology;
mod vars;

pub use action::*;
pub use clients::*;
pub use cluster::*;
pub use component::*;
pub use component_definition::*;
pub use crd::Served;
pub use definitions::*;
pub use failover::*;
pub use instance_set::*;
pub use reason::{Reason, ReasonInfo};
pub use rollout::*;
pub use settings::*;
pub use status::*;
pub use vars::*;

/// Opts a string, list, map or boolean out of the rule that an empty value is left out. The field is then always
/// serialized, and manifests must give it unless it has a `#[serde(default)]`.
pub type Required<T> = T;

fn one() -> i32 {
    1
}
