//! The directory of built images. `blobs/DIGEST` holds the images' parts, and `NAME.json` lists the parts of one image.
//!
//! Hosts hold the images and controllers only their digests, so the Raft log and backups stay small.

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
enum BuildReason {
    /// A VM needs the image. An existing build of the recipe will do, whatever its settings.
    NeededByVm,
    /// An operator has asked for the image. An existing build will do if it has the same settings.
    Requested,
    /// An operator has asked for a new build.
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

    /// Lists the images that are built, and those that can be built on first use.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.images().map(|image| image.name).chain(Recipe::built_in_names()).collect();
        names.sort();
        names.dedup();
        names
    }

    /// Lists the complete images, sorted by name. A built-in image is left out if its recipe has changed since its
    /// build.
    pub fn list_usable(&self) -> Vec<Image> {
        static BUILT_IN: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
            let recipes = Recipe::built_in_names().filter_map(|name| Recipe::built_in(&name).ok());
            recipes.map(|recipe| (recipe.name.clone(), recipe.digest())).collect()
        });
        let is_stale =
            |image: &Image| BUILT_IN.iter().any(|(name, digest)| *name == image.name && *digest != image.recipe);
        let mut images: Vec<_> = self.images().filter(|image| self.has_all_parts(image) && !is_stale(image)).collect();
        images.sort_by(|left, right| left.name.cmp(&right.name));
        images
    }

    /// Returns the image that a VM needs. A built-in image is built first if the cache lacks it.
    pub fn build_on_demand(&self, name: &str, progress: &dyn Fn(&str)) -> Result<Image> {
        match Recipe::built_in(name) {
            Ok(recipe) => self.build(&recipe, BuildReason::NeededByVm, Prompting::Never, progress),
            Err(_) => self.get(name).with_context(|| format!("no host has the image {name} any more")),
        }
    }

    /// Returns the image that was built from exactly this recipe, if there is one.
    pub fn current(&self, recipe: &Recipe) -> Option<Image> {
        self.get(&recipe.name).filter(|image| image.recipe == recipe.digest())
    }

    /// Returns the image of this recipe and its settings, and builds it first if the cache lacks it.
    pub fn ensure(&self, recipe: &Recipe, prompting: Prompting, progress: &dyn Fn(&str)) -> Result<Image> {
        let Some(mut image) = self.current(recipe).filter(|image| image.settings == recipe.overrides) else {
            return self.build(recipe, BuildReason::Requested, prompting, progress);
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

    /// Removes an image, and returns whether it existed.
    pub fn remove(&self, name: &str) -> Result<bool> {
        if self.images().all(|image| image.name != name) {
            return Ok(false);
        }
        let _lock = self.lock(&|_| ())?;
        fs::remove_file(Image::path_in(&self.directory, name))?;
        self.remove_unused_blobs()?;
        Ok(true)
    }

    /// Locks the cache, and returns the build log, which is also the lock file.
    ///
    /// A build inherits the open log, so an abandoned build holds the lock while it cleans up.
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
        self.build(recipe, BuildReason::Forced, prompting, progress)
    }

    fn get(&self, name: &str) -> Option<Image> {
        self.images().find(|image| image.name == name && self.has_all_parts(image))
    }

    fn has_all_parts(&self, image: &Image) -> bool {
        image.parts().iter().all(|part| self.blob(part).exists())
    }

    /// A damaged entry counts as missing, and is built again.
    fn images(&self) -> impl Iterator<Item = Image> {
        let paths = fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path());
        let manifests = paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        manifests.filter_map(|path| serde_json::from_slice(&fs::read(path).ok()?).ok())
    }

    fn build(
        &self,
        recipe: &Recipe,
        reason: BuildReason,
        prompting: Prompting,
        progress: &dyn Fn(&str),
    ) -> Result<Image> {
        self.try_build(recipe, reason, prompting, progress)
            .with_context(|| format!("cannot build the image {}", recipe.name))
    }

    fn try_build(
        &self,
        recipe: &Recipe,
        reason: BuildReason,
        prompting: Prompting,
        progress: &dyn Fn(&str),
    ) -> Result<Image> {
        let work = self.directory.join("work");
        for directory in [&work, &self.directory.join("blobs")] {
            fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
        }
        let log = self.lock(progress)?;
        // Another process may have built the image while this process waited for the lock.
        let is_reusable = |image: &Image| match reason {
            BuildReason::NeededByVm => true,
            BuildReason::Requested => image.settings == recipe.overrides,
            BuildReason::Forced => false,
        };
        if let Some(image) = self.current(recipe).filter(is_reusable) {
            return Ok(image);
        }
        log.set_len(0)?;
        progress("starting");
        let log_path = self.directory.join(LOG);
        let manifest = builder::build(recipe, &work, log.try_clone()?, &log_path, prompting, progress)?;
        let image = Image {
            name: recipe.name.clone(),
            recipe: recipe.digest(),
            root: self.store_blob(&work.join("root"))?,
            kernel: self.store_blob(&work.join("kernel"))?,
            initramfs: self.store_blob(&work.join("initramfs"))?,
            built_on_demand: reason == BuildReason::NeededByVm,
            manifest,
            settings: recipe.overrides.clone(),
        };
        self.save(&image)?;
        self.remove_unused_blobs()?;
        fs::remove_dir_all(work)?;
        Ok(image)
    }

    /// Moves a file into the cache, and returns its digest.
    fn store_blob(&self, path: &Path) -> Result<String> {
        let mut file = File::open(path)?;
        let digest = incoming::digest_of(&mut file)?;
        incoming::seal(&file, path, &self.blob(&digest))?;
        Ok(digest)
    }

    /// Removes the blobs that no image lists. Existing disks are safe, because a host links or copies what they need
    /// into its data directory.
    fn remove_unused_blobs(&self) -> Result<()> {
        let used: Vec<_> = self.images().flat_map(|image| image.parts().map(|part| self.blob(part))).collect();
        for entry in fs::read_dir(self.directory.join("blobs"))? {
            let path = entry?.path();
            if !used.contains(&path) {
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
