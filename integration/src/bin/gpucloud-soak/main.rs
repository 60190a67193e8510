//! The soak test. Tenants use a cloud while its processes are killed and its links are cut. Then everything is deleted,
//! and nothing may be left.
//!
//! The program's argument is the number of minutes.

mod books;
mod faults;
mod footprint;
mod tenants;

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use footprint::Footprint;
use gpucloud_integration::{Machines, built_image, eventually};
use tenants::Tenant;

const FLEETS: [&str; 2] = ["own", "rented"];
const REAL_HOSTS: [&str; 2] = ["h1", "h2"];
const DAEMONS: [&str; 7] = ["c1", "c2", "c3", "own", "rented", "h1", "h2"];
/// These daemons are frozen and cut off but never killed, since a restart would hide a leak.
const SPARED: [&str; 3] = ["c1", "own", "h1"];
const HOSTS_IN_A_FLEET: usize = 4;
/// A spared daemon's memory may grow by this factor from the middle third of the run to the last third.
const MAX_GROWTH: f64 = 1.1;

fn set_up() -> Machines {
    built_image("base");
    let mut cloud = Machines::on_a_lan().with_controllers("--spot-notice 3s --allow-test-offers --platform-fee 10%");
    cloud.ctl("tenant create provider").ok();
    cloud.ctl("--tenant provider pool create night --public").ok();
    for (fleet, pool) in FLEETS.into_iter().zip(["", "--tenant provider --pool night"]) {
        let rows: String = (0..HOSTS_IN_A_FLEET).map(|n| format!("{fleet}-{n},a6000,8,64,524288\n")).collect();
        cloud.write("hosts.csv", format!("name,gpu_model,gpus,vcpus,memory_mib\n{rows}"));
        let token = cloud.ctl(&format!("join-token create --role host {pool}")).ok();
        cloud.start(fleet, &format!("host --simulate hosts.csv --join {token}"));
    }
    cloud
        .ctl("--tenant provider offer create --pool night --gpu a6000 --price 3.70 --spot-floor 1.30 --disk-price 9")
        .ok();
    for name in REAL_HOSTS {
        let flags = format!("--name {name} --emulate-gpus t4x2 --accel tcg --overlay vxlan --no-egress");
        cloud.start(name, &format!("host {flags} --join {}", cloud.join_token("host")));
    }
    cloud
}

/// Brings the cloud to rest, with everything deleted and with the same leader each time.
fn settle(cloud: &Machines, tenants: &[Tenant]) {
    cloud.await_voters();
    faults::make_leader(cloud, SPARED[0]);
    let hosts = FLEETS.len() * HOSTS_IN_A_FLEET + REAL_HOSTS.len();
    eventually("all hosts are ready", || cloud.json("status")["ready_hosts"] == hosts);
    for tenant in tenants {
        tenant.delete_all();
    }
}

fn report_check(finding: &str, holds: bool) -> bool {
    println!("{} {finding}", if holds { "ok    " } else { "FAILED" });
    holds
}

fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

fn main() -> ExitCode {
    let minutes: u64 = std::env::args().nth(1).and_then(|text| text.parse().ok()).expect("give the number of minutes");
    // As a subreaper, the test still finds a process whose parent has died.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
    let mut cloud = set_up();
    let mut tenants = Vec::from_iter(["ann", "bob", "cy", "di", "real"].map(|name| Tenant::new(&cloud, name)));
    println!("Filling the bounded caches, and using each real host once");
    books::fill_caches(&cloud);
    tenants.last().unwrap().use_each_real_host();
    settle(&cloud, &tenants);
    let before = Footprint::at_rest(&cloud);

    let end = Instant::now() + Duration::from_secs(minutes * 60);
    let pids = SPARED.map(|name| cloud.pid(name));
    let mut memory = Vec::new();
    let fault_counts = thread::scope(|scope| {
        for tenant in &mut tenants {
            scope.spawn(|| tenant.work_until(end));
        }
        scope.spawn(|| {
            while Instant::now() < end {
                memory.push(pids.map(footprint::memory_mib));
                thread::sleep(Duration::from_secs(2));
            }
        });
        faults::inject_faults_until(&mut cloud, end)
    });
    println!("Faults: {fault_counts:?}");
    for tenant in &tenants {
        println!("{}: {:?}", tenant.name, tenant.tally);
    }

    cloud.await_voters();
    let mut holds = true;
    for tenant in &tenants {
        holds &= tenant.check_acknowledged_vms();
    }
    settle(&cloud, &tenants);
    let free = cloud.free_gpus();
    let all = cloud.list("gpu").len();
    holds &= report_check(&format!("{free} of {all} GPUs are free"), free == all);
    holds &= before.check_for_leaks(&Footprint::at_rest(&cloud));
    for (position, name) in SPARED.into_iter().enumerate() {
        let samples = Vec::from_iter(memory.iter().map(|all| all[position]));
        let thirds = Vec::from_iter(samples.chunks_exact(samples.len() / 3).map(median));
        let growth = thirds[2] / thirds[1];
        holds &= report_check(
            &format!("{name} took {thirds:.1?} MiB in each third, at last {growth:.3} times"),
            growth <= MAX_GROWTH,
        );
    }
    holds &= books::check_ledger(&cloud, &tenants);
    if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
