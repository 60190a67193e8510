//! Jobs of one or two nodes are run, cancelled and deleted. A simulated host runs no command, so none ends by itself.

use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::{CancelJobRequest, CreateJobRequest, CreateVmRequest, DeleteJobRequest};
use gpucloud_client::call;
use gpucloud_state::proto::vm::Claim;

use super::{User, reply_of, take_any};
use crate::random;
use crate::snapshot::Snapshot;

pub async fn work(user: User) {
    let mut jobs = Vec::new();
    while user.goes_on().await {
        let client = user.client();
        match random::below(4) {
            0 => {
                let Some(job) = random::pick(&jobs).cloned() else { continue };
                if reply_of(call!(client, JobServiceClient.cancel_job, CancelJobRequest { job }).await).is_some() {
                    random::count_event("jobs_cancelled");
                }
            }
            1 => {
                let Some(job) = take_any(&mut jobs) else { continue };
                user.note_deleting(&job);
                reply_of(call!(client, JobServiceClient.delete_job, DeleteJobRequest { job }).await);
            }
            _ => {
                let request = CreateJobRequest {
                    vm: Some(CreateVmRequest { gpu: "t4".into(), spot: random::one_in(2), ..Default::default() }),
                    count: 1 + random::below(2) as u32,
                    command: vec!["train".into()],
                    ..Default::default()
                };
                if let Some(job) = reply_of(call!(client, JobServiceClient.create_job, request).await) {
                    user.note_created(&job.id, "jobs");
                    jobs.push(job.id);
                }
            }
        }
    }
}

pub fn check(snapshot: &Snapshot) {
    for job in &snapshot.jobs {
        let nodes: Vec<_> = snapshot.vms.iter().filter(|vm| vm.job_id == job.id).collect();
        assert_eq!(nodes.len(), job.vm_ids.len(), "the job {} has lost a node, and with it its files", job.id);
        let running = nodes.iter().filter(|node| node.claim() == Claim::Held).count();
        let is_going_down = job.outcome != 0 || job.is_retrying;
        assert!(is_going_down || running == 0 || running == nodes.len(), "a job runs on only some nodes: {nodes:?}");
        let has_gpus = nodes.iter().any(|node| !node.gpus.is_empty());
        assert!(job.end_time_ms == 0 || !has_gpus, "a job that has ended holds GPUs: {nodes:?}");
    }
}

pub fn settled(snapshot: &Snapshot) -> Result<(), String> {
    for job in &snapshot.jobs {
        if job.is_retrying || (job.outcome != 0 && job.end_time_ms == 0) {
            return Err(format!("a job is still going down: {job:?}"));
        }
    }
    match snapshot.vms.iter().find(|vm| !vm.job_id.is_empty() && snapshot.jobs.iter().all(|job| job.id != vm.job_id)) {
        Some(node) => Err(format!("the node {} has outlived its job", node.id)),
        None => Ok(()),
    }
}
