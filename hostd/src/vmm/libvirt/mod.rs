//! The libvirt back end. Each VM is a transient domain, and only ever looked up by the UUID that its id gives.

mod xml;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use gpucloud_common::hash::sha256;
use rustix::process::{Pid, Signal};
use tokio::sync::watch;
use virt::connect::Connect;
use virt::domain::Domain;
use virt::error::ErrorNumber;
use virt::sys::{
    VIR_DOMAIN_BLOCK_RESIZE_BYTES, VIR_DOMAIN_PAUSED, VIR_DOMAIN_PAUSED_IOERROR, VIR_DOMAIN_SHUTDOWN_ACPI_POWER_BTN,
    VIR_DOMAIN_START_PAUSED,
};

use super::*;
use crate::command::blocking;
use crate::data_dir::VMM_LOG;
use crate::process::Process;
use crate::qemu_version::QemuVersion;
use crate::{bounded_log, sysfs};

const URI: &str = "qemu:///system";
/// 8.7 has `maxphysaddr`.
const MIN_VERSION: u32 = 8_007_000;
const STATE: &str = "/var/lib/libvirt/qemu";
const PID_FILES: &str = "/run/libvirt/qemu";
const LOG_FILES: &str = "/var/log/libvirt/qemu";

fn name(vm_id: &str) -> String {
    format!("gpucloud-{vm_id}")
}

fn uuid(vm_id: &str) -> String {
    let digits = hex::encode(&sha256(name(vm_id).as_bytes())[..16]);
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
}

type Answer<T> = Result<T, virt::error::Error>;

/// Connects anew for each call, so that a restart of libvirt does no harm.
fn with_connection<T>(act: impl FnOnce(&Connect) -> T) -> Result<T> {
    // It would print each error as well.
    virt::error::clear_error_callback();
    let mut connection = Connect::open(Some(URI))
        .with_context(|| format!("cannot reach libvirt at {URI}; install and start libvirtd"))?;
    let outcome = act(&connection);
    connection.close().ok();
    Ok(outcome)
}

/// libvirt's name with its version, and the version of the QEMU that it runs.
pub fn versions() -> Result<(String, QemuVersion)> {
    let number = with_connection(Connect::get_lib_version)??;
    let version = format!("libvirt {}.{}", number / 1_000_000, number / 1000 % 1000);
    anyhow::ensure!(number >= MIN_VERSION, "{version} is too old; install 8.7 or later");
    let qemu = with_connection(Connect::get_hyp_version)??;
    Ok((version, QemuVersion { major: qemu / 1_000_000, minor: qemu / 1000 % 1000 }))
}

