//! `gcloudctl secret`, which manages the values that VMs and jobs get with `--secret`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Subcommand;
use gpucloud_api::v1::secret_service_client::SecretServiceClient;
use gpucloud_api::v1::{DeleteSecretRequest, ListSecretsRequest, Secret, SetSecretRequest};
use gpucloud_client::{call, list};
use gpucloud_common::environment::check_secret_name;
use gpucloud_common::{invalid, text};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use crate::error::{Exit, Result};
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Create a secret or change its value; the value is read from stdin, or asked for without being shown
    #[command(visible_alias = "create")]
    Set {
        /// The name of the environment variable, such as HF_TOKEN
        name: String,
        /// Read the value from this file
        #[arg(long, value_name = "FILE", conflicts_with = "from_env")]
        from_file: Option<PathBuf>,
        /// Take the value of this shell's variable of the same name
        #[arg(long)]
        from_env: bool,
        /// Let every member of the tenant use the secret; admins only
        #[arg(long)]
        shared: bool,
        #[arg(hide = true)]
        misplaced_value: Option<String>,
    },
    /// List your own secrets and the tenant's shared secrets, without their values
    #[command(visible_alias = "ls")]
    List,
    /// Delete a secret; running VMs keep its value until they stop
    #[command(visible_alias = "rm")]
    Delete {
        /// The secret's name
        name: String,
        /// Delete the tenant's shared secret instead of your own; admins only
        #[arg(long)]
        shared: bool,
    },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Set { misplaced_value: Some(_), .. } => Err(Exit::Usage.because(
            "a value on the command line would stay in your shell's history; leave it out, and type it when asked",
        )),
        Command::Set { name, from_file, from_env, shared, .. } => {
            check_secret_name(&name)?;
            let value = match from_file {
                Some(file) => read_value(&file)?,
                None if from_env => std::env::var(&name).map_err(|_| invalid!("this shell has no variable {name}"))?,
                None if io::stdin().is_terminal() => ask_for_value(&name).await?,
                None => read_value(Path::new("-"))?,
            };
            let request = SetSecretRequest { name, value, shared, only_if_new: false };
            output.print_one(&call!(client, SecretServiceClient.set_secret, request).await?)
        }
        Command::List => {
            let if_empty = "There is no secret. Set one: gcloudctl secret set HF_TOKEN";
            session
                .print_tenants_list(if_empty, async |client| {
                    list!(client, SecretServiceClient.list_secrets, ListSecretsRequest, secrets).await
                })
                .await
        }
        Command::Delete { name, shared } => {
            output.confirm(&format!("delete the secret {name}"))?;
            let request = DeleteSecretRequest { secret: name, shared };
            output.print_if_json(&call!(client, SecretServiceClient.delete_secret, request).await?)
        }
    }
}

/// A single line loses its line end, which `echo` and editors add. A longer text, such as a private key, keeps it.
fn read_value(file: &Path) -> Result<String> {
    let value = text::read_file_or_stdin(file)?;
    if value.contains(char::REPLACEMENT_CHARACTER) {
        return Err(invalid!("the value is not text; encode it with base64 first").into());
    }
    let line = value.trim_end_matches(['\r', '\n']);
    Ok(if line.contains('\n') { value } else { line.to_owned() })
}

async fn ask_for_value(name: &str) -> Result<String> {
    let normal = tcgetattr(io::stdin()).map_err(io::Error::from)?;
    let mut silent = normal.clone();
    silent.local_modes.remove(LocalModes::ECHO);
    tcsetattr(io::stdin(), OptionalActions::Now, &silent).map_err(io::Error::from)?;
    eprint!("Value of {name}: ");
    let typed = tokio::select! {
        typed = tokio::task::spawn_blocking(|| io::stdin().lines().next()) => typed.ok().flatten(),
        _ = tokio::signal::ctrl_c() => None,
    };
    tcsetattr(io::stdin(), OptionalActions::Now, &normal).map_err(io::Error::from)?;
    eprintln!();
    Ok(typed.ok_or_else(|| Exit::Interrupted.because("cancelled; nothing was changed"))??)
}

impl Show for Secret {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("For", if self.shared { "the tenant" } else { "you" }.to_owned()),
            ("Set", output::format_time(self.update_time)),
        ]
    }
}
