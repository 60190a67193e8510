//! Converts [`Job`] from and to its stored message.

use crate::convert::{convert_all, non_zero};
use crate::{ArrayTask, Job, proto};

impl From<proto::Job> for Job {
    fn from(message: proto::Job) -> Self {
        Self {
            id: message.id.into(),
            name: message.name,
            tenant_id: message.tenant_id.into(),
            create_time_ms: message.create_time_ms,
            vm_ids: convert_all(message.vm_ids),
            order: message.order.unwrap_or_default(),
            gpu: message.gpu.unwrap_or_default(),
            spot: message.spot,
            outcome: non_zero(message.outcome).and_then(|number| number.try_into().ok()),
            reason: message.reason,
            exit_code: message.exit_code,
            end_time_ms: non_zero(message.end_time_ms),
            is_retrying: message.is_retrying,
            delete_time_ms: non_zero(message.delete_time_ms),
            is_deletion_announced: message.is_deletion_announced,
            out_of_memory_peak_mib: message.out_of_memory_peak_mib,
            template: message.template.map(|template| Box::new((*template).into())),
            node_count: message.node_count,
            is_waiting: message.is_waiting,
            after: message.after,
            inputs: message.inputs,
            retries: message.retries,
            used_retries: message.used_retries,
            awaited_volume_ids: convert_all(message.awaited_volume_ids),
            array: message.array,
            task: message.task.map(|task| ArrayTask {
                array_id: task.array_id.into(),
                index: task.index,
                awaits_turn: task.awaits_turn,
            }),
        }
    }
}

impl From<Job> for proto::Job {
    fn from(job: Job) -> Self {
        Self {
            id: job.id.into(),
            name: job.name,
            tenant_id: job.tenant_id.into(),
            create_time_ms: job.create_time_ms,
            vm_ids: convert_all(job.vm_ids),
            order: Some(job.order),
            gpu: Some(job.gpu),
            spot: job.spot,
            outcome: job.outcome.map_or(0, Into::into),
            reason: job.reason,
            exit_code: job.exit_code,
            end_time_ms: job.end_time_ms.unwrap_or(0),
            is_retrying: job.is_retrying,
            delete_time_ms: job.delete_time_ms.unwrap_or(0),
            is_deletion_announced: job.is_deletion_announced,
            out_of_memory_peak_mib: job.out_of_memory_peak_mib,
            template: job.template.map(|template| Box::new((*template).into())),
            node_count: job.node_count,
            is_waiting: job.is_waiting,
            after: job.after,
            inputs: job.inputs,
            retries: job.retries,
            used_retries: job.used_retries,
            awaited_volume_ids: convert_all(job.awaited_volume_ids),
            array: job.array,
            task: job.task.map(|task| proto::ArrayTask {
                array_id: task.array_id.into(),
                index: task.index,
                awaits_turn: task.awaits_turn,
            }),
        }
    }
}
