//! `gcloudctl gpu`.

mod show;

use std::time::{Duration, Instant};

use clap::Subcommand;
use gpucloud_api::v1::gpu::State;
use gpucloud_api::v1::gpu_service_client::GpuServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
pub use show::{kind_name, summary};

use crate::error::{Exit, Result};
use crate::session::Session;
use crate::wait::{Waiting, poll};

const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Subject {
    /// An address or an id, as HOST/ADDRESS where several hosts have it
    gpu: String,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Subcommand)]
pub enum Command {
    /// List every GPU, who has it and how it was last cleaned
    #[command(visible_alias = "ls")]
    List,
    /// Show one GPU, with its health
    Get { gpu: String },
    /// List the model names that --gpu knows
    Models,
    /// Keep new VMs off a GPU; a VM that has it keeps it, and is told
    Quarantine {
        gpu: String,
        /// Why; tenants see it
        #[arg(long)]
        reason: Option<String>,
    },
    /// Test a quarantined or reclaimed GPU again, and offer it if it passes
    Release {
        #[command(flatten)]
        subject: Subject,
        /// Also let it change tenant, though it cannot be cleaned to the level that its host requires
        #[arg(long)]
        forget_tenant: bool,
    },
    /// Give a GPU back to its host's own driver, after the spot notice and a scrub
    Reclaim(Subject),
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::List => output.list(
            &list!(client, GpuServiceClient.list_gpus, ListGpusRequest, gpus).await?,
            "No host offers a GPU. Start one with `gpucloudd up --gpus all`, or --emulate-gpus a6000x8 to try things.",
        ),
        Command::Get { gpu } => output.one(&get(session, gpu).await?),
        Command::Models => {
            output.list(&list!(client, GpuServiceClient.list_gpu_models, ListGpuModelsRequest, models).await?, "")
        }
        Command::Quarantine { gpu, reason } => {
            let request = QuarantineGpuRequest { gpu, reason: reason.unwrap_or_default() };
            output.one(&call!(client, GpuServiceClient.quarantine_gpu, request).await?)
        }
        Command::Release { subject: Subject { gpu, waiting }, forget_tenant } => {
            let gpu = call!(client, GpuServiceClient.release_gpu, ReleaseGpuRequest { gpu, forget_tenant }).await?;
            let ends = [State::Free, State::Assigned, State::Reserved];
            output.one(&until(session, gpu, waiting, &ends).await?)
        }
        Command::Reclaim(Subject { gpu, waiting }) => {
            let before = get(session, gpu.clone()).await?;
            if before.state() != State::Free && before.state() != State::Reclaimed {
                output.confirm(&format!("stop any VM that has {}, spot or not, after its notice", before.address))?;
            }
            let gpu = call!(client, GpuServiceClient.reclaim_gpu, ReclaimGpuRequest { gpu }).await?;
            output.one(&until(session, gpu, waiting, &[State::Reclaimed]).await?)
        }
    }
}

async fn get(session: &Session, gpu: String) -> Result<Gpu> {
    Ok(call!(session.client, GpuServiceClient.get_gpu, GetGpuRequest { gpu }).await?)
}

/// Waits until the host has carried an order out. Ending in quarantine is a failure.
async fn until(session: &Session, mut gpu: Gpu, waiting: Waiting, ends: &[State]) -> Result<Gpu> {
    let (started, mut shown) = (Instant::now(), None);
    while !waiting.no_wait && (gpu.order_pending || !ends.contains(&gpu.state())) {
        let now = gpucloud_common::text::describe(&gpu.address, gpu.state().as_str_name(), &gpu.reason);
        if gpu.state() == State::Unknown {
            return Err(Exit::Failed.because(format!("{now}, as its host is unreachable. The order stands")));
        }
        if gpu.state() == State::Quarantined && !gpu.order_pending {
            return Err(Exit::Failed.because(now));
        }
        if waiting.timeout.is_some_and(|limit| started.elapsed() >= limit) {
            return Err(Exit::TimedOut.because(format!("timed out; {now}. The work goes on")));
        }
        if shown.replace(gpu.state()).is_some_and(|before| before != gpu.state()) {
            eprintln!("{} is {}", gpu.address, gpu.state().as_str_name());
        }
        gpu = poll(POLL, async || get(session, format!("{}/{}", gpu.host, gpu.id)).await).await?;
    }
    Ok(gpu)
}
