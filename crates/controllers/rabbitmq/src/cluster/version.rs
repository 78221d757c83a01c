//! The RabbitMQ version in a RabbitmqCluster's image, which decides on the upgrades that are allowed.
//!
//! A tag such as `management` gives none. The version is then a guess, until the check of the image has corrected it.

use ashlar_api::{Reason, Wait, keys::annotation, topology::server};
use ashlar_kinds::AnyObject;
use ashlar_protocol::image::found_series;
use ashlar_runtime::Context;
use ashlar_shared::versions;

use super::Broker;

/// Empty without an image, so that the Cluster keeps the version that it has.
pub fn of_image(ctx: &Context, broker: &Broker, image: &str) -> Result<String, Wait> {
    if image.is_empty() {
        return Ok(String::new());
    }
    let pattern = format!("{}-", server::DEFINITION);
    let listed = versions::listed(ctx, &pattern);
    let status = broker.cluster.and_then(|cluster| cluster.status.as_ref());
    let running = status.and_then(|status| status.components.get(server::COMPONENT));
    let running = running.map(|component| component.service_version.as_str()).filter(|version| !version.is_empty());
    let live = broker.live.filter(|live| live.image == image);
    let refusals =
        status.into_iter().flat_map(|status| &status.waits).filter(|wait| wait.reason == Reason::ImageRefused);
    let found = refusals.filter_map(|wait| found_series(&wait.message)).next().filter(|_| live.is_some());

    let start = found.or(live.map(|live| live.service_version.as_str())).or(in_tag(image)).unwrap_or_default();
    let candidates = [
        live.map(|live| live.service_version.as_str()),
        running,
        broker.object.annotation(annotation::RABBITMQ_VERSION),
    ];
    let version =
        complete(start, candidates.into_iter().flatten().filter_map(leading_version).chain(listed.into_iter().rev()));
    match versions::choose(ctx, &pattern, &version, None) {
        Err(wait) if wait.reason == Reason::InvalidSpec => {
            let oldest = versions::listed(ctx, &pattern).first().copied().unwrap_or_default();
            let message = format!("its image has RabbitMQ {version}, which Ashlar does not run");
            Err(broker.invalid("image", message, &format!("Use a supported series. The oldest is that of {oldest}.")))
        }
        chosen => chosen.map(|_| version),
    }
}

/// The version, or the start of one, in the tag of an image of RabbitMQ. Other images have versions of their own.
fn in_tag(image: &str) -> Option<&str> {
    let (repository, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
    leading_version(tag.trim_start_matches('v'))
        .filter(|version| repository == "rabbitmq" && version.starts_with(['3', '4']))
}

fn leading_version(text: &str) -> Option<&str> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some(text[..end].trim_end_matches('.')).filter(|version| !version.is_empty())
}

/// The first candidate that begins with `start`, or else the first release of that series.
fn complete<'a>(start: &str, mut candidates: impl Iterator<Item = &'a str>) -> String {
    let parts = Vec::from_iter(start.split_terminator('.').take(3));
    let fits = |version: &&str| version.split('.').count() == 3 && version.split('.').zip(&parts).all(|(a, b)| a == *b);
    let padded = || Vec::from_iter(parts.iter().copied().chain(["0"; 3]).take(3)).join(".");
    candidates.find(fits).map_or_else(padded, Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_gives_as_much_of_the_version_as_it_has() {
        for (image, version) in [
            ("rabbitmq:4.1.3-management", "4.1.3"),
            ("registry:5000/library/rabbitmq:3.13-management-alpine@sha256:0a", "3.13.7"),
            ("rabbitmq:3-management", "3.13.7"),
            ("rabbitmq:4.3", "4.3.0"),
            ("rabbitmq:management", "4.2.5"),
            ("registry:5000/rabbitmq", "4.2.5"),
            ("team/rabbitmq-delayed:1.0.3", "4.2.5"),
        ] {
            let known = ["4.2.5", "4.1.6", "3.13.7", "3.12.14"].into_iter();
            assert_eq!(complete(in_tag(image).unwrap_or_default(), known), version, "{image}");
        }
    }
}
