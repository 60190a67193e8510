//! Helpers that make a fleet of simulated hosts, and put load on its controllers.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use gpucloud_api::v1::cloud_service_client::CloudServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call, list};
use gpucloud_integration::Machines;
use tokio::time::sleep;

pub const CLIENTS: usize = 64;
/// This environment variable has the path of a CSV file of hosts, as for `--simulate`.
const HOSTS_VARIABLE: &str = "GPUCLOUD_BENCH_HOSTS";

/// Returns the fleet's CSV rows, `copies` times over.
pub fn rows(copies: usize) -> String {
    let one = match std::env::var(HOSTS_VARIABLE).ok().filter(|path| !path.is_empty()) {
        Some(path) => std::fs::read_to_string(&path).expect(HOSTS_VARIABLE).lines().skip(1).map(String::from).collect(),
        None => (0..1213).map(|n| format!("h{n},{},96,393216", ["t4,2", "a100,8"][n % 2])).collect::<Vec<_>>(),
    };
    (0..copies).flat_map(|copy| one.iter().map(move |row| format!("c{copy}-{row}\n"))).collect()
}

/// Returns [`CLIENTS`] clients, each with an open connection of its own to `controller`.
pub async fn clients(cloud: &Machines, controller: &str) -> Vec<Client> {
    let clients: Vec<_> = (0..CLIENTS).map(|_| cloud.client_at(controller)).collect();
    for opened in join_all(clients.iter().map(Client::channel)).await {
        opened.unwrap();
    }
    clients
}

/// Sends the request that `gcloudctl vm create --gpu any --no-wait` sends.
pub async fn create(client: &Client) -> Vm {
    call!(client, VmServiceClient.create_vm, CreateVmRequest { gpu: "any".into(), ..Default::default() }).await.unwrap()
}

/// Calls `work` `count` times. Each client takes the next call as soon as it is free. Returns the time of each call.
pub async fn run_on_clients<C>(clients: &[C], count: usize, work: impl AsyncFn(&C, usize)) -> Vec<Duration> {
    let next = Cell::new(0);
    let worker = async |client| {
        let mut times = Vec::new();
        loop {
            let number = next.replace(next.get() + 1);
            if number >= count {
                break;
            }
            let start = Instant::now();
            work(client, number).await;
            times.push(start.elapsed());
        }
        times
    };
    join_all(clients.iter().map(worker)).await.concat()
}

/// Polls the cloud's status until `is_wanted` accepts it. A status costs time for each host, so a larger fleet is
/// polled less often: every 100 ms for 1,213 hosts.
pub async fn await_status(client: &Client, is_wanted: impl Fn(&CloudStatus) -> bool) -> CloudStatus {
    loop {
        match call!(client, CloudServiceClient.get_status, GetStatusRequest {}).await {
            Ok(status) if is_wanted(&status) => return status,
            Ok(status) => sleep(Duration::from_millis(status.hosts.into()) / 12).await,
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Waits until `count` VMs run, deletes all VMs, and waits until they are gone.
pub async fn delete_all(clients: &[Client], count: usize) {
    await_status(&clients[0], |status| status.running_vms as usize == count).await;
    let vms = list!(clients[0], VmServiceClient.list_vms, ListVmsRequest, vms).await.unwrap();
    let delete = async |client: &Client, number: usize| {
        call!(client, VmServiceClient.delete_vm, DeleteVmRequest { vm: vms[number].id.clone() }).await.unwrap();
    };
    run_on_clients(clients, vms.len(), delete).await;
    await_status(&clients[0], |status| status.vms == 0).await;
}
