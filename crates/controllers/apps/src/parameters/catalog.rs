//! The files of one engine that have parameters, what they may hold, and writing choices into them.

use std::{cell::OnceCell, collections::BTreeMap};

use ashlar_api::{
    Action, ComponentDefinition, DynamicValues, ExecAction, FileTemplate,
    parameters::{FileFormat, FormatConfig, ParamConfigRenderer, ParametersDefinition, ParametersDefinitionSpec},
};
use ashlar_config::{Format, Schema, Setting};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_runtime::Context;
use ashlar_shared::{
    choices::{Choice, Choices},
    index,
    versions::Pattern,
};
use k8s_openapi::api::core::v1::ConfigMap;

struct File<'a> {
    template: &'a str,
    name: &'a str,
    format: Option<&'a FormatConfig>,
    definition: Option<&'a ParametersDefinition>,
    /// Parsed only once somebody has chosen something.
    schema: OnceCell<Result<Option<Schema>, String>>,
}

pub struct Catalog<'a> {
    engine: &'a str,
    files: Vec<File<'a>>,
}

/// One template's files, with the choices in them.
pub struct Merged {
    pub files: Labels,
    /// The same without the choices that need no restart.
    pub at_start: Labels,
    pub has_static: bool,
    pub dynamic: DynamicValues,
}

