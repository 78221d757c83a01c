//! `ashlar report`: an archive from which somebody else can diagnose a Cluster.

mod redaction;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ashlar_api::keys::label;
use ashlar_client::api_error::explain;
use ashlar_client::connection::Connection;
use ashlar_client::screen::Screen;
use ashlar_client::status::{self, Status};
use ashlar_client::stored;
use ashlar_client::text::count;
use ashlar_planner::{AnyObject, Kind};
use flate2::{Compression, write::GzEncoder};
use futures::AsyncReadExt;
use k8s_openapi::api::core::v1::{Event, Pod, Secret};
use kube::api::{ListParams, LogParams};
use serde_json::{Value, json};

use self::redaction::Redaction;
use crate::output::Format;
use crate::target::ClusterArgs;

const LOG_LINES: i64 = 2000;
const LOG_BYTES: i64 = 4 << 20;
const KINDS: [Kind; 14] = [
    Kind::Component,
    Kind::InstanceSet,
    Kind::Pod,
    Kind::PersistentVolumeClaim,
    Kind::Service,
    Kind::ConfigMap,
    Kind::ServiceAccount,
    Kind::PodDisruptionBudget,
    Kind::ComponentParameter,
    Kind::OpsRequest,
    Kind::Backup,
    Kind::BackupPolicy,
    Kind::BackupSchedule,
    Kind::Restore,
];

#[derive(clap::Args)]
pub struct Options {
    /// The archive to write [default: ashlar-report-NAME-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    subject: ClusterArgs,
}

/// The archive's contents by path, before redaction.
#[derive(Default)]
struct Contents {
    objects: BTreeMap<String, Value>,
    logs: BTreeMap<String, String>,
    missing: Vec<String>,
}

pub async fn run(Options { file, subject }: Options) -> Result<String> {
    let connection = subject.scope.connect().await?;
    let screen = Screen::new();
    let name = &subject.name;
    let status = Status::read(&connection, name).await?;
    screen.step(&format!("Reading {}", connection.title(name)));
    let mut contents = Contents::default();
    contents.read_objects(&connection, &status).await?;
    let mut redaction = Redaction::default();
    contents.objects.values().for_each(|object| redaction.learn_from(object));
    match contents.read_secrets(&connection, name, &mut redaction).await {
        Ok(()) => contents.read_logs(&connection, name).await,
        Err(error) => {
            contents.objects.retain(|path, _| !path.starts_with("configmaps/"));
            contents.missing.push(format!("logs and ConfigMaps, since their passwords are not known: {error:#}"));
        }
    }
    let mut files = BTreeMap::from_iter(contents.logs.iter().map(|(path, log)| (path.clone(), redaction.text(log))));
    for (path, mut object) in contents.objects {
        redaction.object(&mut object);
        files.insert(format!("{path}.yaml"), Format::Yaml.render(&object, String::new)?);
    }
    contents.missing.iter().for_each(|gap| screen.notice(&format!("left out: {gap}")));
    let about =
        json!({"ashlar": env!("CARGO_PKG_VERSION"), "time": jiff::Timestamp::now(), "leftOut": contents.missing});
    files.insert("about.yaml".into(), Format::Yaml.render(&about, String::new)?);
    let folder = format!("ashlar-report-{name}-{}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"));
    let file = file.unwrap_or(format!("{folder}.tar.gz").into());
    write(&file, &folder, &files).with_context(|| format!("cannot write {}", file.display()))?;
    screen.end_step();
    Ok(format!(
        "Wrote {} to {}. Logs may quote your data, so read them before you pass it on.\n",
        count(files.len(), "file"),
        file.display()
    ))
}

impl Contents {
    /// Records a failed read in `missing`, so that the report still has the rest.
    fn take<T>(&mut self, what: &str, result: kube::Result<T>) -> Option<T> {
        result.map_err(|error| self.missing.push(format!("{what}: {:#}", explain(error)))).ok()
    }

