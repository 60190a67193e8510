//! Converts [`Vm`] from and to its stored message.
//!
//! The message is flat. Its fields of an [`ActiveRun`] are set only with a claim, and those of a [`JobNode`] only with a
//! job's id, so they are ignored otherwise.

use crate::convert::{convert_all, enum_or_default, non_empty, non_zero, or_empty};
use crate::proto::vm::Claim as StoredClaim;
use crate::{ActiveRun, Claim, JobNode, LatestRun, Owner, QueueTicket, Vm, VmPlacement, proto};

impl From<proto::Vm> for Vm {
    fn from(message: proto::Vm) -> Self {
        let claim = match message.claim() {
            StoredClaim::None => None,
            StoredClaim::Reserved => Some(Claim::Reserved),
            StoredClaim::Held => Some(Claim::Held),
        };
        let active_run = claim.map(|claim| ActiveRun {
            claim,
            gpus: message.gpus,
            gpu_model: non_empty(message.gpu_model),
            vmm: enum_or_default(message.vmm),
            stays_down: message.stays_down,
            has_expired: message.has_expired,
            warning: non_empty(message.warning),
            end_warning: non_empty(message.end_warning),
            driver_error: non_empty(message.driver_error),
            unmanaged: message.unmanaged,
            lan_address: non_empty(message.lan_address),
            normal_spec: message.normal_spec,
            suspension: message.suspension,
        });
        let job = non_empty(message.job_id).map(|job_id| JobNode {
            job_id,
            needs_docker: message.needs_docker,
            exit_code: message.exit_code,
            was_interrupted: message.was_interrupted,
            failed_resumes: message.failed_resumes,
            written_disk_mib: message.written_disk_mib,
            is_job_over: message.is_job_over,
            is_disk_shrunk: message.is_disk_shrunk,
            needs_pipeline_host: message.needs_pipeline_host,
            out_of_memory_peak_mib: message.out_of_memory_peak_mib,
        });
        Self {
            id: message.id.into(),
            name: message.name,
            tenant_id: message.tenant_id.into(),
            owner: Owner::from_proto(message.owner_id, message.former_owner),
            was_given: message.was_given,
            create_time_ms: message.create_time_ms,
            spec: message.spec.unwrap_or_default(),
            state: enum_or_default(message.state),
            reason: message.reason,
            placement: VmPlacement {
                host_id: non_empty(message.host_id),
                sizes: message.sizes,
                lost_host_id: non_empty(message.lost_host_id),
                move_error: non_empty(message.move_error),
            },
            active_run,
            latest_run: LatestRun {
                number: message.run,
                claim_time_ms: message.claim_time_ms,
                preempt_time_ms: non_zero(message.preempt_time_ms),
                notice_s: message.notice_s,
                force_stop: message.force_stop,
                console_tail: non_empty(message.console_tail),
            },
            queue: QueueTicket { since_ms: non_zero(message.queue_time_ms), group_ids: convert_all(message.group_ids) },
            ip_address: message.ip_address,
            ssh_host_key: non_empty(message.ssh_host_key),
            image: message.image,
            image_digest: non_empty(message.image_digest),
            volumes: convert_all(message.volumes),
            job,
            node: message.node.map(|node| Box::new((*node).into())),
            rental: message.rental.map(|rental| Box::new((*rental).into())),
            accepted_prices: message.accepted_prices,
            saved: message.saved,
        }
    }
}

impl From<Vm> for proto::Vm {
    fn from(vm: Vm) -> Self {
        let claim = match vm.claim() {
            None => StoredClaim::None,
            Some(Claim::Reserved) => StoredClaim::Reserved,
            Some(Claim::Held) => StoredClaim::Held,
        };
        // Apart from its claim, which is not used below, a new run has only empty fields.
        let run = vm.active_run.unwrap_or_else(|| ActiveRun::new(Claim::Reserved));
        let job = vm.job.unwrap_or_default();
        let (owner_id, former_owner) = vm.owner.into_proto();
        Self {
            id: vm.id.into(),
            name: vm.name,
            tenant_id: vm.tenant_id.into(),
            owner_id,
            former_owner,
            was_given: vm.was_given,
            create_time_ms: vm.create_time_ms,
            spec: Some(vm.spec),
            state: vm.state.into(),
            reason: vm.reason,
            host_id: or_empty(vm.placement.host_id),
            sizes: vm.placement.sizes,
            lost_host_id: or_empty(vm.placement.lost_host_id),
            move_error: or_empty(vm.placement.move_error),
            claim: claim.into(),
            gpus: run.gpus,
            gpu_model: or_empty(run.gpu_model),
            vmm: run.vmm.into(),
            stays_down: run.stays_down,
            has_expired: run.has_expired,
            warning: or_empty(run.warning),
            end_warning: or_empty(run.end_warning),
            driver_error: or_empty(run.driver_error),
            unmanaged: run.unmanaged,
            lan_address: or_empty(run.lan_address),
            normal_spec: run.normal_spec,
            suspension: run.suspension,
            run: vm.latest_run.number,
            claim_time_ms: vm.latest_run.claim_time_ms,
            preempt_time_ms: vm.latest_run.preempt_time_ms.unwrap_or(0),
            notice_s: vm.latest_run.notice_s,
            force_stop: vm.latest_run.force_stop,
            console_tail: or_empty(vm.latest_run.console_tail),
            queue_time_ms: vm.queue.since_ms.unwrap_or(0),
            group_ids: convert_all(vm.queue.group_ids),
            ip_address: vm.ip_address,
            ssh_host_key: or_empty(vm.ssh_host_key),
            image: vm.image,
            image_digest: or_empty(vm.image_digest),
            volumes: convert_all(vm.volumes),
            job_id: job.job_id.into(),
            needs_docker: job.needs_docker,
            exit_code: job.exit_code,
            was_interrupted: job.was_interrupted,
            failed_resumes: job.failed_resumes,
            written_disk_mib: job.written_disk_mib,
            is_job_over: job.is_job_over,
            is_disk_shrunk: job.is_disk_shrunk,
            needs_pipeline_host: job.needs_pipeline_host,
            out_of_memory_peak_mib: job.out_of_memory_peak_mib,
            node: vm.node.map(|node| Box::new((*node).into())),
            rental: vm.rental.map(|rental| Box::new((*rental).into())),
            accepted_prices: vm.accepted_prices,
            saved: vm.saved,
        }
    }
}
