//! Tests of the choice of an image, and of what may be uploaded. `full::images` and `full::drivers` boot the images.

use gpucloud_integration::{Cloud, Sandbox, eventually, run};
use serde_json::json;

#[test]
fn the_image_follows_the_gpu_and_a_mismatch_is_refused() {
    let hosts = ["t4", "p40", "b200", "mi210", "k80", "h100-pcie"].map(|model| format!("{model},{model},2,16,65536\n"));
    let mut cloud = Cloud::simulated(&hosts.concat(), "");
    let defaults = |cloud: &Cloud| {
        let image = |gpu| cloud.json(&format!("vm create --dry-run --gpu {gpu}"))["vms"][0]["image"].take();
        json!(["t4", "p40", "b200", "mi210", "k80", "none"].map(image))
    };
    assert_eq!(
        defaults(&cloud),
        json!(["nvidia-upstream", "nvidia-legacy", "nvidia-upstream", "rocm", "base", "base"])
    );
    let model_of = |flags: &str| cloud.json(&format!("vm create {flags}"))["gpus"][0]["model"].take();
    assert_eq!(model_of("amd --gpu any --image rocm"), "mi210");
    assert_eq!(model_of("cut --gpu any --mig 3g.40gb,2G.20GB"), "h100-pcie");
    cloud.ctl("vm stop amd").ok();
    cloud.ctl("vm update amd --gpu t4").fails(2, "a disk keeps its image");

    cloud.sh("echo 'apt install x' >plain; : >empty; head -c 70000 /dev/zero >large");
    for (flags, cause) in [
        ("--gpu p40 --image nvidia", "and the p40 is Pascal; use --image nvidia-legacy"),
        ("--gpu t4 --image rocm", "use --image nvidia-upstream,"),
        ("--gpu t4 --mig 1g.5gb", "a GPU that has MIG"),
        ("--gpu h100 --mig 1g.10gb --image base", "NVIDIA's driver"),
        ("--gpu h100 --mig 4g.40gb,4g.40gb", "8 slices"),
        ("--gpu h100 --mig 1g.10gb;reboot", "not a MIG profile"),
        ("--user-data plain", "must begin with #cloud-config"),
        ("--user-data empty", "is empty"),
        ("--user-data large", "at most 64 KiB"),
    ] {
        cloud.ctl(&format!("vm create {flags}")).fails(2, cause);
    }

    // With --open-source-only, no VM gets an image with NVIDIA's driver.
    cloud.kill();
    cloud.start("--open-source-only");
    eventually("the policy is in force", || cloud.json("status")["open_source_only"] == true);
    assert_eq!(defaults(&cloud), json!(["base", "base", "base", "rocm", "base", "base"]));
    cloud.ctl("vm create --gpu t4 --image nvidia").fails(2, "only open source");
    assert_eq!(cloud.json("image get nvidia")["forbidden"], true);
}

#[test]
fn a_machine_that_cannot_reach_nvidia_is_told_what_debians_driver_can_run() {
    // The sandbox has no route out, and nothing listens on this port of its loopback.
    let sandbox = Sandbox::enter();
    for suffix in ["", "-kubernetes"] {
        let flags = "--image-cache empty --set repository=http://127.0.0.1:1";
        let build =
            run(&mut sandbox.program_command("gpucloudd", &format!("image build nvidia-upstream{suffix} {flags}")));
        assert!(build.stderr.contains(&format!("`gpucloudd image build nvidia{suffix}`")), "{build:?}");
        assert!(!build.stderr.contains("downloading Debian"), "{build:?}");
        build.fails(1, "It cannot run PyPI's current torch");
    }

    let cloud = Cloud::up(sandbox, "--accel tcg --emulate-gpus t4 --image-cache empty --no-egress");
    cloud.ctl("vm create first --gpu t4 --image nvidia-upstream").fails(1, "cannot reach NVIDIA's repository");
    let vm = cloud.json("vm get first");
    assert!(vm["reason"].as_str().unwrap().contains("Blackwell cards or NVSwitch boards"), "{vm}");
}

