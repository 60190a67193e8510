//! Finds a card's model: in the catalogue, or else from its title in the machine's `pci.ids`.

use std::collections::BTreeMap;
use std::fs;

use gpucloud_api::gpu::{Catalogue, PciIdentity};
use gpucloud_api::v1::GpuModel;

const DATABASES: [&str; 3] = ["/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids", "/usr/share/pci.ids"];
/// Each generation of GPU, by the start of its chips' names in `pci.ids`.
const GENERATIONS: [(&str, &str); 25] = [
    ("GF", "Fermi"),
    ("GK", "Kepler"),
    ("GM", "Maxwell"),
    ("GP", "Pascal"),
    ("GV", "Volta"),
    ("TU", "Turing"),
    ("GA", "Ampere"),
    ("AD", "Ada"),
    ("GH", "Hopper"),
    ("GB", "Blackwell"),
    ("Ellesmere", "GCN4"),
    ("Baffin", "GCN4"),
    ("Lexa", "GCN4"),
    ("Polaris", "GCN4"),
    ("Vega", "GCN5"),
    ("Navi 1", "RDNA1"),
    ("Navi 2", "RDNA2"),
    ("Navi 3", "RDNA3"),
    ("Navi 4", "RDNA4"),
    ("Arcturus", "CDNA1"),
    ("Aldebaran", "CDNA2"),
    ("Aqua Vanjaram", "CDNA3"),
    ("DG2", "Alchemist"),
    ("Battlemage", "Battlemage"),
    ("Ponte Vecchio", "Xe-HPC"),
];

/// Reads the titles that this machine's `pci.ids` gives to the devices with these ids.
pub fn installed_titles(ids: &[&str]) -> BTreeMap<String, String> {
    let database = DATABASES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default();
    titles(&gpucloud_common::text::decode(&database), |id| ids.contains(&id))
}

/// Parses the titles of the wanted devices.
///
/// In `pci.ids`, a vendor's line starts with its id. The vendor's devices follow after one tab, and their subsystems
/// after two.
fn titles(database: &str, is_wanted: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
    let mut titles = BTreeMap::new();
    let mut vendor = "";
    for line in database.lines().filter(|line| !line.starts_with('#') && !line.starts_with("\t\t")) {
        let Some((number, title)) = line.split_once(' ') else { continue };
        match number.strip_prefix('\t').map(|device| format!("{vendor}:{device}")) {
            None => vendor = number,
            Some(id) if is_wanted(&id) => drop(titles.insert(id, title.trim().to_owned())),
            Some(_) => {}
        }
    }
    titles
}

/// Finds a card's model. A model from `pci.ids` has no memory size, since that file gives none.
pub fn model(card: &PciIdentity, catalogue: &Catalogue, titles: &BTreeMap<String, String>) -> GpuModel {
    let title = titles.get(&card.id).map_or("", String::as_str);
    if let Some(listed) = catalogue.identify(card) {
        let mut model = listed.clone();
        // This may be a model from `pci.ids` that the host has remembered, and the file may know more names by now.
        if model.vram_mib == 0 {
            model.add_aliases_from(title);
        }
        return model;
    }

    let mut model = GpuModel::from_title(title);
    if model.name.is_empty() {
        model.name = format!("pci{}", card.id.replace(':', ""));
    } else if catalogue.models().iter().any(|listed| listed.family() == model.name) {
        // The catalogue's card of that name may have a different memory size, so this card gets its own model in that
        // family.
        model.name = format!("{}-{}", model.name, card.id.rsplit(':').next().unwrap_or_default());
    }
    let generation = GENERATIONS.iter().find(|(chip, _)| title.starts_with(chip));
    model.generation = generation.map_or("", |(_, name)| name).to_owned();
    model.pci_ids = vec![card.id.clone()];
    model
}

#[cfg(test)]
mod tests {
    use gpucloud_api::gpu::{parse_request, products};

    use super::*;

    fn card(id: &str) -> PciIdentity {
        PciIdentity { id: id.to_owned(), ..PciIdentity::default() }
    }

