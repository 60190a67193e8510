//! The operator's view of the cloud in a sandbox, through the config in `data/`.

use std::process::Command;

use gpucloud_client::{Client, Config, Context};
use serde_json::Value;

use crate::{Run, Sandbox, run};

impl Sandbox {
    pub fn gcloudctl(&self, arguments: &str) -> Command {
        let mut command = self.ours("gcloudctl", arguments);
        command.env("GCLOUDCTL_CONFIG", "data/admin.toml");
        command
    }

    pub fn ctl(&self, arguments: &str) -> Run {
        run(&mut self.gcloudctl(arguments))
    }

    /// Adds a user, and returns a token of its own.
    #[track_caller]
    pub fn add_user(&self, name: &str, tenant: &str, role: &str) -> String {
        self.ctl(&format!("user add {name} --tenant {tenant} --role {role}")).ok();
        self.ctl(&format!("token create --user {name} --tenant {tenant}")).ok()
    }

    /// gcloudctl with a token, and a home and an SSH key that go with it.
    pub fn gcloudctl_as(&self, token: &str, arguments: &str) -> Command {
        let mut command = self.ours("gcloudctl", arguments);
        command.env("GCLOUDCTL_TOKEN", token).env("HOME", self.path(&token[token.len() - 12..]));
        command
    }

    pub fn ctl_as(&self, token: &str, arguments: &str) -> Run {
        run(&mut self.gcloudctl_as(token, arguments))
    }

    pub fn log_position(&self) -> u64 {
        self.json("status")["log_position"].as_str().unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.ctl(&format!("{arguments} -o json")).json()
    }

    #[track_caller]
    pub fn list(&self, noun: &str) -> Vec<Value> {
        serde_json::from_value(self.json(&format!("{noun} list"))).unwrap()
    }

    pub fn ssh(&self, vm: &str, script: &str) -> Run {
        run(self.gcloudctl(&format!("vm ssh {vm} --")).arg(script))
    }

    #[track_caller]
    pub fn state(&self, vm: &str) -> Value {
        self.json(&format!("vm get {vm}"))["state"].take()
    }

    pub fn free_gpus(&self) -> usize {
        self.list("gpu").iter().filter(|gpu| gpu["state"] == "FREE").count()
    }

    pub fn context(&self) -> Context {
        Config::load_context(&self.path("data/admin.toml")).unwrap()
    }

    pub fn client(&self) -> Client {
        Client::new(&self.context()).unwrap()
    }
}
