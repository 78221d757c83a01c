//! What the data needs of an image, and whether another image has it.

use std::{fs, process::Stdio, time::Duration};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{Process, output};
use ashlar_engine_kit::driver::ensure_series;
use ashlar_protocol::image::{ImageCheck, Needs};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use tokio::process::Command;

use super::{Postgres, notices::listed};

const TIMEOUT: Duration = Duration::from_secs(300);
/// The programs that the driver and the verification of backups run.
const PROGRAMS: [&str; 5] = ["postgres", "pg_basebackup", "pg_controldata", "pg_dumpall", "pg_rewind"];
/// The locale of the official image.
const LOCALE: &str = "en_US.utf8";
/// The name in [`Needs::locales`] that stands for all of ICU's.
const ICU: &str = "und-x-icu";

const OF_SERVER: &str = "SELECT 'library' AS kind, trim(name, ' \"') AS name, '' AS version FROM unnest(string_to_array(\
    current_setting('shared_preload_libraries'), ',') || ARRAY(SELECT plugin::text FROM pg_replication_slots \
    WHERE plugin IS NOT NULL)) AS name";
/// A sort order matters only where something that is not built in depends on it.
const OF_DATABASE: &str = "SELECT 'extension' AS kind, extname::text AS name, extversion AS version FROM pg_extension \
    UNION SELECT 'library', probin, '' FROM pg_proc WHERE probin IS NOT NULL AND oid >= 16384 \
    UNION SELECT 'locale', unnest(ARRAY[datcollate::text, datctype::text, \
    CASE WHEN to_jsonb(d) ->> 'datlocprovider' = 'i' THEN 'und-x-icu' ELSE 'C' END]), '' \
    FROM pg_database d WHERE datname = current_database() \
    UNION SELECT 'locale', CASE collprovider WHEN 'i' THEN 'und-x-icu' ELSE collcollate::text END, '' FROM pg_collation c \
    WHERE collprovider IN ('c', 'i') AND c.oid IN (SELECT refobjid FROM pg_depend WHERE refclassid = c.tableoid AND objid >= 16384)";

#[derive(Deserialize)]
struct Need {
    kind: Kind,
    name: String,
    version: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Extension,
    Library,
    Locale,
}

#[derive(Deserialize)]
struct Database {
    name: String,
}

/// An SQL expression for the version by which this image sorts in the locale. It is NULL if the image lacks the locale.
fn locale_version(locale: &str) -> String {
    let condition = match locale {
        ICU => format!("collname = '{ICU}'"),
        _ => {
            let plain = escape_literal(&locale.to_lowercase().replace('-', ""));
            format!("collprovider = 'c' AND replace(lower(collcollate::text), '-', '') = {plain}")
        }
    };
    format!("(SELECT coalesce(pg_collation_actual_version(oid), '') FROM pg_collation WHERE {condition} LIMIT 1)")
}

impl Postgres {
    pub async fn read_needs(&self) -> Result<Needs> {
        let connection = self.session.connect().await?;
        let mut all: Vec<Need> = connection.rows(OF_SERVER).await?;
        for Database { name } in connection.rows("SELECT datname AS name FROM pg_database WHERE datallowconn").await? {
            let found = async { self.session.connect_to(&name).await?.rows::<Need>(OF_DATABASE).await };
            all.extend(found.await.with_context(|| format!("cannot look into the database {name}"))?);
        }
        let mut needs = Needs::default();
        for Need { kind, name, version } in all {
            match kind {
                Kind::Extension => _ = needs.extensions.entry(name).or_default().insert(version),
                Kind::Library => _ = needs.libraries.insert(name),
                Kind::Locale if ["C", "POSIX"].contains(&name.as_str()) || needs.locales.contains_key(&name) => {}
                Kind::Locale => {
                    let [version] = connection.row(&format!("SELECT {}", locale_version(&name))).await?;
                    needs.locales.insert(name, version);
                }
            }
        }
        Ok(needs)
    }
}

