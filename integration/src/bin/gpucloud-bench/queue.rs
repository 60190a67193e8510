//! Measures a create that fits, with a long queue for other GPUs and with no queue.

use std::time::{Duration, Instant};

use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateVmRequest, DeleteVmRequest, Vm};
use gpucloud_client::{Client, call};
use gpucloud_integration::Machines;

use crate::fleet::{self, run_on_clients};
use crate::{percentile, report_target};

const QUEUED: usize = 10_000;
const SCARCE_HOSTS: usize = 50;
const CREATES: usize = 1000;
const ROUNDS: usize = 3;
/// Two measurements without a queue differ by up to this much.
pub const NOISE: f64 = 1.2;

async fn create(client: &Client, gpu: &str, vcpus: usize, queue: bool) -> Vm {
    let request = CreateVmRequest { gpu: gpu.into(), vcpus: Some(vcpus as u32), queue, ..Default::default() };
    call!(client, VmServiceClient.create_vm, request.clone()).await.unwrap()
}

async fn delete(client: &Client, vm: &Vm) {
    call!(client, VmServiceClient.delete_vm, DeleteVmRequest { vm: vm.id.clone() }).await.unwrap();
}

/// Times creates that fit. Each VM is deleted again, and the room that comes free makes the controller look at its
/// queue.
pub async fn time_unrelated_creates(client: &Client) -> Vec<Duration> {
    let mut times = Vec::new();
    for _ in 0..CREATES {
        let start = Instant::now();
        let vm = create(client, "t4", 4, false).await;
        times.push(start.elapsed());
        delete(client, &vm).await;
    }
    times
}

pub async fn run() -> bool {
    let scarce: String = (0..SCARCE_HOSTS).map(|number| format!("scarce{number},h100,8,128,1048576\n")).collect();
    let cloud = Machines::on_loopback().with_controllers("").with_simulated_hosts(&(fleet::rows(1) + &scarce));
    let clients = fleet::clients(&cloud, &cloud.leader()).await;
    run_on_clients(&clients, SCARCE_HOSTS, async |client, _| drop(create(client, "h100x8", 64, false).await)).await;

    let mut without = Vec::new();
    let mut with = Vec::new();
    for _ in 0..ROUNDS {
        without.extend(time_unrelated_creates(&clients[0]).await);
        let waiting = std::cell::RefCell::new(Vec::new());
        let enqueue = async |client: &Client, number: usize| {
            let vm = create(client, &format!("h100x{}", 1 << (number % 4)), 1 + number / 4 % 100, true).await;
            assert_eq!(vm.state(), State::Queued);
            waiting.borrow_mut().push(vm);
        };
        run_on_clients(&clients, QUEUED, enqueue).await;
        with.extend(time_unrelated_creates(&clients[0]).await);
        let waiting = waiting.into_inner();
        run_on_clients(&clients, QUEUED, async |client, number| delete(client, &waiting[number]).await).await;
    }
    println!("A create that fits, on three controllers");
    for (count, times) in [(0, &without), (QUEUED, &with)] {
        let [median, slow, mean] =
            [percentile(times, 50), percentile(times, 99), times.iter().sum::<Duration>() / times.len() as u32];
        println!("  {count:>5} in the queue: median {median:>8.2?}, mean {mean:>8.2?}, p99 {slow:>8.2?}");
    }
    let ratio = percentile(&with, 50).div_duration_f64(percentile(&without, 50));
    report_target(&format!("median: {ratio:.2} times as long"), &format!("at most {NOISE}"), ratio <= NOISE)
}
