//! Tests that kill the daemon with `kill -9` at many moments. The delays choose the moment; nothing is asserted about
//! time.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use gpucloud_integration::{Cloud, Sandbox, eventually, run};

#[test]
fn no_acknowledged_vm_is_lost_and_no_gpu_leaks() {
    let mut cloud = Cloud::simulated(&(0..8).map(|n| format!("h{n},t4,64,256,262144\n")).collect::<String>(), "");
    let mut clients = [0, 1].map(|_| cloud.gcloudctl("vm create --gpu t4 --no-wait -o json"));
    let acknowledged: BTreeSet<_> = thread::scope(|scope| {
        let workers = clients.each_mut().map(|client: &mut std::process::Command| {
            scope.spawn(move || (0..80).map(|_| run(client)).filter(|run| run.succeeded()).collect::<Vec<_>>())
        });
        for delay_ms in (0..20).map(|round| 10 + round * 47) {
            cloud.kill();
            cloud.spawn("");
            thread::sleep(Duration::from_millis(delay_ms));
        }
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).map(|run| run.json()["id"].to_string()).collect()
    });
    eventually("every VM runs", || cloud.list("vm").iter().all(|vm| vm["state"] == "RUNNING"));
    let listed: BTreeSet<_> = cloud.list("vm").iter().map(|vm| vm["id"].to_string()).collect();
    assert!(acknowledged.len() > 80 && listed.is_superset(&acknowledged) && listed.len() <= 160);
    assert_eq!(cloud.free_gpus(), 512 - listed.len());
}

#[test]
fn a_first_start_can_be_killed_at_any_point() {
    let mut cloud = Cloud::simulated("h,t4,1,4,4096", "");
    for delay_ms in (0..12).map(|round| round * 9) {
        cloud.kill();
        cloud.sh("rm -r data");
        cloud.spawn("--simulate hosts.csv");
        thread::sleep(Duration::from_millis(delay_ms));
        cloud.kill();
        cloud.start("--simulate hosts.csv");
        assert_eq!(cloud.json("vm create --gpu t4")["state"], "RUNNING");
    }
}

#[test]
fn a_launch_or_a_delete_that_is_cut_short_finishes_exactly_once() {
    let mut cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4 --net routed");
    let network = |cloud: &Cloud| cloud.sh("ip -o link | cut -d: -f2; nft list tables");
    let untouched = network(&cloud);
    for delay_ms in [0, 10, 20, 35, 50, 70, 100, 140, 200] {
        let interrupted = |cloud: &mut Cloud, command| {
            cloud.ctl(command).ok();
            thread::sleep(Duration::from_millis(delay_ms));
            cloud.kill();
            cloud.start("");
        };
        interrupted(&mut cloud, "vm create it --gpu t4 --vcpus 1 --no-wait");
        eventually("it boots", || {
            let vm = cloud.json("vm get it");
            assert!(vm["state"] == "STARTING" || vm["state"] == "RUNNING", "{vm}");
            cloud.ctl("vm logs it").stdout.contains("Linux version")
        });
        assert_eq!(cloud.vmms().len(), 1, "killed after {delay_ms} ms");

        interrupted(&mut cloud, "vm delete it -y --no-wait");
        cloud.ctl("vm wait it --state deleted").ok();
        assert_eq!((cloud.vmms().len(), cloud.vm_directories(), cloud.free_gpus()), (0, 0, 1));
        assert_eq!(network(&cloud), untouched);
    }
}
