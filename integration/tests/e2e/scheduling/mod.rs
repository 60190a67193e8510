//! Tests of the scheduler's policy, through the command line.

mod limits;
mod plan;
mod queue;

use gpucloud_integration::{Cloud, Sandbox};
use serde_json::json;

use crate::tenants::columns;

fn states(cloud: &Sandbox, flags: &str) -> String {
    columns(&cloud.json(&format!("vm list {flags}")), &["name", "state"])
}

#[test]
fn it_takes_the_tightest_gpus_on_a_host_with_the_labels() {
    let sandbox = Sandbox::enter();
    let header = "name,gpu_model,gpus,vcpus,memory_mib,gpus_per_nvlink,gpus_per_numa_node";
    sandbox.write("hosts.csv", format!("{header}\nbridged,a6000,8,64,524288,2,4\nplain,a6000,2,16,65536"));
    let cloud = Cloud::up(sandbox, "--simulate hosts.csv");
    let gpus = |flags: &str| {
        let vm = cloud.json(&format!("vm create {flags}"));
        format!("{} {}", vm["host"].as_str().unwrap(), columns(&vm["gpus"], &["address"]))
    };
    assert_eq!(gpus("--gpu a6000x2"), "bridged sim-00, sim-01");
    assert_eq!(gpus("--gpu a6000"), "bridged sim-02");
    assert_eq!(gpus("--gpu a6000x4"), "bridged sim-04, sim-05, sim-06, sim-07");

    cloud.ctl("vm create --gpu a6000 --label disk=nvme").fails(5, "2 hosts without the label disk=nvme");
    cloud.ctl("host update plain --label nvme").fails(2, "KEY=VALUE");
    cloud.ctl("host update plain --label Disk=SATA,site=lab").ok();
    assert_eq!(cloud.json("host update plain --label disk=nvme --remove-label site")["labels"], json!(["disk=nvme"]));
    assert_eq!(gpus("--gpu a6000 --label disk=nvme"), "plain sim-00");
}

#[test]
fn several_vms_start_close_together_or_not_at_all_and_a_dry_run_changes_nothing() {
    let cloud = Cloud::simulated("a,t4,4,16,65536\nb,t4,4,16,65536\nc,t4,4,16,65536", "--spot-notice 1h");
    for (host, rack) in [("a", 1), ("b", 2), ("c", 2)] {
        cloud.ctl(&format!("host update {host} --label rack=r{rack}")).ok();
    }
    cloud.ctl("vm create x --gpu t4x2 --count 7").fails(5, "no capacity for 7 times t4x2: 6 would fit");
    cloud.ctl("vm create w-3 --gpu none").ok();
    cloud.ctl("vm create w --gpu t4x2 --count 3").fails(2, "\"w-3\" already exists");
    cloud.ctl("vm delete w-3 -y").ok();
    assert_eq!(cloud.list("vm").len(), 0);
    assert_eq!(
        columns(&cloud.json("vm create w --gpu t4x2 --count 3 --spot"), &["name", "host"]),
        "w-1 b, w-2 b, w-3 c"
    );

    // A dry run predicts hosts and evictions, and writes nothing to the log.
    let position = cloud.log_position();
    let preview = cloud.json("vm create firm --gpu t4x4 --count 2 --dry-run");
    assert_eq!((columns(&preview["vms"], &["host"]), &preview["evictions"]), ("c, b".to_owned(), &json!(3)));
    assert!(cloud.ctl("vm create --gpu t4x4 --dry-run").ok().contains("would evict: 0"));
    cloud.ctl("vm create --gpu t4x8 --dry-run").fails(5, "3 hosts with too few such GPUs free");
    assert_eq!(cloud.log_position(), position);

    // One VM of the group has a free host, and waits for the others all the same.
    cloud.ctl("vm create firm --gpu t4x4 --count 3 --no-wait").ok();
    cloud.ctl("vm stop w-3 --force").ok();
    assert!(states(&cloud, "").starts_with("firm-1 QUEUED, firm-2 QUEUED, firm-3 QUEUED"));
    cloud.ctl("vm delete w-1 w-2 -y").ok();
    for number in 1..=3 {
        cloud.ctl(&format!("vm wait firm-{number}")).ok();
    }
}

#[test]
fn a_spot_vm_has_its_guaranteed_time() {
    let mut cloud = Cloud::simulated("a,t4,1,16,65536", "--spot-notice 1s --spot-min-runtime 1h");
    cloud.ctl("vm create spot --gpu t4 --spot").ok();
    cloud.ctl("vm create firm --gpu t4").fails(5, "have not yet had their guaranteed run time");
    cloud.ctl("vm create firm --gpu t4 --queue --no-wait").ok();
    cloud.kill();
    cloud.start("--spot-min-runtime 3s");
    cloud.ctl("vm wait firm").ok();
    assert_eq!(cloud.state("spot"), "STOPPED");
}
