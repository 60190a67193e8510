//! Leading, following, leaving and catching up.

use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateVmRequest, DeleteVmRequest};
use gpucloud_client::call;
use gpucloud_common::openssh;
use gpucloud_integration::{Cluster, eventually, run};
use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use super::{TWO_HOSTS, await_ready_hosts, count_events, names, three_controllers_and_two_hosts};

#[test]
fn any_controller_serves_and_everybody_follows_the_lead() {
    let mut cluster = Cluster::on_loopback();
    let listen = cluster.endpoint("c1");
    cluster.start("c1", &format!("controller --name c1 --listen {listen}"));
    // Both the host's token and the user's know only the first controller.
    let (early_token, mut cluster) = (cluster.context().token, cluster.with_simulated_hosts(TWO_HOSTS));
    cluster.ctl("controller step-down").fails(1, "no other controller is a voter");
    cluster.add_controller("c2");
    cluster.add_controller("c3");
    for name in Cluster::CONTROLLERS {
        cluster.ctl_at(name, &format!("vm create at-{name} --gpu t4")).ok();
    }
    for name in Cluster::CONTROLLERS {
        assert_eq!(names(&cluster.ctl_at(name, "vm list -o json").json()), ["at-c1", "at-c2", "at-c3"]);
    }
    assert_ne!(cluster.json("controller step-down")["name"], "c1");
    assert_eq!(cluster.json("controller step-down --to c1")["name"], "c1");
    assert_eq!(cluster.leader(), "c1");

    cluster.kill("c1");
    run(cluster.gcloudctl("vm create after --gpu t4").env("GCLOUDCTL_TOKEN", early_token)).ok();
    await_ready_hosts(&cluster, 2);
    assert!(cluster.ctl("status").ok().contains("127.0.0.1:7443 (unreachable)"));
    // The hosts remember what they have learned.
    cluster.start("fleet", "host");
    assert_eq!((cluster.state("at-c1"), cluster.free_gpus()), ("RUNNING".into(), 4));

    let leader = cluster.leader();
    cluster.kill(if leader == "c2" { "c3" } else { "c2" });
    cluster.ctl("vm create lost --gpu t4").fails(7, "quorum");
    cluster.ctl_at(&leader, "vm list").fails(7, "quorum");
    cluster.start("c1", "controller");
    assert_eq!(cluster.state("after"), "RUNNING");
}

#[test]
fn a_removal_keeps_the_quorum_and_locks_the_controller_out() {
    let mut cluster = three_controllers_and_two_hosts();
    cluster.ctl("vm create kept --gpu t4").ok();
    cluster.ctl("controller step-down --to c1").ok();
    cluster.kill("c3");
    eventually("c3 is missed", || cluster.list("controller")[2]["reachable"] == false);
    cluster.ctl("controller remove c2 -y").fails(1, "that would break the quorum");
    cluster.ctl("controller step-down --to c3").fails(1, "c3 is not a voter that is up to date");
    cluster.ctl("controller remove c9 -y").fails(3, "c9");

    // It was off when it was removed, so only the others can tell it.
    cluster.ctl("controller remove c3 -y").ok();
    cluster.spawn("c3", "controller");
    cluster.await_failure("c3", "has been removed from the cloud");
    cluster.spawn("c3", "controller --rejoin");
    cluster.await_failure("c3", "has been removed from the cloud");

    cluster.ctl("controller remove c1 -y").ok();
    cluster.await_failure("c1", "has been removed from the cloud");
    assert_eq!(names(&cluster.json("controller list")), ["c2"]);
    cluster.ctl("controller remove c2 -y").fails(1, "the only controller");
    cluster.ctl("vm create more --gpu t4").ok();

    let token = cluster.join_token("controller");
    cluster.start("c1", &format!("controller --rejoin --join {token}"));
    cluster.await_voters();
    cluster.ctl("controller step-down --to c1").ok();
    assert_eq!(names(&cluster.json("vm list")), ["kept", "more"]);
}

#[tokio::test]
async fn the_log_is_compacted_and_a_controller_that_was_away_catches_up_by_snapshot() {
    let mut cluster = three_controllers_and_two_hosts();
    cluster.ctl("controller step-down --to c1").ok();
    cluster.kill("c3");
    let left_at = cluster.log_position();
    let key = |_| openssh::public_half(&openssh::generate_private_key()).unwrap().line;
    let (client, ssh_keys) = (cluster.client(), (0..32).map(key).collect());
    // 3 KB each.
    let request = CreateVmRequest { ssh_keys, ..Default::default() };
    for _ in 0..450 {
        let vm = call!(client, VmServiceClient.create_vm, request.clone()).await.unwrap().id;
        call!(client, VmServiceClient.delete_vm, DeleteVmRequest { vm }).await.unwrap();
    }
    cluster.ctl("vm create newest --gpu t4").ok();

    for name in ["c1", "c2"] {
        cluster.kill(name);
        let store = redb::Database::open(cluster.path(name).join("controller/raft.redb")).unwrap();
        let log = store.begin_read().unwrap().open_table(TableDefinition::<u64, &[u8]>::new("log")).unwrap();
        assert!(log.first().unwrap().unwrap().0.value() > left_at + 100, "{name} still has what c3 lacks");
    }
    cluster.spawn("c1", "controller");
    cluster.start("c3", "controller");
    eventually("c3 can lead", || cluster.ctl("controller step-down --to c3").succeeded());
    assert_eq!((cluster.leader(), names(&cluster.json("vm list"))), ("c3".into(), vec!["newest"]));
    assert_eq!(count_events(&cluster, "vm.create"), 451);
}
