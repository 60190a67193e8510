use gpucloud_api::link::gpu_order::Goal;
use gpucloud_api::link::{GpuOrder, HostGpu};
use gpucloud_api::v1::gpu_service_server::GpuService;
use gpucloud_api::v1::*;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::{Host, OrderGpu, Vm};
use gpucloud_state::{CLOUD, Object, State};
use prost::Message;
use tonic::{Request, Status};

use super::Api;
use super::call::{Call, Reply, paginate, short_text};
use crate::hosts::traces::Trace;

#[tonic::async_trait]
impl GpuService for Api {
    async fn list_gpus(&self, request: Request<ListGpusRequest>) -> Reply<ListGpusResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |token: &str| {
                let (host, address) = token.split_once('/').unwrap_or_default();
                let first = (host.to_owned(), address.to_owned());
                let gpus = state
                    .fleet
                    .hosts
                    .in_scope(CLOUD, host)
                    .filter(|host| call.sees(state, host))
                    .flat_map(|host| call.gpus_of(state, host));
                gpus.skip_while(move |gpu| gpu.host == first.0 && gpu.address < first.1)
            };
            let (gpus, next_page_token) =
                paginate(&call.message.page, from, |gpu| format!("{}/{}", gpu.host, gpu.address));
            Ok(ListGpusResponse { gpus, next_page_token })
        })
    }

    async fn list_gpu_models(&self, request: Request<ListGpuModelsRequest>) -> Reply<ListGpuModelsResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| {
                let mut models = state.fleet.catalogue.models().to_vec();
                models.retain(|model| model.name.as_str() >= first);
                models.sort_by(|a, b| a.name.cmp(&b.name));
                models.into_iter()
            };
            let (models, next_page_token) = paginate(&call.message.page, from, |model| model.name.clone());
            Ok(ListGpuModelsResponse { models, next_page_token })
        })
    }

    async fn get_gpu(&self, request: Request<GetGpuRequest>) -> Reply<Gpu> {
        let call = self.call(request)?;
        call.reply_with_gpu(&call.message.gpu)
    }

    async fn quarantine_gpu(&self, request: Request<QuarantineGpuRequest>) -> Reply<Gpu> {
        let call = self.call(request)?;
        let reason = match short_text("--reason", &call.message.reason)? {
            reason if !reason.is_empty() => reason,
            _ => if call.caller.is_operator() { "by the operator" } else { "by its provider" }.to_owned(),
        };
        call.order(&call.message.gpu, GpuOrder { goal: Goal::Quarantine.into(), reason, ..GpuOrder::default() }).await
    }

    async fn release_gpu(&self, request: Request<ReleaseGpuRequest>) -> Reply<Gpu> {
        let call = self.call(request)?;
        let forget_tenant = call.message.forget_tenant;
        call.order(&call.message.gpu, GpuOrder { goal: Goal::Release.into(), forget_tenant, ..GpuOrder::default() })
            .await
    }

    async fn reclaim_gpu(&self, request: Request<ReclaimGpuRequest>) -> Reply<Gpu> {
        let call = self.call(request)?;
        call.order(&call.message.gpu, GpuOrder { goal: Goal::Reclaim.into(), ..GpuOrder::default() }).await
    }
}

impl<T: Message> Call<T> {
    async fn order(&self, name: &str, order: GpuOrder) -> Reply<Gpu> {
        let key = self.commit(|state| {
            let (host, gpu) = state.find_gpu(name, |host| self.sees(state, host))?;
            self.check_manages(state.pool_of(host))?;
            let mut renters = state.renters_on(host).filter(|(vm, _)| !vm.spec().spot && !vm.is_leaving());
            let is_promised = renters.any(|(vm, _)| host.unit_of(gpu).any(|gpu| vm.gpus.contains(&gpu.address)));
            if is_promised && order.goal() == Goal::Reclaim && !self.caller.is_operator() {
                return Err(Status::failed_precondition(
                    "an on-demand renter has it until its end date; for abuse, see `gcloudctl pool evict --help`",
                ));
            }
            let order = Some(GpuOrder { gpu_id: gpu.id.clone(), ..order });
            Ok(Action::OrderGpu(OrderGpu { host_id: host.id.clone(), order }))
        });
        self.reply_with_gpu(&key.await?)
    }

    fn reply_with_gpu(&self, name: &str) -> Reply<Gpu> {
        self.reply(|state| {
            Ok(state
                .find_gpu(name, |host| self.sees(state, host))
                .map(|(host, gpu)| self.gpu_view(state, host, gpu))?)
        })
    }

    /// A host's GPUs as the caller may see them.
    pub(super) fn gpus_of(&self, state: &State, host: &Host) -> Vec<Gpu> {
        host.inventory().gpus.iter().map(|gpu| self.gpu_view(state, host, gpu)).collect()
    }

    fn gpu_view(&self, state: &State, host: &Host, gpu: &HostGpu) -> Gpu {
        let holder = state.user_of(host, gpu, Claim::Held);
        let own = holder.filter(|vm| vm.tenant_id == self.tenant());
        let pending = host.pending_order(gpu);
        let quarantine = pending.filter(|order| order.goal() == Goal::Quarantine);
        let may_see_health = own.is_some() || self.manages(state.pool_of(host));
        let for_operators = holder.filter(|_| self.caller.is_operator());
        let idle_s = |vm: &Vm| self.leader.traces.read(vm.id(), &gpu.address, Trace::idle_s).flatten();
        Gpu {
            holder_tenant: for_operators.map(|vm| state.tenant_name(&vm.tenant_id)).unwrap_or_default(),
            holder_vm: for_operators.map(|vm| vm.name.clone()).unwrap_or_default(),
            idle_s: holder.filter(|_| may_see_health).and_then(idle_s),
            model: gpu.model.clone(),
            address: gpu.address.clone(),
            kind: gpu.kind,
            host: host.name().to_owned(),
            state: state.gpu_state(host, gpu).into(),
            vm: own.map(|vm| vm.name.clone()).unwrap_or_default(),
            spot: holder.is_some_and(|vm| vm.spec().spot),
            vram_mib: host.model_of(gpu).map_or(0, |model| model.vram_mib),
            unit: gpu.unit.clone(),
            id: gpu.id.clone(),
            cleaned: gpu.cleaned,
            reason: match quarantine.map_or(&gpu.reason, |order| &order.reason).as_str() {
                "" if host.orphans_hold(gpu) => "an orphan has it; `gcloudctl host get` shows those".to_owned(),
                reason => reason.to_owned(),
            },
            order_pending: pending.is_some(),
            numa_node: gpu.numa_node,
            nvlink: gpu.nvlink.clone(),
            slice: gpu.slice,
            bound_to_tenant: !gpu.only_for_tenant_id.is_empty(),
            health: self.leader.links.health(&host.id(), &gpu.id).filter(|_| may_see_health),
        }
    }
}
