//! Tests with real VMs and emulated GPUs. A boot is slow, so each test takes its VMs through several steps.

use std::fs::File;
use std::io::Read;
use std::net::TcpStream;

use gpucloud_integration::{Background, Cloud, Outside, Sandbox, eventually, run};
use serde_json::Value;

const COUNT_GPUS: &str = "lspci -d 1234:1111 | wc -l";
const EC2_NOTICE: &str = "http://169.254.169.254/latest/meta-data/spot/instance-action";

#[test]
fn one_command_gives_a_vm_to_work_in() {
    let sandbox = Sandbox::enter();
    Outside::start_around(&sandbox);
    let mut cloud = Cloud::emulated(sandbox, "--emulate-gpus a6000x8 --net routed");
    let vm = cloud.json("vm create box --gpu a6000x4 --spot --disk 12G");
    assert!(vm["state"] == "RUNNING" && vm["gpus"][3]["kind"] == "EMULATED", "{vm}");

    let first = cloud.ssh("box", COUNT_GPUS);
    assert_eq!((first.stderr.clone(), first.ok()), (String::new(), "4".to_owned()));
    assert_eq!(
        cloud.ssh("box", "hostname; sudo id -u; df -BG --output=size / | tail -1 | tr -d ' '").ok(),
        "box\n0\n12G"
    );
    assert_eq!(cloud.ssh("box", "ping -c1 localhost && exit 42").code, Some(42));
    // The CPU cannot run VMs, and states its address widths. Without those, Linux assumes 36 bits.
    let cpu = "grep -cw svm /proc/cpuinfo; grep -om1 '[0-9]* bits physical' /proc/cpuinfo";
    assert_eq!(cloud.ssh("box", cpu).ok(), "0\n40 bits physical");

    check_early_services_belong_to_units(&cloud);
    check_file_copies(&cloud);
    check_plain_ssh_and_rsync(&cloud);
    check_tunnel(&cloud);
    check_serial_console(&cloud);
    check_egress(&cloud);
    check_key_changes(&cloud);
    check_streams_end_with_readers(&cloud);
    check_vm_outlives_daemon(&mut cloud);

    let boot_id = || cloud.ssh("box", "cat /proc/sys/kernel/random/boot_id").ok();
    let before = boot_id();
    assert_eq!(cloud.json("vm reboot box")["ssh_host_key"], vm["ssh_host_key"]);
    let rebooted = boot_id();
    assert_ne!(rebooted, before);
    // The guest crashes with the message that the emulator's own fault leaves on the console, and must be reset.
    let trip = "sync; echo '<0>Oops: int3: 0000' >/dev/kmsg; echo c >/proc/sysrq-trigger";
    cloud
        .ssh("box", &format!("sudo systemd-run -q --on-active=1 --timer-property=AccuracySec=1 sh -c \"{trip}\""))
        .ok();
    eventually("it has been reset", || cloud.ctl("vm logs box").ok().matches("Linux version").count() > 1);
    eventually("it is up again", || cloud.ssh("box", "true").succeeded());
    assert_ne!(boot_id(), rebooted);
    assert_eq!(
        cloud.ssh("box", "sudo systemctl is-system-running --wait; cat /usr/share/greeting").ok(),
        "running\nhello"
    );

    cloud.ctl("vm delete box -y").ok();
    assert_eq!((cloud.vmms().len(), cloud.vm_directories(), cloud.free_gpus()), (0, 0, 8));
    assert_eq!(cloud.sh("ip -o link | grep -c -v -e ': lo' -e ': lan' || true; nft list tables"), "0");
}

fn check_early_services_belong_to_units(cloud: &Cloud) {
    let owners = "sudo systemctl is-system-running --wait; for unit in ssh gpucloud-agent; do
        basename $(cat /proc/$(systemctl show -P MainPID $unit)/cgroup); systemctl show -P NRestarts $unit; done";
    assert_eq!(cloud.ssh("box", owners).ok(), "running\nssh.service\n0\ngpucloud-agent.service\n0");
    cloud.ssh("box", "sudo systemctl restart ssh gpucloud-agent").ok();
    assert_eq!(cloud.ssh("box", &format!("{owners}; pgrep -cx agent")).ok().lines().last(), Some("1"));
}

fn check_file_copies(cloud: &Cloud) {
    cloud.sh("mkdir 'my work' && head -c 5M /dev/urandom >'my work/data'");
    run(cloud.gcloudctl("vm cp").args(["my work", "box:work"])).ok();
    cloud.ctl("vm cp box:work/data back").ok();
    cloud.sh("cmp 'my work/data' back");
}

