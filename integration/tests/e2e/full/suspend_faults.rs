//! Tests what keeps a VM from being suspended, and what a crash at each step of a suspension leaves behind.

use std::thread;
use std::time::Duration;

use gpucloud_integration::{Cloud, Rig, Sandbox, eventually};
use serde_json::json;

use super::SMALL;
use super::suspend::{FIRST_WORD, TRAINERS_WORD};
use crate::suspend::Operator;

/// The daemon logs each of these as the step begins.
const STEPS: [&str; 4] =
    ["suspension: preparing", "suspension: freezing", "suspension: unplugging", "suspension: saving"];
const KILL_KEEPER: &str = "kill -9 $(tail -n1 data/host/vms/*/keeper.identity | cut -d' ' -f1) || true";
/// This makes the save and the load last long enough for a kill to land in them.
const FILL_MEMORY: &str =
    "head -c 1M /dev/urandom >/tmp/part; for n in $(seq 150); do cat /tmp/part; done >/dev/shm/filler";

fn start_box(sandbox: Sandbox, daemon_flags: &str, vm_flags: &str) -> Cloud {
    let cloud = Cloud::emulated(sandbox, &format!("--emulate-gpus t4x1 --no-egress {daemon_flags}"));
    cloud.ctl(&format!("vm create box --gpu t4 --vcpus 1 {SMALL} {vm_flags}")).ok();
    cloud
}

/// Runs a command, and returns as soon as the daemon has logged `message` once more.
fn run_until_logged(cloud: &Cloud, command: &str, message: &str) {
    let count = || cloud.read("daemon.log").matches(message).count();
    let before = count();
    cloud.ctl(&format!("{command} --no-wait")).ok();
    eventually(&format!("the daemon logs {message:?}"), || {
        (0..500).any(|_| {
            thread::sleep(Duration::from_millis(2));
            count() > before
        })
    });
}

#[test]
fn a_daemon_that_is_killed_at_any_step_finishes_the_suspension_or_the_resume() {
    let mut cloud = start_box(Sandbox::enter(), "", "");
    cloud.install_driver("box");
    cloud.ssh("box", FILL_MEMORY).ok();
    cloud.start_sum("box");
    for step in STEPS {
        cloud.await_obstacle("box", "");
        run_until_logged(&cloud, "vm suspend box", step);
        cloud.kill();
        cloud.start("");
        cloud.ctl("vm wait box --state suspended").ok();
        assert_eq!((cloud.free_gpus(), cloud.vmms().len()), (1, 0), "{step}");

        run_until_logged(&cloud, "vm start box", "resuming");
        cloud.kill();
        cloud.start("");
        cloud.ctl("vm wait box --state running").ok();
        cloud.await_next_round("box");
    }
    cloud.finish_sum("box");
}

#[test]
fn a_keeper_that_is_killed_at_any_step_leaves_the_disk_whole() {
    let cloud = start_box(Sandbox::enter(), "", "");
    let await_rest = || {
        eventually("the VM is at rest", || {
            ["STOPPED", "FAILED", "SUSPENDED"].map(|state| json!(state)).contains(&cloud.state("box"))
        });
        assert_eq!(cloud.free_gpus(), 1);
        cloud.sh("! ls data/host/vms/*/memory.partial");
        cloud.vm("box")
    };
    for step in STEPS {
        cloud.ssh("box", &format!("{FILL_MEMORY}; echo {step} >>steps; sync")).ok();
        run_until_logged(&cloud, "vm suspend box", step);
        cloud.sh(KILL_KEEPER);
        let vm = await_rest();
        let reason = vm["reason"].as_str().unwrap();
        let is_stated = ["its VMM failed or was killed", "its memory could not be saved"]
            .iter()
            .any(|cause| reason.starts_with(cause));
        assert!(is_stated && vm["saved_memory_mib"] == 0, "{step}: {vm}");
        cloud.sh("qemu-img check -q data/host/vms/*/disk.qcow2 || [ $? = 3 ]");
        cloud.ctl("vm start box").ok();
    }
    assert_eq!(cloud.ssh("box", &format!("{FILL_MEMORY}; cat steps")).ok(), STEPS.join("\n"));

    // Memory that has not been loaded is kept, whether the keeper is killed or the VM is stopped.
    cloud.ctl("vm suspend box").ok();
    run_until_logged(&cloud, "vm start box", "resuming");
    cloud.sh(KILL_KEEPER);
    assert!(await_rest()["reason"].as_str().unwrap().starts_with("its saved memory could not be loaded"));
    run_until_logged(&cloud, "vm start box", "resuming");
    assert_eq!(cloud.json("vm stop box")["state"], "SUSPENDED");
    cloud.ctl("vm start box").ok();
    cloud.ssh("box", "test -s /dev/shm/filler").ok();

    // Memory that has gone is reported, and only the next start boots from the disk.
    cloud.ctl("vm suspend box").ok();
    cloud.sh("rm data/host/vms/*/memory");
    cloud.ctl("vm start box").fails(1, "its host no longer has its saved memory");
    assert!(cloud.ctl("events").ok().contains("vm.memory-lost"));
    cloud.ctl("vm start box").ok();
    cloud.ssh("box", "test -s steps && ! test -e /dev/shm/filler").ok();
}

