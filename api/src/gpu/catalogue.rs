//! The table of models, and which of them a name selects.
//!
//! A selector is a family followed by tags, as `a100-80gb`. It matches each model of the family that has those tags.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::text::{bounded, quoted};
use crate::units::GIB;
use crate::v1::GpuModel;
use crate::{Invalid, ids, invalid};

const BRAND_WORDS: [&str; 6] = ["nvidia", "geforce", "tesla", "amd", "radeon", "instinct"];
/// People add or leave out these: `rtx-a6000` is `a6000`, and `4090` is `rtx4090`.
const SERIES: [&str; 4] = ["rtx", "gtx", "rx", "pro"];

/// A model as a config file gives it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelEntry {
    pub name: String,
    #[serde(default)]
    pub pci_ids: Vec<String>,
    #[serde(default)]
    pub vram_gb: u16,
    /// For a size that is no whole number of GiB.
    pub vram_mib: Option<u32>,
    #[serde(default)]
    pub tdp_watts: u32,
    #[serde(default)]
    pub generation: String,
    #[serde(default)]
    pub tags: Vec<String>,
    pub rank: Option<u32>,
}

impl ModelEntry {
    pub fn to_model(&self) -> Result<GpuModel, Invalid> {
        let tidy = |texts: &[String]| texts.iter().map(|text| text.trim().to_ascii_lowercase()).collect::<Vec<_>>();
        let name = self.name.trim().to_ascii_lowercase();
        ids::check_name("GPU model", &name)?;
        if name == "any" || name == "none" {
            return Err(invalid!("a GPU model cannot be named \"{name}\", which has a meaning in requests"));
        }
        let pci_ids = tidy(&self.pci_ids);
        let is_hex = |half: &str| half.len() == 4 && half.bytes().all(|byte| byte.is_ascii_hexdigit());
        if let Some(id) = pci_ids.iter().find(|id| !id.split_once(':').is_some_and(|(a, b)| is_hex(a) && is_hex(b))) {
            return Err(invalid!(
                "model {name}: {} is not a PCI id; write it as `lspci -n` does: 10de:2230",
                quoted(id)
            ));
        }
        let vram_mib = self.vram_mib.unwrap_or(u32::from(self.vram_gb) * GIB);
        Ok(GpuModel {
            name,
            vram_mib,
            tdp_watts: self.tdp_watts,
            generation: self.generation.trim().to_owned(),
            pci_ids,
            tags: tidy(&self.tags),
            rank: self.rank.unwrap_or(vram_mib / GIB * 10),
        })
    }
}

impl GpuModel {
    pub fn family(&self) -> &str {
        self.name.split('-').next().unwrap_or_default()
    }

    fn has_tag(&self, tag: &str) -> bool {
        self.name.split('-').skip(1).any(|word| word == tag)
            || self.tags.iter().any(|word| word == tag)
            || tag.strip_suffix("gb").is_some_and(|gb| gb.parse() == Ok(self.vram_mib / GIB))
    }