    async fn read_objects(&mut self, connection: &Connection, status: &Status) -> Result<()> {
        let name = &status.summary.name;
        let client = &connection.client;
        self.objects
            .extend([("status".into(), serde_json::to_value(status)?), ("cluster".into(), status.cluster.to_json())]);
        for kind in KINDS {
            let own = ListParams::default().labels(&if kind == Kind::OpsRequest {
                String::new()
            } else {
                status::selector(name)
            });
            let plural = kind.resource().plural;
            let found = stored::api(client, kind, &connection.namespace).list(&own).await;
            for object in self.take(&plural, found).into_iter().flatten() {
                if kind != Kind::OpsRequest || object.data["spec"]["clusterName"] == *name {
                    self.objects.insert(
                        format!("{plural}/{}", kube::ResourceExt::name_any(&object)),
                        serde_json::to_value(object)?,
                    );
                }
            }
        }
        for definition in
            status.components.iter().map(|component| &component.definition).filter(|name| !name.is_empty())
        {
            let found = stored::api(client, Kind::ComponentDefinition, "").get(definition).await;
            let found = self.take(definition, found);
            self.objects.extend(found.map(|object| (format!("componentdefinitions/{definition}"), json!(object))));
        }
        let events = connection.api::<Event>().list(&Default::default()).await;
        let mut events = self.take("events", events).map(|list| list.items).unwrap_or_default();
        let about = |event: &Event| event.involved_object.name.clone().unwrap_or_default();
        events.retain(|event| about(event) == *name || about(event).contains(&format!("{name}-")));
        events.sort_by_key(|event| event.metadata.creation_timestamp.clone());
        let brief = |event: &Event| json!({"time": event.last_timestamp, "object": about(event), "type": event.type_, "reason": event.reason, "count": event.count, "message": event.message});
        self.objects.insert("events".into(), events.iter().map(brief).collect());
        Ok(())
    }

    /// Learns the values of the Secrets that the Cluster owns or refers to. Only their keys go into the archive.
    async fn read_secrets(&mut self, connection: &Connection, cluster: &str, redaction: &mut Redaction) -> Result<()> {
        let all = connection.api::<Secret>().list(&ListParams::default().fields("type!=helm.sh/release.v1")).await;
        let text = json!(self.objects).to_string();
        let mut keys = BTreeMap::new();
        for secret in all.map_err(explain)? {
            if secret.label(label::INSTANCE) == cluster || text.contains(&format!("\"{}\"", secret.name())) {
                let data = secret.data.iter().flatten();
                data.clone().for_each(|(key, value)| redaction.learn(key, &value.0));
                keys.insert(secret.name().to_owned(), Vec::from_iter(data.map(|(key, _)| key.clone())));
            }
        }
        self.objects.insert("secrets".into(), json!(keys));
        Ok(())
    }

    async fn read_logs(&mut self, connection: &Connection, cluster: &str) {
        self.read_logs_of(connection, &status::selector(cluster), |_| true).await;
        // The operator's log also covers other users' Clusters, so only the lines about this one are kept.
        let mention = format!(r#""namespace":"{}","name":"{cluster}"#, connection.namespace);
        let operator = connection.within(&connection.operator_namespace);
        self.read_logs_of(&operator, "app.kubernetes.io/name=ashlar-operator", |line| line.contains(&mention)).await;
    }

    async fn read_logs_of(&mut self, connection: &Connection, selector: &str, is_wanted: impl Fn(&str) -> bool) {
        let api = connection.api::<Pod>();
        let pods = api.list(&ListParams::default().labels(selector)).await;
        for pod in self.take(selector, pods).into_iter().flatten() {
            let statuses = pod
                .status
                .iter()
                .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses))
                .flatten();
            for (status, previous) in statuses
                .flat_map(|status| [(status, false), (status, true)])
                .filter(|(status, previous)| !previous || status.restart_count > 0)
            {
                let path =
                    format!("logs/{}/{}{}.log", pod.name(), status.name, if previous { ".previous" } else { "" });
                let container = Some(status.name.clone());
                let tail_lines = Some(LOG_LINES);
                let limit_bytes = Some(LOG_BYTES);
                let log = api
                    .log_stream(
                        pod.name(),
                        &LogParams { container, previous, tail_lines, limit_bytes, ..Default::default() },
                    )
                    .await;
                let Some(log) = self.take(&path, log) else { continue };
                let mut bytes = Vec::new();
                if let Err(error) = Box::pin(log).read_to_end(&mut bytes).await {
                    self.missing.push(format!("the end of {path}: {error}"));
                }
                self.logs.insert(
                    path,
                    String::from_utf8_lossy(&bytes).split_inclusive('\n').filter(|line| is_wanted(line)).collect(),
                );
            }
        }
    }
}

fn write(path: &Path, folder: &str, files: &BTreeMap<String, String>) -> Result<()> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, format!("{folder}/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()?;
    Ok(())
}
