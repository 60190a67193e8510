//! Tests the main job, from `vm create` through SSH to a second tenant, on stand-ins for the four commonest GPU
//! servers.
//!
//! The cards have real ids and BAR sizes, stay busy after a reset, and keep their memory and modes. The servers run
//! Debian 13's QEMU and SeaBIOS 1.16.3, and stand-ins for the vendors' drivers. None of this is a physical GPU.

use gpucloud_integration::stand_in::Model;
use gpucloud_integration::stand_in::models::{A100, A6000, H100, MI300X, NVSWITCH, RTX_5090, RTX_PRO_6000, TINY_T4};
use gpucloud_integration::{Server, eventually};
use serde_json::{Value, json};

const SECRET: u32 = 0x5ec2_e75e;
const MAX_RESETS: u32 = 3;
const SCRUB_VM: &str = "starting a scrub VM";

fn boot(models: &[Model], address_bits: u32) -> Server {
    let server = Server::boot(models, address_bits, "qemu");
    assert!(server.sh("dpkg-query --show seabios").ok().contains("1.16.3"), "these tests are about that SeaBIOS");
    server
}

fn up(server: &Server, flags: &str) {
    server.up(&format!("--gpus all --spot-notice 4s {flags}"));
}

fn column(server: &Server, field: &str) -> Vec<Value> {
    server.json("gpu list").as_array().unwrap().iter().map(|gpu| gpu[field].clone()).collect()
}

/// Returns the kinds of reset that the host's kernel offers for the first card.
fn reset_methods(server: &Server) -> String {
    server.sh("cat /sys/bus/pci/devices/0000:01:00.0/reset_method").ok()
}

fn cards_with_secret(server: &Server) -> usize {
    server.cards.lock().iter().filter(|gpu| gpu.memory.contains(SECRET)).count()
}

/// The tenant `first` gets a spot VM, and fills its cards' memory through their driver.
fn start_first_tenant(server: &Server, model: &str, count: usize) {
    server.create("first", &format!("--gpu {model}x{count} --spot"));
    server.ssh_as("first", &format!("sudo gpu-poke fill {SECRET}"));
    assert_eq!(cards_with_secret(server), count);
}

/// The tenant `second` takes the cards from `first`, and must find them clean and working.
fn hand_over(server: &Server, model: &str, count: usize) {
    let scrub_vms = server.times_logged(SCRUB_VM);
    server.forget_resets();
    let vm = server.create("second", &format!("--gpu {model}x{count}"));
    assert_eq!(json!([vm["state"], vm["warnings"]]), json!(["RUNNING", []]));
    assert_eq!(server.json("vm get first --tenant first")["state"], "STOPPED");

    assert_eq!(cards_with_secret(server), 0);
    assert_eq!(column(server, "cleaned"), vec![json!("SCRUBBED"); count]);
    assert_eq!(server.times_logged(SCRUB_VM), scrub_vms + 1, "one scrub VM cleans all cards");
    for gpu in server.cards.lock().iter() {
        assert!((1..=MAX_RESETS).contains(&gpu.resets), "a card was reset {} times", gpu.resets);
        // Only NVIDIA's cards tell the host when they are ready.
        assert!(gpu.model.chip == 0 || gpu.resets_while_busy == 0, "a card was reset while it was busy");
    }
    server.ssh_as("second", &format!("sudo gpu-poke fill {SECRET}"));
    assert_eq!(cards_with_secret(server), count);
}

#[test]
fn four_a6000s_under_a_desktop_driver() {
    let server = boot(&[A6000; 4], 46);
    server.sh("modprobe nvidia_drm modeset=1").ok();
    assert_eq!(server.drivers("01:00.0 04:00.0"), "nvidia nvidia");
    up(&server, "--nvlink 01:00.0+02:00.0,03:00.0+04:00.0");
    start_first_tenant(&server, "a6000", 4);
    assert_eq!(reset_methods(&server), "flr", "a guest can reset its card");
    server.ssh_as("first", "sudo nvidia-smi -i 1 -e 1");

    let scrub_vms = server.times_logged(SCRUB_VM);
    server.forget_resets();
    server.ctl("vm reboot first --tenant first").ok();
    assert_eq!(server.times_logged(SCRUB_VM), scrub_vms, "a reboot needs no scrub");
    assert!(server.most_resets() <= 2, "a reboot took {} resets", server.most_resets());
    let cards_with_ecc = || server.cards.lock().iter().filter(|gpu| gpu.ecc == Some(true)).count();
    assert_eq!(cards_with_ecc(), 1);

    hand_over(&server, "a6000", 4);
    assert_eq!(cards_with_ecc(), 0);
}

