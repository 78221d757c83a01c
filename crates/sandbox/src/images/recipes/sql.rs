//! PostgreSQL and MySQL: programs on the PATH, user 999.

use std::fs;

use anyhow::Result;

use super::{Builder, Contents, Made, config, system};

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

pub fn mysql(builder: &Builder) -> Result<Made> {
    let (release, engine) = builder.engine_layer(&["mysql-server", "mysql-client"], &[], |tree| {
        for program in fs::read_dir(tree.path("/usr/local/bin"))?.flatten() {
            if UNUSED_TOOLS.iter().any(|prefix| program.file_name().to_string_lossy().starts_with(prefix)) {
                fs::remove_file(program.path())?;
            }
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
