//! Shares, with real VMs on two hosts. A bind mount stands in for the NAS; `full` has a real one.

use gpucloud_integration::{Cloud, Cluster, Sandbox, eventually, run};
use serde_json::json;

use super::{SMALL, two_machines};

/// Everyone can reach it, unlike the sandbox's home.
const NAS: &str = "/run/netns/nas";

/// As that host's daemon sees the machine.
fn on(cluster: &Cluster, host: &str, script: &str) -> String {
    run(cluster
        .command("nsenter")
        .arg(format!("--mount=/proc/{}/ns/mnt", cluster.pid(host)))
        .args(["sh", "-ec", script]))
    .ok()
}

#[test]
fn a_share_is_one_copy_that_no_guest_can_leave() {
    let cluster = two_machines(|_| {}, "--overlay vxlan --no-egress");
    a_filesystem_must_be_the_same_everywhere(&cluster);
    only_chosen_tenants_fill_a_filesystem(&cluster);
    cluster.ctl("share create team --filesystem nas").ok();
    cluster.ctl("share create datasets --size 40M").ok();
    cluster.ctl("share grant lab nowhere --filesystem nas --uid 1234").fails(1, "cannot open its directory");
    cluster.ctl("share grant lab link --filesystem nas --uid 1234").fails(1, "symbolic link");
    cluster.ctl("share grant lab lab --filesystem nas --uid 0").fails(2, "must not act as root");
    cluster.ctl(&format!("share grant lab {NAS}/lab --filesystem nas --uid 1234 --gid 5678")).ok();

    let shares = "--share datasets:/data --share team:/team --share lab:/lab";
    cluster.ctl(&format!("vm create writer --gpu l4 {SMALL} {shares} --no-wait")).ok();
    cluster.ctl("vm create misplaced --gpu t4 --share datasets").fails(5, "the share datasets, which is on h2");
    assert_eq!(cluster.json(&format!("vm create reader {SMALL} --share datasets:/data:ro"))["host"], "h2");
    cluster.ctl("vm wait writer").ok();
    cluster.ssh("writer", "echo local >/data/file; sudo sh -c 'echo by root >/team/file'").ok();
    assert_eq!(cluster.ssh("reader", "cat /data/file").ok(), "local");
    let forced = cluster.ssh("reader", "sudo mount -o remount,rw /data; sudo touch /data/mine");
    assert!(!forced.succeeded() && forced.stderr.contains("Read-only file system"), "{forced:?}");
    cluster.ssh("writer", "dd if=/dev/zero of=/data/flood bs=1M count=50").fails(1, "No space left");

    a_guest_acts_as_the_granted_user_and_stays_inside(&cluster);
    it_moves_and_its_vms_follow(&cluster);

    cluster.ctl("share delete team -y").fails(1, "has the share team");
    cluster.ssh("reader", "mkdir -p /team/closed/deep; chmod 0 /team/closed").ok();
    cluster.ctl("vm delete writer reader -y").ok();
    for share in ["team", "lab", "datasets"] {
        cluster.ctl(&format!("share delete {share} -y")).ok();
    }
    cluster.ctl("filesystem remove nas").ok();
    assert_eq!(on(&cluster, "h1", &format!("cd {NAS}; ls -A .gpucloud-shares; cat lab/results")), "42\nmore");
    assert_eq!(cluster.sh("find h1/host/stores h2/host/stores -mindepth 1"), "");
}

fn a_filesystem_must_be_the_same_everywhere(cluster: &Cluster) {
    let problem_of_h2 = |cause: &str| {
        eventually(cause, || {
            cluster.json("filesystem list")[0]["mounts"][1]["problem"].as_str().unwrap().contains(cause)
        });
    };
    cluster.sh(&format!(
        "cd /run/netns; mkdir -m 777 {NAS} real; mkdir -m 700 real/lab; echo 42 >real/lab/results; chown -R 1234:5678 real/lab
         ln -s lab real/link; echo secret >real/outside"
    ));
    cluster.ctl(&format!("filesystem add nas {NAS}")).fails(1, &format!("h1: nothing is mounted at {NAS}"));
    cluster.ctl("share create team --filesystem nas").fails(1, "no host has the filesystem nas");
    assert_eq!(cluster.sh(&format!("ls -A {NAS}")), "");

    on(cluster, "h1", &format!("mount --bind /run/netns/real {NAS}"));
    eventually("h1 has it", || cluster.json("filesystem list")[0]["ready_hosts"] == 1);
    on(cluster, "h2", &format!("cp -a /run/netns/real /run/netns/copy; mount --bind /run/netns/copy {NAS}"));
    problem_of_h2("is not the one that was added");
    cluster.ctl("share create probe --filesystem nas").ok();
    cluster.ctl("vm create misled --gpu l4 --share probe").fails(5, "without the filesystem nas in working order");
    cluster.ctl("share delete probe -y").ok();
    on(cluster, "h2", &format!("mount --bind /run/netns/real {NAS}"));
    eventually("both have it", || cluster.json("filesystem list")[0]["ready_hosts"] == 2);
}

