//! The commands that act on several jobs at once: `job wait`, `rerun`, `cancel` and `delete`.

use std::time::{Duration, Instant};

use gpucloud_api::unix_ms;
use gpucloud_api::v1::job::State;
use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::{CancelJobRequest, DeleteJobRequest, Job, ListJobsRequest, RerunJobRequest};
use gpucloud_client::{call, list};

use super::follow;
use crate::error::{Exit, Result};
use crate::lists::FilterFlags;
use crate::session::Session;
use crate::status;
use crate::wait::WaitFlags;

const MAX_NAMES_IN_A_MESSAGE: usize = 10;

#[derive(clap::Args)]
pub struct Selection {
    /// The jobs' names or ids; or else give a filter, which takes only your own jobs unless it has --user
    #[arg(value_name = "JOB", required_unless_present_any = ["state", "user", "label"], conflicts_with_all = ["state", "user", "label"])]
    jobs: Vec<String>,
    #[command(flatten)]
    filter: FilterFlags,
}

fn list_names<'a>(jobs: impl IntoIterator<Item = &'a Job>) -> String {
    let names: Vec<_> = jobs.into_iter().map(|job| job.name.as_str()).collect();
    match names.split_at_checked(MAX_NAMES_IN_A_MESSAGE) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

impl Selection {
    /// Returns the jobs, the oldest first, so that each comes after the jobs that it waits for. All names are looked up
    /// before anything is done, so that a mistyped name changes nothing.
    async fn find(&self, session: &Session) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for name in &self.jobs {
            jobs.push(super::get(session, name).await?);
        }
        if self.jobs.is_empty() {
            let mut request = super::list_request(&self.filter)?;
            if request.owner.trim().is_empty() {
                request.owner = status::get(session).await?.user;
            }
            jobs = list!(session.client, JobServiceClient.list_jobs, ListJobsRequest, jobs, request).await?;
        }
        jobs.sort_by_key(|job| (job.create_time.map(unix_ms), job.task_index, job.id.clone()));
        jobs.dedup_by(|job, other| job.id == other.id);
        Ok(jobs)
    }

    fn print(&self, session: &Session, jobs: &[Job]) -> Result {
        match jobs {
            [only] if self.jobs.len() == 1 => session.output.print_one(only),
            _ => session.output.print_list(jobs, "No job matches."),
        }
    }

    pub async fn wait(&self, session: &Session, timeout: Option<Duration>) -> Result {
        let ended = wait_for_all(session, self.find(session).await?, timeout).await?;
        self.print(session, &ended)?;
        let others: Vec<_> = ended.iter().filter(|job| job.state() != State::Succeeded).collect();
        match others[..] {
            [] => Ok(()),
            [only] => Err(Exit::Failed
                .because(format!("the job {} did not succeed: {}", only.name, only.reason))
                .with_code(only.exit_code)),
            _ => Err(Exit::Failed.because(format!("these jobs did not succeed: {}", list_names(others)))),
        }
    }

    pub async fn rerun(&self, session: &Session) -> Result {
        let mut jobs = Vec::new();
        for Job { id, .. } in self.find(session).await? {
            jobs.push(call!(session.client, JobServiceClient.rerun_job, RerunJobRequest { job: id }).await?);
        }
        self.print(session, &jobs)
    }

    /// The newest job goes first, so that no job is started by the end of another that is cancelled with it.
    pub async fn cancel(&self, session: &Session, wait_flags: WaitFlags) -> Result {
        let mut jobs = self.find(session).await?;
        if self.jobs.is_empty() {
            jobs.retain(|job| job.end_time.is_none());
            if !jobs.is_empty() {
                session.output.confirm(&format!("cancel {}", list_names(&jobs)))?;
            }
        }
        for job in jobs.iter_mut().rev() {
            *job = call!(session.client, JobServiceClient.cancel_job, CancelJobRequest { job: job.id.clone() }).await?;
        }
        if !wait_flags.no_wait {
            jobs = wait_for_all(session, jobs, wait_flags.timeout).await?;
        }
        self.print(session, &jobs)
    }

    pub async fn delete(&self, session: &Session) -> Result {
        let jobs = self.find(session).await?;
        match &jobs[..] {
            [] => return self.print(session, &jobs),
            [only] => {
                session.output.confirm(&format!("delete the job {}, with its log and all of its files", only.name))?
            }
            _ => session
                .output
                .confirm(&format!("delete {}, with their logs and all of their files", list_names(&jobs)))?,
        }
        let mut replies = Vec::new();
        for job in jobs.into_iter().rev() {
            replies.push(call!(session.client, JobServiceClient.delete_job, DeleteJobRequest { job: job.id }).await?);
        }
        match &replies[..] {
            [only] if self.jobs.len() == 1 => session.output.print_if_json(only),
            several => session.output.print_if_json(several),
        }
    }
}

async fn wait_for_all(session: &Session, jobs: Vec<Job>, timeout: Option<Duration>) -> Result<Vec<Job>> {
    let start = Instant::now();
    let mut ended = Vec::new();
    for job in jobs {
        let remaining =
            if ended.is_empty() { timeout } else { timeout.map(|limit| limit.saturating_sub(start.elapsed())) };
        ended.push(follow::follow_to_end(session, job, None, remaining).await?);
    }
    Ok(ended)
}
