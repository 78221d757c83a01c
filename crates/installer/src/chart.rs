//! The Helm chart. Its templates are the one source of an installation: Helm renders them, and so does [`render`].

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ashlar_api::keys::label;
use ashlar_client::engines::{self, Engine, STORAGE};
use ashlar_manifests::{self as manifest, Manifest};
use ashlar_model::OPERATOR_NAMESPACE;
use schemars::generate::SchemaSettings;
use serde_json::json;

use crate::objects::{self, BrokerCrd};
use crate::values::{self, Values};

const DESCRIPTION: &str = include_str!("../../../charts/ashlar/Chart.yaml");
const GUARDS: &str = include_str!("../../../charts/ashlar/templates/guards.yaml");
const MONITORING: &str = include_str!("../../../charts/ashlar/templates/monitoring.yaml");
const OPERATOR: &str = include_str!("../../../charts/ashlar/templates/operator.yaml");
const RBAC: &str = include_str!("../../../charts/ashlar/templates/rbac.yaml");

/// A path in the chart, and its text.
type File = (String, String);

/// Renders everything but the CRDs and the namespace.
pub fn render(values: &Values, namespace: &str) -> Result<Vec<Manifest>> {
    let data = json!({"Values": values, "Release": {"Namespace": namespace}});
    let mut manifests = Vec::new();
    for (path, template) in templates()? {
        manifests.extend(manifest::parse(&path, &ashlar_config::render_objects(&path, &template, &data)?)?);
    }
    Ok(manifests)
}

