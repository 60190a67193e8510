//! Jobs of one or two nodes and arrays are run, made to wait for each other, cancelled, run again and deleted, beside
//! reservations. A simulated host runs no command, so no job ends by itself.

use gpucloud_api::v1::job_dependency::Condition;
use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::reservation_service_client::ReservationServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_state::proto::vm::Claim;

use super::{User, reply_of, take_any};
use crate::random;
use crate::snapshot::Snapshot;

pub async fn work(user: User) {
    let mut jobs = Vec::new();
    while user.goes_on().await {
        let client = user.client();
        match random::below(8) {
            0 | 1 => {
                let Some(job) = random::pick(&jobs).cloned() else { continue };
                if reply_of(call!(client, JobServiceClient.cancel_job, CancelJobRequest { job }).await).is_some() {
                    random::count_event("jobs_cancelled");
                }
            }
            2 => {
                let Some(job) = random::pick(&jobs).cloned() else { continue };
                if reply_of(call!(client, JobServiceClient.rerun_job, RerunJobRequest { job }).await).is_some() {
                    random::count_event("jobs_rerun");
                }
            }
            3 if random::one_in(2) => reserve_a_gpu(&user, &jobs).await,
            3 => {
                let Some(job) = take_any(&mut jobs) else { continue };
                user.note_deleting(&job);
                reply_of(call!(client, JobServiceClient.delete_job, DeleteJobRequest { job }).await);
            }
            _ => {
                let earlier = if random::one_in(3) { random::pick(&jobs).cloned() } else { None };
                let request = CreateJobRequest {
                    vm: Some(CreateVmRequest { gpu: "t4".into(), spot: random::one_in(2), ..Default::default() }),
                    count: 1 + random::below(2) as u32,
                    command: vec!["train".into()],
                    array: if random::one_in(6) { "0-2%1".into() } else { String::new() },
                    after: Vec::from_iter(earlier.map(|job| JobDependency { job, condition: Condition::Any.into() })),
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

/// The reservation ends ten seconds after the latest job was created.
async fn reserve_a_gpu(user: &User, jobs: &[String]) {
    let client = user.client();
    let Some(job) = jobs.last().cloned() else { return };
    let request = GetJobRequest { job, estimate_start: false };
    let Some(job) = reply_of(call!(client, JobServiceClient.get_job, request).await) else { return };
    let end_time = job.create_time.map(|time| gpucloud_api::timestamp(gpucloud_api::unix_ms(time) + 10_000));
    let request = CreateReservationRequest { gpu: "t4".into(), end_time, ..Default::default() };
    match call!(client, ReservationServiceClient.create_reservation, request).await {
        Ok(_) => random::count_event("reservations"),
        // The end may have passed already.
        Err(refusal) if refusal.code() == tonic::Code::InvalidArgument => {}
        refused => drop(reply_of(refused)),
    }
}

pub fn check(snapshot: &Snapshot) {
    for (position, reservation) in snapshot.reservations.iter().enumerate() {
        let is_rival = |other: &&gpucloud_state::proto::Reservation| {
            (&other.host_id, &other.gpus) == (&reservation.host_id, &reservation.gpus)
                && other.from_ms < reservation.until_ms
                && reservation.from_ms < other.until_ms
        };
        assert_eq!(snapshot.reservations[..position].iter().find(is_rival), None, "a GPU is reserved twice");
    }
    for job in &snapshot.jobs {
        let has_started = !job.is_waiting && job.outcome == 0;
        assert!(!has_started || job.after.iter().all(|earlier| earlier.is_met), "a job has started early: {job:?}");
        for earlier in job.after.iter().filter(|earlier| job.is_waiting && earlier.is_met) {
            let is_active = snapshot.jobs.iter().any(|other| other.id == earlier.job_id && other.end_time_ms == 0);
            assert!(!is_active, "a job counts on another that has not ended: {job:?}");
        }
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
