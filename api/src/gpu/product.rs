//! Parses product names as people, vendors' tools and `pci.ids` write them, and finds the words that identify a card.

use crate::v1::GpuModel;

const BRANDS: [&str; 6] = ["nvidia", "geforce", "tesla", "amd", "radeon", "instinct"];
/// These words decorate a name, but do not tell one card from another.
const DECORATIONS: [&str; 17] = [
    "accelerator",
    "ati",
    "blackwell",
    "corporation",
    "design",
    "edition",
    "founders",
    "generation",
    "gpu",
    "graphics",
    "intel",
    "lhr",
    "oc",
    "oem",
    "series",
    "tm",
    "with",
];
const DECORATIVE_PHRASES: [&str; 8] = ["lite hash rate", "tensor core", "rev. a", "rev. 2", "(r)", "(tm)", "®", "™"];
const MEMORY_KINDS: [&str; 9] = ["gddr5", "gddr5x", "gddr6", "gddr6x", "gddr7", "hbm2", "hbm2e", "hbm3", "hbm3e"];
/// Where a product was built from several chips, `pci.ids` appends the chip, as in `RTX 4070 AD103`. These are the
/// chips' names without their last digit.
const CHIP_PREFIXES: [&str; 4] = ["ad10", "ga10", "tu10", "tu11"];
const MAX_NAME_LENGTH: usize = 40;

/// Splits a lower-case name into its words, without the brand.
pub(super) fn words(name: &str) -> Vec<String> {
    let all = name.split(['-', '_', '.', ' ']);
    all.filter(|word| !word.is_empty() && !BRANDS.contains(word)).map(str::to_owned).collect()
}

/// Like [`words`], but also drops decorations and spells each thing one way.
pub(super) fn essential_words(name: &str) -> Vec<String> {
    let mut name = name.to_lowercase();
    for phrase in DECORATIVE_PHRASES {
        name = name.replace(phrase, " ");
    }
    name = name.replace(|character: char| character.is_whitespace() || "()[],+&'\"".contains(character), " ");

    let mut essential: Vec<String> = Vec::new();
    for word in words(&name) {
        if is_decoration(&word) {
            continue;
        }
        match (word.as_str(), essential.last_mut()) {
            ("gb", Some(previous)) if is_number(previous) => previous.push_str("gb"),
            ("laptop", _) => essential.push("mobile".to_owned()),
            _ if word.strip_suffix('g').is_some_and(is_number) => essential.push(word + "b"),
            _ => essential.push(word),
        }
    }
    essential
}

fn is_decoration(word: &str) -> bool {
    let is_chip = word
        .strip_suffix(|character: char| character.is_ascii_digit())
        .is_some_and(|start| CHIP_PREFIXES.contains(&start));
    is_chip || DECORATIONS.contains(&word) || MEMORY_KINDS.contains(&word)
}

fn is_number(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit())
}

/// Tells whether a word is a memory size, as `16GB`.
pub(super) fn is_size(word: &str) -> bool {
    word.to_ascii_lowercase().strip_suffix("gb").is_some_and(is_number)
}

/// Joins words into a single name that can be used in a request.
pub(super) fn run_together(words: &[String]) -> String {
    words.concat().chars().filter(char::is_ascii_alphanumeric).take(MAX_NAME_LENGTH).collect()
}

/// Returns what is in the brackets of a title such as `GA102GL [RTX A6000]`, or else the whole title.
fn without_chip(title: &str) -> &str {
    let after_chip = title.split_once('[').map_or(title, |(_, products)| products);
    after_chip.split(']').next().unwrap_or_default()
}

/// Spells out each product of a title from `pci.ids`.
///
/// A title leaves out what a product has in common with the one before it. `Navi 48 [Radeon RX 9070/9070 XT]` stands
/// for the Radeon RX 9070 and the Radeon RX 9070 XT.
pub fn products(title: &str) -> Vec<String> {
    let mut products = Vec::new();
    let mut product = Vec::new();
    for part in without_chip(title).split('/') {
        let part: Vec<_> = part.split_whitespace().collect();
        if !part.is_empty() {
            product.truncate(words_in_common(&product, &part));
            product.extend(part);
            products.push(product.join(" "));
        }
    }
    products
}

/// Counts the first words of the `previous` product that the next `part` of a title has left out.
fn words_in_common(previous: &[&str], part: &[&str]) -> usize {
    let is_model_number = |word: &&str| word.contains(|character: char| character.is_ascii_digit()) && !is_size(word);
    if is_size(part[0]) {
        // "GH200 120GB / 480GB"
        previous.iter().position(|word| is_size(word)).unwrap_or(previous.len())
    } else if is_model_number(&part[0]) {
        // "Radeon RX 6800 XT / 6900 XT"
        previous.iter().position(is_model_number).unwrap_or(0)
    } else if part.iter().any(is_model_number) || BRANDS.contains(&part[0].to_ascii_lowercase().as_str()) {
        // "Radeon RX 5500M / Pro 5500M"
        0
    } else if previous.last().is_some_and(is_model_number) {
        // "GeForce GTX 1650 / Max-Q"
        previous.len()
    } else {
        // "GeForce RTX 3060 Mobile / Max-Q"
        previous.len().saturating_sub(1)
    }
}

impl GpuModel {
    /// Makes a model for a card that the catalogue lacks, from a product name or a title of `pci.ids`.
    ///
    /// The model is named after the first product: `rtx3060mobile` for `GA106M [GeForce RTX 3060 Mobile / Max-Q]`. The
    /// name is empty if the title has no usable word.
    pub fn from_title(title: &str) -> Self {
        let first = without_chip(title).split('/').next().unwrap_or_default().to_ascii_lowercase();
        let mut name_words = words(&first.replace(|character: char| !character.is_ascii_alphanumeric(), " "));
        name_words.retain(|word| word != "graphics");
        let mut model = Self { name: run_together(&name_words), ..Self::default() };
        model.add_aliases_from(title);
        model
    }

    /// Lets requests ask for this model by each product of a title, with or without its memory size.
    pub fn add_aliases_from(&mut self, title: &str) {
        for product in products(title) {
            let mut words = essential_words(&product);
            let name = run_together(&words);
            // The "Instinct MI25x2" gets no alias, since `mi25x2` is a request for two MI25s.
            if name.strip_suffix("x2").is_some_and(|single| self.matches(single)) {
                continue;
            }
            self.add_alias(&name);
            words.retain(|word| !is_size(word));
            self.add_alias(&run_together(&words));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_product_of_a_title_is_spelled_out() {
        for (title, expected) in [
            ("Navi 22", "Navi 22"),
            ("Aldebaran/MI200 [Instinct MI250X/MI250]", "Instinct MI250X, Instinct MI250"),
            ("Navi 21 [Radeon RX 6800/6800 XT / 6900 XT]", "Radeon RX 6800, Radeon RX 6800 XT, Radeon RX 6900 XT"),
            ("Navi 14 [Radeon RX 5500M / Pro 5500M]", "Radeon RX 5500M, Pro 5500M"),
            ("GA106M [RTX 3050 Ti Mobile / Max-Q]", "RTX 3050 Ti Mobile, RTX 3050 Ti Max-Q"),
            ("GH100 [GH200 120GB / 480GB]", "GH200 120GB, GH200 480GB"),
            ("[ / ]", ""),
        ] {
            assert_eq!(products(title).join(", "), expected);
        }
    }
}
