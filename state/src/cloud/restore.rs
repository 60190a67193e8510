//! Starting again from a state that may be out of date, and holding back what would do harm if it is.

use gpucloud_api::link::AddOperatorTokenRequest;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;

use crate::store::{Host, Job, Restore};
use crate::{Applied, Object, State, Table, Topic};

impl State {
    /// Opens a new epoch with one controller. The hosts have moved on since this state was current, so nothing starts
    /// on one until it has said what it has.
    pub(crate) fn restore(&mut self, Restore { controller, token, is_recovery, keeps_tokens }: Restore) -> Applied {
        // By the clock, so that of two restores from one backup the later one wins.
        self.cloud.epoch = (self.cloud.epoch + 1).max(self.now_ms.try_into().unwrap_or(0));
        // Past any that the lost cloud reached, since orders for GPUs take their serials from it.
        self.cloud.revision = self.cloud.revision.max(self.cloud.epoch << 10);
        (self.fleet.controllers, self.fleet.join_tokens) = (Table::default(), Table::default());
        let controller_number = self.number_and_add(controller.unwrap_or_default());
        self.raise_protocol(self.common_protocol())?;
        self.cloud.is_restore_unconfirmed = is_recovery;
        if !keeps_tokens {
            (self.access.tokens, self.access.token_ids) = Default::default();
        }
        if let Some(token) = token {
            self.add_operator_token(AddOperatorTokenRequest { controller_number, ..token })?;
        }
        for vm in self.compute.vms.all().filter(|vm| vm.state() == VmState::Queued).cloned().collect::<Vec<_>>() {
            self.put_vm(vm.released(VmState::Stopped, "it was waiting to start when the cloud was restored"));
        }
        self.drop_tasks(|_| true, "the cloud was restored meanwhile");
        for mut host in self.fleet.hosts.all().cloned().collect::<Vec<_>>() {
            host.draining = false;
            self.put_host(Host { unreachable: true, unreconciled: true, gpu_orders: Vec::new(), ..host });
        }
        Ok(controller_number.to_string())
    }

    /// While this holds, no VM is stopped for lack of funds, no timer deletes anything, and no running VM gains an SSH key.
    pub fn is_restore_unconfirmed(&self) -> bool {
        self.cloud.is_restore_unconfirmed
    }

    /// The owner of anything that is about to be deleted gets a new warning, with the full warning time.
    pub(crate) fn confirm_restore(&mut self) -> Applied {
        if !std::mem::take(&mut self.cloud.is_restore_unconfirmed) {
            return Err(Rejection::wrong_state("no restore waits to be confirmed"));
        }
        for job in Vec::from_iter(self.compute.jobs.all().filter(|job| job.is_deletion_announced).cloned()) {
            self.put_job(Job { is_deletion_announced: false, ..job });
        }
        for mut meter in Vec::from_iter(self.market.meters.all().filter(|meter| meter.grace.is_some()).cloned()) {
            meter.grace.iter_mut().for_each(|grace| grace.is_announced = false);
            self.market.meters.put(meter);
        }
        self.changes.extend(self.fleet.hosts.all().map(|host| Topic::Orders(host.id())));
        Ok(String::new())
    }
}