/// Writes the chart into a folder, which must be empty.
pub fn write(folder: &Path, broker: BrokerCrd) -> Result<()> {
    // Helm would install what an older chart had left there.
    let is_empty = fs::read_dir(folder).into_iter().flatten().next().is_none();
    ensure!(is_empty, "the folder {} is not empty", folder.display());
    let schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<Values>();
    let mut files = templates()?;
    files.extend([
        ("Chart.yaml".into(), DESCRIPTION.into()),
        ("values.yaml".into(), values::defaults()),
        ("values.schema.json".into(), ashlar_client::text::json_text(&schema)?),
        ("templates/guards.yaml".into(), GUARDS.into()),
    ]);
    // Without indentation, because Helm keeps the whole chart in one Secret of at most 1 MiB.
    let crds = objects::crds(broker)?;
    files.extend(crds.iter().map(|crd| (format!("crds/{}.yaml", crd.name), format!("---\n{}\n", crd.body))));
    for (path, text) in files {
        let path = folder.join(path);
        let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn templates() -> Result<Vec<File>> {
    let mut files = vec![("templates/rbac.yaml".into(), RBAC.into())];
    let definitions = engines::definitions()?;
    let engines =
        Engine::all().into_iter().map(|engine| (engine.to_string(), format!("(has \"{engine}\" .Values.engines)")));
    for (part, condition) in engines.chain([(STORAGE.into(), "true".into())]) {
        let own = definitions.iter().filter(|manifest| manifest.body["metadata"]["labels"][label::PART] == part);
        let objects: String = own.map(as_template).collect();
        let text =
            format!("{{{{- if and (has \"clusters\" .Values.controllers) {condition} }}}}\n{objects}{{{{- end }}}}\n");
        files.push((format!("templates/{part}.yaml"), text));
    }
    files.push(("templates/monitoring.yaml".into(), MONITORING.into()));
    files.push(("templates/operator.yaml".into(), OPERATOR.into()));
    Ok(files)
}

/// A definition as a chart template. The Go templates inside it are escaped, and Helm is told to keep it, because
/// databases still need it after an uninstall.
fn as_template(definition: &Manifest) -> String {
    let mut object = definition.body.clone();
    object["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into();
    let text = object.to_string().replace("{{", r#"{{ "{{" }}"#);
    // The comment makes Helm read the object as YAML, and so allow the lines that follow it.
    let kind = &definition.kind.kind;
    let name = &definition.name;
    let text = text.replace(&format!("\"{OPERATOR_NAMESPACE}\""), "{{ toJson .Release.Namespace }}");
    format!("---\n# {kind} {name}\n{text}\n")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;

    use super::*;

    fn rendered(values: &str, namespace: &str) -> Vec<Manifest> {
        render(&Values::new(&manifest::parse_mapping("values", values).unwrap()).unwrap(), namespace).unwrap()
    }

    fn grants(role: &Manifest) -> BTreeSet<[&str; 3]> {
        let words = |rule, field| Value::get(rule, field).unwrap().as_array().unwrap().iter().flat_map(Value::as_str);
        let rules = role.body["rules"].as_array().unwrap().iter();
        let pairs = rules.flat_map(|rule| {
            words(rule, "apiGroups").flat_map(move |a| words(rule, "resources").map(move |b| (rule, a, b)))
        });
        pairs.flat_map(|(rule, group, kind)| words(rule, "verbs").map(move |verb| [group, kind, verb])).collect()
    }

    #[test]
    fn the_chart_has_the_programs_version() {
        let description = manifest::parse_mapping("Chart.yaml", DESCRIPTION).unwrap();
        assert_eq!([&description["version"], &description["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
    }

    #[test]
    fn definitions_pass_through_unchanged_and_every_object_is_labelled_and_made_once() {
        let manifests = rendered(
            "{watchNamespaces: [a, a, ashlar-system], podMonitor: {enabled: true, labels: {a: b}}}",
            OPERATOR_NAMESPACE,
        );
        let mut seen = BTreeSet::new();
        for manifest in &manifests {
            assert!(seen.insert((&manifest.kind.kind, &manifest.namespace, &manifest.name)), "{manifest}");
            assert!(manifest.body["metadata"]["labels"][label::PART].is_string(), "{manifest}");
        }
        for mut definition in engines::definitions().unwrap() {
            definition.body["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into();
            assert!(manifests.iter().any(|manifest| manifest.body == definition.body), "{definition}");
        }
    }

    #[test]
    fn another_namespace_leaves_no_trace_of_the_default_one() {
        for manifest in rendered("watchNamespaces: [a]", "1e3") {
            assert!(!manifest.body.to_string().contains(OPERATOR_NAMESPACE), "{manifest}");
            assert!(matches!(manifest.namespace.as_deref(), None | Some("1e3" | "a")), "{manifest}");
        }
    }

    #[test]
    fn with_watched_namespaces_each_right_is_granted_where_its_kind_lives() {
        let manifests = rendered("watchNamespaces: [a]", "own");
        for role in manifests.iter().filter(|manifest| manifest.kind.kind == "ClusterRole") {
            for [group, resource, _] in grants(role) {
                let is_meant = |kind: &&ashlar_planner::Kind| {
                    kind.resource().group == group && resource.split('/').next() == Some(&kind.resource().plural)
                };
                let is_namespaced =
                    ashlar_planner::Kind::ALL.iter().find(is_meant).is_some_and(|kind| kind.is_namespaced());
                assert_eq!(is_namespaced, role.name == "ashlar-operator-namespaced", "{resource} in {role}");
            }
        }
    }

    #[test]
    fn the_operator_may_escalate_only_for_add_ons() {
        for (values, is_wanted) in [("{}", false), ("addOnRoles: false", false), ("addOnRoles: true", true)] {
            let manifests = rendered(values, "own");
            let roles = manifests.iter().filter(|manifest| manifest.kind.kind.ends_with("Role"));
            let verbs = BTreeSet::from_iter(roles.flat_map(grants).map(|[.., verb]| verb));
            assert_eq!([verbs.contains("escalate"), verbs.contains("bind")], [is_wanted; 2], "{values}");
            assert!(manifests.iter().all(|manifest| manifest.body["spec"]["policyRules"].is_null()));
        }
    }

    #[test]
    fn the_values_for_vault_become_flags_and_files() {
        let pod = |values| {
            let deployment = rendered(values, "own").into_iter().find(|manifest| manifest.kind.kind == "Deployment");
            deployment.unwrap().body["spec"]["template"]["spec"].take()
        };
        assert!(!pod("vault: {caSecretName: ca}").to_string().contains("vault"));
        assert!(pod("vault: {address: 'http://v'}")["volumes"].is_null());

        let pod = pod("vault: {address: 'https://v', namespace: team, caSecretName: ca, allowedNamespaces: ['*']}");
        let args = pod["containers"][0]["args"].as_array().unwrap().iter().flat_map(Value::as_str);
        assert_eq!(
            Vec::from_iter(args.filter_map(|arg| arg.strip_prefix("--vault-"))),
            [
                "address=https://v",
                "role=messaging-topology-operator",
                "auth-path=auth/kubernetes",
                "namespace=team",
                "ca-file=/vault/ca.crt",
                "allowed-namespaces=*"
            ]
        );
        assert_eq!(pod["containers"][0]["volumeMounts"][0]["mountPath"], "/vault");
        assert_eq!(pod["volumes"][0]["projected"]["sources"][0]["secret"]["name"], "ca");
    }

    #[test]
    fn the_topology_controller_alone_gets_no_engine_and_no_right_to_pods_or_roles() {
        let manifests = rendered("controllers: [topology]", "own");
        assert!(manifests.iter().all(|manifest| manifest.body["metadata"]["labels"][label::PART] == "operator"));
        let grants = grants(manifests.iter().find(|manifest| manifest.kind.kind == "ClusterRole").unwrap());
        assert!(grants.contains(&["rabbitmq.com", "queues", "watch"]));
        assert!(grants.iter().all(|[_, resource, _]| !["pods", "clusterroles"].contains(resource)));
    }
}
