//! Turns a request into the records of new VMs, which have no host yet, and previews where those VMs would be placed.

use gpucloud_api::v1::vm::HeldGpu;
use gpucloud_api::v1::{CreateVmRequest, CreateVmsRequest, Preview, VolumeMount, preview};
use gpucloud_common::ids::{self, VmId};
use gpucloud_common::{Invalid, invalid, spec};
use gpucloud_planner::placement::{Admission, admit_new_vms};
use gpucloud_state::proto::Placement;
use gpucloud_state::{Attachment, QueueTicket, State, StoreKind, Vm, VmSpec, image_name};
use tonic::Status;

use super::vm_image;
use super::vm_view::terms_view;
use crate::services::request::{Call, name_or_generated};
use crate::services::storage::volume::parse_mount_path;

const MAX_COUNT: u32 = 64;

impl<T> Call<T> {
    /// Checks a request for one VM, and makes that VM's record.
    pub fn new_vm(&self, request: &CreateVmRequest) -> Result<Vm, Status> {
        let entropy = self.leader.entropy();
        let mut sealed_user_data = Vec::new();
        if !request.user_data.is_empty() {
            sealed_user_data = self.seal(spec::user_data(&request.user_data)?.as_bytes())?;
        }
        self.try_read(|state| {
            let node = self.new_node(state, request)?;
            let name = name_or_generated("VM", &request.name, "vm", entropy)?;
            let spec = VmSpec { sealed_user_data, ..self.new_spec(state, request)? };
            let mut vm =
                Vm::new(VmId::from_entropy(entropy), name, self.tenant_id().clone(), self.user_id().clone(), spec);
            vm.node = node.map(Box::new);
            vm.queue = QueueTicket::for_new_vm(request.queue);
            for mount in &request.volumes {
                vm.volumes.push(self.new_attachment(state, mount)?);
            }
            vm_image::choose_named_image(state, &mut vm)?;
            self.check_kubernetes_version(state, &vm)?;
            Ok(vm)
        })
    }

    fn new_attachment(&self, state: &State, mount: &VolumeMount) -> Result<Attachment, Status> {
        let volume = self.find_owned_store(state, StoreKind::Volume, &mount.volume)?;
        let path = parse_mount_path(&mount.path, volume)?;
        Ok(Attachment { volume_id: volume.id.clone(), path, ..Attachment::default() })
    }

    /// Makes `count` VMs like `template`, named `NAME-1`, `NAME-2` and so on. A count of 0 or 1 gives the template.
    pub(super) fn copy_vm(&self, template: Vm, count: u32) -> Result<Vec<Vm>, Status> {
        if count <= 1 {
            return Ok(vec![template]);
        }
        if count > MAX_COUNT {
            return Err(Status::invalid_argument(format!("--count can be at most {MAX_COUNT}")));
        }
        self.check_can_copy_vm(&template)?;
        // The ids are sorted, so that their order is that of the names.
        let mut vm_ids: Vec<_> = (0..count).map(|_| VmId::from_entropy(self.leader.entropy())).collect();
        vm_ids.sort();
        let mut vms = Vec::new();
        for (number, id) in (1..).zip(vm_ids) {
            let name = format!("{}-{number}", template.name);
            ids::check_name("VM", &name)?;
            vms.push(Vm { id, name, ..template.clone() });
        }
        Ok(vms)
    }

    /// Checks that the VM asks for nothing that only one VM can have.
    pub fn check_can_copy_vm(&self, template: &Vm) -> Result<(), Invalid> {
        if !template.volumes.is_empty() {
            return Err(invalid!("a volume is for one VM; use a share, or attach a volume to each VM later"));
        }
        if template.spec.ports.iter().any(|port| port.host_port != 0) {
            return Err(invalid!("a host port is for one VM; give only the VMs' port"));
        }
        let has_share_without_host = self.read(|state| {
            state.storage.stores_of(template).any(|store| store.directory.is_none() && !store.has_disk())
        });
        if has_share_without_host {
            return Err(invalid!(
                "several VMs cannot be given a share that is on no host yet; create the share with --host or \
                 --filesystem"
            ));
        }
        Ok(())
    }
}

impl Call<CreateVmsRequest> {
    pub(super) fn new_vms(&self) -> Result<Vec<Vm>, Status> {
        let template = self.new_vm(&self.message.vm.clone().unwrap_or_default())?;
        self.copy_vm(template, self.message.count)
    }

    /// Says where the VMs would go, or what they would wait for, and commits nothing.
    pub(super) async fn preview_placement(&self) -> Result<Preview, Status> {
        let vms = self.new_vms()?;
        let preview = self.leader.placer.inspect(move |state, fleet, _| {
            let (placements, waiting_for) = match admit_new_vms(state, fleet, &vms)? {
                Admission::Placed(placements) => (placements, String::new()),
                Admission::Queued { waiting_for } => (Vec::new(), waiting_for),
            };
            let evictions = placements.iter().map(|placement| placement.victim_ids.len() as u32).sum();
            let displaced_bid = state.compute.vms.displaced_bid(&placements);
            let places =
                vms.iter().zip(&placements).map(|(vm, placement)| place_view(state, vm, placement, displaced_bid));
            Ok(Preview { vms: places.collect(), evictions, waiting_for })
        });
        preview.await?
    }
}

fn place_view(state: &State, vm: &Vm, placement: &Placement, displaced_bid: i64) -> preview::Place {
    let host = state.fleet.hosts.get(&placement.host_id.as_str().into());
    let gpus = placement.gpus.iter().filter_map(|address| host?.gpu(address));
    let rental = state.terms_for(vm, placement, displaced_bid).ok().flatten();
    let disk_mib = placement.sizes.unwrap_or_default().disk_mib;
    let image_key = placement.image.as_ref().map_or(vm.image_key(), |choice| &choice.key);
    preview::Place {
        name: vm.name.clone(),
        host: state.fleet.hosts.name_of(&placement.host_id).to_owned(),
        gpus: gpus
            .map(|gpu| HeldGpu { model: gpu.model.clone(), address: gpu.address.clone(), kind: gpu.kind })
            .collect(),
        sizes: placement.sizes,
        terms: rental.map(|rental| terms_view(state, &rental, placement.gpus.len(), disk_mib)),
        image: image_name(image_key).to_owned(),
    }
}
