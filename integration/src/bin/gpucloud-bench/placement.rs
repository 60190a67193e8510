//! Measures the time from a request to a committed placement, beside Kubernetes. Each side has one copy of its store,
//! TLS and fsync.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use gpucloud_api::v1::CreateVmRequest;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_client::{Client, call};
use gpucloud_integration::{Machines, Sandbox};
use tonic::Code;

use crate::fleet::{self, CLIENTS, run_on_clients};
use crate::kubernetes::{self, Kubernetes};
use crate::trace::{self, TraceHost, TraceRequest};
use crate::{peak_mib, report_target};

/// This pause lets kube-scheduler start and learn of the nodes.
const SETTLING: Duration = Duration::from_secs(10);

struct Figures {
    took: Duration,
    gpus: u64,
    mib: f64,
}

pub async fn run() -> bool {
    if !trace::is_given("placement") {
        return false;
    }
    let hosts = trace::hosts("hosts");
    let requests = trace::requests("fill-multigpu50");
    println!("{} requests on {} hosts, from {CLIENTS} clients", requests.len(), hosts.len());
    let show = |name: &str, figures: Figures| {
        let rate = requests.len() as f64 / figures.took.as_secs_f64();
        let percent = trace::percent_of(&hosts, figures.gpus);
        println!("  {name:<30} {rate:>6.0} a second, {:>4.0} MiB, {percent:.1}% of the GPUs allocated", figures.mib);
        (rate, figures.mib)
    };
    let (rate, mib) = show("gpucloud", measure_gpucloud(&hosts, &requests).await);
    let default = show("kube-scheduler", measure_kubernetes(&hosts, &requests, None).await);
    let packing =
        show("kube-scheduler, MostAllocated", measure_kubernetes(&hosts, &requests, Some("MostAllocated")).await);
    let rate = rate / default.0.max(packing.0);
    let mib = mib / default.1.min(packing.1);
    report_target(&format!("rate: {rate:.1} times the faster one's"), "at least 10", rate >= 10.0)
        & report_target(&format!("memory: {mib:.2} of the smaller one's"), "under 0.25", mib < 0.25)
}

/// The memory of the hosts' daemon is left out, as the peer has no kubelets.
async fn measure_gpucloud(hosts: &[TraceHost], requests: &[TraceRequest]) -> Figures {
    let row = |TraceHost { name, model, size: [gpus, vcpus, mib] }: &TraceHost| {
        format!("{name},{model},{gpus},{vcpus},{mib}\n")
    };
    let mut cloud = Machines::on_loopback();
    let listen = cloud.endpoint("c1");
    cloud.start("c1", &format!("controller --name c1 --listen {listen}"));
    let cloud = cloud.with_simulated_hosts(&hosts.iter().map(row).collect::<String>());
    let clients = fleet::clients(&cloud, "c1").await;
    let gpus = Cell::new(0);
    let start = Instant::now();
    let create = async |client: &Client, number: usize| {
        let [gpu_count, vcpus, memory_mib] = requests[number].size.map(Some);
        let name = requests[number].name.clone();
        let gpu = "any".into();
        let request = CreateVmRequest { name, gpu, gpu_count, vcpus, memory_mib, ..Default::default() };
        match call!(client, VmServiceClient.create_vm, request.clone()).await {
            Ok(vm) => gpus.set(gpus.get() + vm.gpus.len() as u64),
            Err(refusal) => assert!(
                refusal.code() == Code::ResourceExhausted && refusal.message().contains("no capacity"),
                "{refusal}"
            ),
        }
    };
    run_on_clients(&clients, requests.len(), create).await;
    let took = start.elapsed();
    fleet::await_status(&clients[0], |status| status.running_vms == status.vms).await;
    Figures { took, gpus: gpus.get(), mib: peak_mib(cloud.pid("c1")) }
}

async fn measure_kubernetes(hosts: &[TraceHost], requests: &[TraceRequest], scoring: Option<&str>) -> Figures {
    let sandbox = Sandbox::enter();
    let peer = Kubernetes::start(&sandbox, scoring).await;
    let clients = join_all((0..CLIENTS).map(|_| peer.connect())).await;
    let watcher = peer.connect().await;
    run_on_clients(&clients, hosts.len(), async |channel, number| kubernetes::add_node(channel, &hosts[number]).await)
        .await;
    tokio::time::sleep(SETTLING).await;
    let start = Instant::now();
    let creates = run_on_clients(&clients, requests.len(), async |channel, number| {
        kubernetes::add_pod(channel, &requests[number]).await
    });
    let (gpus, _) = join(kubernetes::await_scheduling(&watcher, requests.len()), creates).await;
    Figures { took: start.elapsed(), gpus, mib: peer.programs.iter().map(|program| peak_mib(program.0.id())).sum() }
}
