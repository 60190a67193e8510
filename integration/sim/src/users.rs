//! The calls that users and an operator make during a run, and a record of what the cloud answered.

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

use crate::random;

/// Each create asks for a disk size of its own, so that the checks can count the VMs that the create made.
const FIRST_TAG_MIB: u32 = 4096;

/// The history of what the users have asked for and been told. The checks compare the cloud's state with it.
#[derive(Default)]
pub struct History {
    /// The VMs whose creation was acknowledged, by id.
    pub vms: BTreeMap<String, Acknowledged>,
    /// The disk sizes of creates that were refused.
    pub refused: Vec<u32>,
    /// The jobs, volumes, clusters and rented VMs whose creation was acknowledged, by id.
    pub objects: BTreeMap<String, Acknowledged>,
    /// The sum of the payments that have been sent, each counted once.
    pub paid_micros: i64,
    pub is_closing: bool,
    pub users: usize,
    creates: u32,
}

/// What the cloud has acknowledged about one object.
#[derive(Default)]
pub struct Acknowledged {
    pub is_being_deleted: bool,
    pub is_deleted: bool,
    /// A revision that includes what has been acknowledged about the object. The checks fill in this field.
    pub as_of: Option<u64>,
}

pub fn pause(up_to_ms: usize) -> tokio::time::Sleep {
    sleep(Duration::from_millis(random::below(up_to_ms) as u64))
}

/// Creates, deletes, stops, suspends and starts VMs at random. Each call goes to a random controller.
pub async fn manage_vms(clients: Vec<Client>, history: Arc<Mutex<History>>) {
    while !history.lock().unwrap().is_closing {
        let client = random::pick(&clients).unwrap();
        let alive: Vec<_> = {
            let history = history.lock().unwrap();
            history
                .vms
                .iter()
                .filter(|(_, acknowledged)| !acknowledged.is_being_deleted)
                .map(|(id, _)| id.clone())
                .collect()
        };
        match (random::below(9), random::pick(&alive).cloned()) {
            (0 | 1, Some(vm)) => delete(client, &history, vm).await,
            (2, Some(vm)) => {
                call!(client, VmServiceClient.stop_vm, StopVmRequest { vm, force: false }).await.ok();
            }
            (3, Some(vm)) => drop(
                call!(
                    client,
                    VmServiceClient.start_vm,
                    StartVmRequest { vm, queue: random::one_in(2), ..Default::default() }
                )
                .await,
            ),
            (4, Some(vm)) => {
                if call!(client, VmServiceClient.suspend_vm, SuspendVmRequest { vm }).await.is_ok() {
                    random::count_event("suspensions");
                }
            }
            _ => create(client, &history).await,
        }
        pause(300).await;
    }
    history.lock().unwrap().users -= 1;
}

async fn create(client: &Client, history: &Mutex<History>) {
    let tag = {
        let mut history = history.lock().unwrap();
        history.creates += 1;
        FIRST_TAG_MIB + history.creates
    };
    let gpu = format!("t4x{}", 1 + random::below(3));
    let spot = random::one_in(2);
    let queue = random::one_in(4);
    let choices = [vm::OnPreempt::Stop, vm::OnPreempt::Requeue, vm::OnPreempt::Suspend];
    let on_preempt = choices[if spot { random::below(3) } else { 0 }].into();
    let request = CreateVmRequest { gpu, spot, on_preempt, queue, disk_mib: Some(tag), ..Default::default() };
    let outcome = call!(client, VmServiceClient.create_vm, request).await;
    let mut history = history.lock().unwrap();
    match outcome {
        Ok(vm) => {
            random::count_event("acknowledged");
            history.vms.insert(vm.id, Acknowledged::default());
        }
        // Suspending takes protocol version 2.
        Err(refusal)
            if refusal.code() == Code::FailedPrecondition && on_preempt == i32::from(vm::OnPreempt::Suspend) =>
        {
            history.refused.push(tag)
        }
        Err(refusal) if refusal.code() == Code::ResourceExhausted => history.refused.push(tag),
        Err(failure) => assert!(matches!(failure.code(), Code::Unavailable | Code::Aborted), "{failure}"),
    }
}

async fn delete(client: &Client, history: &Mutex<History>, vm: String) {
    history.lock().unwrap().vms.get_mut(&vm).unwrap().is_being_deleted = true;
    match call!(client, VmServiceClient.delete_vm, DeleteVmRequest { vm: vm.clone() }).await {
        Ok(_) => {
            random::count_event("acknowledged");
            history
                .lock()
                .unwrap()
                .vms
                .insert(vm, Acknowledged { is_being_deleted: true, is_deleted: true, as_of: None });
        }
        Err(failure) => assert_eq!(failure.code(), Code::Unavailable, "{failure}"),
    }
}

/// Lists VMs again and again at one controller, which may be a leader that has been replaced. No list may be stale.
pub async fn check_reads(client: Client, history: Arc<Mutex<History>>, endpoint: String) {
    while !history.lock().unwrap().is_closing {
        let before: Vec<_> = history
            .lock()
            .unwrap()
            .vms
            .iter()
            .map(|(id, acknowledged)| (id.clone(), acknowledged.is_deleted))
            .collect();
        client.dialer.prefer(&endpoint);
        if let Ok(listed) = call!(client, VmServiceClient.list_vms, ListVmsRequest::default()).await {
            random::count_event("reads");
            for (id, was_deleted) in before {
                match listed.vms.iter().find(|vm| vm.id == id).map(Vm::state) {
                    None => assert!(history.lock().unwrap().vms[&id].is_being_deleted, "a read misses {id}"),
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
        random::count_event("step_downs");
    }
}

pub async fn drain_for_a_while(client: Client, host: String) {
    call!(client, HostServiceClient.drain_host, DrainHostRequest { host: host.clone() }).await.ok();
    pause(3000).await;
    call!(client, HostServiceClient.uncordon_host, UncordonHostRequest { host }).await.ok();
}

/// Asks for a controller's removal until the call succeeds or the controller is gone.
pub async fn remove_controller(client: Client, controller: String) {
    loop {
        let request = RemoveControllerRequest { controller: controller.clone(), keep_old_tokens: false };
        match call!(client, ControllerServiceClient.remove_controller, request).await {
            Err(refusal) if refusal.code() != Code::NotFound => pause(500).await,
            _ => return,
        }
    }
}
