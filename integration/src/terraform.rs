//! A working directory of `terraform` or `tofu`, with the provider installed as a user would.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::{Run, Sandbox, program, run};

/// Terraform or OpenTofu, with the sandbox's home as its working directory.
pub struct Terraform {
    template: Command,
}

impl Terraform {
    pub fn init(sandbox: &Sandbox, tool: &str, token: &str) -> Self {
        let mut install = sandbox.program_command("terraform-provider-gpucloud", "install");
        sandbox.write("provider.tf", run(install.env("PATH", program(tool).parent().unwrap())).ok() + "\n");
        let mut template = sandbox.command(program(tool));
        template.env("GCLOUDCTL_TOKEN", token).env("CHECKPOINT_DISABLE", "1").env("TF_INPUT", "0");
        let terraform = Self { template };
        terraform.run("init").ok();
        terraform
    }

    /// Copies the named examples of the provider into the working directory.
    pub fn with_examples(self, names: &[&str]) -> Self {
        for name in names.iter().map(|name| format!("{name}.tf")) {
            self.write(
                &name,
                &fs::read_to_string(format!("{}/../terraform/examples/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap(),
            );
        }
        self
    }

    pub fn write(&self, name: &str, content: &str) {
        fs::write(self.template.get_current_dir().unwrap().join(name), content).unwrap();
    }

    /// Replaces texts in a file. Each old text must occur exactly once.
    #[track_caller]
    pub fn edit(&self, name: &str, edits: &[(&str, &str)]) {
        let mut content = fs::read_to_string(self.template.get_current_dir().unwrap().join(name)).unwrap();
        for (old, new) in edits {
            assert_eq!(content.matches(old).count(), 1, "{old} in {content}");
            content = content.replace(old, new);
        }
        self.write(name, &content);
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.template.get_program());
        command.env_clear().envs(self.template.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.current_dir(self.template.get_current_dir().unwrap()).env("TF_CLI_ARGS", "-no-color");
        command.args(arguments.split_whitespace());
        command
    }

    pub fn run(&self, arguments: &str) -> Run {
        run(&mut self.command(arguments))
    }

    /// Returns what an apply would do, as "update vm.a, create share.b", in the order of the addresses.
    #[track_caller]
    pub fn plan(&self) -> String {
        let output = self.run("plan -json").ok();
        let lines = output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let change = |line: Value| {
            let address = line["change"]["resource"]["addr"].as_str()?;
            let action = line["change"]["action"].as_str()?;
            if line["type"] == "planned_change" {
                Some((address.replace("gpucloud_", ""), action.to_owned()))
            } else {
                None
            }
        };
        let mut changes: Vec<_> = lines.filter_map(change).collect();
        changes.sort();
        Vec::from_iter(changes.iter().map(|(address, action)| format!("{action} {address}"))).join(", ")
    }

    /// Applies the configuration, and asserts that a new plan is empty. Returns the apply's output on one line.
    #[track_caller]
    pub fn apply(&self) -> String {
        let output = self.run("apply -auto-approve").ok();
        assert_eq!(self.plan(), "", "after {output}");
        join_lines(&output)
    }

    /// Asserts that the command fails, and that its error contains `cause`.
    #[track_caller]
    pub fn assert_refused(&self, arguments: &str, cause: &str) {
        let outcome = self.run(arguments);
        assert!(
            outcome.code == Some(1) && join_lines(&outcome.stderr).contains(cause),
            "expected {cause:?} from {outcome:#?}"
        );
    }

    /// Returns each resource instance in the state, as `show -json` prints it.
    pub fn resources(&self) -> Vec<Value> {
        self.run("show -json").json()["values"]["root_module"]["resources"].as_array().cloned().unwrap_or_default()
    }

    /// Returns the attributes of the resource at `address`, which is written without `gpucloud_`.
    #[track_caller]
    pub fn state(&self, address: &str) -> Value {
        let has_address = |resource: &Value| resource["address"].as_str().unwrap().replace("gpucloud_", "") == address;
        self.resources().into_iter().find(has_address).unwrap_or_else(|| panic!("the state lacks {address}"))["values"]
            .take()
    }
}

fn join_lines(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}
