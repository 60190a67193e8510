use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use maud::{Markup, html};

use super::{Page, vms};
use crate::visit::Visit;
use crate::{Result, cells, parts};

pub fn state(job: &Job) -> Markup {
    html! { (parts::badge(job.state().as_str_name())) (parts::tag(job.simulated, "simulated")) (parts::aside(&job.reason)) }
}

pub fn command(job: &Job) -> Markup {
    const MAX_CHARS: usize = 200;
    let line = Vec::from_iter(job.command.iter().map(|it| parts::word(it))).join(" ");
    html! { code { (String::from_iter(line.chars().take(MAX_CHARS))) @if line.chars().count() > MAX_CHARS { "…" } } }
}

pub fn button(visit: &Visit, job: &Job) -> Markup {
    match job.end_time {
        _ if !visit.may_change(&job.owner) => html! {},
        None => visit.risky_button("cancel-job", &job.id, "Cancel", &format!("Cancel {}?", job.name)),
        Some(_) if visit.request.path != "/jobs" => html! {},
        Some(_) => {
            visit.risky_button("delete-job", &job.id, "Delete", &format!("Delete {}, its log and its files?", job.name))
        }
    }
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let mut jobs = list!(visit.client, JobServiceClient.list_jobs, ListJobsRequest, jobs).await?;
    let queue = list!(visit.client, VmServiceClient.list_queue, ListQueueRequest, entries).await?;
    jobs.sort_by_key(|job| std::cmp::Reverse(job.create_time.map(gpucloud_api::unix_ms)));
    let job = |it: &Job| {
        let name =
            html! { a href=(visit.link(&format!("/jobs/{}", it.name))) { (it.name) } (parts::tag(it.spot, "spot")) };
        cells![
            name,
            state(it),
            command(it),
            vms::wish(&it.gpu_request),
            it.owner,
            parts::relative(it.create_time),
            button(visit, it)
        ]
    };
    let entry = |it: &QueueEntry| {
        let name = html! { (vms::link(visit, &it.name)) (parts::tag(it.spot, "spot")) @if it.vms.len() > 1 { " and " (it.vms.len() - 1) " more" } };
        cells![
            it.position,
            name,
            vms::wish(&it.gpu_request),
            it.owner,
            it.priority,
            parts::relative(it.queue_time),
            parts::prose(&it.waiting_for)
        ]
    };
    let advice = parts::advice(
        "There is no job. To run a command on a GPU of its own:",
        &(visit.command("job run --gpu any") + " -- nvidia-smi"),
    );
    let body = html! {
        h2 { "Jobs" }
        (parts::table(["Name", "State", "Command", "GPUs", "Owner", "Created", ""], jobs.iter().map(job), advice))
        h2 { "Queue" }
        (parts::table(
            ["Position", "VM", "GPUs", "Owner", "Priority", "Since", "Waits for"],
            queue.iter().map(entry),
            "Nothing waits. Jobs, and VMs that may queue, wait here when there is no room.",
        ))
    };
    Ok(Page::new("Jobs and queue", body))
}
