//! Suspends a real guest whose process keeps its work on an emulated GPU.

use std::fs::File;
use std::os::unix::fs::FileExt;

use gpucloud_integration::{Cloud, Sandbox};
use serde_json::json;

use super::Operator;

const HOOKS: &str = r##"for name in suspend resume; do
    printf "#!/bin/sh\necho $name \$(date +%%s) >>/run/hooks\n" | sudo install -D /dev/stdin /etc/gpucloud/$name.d/note; done"##;

#[test]
fn a_vm_goes_on_with_its_processes_its_files_and_its_gpu_memory() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4x2 --no-egress");
    cloud.ctl("volume create data --size 64M").ok();
    let id = cloud.json("vm create box --gpu t4x2 --vcpus 1 --memory 512M --volume data")["id"].take();
    let memory = cloud.path(&format!("data/host/vms/{}/memory", id.as_str().unwrap()));
    cloud.install_driver("box");
    cloud.start_sum("box");
    check_refusal_leaves_it_running(&cloud);

    // This file is open, deleted and only in memory. The guest's clock is an hour wrong.
    let prepare =
        "exec 7<>/mnt/data/open; rm /mnt/data/open; echo unsynced >&7; setsid sleep 1000 </dev/null >/dev/null 2>&1 &
        echo $! >holder; sudo date -s \"1 hour ago\"";
    cloud.ssh("box", &format!("{HOOKS}; {prepare}")).ok();
    let vm = cloud.json("vm suspend box");
    assert_eq!(json!([vm["state"], vm["gpus"], cloud.free_gpus(), cloud.vmms()]), json!(["SUSPENDED", [], 2, []]));
    let saved = std::fs::read(&memory).unwrap();
    assert_eq!(vm["saved_memory_mib"], saved.len().div_ceil(1 << 20));
    cloud.sh("! grep -qe 'the weights of' -e 'Linux version' data/host/vms/*/memory");
    cloud.ssh("box", "true").fails(1, "box is SUSPENDED; start it");

    // Damaged memory is reported and kept, and the VM does not boot from its disk instead.
    let middle = saved.len() / 2;
    let write_byte =
        |byte| File::options().write(true).open(&memory).unwrap().write_all_at(&[byte], middle as u64).unwrap();
    write_byte(!saved[middle]);
    cloud.ctl("vm start box").fails(1, "its saved memory could not be loaded: the file is damaged");
    assert_eq!((&cloud.vm("box")["saved_memory_mib"], cloud.free_gpus()), (&vm["saved_memory_mib"], 2));
    write_byte(saved[middle]);

    let before = jiff::Timestamp::now().as_second();
    assert_eq!(cloud.json("vm start box")["saved_memory_mib"], 0);
    assert!(!memory.exists(), "saved memory is used only once");
    cloud.await_next_round("box");
    assert_eq!(cloud.ssh("box", "cat /proc/$(cat holder)/fd/7; lspci -d 1234:1111 | wc -l").ok(), "unsynced\n2");
    let hooks = cloud.ssh("box", "cat /run/hooks").ok();
    let ["suspend", _, "resume", time] = hooks.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{hooks}") };
    assert!((before..=jiff::Timestamp::now().as_second()).contains(&time.parse().unwrap()), "{hooks}");
    cloud.finish_sum("box");
    let console = cloud.ctl("vm logs box").ok();
    assert!(!console.contains("gpucloud agent: cannot"), "{console}");

    // Only a forced stop gives the memory up.
    cloud.ctl("vm suspend box").ok();
    cloud.ctl("vm stop box").fails(1, "its saved memory would be lost");
    assert_eq!(cloud.json("vm stop box --force")["state"], "STOPPED");
    gpucloud_integration::eventually("the memory is gone", || !memory.exists());
}

/// The guest finds out only in the middle of the freeze that the driver cannot be unloaded.
fn check_refusal_leaves_it_running(cloud: &Cloud) {
    cloud.await_obstacle("box", "");
    cloud.ssh("box", "echo remove nvidia /bin/false | sudo tee /etc/modprobe.d/a.conf").ok();
    cloud.ctl("vm suspend box").fails(1, "was not suspended, and runs on: its driver cannot be unloaded");
    cloud.await_next_round("box");
    cloud.sh("! ls data/host/vms/*/memory*");
    cloud.ssh("box", "sudo rm /etc/modprobe.d/a.conf").ok();
}