#[test]
fn a_full_disk_or_a_guest_that_does_not_answer_costs_nobody_more_than_the_notice() {
    let sandbox = Sandbox::enter();
    sandbox.sh("truncate -s 10G disk.img; mkfs.ext4 -q -m 5 disk.img; mkdir data; mount -o loop disk.img data; rmdir data/lost+found");
    let cloud = start_box(sandbox, "--spot-notice 30s", "--spot --on-preempt suspend");
    cloud.sh("fallocate -l $(($(stat -fc %a*%S data) - 200000000)) data/filler");
    cloud.ctl("vm suspend box").fails(1, "runs on: its host's disk has no room");
    cloud.sh("rm data/filler");

    // A hook that hangs uses up a third of the notice, and the guest then gets the rest as an ordinary notice.
    let hooks = r##"printf "#!/bin/sh\nsleep 1000\n" | sudo install -D /dev/stdin /etc/gpucloud/suspend.d/hang
        printf "#!/bin/sh\necho saved >/checkpoint\n" | sudo install -D /dev/stdin /etc/gpucloud/preempt.d/save"##;
    cloud.ssh("box", hooks).ok();
    let preempt = |cause: &str| {
        cloud.await_obstacle("box", "");
        cloud.ctl(&format!("vm create firm --gpu t4 --vcpus 1 {SMALL}")).ok();
        let vm = cloud.vm("box");
        assert_eq!(json!([vm["state"], vm["saved_memory_mib"]]), json!(["QUEUED", 0]));
        let events = cloud.ctl("events").ok();
        assert!(events.lines().rfind(|line| line.contains("vm.suspend-failed")).unwrap().contains(cause), "{events}");
        cloud.ctl("vm delete firm -y").ok();
        cloud.ctl("vm wait box --state running").ok();
    };
    preempt("did not freeze its processes in time");
    assert_eq!(cloud.ssh("box", "cat /checkpoint; sudo rm /etc/gpucloud/suspend.d/hang; sync").ok(), "saved");

    cloud.await_obstacle("box", "");
    cloud.ssh("box", "sudo systemctl stop gpucloud-agent").ok();
    preempt("did not freeze its processes in time");

    // This guest freezes, but never hears the request to give up its card.
    cloud.ssh("box", "echo disable | sudo tee /sys/firmware/acpi/interrupts/gpe01").ok();
    preempt("did not give up its GPUs");
    cloud.sh("umount -l data");
}

#[test]
fn each_obstacle_in_the_guest_is_known_beforehand() {
    let cloud = start_box(Sandbox::enter(), "", "");
    cloud.install_driver("box");
    cloud.start_sum("box");
    let check = |cause: &str, make: &str, undo: &str| {
        cloud.ssh("box", make).ok();
        cloud.await_obstacle("box", cause);
        cloud.ctl("vm suspend box").fails(1, cause);
        cloud.ssh("box", undo).ok();
        cloud.await_obstacle("box", "");
    };
    let stop = "sudo systemctl stop obstacle; sudo rm -f /dev/nvidia-uvm";
    check(
        "(sleep) has a GPU open without using CUDA",
        "sudo systemd-run -u obstacle sh -c \"exec sleep 1000 </dev/nvidia0\"",
        stop,
    );
    check(
        "cannot hold the 2G that are in its GPUs",
        "echo 2000 | sudo tee /etc/stand-in-used-mib",
        "sudo rm /etc/stand-in-used-mib",
    );
    cloud.finish_sum("box");
    // The loader maps a preloaded file, which therefore stands in for the memory that CUDA would map under that name.
    let map = |path: &str| {
        format!(
            "rm -f stop; sudo cp /lib/x86_64-linux-gnu/libm.so.6 {path}; sudo systemd-run -du obstacle -E LD_PRELOAD={path} gpu-sum"
        )
    };
    check("shares GPU memory with another process", &map("/dev/shm/nccl-a1b2c3"), stop);
    check("uses managed memory", &map("/dev/nvidia-uvm"), stop);

    for (cause, make) in [
        (
            "has failed the test of a freeze",
            "sudo touch /etc/stand-in-forgets; sudo rm /var/lib/gpucloud/suspend-proof.json",
        ),
        ("of the branch 550, and freezing takes 580", "echo 550.163.01 | sudo tee /etc/stand-in-driver-version"),
    ] {
        cloud.ssh("box", &format!("{make}; sudo systemctl restart gpucloud-agent")).ok();
        cloud.await_obstacle("box", cause);
    }
}

