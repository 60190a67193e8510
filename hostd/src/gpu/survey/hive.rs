//! XGMI hives: AMD cards that Infinity Fabric joins. A reset of one card resets them all, so a hive is one unit.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use gpucloud_api::gpu::Catalogue;

use super::{Card, CardType};
use crate::sysfs::{AMD, Function, read_value};

pub const ID_FILE: &str = "xgmi_hive_info/xgmi_hive_id";

/// Reads the id of a card's hive, which sysfs shows only while amdgpu has the card.
pub fn id_of(gpu: &Function) -> Option<String> {
    read_value(&gpu.dir, ID_FILE).filter(|id| !id.is_empty() && id != "0")
}

/// Names what ties `card` to others of the machine's `cards`. Cards that have a tie in common are of one unit.
pub fn ties(card: &Card, cards: &[Card]) -> BTreeSet<String> {
    let mut ties = BTreeSet::new();
    if !card.hive.is_empty() {
        ties.insert(format!("hive {}", card.hive));
    }
    // An OAM card is always in a hive. While any OAM card's hive is unknown, that card may share a hive with any other.
    if is_oam(card) && cards.iter().any(|other| is_oam(other) && other.hive.is_empty()) {
        ties.insert("OAM board".to_owned());
    }
    ties
}

/// Whether the card is an OAM module. The built-in catalogue is asked too, so that an operator who renames a model does
/// not split its board.
fn is_oam(card: &Card) -> bool {
    static BUILT_IN: LazyLock<Catalogue> = LazyLock::new(Catalogue::builtin);
    if card.card_type != CardType::Whole || !card.physical.id.starts_with(AMD) {
        return false;
    }
    let models = BUILT_IN.by_pci_id(&card.physical.id).into_iter().chain([&card.model]);
    models.flat_map(|model| &model.tags).any(|tag| tag == "oam")
}
