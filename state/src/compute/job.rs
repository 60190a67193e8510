//! Jobs. A job has no lifecycle of its own to drive: after any command that changes one of its nodes, it looks at them all.
//!
//! ```text
//! every command exits with 0 ───────────────────────────────► SUCCEEDED ┐
//! one does not, or a node fails, is stopped or is deleted ──► FAILED    ├─► all nodes stop, and keep their disks
//! cancel ───────────────────────────────────────────────────► CANCELLED ┘
//! a node is preempted, or its host goes down ─► the others get notice ─► all join the queue together
//! ```

use gpucloud_api::link::JobOrder;
use gpucloud_api::v1::Timeouts;
use gpucloud_api::v1::job::State as JobState;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;
use gpucloud_common::ids::JobId;

use super::file_access::READER_MEMORY_MIB;
use crate::cloud::settings::DEFAULT_JOB_RETENTION_S;
use crate::store::vm::Claim;
use crate::store::{CreateJob, Happening, Job, Vm, VmSpec};
use crate::table::object;
use crate::{Applied, Object, Owned, State};

const ENDED: &str = "its job has ended";
/// Of a node once its job has ended, so that fetching its files does not go on for good.
const READER_IDLE_TIMEOUT_S: u32 = 600;

object!(Job, JobId, "job", "job list", |it| (&it.name, &it.tenant_id));

impl Job {
    pub fn is_decided(&self) -> bool {
        self.outcome() != JobState::Unspecified
    }

    /// When it is deleted, once it has ended.
    pub fn expire_time_ms(&self) -> Option<i64> {
        match (self.end_time_ms, self.delete_time_ms) {
            (0, _) => None,
            (end_ms, 0) => Some(end_ms.saturating_add(i64::from(DEFAULT_JOB_RETENTION_S) * 1000)),
            (_, delete_ms) => Some(delete_ms),
        }
    }

    fn workdir(&self) -> Option<(String, JobId)> {
        Some((self.order.as_ref()?.workdir.as_ref()?.digest.clone(), self.id()))
    }

    fn decided(self, outcome: JobState, reason: String, exit_code: Option<i32>) -> Self {
        Self { outcome: outcome.into(), reason, exit_code, is_retrying: false, ..self }
    }

    fn judged(self, nodes: &[Vm]) -> Self {
        if nodes.len() < self.vm_ids.len() || nodes.iter().any(|node| node.state() == VmState::Deleting) {
            return self.decided(JobState::Failed, "one of its nodes was deleted".to_owned(), None);
        }
        if nodes.iter().all(|node| node.exit_code == Some(0)) {
            return self.decided(JobState::Succeeded, String::new(), Some(0));
        }
        let interrupted = nodes.iter().find(|node| node.was_interrupted && node.exit_code.is_none());
        let is_retrying = self.is_retrying || interrupted.is_some();
        let place = |node: &Vm| if nodes.len() > 1 { format!(" on {}", node.name) } else { String::new() };
        for node in nodes {
            let is_down =
                node.has_expired || matches!(node.state(), VmState::Stopping | VmState::Stopped | VmState::Failed);
            let reason = match node.exit_code {
                _ if !node.lost_host_id.is_empty() => format!("the disk of {} is gone", node.name),
                // It may well have failed for want of its peer.
                _ if is_retrying => continue,
                Some(0) => continue,
                Some(code) => format!("the command exited with {code}{}", place(node)),
                None if !node.driver_error.is_empty() => format!("{}{}", node.driver_error, place(node)),
                None if node.unmanaged => "no agent has started in its image".to_owned(),
                None if is_down => format!("its node {} went down: {}", node.name, node.reason),
                None => continue,
            };
            return self.decided(JobState::Failed, reason, node.exit_code.filter(|code| *code != 0));
        }
        let reason =
            interrupted.filter(|_| !self.is_retrying).map(|node| format!("{}; it will run again", node.reason));
        Self { is_retrying, reason: reason.unwrap_or(self.reason), ..self }
    }
}

impl State {
    pub fn nodes_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Vm> {
        job.vm_ids.iter().filter_map(|id| self.compute.vms.get(&id.into()))
    }

    pub fn owned_job<'a>(&'a self, job: &'a Job) -> Owned<'a> {
        let owner = self.nodes_of(job).next().map(|node| (&*node.owner_id, &*node.former_owner));
        let (owner_id, former_owner) = owner.unwrap_or_default();
        Owned { kind: "job", id: &job.id, name: &job.name, tenant_id: &job.tenant_id, owner_id, former_owner }
    }

    pub(crate) fn job_order(&self, vm: &Vm) -> Option<JobOrder> {
        let job = self.compute.jobs.get(&(&vm.job_id).into()).filter(|job| !job.is_decided())?;
        Some(JobOrder {
            id: job.id.clone(),
            name: job.name.clone(),
            rank: job.vm_ids.iter().position(|id| *id == vm.id)? as u32,
            nodes: job.vm_ids.len() as u32,
            first_address: self.nodes_of(job).next()?.ip_address,
            ..job.order.clone()?
        })
    }

