//! Tests of jobs. `full::jobs` has the jobs with several nodes, and `full::drivers` has those in containers.

use std::thread;

use gpucloud_integration::{Cloud, Sandbox, eventually, run};
use serde_json::json;

const TRAIN: &str = r#"#!/bin/bash
if [ -e checkpoint ]; then
    printf '<%s>' "$@" "$ODD" "$(cat checkpoint data/keep)" "$(ls -A | xargs)" "$(lspci -d 1234:1111 | wc -l)"
    printf '\0\377'
    head -c 300000 /dev/zero | tr '\0' . >&2
    exit 0
fi
trap 'sleep 1; echo saved >checkpoint; echo terminated; exit 0' TERM
echo "first run $GPUCLOUD_JOB_RUN"
sleep 1000 & wait
"#;

pub fn await_job(cloud: &Sandbox, name: &str, state: &str) {
    eventually(&format!("the job {name} is {state}"), || cloud.json(&format!("job get {name}"))["state"] == state);
}

#[test]
fn a_preempted_job_finishes_on_its_second_run() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus a6000x2 --no-egress --spot-notice 10m");
    cloud.sh("mkdir -p bin  'my project/data' 'my project/venv'; cd 'my project'
        printf 'venv/\\r\\n*.tmp\\r\\n' >.gitignore; echo kept >data/keep; touch data/a.tmp venv/big; git init -q");
    cloud.write("my project/train.sh", TRAIN);
    cloud.sh("chmod +x 'my project/train.sh'");
    let mut command = cloud.gcloudctl("job run --name train --gpu a6000x2 --spot --image base --disk 2G");
    command.args([
        "--workdir",
        "my project",
        "--env",
        "ODD=a=b 'c'\n$HOME é",
        "--",
        "./train.sh",
        "two words",
        "",
        "$PWD;*",
        "--help",
    ]);
    let following = thread::spawn(move || command.output().unwrap());
    eventually("it has begun", || {
        following.is_finished() || cloud.ctl("job logs train").stdout.contains("first run 1")
    });
    cloud.sh("grep -rq 'two words' data/controller && ! grep -rq 'HOME é' data/controller");

    // Nothing else tells the host that a job in the queue needs its upload.
    cloud.ctl("job run -d --name next --gpu a6000 --spot --image base --workdir bin true").ok();
    eventually("its host keeps it", || !cloud.sh("ls data/host/images").contains("unclaimed"));
    cloud.ctl("job delete next -y").ok();

    // After a preemption, the second run gets the same arguments and finds the checkpoint.
    cloud.ctl("vm preempt train --no-wait").ok();
    let output = following.join().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}", said.replace("..", ""));
    let expected = "first run 1\nterminated\n<two words><><$PWD;*><--help><a=b 'c'\n$HOME é><saved\nkept>\
                    <.gitignore checkpoint data train.sh><2>";
    assert_eq!(output.stdout, [expected.as_bytes(), b"\0\xff"].concat(), "{}", String::from_utf8_lossy(&output.stdout));
    assert!(said.contains("Left out by .gitignore: venv/, data/a.tmp\n") && said.matches('.').count() > 300_000);
    let job = cloud.json("job get train");
    assert_eq!(json!([job["state"], job["run"], job["exit_code"], cloud.free_gpus()]), json!(["SUCCEEDED", 2, 0, 2]));
    assert!(cloud.ctl("job logs train").ok().starts_with(expected));

    // The job's files can be fetched until the job is deleted.
    cloud.ctl("job cp train:checkpoint fetched").ok();
    assert_eq!(cloud.read("fetched"), "saved\n");
    cloud.ctl("job delete train -y").ok();
    eventually("its disk is gone", || cloud.vm_directories() == 0 && cloud.list("vm").is_empty());
    let blobs = || cloud.sh("ls data/host/images | grep -c '^[0-9a-f]\\{64\\}'");
    eventually("only the base image is left", || blobs() == "3");
}

