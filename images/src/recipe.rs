//! Reads recipes, which say how to build an image. Some are built into the program, and an operator can write others.
//!
//! A recipe is a directory with these entries:
//!
//! - `recipe.toml` lists the packages, and names the recipes that this recipe builds on.
//! - `files/` is a tree that is copied into the image.
//! - `fetch.sh` runs on the building machine, and adds to that tree.
//! - `setup.sh` runs inside the image.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use gpucloud_api::v1::Manifest;
use gpucloud_api::v1::manifest::Driver;
use gpucloud_common::text::{self, quoted};
use gpucloud_common::{Invalid, files, ids, invalid};
use include_dir::{Dir, DirEntry, include_dir};
use ring::digest;
use serde::Deserialize;

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/recipes");

const RECIPE_FILE: &str = "recipe.toml";
const SETUP: &str = "setup.sh";
const FETCH: &str = "fetch.sh";
/// The value of this setting goes into the manifest, as the image's Kubernetes version.
const KUBERNETES: &str = "kubernetes";

/// The content of `recipe.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RecipeFile {
    /// A built-in recipe to apply first.
    extends: Option<String>,
    /// Built-in recipes to apply next. The recipes that they extend are not applied again.
    #[serde(default)]
    layers: Vec<String>,
    /// An abstract recipe cannot be built, and exists only to be extended.
    #[serde(default, rename = "abstract")]
    is_abstract: bool,
    suite: Option<String>,
    /// The components of Debian's archive to use besides main.
    #[serde(default)]
    components: Vec<String>,
    kernel: Option<String>,
    #[serde(default)]
    packages: Vec<String>,
    driver: Option<String>,
    generations: Option<Vec<String>>,
    #[serde(default)]
    proprietary: bool,
    #[serde(default)]
    settings: BTreeMap<String, String>,
}

/// The files and scripts of one recipe directory.
#[derive(Debug, Default)]
struct Layer {
    files: BTreeMap<PathBuf, Vec<u8>>,
    fetch: String,
    setup: String,
}

/// A recipe, merged with all the recipes that it builds on.
#[derive(Debug, Default)]
pub struct Recipe {
    pub name: String,
    is_abstract: bool,
    pub(crate) suite: String,
    pub(crate) components: Vec<String>,
    kernel: Option<String>,
    packages: Vec<String>,
    /// The part of the image's manifest that is known before a build.
    pub(crate) manifest: Manifest,
    /// The settings that the recipe takes, with their default values.
    settings: BTreeMap<String, String>,
    /// The values that an operator has given in place of the defaults.
    pub(crate) overrides: BTreeMap<String, String>,
    layers: Vec<Layer>,
}

/// Returns the manifest of each built-in recipe that can be built, by the recipe's name.
pub fn built_in_manifests() -> &'static BTreeMap<String, Manifest> {
    static ALL: LazyLock<BTreeMap<String, Manifest>> = LazyLock::new(|| {
        let recipes = BUILT_IN.dirs().filter_map(|directory| Recipe::built_in(directory.path().to_str()?).ok());
        recipes.filter(|recipe| !recipe.is_abstract).map(|recipe| (recipe.name, recipe.manifest)).collect()
    });
    &ALL
}

impl Recipe {
    pub fn built_in_names() -> impl Iterator<Item = String> {
        built_in_manifests().keys().cloned()
    }

    pub fn built_in(name: &str) -> Result<Self, Invalid> {
        let (file, layer) = Self::read_built_in(name)?;
        Self::assemble(name, file, layer)
    }

