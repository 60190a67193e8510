//! `FilesystemService`: NFS and CephFS exports that an operator has mounted on the hosts, and registered for shares.

use std::collections::BTreeSet;

use gpucloud_api::link;
use gpucloud_api::mounts::absolute_path;
use gpucloud_api::v1::filesystem_service_server::FilesystemService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, FilesystemId};
use gpucloud_state::proto::command::Action;
use gpucloud_state::{CLOUD, Host, Object, State};
use tonic::{Request, Response, Status};

use crate::services::Api;
use crate::services::request::{Call, Reply, paginate};

/// The user and the group that root becomes on an NFS server that squashes root.
const NOBODY: u32 = 65_534;

#[tonic::async_trait]
impl FilesystemService for Api {
    async fn add_filesystem(&self, request: Request<AddFilesystemRequest>) -> Reply<Filesystem> {
        let call = Call::new(request)?;
        let AddFilesystemRequest { name, path, uid, gid } = &call.message;
        ids::check_name("filesystem", name)?;
        let path = absolute_path(path)?;
        let uid = uid.unwrap_or(NOBODY);
        let gid = gid.unwrap_or(uid);
        check_not_root(uid, gid)?;
        let filesystem = link::Filesystem {
            id: FilesystemId::from_entropy(call.leader.entropy()).to_string(),
            name: name.clone(),
            path,
            uid,
            gid,
            fingerprint: String::new(),
            tenant_ids: vec![call.tenant_id().to_string()],
            is_for_all_tenants: false,
        };
        let id = call.commit(|_| Ok(Action::AddFilesystem(filesystem))).await?;
        call.reply(|state| Ok(operator_view(state, state.storage.filesystems.require(&id)?)))
    }

    async fn update_filesystem(&self, request: Request<UpdateFilesystemRequest>) -> Reply<Filesystem> {
        let call = Call::new(request)?;
        let id = call
            .commit(|state| {
                state.check_protocol(2, "filesystem update")?;
                let filesystem = state.storage.filesystems.find(CLOUD, &call.message.filesystem)?;
                let mut tenant_ids = BTreeSet::new();
                for name in &call.message.tenants {
                    tenant_ids.insert(state.access.tenants.find(CLOUD, name)?.id.to_string());
                }
                Ok(Action::UpdateFilesystem(UpdateFilesystemRequest {
                    filesystem: filesystem.id.clone(),
                    tenants: tenant_ids.into_iter().collect(),
                    all_tenants: call.message.all_tenants,
                }))
            })
            .await?;
        call.reply(|state| Ok(operator_view(state, state.storage.filesystems.require(&id)?)))
    }

    async fn list_filesystems(&self, request: Request<ListFilesystemsRequest>) -> Reply<ListFilesystemsResponse> {
        let call = Call::new(request)?;
        let is_operator = call.caller.is_operator();
        let view = if is_operator { operator_view } else { tenant_view };
        call.reply(|state| {
            let list_from = |first: &str| {
                let filesystems = state.storage.filesystems.in_scope(CLOUD, first);
                filesystems
                    .filter(|filesystem| is_operator || state.may_create_share_on(filesystem, call.tenant_id()))
                    .map(|filesystem| view(state, filesystem))
            };
            let (filesystems, next_page_token) = paginate(&call.message.page, list_from, |view| view.name.clone());
            Ok(ListFilesystemsResponse { filesystems, next_page_token })
        })
    }

    async fn remove_filesystem(&self, request: Request<RemoveFilesystemRequest>) -> Reply<RemoveFilesystemResponse> {
        let call = Call::new(request)?;
        let id = call
            .commit(|state| {
                let filesystem = state.storage.filesystems.find(CLOUD, &call.message.filesystem)?;
                Ok(Action::RemoveFilesystem(filesystem.id.clone()))
            })
            .await?;
        Ok(Response::new(RemoveFilesystemResponse { id }))
    }
}

/// Checks the user and the group as which guests will act on a host's files.
///
/// The largest id is refused too. To the kernel it means "leave unchanged", which would leave the process as root.
pub(super) fn check_not_root(uid: u32, gid: u32) -> Result<(), Status> {
    let is_root = |id| id == 0 || id == u32::MAX;
    if is_root(uid) || is_root(gid) {
        return Err(Status::invalid_argument("guests must not act as root; give another --uid and --gid"));
    }
    Ok(())
}

/// A tenant learns nothing about where the file system is, or who else uses it.
fn tenant_view(state: &State, filesystem: &link::Filesystem) -> Filesystem {
    Filesystem {
        id: filesystem.id.clone(),
        name: filesystem.name.clone(),
        ready_hosts: state.fleet.hosts.all().filter(|host| host.has_mounted(filesystem)).count() as u32,
        ..Filesystem::default()
    }
}

fn operator_view(state: &State, filesystem: &link::Filesystem) -> Filesystem {
    let could_mount =
        |host: &&Host| !host.belongs_to_provider() && !host.is_simulated() && host.inventory.serves_shares;
    let hosts = state.fleet.hosts.in_scope(CLOUD, "").filter(could_mount);
    Filesystem {
        path: filesystem.path.clone(),
        uid: filesystem.uid,
        gid: filesystem.gid,
        mounts: hosts.map(|host| mount_view(host, filesystem)).collect(),
        tenants: state.access.tenant_names_of(filesystem),
        all_tenants: filesystem.is_for_all_tenants,
        ..tenant_view(state, filesystem)
    }
}

fn mount_view(host: &Host, filesystem: &link::Filesystem) -> filesystem::Mount {
    let report = host.sighting(filesystem);
    let problem = match report {
        _ if host.unreachable => "the host is unreachable",
        Some(report) if !report.problem.is_empty() => &report.problem,
        Some(_) if !host.has_mounted(filesystem) => {
            "the file system that is mounted there is not the one that was added"
        }
        _ => "",
    };
    filesystem::Mount {
        host: host.name().to_owned(),
        problem: problem.to_owned(),
        pending: report.is_none() && !host.unreachable,
    }
}
