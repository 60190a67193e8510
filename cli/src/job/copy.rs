//! `gcloudctl job cp`. If the job has ended, its VM is booted without GPUs for as long as the copy takes, because a
//! host never mounts a file system that a guest has written.

use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{StartVmRequest, StopVmRequest, Vm};
use gpucloud_client::call;
use gpucloud_common::invalid;

use crate::error::{Exit, Result};
use crate::session::Session;
use crate::vm::wait::Goal;
use crate::wait::WaitFlags;
use crate::{ssh, vm};

/// The job's working directory, relative to the login user's home.
const WORKDIR: &str = "work";

pub async fn run(session @ Session { client, .. }: &Session, copy: &ssh::CopyArgs, rank: usize) -> Result {
    let job = super::get(session, copy.remote_name("job")?).await?;
    if job.array.is_some() {
        if rank > 0 {
            return Err(invalid!("--node is for one job; give a task's name").into());
        }
        return super::array::copy_files(session, &job, &copy.paths).await;
    }
    let has_not_run = || Exit::Failed.because(format!("the job {} has not run, so it has no files", job.name));
    if job.nodes.is_empty() {
        return Err(has_not_run());
    }
    let Some(node_name) = job.nodes.get(rank).filter(|name| !name.is_empty()) else {
        return Err(invalid!("the job {} has no node {rank}", job.name).into());
    };
    let mut node = vm::get(session, node_name).await?;
    let has_ended = job.end_time.is_some();
    if has_ended && node.state() == State::Stopping {
        node = WaitFlags::default().wait_for_vm(session, node, Goal::Stopped).await?;
    }
    if node.image_digest.is_empty() && matches!(node.state(), State::Queued | State::Stopped | State::Failed) {
        return Err(has_not_run());
    }
    if !has_ended && matches!(node.state(), State::Queued | State::Stopping | State::Stopped | State::Suspended) {
        let cause = "the job is between two runs; copy when it runs again or has ended, or cancel it first";
        return Err(Exit::Failed.because(cause));
    }

    let must_boot = has_ended && matches!(node.state(), State::Stopped | State::Failed);
    if must_boot && !node.login_advice.is_empty() {
        return Err(Exit::Denied.because(node.login_advice));
    }
    if must_boot {
        let for_files = node.terms.is_some() || node.delete_time.is_some();
        let request = StartVmRequest { vm: node.id.clone(), for_files, ..Default::default() };
        call!(client, VmServiceClient.start_vm, request).await?;
    }
    let outcome = run_scp(session, &node, &copy.paths).await;
    if must_boot {
        call!(client, VmServiceClient.stop_vm, StopVmRequest { vm: node.id.clone(), force: false }).await?;
    }
    outcome
}

async fn run_scp(session: &Session, node: &Vm, paths: &[String]) -> Result {
    let paths: Vec<_> = paths.iter().map(|path| to_scp_path(path, &node.name)).collect();
    let node = ssh::wait_for_login(session, &node.id).await?;
    let mut scp = tokio::process::Command::from(ssh::scp_command(session, &node, &paths)?);
    let status = scp.status().await.map_err(|error| ssh::spawn_error(scp.as_std(), &error))?;
    if !status.success() {
        return Err(Exit::Failed.because("the copy failed; see scp's message above"));
    }
    Ok(())
}

/// Turns JOB:PATH into VM:PATH. A relative path starts at the job's working directory.
fn to_scp_path(path: &str, vm_name: &str) -> String {
    match ssh::split_remote(path) {
        Some((_, remote)) if remote.starts_with(['/', '~']) => format!("{vm_name}:{remote}"),
        Some((_, remote)) => format!("{vm_name}:{WORKDIR}/{remote}"),
        None => path.to_owned(),
    }
}
