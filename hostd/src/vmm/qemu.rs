//! The QEMU back end.

use std::cell::Cell;
use std::fs;
use std::path::Path;

use anyhow::Context;
use gpucloud_agent::PORT_NAME;
use gpucloud_api::v1::manifest::Firmware;
use gpucloud_common::guest::{GATEWAY, NETWORK, PREFIX_LENGTH, RESOLVER};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};
use serde_json::json;

use super::jail::Child;
use super::layout::{Port, Slot};
use super::*;
use crate::data_dir::{CONSOLE_LOG, DISK, SSH_PORT, image_part_path};
use crate::{bounded_log, sysfs};

type Options = Vec<(&'static str, String)>;

pub struct Qemu<'a> {
    config: &'a VmConfig,
    sandbox: &'a Sandbox,
    child: Child,
    /// An offset in the console log.
    last_reset_at: Cell<u64>,
}

impl<'a> Qemu<'a> {
    pub fn spawn(config: &'a VmConfig, sandbox: &'a Sandbox) -> Result<Self> {
        let options = [basics(config), boot(&config.image), memory(config), cards(config)].concat();
        let options = options.into_iter().flat_map(|(option, value)| [option.to_owned(), value]);
        let arguments = ["-nodefaults", "-no-user-config", "-S"].map(String::from).into_iter().chain(options);
        Ok(Self {
            config,
            sandbox,
            child: Child::spawn(config, sandbox, arguments.collect())?,
            last_reset_at: Cell::new(0),
        })
    }

    /// By the threads' names: the ids that QEMU gives are those of its own process namespace.
    fn pin_vcpus(&self) -> Result<()> {
        let tasks = PathBuf::from(format!("/proc/{}/task", self.child.pid.as_raw_nonzero()));
        for task in sysfs::names(&tasks) {
            let name = sysfs::value(&tasks.join(&task), "comm").unwrap_or_default();
            let vcpu = name.strip_prefix("CPU ").and_then(|rest| rest.split('/').next()?.parse().ok());
            let node = self.config.layout.nodes.iter().find(|node| vcpu.is_some_and(|vcpu| node.vcpus.contains(&vcpu)));
            if let Some(node) = node.filter(|node| !node.host_cpus.is_empty()) {
                let mut cpus = CpuSet::new();
                node.host_cpus.iter().for_each(|cpu| cpus.set(*cpu as usize));
                sched_setaffinity(Pid::from_raw(task.parse()?), &cpus).context("cannot pin its vCPUs")?;
            }
        }
        Ok(())
    }

    /// In software emulation, one CPU can go on running code that another has changed. Linux patches itself as it
    /// boots, and now and then dies of that. One thread for all CPUs would avoid it, at half the speed.
    fn has_hit_emulation_panic(&self) -> io::Result<bool> {
        let (bytes, end) = bounded_log::read_from(Path::new(CONSOLE_LOG), self.last_reset_at.get(), 64 << 10)?;
        let text = String::from_utf8_lossy(&bytes);
        let is_dead = text.trim_end().lines().last().is_some_and(|last| last.contains("end Kernel panic"));
        let has_tripped = is_dead && text.contains("int3: 0000");
        if has_tripped {
            self.last_reset_at.set(end);
        }
        Ok(has_tripped)
    }

    /// QEMU picked the port, so that no other program could take it first. Only its human monitor tells which.
    async fn note_ssh_port(&self) -> Result<()> {
        let table =
            qmp::execute(self.sandbox, "human-monitor-command", json!({"command-line": "info usernet"})).await?;
        let row = table.as_str().and_then(|table| table.lines().find(|row| row.contains("HOST_FORWARD")));
        // The columns are protocol, descriptor, source address, source port, and more.
        let port = row.and_then(|row| row.split_whitespace().nth(3)).context("QEMU forwards no port to SSH")?;
        Ok(fs::write(SSH_PORT, port)?)
    }
}

