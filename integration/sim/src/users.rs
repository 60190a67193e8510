//! What users and an operator do meanwhile, and what they were told.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpucloud_api::v1::controller_service_client::ControllerServiceClient;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call};
use tokio::time::sleep;
use tonic::Code;

use crate::chance;

/// Each create asks for a disk size of its own, by which the VMs that it made can be counted.
const FIRST_TAG_MIB: u32 = 4096;

#[derive(Default)]
pub struct Ledger {
    /// The VMs whose creation was acknowledged, by id.
    pub vms: BTreeMap<String, Promise>,
    /// The disk sizes of creates that were refused.
    pub refused: Vec<u32>,
    /// The jobs, volumes, clusters and rented VMs whose creation was acknowledged, by id.
    pub objects: BTreeMap<String, Promise>,
    /// The sum of the payments that have been sent, each counted once.
    pub paid_micros: i64,
    pub is_closing: bool,
    pub users: usize,
    creates: u32,
}

#[derive(Default)]
pub struct Promise {
    pub is_being_deleted: bool,
    pub is_deleted: bool,
    /// A revision that includes what has been acknowledged of it. The checks fill it in.
    pub as_of: Option<u64>,
}

pub fn pause(up_to_ms: usize) -> tokio::time::Sleep {
    sleep(Duration::from_millis(chance::below(up_to_ms) as u64))
}

/// It goes from one of `clients` to another, and so from one controller to another.
pub async fn user(clients: Vec<Client>, ledger: Arc<Mutex<Ledger>>) {
    while !ledger.lock().unwrap().is_closing {
        let client = chance::among(&clients).unwrap();
        let alive: Vec<_> = {
            let ledger = ledger.lock().unwrap();
            ledger.vms.iter().filter(|(_, promise)| !promise.is_being_deleted).map(|(id, _)| id.clone()).collect()
        };
        match (chance::below(8), chance::among(&alive).cloned()) {
            (0 | 1, Some(vm)) => delete(client, &ledger, vm).await,
            (2, Some(vm)) => drop(call!(client, VmServiceClient.stop_vm, StopVmRequest { vm, force: false }).await),
            (3, Some(vm)) => drop(
                call!(
                    client,
                    VmServiceClient.start_vm,
                    StartVmRequest { vm, queue: chance::one_in(2), ..Default::default() }
                )
                .await,
            ),
            _ => create(client, &ledger).await,
        }
        pause(300).await;
    }
    ledger.lock().unwrap().users -= 1;
}

async fn create(client: &Client, ledger: &Mutex<Ledger>) {
    let tag = ledger.lock().map(|mut ledger| (ledger.creates += 1, FIRST_TAG_MIB + ledger.creates).1).unwrap();
    let gpu = format!("t4x{}", 1 + chance::below(3));
    let (spot, queue) = (chance::one_in(2), chance::one_in(4));
    let on_preempt = if spot && chance::one_in(2) { vm::OnPreempt::Requeue } else { vm::OnPreempt::Stop }.into();
    let request = CreateVmRequest { gpu, spot, on_preempt, queue, disk_mib: Some(tag), ..Default::default() };
    let outcome = call!(client, VmServiceClient.create_vm, request).await;
    let mut ledger = ledger.lock().unwrap();
    match outcome {
        Ok(vm) => {
            chance::count("acknowledged");
            ledger.vms.insert(vm.id, Promise::default());
        }
        Err(refusal) if refusal.code() == Code::ResourceExhausted => ledger.refused.push(tag),
        Err(failure) => assert!(matches!(failure.code(), Code::Unavailable | Code::Aborted), "{failure}"),
    }
}

async fn delete(client: &Client, ledger: &Mutex<Ledger>, vm: String) {
    ledger.lock().unwrap().vms.get_mut(&vm).unwrap().is_being_deleted = true;
    match call!(client, VmServiceClient.delete_vm, DeleteVmRequest { vm: vm.clone() }).await {
        Ok(_) => {
            chance::count("acknowledged");
            ledger.lock().unwrap().vms.insert(vm, Promise { is_being_deleted: true, is_deleted: true, as_of: None });
        }
        Err(failure) => assert_eq!(failure.code(), Code::Unavailable, "{failure}"),
    }
}

/// Stays with one controller, which may be a leader that has been replaced. It must never be shown the past.
pub async fn reader(client: Client, ledger: Arc<Mutex<Ledger>>, endpoint: String) {
    while !ledger.lock().unwrap().is_closing {
        let before: Vec<_> = ledger.lock().unwrap().vms.iter().map(|(id, it)| (id.clone(), it.is_deleted)).collect();
        client.dialer.prefer(&endpoint);
        if let Ok(listed) = call!(client, VmServiceClient.list_vms, ListVmsRequest::default()).await {
            chance::count("reads");
            for (id, was_deleted) in before {
                match listed.vms.iter().find(|vm| vm.id == id).map(Vm::state) {
                    None => assert!(ledger.lock().unwrap().vms[&id].is_being_deleted, "a read misses {id}"),
                    Some(vm::State::Deleting | vm::State::Unknown) => {}
                    Some(_) => assert!(!was_deleted, "a read shows {id} after its deletion"),
                }
            }
        }
        pause(600).await;
    }
}

pub async fn step_down(client: Client) {
    if call!(client, ControllerServiceClient.step_down, StepDownRequest::default()).await.is_ok() {
        chance::count("step_downs");
    }
}

pub async fn drain_for_a_while(client: Client, host: String) {
    call!(client, HostServiceClient.drain_host, DrainHostRequest { host: host.clone() }).await.ok();
    pause(3000).await;
    call!(client, HostServiceClient.uncordon_host, UncordonHostRequest { host }).await.ok();
}

/// It insists.
pub async fn remove_controller(client: Client, controller: String) {
    loop {
        let request = RemoveControllerRequest { controller: controller.clone(), keep_old_tokens: false };
        match call!(client, ControllerServiceClient.remove_controller, request).await {
            Err(refusal) if refusal.code() != Code::NotFound => pause(500).await,
            _ => return,
        }
    }
}
