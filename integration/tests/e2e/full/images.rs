//! Tests of images that users make, and of user data.

use gpucloud_integration::{Cloud, Machines, Sandbox, built_image, eventually, image_cache};
use serde_json::json;

const CLOUD_CONFIG: &str = "\u{feff}#cloud-config\r\nwrite_files:\r\n  - {path: /etc/given, content: hush}\r\nruncmd: [echo ran >>/etc/ran]\r\n";
const AWAIT_CLOUD_INIT: &str = "sudo cloud-init status --wait >/dev/null";

#[test]
fn user_data_runs_once_and_a_stopped_vm_becomes_an_image_that_another_host_boots() {
    let mut cloud = Machines::on_a_lan();
    cloud.copy_image("base", "cache");
    let listen = cloud.endpoint("c1");
    let flags = "--accel tcg --no-egress --net user --image-cache empty";
    cloud.start("c1", &format!("up --name c1 --listen {listen} {flags} --emulate-gpus t4"));
    cloud.use_config_of("c1");
    cloud.ctl("image push base --image-cache cache --name mine").ok();
    let token = cloud.ctl("join-token create --role host").ok();
    cloud.start("far", &format!("host --name far {flags} --emulate-gpus l4 --join {token}"));

    // User data runs at the first boot only, and is not stored as plain text.
    cloud.write("config.yaml", CLOUD_CONFIG);
    cloud.ctl("vm create first --gpu t4 --image mine --disk 3G --user-data config.yaml").ok();
    let identity = "cat /etc/given; echo; cat /etc/ran /etc/machine-id; hostname";
    let first = cloud.ssh("first", &format!("{AWAIT_CLOUD_INIT} && {identity}")).ok();
    assert!(first.starts_with("hush\nran\n") && first.ends_with("\nfirst"), "{first}");
    cloud.sh("! grep -rq hush c1/controller c1/host/vms/*/record");
    cloud.ctl("vm reboot first").ok();
    assert_eq!(cloud.ssh("first", &format!("{AWAIT_CLOUD_INIT} && {identity}")).ok(), first);
    cloud.ctl("image create copy --from-vm first").fails(1, "stop it first");
    cloud.ctl("vm stop first").ok();
    let copy = cloud.json("image create copy --from-vm first");
    assert_eq!(cloud.sh("ls far/host/images"), "ahead", "a private image is not fetched ahead");
    cloud.ctl("vm create --image copy --disk 2G").fails(2, "at least 3G");

    // A VM from the new image boots on another host, with an identity and user data of its own.
    cloud.write("fails.sh", "#!/bin/sh\r\necho script >/etc/ran\r\nexit 1\r\n");
    cloud.ctl("vm create second --gpu l4 --image copy --user-data fails.sh").ok();
    eventually("it warns", || cloud.json("vm get second")["warnings"].to_string().contains("its user data failed"));
    let second = cloud.ssh("second", identity).ok();
    assert!(second.starts_with("hush\nscript\n") && second.lines().nth(2) != first.lines().nth(2), "{second}");

    // A deleted image stays on a host only as long as a disk needs it.
    let has_copy =
        |host: &str| cloud.path(&format!("{host}/host/images/{}", copy["digest"].as_str().unwrap())).exists();
    cloud.ctl("image delete copy -y").ok();
    eventually("the unused copy is collected", || !has_copy("c1"));
    cloud.ctl("vm reboot second").ok();
    assert!(has_copy("far"));
    cloud.ctl("vm delete second -y").ok();
    eventually("the last copy goes with its disk", || !has_copy("far"));
}

