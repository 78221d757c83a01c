//! An engine's config files that have parameters: validating the user's values, and writing them into the files.

use std::{cell::OnceCell, collections::BTreeMap};

use ashlar_api::{
    Action, ComponentDefinition, DynamicValues, ExecAction, FileTemplate,
    parameters::{FileFormat, FormatConfig, ParamConfigRenderer, ParametersDefinition, ParametersDefinitionSpec},
};
use ashlar_config::{Format, Schema, SchemaError, Setting};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_runtime::Context;
use ashlar_shared::{
    choices::{Choice, Choices},
    index,
    versions::Pattern,
};
use k8s_openapi::api::core::v1::ConfigMap;

use super::ParameterError;

/// One config file that has parameters.
struct File<'a> {
    template: &'a str,
    name: &'a str,
    format: Option<&'a FormatConfig>,
    definition: Option<&'a ParametersDefinition>,
    /// Parsing is slow, so the schema is parsed only once a user has set a value.
    schema: OnceCell<Result<Option<Schema>, SchemaError>>,
}

/// The files of one ComponentDefinition that a ParametersDefinition or a ParamConfigRenderer describes.
pub struct Catalog<'a> {
    engine: &'a str,
    files: Vec<File<'a>>,
}

/// One template's files, with the user's values merged in.
pub struct Merged {
    pub files: Labels,
    /// The files with only those values that need a restart. Pods restart when these change.
    pub at_start: Labels,
    /// Whether the user has set anything that needs a restart.
    pub has_static: bool,
    /// The values that the reconfigure action applies to a running engine.
    pub dynamic: DynamicValues,
}

pub fn format(config: Option<&FormatConfig>) -> Result<Format, ParameterError> {
    let config = config.ok_or(ParameterError::NoFormat)?;
    Ok(match config.format {
        FileFormat::Dotenv => Format::Dotenv,
        FileFormat::Hcl => return Err(ParameterError::Hcl),
        FileFormat::Ini => Format::Ini { section: config.ini_config.clone().unwrap_or_default().section_name },
        FileFormat::Json => Format::Json,
        FileFormat::Properties => Format::Properties,
        FileFormat::PropsPlus => Format::PropsPlus,
        FileFormat::PropsUltra => Format::PropsUltra,
        FileFormat::Redis => Format::Redis,
        FileFormat::Toml => Format::Toml,
        FileFormat::Xml => Format::Xml,
        FileFormat::Yaml => Format::Yaml,
    })
}

/// Parses the definition's schema. CUE takes precedence over OpenAPI.
pub fn schema(spec: &ParametersDefinitionSpec) -> Result<Option<Schema>, SchemaError> {
    match &spec.parameters_schema {
        Some(given) if !given.cue.trim().is_empty() => Schema::from_cue(&given.cue, &given.top_level_key).map(Some),
        given => given.as_ref().and_then(|given| given.open_api.as_ref()).map(Schema::from_open_api).transpose(),
    }
}

