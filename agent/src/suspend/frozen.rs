//! Freezes the guest's CUDA processes into their own memory and unloads the driver, and undoes both.
//!
//! Each step is noted in a file before it is taken, so that an agent that has been restarted can still undo it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use gpucloud_agent::{Driver, RUN_DIR, SCRUB_FILE};
use serde::{Deserialize, Serialize};

use super::holders::{self, Holder, Kind};
use super::{cgroups, descriptors};
use crate::nvidia_smi::minors_and_uuids;
use crate::tools::{replace_file, run_tool, sync};
use crate::{gpus, pci, warn_if_failed};

const PERSISTENCE_SERVICE: &str = "nvidia-persistenced";
/// These modules use the module `nvidia`. They are unloaded in this order.
const DEPENDENT_MODULES: [&str; 5] = ["nvidia_drm", "nvidia_modeset", "nvidia_peermem", "nvidia_fs", "nvidia_uvm"];
/// A process can start CUDA while the others are being frozen, so the search is repeated.
const MAX_ROUNDS: usize = 4;
/// How long the cards and their driver may take to appear after a resume.
const MAX_CARD_WAIT: Duration = Duration::from_secs(120);
const CARD_POLL: Duration = Duration::from_millis(20);
const DRIVER_POLL: Duration = Duration::from_millis(500);

/// What a freeze has done so far.
#[derive(Default, Serialize, Deserialize)]
pub struct Frozen {
    pub attempt: i64,
    is_complete: bool,
    cards: usize,
    /// The UUIDs of the cards that the processes were frozen on.
    uuids: Vec<String>,
    pids: Vec<i32>,
    cgroups: Vec<PathBuf>,
    has_stopped_daemon: bool,
    /// The dependent modules that were loaded. This is `None` while the driver has not been touched.
    unloaded_modules: Option<Vec<String>>,
}

fn state_file() -> PathBuf {
    Path::new(RUN_DIR).join("frozen.json")
}

/// The cards are in the order of their device nodes, because a container may have only some of those nodes.
fn card_uuids() -> io::Result<Vec<String>> {
    let mut cards = minors_and_uuids()?;
    cards.sort();
    Ok(cards.into_iter().map(|(_, uuid)| uuid).collect())
}

fn run_checkpoint_program(task: &str, words: impl Iterator<Item = String>) -> io::Result<()> {
    let words: Vec<_> = words.collect();
    let arguments: Vec<_> = ["cuda", task].into_iter().chain(words.iter().map(String::as_str)).collect();
    run_tool(&format!("{RUN_DIR}/{SCRUB_FILE}"), &arguments)
}

fn is_loaded(module: &str) -> bool {
    Path::new("/sys/module").join(module).exists()
}

impl Frozen {
    pub fn new(attempt: i64) -> Self {
        Self { attempt, ..Self::default() }
    }

    /// Returns the freeze that an earlier agent of this boot has left, if there is one.
    pub fn load() -> Option<Self> {
        serde_json::from_slice(&fs::read(state_file()).ok()?).ok()
    }

