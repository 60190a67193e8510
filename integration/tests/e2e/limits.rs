//! Tests of the stated limits. Each refusal must come within a cap on memory and on processor time, which load does not
//! change.

use gpucloud_integration::{Cloud, Run, program, run};

const CAPS: [&str; 2] = ["--data=268435456", "--cpu=20"];

/// Runs a bash command line under the [`CAPS`], with gpucloud's programs on the PATH.
fn run_capped(cloud: &Cloud, line: &str) -> Run {
    let mut command = cloud.command("prlimit");
    command.env("OURS", program("gcloudctl").with_file_name("")).env("GCLOUDCTL_CONFIG", "data/admin.toml");
    // Each thread's stack counts as data.
    command.env("TOKIO_WORKER_THREADS", "2");
    run(command.args(CAPS).args(["bash", "-c", &format!("PATH=$OURS:$PATH; {line}")]))
}

#[test]
fn endless_and_huge_files_are_refused_by_name() {
    let cloud = Cloud::simulated("a,t4,2,16,65536\n", "");
    cloud.sh(
        "{ cat hosts.csv; yes a | head -c 15M; } >rows; { cat hosts.csv; yes , | tr -d '\\n' | head -c 15M; } >columns
        yes a | head -c 15M >headless; mkdir work; truncate -s 3G work/data; truncate -s 65G image",
    );
    for (line, cause) in [
        ("gcloudctl --config /dev/zero status", "16 MiB"),
        ("gcloudctl login - </dev/zero", "16 MiB"),
        ("gcloudctl vm create --user-data /dev/zero", "iB"),
        ("gcloudctl vm create --ssh-key /dev/zero", "16 MiB"),
        ("gcloudctl ssh-key add headless", "key"),
        ("gcloudctl cluster attach ml --kubeconfig /dev/zero", "16 MiB"),
        ("gcloudctl cluster attach ml --kubeconfig headless", "128 KiB"),
        ("gcloudctl backup out --passphrase-file /dev/zero", "16 MiB"),
        ("gcloudctl image import image", "limit of 64"),
        ("gcloudctl job run --workdir work true", "2G"),
        ("gpucloudd up --config /dev/zero", "16 MiB"),
        ("gpucloudd controller --tls-cert /dev/zero", "16 MiB"),
        ("gpucloudd up --simulate rows", "at most 20000 rows"),
        ("gpucloudd up --simulate columns", "line 3 is longer than 64 KiB"),
        ("gpucloudd up --simulate headless", "no header row"),
        ("gpucloudd plan --hosts hosts.csv --requests rows", "at most 500000 rows"),
        ("gpucloudd up --emulate-gpus t4x4000000000", "64"),
        ("GPUCLOUD_BACKUP_PASSPHRASE=12345678 gpucloudd restore /dev/zero", "backup"),
    ] {
        run_capped(&cloud, line).fails(2, cause);
    }
}

#[test]
fn a_controller_refuses_what_is_over_a_limit_and_goes_on() {
    let cloud = Cloud::simulated("a,t4,2,16,65536\n", "--allow-test-offers");
    run(cloud.command("prlimit").args(["--data=1073741824", "--cpu=120", &format!("--pid={}", cloud.daemon_pid())]))
        .ok();
    cloud.ctl("pool create own").ok();
    run_capped(&cloud, "for n in $(seq 9); do gcloudctl share create s$n; done").ok();
    let long = "$(printf %0300d 0 | tr 0 a)";
    let words = "$(yes a- | head -n 60000 | tr -d '\\n')";
    for (arguments, cause) in [
        (format!("vm create {long}"), "63"),
        (format!("vm create --gpu {words}"), "at most 256"),
        (format!("quota set --tenant default --model {words}=1"), "unknown GPU model"),
        (format!("offer create --pool own --price 1 --gpu {words}"), "unknown GPU model"),
        (format!("offer create --pool own --price 1 --gpu t4 --schedule {words}"), "200"),
        ("offer create --pool own --gpu t4 --price 1000001".into(), "1000000"),
        ("offer create --pool own --gpu t4 --price 1 --only $(seq -s, 257)".into(), "256"),
        (format!("credit add 1 --tenant default --key {long}"), "200"),
        ("credit add 1000000001 --tenant default".into(), "1000000000"),
        ("vm create --gpu t4x17".into(), "16"),
        ("vm create --count 4000000000".into(), "64"),
        ("vm create --vcpus 256".into(), "255"),
        ("vm create --memory 9T".into(), "8T"),
        ("vm create --disk 17T".into(), "16T"),
        ("vm create $(seq -f '--publish %g' 17)".into(), "16"),
        ("vm create $(seq -f '--label k%g=v' 33)".into(), "32"),
        ("vm create $(seq -f '--share s%g' 9)".into(), "8"),
        ("volume create big --size 16T".into(), "15T"),
        ("join-token create --role host --ttl 366d".into(), "365"),
        ("tenant update default --allow $(seq -s, -f 10.0.0.%g 33)".into(), "32"),
    ] {
        let refusal = run_capped(&cloud, &format!("gcloudctl {arguments}"));
        assert!(
            refusal.code == Some(2) && refusal.stderr.contains(cause),
            "{arguments}: {:?} {:.300}",
            refusal.code,
            refusal.stderr
        );
    }
    // A tenant can create each kind of object up to its limit, and no further.
    cloud.ctl("tenant create full").ok();
    cloud.ctl("--tenant full user add ann").ok();
    for (most, arguments) in [
        (16, "pool create p$n"),
        (100, "token create --user ann"),
        (10, "webhook create w$n --url https://hooks.example"),
        (20, "join-token create --role host --pool p1"),
    ] {
        let fill = format!(
            "for n in $(seq 0 {most}); do gcloudctl --tenant full {arguments} >/dev/null || {{ echo $? $n; exit; }}; done"
        );
        assert_eq!(run_capped(&cloud, &fill).ok(), format!("5 {most}"), "{arguments}");
    }
    cloud.ctl("vm create --gpu t4").ok();
}
