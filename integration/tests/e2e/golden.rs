//! Tests against what earlier releases stored and answered. Each archive in integration/golden has a data directory,
//! with a controller and a host, and the calls that made it with their replies. `make golden` adds this release's
//! archive.

use std::fs;

use gpucloud_integration::{Cloud, Sandbox, eventually, program, run};
use serde_json::{Value, json};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/golden");
pub const BEFORE_KEY_ROTATION: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/golden/cloud-2026-12-29.tar.gz");
/// These fields change with time alone.
const VOLATILE_FIELDS: [&str; 2] = ["recent_gpu_hours", "health"];
const API: &str = r#"api() {
    curl -sS --cacert data/ca.pem --oauth2-bearer "$(sed -n 's/^token = "\(.*\)"/\1/p' data/admin.toml)" \
        -d "$2" "https://127.0.0.1:7443/gpucloud.v1.$1"
}"#;
/// This boot sector counts its boots in its own disk and prints the count, so the archive needs no system of hundreds
/// of MiB.
const BOOT_SECTOR: &[&[u8]] = &[
    b"\x31\xc0\x8e\xd8\x8e\xc0",             // ds = es = 0
    b"\xfe\x06\x33\x7c",                     // add 1 to the digit below
    b"\xb8\x01\x03\xb9\x01\x00\xb6\x00",     // have the BIOS write this sector
    b"\xbb\x00\x7c\xcd\x13",                 // back to the disk
    b"\xbe\x2e\x7c\xba\xf8\x03\xb9\x07\x00", // send the text
    b"\xac\xee\xe2\xfc",                     // to the serial port
    b"\xf4\xeb\xfd\0\0\0\0\0\0\0",           // halt
    b"boot 0\n",
];

fn new_cloud() -> Cloud {
    let sandbox = Sandbox::enter();
    let mut disk = BOOT_SECTOR.concat();
    disk.resize(1 << 20, 0);
    disk[510..512].copy_from_slice(b"\x55\xaa");
    sandbox.write("tiny.img", disk);
    sandbox.write("hosts.csv", "name,gpu_model,gpus,vcpus,memory_mib\nbig,a6000,8,64,524288\n");
    sandbox.write("requests.csv", "name,gpus,vcpus,memory_mib\ntrain,4,8,4096\n");
    sandbox.sh("ssh-keygen -q -t ed25519 -N '' -C laptop -f key");
    Cloud::up(
        sandbox,
        "--name real --emulate-gpus t4x2 --simulate hosts.csv --accel tcg --no-egress --image-cache cache",
    )
}

/// Runs a call in a shell, and returns the call with its exit code and its output.
fn ask(cloud: &Cloud, call: &str) -> Value {
    let mut shell = cloud.command("sh");
    shell.env("OURS", program("gcloudctl").with_file_name("")).env("GCLOUDCTL_CONFIG", "data/admin.toml");
    let outcome = run(shell.args(["-c", &format!("PATH=$OURS:$PATH; {API}\n{}", call.trim_start_matches("= "))]));
    let output = serde_json::from_str(&outcome.stdout).unwrap_or(Value::from(outcome.stdout));
    println!("{call}: {:?} {}", outcome.code, outcome.stderr);
    json!({"call": call, "code": outcome.code, "output": output})
}

/// Describes the first place at which `now` lacks something of `then`. Later releases may add fields.
fn find_loss(then: &Value, now: &Value, compares_values: bool) -> Option<String> {
    match (then, now) {
        (Value::Object(fields), Value::Object(_)) => fields.iter().find_map(|(name, then)| match now.get(name) {
            Some(_) if compares_values && VOLATILE_FIELDS.contains(&name.as_str()) => None,
            Some(now) => Some(format!(".{name}{}", find_loss(then, now, compares_values)?)),
            None => Some(format!(".{name} is missing")),
        }),
        (Value::Array(old), Value::Array(new)) if !compares_values || old.len() == new.len() => {
            old.iter().zip(new).find_map(|(then, now)| find_loss(then, now, compares_values))
        }
        _ if then == now || (!compares_values && std::mem::discriminant(then) == std::mem::discriminant(now)) => None,
        _ => Some(format!(" was {then} and is {now}")),
    }
}

/// Returns the path and the recorded calls of each archive.
fn archives() -> Vec<(String, Vec<Value>)> {
    let paths = fs::read_dir(DIRECTORY).unwrap().map(|entry| entry.unwrap().path().display().to_string());
    let calls = |path: String| {
        let listed = run(std::process::Command::new("tar").args(["-xzOf", &path, "calls.json"])).json();
        (path, serde_json::from_value(listed).unwrap())
    };
    let all = Vec::from_iter(paths.filter(|path| path.contains("/golden/cloud-")).map(calls));
    assert!(!all.is_empty());
    all
}

#[test]
fn the_calls_of_earlier_releases_keep_their_exit_codes_and_their_fields() {
    for (_, calls) in archives() {
        let cloud = new_cloud();
        for then in calls {
            let now = ask(&cloud, then["call"].as_str().unwrap());
            assert_eq!((&now["code"], find_loss(&then, &now, false)), (&then["code"], None), "{}", then["call"]);
        }
    }
}

#[test]
fn the_data_of_earlier_releases_opens_whole_and_its_vm_boots_from_its_disk() {
    for (archive, calls) in archives() {
        let sandbox = Sandbox::enter();
        run(sandbox.command("tar").args(["-xzf", &archive])).ok();
        let cloud = Cloud::up(sandbox, "--image-cache cache");
        for then in calls.iter().filter(|recorded| recorded["call"].as_str().unwrap().starts_with('=')) {
            assert_eq!(find_loss(then, &ask(&cloud, then["call"].as_str().unwrap()), true), None, "{}", then["call"]);
        }
        cloud.ctl("vm start real --no-wait").ok();
        eventually("it boots", || cloud.ctl("vm logs real").stdout.contains("boot 2"));
        cloud.ctl("--tenant lab credit add 50 --key order-17 --reference pi_1").ok();
        assert_eq!(cloud.json("--tenant lab credit get")["balance_micros"], "50000000");
        cloud.ctl("--tenant lab vm delete running -y").ok();
        cloud.ctl("--tenant lab vm wait waiting").ok();
    }
}

#[test]
#[ignore = "`make golden` runs it"]
fn record() {
    let mut cloud = new_cloud();
    let lines = include_str!("../../golden/calls.txt").lines().filter(|line| !line.starts_with('#'));
    let calls = Vec::from_iter(lines.map(|call| ask(&cloud, call)));
    cloud.write("calls.json", serde_json::to_string_pretty(&calls).unwrap());
    cloud.kill();
    // This setting is the only path in the data directory.
    cloud.sh("sed -i /^image_cache/d data/settings.toml");
    let archive = format!("{DIRECTORY}/cloud-{}.tar.gz", cloud.sh("date -u +%F"));
    run(cloud.command("tar").args([
        "--sparse",
        "--numeric-owner",
        "-czf",
        &archive,
        "data",
        "ann.token",
        "calls.json",
    ]))
    .ok();
}
