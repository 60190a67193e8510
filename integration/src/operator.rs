//! Helpers that use a sandbox's cloud through gcloudctl, by default as the operator, whose config is in `data/`.

use std::process::Command;

use gpucloud_client::{Client, Config, Context};
use serde_json::Value;

use crate::{Run, Sandbox, run};

impl Sandbox {
    /// Builds a gcloudctl command for the operator, with `arguments` split at spaces.
    pub fn gcloudctl(&self, arguments: &str) -> Command {
        let mut command = self.program_command("gcloudctl", arguments);
        command.env("GCLOUDCTL_CONFIG", "data/admin.toml");
        command
    }

    /// Runs gcloudctl as the operator.
    pub fn ctl(&self, arguments: &str) -> Run {
        run(&mut self.gcloudctl(arguments))
    }

    /// Adds a user, and returns a new token for that user.
    #[track_caller]
    pub fn add_user(&self, name: &str, tenant: &str, role: &str) -> String {
        self.ctl(&format!("user add {name} --tenant {tenant} --role {role}")).ok();
        self.ctl(&format!("token create --user {name} --tenant {tenant}")).ok()
    }

    /// Builds a gcloudctl command that signs in with `token`. Each token has its own home, and so its own SSH key.
    pub fn gcloudctl_as(&self, token: &str, arguments: &str) -> Command {
        let mut command = self.program_command("gcloudctl", arguments);
        command.env("GCLOUDCTL_TOKEN", token).env("HOME", self.path(&token[token.len() - 12..]));
        command
    }

    /// Runs gcloudctl as the user who has `token`.
    pub fn ctl_as(&self, token: &str, arguments: &str) -> Run {
        run(&mut self.gcloudctl_as(token, arguments))
    }

    pub fn log_position(&self) -> u64 {
        self.json("status")["log_position"].as_str().unwrap().parse().unwrap()
    }

    /// Runs gcloudctl as the operator, asserts success, and returns the output as JSON.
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

    /// Returns a VM's state, such as `RUNNING`.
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
