//! Rotating the cloud's CA and its secrets key, and what a removed controller's disk is worth afterwards.

use gpucloud_integration::{Cloud, Cluster, Sandbox, eventually, run};

use super::{await_ready_hosts, count_events, names, three_controllers_and_two_hosts};

#[test]
fn a_removed_controllers_disk_opens_nothing_and_cannot_pose_as_the_cloud() {
    let mut cluster = three_controllers_and_two_hosts();
    let member = cluster.add_user("ann", "default", "member");
    cluster.ctl_as(&member, "vm create kept --gpu t4").ok();
    let on_its_disk = run(&mut cluster.gpucloudd("c3", "admin-token")).ok();
    cluster.ctl_as(&on_its_disk, "status").ok();
    cluster.kill("c3");
    cluster.sh("cp -a c3 stolen");

    cluster.ctl("controller remove c3 -y").ok();
    cluster.ctl_as(&on_its_disk, "status").fails(4, "does not know the token");
    for name in ["c1", "c2"] {
        let differs = |file: &str| {
            run(cluster.command("cmp").args([name, "stolen"].map(|dir| format!("{dir}/{file}")))).code == Some(1)
        };
        eventually("it has new keys", || differs("ca.pem") && differs("controller/secrets.key"));
    }

    // Earlier tokens and hosts go on working, also after each machine has started again.
    cluster.ctl_as(&member, "vm create more --gpu t4").ok();
    for (name, role) in [("c1", "controller"), ("c2", "controller"), ("fleet", "host")] {
        cluster.spawn(name, role);
    }
    await_ready_hosts(&cluster, 2);
    cluster.add_controller("c4");
    cluster.ctl("controller step-down --to c4").ok();
    assert_eq!(names(&cluster.ctl_as(&member, "vm list -o json").json()), ["kept", "more"]);

    let endpoint = cluster.endpoint("stolen");
    run(&mut cluster.gpucloudd("stolen", "restore --from-own-store --keep-tokens")).ok();
    cluster.start("stolen", &format!("controller --listen {endpoint} --advertise {endpoint}"));
    cluster
        .ctl_as(&member, &format!("--endpoint {endpoint} vm list"))
        .fails(4, "is not the cloud that this token is for");
    assert_eq!(count_events(&cluster, "cloud.rotate-keys"), 1, "the real cloud still answers");
}

#[test]
fn no_request_fails_during_rotations_and_a_controller_that_was_away_catches_up() {
    let mut cluster = three_controllers_and_two_hosts();
    cluster.ctl("controller step-down --to c1").ok();
    cluster.kill("c3");
    std::thread::scope(|scope| {
        let rotations = scope.spawn(|| (0..3).for_each(|_| drop(cluster.ctl("controller rotate-keys -y").ok())));
        while !rotations.is_finished() {
            cluster.ctl("vm create busy --gpu t4").ok();
            cluster.ctl("vm delete busy -y").ok();
        }
    });
    assert_eq!(count_events(&cluster, "host.unreachable"), 0);

    cluster.start("c3", "controller");
    eventually("it can lead", || cluster.ctl("controller step-down --to c3").succeeded());
    cluster.write("phrase", "open sesame");
    cluster.ctl("backup cloud.backup --passphrase-file phrase").ok();
    Cluster::CONTROLLERS.into_iter().for_each(|name| cluster.kill(name));
    run(&mut cluster.gpucloudd("c1", "restore cloud.backup --passphrase-file phrase --force")).ok();
    cluster.start("c1", "controller");
    await_ready_hosts(&cluster, 2);
}

/// The archive is of a release that derived tokens from the secrets key.
#[test]
fn a_rotation_revokes_the_tokens_that_the_old_key_gives_away() {
    let sandbox = Sandbox::enter();
    run(sandbox.command("tar").args(["-xzf", crate::golden::BEFORE_KEY_ROTATION])).ok();
    let cloud = Cloud::up(sandbox, "--image-cache cache");
    let derived = cloud.read("ann.token").trim().to_owned();
    eventually("the new protocol is in force", || cloud.json("status")["protocol"] == 2);
    let random = cloud.ctl("--tenant lab token create --user ann").ok();

    cloud.ctl("controller rotate-keys --keep-old-tokens -y").ok();
    cloud.ctl_as(&derived, "vm list").ok();
    cloud.ctl("controller rotate-keys -y").ok();
    cloud.ctl_as(&derived, "vm list").fails(4, "does not know the token");
    cloud.ctl_as(&random, "vm list").ok();
}