    fn read_built_in(name: &str) -> Result<(RecipeFile, Layer), Invalid> {
        let root = BUILT_IN.dirs().find(|recipe| recipe.path() == Path::new(name)).ok_or_else(|| {
            let names = Self::built_in_names().collect::<Vec<_>>().join(", ");
            invalid!(
                "there is no recipe {}; give a built-in one ({names}) or a directory's path, as ./NAME",
                quoted(name)
            )
        })?;
        let text = |file| root.get_file(root.path().join(file)).and_then(|file| file.contents_utf8()).unwrap_or("");
        let mut layer = Layer { setup: text(SETUP).to_owned(), fetch: text(FETCH).to_owned(), ..Layer::default() };
        let tree = root.path().join("files");
        let mut pending: Vec<&DirEntry> = root.entries().iter().collect();
        while let Some(entry) = pending.pop() {
            pending.extend(entry.children());
            if let Some(file) = entry.as_file()
                && let Ok(path) = entry.path().strip_prefix(&tree)
            {
                layer.files.insert(path.to_owned(), file.contents().to_vec());
            }
        }
        Ok((toml::from_str(text(RECIPE_FILE)).expect("built-in recipes parse"), layer))
    }

    /// Finds a built-in recipe by its name, or reads a recipe directory if the text has a slash in it.
    pub fn find(name_or_path: &str) -> Result<Self, Invalid> {
        if name_or_path.contains('/') {
            return Self::read_directory(name_or_path);
        }
        let recipe = Self::built_in(name_or_path)?;
        if recipe.is_abstract {
            let names = Self::built_in_names().collect::<Vec<_>>().join(", ");
            return Err(invalid!("the recipe {name_or_path} is only there to be extended; build one of {names}"));
        }
        Ok(recipe)
    }

    fn read_directory(path: &str) -> Result<Self, Invalid> {
        let unreadable = |error| invalid!("cannot read the recipe {path}: {error}");
        let root = fs::canonicalize(path).map_err(unreadable)?;
        let name = root.file_name().unwrap_or_default().to_string_lossy();
        ids::check_name("image", &name)?;
        if Self::built_in_names().any(|built_in| built_in == name) {
            return Err(invalid!(
                "an image is named after its directory, and \"{name}\" is built in; rename the directory"
            ));
        }
        let file = text::read_toml(&root.join(RECIPE_FILE))?;
        let mut layer = Layer::default();
        for (name, script) in [(SETUP, &mut layer.setup), (FETCH, &mut layer.fetch)] {
            if root.join(name).exists() {
                *script = text::read_file(&root.join(name))?;
            }
        }
        read_tree(&root.join("files"), Path::new(""), &mut layer.files).map_err(unreadable)?;
        Self::assemble(&name, file, layer)
    }

    /// Merges the recipe that `file` extends, then its layers, and last the file itself.
    fn assemble(name: &str, file: RecipeFile, layer: Layer) -> Result<Self, Invalid> {
        let mut recipe = match &file.extends {
            Some(parent) => Self::built_in(parent.trim())?,
            None => Self { components: vec!["main".to_owned()], ..Self::default() },
        };
        recipe.name = name.to_owned();
        for added in &file.layers {
            let (added_file, added_layer) = Self::read_built_in(added.trim())?;
            recipe.add_layer(added_file, added_layer)?;
        }
        recipe.add_layer(file, layer)?;
        Ok(recipe)
    }

    fn add_layer(&mut self, file: RecipeFile, layer: Layer) -> Result<(), Invalid> {
        let name = &self.name;
        if let Some(suite) = file.suite {
            self.suite = suite.trim().to_owned();
        }
        self.packages.extend(file.packages.iter().map(|package| package.trim().to_owned()));
        self.components.extend(file.components.iter().map(|component| component.trim().to_owned()));
        if let Some(kernel) = file.kernel {
            self.kernel = Some(kernel.trim().to_owned());
        }
        self.is_abstract = file.is_abstract;
        self.manifest.proprietary |= file.proprietary;
        if let Some(generations) = file.generations {
            self.manifest.generations = generations.iter().map(|generation| generation.trim().to_owned()).collect();
        }
        if let Some(driver) = file.driver {
            let known = Driver::from_str_name(&driver.trim().to_uppercase());
            self.manifest.set_driver(known.ok_or_else(|| invalid!("the recipe {name}: `driver` is nvidia or amd"))?);
        }
        // A setting becomes an environment variable of the scripts.
        let is_variable = |key: &String| key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        if let Some(key) = file.settings.keys().find(|key| !is_variable(key)) {
            return Err(invalid!(
                "the recipe {name}: write the setting {} with only the letters a to z and _",
                quoted(key)
            ));
        }
        self.settings.extend(file.settings);
        self.update_kubernetes_version();
        self.layers.push(layer);
        self.check_debian_names()
    }

