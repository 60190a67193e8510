//! The slow tests of jobs: several nodes, a restart of the daemon, and a container that is preempted.

use gpucloud_integration::{Cloud, Sandbox, eventually, run};
use serde_json::json;

use super::SMALL;

const MEET: &str = "echo $NODE_RANK of $NNODES, $PET_NODE_RANK
    if [ $NODE_RANK = 0 ]; then busybox nc -l -p $MASTER_PORT -e echo met; exit 0; fi
    until sleep 5 | busybox nc $MASTER_ADDR $MASTER_PORT 2>/dev/null | grep met; do :; done
    echo result >/data/from-$RANK; exit 7";

#[test]
fn nodes_find_each_other_and_a_job_outlives_the_daemon_until_it_is_cancelled() {
    let mut cloud = Cloud::emulated(Sandbox::enter(), "--name one --emulate-gpus t4x2 --net routed --no-egress");
    let flags = format!("--gpu t4 --image base --vcpus 1 {SMALL}");
    cloud.ctl("share create data --size 1G --host one").ok();
    let pair =
        run(cloud.gcloudctl(&format!("job run --name pair --count 2 --share data:/data {flags} -- sh -c")).arg(MEET));
    let mut lines: Vec<_> = pair.stdout.lines().collect();
    lines.sort();
    assert_eq!((pair.code, lines), (Some(7), vec!["[0] 0 of 2, 0", "[1] 1 of 2, 1", "[1] met"]), "{pair:?}");
    assert!(pair.stderr.contains("exited with 7 on pair-2") && cloud.free_gpus() == 2, "{pair:?}");
    assert_eq!(cloud.ctl("job logs pair --node 0").ok(), "0 of 2, 0");
    cloud.ctl(&format!("job run {flags} -- no-such-program")).fails(127, "Without --workdir");

    cloud.write("broken.yaml", "---\n#cloud-config\npackages: [git\n");
    cloud.ctl(&format!("job run {flags} --user-data broken.yaml -- true")).fails(125, "Failed loading yaml");

    // A job's log has no gap although the daemon and the agent restart.
    let count =
        "cat /data/from-1; trap 'echo ended | tee last; exit' TERM; for n in $(seq 9999); do echo $n; sleep .2; done";
    run(cloud.gcloudctl(&format!("job run -d --name long --share data:/data {flags} -- sh -c")).arg(count)).ok();
    let lines = |cloud: &Cloud| Vec::from_iter(cloud.ctl("job logs long").ok().lines().map(String::from));
    eventually("it counts", || lines(&cloud).len() > 3);
    cloud.kill();
    cloud.start("");
    cloud.ssh("long", "sudo systemctl restart gpucloud-agent").ok();
    let before = lines(&cloud).len();
    eventually("it counts on", || lines(&cloud).len() > before + 3);
    let job = cloud.json("job cancel long");
    assert_eq!(json!([job["state"], job["exit_code"], job["run"]]), json!(["CANCELLED", null, 1]));
    let all = lines(&cloud);
    let numbers = (1..all.len() - 1).map(|number| number.to_string());
    assert_eq!(all, Vec::from_iter(["result".to_owned()].into_iter().chain(numbers).chain(["ended".to_owned()])));
    cloud.ctl("job cp long:last .").ok();
    assert_eq!(cloud.read("last"), "ended\n");
}

#[test]
fn a_pipeline_in_a_container_saves_its_checkpoint() {
    gpucloud_integration::built_image("containers");
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4 --no-egress --spot-notice 10m");
    cloud.sh("mkdir project");
    cloud.write("project/train", crate::data_safety::TRAIN);
    let import = "mkdir -p /tiny/bin; /usr/bin/busybox --install /tiny/bin; tar -cC /tiny . | docker import - tiny";
    cloud.write("import.sh", format!("#!/bin/sh\n{import}\n"));
    let flags = "--gpu t4 --spot --image containers --user-data import.sh --workdir project --container tiny";
    run(cloud
        .gcloudctl(&format!("job run -d --name train {flags} -- sh -c"))
        .arg("sh train | tee log; echo next step"))
    .ok();
    eventually("it has begun", || cloud.ctl("job logs train").stdout.contains("training"));

    cloud.ctl("vm preempt train --no-wait").ok();
    eventually("it has begun again", || {
        let log = cloud.ctl("job logs train").stdout;
        log.contains("next step") || log.matches("training").count() > 1
    });
    assert_eq!(cloud.ctl("job logs train").ok(), "training\nsaving\nsaved\ncheckpoint\nnext step");
}

#[test]
fn a_job_starts_once_after_its_user_data_has_rebooted_the_vm() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4 --no-egress");
    let count_boots = "cat /proc/sys/kernel/random/boot_id >>/var/tmp/boots";
    let needs_reboot = "cloud-init-per once offline sh -c 'rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*; touch /run/reboot-required'";
    for reboot in [
        json!({"bootcmd": [count_boots], "power_state": {"mode": "reboot"}}),
        json!({"bootcmd": [count_boots], "power_state": {"mode": "reboot", "delay": 1}}),
        json!({"bootcmd": [count_boots, needs_reboot], "package_upgrade": true, "package_reboot_if_required": true}),
    ] {
        cloud.write("config", format!("#cloud-config\n{reboot}\n"));
        cloud.sh("gzip -f config");
        let mut job = cloud.gcloudctl(&format!("job run --vcpus 1 {SMALL} --user-data config.gz -- sh -c"));
        assert_eq!(run(job.arg("wc -l </var/tmp/boots; sleep 10")).ok(), "2", "{reboot}");
    }
}