#[test]
#[ignore = "needs cloud-hypervisor: set GPUCLOUD_TEST_CLOUD_HYPERVISOR, and run `make test-cloud-hypervisor`"]
fn two_a6000s_on_cloud_hypervisor() {
    let server = Server::boot(&[A6000; 2], 46, "cloud-hypervisor");
    up(&server, "");
    assert_eq!(server.json("host get rig")["vmm"], "cloud-hypervisor");
    start_first_tenant(&server, "a6000", 2);
    hand_over(&server, "a6000", 2);
}

#[test]
fn two_rtx_5090s_on_a_desktop_cpu() {
    let server = boot(&[RTX_5090; 2], 39);
    up(&server, "--take-boot-display");
    start_first_tenant(&server, "rtx5090", 2);
    assert_eq!(server.ssh_as("first", "lspci -v -d 10de:2b85 | grep -c \"Memory at .*size=32G\""), "2");
    // A function reset can hang this card's host, so not even a guest may start one.
    assert_eq!(reset_methods(&server), "");
    hand_over(&server, "rtx5090", 2);

    server.sh("gpucloudd down --data-dir data").ok();
    assert_eq!(reset_methods(&server), "flr");
}

#[test]
fn an_hgx_board_of_h100s() {
    let server = boot(&[H100, H100, NVSWITCH], 46);
    up(&server, "");
    start_first_tenant(&server, "h100", 2);
    let facts = "systemctl is-active nvidia-fabricmanager; lspci -d 10de:22a3 | wc -l
        lspci -v -d 10de:2330 | grep -c \"Memory at .*size=128G\"
        grep -c 0x030200 /var/run/nvidia-topologyd/virtualTopology.xml; grep -cwE \"vmx|svm\" /proc/cpuinfo || true";
    assert_eq!(server.ssh_as("first", facts), "active\n1\n2\n2\n0");
    hand_over(&server, "h100", 2);
}

#[test]
fn a_hive_of_mi300xs() {
    let server = boot(&[MI300X; 2], 48);
    server.sh("modprobe amdgpu").ok();
    server.use_amd_driver();
    up(&server, "");
    assert_eq!(column(&server, "unit"), ["0000:01:00.0"; 2]);
    server.ctl("vm create --gpu mi300x --image stand-in").fails(5, "no capacity");
    start_first_tenant(&server, "mi300x", 2);
    hand_over(&server, "mi300x", 2);
}

#[test]
fn the_host_waits_for_a_busy_card_and_turns_confidential_mode_off() {
    let server = boot(&[TINY_T4, H100, RTX_PRO_6000], 46);
    server
        .sh("rm cache/stand-in.json; sed -i \"s/rigcard/tiny-t4/; s/1234:1111/10de:1eb8/; s/= 16/= 2/\" cloud.toml")
        .ok();
    for confidential in &mut server.cards.lock()[1..] {
        confidential.firmware.turn_on_confidential_mode();
    }
    up(&server, "");
    assert_eq!(server.await_gpu("01:00.0", "FREE")["cleaned"], "SCRUBBED");
    server.await_gpu("02:00.0", "FREE");
    server.await_gpu("03:00.0", "FREE");
    assert_eq!(server.times_logged("turning confidential-computing mode off"), 2);
    assert!(server.cards.lock().iter().all(|gpu| !gpu.is_confidential));

    // Secure Boot puts a kernel in lockdown, which closes sysfs as a way to the cards.
    server.sh("echo integrity >/sys/kernel/security/lockdown").ok();
    server.cards.lock()[1].firmware.turn_on_confidential_mode();
    server.sh("for card in 1 2; do gcloudctl gpu quarantine 0$card:00.0; gcloudctl gpu release 0$card:00.0; done").ok();
    assert_eq!(server.times_logged("zeroed through its BAR"), 2);
    assert_eq!(server.times_logged("turning confidential-computing mode off"), 3);
    assert!(!server.cards.lock()[1].is_confidential);
}