/// No option holds a user's free text or a path of the operator's, so nothing needs QEMU's escaping.
fn basics(config: &VmConfig) -> Options {
    let (accel, cpu) = match config.accel {
        // The host's address width leaves room for large BARs. A limit of 0 is none.
        Accel::Kvm => (
            "kvm",
            format!("host,host-phys-bits=on,host-phys-bits-limit={}", config.layout.max_address_bits.unwrap_or(0)),
        ),
        // The default translation cache grows to 1 GiB.
        Accel::Tcg => ("tcg,tb-size=256", "max".to_owned()),
    };
    let cpu = if config.allows_nesting { cpu } else { format!("{cpu},vmx=off,svm=off") };
    let tap = |id, Tap { name, .. }: &Tap| format!("tap,id={id},ifname={name},script=no,downscript=no");
    let throttling = match config.disk_limits {
        DiskLimits { bytes_per_s: 0, operations_per_s: 0 } => String::new(),
        DiskLimits { bytes_per_s, operations_per_s } => format!(
            ",throttling.group={DISK_GROUP},throttling.bps-total={bytes_per_s},throttling.iops-total={operations_per_s}"
        ),
    };
    let netdev = match &config.nic {
        Nic::Taps { taps, .. } => tap("net", &taps[0]),
        Nic::User { egress } => format!(
            "user,id=net,ipv6=off,net={NETWORK}/{PREFIX_LENGTH},host={GATEWAY},dns={RESOLVER},restrict={},\
             hostfwd=tcp:127.0.0.1:0-{}:22",
            if *egress { "off" } else { "on" },
            config.address
        ),
    };
    let listen = |id, socket| format!("socket,id={id},path={},server=on,wait=off", Sandbox::socket(socket));
    // Linux takes the cores of one socket to be of one node.
    let sockets = if config.layout.nodes.len() > 1 { config.vcpus } else { 1 };
    let mut options = vec![
        ("-name", format!("{},debug-threads=on", config.id)),
        ("-machine", "q35,smm=off,sata=off,smbus=off,vmport=off".into()),
        ("-accel", accel.into()),
        ("-cpu", cpu),
        ("-smp", format!("{},sockets={sockets}", config.vcpus)),
        ("-display", "none".into()),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny".into()),
        ("-qmp", format!("unix:{},server=on,wait=off", Sandbox::socket(qmp::SOCKET))),
        ("-chardev", listen("console", SERIAL_SOCKET)),
        ("-serial", "chardev:console".into()),
        ("-chardev", listen("agent", CHANNEL_SOCKET)),
        ("-device", "virtio-serial-pci,max_ports=2".into()),
        ("-device", format!("virtserialport,chardev=agent,name={PORT_NAME}")),
        ("-drive", format!("id=root,if=none,file={DISK},format=qcow2,discard=unmap,werror=enospc{throttling}")),
        ("-device", "virtio-blk-pci,drive=root,bootindex=1".into()),
        ("-drive", format!("id=handover,if=none,file={HANDOVER_DISK},format=raw,readonly=on")),
        ("-device", "virtio-blk-pci,drive=handover".into()),
        ("-device", format!("pci-bridge,id={VOLUMES_DIR},chassis_nr=1,addr={VOLUME_BRIDGE_SLOT:x}")),
        ("-netdev", netdev),
        ("-device", format!("virtio-net-pci,netdev=net,mac={},romfile=", crate::net::mac_of(config.address))),
    ];
    if let Some(lan) = config.taps().get(1) {
        options.push(("-netdev", tap("lan", lan)));
        options.push(("-device", format!("virtio-net-pci,netdev=lan,mac={},romfile=,addr={LAN_SLOT:x}", lan.mac)));
    }
    for (index, tag) in config.share_tags().enumerate() {
        let (slot, function) = Share::slot_and_function(index);
        options.push(("-chardev", format!("socket,id=share{index},path={}", Share::socket(index))));
        options.push((
            "-device",
            format!("vhost-user-fs-pci,chardev=share{index},tag={tag},addr={slot}.{function},multifunction=on"),
        ));
    }
    options
}

