//! The rig: a software-emulated server with an IOMMU, nested KVM and PCI cards, in which the real daemon runs as root.
//!
//! Each card is a `bochs-display` (1234:1111) with an audio function, behind a root port, in an IOMMU group of its own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use gpucloud_common::{files, openssh};
use rustix::io::{FdFlags, fcntl_setfd};
use serde_json::Value;

use crate::stand_in::{Cards, driver};
use crate::{Background, Run, Sandbox, built_image, eventually, image_cache, program, run};

const SSH_PORT: u16 = 2223;
const MONITOR_PORT: u16 = 4444;
/// This environment variable has the path of a cloud-hypervisor program that runs on Debian 13.
const CLOUD_HYPERVISOR_VARIABLE: &str = "GPUCLOUD_TEST_CLOUD_HYPERVISOR";
const FAKETIME: &str = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1";
/// A nested guest's timer interrupt takes about as long as its period, so in real time two guests get little else done.
const SLOW_CLOCK: &str = "+0 x0.25";
/// While a nested guest runs, an interrupt now and then goes missing until the next interrupt comes. No interrupt would
/// follow that of a one-shot timer, so the timer is periodic.
const KERNEL_COMMAND_LINE: &str = "console=ttyS0 quiet cryptomgr.notests net.ifnames=0 intel_iommu=on iommu=pt \
    no_timer_check nohz=off highres=off";
/// QEMU 7.2 can leave garbage in the flags after `cmpxchg16b`, which nested guests then die of.
const CPU: &str = "EPYC,+svm,+npt,-cx16";
/// QEMU drops an interrupt that comes while the IOMMU is telling a stand-in card of a change. Without virtio's event
/// index the next interrupt makes up for it, and these reads ensure that there is a next one.
const KEEP_DISKS_INTERRUPTING: &str = "systemd-run -q sh -c 'while sleep 3; do
    dd if=/dev/vda count=1 iflag=direct & dd if=/dev/vdc count=1 iflag=direct & done >/dev/null 2>&1'";
const CONFIG: &str = "image_cache = 'cache'
boot_timeout = '15m'
no_egress = true
gpu_models = [{ name = 'rigcard', pci_ids = ['1234:1111'], vram_mib = 16 }]
";

pub struct Rig {
    qemu: Background,
    sandbox: Sandbox,
}

/// What kind of rig to boot.
struct BootOptions<'a> {
    /// Further options for QEMU.
    hardware: &'a str,
    clock: &'a str,
    /// The image that the rig itself boots.
    system: &'a str,
    /// The images that its guests can boot.
    images: &'a [&'a str],
    /// QEMU inherits these sockets, which lead to the stand-in cards.
    sockets: Vec<OwnedFd>,
}

impl Default for BootOptions<'_> {
    fn default() -> Self {
        Self { hardware: "", clock: SLOW_CLOCK, system: "rig", images: &["base"], sockets: Vec::new() }
    }
}

fn add_programs_for(vmm: &str, payload: &Path) {
    add_programs(payload);
    driver::write_archive(payload);
    if vmm == "cloud-hypervisor" {
        let path = env::var(CLOUD_HYPERVISOR_VARIABLE);
        let path = path.unwrap_or_else(|_| panic!("set {CLOUD_HYPERVISOR_VARIABLE} to that program's path"));
        fs::copy(&path, payload.join("cloud-hypervisor")).unwrap_or_else(|error| panic!("{path}: {error}"));
    }
}

fn add_programs(payload: &Path) {
    for name in ["gpucloudd", "gcloudctl"] {
        fs::copy(program(name), payload.join(name)).unwrap();
    }
}

impl Rig {
    /// Returns QEMU's options for a card named `id` on the bus of the port `port`.
    fn card(id: &str, port: &str) -> String {
        format!(
            "-device bochs-display,id={id},bus={port},addr=0.0,multifunction=on,romfile= \
             -device ich9-intel-hda,bus={port},addr=0.1 "
        )
    }

