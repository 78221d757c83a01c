//! The versions of RabbitMQ, and their images.

/// The last is the default, so it is one that the tests run.
pub const VERSIONS: &[&str] = &["3.12.14", "3.13.7", "4.0.9", "4.1.6", "4.2.1", "4.2.5"];

/// The series whose patch releases run when a Cluster names them.
pub const SERIES: [&str; 6] = ["3.12", "3.13", "4.0", "4.1", "4.2", "4.3"];

/// The version whose image the ComponentDefinition itself names.
pub const DEFINITION_VERSION: &str = "3.13.7";

/// Each series, with those that it can be upgraded to in one step.
pub const UPGRADE_PATHS: &str = concat!(
    r#"{"3.12": ["3.13"], "3.13": ["4.0", "4.1", "4.2"], "4.0": ["4.1", "4.2"], "4.1": ["4.2"], "4.2": ["4.3"], "#,
    r#""4.3": []}"#,
    "\n",
);

pub fn image(version: &str) -> String {
    format!("docker.io/library/rabbitmq:{version}-management")
}