fn boot(image: &PinnedImage) -> Options {
    // Some images' GRUB fails without a screen. This one is not on the PCI bus, where it would pass for a GPU.
    let screen = ("-device", "ramfb".to_owned());
    match image.firmware() {
        Firmware::Bios => vec![screen],
        Firmware::Uefi => vec![screen, ("-bios", UEFI_FIRMWARE.into())],
        Firmware::NoFirmware => vec![
            ("-kernel", image_part_path(&image.kernel)),
            ("-initrd", image_part_path(&image.initramfs)),
            ("-append", KERNEL_COMMAND_LINE.into()),
        ],
    }
}

fn memory(config: &VmConfig) -> Options {
    let layout = &config.layout;
    let mut options = vec![("-m", layout.memory_mib().to_string())];
    for (index, node) in layout.nodes.iter().enumerate() {
        let backing = match layout.hugepage_mib {
            Some(page_mib) => {
                format!("memfd,hugetlb=on,hugetlbsize={page_mib}M,prealloc=on,prealloc-threads={}", node.vcpus.len())
            }
            None if config.shares_memory() => "memfd".to_owned(),
            None => "ram".to_owned(),
        };
        let place = node.host_node.map(|node| format!(",host-nodes={node},policy=bind")).unwrap_or_default();
        options.push(("-object", format!("memory-backend-{backing},id=node{index},size={}M{place}", node.memory_mib)));
        options.push(match layout.nodes.len() {
            1 => ("-machine", "memory-backend=node0".to_owned()),
            _ => ("-numa", format!("node,memdev=node{index},cpus={}-{}", node.vcpus.start, node.vcpus.end - 1)),
        });
    }
    options
}

fn cards(config: &VmConfig) -> Options {
    let layout = &config.layout;
    if !layout.has_real_cards() {
        return layout.slots().map(|_| ("-device", "bochs-display,romfile=".to_owned())).collect();
    }
    let mut options = vec![
        ("-global", format!("q35-pcihost.pci-hole64-size={}M", layout.mmio_window_mib())),
        // Volumes are plugged through ACPI. SeaBIOS would put this controller's BAR before the cards', and misalign them.
        ("-global", "pci-bridge.shpc=off".to_owned()),
    ];
    if config.image.firmware() == Firmware::Uefi {
        options.push(("-fw_cfg", format!("name=opt/ovmf/X-PciMmio64Mb,string={}", layout.mmio_window_mib())));
    }
    let bus = |number| if number == 0 { "pcie.0".to_owned() } else { format!("bridge{number}") };
    for (number, bridge) in (1..).zip(layout.pcie_tree()) {
        let place = format!("id={},bus={},addr={:x}.{}", bus(number), bus(bridge.parent), bridge.slot, bridge.function);
        match bridge.port {
            Port::Expander { node, bus_number } => {
                options.push(("-device", format!("pxb-pcie,numa_node={node},bus_nr={bus_number},{place}")));
            }
            Port::Root(slot) => {
                let window = slot.window_mib().map(|mib| format!(",pref64-reserve={mib}M")).unwrap_or_default();
                options.push(("-device", format!("pcie-root-port,chassis={number},multifunction=on,{place}{window}")));
                options.extend(functions(slot, &bus(number)));
            }
        }
    }
    options
}

fn functions(slot: &Slot, bus: &str) -> Options {
    let multifunction = if slot.functions.len() > 1 { "on" } else { "off" };
    let function = |(number, path): (usize, &PathBuf)| {
        let clique = slot.clique.filter(|_| number == 0).map(|clique| format!(",x-nv-gpudirect-clique={clique}"));
        let place = format!("bus={bus},addr=0.{number},multifunction={multifunction}");
        ("-device", format!("vfio-pci,sysfsdev={},{place},rombar=0{}", path.display(), clique.unwrap_or_default()))
    };
    slot.functions.iter().enumerate().map(function).collect()
}

