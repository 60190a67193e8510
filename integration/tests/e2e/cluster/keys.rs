//! Tests of rotating the cloud's CA and its secrets key, and of what a removed controller's disk is worth afterwards.

use gpucloud_integration::{Cloud, Machines, Sandbox, eventually, run};

use super::{await_ready_hosts, count_events, names, three_controllers_and_two_hosts};

#[test]
fn a_removed_controllers_disk_opens_nothing_and_cannot_pose_as_the_cloud() {
    let mut cloud = three_controllers_and_two_hosts();
    let member = cloud.add_user("ann", "default", "member");
    cloud.ctl_as(&member, "vm create kept --gpu t4").ok();
    let on_its_disk = run(&mut cloud.gpucloudd("c3", "admin-token")).ok();
    cloud.ctl_as(&on_its_disk, "status").ok();
    cloud.kill("c3");
    cloud.sh("cp -a c3 stolen");

    // The removal revokes the token that came from that disk, and gives the other controllers new keys.
    cloud.ctl("controller remove c3 -y").ok();
    cloud.ctl_as(&on_its_disk, "status").fails(4, "does not know the token");
    for name in ["c1", "c2"] {
        let differs = |file: &str| {
            run(cloud.command("cmp").args([name, "stolen"].map(|dir| format!("{dir}/{file}")))).code == Some(1)
        };
        eventually("it has new keys", || differs("ca.pem") && differs("controller/secrets.key"));
    }

    // Earlier tokens and hosts go on working, also after each machine has started again.
    cloud.ctl_as(&member, "vm create more --gpu t4").ok();
    for (name, role) in [("c1", "controller"), ("c2", "controller"), ("fleet", "host")] {
        cloud.spawn(name, role);
    }
    await_ready_hosts(&cloud, 2);
    cloud.add_controller("c4");
    cloud.ctl("controller step-down --to c4").ok();
    assert_eq!(names(&cloud.ctl_as(&member, "vm list -o json").json()), ["kept", "more"]);

    // A client refuses a cloud that has been restored from the stolen disk.
    let endpoint = cloud.endpoint("stolen");
    run(&mut cloud.gpucloudd("stolen", "restore --from-own-store --keep-tokens")).ok();
    cloud.start("stolen", &format!("controller --listen {endpoint} --advertise {endpoint}"));
    cloud
        .ctl_as(&member, &format!("--endpoint {endpoint} vm list"))
        .fails(4, "is not the cloud that this token is for");
    assert_eq!(count_events(&cloud, "cloud.rotate-keys"), 1, "the real cloud still answers");
}

#[test]
fn no_request_fails_during_rotations_and_a_controller_that_was_away_catches_up() {
    let mut cloud = three_controllers_and_two_hosts();
    cloud.ctl("controller step-down --to c1").ok();
    cloud.kill("c3");
    std::thread::scope(|scope| {
        let rotations = scope.spawn(|| {
            for _ in 0..3 {
                cloud.ctl("controller rotate-keys -y").ok();
            }
        });
        while !rotations.is_finished() {
            cloud.ctl("vm create busy --gpu t4").ok();
            cloud.ctl("vm delete busy -y").ok();
        }
    });
    assert_eq!(count_events(&cloud, "host.unreachable"), 0);

    // The controller that missed the rotations can lead, and hosts accept a cloud that is restored from its backup.
    cloud.start("c3", "controller");
    eventually("it can lead", || cloud.ctl("controller step-down --to c3").succeeded());
    cloud.write("phrase", "open sesame");
    cloud.ctl("backup cloud.backup --passphrase-file phrase").ok();
    for name in Machines::CONTROLLERS {
        cloud.kill(name);
    }
    run(&mut cloud.gpucloudd("c1", "restore cloud.backup --passphrase-file phrase --force")).ok();
    cloud.start("c1", "controller");
    await_ready_hosts(&cloud, 2);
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
