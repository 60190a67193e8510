//! Jobs. After any command that changes a node of a job, the job looks at all of its nodes and takes its next step.
//!
//! ```text
//! every command exits with 0 ───────────────────────────────► SUCCEEDED ┐
//! one does not, or a node fails, is stopped or is deleted ──► FAILED    ├─► all nodes stop, and keep their disks
//! cancel ───────────────────────────────────────────────────► CANCELLED ┘
//! a node is preempted, or its host goes down ─► the others get notice ─► all join the queue together
//! ```
//!
//! A job is only a record over ordinary VMs. Quotas, the queue, preemption and moves therefore need nothing special for
//! jobs, and the working directory is simply the root disk.

use gpucloud_api::link::JobOrder;
use gpucloud_api::v1::job::State as JobState;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_api::v1::{GpuRequest, Timeouts};
use gpucloud_common::Rejection;
use gpucloud_common::ids::{JobId, TenantId, VmId};

use crate::cloud::settings::DEFAULT_JOB_RETENTION_S;
use crate::compute::file_access::FILE_ACCESS_MEMORY_MIB;
use crate::convert::non_zero;
use crate::proto::{AuditEvent, CreateJob};
use crate::table::impl_object;
use crate::{Applied, Compute, JobNode, Owned, Owner, State, Vm, VmSpec};

const JOB_ENDED: &str = "its job has ended";
/// A node of an ended job starts only so that its files can be fetched. This timeout stops it again.
const ENDED_NODE_IDLE_TIMEOUT_S: u32 = 600;

/// A command that runs on VMs of its own, its nodes. The job has its nodes' owner, and is deleted with its last node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Job {
    pub id: JobId,
    pub name: String,
    pub tenant_id: TenantId,
    pub create_time_ms: i64,
    /// The nodes, in the order of their ranks.
    pub vm_ids: Vec<VmId>,
    /// The part of the order that all nodes share. Its `env` is encrypted.
    pub order: JobOrder,
    /// The GPUs that each node asked for. The nodes themselves forget this when the job ends.
    pub gpu: GpuRequest,
    pub spot: bool,
    /// One of the final states. The outcome is known before the nodes have stopped.
    pub outcome: Option<JobState>,
    pub reason: String,
    pub exit_code: Option<i32>,
    /// When the last node released its placement.
    pub end_time_ms: Option<i64>,
    /// Whether the nodes are stopping in order to join the queue together.
    pub is_retrying: bool,
    /// A job that ended before protocol version 2 has no such time. Use [`Job::expire_time_ms`].
    pub delete_time_ms: Option<i64>,
    pub is_deletion_announced: bool,
}

impl_object!(Job, JobId, "job", "job list", |job| (&job.name, &job.tenant_id));

impl Job {
    pub fn has_outcome(&self) -> bool {
        self.outcome.is_some()
    }

    /// Returns when the job is deleted, once it has ended.
    pub fn expire_time_ms(&self) -> Option<i64> {
        let default_ms = self.end_time_ms?.saturating_add(i64::from(DEFAULT_JOB_RETENTION_S) * 1000);
        Some(self.delete_time_ms.unwrap_or(default_ms))
    }

    fn workdir_digest(&self) -> Option<&String> {
        self.order.workdir.as_ref().map(|workdir| &workdir.digest)
    }

    fn set_outcome(&mut self, outcome: JobState, reason: String, exit_code: Option<i32>) {
        self.outcome = Some(outcome);
        self.reason = reason;
        self.exit_code = exit_code;
        self.is_retrying = false;
    }