impl<'a> Catalog<'a> {
    pub fn of(ctx: &Context<'a>, engine: &'a ComponentDefinition) -> Self {
        let configs = &engine.spec.configs;
        let mut files = Vec::<File>::new();
        let applies = |pattern: &str, version: &str| {
            (version.is_empty() || version == engine.spec.service_version)
                && !pattern.is_empty()
                && Pattern::new(pattern).matches(engine.name())
        };
        let mut add = |template: &'a str, name: &'a str, format, definition| {
            if configs.iter().any(|config| config.name == template) && !files.iter().any(|file| file.is(template, name))
            {
                files.push(File { template, name, format, definition, schema: OnceCell::new() });
            }
        };
        if !configs.is_empty() {
            for definition in ctx.list::<ParametersDefinition>(&index::cluster_wide()) {
                let spec = &definition.spec;
                if configs.iter().any(|config| config.name == spec.template_name)
                    && applies(&spec.component_def, &spec.service_version)
                {
                    add(&spec.template_name, &spec.file_name, spec.file_format_config.as_ref(), Some(definition));
                }
            }
            let renderers =
                ctx.list::<ParamConfigRenderer>(&index::cluster_wide()).into_iter().map(|renderer| &renderer.spec);
            let template_with_file = |file: &str| {
                let has_file = |config: &FileTemplate| {
                    let source = ctx.get::<ConfigMap>(config.template_namespace(), &config.template);
                    source.and_then(|source| source.data.as_ref()).is_some_and(|files| files.contains_key(file))
                };
                configs
                    .iter()
                    .min_by_key(|config| (!has_file(config), config.external_managed != Some(true)))
                    .map_or("", |config| &config.name)
            };
            for renderer in renderers.filter(|renderer| applies(&renderer.component_def, &renderer.service_version)) {
                for file in &renderer.configs {
                    let mut named = renderer.parameters_defs.iter().filter_map(|name| ctx.get("", name));
                    let definition =
                        named.find(|definition: &&ParametersDefinition| definition.spec.file_name == file.name);
                    let template = if file.template_name.is_empty() {
                        template_with_file(&file.name)
                    } else {
                        &file.template_name
                    };
                    add(template, &file.name, file.file_format_config.as_ref(), definition);
                }
            }
        }
        Self { engine: engine.name(), files }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Whether any file of the template has parameters.
    pub fn covers(&self, template: &str) -> bool {
        self.of_template(template).next().is_some()
    }

    fn of_template(&self, template: &str) -> impl Iterator<Item = &File<'a>> {
        self.files.iter().filter(move |file| file.template == template)
    }

    /// The reload action of a KubeBlocks 1.0 definition, unless it needs that release's config sidecar.
    pub fn shell_trigger(&self, template: &str) -> Option<Action> {
        let mut triggers =
            self.of_template(template).filter_map(|file| file.rules()?.reload_action.as_ref()?.shell_trigger.as_ref());
        let trigger = triggers.find(|trigger| {
            trigger.script_config.is_none() && trigger.tools_setup.is_none() && !trigger.batch_reload
        })?;
        let exec = ExecAction { command: trigger.command.clone(), ..Default::default() };
        Some(Action { exec: Some(exec), ..Default::default() })
    }

