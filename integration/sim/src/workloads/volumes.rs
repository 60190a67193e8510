//! Volumes are made, attached, copied to snapshots, moved and deleted, and so are the VMs that use them.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_api::link::Holdings;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::volume_service_client::VolumeServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;

use super::{User, new_name, reply_of, take_any};
use crate::random;
use crate::snapshot::Snapshot;
use crate::users::History;

const OPERATORS_HOSTS: [&str; 4] = ["h1a", "h1b", "h2a", "h2b"];

pub async fn work(user: User) {
    let mut volumes = Vec::new();
    let mut vms = Vec::new();
    while user.goes_on().await {
        let host = random::pick(&OPERATORS_HOSTS).unwrap().to_string();
        match random::pick(&volumes).cloned() {
            Some(volume) if !random::one_in(5) => match random::pick(&vms).cloned() {
                Some(vm) if random::one_in(2) => change_vm(&user, vm, volume, host).await,
                _ => change_volume(&user, volume, host, &mut vms).await,
            },
            _ => {
                let request = CreateVolumeRequest { name: new_name(), size_mib: 1024, host };
                if let Some(volume) = reply_of(call!(user.client(), VolumeServiceClient.create_volume, request).await) {
                    user.note_created(&volume.id, "volumes");
                    volumes.push(volume.id);
                }
            }
        }
        if random::one_in(12)
            && let Some(volume) = take_any(&mut volumes)
        {
            user.note_deleting(&volume);
            reply_of(call!(user.client(), VolumeServiceClient.delete_volume, DeleteVolumeRequest { volume }).await);
        }
    }
}

async fn change_volume(user: &User, volume: String, host: String, vms: &mut Vec<String>) {
    let client = user.client();
    match random::below(7) {
        0 | 1 => {
            let volumes = vec![VolumeMount { volume, path: "/data".into() }];
            let request = CreateVmRequest { volumes, ..Default::default() };
            vms.extend(reply_of(call!(client, VmServiceClient.create_vm, request).await).map(|vm| vm.id));
        }
        2 => drop(reply_of(call!(client, VolumeServiceClient.detach_volume, DetachVolumeRequest { volume }).await)),
        3 => {
            let request = CreateSnapshotRequest { volume, name: new_name() };
            reply_of(call!(client, VolumeServiceClient.create_snapshot, request).await);
        }
        _ => {
            let request = MoveVolumeRequest { volume: volume.clone(), host, cancel: false };
            if reply_of(call!(client, VolumeServiceClient.move_volume, request).await).is_some() {
                random::count_event("volume_moves");
            }
            if random::one_in(2) {
                let request = MoveVolumeRequest { volume, host: String::new(), cancel: true };
                if reply_of(call!(client, VolumeServiceClient.move_volume, request).await).is_some() {
                    random::count_event("moves_cancelled");
                }
            }
        }
    }
}

async fn change_vm(user: &User, vm: String, volume: String, host: String) {
    let client = user.client();
    match random::below(8) {
        0 => {
            let request = AttachVolumeRequest { volume, vm, path: format!("/{}", new_name()) };
            reply_of(call!(client, VolumeServiceClient.attach_volume, request).await);
        }
        1 => {
            let request = StartVmRequest { vm, ..Default::default() };
            reply_of(call!(client, VmServiceClient.start_vm, request).await);
        }
        2 => drop(reply_of(call!(client, VmServiceClient.delete_vm, DeleteVmRequest { vm }).await)),
        3 | 4 => drop(reply_of(call!(client, VmServiceClient.stop_vm, StopVmRequest { vm, force: false }).await)),
        _ => {
            let request = MoveVmRequest { vm, host, cancel: false };
            if reply_of(call!(client, VmServiceClient.move_vm, request).await).is_some() {
                random::count_event("vm_moves");
            }
        }
    }
}

/// Follows the volumes' data by the hosts' own accounts, whatever the controllers believe.
#[derive(Default)]
pub struct Copies {
    /// The volumes that have been on some host's disk.
    made: BTreeSet<String>,
}

impl Copies {
    pub fn check(&mut self, hosts: &BTreeMap<String, Holdings>, history: &History) {
        let present: BTreeSet<_> = hosts.values().flat_map(|host| &host.stores).map(|copy| copy.id.clone()).collect();
        for lost in self.made.difference(&present) {
            let was_promised = history.objects.get(lost).is_some_and(|acknowledged| !acknowledged.is_being_deleted);
            assert!(!was_promised, "no host has a copy of the volume {lost} any more");
        }
        self.made = present;
    }
}

pub fn check(snapshot: &Snapshot) {
    let mut attached = BTreeSet::new();
    for vm in &snapshot.vms {
        for attachment in &vm.volumes {
            let id = &attachment.volume_id;
            assert!(attached.insert(id), "two VMs have the volume {id}");
            assert!(snapshot.stores.iter().any(|volume| volume.id == *id), "{} has a deleted volume", vm.id);
        }
    }
}

/// In the end each volume is on the host that the cloud names, with its snapshots, and no other copy is left.
pub fn settled(snapshot: &Snapshot, hosts: &BTreeMap<String, Holdings>) -> Result<(), String> {
    if let Some(task) = snapshot.tasks.first() {
        return Err(format!("a host has yet to finish {task:?}"));
    }
    for (host_id, holdings) in hosts {
        let mut recorded = BTreeMap::new();
        for volume in snapshot.stores.iter().filter(|volume| volume.host_id == *host_id) {
            recorded.insert(&volume.id, BTreeSet::from_iter(volume.snapshots.iter().map(|snapshot| &snapshot.id)));
        }
        let held: BTreeMap<_, _> =
            holdings.stores.iter().map(|copy| (&copy.id, BTreeSet::from_iter(copy.snapshots.keys()))).collect();
        if held != recorded {
            return Err(format!("{host_id} has the volumes {held:?}, and should have {recorded:?}"));
        }
    }
    Ok(())
}
