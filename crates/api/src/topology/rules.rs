//! What the API server enforces on topology kinds, as CEL rules in their CRDs. The operator checks all but
//! immutability again, since objects may have been stored under other CRDs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{JSONSchemaProps, ValidationRule};
use serde_json::Value;

/// The most partitions that a SuperStream can have.
pub const MAX_PARTITIONS: i64 = 1024;

/// Which value an immutable field counts as having while it is left out.
#[derive(Clone, Copy)]
enum Unset {
    /// The empty string.
    Empty,
    False,
    /// The default in the field's schema.
    Default,
    /// Any value, so the field may be added or removed later.
    Anything,
    /// No value, so the field may be neither added nor removed.
    Nothing,
}

/// The paths in a kind's spec that cannot be changed.
fn immutable_fields(kind: &str) -> Vec<(&'static str, Unset)> {
    use Unset::*;
    let name = ("name", Empty);
    let vhost = ("vhost", Default);
    let mut fields = match kind {
        "Queue" => {
            vec![name, vhost, ("type", Empty), ("durable", Anything), ("autoDelete", False), ("arguments", Nothing)]
        }
        "Exchange" => vec![name, vhost, ("type", Default), ("durable", False), ("autoDelete", False)],
        "Vhost" => vec![name],
        "Policy" | "OperatorPolicy" | "Federation" | "Shovel" | "SuperStream" => vec![name, vhost],
        _ => Vec::new(),
    };
    fields.extend([
        ("rabbitmqClusterReference.name", Empty),
        ("rabbitmqClusterReference.namespace", Empty),
        ("rabbitmqClusterReference.connectionSecret", Nothing),
    ]);
    fields
}

/// The first field whose change from the spec `old` to the spec `new` the CRD would refuse.
pub fn immutable_change(kind: &str, old: &Value, new: &Value) -> Option<&'static str> {
    let differs = |(path, unset): &(&str, Unset)| {
        let [old, new] = [old, new].map(|spec| path.split('.').fold(spec, |value, step| &value[step]));
        if old.is_null() == new.is_null() {
            return old != new;
        }
        let given = if old.is_null() { new } else { old };
        match unset {
            Unset::Empty => given != "",
            Unset::False => given != false,
            Unset::Default => given != if *path == "vhost" { "/" } else { "direct" },
            Unset::Anything => false,
            Unset::Nothing => true,
        }
    };
    immutable_fields(kind).into_iter().find(differs).map(|(path, _)| path)
}

/// The CEL rule that forbids a change to a field.
fn immutability_rule(path: &str, unset: Unset) -> String {
    let [new, old] = ["self", "oldSelf"].map(|root| format!("{root}.{}", path.replace("namespace", "__namespace__")));
    let equal_with_default = |zero| format!("(has({new}) ? {new} : {zero}) == (has({old}) ? {old} : {zero})");
    match unset {
        Unset::Empty => equal_with_default("''"),
        Unset::False => equal_with_default("false"),
        Unset::Default => format!("{new} == {old}"),
        Unset::Anything => format!("!has({new}) || !has({old}) || {new} == {old}"),
        Unset::Nothing => format!("has({new}) == has({old}) && (!has({new}) || {new} == {old})"),
    }
}

/// The CEL expression for a string field that is set and not empty.
fn is_given(field: &str) -> String {
    format!("(has(self.{field}) && self.{field} != '')")
}

/// Each CEL rule for a kind's spec, with its message.
fn rules(kind: &str) -> Vec<(String, String)> {
    let mut rules = Vec::new();
    let mut add = |rule: String, message: &str| rules.push((rule, message.to_owned()));
    add(
        format!("{} != has(self.rabbitmqClusterReference.connectionSecret)", is_given("rabbitmqClusterReference.name")),
        "rabbitmqClusterReference needs exactly one of name and connectionSecret",
    );
    for (path, unset) in immutable_fields(kind) {
        add(immutability_rule(path, unset), &format!("{path} cannot be changed"));
    }
    match kind {
        "Queue" => add(
            "!has(self.type) || self.type != 'quorum' || !has(self.durable) || self.durable".into(),
            "a quorum queue must be durable",
        ),
        "Permission" | "TopicPermission" => add(
            format!("{} != has(self.userReference)", is_given("user")),
            "exactly one of user and userReference is needed",
        ),
        "Shovel" => {
            for side in ["src", "dest"] {
                let address = is_given(&format!("{side}Address"));
                add(
                    format!("!has(self.{side}Protocol) || self.{side}Protocol != 'amqp10' || {address}"),
                    &format!("{side}Protocol amqp10 needs {side}Address"),
                );
            }
        }
        "SchemaReplication" => add(
            format!(
                "!has(self.secretBackend) || !has(self.secretBackend.vault) || ({} && {})",
                is_given("secretBackend.vault.secretPath"),
                is_given("endpoints")
            ),
            "secretBackend.vault needs secretPath and endpoints",
        ),
        "SuperStream" => {
            let [new, old] =
                ["self", "oldSelf"].map(|spec| format!("(has({spec}.routingKeys) ? size({spec}.routingKeys) : 0)"));
            add("self.partitions >= oldSelf.partitions".into(), "partitions can only grow");
            add(format!("({new} == 0) == ({old} == 0)"), "routingKeys cannot be given or removed later");
            // CEL has no cheap prefix test on lists, and no routing key holds a NUL.
            let [keys, old_keys] =
                ["self", "oldSelf"].map(|spec| format!(r"({spec}.routingKeys.join('\x00') + '\x00')"));
            add(
                format!("{old} == 0 || {new} == 0 || {keys}.startsWith({old_keys})"),
                "routingKeys can only be appended to",
            );
        }
        _ => {}
    }
    rules
}

/// Adds the rules to a kind's schema, and takes the other kinds' fields out of its status.
pub(crate) fn complete(kind: &str, schema: &mut JSONSchemaProps) {
    let parts = schema.properties.get_or_insert_default();
    if let Some(spec) = parts.get_mut("spec") {
        let rule = |(rule, message)| ValidationRule { rule, message: Some(message), ..Default::default() };
        spec.x_kubernetes_validations = Some(rules(kind).into_iter().map(rule).collect());
    }
    let own: &[&str] = match kind {
        "Binding" | "Permission" | "TopicPermission" => &["declared"],
        "Queue" => &["brokerID", "durable"],
        "Exchange" | "Shovel" => &["brokerID"],
        "SuperStream" => &["partitions"],
        "User" => &["credentials", "declared", "username"],
        _ => &[],
    };
    let is_kept = |name: &str| ["conditions", "observedGeneration", "waits"].contains(&name) || own.contains(&name);
    if let Some(fields) = parts.get_mut("status").and_then(|status| status.properties.as_mut()) {
        fields.retain(|name, _| is_kept(name));
    }
}