    /// Returns QEMU's options for `count` cards. Card N, counted from 1, is `cardN` at 0000:0N:00.0, below `portN`.
    pub fn cards(count: usize) -> String {
        let slot = |n| {
            format!(
                "-device pcie-root-port,id=port{n},chassis={n} {}",
                Self::card(&format!("card{n}"), &format!("port{n}"))
            )
        };
        (1..=count).map(slot).collect()
    }

    /// Boots a rig like [`boot`](Self::boot), and adds cloud-hypervisor to its programs if `vmm` names that VMM.
    pub fn for_vmm(vmm: &str, hardware: &str) -> Self {
        Self::boot_with(BootOptions { hardware, ..BootOptions::default() }, |payload| add_programs_for(vmm, payload))
    }

    /// Boots a rig, with `hardware` as further options for QEMU. Its /mnt has the programs, the base image and
    /// `cloud.toml`.
    pub fn boot(hardware: &str) -> Self {
        Self::boot_with(BootOptions { hardware, ..BootOptions::default() }, add_programs)
    }

    /// Boots a rig whose guests have `image` in place of the base image.
    pub fn with_image(hardware: &str, image: &str) -> Self {
        Self::boot_with(BootOptions { hardware, images: &[image], ..BootOptions::default() }, add_programs)
    }

    /// Boots a rig whose clock is not slowed, for a test that boots no VM and waits for the daemon's deadlines.
    pub fn boot_in_real_time(hardware: &str) -> Self {
        Self::boot_with(BootOptions { hardware, clock: "+0", ..BootOptions::default() }, add_programs)
    }

    /// Boots a rig whose clock is not slowed, and copies the running program to its /mnt too.
    pub fn boot_with_own_program(hardware: &str) -> Self {
        Self::boot_with(BootOptions { hardware, clock: "+0", ..BootOptions::default() }, |payload| {
            let own = env::current_exe().unwrap();
            fs::copy(&own, payload.join(own.file_name().unwrap())).unwrap();
            add_programs(payload);
        })
    }

    /// Boots a server with stand-in cards, whose CPU and IOMMU have `address_bits`. Its guests' image is `stand-in`.
    pub fn server(cards: &Cards, address_bits: u32, vmm: &str) -> Self {
        let (devices, sockets) = cards.plug_in();
        // 39 bits mean a desktop, whose first card shows the console. A server has a management chip for that.
        let is_desktop = address_bits == 39;
        let board = if is_desktop { "" } else { "-global intel-iommu.aw-bits=48 -device cirrus-vga,romfile=" };
        let hardware =
            format!("-m 7G -cpu {CPU},phys-bits={address_bits} -global virtio-device.event_idx=off {board} {devices}");
        let boot_options = BootOptions {
            hardware: &hardware,
            system: "server",
            images: &["base", "stand-in"],
            sockets,
            ..BootOptions::default()
        };
        let rig = Self::boot_with(boot_options, |payload| add_programs_for(vmm, payload));
        rig.sh(KEEP_DISKS_INTERRUPTING).ok();
        // Every CPU with 39 address bits is Intel's, and SeaBIOS believes that width only of those.
        let vendor = if is_desktop { "-global host-x86_64-cpu.vendor=GenuineIntel" } else { "" };
        // QEMU would enter each page of a card's BARs into the IOMMU, which under emulation takes an hour for 128 GiB.
        rig.sh(&format!(
            r#"printf '#!/bin/sh\nexec /usr/bin/qemu-system-x86_64 "$@" -global vfio-pci.x-no-mmap=on {vendor}\n' |
            install /dev/stdin /usr/local/bin/qemu-system-x86_64"#
        ))
        .ok();
        rig
    }

