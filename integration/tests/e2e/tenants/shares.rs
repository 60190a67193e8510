//! Tests of shares, with real VMs on two hosts. A bind mount stands in for the NAS; `full::storage` has a real NFS
//! server.

use gpucloud_integration::{Cloud, Machines, Sandbox, eventually, run};
use serde_json::json;

use super::{SMALL, two_machines};

/// Every user can reach this path, unlike the sandbox's home.
const NAS: &str = "/run/netns/nas";

/// Runs a script with the mounts that a host's daemon sees.
fn sh_on(cloud: &Machines, host: &str, script: &str) -> String {
    run(cloud.command("nsenter").arg(format!("--mount=/proc/{}/ns/mnt", cloud.pid(host))).args(["sh", "-ec", script]))
        .ok()
}

#[test]
fn a_share_is_one_copy_that_no_guest_can_leave() {
    let cloud = two_machines(|_| {}, "--overlay vxlan --no-egress");
    check_filesystem_is_same_on_all_hosts(&cloud);
    check_filesystem_tenants(&cloud);
    cloud.ctl("share create team --filesystem nas").ok();
    cloud.ctl("share create datasets --size 40M").ok();
    cloud.ctl("share grant lab nowhere --filesystem nas --uid 1234").fails(1, "cannot open its directory");
    cloud.ctl("share grant lab link --filesystem nas --uid 1234").fails(1, "symbolic link");
    cloud.ctl("share grant lab lab --filesystem nas --uid 0").fails(2, "must not act as root");
    cloud.ctl(&format!("share grant lab {NAS}/lab --filesystem nas --uid 1234 --gid 5678")).ok();

    // VMs follow a local share to its host, and can exceed neither a read-only mount nor the share's size.
    let shares = "--share datasets:/data --share team:/team --share lab:/lab";
    cloud.ctl(&format!("vm create writer --gpu l4 {SMALL} {shares} --no-wait")).ok();
    cloud.ctl("vm create misplaced --gpu t4 --share datasets").fails(5, "the share datasets, which is on h2");
    assert_eq!(cloud.json(&format!("vm create reader {SMALL} --share datasets:/data:ro"))["host"], "h2");
    cloud.ctl("vm wait writer").ok();
    cloud.ssh("writer", "echo local >/data/file; sudo sh -c 'echo by root >/team/file'").ok();
    assert_eq!(cloud.ssh("reader", "cat /data/file").ok(), "local");
    let forced = cloud.ssh("reader", "sudo mount -o remount,rw /data; sudo touch /data/mine");
    assert!(!forced.succeeded() && forced.stderr.contains("Read-only file system"), "{forced:?}");
    cloud.ssh("writer", "dd if=/dev/zero of=/data/flood bs=1M count=50").fails(1, "No space left");

    // A directory can be setgid, as a team's directories often are, although a file cannot.
    let copy = "mkdir -p tree/sub; touch tree/sub/file; chmod 2775 tree tree/sub; rsync -a tree /team/; stat -c %a /team/tree/sub";
    assert_eq!(cloud.ssh("writer", copy).ok(), "2775");
    cloud.ssh("writer", "chmod g+s /team/tree/sub/file").fails(1, "not permitted");

    check_guest_is_confined_to_share(&cloud);
    check_share_moves_with_its_vms(&cloud);

    // Deleting a share removes its files, except those of a directory that was only granted.
    cloud.ctl("share delete team -y").fails(1, "has the share team");
    cloud.ssh("reader", "mkdir -p /team/closed/deep; chmod 0 /team/closed").ok();
    cloud.ctl("vm delete writer reader -y").ok();
    for share in ["team", "lab", "datasets"] {
        cloud.ctl(&format!("share delete {share} -y")).ok();
    }
    cloud.ctl("filesystem remove nas").ok();
    assert_eq!(sh_on(&cloud, "h1", &format!("cd {NAS}; ls -A .gpucloud-shares; cat lab/results")), "42\nmore");
    assert_eq!(cloud.sh("find h1/host/stores h2/host/stores -mindepth 1"), "");
}