#[tonic::async_trait(?Send)]
impl Vmm for Qemu<'_> {
    async fn create(&self) -> Result<()> {
        qmp::execute(self.sandbox, "query-status", json!({})).await?;
        if matches!(self.config.nic, Nic::User { .. }) {
            self.note_ssh_port().await?;
        }
        self.pin_vcpus()
    }

    async fn boot(&self) -> Result<()> {
        qmp::execute(self.sandbox, "cont", json!({})).await.map(drop)
    }

    async fn connect_agent(&self) -> io::Result<UnixStream> {
        self.sandbox.connect(CHANNEL_SOCKET).await
    }

    async fn press_power_button(&self) -> Result<()> {
        qmp::execute(self.sandbox, "system_powerdown", json!({})).await.map(drop)
    }

    async fn plug(&self, volume @ Volume { id, slot }: &Volume) -> Result<()> {
        let file = json!({"driver": "file", "filename": volume.path(), "discard": "unmap"});
        qmp::execute(
            self.sandbox,
            "blockdev-add",
            json!({"driver": "raw", "node-name": id, "discard": "unmap", "file": file}),
        )
        .await?;
        let device = json!({
            "driver": "virtio-blk-pci", "id": id, "drive": id, "serial": id, "werror": "enospc",
            "bus": VOLUMES_DIR, "addr": format!("{slot:x}"),
        });
        if let Err(error) = qmp::execute(self.sandbox, "device_add", device).await {
            return qmp::execute(self.sandbox, "blockdev-del", json!({"node-name": id})).await.and(Err(error));
        }
        if self.config.disk_limits != DiskLimits::default() {
            let DiskLimits { bytes_per_s, operations_per_s } = self.config.disk_limits;
            let limits = json!({
                "id": format!("{id}/virtio-backend"), "group": DISK_GROUP,
                "bps": bytes_per_s, "bps_rd": 0, "bps_wr": 0, "iops": operations_per_s, "iops_rd": 0, "iops_wr": 0,
            });
            if let Err(error) = qmp::execute(self.sandbox, "block_set_io_throttle", limits).await {
                return self.unplug(volume).await.and(Err(error));
            }
        }
        Ok(())
    }

    async fn unplug(&self, Volume { id, .. }: &Volume) -> Result<()> {
        // It fails if an earlier request is pending or done. The node stays in use for as long as the device is there.
        qmp::execute(self.sandbox, "device_del", json!({"id": id})).await.ok();
        let is_ours = |node: &serde_json::Value| node["node-name"] == **id;
        loop {
            qmp::execute(self.sandbox, "blockdev-del", json!({"node-name": id})).await.ok();
            let nodes = qmp::execute(self.sandbox, "query-named-block-nodes", json!({"flat": true})).await?;
            if !nodes.as_array().context("QEMU lists no disks")?.iter().any(is_ours) {
                return Ok(());
            }
            tokio::time::sleep(UNPLUG_POLL).await;
        }
    }

    async fn resize(&self, volume: &Volume, bytes: u64) -> Result<()> {
        qmp::execute(self.sandbox, "block_resize", json!({"node-name": volume.id, "size": bytes})).await.map(drop)
    }

    async fn check_guest(&self) -> Result<()> {
        if self.config.accel == Accel::Tcg && self.has_hit_emulation_panic()? {
            qmp::execute(self.sandbox, "system_reset", json!({})).await?;
        }
        if qmp::execute(self.sandbox, "query-status", json!({})).await?["status"] == "io-error" {
            self.boot().await
        } else {
            Ok(())
        }
    }

    fn kill(&self) {
        self.child.kill();
    }

    async fn exit(&self) -> Result<()> {
        self.child.exit().await
    }
}
