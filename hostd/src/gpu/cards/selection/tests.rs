//! Tests of which cards a host selects, and of how it recognises them after a restart.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;
use crate::gpu::survey::{CardType, finding};

/// Each card is a bus number, a slot and a serial.
fn machine(cards: &[(u8, &str, &str)]) -> Survey {
    let card = |(bus, place, serial): &(u8, &str, &str)| {
        let address = format!("0000:{bus:02}:00.0");
        let place = place.to_string();
        let serial = serial.to_string();
        Card { unit: address.clone(), address, place, serial, card_type: CardType::Whole, ..Card::default() }
    };
    Survey { cards: cards.iter().map(card).collect(), ..Survey::default() }
}

fn wish(real: &str, nvlinks: &str) -> GpuSettings {
    GpuSettings { real: real.into(), nvlinks: nvlinks.into(), ..GpuSettings::default() }
}

/// Starts on `before`, quarantines the first card, and starts again on `after`.
fn restart(wish: &GpuSettings, before: &Survey, after: &Survey) -> Vec<CardEntry> {
    let mut cards: Vec<_> =
        select_cards(GpuStateFile::default(), before, wish).unwrap().into_iter().map(|entry| entry.record).collect();
    cards[0].quarantine = "bad".into();
    let state_file =
        GpuStateFile { cards, selection: wish.real.clone(), nvlinks: wish.nvlinks.clone(), ..GpuStateFile::default() };
    select_cards(state_file, after, wish).unwrap()
}

fn buses(entries: &[CardEntry], filter: impl Fn(&CardRecord) -> bool) -> Vec<&str> {
    entries
        .iter()
        .filter(|entry| filter(&entry.record))
        .map(|entry| entry.card.as_ref().map_or("gone", |card| &card.address[5..7]))
        .collect()
}

#[test]
fn a_quarantine_follows_its_card() {
    for (why, before, after, expected) in [
        ("renumbered", [(1, "a", ""), (2, "b", "")], vec![(2, "a", ""), (3, "b", "")], "02"),
        ("swapped, by serial", [(1, "a", "x"), (2, "b", "y")], vec![(1, "a", "y"), (2, "b", "x")], "02"),
        ("dead, so no serial", [(1, "a", "x"), (2, "b", "y")], vec![(1, "a", ""), (2, "b", "y")], "01"),
        ("moved, with no serial", [(1, "a", ""), (2, "b", "")], vec![(2, "b", ""), (7, "c", "")], "07"),
        ("replaced", [(1, "a", "x"), (2, "b", "y")], vec![(1, "a", "z"), (2, "b", "y")], "gone"),
        ("removed", [(1, "a", ""), (2, "b", "")], vec![(1, "b", "")], "gone"),
    ] {
        let entries = restart(&wish("all", ""), &machine(&before), &machine(&after));
        assert_eq!(buses(&entries, |record| !record.quarantine.is_empty()), [expected], "{why}");
    }
}

#[test]
fn addresses_in_unchanged_settings_mean_the_same_cards_after_renumbering() {
    let before = machine(&[(1, "hosts", ""), (2, "a", ""), (3, "b", "")]);
    let after = machine(&[(2, "hosts", ""), (3, "a", ""), (4, "b", "")]);
    let entries = restart(&wish("02:00.0,03:00.0", "02:00.0+03:00.0"), &before, &after);
    assert_eq!(buses(&entries, |record| record.wanted), ["03", "04"]);
    assert_eq!(buses(&entries, |record| record.nvlink == "nvlink0"), ["03", "04"]);
}

#[test]
fn all_skips_a_card_that_a_list_would_be_refused_for() {
    let mut survey = machine(&[(1, "a", ""), (2, "b", ""), (3, "c", "")]);
    survey.cards[0].problems.push(finding("it is the boot display", "Fix"));
    survey.cards[2].unit = survey.cards[1].unit.clone();
    let select_cards = |real, nvlinks| select_cards(GpuStateFile::default(), &survey, &wish(real, nvlinks));
    assert_eq!(buses(&select_cards("all", "").unwrap(), |record| record.wanted), ["02", "03"]);
    for (real, nvlinks, cause) in [
        ("01:00.0", "", "boot display"),
        ("02:00.0", "", "only with 0000:03:00.0. Name that GPU too"),
        ("09:00.0", "", "no GPU at"),
        ("all", "01:00.0+02:00.0", "takes no GPU at"),
        ("all", "02:00.0,03:00.0", "with +"),
        ("all", "02:00.0+02:00.0", "twice"),
    ] {
        assert!(select_cards(real, nvlinks).unwrap_err().0.contains(cause), "{real} {nvlinks}");
    }
}

/// Starts a host with `--gpus all` on MI210s, each given as its driver and the hive id that sysfs shows for it.
fn start_on_mi210s(known: &[CardEntry], cards: [(&str, &str); 3]) -> Vec<CardEntry> {
    let sysfs = tempfile::tempdir().unwrap();
    for (bus, (driver, hive)) in (1..).zip(cards) {
        let dir = sysfs.path().join(format!("bus/pci/devices/0000:0{bus}:00.0"));
        fs::create_dir_all(dir.join("xgmi_hive_info")).unwrap();
        let files =
            [("vendor", "0x1002"), ("device", "0x740f"), ("class", "0x038000"), ("xgmi_hive_info/xgmi_hive_id", hive)];
        for (name, content) in files.into_iter().filter(|(_, content)| !content.is_empty()) {
            fs::write(dir.join(name), content).unwrap();
        }
        symlink(format!("../{driver}"), dir.join("driver")).unwrap();
        symlink(format!("../{bus}"), dir.join("iommu_group")).unwrap();
    }
    let machine = SurveyedMachine { sysfs: sysfs.path().to_owned(), facts: None, titles: None };
    let known: Vec<_> = known.iter().map(|entry| entry.record.clone()).collect();
    let recall = |cards: &mut [Card]| hives::restore_hives(&known, cards);
    let survey = Survey::run(&machine, &Catalogue::builtin(), AcceptedRisks::default(), &[], recall).unwrap();
    select_cards(GpuStateFile { cards: known, ..GpuStateFile::default() }, &survey, &wish("all", "")).unwrap()
}

#[test]
fn a_hive_stays_one_unit_until_amdgpu_shows_that_it_is_deleted() {
    let mut entries = Vec::new();
    for (when, cards, units) in [
        ("the first start", [("amdgpu", "77"), ("amdgpu", "77"), ("amdgpu", "")], ["01", "01", "03"]),
        ("a restart", [("vfio-pci", ""); 3], ["01", "01", "03"]),
        ("another restart", [("vfio-pci", ""); 3], ["01", "01", "03"]),
        ("a reboot with a new id", [("vfio-pci", ""), ("amdgpu", "88"), ("amdgpu", "")], ["01", "01", "03"]),
        ("the bridge is removed", [("amdgpu", ""); 3], ["01", "02", "03"]),
        ("a restart without it", [("vfio-pci", ""); 3], ["01", "02", "03"]),
    ] {
        entries = start_on_mi210s(&entries, cards);
        assert_eq!(entries.iter().map(|entry| &entry.unit()[5..7]).collect::<Vec<_>>(), units, "{when}");
    }
}