    /// Boots a rig without the programs. For each version N of `versions`, /mnt/N has the programs' Debian packages.
    pub fn with_packages(hardware: &str, versions: &[&str]) -> Self {
        let rig = Self::boot_with(BootOptions { hardware, ..BootOptions::default() }, |payload| {
            for version in versions {
                let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/build-debs"));
                build.arg(program("gpucloudd").parent().unwrap()).arg(payload.join(version)).arg(version);
                // Unpacking xz would take the rig minutes.
                run(build.env("DPKG_DEB_COMPRESSOR_TYPE", "none")).ok();
            }
        });
        rig.sh("resize2fs /dev/vda").ok();
        rig
    }

    /// Boots a rig. `add` puts files into the directory that becomes the rig's /mnt.
    fn boot_with(boot_options: BootOptions, add: impl FnOnce(&Path)) -> Self {
        let BootOptions { hardware, clock, system, images, sockets } = boot_options;
        let sandbox = Sandbox::enter();
        let image = built_image(system);
        images.iter().for_each(|image| sandbox.copy_image(image, "payload/cache"));
        sandbox.write("payload/cloud.toml", CONFIG);
        add(&sandbox.path("payload"));
        for (name, digest) in ["root", "kernel", "initramfs"].into_iter().zip(image.parts()) {
            std::os::unix::fs::symlink(image_cache().blob(digest), sandbox.path(name)).unwrap();
        }
        // One key serves as the rig's host key and as the test's login key.
        let key = openssh::generate_private_key();
        let public = openssh::public_half(&key).unwrap().line;
        files::write_private(&sandbox.path("ssh_host_key"), key).unwrap();
        sandbox.write("known_hosts", format!("* {public}\n"));
        sandbox.write("authorized_keys", public);
        sandbox.write("agent", include_str!("rig-agent.sh"));
        sandbox.sh("chmod 755 agent; chmod 644 authorized_keys
            tar -cf handover.tar agent ssh_host_key authorized_keys
            mke2fs -q -t ext4 -d payload payload.img 32G; rm -r payload
            qemu-img create -q -f qcow2 -F raw -b root root.qcow2 8G");

        let machine = format!(
            "-nodefaults -display none -accel tcg,tb-size=512 -cpu {CPU} -machine q35 -m 4096 -smp 1 \
             -device intel-iommu,intremap=on,caching-mode=on -serial file:console.log \
             -kernel kernel -initrd initramfs \
             -drive id=a,file=root.qcow2,if=none,cache=unsafe -device virtio-blk-pci,drive=a \
             -drive id=b,file=handover.tar,format=raw,if=none -device virtio-blk-pci,drive=b \
             -drive id=c,file=payload.img,format=raw,if=none,cache=unsafe -device virtio-blk-pci,drive=c \
             -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{SSH_PORT}-:22 \
             -device virtio-net-pci,netdev=net,romfile= -monitor tcp:127.0.0.1:{MONITOR_PORT},server=on,wait=off {hardware}"
        );
        let mut qemu = sandbox.command("qemu-system-x86_64");
        qemu.args(machine.split_whitespace()).stderr(File::create(sandbox.path("qemu.log")).unwrap());
        assert!(fs::exists(FAKETIME).unwrap(), "libfaketime is missing; use `make test`");
        qemu.env("LD_PRELOAD", FAKETIME).env("FAKETIME", clock);
        qemu.args(["-append", KERNEL_COMMAND_LINE]);
        let inherit = move || Ok(sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?);
        // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
        unsafe { qemu.pre_exec(inherit) };
        let mut rig = Self { qemu: Background(qemu.spawn().expect("QEMU is missing; use `make test`")), sandbox };
        rig.await_boot();
        rig
    }

    pub fn await_boot(&mut self) {
        eventually("the rig answers", || {
            assert!(!self.qemu.has_exited(), "the rig's QEMU exited");
            self.sh("true").succeeded()
        });
        // The cloud kernel has no driver for these chips, so pci-pf-stub plays the host's driver.
        self.sh("systemctl is-system-running --wait; modprobe -a kvm_amd pci-pf-stub
            echo 1234 1111 >/sys/bus/pci/drivers/pci-pf-stub/new_id
            echo always >/sys/kernel/mm/transparent_hugepage/shmem_enabled")
            .ok();
    }

    /// Runs a script as root in the rig.
    pub fn sh(&self, script: &str) -> Run {
        self.sandbox.write(
            "script",
            format!("export PATH=/mnt:$PATH HOME=/mnt/home GCLOUDCTL_CONFIG=/mnt/data/admin.toml; cd /mnt\n{script}\n"),
        );
        let options = format!(
            "-F /dev/null -i ssh_host_key -o UserKnownHostsFile=known_hosts -o ConnectTimeout=20 -p {SSH_PORT}"
        );
        let mut ssh = self.sandbox.command("ssh");
        ssh.args(options.split(' ')).args(["cloud@127.0.0.1", "sudo sh -ec \"$(cat)\""]);
        run(ssh.stdin(File::open(self.sandbox.path("script")).unwrap()))
    }

    /// Kills any running daemon with `kill -9`, starts a new daemon, and waits until it is ready.
    #[track_caller]
    pub fn up(&self, flags: &str) {
        self.sh(&format!(
            "kill -9 $(cat pid 2>/dev/null) 2>/dev/null || true
             seen=$(grep -sc 'ready on' daemon.log || true)
             setsid gpucloudd up --data-dir data --config cloud.toml {flags} </dev/null >>daemon.log 2>&1 &
             echo $! >pid
             until [ \"$(grep -sc 'ready on' daemon.log)\" -gt \"${{seen:-0}}\" ]; do kill -0 $!; sleep .3; done"
        ))
        .ok();
    }

    pub fn ctl(&self, arguments: &str) -> Run {
        self.sh(&format!("gcloudctl {arguments}"))
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.ctl(&format!("-o json {arguments}")).json()
    }

    /// Runs a script, which must have no single quote, in a VM.
    #[track_caller]
    pub fn ssh(&self, vm: &str, script: &str) -> String {
        self.ctl(&format!("vm ssh {vm} -- '{script}'")).ok()
    }

    #[track_caller]
    pub fn await_gpu(&self, address: &str, state: &str) -> Value {
        let mut gpu = Value::Null;
        eventually(&format!("{address} is {state}"), || {
            gpu = self.json(&format!("gpu get {address}"));
            assert!(state == "QUARANTINED" || gpu["state"] != "QUARANTINED", "{gpu}");
            gpu["state"] == state
        });
        gpu
    }

    /// Returns the names of the drivers of some PCI functions. Both lists are separated by spaces.
    pub fn drivers(&self, functions: &str) -> String {
        let name = "basename \"$(readlink /sys/bus/pci/devices/0000:$f/driver || echo none)\"";
        self.sh(&format!("for f in {functions}; do {name}; done | xargs")).ok()
    }

    /// Sends a command to the monitor of the rig's own QEMU, which can change the hardware. Returns what the monitor
    /// printed.
    pub fn monitor(&self, command: &str) -> String {
        let mut stream = TcpStream::connect(("127.0.0.1", MONITOR_PORT)).unwrap();
        writeln!(stream, "{command}\ninfo status").unwrap();
        let lines =
            BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.starts_with("VM status"));
        lines.filter(|line| !line.starts_with("(qemu)") && !line.starts_with("QEMU")).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if thread::panicking() {
            // QEMU complains each time that it cannot share the rig's RAM with a stand-in card, which needs none.
            eprintln!(
                "{}",
                self.sandbox.sh("grep -v 'Bad file descriptor' qemu.log | tail -n 40; tail -n 40 console.log")
            );
            eprintln!("{}", self.sh("set +e; tail -n 40 daemon.log data/host/*/*/*.log gpucloud-selftest-*/daemon.log; journalctl -qn 40 -u gpucloud; dmesg | tail -n 20").stdout);
        }
    }
}
