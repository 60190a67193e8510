//! Gives cards the XGMI hives that the GPU state file remembers, since sysfs shows a hive only while amdgpu has the
//! card.

use std::collections::BTreeMap;

use crate::gpu::cards::entry::{CardEntry, match_cards};
use crate::gpu::survey::Card;
use crate::records::CardRecord;

pub fn restore_hives(known: &[CardRecord], cards: &mut [Card]) {
    let mut entries: Vec<_> = known.iter().map(|record| CardEntry { record: record.clone(), card: None }).collect();
    match_cards(&mut entries, cards);
    entries.retain(|entry| !entry.record.hive.is_empty());

    // A hive may get another id at a reboot. The members that amdgpu has then show the new id, which also holds for the
    // other members.
    let mut new_ids = BTreeMap::new();
    for CardEntry { record, card } in &entries {
        if let Some(card) = card.as_ref().filter(|card| !card.hive.is_empty()) {
            new_ids.insert(&record.hive, &card.hive);
        }
    }

    // A card that amdgpu has, and shows no hive for, has had its bridge removed.
    let is_unknown = |card: &&mut Card| card.hive.is_empty() && card.physical.driver.as_deref() != Some("amdgpu");
    for card in cards.iter_mut().filter(is_unknown) {
        if let Some(CardEntry { record, .. }) = entries.iter().find(|entry| entry.is_at(&card.address)) {
            card.hive = new_ids.get(&record.hive).copied().unwrap_or(&record.hive).clone();
        }
    }
}
