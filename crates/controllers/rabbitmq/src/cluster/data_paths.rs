//! Settings that put queue data in other folders. RabbitMQ moves no files, and starts with empty queues if one changes.

use std::{collections::BTreeSet, path::Path};

use ashlar_api::{ComponentSettings, Wait, topology::server};
use k8s_openapi::api::core::v1::{Container, VolumeMount};

use super::{Broker, config};

const VARIABLES: [&str; 2] = ["QUORUM_DIR", "STREAM_DIR"];
const SETTINGS: [&str; 3] = ["raft.data_dir", "raft.wal_data_dir", "stream.data_dir"];
/// The keys of the applications `ra` and `osiris` in `advanced.config`.
const TERMS: [&str; 2] = ["data_dir", "wal_data_dir"];

/// A setting that names a folder for data, and the mount that the folder is on.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DataPath<'a> {
    setting: &'a str,
    path: &'a Path,
    volume: &'a str,
    mount: (&'a Path, Option<&'a String>),
}

pub fn check(broker: &Broker, wanted: &ComponentSettings) -> Result<(), Wait> {
    let paths = data_paths(wanted);
    let claims = &wanted.volume_claim_templates;
    if let Some(live) = broker.live.filter(|_| broker.has_run).map(data_paths)
        && let Some(changed) = paths.symmetric_difference(&live).next()
    {
        let message = format!("{} or its volume cannot change, because the queues would start empty", changed.setting);
        return Err(broker.invalid("rabbitmq", message, "Take that change back, or move to a new RabbitmqCluster."));
    }
    let is_lost = |found: &&DataPath| !claims.is_empty() && claims.iter().all(|claim| claim.name != found.volume);
    paths.iter().find(is_lost).map_or(Ok(()), |lost| {
        let message =
            format!("{} is {}, which is on no PVC and is lost with the pod", lost.setting, lost.path.display());
        Err(broker.invalid("rabbitmq", message, "Mount a volume claim template there, or remove the setting."))
    })
}

fn data_paths(settings: &ComponentSettings) -> BTreeSet<DataPath<'_>> {
    let file = |(_, name): (&str, &str)| {
        settings.configs.iter().find_map(|config| config.variables.get(name)).map_or("", String::as_str)
    };
    let mut containers = settings.pod_spec.iter().flat_map(|spec| &spec.containers);
    let container = containers.find(|container| container.name == server::CONTAINER);
    let of_pod = container.into_iter().flat_map(|container| container.env.iter().flatten());
    let of_pod = of_pod.filter_map(|variable| {
        Some((variable.name.strip_prefix("RABBITMQ_")?, variable.value.as_deref().unwrap_or_default()))
    });
    let variables =
        config::assignments(file(server::ENV_FILE)).chain(of_pod).filter(|(name, _)| VARIABLES.contains(name));
    let lines = server::settings(file(server::SETTINGS_FILE)).flatten().filter(|(name, _)| SETTINGS.contains(name));
    let terms = file(server::ADVANCED_FILE).lines().filter(|line| !line.trim_start().starts_with('%'));
    let terms = terms.flat_map(|line| line.split('{')).filter_map(|term| {
        let (name, rest) = term.split_once(',')?;
        Some((name.trim(), rest.split('"').nth(1).unwrap_or_default())).filter(|(name, _)| TERMS.contains(name))
    });
    variables.chain(lines).chain(terms).map(|(setting, path)| locate(setting, Path::new(path), container)).collect()
}

fn locate<'a>(setting: &'a str, path: &'a Path, container: Option<&'a Container>) -> DataPath<'a> {
    let given = container.into_iter().flat_map(|container| container.volume_mounts.iter().flatten());
    let place = |mount: &'a VolumeMount| (mount.name.as_str(), (Path::new(&mount.mount_path), mount.sub_path.as_ref()));
    let mounts = [(server::DATA_VOLUME, (Path::new(server::DATA_FOLDER), None))].into_iter().chain(given.map(place));
    let deepest = mounts.filter(|(_, (top, _))| path.starts_with(top)).max_by_key(|(_, (top, _))| top.iter().count());
    let (volume, mount) = deepest.unwrap_or(("", (Path::new(""), None)));
    DataPath { setting, path, volume, mount }
}
