//! What a host and the agent in its guest say to each other.
//!
//! At each boot the host attaches a tar archive as the second disk. The image's loader unpacks it into [`RUN_DIR`]
//! and runs `agent prepare` and `agent head-start`. That starts `agent serve`, which exchanges lines of JSON with the host over the
//! virtio-serial port [`PORT_NAME`] or on [`VSOCK_PORT`]. A running guest keeps its agent across an upgrade of its host, so new fields
//! need defaults. An imported image has no loader: its second disk is a seed for cloud-init, which starts `agent serve`.

pub mod cluster;
pub mod job;
pub mod metadata;

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

pub const RUN_DIR: &str = "/run/gpucloud";
pub const AGENT_FILE: &str = "agent";
pub const BOOT_FILE: &str = "boot.json";
pub const HOST_KEY_FILE: &str = "ssh_host_key";
/// The program that checks and scrubs GPUs. Every guest that has real GPUs and a driver gets it.
pub const SCRUB_FILE: &str = "scrub";
/// Where cloud-init finds the user data, in our own images.
pub const SEED_DIR: &str = "seed";
/// The comment of the keys that we put into an imported image's `authorized_keys`.
pub const KEY_MARK: &str = "gpucloud-managed";
pub const USER: &str = "cloud";
pub const PORT_NAME: &str = "gpucloud.agent";
/// Of the image's login user, and of its group.
pub const USER_ID: u32 = 1000;
/// Below 1024, so that only root in the guest can listen there.
pub const VSOCK_PORT: u32 = 700;

/// What stays the same for one run of a VM.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Boot {
    pub vm_id: String,
    pub name: String,
    pub instance_type: String,
    pub spot: bool,
    pub address: Ipv4Addr,
    pub prefix_length: u8,
    pub gateway: Ipv4Addr,
    pub resolver: Ipv4Addr,
    pub mtu: u32,
    /// It has a second interface, on a LAN that gives it an address by DHCP.
    pub lan: bool,
    pub vsock: bool,
    pub shares: Vec<Mount>,
    pub imported: bool,
    pub gpus: Gpus,
    /// The host started this VM only to scrub its GPUs, and nobody logs in to it.
    #[serde(default)]
    pub is_scrub_vm: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Gpus {
    /// That of the image.
    pub driver: Option<Driver>,
    /// Without emulated ones.
    pub count: usize,
    pub mig: Vec<String>,
    /// One entry for each real GPU, in the order of the guest's PCI addresses.
    pub cards: Vec<Card>,
}

/// What the host knows about a GPU that the guest cannot find out for itself.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    /// Cards with the same number are under the same PCIe switch of the host.
    pub switch: Option<u8>,
    /// The fastest that its link on the host can go, as sysfs writes it: `16.0 GT/s PCIe`. Empty if unknown.
    pub link_speed: String,
    pub link_width: Option<u32>,
    /// For a scrub VM only: the ECC mode that the card must have after its next reset.
    pub ecc: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Driver {
    Nvidia,
    Amd,
}

/// The result of a scrub VM.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scrub {
    /// One result for each GPU, in the order of the guest's PCI addresses.
    Finished(Vec<CardScrub>),
    /// No card could be scrubbed, for this reason.
    Impossible(String),
}

/// The result of a scrub VM for one GPU.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CardScrub {
    Covered {
        /// How much memory was marked, checked, zeroed and checked again.
        mib: u32,
        /// How much memory the card has, according to its driver.
        total_mib: u32,
        /// Whether ECC was on when the scrub VM started. `None` if the card has no ECC.
        ecc: Option<bool>,
    },
    /// Memory did not read back as written.
    Faulty(String),
    /// The driver could not work with this card, for this reason.
    Impossible(String),
}

/// Of a virtio-fs device.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    pub tag: String,
    pub path: String,
    pub read_only: bool,
    /// How many files its server on the host can hold open, or 0 if that is unknown.
    #[serde(default)]
    pub max_open_files: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// Its disk's serial number.
    pub id: String,
    /// Empty to leave it unmounted.
    pub path: String,
    pub size_mib: u32,
    pub serial: u64,
    pub detach: bool,
}

/// Of the [`Volume`] that has these first three.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub id: String,
    pub serial: u64,
    pub detach: bool,
    /// Empty for success.
    pub error: String,
}

/// Everything that can change while a VM runs. The host sends all of it each time, so a lost message does no harm.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub revision: u64,
    pub ssh_keys: Vec<String>,
    pub notice: Option<Notice>,
    /// Each is shown once, on every terminal.
    pub warnings: Vec<String>,
    pub volumes: Vec<Volume>,
    pub wants_pulse: bool,
    /// The VM is about to be killed, so the guest must write out its volumes and shares. No other field then counts.
    pub flush: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    /// When the VM is killed, in seconds since 1970.
    pub deadline_unix_s: i64,
    /// Whether its disk goes with it.
    pub deletes: bool,
}

impl Notice {
    /// EC2's word for what happens to the VM.
    pub fn action(self) -> &'static str {
        if self.deletes { "terminate" } else { "stop" }
    }

    pub fn time(self) -> String {
        jiff::Timestamp::from_second(self.deadline_unix_s).unwrap_or_default().to_string()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// That of the settings in force. 0 asks for them.
    pub revision: u64,
    /// SSH listens, systemd takes commands, the metadata is served, the disk has its size, and each GPU has run a
    /// kernel. A scrub VM is ready as soon as its driver is.
    pub ready: bool,
    /// In the order of the guest's PCI addresses.
    pub gpus: Vec<Reading>,
    pub lan_address: Option<Ipv4Addr>,
    pub volumes: Vec<Outcome>,
    pub share_error: String,
    /// It comes with `gpus`, if the host wants it and the guest can tell.
    pub pulse: Option<Pulse>,
    /// All else is ready.
    pub driver_error: String,
    pub user_data_error: String,
    pub cluster_error: String,
    pub scrub: Option<Scrub>,
    /// The guest has done what [`Settings::flush`] asks.
    pub is_flushed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pulse {
    /// It differs from the last one's.
    pub count: u64,
    /// Since the last one.
    pub has_ssh_activity: bool,
    /// Since the last one, the guest has kept its CPUs, its disks or its network busy.
    #[serde(default)]
    pub has_workload: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    pub temperature_c: Option<u32>,
    pub power_watts: Option<u32>,
    pub utilization_percent: Option<u32>,
    /// The latest first.
    pub xids: Vec<u32>,
}