#[test]
fn a_card_that_lacks_its_scrub_stays_with_its_tenant_until_the_image_arrives() {
    let server = boot(&[A100], 46);
    // The catalogue's entry is replaced by an entry without a memory size.
    let model = "s/rigcard/a100-new/; s/1234:1111/10de:20b5/; s/vram_mib = 16/generation = 'Ampere'/";
    server.sh(&format!("mv cache/stand-in.json .; sed -i \"{model}\" cloud.toml")).ok();
    up(&server, "");
    let reason = || server.json("gpu get 01:00.0")["reason"].as_str().unwrap().to_owned();
    server.ctl("vm create mine --gpu a100-new --image base --memory 512M --disk 2G").ok();
    server.cards.lock()[0].memory.fill(0..1 << 30, SECRET);
    server.cards.lock()[0].mig = true;
    server.sh("gcloudctl vm stop mine --force; gcloudctl vm start mine --no-wait; gcloudctl vm delete mine -y").ok();
    assert_eq!(server.times_logged("building the image"), 0, "a cloud with one tenant has no need of it");

    server.ctl("tenant create other").ok();
    let create = "vm create theirs --tenant other --gpu a100-new --memory 1G --disk 3G";
    server.ctl(&format!("{create} --image base")).fails(5, "no capacity");
    eventually("the host has tried to build the image", || {
        reason().contains("it waits for the image nvidia-upstream, which its host tries to build every hour")
    });
    assert_eq!(cards_with_secret(&server), 1);

    server.sh("mv stand-in.json cache").ok();
    eventually("a scrub VM runs", || server.sh("test -S data/host/scrubs/*/console.sock").succeeded());
    // The next daemon ends that scrub VM, and begins again.
    server.up("");
    server.await_scrub();
    assert!(reason().ends_with("its driver keeps the rest"), "{}", reason());
    assert_eq!(server.json("gpu get 01:00.0")["vram_mib"], A100.memory_mib);
    assert_eq!(server.sh("ls data/host/scrubs; pgrep -c qemu || true").ok(), "0");
    assert_eq!(cards_with_secret(&server), 0);
    assert!(!server.cards.lock()[0].mig);

    server.ctl(&format!("{create} --image stand-in --mig 3g.20gb,1g.5gb")).ok();
    assert!(
        server.ssh("theirs --tenant other", "cat /run/nvidia-smi.log").contains("-mig 1\nmig -cgi 3g.20gb,1g.5gb -C")
    );
}

#[test]
fn the_selftest_runs_a_kernel_through_the_driver_and_times_a_handover() {
    let server = boot(&[A6000], 46);
    // selftest takes the default image. The rig cannot build that, so the card gets a generation that only the
    // stand-in image then serves.
    let model = "s/rigcard/a6000-new/; s/1234:1111/10de:2230/; s/vram_mib = 16/generation = 'Future'/";
    server.sh(&format!("sed -i \"{model}\" cloud.toml; sed -i s/Ampere/Future/ cache/stand-in.json")).ok();

    let report = server.sh("gpucloudd selftest --config cloud.toml --work-dir . -o json").json();
    assert_eq!(report["passed"], true, "{report:#}");
    for (name, detail) in [
        ("driver", "a kernel ran on each, with the image stand-in"),
        ("handover", ", scrub VM "),
        ("suspend", "a CUDA process kept its GPU memory"),
    ] {
        let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
        assert_eq!(check["outcome"], "passed", "{report:#}");
        assert!(check["detail"].as_str().unwrap().contains(detail), "{report:#}");
    }
}
