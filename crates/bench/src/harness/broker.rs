//! A fresh RabbitMQ with its management API.

use std::{fs, os::unix::process::CommandExt, process::Command};

use anyhow::Result;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use reqwest::{Method, StatusCode};

use super::{Harness, control_plane::ControlPlane, eventually, process::Process};

pub const URL: &str = "http://127.0.0.1:15672";
pub const GUEST: &str = "guest";

pub struct Broker {
    http: reqwest::Client,
    script: Process,
    _port_mapper: Process,
}

impl Broker {
    pub async fn start(harness: &Harness, plane: &ControlPlane) -> Result<Self> {
        let program = &harness.baselines.rabbitmq_server;
        let home = plane.file("rabbitmq");
        fs::create_dir(&home)?;
        fs::write(home.join("plugins"), "[rabbitmq_management].")?;
        let others = std::env::var_os("PATH").unwrap_or_default();
        let folders = program.parent().map(Into::into).into_iter().chain(std::env::split_paths(&others));
        let path = std::env::join_paths(folders)?;
        // Erlang would otherwise start an epmd that outlives the broker.
        let _port_mapper = Process::start(Command::new("epmd").env("PATH", &path), &home.join("epmd.log"))?;
        let mut command = Command::new(program);
        command.process_group(0).env("PATH", path).env("HOME", &home).current_dir(&home).envs([
            ("RABBITMQ_NODENAME", "bench@localhost".into()),
            ("RABBITMQ_MNESIA_BASE", home.join("data")),
            ("RABBITMQ_LOG_BASE", home.join("log")),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", home.join("plugins")),
        ]);
        let script = Process::start(&mut command, &home.join("server.log"))?;
        let broker = Self { http: reqwest::Client::builder().no_proxy().build()?, script, _port_mapper };
        let started = eventually("the broker", 120, || async {
            Ok(broker.request(Method::GET, "vhosts/%2F").await?.error_for_status()?)
        });
        started.await.map_err(|error| error.context(broker.script.log().unwrap_or_default()))?;
        Ok(broker)
    }

    pub async fn has_queue(&self, name: &str) -> Result<bool> {
        Ok(self.request(Method::GET, &format!("queues/%2F/{name}?disable_stats=true")).await?.status()
            == StatusCode::OK)
    }

    pub async fn delete_queue(&self, name: &str) -> Result<()> {
        Ok(self.request(Method::DELETE, &format!("queues/%2F/{name}")).await?.error_for_status().map(drop)?)
    }

    async fn request(&self, method: Method, path: &str) -> Result<reqwest::Response> {
        Ok(self.http.request(method, format!("{URL}/api/{path}")).basic_auth(GUEST, Some(GUEST)).send().await?)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.script.pid().0.cast_signed()), Signal::SIGKILL);
    }
}
