//! The pages that show what a guest has written: a VM's console log, and a job's page with its output.

use std::time::Duration;

use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::text::printable;
use maud::{Markup, html};
use tonic::{Status, Streaming};

use super::{Page, jobs, vms};
use crate::context::PageContext;
use crate::{Result, cells, widgets};

const MAX_BYTES: usize = 64 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Renders the end of a log, or the reason why it cannot be read.
async fn render_log_tail<T>(open: impl Future<Output = Result<Streaming<T>>>, data: fn(T) -> Vec<u8>) -> Markup {
    let read = async {
        let mut chunks = open.await?;
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.message().await? {
            bytes.extend(data(chunk));
            bytes.drain(..bytes.len().saturating_sub(MAX_BYTES));
        }
        Ok(printable(&String::from_utf8_lossy(&bytes)))
    };
    let timed_out = |_| Err(Status::unavailable("the VM's host is slow to answer; this page keeps trying"));
    match tokio::time::timeout(READ_TIMEOUT, read).await.unwrap_or_else(timed_out) {
        Ok(text) if text.trim().is_empty() => html! { div.empty { "Nothing has been written yet." } },
        Ok(text) => html! { pre.log tabindex="0" data-follow { (text) } },
        Err(failure) => html! { div.empty { (widgets::sentence(failure.message())) } },
    }
}

fn full_log_hint(context: &PageContext, arguments: &str) -> Markup {
    html! {
        p.note { "This page shows at most the last " (MAX_BYTES >> 10) " KiB. For more, run:" }
        (widgets::copyable_command(&context.cli_command(arguments)))
    }
}

pub async fn vm_log_page(context: &PageContext<'_>, name: &str) -> Result<Page> {
    let vm = call!(context.client, VmServiceClient.get_vm, GetVmRequest { vm: name.to_owned(), estimate_start: false })
        .await?;
    let open =
        call!(context.client, VmServiceClient.read_vm_log, ReadVmLogRequest { vm: vm.id.clone(), follow: false });
    let log = render_log_tail(open, |chunk| chunk.data).await;
    let body = html! { (log) (full_log_hint(context, &format!("vm logs {}", vm.name))) };
    Ok(Page::new(&format!("Console log of {}", vm.name), body)
        .with_actions(html! { (vms::link(context, &vm.name)) (vms::state_cell(&vm)) })
        .with_slow_refresh())
}

pub async fn job_page(context: &PageContext<'_>, name: &str) -> Result<Page> {
    let job =
        call!(context.client, JobServiceClient.get_job, GetJobRequest { job: name.to_owned(), estimate_start: false })
            .await?;
    let node = context.request.query.get("node").parse().unwrap_or(0);
    let request =
        ReadJobLogRequest { job: job.id.clone(), node, offset: 0, follow: false, tail_bytes: MAX_BYTES as u32 };
    let log = if job.array.is_some() {
        jobs::task_table(context, &job).await?
    } else {
        render_log_tail(call!(context.client, JobServiceClient.read_job_log, request), |output| output.data).await
    };
    let nodes = html! { @for vm in job.nodes.iter().filter(|name| !name.is_empty()) { (vms::link(context, vm)) " " } };
    let exit_code = job.exit_code.map(|code| code.to_string()).unwrap_or_default();
    let body = html! {
        (widgets::facts(
            ["State", "Command", "Container", "GPUs of each node", "Nodes", "Exit code", "Owner", "Created"],
            cells![
                jobs::state_cell(&job),
                jobs::command_cell(&job),
                job.container,
                vms::format_gpu_request(&job.gpu_request),
                nodes,
                exit_code,
                job.owner,
                widgets::relative_time(job.create_time),
            ],
        ))
        h2 { @if job.array.is_some() { "Tasks" } @else { "Output" } }
        @if job.nodes.len() > 1 {
            p.tabs { @for rank in 0..job.nodes.len() as u32 {
                @let link = context.link_with_query(&context.request.path, &[("node", &rank.to_string())]);
                a href=(link) aria-current=[(rank == node).then_some("true")] { "Node " (rank) }
            } }
        }
        (log)
        (full_log_hint(context, &format!("job logs {}", job.name)))
    };
    Ok(Page::new(&job.name, body).with_actions(jobs::action_button(context, &job)).with_slow_refresh())
}