    /// The file that a value belongs in. A key that no schema knows goes to the first file without a schema, or else to
    /// the first file, whose schema then rejects it.
    fn route(&self, choice: &Choice) -> Result<&File<'a>, ParameterError> {
        if let Some((template, name)) = &choice.place {
            let file = self.files.iter().find(|file| file.is(template, name));
            return file.ok_or_else(|| ParameterError::UnknownFile { template: template.clone(), file: name.clone() });
        }
        let mut fallback = self.files.first();
        for file in self.files.iter().rev() {
            if file.schema()?.is_none() {
                fallback = Some(file);
            }
        }
        let known =
            self.files.iter().find(|file| file.schema().ok().flatten().is_some_and(|schema| schema.knows(&choice.key)));
        known.or(fallback).ok_or_else(|| ParameterError::NoParameters { definition: self.engine.into() })
    }

    /// Checks the values that `new` adds or changes. Without `old` the engine has never run, so nothing is immutable.
    pub fn check(&self, old: Option<&Choices>, new: &Choices) -> Result<(), ParameterError> {
        let mut templates = new.templates.keys().chain(new.contents.keys().map(|(template, _)| template));
        if let Some(template) = templates.find(|template| !self.covers(template)) {
            return Err(ParameterError::UnknownTemplate(template.clone()));
        }
        for choice in new.values.iter().filter(|choice| old.is_none_or(|old| !old.values.contains(choice))) {
            let file = self.route(choice)?;
            let key = &choice.key;
            let value = choice.value.as_deref();
            file.format(&choice.section)?.check(key, value.unwrap_or_default())?;
            if let Some((schema, value)) = file.schema()?.zip(value).filter(|_| choice.is_managed) {
                schema.check(key, value)?;
            }
            let previous = old.and_then(|old| old.values.iter().rfind(|old_choice| old_choice.key == *key));
            if old.is_some() && file.is_immutable(key) && previous.is_none_or(|previous| previous.value != choice.value)
            {
                return Err(ParameterError::Immutable(key.clone()));
            }
        }
        Ok(())
    }

    /// Checks every setting that differs between two versions of a template's files, whatever changed it.
    pub fn compare(&self, template: &str, old: &Labels, new: &Labels, is_running: bool) -> Result<(), ParameterError> {
        for file in self.of_template(template).filter(|file| old.get(file.name) != new.get(file.name)) {
            let before = file.read(old).unwrap_or_default();
            let after = file.read(new)?;
            for key in before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key)) {
                if is_running && file.is_immutable(key) {
                    return Err(ParameterError::Immutable(key.clone()));
                }
                if let Some((schema, value)) = file.schema()?.filter(|schema| schema.knows(key)).zip(after.get(key)) {
                    schema.check(key, value)?;
                }
            }
        }
        Ok(())
    }

    /// Merges the settings of the user's files into the definition's. Files without parameters are replaced whole.
    pub fn overlay(&self, template: &str, files: &mut Labels, own: Labels) -> Result<(), ParameterError> {
        for (name, text) in &own {
            let merged = match self.files.iter().find(|file| file.is(template, name)).zip(files.get(name)) {
                Some((file, base)) => {
                    let settings = file.read(&own)?.into_iter().map(|(key, text)| file.edit(&key, Some(&text)));
                    file.format("")?.edit(base, &settings.collect::<Vec<_>>())?
                }
                None => text.clone(),
            };
            files.insert(name.clone(), merged);
        }
        Ok(())
    }

    /// The `defaultValues` that the user's `own` files do not set. They apply only to the ComponentDefinition of the
    /// same name, because an add-on's definition may match the same pattern and must keep its own settings.
    fn default_values(&self, template: &str, own: &Labels) -> Vec<Choice> {
        let mut defaults = Vec::new();
        for file in self.of_template(template) {
            let definition = file.definition.filter(|definition| definition.name() == self.engine);
            for (key, value) in definition.iter().flat_map(|definition| &definition.spec.default_values) {
                if file.is_dynamic(key) && file.read(own).is_ok_and(|own| !own.contains_key(key)) {
                    let place = Some((file.template.into(), file.name.into()));
                    defaults.push(Choice { place, ..Choice::new(key, Some(value)) });
                }
            }
        }
        defaults
    }

    /// Merges the user's values into `base`, the rendered files of a template. `own` are the user's files that went
    /// into `base`. `has_action` says whether a reconfigure action can apply a value to a running engine.
    pub fn merge(
        &self,
        template: &str,
        base: Labels,
        own: &Labels,
        choices: &Choices,
        has_action: bool,
    ) -> Result<Merged, ParameterError> {
        let mut latest: BTreeMap<_, (&File, &Choice)> = BTreeMap::new();
        let mut defaults = self.default_values(template, own);
        defaults.retain(|default| {
            has_action && !choices.values.iter().any(|own| own.key.eq_ignore_ascii_case(&default.key))
        });
        for choice in defaults.iter().chain(&choices.values) {
            let file = self.route(choice)?;
            latest.insert((file.template, file.name, &choice.section, &choice.key), (file, choice));
        }
        latest.retain(|_, (file, _)| file.template == template);
        let mut dynamic = DynamicValues::default();
        if has_action {
            for file in self.of_template(template) {
                // A file that cannot be read is reported once a value is to be written into it.
                dynamic
                    .defaults
                    .extend(file.read(&base).into_iter().flatten().filter(|(key, _)| file.triggers_action(key)));
            }
            for (file, choice) in latest.values() {
                if let Some(value) = &choice.value
                    && choice.section.is_empty()
                    && file.triggers_action(&choice.key)
                {
                    dynamic.values.insert(choice.key.clone(), value.clone());
                }
            }
        }
        let files = write(base.clone(), latest.values())?;
        // No action can unset a value in a running engine, so removing a value takes a restart.
        let needs_restart = |(file, choice): &&(&File, &Choice)| {
            let is_reloaded = (has_action || file.is_watched()) && choice.section.is_empty() && choice.value.is_some();
            !(is_reloaded && file.is_dynamic(&choice.key))
        };
        let at_start = write(base, latest.values().filter(needs_restart))?;
        let has_own_files = choices.templates.contains_key(template) || !choices.contents.is_empty();
        Ok(Merged {
            files,
            at_start,
            has_static: has_own_files || latest.values().any(|entry| needs_restart(&entry)),
            dynamic,
        })
    }
}

