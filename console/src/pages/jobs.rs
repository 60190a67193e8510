//! The Jobs and queue page, and the pieces that a single job's page shares with it.

use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use maud::{Markup, html};

use super::{Page, vms};
use crate::context::PageContext;
use crate::{Result, cells, widgets};

pub fn state_cell(job: &Job) -> Markup {
    html! {
        (widgets::badge(job.state().as_str_name()))
        (widgets::tag(job.simulated, "simulated"))
        (widgets::small_note(&job.reason))
    }
}

pub fn command_cell(job: &Job) -> Markup {
    const MAX_CHARS: usize = 200;
    let line = Vec::from_iter(job.command.iter().map(|word| widgets::shell_quote(word))).join(" ");
    html! { code { (String::from_iter(line.chars().take(MAX_CHARS))) @if line.chars().count() > MAX_CHARS { "…" } } }
}

/// Renders Cancel for an active job. An ended job gets Delete, but only in the list, since its own page would be gone.
pub fn action_button(context: &PageContext, job: &Job) -> Markup {
    match job.end_time {
        _ if !context.may_change(&job.owner) => html! {},
        None => context.confirm_button("cancel-job", &job.id, "Cancel", &format!("Cancel {}?", job.name)),
        Some(_) if context.request.path != "/jobs" => html! {},
        Some(_) => context.confirm_button(
            "delete-job",
            &job.id,
            "Delete",
            &format!("Delete {}, its log and its files?", job.name),
        ),
    }
}

/// Renders the first page of an array's tasks.
pub async fn task_table(context: &PageContext<'_>, array: &Job) -> Result<Markup> {
    let request = ListJobsRequest { array: array.id.clone(), ..ListJobsRequest::default() };
    let reply = call!(context.client, JobServiceClient.list_jobs, request).await?;
    let row = |task: &Job| {
        let name = html! { a href=(context.link(&format!("/jobs/{}", task.name))) { (task.name) } };
        cells![name, state_cell(task), task.exit_code.map(|code| code.to_string()).unwrap_or_default()]
    };
    Ok(html! {
        (widgets::table(["Name", "State", "Exit code"], reply.jobs.iter().map(row), "The array has no task yet."))
        @if !reply.next_page_token.is_empty() {
            (widgets::advice("To list all tasks:", &context.cli_command(&format!("job list {}", array.name))))
        }
    })
}

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    let mut jobs = list!(context.client, JobServiceClient.list_jobs, ListJobsRequest, jobs).await?;
    let queue = list!(context.client, VmServiceClient.list_queue, ListQueueRequest, entries).await?;
    jobs.sort_by_key(|job| std::cmp::Reverse(job.create_time.map(gpucloud_api::unix_ms)));
    let job_row = |job: &Job| {
        let name = html! {
            a href=(context.link(&format!("/jobs/{}", job.name))) { (job.name) }
            (widgets::tag(job.spot, "spot"))
        };
        let created = widgets::relative_time(job.create_time);
        cells![
            name,
            state_cell(job),
            command_cell(job),
            vms::format_gpu_request(&job.gpu_request),
            job.owner,
            created,
            action_button(context, job)
        ]
    };
    let queue_row = |entry: &QueueEntry| {
        let name = html! {
            (vms::link(context, &entry.name))
            (widgets::tag(entry.spot, "spot"))
            @if entry.vms.len() > 1 { " and " (entry.vms.len() - 1) " more" }
        };
        cells![
            entry.position,
            name,
            vms::format_gpu_request(&entry.gpu_request),
            entry.owner,
            entry.priority,
            widgets::relative_time(entry.queue_time),
            widgets::prose(&entry.waiting_for)
        ]
    };
    let advice = widgets::advice(
        "There is no job. To run a command on a GPU of its own:",
        &(context.cli_command("job run --gpu any") + " -- nvidia-smi"),
    );
    let body = html! {
        h2 { "Jobs" }
        (widgets::table(["Name", "State", "Command", "GPUs", "Owner", "Created", ""], jobs.iter().map(job_row), advice))
        h2 { "Queue" }
        (widgets::table(
            ["Position", "VM", "GPUs", "Owner", "Priority", "Since", "Waits for"],
            queue.iter().map(queue_row),
            "The queue is empty. When there is no room, jobs wait here, and so do VMs created with --queue.",
        ))
    };
    Ok(Page::new("Jobs and queue", body))
}
