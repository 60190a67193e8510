//! Starting and stopping a VM, and waiting for it.

use gpucloud_api::v1::cluster_node::Step;
use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{GetVmRequest, StartVmRequest, StopVmRequest, Vm};
use gpucloud_client::call;
use gpucloud_common::text::describe;
use tonic::Status;

use super::cluster;
use crate::job::{Job, Result};

pub async fn get(job: &Job<'_>, id: &str) -> Result<Vm> {
    call!(job.client, VmServiceClient.get_vm, GetVmRequest { vm: id.to_owned() }).await
}

/// Or on its way there.
pub fn is_up(vm: &Vm) -> bool {
    matches!(vm.state(), State::Queued | State::Starting | State::Running | State::Unknown)
}

fn progress(vm: &Vm) -> String {
    describe(&vm.name, vm.state().as_str_name(), &vm.reason)
}

async fn joining(job: &Job<'_>, vm: &Vm) -> Result<Option<String>> {
    if vm.cluster.is_empty() || vm.simulated {
        return Ok(None);
    }
    let node = cluster::get(job, &vm.cluster).await?.nodes.into_iter().find(|node| node.vm_id == vm.id);
    Ok(node.filter(|it| it.step() != Step::Ready).map(|it| describe("its node", it.step().as_str_name(), &it.reason)))
}

pub async fn until_up(job: &Job<'_>, id: &str) -> Result {
    job.wait(async || {
        let vm = get(job, id).await?;
        let awaited = match vm.state() {
            _ if !vm.driver_error.is_empty() => return Err(Status::aborted(progress(&vm))),
            State::Failed => return Err(Status::aborted(format!("{}\n{}", progress(&vm), vm.console_tail).trim_end())),
            State::Running => joining(job, &vm).await?,
            _ if is_up(&vm) => Some(progress(&vm)),
            // As after a preemption. An error would taint it, and the next apply would destroy its disk.
            _ => {
                job.warn([progress(&vm)]);
                None
            }
        };
        job.warn(vm.warnings.iter().filter(|_| awaited.is_none()).map(|warning| format!("{}: {warning}", vm.name)));
        Ok(awaited)
    })
    .await
}

async fn until_settled(job: &Job<'_>, id: &str) -> Result {
    let is_leaving = |vm: &Vm| matches!(vm.state(), State::Stopping | State::Preempting | State::Unknown);
    job.wait(async || Ok(Some(get(job, id).await?).filter(is_leaving).as_ref().map(progress))).await
}

pub async fn until_gone(job: &Job<'_>, id: &str) -> Result {
    job.wait_until_gone(async || Ok(progress(&get(job, id).await?))).await
}

pub async fn start(job: &Job<'_>, id: &str, queue: bool) -> Result {
    until_settled(job, id).await?;
    call!(job.client, VmServiceClient.start_vm, StartVmRequest { vm: id.to_owned(), queue, ..Default::default() })
        .await?;
    until_up(job, id).await
}

pub async fn stop(job: &Job<'_>, id: &str) -> Result {
    call!(job.client, VmServiceClient.stop_vm, StopVmRequest { vm: id.to_owned(), force: false }).await?;
    until_settled(job, id).await
}
