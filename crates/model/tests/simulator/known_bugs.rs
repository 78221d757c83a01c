//! `put-back-bugs` edits the controllers' source by text, so a move or a rename can break it unnoticed.

use std::process::Command;

#[test]
fn every_known_bug_can_still_be_put_back() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/put-back-bugs");
    let output = Command::new(script).arg("--check").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
