//! Runs the `sh` blocks of the manual's tutorials in one shell, as a reader would.

use std::fs;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, name};
use serde_json::json;

use crate::commands::User;

/// In the order in which a reader follows them.
const TUTORIALS: [&str; 3] = [
    include_str!("../../docs/tutorials/production-postgresql.md"),
    include_str!("../../docs/tutorials/connect-an-application.md"),
    include_str!("../../docs/tutorials/recovery-drill.md"),
];
/// The only text that the test replaces. The BackupRepo's name begins with it, and so is unique too.
const NAMESPACE: &str = "shop-prod";
const CLEAN_UP: &str = "\n## Clean up\n";

/// The contents of the fenced blocks of one language.
fn blocks(markdown: &str, language: &str) -> String {
    let fenced = markdown.split("\n```").skip(1).step_by(2);
    let contents = fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    contents.flat_map(|block| [block, "\n"]).collect()
}

/// Runs the `sh` blocks, and checks that they print the lines of the `text` blocks, in order.
async fn follow(user: &User<'_>, markdown: &str) -> Result<()> {
    let commands = blocks(markdown, "sh");
    fs::write(user.path("tutorial.sh"), format!("PS4='+ [$SECONDS s] '\nset -eux -o pipefail\n{commands}"))?;
    fs::write(user.path("gitconfig"), "[user]\nname = Reader\nemail = reader@example.com\n")?;
    // The tutorials' `until` loops have no deadline of their own.
    let output = user.ok(r#"GIT_CONFIG_GLOBAL="$PWD/gitconfig" timeout 1200 bash tutorial.sh"#).await?;

    let mut printed = output.lines();
    for expected in blocks(markdown, "text").lines() {
        ensure!(printed.any(|line| line == expected), "the commands did not print {expected:?}");
    }
    Ok(())
}

async fn run_tutorials(t: &Test, repository: &str) -> Result<()> {
    let user = User::new(t).await?;
    let tutorials = TUTORIALS.concat().replace(NAMESPACE, &t.namespace);
    let (steps, clean_up) = tutorials.split_once(CLEAN_UP).context("the tutorials do not clean up")?;
    follow(&user, steps).await?;

    let cluster = t.wait_running("shop").await?;
    ensure!(cluster["spec"]["restore"].is_object(), "the Cluster is not the restored one: {cluster}");
    ensure!(cluster["spec"]["terminationPolicy"] == "DoNotTerminate", "the Cluster is not protected: {cluster}");
    // The application has started again and would hide a lost table, but not lost orders or settings.
    let query = "select min(id), current_setting('max_connections'), current_setting('log_min_duration_statement')";
    let row = user.ok(&format!(r#"ashlar connect shop -- -d shop -At -c "{query} from orders""#)).await?;
    ensure!(row == "1|300|250ms\n", "the restored database has {row}");

    follow(&user, clean_up).await?;
    ensure!(t.find("BackupRepo", repository).await?.is_none(), "the BackupRepo remains");
    ensure!(t.find("Namespace", &t.namespace).await?.is_none(), "the namespace remains");
    Ok(())
}

/// After a failure, `DoNotTerminate` would keep the harness from deleting the namespace.
async fn allow_clean_up(t: &Test, repository: &str) -> Result<()> {
    for cluster in t.list("Cluster", "").await? {
        t.patch("Cluster", name(&cluster), json!({"spec": {"terminationPolicy": "Delete"}})).await?;
    }
    t.delete("BackupRepo", repository).await
}

#[test]
fn the_tutorials_work_as_written() {
    Live::concurrent().run(async |t| {
        let repository = format!("{}-backups", t.namespace);
        let outcome = run_tutorials(t, &repository).await;
        outcome.and(allow_clean_up(t, &repository).await)
    });
}
