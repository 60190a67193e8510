//! Backups, restores and lost tokens.

use gpucloud_integration::{Cluster, eventually, run};
use serde_json::json;

use super::{await_ready_hosts, count_events, names, three_controllers_and_two_hosts};

const RESTORE: &str = "restore cloud.backup --passphrase-file phrase";

#[test]
fn a_backup_restores_on_a_blank_machine_and_what_came_since_is_kept() {
    let mut cluster = three_controllers_and_two_hosts();
    cluster.ctl("host cordon b").ok();
    for vm in ["kept", "deleted", "stopped"] {
        cluster.ctl(&format!("vm create {vm} --gpu t4")).ok();
    }
    cluster.ctl("backup cloud.backup").fails(2, "--passphrase-file");
    // Saved by Notepad, and typed on another day.
    cluster.write("notepad", "\u{feff}open sesame\r\n");
    cluster.write("phrase", "open sesame");
    cluster.ctl("backup hosts.csv --passphrase-file phrase").fails(2, "not a backup");
    cluster.ctl_at("c2", "backup cloud.backup --passphrase-file notepad").ok();
    let (old_token, cloud_id) = (cluster.context().token, cluster.json("status")["cloud_id"].take());
    cluster.ctl("vm delete deleted -y").ok();
    cluster.ctl("vm stop stopped").ok();
    cluster.ctl("vm create since --gpu t4x3").ok();
    for name in Cluster::CONTROLLERS {
        cluster.kill(name);
    }

    cluster.write("wrong", "open barley");
    cluster.sh("head -c -1 cloud.backup >cut.backup");
    for (command, cause) in [
        ("restore cloud.backup --passphrase-file wrong", "the passphrase is wrong"),
        ("restore cut.backup --passphrase-file phrase", "cut short"),
        ("restore hosts.csv --passphrase-file phrase", "not a file that `gcloudctl backup` wrote"),
    ] {
        run(&mut cluster.gpucloudd("blank", command)).fails(2, cause);
    }
    assert!(!cluster.path("blank").exists());
    run(&mut cluster.gpucloudd("c2", RESTORE)).fails(2, "add --force");
    run(&mut cluster.gpucloudd("blank", &format!("{RESTORE} --keep-tokens"))).ok();
    let listen = cluster.endpoint("c1");
    cluster.start("blank", &format!("controller --listen {listen}"));
    cluster.use_config_of("blank");
    await_ready_hosts(&cluster, 2);

    let status = run(cluster.gcloudctl("status -o json").env("GCLOUDCTL_TOKEN", old_token)).json();
    assert_eq!(status["cloud_id"], cloud_id);
    assert_eq!(["vm.create", "cloud.restore"].map(|action| count_events(&cluster, action)), [3, 1]);
    cluster.ctl("vm wait kept --state running").ok();
    assert_eq!(["deleted", "stopped"].map(|vm| cluster.state(vm)), ["FAILED", "STOPPED"]);
    let orphan = cluster.json("host get a")["orphans"][0].take();
    assert_eq!(json!([orphan["name"], orphan["running"]]), json!(["since", true]));
    cluster.ctl("vm create new --gpu t4").fails(5, "no capacity");
    cluster.ctl("host delete-orphan a since -y").ok();
    cluster.ctl("vm create new --gpu t4x3").ok();

    // Two of the old ones would be a quorum.
    for name in ["c2", "c3"] {
        cluster.spawn(name, "controller");
    }
    for name in ["c2", "c3"] {
        cluster.await_failure(name, "restored without this controller");
    }
    cluster.start("c2", &format!("controller --rejoin --join {}", cluster.join_token("controller")));
    cluster.await_voters();
    assert_eq!(cluster.list("controller").len(), 2);
}

#[test]
fn the_last_controller_carries_on_from_its_own_store() {
    let mut cluster = three_controllers_and_two_hosts();
    cluster.ctl("controller step-down --to c3").ok();
    cluster.ctl("vm create kept --gpu t4").ok();
    cluster.kill("c1");
    cluster.kill("c2");
    cluster.ctl("vm list").fails(7, "gpucloudd restore");
    run(&mut cluster.gpucloudd("c3", "restore --from-own-store")).fails(1, "in use by another gpucloudd");
    cluster.kill("c3");
    run(&mut cluster.gpucloudd("c3", "restore --from-own-store")).ok();
    cluster.use_config_of("c3");
    cluster.start("c3", "controller");
    await_ready_hosts(&cluster, 2);
    cluster.ctl("vm wait kept --state running").ok();
    cluster.ctl("vm create more --gpu t4").ok();
    assert_eq!((names(&cluster.json("controller list")), cluster.free_gpus()), (vec!["c3"], 6));
    assert_eq!(count_events(&cluster, "vm.create"), 2);
}

#[test]
fn a_lost_token_is_replaced_on_any_controller() {
    let mut cluster = three_controllers_and_two_hosts();
    let status = |cluster: &Cluster, token: &str| run(cluster.gcloudctl("status").env("GCLOUDCTL_TOKEN", token));
    let first = cluster.context().token;
    run(&mut cluster.gpucloudd("fleet", "admin-token")).fails(2, "has no controller");
    let second = run(&mut cluster.gpucloudd("c2", "admin-token")).ok();
    status(&cluster, &second).ok();
    status(&cluster, &first).ok();

    cluster.kill("c3");
    let third = run(&mut cluster.gpucloudd("c3", "admin-token --revoke-others")).ok();
    status(&cluster, &third).fails(4, "gpucloudd admin-token");
    cluster.start("c3", "controller");
    eventually("the new token works", || status(&cluster, &third).succeeded());
    status(&cluster, &first).fails(4, "does not know the token");
    status(&cluster, &second).fails(4, "does not know the token");
    cluster.ctl("--config c3/admin.toml status").ok();
}