    /// Decides from the nodes whether the job has succeeded, has failed or must run again.
    fn evaluate_nodes(&mut self, nodes: &[Vm]) {
        if nodes.len() < self.vm_ids.len() || nodes.iter().any(|node| node.state == VmState::Deleting) {
            return self.set_outcome(JobState::Failed, "one of its nodes was deleted".to_owned(), None);
        }
        if nodes.iter().all(|node| node.exit_code() == Some(0)) {
            return self.set_outcome(JobState::Succeeded, String::new(), Some(0));
        }
        let was_interrupted = |job_node: &JobNode| job_node.was_interrupted && job_node.exit_code.is_none();
        let interrupted = nodes.iter().find(|node| node.job.as_ref().is_some_and(was_interrupted));
        let will_retry = self.is_retrying || interrupted.is_some();
        for node in nodes {
            if let Some(reason) = failure_of(node, will_retry, nodes.len()) {
                return self.set_outcome(JobState::Failed, reason, node.exit_code().and_then(non_zero));
            }
        }
        if !self.is_retrying
            && let Some(node) = interrupted
        {
            self.reason = format!("{}; it will run again", node.reason);
            self.is_retrying = true;
        }
    }
}

/// Returns why this node makes its job fail, if it does.
fn failure_of(node: &Vm, will_retry: bool, node_count: usize) -> Option<String> {
    if node.placement.lost_host_id.is_some() {
        return Some(format!("the disk of {} is gone", node.name));
    }
    // The command may have failed only because another node was interrupted.
    if will_retry {
        return None;
    }
    let location = if node_count > 1 { format!(" on {}", node.name) } else { String::new() };
    let is_down = node.has_expired()
        || matches!(node.state, VmState::Stopping | VmState::Stopped | VmState::Suspended | VmState::Failed);
    match (node.exit_code(), node.driver_error()) {
        (Some(0), _) => None,
        (Some(code), _) => Some(format!("the command exited with {code}{location}")),
        (None, Some(error)) => Some(format!("{error}{location}")),
        (None, None) if node.is_unmanaged() => Some("no agent has started in its image".to_owned()),
        (None, None) if is_down => Some(format!("its node {} went down: {}", node.name, node.reason)),
        (None, None) => None,
    }
}

/// Returns the spec of a node whose job has ended: just enough to fetch its files.
fn spec_after_job(spec: VmSpec) -> VmSpec {
    VmSpec {
        vcpus: Some(1),
        memory_mib: Some(FILE_ACCESS_MEMORY_MIB),
        timeouts: Some(Timeouts { idle_timeout_s: Some(ENDED_NODE_IDLE_TIMEOUT_S), max_duration_s: None }),
        image: spec.image,
        ssh_keys: spec.ssh_keys,
        disk_mib: spec.disk_mib,
        on_preempt: spec.on_preempt,
        pool_id: spec.pool_id,
        ..VmSpec::default()
    }
}

impl Compute {
    pub fn nodes_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Vm> {
        job.vm_ids.iter().filter_map(|id| self.vms.get(id))
    }

    pub fn owned_job<'a>(&'a self, job: &'a Job) -> Owned<'a> {
        static NOBODY: Owner = Owner::Removed(String::new());
        let owner = self.nodes_of(job).next().map_or(&NOBODY, |node| &node.owner);
        Owned::new("job", &job.id, &job.name, &job.tenant_id, owner)
    }

    /// Returns what the VM's agent is to run, while its job has no outcome.
    pub(crate) fn job_order(&self, vm: &Vm) -> Option<JobOrder> {
        let job = self.jobs.get(vm.job_id()?).filter(|job| !job.has_outcome())?;
        Some(JobOrder {
            id: job.id.to_string(),
            name: job.name.clone(),
            rank: job.vm_ids.iter().position(|id| *id == vm.id)? as u32,
            nodes: job.vm_ids.len() as u32,
            first_address: self.nodes_of(job).next()?.ip_address,
            ..job.order.clone()
        })
    }

    pub(crate) fn put_job(&mut self, job: Job) {
        if let Some(digest) = job.workdir_digest() {
            self.workdirs.insert((digest.clone(), job.id.clone()));
        }
        self.jobs.put(job);
    }
}

impl State {
    pub(crate) fn create_job(&mut self, create: CreateJob) -> Applied {
        let job = Job { create_time_ms: self.now_ms, ..create.job.unwrap_or_default().into() };
        self.compute.jobs.check_name(&job)?;
        if self.compute.jobs.get(&job.id).is_some() {
            return Err(Rejection::already_exists("a job with this id already exists; try again"));
        }
        self.create_vms(create.vms)?;
        if let Some(digest) = job.workdir_digest() {
            self.notify_blob_holders(digest);
        }
        let id = job.id.to_string();
        self.compute.put_job(job);
        Ok(id)
    }

