//! Keys under `ashlar.dev/` that are misspelt, are on the wrong kind or have a bad value. Each would do nothing.

use std::collections::BTreeMap;

use ashlar_api::{
    Durability, Reason, Wait,
    keys::{self, KeyInfo, ValueType, annotation, label},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::{Context, Event};
use serde_json::json;

use crate::conditions::MISCONFIGURED;

const DOMAIN: &str = "ashlar.dev";
/// Longer keys get no suggestion, because a comparison costs the product of the two lengths.
const LONGEST_TYPO: usize = 64;
const MAX_LISTED: usize = 8;
/// The start of the annotation's value on an object that has never been acted on.
const REFUSED: &str = "refused: ";

/// A label or annotation that would do nothing.
pub struct KeyMistake {
    /// `labels` or `annotations`.
    pub list: &'static str,
    pub key: String,
    pub message: String,
}

/// The mistakes among these labels and annotations. `place` is the name of a kind, or `ComponentSpec`.
pub fn key_mistakes(
    place: &str,
    labels: Option<&BTreeMap<String, String>>,
    annotations: Option<&BTreeMap<String, String>>,
) -> Vec<KeyMistake> {
    let mut found = Vec::new();
    for (list, noun, given, own, other) in [
        ("labels", "label", labels, label::ALL, annotation::ALL),
        ("annotations", "annotation", annotations, annotation::ALL, label::ALL),
    ] {
        for (key, value) in given.into_iter().flatten().filter(|(key, _)| is_meant_for_us(key)) {
            let fault = match own.iter().find(|info| info.key == key) {
                Some(declared) => misplacement(declared, place).or_else(|| bad_value(declared.value_type, value)),
                None if other.iter().any(|info| info.key == key) => Some(format!("does nothing among the {list}")),
                None => Some(format!("is not known{}", suggestion(key))),
            };
            let mistake = |fault| KeyMistake { list, key: key.clone(), message: format!("the {noun} {key} {fault}") };
            found.extend(fault.map(mistake));
        }
    }
    found
}

/// The mistakes in an object's own metadata.
pub fn mistakes(object: &dyn AnyObject) -> Vec<KeyMistake> {
    let metadata = object.metadata();
    key_mistakes(&object.kind().to_string(), metadata.labels.as_ref(), metadata.annotations.as_ref())
}

impl KeyMistake {
    /// `parent` is the path of what holds the labels and annotations, with a dot at its end.
    pub fn wait(&self, object: &Key, parent: &str) -> Wait {
        let (message, remedy) = match self.message.split_once("; did") {
            Some((fault, question)) => (fault, format!("Did{question}")),
            None => (self.message.as_str(), "Correct it, or remove it.".into()),
        };
        object.invalid(message).with_remedy(remedy).at(format!("{parent}{}", self.list))
    }
}

fn ours() -> impl Iterator<Item = &'static str> {
    annotation::ALL.iter().filter_map(|info| info.key.strip_prefix(DOMAIN)?.strip_prefix('/'))
}

/// Whether the key is in our domain, or has one of our names under a domain that is nearly ours.
fn is_meant_for_us(key: &str) -> bool {
    let Some((domain, name)) = key.split_once('/') else { return false };
    let is_near = || domain.starts_with("ashlar.") || strsim::damerau_levenshtein(domain, DOMAIN) <= 2;
    domain == DOMAIN || (domain.len() <= DOMAIN.len() + 2 && ours().any(|own| own == name) && is_near())
}

fn suggestion(key: &str) -> String {
    let name = key.split_once('/').map_or(key, |(_, name)| name).to_lowercase();
    let distance = |own: &'static str| {
        let edits = strsim::damerau_levenshtein(&name, own);
        let is_part = name.len() >= 5 && (own.contains(&name) || name.contains(own));
        (is_part || edits <= own.len().div_ceil(3)).then_some((edits, own))
    };
    let nearest = ours().filter(|_| name.len() <= LONGEST_TYPO).filter_map(distance).min();
    nearest.map(|(_, own)| format!("; did you mean {DOMAIN}/{own}?")).unwrap_or_default()
}

fn misplacement(declared: &KeyInfo, place: &str) -> Option<String> {
    let is_topology = place.parse().is_ok_and(Kind::is_topology);
    let is_here = |known: &&str| *known == place || (*known == "Topology" && is_topology);
    if declared.kinds.is_empty() || declared.kinds.iter().any(is_here) {
        return None;
    }
    let describe = |place: &&str| match *place {
        "ComponentSpec" => "a component's annotations".to_owned(),
        "Topology" => "a Queue, Vhost or the like".to_owned(),
        kind => format!("the kind {kind}"),
    };
    Some(format!("does nothing here; it is for {}", Vec::from_iter(declared.kinds.iter().map(describe)).join(", or ")))
}

