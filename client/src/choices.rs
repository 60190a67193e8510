//! Finds the cloud and the credentials: what the user gave first, then the environment, then a config file.

use std::env;
use std::path::PathBuf;

use gpucloud_common::{Invalid, paths};
use tonic::Status;

use crate::{Config, Context};

pub const TOKEN_VARIABLE: &str = "GCLOUDCTL_TOKEN";
pub const ENDPOINT_VARIABLE: &str = "GCLOUDCTL_ENDPOINT";
const CONFIG_VARIABLE: &str = "GCLOUDCTL_CONFIG";
const OWN_CONFIG: &str = "config.toml";

/// Flags, or a provider's arguments.
pub struct Choices {
    pub config: Option<PathBuf>,
    pub token: Option<String>,
    pub endpoint: Option<String>,
    pub tenant: Option<String>,
}

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Choices {
    fn named_config(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| variable(CONFIG_VARIABLE).map(Into::into))
    }

    /// The file that `gcloudctl login` writes.
    pub fn own_config(&self) -> Result<PathBuf, Invalid> {
        self.named_config().map_or_else(|| Ok(paths::client_dir()?.join(OWN_CONFIG)), Ok)
    }

    pub fn applied_to(&self, context: Context) -> Context {
        let endpoint = self.endpoint.clone().or_else(|| variable(ENDPOINT_VARIABLE)).or(context.endpoint);
        Context { endpoint, tenant: self.tenant.clone().or(context.tenant), token: context.token }
    }

    /// With the file that its token came from, if any.
    pub fn context(&self) -> Result<(Context, Option<PathBuf>), Status> {
        if let Some(token) = self.token.clone().or_else(|| variable(TOKEN_VARIABLE).filter(|_| self.config.is_none())) {
            return Ok((self.applied_to(Context { token, ..Context::default() }), None));
        }
        let path = self.named_config().map_or_else(default_config, Ok)?;
        Ok((self.applied_to(Config::load_context(&path)?), Some(std::path::absolute(path)?)))
    }
}

/// The user's own config, or else that of a cloud that this user started with no --data-dir, or for root the service's.
fn default_config() -> Result<PathBuf, Status> {
    let operators = [paths::data_dir()?, paths::SERVICE_DATA_DIR.into()].map(|dir| dir.join(paths::ADMIN_CONFIG));
    [paths::client_dir()?.join(OWN_CONFIG)].into_iter().chain(operators).find(|path| path.exists()).ok_or_else(|| {
        Status::unauthenticated(format!(
            "not signed in. Run `gcloudctl login TOKEN`, or set {TOKEN_VARIABLE} to a token, or {CONFIG_VARIABLE} to \
             the admin.toml in the data directory of `gpucloudd up`. Beside the service: sudo gcloudctl token create | \
             gcloudctl login -"
        ))
    })
}
