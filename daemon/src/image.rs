//! `gpucloudd image`: builds, lists and removes the images in this machine's cache. It needs no running daemon.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Subcommand;
use gpucloud_api::images::BuiltImage;
use gpucloud_common::guest::DEFAULT_IMAGE;
use gpucloud_common::text::quoted;
use gpucloud_common::{invalid, paths};
use gpucloud_images::{Cache, Prompting, Recipe};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// The directory for built images [default: $GPUCLOUD_IMAGE_CACHE or ~/.cache/gpucloud/images]
    #[arg(long, global = true, value_name = "DIR")]
    image_cache: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Build an image unless this machine has it already, and print the digest of its root disk
    Build {
        /// The name of a built-in recipe, such as nvidia or kubernetes, or the path of a recipe directory, such as
        /// ./mine
        #[arg(default_value = DEFAULT_IMAGE)]
        recipe: String,
        /// Build even if the image is cached, to get Debian's updates. Existing VMs keep their old image
        #[arg(long)]
        force: bool,
        /// Change one of the recipe's settings. Can be repeated
        #[arg(long = "set", value_name = "NAME=VALUE")]
        settings: Vec<String>,
    },
    /// List the images in this machine's cache
    #[command(visible_alias = "ls")]
    List,
    /// Remove an image from this machine's cache. Disks that were made from the image keep working
    #[command(visible_alias = "rm")]
    Delete {
        /// The image's name, as `gpucloudd image list` shows it
        name: String,
    },
}

/// Opens the cache in the given directory, or in the default directory.
pub fn open_cache(directory: Option<&Path>) -> Result<Cache> {
    let directory = match directory {
        Some(directory) => directory.to_owned(),
        None => paths::image_cache()?,
    };
    Ok(Cache::at(&directory)?)
}

/// If `interactive`, a build may ask for a sudo password.
pub fn run(Args { command, image_cache }: Args, interactive: bool) -> Result<()> {
    let cache = open_cache(image_cache.as_deref())?;
    match command {
        Command::Build { recipe, force, settings } => {
            let mut recipe = Recipe::find(&recipe)?;
            for setting in &settings {
                recipe.set(setting)?;
            }
            let prompting = if interactive { Prompting::Allowed } else { Prompting::Never };
            let progress = |step: &str| eprintln!("Building the image {}: {step}", recipe.name);
            let image = if force {
                cache.rebuild(&recipe, prompting, &progress)?
            } else {
                cache.ensure(&recipe, prompting, &progress)?
            };
            print_image(&image);
        }
        Command::List => cache.list_usable().iter().for_each(print_image),
        Command::Delete { name } => ensure!(
            cache.remove(&name)?,
            invalid!("this machine has not built an image {}; `gpucloudd image list` shows its images", quoted(&name))
        ),
    }
    Ok(())
}

fn print_image(image: &BuiltImage) {
    println!("{} sha256:{}", image.name, image.root);
}
