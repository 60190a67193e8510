//! The table of jobs, with its indexes. Every change to a job passes through `put_job` or `remove_job`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use gpucloud_common::ids::{JobId, StoreId, TenantId};

use crate::table::remove_from_index;
use crate::{Compute, Job, Table};

/// Tasks by their indexes.
type Tasks = BTreeSet<(u32, JobId)>;

#[derive(Default)]
pub struct JobTable {
    table: Table<Job>,
    /// These three go by the id of the array. A task that has not ended is in one of the last two as well.
    tasks: BTreeMap<JobId, Tasks>,
    tasks_with_turn: BTreeMap<JobId, Tasks>,
    tasks_awaiting_turn: BTreeMap<JobId, Tasks>,
    /// The waiting jobs, by each job that they come after.
    dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    /// The jobs that have not ended, by each job whose results they read.
    readers: BTreeMap<JobId, BTreeSet<JobId>>,
    /// The jobs that wait for each volume, the oldest first.
    volume_waiters: BTreeMap<StoreId, BTreeSet<(i64, JobId)>>,
    waiting: BTreeMap<TenantId, BTreeSet<JobId>>,
    /// The jobs that still need each working directory, by its digest.
    workdirs: BTreeMap<String, BTreeSet<JobId>>,
}

impl Deref for JobTable {
    type Target = Table<Job>;

    fn deref(&self) -> &Table<Job> {
        &self.table
    }
}

fn set_membership<K: Ord + Clone, V: Ord>(index: &mut BTreeMap<K, BTreeSet<V>>, key: &K, member: V, is_member: bool) {
    if is_member {
        index.entry(key.clone()).or_default().insert(member);
    } else {
        remove_from_index(index, key, &member);
    }
}

impl JobTable {
    fn look_up<'a>(&'a self, tasks: Option<&'a Tasks>, first_index: u32) -> impl Iterator<Item = &'a Job> {
        let from_first = tasks.into_iter().flat_map(move |tasks| tasks.range((first_index, JobId::default())..));
        from_first.filter_map(|(_, id)| self.get(id))
    }

    /// Returns an array's tasks in the order of their indexes, starting at `first_index`.
    pub fn tasks_of<'a>(&'a self, array_id: &JobId, first_index: u32) -> impl Iterator<Item = &'a Job> + use<'a> {
        self.look_up(self.tasks.get(array_id), first_index)
    }

    pub fn tasks_with_turn<'a>(&'a self, array_id: &JobId) -> impl Iterator<Item = &'a Job> + use<'a> {
        self.look_up(self.tasks_with_turn.get(array_id), 0)
    }

    pub(super) fn tasks_awaiting_turn<'a>(&'a self, array_id: &JobId) -> impl Iterator<Item = &'a Job> + use<'a> {
        self.look_up(self.tasks_awaiting_turn.get(array_id), 0)
    }

    pub(super) fn dependents_of(&self, id: &JobId) -> Vec<JobId> {
        self.dependents.get(id).into_iter().flatten().cloned().collect()
    }

    /// Returns the job that has waited longest for the volume, with the time at which that job was created.
    pub(super) fn first_waiter_for(&self, volume_id: &StoreId) -> Option<&(i64, JobId)> {
        self.volume_waiters.get(volume_id)?.first()
    }

    pub(super) fn count_waiting(&self, tenant_id: &TenantId) -> usize {
        self.waiting.get(tenant_id).map_or(0, BTreeSet::len)
    }

    pub fn is_input_of_active_job(&self, id: &JobId) -> bool {
        self.readers.contains_key(id)
    }

    pub(crate) fn needs_workdir(&self, digest: &str) -> bool {
        self.workdirs.contains_key(digest)
    }

    fn update_indexes(&mut self, job: &Job, is_added: bool) {
        let id = &job.id;
        if let Some(task) = &job.task {
            set_membership(&mut self.tasks, &task.array_id, (task.index, id.clone()), is_added);
            if !job.has_ended() {
                let index = if task.awaits_turn { &mut self.tasks_awaiting_turn } else { &mut self.tasks_with_turn };
                set_membership(index, &task.array_id, (task.index, id.clone()), is_added);
            }
        } else if job.is_waiting {
            set_membership(&mut self.waiting, &job.tenant_id, id.clone(), is_added);
            for dependency in &job.after {
                set_membership(&mut self.dependents, &JobId::from(&dependency.job_id), id.clone(), is_added);
            }
        }
        if !job.has_ended() {
            for input in &job.inputs {
                set_membership(&mut self.readers, &JobId::from(&input.job_id), id.clone(), is_added);
            }
        }
        for volume_id in &job.awaited_volume_ids {
            set_membership(&mut self.volume_waiters, volume_id, (job.create_time_ms, id.clone()), is_added);
        }
        if let Some(digest) = job.workdir_digest() {
            set_membership(&mut self.workdirs, digest, id.clone(), is_added);
        }
    }
}

impl Compute {
    pub(crate) fn put_job(&mut self, job: Job) {
        if let Some(old) = self.jobs.table.remove(&job.id) {
            self.jobs.update_indexes(&old, false);
            if old.awaited_volume_ids != job.awaited_volume_ids {
                self.wake_volume_waiters(&old.awaited_volume_ids);
            }
        }
        self.jobs.update_indexes(&job, true);
        self.jobs.table.put(job);
    }

    pub(super) fn remove_job(&mut self, id: &JobId) {
        if let Some(old) = self.jobs.table.remove(id) {
            self.jobs.update_indexes(&old, false);
            self.wake_volume_waiters(&old.awaited_volume_ids);
        }
    }

    /// Marks the job that is next in line for each of the volumes.
    pub(crate) fn wake_volume_waiters<'a>(&mut self, volume_ids: impl IntoIterator<Item = &'a StoreId>) {
        let waiters = volume_ids.into_iter().filter_map(|volume_id| self.jobs.first_waiter_for(volume_id));
        self.jobs_to_advance.extend(waiters.map(|(_, id)| id.clone()));
    }
}
