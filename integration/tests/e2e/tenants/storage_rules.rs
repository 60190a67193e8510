//! Tests of where storage goes and what is refused, on simulated hosts.

use gpucloud_integration::{Cloud, Machines, eventually, run};
use rustix::process::Signal;
use serde_json::json;

use super::{columns, two_tenants};

fn list_states_and_hosts(cloud: &gpucloud_integration::Sandbox, noun: &str) -> String {
    columns(&cloud.json(&format!("{noun} list")), &["name", "state", "host"])
}

#[test]
fn a_stopped_vm_whose_host_is_full_moves_with_its_volumes() {
    let cloud = Cloud::simulated("a,t4,1,16,65536\nb,t4,1,16,65536", "--spot-notice 1s");
    cloud.ctl("volume create data --size 1T --host b").ok();
    assert_eq!(cloud.json("vm create mine --gpu t4 --volume data")["host"], "b");
    cloud.ctl("vm stop mine").ok();
    cloud.ctl("share create anchor --host b").ok();
    cloud.ctl("vm create squatter --gpu t4 --share anchor").ok();
    assert_eq!(cloud.json("vm start mine")["host"], "a");
    assert_eq!(list_states_and_hosts(&cloud, "volume"), "data ATTACHED a");

    // A drain moves stopped VMs where it can, and names what has to stay.
    cloud.ctl("vm stop mine").ok();
    cloud.ctl("vm create another --gpu t4 --spot").ok();
    cloud.ctl("vm update mine --spot").ok();
    cloud.ctl("vm start mine").fails(5, "Its disk is on a, and no other host of that pool has room either");
    let drained = cloud.ctl("host drain a");
    assert!(!drained.stderr.contains("These stay"), "{drained:?}");
    assert_eq!(list_states_and_hosts(&cloud, "vm"), "another STOPPED b, mine STOPPED b, squatter RUNNING b");
    cloud.ctl("vm move mine --to a").fails(1, "the host a is cordoned");
    cloud.ctl("vm move mine").fails(5, "no other host of its pool");
    assert!(cloud.ctl("host drain b").stderr.contains("2 stopped VMs, 1 volumes, 1 shares"));

    // The storage of a removed host is marked as failed.
    cloud.ctl("host remove b --force -y").ok();
    assert_eq!(
        [list_states_and_hosts(&cloud, "volume"), list_states_and_hosts(&cloud, "share")],
        ["data FAILED ", "anchor FAILED "]
    );
    cloud.ctl("host uncordon a").ok();
    cloud.ctl("volume detach data").ok();
    cloud.ctl("vm create heir --volume data").fails(1, "its host b was removed");
    cloud.ctl("volume delete data -y").ok();
}

#[test]
fn bad_requests_name_their_cause_and_members_change_only_their_own() {
    let cloud = two_tenants();
    let [ann, bob] = ["ann", "bob"].map(|name| cloud.add_user(name, "acme", "member"));
    let setup = ["volume create data --size 1G", "volume create spare --size 1G", "share create here --host a"];
    for command in setup.into_iter().chain(["share create there --host b", "vm create box --volume data --share here"])
    {
        cloud.ctl_as(&ann, command).ok();
    }
    for (command, code, cause) in [
        ("volume create data --size 1G", 2, "the volume data already exists"),
        ("volume create Data --size 1G", 2, "not a valid volume name"),
        ("volume create tiny --size 1M", 2, "from 16M to 15T"),
        ("volume grow data --size 512M", 2, "can only grow"),
        ("volume snapshot spare", 1, "has never been used"),
        ("volume restore data typo -y", 3, "has no snapshot"),
        ("volume attach spare box --path /mnt/data/below", 2, "overlap"),
        ("volume attach spare box --path /etc", 2, "the guest needs /etc"),
        ("vm create x --volume data", 1, "is attached to box"),
        ("vm create x --volume typo", 3, "there is no volume"),
        ("vm create x --share here:data", 2, "absolute path"),
        ("vm create x --share here:/a:rx", 2, "NAME:PATH:ro"),
        ("vm create x --share here:/a --share here:/b", 2, "given twice"),
        ("vm create x --share here --share there", 1, "must be on one host"),
        ("vm update box --share none", 1, "stop it first"),
        ("share grant mine /home --host a --uid 1000", 4, "only an operator"),
    ] {
        cloud.ctl_as(&ann, command).fails(code, cause);
    }
    for command in ["vm create x --volume spare", "volume export data stolen", "share delete there -y"] {
        cloud.ctl_as(&bob, command).fails(4, "is ann's");
    }
    assert_eq!(cloud.ctl_as(&bob, "vm create x --share there:ro -o json").json()["host"], "b");
    cloud.ctl("--tenant acme user remove ann -y").ok();
    let left = columns(&cloud.json("--tenant acme user leftovers"), &["kind", "name"]);
    assert_eq!(left, "share here, share there, vm box, volume data, volume spare");
    cloud.ctl("--tenant acme user give bob volume spare").ok();
    cloud.ctl_as(&bob, "volume attach spare x").ok();
}

