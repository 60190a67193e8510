use gpucloud_api::link::Directory;
use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::mounts::{absolute_path, path_below};
use gpucloud_api::timestamp;
use gpucloud_api::v1::share::{State as ShareState, Writers};
use gpucloud_api::v1::share_service_server::ShareService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::ShareId;
use gpucloud_common::units::GIB;
use gpucloud_state::store::Store;
use gpucloud_state::store::command::Action;
use gpucloud_state::{CLOUD, MANAGED_SHARES, State, StoreKind};
use prost::Message;
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, paginate};
use super::filesystem::checked_id;
use super::storage::work_on;

const SHARE: StoreKind = StoreKind::Share;
const DEFAULT_SIZE_MIB: u32 = 10 * GIB;
const MAX_LISTED_VMS: usize = 100;

#[tonic::async_trait]
impl ShareService for Api {
    async fn create_share(&self, request: Request<CreateShareRequest>) -> Reply<Share> {
        let call = self.call(request)?;
        let CreateShareRequest { name, size_mib, host, filesystem, .. } = &call.message;
        let share = call.new_store(ShareId::from_entropy(self.core.ambient.entropy()).to_string(), name)?;
        let share = Store { only_owner_writes: call.message.writers() != Writers::Tenant, ..share };
        let id = call.commit(|state| match (filesystem.as_str(), *size_mib, host.as_str()) {
            ("", 0, _) => call.create_with_disk(state, share, DEFAULT_SIZE_MIB, host),
            ("", ..) => call.create_with_disk(state, share, *size_mib, host),
            (_, 0, "") => {
                let (on, path) = (state.storage.filesystems.find(CLOUD, filesystem)?, format!("{MANAGED_SHARES}/{}", share.id));
                if !call.caller.is_operator() && !state.may_fill(on, call.tenant()) {
return Err(Status::permission_denied(format!(
"this tenant may not create shares on {}; an operator can allow that with `gcloudctl filesystem update`", on.name)));
}
let directory = Some(Directory { path, uid: on.uid, gid: on.gid, ..Directory::default() });
                let host_id = state.host_with(on)?.id.clone();
                Ok(Action::CreateStore(Store { directory, filesystem_id: on.id.clone(), host_id, ..share }))
            }
            _ => Err(Status::invalid_argument("a share on a filesystem has neither a size nor a host")),
        });
        call.reply_with_share(&id.await?)
    }

    async fn grant_share(&self, request: Request<GrantShareRequest>) -> Reply<Share> {
        let call = self.call(request)?;
        let grant = &call.message;
        let share = call.new_store(ShareId::from_entropy(self.core.ambient.entropy()).to_string(), &grant.name)?;
        let share = Store { only_owner_writes: grant.writers() != Writers::Tenant, ..share };
        let (uid, gid) = (checked_id(grant.uid)?, checked_id(grant.gid)?);
        let id = call.commit(|state| {
            let (filesystem_id, host, path) = match (grant.filesystem.as_str(), grant.host.as_str()) {
                ("", name) if !name.is_empty() => {
                    (String::new(), call.host_for_data(state, name)?, absolute_path(&grant.directory)?)
                }
                (name, "") if !name.is_empty() => {
                    let on = state.storage.filesystems.find(CLOUD, name)?;
                    (on.id.clone(), state.host_with(on)?, path_within(&on.path, &grant.directory)?)
                }
                _ => {
                    return Err(Status::invalid_argument(
                        "give either the host or the filesystem that has the directory",
                    ));
                }
            };
            let directory = Some(Directory { filesystem: None, path, uid, gid, granted: true });
            let (host_id, read_only) = (host.id.clone(), grant.read_only);
            Ok(Action::CreateStore(Store { directory, filesystem_id, host_id, read_only, ..share }))
        });
        call.reply_with_share(&id.await?)
    }

    async fn get_share(&self, request: Request<GetShareRequest>) -> Reply<Share> {
        let call = self.call(request)?;
        call.reply_with_share(&call.message.share)
    }

