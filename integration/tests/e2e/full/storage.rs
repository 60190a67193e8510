//! Tests of volumes and shares under each VMM, and of what only the rig's kernel has: NFS and WireGuard.

use gpucloud_integration::{Rig, eventually};

use super::{SMALL, for_each_vmm};

const TRY_SETUID: &str =
    "cp /bin/true program; sudo chmod u+s program; sudo mknod disk b 8 0; find . -perm /6000 -o -type b";

for_each_vmm!(volumes_come_and_go_while_it_runs);
fn volumes_come_and_go_while_it_runs(vmm: &str) {
    let rig = Rig::for_vmm(vmm, &Rig::cards(1));
    rig.up(&format!("--gpus all --vmm {vmm}"));
    rig.sh("gcloudctl volume create early --size 64M; gcloudctl volume create late --size 64M; gcloudctl share create team").ok();
    rig.ctl(&format!("vm create box --gpu rigcard {SMALL} --volume early --share team:/team --disk-limit 4M")).ok();
    assert_eq!(rig.ssh("box", &format!("echo kept >/mnt/early/file; cd /team; {TRY_SETUID}; ls")), "program");

    rig.sh("gcloudctl volume attach late box --path none; gcloudctl volume grow early --size 256M").ok();
    assert!(rig.ssh("box", "df -m --output=size /mnt/early | tail -1").trim().parse::<u32>().unwrap() > 200);
    // This is 40 MiB at 4 MiB a second. A limit sets a least time, which no slow machine can undercut.
    let read = "start=$SECONDS; sudo dd if=/dev/vdd of=/dev/null bs=1M count=40 iflag=direct status=none; echo $((SECONDS - start))";
    assert!(rig.ssh("box", read).parse::<u32>().unwrap() >= 8);

    rig.sh("gcloudctl volume detach early; gcloudctl volume detach late").ok();
    assert_eq!(rig.ssh("box", "ls /sys/block | xargs"), "vda vdb");
    rig.ctl("volume attach early box --path /again").ok();
    assert_eq!(rig.ssh("box", "cat /again/file"), "kept");

    rig.sh("gcloudctl vm stop box --force; gcloudctl share grow team --size 11G").ok();
    let blocks = "e2fsck -fn data/host/stores/share_*/disk >/dev/null; dumpe2fs -h data/host/stores/share_*/disk | grep ^Block.count";
    assert!(rig.sh(blocks).ok().ends_with(&format!(" {}", 11 << 18)));
}

/// This script makes the namespace of a second host, and an NFS server that squashes root.
const SECOND_HOST_AND_NAS: &str = "
    ip netns add h2; ip link add lan up type veth peer name eth0 netns h2; ip address add 10.9.0.1/24 dev lan
    ip -n h2 address add 10.9.0.2/24 dev eth0; ip -n h2 link set eth0 up; ip -n h2 link set lo up
    mkdir -p /srv/export/lab /nas; echo 42 >/srv/export/lab/results
    chown 2000 /srv/export; chown -R 1500:1500 /srv/export/lab; chmod 700 /srv/export/lab
    echo '/srv/export 10.9.0.0/24(rw,root_squash,no_subtree_check)' >/etc/exports
    printf '[nfsd]\ngrace-time=10\nlease-time=10\n' >/etc/nfs.conf.d/quick.conf; systemctl start nfs-server";
const MOUNT: &str = "mount -t nfs4 10.9.0.1:/srv/export /nas";

#[test]
fn two_hosts_share_files_over_nfs_and_talk_inside_wireguard() {
    let rig = Rig::boot("");
    rig.sh(SECOND_HOST_AND_NAS).ok();
    rig.up("--name h1 --listen 10.9.0.1 --emulate-gpus t4x1");
    rig.sh(&format!(
        "token=$(gcloudctl join-token create --role host)
         setsid ip netns exec h2 sh -c \"mount --make-rprivate /; {MOUNT}; exec gpucloudd host --name h2 --data-dir two \\
             --config cloud.toml --emulate-gpus l4x1 --join $token\" </dev/null >two.log 2>&1 &
         until grep -qs 'linked' two.log; do kill -0 $!; sleep .3; done"
    ))
    .ok();
    let problems = || rig.json("filesystem list")[0]["mounts"].to_string();
    assert!(rig.ctl("filesystem add nas /nas --uid 2000").ok().contains("h1: nothing is mounted at /nas"));
    assert_eq!(rig.sh(&format!("ls -A /nas; {MOUNT}; ls /nas/lab 2>/dev/null || echo squashed")).ok(), "squashed");
    eventually("both have it", || rig.json("filesystem list")[0]["ready_hosts"] == 2);
    rig.sh("gcloudctl share create team --filesystem nas; gcloudctl share grant lab lab --filesystem nas --uid 1500")
        .ok();
    for (vm, gpu) in [("one", "t4"), ("two", "l4")] {
        rig.ctl(&format!("vm create {vm} --gpu {gpu} --vcpus 1 {SMALL} --share team:/team --share lab:/lab")).ok();
    }

    // Both VMs see the same files, and write as the user that each share was given.
    let write = format!("echo from one >/team/file; cd /lab; sudo sh -c \"echo more >>results\"; {TRY_SETUID}");
    assert_eq!(rig.ssh("one", &write), "");
    assert_eq!(rig.ssh("two", "cat /team/file /lab/results"), "from one\n42\nmore");
    assert_eq!(rig.sh("cd /srv/export; stat -c %u lab/program .gpucloud-shares/*/file | xargs").ok(), "1500 2000");
    check_traffic_is_encrypted(&rig);

    // While the NFS server is away, both hosts say so, and a guest's write waits.
    rig.sh("systemctl stop nfs-server").ok();
    eventually("both notice", || problems().matches("its server does not answer").count() == 2);
    rig.ctl(&format!("vm create three {SMALL} --share team")).fails(5, "without the filesystem nas in working order");
    for vm in ["one", "two"] {
        rig.ssh(vm, &format!("sudo systemd-run -q sh -c \"echo {vm} >/team/waited-{vm}\""));
    }
    assert_eq!(rig.json("vm stop one --force")["state"], "STOPPED");
    rig.sh("systemctl start nfs-server").ok();
    eventually("the write that waited is done", || {
        rig.sh("cat /srv/export/.gpucloud-shares/*/waited-two").stdout == "two\n"
    });

    eventually("both have it again", || rig.json("filesystem list")[0]["ready_hosts"] == 2);
    rig.sh("gcloudctl vm delete one two -y; gcloudctl share delete team -y; gcloudctl share delete lab -y").ok();
    assert_eq!(rig.sh("cd /srv/export; ls -A .gpucloud-shares; cat lab/results").ok(), "42\nmore");
}

fn check_traffic_is_encrypted(rig: &Rig) {
    assert_eq!(rig.json("host get h2")["overlay"], "wireguard");
    // The first byte of a payload is 4 in WireGuard's data, and 8 in VXLAN.
    let count = |first_byte| format!("iifname lan meta l4proto udp @th,64,8 {first_byte} meta length gt 1400 counter;");
    let rules = format!("type filter hook prerouting priority -500; {} {}", count(4), count(8));
    rig.sh(&format!("nft 'table ip tap {{ chain seen {{ {rules} }}; }}'")).ok();
    eventually("one reaches two", || rig.ctl("vm ssh one -- sudo ping -c1 -W20 -M do -s 1342 two").succeeded());
    let seen = rig.sh("nft list table ip tap | grep -o 'packets [0-9]*' | cut -d' ' -f2 | xargs").ok();
    assert!(!seen.starts_with('0') && seen.ends_with(" 0"), "{seen}");
}
