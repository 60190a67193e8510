//! A recipe is a directory: `recipe.toml`, a tree `files/` to copy into the image, `fetch.sh` to add to that tree on the
//! building machine, and `setup.sh` to run inside the image.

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

const MANIFEST: &str = "recipe.toml";
const SETUP: &str = "setup.sh";
const FETCH: &str = "fetch.sh";
/// The setting whose value goes into the manifest.
const KUBERNETES: &str = "kubernetes";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Declaration {
    /// A built-in recipe to apply first.
    extends: Option<String>,
    /// Built-in recipes to apply next, each without the one that it extends.
    #[serde(default)]
    layers: Vec<String>,
    /// It is there only to be extended.
    #[serde(default, rename = "abstract")]
    is_abstract: bool,
    suite: Option<String>,
    /// Of Debian's archive, besides main.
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

#[derive(Debug, Default)]
struct Layer {
    files: BTreeMap<PathBuf, Vec<u8>>,
    fetch: String,
    setup: String,
}

#[derive(Debug, Default)]
pub struct Recipe {
    pub name: String,
    is_abstract: bool,
    pub(crate) suite: String,
    pub(crate) components: Vec<String>,
    kernel: Option<String>,
    packages: Vec<String>,
    /// What is known before a build.
    pub(crate) manifest: Manifest,
    settings: BTreeMap<String, String>,
    /// In place of those.
    pub(crate) given: BTreeMap<String, String>,
    layers: Vec<Layer>,
}

/// Of the recipes that can be built, by name.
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
        Self::read_built_in(name).and_then(|(declaration, layer)| Self::assemble(name, declaration, layer))
    }

    fn read_built_in(name: &str) -> Result<(Declaration, Layer), Invalid> {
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
            if let (Some(file), Ok(path)) = (entry.as_file(), entry.path().strip_prefix(&tree)) {
                layer.files.insert(path.to_owned(), file.contents().to_vec());
            }
        }
        Ok((toml::from_str(text(MANIFEST)).expect("built-in recipes parse"), layer))
    }

    /// A built-in recipe by its name, or a directory by a path with a slash in it.
    pub fn find(name_or_path: &str) -> Result<Self, Invalid> {
        if !name_or_path.contains('/') {
            return Self::built_in(name_or_path).and_then(|recipe| match recipe.is_abstract {
                true => Err(invalid!("the recipe {name_or_path} is only there to be extended")),
                false => Ok(recipe),
            });
        }
        let unreadable = |error| invalid!("cannot read the recipe {name_or_path}: {error}");
        let root = fs::canonicalize(name_or_path).map_err(unreadable)?;
        let name = root.file_name().unwrap_or_default().to_string_lossy();
        ids::check_name("image", &name)?;
        if Self::built_in_names().any(|built_in| built_in == name) {
            return Err(invalid!("an image is named after its directory, and \"{name}\" is built in; rename it"));
        }
        let manifest = text::read_toml(&root.join(MANIFEST))?;
        let mut layer = Layer::default();
        for (name, script) in [(SETUP, &mut layer.setup), (FETCH, &mut layer.fetch)] {
            if root.join(name).exists() {
                *script = text::read_file(&root.join(name))?;
            }
        }
        read_tree(&root.join("files"), Path::new(""), &mut layer.files).map_err(unreadable)?;
        Self::assemble(&name, manifest, layer)
    }

    fn assemble(name: &str, manifest: Declaration, layer: Layer) -> Result<Self, Invalid> {
        let mut recipe = match &manifest.extends {
            Some(parent) => Self::built_in(parent.trim())?,
            None => Self { components: vec!["main".to_owned()], ..Self::default() },
        };
        for added in &manifest.layers {
            let (declaration, layer) = Self::read_built_in(added.trim())?;
            recipe = recipe.topped(name, declaration, layer)?;
        }
        recipe.topped(name, manifest, layer)
    }

    fn topped(self, name: &str, manifest: Declaration, layer: Layer) -> Result<Self, Invalid> {
        let mut recipe = Self { name: name.to_owned(), ..self };
        recipe.suite = manifest.suite.unwrap_or(recipe.suite).trim().to_owned();
        recipe.packages.extend(manifest.packages.iter().map(|package| package.trim().to_owned()));
        recipe.components.extend(manifest.components.iter().map(|component| component.trim().to_owned()));
        recipe.kernel = manifest.kernel.map(|package| package.trim().to_owned()).or(recipe.kernel);
        recipe.is_abstract = manifest.is_abstract;
        recipe.manifest.proprietary |= manifest.proprietary;
        if let Some(generations) = manifest.generations {
            recipe.manifest.generations = generations.iter().map(|it| it.trim().to_owned()).collect();
        }
        if let Some(driver) = manifest.driver {
            let known = Driver::from_str_name(&driver.trim().to_uppercase());
            recipe.manifest.set_driver(known.ok_or_else(|| invalid!("the recipe {name}: `driver` is nvidia or amd"))?);
        }
        let is_variable = |key: &String| key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        if let Some(key) = manifest.settings.keys().find(|key| !is_variable(key)) {
            return Err(invalid!("the recipe {name}: write the setting {} in a to z and _", quoted(key)));
        }
        recipe.settings.extend(manifest.settings);
        recipe.note_kubernetes();
        recipe.layers.push(layer);
        if recipe.suite.is_empty() {
            return Err(invalid!("the recipe {name} needs `extends = \"base\"` or a `suite` in its {MANIFEST}"));
        }
        let is_debian_name = |word: &&String| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
        };
        let words = recipe.packages.iter().chain(&recipe.kernel).chain(&recipe.components).chain([&recipe.suite]);
        if let Some(word) = { words }.find(|word| !is_debian_name(word)) {
            return Err(invalid!("the recipe {name}: {} is not a Debian package, suite or component", quoted(word)));
        }
        Ok(recipe)
    }

    /// Takes `NAME=VALUE`.
    pub fn set(&mut self, setting: &str) -> Result<(), Invalid> {
        let found = setting.split_once('=').filter(|(key, _)| self.settings.contains_key(key.trim()));
        let (key, value) = found.ok_or_else(|| {
            let keys = Vec::from_iter(self.settings.keys().map(|key| format!("{key}=VALUE"))).join(", ");
            let known = if keys.is_empty() { "no settings" } else { &keys };
            invalid!("cannot set {}: the recipe {} takes {known}", quoted(setting), self.name)
        })?;
        self.given.insert(key.trim().to_owned(), value.trim().to_owned());
        self.note_kubernetes();
        Ok(())
    }

    fn note_kubernetes(&mut self) {
        let version = self.given.get(KUBERNETES).or(self.settings.get(KUBERNETES));
        self.manifest.kubernetes_version = version.map_or("", |it| it.trim_start_matches('v')).to_owned();
    }

    /// For the setup scripts.
    pub(crate) fn variables(&self) -> impl Iterator<Item = String> {
        let variable = |(key, own)| (key, self.given.get(key).unwrap_or(own));
        self.settings
            .iter()
            .map(variable)
            .map(|(key, value): (&String, _)| format!("SETTING_{}={value}", key.to_uppercase()))
    }

    pub(crate) fn all_packages(&self) -> Vec<String> {
        self.kernel.iter().chain(&self.packages).cloned().collect()
    }

    /// Changes whenever the recipe or the builder does, but not with the settings that are given.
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

    /// Returns the scripts that fetch, each with the tree that it adds to.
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
            fetches.extend((!layer.fetch.is_empty()).then(|| (layer.fetch.as_str(), root.join("files"))));
        }
        Ok(fetches)
    }
}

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
        fs::write(root.join(MANIFEST), manifest).unwrap();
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
        let mut mine = recipe("extends = 'nvidia-upstream'\nkernel = 'linux-image-amd64'", "").unwrap();
        assert_eq!(mine.manifest, built_in_manifests()["nvidia-upstream"]);
        assert_eq!(mine.all_packages().iter().filter(|it| it.starts_with("linux-image")).count(), 1);
        mine.set("repository = http://a/b=c").unwrap();
        assert!(mine.variables().any(|variable| variable == "SETTING_REPOSITORY=http://a/b=c"));
        assert!(mine.set("repo=x").unwrap_err().0.contains("repository=VALUE"));
        assert!(Recipe::find("nvidia-common").unwrap_err().0.contains("only there to be extended"));
    }

    #[test]
    fn a_layer_goes_on_top_of_the_parent_and_brings_its_settings() {
        let mut mine = recipe("extends = 'rocm'\nlayers = ['kubernetes']", "").unwrap();
        assert_eq!(mine.manifest, built_in_manifests()["rocm-kubernetes"]);
        assert_eq!((mine.layers.len(), mine.manifest.driver()), (5, Driver::Amd));
        mine.set("kubernetes=v1.33.4").unwrap();
        assert_eq!(mine.manifest.kubernetes_version, "1.33.4");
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