    #[test]
    fn an_unlisted_card_is_named_from_its_own_vendors_lines() {
        let database = "# list\n1002  AMD\n\t7590  Navi 44 [Radeon RX 9050 / 9060 XT]\n10de  NVIDIA\n# note\n\
            \t2520  GA106M [GeForce RTX 3060 Mobile / Max-Q]\n\t\t7590 0001  a subsystem\n\
            \t2fff  GB205 [GeForce RTX 5070]\n10df  Other\n\t7590  Something\n";
        let titles = titles(database, |_| true);
        for (id, name, generation) in [
            ("1002:7590", "rx9050", "RDNA4"),
            ("10de:2520", "rtx3060mobile", "Ampere"),
            ("10de:2fff", "rtx5070-2fff", "Blackwell"),
            ("10de:7590", "pci10de7590", ""),
        ] {
            let model = model(&card(id), &Catalogue::builtin(), &titles);
            assert_eq!((model.name.as_str(), model.generation.as_str()), (name, generation));
        }
    }

    #[test]
    fn a_controller_finds_a_hosts_card_by_any_of_its_names() {
        for (title, typed) in [
            ("Navi 44 [Radeon RX 9050 / 9060 XT]", "AMD Radeon RX 9060 XT 16GB"),
            ("GA106M [GeForce RTX 3060 Mobile / Max-Q]", "NVIDIA GeForce RTX 3060 Laptop GPU"),
            ("DG2 [Arc A770]", "Intel(R) Arc(TM) A770 Graphics"),
            ("GH100 [GH200 120GB / 480GB]", "NVIDIA GH200 480GB"),
            ("GP104GL [Quadro P4000]", "p4000"),
        ] {
            let mut catalogue = Catalogue::builtin();
            let titles = BTreeMap::from([("abcd:0001".to_owned(), title.to_owned())]);
            let model = model(&card("abcd:0001"), &catalogue, &titles);
            catalogue.add_model(&model);
            let request = parse_request(&catalogue, typed, None, None).unwrap();
            let accepted: Vec<_> = catalogue.models().iter().filter(|model| request.accepts(model)).collect();
            assert_eq!(accepted, [&model], "{typed}");
        }
    }

    #[test]
    fn every_gpu_in_the_installed_database_can_be_asked_for_by_each_of_its_products() {
        let database = DATABASES.iter().find_map(|path| fs::read(path).ok()).expect("install the package pci.ids");
        let is_from_a_gpu_maker = |id: &str| ["10de:", "1002:", "8086:"].iter().any(|vendor| id.starts_with(vendor));
        let titles = titles(&gpucloud_common::text::decode(&database), is_from_a_gpu_maker);
        let built_in = Catalogue::builtin();
        let mut tried = 0;
        let mut failures = Vec::new();
        for (id, title) in &titles {
            // The other lines are chipsets, audio functions, and chips that never became a product.
            let is_gpu = GENERATIONS.iter().any(|(chip, _)| title.starts_with(chip)) || title.contains("[Radeon");
            if !is_gpu || !title.contains('[') || title.contains("Audio") {
                continue;
            }
            let mut catalogue = built_in.clone();
            let model = model(&card(id), &catalogue, &titles);
            catalogue.add_model(&model);
            let has_the_id = |other: &&GpuModel| other.pci_ids.iter().any(|listed| listed.starts_with(id));
            // A request reads "MI25x2" as two MI25s.
            let is_a_name = |product: &String| product.contains(char::is_numeric) && !product.ends_with("x2");
            for product in products(title).into_iter().filter(is_a_name) {
                tried += 1;
                let request = parse_request(&catalogue, &format!("{product}:2"), None, None).unwrap_or_default();
                let is_found = catalogue.models().iter().filter(has_the_id).any(|model| request.accepts(model));
                let parses_again = parse_request(&catalogue, &request.spec(), None, None).as_ref() == Ok(&request);
                if request.count != 2 || !is_found || !parses_again {
                    failures.push(format!("{id} {title}: {product} gave {request}"));
                }
            }
        }
        assert!(tried > 1000 && failures.is_empty(), "{tried} names were tried:\n{}", failures.join("\n"));
    }
}
