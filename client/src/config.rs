//! The config file in which a client keeps its tokens, one for each named context.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use gpucloud_common::text::{self, quoted};
use gpucloud_common::{Invalid, files, invalid};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub current_context: String,
    pub contexts: BTreeMap<String, Context>,
}

/// A token, and the choices that go with it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Context {
    pub token: String,
    /// Endpoints to use instead of the token's, separated by commas.
    pub endpoint: Option<String>,
    pub tenant: Option<String>,
}

impl Config {
    pub fn single(name: &str, context: Context) -> Self {
        Self { current_context: name.to_owned(), contexts: [(name.to_owned(), context)].into() }
    }

    /// Reads the file at `path`, and returns its current context.
    pub fn load_context(path: &Path) -> Result<Context, Invalid> {
        let mut config: Self = text::read_toml(path)?;
        config.contexts.remove(config.current_context.trim()).ok_or_else(|| {
            if config.current_context.is_empty() {
                return invalid!(
                    "no context is the current one; run `gcloudctl login TOKEN` or `gcloudctl context use NAME`"
                );
            }
            let name = quoted(&config.current_context);
            invalid!("{} has no context named {name}; set current_context to one of its [contexts]", path.display())
        })
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        files::write_private(path, toml::to_string(self).map_err(io::Error::other)?)
    }
}