    async fn list_shares(&self, request: Request<ListSharesRequest>) -> Reply<ListSharesResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| state.storage.stores.of_kind(SHARE).in_scope(call.tenant(), first);
            let (shares, next_page_token) = paginate(&call.message.page, from, |share| share.name.clone());
            Ok(ListSharesResponse {
                shares: shares.iter().map(|it| call.share_view(state, it)).collect(),
                next_page_token,
            })
        })
    }

    async fn update_share(&self, request: Request<UpdateShareRequest>) -> Reply<Share> {
        let call = self.call(request)?;
        let id = call.commit(|state| {
            let share = call.own_store(state, SHARE, &call.message.share)?.id.clone();
            state.check_protocol(2, "--writers")?;
            match call.message.writers() {
                Writers::Unspecified => Err(Status::invalid_argument("writers must be OWNER or TENANT")),
                writers => Ok(Action::UpdateShare(UpdateShareRequest { share, writers: writers.into() })),
            }
        });
        call.reply_with_share(&id.await?)
    }

    async fn grow_share(&self, request: Request<GrowShareRequest>) -> Reply<Share> {
        let call = self.call(request)?;
        call.reply_with_share(&call.grow_store(SHARE, &call.message.share, call.message.size_mib).await?)
    }

    async fn move_share(&self, request: Request<MoveShareRequest>) -> Reply<Share> {
        let call = self.call(request)?;
        let MoveShareRequest { share, host, cancel } = &call.message;
        let id = call.commit(|state| call.plan_move(state, &call.own_store(state, SHARE, share)?.id, host, *cancel));
        call.reply_with_share(&id.await?)
    }

    async fn delete_share(&self, request: Request<DeleteShareRequest>) -> Reply<DeleteShareResponse> {
        let call = self.call(request)?;
        Ok(Response::new(DeleteShareResponse { id: call.delete_store(SHARE, &call.message.share).await? }))
    }
}

/// `given` may also be written as the hosts see it.
fn path_within(root: &str, given: &str) -> Result<String, Status> {
    let below = match given.trim().starts_with('/') {
        true => format!("/{}/", path_below(given)?).strip_prefix(&format!("{root}/")).map(String::from),
        false => Some(given.to_owned()),
    };
    let path =
        path_below(&below.ok_or_else(|| Status::invalid_argument(format!("that directory is not within {root}")))?)?;
    match path.split('/').next() == Some(MANAGED_SHARES) {
        true => Err(Status::invalid_argument(format!("{MANAGED_SHARES} holds the shares that tenants create"))),
        false => Ok(path),
    }
}

impl<T: Message> Call<T> {
    fn reply_with_share(&self, name: &str) -> Reply<Share> {
        self.reply(|state| Ok(self.share_view(state, state.storage.stores.find(SHARE, self.tenant(), name)?)))
    }

    fn share_view(&self, state: &State, share: &Store) -> Share {
        let ((work, reason), filesystem) =
            (work_on(state, share), state.storage.filesystems.get(&(&share.filesystem_id).into()));
        let granted = share.directory.as_ref().filter(|directory| directory.granted);
        let full_path = |directory: &Directory| match filesystem {
            Some(on) => format!("{}/{}", on.path, directory.path),
            None => directory.path.clone(),
        };
        let share_state = match work {
            _ if !share.lost_host_id.is_empty() => ShareState::Failed,
            Some(Kind::Discard) => ShareState::Deleting,
            Some(Kind::Receive) => ShareState::Moving,
            Some(_) => ShareState::Busy,
            None => ShareState::Ready,
        };
        Share {
            id: share.id.clone(),
            name: share.name.clone(),
            state: share_state.into(),
            reason,
            error: share.error.clone(),
            size_mib: share.size_mib,
            host: filesystem.map_or(state.whereabouts(&share.id, &share.host_id), |_| "").to_owned(),
            filesystem: filesystem.map(|on| on.name.clone()).unwrap_or_default(),
            granted: granted.is_some(),
            directory: granted.filter(|_| self.caller.is_operator()).map(full_path).unwrap_or_default(),
            read_only: share.read_only,
            writers: share.writers().into(),
            vms: state.compute.vms.using(&share.id).take(MAX_LISTED_VMS).map(|vm| vm.name.clone()).collect(),
            tenant: state.tenant_name(&share.tenant_id),
            owner: state.owner_name(&share.owned()),
            create_time: Some(timestamp(share.create_time_ms)),
        }
    }
}
