use std::collections::BTreeSet;

use gpucloud_api::link;
use gpucloud_api::mounts::absolute_path;
use gpucloud_api::v1::filesystem_service_server::FilesystemService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, FilesystemId};
use gpucloud_state::store::command::Action;
use gpucloud_state::{CLOUD, Object, State, store};
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Reply, paginate};

/// What root becomes on an NFS server that squashes it.
const NOBODY: u32 = 65_534;

#[tonic::async_trait]
impl FilesystemService for Api {
    async fn add_filesystem(&self, request: Request<AddFilesystemRequest>) -> Reply<Filesystem> {
        let call = self.call(request)?;
        let AddFilesystemRequest { name, path, uid, gid } = &call.message;
        ids::check_name("filesystem", name)?;
        let new = link::Filesystem {
            id: FilesystemId::from_entropy(self.core.ambient.entropy()).to_string(),
            name: name.clone(),
            path: absolute_path(path)?,
            uid: checked_id(uid.unwrap_or(NOBODY))?,
            gid: checked_id(gid.or(*uid).unwrap_or(NOBODY))?,
            fingerprint: String::new(),
            tenant_ids: vec![call.tenant().to_owned()],
            is_for_all_tenants: false,
        };
        let id = call.commit(|_| Ok(Action::AddFilesystem(new))).await?;
        call.reply(|state| Ok(view(state, state.storage.filesystems.require(&id)?, true)))
    }

    async fn update_filesystem(&self, request: Request<UpdateFilesystemRequest>) -> Reply<Filesystem> {
        let call = self.call(request)?;
        let id = call.commit(|state| {
            state.check_protocol(2, "filesystem update")?;
            let filesystem = state.storage.filesystems.find(CLOUD, &call.message.filesystem)?.id.clone();
            let tenant_ids =
                call.message.tenants.iter().map(|name| Ok(state.access.tenants.find(CLOUD, name)?.id.clone()));
            let tenants = tenant_ids.collect::<Result<BTreeSet<_>, Status>>()?.into_iter().collect();
            Ok(Action::UpdateFilesystem(UpdateFilesystemRequest {
                filesystem,
                tenants,
                all_tenants: call.message.all_tenants,
            }))
        });
        let id = id.await?;
        call.reply(|state| Ok(view(state, state.storage.filesystems.require(&id)?, true)))
    }

    async fn list_filesystems(&self, request: Request<ListFilesystemsRequest>) -> Reply<ListFilesystemsResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let in_full = call.caller.is_operator();
            let from = |first: &str| {
                state
                    .storage
                    .filesystems
                    .in_scope(CLOUD, first)
                    .filter(|filesystem| in_full || state.may_fill(filesystem, call.tenant()))
                    .map(|it| view(state, it, in_full))
            };
            let (filesystems, next_page_token) = paginate(&call.message.page, from, |it| it.name.clone());
            Ok(ListFilesystemsResponse { filesystems, next_page_token })
        })
    }

    async fn remove_filesystem(&self, request: Request<RemoveFilesystemRequest>) -> Reply<RemoveFilesystemResponse> {
        let call = self.call(request)?;
        let name = &call.message.filesystem;
        let id =
            call.commit(|state| Ok(Action::RemoveFilesystem(state.storage.filesystems.find(CLOUD, name)?.id.clone())));
        Ok(Response::new(RemoveFilesystemResponse { id: id.await? }))
    }
}

/// The largest means "unchanged" to the kernel, which would be root too.
pub(super) fn checked_id(id: u32) -> Result<u32, Status> {
    let refusal = || Status::invalid_argument("guests must not act as root; give another --uid and --gid");
    Some(id).filter(|id| ![0, u32::MAX].contains(id)).ok_or_else(refusal)
}

fn view(state: &State, filesystem: &link::Filesystem, in_full: bool) -> Filesystem {
    let ready_hosts = state.fleet.hosts.all().filter(|host| host.has_mounted(filesystem)).count() as u32;
    let link::Filesystem { id, name, path, uid, gid, .. } = filesystem.clone();
    let mount = |host: &store::Host| {
        let problem = match host.sighting(filesystem) {
            _ if host.unreachable => "the host is unreachable",
            Some(sighting) if !sighting.problem.is_empty() => &sighting.problem,
            Some(_) if !host.has_mounted(filesystem) => "what is mounted there is not the one that was added",
            _ => "",
        };
        let pending = !host.unreachable && host.sighting(filesystem).is_none();
        filesystem::Mount { host: host.name().to_owned(), problem: problem.to_owned(), pending }
    };
    let hosts = state
        .fleet
        .hosts
        .in_scope(CLOUD, "")
        .filter(|host| !host.is_providers() && host.inventory().serves_shares && !host.is_simulated());
    match in_full {
        true => Filesystem {
            id,
            name,
            ready_hosts,
            path,
            uid,
            gid,
            mounts: hosts.map(mount).collect(),
            tenants: state.tenants_of(filesystem),
            all_tenants: filesystem.is_for_all_tenants,
        },
        false => Filesystem { id, name, ready_hosts, ..Filesystem::default() },
    }
}
