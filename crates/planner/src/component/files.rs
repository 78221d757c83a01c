//! Config and script templates, rendered into ConfigMaps.

use std::collections::BTreeSet;

use ashlar_api::{ConfigOverride, FileTemplate, InstanceConfig, Reason, Wait, keys::label, names};
use k8s_openapi::api::core::v1::{ConfigMap, ConfigMapVolumeSource, Volume};

use super::{Subject, scope, vars::Vars};
use crate::{
    AnyObject, Kind, deletion,
    digest::digest,
    kind::{Labels, labels},
    pass::Pass,
};

const DEFAULT_MODE: i32 = 0o444;

#[derive(Default)]
pub struct Files {
    pub volumes: Vec<Volume>,
    pub configs: Vec<InstanceConfig>,
}

/// Returns the files once all of them are stored, so that no pod is recreated before its files are.
pub fn provide(pass: &mut Pass, subject: &Subject, vars: &Vars) -> Option<Files> {
    let configs = subject.defined.configs.iter().map(|template| (template, true));
    let (mut files, mut names, mut is_stored) = (Files::default(), BTreeSet::new(), true);
    for (template, is_config) in configs.chain(subject.defined.scripts.iter().map(|template| (template, false))) {
        let own = subject.settings.configs.iter().find(|own| is_config && own.name == template.name);
        let stored = store(pass, subject, template, own, vars);
        let Some(stored) = pass.attempt(stored) else {
            is_stored = false;
            continue;
        };
        names.insert(stored.name());
        if !template.volume_name.is_empty() {
            let default_mode = template.default_mode.or(Some(DEFAULT_MODE));
            let source = ConfigMapVolumeSource { name: stored.name().into(), default_mode, ..Default::default() };
            files.volumes.push(Volume {
                name: template.volume_name.clone(),
                config_map: Some(source),
                ..Default::default()
            });
        }
        if is_config {
            let given = own.map(|own| own.config_hash.clone()).filter(|hash| !hash.is_empty());
            files.configs.push(InstanceConfig {
                name: template.name.clone(),
                config_hash: given.unwrap_or_else(|| digest(&(&stored.data, &stored.binary_data))),
                restart: own.and_then(|own| own.restart).or(template.restart_on_file_change).unwrap_or_default(),
                ..Default::default()
            });
        }
    }
    // A pod of an earlier definition needs its files until it is replaced.
    let is_current = super::Precondition::RuntimeReady.holds(pass, subject.object);
    let mounted =
        subject.set.iter().flat_map(|set| &set.spec.template.spec).flat_map(|spec| spec.volumes.iter().flatten());
    names.extend(mounted.filter_map(|volume| Some(volume.config_map.as_ref()?.name.as_str())));
    for live in deletion::owned(pass, subject.object, &scope(subject.object), &[Kind::ConfigMap]) {
        if is_stored && is_current && !live.label(label::FILE_TEMPLATE).is_empty() && !names.contains(live.name()) {
            pass.delete(live, None);
        }
    }
    is_stored.then_some(files)
}

fn store<'a>(
    pass: &mut Pass<'a>,
    subject: &Subject,
    template: &FileTemplate,
    own: Option<&ConfigOverride>,
    vars: &Vars,
) -> Result<&'a ConfigMap, Wait> {
    let replacement = own.and_then(|own| own.config_map.as_ref());
    let replacement =
        replacement.map(|source| pass.require::<ConfigMap>(subject.namespace(), &source.name)).transpose()?;
    if own.and_then(|own| own.external_managed).or(template.external_managed) == Some(true) {
        return replacement.ok_or_else(|| {
            let message = format!("config {} is externalManaged, and parameters are not supported yet", template.name);
            subject
                .object
                .key()
                .wait(Reason::Unsupported, message)
                .with_remedy("Give its files in configs[].configMap.")
        });
    }
    let namespace = if template.namespace.is_empty() { "default" } else { &template.namespace };
    let source = replacement.map_or_else(|| pass.require::<ConfigMap>(namespace, &template.template), Ok)?;

    let mut data: Labels = vars.literals.clone();
    data.extend(template.variables.iter().filter_map(|it| Some((it.name.clone(), it.default_value.clone()?))));
    data.extend(own.into_iter().flat_map(|own| own.variables.clone()));
    let render = |(name, text): (&String, &String)| match ashlar_config::render(name, text, &data) {
        Ok(rendered) => Ok((name.clone(), rendered)),
        Err(error) => {
            Err(source.key().wait(Reason::TemplateFailed, error.to_string()).with_remedy("Correct the template."))
        }
    };
    let rendered = source.data.iter().flatten().map(render).collect::<Result<Labels, Wait>>()?;

    let mut metadata = subject.child(&names::join(subject.name(), &template.name));
    let marks = labels([(label::APP_COMPONENT, subject.definition.name()), (label::FILE_TEMPLATE, "true")]);
    metadata.labels.get_or_insert_default().extend(marks);
    pass.ensure(ConfigMap { metadata, data: Some(rendered), binary_data: source.binary_data.clone(), immutable: None })
}
