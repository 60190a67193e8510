//! What a guest has written: a VM's console, and a job's output.

use std::time::Duration;

use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::text::printable;
use maud::{Markup, html};
use tonic::{Status, Streaming};

use super::{Page, jobs, vms};
use crate::visit::Visit;
use crate::{Result, cells, parts};

const MAX_BYTES: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// Its end, or why there is none.
async fn tail<T>(open: impl Future<Output = Result<Streaming<T>>>, data: fn(T) -> Vec<u8>) -> Markup {
    let read = async {
        let (mut chunks, mut bytes) = (open.await?, Vec::new());
        while let Some(chunk) = chunks.message().await? {
            bytes.extend(data(chunk));
            bytes.drain(..bytes.len().saturating_sub(MAX_BYTES));
        }
        Ok(printable(&String::from_utf8_lossy(&bytes)))
    };
    match tokio::time::timeout(PATIENCE, read)
        .await
        .unwrap_or_else(|_| Err(Status::unavailable("its host is slow to answer")))
    {
        Ok(text) if text.trim().is_empty() => html! { div.empty { "Nothing has been written yet." } },
        Ok(text) => html! { pre.log tabindex="0" data-follow { (text) } },
        Err(failure) => html! { div.empty { (parts::sentence(failure.message())) } },
    }
}

fn how_to_get_all(visit: &Visit, arguments: &str) -> Markup {
    html! { p.note { "This is at most the last " (MAX_BYTES >> 10) " KiB. For more:" } (parts::command(&visit.command(arguments))) }
}

pub async fn of_vm(visit: &Visit<'_>, name: &str) -> Result<Page> {
    let vm = call!(visit.client, VmServiceClient.get_vm, GetVmRequest { vm: name.to_owned() }).await?;
    let open = call!(visit.client, VmServiceClient.read_vm_log, ReadVmLogRequest { vm: vm.id.clone(), follow: false });
    let log = tail(open, |chunk| chunk.data).await;
    let body = html! { (log) (how_to_get_all(visit, &format!("vm logs {}", vm.name))) };
    Ok(Page::new(&format!("Console log of {}", vm.name), body)
        .with(html! { (vms::link(visit, &vm.name)) (vms::state(&vm)) })
        .slow())
}

pub async fn of_job(visit: &Visit<'_>, name: &str) -> Result<Page> {
    let job = call!(visit.client, JobServiceClient.get_job, GetJobRequest { job: name.to_owned() }).await?;
    let node = visit.request.query.get("node").parse().unwrap_or(0);
    let request =
        ReadJobLogRequest { job: job.id.clone(), node, offset: 0, follow: false, tail_bytes: MAX_BYTES as u32 };
    let log = tail(call!(visit.client, JobServiceClient.read_job_log, request), |output| output.data).await;
    let nodes = html! { @for vm in job.nodes.iter().filter(|it| !it.is_empty()) { (vms::link(visit, vm)) " " } };
    let exit_code = job.exit_code.map(|code| code.to_string()).unwrap_or_default();
    let body = html! {
        (parts::facts(
            ["State", "Command", "Container", "GPUs of each node", "Nodes", "Exit code", "Owner", "Created"],
            cells![jobs::state(&job), jobs::command(&job), job.container, vms::wish(&job.gpu_request), nodes, exit_code, job.owner, parts::relative(job.create_time)],
        ))
        h2 { "Output" }
        @if job.nodes.len() > 1 {
            p.tabs { @for rank in 0..job.nodes.len() as u32 {
                a href=(visit.link_with(&visit.request.path, &[("node", &rank.to_string())])) aria-current=[(rank == node).then_some("true")] { "Node " (rank) }
            } }
        }
        (log)
        (how_to_get_all(visit, &format!("job logs {}", job.name)))
    };
    Ok(Page::new(&job.name, body).with(jobs::button(visit, &job)).slow())
}
