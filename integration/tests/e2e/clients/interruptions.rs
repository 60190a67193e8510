//! Tests Terraform with many VMs at once, and with applies that are cut short.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::process::CommandExt;

use gpucloud_integration::{Background, Machines, Terraform, eventually};
use rustix::process::{Pid, Signal, kill_process_group};

use super::{TOOLS, add_member, text};

/// Returns a configuration of `count` VMs. The VMs have no names, so only the provider keeps them from being made
/// twice.
fn nameless_vms_config(count: usize) -> String {
    format!("resource \"gpucloud_vm\" \"many\" {{\n count = {count}\n gpu = \"t4\"\n}}\n")
}

fn start_cloud(tool: &str) -> (Machines, Terraform) {
    let hosts: String = (0..26).map(|number| format!("h{number},t4,8,64,262144\n")).collect();
    let cloud = Machines::on_loopback().with_controllers("").with_simulated_hosts(&hosts);
    let terraform = Terraform::init(&cloud, tool, &add_member(&cloud));
    (cloud, terraform)
}

fn list_vm_ids(cloud: &Machines) -> BTreeSet<String> {
    cloud.json("vm list --tenant acme").as_array().unwrap().iter().map(|vm| text(&vm["id"]).to_owned()).collect()
}

#[track_caller]
fn assert_state_has_all(cloud: &Machines, terraform: &Terraform, count: usize) {
    let known: BTreeSet<_> =
        terraform.resources().iter().map(|resource| text(&resource["values"]["id"]).to_owned()).collect();
    assert_eq!((known.len(), known), (count, list_vm_ids(cloud)));
    assert_eq!(terraform.plan(), "");
}

/// Starts an apply in a process group of its own, as a terminal does. Returns once the cloud has `vms` VMs.
fn begin_apply(cloud: &Machines, terraform: &Terraform, flags: &str, vms: usize) -> Background {
    let mut command = terraform.command(&format!("apply -auto-approve {flags}"));
    let log = File::create(cloud.path("apply.log")).unwrap();
    let mut apply = Background(command.stdout(log.try_clone().unwrap()).stderr(log).process_group(0).spawn().unwrap());
    eventually("the apply is under way", || {
        assert!(!apply.has_exited(), "the apply has ended");
        list_vm_ids(cloud).len() >= vms
    });
    apply
}

#[test]
fn a_hundred_vms_apply_in_parallel_and_a_failover_duplicates_none() {
    for tool in TOOLS {
        let (mut cloud, terraform) = start_cloud(tool);
        terraform.write("main.tf", &nameless_vms_config(100));
        terraform.run("apply -auto-approve -parallelism=100").ok();
        assert_state_has_all(&cloud, &terraform, 100);
        assert!(terraform.resources().iter().all(|resource| resource["values"]["state"] == "RUNNING"));

        // The leader is killed in the middle of the second hundred.
        terraform.write("main.tf", &nameless_vms_config(200));
        let leader = cloud.leader();
        let mut apply = begin_apply(&cloud, &terraform, "", 105);
        cloud.kill(&leader);
        assert!(!apply.has_exited() && apply.0.wait().unwrap().success());
        assert_state_has_all(&cloud, &terraform, 200);

        terraform.run("destroy -auto-approve -parallelism=100").ok();
        assert!(list_vm_ids(&cloud).is_empty());
    }
}

#[test]
fn an_apply_that_is_interrupted_or_killed_loses_and_duplicates_nothing() {
    for tool in TOOLS {
        let (cloud, terraform) = start_cloud(tool);
        for (signal, count) in [(Signal::INT, 4), (Signal::KILL, 8)] {
            terraform.write("main.tf", &nameless_vms_config(count));
            // While the hosts are frozen, no VM comes up.
            cloud.signal("fleet", Signal::STOP);
            let mut apply = begin_apply(&cloud, &terraform, "", count);
            kill_process_group(Pid::from_child(&apply.0), signal).unwrap();
            apply.0.wait().unwrap();
            cloud.signal("fleet", Signal::CONT);
            if signal == Signal::KILL {
                assert_eq!(terraform.resources().len(), 4);
                assert!(terraform.apply().contains("An apply that was killed made vm_"));
            }
            assert_state_has_all(&cloud, &terraform, count);
        }
        assert_eq!(cloud.sh("find .terraform/gpucloud-pending -type f"), "");
    }
}
