//! `gpucloudd image`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Subcommand;
use gpucloud_common::guest::DEFAULT_IMAGE;
use gpucloud_common::text::quoted;
use gpucloud_common::{invalid, paths};
use gpucloud_images::{Cache, Prompting, Recipe};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Where built images are kept [default: $GPUCLOUD_IMAGE_CACHE or ~/.cache/gpucloud/images]
    #[arg(long, global = true, value_name = "DIR")]
    image_cache: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Build an image into this machine's cache, unless it is there already, and print its root disk's digest
    Build {
        /// One of `gcloudctl image list`, such as nvidia or kubernetes, or the path of a recipe directory
        #[arg(default_value = DEFAULT_IMAGE)]
        recipe: String,
        /// Build even if it is cached, to take Debian's updates; existing VMs keep their image
        #[arg(long)]
        force: bool,
        /// Change one of the recipe's settings; may be repeated
        #[arg(long = "set", value_name = "NAME=VALUE")]
        settings: Vec<String>,
    },
    /// List the images in this machine's cache
    #[command(visible_alias = "ls")]
    List,
    /// Remove an image from this machine's cache; disks that were made from it go on working
    #[command(visible_alias = "rm")]
    Delete { name: String },
}

pub fn cache(setting: Option<&Path>) -> Result<Cache> {
    Ok(Cache::at(&setting.map_or_else(paths::image_cache, |path| Ok(path.to_owned()))?)?)
}

pub fn run(Args { command, image_cache }: Args, interactive: bool) -> Result<()> {
    let cache = cache(image_cache.as_deref())?;
    let images = match command {
        Command::Build { recipe, force, settings } => {
            let mut recipe = Recipe::find(&recipe)?;
            settings.iter().try_for_each(|setting| recipe.set(setting))?;
            let prompting = if interactive { Prompting::Allowed } else { Prompting::Never };
            let progress = |step: &str| eprintln!("Building the image {}: {step}", recipe.name);
            vec![if force { Cache::rebuild } else { Cache::ensure }(&cache, &recipe, prompting, &progress)?]
        }
        Command::List => cache.usable(),
        Command::Delete { name } if cache.remove(&name)? => Vec::new(),
        Command::Delete { name } => Err(invalid!("this machine has not built an image {}", quoted(&name)))?,
    };
    images.iter().for_each(|image| println!("{} sha256:{}", image.name, image.root));
    Ok(())
}
