//! Jobs. A job is only a record over ordinary VMs, its nodes. Quotas, the queue, preemption and moves therefore need
//! nothing special for jobs, and the working directory is simply the root disk.
//!
//! ```text
//! create, rerun ─► waits for other jobs and for its volumes (`waiting`) ─► its nodes join the queue and run (`run`)
//! every command exits with 0 ───────────────────────────────► SUCCEEDED ┐
//! one does not, or a node fails, is stopped or is deleted ──► FAILED    ├─► all nodes stop, and keep their disks
//! cancel, or a job that it waits for ends otherwise ────────► CANCELLED ┘
//! a node is preempted, or a failure is retried ─► the nodes stop ─► all join the queue together
//! ```
//!
//! An array (`array`) is a job without nodes, which creates one job for each of its indexes.
//!
//! A command marks the jobs that it may have affected, and [`State::advance_job`] then takes each job's next step. So no
//! reconciler is involved, and a failover cannot come between the end of one job and the start of the next.

mod array;
mod job_proto;
mod lifecycle;
mod run;
pub(crate) mod table;
mod waiting;

use gpucloud_api::link::JobOrder;
use gpucloud_api::v1::GpuRequest;
use gpucloud_api::v1::job::State as JobState;
use gpucloud_common::ids::{JobId, StoreId, TenantId, VmId};

use crate::cloud::settings::DEFAULT_JOB_RETENTION_S;
use crate::proto::{JobArray, JobDependency, JobInput};
use crate::table::impl_object;
use crate::{Compute, Owned, Owner, State, Vm, VmSpec};

/// A command that runs on VMs of its own, its nodes. The job is deleted with its last node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Job {
    pub id: JobId,
    pub name: String,
    pub tenant_id: TenantId,
    pub create_time_ms: i64,
    /// The nodes, in the order of their ranks. There are none until the job has first stopped waiting.
    pub vm_ids: Vec<VmId>,
    /// The part of the order that all nodes share. Its secrets are encrypted. A task has only the number of its run here.
    pub order: JobOrder,
    /// The GPUs that each node asked for. The nodes themselves forget this when the job ends.
    pub gpu: GpuRequest,
    pub spot: bool,
    /// One of the final states. The outcome is known before the nodes have stopped.
    pub outcome: Option<JobState>,
    pub reason: String,
    pub exit_code: Option<i32>,
    pub out_of_memory_peak_mib: Option<u32>,
    /// When the last node released its placement.
    pub end_time_ms: Option<i64>,
    /// Whether the nodes are stopping in order to join the queue together.
    pub is_retrying: bool,
    /// A job that ended before protocol version 2 has no such time. Use [`Job::expire_time_ms`].
    pub delete_time_ms: Option<i64>,
    pub is_deletion_announced: bool,
    /// The VM that each node is a copy of. A task has none, and neither has a job from before protocol version 2.
    pub template: Option<Box<Vm>>,
    /// How many copies of the template the job has.
    pub node_count: u32,
    /// Whether the nodes have yet to join the queue. For an array, whether it has yet to create tasks.
    pub is_waiting: bool,
    pub after: Vec<JobDependency>,
    pub inputs: Vec<JobInput>,
    pub retries: u32,
    pub used_retries: u32,
    /// The volumes that the job waits for, once it waits for nothing else.
    pub awaited_volume_ids: Vec<StoreId>,
    pub array: Option<JobArray>,
    pub task: Option<ArrayTask>,
}

/// A job's place in an array.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ArrayTask {
    pub array_id: JobId,
    pub index: u32,
    /// Whether the task is to run again, and its array has yet to give it a turn.
    pub awaits_turn: bool,
}

impl_object!(Job, JobId, "job", "job list", |job| (&job.name, &job.tenant_id));

impl Job {
    pub fn has_outcome(&self) -> bool {
        self.outcome.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.end_time_ms.is_some()
    }

    pub fn has_succeeded(&self) -> bool {
        self.outcome == Some(JobState::Succeeded)
    }

    /// Returns when the job is deleted, once it has ended. A task is deleted with its array.
    pub fn expire_time_ms(&self) -> Option<i64> {
        if self.task.is_some() {
            return None;
        }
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
        self.is_waiting = false;
        self.awaited_volume_ids.clear();
    }
}

impl Compute {
    pub fn nodes_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Vm> {
        job.vm_ids.iter().filter_map(|id| self.vms.get(id))
    }

    /// Returns the job that says what to run: a task's array, or else the job itself.
    pub fn definition_of<'a>(&'a self, job: &'a Job) -> &'a Job {
        job.task.as_ref().and_then(|task| self.jobs.get(&task.array_id)).unwrap_or(job)
    }

    /// Returns a VM that has the job's owner, tags and allowed users.
    fn representative_of<'a>(&'a self, job: &'a Job) -> Option<&'a Vm> {
        self.nodes_of(job).next().or(self.definition_of(job).template.as_deref())
    }

    pub fn spec_of_job<'a>(&'a self, job: &'a Job) -> Option<&'a VmSpec> {
        self.representative_of(job).map(|vm| &vm.spec)
    }

    pub fn owned_job<'a>(&'a self, job: &'a Job) -> Owned<'a> {
        static NOBODY: Owner = Owner::Removed(String::new());
        let owner = self.representative_of(job).map_or(&NOBODY, |vm| &vm.owner);
        Owned::new("job", &job.id, &job.name, &job.tenant_id, owner)
    }
}

impl State {
    /// Takes the job's next step. A second call changes nothing.
    pub(crate) fn advance_job(&mut self, id: &JobId) {
        let Some(mut job) = self.compute.jobs.get(id).cloned() else { return };
        // Whatever has happened to a task may have given the next task its turn.
        self.compute.jobs_to_advance.extend(job.task.as_ref().map(|task| task.array_id.clone()));
        if !job.vm_ids.is_empty() && self.compute.nodes_of(&job).next().is_none() {
            _ = self.delete_job(id);
            return;
        }
        if job.is_waiting {
            self.advance_waiting_job(&mut job);
        }
        if !job.is_waiting && !job.has_ended() {
            if job.array.is_some() {
                self.advance_array(&mut job);
            } else {
                self.advance_run(&mut job);
            }
        }
        self.compute.put_job(job);
    }
}