/// `initdb` for a new database. In an image that sets no locale it would choose one that knows only ASCII.
pub async fn initdb() -> Command {
    let mut command = Command::new("initdb");
    command.args(["--username=postgres", "--encoding=UTF8"]);
    if ["LANG", "LC_ALL"].iter().all(|name| std::env::var_os(name).is_none()) {
        let listed = output(Command::new("locale").arg("-a"), TIMEOUT).await;
        let has_usual = listed.is_ok_and(|listed| listed.stdout.lines().any(|name| name == LOCALE));
        command.arg(format!("--locale={}", if has_usual { LOCALE } else { "C.UTF-8" }));
    }
    command
}

/// One query for each need. It gives a row that describes the need unless the image meets it.
fn queries(needs: &Needs) -> Vec<String> {
    let unless = |lack: String, condition: String| format!("SELECT {} WHERE NOT ({condition})", escape_literal(&lack));
    let mut queries = Vec::new();
    for (name, versions) in &needs.extensions {
        for version in versions {
            let [extension, installed] = [name, version].map(|text| escape_literal(text));
            // An extension can run the objects of each version that it can be updated from.
            let condition = format!(
                "CASE WHEN EXISTS (SELECT FROM pg_available_extensions WHERE name = {extension}) THEN \
                 EXISTS (SELECT FROM pg_available_extension_versions WHERE name = {extension} AND version = {installed}) \
                 OR EXISTS (SELECT FROM pg_extension_update_paths({extension}) WHERE source = {installed} AND path IS NOT NULL) \
                 ELSE false END"
            );
            queries.push(unless(format!("the extension {name} {version}"), condition));
        }
    }
    for library in &needs.libraries {
        let file = library.trim_start_matches("$libdir/");
        let folder = if file.starts_with('/') {
            "''"
        } else {
            "(SELECT setting || '/' FROM pg_config WHERE name = 'PKGLIBDIR')"
        };
        let exists = |end| {
            format!("(pg_stat_file({folder} || {}, true)).size IS NOT NULL", escape_literal(&format!("{file}{end}")))
        };
        queries.push(unless(format!("the library {file}"), [".so", ""].map(exists).join(" OR ")));
    }
    for (locale, version) in &needs.locales {
        let found = locale_version(locale);
        queries.push(match version.as_str() {
            "" => unless(format!("the locale {locale}"), format!("{found} IS NOT NULL")),
            _ => unless(
                format!("version {version} of the locale {locale}, by which the indexes are sorted"),
                format!("{found} IS NOT DISTINCT FROM {}", escape_literal(version)),
            ),
        });
    }
    queries
}

/// Creates a throwaway database in this image, and asks it.
pub async fn check_image(ImageCheck { version, needs }: ImageCheck) -> Result<()> {
    for program in PROGRAMS {
        ensure_series(program, "--version", &version, 1).await?;
    }
    let created = output(initdb().await.args(["--no-sync", "/tmp/data"]), TIMEOUT).await?;
    created.checked().context("its initdb fails")?;
    let queries = queries(&needs);
    if queries.is_empty() {
        return Ok(());
    }
    fs::write("/tmp/check.sql", format!("COPY ({}) TO '/tmp/lacks'\n", queries.join(" UNION ALL ")))?;
    let mut server = Command::new("postgres");
    server.args(["--single", "-D", "/tmp/data", "--exit_on_error=on", "postgres"]);
    let status = Process::spawn(server.stdin(fs::File::open("/tmp/check.sql")?).stdout(Stdio::null()))?.wait().await;
    ensure!(status.success(), "its server cannot answer the check; the pod's log has the reason");
    let lacks = Vec::from_iter(fs::read_to_string("/tmp/lacks")?.lines().map(String::from));
    ensure!(lacks.is_empty(), "it lacks {}", listed(&lacks));
    Ok(())
}
