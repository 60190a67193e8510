//! Measures the time from killing the leader to the next acknowledged write, beside etcd. Also checks planned
//! step-downs under load, and how soon a call fails without a quorum.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use gpucloud_api::v1::controller_service_client::ControllerServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateVmRequest, StepDownRequest};
use gpucloud_client::{Channel, Client, call};
use gpucloud_integration::Machines;
use tokio::time::sleep;
use tonic::Status;

use crate::etcd::{self, Etcd};
use crate::writes::VALUE_BYTES;
use crate::{percentile, report_target, timed};

const ROUNDS: usize = 20;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);
/// This pause after a restart lets the member become like the others.
const REST: Duration = Duration::from_secs(1);

/// Creates a VM without any retry.
async fn create(client: &Client, channel: Channel) -> Result<(), Status> {
    VmServiceClient::new(channel).create_vm(client.request(CreateVmRequest::default())).await.map(drop)
}

/// Returns the time from `start` to the first acknowledged write. A new write is sent at every interval, since etcd
/// holds a write for seconds if it went to the dead leader.
async fn time_first_acknowledgement<F: Future<Output = Result<(), Status>>>(
    start: Instant,
    write: impl Fn() -> F,
) -> Duration {
    let mut writes = FuturesUnordered::new();
    let mut interval = tokio::time::interval(PROBE_INTERVAL);
    loop {
        tokio::select! {
            _ = interval.tick() => writes.push(write()),
            Some(outcome) = writes.next() => if outcome.is_ok() { return start.elapsed() },
        }
    }
}

pub async fn run() -> bool {
    let hosts: String = (0..100).map(|n| format!("h{n},t4,0,1024,4194304\n")).collect();
    let mut cloud = Machines::on_loopback().with_controllers("").with_simulated_hosts(&hosts);
    let mut etcd = Etcd::start(&cloud);
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for _ in 0..ROUNDS {
        let leader = cloud.leader();
        let client = cloud.client_at(Machines::other_controllers(&leader)[0]);
        let channel = client.channel().await.unwrap();
        let start = Instant::now();
        cloud.kill(&leader);
        ours.push(time_first_acknowledgement(start, || create(&client, channel.clone())).await);
        cloud.start(&leader, "controller");
        cloud.await_voters();

        let (leader, _) = etcd.leader().await;
        let channel = etcd.connect((leader + 1) % 3).await.unwrap();
        let start = Instant::now();
        etcd.kill(leader);
        theirs.push(time_first_acknowledgement(start, || etcd::put(channel.clone(), VALUE_BYTES)).await);
        etcd.restart(&cloud, leader);
        etcd.leader().await;
        sleep(REST).await;
    }
    println!("From `kill -9` of the leader to the next acknowledged write, {ROUNDS} times each");
    for (name, times) in [("gpucloud", &ours), ("etcd", &theirs)] {
        let least = times.iter().min().unwrap();
        let most = times.iter().max().unwrap();
        println!("  {name:<8} median {:.2?} ({least:.2?} to {most:.2?})", percentile(times, 50));
    }
    let ratio = percentile(&ours, 50).div_duration_f64(percentile(&theirs, 50));
    report_target(&format!("{ratio:.2} of etcd's"), "at most 1", ratio <= 1.0)
        & measure_step_downs(&cloud).await
        & measure_lost_quorum(&mut cloud)
}

fn measure_lost_quorum(cloud: &mut Machines) -> bool {
    for name in Machines::other_controllers(&cloud.leader()) {
        cloud.kill(name);
    }
    let took = timed(|| cloud.ctl("vm create").fails(7, "quorum"));
    println!("With two of three controllers killed");
    report_target(&format!("gcloudctl exits 7 after {took:.1?}"), "within 10 s", took < Duration::from_secs(10))
}

async fn measure_step_downs(cloud: &Machines) -> bool {
    let is_over = Cell::new(false);
    let operator = cloud.client();
    let load = async |controller| {
        let client = cloud.client_at(controller);
        let mut calls = Vec::new();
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
    let (calls, ()) = tokio::join!(futures_util::future::join_all(Machines::CONTROLLERS.map(load)), hand_over);
    let calls: Vec<_> = calls.into_iter().flatten().collect();
    let failed =
        calls.iter().filter_map(|(outcome, _)| outcome.as_ref().err()).inspect(|why| println!("  {why}")).count();
    let slowest = calls.iter().map(|(_, took)| *took).max().unwrap();
    println!("{ROUNDS} step-downs, with a client that never retries at each controller");
    report_target(
        &format!("{failed} of {} creates failed, and the slowest took {slowest:.0?}", calls.len()),
        "none",
        failed == 0,
    )
}
