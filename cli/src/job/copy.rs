//! `gcloudctl job cp`. Once a job has ended, its node boots without GPUs for as long as the copy takes.

use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{StartVmRequest, StopVmRequest};
use gpucloud_client::call;
use gpucloud_common::invalid;

use crate::error::{Exit, Result};
use crate::session::Session;
use crate::vm::wait::Goal;
use crate::wait::Waiting;
use crate::{ssh, vm};

/// Within the login user's home.
const WORKDIR: &str = "work";

pub async fn run(session @ Session { client, .. }: &Session, copy: &ssh::Copy, rank: usize) -> Result {
    let job = super::get(session, copy.remote_name("job")?).await?;
    let node = job.nodes.get(rank).filter(|name| !name.is_empty());
    let mut node = vm::get(session, node.ok_or_else(|| invalid!("the job {} has no node {rank}", job.name))?).await?;
    if job.end_time.is_some() && node.state() == State::Stopping {
        node = Waiting::default().until(session, node, Goal::Down).await?;
    }
    let must_boot = job.end_time.is_some() && matches!(node.state(), State::Stopped | State::Failed);
    match () {
        () if node.image_digest.is_empty()
            && matches!(node.state(), State::Queued | State::Stopped | State::Failed) =>
        {
            return Err(Exit::Failed.because(format!("the job {} has not run, so it has no files", job.name)));
        }
        () if must_boot => {
            let for_files = node.terms.is_some() || node.delete_time.is_some();
            let request = StartVmRequest { vm: node.id.clone(), for_files, ..Default::default() };
            drop(call!(client, VmServiceClient.start_vm, request).await?)
        }
        () if job.end_time.is_none() && matches!(node.state(), State::Queued | State::Stopping | State::Stopped) => {
            return Err(
                Exit::Failed.because("the job is between two runs; copy once it runs or has ended, or cancel it")
            );
        }
        () => {}
    }
    let on_node = |path: &String| match ssh::split_remote(path) {
        Some((_, inside)) if inside.starts_with(['/', '~']) => format!("{}:{inside}", node.name),
        Some((_, inside)) => format!("{}:{WORKDIR}/{inside}", node.name),
        None => path.clone(),
    };
    let copy_all = async {
        let node = ssh::reachable(session, &node.id).await?;
        let mut scp =
            tokio::process::Command::from(ssh::scp(session, &node, &Vec::from_iter(copy.paths.iter().map(on_node)))?);
        match scp.status().await.map_err(|error| ssh::cannot_run(scp.as_std(), &error))?.success() {
            true => Ok(()),
            false => Err(Exit::Failed.because("the copy failed")),
        }
    };
    let outcome = copy_all.await;
    if must_boot {
        call!(client, VmServiceClient.stop_vm, StopVmRequest { vm: node.id.clone(), force: false }).await?;
    }
    outcome
}
