//! The parameters that a user has set, gathered from all the places where they can be written.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Wait,
    keys::{annotation, label},
    parameters::{
        ComponentParameterSpec, Parameter, ParameterInputs, ParameterUpdate, SectionUpdates, UpdateType, UserTemplate,
    },
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;

use crate::index;

/// A template's name, and that of a file in it.
pub type Place = (String, String);

/// One parameter that the user has set or removed.
#[derive(Clone, PartialEq)]
pub struct Choice {
    /// If this is None, the schemas say in which file the key belongs.
    pub place: Option<Place>,
    /// If not empty, this replaces the section that the definition names.
    pub section: String,
    pub key: String,
    /// None takes the key out of the file.
    pub value: Option<String>,
    /// Whether the schema must know the key.
    pub is_managed: bool,
}

#[derive(Default, PartialEq)]
pub struct Choices {
    /// Of two values for one key, the later counts.
    pub values: Vec<Choice>,
    /// Whole files that the user has given.
    pub contents: BTreeMap<Place, String>,
    pub templates: BTreeMap<String, UserTemplate>,
}

impl Choices {
    pub fn of(spec: &ComponentParameterSpec) -> Self {
        let mut all = Self::default();
        for details in &spec.config_item_details {
            all.templates
                .extend(details.user_config_templates.clone().map(|template| (details.name.clone(), template)));
            for (file, settings) in &details.config_file_params {
                let place = (details.name.clone(), file.clone());
                all.contents.extend(settings.content.clone().map(|content| (place.clone(), content)));
                let placed =
                    |(key, value): (&String, _)| Choice { place: Some(place.clone()), ..Choice::new(key, Some(value)) };
                all.values.extend(settings.parameters.iter().map(placed));
                all.add_unmanaged(&place, &settings.unmanaged_updates);
            }
        }
        for inputs in spec.initial.iter().chain(&spec.desired) {
            all.values.extend(inputs.assignments.iter().map(|(key, value)| Choice::new(key, Some(value))));
            all.values.extend(inputs.updates.iter().map(Choice::updated));
            for file in &inputs.unmanaged_updates {
                all.add_unmanaged(&(file.template.clone(), file.file.clone()), &file.updates);
            }
            all.templates.extend(inputs.user_config_templates.clone());
        }
        all
    }

    fn add_unmanaged(&mut self, place: &Place, sections: &[SectionUpdates]) {
        for SectionUpdates { section, updates } in sections {
            self.values.extend(updates.iter().map(|update| Choice {
                place: Some(place.clone()),
                section: section.clone(),
                is_managed: false,
                ..Choice::updated(update)
            }));
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Choice {
    /// Trims the key and the value, because a block of text in YAML ends with a line break that nobody means.
    pub fn new(key: &str, value: Option<&String>) -> Self {
        let value = value.map(|value| value.trim().into());
        Self { place: None, section: String::new(), key: key.trim().into(), value, is_managed: true }
    }

    fn updated(update: &ParameterUpdate) -> Self {
        let value = update.value.clone().unwrap_or_default();
        Self::new(&update.key, (update.r#type == UpdateType::Set).then_some(&value))
    }
}

/// The parameters that a component starts with: from the Cluster's annotation, and from Parameters with the label for
/// that.
pub fn initial(ctx: &Context, cluster: &Cluster, component: &str) -> Result<Option<ParameterInputs>, Wait> {
    let text = cluster.annotation(annotation::INIT_PARAMETERS).filter(|text| !text.trim().is_empty());
    let mut components: BTreeMap<String, ParameterInputs> =
        serde_json::from_str(text.unwrap_or("{}")).map_err(|error| {
            let wait = cluster
                .key()
                .invalid(format!("its annotation {} cannot be read: {error}", annotation::INIT_PARAMETERS));
            wait.with_remedy(r#"Write it like {"redis": {"assignments": {"maxclients": "500"}}}."#)
                .at("metadata.annotations")
        })?;
    let mut inputs = components.remove(component).unwrap_or_default();
    let requests = ctx.list::<Parameter>(&index::cluster(cluster.namespace(), cluster.name()));
    let requests = requests.into_iter().filter(|request| request.label(label::INIT_PARAMETERS) == "true");
    for own in
        requests.flat_map(|request| &request.spec.component_parameters).filter(|spec| spec.component_name == component)
    {
        inputs.assignments.extend(own.parameters.clone());
        inputs.user_config_templates.extend(own.user_config_templates.clone());
    }
    Ok(Some(inputs).filter(|inputs| *inputs != ParameterInputs::default()))
}
