//! One fault at a time, each mended after a while.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpucloud_integration::{Cluster, eventually};
use rustix::process::{Pid, Signal, kill_process};

use crate::{DAEMONS, REAL_HOSTS, SPARED};

pub fn lead_from(cloud: &Cluster, name: &str) {
    eventually(&format!("{name} leads"), || {
        cloud.leader() == name || cloud.ctl(&format!("controller step-down --to {name}")).succeeded()
    });
}

/// At most longer than a host takes to count as unreachable.
fn wait_a_while() {
    sleep(Duration::from_secs(if fastrand::u8(..4) == 0 { 25 } else { fastrand::u64(1..8) }));
}

fn kill_for_a_while(cloud: &mut Cluster, names: &[&str]) {
    names.iter().for_each(|name| cloud.kill(name));
    wait_a_while();
    let role = |name| if Cluster::CONTROLLERS.contains(name) { "controller" } else { "host" };
    names.iter().for_each(|name| cloud.spawn(name, role(name)));
    names.iter().for_each(|name| cloud.await_log(name, "INFO ready"));
}

fn cut_for_a_while(cloud: &Cluster, name: &str) {
    cloud.drop_incoming(name, "iifname eth0");
    wait_a_while();
    cloud.heal(name);
}

/// Returns how often it made each.
pub fn strike_until(cloud: &mut Cluster, end: Instant) -> BTreeMap<&'static str, u32> {
    type Fault = fn(&mut Cluster);
    let faults: [(&str, Fault); 8] = [
        ("leader killed", |cloud| {
            let name = fastrand::choice(["c2", "c3"]).unwrap();
            lead_from(cloud, name);
            kill_for_a_while(cloud, &[name]);
        }),
        ("quorum killed", |cloud| kill_for_a_while(cloud, &["c2", "c3"])),
        ("host daemon killed", |cloud| kill_for_a_while(cloud, &[fastrand::choice(["rented", "h2"]).unwrap()])),
        ("host's power cut", |cloud| {
            cloud.cut_power("h2");
            kill_for_a_while(cloud, &["h2"]);
        }),
        ("VM's process killed", |cloud| {
            let victim = fastrand::choice(REAL_HOSTS.map(|name| cloud.vmms_of(name)).concat());
            victim.and_then(Pid::from_raw).map(|pid| kill_process(pid, Signal::KILL));
        }),
        ("leader cut off", |cloud| cut_for_a_while(cloud, &cloud.leader())),
        ("any machine cut off", |cloud| cut_for_a_while(cloud, fastrand::choice(DAEMONS).unwrap())),
        ("daemon frozen", |cloud| {
            let name = fastrand::choice(SPARED).unwrap();
            cloud.signal(name, Signal::STOP);
            wait_a_while();
            cloud.signal(name, Signal::CONT);
        }),
    ];
    let mut struck = BTreeMap::new();
    for (name, fault) in faults.into_iter().cycle().take_while(|_| Instant::now() < end) {
        fault(cloud);
        *struck.entry(name).or_default() += 1;
        cloud.await_voters();
        // So that the controller whose memory is measured leads for most of the time.
        lead_from(cloud, SPARED[0]);
        sleep(Duration::from_secs(fastrand::u64(5..25)));
    }
    struck
}
