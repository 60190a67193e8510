//! The libvirt back end. Each VM is a transient domain, which is only ever looked up by a UUID derived from the VM's
//! id.

mod xml;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use gpucloud_common::hash::sha256;
use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use tokio::sync::watch;
use virt::connect::Connect;
use virt::domain::Domain;
use virt::error::ErrorNumber;
use virt::sys::{
    VIR_DOMAIN_BLOCK_RESIZE_BYTES, VIR_DOMAIN_PAUSED, VIR_DOMAIN_PAUSED_IOERROR, VIR_DOMAIN_SHUTDOWN_ACPI_POWER_BTN,
    VIR_DOMAIN_START_PAUSED,
};

use super::qemu_suspend::{self, Monitor};
use super::*;
use crate::command::blocking;
use crate::data_dir::VMM_LOG;
use crate::process::Process;
use crate::qemu_version::QemuVersion;
use crate::{bounded_log, sysfs};

const URI: &str = "qemu:///system";
/// libvirt 8.7 is the first release that has `maxphysaddr`.
const MIN_VERSION: u32 = 8_007_000;
const STATE_DIR: &str = "/var/lib/libvirt/qemu";
const PID_FILES: &str = "/run/libvirt/qemu";
const LOG_FILES: &str = "/var/log/libvirt/qemu";

fn domain_name(vm_id: &str) -> String {
    format!("gpucloud-{vm_id}")
}

fn domain_uuid(vm_id: &str) -> String {
    let digits = hex::encode(&sha256(domain_name(vm_id).as_bytes())[..16]);
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
}

type LibvirtResult<T> = Result<T, virt::error::Error>;

/// Connects anew for each call, so that a restart of libvirt does no harm.
fn with_connection<T>(act: impl FnOnce(&Connect) -> T) -> Result<T> {
    // Without this, libvirt would also print each error to stderr.
    virt::error::clear_error_callback();
    let mut connection = Connect::open(Some(URI))
        .with_context(|| format!("cannot reach libvirt at {URI}; install and start libvirtd"))?;
    let outcome = act(&connection);
    connection.close().ok();
    Ok(outcome)
}

/// Returns libvirt's name with its version, and the version of the QEMU that libvirt runs.
pub fn versions() -> Result<(String, QemuVersion)> {
    let number = with_connection(Connect::get_lib_version)??;
    let version = format!("libvirt {}.{}", number / 1_000_000, number / 1000 % 1000);
    anyhow::ensure!(number >= MIN_VERSION, "{version} is too old; install 8.7 or later");
    let qemu = with_connection(Connect::get_hyp_version)??;
    Ok((version, QemuVersion { major: qemu / 1_000_000, minor: qemu / 1000 % 1000 }))
}

/// Calls `act` on the VM's domain. Returns `None` if the domain does not exist.
fn with_domain<T>(vm_id: &str, act: impl FnOnce(&Domain) -> LibvirtResult<T>) -> Result<Option<T>> {
    match with_connection(|libvirt| act(&Domain::lookup_by_uuid_string(libvirt, &domain_uuid(vm_id))?))? {
        Err(error) if error.code() == ErrorNumber::NoDomain => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

pub fn destroy(vm_id: &str) -> Result<()> {
    // Destroying fails for a domain that is just ending by itself, which is no error.
    if let Err(error) = with_domain(vm_id, Domain::destroy)
        && with_domain(vm_id, Domain::is_active)? == Some(true)
    {
        return Err(error);
    }
    fs::remove_file(Path::new(LOG_FILES).join(domain_name(vm_id) + ".log")).ok();
    Ok(())
}

/// Lets the VMMs' users pass through libvirt's state directory, without letting them list it.
///
/// Debian closes the directory to all but libvirt's own user, but each domain has its key below it.
fn open_state_directory() -> io::Result<()> {
    let mode = fs::metadata(STATE_DIR)?.permissions().mode();
    if mode & 0o001 == 0 { fs::set_permissions(STATE_DIR, fs::Permissions::from_mode(mode | 0o001)) } else { Ok(()) }
}

pub struct Libvirt<'a> {
    config: &'a VmConfig,
    sandbox: &'a Sandbox,
    /// The domain's description.
    xml: String,
    /// The QEMU process, once libvirt has started it.
    qemu: watch::Sender<Option<std::rc::Rc<Process>>>,
    is_killed: watch::Sender<bool>,
}

impl<'a> Libvirt<'a> {
    pub fn new(config: &'a VmConfig, sandbox: &'a Sandbox, start: Start) -> Result<Self> {
        let xml = xml::domain(config, &sandbox.home, start)?;
        Ok(Self { config, sandbox, xml, qemu: watch::Sender::new(None), is_killed: watch::Sender::new(false) })
    }

    async fn call_domain<T: Send + 'static>(
        &self,
        act: impl FnOnce(&Domain) -> LibvirtResult<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let id = self.config.id.clone();
        blocking(move || with_domain(&id, act)).await
    }

    /// Fails if QEMU crashed. QEMU is not the keeper's child, so only libvirt's log tells how it ended.
    async fn check_exit(&self) -> Result<()> {
        for _ in 0..50 {
            if self.call_domain(|_| Ok(())).await?.is_none() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        let domain_log = bounded_log::tail(&Path::new(LOG_FILES).join(domain_name(&self.config.id) + ".log"));
        if domain_log.ends_with("reason=crashed") || domain_log.ends_with("reason=failed") {
            let last: Vec<_> = domain_log.lines().rev().take(3).collect();
            bounded_log::Writer::open(VMM_LOG)?.write(last.into_iter().rev().collect::<Vec<_>>().join("\n").as_bytes());
            bail!("QEMU crashed");
        }
        Ok(())
    }
}

impl Monitor for Libvirt<'_> {
    async fn execute(&self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments}).to_string();
        let exchange = async {
            let reply = self.call_domain(move |domain| domain.qemu_monitor_command(&request, 0)).await?;
            qmp::result_of(serde_json::from_str(&reply.context("the VM's QEMU has exited")?)?)
        };
        exchange.await.with_context(|| format!("QEMU did not carry out {command}"))
    }

    fn sandbox(&self) -> &Sandbox {
        self.sandbox
    }

    fn home(&self) -> &Path {
        &self.sandbox.home
    }

    fn user(&self) -> Option<u32> {
        self.config.user
    }
}

