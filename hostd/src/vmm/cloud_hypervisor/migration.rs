//! Plays the other end of a cloud-hypervisor migration, to save a VM into a file and to load it from there.
//!
//! cloud-hypervisor's snapshots are not used, because it would write the memory to a file without encryption. The file
//! holds the sender's requests as they came. Each request is answered before the next one is sent.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::saved_memory::{Reader, Writer};

// The commands.
const START: u16 = 1;
const CONFIG: u16 = 2;
const STATE: u16 = 3;
const MEMORY: u16 = 4;
const COMPLETE_PAUSED: u16 = 8;

/// The status of a response.
const OK: u16 = 1;
const MAX_BODY_BYTES: u64 = 64 << 20;

/// A request or a response begins with its command or status, six bytes that depend on the command, and the length of
/// its body.
#[derive(Clone, Copy)]
struct Head([u8; 16]);

impl Head {
    fn ok() -> Self {
        Self(u128::from(OK).to_le_bytes())
    }

    fn read(mut source: impl Read) -> Result<Self> {
        let mut bytes = [0; 16];
        source.read_exact(&mut bytes)?;
        Ok(Self(bytes))
    }

    fn code(self) -> u16 {
        u128::from_le_bytes(self.0) as u16
    }

    fn body_bytes(self) -> u64 {
        (u128::from_le_bytes(self.0) >> 64) as u64
    }
}

struct Request {
    head: Head,
    body: Vec<u8>,
}

impl Request {
    fn read(mut source: impl Read) -> Result<Self> {
        let head = Head::read(&mut source)?;
        if ![START, CONFIG, STATE, MEMORY, COMPLETE_PAUSED].contains(&head.code()) {
            bail!("cloud-hypervisor's migration has the unexpected command {}", head.code());
        }
        ensure!(head.body_bytes() <= MAX_BODY_BYTES, "a message of cloud-hypervisor's migration is too long");
        let mut body = vec![0; head.body_bytes() as usize];
        source.read_exact(&mut body)?;
        Ok(Self { head, body })
    }

    fn to_bytes(&self) -> Vec<u8> {
        [&self.head.0[..8], &(self.body.len() as u64).to_le_bytes(), &self.body].concat()
    }

    /// Returns how much memory follows the body. The body of `MEMORY` lists each range's address and length.
    fn memory_bytes(&self) -> u64 {
        if self.head.code() != MEMORY {
            return 0;
        }
        let lengths = self.body.as_chunks().0.iter().map(|range| (u128::from_le_bytes(*range) >> 64) as u64);
        lengths.fold(0, u64::saturating_add)
    }
}

/// Receives a paused VM into the file.
pub fn receive(mut vmm: UnixStream, mut file: Writer) -> Result<Writer> {
    loop {
        let request = Request::read(&vmm)?;
        file.append(request.to_bytes().as_slice())?;
        let copied = file.append((&vmm).take(request.memory_bytes()))?;
        ensure!(copied == request.memory_bytes(), "cloud-hypervisor stopped sending");
        vmm.write_all(&Head::ok().0)?;
        if request.head.code() == COMPLETE_PAUSED {
            return Ok(file);
        }
    }
}

/// Sends the VM in the file. `config` is the VM's configuration for this host, as in `vm.create`.
pub fn send(mut vmm: UnixStream, mut file: Reader, config: &Value) -> Result<()> {
    loop {
        let mut request = Request::read(&mut file)?;
        if request.head.code() == CONFIG {
            let mut saved: Value = serde_json::from_slice(&request.body)?;
            fit_to_this_host(&mut saved, config).context("the saved configuration is not that of this VM")?;
            request.body = serde_json::to_vec(&saved)?;
        }
        vmm.write_all(&request.to_bytes())?;
        file.copy_to(&vmm, request.memory_bytes())?;
        ensure!(Head::read(&vmm)?.code() == OK, "cloud-hypervisor refuses the saved VM");
        if request.head.code() == COMPLETE_PAUSED {
            return Ok(());
        }
    }
}

/// Replaces the settings that name the CPUs, the memory and the taps of the host that saved the VM.
fn fit_to_this_host(saved: &mut Value, config: &Value) -> Option<()> {
    // cloud-hypervisor leaves out a setting that has no value, so only the object around each setting is sure to exist.
    let mut replace = |object: &str, setting: &str| {
        let value = config.pointer(object)?.get(setting)?.clone();
        saved.pointer_mut(&format!("/vm_config{object}"))?.as_object_mut()?.insert(setting.to_owned(), value);
        Some(())
    };
    replace("/cpus", "affinity")?;
    for zone in 0..config["memory"]["zones"].as_array()?.len() {
        for setting in ["host_numa_node", "hugepages", "hugepage_size", "prefault"] {
            replace(&format!("/memory/zones/{zone}"), setting)?;
        }
    }
    (0..config["net"].as_array()?.len()).try_for_each(|interface| replace(&format!("/net/{interface}"), "tap"))
}