    /// Checks the names that become arguments of mmdebstrap.
    fn check_debian_names(&self) -> Result<(), Invalid> {
        let name = &self.name;
        if self.suite.is_empty() {
            return Err(invalid!("the recipe {name} needs `extends = \"base\"` or a `suite` in its {RECIPE_FILE}"));
        }
        let is_debian_name = |word: &&String| {
            word.starts_with(|character: char| character.is_ascii_alphanumeric())
                && word.chars().all(|character| character.is_ascii_alphanumeric() || "+-.".contains(character))
        };
        let mut words = self.packages.iter().chain(&self.kernel).chain(&self.components).chain([&self.suite]);
        if let Some(word) = words.find(|word| !is_debian_name(word)) {
            return Err(invalid!("the recipe {name}: {} is not a Debian package, suite or component", quoted(word)));
        }
        Ok(())
    }

    /// Overrides one of the recipe's settings, given as `NAME=VALUE`.
    pub fn set(&mut self, setting: &str) -> Result<(), Invalid> {
        let found = setting.split_once('=').filter(|(key, _)| self.settings.contains_key(key.trim()));
        let (key, value) = found.ok_or_else(|| {
            let keys = Vec::from_iter(self.settings.keys().map(|key| format!("{key}=VALUE"))).join(", ");
            let known = if keys.is_empty() { "no settings" } else { &keys };
            invalid!("cannot set {}: the recipe {} takes {known}", quoted(setting), self.name)
        })?;
        self.overrides.insert(key.trim().to_owned(), value.trim().to_owned());
        self.update_kubernetes_version();
        Ok(())
    }

    fn update_kubernetes_version(&mut self) {
        let version = self.overrides.get(KUBERNETES).or(self.settings.get(KUBERNETES));
        self.manifest.kubernetes_version = version.map_or("", |version| version.trim_start_matches('v')).to_owned();
    }

    /// Returns the settings as environment variables for the recipe's scripts.
    pub(crate) fn variables(&self) -> impl Iterator<Item = String> {
        self.settings.iter().map(|(key, default)| {
            let value = self.overrides.get(key).unwrap_or(default);
            format!("SETTING_{}={value}", key.to_uppercase())
        })
    }

    pub(crate) fn all_packages(&self) -> Vec<String> {
        self.kernel.iter().chain(&self.packages).cloned().collect()
    }

    /// Returns a digest that changes whenever the recipe or the build script does. Overrides of settings do not count.
    pub(crate) fn digest(&self) -> String {
        let mut context = digest::Context::new(&digest::SHA256);
        let mut add = |part: &[u8]| {
            context.update(&(part.len() as u64).to_le_bytes());
            context.update(part);
        };
        add(crate::builder::SCRIPT.as_bytes());
        add(self.suite.as_bytes());
        add(format!("{:?}", (&self.components, self.all_packages(), &self.settings)).as_bytes());
        add(format!("{:?}", (self.manifest.driver, &self.manifest.generations, self.manifest.proprietary)).as_bytes());
        for layer in &self.layers {
            add(format!("{}{}", layer.setup, layer.fetch).as_bytes());
            for (path, content) in &layer.files {
                add(path.as_os_str().as_encoded_bytes());
                add(content);
            }
        }
        hex::encode(context.finish())
    }