fn check_plain_ssh_and_rsync(cloud: &Cloud) {
    cloud.sh("mkdir .ssh && echo 'Host mine' >.ssh/config");
    cloud.ctl("ssh-config").ok();
    cloud.ctl("ssh-config").ok();
    let config = cloud.read(".ssh/config");
    assert!(config.matches("Include").count() == 1 && config.ends_with("Host mine\n"), "{config}");
    // ssh finds ~ through the password file, not through HOME, and Include treats % differently between versions.
    cloud.sh("cp .config/gcloudctl/ssh_config included");
    assert_eq!(cloud.sh("ssh -F included -o BatchMode=yes box hostname 2>&1"), "box");
    cloud.sh("rsync -e 'ssh -F included' box.gpucloud:work/data synced && cmp back synced");
    cloud.sh("mkdir .ssh/more; echo 'Host other bo*' >.ssh/more/work");
    cloud.sh("printf 'Host *\\nInclude more/*\\n' >>.ssh/config");
    let teammate = cloud.add_user("bo", "default", "member");
    cloud.ctl_as(&teammate, "vm create nas --gpu a6000x8 --spot --queue --no-wait").ok();
    assert!(cloud.ctl("ssh-config").ok().contains("Host *.gpucloud"), "a VM has taken over another machine's name");
    cloud.ctl("vm delete nas -y").ok();
}

fn check_tunnel(cloud: &Cloud) {
    cloud.ssh("box", "echo served >page; sudo systemd-run -q busybox nc -ll -p 80 -e cat $PWD/page").ok();
    let (_tunnel, mut lines) = Background::spawn_with_stdout(&mut cloud.gcloudctl("vm tunnel box 0:80 -o json"));
    let announced: Value = serde_json::from_str(&lines.next().unwrap()).unwrap();
    eventually("the guest's server answers", || {
        let mut reply = String::new();
        TcpStream::connect(announced["address"].as_str().unwrap()).unwrap().read_to_string(&mut reply).ok();
        reply == "served\n"
    });
}

fn check_serial_console(cloud: &Cloud) {
    eventually("the console has a prompt", || cloud.ctl("vm logs box").ok().contains("cloud@box:~$"));
    cloud.write("typed", "echo $((6 * 7))th\n");
    run(cloud.gcloudctl("vm console box").stdin(File::open(cloud.path("typed")).unwrap())).ok();
    eventually("its answer is in the log", || cloud.ctl("vm logs box").ok().contains("42th"));
}

