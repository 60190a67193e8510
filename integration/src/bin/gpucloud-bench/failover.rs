//! From killing the leader to the next acknowledged write, beside etcd; and planned step-downs under load.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use gpucloud_api::v1::controller_service_client::ControllerServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateVmRequest, StepDownRequest};
use gpucloud_client::{Channel, Client, call};
use gpucloud_integration::Cluster;
use tokio::time::sleep;
use tonic::Status;

use crate::etcd::{self, Etcd};
use crate::writes::VALUE_BYTES;
use crate::{percentile, timed, verdict};

const ROUNDS: usize = 20;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);
/// After a restart, for the member to be one like the others.
const REST: Duration = Duration::from_secs(1);

/// Without any retry.
async fn create(client: &Client, channel: Channel) -> Result<(), Status> {
    VmServiceClient::new(channel).create_vm(client.request(CreateVmRequest::default())).await.map(drop)
}

/// Sends a new write at every interval, since etcd holds one that went to the dead leader for seconds.
async fn first_acknowledgement<F: Future<Output = Result<(), Status>>>(
    start: Instant,
    write: impl Fn() -> F,
) -> Duration {
    let (mut writes, mut interval) = (FuturesUnordered::new(), tokio::time::interval(PROBE_INTERVAL));
    loop {
        tokio::select! {
            _ = interval.tick() => writes.push(write()),
            Some(outcome) = writes.next() => if outcome.is_ok() { return start.elapsed() },
        }
    }
}

pub async fn run() -> bool {
    let hosts: String = (0..100).map(|n| format!("h{n},t4,0,1024,4194304\n")).collect();
    let mut cluster = Cluster::on_loopback().with_controllers("").with_simulated_hosts(&hosts);
    let mut etcd = Etcd::start(&cluster);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let leader = cluster.leader();
        let client = cluster.client_at(Cluster::all_but(&leader)[0]);
        let (channel, start) = (client.channel().await.unwrap(), Instant::now());
        cluster.kill(&leader);
        ours.push(first_acknowledgement(start, || create(&client, channel.clone())).await);
        cluster.start(&leader, "controller");
        cluster.await_voters();

        let (leader, _) = etcd.leader().await;
        let (channel, start) = (etcd.connect((leader + 1) % 3).await.unwrap(), Instant::now());
        etcd.kill(leader);
        theirs.push(first_acknowledgement(start, || etcd::put(channel.clone(), VALUE_BYTES)).await);
        etcd.restart(&cluster, leader);
        etcd.leader().await;
        sleep(REST).await;
    }
    println!("From `kill -9` of the leader to the next acknowledged write, {ROUNDS} times each");
    for (name, times) in [("gpucloud", &ours), ("etcd", &theirs)] {
        let (least, most) = (times.iter().min().unwrap(), times.iter().max().unwrap());
        println!("  {name:<8} median {:.2?} ({least:.2?} to {most:.2?})", percentile(times, 50));
    }
    let ratio = percentile(&ours, 50).div_duration_f64(percentile(&theirs, 50));
    verdict(&format!("{ratio:.2} of etcd's"), "at most 1", ratio <= 1.0)
        & step_downs(&cluster).await
        & no_quorum(&mut cluster)
}

fn no_quorum(cluster: &mut Cluster) -> bool {
    Cluster::all_but(&cluster.leader()).into_iter().for_each(|name| cluster.kill(name));
    let took = timed(|| cluster.ctl("vm create").fails(7, "quorum"));
    println!("With two of three controllers killed");
    verdict(&format!("gcloudctl exits 7 after {took:.1?}"), "within 10 s", took < Duration::from_secs(10))
}

async fn step_downs(cluster: &Cluster) -> bool {
    let (is_over, operator) = (Cell::new(false), cluster.client());
    let load = async |controller| {
        let (client, mut calls) = (cluster.client_at(controller), Vec::new());
        while !is_over.get() {
            let start = Instant::now();
            calls.push((create(&client, client.channel().await.unwrap()).await, start.elapsed()));
            sleep(Duration::from_millis(2)).await;
        }
        calls
    };
    let hand_over = async {
        for _ in 0..ROUNDS {
            sleep(Duration::from_millis(400)).await;
            call!(operator, ControllerServiceClient.step_down, StepDownRequest::default()).await.unwrap();
        }
        is_over.set(true);
    };
    let (calls, ()) = tokio::join!(futures_util::future::join_all(Cluster::CONTROLLERS.map(load)), hand_over);
    let calls: Vec<_> = calls.into_iter().flatten().collect();
    let failed =
        calls.iter().filter_map(|(outcome, _)| outcome.as_ref().err()).inspect(|why| println!("  {why}")).count();
    let slowest = calls.iter().map(|(_, took)| *took).max().unwrap();
    println!("{ROUNDS} step-downs, with a client that never retries at each controller");
    verdict(
        &format!("{failed} of {} creates failed, and the slowest took {slowest:.0?}", calls.len()),
        "none",
        failed == 0,
    )
}
