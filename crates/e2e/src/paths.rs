//! Where the tests find the programs, the repository and a folder for their own files.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use anyhow::{Context, Result};

/// The `ashlar` command. The operator and the agent are in the same folder.
///
/// The test runner sets this variable only when it has built the programs for the test, so they are never stale.
pub static ASHLAR: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = env::var_os("CARGO_BIN_EXE_ashlar");
    program.expect("CARGO_BIN_EXE_ashlar is not set: live tests belong in tests/live, and Cargo must start them").into()
});

/// The path of `relative` in this repository.
pub fn repository(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(relative)
}

/// The path of `relative` in the folder of upstream material that `ASHLAR_SHARED` names.
pub fn shared(relative: &str) -> PathBuf {
    repository("").join(env::var_os("ASHLAR_SHARED").expect("ASHLAR_SHARED is not set")).join(relative)
}

/// A manifest as a user of upstream wrote it if `ASHLAR_SHARED` is set, and otherwise our example of the same name.
pub fn scenario(file: &str) -> Result<String> {
    let folder = if env::var_os("ASHLAR_SHARED").is_some() { shared("scenarios") } else { repository("examples") };
    fs::read_to_string(folder.join(file)).with_context(|| format!("cannot read {file}"))
}

/// `target/tmp`. Unlike `/tmp`, it is on a disk that can hold a sandbox.
pub fn scratch() -> PathBuf {
    let target = ASHLAR.ancestors().nth(2).expect("the programs are in target/PROFILE");
    let folder = target.join("tmp");
    fs::create_dir_all(&folder).expect("cannot create target/tmp");
    folder
}
