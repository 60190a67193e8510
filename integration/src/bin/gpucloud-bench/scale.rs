//! A large fleet on real streams, and one of ten times its size.

use std::time::{Duration, Instant};

use gpucloud_client::Client;
use gpucloud_integration::Cluster;

use crate::fleet::{self, await_status, share_out};
use crate::{peak_mib, verdict};

const VMS: usize = 5000;
const LARGER: usize = 10;
const IDLE: Duration = Duration::from_secs(30);
const MAX_MIB: f64 = 200.0;
const MAX_RETURN_S: f64 = 10.0;
const FIGURES: [&str; 4] =
    ["s to join and link", "s until all VMs run", "s until all hosts are back", "MiB at the peak"];

pub async fn run() -> bool {
    let ((small, writes), (large, more_writes)) = (measure(1).await, measure(LARGER).await);
    let mut met = verdict(&format!("{:.0} MiB", small[3]), "under 200", small[3] < MAX_MIB);
    met &= verdict(&format!("{} log entries while idle", writes + more_writes), "none", writes + more_writes == 0);
    met &= verdict(&format!("hosts back in {:.1} s", small[2]), "within 10", small[2] <= MAX_RETURN_S);
    for ((name, small), large) in FIGURES.into_iter().zip(small).zip(large) {
        let growth = large / small;
        met &= verdict(&format!("{name}: {growth:.1} times as many"), "at most 10", growth <= LARGER as f64);
    }
    met
}

/// The [`FIGURES`], and what an idle fleet wrote to the log.
async fn measure(copies: usize) -> ([f64; 4], u64) {
    let (cluster, rows, vms) = (Cluster::on_loopback().with_controllers(""), fleet::rows(copies), VMS * copies);
    let (hosts, start) = (rows.lines().count() as u32, Instant::now());
    let mut cluster = cluster.with_simulated_hosts(&rows);
    let linked = start.elapsed();

    let leader = cluster.leader();
    let (clients, start) = (fleet::clients(&cluster, &leader).await, Instant::now());
    share_out(&clients, vms, async |client: &Client, _| drop(fleet::create(client).await)).await;
    let before = await_status(&clients[0], |status| status.running_vms as usize == vms).await;
    let filled = start.elapsed();
    tokio::time::sleep(IDLE).await;
    let idle_writes = await_status(&clients[0], |_| true).await.log_position - before.log_position;

    let (mut peak, survivors) = (peak_mib(cluster.pid(&leader)), Cluster::all_but(&leader));
    let (survivor, start) = (cluster.client_at(survivors[0]), Instant::now());
    cluster.kill(&leader);
    let after = await_status(&survivor, |status| status.ready_hosts == hosts).await;
    let returned = start.elapsed();
    assert_eq!(after.running_vms as usize, vms);
    peak = survivors.into_iter().map(|name| peak_mib(cluster.pid(name))).fold(peak, f64::max);

    let figures = [linked.as_secs_f64(), filled.as_secs_f64(), returned.as_secs_f64(), peak];
    println!("{hosts} simulated hosts and {vms} VMs on three controllers");
    figures.iter().zip(FIGURES).for_each(|(figure, name)| println!("  {figure:>7.2} {name}"));
    println!("  {:>7} log entries for the failover", after.log_position - before.log_position - idle_writes);
    (figures, idle_writes)
}
