//! Finds the cloud and the credentials to use: in the user's flags first, then in the environment, then in a config
//! file.

use std::env;
use std::path::PathBuf;

use gpucloud_common::{Invalid, paths};
use tonic::Status;

use crate::{Config, Context};

pub const TOKEN_VARIABLE: &str = "GCLOUDCTL_TOKEN";
pub const ENDPOINT_VARIABLE: &str = "GCLOUDCTL_ENDPOINT";
const CONFIG_VARIABLE: &str = "GCLOUDCTL_CONFIG";
const USER_CONFIG: &str = "config.toml";

/// What the user has given explicitly, as gcloudctl's flags or as the Terraform provider's arguments.
pub struct ClientOptions {
    pub config: Option<PathBuf>,
    pub token: Option<String>,
    pub endpoint: Option<String>,
    pub tenant: Option<String>,
}

/// Reads an environment variable and trims it. An empty variable counts as unset.
pub fn read_env_var(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl ClientOptions {
    fn explicit_config(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| read_env_var(CONFIG_VARIABLE).map(Into::into))
    }

    /// Returns the path of the file that `gcloudctl login` writes.
    pub fn user_config_path(&self) -> Result<PathBuf, Invalid> {
        match self.explicit_config() {
            Some(path) => Ok(path),
            None => Ok(paths::client_dir()?.join(USER_CONFIG)),
        }
    }

    /// Returns `context` with the endpoint and the tenant that the user has chosen.
    pub fn apply_to(&self, context: Context) -> Context {
        let endpoint = self.endpoint.clone().or_else(|| read_env_var(ENDPOINT_VARIABLE)).or(context.endpoint);
        Context { endpoint, tenant: self.tenant.clone().or(context.tenant), token: context.token }
    }

    /// Returns the context to use, and the file that its token came from, if any.
    pub fn context(&self) -> Result<(Context, Option<PathBuf>), Status> {
        // An explicit config file takes precedence over a token in the environment.
        let from_environment = if self.config.is_none() { read_env_var(TOKEN_VARIABLE) } else { None };
        if let Some(token) = self.token.clone().or(from_environment) {
            return Ok((self.apply_to(Context { token, ..Context::default() }), None));
        }
        let path = match self.explicit_config() {
            Some(path) => path,
            None => find_default_config()?,
        };
        Ok((self.apply_to(Config::load_context(&path)?), Some(std::path::absolute(path)?)))
    }
}

/// Finds the first of these files that exists: the user's own config, the admin config of a cloud that this user
/// started without --data-dir, and the service's admin config, which only root can see.
fn find_default_config() -> Result<PathBuf, Status> {
    let admin_configs = [
        paths::data_dir()?.join(paths::ADMIN_CONFIG),
        PathBuf::from(paths::SERVICE_DATA_DIR).join(paths::ADMIN_CONFIG),
    ];
    let user_config = paths::client_dir()?.join(USER_CONFIG);
    [user_config].into_iter().chain(admin_configs).find(|path| path.exists()).ok_or_else(|| {
        Status::unauthenticated(format!(
            "not signed in. Run `gcloudctl login TOKEN`, or set {TOKEN_VARIABLE} to a token, or {CONFIG_VARIABLE} to \
             the admin.toml in the data directory of `gpucloudd up`. If gpucloudd runs as a service on this machine: \
             sudo gcloudctl token create | gcloudctl login -"
        ))
    })
}
