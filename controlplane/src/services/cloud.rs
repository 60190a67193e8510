use futures_util::{StreamExt, stream};
use gpucloud_api::v1::cloud_service_server::CloudService;
use gpucloud_api::v1::{
    BackupRequest, Chunk, CloudStatus, ConfirmRestoreRequest, ConfirmRestoreResponse, GetStatusRequest, vm,
};
use gpucloud_raft::Row;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::record::Object as Stored;
use gpucloud_state::store::{ConfirmRestore, Happening, HistoryRow, Host, Record};
use gpucloud_state::{Object, entry_in};
use prost::Message;
use tonic::{Request, Response, Status};

use super::call::Reply;
use super::{Api, controller};
use crate::hosts::links::Chunks;
use crate::leader::warnings;

const MAX_LISTED_DELETIONS: usize = 100;

#[tonic::async_trait]
impl CloudService for Api {
    type BackupStream = Chunks;

    async fn backup(&self, request: Request<BackupRequest>) -> Reply<Chunks> {
        let call = self.call(request)?;
        call.witness(Happening::of_the_cloud("cloud.backup")).await?;
        let start = (self.core.replica.history.clone(), Vec::new());
        let history = |last_number: u64| {
            stream::try_unfold(start, move |(history, sent)| async move {
                let rows = history.page_after(&sent).map_err(|cause| Status::internal(cause.to_string()))?;
                let Some(last) = rows.last().map(|row| row.key.clone()) else { return Ok(None) };
                let record = |Row { key, value }| Record { object: Some(Stored::History(HistoryRow { key, value })) };
                // The balances in the state know nothing of later entries.
                let rows = rows
                    .into_iter()
                    .filter(|row| entry_in(&row.key, &row.value).is_none_or(|it| it.entry().number <= last_number));
                let data = rows.flat_map(|row| record(row).encode_length_delimited_to_vec()).collect();
                Ok(Some((Chunk { data }, (history, last))))
            })
        };
        let (chunks, last_number) =
            self.core.replica.read(|state| (gpucloud_raft::export(state), state.books().last_entry_number));
        call.reply(|_| {
            let chunks = chunks.into_iter().map(Vec::from).filter(|chunk| !chunk.is_empty());
            let pieces = [self.core.keys().secrets.bytes()].into_iter().chain(chunks);
            Ok(stream::iter(pieces.map(|data| Ok(Chunk { data }))).chain(history(last_number)).boxed())
        })
    }

    async fn confirm_restore(&self, request: Request<ConfirmRestoreRequest>) -> Reply<ConfirmRestoreResponse> {
        let call = self.call(request)?;
        call.commit(|state| {
            Ok(state.check_protocol(2, "confirm-restore").map(|()| Action::ConfirmRestore(ConfirmRestore {}))?)
        })
        .await?;
        Ok(Response::new(ConfirmRestoreResponse {}))
    }

    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<CloudStatus> {
        let call = self.call(request)?;
        call.reply(|state| {
            let is_ready = |host: &&Host| !host.unreachable && call.leader.links.is_connected(&host.id());
            let hosts = || state.fleet.hosts.all().filter(|host| call.sees(state, host));
            let vms = || state.compute.vms.in_scope(call.tenant(), "");
            Ok(CloudStatus {
                cloud_id: state.cloud.id.clone(),
                version: env!("CARGO_PKG_VERSION").to_owned(),
                user: state.access.users.require(call.user())?.name.clone(),
                tenant: state.access.tenants.require(call.tenant())?.name.clone(),
                controllers: controller::views(&call.leader, state, ""),
                role: call.caller.role.into(),
                protocol: state.cloud.protocol,
                log_position: call.leader.replica.log_position(),
                hosts: hosts().count() as u32,
                ready_hosts: hosts().filter(is_ready).count() as u32,
                gpus: hosts().map(|host| host.inventory().gpus.len() as u32).sum(),
                free_gpus: hosts().filter(|host| !host.cordoned).map(|host| state.free_gpus(host) as u32).sum(),
                vms: vms().count() as u32,
                running_vms: vms().filter(|vm| vm.state() == vm::State::Running).count() as u32,
                spot_notice_s: state.spot_notice_s(),
                open_source_only: state.is_open_source_only(),
                spot_min_runtime_s: state.spot_min_runtime_s(),
                currency: state.currency().to_owned(),
                platform_fee_bp: state.settings().platform_fee_bp,
                bid_margin_bp: state.bid_margin_bp(),
                grace_period_s: state.grace_period_s(),
                job_retention_s: state.job_retention_s(),
                deletions: warnings::deletions(state, &call.caller).into_iter().take(MAX_LISTED_DELETIONS).collect(),
                warnings: warnings::warnings(state, &call.caller),
                ca_certificate: self.core.keys().authority.pem(),
            })
        })
    }
}