/// `None` if the domain does not exist.
fn with_domain<T>(vm_id: &str, act: impl FnOnce(&Domain) -> Answer<T>) -> Result<Option<T>> {
    match with_connection(|libvirt| act(&Domain::lookup_by_uuid_string(libvirt, &uuid(vm_id))?))? {
        Err(error) if error.code() == ErrorNumber::NoDomain => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

pub fn destroy(vm_id: &str) -> Result<()> {
    // It fails for a domain that is just ending by itself.
    if let Err(error) = with_domain(vm_id, Domain::destroy)
        && with_domain(vm_id, Domain::is_active)? == Some(true)
    {
        return Err(error);
    }
    fs::remove_file(Path::new(LOG_FILES).join(name(vm_id) + ".log")).ok();
    Ok(())
}

/// Debian closes it to all but libvirt's own user, but each domain has its key below it. This lets others pass through,
/// not list it.
fn open_state_directory() -> io::Result<()> {
    let mode = fs::metadata(STATE)?.permissions().mode();
    if mode & 0o001 == 0 { fs::set_permissions(STATE, fs::Permissions::from_mode(mode | 0o001)) } else { Ok(()) }
}

pub struct Libvirt<'a> {
    config: &'a VmConfig,
    sandbox: &'a Sandbox,
    /// libvirt's QEMU, once there is one.
    qemu: watch::Sender<Option<std::rc::Rc<Process>>>,
    is_killed: watch::Sender<bool>,
}

impl<'a> Libvirt<'a> {
    pub fn new(config: &'a VmConfig, sandbox: &'a Sandbox) -> Self {
        Self { config, sandbox, qemu: watch::Sender::new(None), is_killed: watch::Sender::new(false) }
    }

    async fn act<T: Send + 'static>(
        &self,
        act: impl FnOnce(&Domain) -> Answer<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let id = self.config.id.clone();
        blocking(move || with_domain(&id, act)).await
    }

    /// The QEMU is not the keeper's child, so only libvirt's log tells how it ended.
    async fn ending(&self) -> Result<()> {
        for _ in 0..50 {
            if self.act(|_| Ok(())).await?.is_none() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        let said = bounded_log::tail(&Path::new(LOG_FILES).join(name(&self.config.id) + ".log"));
        if said.ends_with("reason=crashed") || said.ends_with("reason=failed") {
            let last: Vec<_> = said.lines().rev().take(3).collect();
            bounded_log::Writer::open(VMM_LOG)?.write(last.into_iter().rev().collect::<Vec<_>>().join("\n").as_bytes());
            bail!("QEMU crashed");
        }
        Ok(())
    }
}

#[tonic::async_trait(?Send)]
impl Vmm for Libvirt<'_> {
    async fn create(&self) -> Result<()> {
        let config = self.config;
        let domain = xml::domain(self.config, &self.sandbox.home)?;
        open_state_directory().context(STATE)?;
        let create = move |libvirt: &Connect| Domain::create_xml(libvirt, &domain, VIR_DOMAIN_START_PAUSED).map(drop);
        blocking(move || Ok(with_connection(create)??)).await.context("libvirt cannot start it")?;

        let pid =
            sysfs::number(Path::new(PID_FILES), &(name(&config.id) + ".pid")).context("libvirt wrote no pid file")?;
        self.qemu
            .send_replace(Some(Process::open(Pid::from_raw(pid as i32).context("libvirt wrote a bad pid")?)?.into()));
        for tap in config.taps() {
            crate::net::tap::take_from_process(tap, pid as i32).await?;
        }
        Ok(())
    }

    async fn boot(&self) -> Result<()> {
        self.act(Domain::resume).await.map(drop)
    }

    async fn connect_agent(&self) -> io::Result<UnixStream> {
        self.sandbox.connect(CHANNEL_SOCKET).await
    }

    async fn press_power_button(&self) -> Result<()> {
        self.act(|domain| domain.shutdown_flags(VIR_DOMAIN_SHUTDOWN_ACPI_POWER_BTN)).await.map(drop)
    }

    async fn plug(&self, volume: &Volume) -> Result<()> {
        let disk = xml::volume(self.config, &self.sandbox.home, volume);
        self.act(move |domain| domain.attach_device(&disk)).await.map(drop)
    }

    async fn unplug(&self, volume: &Volume) -> Result<()> {
        let disk = xml::volume(self.config, &self.sandbox.home, volume);
        // It fails if an earlier request is pending or done.
        self.act(move |domain| domain.detach_device(&disk)).await.ok();
        while self.act(|domain| domain.get_xml_desc(0)).await?.is_some_and(|now| now.contains(&volume.id)) {
            tokio::time::sleep(UNPLUG_POLL).await;
        }
        Ok(())
    }

    async fn resize(&self, volume: &Volume, bytes: u64) -> Result<()> {
        let target = xml::target(volume);
        self.act(move |domain| domain.block_resize(&target, bytes, VIR_DOMAIN_BLOCK_RESIZE_BYTES)).await.map(drop)
    }

    async fn check_guest(&self) -> Result<()> {
        let resume = |domain: &Domain| {
            let is_starved = domain.get_state()? == (VIR_DOMAIN_PAUSED, VIR_DOMAIN_PAUSED_IOERROR as i32);
            if is_starved { domain.resume().map(drop) } else { Ok(()) }
        };
        self.act(resume).await.map(drop)
    }

    /// By signal, which works while libvirt is down too. A domain that is still being made goes in the clean-up.
    fn kill(&self) {
        self.is_killed.send_replace(true);
        self.qemu.borrow().iter().for_each(|qemu| qemu.signal(Signal::KILL));
    }

    async fn exit(&self) -> Result<()> {
        if *self.is_killed.borrow() && self.qemu.borrow().is_none() {
            return Ok(());
        }
        let qemu = self.qemu.subscribe().wait_for(Option::is_some).await?.clone();
        qemu.context("it was just seen")?.exit().await;
        if *self.is_killed.borrow() { Ok(()) } else { self.ending().await }
    }
}
