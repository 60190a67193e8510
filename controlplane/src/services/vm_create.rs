//! From a request to the VMs that it asks for, and to what would become of them.

use gpucloud_api::v1::vm::HeldGpu;
use gpucloud_api::v1::{CreateVmRequest, CreateVmsRequest, Preview, VolumeMount, preview};
use gpucloud_common::ids::{self, VmId};
use gpucloud_common::spec;
use gpucloud_planner::placement::place_new;
use gpucloud_state::store::{Attachment, Placement, Vm, VmSpec};
use gpucloud_state::{State, StoreKind, image_name};
use prost::Message;
use tonic::Status;

use super::call::{Call, name_or_made_up};
use super::vm_view::terms;
use super::volume::volume_path;
use super::{vm_image, vm_spec};

const MAX_COUNT: u32 = 64;

impl<T: Message> Call<T> {
    fn attachment(&self, state: &State, mount: &VolumeMount) -> Result<Attachment, Status> {
        let volume = self.own_store(state, StoreKind::Volume, &mount.volume)?;
        Ok(Attachment {
            volume_id: volume.id.clone(),
            path: volume_path(&mount.path, volume)?,
            ..Attachment::default()
        })
    }

    pub(super) fn new_vm(&self, request: &CreateVmRequest) -> Result<Vm, Status> {
        let entropy = self.leader.ambient.entropy();
        let user_data = (!request.user_data.is_empty()).then(|| spec::user_data(&request.user_data)).transpose()?;
        let sealed_user_data = self.seal(user_data.unwrap_or_default().as_bytes())?;
        self.leader.read(|state| {
            let vm = Vm {
                node: self.node_for(state, request)?.map(Box::new),
                id: VmId::from_entropy(entropy).to_string(),
                name: name_or_made_up("VM", &request.name, "vm", entropy)?,
                tenant_id: self.tenant().to_owned(),
                owner_id: self.user().to_owned(),
                spec: Some(VmSpec { sealed_user_data, ..vm_spec::created(state, &self.caller, request)? }),
                volumes: request.volumes.iter().map(|mount| self.attachment(state, mount)).collect::<Result<_, _>>()?,
                queue_time_ms: request.queue.into(),
                ..Vm::default()
            };
            let vm = vm_image::with_image(state, vm)?;
            self.check_version(state, &vm).map(|()| vm)
        })
    }

    /// Nothing stays nothing.
    pub(super) fn seal(&self, secret: &[u8]) -> Result<Vec<u8>, Status> {
        let sealed = (!secret.is_empty()).then(|| self.leader.keys().secrets.seal(secret)).transpose();
        sealed.map(Option::unwrap_or_default).map_err(|error| Status::internal(error.to_string()))
    }

    /// 0 means 1.
    pub(super) fn multiplied(&self, model: Vm, count: u32) -> Result<Vec<Vm>, Status> {
        let is_unplaced = |id: &str| {
            self.leader
                .read(|state| state.storage.stores.get(id).is_some_and(|it| it.directory.is_none() && !it.has_disk()))
        };
        let obstacle = match model.spec() {
            _ if count <= 1 => return Ok(vec![model]),
            _ if count > MAX_COUNT => format!("--count can be at most {MAX_COUNT}"),
            _ if !model.volumes.is_empty() => {
                "a volume is for one VM; use a share, or attach one to each later".to_owned()
            }
            spec if spec.ports.iter().any(|port| port.host_port != 0) => {
                "a host port is for one VM; give only the VMs' port".to_owned()
            }
            _ if model.store_ids().any(is_unplaced) => {
                "its share is on no host yet; create that with --host or --filesystem".to_owned()
            }
            _ => {
                // In the order of their names.
                let mut ids: Vec<_> = (0..count).map(|_| VmId::from_entropy(self.leader.ambient.entropy())).collect();
                ids.sort();
                let member = |(number, id): (u32, VmId)| {
                    let name = format!("{}-{number}", model.name);
                    ids::check_name("VM", &name).map(|()| Vm { id: id.to_string(), name, ..model.clone() })
                };
                return Ok((1..).zip(ids).map(member).collect::<Result<_, _>>()?);
            }
        };
        Err(Status::invalid_argument(obstacle))
    }
}

impl Call<CreateVmsRequest> {
    pub(super) fn new_vms(&self) -> Result<Vec<Vm>, Status> {
        self.multiplied(self.new_vm(&self.message.vm.clone().unwrap_or_default())?, self.message.count)
    }

    pub(super) async fn preview(&self) -> Result<Preview, Status> {
        let vms = self.new_vms()?;
        let look = self.leader.placer.look(move |state, fleet, _| {
            let (placements, waiting_for) = place_new(state, fleet, &vms)?;
            let evictions = placements.iter().map(|placement| placement.victim_ids.len() as u32).sum();
            let displaced_bid = state.displaced_bid(&placements);
            Ok(Preview {
                vms: vms.iter().zip(placements).map(|(vm, it)| place(state, vm, it, displaced_bid)).collect(),
                evictions,
                waiting_for,
            })
        });
        look.await?
    }
}

fn place(state: &State, vm: &Vm, placement: Placement, displaced_bid: i64) -> preview::Place {
    let rental = state.terms_for(vm, &placement, displaced_bid).ok().flatten();
    let host = state.fleet.hosts.get(&(&placement.host_id).into());
    let gpus = placement.gpus.iter().filter_map(|address| host?.gpu(address));
    preview::Place {
        name: vm.name.clone(),
        host: state.host_name(&placement.host_id).to_owned(),
        gpus: gpus
            .map(|gpu| HeldGpu { model: gpu.model.clone(), address: gpu.address.clone(), kind: gpu.kind })
            .collect(),
        sizes: placement.sizes,
        terms: rental.map(|it| terms(state, &it, placement.gpus.len(), placement.sizes.unwrap_or_default().disk_mib)),
        image: image_name(placement.image.as_ref().map_or(vm.image_key(), |choice| &choice.key)).to_owned(),
    }
}
