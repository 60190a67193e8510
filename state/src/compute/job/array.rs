//! An array, which creates its tasks a few at a time. A large array therefore takes no more of the queue, or of the
//! leader's time, than a small array does.

use gpucloud_api::link::JobOrder;
use gpucloud_api::v1::job::State as JobState;
use gpucloud_common::Rejection;
use gpucloud_common::ids::JobId;

use crate::proto::JobArray;
use crate::{ArrayTask, Compute, Job, Object, State, Vm};

/// An array gives no further task a turn while this many of its tasks have yet to get a place.
const MAX_QUEUED_TASKS: usize = 32;

impl JobArray {
    pub fn count_ended(&self) -> u32 {
        self.succeeded + self.failed + self.cancelled
    }

    pub fn count_uncreated(&self) -> u32 {
        (self.indexes.len() as u32).saturating_sub(self.created)
    }
}

impl Compute {
    /// Whether a job that has not ended has yet to get a place.
    pub fn is_job_queued(&self, job: &Job) -> bool {
        job.is_waiting || self.nodes_of(job).next().is_some_and(Vm::is_waiting)
    }

    fn count_free_turns(&self, array_id: &JobId, limit: u32) -> usize {
        let mut by_limit = if limit == 0 { usize::MAX } else { limit as usize };
        let mut by_queue = MAX_QUEUED_TASKS;
        for task in self.jobs.tasks_with_turn(array_id) {
            by_limit = by_limit.saturating_sub(1);
            by_queue = by_queue.saturating_sub(self.is_job_queued(task).into());
        }
        by_limit.min(by_queue)
    }
}

impl State {
    pub(super) fn advance_array(&mut self, job: &mut Job) {
        if job.has_outcome() {
            let awaiting: Vec<Job> = self.compute.jobs.tasks_awaiting_turn(&job.id).cloned().collect();
            for task in awaiting {
                self.cancel_because(task, "its array has ended");
            }
        } else if let Err(rejection) = self.give_turns(job) {
            job.set_outcome(JobState::Failed, format!("its tasks cannot start: {}", rejection.message), None);
            self.compute.jobs_to_advance.insert(job.id());
        }

        let jobs = &self.compute.jobs;
        if jobs.tasks_with_turn(&job.id).chain(jobs.tasks_awaiting_turn(&job.id)).next().is_some() {
            return;
        }
        if !job.has_outcome() {
            let JobArray { indexes, failed, cancelled, .. } = job.array.clone().unwrap_or_default();
            if failed + cancelled == 0 {
                job.set_outcome(JobState::Succeeded, String::new(), Some(0));
            } else {
                let reason = format!("of its {} tasks, {failed} failed and {cancelled} were cancelled", indexes.len());
                job.set_outcome(JobState::Failed, reason, None);
            }
        }
        self.end_job(job, Vec::new());
    }

    /// The tasks that are to run again come before new tasks.
    fn give_turns(&mut self, job: &mut Job) -> Result<(), Rejection> {
        let limit = job.array.as_ref().map_or(0, |array| array.limit);
        for _ in 0..self.compute.count_free_turns(&job.id, limit) {
            let again = self.compute.jobs.tasks_awaiting_turn(&job.id).next().cloned();
            let Some(mut task) = again.or_else(|| self.next_new_task(job)) else { break };
            // Without this check, every remaining task would be created only to fail.
            if let Some(template) = &job.template {
                self.access.check_may_own(&template.owned())?;
                self.check_mount_list(template)?;
            }
            if self.compute.jobs.get(&task.id).is_none() {
                job.array.get_or_insert_default().created += 1;
            }
            task.task.get_or_insert_default().awaits_turn = false;
            self.compute.jobs_to_advance.insert(task.id());
            self.compute.put_job(task);
        }
        Ok(())
    }

    fn next_new_task(&self, job: &Job) -> Option<Job> {
        let array = job.array.as_ref()?;
        let index = *array.indexes.get(array.created as usize)?;
        Some(Job {
            id: JobId::from_entropy((self.first_number_for(&job.id) + u64::from(index)).to_be_bytes()),
            name: self.compute.jobs.find_free_name(&job.tenant_id, &format!("{}-{index}", job.name)),
            tenant_id: job.tenant_id.clone(),
            create_time_ms: self.now_ms,
            order: JobOrder { run: 1, ..JobOrder::default() },
            gpu: job.gpu.clone(),
            spot: job.spot,
            node_count: job.node_count,
            retries: job.retries,
            is_waiting: true,
            task: Some(ArrayTask { array_id: job.id(), index, awaits_turn: false }),
            ..Job::default()
        })
    }

    /// Adds `change` to the count of that outcome in the task's array. Does nothing for a job that is not a task.
    pub(super) fn count_outcome_of_task(&mut self, job: &Job, outcome: JobState, change: i32) {
        let Some(task) = &job.task else { return };
        let Some(mut array_job) = self.compute.jobs.get(&task.array_id).cloned() else { return };
        let array = array_job.array.get_or_insert_default();
        let count = match outcome {
            JobState::Succeeded => &mut array.succeeded,
            JobState::Failed => &mut array.failed,
            _ => &mut array.cancelled,
        };
        *count = count.saturating_add_signed(change);
        self.compute.jobs_to_advance.insert(array_job.id());
        self.compute.put_job(array_job);
    }

    /// Runs again the tasks that have failed or were cancelled, and goes on with the tasks that were never created.
    pub(super) fn rerun_array(&mut self, mut job: Job) -> Result<(), Rejection> {
        let tasks = self.compute.jobs.tasks_of(&job.id, 0).filter(|task| task.has_ended() && !task.has_succeeded());
        let tasks: Vec<Job> = tasks.cloned().collect();
        let array = job.array.get_or_insert_default();
        if tasks.is_empty() && (array.count_uncreated() == 0 || job.end_time_ms.is_none()) {
            return Err(Rejection::wrong_state(format!(
                "no task of {} has failed or was cancelled; to run a task again, give that task's name",
                job.name
            )));
        }
        for task in &tasks {
            let count = if task.outcome == Some(JobState::Failed) { &mut array.failed } else { &mut array.cancelled };
            *count = count.saturating_sub(1);
        }
        self.reopen_job(job);
        for task in tasks {
            self.reopen_task(task);
        }
        Ok(())
    }

    pub(super) fn rerun_task(&mut self, task: Job) -> Result<(), Rejection> {
        let array_job = self.compute.definition_of(&task).clone();
        if array_job.has_ended() {
            if array_job.array.as_ref().is_some_and(|array| array.count_uncreated() > 0) {
                return Err(Rejection::wrong_state(format!(
                    "the array {0} ended before all of its tasks had begun; `gcloudctl job rerun {0}` goes on with it",
                    array_job.name
                )));
            }
            self.compute.check_dependencies_can_be_met(&array_job)?;
            self.reopen_job(array_job);
        }
        self.count_outcome_of_task(&task, task.outcome.unwrap_or_default(), -1);
        self.reopen_task(task);
        Ok(())
    }

    fn reopen_task(&mut self, mut task: Job) {
        task.task.get_or_insert_default().awaits_turn = true;
        self.reopen_job(task);
    }
}
