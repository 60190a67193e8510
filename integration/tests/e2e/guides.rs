//! The commands of docs/guides. Emulated GPUs stand in for cards; `full::packages` has the real `--service`.

use gpucloud_integration::{Cluster, Guide, built_image, run};

use crate::clients::pretend_use;

fn emulated(gpus: &str) -> String {
    built_image("base");
    format!("--emulate-gpus {gpus} --accel tcg --no-egress --overlay vxlan")
}

fn rows(table: &str, words: &[&str]) -> usize {
    table.lines().filter(|row| words.iter().all(|word| row.split_whitespace().any(|cell| cell == *word))).count()
}

#[test]
fn a_learner_pulls_the_cables_of_three_controllers() {
    let mut guide = Guide::open(Cluster::on_loopback(), "laptop", &[]);
    let are_all_in = |table: &str| rows(table, &["leader"]) == 1 && rows(table, &["voter", "yes"]) == 2;
    let has_both = |table: &str| rows(table, &["RUNNING"]) == 2;
    guide.repeat("controller list", are_all_in);
    guide.repeat("host list", |table| rows(table, &["READY"]) == 2);
    let after = guide.through("controller list");
    assert_eq!((rows(&after, &["leader"]), rows(&after, &["c1", "leader"])), (1, 0));
    assert!(guide.through("vm list").contains("quorum"));
    guide.repeat("controller list", are_all_in);
    guide.repeat("vm list", has_both);
    guide.repeat("vm list", has_both);
    assert_eq!(rows(&guide.through("events"), &["vm.create"]), 2);
    guide.close();
}

#[test]
fn slow_a_team_shares_three_servers_and_a_nas() {
    let cluster = Cluster::on_a_lan();
    cluster.sh("mount -t tmpfs none /mnt; mkdir -p /mnt/nas bin home/laptop; mount -t tmpfs none /mnt/nas
        mkdir -p /mnt/nas/datasets/imagenet; echo cats >/mnt/nas/datasets/imagenet/labels; chown -R 1500 /mnt/nas");
    // As VS Code does, but ssh looks for its config in the account's home.
    cluster.write(
        "bin/code",
        "#!/bin/sh\nexec ssh -F \"$HOME/.config/gcloudctl/ssh_config\" \"${2#ssh-remote+}\" cat /data/labels\n",
    );
    cluster.write(
        "home/laptop/train.sh",
        "#!/bin/sh\ncp /data/labels /results; echo trained on $(lspci -d 1234:1111 | wc -l)\n",
    );
    cluster.sh("chmod +x bin/code home/laptop/train.sh");
    let mut guide = Guide::open(cluster, "team", &[("--gpus all", &emulated("a6000x2"))]);
    assert!(guide.through("vm code").contains("cats"));
    assert!(guide.through("queue list").contains("quota"));

    let cloud = &guide.cluster;
    assert_eq!(
        (cloud.list("controller").len(), cloud.json("filesystem list")[0]["ready_hosts"].as_u64()),
        (3, Some(3))
    );
    assert_eq!(cloud.json("--tenant lab vm get dev")["timeouts"]["idle_timeout_s"], 7200);
    let mut as_ann = cloud.ours("gcloudctl", "vm ssh dev --");
    run(as_ann.env("HOME", cloud.path("home/laptop")).arg(pretend_use("0"))).ok();
    cloud.ctl("tenant update lab --idle-timeout 15s").ok();
    assert_eq!(cloud.json("--tenant lab vm wait dev --state stopped")["reason"], "stopped because it was idle for 15s");

    assert!(guide.through("job logs").contains("trained on 2"));
    assert_eq!(guide.cluster.sh("cat /mnt/nas/.gpucloud-shares/*/labels"), "cats");
    assert_eq!(rows(&guide.through("usage"), &["ann"]), 1);
    assert!(guide.through("console").contains("https://gpu"));
    guide.close();
}

#[test]
fn slow_a_rig_behind_nat_is_rented_at_night_within_its_circuit() {
    // The rig is where it is past one at night, and its morning comes in five minutes.
    let minute = jiff::Timestamp::now().as_second() / 60;
    let zone = format!("Etc/GMT{:+}", (minute / 60 - 1 + 12).rem_euclid(24) - 12);
    let morning = format!("-{:02}:{:02}'", 1 + (minute % 60 + 5) / 60, (minute + 5) % 60);
    let swaps = [
        ("--gpus all", &*emulated("rtx4090x4")),
        ("--currency USD", "--currency USD --allow-test-offers --spot-notice 10s"),
        ("cloud.example", "server.example"),
        ("America/Chicago", &zone),
        ("-07:00'", &morning),
    ];
    let mut guide = Guide::open(Cluster::on_a_lan(), "home-rig", &swaps);
    guide.cluster.put_behind_nat("rig");
    assert_eq!(rows(&guide.through("offer list"), &["garage"]), 1);
    assert!(guide.through("vm create big").contains("power budget"));
    assert_eq!(guide.through("lspci").matches("Display controller").count(), 2);

    let cloud = &guide.cluster;
    cloud.ctl("--tenant sam vm wait night --state stopped --timeout 10m").ok();
    let [paid, earned] = [("sam", "spent_micros"), ("home", "earnings_micros")]
        .map(|(tenant, field)| cloud.json(&format!("--tenant {tenant} credit get"))[field].take());
    assert!(paid == earned && paid != "0", "{paid} {earned}");

    assert!(guide.through("invoice").contains("night"));
    guide.through("vm cp");
    assert_eq!(guide.cluster.read("home/laptop/hostname"), "night\n");
    guide.close();
}