/// Writes a cloud image, like those of a distribution, to `distro.raw`.
fn assemble_cloud_image(sandbox: &Sandbox) {
    std::os::unix::fs::symlink(image_cache().blob(&built_image("cloud").root), sandbox.path("root")).unwrap();
    sandbox.sh("debugfs -R 'dump /boot/head.img distro.raw' root
        dd if=root of=distro.raw bs=1M seek=9 conv=sparse; truncate -s 2G distro.raw");
}

#[test]
fn an_imported_image_comes_up_with_its_key_and_the_agent() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4 --net routed --no-egress --boot-timeout 20m");
    assemble_cloud_image(&cloud);
    cloud.sh("qemu-img convert -O qcow2 distro.raw distro.qcow2; ssh-keygen -q -t ed25519 -N '' -f key");
    assert_eq!(cloud.json("image import distro.qcow2")["manifest"]["firmware"], "BIOS");
    cloud.ctl("ssh-key add extra key.pub").ok();
    cloud.write("config.yaml", CLOUD_CONFIG);
    let vm = cloud.json("vm create box --gpu t4 --image distro --disk 4G --user-data config.yaml");
    assert_eq!(json!([vm["unmanaged"], vm["warnings"]]), json!([false, []]));
    let facts =
        "hostname; cat /etc/given; echo; df -BG --output=size / | tail -1 | tr -d ' '; wc -l <.ssh/authorized_keys
        curl -s 169.254.169.254/latest/meta-data/instance-type";
    assert_eq!(cloud.ssh("box", facts).ok(), "box\nhush\n4G\n2\nt4x1");
    cloud.ctl("ssh-key delete extra -y").ok();
    assert_eq!(cloud.ssh("box", "wc -l <.ssh/authorized_keys").ok(), "1");
    assert_eq!(cloud.json("vm reboot box")["unmanaged"], false);
    assert_eq!(cloud.ssh("box", "systemctl is-active gpucloud-agent").ok(), "active");

    cloud.ssh("box", "echo in memory >/dev/shm/note").ok();
    cloud.ctl("vm suspend box").ok();
    cloud.ctl("vm start box").ok();
    assert_eq!(
        cloud.ssh("box", "cat /dev/shm/note; grep -l 0x1111 /sys/bus/pci/devices/*/device | wc -l").ok(),
        "in memory\n1"
    );

    // An image that is made from this VM lacks its credentials.
    cloud.ssh("box", "echo $(echo hush)-hush >.netrc").ok();
    cloud.ctl("vm stop box").ok();
    let copy = cloud.ctl("image create copy --from-vm box -o json");
    assert!(copy.stderr.contains("/home/cloud/.netrc") && copy.stderr.contains("user-data.txt"), "{copy:?}");
    cloud.sh(&format!("! grep -q hush-hush data/host/images/{}", copy.json()["digest"].as_str().unwrap()));
    cloud.ctl("vm create second --image copy").ok();
    assert_eq!(cloud.ssh("second", "hostname; ls .netrc 2>/dev/null || true").ok(), "second");
}

#[test]
fn a_raw_image_boots_through_uefi_and_is_unmanaged_without_the_agent() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4 --net user --no-egress --boot-timeout 20m");
    assemble_cloud_image(&cloud);
    cloud.ctl("image import bare distro.raw --firmware uefi").ok();
    cloud.write(
        "no-agent.yaml",
        "#cloud-config\nvendor_data: {enabled: true, disabled_handlers: [text/cloud-boothook]}\n",
    );
    let vm = cloud.json("vm create box --image bare --user-data no-agent.yaml");
    assert_eq!(json!([vm["state"], vm["unmanaged"]]), json!(["RUNNING", true]));
    assert_eq!(
        cloud.ssh("box", "ls -d /sys/firmware/efi /run/gpucloud 2>/dev/null; sudo id -u").ok(),
        "/sys/firmware/efi\n0"
    );
    assert_eq!(cloud.json("vm stop box")["reason"], "stopped on request");
}

#[test]
fn a_job_on_an_imported_image_starts_after_the_reboot_that_its_user_data_makes() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4 --net user --no-egress --boot-timeout 20m");
    assemble_cloud_image(&cloud);
    cloud.ctl("image import distro distro.raw").ok();
    cloud.write("config", "#cloud-config\nbootcmd: ['echo boot >>/var/tmp/boots']\npower_state: {mode: reboot}\n");
    let output = cloud.ctl("job run --image distro --vcpus 1 --disk 4G --user-data config -- cat /var/tmp/boots").ok();
    assert_eq!(output, "boot\nboot");
}