pub fn format(config: Option<&FormatConfig>) -> Result<Format, String> {
    let config = config.ok_or("it has no fileFormatConfig")?;
    Ok(match config.format {
        FileFormat::Dotenv => Format::Dotenv,
        FileFormat::Hcl => return Err("the format hcl is not supported".into()),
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

pub fn schema(spec: &ParametersDefinitionSpec) -> Result<Option<Schema>, String> {
    let schema = match &spec.parameters_schema {
        Some(given) if !given.cue.trim().is_empty() => Schema::from_cue(&given.cue, &given.top_level_key).map(Some),
        given => given.as_ref().and_then(|it| it.open_api.as_ref()).map(Schema::from_open_api).transpose(),
    };
    schema.map_err(|error| error.to_string())
}

impl<'a> Catalog<'a> {
    pub fn of(ctx: &Context<'a>, engine: &'a ComponentDefinition) -> Self {
        let configs = &engine.spec.configs;
        let mut files = Vec::<File>::new();
        let is_meant = |pattern: &str, version: &str| {
            (version.is_empty() || version == engine.spec.service_version)
                && !pattern.is_empty()
                && Pattern::new(pattern).matches(engine.name())
        };
        let mut add = |template: &'a str, name: &'a str, format, definition| {
            if configs.iter().any(|it| it.name == template) && !files.iter().any(|it| it.is(template, name)) {
                files.push(File { template, name, format, definition, schema: OnceCell::new() });
            }
        };
        if !configs.is_empty() {
            for definition in ctx.list::<ParametersDefinition>(&index::cluster_wide()) {
                let spec = &definition.spec;
                if configs.iter().any(|it| it.name == spec.template_name)
                    && is_meant(&spec.component_def, &spec.service_version)
                {
                    add(&spec.template_name, &spec.file_name, spec.file_format_config.as_ref(), Some(definition));
                }
            }
            let renderers = ctx.list::<ParamConfigRenderer>(&index::cluster_wide()).into_iter().map(|it| &it.spec);
            let holder = |file: &str| {
                let has_it = |config: &FileTemplate| {
                    let source = ctx.get::<ConfigMap>(config.template_namespace(), &config.template);
                    source.and_then(|it| it.data.as_ref()).is_some_and(|files| files.contains_key(file))
                };
                configs
                    .iter()
                    .min_by_key(|it| (!has_it(it), it.external_managed != Some(true)))
                    .map_or("", |it| &it.name)
            };
            for renderer in renderers.filter(|it| is_meant(&it.component_def, &it.service_version)) {
                for file in &renderer.configs {
                    let mut named = renderer.parameters_defs.iter().filter_map(|name| ctx.get("", name));
                    let definition = named.find(|it: &&ParametersDefinition| it.spec.file_name == file.name);
                    let template = if file.template_name.is_empty() { holder(&file.name) } else { &file.template_name };
                    add(template, &file.name, file.file_format_config.as_ref(), definition);
                }
            }
        }
        Self { engine: engine.name(), files }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn covers(&self, template: &str) -> bool {
        self.of_template(template).next().is_some()
    }

    fn of_template(&self, template: &str) -> impl Iterator<Item = &File<'a>> {
        self.files.iter().filter(move |file| file.template == template)
    }

    /// The action of a definition from KubeBlocks 1.0, if it needs nothing that only that release's sidecar had.
    pub fn shell_trigger(&self, template: &str) -> Option<Action> {
        let mut triggers =
            self.of_template(template).filter_map(|it| it.rules()?.reload_action.as_ref()?.shell_trigger.as_ref());
        let trigger = triggers.find(|it| it.script_config.is_none() && it.tools_setup.is_none() && !it.batch_reload)?;
        let exec = ExecAction { command: trigger.command.clone(), ..Default::default() };
        Some(Action { exec: Some(exec), ..Default::default() })
    }

    /// A key that no schema knows goes to a file without one, or else to the first, whose schema then refuses it.
    fn route(&self, choice: &Choice) -> Result<&File<'a>, String> {
        if let Some((template, name)) = &choice.place {
            let file = self.files.iter().find(|file| file.is(template, name));
            return file.ok_or_else(|| format!("no ParametersDefinition covers the file {name} of {template}"));
        }
        let mut fallback = self.files.first();
        for file in self.files.iter().rev() {
            fallback = file.schema()?.map_or(Some(file), |_| fallback);
        }
        let known = self.files.iter().find(|it| it.schema().ok().flatten().is_some_and(|it| it.knows(&choice.key)));
        known
            .or(fallback)
            .ok_or_else(|| format!("no ParametersDefinition names {}, so it has no parameters", self.engine))
    }

    /// Checks what is new in `new`. Without `old`, the engine has never run, and nothing is immutable yet.
    pub fn check(&self, old: Option<&Choices>, new: &Choices) -> Result<(), String> {
        let mut templates = new.templates.keys().chain(new.contents.keys().map(|(template, _)| template));
        if let Some(template) = templates.find(|template| !self.covers(template)) {
            return Err(format!("no ParametersDefinition covers a template named {template}"));
        }
        for choice in new.values.iter().filter(|choice| old.is_none_or(|old| !old.values.contains(choice))) {
            let file = self.route(choice)?;
            let key = &choice.key;
            let value = choice.value.as_deref();
            file.format(&choice.section)?.check(key, value.unwrap_or_default()).map_err(|error| error.to_string())?;
            if let Some((schema, value)) = file.schema()?.zip(value).filter(|_| choice.is_managed) {
                schema.check(key, value).map_err(|error| error.to_string())?;
            }
            let held = old.and_then(|old| old.values.iter().rfind(|it| it.key == *key));
            if old.is_some() && file.is_immutable(key) && held.is_none_or(|held| held.value != choice.value) {
                return Err(immutable(key));
            }
        }
        Ok(())
    }

    /// Checks what differs between two versions of a template's files, however it got there.
    pub fn compare(&self, template: &str, old: &Labels, new: &Labels, is_running: bool) -> Result<(), String> {
        for file in self.of_template(template).filter(|file| old.get(file.name) != new.get(file.name)) {
            let before = file.read(old).unwrap_or_default();
            let after = file.read(new)?;
            for key in before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key)) {
                if is_running && file.is_immutable(key) {
                    return Err(immutable(key));
                }
                if let Some((schema, value)) = file.schema()?.filter(|it| it.knows(key)).zip(after.get(key)) {
                    schema.check(key, value).map_err(|error| error.to_string())?;
                }
            }
        }
        Ok(())
    }

    /// Takes the settings of the user's files into the definition's. Files without parameters are replaced.
    pub fn overlay(&self, template: &str, files: &mut Labels, own: Labels) -> Result<(), String> {
        for (name, text) in &own {
            let merged = match self.files.iter().find(|file| file.is(template, name)).zip(files.get(name)) {
                Some((file, base)) => {
                    let settings = file.read(&own)?.into_iter().map(|(key, text)| file.edit(&key, Some(&text)));
                    file.format("")?.edit(base, &settings.collect::<Vec<_>>()).map_err(|error| error.to_string())?
                }
                None => text.clone(),
            };
            files.insert(name.clone(), merged);
        }
        Ok(())
    }

    /// The `defaultValues` that the user's `own` files leave open. An add-on's definition may match the same
    /// pattern as a built-in one, and its settings must stay.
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

    /// `own` are the user's files that went into `base`. `has_action` says whether anything can tell a running
    /// engine a value.
    pub fn merge(
        &self,
        template: &str,
        base: Labels,
        own: &Labels,
        choices: &Choices,
        has_action: bool,
    ) -> Result<Merged, String> {
        let mut latest: BTreeMap<_, (&File, &Choice)> = BTreeMap::new();
        let mut defaults = self.default_values(template, own);
        defaults.retain(|it| has_action && !choices.values.iter().any(|own| own.key.eq_ignore_ascii_case(&it.key)));
        for choice in defaults.iter().chain(&choices.values) {
            let file = self.route(choice)?;
            latest.insert((file.template, file.name, &choice.section, &choice.key), (file, choice));
        }
        latest.retain(|_, (file, _)| file.template == template);
        let mut dynamic = DynamicValues::default();
        for file in self.of_template(template).filter(|_| has_action) {
            // A file that cannot be read is reported once something is to be written into it.
            dynamic.defaults.extend(file.read(&base).into_iter().flatten().filter(|(key, _)| file.is_told(key)));
        }
        for (file, choice) in latest.values().filter(|(_, choice)| has_action && choice.section.is_empty()) {
            dynamic
                .values
                .extend(choice.value.clone().filter(|_| file.is_told(&choice.key)).map(|it| (choice.key.clone(), it)));
        }
        let files = write(base.clone(), latest.values())?;
        // Nothing can make an engine forget a value, so removing one takes a restart.
        let needs_restart = |(file, choice): &&(&File, &Choice)| {
            let is_heard = (has_action || file.is_watched()) && choice.section.is_empty() && choice.value.is_some();
            !(is_heard && file.is_dynamic(&choice.key))
        };
        let at_start = write(base, latest.values().filter(needs_restart))?;
        let has_own_files = choices.templates.contains_key(template) || !choices.contents.is_empty();
        Ok(Merged {
            files,
            at_start,
            has_static: has_own_files || latest.values().any(|it| needs_restart(&it)),
            dynamic,
        })
    }
}

