//! PostgreSQL, PgBouncer and MySQL, with their programs on the PATH.

use std::fs;

use anyhow::Result;

use super::{Builder, Contents, Made, config, system};
use crate::packages::debian;

/// The user of the official images.
const USER: u32 = 999;
/// Prefixes of MySQL tools that are removed. Each is as large as the client, and every node unpacks its own copy.
const UNUSED_TOOLS: [&str; 3] = ["myisam", "mysql_migrate", "mysql_secure"];

pub fn postgres(builder: &Builder) -> Result<Made> {
    let (release, engine) = builder.engine_layer(&["postgresql"], &[], |tree| {
        ["/var/lib/postgresql", "/run/postgresql"].into_iter().try_for_each(|folder| tree.open_folder(folder, USER))?;
        tree.users(&[("postgres", USER, "/var/lib/postgresql")])
    })?;
    let config = config(&["postgres"], "/", &["LANG=C.UTF-8", "PGDATA=/var/lib/postgresql/data"]);
    Ok(Made {
        contents: Contents { layers: vec![system::debian_layer(builder)?, engine], config },
        release: Some(release),
    })
}

pub fn postgres_with_vector(builder: &Builder) -> Result<Made> {
    postgres_with(builder, &["pgvector"])
}

pub fn postgres_with_postgis(builder: &Builder) -> Result<Made> {
    postgres_with(builder, &["pgvector", "postgis"])
}

/// CloudNativePG's images have another user than the official one, and set no locale.
fn postgres_with(builder: &Builder, extensions: &[&str]) -> Result<Made> {
    let (release, engine) = builder.extended_layer(&["postgresql"], extensions, &[], |tree| {
        tree.users(&[("postgres", 26, "/var/lib/postgresql")])
    })?;
    let mut config = config(&["bash"], "/", &[]);
    config.set_user(Some("26".into()));
    Ok(Made {
        contents: Contents { layers: vec![system::debian_layer(builder)?, engine], config },
        release: Some(release),
    })
}

/// PostgreSQL with Debian's pgBackRest, against which the benchmark of backups measures.
pub fn pgbackrest(builder: &Builder) -> Result<Made> {
    let mut made = postgres(builder)?;
    let program =
        builder.layer("pgbackrest", |tree| debian::install(builder.workshop, &["pgbackrest"], &tree.path("/")))?;
    made.contents.layers.insert(1, program);
    Ok(made)
}

pub fn pgbouncer(builder: &Builder) -> Result<Made> {
    let program = builder.layer("pgbouncer", |tree| {
        debian::install(builder.workshop, &["pgbouncer"], &tree.path("/"))?;
        tree.users(&[("pgbouncer", 998, "/nonexistent")])
    })?;
    let contents =
        Contents { layers: vec![system::debian_layer(builder)?, program], config: config(&["pgbouncer"], "/", &[]) };
    Ok(Made { contents, release: Some(debian::version(builder.workshop, "pgbouncer")?) })
}

pub fn mysql(builder: &Builder) -> Result<Made> {
    let (release, engine) = builder.engine_layer(&["mysql-server", "mysql-client"], &[], |tree| {
        for program in fs::read_dir(tree.path("/usr/local/bin"))?.flatten() {
            if UNUSED_TOOLS.iter().any(|prefix| program.file_name().to_string_lossy().starts_with(prefix)) {
                fs::remove_file(program.path())?;
            }
        }
        // conda-forge's 8.0.30 looks for its plugins in /usr/local itself.
        for plugin in fs::read_dir(tree.path("/usr/local/lib/plugin")).into_iter().flatten().flatten() {
            let name = plugin.file_name().to_string_lossy().into_owned();
            tree.link(&format!("/usr/local/{name}"), &format!("lib/plugin/{name}"))?;
        }
        ["/var/lib/mysql", "/run/mysqld"].into_iter().try_for_each(|folder| tree.open_folder(folder, USER))?;
        tree.write("/etc/my.cnf", "[client]\nsocket=/var/run/mysqld/mysqld.sock\n")?;
        tree.users(&[("mysql", USER, "/var/lib/mysql")])
    })?;
    let config = config(&["mysqld"], "/", &[]);
    Ok(Made {
        contents: Contents { layers: vec![system::debian_layer(builder)?, engine], config },
        release: Some(release),
    })
}
