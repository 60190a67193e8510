//! Inspects a card after a reset: waits until the card has started, reads its modes, and scrubs it through its BAR.
//!
//! These steps are one request because a kernel in lockdown resets the card each time that the worker closes it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::access::OpenCard;
use super::nvidia::{Modes, NvidiaCard};
use super::scrub::{BarScrub, BarScrubbed};

#[derive(Debug, Serialize, Deserialize)]
pub struct Inspection {
    pub device: PathBuf,
    pub is_whole_nvidia_card: bool,
    pub has_bus_reset: bool,
    /// The ECC mode that the card's register must show, if that is known.
    pub ecc: Option<bool>,
    pub scrub: Option<BarScrub>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct InspectionResult {
    /// The modes that were found. If confidential mode was on, it has been turned off from the next reset on.
    pub modes: Modes,
    /// `None` if no scrub was asked for.
    pub scrubbed: Option<BarScrubbed>,
}

impl Modes {
    /// Names the mode that a tenant has changed, if any. `ecc` is the ECC mode in which the host got the card.
    pub fn changed(&self, ecc: Option<bool>) -> Option<&'static str> {
        if self.confidential {
            Some("confidential-computing")
        } else if self.mig {
            Some("MIG")
        } else if self.ecc.zip(ecc).is_some_and(|(now, before)| now != before) {
            Some("ECC")
        } else {
            None
        }
    }
}

impl Inspection {
    pub fn perform(&self) -> Result<InspectionResult> {
        let card = OpenCard::open(&self.device, self.has_bus_reset)?;
        let nvidia = if self.is_whole_nvidia_card { NvidiaCard::wait_until_started(&card)? } else { None };
        let modes = nvidia.as_ref().map(NvidiaCard::modes).unwrap_or_default();
        if modes.confidential
            && let Some(nvidia) = &nvidia
        {
            nvidia.turn_off_confidential_mode().context("cannot turn its confidential-computing mode off")?;
        }
        let Some(scrub) = &self.scrub else { return Ok(InspectionResult { modes, scrubbed: None }) };
        let scrubbed = if nvidia.is_some_and(|nvidia| !nvidia.is_ready) {
            // The card may still be clearing its own memory, which would erase the marks. Its driver knows what to wait
            // for.
            BarScrubbed::NeedsDriver("its firmware did not report that it is ready".to_owned())
        } else if let Some(mode) = modes.changed(self.ecc) {
            BarScrubbed::NeedsDriver(format!("its {mode} mode has to be restored"))
        } else {
            scrub.perform(&card)?
        };
        Ok(InspectionResult { modes, scrubbed: Some(scrubbed) })
    }
}