    pub(crate) fn put_job(&mut self, job: Job) {
        self.compute.workdirs.extend(job.workdir());
        self.compute.jobs.put(job);
    }

    pub(crate) fn create_job(&mut self, CreateJob { job, vms }: CreateJob) -> Applied {
        let job = Job { create_time_ms: self.now_ms, ..job.unwrap_or_default() };
        self.compute.jobs.check_name(&job)?;
        if self.compute.jobs.get(&job.id()).is_some() {
            return Err(Rejection::already_exists("a job with this id already exists"));
        }
        self.create_vms(vms)?;
        job.workdir().map(|(digest, _)| self.tell_holders(&digest));
        let id = job.id.clone();
        self.put_job(job);
        Ok(id)
    }

    pub(crate) fn cancel_job(&mut self, id: &str) -> Applied {
        let job = self.compute.jobs.require(id)?.clone();
        if !job.is_decided() {
            self.put_job(job.decided(JobState::Cancelled, "cancelled on request".to_owned(), None));
            self.compute.stirred_jobs.insert(id.into());
        }
        Ok(id.to_owned())
    }

    pub(crate) fn delete_job(&mut self, id: &str) -> Applied {
        let job = self.compute.jobs.require(id)?.clone();
        job.vm_ids.iter().for_each(|node| drop(self.delete_vm(node)));
        self.drop_workdir(&job);
        self.compute.jobs.remove(&job.id());
        Ok(job.id)
    }

    fn drop_workdir(&mut self, job: &Job) {
        if let Some(workdir) = job.workdir() {
            self.compute.workdirs.remove(&workdir);
            self.discard_blob(&workdir.0);
        }
    }

    /// Doing it again changes nothing.
    pub(crate) fn tend_job(&mut self, id: &JobId) {
        let Some(mut job) = self.compute.jobs.get(id).cloned() else { return };
        let nodes: Vec<_> = self.nodes_of(&job).cloned().collect();
        if nodes.is_empty() {
            return drop(self.delete_job(id.as_str()));
        }
        if !job.is_decided() {
            job = job.judged(&nodes);
        }
        let are_down = nodes.iter().all(|node| node.claim() != Claim::Held);
        let running = || nodes.iter().filter(|node| node.claim() == Claim::Held && !node.is_leaving()).cloned();
        match (job.is_decided() && job.end_time_ms == 0, job.is_retrying, are_down) {
            (true, _, false) => running().for_each(|node| self.put_vm(node.entered(VmState::Stopping, ENDED))),
            (true, _, true) => self.end_job(&mut job, nodes),
            (_, true, false) => running()
                .for_each(|node| self.give_notice(node, self.spot_notice_s(), "another node of its job went down")),
            (_, true, true) => self.queue_again(&mut job, nodes),
            _ => {}
        }
        self.put_job(job);
    }

    fn queue_again(&mut self, job: &mut Job, nodes: Vec<Vm>) {
        job.is_retrying = false;
        job.order.get_or_insert_default().run += 1;
        for node in nodes {
            let mate_ids = job.vm_ids.iter().filter(|id| **id != node.id).cloned().collect();
            let node = node.lined_up(self.now_ms, "it waits in the queue, to run again");
            self.put_vm(Vm { mate_ids, exit_code: None, was_interrupted: false, ..node });
        }
    }

    fn end_job(&mut self, job: &mut Job, nodes: Vec<Vm>) {
        let outcome = job.outcome().as_str_name().to_lowercase();
        self.observe(Happening::to(&self.owned_job(job), "end").because(outcome));
        self.drop_workdir(job);
        job.end_time_ms = self.now_ms.max(1);
        if self.runs_protocol(2) {
            job.delete_time_ms = self.now_ms + i64::from(self.job_retention_s()) * 1000;
        }
        job.order.iter_mut().for_each(|order| (order.workdir, order.env) = Default::default());
        for mut node in nodes {
            if node.state() == VmState::Queued {
                node = node.released(VmState::Stopped, ENDED);
            }
            let VmSpec { image, ssh_keys, disk_mib, on_preempt, pool_id, .. } = node.spec().clone();
            node.spec = Some(VmSpec {
                vcpus: Some(1),
                memory_mib: Some(READER_MEMORY_MIB),
                timeouts: Some(Timeouts { idle_timeout_s: Some(READER_IDLE_TIMEOUT_S), max_duration_s: None }),
                image,
                ssh_keys,
                disk_mib,
                on_preempt,
                pool_id,
                ..VmSpec::default()
            });
            // Its volumes are free for the next job.
            node.volumes.clear();
            node.is_job_over = self.runs_protocol(2);
            self.put_vm(node);
        }
    }
}
