//! Starts the driver, and keeps the list of the cards that it shows to this process.

use std::cell::Cell;
use std::ffi::c_int;
use std::path::Path;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{env, fs};

use crate::card::{self, MIG, NVIDIA, Registers};
use crate::memory::Memory;
use crate::{checkpoint, requirements};

const AMD: &str = "0x1002";
const NEEDS_FABRIC: usize = 0x08;
const CONFIDENTIAL: usize = 0x14;
const FABRIC_MANAGER_STARTED: &str = "/run/nvidia-fabricmanager/started";
/// Real links are not trained yet when the service has started.
const LINK_TRAINING: Duration = Duration::from_secs(1);

const OUT_OF_MEMORY: c_int = 2;
const NOT_INITIALIZED: c_int = 3;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const INVALID_CONTEXT: c_int = 201;
pub const NOT_SUPPORTED: c_int = 801;
const SYSTEM_NOT_READY: c_int = 802;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Cuda,
    Hip,
}

pub struct Device {
    pub address: String,
    pub memory: Mutex<Memory>,
}

/// As with the real drivers, a process whose first start failed cannot start again.
static STARTED: OnceLock<(Api, Result<Vec<Device>, c_int>)> = OnceLock::new();

thread_local! {
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

pub fn start(api: Api) -> Result<(), c_int> {
    STARTED.get_or_init(|| {
        let devices = find_devices(api);
        if api == Api::Cuda && devices.is_ok() {
            checkpoint::start_thread();
        }
        (api, devices)
    });
    all().map(drop)
}

pub fn all() -> Result<&'static [Device], c_int> {
    let (_, devices) = STARTED.get().ok_or(NOT_INITIALIZED)?;
    devices.as_deref().map_err(|code| *code)
}

pub fn get(index: usize) -> Result<&'static Device, c_int> {
    all()?.get(index).ok_or(INVALID_DEVICE)
}

pub fn select(index: usize) -> Result<(), c_int> {
    get(index)?;
    CURRENT.set(Some(index));
    Ok(())
}

/// Returns the index of the calling thread's card. HIP gives the first card to a thread that has selected none.
pub fn current() -> Result<usize, c_int> {
    let (api, _) = STARTED.get().ok_or(NOT_INITIALIZED)?;
    match CURRENT.get() {
        Some(index) => Ok(index),
        None if *api == Api::Hip => Ok(0),
        None => Err(INVALID_CONTEXT),
    }
}

/// A real driver would log the reason in the kernel's log. On stderr, it reaches a failed test's output.
fn refuse(code: c_int, reason: &str) -> c_int {
    eprintln!("{reason}");
    code
}

fn find_devices(api: Api) -> Result<Vec<Device>, c_int> {
    let (vendor, module) = if api == Api::Cuda { (NVIDIA, "nvidia") } else { (AMD, "amdgpu") };
    let mut addresses = card::addresses(vendor);
    if addresses.is_empty() || !Path::new(&format!("/run/stand-in/{module}-loaded")).exists() {
        return Err(NO_DEVICE);
    }
    if !card::is_plain(&addresses[0]) {
        requirements::check_guest_memory(addresses.len()).map_err(|reason| refuse(OUT_OF_MEMORY, &reason))?;
    }
    if !env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID") {
        addresses.reverse();
    }
    let mut whole_cards = Vec::new();
    let mut mig_cards = Vec::new();
    for address in addresses {
        let has_mig = check_card(api, &address)?;
        let memory = Memory::open(&address).map_err(|error| refuse(NOT_INITIALIZED, &format!("{address}: {error}")))?;
        let list = if has_mig { &mut mig_cards } else { &mut whole_cards };
        list.push(Device { address, memory: Mutex::new(memory) });
    }
    if mig_cards.is_empty() {
        return Ok(whole_cards);
    }
    // Once any card has MIG on, CUDA shows one instance and nothing else.
    let device = mig_cards.into_iter().find(has_visible_instance).ok_or(NO_DEVICE)?;
    Ok(vec![device])
}

/// Checks that the driver can use the card, and returns whether the card has MIG on.
fn check_card(api: Api, address: &str) -> Result<bool, c_int> {
    requirements::check_bars(address).map_err(|reason| refuse(NOT_INITIALIZED, &reason))?;
    if api == Api::Hip {
        requirements::check_atomics(address).map_err(|reason| refuse(NO_DEVICE, &reason))?;
    }
    if card::is_plain(address) {
        return Ok(false);
    }
    let registers =
        Registers::open(address).map_err(|error| refuse(NOT_INITIALIZED, &format!("{address}: {error}")))?;
    if registers.read(CONFIDENTIAL) != 0 {
        return Err(NOT_SUPPORTED);
    }
    if registers.read(NEEDS_FABRIC) != 0 && !is_fabric_ready() {
        return Err(SYSTEM_NOT_READY);
    }
    Ok(api == Api::Cuda && registers.read(MIG) != 0)
}

fn is_fabric_ready() -> bool {
    let started = fs::metadata(FABRIC_MANAGER_STARTED).and_then(|file| file.modified());
    started.is_ok_and(|time| time.elapsed().is_ok_and(|age| age >= LINK_TRAINING))
}

fn has_visible_instance(device: &Device) -> bool {
    let count = fs::read_to_string(card::instances_file(&device.address)).unwrap_or_default().lines().count();
    match env::var("CUDA_VISIBLE_DEVICES") {
        Ok(wanted) => (0..count).any(|instance| card::instance_uuid(&device.address, instance) == wanted),
        Err(_) => count > 0,
    }
}
