//! A command's connection to the cloud.

use std::fs;
use std::path::PathBuf;

use clap::Args;
use gpucloud_client::token::Token;
use gpucloud_client::{CaMemory, Choices, Client, Context};
use gpucloud_common::{files, paths};

use crate::error::Result;
use crate::output::Output;

#[derive(Args, Clone)]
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
    _ca: Option<CaMemory>,
}

impl Flags {
    pub fn choices(&self) -> Choices {
        let Self { config, token, endpoint, tenant } = self.clone();
        Choices { config, token, endpoint, tenant }
    }
}

impl Session {
    pub fn open(flags: &Flags, output: Output) -> Result<Self> {
        let (context, config_file) = flags.choices().context()?;
        let client = Client::new(&context)?.with_warnings(crate::warning::show);
        // A token has the addresses of the day that it was made, so those learned since are kept beside it.
        let token: Token = context.token.parse()?;
        let pin = context.endpoint.is_none().then(|| token.cloud_pin());
        let memory = pin.zip(paths::client_cache().ok()).map(|(pin, cache)| cache.join(hex::encode(&pin[..16])));
        let remembered = memory.as_ref().and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
        client.dialer.learn(remembered.lines());
        remembered.lines().rev().for_each(|endpoint| client.dialer.prefer(endpoint));
        let memory = memory.map(|path| (path, remembered));
        let ca = CaMemory::recall(&token, &client.dialer.credentials.trust);
        Ok(Self { client, _ca: ca, output, context, config_file, memory })
    }

    /// One that names this tenant, whatever the flags say.
    pub fn client_in(&self, tenant: String) -> Result<Client> {
        Ok(self.client.clone().in_tenant(Some(&tenant))?)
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
