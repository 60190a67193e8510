//! The soak test's faults. They come one at a time, and each is repaired after a while.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpucloud_integration::{Machines, eventually};
use rustix::process::{Pid, Signal, kill_process};

use crate::{DAEMONS, REAL_HOSTS, SPARED};

pub fn make_leader(cloud: &Machines, name: &str) {
    eventually(&format!("{name} leads"), || {
        cloud.leader() == name || cloud.ctl(&format!("controller step-down --to {name}")).succeeded()
    });
}

/// Sleeps for a random time. The longest sleep is longer than a host takes to count as unreachable.
fn wait_a_while() {
    sleep(Duration::from_secs(if fastrand::u8(..4) == 0 { 25 } else { fastrand::u64(1..8) }));
}

fn kill_for_a_while(cloud: &mut Machines, names: &[&str]) {
    for name in names {
        cloud.kill(name);
    }
    wait_a_while();
    let role = |name| if Machines::CONTROLLERS.contains(name) { "controller" } else { "host" };
    for name in names {
        cloud.spawn(name, role(name));
    }
    for name in names {
        cloud.await_log(name, "INFO ready");
    }
}

fn cut_for_a_while(cloud: &Machines, name: &str) {
    cloud.drop_incoming(name, "iifname eth0");
    wait_a_while();
    cloud.heal(name);
}

/// Causes each kind of fault in turn until `end`. Returns how often each kind was caused.
pub fn inject_faults_until(cloud: &mut Machines, end: Instant) -> BTreeMap<&'static str, u32> {
    type Fault = fn(&mut Machines);
    let faults: [(&str, Fault); 8] = [
        ("leader killed", |cloud| {
            let name = fastrand::choice(["c2", "c3"]).unwrap();
            make_leader(cloud, name);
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
            if let Some(pid) = victim.and_then(Pid::from_raw) {
                kill_process(pid, Signal::KILL).ok();
            }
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
    let mut fault_counts = BTreeMap::new();
    for (name, fault) in faults.into_iter().cycle().take_while(|_| Instant::now() < end) {
        fault(cloud);
        *fault_counts.entry(name).or_default() += 1;
        cloud.await_voters();
        // The controller whose memory is measured should lead for most of the time.
        make_leader(cloud, SPARED[0]);
        sleep(Duration::from_secs(fastrand::u64(5..25)));
    }
    fault_counts
}