fn bad_value(value_type: ValueType, value: &str) -> Option<String> {
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || b"-.".contains(&c))
    };
    let (is_good, wanted) = match value_type {
        ValueType::Text => return None,
        ValueType::Flag => (keys::flag(value).is_some(), "true or false"),
        ValueType::Number => (value.trim().parse::<u64>().is_ok(), "a whole number"),
        ValueType::Name => (is_name(value), "the name of an object"),
        ValueType::Namespaces => (
            value
                .split(',')
                .map(str::trim)
                .all(|namespace| namespace.is_empty() || namespace == "*" || is_name(namespace)),
            "namespaces with commas between them, or *",
        ),
        ValueType::Json => (serde_json::from_str::<serde::de::IgnoredAny>(value).is_ok(), "JSON"),
        ValueType::Durability => (value.trim().parse::<Durability>().is_ok(), "Preferred, Required or Asynchronous"),
    };
    // The value is left out, since it may be a passphrase in place of its Secret's name.
    (!is_good).then(|| format!("must be {wanted}"))
}

/// The object and the text of its mistakes. None for a Cluster, which has a condition for them, and for an InstanceSet,
/// which only has copies of its Component's.
fn subject<'a>(ctx: &Context<'a>, key: &Key) -> Option<(&'a dyn AnyObject, String)> {
    if matches!(key.kind, Kind::Cluster | Kind::InstanceSet) {
        return None;
    }
    let object = ctx.get_any(key).filter(|object| !object.is_terminating())?;
    Some((
        object,
        Vec::from_iter(mistakes(object).into_iter().take(MAX_LISTED).map(|mistake| mistake.message)).join("; "),
    ))
}

/// Keeps a user's new object from being acted on while it has a mistake. Returns whether the object is refused.
pub(crate) fn refuse(ctx: &mut Context, key: &Key, report: fn(&mut Context, &Key, Wait)) -> bool {
    // A request fails instead, since others queue behind it. A ComponentParameter is acted on by its Component.
    let is_exempt = matches!(key.kind, Kind::OpsRequest | Kind::ComponentParameter);
    let Some((object, text)) = subject(ctx, key).filter(|(_, text)| !text.is_empty() && !is_exempt) else {
        return false;
    };
    let is_users = object.controller().is_none() && object.annotation(annotation::ORIGIN).is_none();
    let is_new = || object.metadata().finalizers.is_none() && object.to_json()["status"].is_null();
    let was_refused = object.annotation(annotation::MISCONFIGURED).is_some_and(|value| value.starts_with(REFUSED));
    if !(is_users && (was_refused || is_new())) {
        return false;
    }
    // The annotation comes first, because an object with a status would count as one that is in use.
    let event = Event::warning(Reason::InvalidSpec, &text);
    if ctx.annotate(object, annotation::MISCONFIGURED, &format!("{REFUSED}{text}"), Some(event)) {
        report(ctx, key, key.invalid(text).with_remedy(""));
    }
    true
}

/// Warns of the mistakes of an object that is in use, with an Event and with an annotation. The object goes on working.
pub fn warn(ctx: &mut Context, key: &Key) {
    match subject(ctx, key).filter(|_| ctx.is_settled()) {
        Some((object, text)) if !text.is_empty() => {
            ctx.annotate(object, annotation::MISCONFIGURED, &text, Some(Event::warning(MISCONFIGURED, &text)));
        }
        Some((object, _)) if object.annotation(annotation::MISCONFIGURED).is_some() => {
            ctx.patch(object, json!({"metadata": {"annotations": {annotation::MISCONFIGURED: null}}}), None);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_place_of_a_key_is_a_kind() {
        for place in annotation::ALL.iter().chain(label::ALL).flat_map(|info| info.kinds) {
            assert!(place.parse::<Kind>().is_ok() || ["ComponentSpec", "Topology"].contains(place), "{place}");
        }
    }

    #[test]
    fn a_key_that_would_do_nothing_is_named_with_the_reason() {
        for (place, key, value, words) in [
            ("Cluster", "ashlar.dev/durabilty", "Required", "did you mean ashlar.dev/durability?"),
            ("Cluster", "ashlar.dev/passphrase", "key", "did you mean ashlar.dev/backup-passphrase?"),
            ("Cluster", "ashlar.io/paused", "true", "did you mean ashlar.dev/paused?"),
            ("Cluster", "ashlar.dev/xyzzy", "", "is not known"),
            ("Cluster", "ashlar.dev/protected", "true", "it is for the kind InstanceSet"),
            ("Cluster", "ashlar.dev/part", "a", "does nothing among the annotations"),
            ("Cluster", "ashlar.dev/paused", "yes", "must be true or false"),
            ("Cluster", "ashlar.dev/durability", "strict", "must be Preferred, Required or Asynchronous"),
            ("Cluster", "ashlar.dev/backup-passphrase", "Open Sesame", "must be the name of an object"),
            ("ComponentSpec", "ashlar.dev/verify", "true", "it is for the kind Cluster, or the kind Backup"),
            ("Secret", "ashlar.dev/allowed-namespaces", "a b", "with commas"),
            ("Cluster", "ashlar.dev/paused", "True", ""),
            ("Cluster", "example.com/paused", "maybe", ""),
            ("Queue", "ashlar.dev/paused", "false", ""),
            ("Secret", "ashlar.dev/allowed-namespaces", "a, b", ""),
        ] {
            let found = key_mistakes(place, None, Some(&[(key.to_owned(), value.to_owned())].into()));
            let message = found.first().map_or("", |mistake| mistake.message.as_str());
            assert!(message.contains(words) && message.is_empty() == words.is_empty(), "{key}: {message}");
        }
    }
}