#[test]
fn an_upload_is_untrusted_and_private_and_goes_once_it_is_deleted() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4 --no-egress");
    cloud.ctl("tenant create other").ok();
    let [owner, mate, stranger] = [("al", "default"), ("bo", "default"), ("cy", "other")]
        .map(|(name, tenant)| cloud.add_user(name, tenant, "member"));
    cloud.sh("head -c 510 /dev/zero >disk.img; printf '\\125\\252' >>disk.img; head -c 3M /dev/urandom >>disk.img
        qemu-img convert -c -O qcow2 disk.img 'My Disk.qcow2'; head -c 2M 'My Disk.qcow2' >cut
        qemu-img create -q -f qcow2 -F raw -b /etc/passwd backed
        qemu-img create -q -f qcow2 -o data_file=outside external 1M
        qemu-img create -q -f qcow2 vast 2T; qemu-img create -q -f qcow2 blank 1M; qemu-img create -q -f vmdk vmdk 1M
        cp disk.img half; printf '\\377' | dd of=half bs=1 seek=459 conv=notrunc
        gzip <disk.img >packed; : >empty; truncate -s 65G huge; head -c 40M /dev/zero >zeros");
    for (file, cause) in [
        ("backed", "has a backing file"),
        ("external", "has an external data file"),
        ("vast", "at most 1"),
        ("cut", "is damaged"),
        ("half", "cut short"),
        ("blank", "no partition table"),
        ("zeros", "no partition table"),
        ("vmdk", "is a VMDK"),
        ("packed", "unpack it first"),
        ("empty", "is empty"),
        ("huge", "larger than the limit of 64"),
        ("data", "not a plain file"),
        ("base disk.img", "already exists"),
    ] {
        cloud.ctl_as(&owner, &format!("image import {file}")).fails(2, cause);
    }
    cloud.ctl_as(&owner, "image import disk.img --public").fails(4, "only an operator");
    eventually("nothing is left of them", || cloud.sh("ls data/host/incoming").is_empty());

    // A good upload is private to its tenant, and a member other than its owner cannot delete it.
    let image =
        gpucloud_integration::run(cloud.gcloudctl_as(&owner, "image import -o json").arg("My Disk.qcow2")).json();
    assert_eq!(json!([image["name"], image["owner"], image["manifest"]["firmware"]]), json!(["my-disk", "al", "UEFI"]));
    let id = image["id"].as_str().unwrap();
    let stored = format!("data/host/images/{}", image["digest"].as_str().unwrap());
    cloud.sh(&format!("qemu-img compare -q disk.img {stored}"));
    for name in ["my-disk", id] {
        cloud.ctl_as(&stranger, &format!("image get {name}")).fails(3, "there is no image");
        cloud.ctl_as(&stranger, &format!("vm create --image {name}")).fails(2, "there is no image");
    }
    assert!(
        ["image list", "host list -o json"].iter().all(|list| !cloud.ctl_as(&stranger, list).ok().contains("my-disk"))
    );
    cloud.ctl_as(&mate, "image delete my-disk -y").fails(4, "only its owner or an admin");
    cloud.ctl_as(&mate, "image delete base -y").fails(4, "only an operator");
    cloud.ctl("image delete base -y").fails(1, "gpucloudd image delete base");
    assert!(cloud.ctl("image get base --packages").ok().contains("\nopenssh-server="));

    eventually("its host has claimed it", || !cloud.path(&format!("{stored}.unclaimed")).exists());
    cloud.ctl_as(&owner, "image delete my-disk -y").ok();
    eventually("it has been collected", || !cloud.path(&stored).exists());
}

#[test]
fn an_image_lacks_the_credentials_of_its_vm() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--no-egress");
    let small = "--vcpus 1 --memory 512M --disk 2G";
    cloud.ctl(&format!("vm create mine {small}")).ok();
    // The secret is put together in the guest, so that no command has it whole.
    let save = "secret=$(echo hush)-hush; mkdir -p .aws .ssh 'dot files'; ln -s 'dot files/git' .git-credentials
        for file in .netrc .aws/credentials .ssh/work 'dot files/git' deleted; do echo $secret >\"$file\"; done
        echo $secret | sudo tee /root/.netrc; echo kept | tee .ssh/config .aws/config notes; sync; rm deleted; sync";
    cloud.ssh("mine", save).ok();
    cloud.ctl("vm stop mine --force").ok();
    let has_secret = |image: &str| {
        let digest = cloud.json(&format!("image get {image}"))["digest"].take();
        run(cloud.command("grep").args(["-q", "hush-hush", &format!("data/host/images/{}", digest.as_str().unwrap())]))
            .code
            != Some(1)
    };

    let created = cloud.ctl("image create clean --from-vm mine");
    assert!(created.succeeded() && !has_secret("clean"), "{created:?}");
    let listed = Vec::from_iter(created.stderr.lines().filter_map(|line| line.strip_prefix("  ")));
    let in_home =
        [".aws/credentials", ".git-credentials", ".netrc", ".ssh/work"].map(|file| format!("/home/cloud/{file}"));
    assert_eq!(listed, [&in_home[..], &["/root/.netrc".to_owned()]].concat());
    cloud.ctl(&format!("vm create theirs --image clean {small}")).ok();
    assert_eq!(cloud.ssh("theirs", "cat .ssh/config .aws/config notes; ls -A .aws").ok(), "kept\nkept\nkept\nconfig");

    cloud.ctl("image create whole --from-vm mine --keep-credentials").ok();
    assert!(has_secret("whole"));
}
