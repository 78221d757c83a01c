//! Gitea, as an application that needs a database: the program on the PATH, user 1000.

use anyhow::Result;

use super::{Builder, Contents, Made, config, system};

pub fn gitea(builder: &Builder) -> Result<Made> {
    let (release, program) = builder.engine_layer(&["gitea"], &["perl"], |tree| {
        tree.open_folder("/var/lib/gitea", 1000)?;
        tree.users(&[("git", 1000, "/var/lib/gitea")])
    })?;
    let config = config(&["gitea", "web"], "/var/lib/gitea", &["GITEA_WORK_DIR=/var/lib/gitea", "HOME=/var/lib/gitea"]);
    Ok(Made {
        contents: Contents { layers: vec![system::debian_layer(builder)?, program], config },
        release: Some(release),
    })
}
