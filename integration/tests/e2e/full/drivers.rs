//! Tests of the GPU images, as far as they go without a GPU.

use gpucloud_integration::{Background, Cloud, Rig, Sandbox, built_image, program, run};
use serde_json::json;

const TOOLS: &str =
    "python -c 'import venv, pip' && git --version >/dev/null && echo 'int main() {}' | cc -x c - && ./a.out";
/// There is no card, so this script makes one up: nvidia-smi lists the card, and its device is that of /dev/zero.
const PRETEND: &str = "printf '#!/bin/sh\\necho GPU-made-up\\n' | sudo install /dev/stdin /usr/local/bin/nvidia-smi
    sudo mknod /dev/nvidia0 c 1 5 && sudo /run/gpucloud/agent cdi";

fn boot(image: &str, model: &str) -> Cloud {
    built_image(image);
    let cloud = Cloud::emulated(Sandbox::enter(), &format!("--emulate-gpus {model} --no-egress"));
    cloud.ctl(&format!("vm create box --gpu any --image {image} --memory 2G --disk 5G")).ok();
    cloud
}

fn check_module_finds_no_gpu(cloud: &Cloud, licence: &str) {
    let said = cloud.ssh("box", "! sudo modprobe nvidia 2>&1 && sudo dmesg | grep NVRM").ok();
    assert!(said.contains("No such device") && said.contains("No NVIDIA GPU found"), "{said}");
    let module = "$(find /lib/modules/*/updates -name 'nvidia*uvm*' | sed s/-uvm//)";
    assert_eq!(cloud.ssh("box", &format!("sudo modinfo -F license {module}")).ok(), licence);
}

/// Checks that the scrub program finds its calls in the vendor's real library, which then has no card to start on.
fn check_scrub_program_links(cloud: &Cloud, api: &str) {
    run(cloud.gcloudctl("vm cp").arg(program("gpucloud-scrub")).arg("box:")).ok();
    cloud.ssh("box", &format!("./gpucloud-scrub {api} check")).fails(1, "the driver cannot start: error");
}

#[test]
fn the_nvidia_image_has_its_driver_and_runs_containers_jobs_and_editors() {
    let cloud = boot("nvidia", "t4");
    assert!(cloud.ssh("box", "docker info").ok().contains("/var/run/cdi"), "Docker answers the first command");
    let manifest = cloud.json("image get nvidia")["manifest"].take();
    assert!(manifest["cuda_version"] == "12.4" && manifest["driver_version"].as_str().unwrap().starts_with("550."));
    check_module_finds_no_gpu(&cloud, "Dual MIT/GPL");
    check_scrub_program_links(&cloud, "cuda");
    cloud.ssh("box", TOOLS).ok();
    let held = cloud.ssh("box", "apt-mark showhold").ok();
    assert!(
        ["libcuda1", "nvidia-open-kernel-dkms", "linux-image-cloud-amd64"].iter().all(|package| held.contains(package)),
        "{held}"
    );

    // A container gets the card and the driver's library only if it asks for them.
    let build = "mkdir tiny; cp /usr/bin/busybox tiny; printf 'FROM scratch\\nCOPY busybox /\\n' >tiny/Dockerfile
        docker build -q -t tiny tiny";
    cloud.ssh("box", &format!("set -e; {build}; {PRETEND}")).ok();
    let look =
        "/busybox sh -c 'head -c 3 /dev/nvidia0 | wc -c; head -c 4 /usr/lib/x86_64-linux-gnu/libcuda.so.1 | tail -c 3'";
    assert_eq!(
        cloud.ssh("box", &format!("docker run --rm -u 7 --device nvidia.com/gpu=all tiny {look}")).ok(),
        "3\nELF"
    );
    assert!(!cloud.ssh("box", "docker run --rm tiny /busybox ls /dev/nvidia0").succeeded());

    check_editors_open(&cloud);
    check_job_in_container(&cloud);
}

