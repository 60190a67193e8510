//! `GpuService`: listing GPUs and their models, and quarantining, releasing or reclaiming a GPU.
//!
//! A host owns the condition of its cards. A handler therefore commits an order for the host, and the reply shows that
//! order as pending until the host has carried it out.

use gpucloud_api::link::gpu_order::Goal;
use gpucloud_api::link::{GpuOrder, HostGpu};
use gpucloud_api::v1::gpu_service_server::GpuService;
use gpucloud_api::v1::*;
use gpucloud_state::proto::OrderGpu;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{CLOUD, Claim, Host, Object, State};
use prost::Message;
use tonic::{Request, Status};

use crate::services::Api;
use crate::services::request::{Call, Reply, check_short_text, paginate};

#[tonic::async_trait]
impl GpuService for Api {
    async fn list_gpus(&self, request: Request<ListGpusRequest>) -> Reply<ListGpusResponse> {
        let call = Call::new(request)?;
        call.reply(|state| {
            let list_from = |token: &str| {
                let (first_host, first_address) = token.split_once('/').unwrap_or_default();
                let first_host = first_host.to_owned();
                let first_address = first_address.to_owned();
                let hosts = state.fleet.hosts.in_scope(CLOUD, &first_host).filter(|host| call.sees_host(state, host));
                hosts
                    .flat_map(|host| call.gpu_views(state, host))
                    .skip_while(move |gpu| gpu.host == first_host && gpu.address < first_address)
            };
            let (gpus, next_page_token) =
                paginate(&call.message.page, list_from, |gpu| format!("{}/{}", gpu.host, gpu.address));
            Ok(ListGpusResponse { gpus, next_page_token })
        })
    }

    async fn list_gpu_models(&self, request: Request<ListGpuModelsRequest>) -> Reply<ListGpuModelsResponse> {
        let call = Call::new(request)?;
        call.reply(|state| {
            let list_from = |first: &str| {
                let mut models = state.fleet.catalogue.models().to_vec();
                models.retain(|model| model.name.as_str() >= first);
                models.sort_by(|left, right| left.name.cmp(&right.name));
                models.into_iter()
            };
            let (models, next_page_token) = paginate(&call.message.page, list_from, |model| model.name.clone());
            Ok(ListGpuModelsResponse { models, next_page_token })
        })
    }

    async fn get_gpu(&self, request: Request<GetGpuRequest>) -> Reply<Gpu> {
        let call = Call::new(request)?;
        call.reply_with_gpu(&call.message.gpu)
    }

    async fn quarantine_gpu(&self, request: Request<QuarantineGpuRequest>) -> Reply<Gpu> {
        let call = Call::new(request)?;
        let mut reason = check_short_text("--reason", &call.message.reason)?;
        if reason.is_empty() {
            reason.push_str(if call.caller.is_operator() { "by the operator" } else { "by its provider" });
        }
        let order = GpuOrder { goal: Goal::Quarantine.into(), reason, ..GpuOrder::default() };
        call.commit_gpu_order(&call.message.gpu, order).await
    }

    async fn release_gpu(&self, request: Request<ReleaseGpuRequest>) -> Reply<Gpu> {
        let call = Call::new(request)?;
        let order =
            GpuOrder { goal: Goal::Release.into(), forget_tenant: call.message.forget_tenant, ..GpuOrder::default() };
        call.commit_gpu_order(&call.message.gpu, order).await
    }

    async fn reclaim_gpu(&self, request: Request<ReclaimGpuRequest>) -> Reply<Gpu> {
        let call = Call::new(request)?;
        let order = GpuOrder { goal: Goal::Reclaim.into(), ..GpuOrder::default() };
        call.commit_gpu_order(&call.message.gpu, order).await
    }
}