    fn save(&self) -> io::Result<()> {
        replace_file(state_file(), serde_json::to_vec(self)?)
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Leaves nothing in the guest that uses the cards. The caller must [`thaw`](Self::thaw) even after a failure.
    pub fn freeze(&mut self) -> io::Result<()> {
        let addresses = pci::gpu_addresses()?;
        self.cards = addresses.len();
        self.freeze_processes()?;
        if self.cards > 0 {
            if let Some(user) = holders::find_direct_user(&addresses) {
                return Err(io::Error::other(format!("{user} has mapped a GPU's memory past the driver; end it")));
            }
            if is_loaded("nvidia") || Path::new("/dev/nvidiactl").exists() {
                self.unload_driver()
                    .map_err(|error| io::Error::other(format!("its driver cannot be unloaded: {error}")))?;
            }
        }
        // If the save fails after this, the disk has at least all that was written up to now.
        sync();
        self.is_complete = true;
        self.save()
    }

    fn freeze_processes(&mut self) -> io::Result<()> {
        let list_holders = |cards| if cards > 0 { holders::list() } else { Vec::new() };
        let mut holders = list_holders(self.cards);
        for _ in 0..MAX_ROUNDS {
            cgroups::thaw(&self.cgroups);
            self.take_cards_from(&holders)?;
            self.cgroups = cgroups::list()?;
            self.save()?;
            cgroups::freeze(&self.cgroups);
            holders = list_holders(self.cards);
            if holders.is_empty() {
                return Ok(());
            }
        }
        Err(io::Error::other(format!("{} does not let go of its GPU", holders[0])))
    }

    fn take_cards_from(&mut self, holders: &[Holder]) -> io::Result<()> {
        let of_kind = |kind| holders.iter().filter(move |holder| holder.kind == kind);
        if of_kind(Kind::Cuda).next().is_some() {
            self.uuids = card_uuids()?;
            self.pids.extend(of_kind(Kind::Cuda).map(|holder| holder.pid));
            self.save()?;
            run_checkpoint_program("freeze", of_kind(Kind::Cuda).map(|holder| holder.pid.to_string()))?;
        }
        for forked in of_kind(Kind::Forked) {
            // The next round shows whether it has worked. The process may just have ended.
            warn_if_failed(
                &format!("take the GPU from {forked}"),
                descriptors::replace(forked.pid, &forked.descriptors),
            );
        }
        if of_kind(Kind::PersistenceDaemon).next().is_some() {
            self.has_stopped_daemon = true;
            self.save()?;
            run_tool("systemctl", &["stop", PERSISTENCE_SERVICE])?;
        }
        Ok(())
    }

    fn unload_driver(&mut self) -> io::Result<()> {
        let loaded: Vec<_> = DEPENDENT_MODULES.into_iter().filter(|module| is_loaded(module)).collect();
        self.unloaded_modules = Some(loaded.iter().map(|module| (*module).to_owned()).collect());
        self.save()?;
        run_tool("modprobe", &[&["--remove"], &loaded[..], &["nvidia"]].concat())
    }

    /// Undoes the freeze. It can be called again after a failure, and the owner can log in meanwhile.
    ///
    /// `expects_cards` says that the host has just plugged the cards in, so that they may not be there yet.
    pub fn thaw(&mut self, expects_cards: bool) -> io::Result<()> {
        let has_driver = self.bring_cards_up(if expects_cards { MAX_CARD_WAIT } else { Duration::ZERO });
        cgroups::thaw(&std::mem::take(&mut self.cgroups));
        has_driver?;
        if std::mem::take(&mut self.has_stopped_daemon) {
            warn_if_failed("keep the GPUs up", run_tool("systemctl", &["start", "--no-block", PERSISTENCE_SERVICE]));
        }
        self.pids.retain(|pid| holders::is_alive(*pid));
        if !self.pids.is_empty() {
            let pairs = self.uuids.iter().zip(card_uuids()?).map(|(old, new)| format!("{old}={new}"));
            run_checkpoint_program("thaw", pairs.chain(self.pids.iter().map(i32::to_string)))?;
        }
        self.forget();
        Ok(())
    }

    /// Lets the processes go on that do not use the cards, although the driver may be missing.
    pub fn thaw_processes_without_gpus(&self) {
        cgroups::thaw(&self.cgroups);
    }

    /// Keeps a later agent from undoing this freeze.
    pub fn forget(&self) {
        // The file is missing if the freeze was refused before its first step.
        fs::remove_file(state_file()).ok();
    }

    fn bring_cards_up(&mut self, max_wait: Duration) -> io::Result<()> {
        let start = Instant::now();
        // The kernel makes a BAR's file only once it has given the card its addresses.
        let is_usable = |address: &&String| {
            (0..6).any(|bar| Path::new(pci::DEVICES).join(address).join(format!("resource{bar}")).exists())
        };
        loop {
            let found = pci::gpu_addresses()?.iter().filter(is_usable).count();
            if found >= self.cards {
                break;
            }
            if start.elapsed() >= max_wait {
                return Err(io::Error::other(format!("the guest has {found} of its {} GPUs", self.cards)));
            }
            thread::sleep(CARD_POLL);
        }
        let Some(modules) = &self.unloaded_modules else { return Ok(()) };
        // udev may be loading the driver too, which then takes the cards one by one.
        while let Err(error) = gpus::load_driver(Driver::Nvidia, self.cards, self.cards) {
            if start.elapsed() >= max_wait {
                return Err(error);
            }
            thread::sleep(DRIVER_POLL);
        }
        for module in modules {
            warn_if_failed(&format!("load {module}"), run_tool("modprobe", &[module]));
        }
        self.unloaded_modules = None;
        Ok(())
    }
}
