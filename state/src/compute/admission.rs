//! Creating and starting VMs: each gets its place with the same command, or joins the queue.

use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;

use crate::store::{CreateVm, RefuseVm, StartVm, Vm};
use crate::{Applied, Object, State};

const MAX_IN_LINE_PER_TENANT: usize = 10_000;

impl State {
    fn check_line(&self, tenant_id: &str) -> Result<(), Rejection> {
        let mut own = self.compute.vms.in_line().filter(|vm| vm.tenant_id == tenant_id);
        match self.compute.vms.in_line().len() >= MAX_IN_LINE_PER_TENANT
            && own.nth(MAX_IN_LINE_PER_TENANT - 1).is_some()
        {
            true => Err(Rejection::exhausted(format!(
                "a tenant can have at most {MAX_IN_LINE_PER_TENANT} VMs in the queue"
            ))),
            false => Ok(()),
        }
    }

    /// With its address and its ports.
    fn christen(&self, mut vm: Vm) -> Result<Vm, Rejection> {
        self.compute.vms.check_name(&vm)?;
        self.check_may_own(&vm.owned())?;
        self.check_mounts(&vm)?;
        if self.compute.vms.get(&vm.id()).is_some() {
            return Err(Rejection::already_exists("a VM with this id already exists"));
        }
        let ip_address = if vm.node().is_control_plane { vm.ip_address } else { self.free_address(&vm.tenant_id)? };
        let wanted = std::mem::take(&mut vm.spec.get_or_insert_default().ports);
        vm.spec.get_or_insert_default().ports = self.assign_ports(&vm, wanted)?;
        let vm = self.enlist(vm)?;
        let queue_time_ms = if vm.queue_time_ms > 0 { self.now_ms.max(1) } else { 0 };
        Ok(Vm { ip_address, create_time_ms: self.now_ms, queue_time_ms, state: VmState::Queued.into(), ..vm })
    }

    pub(crate) fn create_vms(&mut self, creates: Vec<CreateVm>) -> Applied {
        let ids: Vec<_> = creates.iter().flat_map(|create| &create.vm).map(|vm| vm.id.clone()).collect();
        let mut entered = Vec::new();
        let create_all = || {
            let mut members = Vec::new();
            for CreateVm { vm, placement } in creates {
                let mut vm = self.christen(vm.unwrap_or_default())?;
                vm.mate_ids = ids.iter().filter(|id| **id != vm.id).cloned().collect();
                let joins_the_line = placement.is_none() && vm.is_in_line();
                if joins_the_line {
                    self.check_line(&vm.tenant_id)?;
                }
                // So that the next one gets another address.
                if joins_the_line || ids.len() > 1 {
                    entered.push(vm.id());
                    self.put_vm(vm.clone());
                }
                members.extend((!joins_the_line).then(|| (vm, placement.unwrap_or_default())));
            }
            self.reserve(members)
        };
        create_all().inspect_err(|_| entered.iter().for_each(|id| self.remove_vm(id)))?;
        Ok(ids.join(","))
    }

    pub(crate) fn start_vm(&mut self, start: StartVm) -> Applied {
        let mut vm = self.compute.vms.require(&start.id)?.clone();
        if start.accepted_prices.is_some() && self.runs_protocol(2) {
            vm.accepted_prices = start.accepted_prices;
            if vm.is_in_line() {
                self.put_vm(vm.clone());
            }
        }
        if !(if start.only_if_queued { vm.is_waiting() } else { vm.needs_place()? }) {
            return Ok(start.id);
        }
        if start.for_files {
            return self.start_for_files(vm).map(|()| start.id);
        }
        if start.queue {
            self.check_line(&vm.tenant_id)?;
            vm = vm.lined_up(self.now_ms, &start.reason);
        }
        match start.placement {
            None if start.queue => self.put_vm(vm),
            placement => self.reserve(vec![(vm, placement.unwrap_or_default())])?,
        }
        Ok(start.id)
    }

    pub(crate) fn start_vms(&mut self, starts: Vec<StartVm>) -> Applied {
        let member =
            |StartVm { id, placement, .. }| match self.compute.vms.get(&(&id).into()).filter(|vm| vm.is_waiting()) {
                Some(vm) => Ok((vm.clone(), placement.unwrap_or_default())),
                None => Err(Rejection::stale("one of them no longer waits")),
            };
        self.reserve(starts.into_iter().map(member).collect::<Result<_, _>>()?).map(|()| String::new())
    }

    pub(crate) fn refuse_vm(&mut self, refuse: RefuseVm) -> Applied {
        let vm = self.compute.vms.require(&refuse.id)?;
        if vm.is_waiting() {
            self.turn_away(vm.clone(), VmState::Failed, &refuse.reason);
        }
        Ok(refuse.id)
    }

    /// One that has not started will not, and so neither will those that were to start with it.
    pub(crate) fn turn_away(&mut self, vm: Vm, state: VmState, reason: &str) {
        let for_mates = format!("{}, which was to start with it, cannot: {reason}", vm.name);
        for mate in self.compute.vms.mates_of(&vm).cloned().collect::<Vec<_>>() {
            self.put_vm(mate.released(state, &for_mates));
        }
        self.put_vm(vm.released(state, reason));
    }
}
