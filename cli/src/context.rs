//! `gcloudctl login` and `context`: the tokens that the user's config file keeps.

use std::path::Path;

use clap::Subcommand;
use gpucloud_api::v1::GetStatusRequest;
use gpucloud_api::v1::cloud_service_client::CloudServiceClient;
use gpucloud_client::token::Token;
use gpucloud_client::{Client, Config, Context, TOKEN_VARIABLE, call, variable};
use gpucloud_common::text::{self, quoted};
use gpucloud_common::{files, ids};
use serde::Serialize;

use crate::error::{Exit, Result};
use crate::output::{Fields, Output, Show};
use crate::session::Flags;

#[derive(clap::Args)]
pub struct Login {
    /// From `gcloudctl token create`, or - to read it from stdin, which keeps it out of the shell's history
    #[arg(value_name = "TOKEN")]
    secret: String,
    /// What to call the context [default: USER-TENANT]
    #[arg(long)]
    name: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the contexts that `login` has saved
    #[command(visible_alias = "ls")]
    List,
    /// Make a context the current one
    Use { name: String },
    /// Forget a context; its token works until it is revoked
    #[command(visible_alias = "rm")]
    Delete { name: String },
}

#[derive(Serialize)]
struct Listed {
    name: String,
    current: bool,
    endpoints: Vec<String>,
    tenant: String,
}

fn load(path: &Path) -> Result<Config> {
    Ok(if path.exists() { text::read_toml(path)? } else { Config::default() })
}

fn save(config: &Config, path: &Path) -> Result {
    path.parent().map(files::create_private_dir).transpose()?;
    // A link, as into a repository of dotfiles, stays one.
    config.save(&path.canonicalize().unwrap_or(path.to_owned()))?;
    if variable(TOKEN_VARIABLE).is_some() {
        eprintln!("warning: {TOKEN_VARIABLE} is set, and wins over every context");
    }
    Ok(())
}

fn listed(config: &Config, name: &str, context: &Context) -> Listed {
    let own = context.token.parse::<Token>().map(|token| token.endpoints).unwrap_or_default();
    Listed {
        name: name.to_owned(),
        current: name == config.current_context.trim(),
        endpoints: context.endpoint.as_ref().map_or(own, |list| list.split(',').map(String::from).collect()),
        tenant: context.tenant.clone().unwrap_or_default(),
    }
}

/// Tries the token first, so that one that does not work replaces nothing.
pub async fn login(Login { secret, name }: Login, flags: &Flags, output: Output) -> Result {
    name.iter().try_for_each(|name| ids::check_name("context", name))?;
    let secret = if secret == "-" { text::read_file(Path::new("/dev/stdin"))? } else { secret };
    let token: Token = secret.parse()?;
    let context = flags.choices().applied_to(Context { token: token.reveal(), ..Context::default() });
    let status = call!(Client::new(&context)?, CloudServiceClient.get_status, GetStatusRequest {}).await?;

    let path = flags.choices().own_config()?;
    let mut config = load(&path)?;
    let name = name.unwrap_or_else(|| {
        let stem = format!("{}-{}", status.user, status.tenant);
        let is_of_another_cloud = |name: &String| {
            let other = config.contexts.get(name).and_then(|other| other.token.parse::<Token>().ok());
            other.is_some_and(|other| other.cloud_pin() != token.cloud_pin())
        };
        let mut names = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
        names.find(|name| !is_of_another_cloud(name)).unwrap_or_default()
    });
    config.contexts.insert(name.clone(), context.clone());
    config.current_context = name.clone();
    save(&config, &path)?;
    eprintln!("Signed in as {} in the tenant {}. The context {name} is the current one.", status.user, status.tenant);
    output.json_or(&listed(&config, &name, &context), || Ok(()))
}

pub fn run(command: Command, flags: &Flags, output: Output) -> Result {
    let path = flags.choices().own_config()?;
    let mut config = load(&path)?;
    let find = |name: &str| {
        config.contexts.get(name).cloned().ok_or_else(|| {
            Exit::NotFound.because(format!("there is no context {}; `gcloudctl context list` shows them", quoted(name)))
        })
    };
    let (name, context) = match command {
        Command::List => {
            let all: Vec<_> = config.contexts.iter().map(|(name, context)| listed(&config, name, context)).collect();
            return output.list(&all, "There is no context. Sign in: gcloudctl login TOKEN");
        }
        Command::Use { name } => {
            let context = find(&name)?;
            config.current_context = name.clone();
            (name, context)
        }
        Command::Delete { name } => {
            let context = find(&name)?;
            output.confirm(&format!("forget the context {name} and its token"))?;
            config.contexts.remove(&name);
            if config.current_context.trim() == name {
                config.current_context.clear();
            }
            (name, context)
        }
    };
    save(&config, &path)?;
    output.json_or(&listed(&config, &name, &context), || Ok(()))
}

impl Show for Listed {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Current", if self.current { "yes" } else { "" }.to_owned()),
            ("Endpoints", self.endpoints.join(", ")),
            ("Tenant", self.tenant.clone()),
        ]
    }
}
