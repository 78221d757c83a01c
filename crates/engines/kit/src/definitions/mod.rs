//! Builders for the parts that most definitions have.
//!
//! Released definitions are made with these, so a change to what one returns would restart users' pods. An engine
//! that needs something else overrides the field: `Container { env, ..driver_container(name, image) }`.

mod component;
mod pod;
mod topology;
mod vars;

use std::collections::BTreeMap;

pub use self::{component::*, pod::*, topology::*, vars::*};

pub fn strings(items: &[&str]) -> Vec<String> {
    items.iter().map(|&item| item.to_owned()).collect()
}

pub fn annotations<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> BTreeMap<String, String> {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}