    /// Writes each layer to a numbered subdirectory. Returns the fetch scripts, each with the tree that it adds to.
    pub(crate) fn write_layers(&self, directory: &Path) -> Result<Vec<(&str, PathBuf)>> {
        let mut fetches = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let root = directory.join(format!("{index:02}"));
            fs::create_dir_all(root.join("files"))?;
            fs::write(root.join(SETUP), &layer.setup)?;
            for (path, content) in &layer.files {
                let target = root.join("files").join(path);
                fs::create_dir_all(target.parent().context("a file has a directory")?)?;
                fs::write(target, content)?;
            }
            if !layer.fetch.is_empty() {
                fetches.push((layer.fetch.as_str(), root.join("files")));
            }
        }
        Ok(fetches)
    }
}

/// Adds every file under `root/below` to `tree`, by its path relative to `root`.
fn read_tree(root: &Path, below: &Path, tree: &mut BTreeMap<PathBuf, Vec<u8>>) -> std::io::Result<()> {
    for entry in files::if_present(fs::read_dir(root.join(below)))?.into_iter().flatten() {
        let entry = entry?;
        let path = below.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            read_tree(root, &path, tree)?;
        } else {
            tree.insert(path, fs::read(entry.path())?);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recipe(manifest: &str, file: &str) -> Result<Recipe, Invalid> {
        let parent = tempfile::tempdir().unwrap();
        let root = parent.path().join("mine");
        fs::create_dir_all(root.join("files/etc")).unwrap();
        fs::write(root.join(RECIPE_FILE), manifest).unwrap();
        fs::write(root.join("files/etc/motd"), file).unwrap();
        Recipe::find(root.to_str().unwrap())
    }

    #[test]
    fn a_recipe_adds_to_its_parent_and_its_digest_follows_its_content() {
        let first = recipe("extends = 'base'\npackages = ['git']", "a").unwrap();
        assert!(["git", "openssh-server"].iter().all(|package| first.packages.contains(&package.to_string())));
        assert_eq!(
            first.digest(),
            recipe("\u{feff}extends = 'base'\r\npackages = [' git']\r\n", "a").unwrap().digest()
        );
        assert_ne!(first.digest(), recipe("extends = 'base'\npackages = ['git']", "b").unwrap().digest());
    }

    #[test]
    fn a_recipe_inherits_its_parents_driver_and_settings() {
        let mut custom = recipe("extends = 'nvidia-upstream'\nkernel = 'linux-image-amd64'", "").unwrap();
        assert_eq!(custom.manifest, built_in_manifests()["nvidia-upstream"]);
        assert_eq!(custom.all_packages().iter().filter(|package| package.starts_with("linux-image")).count(), 1);
        custom.set("repository = http://a/b=c").unwrap();
        assert!(custom.variables().any(|variable| variable == "SETTING_REPOSITORY=http://a/b=c"));
        assert!(custom.set("repo=x").unwrap_err().0.contains("repository=VALUE"));
        assert!(Recipe::find("nvidia-common").unwrap_err().0.contains("only there to be extended"));
    }

    #[test]
    fn a_layer_goes_on_top_of_the_parent_and_brings_its_settings() {
        let mut custom = recipe("extends = 'rocm'\nlayers = ['kubernetes']", "").unwrap();
        assert_eq!(custom.manifest, built_in_manifests()["rocm-kubernetes"]);
        assert_eq!((custom.layers.len(), custom.manifest.driver()), (5, Driver::Amd));
        custom.set("kubernetes=v1.33.4").unwrap();
        assert_eq!(custom.manifest.kubernetes_version, "1.33.4");
    }

    #[test]
    fn a_bad_recipe_names_its_fault() {
        for (manifest, cause) in [
            ("", "needs `extends"),
            ("extends = 'nope'", "no recipe \"nope\""),
            ("extends = 'base'\npackage = []", "line 2: unknown field `package`"),
            ("extends = 'base'\npackages = ['--help']", "not a Debian package"),
            ("extends = 'base'\ndriver = 'intel'", "is nvidia or amd"),
            ("extends = 'base'\nsettings = { 'a=b' = '' }", "write the setting"),
        ] {
            assert!(recipe(manifest, "").unwrap_err().0.contains(cause), "{manifest}");
        }
    }
}