    pub fn matches(&self, selector: &str) -> bool {
        let mut words = selector.split('-');
        words.next() == Some(self.family()) && words.all(|tag| self.has_tag(tag))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Catalogue {
    models: Vec<GpuModel>,
}

impl Catalogue {
    pub fn builtin() -> Self {
        #[derive(Deserialize)]
        struct Table {
            models: Vec<ModelEntry>,
        }
        let table: Table = toml::from_str(include_str!("models.toml")).expect("the built-in catalogue parses");
        let models = table.models.iter().map(|entry| entry.to_model().expect("built-in models are valid"));
        Self { models: models.collect() }
    }

    /// The built-in models and an operator's, which win where a name or a PCI id is in both.
    pub fn with_models(models: &[GpuModel]) -> Self {
        let mut catalogue = Self::builtin();
        for model in models {
            catalogue.models.retain(|known| known.name != model.name);
            catalogue.models.iter_mut().for_each(|known| known.pci_ids.retain(|id| !model.pci_ids.contains(id)));
            catalogue.models.push(model.clone());
        }
        catalogue
    }

    /// Adds a model unless its name is taken.
    pub fn learn(&mut self, model: &GpuModel) {
        if self.models.iter().all(|known| known.name != model.name) {
            self.models.push(model.clone());
        }
    }

    pub fn models(&self) -> &[GpuModel] {
        &self.models
    }

    pub fn by_pci_id(&self, id: &str) -> Option<&GpuModel> {
        self.models.iter().find(|model| model.pci_ids.iter().any(|known| known == id))
    }

    /// The canonical selector for a name as someone typed it, if it matches any model.
    pub fn selector(&self, text: &str) -> Option<String> {
        let lower = Some(text.trim().to_ascii_lowercase()).filter(|text| text.len() <= MAX_REQUEST_BYTES)?;
        if self.models.iter().any(|model| model.name == lower) {
            return Some(lower);
        }
        let words: Vec<_> = words(&lower).collect();
        // The longest family first, so that "rtx 4070 ti" is not a 4070 with an unknown tag.
        (1..=words.len()).rev().find_map(|length| {
            let (head, tags) = words.split_at(length);
            let head = head.concat();
            let fits = |model: &&GpuModel| tags.iter().all(|tag| model.has_tag(tag));
            let exact = self.models.iter().filter(|model| model.family() == head).find(fits);
            let loose = || self.models.iter().filter(|model| differ_by_series(model.family(), &head)).find(fits);
            let family = exact.or_else(loose)?.family();
            Some([&[family], tags].concat().join("-"))
        })
    }

    /// The model for a GPU that is not real. Where `text` matches several, it has only what they all have.
    pub fn stand_in(&self, text: &str) -> Option<GpuModel> {
        let selector = self.selector(text)?;
        if let Some(exact) = self.models.iter().find(|model| model.name == selector) {
            return Some(exact.clone());
        }
        let least = self.models.iter().filter(|model| model.matches(&selector)).min_by_key(|model| model.vram_mib)?;
        Some(GpuModel { name: selector, pci_ids: Vec::new(), tags: Vec::new(), ..least.clone() })
    }

    pub fn unknown(&self, text: &str) -> Invalid {
        let typed = words(&bounded(text, MAX_REQUEST_BYTES).to_ascii_lowercase()).collect::<Vec<_>>().join("-");
        let names: BTreeSet<_> = self.models.iter().flat_map(|model| [model.family(), model.name.as_str()]).collect();
        let mut names: Vec<_> = names.into_iter().collect();
        names.sort_by_cached_key(|name| {
            let shared_prefix = name.bytes().zip(typed.bytes()).take_while(|(a, b)| a == b).count();
            (strsim::damerau_levenshtein(name, &typed), usize::MAX - shared_prefix)
        });
        names.truncate(3);
        invalid!(
            "{UNKNOWN_MODEL} {}; the nearest names are {}. `gcloudctl gpu models` lists them all",
            quoted(text),
            names.join(", ")
        )
    }
}

/// How the error for one begins.
pub const UNKNOWN_MODEL: &str = "unknown GPU model";
/// Matching a name takes time with the square of its length.
pub(super) const MAX_REQUEST_BYTES: usize = 256;

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(['-', '_', '.', ' ']).filter(|word| !word.is_empty() && !BRAND_WORDS.contains(word))
}

fn differ_by_series(a: &str, b: &str) -> bool {
    SERIES.iter().any(|series| a.strip_prefix(series) == Some(b) || b.strip_prefix(series) == Some(a))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(text: &str) -> Result<Catalogue, Invalid> {
        Ok(Catalogue::with_models(&[toml::from_str::<ModelEntry>(text).unwrap().to_model()?]))
    }

    #[test]
    fn built_in_names_and_ids_are_unique() {
        let models = Catalogue::builtin().models;
        let keys: Vec<_> = models.iter().flat_map(|model| model.pci_ids.iter().chain([&model.name])).collect();
        assert_eq!(keys.iter().collect::<BTreeSet<_>>().len(), keys.len());
    }

    #[test]
    fn a_tag_narrows_a_family() {
        let catalogue = Catalogue::builtin();
        let matching = |selector| catalogue.models.iter().filter(|model| model.matches(selector)).count();
        assert_eq!(["a100", "a100-80gb", "a100-80gb-sxm4", "a10"].map(matching), [4, 2, 1, 1]);
    }

    #[test]
    fn an_operators_entry_takes_over_a_pci_id() {
        let catalogue = entry("name = 'Mine'\npci_ids = [' 10DE:2230']").unwrap();
        assert_eq!(catalogue.by_pci_id("10de:2230").unwrap().name, "mine");
        assert!(entry("name = 'mine'\npci_ids = ['10de-2230']").unwrap_err().0.contains("not a PCI id"));
        assert!(entry("name = 'any'").is_err());
    }
}