#[test]
fn a_driver_that_hangs_in_its_test_does_not_keep_the_guest_from_coming_up() {
    let cloud = start_box(Sandbox::enter(), "", "");
    cloud.install_driver("box");
    let proof = "/var/lib/gpucloud/suspend-proof.json";
    let hang = format!("echo remove nvidia sleep 1000 | sudo tee /etc/modprobe.d/a.conf; sudo rm {proof}; sync");
    cloud.ssh("box", &hang).ok();
    cloud.ctl("vm reboot box").ok();
    cloud.await_obstacle("box", "did not finish within");
    assert_eq!(cloud.ssh("box", "systemctl --failed --no-legend").ok(), "");

    // A guest that was killed during the test is tested again.
    let interrupt = format!(
        "sudo rm /etc/modprobe.d/a.conf; sudo sed -i s/unfinished_tests.:0/unfinished_tests\\\":1/ {proof}; sync"
    );
    cloud.ssh("box", &interrupt).ok();
    cloud.ctl("vm reboot box").ok();
    cloud.await_obstacle("box", "");
}

/// The rig's QEMU and virtiofsd are also new enough to save a share.
#[test]
fn on_real_vfio_a_share_survives_a_daemons_crash_and_no_crash_leaves_a_card_dirty() {
    let rig = Rig::boot(&Rig::cards(1));
    rig.up("--gpus all");
    rig.ctl("share create team").ok();
    rig.ctl(&format!("vm create box --gpu rigcard --vcpus 1 {SMALL} --share team:/team")).ok();
    let dirty_the_card = format!("{FIRST_WORD} {TRAINERS_WORD}");
    let keep_open = "exec 7>/team/file; echo before >&7; setsid sh -c \"until [ -e go ]; do sleep 1; done; echo after >&7\" </dev/null >/dev/null 2>&1 &";
    rig.ssh("box", &format!("{dirty_the_card}; {keep_open}"));
    let kill_at = |step: &str, kill: &str| {
        rig.await_obstacle("box", "");
        let wait =
            format!("until tail -n +$((seen + 1)) daemon.log | grep -q 'suspension: {step}'; do sleep .02; done");
        rig.sh(&format!("seen=$(wc -l <daemon.log); gcloudctl vm suspend box --no-wait; {wait}; {kill}")).ok();
    };
    let assert_card_is_clean = || {
        assert_eq!(rig.await_gpu("01:00.0", "FREE")["cleaned"], "SCRUBBED");
        rig.ctl("gpu reclaim 01:00.0").ok();
        assert_eq!(rig.sh(crate::passthrough::FIRST_WORD).ok(), "0x00000000");
        rig.ctl("gpu release 01:00.0").ok();
    };

    kill_at("saving", "kill -9 $(cat pid)");
    rig.up("");
    rig.ctl("vm wait box --state suspended").ok();
    assert_card_is_clean();
    rig.ctl("vm start box").ok();
    assert_eq!(
        rig.ssh("box", "touch go; until grep -q after /team/file; do sleep 1; done; cat /team/file"),
        "before\nafter"
    );

    rig.ssh("box", &dirty_the_card);
    kill_at("unplugging", KILL_KEEPER);
    let reason = rig.json("vm wait box --state stopped")["reason"].take();
    assert!(reason.as_str().unwrap().starts_with("its memory could not be saved"), "{reason}");
    assert_card_is_clean();
}

#[test]
fn a_job_whose_saved_memory_is_damaged_runs_again_from_its_disk() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4x1 --no-egress");
    let flags = format!("-d --name train --gpu t4 --vcpus 1 {SMALL} --spot --on-preempt suspend");
    let script = "[ -e begun ] && exit; touch begun; echo begun; sleep 1000";
    gpucloud_integration::run(cloud.gcloudctl(&format!("job run {flags} -- sh -c")).arg(script)).ok();
    eventually("it has begun", || cloud.ctl("job logs train").stdout.contains("begun"));
    cloud.ctl(&format!("vm create firm --gpu t4 --vcpus 1 {SMALL} --no-wait")).ok();
    eventually("it is suspended", || cloud.vm("train")["saved_memory_mib"] != 0);
    cloud.sh("truncate -s 20M data/host/vms/*/memory");
    cloud.ctl("vm delete firm -y").ok();
    crate::jobs::await_job(&cloud, "train", "SUCCEEDED");
    assert_eq!(cloud.json("job get train")["run"], 2);
    assert!(cloud.ctl("events").ok().contains("vm.memory-lost"));
}
