//! `gcloudctl gpu`, which lists the fleet's GPUs and takes them out of service.

mod show;

use std::time::{Duration, Instant};

use clap::Subcommand;
use gpucloud_api::v1::gpu::State;
use gpucloud_api::v1::gpu_service_client::GpuServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
pub use show::{kind_name, summarize};

use crate::error::{Exit, Result};
use crate::session::Session;
use crate::wait::{WaitFlags, poll};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct GpuArgs {
    /// The GPU's PCI address or id; write HOST/ADDRESS if several hosts have that address
    gpu: String,
    #[command(flatten)]
    wait_flags: WaitFlags,
}

#[derive(Subcommand)]
pub enum Command {
    /// List every GPU, which VM has it, and how it was last cleaned
    #[command(visible_alias = "ls")]
    List,
    /// Show a GPU and its health
    Get {
        /// The GPU's PCI address or id; write HOST/ADDRESS if several hosts have that address
        gpu: String,
    },
    /// List the GPU model names that --gpu accepts
    Models,
    /// Keep new VMs off a GPU; a VM that already has the GPU keeps it, and gets a warning
    Quarantine {
        /// The GPU's PCI address or id; write HOST/ADDRESS if several hosts have that address
        gpu: String,
        /// The reason, which tenants can see
        #[arg(long)]
        reason: Option<String>,
    },
    /// Test a quarantined or reclaimed GPU, and make it available to VMs if it passes
    Release {
        #[command(flatten)]
        target: GpuArgs,
        /// Let another tenant have the GPU, even though it cannot be cleaned as well as its host requires
        #[arg(long)]
        forget_tenant: bool,
    },
    /// Give a GPU back to its host's own driver; a VM that has it is stopped after the spot notice, and the GPU is
    /// scrubbed
    Reclaim(GpuArgs),
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::List => output.print_list(
            &list!(client, GpuServiceClient.list_gpus, ListGpusRequest, gpus).await?,
            "No host offers a GPU. Start a host with `gpucloudd up --gpus all`. To try things \
             without GPUs, use `gpucloudd up --emulate-gpus a6000x8`.",
        ),
        Command::Get { gpu } => output.print_one(&get(session, gpu).await?),
        Command::Models => {
            output.print_list(&list!(client, GpuServiceClient.list_gpu_models, ListGpuModelsRequest, models).await?, "")
        }
        Command::Quarantine { gpu, reason } => {
            let request = QuarantineGpuRequest { gpu, reason: reason.unwrap_or_default() };
            output.print_one(&call!(client, GpuServiceClient.quarantine_gpu, request).await?)
        }
        Command::Release { target: GpuArgs { gpu, wait_flags }, forget_tenant } => {
            let gpu = call!(client, GpuServiceClient.release_gpu, ReleaseGpuRequest { gpu, forget_tenant }).await?;
            let final_states = [State::Free, State::Assigned, State::Reserved];
            output.print_one(&wait_for_state(session, gpu, wait_flags, &final_states).await?)
        }
        Command::Reclaim(GpuArgs { gpu, wait_flags }) => {
            let before = get(session, gpu.clone()).await?;
            if before.state() != State::Free && before.state() != State::Reclaimed {
                let address = before.address;
                output
                    .confirm(&format!("stop any VM that has the GPU {address}, spot or not, after the spot notice"))?;
            }
            let gpu = call!(client, GpuServiceClient.reclaim_gpu, ReclaimGpuRequest { gpu }).await?;
            output.print_one(&wait_for_state(session, gpu, wait_flags, &[State::Reclaimed]).await?)
        }
    }
}

async fn get(session: &Session, gpu: String) -> Result<Gpu> {
    Ok(call!(session.client, GpuServiceClient.get_gpu, GetGpuRequest { gpu }).await?)
}

/// Waits until the host has carried out the order, and the GPU is in one of `final_states`. Quarantine is a failure.
async fn wait_for_state(session: &Session, mut gpu: Gpu, wait_flags: WaitFlags, final_states: &[State]) -> Result<Gpu> {
    let started = Instant::now();
    let mut last_state = None;
    while !wait_flags.no_wait && (gpu.order_pending || !final_states.contains(&gpu.state())) {
        let description = gpucloud_common::text::describe(&gpu.address, gpu.state().as_str_name(), &gpu.reason);
        if gpu.state() == State::Unknown {
            return Err(Exit::Failed.because(format!(
                "{description}, because its host is unreachable. The host carries out the request when it is back"
            )));
        }
        if gpu.state() == State::Quarantined && !gpu.order_pending {
            return Err(Exit::Failed.because(description));
        }
        if wait_flags.timeout.is_some_and(|limit| started.elapsed() >= limit) {
            return Err(Exit::TimedOut.because(format!("timed out; {description}. The work goes on")));
        }
        if last_state.replace(gpu.state()).is_some_and(|before| before != gpu.state()) {
            eprintln!("{} is {}", gpu.address, gpu.state().as_str_name());
        }
        gpu = poll(POLL_INTERVAL, async || get(session, format!("{}/{}", gpu.host, gpu.id)).await).await?;
    }
    Ok(gpu)
}
