//! Tests of backups, restores and lost tokens.

use gpucloud_integration::{Machines, eventually, run};
use serde_json::json;

use super::{await_ready_hosts, count_events, names, three_controllers_and_two_hosts};

const RESTORE: &str = "restore cloud.backup --passphrase-file phrase";

#[test]
fn a_backup_restores_on_a_blank_machine_and_what_came_since_is_kept() {
    let mut cloud = three_controllers_and_two_hosts();
    cloud.ctl("host cordon b").ok();
    for vm in ["kept", "deleted", "stopped"] {
        cloud.ctl(&format!("vm create {vm} --gpu t4")).ok();
    }
    cloud.ctl("backup cloud.backup").fails(2, "--passphrase-file");
    // The same passphrase is once saved by Notepad, and once typed on another day.
    cloud.write("notepad", "\u{feff}open sesame\r\n");
    cloud.write("phrase", "open sesame");
    cloud.ctl("backup hosts.csv --passphrase-file phrase").fails(2, "not a backup");
    cloud.ctl_at("c2", "backup cloud.backup --passphrase-file notepad").ok();
    let old_token = cloud.context().token;
    let cloud_id = cloud.json("status")["cloud_id"].take();
    cloud.ctl("vm delete deleted -y").ok();
    cloud.ctl("vm stop stopped").ok();
    cloud.ctl("vm create since --gpu t4x3").ok();
    for name in Machines::CONTROLLERS {
        cloud.kill(name);
    }

    // A wrong passphrase or a bad file is refused, and leaves nothing behind.
    cloud.write("wrong", "open barley");
    cloud.sh("head -c -1 cloud.backup >cut.backup");
    for (command, cause) in [
        ("restore cloud.backup --passphrase-file wrong", "the passphrase is wrong"),
        ("restore cut.backup --passphrase-file phrase", "cut short"),
        ("restore hosts.csv --passphrase-file phrase", "not a file that `gcloudctl backup` wrote"),
    ] {
        run(&mut cloud.gpucloudd("blank", command)).fails(2, cause);
    }
    assert!(!cloud.path("blank").exists());
    run(&mut cloud.gpucloudd("c2", RESTORE)).fails(2, "add --force");
    run(&mut cloud.gpucloudd("blank", &format!("{RESTORE} --keep-tokens"))).ok();
    let listen = cloud.endpoint("c1");
    cloud.start("blank", &format!("controller --listen {listen}"));
    cloud.use_config_of("blank");
    await_ready_hosts(&cloud, 2);

    // The restored cloud is the same cloud, and takes over what has happened on the hosts since the backup.
    let status = run(cloud.gcloudctl("status -o json").env("GCLOUDCTL_TOKEN", old_token)).json();
    assert_eq!(status["cloud_id"], cloud_id);
    assert_eq!(["vm.create", "cloud.restore"].map(|action| count_events(&cloud, action)), [3, 1]);
    cloud.ctl("vm wait kept --state running").ok();
    assert_eq!(["deleted", "stopped"].map(|vm| cloud.state(vm)), ["FAILED", "STOPPED"]);
    let orphan = cloud.json("host get a")["orphans"][0].take();
    assert_eq!(json!([orphan["name"], orphan["running"]]), json!(["since", true]));
    cloud.ctl("vm create new --gpu t4").fails(5, "no capacity");
    cloud.ctl("host delete-orphan a since -y").ok();
    cloud.ctl("vm create new --gpu t4x3").ok();

    // The old controllers are locked out, although two of them would be a quorum.
    for name in ["c2", "c3"] {
        cloud.spawn(name, "controller");
    }
    for name in ["c2", "c3"] {
        cloud.await_failure(name, "restored without this controller");
    }
    cloud.start("c2", &format!("controller --rejoin --join {}", cloud.join_token("controller")));
    cloud.await_voters();
    assert_eq!(cloud.list("controller").len(), 2);
}

#[test]
fn the_last_controller_carries_on_from_its_own_store() {
    let mut cloud = three_controllers_and_two_hosts();
    cloud.ctl("controller step-down --to c3").ok();
    cloud.ctl("vm create kept --gpu t4").ok();
    cloud.kill("c1");
    cloud.kill("c2");
    cloud.ctl("vm list").fails(7, "gpucloudd restore");
    run(&mut cloud.gpucloudd("c3", "restore --from-own-store")).fails(1, "in use by another gpucloudd");
    cloud.kill("c3");
    run(&mut cloud.gpucloudd("c3", "restore --from-own-store")).ok();
    cloud.use_config_of("c3");
    cloud.start("c3", "controller");
    await_ready_hosts(&cloud, 2);
    cloud.ctl("vm wait kept --state running").ok();
    cloud.ctl("vm create more --gpu t4").ok();
    assert_eq!((names(&cloud.json("controller list")), cloud.free_gpus()), (vec!["c3"], 6));
    assert_eq!(count_events(&cloud, "vm.create"), 2);
}

#[test]
fn a_lost_token_is_replaced_on_any_controller() {
    let mut cloud = three_controllers_and_two_hosts();
    let status = |cloud: &Machines, token: &str| run(cloud.gcloudctl("status").env("GCLOUDCTL_TOKEN", token));
    let first = cloud.context().token;
    run(&mut cloud.gpucloudd("fleet", "admin-token")).fails(2, "has no controller");
    let second = run(&mut cloud.gpucloudd("c2", "admin-token")).ok();
    status(&cloud, &second).ok();
    status(&cloud, &first).ok();

    cloud.kill("c3");
    let third = run(&mut cloud.gpucloudd("c3", "admin-token --revoke-others")).ok();
    status(&cloud, &third).fails(4, "gpucloudd admin-token");
    cloud.start("c3", "controller");
    eventually("the new token works", || status(&cloud, &third).succeeded());
    status(&cloud, &first).fails(4, "does not know the token");
    status(&cloud, &second).fails(4, "does not know the token");
    cloud.ctl("--config c3/admin.toml status").ok();
}
