//! The table of reasons in `docs/troubleshooting.md`.

use ashlar_api::{Reason, ReasonInfo};
use expect_test::expect_file;

use crate::docs_folder;

#[test]
fn the_manual_lists_every_reason() {
    const HEAD: &str = "| Reason | Meaning | What to do | Overdue after |\n|---|---|---|---|\n";
    let row = |reason: &Reason| {
        let ReasonInfo { normal_seconds: seconds, meaning, advice, .. } = reason.info();
        let time = if seconds > 60 { format!("{} min", seconds / 60) } else { format!("{seconds} s") };
        format!("| `{reason}` | {meaning} | {advice} | {time} |\n")
    };
    let path = docs_folder().join("troubleshooting.md");
    let page = std::fs::read_to_string(&path).unwrap();
    let (before, rest) = page.split_once(HEAD).unwrap();
    let after: String = rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();
    let rows: String = Reason::ALL.iter().map(row).collect();
    expect_file![&path].assert_eq(&[before, HEAD, &rows, &after].concat());
}