#[test]
fn a_restore_finds_what_has_moved_since_and_deletes_nothing() {
    let mut cloud = Machines::on_loopback();
    cloud.start("c1", "controller --name c1");
    let mut cloud = cloud.with_simulated_hosts("a,t4,1,16,65536\nb,t4,1,16,65536");
    for (name, host) in [("east", "a"), ("west", "b")] {
        cloud.ctl(&format!("volume create {name} --size 1G --host {host}")).ok();
        cloud.ctl(&format!("vm create {name} --volume {name}")).ok();
        cloud.ctl(&format!("vm stop {name}")).ok();
    }
    // The backup has a move under way.
    cloud.signal("fleet", Signal::STOP);
    cloud.ctl("vm move east --no-wait").ok();
    cloud.write("phrase", "open sesame");
    cloud.ctl("backup cloud.backup --passphrase-file phrase").ok();
    cloud.signal("fleet", Signal::CONT);
    cloud.ctl("vm move west --to a").ok();
    cloud.ctl("volume snapshot west later").ok();
    let since = cloud.json("volume create since --size 3G --host a")["id"].take();
    eventually("the old copies have gone", || columns(&cloud.json("host list"), &["departures"]) == "0, 0");

    cloud.kill("c1");
    run(&mut cloud.gpucloudd("c1", "restore cloud.backup --passphrase-file phrase --force")).ok();
    cloud.start("c1", "controller");
    eventually("both have linked", || columns(&cloud.json("host list"), &["state"]) == "READY, READY");
    assert_eq!(list_states_and_hosts(&cloud, "vm"), "east STOPPED b, west STOPPED a");
    assert_eq!(list_states_and_hosts(&cloud, "volume"), "east ATTACHED b, west ATTACHED a");
    assert_eq!(columns(&cloud.json("volume get west")["snapshots"], &["size_mib"]), "1024");
    let orphans = cloud.json("host get a")["orphans"].take();
    assert_eq!(json!([orphans[0]["id"], orphans[0]["disk_mib"], orphans[1]]), json!([since, 3072, null]));
    assert_eq!(cloud.json(&format!("host delete-orphan a {} -y", since.as_str().unwrap()))["orphans"], json!([]));
    cloud.ctl("vm start east").ok();
}

#[test]
fn only_its_owner_writes_to_a_share_until_the_owner_opens_it() {
    let cloud = two_tenants();
    let [ann, bob] = ["ann", "bob"].map(|name| cloud.add_user(name, "acme", "member"));
    cloud.ctl_as(&ann, "share create data").ok();
    cloud.ctl_as(&bob, "cluster create ml").ok();
    cloud.ctl_as(&bob, "vm create reader --share data:/data:ro").ok();
    cloud.ctl_as(&bob, "vm stop reader").ok();
    for command in [
        "vm create --share data",
        "vm update reader --share data",
        "job run -d --share data true",
        "node-pool create gpu --cluster ml --share data",
    ] {
        cloud.ctl_as(&bob, command).fails(4, "only ann and admins may write");
    }
    cloud.ctl_as(&bob, "share update data --writers tenant").fails(4, "is ann's");
    cloud.ctl("--tenant acme vm create by-admin --share data").ok();

    cloud.ctl_as(&ann, "share update data --writers tenant").ok();
    cloud.ctl_as(&bob, "vm create writer --share data").ok();
    cloud.ctl_as(&ann, "share update data --writers owner").fails(1, "the VM writer");
    cloud.ctl_as(&bob, "vm delete writer -y").ok();
    assert_eq!(cloud.ctl_as(&ann, "share update data --writers owner -o json").json()["writers"], "OWNER");
}
