use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use gpucloud_api::link::Open;
use gpucloud_api::link::open::Target;
use gpucloud_api::v1::vm_service_server::VmService;
use gpucloud_api::v1::*;
use gpucloud_common::money;
use gpucloud_planner::placement::Wish;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::{Object, State, Topic, store};
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::call::{Call, Reply, paginate};
use super::vm_view::{as_asked, queue_entry, view};
use super::{Api, vm_image, vm_spec};
use crate::hosts::links::Chunks;
use crate::hosts::traces;
use crate::leader::Leader;

#[tonic::async_trait]
impl VmService for Api {
    type WatchVmStream = BoxStream<'static, Result<Vm, Status>>;
    type ConnectVmStream = Chunks;
    type ReadVmLogStream = Chunks;

    async fn create_vm(&self, request: Request<CreateVmRequest>) -> Reply<Vm> {
        let call = self.call(request)?;
        let id = call.once(async |request| {
            call.leader.placer.place(request, Wish::Create(vec![call.new_vm(&call.message)?])).await
        });
        call.reply_with_vm(&id.await?)
    }

    async fn create_vms(&self, request: Request<CreateVmsRequest>) -> Reply<CreateVmsResponse> {
        let call = self.call(request)?;
        let ids =
            call.once(async |request| call.leader.placer.place(request, Wish::Create(call.new_vms()?)).await).await?;
        let one = |state: &State, id| state.compute.vms.require(id).map(|vm| view(state, vm));
        call.reply(|state| {
            Ok(CreateVmsResponse { vms: ids.split(',').map(|id| one(state, id)).collect::<Result<_, _>>()? })
        })
    }

    async fn preview_vms(&self, request: Request<CreateVmsRequest>) -> Reply<Preview> {
        self.call(request)?.preview().await.map(Response::new)
    }

    async fn list_queue(&self, request: Request<ListQueueRequest>) -> Reply<ListQueueResponse> {
        let Call { leader, caller, message } = self.call(request)?;
        let only = (!caller.sees_whole_cloud()).then_some(caller.tenant);
        let look = leader.placer.look(move |state, _, line| {
            let from = |first: &str| {
                let waiting = (1..).zip(&line.waiting).skip(first.parse::<usize>().unwrap_or(0).saturating_sub(1));
                let found =
                    waiting.filter_map(|(position, (id, cause))| Some((position, state.compute.vms.get(id)?, cause)));
                found.filter(|(_, vm, _)| {
                    vm.is_in_line() && only.as_ref().is_none_or(|tenant| tenant.as_str() == vm.tenant_id)
                })
            };
            let (page, next_page_token) =
                paginate(&message.page, from, |(position, ..): &(u32, _, _)| position.to_string());
            let entries =
                page.into_iter().map(|(position, vm, cause)| queue_entry(state, position, vm, cause)).collect();
            ListQueueResponse { entries, next_page_token }
        });
        look.await.map(Response::new)
    }

    async fn get_vm(&self, request: Request<GetVmRequest>) -> Reply<Vm> {
        let call = self.call(request)?;
        call.reply_with_vm(&call.message.vm)
    }

    async fn get_vm_spec(&self, request: Request<GetVmSpecRequest>) -> Reply<CreateVmRequest> {
        let call = self.call(request)?;
        call.reply(|state| {
            let vm = state.compute.vms.find(call.tenant(), &call.message.vm)?;
            let spec = vm.shelved.as_ref().and_then(|it| it.spec.as_ref()).unwrap_or(vm.spec());
            Ok(CreateVmRequest { name: vm.name.clone(), ..as_asked(state, spec, vm.node()) })
        })
    }

