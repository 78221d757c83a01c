//! Gitea runs its migrations and serves, with nothing but a Database's Secret.

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, eventually};

use super::{Application, start_pod};

const START: &str = r#"
cat > /tmp/app.ini <<END
[database]
DB_TYPE = ${DB_type/postgresql/postgres}
HOST = $DB_host:$DB_port
NAME = $DB_dbname
USER = $DB_username
PASSWD = $DB_password
[security]
INSTALL_LOCK = true
[server]
DISABLE_SSH = true
[cron.update_checker]
ENABLED = false
END
gitea --config /tmp/app.ini migrate
gitea --config /tmp/app.ini admin user create --username ada --random-password --email ada@example.com || true
exec gitea --config /tmp/app.ini web
"#;

fn serves(create: &str) {
    Live::concurrent().run(async |t| {
        let line = format!("create {create} db --database gitea --replicas 2 -n {}", t.namespace);
        t.ashlar(&Vec::from_iter(line.split(' '))).await?.success()?;
        start_pod(t, "gitea", "docker.io/gitea/gitea:1.25.5", &["gitea"], START).await?;
        let url = format!("http://{}:3000/api/v1/users/ada", t.pod_ip("gitea").await?);
        let client = reqwest::Client::builder().no_proxy().build()?;
        let knows_its_user = async || -> Result<()> {
            let body = client.get(&url).send().await?.text().await?;
            ensure!(body.contains(r#""login":"ada""#), "{body}");
            Ok(())
        };
        eventually("Gitea", 240, knows_its_user).await?;
        assert_eq!(Application::of(t, "gitea").await?.run("SELECT email FROM email_address").await?, "ada@example.com");
        t.ashlar(&["switchover", "db", "--yes", "-n", &t.namespace]).await?.success()?;
        eventually("Gitea on the new primary", 30, knows_its_user).await
    });
}

#[test]
fn gitea_runs_on_postgresql_behind_a_pooler() {
    serves("postgresql --pooler");
}

#[test]
fn gitea_runs_on_mysql() {
    serves("mysql");
}
