//! Tests of tenants' networks and I/O limits under each VMM. Each VMM has its own network device and its own rate
//! limiter.

use gpucloud_integration::{Rig, eventually};

use super::{SMALL, for_each_vmm};

/// The second VM of a tenant has this address.
const SERVER_ADDRESS: &str = "10.200.0.11";

for_each_vmm!(a_tenants_vms_reach_each_other_within_their_limits);
fn a_tenants_vms_reach_each_other_within_their_limits(vmm: &str) {
    let rig = Rig::for_vmm(vmm, "");
    rig.up(&format!("--vmm {vmm}"));
    rig.ctl(&format!("vm create client --vcpus 1 {SMALL}")).ok();
    rig.ctl(&format!("vm create server --vcpus 1 {SMALL} --publish 20080:80 --iops-limit 100")).ok();
    let serve = "hostname >index.html; head -c 1M /dev/urandom >large; sudo systemd-run -q busybox httpd -f -h $PWD";
    rig.ssh("server", serve);

    eventually("the client reaches the server by name", || {
        rig.ctl("vm ssh client -- curl -sm 20 server.internal").stdout == "server\n"
    });
    assert_eq!(rig.ssh("client", "curl -s server/large | md5sum"), rig.ssh("server", "md5sum <large"));
    let largest_ping = "cat /sys/class/net/eth0/mtu; sudo ping -c1 -W20 -M do -s 1342 server >/dev/null; echo $?";
    assert_eq!(rig.ssh("client", largest_ping), "1370\n0");
    assert_eq!(rig.sh("curl -s 127.0.0.1:20080").ok(), "server");

    check_limits(&rig);

    // Another tenant's VM cannot reach the server.
    rig.sh("gcloudctl vm delete client -y; gcloudctl tenant create other").ok();
    rig.ctl(&format!("vm create stranger --tenant other --vcpus 1 {SMALL}")).ok();
    let try_server = format!("curl -s --connect-timeout 5 {SERVER_ADDRESS} || echo closed");
    assert_eq!(rig.ssh("server", &try_server), "server");
    assert_eq!(rig.ssh("stranger --tenant other", &try_server), "closed");
}

/// A limit sets a least time, which no slow machine can undercut.
fn check_limits(rig: &Rig) {
    let seconds_for = |vm: &str, command: &str| -> u32 {
        rig.ssh(vm, &format!("start=$SECONDS; {command}; echo $((SECONDS - start))")).parse().unwrap()
    };
    // This is 1,000 reads at 100 a second, less the first second's burst.
    let read = "sudo dd if=/dev/vda of=/dev/null bs=4K count=1000 iflag=direct status=none";
    assert!(seconds_for("server", read) >= 8);

    // This is 1 MiB at 125 kB a second, less the first second's burst.
    rig.ctl("vm update server --net-limit 1mbit").ok();
    assert!(seconds_for("client", "curl -so /dev/null server/large") >= 6);
}
