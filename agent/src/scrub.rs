//! Does a scrub VM's only task: cleans its cards, and undoes the settings that a tenant may have left on them.
//!
//! The cards earn nothing meanwhile, so a scrub VM skips everything that only a tenant needs.

use std::time::Duration;
use std::{io, thread};

use gpucloud_agent::{CardScrubResult, Driver, Gpus, ScrubResult};

use crate::nvidia_smi::{Smi, query, smi};
use crate::tools::{run_tool, to_error_line};
use crate::{fabric_manager, gpus, mig, pci, scrub_program, warn_if_failed};

/// udev may be loading the driver at the same time, which can fail a first attempt.
const DRIVER_ATTEMPTS: u32 = 3;
const DRIVER_PAUSE: Duration = Duration::from_secs(1);

/// A card's ECC mode now, and after its next reset. Both are `None` on a card without ECC.
#[derive(Debug, Clone, Copy, Default)]
struct EccModes {
    current: Option<bool>,
    pending: Option<bool>,
}

/// Calls `report_ready` once the driver is up, and before the scrub begins.
pub fn run(gpus: &Gpus, report_ready: impl FnOnce()) -> ScrubResult {
    match scrub_cards(gpus, report_ready) {
        Ok(results) => ScrubResult::Finished(results),
        Err(error) => ScrubResult::Impossible(to_error_line(&error.to_string())),
    }
}

fn scrub_cards(gpus: &Gpus, report_ready: impl FnOnce()) -> io::Result<Vec<CardScrubResult>> {
    let driver = gpus.driver.ok_or_else(|| io::Error::other("the scrub VM's image has no GPU driver"))?;
    if driver == Driver::Nvidia && run_tool("modprobe", &["nvidia"]).is_ok() {
        // Without persistence mode, the driver would take seconds to start the cards again for each program below.
        warn_if_failed("keep the GPUs up", smi(&["-pm", "1"]).map(drop));
    }
    load_driver(driver, gpus.count)?;
    let addresses = pci::card_addresses(driver, gpus.count)?;
    if driver == Driver::Amd {
        report_ready();
        return scrub_program::scrub(driver, &addresses);
    }

    mig::partition(&[], &smi).map_err(|error| io::Error::other(format!("cannot turn MIG off: {error}")))?;
    let ecc_modes = read_ecc_modes(&addresses, &smi)?;
    fabric_manager::start_if_needed()?;
    report_ready();
    let mut results = scrub_program::scrub(driver, &addresses)?;
    for (index, result) in results.iter_mut().enumerate() {
        let CardScrubResult::Covered { ecc, .. } = result else { continue };
        *ecc = ecc_modes[index].current;
        let wanted = gpus.cards.get(index).and_then(|card| card.ecc);
        if let Err(error) = restore_ecc(&addresses[index], ecc_modes[index], wanted, &smi) {
            *result = CardScrubResult::Impossible(to_error_line(&format!("cannot restore its ECC mode: {error}")));
        }
    }
    Ok(results)
}

/// The last attempt makes do with any cards that the driver has, so that one dead card does not hold up the others.
fn load_driver(driver: Driver, count: usize) -> io::Result<()> {
    for _ in 1..DRIVER_ATTEMPTS {
        if gpus::load_driver(driver, count, count).is_ok() {
            return Ok(());
        }
        thread::sleep(DRIVER_PAUSE);
    }
    gpus::load_driver(driver, 1, count)
}

/// Returns the modes of the card at each address.
fn read_ecc_modes(addresses: &[String], smi: Smi) -> io::Result<Vec<EccModes>> {
    let rows = query(smi, "pci.bus_id,ecc.mode.current,ecc.mode.pending")?;
    let parse_mode = |text: &str| match text.trim() {
        "Enabled" => Some(true),
        "Disabled" => Some(false),
        _ => None,
    };
    let modes_of = |address: &String| {
        rows.iter().find_map(|row| match row.split(',').collect::<Vec<_>>()[..] {
            [bus_id, current, pending] if pci::slot(bus_id) == pci::slot(address) => {
                Some(EccModes { current: parse_mode(current), pending: parse_mode(pending) })
            }
            _ => None,
        })
    };
    Ok(addresses.iter().map(|address| modes_of(address).unwrap_or_default()).collect())
}

/// Sets the mode that the card takes at its next reset, which the host does.
fn restore_ecc(address: &str, modes: EccModes, wanted: Option<bool>, smi: Smi) -> io::Result<()> {
    match (modes.pending, wanted) {
        (Some(pending), Some(wanted)) if pending != wanted => {
            smi(&["-i", address, "-e", if wanted { "1" } else { "0" }]).map(drop)
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn ecc_is_set_only_on_cards_whose_next_reset_would_give_the_wrong_mode() {
        let table = "00000000:0A:00.0, Disabled, Disabled
00000000:0B:00.0, Enabled, Disabled
00000000:0C:00.0, Enabled, Enabled
00000000:0D:00.0, [N/A], [N/A]
";
        let changes = RefCell::new(Vec::new());
        let smi = |arguments: &[&str]| {
            if arguments[0].starts_with("--query-gpu") {
                return Ok(table.to_owned());
            }
            changes.borrow_mut().push(arguments.join(" "));
            Ok(String::new())
        };
        let addresses = ["0000:0a:00.0", "0000:0b:00.0", "0000:0c:00.0", "0000:0d:00.0"].map(String::from);
        let modes = read_ecc_modes(&addresses, &smi).unwrap();
        let current: Vec<_> = modes.iter().map(|modes| modes.current).collect();
        assert_eq!(current, [Some(false), Some(true), Some(true), None]);

        for (address, modes) in addresses.iter().zip(modes) {
            restore_ecc(address, modes, None, &smi).unwrap();
            restore_ecc(address, modes, Some(true), &smi).unwrap();
        }
        assert_eq!(changes.into_inner(), ["-i 0000:0a:00.0 -e 1", "-i 0000:0b:00.0 -e 1"]);
    }
}
