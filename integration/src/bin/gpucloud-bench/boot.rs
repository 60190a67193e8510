//! Measures the time from `vm create` to a finished SSH command, beside a stock Debian under the same QEMU.

use std::fs;
use std::time::{Duration, Instant};

use gpucloud_common::text;
use gpucloud_integration::{Background, Cloud, Sandbox, built_image, eventually, image_cache};

use crate::{percentile, report_target, timed};

const ROUNDS: usize = 5;
const TARGET: f64 = 0.35;
const DRIVER_TARGET: f64 = 1.3;
const FLAGS: &str = "--emulate-gpus a6000x8 --net user --no-egress";
const SSH_PORT: u16 = 2222;

/// Returns whether the target was met.
pub fn run() -> bool {
    let cloud = Cloud::emulated(Sandbox::enter(), FLAGS);
    let stock = built_image("stock");
    for (name, digest) in ["root", "kernel", "initramfs"].into_iter().zip(stock.parts()) {
        std::os::unix::fs::symlink(image_cache().blob(digest), cloud.path(name)).unwrap();
    }
    cloud.sh("ssh-keygen -q -t ed25519 -N '' -f key");

    println!("Boot to a finished SSH command, software emulation, 2 vCPUs, 1 GiB, 4 emulated GPUs");
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    // The two sides take turns, so that a change in the machine's load affects both.
    for round in 0..ROUNDS {
        ours.push(boot_ours(&cloud, "base"));
        theirs.push(boot_stock(&cloud));
        println!("  round {}: gpucloud {:.1?}, stock Debian {:.1?}", round + 1, ours[round], theirs[round]);
    }
    compare(&ours, &theirs, TARGET)
}

/// Compares the boot of the nvidia image with that of the base image.
pub fn with_driver() -> bool {
    built_image("nvidia");
    let cloud = Cloud::emulated(Sandbox::enter(), FLAGS);
    println!("Boot to a finished SSH command with the nvidia image, beside the base image");
    let mut nvidia = Vec::new();
    let mut base = Vec::new();
    for round in 0..ROUNDS {
        nvidia.push(boot_ours(&cloud, "nvidia"));
        base.push(boot_ours(&cloud, "base"));
        println!("  round {}: nvidia {:.1?}, base {:.1?}", round + 1, nvidia[round], base[round]);
    }
    compare(&nvidia, &base, DRIVER_TARGET)
}

fn compare(ours: &[Duration], theirs: &[Duration], target: f64) -> bool {
    let ours = percentile(ours, 50);
    let theirs = percentile(theirs, 50);
    let ratio = ours.div_duration_f64(theirs);
    report_target(
        &format!("medians: {ours:.1?} / {theirs:.1?} = {ratio:.2}"),
        &format!("at most {target}"),
        ratio <= target,
    )
}

fn boot_ours(cloud: &Cloud, image: &str) -> Duration {
    let time = timed(|| {
        cloud.ctl(&format!("vm create bench --gpu a6000x4 --spot --vcpus 2 --memory 1G --image {image}")).ok();
        cloud.ssh("bench", "true").ok();
    });
    cloud.ctl("vm delete bench -y").ok();
    time
}

/// Boots a stock Debian with the machine options of gpucloud's QEMU back end. The disk is made before the clock starts.
fn boot_stock(sandbox: &Sandbox) -> Duration {
    sandbox.sh("rm -f stock.log; qemu-img create -q -f qcow2 -F raw -b root stock.qcow2");
    let key = sandbox.sh("base64 -w0 key.pub");
    let machine = format!(
        "-nodefaults -display none -machine q35,smm=off,sata=off,smbus=off,vmport=off -accel tcg,tb-size=256 -cpu max \
         -smp 2 -m 1024 -serial file:stock.log -kernel kernel -initrd initramfs -drive file=stock.qcow2,if=virtio \
         -netdev user,id=net,ipv6=off,restrict=on,hostfwd=tcp:127.0.0.1:{SSH_PORT}-:22 \
         -device virtio-net-pci,netdev=net,romfile= -device pci-bridge,id=gpus,chassis_nr=1,shpc=off {}",
        "-device secondary-vga,bus=gpus,romfile= ".repeat(4)
    );
    let kernel = format!(
        "root=/dev/vda rw console=ttyS0 quiet systemd.show_status=1 systemd.set_credential_binary=ssh.authorized_keys.root:{key}"
    );
    let mut qemu = sandbox.command("qemu-system-x86_64");
    let start = Instant::now();
    let _guest = Background(qemu.args(machine.split_whitespace()).args(["-append", &kernel]).spawn().unwrap());
    // An earlier attempt would be unfair to the stock guest: QEMU queues such connections, and retries them only after
    // many seconds.
    eventually("the stock guest starts its SSH server", || {
        let log = text::printable(&text::decode(&fs::read(sandbox.path("stock.log")).unwrap_or_default()));
        log.contains("Started ssh.service")
    });
    let options = "-F /dev/null -i key -o StrictHostKeyChecking=accept-new -o UserKnownHostsFile=stock_hosts";
    sandbox.sh(&format!("ssh {options} -p {SSH_PORT} root@127.0.0.1 true"));
    start.elapsed()
}
