//! Finds the cloud and the credentials: flags first, then the environment, then a config file.

use std::path::PathBuf;
use std::{env, fs};

use clap::Args;
use gpucloud_api::client::{Client, Config, Context};
use gpucloud_api::{files, paths};

use crate::error::{Exit, Result};
use crate::output::Output;

pub const TOKEN_VARIABLE: &str = "GCLOUDCTL_TOKEN";
pub const ENDPOINT_VARIABLE: &str = "GCLOUDCTL_ENDPOINT";
const CONFIG_VARIABLE: &str = "GCLOUDCTL_CONFIG";
const OWN_CONFIG: &str = "config.toml";

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Flags {
    /// A config file, such as a controller's admin.toml [env: GCLOUDCTL_CONFIG]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// An API token; other users can see flags, so prefer the variable [env: GCLOUDCTL_TOKEN]
    #[arg(long, global = true)]
    token: Option<String>,
    /// Controller addresses to use in place of the token's [env: GCLOUDCTL_ENDPOINT]
    #[arg(long, global = true, value_name = "HOST:PORT")]
    endpoint: Option<String>,
    /// Which of your tenants to act in
    #[arg(long, global = true, value_name = "NAME")]
    tenant: Option<String>,
}

pub struct Session {
    pub client: Client,
    pub output: Output,
    /// With the flags and variables applied.
    pub context: Context,
    /// Where the token came from, if from a file.
    pub config_file: Option<PathBuf>,
    /// The file with the controllers' addresses, and what it held at the start.
    memory: Option<(PathBuf, String)>,
}

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Flags {
    fn named_config(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| variable(CONFIG_VARIABLE).map(Into::into))
    }

    /// The file that `login` writes.
    pub fn own_config(&self) -> Result<PathBuf> {
        self.named_config().map_or_else(|| Ok(paths::client_dir()?.join(OWN_CONFIG)), Ok)
    }

    pub fn applied_to(&self, context: Context) -> Context {
        let endpoint = self.endpoint.clone().or_else(|| variable(ENDPOINT_VARIABLE)).or(context.endpoint);
        Context { endpoint, tenant: self.tenant.clone().or(context.tenant), token: context.token }
    }
}

impl Session {
    pub fn open(flags: &Flags, output: Output) -> Result<Self> {
        let token = flags.token.clone().or_else(|| variable(TOKEN_VARIABLE).filter(|_| flags.config.is_none()));
        let (context, config_file) = match token {
            Some(token) => (Context { token, ..Context::default() }, None),
            None => {
                let path = flags.named_config().map_or_else(default_config, Ok)?;
                (Config::load_context(&path)?, Some(std::path::absolute(path)?))
            }
        };
        let context = flags.applied_to(context);
        let client = Client::new(&context)?;
        // A token has the addresses of the day that it was made, so those learned since are kept beside it.
        let pin = context.endpoint.is_none().then(|| client.dialer.credentials.ca_pin.clone());
        let memory = pin.zip(paths::client_cache().ok()).map(|(pin, cache)| cache.join(hex::encode(&pin[..16])));
        let remembered = memory.as_ref().and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
        client.dialer.learn(remembered.lines());
        remembered.lines().rev().for_each(|endpoint| client.dialer.prefer(endpoint));
        let memory = memory.map(|path| (path, remembered));
        Ok(Self { client, output, context, config_file, memory })
    }

    /// One that names this tenant, whatever the flags say.
    pub fn client_in(&self, tenant: String) -> Result<Client> {
        let client = Client::new(&Context { tenant: Some(tenant), ..self.context.clone() })?;
        client.dialer.learn(self.client.dialer.endpoints().iter().map(String::as_str));
        Ok(client)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let now = self.client.dialer.endpoints();
        let is_news = |before: &str| (now.len() > 1 || !before.is_empty()) && before != now.join("\n");
        if let Some((path, _)) = self.memory.as_ref().filter(|(_, before)| is_news(before)) {
            // It only saves a later command some time, or the need for --endpoint.
            path.parent().map(files::create_private_dir);
            files::write_private(path, now.join("\n")).ok();
        }
    }
}

/// The user's own config, or else that of a cloud that this user started with no --data-dir.
fn default_config() -> Result<PathBuf> {
    let candidates = [paths::client_dir()?.join(OWN_CONFIG), paths::data_dir()?.join(paths::ADMIN_CONFIG)];
    candidates.into_iter().find(|path| path.exists()).ok_or_else(|| {
        Exit::Denied.because(format!(
            "not signed in. Run `gcloudctl login TOKEN`, or set {TOKEN_VARIABLE} to a token, or {CONFIG_VARIABLE} to \
             the admin.toml in the data directory of `gpucloudd up`"
        ))
    })
}
