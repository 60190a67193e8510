//! Measures a large fleet of simulated hosts on real streams, and a fleet of ten times its size.

use std::time::{Duration, Instant};

use gpucloud_client::Client;
use gpucloud_integration::Machines;

use crate::fleet::{self, await_status, run_on_clients};
use crate::{peak_mib, report_target};

const VMS: usize = 5000;
const LARGER: usize = 10;
const IDLE: Duration = Duration::from_secs(30);
const MAX_MIB: f64 = 200.0;
const MAX_RETURN_S: f64 = 10.0;
const FIGURES: [&str; 4] =
    ["s to join and link", "s until all VMs run", "s until all hosts are back", "MiB at the peak"];

pub async fn run() -> bool {
    let (small, writes) = measure(1).await;
    let (large, more_writes) = measure(LARGER).await;
    let mut met = report_target(&format!("{:.0} MiB", small[3]), "under 200", small[3] < MAX_MIB);
    met &=
        report_target(&format!("{} log entries while idle", writes + more_writes), "none", writes + more_writes == 0);
    met &= report_target(&format!("hosts back in {:.1} s", small[2]), "within 10", small[2] <= MAX_RETURN_S);
    for ((name, small), large) in FIGURES.into_iter().zip(small).zip(large) {
        let growth = large / small;
        met &= report_target(&format!("{name}: {growth:.1} times as many"), "at most 10", growth <= LARGER as f64);
    }
    met
}

/// Returns the [`FIGURES`], and the number of log entries that were written while the fleet was idle.
async fn measure(copies: usize) -> ([f64; 4], u64) {
    let cloud = Machines::on_loopback().with_controllers("");
    let rows = fleet::rows(copies);
    let vms = VMS * copies;
    let hosts = rows.lines().count() as u32;
    let start = Instant::now();
    let mut cloud = cloud.with_simulated_hosts(&rows);
    let linked = start.elapsed();

    let leader = cloud.leader();
    let clients = fleet::clients(&cloud, &leader).await;
    let start = Instant::now();
    run_on_clients(&clients, vms, async |client: &Client, _| drop(fleet::create(client).await)).await;
    let before = await_status(&clients[0], |status| status.running_vms as usize == vms).await;
    let filled = start.elapsed();
    tokio::time::sleep(IDLE).await;
    let idle_writes = await_status(&clients[0], |_| true).await.log_position - before.log_position;

    let mut peak = peak_mib(cloud.pid(&leader));
    let survivors = Machines::other_controllers(&leader);
    let survivor = cloud.client_at(survivors[0]);
    let start = Instant::now();
    cloud.kill(&leader);
    let after = await_status(&survivor, |status| status.ready_hosts == hosts).await;
    let returned = start.elapsed();
    assert_eq!(after.running_vms as usize, vms);
    peak = survivors.into_iter().map(|name| peak_mib(cloud.pid(name))).fold(peak, f64::max);

    let figures = [linked.as_secs_f64(), filled.as_secs_f64(), returned.as_secs_f64(), peak];
    println!("{hosts} simulated hosts and {vms} VMs on three controllers");
    for (figure, name) in figures.iter().zip(FIGURES) {
        println!("  {figure:>7.2} {name}");
    }
    println!("  {:>7} log entries for the failover", after.log_position - before.log_position - idle_writes);
    (figures, idle_writes)
}
