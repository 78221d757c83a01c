//! Images that follow from a ComponentVersion's `imageRules`: those of unlisted patch releases, and those with
//! extensions.

use std::collections::BTreeSet;

use ashlar_api::{ComponentDefinition, ComponentVersion, ImageRule};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;

use super::{Pattern, compare_names, compile_cached};
use crate::index;

/// The rules that apply to one definition, in their order.
pub struct ImageRules<'a>(Vec<&'a ImageRule>);

impl<'a> ImageRules<'a> {
    pub fn of(ctx: &Context<'a>, definition: &ComponentDefinition) -> Self {
        let all = ctx.list::<ComponentVersion>(&index::cluster_wide());
        let applies =
            |rule: &&ImageRule| rule.comp_defs.iter().any(|pattern| Pattern::new(pattern).matches(definition.name()));
        Self(all.into_iter().flat_map(|versions| &versions.spec.image_rules).filter(applies).collect())
    }

    /// The extensions that need another image than the usual one.
    pub fn extensions(&self) -> BTreeSet<&'a str> {
        self.0.iter().flat_map(|rule| &rule.extensions).map(String::as_str).collect()
    }

    /// The image of this version that has all of these extensions, if there is one.
    pub fn image(&self, version: &str, extensions: &[String]) -> Option<String> {
        self.0.iter().find_map(|rule| apply(rule, version, extensions))
    }
}

/// The image that the rule gives this version, if it has these extensions.
pub fn apply(rule: &ImageRule, version: &str, extensions: &[String]) -> Option<String> {
    let has_all = extensions.iter().all(|name| rule.extensions.contains(name));
    if !has_all || compare_names(version, &rule.min_version).is_lt() {
        return None;
    }
    let mut image = String::new();
    compile_cached(&rule.versions)?.captures(version)?.expand(&rule.image, &mut image);
    Some(image)
}
