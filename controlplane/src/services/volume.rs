use futures_util::stream::{self, BoxStream, StreamExt};
use gpucloud_api::blocks::STORE_DISK;
use gpucloud_api::link::open::Target;
use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::link::{DiskRange, Open, Piece};
use gpucloud_api::mounts::{UNMOUNTED, mount_path};
use gpucloud_api::timestamp;
use gpucloud_api::v1::volume::State as VolumeState;
use gpucloud_api::v1::volume_service_server::VolumeService;
use gpucloud_api::v1::*;
use gpucloud_common::Invalid;
use gpucloud_common::ids::{SnapshotId, VolumeId};
use gpucloud_common::text::printable;
use gpucloud_state::store::attachment::Phase;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{self, Store};
use gpucloud_state::{Object, State, StoreKind};
use prost::Message;
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, name_or_made_up, paginate};
use super::storage::work_on;

const VOLUME: StoreKind = StoreKind::Volume;

#[tonic::async_trait]
impl VolumeService for Api {
    type ExportVolumeStream = BoxStream<'static, Result<Block, Status>>;

    async fn create_volume(&self, request: Request<CreateVolumeRequest>) -> Reply<Volume> {
        let call = self.call(request)?;
        let CreateVolumeRequest { name, size_mib, host } = &call.message;
        let volume = call.new_store(VolumeId::from_entropy(self.core.ambient.entropy()).to_string(), name)?;
        call.reply_with_volume(&call.commit(|state| call.create_with_disk(state, volume, *size_mib, host)).await?)
    }

    async fn get_volume(&self, request: Request<GetVolumeRequest>) -> Reply<Volume> {
        let call = self.call(request)?;
        call.reply_with_volume(&call.message.volume)
    }

    async fn list_volumes(&self, request: Request<ListVolumesRequest>) -> Reply<ListVolumesResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| {
                state.storage.stores.of_kind(VOLUME).in_scope(call.tenant(), first).map(|it| view(state, it))
            };
            let (volumes, next_page_token) = paginate(&call.message.page, from, |volume| volume.name.clone());
            Ok(ListVolumesResponse { volumes, next_page_token })
        })
    }

    async fn attach_volume(&self, request: Request<AttachVolumeRequest>) -> Reply<Volume> {
        let call = self.call(request)?;
        call.change_volume(&call.message.volume, |state, volume| {
            let (vm_id, path) =
                (call.own_vm(state, &call.message.vm)?.id.clone(), volume_path(&call.message.path, volume)?);
            Ok(Action::AttachVolume(store::AttachVolume { volume_id: volume.id.clone(), vm_id, path }))
        })
        .await
    }

    async fn detach_volume(&self, request: Request<DetachVolumeRequest>) -> Reply<Volume> {
        let call = self.call(request)?;
        call.change_volume(&call.message.volume, |_, volume| Ok(Action::DetachVolume(volume.id.clone()))).await
    }

    async fn grow_volume(&self, request: Request<GrowVolumeRequest>) -> Reply<Volume> {
        let call = self.call(request)?;
        call.reply_with_volume(&call.grow_store(VOLUME, &call.message.volume, call.message.size_mib).await?)
    }

    async fn move_volume(&self, request: Request<MoveVolumeRequest>) -> Reply<Volume> {
        let call = self.call(request)?;
        let MoveVolumeRequest { volume, host, cancel } = &call.message;
        call.change_volume(volume, |state, volume| call.plan_move(state, &volume.id, host, *cancel)).await
    }

    async fn create_snapshot(&self, request: Request<CreateSnapshotRequest>) -> Reply<Volume> {
        let (call, entropy) = (self.call(request)?, self.core.ambient.entropy());
        call.change_volume(&call.message.volume, |_, volume| {
            let name = name_or_made_up("snapshot", &call.message.name, "snap", entropy)?;
            Ok(use_snapshot(volume, Kind::Snapshot, SnapshotId::from_entropy(entropy).to_string(), name))
        })
        .await
    }

    async fn restore_snapshot(&self, request: Request<RestoreSnapshotRequest>) -> Reply<Volume> {
        let call = self.call(request)?;
        call.act_on_snapshot(&call.message.volume, &call.message.snapshot, Kind::Restore).await
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> Reply<Volume> {
        let call = self.call(request)?;
        call.act_on_snapshot(&call.message.volume, &call.message.snapshot, Kind::DropSnapshot).await
    }

    async fn export_volume(&self, request: Request<ExportVolumeRequest>) -> Reply<Self::ExportVolumeStream> {
        let call = self.call(request)?;
        let (volume, file) = self.core.read(|state| {
            let volume = call.own_store(state, VOLUME, &call.message.volume)?;
            volume.check_made()?;
            let file = match call.message.snapshot.as_str() {
                "" => state.check_idle(volume).map(|()| STORE_DISK)?,
                name => {
                    state.check_no_task(volume).and_then(|()| volume.find_snapshot(name)).map(|it| it.id.as_str())?
                }
            };
            Ok::<_, Status>((volume.clone(), file.to_owned()))
        })?;
        call.witness(store::Happening::to(&volume.owned(), "export").because(&call.message.snapshot)).await?;
        let disk = Some(DiskRange { id: volume.id, file, offset: 0 });
        let open = Open { target: Target::Disk.into(), disk, ..Open::default() };
        let pieces = call.leader.links.open((&volume.host_id).into(), open, stream::pending().boxed()).await?;
        Ok(Response::new(pieces.map(|chunk| block_in(chunk?)).boxed()))
    }

    async fn delete_volume(&self, request: Request<DeleteVolumeRequest>) -> Reply<DeleteVolumeResponse> {
        let call = self.call(request)?;
        Ok(Response::new(DeleteVolumeResponse { id: call.delete_store(VOLUME, &call.message.volume).await? }))
    }
}