    async fn get_gpu_use(&self, request: Request<GetGpuUseRequest>) -> Reply<GpuUse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let vm = state.compute.vms.find(call.tenant(), &call.message.vm)?;
            let host = state.fleet.hosts.get(&(&vm.host_id).into()).filter(|_| vm.claim() == Claim::Held);
            let trace = |address: &String| {
                let percents = call
                    .leader
                    .traces
                    .read(vm.id(), address, |it| it.percents.iter().map(|it| i32::from(*it)).collect());
                let health = call.leader.links.health(&host?.id(), &host?.gpu(address)?.id);
                Some(gpu_use::Trace {
                    address: address.clone(),
                    utilization_percent: percents.unwrap_or_default(),
                    health,
                })
            };
            Ok(GpuUse { interval_s: traces::INTERVAL_S, gpus: vm.gpus.iter().filter_map(trace).collect() })
        })
    }

    async fn list_vms(&self, request: Request<ListVmsRequest>) -> Reply<ListVmsResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| state.compute.vms.in_scope(call.tenant(), first).map(|vm| view(state, vm));
            let (vms, next_page_token) = paginate(&call.message.page, from, |vm| vm.name.clone());
            Ok(ListVmsResponse { vms, next_page_token })
        })
    }

    async fn watch_vm(&self, request: Request<WatchVmRequest>) -> Reply<Self::WatchVmStream> {
        let call = self.call(request)?;
        let id = self.core.read(|state| state.compute.vms.find(call.tenant(), &call.message.vm).map(Object::id))?;
        Ok(Response::new(
            call.watch(Topic::Vm(id.clone()), move |state| Some(view(state, state.compute.vms.get(&id)?))),
        ))
    }

    async fn update_vm(&self, request: Request<UpdateVmRequest>) -> Reply<Vm> {
        let call = self.call(request)?;
        let id = call.commit(|state| {
            let vm = call.own_vm(state, &call.message.vm)?;
            let spec = Some(vm_spec::updated(state, &call.caller, vm.spec(), &call.message)?);
            vm_image::check_suits(state, &store::Vm { spec: spec.clone(), ..vm.clone() })?;
            Ok(Action::UpdateVm(store::UpdateVm { id: vm.id.clone(), old_spec: vm.spec.clone(), spec }))
        });
        call.reply_with_vm(&id.await?)
    }

    async fn start_vm(&self, request: Request<StartVmRequest>) -> Reply<Vm> {
        let call = self.call(request)?;
        let id = call.once(async |request| {
            let id = self.core.read(|state| call.own_vm(state, &call.message.vm).map(Object::id))?;
            let StartVmRequest { queue, for_files, accept_price_micros, accept_disk_price_micros, .. } = call.message;
            let accepted = store::PriceLimit {
                price_micros: money::checked("--accept-price", accept_price_micros, money::MAX_PRICE)?,
                disk_price_micros: money::checked("--accept-disk-price", accept_disk_price_micros, money::MAX_PRICE)?,
            };
            let accepted_prices = (accepted != store::PriceLimit::default()).then_some(accepted);
            call.leader.placer.place(request, Wish::Start { id, queue, for_files, accepted_prices }).await
        });
        call.reply_with_vm(&id.await?)
    }

    async fn stop_vm(&self, request: Request<StopVmRequest>) -> Reply<Vm> {
        let call = self.call(request)?;
        let stop = |id| Action::StopVm(store::StopVm { id, force: call.message.force });
        call.reply_with_vm(&call.act_on_vm(&call.message.vm, stop).await?)
    }

    async fn reboot_vm(&self, request: Request<RebootVmRequest>) -> Reply<Vm> {
        let call = self.call(request)?;
        call.reply_with_vm(&call.act_on_vm(&call.message.vm, Action::RebootVm).await?)
    }

    async fn preempt_vm(&self, request: Request<PreemptVmRequest>) -> Reply<Vm> {
        let call = self.call(request)?;
        call.reply_with_vm(&call.act_on_vm(&call.message.vm, Action::PreemptVm).await?)
    }

    async fn move_vm(&self, request: Request<MoveVmRequest>) -> Reply<Vm> {
        let call = self.call(request)?;
        let MoveVmRequest { vm, host, cancel } = &call.message;
        call.reply_with_vm(
            &call.commit(|state| call.plan_move(state, &call.own_vm(state, vm)?.id, host, *cancel)).await?,
        )
    }

    async fn delete_vm(&self, request: Request<DeleteVmRequest>) -> Reply<DeleteVmResponse> {
        let call = self.call(request)?;
        let id = call.commit(|state| {
            let vm = call.own_vm(state, &call.message.vm)?;
            if let Some(job) = state.compute.jobs.get(&(&vm.job_id).into()) {
                return Err(Status::failed_precondition(format!(
                    "the VM {} holds the log and the files of a job; `gcloudctl job delete {}` deletes both",
                    vm.name, job.name
                )));
            }
            Ok(Action::DeleteVm(vm.id.clone()))
        });
        Ok(Response::new(DeleteVmResponse { id: id.await? }))
    }

    async fn connect_vm(&self, request: Request<Streaming<ConnectVmRequest>>) -> Reply<Chunks> {
        let Call { leader, caller, message: mut messages } = self.call(request)?;
        let call = Call { leader, caller, message: () };
        let first = messages.message().await?.unwrap_or_default();
        let target = match first.target() {
            connect_vm_request::Target::Ssh => Target::Ssh,
            connect_vm_request::Target::Console => Target::Console,
            _ => return Err(Status::invalid_argument("the first message must give the target: SSH or CONSOLE")),
        };
        // sshd decides who logs in, but the console asks for no password.
        let vm = self.core.read(|state| match target {
            Target::Console => call.own_vm(state, &first.vm).cloned(),
            _ => Ok(state.compute.vms.find(call.tenant(), &first.vm)?.clone()),
        })?;
        call.witness(store::Happening::to(&vm.owned(), &target.as_str_name().to_lowercase())).await?;
        let to_guest = stream::iter([Ok(first)]).chain(messages).map_ok(|message| Chunk { data: message.data });
        call.leader.open_vm(vm, target, to_guest.boxed()).await
    }

    async fn read_vm_log(&self, request: Request<ReadVmLogRequest>) -> Reply<Chunks> {
        let call = self.call(request)?;
        let target = if call.message.follow { Target::FollowLog } else { Target::Log };
        let vm = self.core.read(|state| state.compute.vms.find(call.tenant(), &call.message.vm).cloned())?;
        call.leader.open_vm(vm, target, stream::pending().boxed()).await
    }
}

