//! Tests that concurrent clients see a linearizable history while controllers are killed, frozen and cut off.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateVmRequest, GetVmRequest, UpdateVmRequest};
use gpucloud_client::{Client, call};
use gpucloud_integration::history::{Access, Operation, is_linearizable};
use gpucloud_integration::{Machines, eventually};
use rustix::process::Signal;
use tonic::Code;

/// The register is the memory size of a stopped VM.
const FIRST_VALUE: u32 = 1024;
const PACE: Duration = Duration::from_millis(15);

#[derive(Default)]
struct Shared {
    is_over: AtomicBool,
    values: AtomicU32,
    acknowledged_writes: AtomicU32,
}

impl Shared {
    fn new_value(&self) -> u32 {
        FIRST_VALUE + 1 + self.values.fetch_add(1, Relaxed)
    }

    /// Calls `step` until the test is over, and collects what it returns.
    fn repeat<T>(&self, step: impl AsyncFn() -> Option<T>) -> Vec<T> {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let mut all = Vec::new();
            while !self.is_over.load(Relaxed) {
                all.extend(step().await);
                tokio::time::sleep(PACE).await;
            }
            all
        })
    }

    /// Reads or writes the register once. A failed read is left out of the history.
    async fn access(&self, client: &Client, writes: bool) -> Option<Operation> {
        let vm = "register".to_owned();
        let called = Instant::now();
        if !writes {
            let read = call!(client, VmServiceClient.get_vm, GetVmRequest { vm, estimate_start: false }).await.ok()?;
            let access = Access::Read(read.memory_mib);
            return Some(Operation { access, called, returned: Some(Instant::now()) });
        }
        let value = self.new_value();
        let request = UpdateVmRequest { vm, memory_mib: Some(value), ..Default::default() };
        let outcome = call!(client, VmServiceClient.update_vm, request).await;
        // When two updates run at once, the cloud may abort either of them.
        let is_expected = |failure: &tonic::Status| matches!(failure.code(), Code::Unavailable | Code::Aborted);
        assert!(outcome.as_ref().err().is_none_or(is_expected), "{outcome:?}");
        self.acknowledged_writes.fetch_add(outcome.is_ok().into(), Relaxed);
        let returned = if outcome.is_ok() { Some(Instant::now()) } else { None };
        Some(Operation { access: Access::Write(value), called, returned })
    }

    /// Creates a VM, and returns the unique disk size that marks it. The VM has no name, so only the request id keeps a
    /// retry from making a second VM.
    async fn create(&self, client: &Client) -> Option<u64> {
        let mark = 4096 + self.new_value();
        let request = CreateVmRequest { disk_mib: Some(mark), vcpus: Some(1), ..Default::default() };
        call!(client, VmServiceClient.create_vm, request).await.ok().map(|_| mark.into())
    }

    fn await_progress(&self) {
        let before = self.acknowledged_writes.load(Relaxed);
        eventually("writes are acknowledged", || self.acknowledged_writes.load(Relaxed) > before + 20);
    }
}

fn inject_faults(cloud: &mut Machines, shared: &Shared) {
    for fault in ["kill", "freeze", "isolate", "deafen", "mute", "split", "kill all", "freeze", "isolate"] {
        let leader = cloud.leader();
        let others = Machines::other_controllers(&leader);
        println!("{fault}: {leader}");
        match fault {
            "kill" => cloud.kill(&leader),
            "kill all" => {
                for name in Machines::CONTROLLERS {
                    cloud.spawn(name, "controller");
                }
            }
            "freeze" => cloud.signal(&leader, Signal::STOP),
            "split" => cloud.drop_packets_from(others[0], &[&leader]),
            _ => {}
        }
        if matches!(fault, "isolate" | "deafen") {
            cloud.drop_packets_from(&leader, &others);
        }
        if matches!(fault, "isolate" | "mute") {
            for other in others {
                cloud.drop_packets_from(other, &[&leader]);
            }
        }
        // The old leader's clients go on asking the old leader, while the other controllers move on.
        sleep(Duration::from_secs(1));
        shared.await_progress();
        match fault {
            "kill" => cloud.spawn(&leader, "controller"),
            "freeze" => cloud.signal(&leader, Signal::CONT),
            _ => {
                for name in Machines::CONTROLLERS {
                    cloud.heal(name);
                }
            }
        }
        cloud.await_voters();
    }
}

#[test]
fn the_history_is_linearizable_and_no_create_acts_twice() {
    let hosts: String = (0..40).map(|n| format!("h{n},t4,0,255,1048576\n")).collect();
    let mut cloud = Machines::on_a_lan().with_controllers("").with_simulated_hosts(&hosts);
    cloud.ctl(&format!("vm create register --memory {FIRST_VALUE}M")).ok();
    cloud.ctl("vm stop register").ok();

    let shared = &Shared::default();
    let (history, created) = thread::scope(|scope| {
        let kinds = Machines::CONTROLLERS.into_iter().flat_map(|name| [(name, true), (name, false)]);
        let clients = kinds.map(|(name, writes)| (cloud.client_at(name), writes));
        let accessors: Vec<_> = clients
            .map(|(client, writes)| scope.spawn(move || shared.repeat(async || shared.access(&client, writes).await)))
            .collect();
        let creators = [cloud.client(), cloud.client_at("c2")]
            .map(|client| scope.spawn(move || shared.repeat(async || shared.create(&client).await)));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| inject_faults(&mut cloud, shared)));
        shared.is_over.store(true, Relaxed);
        outcome.unwrap();
        let history: Vec<_> = accessors.into_iter().flat_map(|thread| thread.join().unwrap()).collect();
        (history, creators.into_iter().flat_map(|thread| thread.join().unwrap()).collect::<BTreeSet<_>>())
    });

    let reads = history
        .iter()
        .filter(|operation| matches!(operation.access, Access::Read(value) if value != FIRST_VALUE))
        .count();
    let unknown = history.iter().filter(|operation| operation.returned.is_none()).count();
    println!("{} operations, {reads} reads, {unknown} writes without an answer, {} VMs", history.len(), created.len());
    assert!(reads > 100 && created.len() > 20);
    assert!(is_linearizable(FIRST_VALUE, &history));
    let mut marks = BTreeSet::new();
    for mark in cloud.list("vm").iter().filter(|vm| vm["name"] != "register").filter_map(|vm| vm["disk_mib"].as_u64()) {
        assert!(marks.insert(mark), "one create made two VMs");
    }
    assert!(marks.is_superset(&created), "an acknowledged VM is lost");
}
