//! The console, in a browser.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::eventually;
use reqwest::StatusCode;
use serde_json::json;

use super::User;
use super::browser::{Browser, ENTER, ESCAPE, TAB};

pub const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// Uses the console's pages and actions on the Redis `db`, which gains a replica.
pub async fn tour(user: &User<'_>) -> Result<()> {
    let t = user.t;
    let console = user.start(&format!("ashlar console -n {}", t.namespace)).await?;
    keeps_others_out(user, &console.line).await?;
    let mut broken = user.ok("ashlar create redis broken --dry-run -o json").await?.parse::<serde_json::Value>()?;
    broken["spec"]["componentSpecs"][0]["serviceVersion"] = MARKUP.into();
    t.create(broken).await?;

    let browser = Browser::start(t).await?;
    browser.open(&console.line).await?;
    browser.shows("tbody tr", MARKUP).await?;
    browser.press(&format!("j{ENTER}")).await?;
    browser.shows("#cause", "Set serviceVersion").await?;
    assert_eq!(
        browser.evaluate("[location.href.includes('token'), document.querySelectorAll('main img').length]").await?,
        json!([false, 0])
    );
    browser.press(&format!("{ESCAPE}")).await?;
    browser.shows("#fleet", "db").await?;
    browser.press("/running").await?;
    browser.shows("tbody tr", "Running").await?;
    browser.press(&format!("{ENTER}")).await?;

    // A plan changes nothing if it is only shown, or if the Cluster has changed since.
    let requests = t.list("OpsRequest", "").await?.len();
    browser.click("#restart-redis").await?;
    browser.shows("dialog", "This would restart 2 pods").await?;
    t.set("Cluster", "db", "/spec/terminationPolicy", json!("WipeOut")).await?;
    browser.click("#run").await?;
    browser.shows("dialog", "has changed since").await?;
    browser.press(&format!("{ESCAPE}")).await?;
    assert_eq!(t.list("OpsRequest", "").await?.len(), requests);

    browser.click("#more-redis").await?;
    browser.shows("dialog", &format!("create Pod {}/db-redis-2", t.namespace)).await?;
    browser.press(&format!("{TAB}{ENTER}")).await?;
    browser.shows("#history li", "HorizontalScaling").await?;
    browser.shows("#history li", "Succeed").await?;
    t.wait_running("db").await?;
    browser.click("#lead-db-redis-2").await?;
    browser.shows("dialog", "run switchover").await?;
    browser.click("#run").await?;
    browser.shows(".leader", "db-redis-2").await?;

    user.ok(&format!("ashlar connect db -- eval \"redis.log(redis.LOG_WARNING, '{MARKUP}')\" 0")).await?;
    eventually("the line", 20, async || {
        user.ok("ashlar logs db --pod 2 --tail 3").await?.contains(MARKUP).then_some(()).context("it is not logged")
    })
    .await?;
    browser.click("#log-db-redis-2").await?;
    browser.shows(".log", MARKUP).await?;
    let errors = browser.errors().await?;
    ensure!(errors.is_empty(), "{errors:?}");
    t.delete("Cluster", "broken").await
}

async fn keeps_others_out(user: &User<'_>, link: &str) -> Result<()> {
    let (root, token) = link.split_once("#token=").context("the link has no token")?;
    let bearer = format!("Bearer {token}");
    for (headers, expected) in [
        (vec![("authorization", &*bearer)], StatusCode::OK),
        (vec![], StatusCode::UNAUTHORIZED),
        (vec![("authorization", "Bearer guess")], StatusCode::UNAUTHORIZED),
        (vec![("authorization", &bearer), ("origin", "http://127.0.0.1:1")], StatusCode::FORBIDDEN),
        (vec![("authorization", &bearer), ("host", "other.example")], StatusCode::FORBIDDEN),
    ] {
        let request = reqwest::Client::builder().no_proxy().build()?.get(format!("{root}view/fleet"));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        assert_eq!(user.t.on_host(async move { Ok(request.send().await?.status()) }).await?, expected, "{headers:?}");
    }
    Ok(())
}
