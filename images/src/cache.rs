//! Built images: `blobs/DIGEST` holds their parts and `NAME.json` names them.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use gpucloud_api::images::BuiltImage as Image;
use gpucloud_common::files;

use crate::builder::{self, Prompting};
use crate::{Recipe, incoming};

const LOG: &str = "build.log";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Why {
    Demand,
    Missing,
    Forced,
}

#[derive(Debug, Clone)]
pub struct Cache {
    directory: PathBuf,
}

impl Cache {
    pub fn at(directory: &Path) -> io::Result<Self> {
        Ok(Self { directory: std::path::absolute(directory)? })
    }

    pub fn blob(&self, digest: &str) -> PathBuf {
        Image::part_in(&self.directory, digest)
    }

    /// The images that are built, and those that can be built on first use.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.images().map(|image| image.name).chain(Recipe::built_in_names()).collect();
        names.sort();
        names.dedup();
        names
    }

    /// Those that are whole, by name, without built-in ones whose recipe has changed since.
    pub fn usable(&self) -> Vec<Image> {
        static BUILT_IN: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
            let recipes = Recipe::built_in_names().filter_map(|name| Recipe::built_in(&name).ok());
            recipes.map(|recipe| (recipe.name.clone(), recipe.digest())).collect()
        });
        let is_stale =
            |image: &Image| BUILT_IN.iter().any(|(name, digest)| *name == image.name && *digest != image.recipe);
        let mut images: Vec<_> = self.images().filter(|image| self.is_whole(image) && !is_stale(image)).collect();
        images.sort_by(|a, b| a.name.cmp(&b.name));
        images
    }

    /// Builds a built-in image for a VM that needs it, unless it is there.
    pub fn build_on_demand(&self, name: &str, progress: &dyn Fn(&str)) -> Result<Image> {
        match Recipe::built_in(name) {
            Ok(recipe) => self.build(&recipe, Why::Demand, Prompting::Never, progress),
            Err(_) => self.get(name).with_context(|| format!("no host has the image {name} any more")),
        }
    }

    /// The image of this very recipe, if it has been built.
    pub fn current(&self, recipe: &Recipe) -> Option<Image> {
        self.get(&recipe.name).filter(|image| image.recipe == recipe.digest())
    }

    pub fn ensure(&self, recipe: &Recipe, prompting: Prompting, progress: &dyn Fn(&str)) -> Result<Image> {
        let Some(mut image) = self.current(recipe).filter(|image| image.settings == recipe.given) else {
            return self.build(recipe, Why::Missing, prompting, progress);
        };
        // An operator has now asked for this image, and the choice of a VM's default image depends on that.
        if image.built_on_demand {
            image.built_on_demand = false;
            self.save(&image)?;
        }
        Ok(image)
    }

    fn save(&self, image: &Image) -> Result<()> {
        Ok(files::write_private(&Image::path_in(&self.directory, &image.name), serde_json::to_vec(image)?)?)
    }

    /// Returns whether it was there.
    pub fn remove(&self, name: &str) -> Result<bool> {
        if self.images().all(|image| image.name != name) {
            return Ok(false);
        }
        let _lock = self.lock(&|_| ())?;
        fs::remove_file(Image::path_in(&self.directory, name))?;
        self.drop_unnamed_blobs().map(|()| true)
    }

    /// The log is also the lock. A build inherits it, so an abandoned one holds it while it cleans up.
    fn lock(&self, progress: &dyn Fn(&str)) -> Result<File> {
        let log = File::options().create(true).append(true).open(self.directory.join(LOG))?;
        if let Err(TryLockError::WouldBlock) = log.try_lock() {
            progress("waiting for another build");
        }
        log.lock()?;
        Ok(log)
    }

    /// Builds even if the recipe has not changed, to take Debian's updates.
    pub fn rebuild(&self, recipe: &Recipe, prompting: Prompting, progress: &dyn Fn(&str)) -> Result<Image> {
        self.build(recipe, Why::Forced, prompting, progress)
    }

    fn get(&self, name: &str) -> Option<Image> {
        self.images().find(|image| image.name == name && self.is_whole(image))
    }

    fn is_whole(&self, image: &Image) -> bool {
        image.parts().iter().all(|part| self.blob(part).exists())
    }

    /// A damaged entry counts as missing, and is built again.
    fn images(&self) -> impl Iterator<Item = Image> {
        let paths = fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path());
        let manifests = paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        manifests.filter_map(|path| serde_json::from_slice(&fs::read(path).ok()?).ok())
    }

    fn build(&self, recipe: &Recipe, why: Why, prompting: Prompting, progress: &dyn Fn(&str)) -> Result<Image> {
        let attempt = || -> Result<Image> {
            let work = self.directory.join("work");
            for directory in [&work, &self.directory.join("blobs")] {
                fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
            }
            let (log, log_path) = (self.lock(progress)?, self.directory.join(LOG));
            let will_do = |image: &Image| why == Why::Demand || (why == Why::Missing && image.settings == recipe.given);
            if let Some(image) = self.current(recipe).filter(will_do) {
                return Ok(image);
            }
            log.set_len(0)?;
            progress("starting");
            let manifest = builder::build(recipe, &work, (log.try_clone()?, &log_path), prompting, progress)?;
            let image = Image {
                name: recipe.name.clone(),
                recipe: recipe.digest(),
                root: self.store(&work.join("root"))?,
                kernel: self.store(&work.join("kernel"))?,
                initramfs: self.store(&work.join("initramfs"))?,
                built_on_demand: why == Why::Demand,
                manifest,
                settings: recipe.given.clone(),
            };
            self.save(&image)?;
            self.drop_unnamed_blobs()?;
            fs::remove_dir_all(work)?;
            Ok(image)
        };
        attempt().with_context(|| format!("cannot build the image {}", recipe.name))
    }

    fn store(&self, path: &Path) -> Result<String> {
        let mut file = File::open(path)?;
        let digest = incoming::digest_of(&mut file)?;
        incoming::seal(&file, path, &self.blob(&digest))?;
        Ok(digest)
    }

    /// Safe for existing disks: a host links or copies what they need into its data directory.
    fn drop_unnamed_blobs(&self) -> Result<()> {
        let named: Vec<_> = self.images().flat_map(|image| image.parts().map(|part| self.blob(part))).collect();
        for entry in fs::read_dir(self.directory.join("blobs"))? {
            let path = entry?.path();
            if !named.contains(&path) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_that_was_built_for_a_vm_becomes_the_operators_once_they_ask_for_it() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache::at(directory.path()).unwrap();
        let recipe = Recipe::built_in("nvidia").unwrap();
        let part = "0".repeat(64);
        fs::create_dir(directory.path().join("blobs")).unwrap();
        fs::write(cache.blob(&part), "").unwrap();
        let image = Image {
            name: recipe.name.clone(),
            recipe: recipe.digest(),
            root: part.clone(),
            kernel: part.clone(),
            initramfs: part,
            built_on_demand: true,
            manifest: recipe.manifest.clone(),
            settings: Default::default(),
        };
        cache.save(&image).unwrap();

        cache.ensure(&recipe, Prompting::Never, &|step| panic!("it builds again: {step}")).unwrap();
        assert_eq!(cache.current(&recipe), Some(Image { built_on_demand: false, ..image }));
    }
}
