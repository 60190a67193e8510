//! The gpucloud provider for Terraform and OpenTofu.
//!
//! - `plugin/` serves Terraform's plugin protocol.
//! - `resources/` and `data.rs` declare each type's attributes in the terms of `schema.rs`, and make its API calls.
//! - `kind.rs` and `normalize.rs` normalize values, so that `64G` equals `65536M`, and an id equals its object's name.
//! - `plan.rs`, `apply.rs` and `docs.rs` derive plans, applies and the reference pages from the declarations.

mod apply;
mod data;
mod docs;
mod install;
mod journal;
mod kind;
mod normalize;
mod operation;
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
    /// Copy this program to the directory where Terraform and OpenTofu look for providers
    Install {
        /// The plugin directory [default: ~/.terraform.d/plugins]
        #[arg(long, value_name = "DIR")]
        into: Option<PathBuf>,
        /// The Terraform or OpenTofu program to install the provider for; may be repeated
        #[arg(long = "for", value_name = "PROGRAM", default_values = ["terraform", "tofu"])]
        clients: Vec<PathBuf>,
    },
    /// Write the reference pages, in the registry's layout
    Docs {
        /// The directory to write the pages to
        directory: PathBuf,
    },
}

fn run() -> anyhow::Result<()> {
    if plugin::is_started_by_terraform() {
        return plugin::serve();
    }
    match Command::parse() {
        Command::Install { into, clients } => install::run(into, &clients),
        Command::Docs { directory } => docs::write(&directory),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