fn check_filesystem_is_same_on_all_hosts(cloud: &Machines) {
    let problem_of_h2 = |cause: &str| {
        eventually(cause, || {
            cloud.json("filesystem list")[0]["mounts"][1]["problem"].as_str().unwrap().contains(cause)
        });
    };
    cloud.sh(&format!(
        "cd /run/netns; mkdir -m 777 {NAS} real; mkdir -m 700 real/lab; echo 42 >real/lab/results; chown -R 1234:5678 real/lab
         ln -s lab real/link; echo secret >real/outside"
    ));
    cloud.ctl(&format!("filesystem add nas {NAS}")).fails(1, &format!("h1: nothing is mounted at {NAS}"));
    cloud.ctl("share create team --filesystem nas").fails(1, "no host has the filesystem nas");
    assert_eq!(cloud.sh(&format!("ls -A {NAS}")), "");

    sh_on(cloud, "h1", &format!("mount --bind /run/netns/real {NAS}"));
    eventually("h1 has it", || cloud.json("filesystem list")[0]["ready_hosts"] == 1);
    sh_on(cloud, "h2", &format!("cp -a /run/netns/real /run/netns/copy; mount --bind /run/netns/copy {NAS}"));
    problem_of_h2("is not the one that was added");
    cloud.ctl("share create probe --filesystem nas").ok();
    cloud.ctl("vm create misled --gpu l4 --share probe").fails(5, "without the filesystem nas in working order");
    cloud.ctl("share delete probe -y").ok();
    sh_on(cloud, "h2", &format!("mount --bind /run/netns/real {NAS}"));
    eventually("both have it", || cloud.json("filesystem list")[0]["ready_hosts"] == 2);
}

fn check_filesystem_tenants(cloud: &Machines) {
    let stranger = cloud.add_user("oscar", "other", "admin");
    let create = || cloud.ctl_as(&stranger, "share create theirs --filesystem nas");
    create().fails(4, "may not create shares on nas");
    assert_eq!(cloud.ctl_as(&stranger, "filesystem list -o json").json(), json!([]));
    for who in ["--tenants default,other", "--all-tenants"] {
        cloud.ctl(&format!("filesystem update nas {who}")).ok();
        create().ok();
        cloud.ctl_as(&stranger, "share delete theirs -y").ok();
    }
    cloud.ctl("filesystem update nas --no-tenants").ok();
    create().fails(4, "may not create shares on nas");
}

fn check_guest_is_confined_to_share(cloud: &Machines) {
    let attempts = "cd /lab; echo more >>results; sudo touch by-root; sudo cp /bin/true program; sudo chown 0:0 program
        ln -s ../outside relative; ln -s /run/netns/real/outside absolute
        try() { sudo sh -c \"$1\" 2>/dev/null && echo \"could $1\" || true; }
        try 'cat relative'; try 'cat absolute'; try 'cat ../outside'; try 'mknod disk b 8 0'; try 'mknod null c 1 3'
        try 'chmod u+s program'; try 'chmod g+s program'; try 'install -m 4755 /bin/true installed'
        try \"perl -e 'sysopen F, q(opened), 65, 06755 or exit 1'\"; stat -c %U results";
    assert_eq!(cloud.ssh("writer", attempts).ok(), "cloud");
    let strange = "find lab -perm /6000 -o -type b -o -type c -o ! -uid 1234 -o ! -gid 5678; ls lab/by-root";
    assert_eq!(sh_on(cloud, "h1", &format!("cd {NAS}; {strange}")), "lab/by-root");
}

fn check_share_moves_with_its_vms(cloud: &Machines) {
    cloud.ctl("share move datasets").fails(1, "uses the share datasets");
    cloud.ssh("writer", "rm /data/flood").ok();
    for vm in ["writer", "reader"] {
        cloud.ctl(&format!("vm stop {vm} --no-wait")).ok();
    }
    for vm in ["writer", "reader"] {
        cloud.ctl(&format!("vm wait {vm} --state stopped")).ok();
    }
    cloud.ctl("share grow datasets --size 1G").ok();
    let drained = cloud.json("host drain h2");
    assert_eq!(json!([drained["vms"], drained["shares"]]), json!([0, 0]));
    cloud.ctl("vm update reader --share datasets:/data --share team:/team").ok();
    assert_eq!(cloud.json("vm start reader")["host"], "h1");
    assert_eq!(cloud.ssh("reader", "cat /data/file /team/file; fallocate -l 500M /data/more").ok(), "local\nby root");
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