/// `choices` are in the order of their files and sections.
fn write<'c>(
    mut files: Labels,
    choices: impl Iterator<Item = &'c (&'c File<'c>, &'c Choice)>,
) -> Result<Labels, String> {
    let choices: Vec<_> = choices.collect();
    for group in choices.chunk_by(|left, right| (left.0.name, &left.1.section) == (right.0.name, &right.1.section)) {
        let (file, first) = group[0];
        let edits: Vec<_> = group.iter().map(|(_, choice)| file.edit(&choice.key, choice.value.as_deref())).collect();
        let text = files.entry(file.name.into()).or_default();
        *text = file.format(&first.section)?.edit(text, &edits).map_err(|fault| format!("{}: {fault}", file.name))?;
    }
    Ok(files)
}

fn immutable(key: &str) -> String {
    format!("{key} is immutable: it can be chosen only when the Cluster is created")
}

impl<'a> File<'a> {
    fn is(&self, template: &str, name: &str) -> bool {
        (self.template, self.name) == (template, name)
    }

    fn rules(&self) -> Option<&'a ParametersDefinitionSpec> {
        self.definition.map(|definition| &definition.spec)
    }

    fn format(&self, section: &str) -> Result<Format, String> {
        match format(self.format).map_err(|fault| format!("{}: {fault}", self.name))? {
            Format::Ini { .. } if !section.is_empty() => Ok(Format::Ini { section: section.into() }),
            _ if !section.is_empty() => Err(format!("{} has no sections", self.name)),
            format => Ok(format),
        }
    }

    fn schema(&self) -> Result<Option<&Schema>, String> {
        let parsed = self.schema.get_or_init(|| self.rules().map_or(Ok(None), schema));
        let definition = self.definition.map_or("", AnyObject::name);
        parsed.as_ref().map(Option::as_ref).map_err(|fault| format!("ParametersDefinition {definition}: {fault}"))
    }

    fn read(&self, files: &Labels) -> Result<Labels, String> {
        let text = files.get(self.name).map_or("", String::as_str);
        self.format("")?.read(text).map_err(|fault| format!("{}: {fault}", self.name))
    }

    /// A value that an earlier schema accepted stays, whatever this one says.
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

    /// Whether the action is run for it.
    fn is_told(&self, key: &str) -> bool {
        let tells_all = self.rules().is_some_and(|rules| rules.reload_static_params_before_restart == Some(true));
        self.is_dynamic(key) || (tells_all && !self.is_immutable(key))
    }

    fn is_watched(&self) -> bool {
        self.rules().and_then(|rules| rules.reload_action.as_ref()).is_some_and(|action| action.auto_trigger.is_some())
    }
}

fn lists(names: &[String], key: &str) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(key))
}
