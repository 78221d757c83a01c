//! The definitions.

use std::sync::LazyLock;

use serde_json::json;

pub fn manifests() -> Vec<&'static str> {
    static PARAMETERS: LazyLock<String> = LazyLock::new(|| {
        let format = json!({"format": "properties"});
        let place = json!({"componentDef": "rabbitmq-1", "templateName": "config", "fileName": "rabbitmq.conf", "fileFormatConfig": format});
        ashlar_engine_kit::parameters::definition(
            "rabbitmq-1.0.0",
            include_str!("../parameters.tsv"),
            "rabbitmq",
            place,
        )
    });
    vec![include_str!("definitions.yaml"), &PARAMETERS]
}