impl Leader {
    async fn open_vm(&self, vm: store::Vm, target: Target, to_guest: Chunks) -> Reply<Chunks> {
        let reads_log = matches!(target, Target::Log | Target::FollowLog);
        if reads_log && !vm.has_disk() {
            return Ok(Response::new(stream::empty().boxed()));
        }
        if !reads_log && vm.claim() != Claim::Held {
            return Err(vm.wrong_state("reached", &format!("start it with `gcloudctl vm start {}`", vm.name)).into());
        }
        let open = Open { vm_id: vm.id, target: target.into(), ..Open::default() };
        self.links.open((&vm.host_id).into(), open, to_guest).await.map(Response::new)
    }
}

impl<T: Message> Call<T> {
    pub(super) fn own_vm<'a>(&self, state: &'a State, name: &str) -> Result<&'a store::Vm, Status> {
        let vm = state.compute.vms.find(self.tenant(), name)?;
        self.caller.check_owns(state, &vm.owned()).map(|()| vm)
    }

    async fn act_on_vm(&self, name: &str, action: impl FnOnce(String) -> Action) -> Result<String, Status> {
        self.commit(|state| Ok(action(self.own_vm(state, name)?.id.clone()))).await
    }

    fn reply_with_vm(&self, name: &str) -> Reply<Vm> {
        self.reply(|state| Ok(view(state, state.compute.vms.find(self.tenant(), name)?)))
    }
}