    pub(crate) fn cancel_job(&mut self, id: &str) -> Applied {
        let mut job = self.compute.jobs.require(id)?.clone();
        if !job.has_outcome() {
            job.set_outcome(JobState::Cancelled, "cancelled on request".to_owned(), None);
            self.compute.put_job(job);
            self.compute.jobs_to_advance.insert(id.into());
        }
        Ok(id.to_owned())
    }

    pub(crate) fn delete_job(&mut self, id: &str) -> Applied {
        let job = self.compute.jobs.require(id)?.clone();
        for vm_id in &job.vm_ids {
            // The node may be gone already.
            _ = self.delete_vm(vm_id);
        }
        self.discard_workdir(&job);
        self.compute.jobs.remove(&job.id);
        Ok(job.id.into())
    }

    fn discard_workdir(&mut self, job: &Job) {
        if let Some(digest) = job.workdir_digest() {
            self.compute.workdirs.remove(&(digest.clone(), job.id.clone()));
            self.discard_blob(digest);
        }
    }

    /// Takes the job's next step. A second call changes nothing.
    pub(crate) fn advance_job(&mut self, id: &JobId) {
        let Some(mut job) = self.compute.jobs.get(id).cloned() else { return };
        let nodes: Vec<Vm> = self.compute.nodes_of(&job).cloned().collect();
        if nodes.is_empty() {
            _ = self.delete_job(id);
            return;
        }
        if !job.has_outcome() {
            job.evaluate_nodes(&nodes);
        }
        let is_ending = job.has_outcome() && job.end_time_ms.is_none();
        if nodes.iter().any(Vm::holds_placement) {
            for node in nodes.into_iter().filter(|node| node.holds_placement() && !node.is_leaving()) {
                if is_ending {
                    self.put_vm(node.with_state(VmState::Stopping, JOB_ENDED));
                } else if job.is_retrying {
                    self.give_notice(node, self.settings().spot_notice_s, "another node of its job went down");
                }
            }
        } else if is_ending {
            self.end_job(&mut job, nodes);
        } else if job.is_retrying {
            self.requeue_job(&mut job, nodes);
        }
        self.compute.put_job(job);
    }

    fn requeue_job(&mut self, job: &mut Job, nodes: Vec<Vm>) {
        job.is_retrying = false;
        let will_resume = nodes.iter().all(|node| node.saved.is_some());
        if !will_resume {
            job.order.run += 1;
        }
        let reason =
            if will_resume { "it is suspended, and waits in the queue" } else { "it waits in the queue, to run again" };
        for node in nodes {
            let mut node = node.into_queued(self.now_ms, reason);
            node.queue.group_ids = job.vm_ids.iter().filter(|id| **id != node.id).cloned().collect();
            if let Some(job_node) = &mut node.job {
                job_node.exit_code = None;
                job_node.was_interrupted = false;
            }
            self.put_vm(node);
        }
    }

    fn end_job(&mut self, job: &mut Job, nodes: Vec<Vm>) {
        let outcome = job.outcome.unwrap_or_default().as_str_name().to_lowercase();
        self.record_event(AuditEvent::on(&self.compute.owned_job(job), "end").with_detail(outcome));
        self.discard_workdir(job);
        job.end_time_ms = Some(self.now_ms.max(1));
        if self.runs_protocol(2) {
            job.delete_time_ms = non_zero(self.now_ms + i64::from(self.settings().job_retention_or_default_s()) * 1000);
        }
        job.order.workdir = None;
        job.order.env.clear();
        for mut node in nodes {
            node.discard_saved_memory();
            if matches!(node.state, VmState::Queued | VmState::Suspended) {
                node = node.into_released(VmState::Stopped, JOB_ENDED);
            }
            node.spec = spec_after_job(node.spec);
            // This frees the volumes for the next job.
            node.volumes.clear();
            if let Some(job_node) = &mut node.job {
                job_node.is_job_over = self.runs_protocol(2);
            }
            self.put_vm(node);
        }
    }
}
