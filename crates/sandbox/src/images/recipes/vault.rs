//! HashiCorp Vault: the program in `/bin`, folders in `/vault`, user 100.

use anyhow::Result;

use super::{Builder, Contents, Made, config, system};

const USER: u32 = 100;

pub fn vault(builder: &Builder) -> Result<Made> {
    let (release, program) = builder.engine_layer(&["vault"], &[], |tree| {
        for folder in ["/home/vault", "/vault/config", "/vault/file", "/vault/logs"] {
            tree.folder(folder, USER)?;
        }
        tree.link("/usr/bin/vault", "/usr/local/bin/vault")?;
        tree.users(&[("vault", USER, "/home/vault")])
    })?;
    let config = config(&["vault", "server", "-dev"], "/", &["VAULT_DEV_LISTEN_ADDRESS=0.0.0.0:8200"]);
    Ok(Made {
        contents: Contents { layers: vec![system::debian_layer(builder)?, program], config },
        release: Some(release),
    })
}
