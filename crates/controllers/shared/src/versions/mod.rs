//! From a pattern and a version to a definition and its images.

pub mod image_rules;

use std::{
    cell::RefCell,
    cmp::Ordering,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use ashlar_api::{ComponentDefinition, ComponentVersion, Reason, Release, Wait, legacy::successors};
use ashlar_kinds::{AnyObject, Key, Kind, Object};
use ashlar_runtime::Context;
use regex::{Regex, RegexBuilder};

use self::image_rules::ImageRules;
use crate::index;

const MAX_CACHED: usize = 256;
const MAX_CACHED_BYTES: usize = 64 << 10;

/// A prefix of a definition's name, or a regular expression found anywhere in it.
pub struct Pattern<'a> {
    text: &'a str,
    regex: Option<Arc<Regex>>,
}

impl<'a> Pattern<'a> {
    pub fn new(text: &'a str) -> Self {
        let is_regex = text.contains(|c| r"\.+*?()|[]{}^$".contains(c));
        Self { text, regex: is_regex.then(|| compile_cached(text)).flatten() }
    }

    pub fn matches(&self, name: &str) -> bool {
        name.starts_with(self.text) || self.matches_without_prefix(name)
    }

    pub fn matches_without_prefix(&self, name: &str) -> bool {
        name == self.text || self.regex.as_ref().is_some_and(|regex| regex.is_match(name))
    }
}

/// Compiles a user's expression, with a limit on its size.
pub fn compile(expression: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(expression).size_limit(1 << 20).build()
}

/// Every reconcile asks for the same few expressions. Large ones are not cached, so that users cannot fill the memory.
fn compile_cached(expression: &str) -> Option<Arc<Regex>> {
    thread_local!(static CACHE: RefCell<HashMap<String, Arc<Regex>>> = RefCell::default());
    CACHE.with_borrow_mut(|cache| {
        if let Some(regex) = cache.get(expression) {
            return Some(regex.clone());
        }
        let Ok(small) = RegexBuilder::new(expression).size_limit(MAX_CACHED_BYTES).build() else {
            return compile(expression).ok().map(Arc::new);
        };
        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        Some(cache.entry(expression.into()).or_insert(small.into()).clone())
    })
}

/// Compares runs of digits as numbers, so that `x-1.10` follows `x-1.9`.
pub fn compare_names(left: &str, right: &str) -> Ordering {
    fn runs(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = text.as_bytes().chunk_by(|left, right| left.is_ascii_digit() && right.is_ascii_digit());
        runs.map(|run| (run.len(), run))
    }
    runs(left).cmp(runs(right))
}

/// Compares semantic versions, and any others as [`compare_names`] does.
pub fn compare_versions(left: &str, right: &str) -> Ordering {
    let parse = |text: &str| semver::Version::parse(text.trim_start_matches('v')).ok();
    parse(left).zip(parse(right)).map_or_else(|| compare_names(left, right), |(left, right)| left.cmp(&right))
}

/// The definitions that a pattern selects, the preferred one last. An exact name selects nothing else.
pub fn candidates<'a, T: Object>(ctx: &Context<'a>, pattern: &str) -> Result<Vec<&'a T>, Wait> {
    if let Some(exact) = ctx.get("", pattern) {
        return Ok(vec![exact]);
    }
    let matcher = Pattern::new(pattern);
    let mut found = ctx.list::<T>(&index::cluster_wide());
    found.retain(|definition| matcher.matches(AnyObject::name(*definition)) && !definition.is_terminating());
    found.sort_by(|left, right| compare_names(AnyObject::name(*left), AnyObject::name(*right)));
    if found.is_empty() {
        let wait = Key::new(T::KIND, "", pattern).wait(Reason::MissingObject, "no definition matches this name");
        return Err(wait.with_remedy("Install the definition, or correct the name."));
    }
    Ok(found)
}

