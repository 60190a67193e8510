use futures_util::{StreamExt, stream};
use gpucloud_api::v1::cloud_service_server::CloudService;
use gpucloud_api::v1::{BackupRequest, Chunk, CloudStatus, GetStatusRequest, vm};
use gpucloud_raft::Row;
use prost::Message;
use tonic::{Request, Status};

use super::call::Reply;
use super::{Api, controller};
use crate::links::Chunks;
use crate::state::Object;
use crate::state::store::record::Object as Stored;
use crate::state::store::{Happening, HistoryRow, Host, Record};

#[tonic::async_trait]
impl CloudService for Api {
    type BackupStream = Chunks;

    async fn backup(&self, request: Request<BackupRequest>) -> Reply<Chunks> {
        let call = self.call(request)?;
        call.witness(Happening::of_the_cloud("cloud.backup")).await?;
        let history = stream::try_unfold((self.core.replica.history.clone(), Vec::new()), async |(history, sent)| {
            let rows = history.page_after(&sent).map_err(|cause| Status::internal(cause.to_string()))?;
            let Some(last) = rows.last().map(|row| row.key.clone()) else { return Ok(None) };
            let record =
                |Row { key, value }| Record { object: Some(Stored::History(HistoryRow { key, value: value.into() })) };
            let data = rows.into_iter().flat_map(|row| record(row).encode_length_delimited_to_vec()).collect();
            Ok(Some((Chunk { data }, (history, last))))
        });
        call.reply(|state| {
            let chunks = gpucloud_raft::export(state).into_iter().map(Vec::from).filter(|chunk| !chunk.is_empty());
            let pieces = [self.core.identity.secrets.bytes().to_vec()].into_iter().chain(chunks);
            Ok(stream::iter(pieces.map(|data| Ok(Chunk { data }))).chain(history).boxed())
        })
    }

    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<CloudStatus> {
        let call = self.call(request)?;
        call.reply(|state| {
            let is_ready = |host: &&Host| !host.unreachable && call.leader.links.is_connected(&host.id());
            let vms = || state.vms.in_scope(call.tenant(), "");
            Ok(CloudStatus {
                cloud_id: state.cloud.id.clone(),
                version: env!("CARGO_PKG_VERSION").to_owned(),
                user: state.users.require(call.user())?.name.clone(),
                tenant: state.tenants.require(call.tenant())?.name.clone(),
                controllers: controller::views(&call.leader, state, ""),
                role: call.caller.role.into(),
                protocol: state.cloud.protocol,
                log_position: call.leader.replica.log_position(),
                hosts: state.hosts.all().count() as u32,
                ready_hosts: state.hosts.all().filter(is_ready).count() as u32,
                gpus: state.hosts.all().map(|host| host.inventory().gpus.len() as u32).sum(),
                free_gpus: state.hosts.all().map(|host| state.free_gpus(host) as u32).sum(),
                vms: vms().count() as u32,
                running_vms: vms().filter(|vm| vm.state() == vm::State::Running).count() as u32,
                spot_notice_s: state.spot_notice_s(),
                open_source_only: state.is_open_source_only(),
                spot_min_runtime_s: state.spot_min_runtime_s(),
            })
        })
    }
}
