//! What `ashlar up` installs: the CRDs, the operator with its permissions, and the built-in engines.

use std::env;

use anyhow::{Context, Result, ensure};
use ashlar_sandbox::Sandbox;
use serde_json::Value;

use crate::manifest::{self, Manifest};

const IMAGE_REPOSITORY: &str = "local/ashlar";
/// Built-in definitions keep their names from one release to the next, while their contents change.
const SKIP_IMMUTABLE_CHECK: &str = "apps.kubeblocks.io/skip-immutable-check";

pub fn crds() -> Result<Vec<Value>> {
    Ok(ashlar_api::crds().iter().map(serde_json::to_value).collect::<Result<_, _>>()?)
}

/// Everything but the operator itself, which needs a node.
pub fn foundation() -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for crd in crds()? {
        manifest::collect("built-in CRDs", &Default::default(), crd, &mut manifests)?;
    }
    manifests.extend(manifest::parse("built-in namespace.yaml", include_str!("namespace.yaml"))?);
    manifests.extend(manifest::parse("built-in rbac.yaml", include_str!("rbac.yaml"))?);
    manifests.extend(engines()?);
    Ok(manifests)
}

pub fn engines() -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for text in ashlar_engines::manifests() {
        for mut manifest in manifest::parse("built-in engine", text)? {
            manifest.body["metadata"]["annotations"][SKIP_IMMUTABLE_CHECK] = "true".into();
            manifests.push(manifest);
        }
    }
    Ok(manifests)
}

pub fn operator(image: &str) -> Result<Vec<Manifest>> {
    manifest::parse("built-in operator.yaml", &include_str!("operator.yaml").replace("$IMAGE", image))
}

/// Makes an image of the operator and the agent that were built with this program, and returns its name.
pub async fn build_image(sandbox: &Sandbox) -> Result<String> {
    let own_path = env::current_exe().context("cannot find this program's folder")?;
    let [operator, agent] = ["ashlar-operator", "ashlar-agent"].map(|name| own_path.with_file_name(name));
    for program in [&operator, &agent] {
        let path = program.display();
        ensure!(program.is_file(), "{path} is missing; `cargo build` and `cargo install` put it beside ashlar");
    }
    let files = [("/ashlar-operator", operator.as_path()), ("/ashlar-agent", agent.as_path())];
    sandbox.image_from_files(IMAGE_REPOSITORY, &files).await.context("cannot build the operator's image")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn built_in_manifests_parse_and_no_two_are_the_same_object() {
        let mut seen = HashSet::new();
        for manifest in foundation().unwrap().into_iter().chain(operator("local/ashlar:1").unwrap()) {
            let identity = (manifest.kind.clone(), manifest.namespace.clone(), manifest.name.clone());
            assert!(seen.insert(identity), "{manifest}");
        }
    }

    #[test]
    fn printed_crds_read_back_as_they_were() {
        let crds = crds().unwrap();
        let read = manifest::parse("crds", &serde_saphyr::to_string_multiple(&crds).unwrap()).unwrap();
        assert_eq!(read.len(), crds.len());
        // A whole number loses its point when read, as it does for kubectl.
        let text = |value: &Value| value.to_string().replace(".0,", ",").replace(".0}", "}");
        for (read, crd) in read.iter().zip(&crds) {
            assert!(text(&read.body) == text(crd), "{read}");
        }
    }
}