/// Whether a pattern still selects the definition that was chosen earlier.
pub fn still_selects(ctx: &Context, kind: Kind, pattern: &str, chosen: &str) -> bool {
    pattern == chosen || (Pattern::new(pattern).matches(chosen) && !ctx.exists(&Key::new(kind, "", pattern)))
}

/// Whether a built-in definition takes the place of one that is not installed, such as another chart version of it.
pub fn stands_in(ctx: &Context, definition: &ComponentDefinition, missing: &str) -> bool {
    let own = successors::definition(definition.name()).unwrap_or(definition.name());
    successors::definition(missing) == Some(own)
        && crate::pods::has_driver(&definition.spec.runtime)
        && !ctx.exists(&Key::new(Kind::ComponentDefinition, "", missing))
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub definition: String,
    pub version: String,
}

/// Chooses a definition and a version. `pinned` stays for as long as it fits, so installing a definition upgrades
/// nothing.
pub fn choose(ctx: &Context, pattern: &str, version: &str, pinned: Option<&Choice>) -> Result<Choice, Wait> {
    let is_kept = |pinned: &&Choice| {
        still_selects(ctx, Kind::ComponentDefinition, pattern, &pinned.definition)
            || ctx.get("", &pinned.definition).is_some_and(|definition| stands_in(ctx, definition, pattern))
    };
    if let Some(pinned) = pinned.filter(|pinned| version.is_empty() || version == pinned.version).filter(is_kept) {
        return Ok(pinned.clone());
    }
    let mut offers = Vec::new();
    let definitions = candidates::<ComponentDefinition>(ctx, pattern).or_else(|wait| {
        let mut built_in = ctx.list::<ComponentDefinition>(&index::cluster_wide());
        built_in.retain(|definition| stands_in(ctx, definition, pattern) && !definition.is_terminating());
        built_in.sort_by(|left, right| compare_names(left.name(), right.name()));
        if built_in.is_empty() { Err(wait.at("componentDef")) } else { Ok(built_in) }
    })?;
    for definition in definitions {
        let releases = releases(ctx, definition).into_iter().map(|release| &release.service_version);
        let is_derived = !version.is_empty() && ImageRules::of(ctx, definition).image(version, &[]).is_some();
        let versions = releases.chain([&definition.spec.service_version]).map(String::as_str);
        let versions = versions.chain(is_derived.then_some(version));
        offers.extend(versions.map(|version| Choice { definition: definition.name().into(), version: version.into() }));
    }
    // Stable, so the preferred definition stays last among those that offer a version.
    offers.sort_by(|left, right| compare_versions(&left.version, &right.version));
    let fitting = offers.iter().filter(|offer| version.is_empty() || offer.version == version);
    let similarity =
        |offer: &&Choice| pinned.map(|pinned| (pinned.version == offer.version, pinned.definition == offer.definition));
    // A ComponentVersion's prefix can take in a sibling definition, for whose containers it has no images.
    let has_images = |offer: &&Choice| {
        ctx.get("", &offer.definition).is_some_and(|definition| images(ctx, definition, &offer.version).is_ok())
    };
    let best = fitting.max_by_key(similarity).map(|best| {
        let mut equals =
            offers.iter().filter(|offer| offer.version == best.version && similarity(offer) == similarity(&best));
        equals.rfind(has_images).unwrap_or(best)
    });
    best.cloned().ok_or_else(|| {
        let mut known: Vec<&str> = offers.iter().rev().map(|offer| offer.version.as_str()).collect();
        known.dedup();
        let message = format!("it has no version {version}; it has {}", known.join(", "));
        let wait = Key::new(Kind::ComponentDefinition, "", pattern).wait(Reason::InvalidSpec, message);
        wait.with_remedy("Set serviceVersion to one of them, or add the version to the ComponentVersion.")
            .at("serviceVersion")
    })
}

