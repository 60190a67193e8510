//! `gcloudctl job`. A job is a command that gets its own VMs, and gives their GPUs back when it ends.

mod copy;
mod follow;
mod git;
mod show;
mod start;
mod workdir;

use clap::Subcommand;
use follow::LogPrinter;
use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::{CancelJobRequest, DeleteJobRequest, GetJobRequest, Job, ListJobsRequest};
use gpucloud_client::{call, list};

use crate::error::Result;
use crate::session::Session;
use crate::ssh;
use crate::wait::WaitFlags;

#[derive(Subcommand)]
pub enum Command {
    /// Run a command on new VMs once there is room, show its output, and exit with its exit code
    #[command(visible_alias = "create")]
    Run(Box<start::Args>),
    /// List the tenant's jobs, including those that ended in the last seven days
    #[command(visible_alias = "ls")]
    List,
    /// Show a job's state, command and VMs
    Get {
        /// The job's name or id
        job: String,
    },
    /// Print a job's output, from all of its runs
    Logs {
        /// The job's name or id
        job: String,
        /// Keep printing until the job ends
        #[arg(short, long)]
        follow: bool,
        /// Print only the output of the node with this rank; the first node is 0
        #[arg(long, value_name = "RANK")]
        node: Option<u32>,
    },
    /// Copy files to or from a running or ended job; write the job's side as JOB:PATH, relative to its working
    /// directory
    Cp {
        #[command(flatten)]
        copy: ssh::CopyArgs,
        /// The rank of the node to copy to or from; the first node is 0
        #[arg(long, value_name = "RANK", default_value_t = 0)]
        node: usize,
    },
    /// Stop a job and free its GPUs; its log and its files are kept
    Cancel {
        /// The job's name or id
        job: String,
        #[command(flatten)]
        wait_flags: WaitFlags,
    },
    /// Delete a job with its log and its files
    #[command(visible_alias = "rm")]
    Delete {
        /// The job's name or id
        job: String,
    },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Run(args) => start::run(*args, session).await,
        Command::List => output.print_list(
            &list!(client, JobServiceClient.list_jobs, ListJobsRequest, jobs).await?,
            "There is no job. Run one: gcloudctl job run --gpu any -- nvidia-smi",
        ),
        Command::Get { job } => output.print_one(&get(session, &job).await?),
        Command::Logs { job, follow, node } => {
            let job = get(session, &job).await?;
            let destination = if output.is_json() { follow::LogTarget::Memory } else { follow::LogTarget::Streams };
            let printer = LogPrinter::new(&job, node, destination)?;
            if follow {
                follow::follow_to_end(session, job, Some(&printer), None).await?;
            } else {
                printer.print_so_far(session, &job).await?;
            }
            output.print_if_json(&printer.into_json())
        }
        Command::Cp { copy, node } => copy::run(session, &copy, node).await,
        Command::Cancel { job, wait_flags } => {
            let mut job = call!(client, JobServiceClient.cancel_job, CancelJobRequest { job }).await?;
            if !wait_flags.no_wait {
                job = follow::follow_to_end(session, job, None, wait_flags.timeout).await?;
            }
            output.print_one(&job)
        }
        Command::Delete { job } => {
            let job = get(session, &job).await?;
            output.confirm(&format!("delete the job {}, with its log and all of its files", job.name))?;
            let deleted = call!(client, JobServiceClient.delete_job, DeleteJobRequest { job: job.id }).await?;
            output.print_if_json(&deleted)
        }
    }
}

async fn get(session: &Session, job: &str) -> Result<Job> {
    Ok(call!(session.client, JobServiceClient.get_job, GetJobRequest { job: job.to_owned() }).await?)
}
