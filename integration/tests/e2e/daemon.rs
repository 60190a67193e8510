//! Tests of starting and stopping gpucloudd.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use gpucloud_integration::{Cloud, Sandbox, run};

#[test]
fn a_refused_start_names_the_cause_and_leaves_nothing() {
    let sandbox = Sandbox::enter();
    let _busy = TcpListener::bind("127.0.0.1:7000").unwrap();
    sandbox.write("typo.toml", "\n\nemulate_gpu = 'a6000'");
    sandbox.write("hosts.csv", "name,gpu_model,gpus,vcpus,memory_mib\nh,t4,many,4,4096");
    let up = |flags| sandbox.program_command("gpucloudd", &format!("up --data-dir data --accel tcg {flags}"));
    for (flags, code, cause) in [
        ("--listen 127.0.0.1:7000", 1, "127.0.0.1:7000 is in use"),
        ("--listen 127.0.0.1:port", 2, "not an address"),
        ("--emulate-gpus a600x8", 2, "nearest names are a6000"),
        ("--emulate-gpus a6000x999", 2, "at most 64 GPUs"),
        ("--gpus 0000:ff:1f.7", 2, "no GPU at"),
        ("--gpus all --emulate-gpus t4", 2, "not both"),
        ("--spot-notice soon", 2, "--spot-notice: \"soon\" is not a duration"),
        ("--emulate-gpus t4x2 --nvlink emu-00+emu-02", 2, "takes no GPU at \"emu-02\""),
        ("--vmm cloud-hypervisor", 1, "cloud-hypervisor needs KVM"),
        ("--vmm libvirt --emulate-gpus t4", 1, "libvirt cannot emulate GPUs"),
        ("--max-gpu-temp 190", 2, "from 30 to 120"),
        ("--host-share data=nowhere", 2, "no directory \"nowhere\""),
        ("--host-share a,b=/", 2, "not a valid share name"),
        ("--config typo.toml", 2, "line 3: unknown field `emulate_gpu`"),
        ("--simulate hosts.csv", 2, "line 2, column 3: gpus is \"many\""),
    ] {
        run(&mut up(flags)).fails(code, cause);
    }
    run(up("").env("PATH", "/nonexistent")).fails(1, "apt-get install qemu-system-x86");
    assert!(!sandbox.path("data").exists());
}

#[test]
fn a_data_directory_has_one_daemon_and_remembers_its_settings() {
    let sandbox = Sandbox::enter();
    sandbox.write("hosts.csv", "\u{feff}Name;GPU_Model;GPUs;vCPUs;Memory_MiB\r\nh;labcard;2;4;4096\r\n");
    let config = "\u{feff}simulate = 'hosts.csv'\r\nspot_notice = ' 5m '\r\n[[gpu_models]]\r\nname = 'labcard'\r\nvram_gb = 7\r\n";
    sandbox.write("cloud.toml", config);
    let mut cloud = Cloud::up(sandbox, "--config cloud.toml --listen 127.0.0.1:0");
    assert_eq!(cloud.path("data/admin.toml").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    run(&mut cloud.gpucloudd("up")).fails(1, &format!("in use by another gpucloudd (process {})", cloud.daemon_pid()));
    cloud.ctl("vm create kept --gpu any --min-vram 7G").ok();
    let mut status = cloud.json("status");
    assert_eq!(status["spot_notice_s"], 300);
    // A restart adds one entry to the log, the first of the new term.
    status["log_position"] = (status["log_position"].as_str().unwrap().parse::<u64>().unwrap() + 1).to_string().into();

    // The daemon starts again with the same settings, although their files are gone.
    run(&mut cloud.gpucloudd("down")).ok();
    cloud.ctl("status").fails(7, "cannot reach");
    cloud.sh("rm hosts.csv cloud.toml");
    cloud.start("");
    assert_eq!((cloud.json("status"), cloud.state("kept")), (status, "RUNNING".into()));

    cloud.kill();
    cloud.start("--listen 127.0.0.1:7001");
    assert_eq!(cloud.json("status")["controllers"][0]["address"], "127.0.0.1:7001");

    cloud.kill();
    cloud.start("--listen none");
    assert_eq!(cloud.json("status")["controllers"][0]["address"], "127.0.0.1:7443");
}

#[test]
fn a_first_vm_builds_its_image_and_fails_clearly_if_that_cannot_work() {
    let cloud = Cloud::up(Sandbox::enter(), "--accel tcg --emulate-gpus t4 --image-cache empty");
    // The sandbox has no route to a mirror.
    let create = cloud.ctl("vm create first --gpu t4");
    assert!(create.stderr.contains("building the image base for its first use"), "{create:?}");
    create.fails(1, "cannot build the image base: E: ");
    assert_eq!(cloud.free_gpus(), 1);
    assert!(!cloud.path("empty/work/tree").exists());
}
