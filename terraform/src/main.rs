//! The gpucloud provider for Terraform and OpenTofu.

mod apply;
mod data;
mod docs;
mod install;
mod job;
mod journal;
mod kind;
mod meaning;
mod plan;
mod plugin;
mod resources;
mod schema;
mod session;
mod value;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// The gpucloud provider, which Terraform and OpenTofu start by themselves once it is installed.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Copy this program to where both look for providers
    Install {
        /// The plugin directory [default: ~/.terraform.d/plugins]
        #[arg(long, value_name = "DIR")]
        into: Option<PathBuf>,
        /// The programs to install it for
        #[arg(long = "for", value_name = "PROGRAM", default_values = ["terraform", "tofu"])]
        clients: Vec<PathBuf>,
    },
    /// Write the reference pages, in the registry's layout
    Docs { directory: PathBuf },
}

fn main() -> ExitCode {
    let outcome = match (!plugin::is_started_by_terraform()).then(Command::parse) {
        None => plugin::serve(),
        Some(Command::Install { into, clients }) => install::run(into, &clients),
        Some(Command::Docs { directory }) => docs::write(&directory),
    };
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
