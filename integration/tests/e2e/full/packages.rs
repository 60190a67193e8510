//! Tests the Debian packages on a fresh machine, whose systemd really runs, restarts and reboots the daemon.

use gpucloud_integration::{Rig, eventually};

use super::SMALL;

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";
const DAEMON: &str = "systemctl show --value -p MainPID gpucloud";
const FUNCTIONS: &str = "01:00.0 01:00.1";

fn install(rig: &Rig, version: &str) {
    rig.sh(&format!("DEBIAN_FRONTEND=noninteractive apt-get install -y ./{version}/*.deb")).ok();
}

/// Boots a rig and installs the first version, without starting the service. The service has the rig's settings, and
/// keeps its data on the rig's large disk.
fn boot_and_install(versions: &[&str]) -> Rig {
    let rig = Rig::with_packages(&Rig::cards(1), versions);
    install(&rig, versions[0]);
    rig.sh("sed \"s|'cache'|'/mnt/cache'|\" cloud.toml >>/etc/gpucloud/gpucloud.toml
        mkdir -m 700 data /var/lib/gpucloud; echo /mnt/data /var/lib/gpucloud none bind >>/etc/fstab
        systemctl daemon-reload; mount /var/lib/gpucloud")
        .ok();
    rig
}

fn start_service_and_vm(rig: &Rig) {
    rig.sh("gpucloudd up --service --gpus all; env -u GCLOUDCTL_CONFIG gcloudctl status").ok();
    rig.ctl(&format!("vm create steady --gpu rigcard --vcpus 1 {SMALL}")).ok();
    rig.ssh("steady", "sudo systemctl is-system-running --wait; echo unsynced >file");
}

fn await_vm(rig: &Rig) {
    eventually("the VM answers", || rig.ctl("vm ssh steady -- true").succeeded());
    assert_eq!(rig.ssh("steady", "cat file; lspci -d 1234:1111 | wc -l"), "unsynced\n1");
}

#[test]
fn vms_outlive_a_restart_and_an_upgrade_and_a_removal_keeps_the_data_and_gives_the_cards_back() {
    let rig = boot_and_install(&["1", "2"]);
    assert_eq!((rig.sh(DAEMON).ok().as_str(), rig.drivers(FUNCTIONS).as_str()), ("0", "pci-pf-stub none"));
    rig.sh("cd /usr/share; systemd-analyze verify --man=no gpucloud.service
        zgrep -q 'take.-boot.-display' man/man1/gpucloudd-up.1.gz; zgrep -q on.-preempt man/man1/gcloudctl-vm-create.1.gz
        for it in gpucloudd gcloudctl; do
            bash -ec \". bash-completion/completions/$it; complete -p $it\"
            test -s zsh/vendor-completions/_$it -a -s fish/vendor_completions.d/$it.fish
        done; terraform-provider-gpucloud --version")
        .ok();
    rig.sh("gpucloudd up --service --boot-timeout 1m").fails(2, "gpucloud.toml sets boot_timeout");
    start_service_and_vm(&rig);

    // The VM keeps running through a restart, a crash, a refused setting and an upgrade.
    let boot = rig.ssh("steady", BOOT_ID);
    let restarts = |how: &dyn Fn()| {
        let daemon = rig.sh(DAEMON).ok();
        how();
        eventually("another daemon runs", || !["0", &daemon].contains(&rig.sh(DAEMON).ok().as_str()));
        await_vm(&rig);
        assert_eq!(rig.ssh("steady", BOOT_ID), boot);
    };
    restarts(&|| drop(rig.sh("systemctl restart gpucloud").ok()));
    restarts(&|| drop(rig.sh(&format!("kill -9 $({DAEMON})")).ok()));
    restarts(&|| rig.sh("gpucloudd up --service --spot-notice soon").fails(2, "--spot-notice"));
    restarts(&|| install(&rig, "2"));

    // Removing the package leaves no process or network, and gives the cards back to the host.
    rig.sh("apt-get remove -y gpucloud").ok();
    let left =
        rig.sh("set +e; cat /proc/[0-9]*/comm | grep -E 'gpucloud|qemu'; ip -o link | grep gpc; nft list tables").ok();
    assert_eq!((left.as_str(), rig.drivers(FUNCTIONS).as_str()), ("", "pci-pf-stub none"));
    rig.sh("dpkg --purge gpucloud; test ! -e /etc/gpucloud/gpucloud.toml").ok();

    // The data directory remembers what the purged file said.
    install(&rig, "2");
    rig.sh("gpucloudd up --service").ok();
    await_vm(&rig);
}

#[test]
fn a_controller_and_a_host_each_become_the_service_with_one_command() {
    let rig = Rig::with_packages("", &["1"]);
    install(&rig, "1");
    let role = format!("cut -d '' -f2 /proc/$({DAEMON})/cmdline");
    rig.sh("gpucloudd controller --service; mkdir data; cp /var/lib/gpucloud/admin.toml data").ok();
    assert_eq!(rig.sh(&role).ok(), "controller");
    let token = rig.ctl("join-token create --role host").ok();
    rig.sh("systemctl stop gpucloud; mv /var/lib/gpucloud apart; systemd-run -q gpucloudd controller --data-dir /mnt/apart")
        .ok();
    eventually("the cloud answers", || rig.ctl("status").succeeded());
    rig.sh(&format!("gpucloudd host --service --name joined --join {token}; systemctl is-enabled gpucloud")).ok();
    assert_eq!(rig.sh(&role).ok(), "host");
    eventually("it is ready", || rig.json("host get joined")["state"] == "READY");
}

#[test]
fn at_a_reboot_guests_are_shut_down_first_and_on_demand_vms_come_back() {
    let mut rig = boot_and_install(&["1"]);
    rig.sh("mkdir -p /var/log/journal; journalctl --flush").ok();
    start_service_and_vm(&rig);
    let boot = rig.sh(BOOT_ID).ok();
    rig.sh("systemd-run -q --on-active=1 --timer-property=AccuracySec=1 systemctl reboot").ok();
    eventually("it has rebooted", || {
        let now = rig.sh(BOOT_ID);
        now.succeeded() && now.ok() != boot
    });
    rig.await_boot();
    rig.sh("journalctl --merge -u gpucloud | grep 'VMs shut down: 1'").ok();
    await_vm(&rig);
    assert_eq!(rig.json("host get rig")["accel"], "kvm");

    // The VM comes back after a power cut too.
    rig.monitor("system_reset");
    rig.await_boot();
    await_vm(&rig);
}