fn only_chosen_tenants_fill_a_filesystem(cluster: &Cluster) {
    let stranger = cluster.add_user("oscar", "other", "admin");
    let create = || cluster.ctl_as(&stranger, "share create theirs --filesystem nas");
    create().fails(4, "may not create shares on nas");
    assert_eq!(cluster.ctl_as(&stranger, "filesystem list -o json").json(), json!([]));
    for who in ["--tenants default,other", "--all-tenants"] {
        cluster.ctl(&format!("filesystem update nas {who}")).ok();
        create().ok();
        cluster.ctl_as(&stranger, "share delete theirs -y").ok();
    }
    cluster.ctl("filesystem update nas --no-tenants").ok();
    create().fails(4, "may not create shares on nas");
}

fn a_guest_acts_as_the_granted_user_and_stays_inside(cluster: &Cluster) {
    let attempts = "cd /lab; echo more >>results; sudo touch by-root; sudo cp /bin/true program; sudo chown 0:0 program
        ln -s ../outside relative; ln -s /run/netns/real/outside absolute
        try() { sudo sh -c \"$1\" 2>/dev/null && echo \"could $1\" || true; }
        try 'cat relative'; try 'cat absolute'; try 'cat ../outside'; try 'mknod disk b 8 0'; try 'mknod null c 1 3'
        try 'chmod u+s program'; try 'chmod g+s program'; try 'install -m 4755 /bin/true installed'
        try \"perl -e 'sysopen F, q(opened), 65, 06755 or exit 1'\"; stat -c %U results";
    assert_eq!(cluster.ssh("writer", attempts).ok(), "cloud");
    let strange = "find lab -perm /6000 -o -type b -o -type c -o ! -uid 1234 -o ! -gid 5678; ls lab/by-root";
    assert_eq!(on(cluster, "h1", &format!("cd {NAS}; {strange}")), "lab/by-root");
}

fn it_moves_and_its_vms_follow(cluster: &Cluster) {
    cluster.ctl("share move datasets").fails(1, "uses the share datasets");
    cluster.ssh("writer", "rm /data/flood").ok();
    for vm in ["writer", "reader"] {
        cluster.ctl(&format!("vm stop {vm} --no-wait")).ok();
    }
    for vm in ["writer", "reader"] {
        cluster.ctl(&format!("vm wait {vm} --state stopped")).ok();
    }
    cluster.ctl("share grow datasets --size 1G").ok();
    let drained = cluster.json("host drain h2");
    assert_eq!(json!([drained["vms"], drained["shares"]]), json!([0, 0]));
    cluster.ctl("vm update reader --share datasets:/data --share team:/team").ok();
    assert_eq!(cluster.json("vm start reader")["host"], "h1");
    assert_eq!(cluster.ssh("reader", "cat /data/file /team/file; fallocate -l 500M /data/more").ok(), "local\nby root");
}

#[test]
fn a_share_can_have_more_files_than_its_server_has_descriptors() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--name h --no-egress");
    cloud.sh(&format!("prlimit --nofile=8192 --pid {}", cloud.daemon_pid()));
    cloud.ctl("share create data --size 1G").ok();
    cloud.ctl(&format!("vm create box {SMALL} --share data:/data")).ok();
    // A daemon that may do so raises the limit of the servers that it starts.
    let servers = format!("$(pgrep -P {0} virtiofsd | xargs -I% sh -c 'echo %; pgrep -P %')", cloud.vmms()[0]);
    let lower = "grep -q 'open files *8192 ' /proc/$pid/limits || prlimit --nofile=8192 --pid $pid";
    assert_ne!(cloud.sh(&format!("for pid in {servers}; do {lower}; echo $pid; done")), "");

    let script = "cd /data; seq 10000 | xargs touch && seq 10000 | xargs stat -c %s | wc -l";
    assert_eq!(cloud.ssh("box", script).ok(), "10000");
}