fn check_egress(cloud: &Cloud) {
    cloud.sh("mkdir -p deb/DEBIAN deb/usr/share && echo hello >deb/usr/share/greeting
        printf 'Package: greeting\\nVersion: 1\\nArchitecture: all\\nMaintainer: gpucloud\\nDescription: a test\\n' >deb/DEBIAN/control
        dpkg-deb --build deb www/greeting.deb && cd www
        { cat ../deb/DEBIAN/control; echo Filename: greeting.deb; echo Size: $(wc -c <greeting.deb)
          echo SHA256: $(sha256sum <greeting.deb | cut -c-64); } >Packages");
    let install = "echo 'deb [trusted=yes] http://mirror.test/ ./' | sudo tee /etc/apt/sources.list &&
        sudo apt-get update && sudo apt-get install -y greeting";
    cloud.ssh("box", install).ok();
    for closed in [Outside::HOST, Outside::LAN_MACHINE] {
        TcpStream::connect((closed, 80)).expect("the host itself reaches it");
        assert_eq!(
            cloud.ssh("box", &format!("curl -s --connect-timeout 3 http://{closed}/")).code,
            Some(28),
            "{closed}"
        );
    }
}

fn check_key_changes(cloud: &Cloud) {
    cloud.sh("ssh-keygen -q -t ecdsa -N '' -f other && grep -v IdentityFile included >keyless");
    let login = || run(cloud.command("ssh").args("-F keyless -i other -o BatchMode=yes box true".split(' ')));
    login().fails(255, "Permission denied");
    cloud.ctl("ssh-key add other other.pub").ok();
    login().ok();
    cloud.ctl("ssh-key delete other -y").ok();
    login().fails(255, "Permission denied");
}

fn check_streams_end_with_readers(cloud: &Cloud) {
    let (follower, mut lines) = Background::spawn_with_stdout(&mut cloud.gcloudctl("vm logs box --follow"));
    assert!(lines.any(|line| line.contains("42th")));
    drop(follower);
    let connections = || cloud.sh("ss -Htn state established '( dport = :7443 )' | wc -l");
    eventually("only the host's own link is left", || connections() == "1");
}

fn check_vm_outlives_daemon(cloud: &mut Cloud) {
    let vmms = cloud.vmms();
    let vm = cloud.json("vm get box");
    cloud.ssh("box", "echo still here >/dev/shm/memory").ok();
    cloud.kill();
    cloud.start("");
    assert_eq!(
        cloud.ssh("box", "cat /dev/shm/memory; curl -sfo /dev/null http://mirror.test/Packages").ok(),
        "still here"
    );
    assert_eq!((cloud.vmms(), cloud.json("vm get box"), cloud.free_gpus()), (vmms, vm, 4));
}

#[test]
fn a_spot_vm_gets_its_notice_stops_and_comes_back_with_its_files() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus a6000x4 --spot-notice 50s --no-egress");
    let spot = cloud.json("vm create spot --gpu a6000x4 --spot");
    let prepare = format!(
        "sudo systemctl is-system-running --wait >/dev/null
         printf '#!/bin/sh\\necho $GPUCLOUD_PREEMPT_ACTION >/home/cloud/hook\\n' | sudo tee /etc/gpucloud/preempt.d/save >/dev/null
         sudo chmod +x /etc/gpucloud/preempt.d/save
         curl -so /dev/null -w '%{{http_code}}' {EC2_NOTICE}"
    );
    assert_eq!(cloud.ssh("spot", &prepare).ok(), "404");
    let poll = format!(
        "echo watching; curl -s -H Metadata-Flavor:Google -o gce \
         'http://metadata.google.internal/computeMetadata/v1/instance/preempted?wait_for_change=true'
         curl -s -o ec2 {EC2_NOTICE}; sleep 600"
    );
    let (_terminal, mut lines) = Background::spawn_with_stdout(cloud.gcloudctl("vm ssh spot -t --").arg(poll));
    assert_eq!(lines.next().unwrap().trim(), "watching");

    // An on-demand VM evicts the spot VM, which is warned and then shuts down cleanly.
    let urgent = cloud.json("vm create urgent --gpu a6000x4");
    assert!(lines.any(|line| line.contains("this spot VM is being preempted")));
    assert_eq!(cloud.ssh("urgent", COUNT_GPUS).ok(), "4");
    assert_ne!(urgent["ssh_host_key"], spot["ssh_host_key"]);
    let stopped = cloud.json("vm get spot");
    assert!(stopped["state"] == "STOPPED" && stopped["reason"] == "preempted by an on-demand VM", "{stopped}");
    assert!(cloud.ctl("vm logs spot").ok().contains("reboot: Power down"));

    // The preempted VM starts without GPUs, and has what its hook and its metadata service said during the notice.
    cloud.ctl("vm start spot").fails(5, "no capacity");
    cloud.ctl("vm update spot --gpu none --disk 11G").ok();
    cloud.ctl("vm start spot").ok();
    let saved = cloud
        .ssh("spot", &format!("{COUNT_GPUS}; df -BG --output=size / | tail -1 | tr -d ' '; cat hook gce ec2"))
        .ok();
    assert!(saved.starts_with("0\n11G\nstop\nTRUE{\"action\":\"stop\",\"time\":\"20"), "{saved}");
    cloud.ssh("spot", "sudo ping -c1 10.200.0.11").ok();

    // When the other VM powers itself off, the spot VM gets the GPUs back, without an old notice.
    cloud.ssh("urgent", "sudo systemd-run -q --on-active=1 --timer-property=AccuracySec=1 systemctl poweroff").ok();
    assert_eq!(cloud.json("vm wait urgent --state stopped")["reason"], "the guest powered off");
    cloud.ctl("vm stop spot").ok();
    cloud.ctl("vm update spot --gpu a6000x4").ok();
    cloud.ctl("vm start spot").ok();
    assert_eq!(cloud.ssh("spot", &format!("{COUNT_GPUS}; cat hook; curl -s {EC2_NOTICE}")).ok(), "4\nstop");
}

#[test]
fn without_root_a_deaf_guest_is_killed_and_a_broken_one_fails() {
    let mut cloud = Cloud::emulated_without_root("--emulate-gpus t4 --spot-notice 10s --no-egress");
    assert_eq!(cloud.list("host")[0]["net"], "user");
    cloud.ctl("vm create it --gpu t4 --spot").ok();
    cloud.ssh("it", "echo kept >file").ok();

    // `down` works without the daemon, and a disk does not depend on the cache.
    cloud.kill();
    run(&mut cloud.gpucloudd("down")).ok();
    assert_eq!(cloud.vmms().len(), 0);
    cloud.sh("rm -r cache");
    cloud.start("");
    assert_eq!(cloud.json("vm wait it --state stopped")["reason"], "preempted: its host was shut down");
    cloud.ctl("vm start it").ok();

    // The deadline holds although the daemon dies during the notice.
    assert_eq!(
        cloud.ssh("it", "sudo systemctl mask -q --now systemd-logind && sudo rm /sbin/init && sync && cat file").ok(),
        "kept"
    );
    cloud.ctl("vm preempt it --no-wait").ok();
    cloud.kill();
    cloud.start("--boot-timeout 40s");
    let killed = cloud.json("vm wait it --state stopped");
    assert!(killed["reason"].as_str().unwrap().contains("was killed"), "{killed}");

    // The guest has lost its init, so its next start fails with the console's last lines.
    let start = cloud.ctl("vm start it");
    assert!(start.stderr.contains("did not come up within 41s"), "{start:?}");
    start.fails(1, "Kernel panic");
    assert_eq!((cloud.state("it"), cloud.free_gpus(), cloud.vmms().len()), ("FAILED".into(), 1, 0));
}
