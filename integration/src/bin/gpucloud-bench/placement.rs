//! From request to committed placement, beside Kubernetes. Each side has one copy of its store, TLS and fsync.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use gpucloud_api::v1::CreateVmRequest;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_client::{Client, call};
use gpucloud_integration::{Cluster, Sandbox};
use tonic::Code;

use crate::fleet::{self, CLIENTS, share_out};
use crate::kubernetes::{self, Kubernetes};
use crate::trace::{self, Machine, Wish};
use crate::{peak_mib, verdict};

/// For kube-scheduler to start, and to learn of the nodes.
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
    let (machines, wishes) = (trace::machines("hosts"), trace::wishes("fill-multigpu50"));
    println!("{} requests on {} hosts, from {CLIENTS} clients", wishes.len(), machines.len());
    let show = |name: &str, it: Figures| {
        let (rate, percent) = (wishes.len() as f64 / it.took.as_secs_f64(), trace::percent_of(&machines, it.gpus));
        println!("  {name:<30} {rate:>6.0} a second, {:>4.0} MiB, {percent:.1}% of the GPUs allocated", it.mib);
        (rate, it.mib)
    };
    let (rate, mib) = show("gpucloud", ours(&machines, &wishes).await);
    let default = show("kube-scheduler", theirs(&machines, &wishes, None).await);
    let packing = show("kube-scheduler, MostAllocated", theirs(&machines, &wishes, Some("MostAllocated")).await);
    let (rate, mib) = (rate / default.0.max(packing.0), mib / default.1.min(packing.1));
    verdict(&format!("rate: {rate:.1} times the faster one's"), "at least 10", rate >= 10.0)
        & verdict(&format!("memory: {mib:.2} of the smaller one's"), "under 0.25", mib < 0.25)
}

/// The hosts' memory is left out, as the peer has no kubelets.
async fn ours(machines: &[Machine], wishes: &[Wish]) -> Figures {
    let row =
        |Machine { name, model, size: [gpus, vcpus, mib] }: &Machine| format!("{name},{model},{gpus},{vcpus},{mib}\n");
    let mut cluster = Cluster::on_loopback();
    let listen = cluster.endpoint("c1");
    cluster.start("c1", &format!("controller --name c1 --listen {listen}"));
    let cluster = cluster.with_simulated_hosts(&machines.iter().map(row).collect::<String>());
    let (clients, gpus, start) = (fleet::clients(&cluster, "c1").await, Cell::new(0), Instant::now());
    let create = async |client: &Client, number: usize| {
        let [gpu_count, vcpus, memory_mib] = wishes[number].size.map(Some);
        let (name, gpu) = (wishes[number].name.clone(), "any".into());
        let request = CreateVmRequest { name, gpu, gpu_count, vcpus, memory_mib, ..Default::default() };
        match call!(client, VmServiceClient.create_vm, request.clone()).await {
            Ok(vm) => gpus.set(gpus.get() + vm.gpus.len() as u64),
            Err(refusal) => assert!(
                refusal.code() == Code::ResourceExhausted && refusal.message().contains("no capacity"),
                "{refusal}"
            ),
        }
    };
    share_out(&clients, wishes.len(), create).await;
    let took = start.elapsed();
    fleet::await_status(&clients[0], |status| status.running_vms == status.vms).await;
    Figures { took, gpus: gpus.get(), mib: peak_mib(cluster.pid("c1")) }
}

async fn theirs(machines: &[Machine], wishes: &[Wish], scoring: Option<&str>) -> Figures {
    let sandbox = Sandbox::enter();
    let cluster = Kubernetes::start(&sandbox, scoring).await;
    let (clients, watcher) = (join_all((0..CLIENTS).map(|_| cluster.connect())).await, cluster.connect().await);
    share_out(&clients, machines.len(), async |it, number| kubernetes::add_node(it, &machines[number]).await).await;
    tokio::time::sleep(SETTLING).await;
    let start = Instant::now();
    let creates = share_out(&clients, wishes.len(), async |it, number| kubernetes::add_pod(it, &wishes[number]).await);
    let (gpus, _) = join(kubernetes::await_verdicts(&watcher, wishes.len()), creates).await;
    Figures { took: start.elapsed(), gpus, mib: cluster.programs.iter().map(|it| peak_mib(it.0.id())).sum() }
}