fn check_editors_open(cloud: &Cloud) {
    cloud.ctl("vm code box").fails(1, "`code` command is not on the PATH");
    cloud.sh("mkdir bin; printf '#!/bin/sh\\necho \"$*\" >opened\\n' >bin/code; chmod +x bin/code");
    cloud.ctl("vm code box tiny").ok();
    assert_eq!(cloud.read("opened"), "--remote ssh-remote+box.gpucloud /home/cloud/tiny\n");
    assert_eq!(cloud.sh("cp .config/gcloudctl/ssh_config included; ssh -F included box.gpucloud hostname"), "box");

    let urls = [(); 2].map(|()| {
        let (_tunnel, mut lines) = Background::spawn_with_stdout(&mut cloud.gcloudctl("vm jupyter box --port 0"));
        let url = lines.next().unwrap();
        let (root, token) = url.split_once('?').unwrap();
        assert!(cloud.sh(&format!("curl -fsSL -b '' '{url}'")).contains("Jupyter"));
        assert!(cloud.sh(&format!("curl -fsS '{root}api/contents?{token}'")).contains("\"tiny\""));
        assert_eq!(cloud.sh(&format!("curl -s -o /dev/null -w '%{{http_code}}' {root}api/contents")), "403");
        token.to_owned()
    });
    assert_eq!(urls[0], urls[1], "the server outlives its tunnel");
}

/// No registry is in reach, so the container comes with the VM's image.
fn check_job_in_container(cloud: &Cloud) {
    cloud.ctl("vm stop box").ok();
    assert_eq!(cloud.json("image create with-tiny --from-vm box")["manifest"]["driver"], "NVIDIA");
    cloud.sh("mkdir project; echo input >project/file");
    cloud.write("pretend.sh", format!("#!/bin/sh\n{PRETEND}\n"));
    let flags = "--gpu t4 --memory 2G --image with-tiny --user-data pretend.sh --workdir project --container tiny";
    let script =
        "cat file; echo \"$A\" \"$0\"; ls /dev/nvidia0; df -m /dev/shm | awk 'NR == 2 { print ($2 > 1500) }'; exit 3";
    let job = run(cloud
        .gcloudctl(&format!("job run {flags}"))
        .args(["--env", "A=b  $c", "--", "/busybox", "sh", "-c", script, "-x y"]));
    assert_eq!((job.code, job.stdout.as_str()), (Some(3), "input\nb  $c -x y\n/dev/nvidia0\n1\n"), "{job:?}");
}

#[test]
fn the_legacy_image_has_the_proprietary_modules() {
    check_module_finds_no_gpu(&boot("nvidia-legacy", "p40"), "NVIDIA");
}

#[test]
fn amdgpu_loads_in_the_rocm_image() {
    let cloud = boot("rocm", "mi210");
    let facts = "sudo modprobe amdgpu && ls -d /sys/bus/pci/drivers/amdgpu /lib/firmware/amdgpu/aldebaran_mec.bin /usr/bin/rocm-smi /usr/bin/rocminfo";
    cloud.ssh("box", &format!("{facts} && {TOOLS} && docker info")).ok();
    check_scrub_program_links(&cloud, "hip");
    assert_eq!(cloud.json("vm stop box")["reason"], "stopped on request");
}

#[test]
fn a_vm_whose_driver_does_not_see_its_gpu_says_why_and_can_be_reached() {
    let rig = Rig::with_image(&Rig::cards(1), "nvidia");
    rig.sh("sed -i \"s/vram_mib/generation = 'Ampere', &/\" cloud.toml").ok();
    rig.up("--gpus all");
    rig.ctl("vm create box --gpu rigcard --memory 1G --disk 4G")
        .fails(1, "the NVIDIA driver sees 0 of 1 GPUs: NVRM: No NVIDIA GPU found");
    let vm = rig.json("vm get box");
    assert_eq!(json!([vm["state"], vm["image"], vm["reason"]]), json!(["STARTING", "nvidia", vm["driver_error"]]));
    assert!(vm["warnings"][0].as_str().unwrap().contains("CUDA up to 12.4"), "{vm}");
    assert_eq!(rig.ssh("box", "lspci -d 1234:1111 | wc -l"), "1");
}
