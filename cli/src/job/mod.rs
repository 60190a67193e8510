//! `gcloudctl job`.

mod copy;
mod follow;
mod show;
mod start;
mod workdir;

use clap::Subcommand;
use follow::Printer;
use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::{CancelJobRequest, DeleteJobRequest, GetJobRequest, Job, ListJobsRequest};
use gpucloud_client::{call, list};

use crate::error::Result;
use crate::session::Session;
use crate::ssh;
use crate::wait::Waiting;

#[derive(Subcommand)]
pub enum Command {
    /// Queue a command, show its output, and return its exit code
    #[command(visible_alias = "create")]
    Run(Box<start::Args>),
    /// List the tenant's jobs, those of the last seven days too
    #[command(visible_alias = "ls")]
    List,
    /// Show one job
    Get { job: String },
    /// Print what a job's command has written, in all of its runs
    Logs {
        job: String,
        /// Keep printing until the job ends
        #[arg(short, long)]
        follow: bool,
        /// Only that of the node with this rank
        #[arg(long, value_name = "RANK")]
        node: Option<u32>,
    },
    /// Copy files from or to a job, running or ended; write its side as JOB:PATH, within its working directory
    Cp {
        #[command(flatten)]
        copy: ssh::Copy,
        #[arg(long, value_name = "RANK", default_value_t = 0)]
        node: usize,
    },
    /// End a job; its log and its files stay
    Cancel {
        job: String,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Delete a job with its log and its files
    #[command(visible_alias = "rm")]
    Delete { job: String },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Run(args) => start::run(*args, session).await,
        Command::List => output.list(
            &list!(client, JobServiceClient.list_jobs, ListJobsRequest, jobs).await?,
            "There is no job. Run one: gcloudctl job run --gpu any -- nvidia-smi",
        ),
        Command::Get { job } => output.one(&get(session, &job).await?),
        Command::Logs { job, follow, node } => {
            let job = get(session, &job).await?;
            let printer =
                Printer::new(&job, node, if output.is_json() { follow::To::Memory } else { follow::To::Streams })?;
            match follow {
                true => drop(follow::until_end(session, job, Some(&printer), None).await?),
                false => printer.catch_up(session, &job).await?,
            }
            output.json_or(&printer.into_json(), || Ok(()))
        }
        Command::Cp { copy, node } => copy::run(session, &copy, node).await,
        Command::Cancel { job, waiting } => {
            let job = call!(client, JobServiceClient.cancel_job, CancelJobRequest { job }).await?;
            output.one(&if waiting.no_wait {
                job
            } else {
                follow::until_end(session, job, None, waiting.timeout).await?
            })
        }
        Command::Delete { job } => {
            let job = get(session, &job).await?;
            output.confirm(&format!("delete the job {}, with its log and all of its files", job.name))?;
            output.json_or(&call!(client, JobServiceClient.delete_job, DeleteJobRequest { job: job.id }).await?, || {
                Ok(())
            })
        }
    }
}

async fn get(session: &Session, job: &str) -> Result<Job> {
    Ok(call!(session.client, JobServiceClient.get_job, GetJobRequest { job: job.to_owned() }).await?)
}