#[tonic::async_trait(?Send)]
impl Vmm for Libvirt<'_> {
    async fn create(&self) -> Result<()> {
        let config = self.config;
        let domain = self.xml.clone();
        open_state_directory().context(STATE_DIR)?;
        let create = move |libvirt: &Connect| Domain::create_xml(libvirt, &domain, VIR_DOMAIN_START_PAUSED).map(drop);
        blocking(move || Ok(with_connection(create)??)).await.context("libvirt cannot start the VM")?;

        let pid = sysfs::read_number(Path::new(PID_FILES), &(domain_name(&config.id) + ".pid"))
            .context("libvirt wrote no pid file")?;
        let qemu = Process::open(Pid::from_raw(pid as i32).context("libvirt wrote a bad pid")?)?;
        self.qemu.send_replace(Some(qemu.into()));
        for tap in config.taps() {
            crate::net::tap::take_from_process(tap, pid as i32).await?;
        }
        Ok(())
    }

    async fn boot(&self) -> Result<()> {
        self.call_domain(Domain::resume).await.map(drop)
    }

    async fn connect_agent(&self) -> io::Result<UnixStream> {
        self.sandbox.connect(CHANNEL_SOCKET).await
    }

    async fn press_power_button(&self) -> Result<()> {
        self.call_domain(|domain| domain.shutdown_flags(VIR_DOMAIN_SHUTDOWN_ACPI_POWER_BTN)).await.map(drop)
    }

    async fn plug(&self, volume: &Volume) -> Result<()> {
        let disk = xml::volume(self.config, &self.sandbox.home, volume);
        self.call_domain(move |domain| domain.attach_device(&disk)).await.map(drop)
    }

    async fn unplug(&self, volume: &Volume) -> Result<()> {
        let disk = xml::volume(self.config, &self.sandbox.home, volume);
        // This call fails if an earlier request is pending or done.
        self.call_domain(move |domain| domain.detach_device(&disk)).await.ok();
        while self.call_domain(|domain| domain.get_xml_desc(0)).await?.is_some_and(|now| now.contains(&volume.id)) {
            tokio::time::sleep(UNPLUG_POLL).await;
        }
        Ok(())
    }

    async fn resize(&self, volume: &Volume, bytes: u64) -> Result<()> {
        let target = xml::target(volume);
        self.call_domain(move |domain| domain.block_resize(&target, bytes, VIR_DOMAIN_BLOCK_RESIZE_BYTES))
            .await
            .map(drop)
    }

    async fn check_guest(&self) -> Result<()> {
        let resume = |domain: &Domain| {
            let is_paused_by_full_disk = domain.get_state()? == (VIR_DOMAIN_PAUSED, VIR_DOMAIN_PAUSED_IOERROR as i32);
            if is_paused_by_full_disk { domain.resume().map(drop) } else { Ok(()) }
        };
        self.call_domain(resume).await.map(drop)
    }

    async fn check_can_save(&self) -> Result<()> {
        qemu_suspend::check_can_save(self).await
    }

    async fn machine_type(&self) -> Result<Option<String>> {
        qemu_suspend::machine_type(self).await
    }

    async fn save(&self, file: Writer) -> Result<Writer> {
        qemu_suspend::save(self, file).await
    }

    async fn load(&self, volumes: &[Volume], file: Reader) -> Result<()> {
        qemu_suspend::load(self, volumes, file).await
    }

    async fn unplug_cards(&self) -> Result<()> {
        qemu_suspend::unplug_cards(self).await?;
        // libvirt would refuse the cards to another domain until it has noticed too.
        while self.call_domain(|domain| domain.get_xml_desc(0)).await?.is_some_and(|now| now.contains("<hostdev")) {
            tokio::time::sleep(UNPLUG_POLL).await;
        }
        Ok(())
    }

    async fn plug_cards(&self) -> Result<()> {
        for card in xml::cards(&self.config.layout) {
            self.call_domain(move |domain| domain.attach_device(&card)).await?;
        }
        Ok(())
    }

    fn pid(&self) -> Option<i32> {
        self.qemu.borrow().as_ref().map(|qemu| qemu.pid())
    }

    /// Kills QEMU with a signal, which works even while libvirt is down. A domain that is still being created is
    /// destroyed by the clean-up instead.
    fn kill(&self) {
        self.is_killed.send_replace(true);
        if let Some(qemu) = &*self.qemu.borrow() {
            qemu.signal(Signal::KILL);
        }
    }

    async fn wait_for_exit(&self) -> Result<()> {
        if *self.is_killed.borrow() && self.qemu.borrow().is_none() {
            return Ok(());
        }
        let qemu = self.qemu.subscribe().wait_for(Option::is_some).await?.clone();
        qemu.context("libvirt has started no QEMU")?.wait_for_exit().await;
        if *self.is_killed.borrow() { Ok(()) } else { self.check_exit().await }
    }
}