impl<T: Message> Call<T> {
    async fn commit_gpu_order(&self, name: &str, order: GpuOrder) -> Reply<Gpu> {
        let plan = |state: &State| {
            let (host, gpu) = state.fleet.find_gpu(name, |host| self.sees_host(state, host))?;
            self.check_manages_pool(state.market.pool_of(host))?;
            if order.goal() == Goal::Reclaim && !self.caller.is_operator() && is_rented_on_demand(state, host, gpu) {
                return Err(Status::failed_precondition(
                    "an on-demand renter has that GPU until the rental's end date; for abuse, see `gcloudctl pool \
                     evict --help`",
                ));
            }
            let order = GpuOrder { gpu_id: gpu.id.clone(), ..order };
            Ok(Action::OrderGpu(OrderGpu { host_id: host.id.to_string(), order: Some(order) }))
        };
        let gpu_name = self.commit(plan).await?;
        self.reply_with_gpu(&gpu_name)
    }
}

/// Whether an on-demand renter has the GPU, or another card of the same unit.
fn is_rented_on_demand(state: &State, host: &Host, gpu: &HostGpu) -> bool {
    state.compute.vms.rentals_on(host).any(|(vm, _)| {
        !vm.spec.spot && !vm.is_leaving() && host.unit_of(gpu).any(|card| vm.gpus().contains(&card.address))
    })
}

impl<T> Call<T> {
    fn reply_with_gpu(&self, name: &str) -> Reply<Gpu> {
        self.reply(|state| {
            let (host, gpu) = state.fleet.find_gpu(name, |host| self.sees_host(state, host))?;
            Ok(self.gpu_view(state, host, gpu))
        })
    }

    pub(super) fn gpu_views(&self, state: &State, host: &Host) -> Vec<Gpu> {
        host.inventory.gpus.iter().map(|gpu| self.gpu_view(state, host, gpu)).collect()
    }

    /// Shows a GPU as the caller may see it. Only an operator learns which VM of another tenant holds it.
    fn gpu_view(&self, state: &State, host: &Host, gpu: &HostGpu) -> Gpu {
        let holder = state.compute.vms.claimant_of(host, gpu, Claim::Held);
        let own_holder = holder.filter(|vm| vm.tenant_id == *self.tenant_id());
        let mut view = Gpu {
            id: gpu.id.clone(),
            model: gpu.model.clone(),
            address: gpu.address.clone(),
            kind: gpu.kind,
            host: host.name().to_owned(),
            state: state.gpu_state(host, gpu).into(),
            reason: gpu_reason(host, gpu).to_owned(),
            order_pending: host.pending_order(gpu).is_some(),
            vm: own_holder.map(|vm| vm.name.clone()).unwrap_or_default(),
            spot: holder.is_some_and(|vm| vm.spec.spot),
            vram_mib: host.model_of(gpu).map_or(0, |model| model.vram_mib),
            unit: gpu.unit.clone(),
            cleaned: gpu.cleaned,
            numa_node: gpu.numa_node,
            nvlink: gpu.nvlink.clone(),
            slice: gpu.slice,
            bound_to_tenant: !gpu.only_for_tenant_id.is_empty(),
            ..Gpu::default()
        };
        if own_holder.is_some() || self.manages_pool(state.market.pool_of(host)) {
            view.health = self.leader.links.gpu_health(&host.id, &gpu.id);
            view.idle_s = holder.and_then(|vm| self.leader.gpu_use.idle_s(&vm.id, &gpu.address));
        }
        if let Some(vm) = if self.caller.is_operator() { holder } else { own_holder } {
            view.holder_user = state.access.owner_name(&vm.owned());
        }
        if self.caller.is_operator()
            && let Some(vm) = holder
        {
            view.holder_tenant = state.access.tenant_name(&vm.tenant_id);
            view.holder_vm = vm.name.clone();
        }
        view
    }
}

/// Says why the GPU is in its state. A quarantine counts from the moment of its order, before the host confirms it.
fn gpu_reason<'a>(host: &'a Host, gpu: &'a HostGpu) -> &'a str {
    let reason = match host.pending_order(gpu) {
        Some(order) if order.goal() == Goal::Quarantine => &order.reason,
        _ => &gpu.reason,
    };
    if reason.is_empty() && host.orphans_hold(gpu) {
        return "an orphan has it; `gcloudctl host get` shows the host's orphans";
    }
    reason
}
