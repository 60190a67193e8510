//! The commands of this part of the state, and their lines in the audit trail.

use std::ops::ControlFlow;

use crate::audit::events::{about, happening};
use crate::store::command::Action;
use crate::store::{Happening, Vm};
use crate::{Applied, State};

fn creation(first: &Vm, count: usize) -> Happening {
    let kind = if first.spec().spot { "spot" } else { "on-demand" };
    let others = if count > 1 { format!(", with {} more like it", count - 1) } else { String::new() };
    Happening::to(&first.owned(), "create").because(format!("{kind}, GPUs: {}{others}", first.spec().gpu()))
}

impl State {
    /// Applies a command of this part, and passes any other on.
    pub(crate) fn apply_to_compute(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::ReportVms(reports) => self.report_vms(reports),
            Action::CreateVm(create) => self.create_vms(vec![create]),
            Action::StartVm(start) => self.start_vm(start),
            Action::StopVm(stop) => self.stop_vm(stop),
            Action::RebootVm(id) => self.reboot_vm(&id),
            Action::PreemptVm(id) => self.preempt_vm(&id),
            Action::DeleteVm(id) => self.delete_vm(&id),
            Action::UpdateVm(update) => self.update_vm(update),
            Action::RefuseVm(refuse) => self.refuse_vm(refuse),
            Action::CreateVms(create) => self.create_vms(create.vms),
            Action::StartVms(start) => self.start_vms(start.vms),
            Action::ExpireVm(expire) => self.expire_vm(expire),
            Action::SetTimeouts(set) => self.set_timeouts(set),
            Action::CreateImage(image) => self.create_image(image),
            Action::DeleteImage(key) => self.delete_image(&key),
            Action::CreateJob(create) => self.create_job(create),
            Action::CancelJob(id) => self.cancel_job(&id),
            Action::DeleteJob(id) => self.delete_job(&id),
            other => return ControlFlow::Continue(other),
        })
    }

    /// The audit event of a command of this part. The cloud's routine has none.
    pub(crate) fn describe_in_compute(&self, action: &Action, _tenant_id: &str) -> Option<Happening> {
        let owned = |verb: &str, id: &str| self.possession(id).ok().map(|owned| Happening::to(&owned, verb));
        Some(match action {
            Action::CreateVm(create) => creation(create.vm.as_ref()?, 1),
            Action::CreateVms(create) => creation(create.vms.first()?.vm.as_ref()?, create.vms.len()),
            Action::CreateImage(image) => Happening::to(&image.into(), "create"),
            Action::DeleteImage(key) => Happening::to(&self.compute.images.get(key)?.into(), "delete"),
            Action::CreateJob(create) => {
                let job = create.job.as_ref()?;
                let detail =
                    format!("nodes: {}, GPUs of each: {}", job.vm_ids.len(), job.gpu.clone().unwrap_or_default());
                happening("job.create", &job.tenant_id, &job.id, &job.name).because(detail)
            }
            Action::CancelJob(id) => Happening::to(&self.owned_job(self.compute.jobs.require(id).ok()?), "cancel"),
            Action::DeleteJob(id) => Happening::to(&self.owned_job(self.compute.jobs.require(id).ok()?), "delete"),
            Action::SetTimeouts(set) => about(&self.access.tenants, "tenant.update", &set.tenant_id, &set.tenant_id)
                .because("timeouts of its VMs"),
            Action::StartVm(start) if start.only_if_queued => return None,
            Action::StartVm(start) => owned("start", &start.id)?,
            Action::StopVm(stop) => owned("stop", &stop.id)?.because(if stop.force { "by force" } else { "" }),
            Action::RebootVm(id) => owned("reboot", id)?,
            Action::PreemptVm(id) => owned("preempt", id)?,
            Action::DeleteVm(id) => owned("delete", id)?,
            Action::UpdateVm(update) => owned("update", &update.id)?,
            _ => return None,
        })
    }
}