fn releases<'a>(ctx: &Context<'a>, definition: &ComponentDefinition) -> Vec<&'a Release> {
    let mut found = Vec::new();
    for versions in ctx.list::<ComponentVersion>(&index::cluster_wide()) {
        for rule in &versions.spec.compatibility_rules {
            if rule.comp_defs.iter().any(|pattern| Pattern::new(pattern).matches(definition.name())) {
                found.extend(versions.spec.releases.iter().filter(|release| rule.releases.contains(&release.name)));
            }
        }
    }
    found
}

/// The versions that are listed for the definitions that a pattern selects, oldest first.
pub fn listed<'a>(ctx: &Context<'a>, pattern: &str) -> Vec<&'a str> {
    let definitions = candidates::<ComponentDefinition>(ctx, pattern).unwrap_or_default();
    let releases = definitions.into_iter().flat_map(|definition| releases(ctx, definition));
    let mut versions = Vec::from_iter(releases.map(|release| release.service_version.as_str()));
    versions.sort_by(|left, right| compare_versions(left, right));
    versions
}

/// Whether a release, or the definition itself, has images for this version.
pub fn is_listed(ctx: &Context, definition: &ComponentDefinition, version: &str) -> bool {
    version == definition.spec.service_version
        || releases(ctx, definition).iter().any(|release| release.service_version == version)
}

/// The image of each container, and of each action that a release names (in lower case).
pub fn images(
    ctx: &Context,
    definition: &ComponentDefinition,
    version: &str,
) -> Result<BTreeMap<String, String>, Wait> {
    let all = releases(ctx, definition);
    let mut fitting: Vec<&Release> = all.iter().copied().filter(|release| release.service_version == version).collect();
    fitting.sort_by(|left, right| compare_names(&left.name, &right.name));
    let released = fitting.iter().flat_map(|release| &release.images);
    let mut images: BTreeMap<_, _> = released.map(|(name, image)| (name.to_lowercase(), image.clone())).collect();
    if fitting.is_empty() && version != definition.spec.service_version {
        let engine = definition.spec.runtime.containers.first().map(|container| container.name.clone());
        images.extend(engine.zip(ImageRules::of(ctx, definition).image(version, &[])));
    }
    let is_known = !fitting.is_empty() || !images.is_empty();
    for container in crate::pods::containers(&definition.spec.runtime) {
        // A helper that no release knows has one image for all versions.
        let is_helper = is_known && !all.iter().any(|release| release.images.contains_key(&container.name));
        let own = container.image.as_ref().filter(|_| is_helper || version == definition.spec.service_version);
        if !images.contains_key(&container.name) {
            let message = format!("container {} has no image for version {version}", container.name);
            let missing =
                || definition.key().wait(Reason::InvalidSpec, message).with_remedy("Add it to a ComponentVersion.");
            images.insert(container.name.clone(), own.ok_or_else(missing)?.clone());
        }
    }
    Ok(images)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_names_and_versions_compare_as_numbers() {
        assert!(compare_names("x-1.9", "x-1.10").is_lt());
        assert!(compare_versions("2.9.0", "2.10.0").is_lt());
        assert!(compare_versions("2.0.0-rc.1", "2.0.0").is_lt());
        assert!(compare_versions("9.6", "16.2").is_lt());
    }

    #[test]
    fn a_pattern_is_a_prefix_or_an_unanchored_expression() {
        assert!(Pattern::new("redis").matches("redis-sentinel-7"));
        assert!(!Pattern::new("sentinel").matches("redis-sentinel-7"));
        assert!(Pattern::new(r"sentinel-\d").matches("redis-sentinel-7"));
        assert!(!Pattern::new("(").matches("redis"));
    }

    #[test]
    fn only_so_many_small_expressions_are_kept_and_a_large_one_still_matches() {
        let first = compile_cached("^a").unwrap();
        assert!(Arc::ptr_eq(&first, &compile_cached("^a").unwrap()));
        (0..MAX_CACHED).for_each(|number| _ = compile_cached(&format!("^{number}")));
        let large = compile_cached(r"^\w{5}$").unwrap();
        assert_eq!([&first, &large].map(Arc::strong_count), [1, 1]);
        assert!(large.is_match("redis"));
    }
}
