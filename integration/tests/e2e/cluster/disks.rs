//! A controller's disk fills up, fails or rots.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use gpucloud_integration::{Background, Cluster, eventually};

use super::{TWO_HOSTS, names, three_controllers_and_two_hosts};

const ROOMY_HOST: &str = "name,gpu_model,gpus,vcpus,memory_mib\nh,t4,0,4096,16777216";

/// Every fsync of that daemon fails from now on.
fn break_fsync(cluster: &Cluster, name: &str) -> Background {
    let options = format!(
        "-f -o /dev/null -e trace=fdatasync,fsync -e inject=fdatasync,fsync:error=EIO -p {}",
        cluster.pid(name)
    );
    let strace = cluster.command("strace").args(options.split(' ')).stderr(Stdio::piped()).spawn();
    let mut strace = Background(strace.expect("strace is missing; use `make test`"));
    let mut first = String::new();
    BufReader::new(strace.0.stderr.as_mut().unwrap()).read_line(&mut first).unwrap();
    assert!(first.contains("attached"), "{first}");
    strace
}

#[test]
fn a_full_disk_stops_acknowledgements_and_loses_nothing() {
    let mut cluster = Cluster::on_loopback();
    cluster.write("hosts.csv", ROOMY_HOST);
    cluster.sh("mkdir one; mount -t tmpfs -o size=16m,mode=700 none one");
    cluster.start("one", "up --simulate hosts.csv");
    cluster.sh("cat /dev/zero >one/ballast 2>/dev/null || true");
    let mut acknowledged = Vec::new();
    let refusal = (0..2000).find_map(|number| {
        let name = format!("vm-{number:04}");
        let create = cluster.ctl(&format!("vm create {name} --no-wait"));
        acknowledged.extend(create.succeeded().then_some(name));
        (!create.succeeded()).then_some(create)
    });
    refusal.unwrap().fails(7, "cannot write to its disk: I/O error: No space left on device");
    cluster.await_failure("one", "No space left on device");

    cluster.sh("rm one/ballast");
    cluster.start("one", "up");
    let listed = cluster.json("vm list");
    assert!(acknowledged.iter().all(|name| names(&listed).contains(&name.as_str())), "{acknowledged:?} {listed}");
    cluster.ctl("vm create").ok();
    cluster.kill("one");
    cluster.sh("umount -l one");
}

#[test]
fn a_failed_fsync_is_never_acknowledged_and_the_others_go_on() {
    let mut cluster = Cluster::on_loopback();
    cluster.start("c1", "controller --name c1");
    let mut cluster = cluster.with_simulated_hosts(TWO_HOSTS);
    cluster.ctl("vm create before").ok();
    let _alone = break_fsync(&cluster, "c1");
    cluster.ctl("tenant create doomed").fails(7, "cannot write to its disk: I/O error: Input/output error");
    cluster.await_failure("c1", "Input/output error");

    cluster.start("c1", "controller");
    cluster.add_controller("c2");
    cluster.add_controller("c3");
    // Only then do the hosts know of the other two.
    cluster.ctl("vm create between").ok();
    let _leading = break_fsync(&cluster, "c1");
    cluster.ctl("vm create during").ok();
    cluster.await_failure("c1", "Input/output error");
    cluster.start("c1", "controller");
    eventually("c1 can lead", || cluster.ctl("controller step-down --to c1").succeeded());
    assert_eq!(names(&cluster.json("vm list")), ["before", "between", "during"]);
}

#[test]
fn a_corrupt_store_is_reported_and_its_controller_rejoins() {
    let mut cluster = three_controllers_and_two_hosts();
    cluster.ctl("vm create needle-in-the-store --gpu t4").ok();
    // Later commits, so that the damage is not where a torn write could be.
    cluster.ctl("vm create later --gpu t4").ok();
    let rot: fn(&mut Vec<u8>) = |bytes| {
        let places: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(b"needle-in")).collect();
        assert!(!places.is_empty());
        places.into_iter().for_each(|at| bytes[at] ^= 1);
    };
    for (name, damage) in [("c2", rot), ("c3", |bytes| bytes.truncate(5000)), ("c1", Vec::clear)] {
        cluster.ctl(&format!("controller step-down --to {name}")).ok();
        cluster.kill(name);
        let store = cluster.path(name).join("controller/raft.redb");
        let mut bytes = fs::read(&store).unwrap();
        damage(&mut bytes);
        fs::write(&store, &bytes).unwrap();
        cluster.spawn(name, "controller");
        cluster.await_failure(name, "it is corrupt");
        assert!(cluster.log(name).contains("--rejoin"));

        cluster.start(name, "controller --rejoin");
        eventually("it has taken its own place", || names(&cluster.json("controller list")) == Cluster::CONTROLLERS);
        cluster.await_voters();
        cluster.ctl(&format!("controller step-down --to {name}")).ok();
        assert_eq!(names(&cluster.json("vm list")), ["later", "needle-in-the-store"]);
    }
}