#[test]
fn jobs_queue_and_are_cancelled_and_bad_ones_are_refused() {
    let cloud = Cloud::simulated("a,t4,2,16,65536\nb,t4,2,16,65536\n", "--spot-notice 2s");
    cloud.ctl("job run --name pair --gpu t4x2 --count 2 --spot --detach -- train").ok();
    await_job(&cloud, "pair", "RUNNING");
    cloud.ctl("vm create urgent --gpu t4x2").ok();
    await_job(&cloud, "pair", "QUEUED");
    assert_eq!((cloud.free_gpus(), cloud.list("queue")[0]["vms"].clone()), (2, json!(["pair-1", "pair-2"])));
    cloud.ctl("vm delete urgent -y").ok();
    await_job(&cloud, "pair", "RUNNING");
    assert_eq!((cloud.free_gpus(), cloud.json("job get pair")["run"].clone()), (0, json!(2)));

    let member = cloud.add_user("bo", "default", "member");
    cloud.ctl_as(&member, "job run --name next --gpu t4 -d -- true").ok();
    cloud.ctl_as(&member, "job cancel pair").fails(4, "only its owner or an admin");
    cloud.ctl("job cp next:x .").fails(1, "has not run");
    assert_eq!(cloud.json("job cancel pair")["state"], "CANCELLED");
    await_job(&cloud, "next", "RUNNING");
    cloud.ctl("job logs -f next").fails(1, "on a simulated host");
    cloud.ctl("vm stop next").ok();
    let job = cloud.json("job get next");
    assert_eq!(json!([job["state"], job["reason"]]), json!(["FAILED", "its node next went down: stopped on request"]));
    cloud.ctl("vm delete next -y").fails(1, "`gcloudctl job delete next`");
    cloud.ctl("job delete next -y").ok();
    assert_eq!(cloud.list("job").len(), 1);

    for (flags, code, cause) in [
        ("--gpu t4", 2, "<COMMAND>"),
        ("--name pair x", 2, "already exists"),
        ("--gpu t4x3 x", 5, "would not fit in an empty cloud"),
        ("--env =1 x", 2, "NAME=VALUE"),
        ("--env UNSET x", 2, "no such variable"),
        ("--container=--privileged x", 2, "not the name of a container image"),
        ("--spot --on-preempt delete x", 2, "always runs again"),
        ("--workdir nowhere x", 2, "not a directory"),
        ("--workdir data/controller x", 1, "simulated ones cannot"),
    ] {
        cloud.ctl(&format!("job run -d {flags}")).fails(code, cause);
    }
    run(cloud.gcloudctl("job run -d x").arg("y".repeat(130_000)).arg("y".repeat(9000))).fails(2, "at most 128 KiB");
    assert_eq!(cloud.list("job").len(), 1);
}

#[test]
fn an_ended_job_holds_only_what_it_wrote_and_its_owner_is_warned_before_it_goes() {
    let cloud = Cloud::simulated("a,t4,1,16,65536", "--spot-notice 1s --job-retention 30s");
    cloud.ctl("quota set --disk 24G").ok();
    let disks = ["one", "two", "three", "four"].map(|name| {
        cloud.ctl(&format!("job run -d --name {name} -- true")).ok();
        await_job(&cloud, name, "RUNNING");
        let disk_mib = cloud.json(&format!("vm get {name}"))["disk_mib"].take();
        cloud.ctl(&format!("job cancel {name}")).ok();
        disk_mib
    });
    assert_eq!(disks, [10 << 10; 4]);

    cloud.ctl("volume create filler --size 20G --host a").ok();
    let shrunk = cloud.ctl("vm create small");
    assert!(shrunk.stdout.contains("and not the default of"), "{shrunk:?}");

    eventually("the next command warns", || cloud.ctl("ssh-key list").stderr.contains("the job one will be deleted"));
    assert_eq!(cloud.json("status")["deletions"][0]["name"], "one");
    eventually("it has gone", || !cloud.ctl("job get one").succeeded());
    assert!(cloud.ctl("events").ok().contains("job.deletion-due"));
}
