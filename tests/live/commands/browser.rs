//! Headless Chromium, through WebDriver. It needs `chromedriver` on the PATH.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Test, eventually};
use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::{Signal, killpg};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

pub const ENTER: char = '\u{e007}';
pub const ESCAPE: char = '\u{e00c}';
pub const TAB: char = '\u{e004}';

pub struct Browser<'a> {
    t: &'a Test,
    url: String,
    driver: tokio::process::Child,
    _profile: tempfile::TempDir,
}

impl Drop for Browser<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.driver.id() {
            let _ = killpg(nix::unistd::Pid::from_raw(id as i32), Signal::SIGKILL);
        }
    }
}

impl<'a> Browser<'a> {
    pub async fn start(t: &'a Test) -> Result<Self> {
        let mut command = Command::new("chromedriver");
        let profile = tempfile::tempdir()?;
        command.arg("--port=0").env("TMPDIR", profile.path()).process_group(0).stdout(Stdio::piped());
        let started = t.on_host(async move {
            let mut driver = tokio::process::Command::from(command).spawn().context("install chromium-driver")?;
            let mut lines = BufReader::new(driver.stdout.as_mut().context("no output")?).lines();
            loop {
                let line = lines.next_line().await?.context("chromedriver has ended")?;
                if let Some((_, port)) = line.split_once("successfully on port ") {
                    return Ok((format!("http://127.0.0.1:{}/session", port.trim_end_matches('.')), driver));
                }
            }
        });
        let (url, driver) = started.await?;
        let mut browser = Self { t, url, driver, _profile: profile };
        let flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--hide-scrollbars",
            "--window-size=1280,1000",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let options = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": options}})).await?;
        browser.url += &format!("/{}", session["sessionId"].as_str().context("no session")?);
        Ok(browser)
    }

    async fn call(&self, path: &str, body: Value) -> Result<Value> {
        let request = reqwest::Client::builder().no_proxy().build()?.post(format!("{}{path}", self.url)).json(&body);
        let mut answer: Value = self.t.on_host(async move { Ok(request.send().await?.json().await?) }).await?;
        ensure!(answer["value"]["error"].is_null(), "{path}: {}", answer["value"]["message"]);
        Ok(answer["value"].take())
    }

    async fn devtools(&self, command: &str, parameters: Value) -> Result<Value> {
        self.call("/goog/cdp/execute", json!({"cmd": command, "params": parameters})).await
    }

    pub async fn open(&self, url: &str) -> Result<()> {
        self.call("/url", json!({"url": url})).await.map(drop)
    }

    pub async fn evaluate(&self, expression: &str) -> Result<Value> {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    /// Waits until the element shows `words`.
    pub async fn shows(&self, selector: &str, words: &str) -> Result<()> {
        eventually(&format!("{selector} to show {words:?}"), 180, async || {
            let text = self.evaluate(&format!("document.querySelector({})?.innerText", json!(selector))).await?;
            text.as_str().is_some_and(|text| text.contains(words)).then_some(()).context(text)
        })
        .await
    }

    pub async fn click(&self, selector: &str) -> Result<()> {
        eventually(selector, 60, async || {
            let found = self.call("/element", json!({"using": "css selector", "value": selector})).await?;
            let id = found.as_object().and_then(|it| it.values().next()?.as_str()).context("no element")?;
            self.call(&format!("/element/{id}/click"), json!({})).await.map(drop)
        })
        .await
    }

    pub async fn press(&self, keys: &str) -> Result<()> {
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)});
        self.call("/actions", json!({"actions": [keyboard]})).await.map(drop)
    }

    /// Exceptions, and what the content security policy has blocked.
    pub async fn errors(&self) -> Result<Vec<Value>> {
        let log = self.call("/se/log", json!({"type": "browser"})).await?;
        Ok(log.as_array().into_iter().flatten().filter(|entry| entry["source"] != "network").cloned().collect())
    }

    /// Saves a light and a dark screenshot into the folder `ASHLAR_SCREENSHOTS`, if that is set.
    pub async fn screenshot(&self, name: &str) -> Result<()> {
        let Some(folder) = std::env::var_os("ASHLAR_SCREENSHOTS") else { return Ok(()) };
        let height = self.evaluate("Math.min(document.documentElement.scrollHeight, 1300)").await?;
        for scheme in ["dark", "light"] {
            let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
            self.devtools("Emulation.setEmulatedMedia", features).await?;
            let clip = json!({"x": 0, "y": 0, "width": 1280, "height": height, "scale": 1});
            let image =
                self.devtools("Page.captureScreenshot", json!({"clip": clip, "captureBeyondViewport": true})).await?;
            let bytes = BASE64_STANDARD.decode(image["data"].as_str().context("no image")?)?;
            std::fs::write(std::path::Path::new(&folder).join(format!("{name}-{scheme}.png")), bytes)?;
        }
        Ok(())
    }
}