/// Writes values into their files. `choices` must be sorted by file and section.
fn write<'c>(
    mut files: Labels,
    choices: impl Iterator<Item = &'c (&'c File<'c>, &'c Choice)>,
) -> Result<Labels, ParameterError> {
    let choices: Vec<_> = choices.collect();
    for group in choices.chunk_by(|left, right| (left.0.name, &left.1.section) == (right.0.name, &right.1.section)) {
        let (file, first) = group[0];
        let edits: Vec<_> = group.iter().map(|(_, choice)| file.edit(&choice.key, choice.value.as_deref())).collect();
        let text = files.entry(file.name.into()).or_default();
        *text = file
            .format(&first.section)?
            .edit(text, &edits)
            .map_err(|error| ParameterError::in_file(file.name, error))?;
    }
    Ok(files)
}

impl<'a> File<'a> {
    fn is(&self, template: &str, name: &str) -> bool {
        (self.template, self.name) == (template, name)
    }

    fn rules(&self) -> Option<&'a ParametersDefinitionSpec> {
        self.definition.map(|definition| &definition.spec)
    }

    fn format(&self, section: &str) -> Result<Format, ParameterError> {
        match format(self.format).map_err(|error| ParameterError::in_file(self.name, error))? {
            Format::Ini { .. } if !section.is_empty() => Ok(Format::Ini { section: section.into() }),
            _ if !section.is_empty() => Err(ParameterError::NoSections { file: self.name.into() }),
            format => Ok(format),
        }
    }

    fn schema(&self) -> Result<Option<&Schema>, ParameterError> {
        let parsed = self.schema.get_or_init(|| self.rules().map_or(Ok(None), schema));
        let definition = self.definition.map_or("", AnyObject::name);
        parsed
            .as_ref()
            .map(Option::as_ref)
            .map_err(|error| ParameterError::InvalidSchema { definition: definition.into(), error: error.clone() })
    }

    fn read(&self, files: &Labels) -> Result<Labels, ParameterError> {
        let text = files.get(self.name).map_or("", String::as_str);
        self.format("")?.read(text).map_err(|error| ParameterError::in_file(self.name, error))
    }

    /// The edit that sets or removes a key. A value that an earlier schema accepted stays, even if this one rejects it.
    fn edit(&self, key: &str, value: Option<&str>) -> (String, Option<Setting>) {
        let checked = |text| self.schema().ok().flatten().and_then(|schema| schema.check(key, text).ok());
        (key.into(), value.map(|text| checked(text).unwrap_or_else(|| Setting::guess(text))))
    }

    fn is_immutable(&self, key: &str) -> bool {
        self.rules().is_some_and(|rules| lists(&rules.immutable_parameters, key))
    }

    fn is_dynamic(&self, key: &str) -> bool {
        self.rules().is_some_and(|ParametersDefinitionSpec { dynamic_parameters, static_parameters, .. }| {
            let is_implied = dynamic_parameters.is_empty() && !static_parameters.is_empty();
            (is_implied || lists(dynamic_parameters, key)) && !lists(static_parameters, key) && !self.is_immutable(key)
        })
    }

    /// Whether the reconfigure action runs when the key changes.
    fn triggers_action(&self, key: &str) -> bool {
        let tells_all = self.rules().is_some_and(|rules| rules.reload_static_params_before_restart == Some(true));
        self.is_dynamic(key) || (tells_all && !self.is_immutable(key))
    }

    /// Whether the engine reloads the file by itself.
    fn is_watched(&self) -> bool {
        self.rules().and_then(|rules| rules.reload_action.as_ref()).is_some_and(|action| action.auto_trigger.is_some())
    }
}

fn lists(names: &[String], key: &str) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(key))
}
