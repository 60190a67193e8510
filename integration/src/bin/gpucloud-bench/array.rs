//! Measures one tenant's creates while another tenant has an array of 10,000 tasks.

use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call};
use gpucloud_integration::Machines;

use crate::fleet::{self, run_on_clients};
use crate::queue::{NOISE, time_unrelated_creates};
use crate::{percentile, report_target};

const TASKS: usize = 10_000;
const ARRAY_HOSTS: usize = 8;

/// A simulated host runs no command, so a task ends by being cancelled. It exists only once its turn is near.
async fn end_task(client: &Client, index: usize) {
    let request = CancelJobRequest { job: format!("sweep-{index}") };
    while call!(client, JobServiceClient.cancel_job, request.clone()).await.is_err() {
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
}

pub async fn run() -> bool {
    let own: String = (0..ARRAY_HOSTS).map(|number| format!("own{number},h100,8,128,1048576\n")).collect();
    let cloud = Machines::on_loopback().with_controllers("").with_simulated_hosts(&(fleet::rows(1) + &own));
    cloud.ctl("tenant create lab").ok();
    let clients = fleet::clients(&cloud, &cloud.leader()).await;
    let lab: Vec<_> = clients[1..9].iter().map(|client| client.clone().in_tenant(Some("lab")).unwrap()).collect();

    let before = time_unrelated_creates(&clients[0]).await;
    cloud.ctl(&format!("--tenant lab job run -d --name sweep --array 0-{} --gpu h100 -- train", TASKS - 1)).ok();
    let at_start = time_unrelated_creates(&clients[0]).await;
    // This leaves the array's hosts full, and its last tasks in the queue.
    run_on_clients(&lab, TASKS - 100, async |client, index| end_task(client, index).await).await;
    let near_end = time_unrelated_creates(&clients[0]).await;
    cloud.ctl("--tenant lab job delete sweep -y").ok();
    let after = time_unrelated_creates(&clients[0]).await;

    println!("Another tenant's create, on three controllers");
    let without = [before, after].concat();
    for (when, times) in [("without the array", &without), ("at its start", &at_start), ("near its end", &near_end)] {
        println!("  {when:<17}: median {:>8.2?}, p99 {:>8.2?}", percentile(times, 50), percentile(times, 99));
    }
    let ratio = percentile(&at_start, 50).max(percentile(&near_end, 50)).div_duration_f64(percentile(&without, 50));
    report_target(&format!("the worse median: {ratio:.2} times as long"), &format!("at most {NOISE}"), ratio <= NOISE)
}