fn block_in(chunk: Chunk) -> Result<Block, Status> {
    let piece = Piece::decode(chunk.data.as_slice()).unwrap_or_default();
    let cause = if piece.absent { "its host does not have it".to_owned() } else { printable(&piece.error) };
    piece.block.ok_or_else(|| Status::failed_precondition(cause))
}

fn use_snapshot(volume: &Store, kind: Kind, id: String, name: String) -> Action {
    Action::UseSnapshot(store::UseSnapshot { volume_id: volume.id.clone(), kind: kind.into(), id, name })
}

/// As the state has it.
pub(super) fn volume_path(given: &str, volume: &Store) -> Result<String, Invalid> {
    if given.trim() == UNMOUNTED { Ok(String::new()) } else { mount_path(given, &volume.name) }
}

pub(super) fn shown_path(attachment: &store::Attachment) -> String {
    if attachment.path.is_empty() { UNMOUNTED } else { &attachment.path }.to_owned()
}

impl<T: Message> Call<T> {
    async fn change_volume(
        &self,
        name: &str,
        plan: impl FnOnce(&State, &Store) -> Result<Action, Status>,
    ) -> Reply<Volume> {
        self.reply_with_volume(&self.commit(|state| plan(state, self.own_store(state, VOLUME, name)?)).await?)
    }

    async fn act_on_snapshot(&self, volume: &str, snapshot: &str, kind: Kind) -> Reply<Volume> {
        self.change_volume(volume, |_, volume| {
            Ok(volume.find_snapshot(snapshot).map(|it| use_snapshot(volume, kind, it.id.clone(), it.name.clone()))?)
        })
        .await
    }

    fn reply_with_volume(&self, name: &str) -> Reply<Volume> {
        self.reply(|state| Ok(view(state, state.storage.stores.find(VOLUME, self.tenant(), name)?)))
    }
}

fn view(state: &State, volume: &Store) -> Volume {
    let ((work, reason), vm) = (work_on(state, volume), state.compute.vms.using(&volume.id).next());
    let attachment = vm.and_then(|vm| vm.attachment(&volume.id));
    let volume_state = match (work, attachment.map(store::Attachment::phase)) {
        _ if !volume.lost_host_id.is_empty() => VolumeState::Failed,
        (Some(Kind::Discard), _) => VolumeState::Deleting,
        (Some(Kind::Receive), _) => VolumeState::Moving,
        (Some(_), _) => VolumeState::Busy,
        (None, Some(Phase::Attaching)) => VolumeState::Attaching,
        (None, Some(Phase::Attached)) => VolumeState::Attached,
        (None, Some(Phase::Detaching)) => VolumeState::Detaching,
        (None, None) => VolumeState::Available,
    };
    Volume {
        id: volume.id.clone(),
        name: volume.name.clone(),
        state: volume_state.into(),
        reason,
        error: volume.error.clone(),
        size_mib: volume.size_mib,
        host: state.whereabouts(&volume.id, &volume.host_id).to_owned(),
        vm: vm.map_or("", Object::name).to_owned(),
        path: attachment.map(shown_path).unwrap_or_default(),
        snapshots: volume.snapshots.clone(),
        tenant: state.tenant_name(&volume.tenant_id),
        owner: state.owner_name(&volume.owned()),
        create_time: Some(timestamp(volume.create_time_ms)),
    }
}
