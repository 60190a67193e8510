//! Who besides its owner can log in to a VM or read a job's files, and what everybody else is told.

use gpucloud_api::v1::user::Role;
use gpucloud_state::proto::AllowUser;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{Owned, State, Vm};
use tonic::Status;

use crate::services::request::Call;

impl<T> Call<T> {
    /// `id` is that of a VM or of a job.
    pub(super) fn plan_allow_user(&self, state: &State, id: &str, name: &str, revoke: bool) -> Result<Action, Status> {
        state.check_protocol(2, "letting a user in")?;
        let user = state.access.users.find_member(self.tenant_id(), name)?;
        if !revoke && user.member_role(self.tenant_id()) == Some(Role::Viewer) {
            return Err(Status::failed_precondition(format!(
                "{0} is a viewer, and so cannot log in anywhere; an admin can run `gcloudctl user update {0} --role \
                 member`",
                user.name
            )));
        }
        Ok(Action::AllowUser(AllowUser { id: id.to_owned(), user_id: user.id.to_string(), revoke }))
    }

    pub(super) fn whom_to_ask(&self, state: &State, owned: &Owned) -> String {
        let Owned { kind, name, .. } = owned;
        let noun = kind.replace("vm", "VM");
        let owner = state.access.owner_name(owned);
        let caller = state.access.users.name_of(self.user_id());
        let whom = if owned.owner_id.is_some() { format!("{owner} or an admin") } else { "an admin".to_owned() };
        format!("the {noun} {name} is {owner}'s; ask {whom} to run `gcloudctl {kind} allow {name} {caller}`")
    }

    /// Returns `None` if the cloud installs the caller's keys in the VM.
    pub(super) fn login_advice(&self, state: &State, vm: &Vm) -> Option<String> {
        let caller = state.access.users.get(self.user_id())?;
        if vm.owner.is_user(&caller.id) || caller.may_log_in_to(vm) {
            return None;
        }
        if caller.member_role(&vm.tenant_id).is_none() {
            return Some(format!(
                "an operator's keys open only the VMs of its own tenants; join this tenant with `gcloudctl user add {} \
                 --role operator`",
                caller.name
            ));
        }
        let job = vm.job_id().and_then(|id| state.compute.jobs.get(id));
        Some(self.whom_to_ask(state, &job.map_or(vm.owned(), |job| state.compute.owned_job(job))))
    }

    /// Finds a VM that the caller may start or stop. A user who has been let in may do that where logging in takes it:
    /// for the files of an ended job, and to wake a VM that was suspended because it was idle.
    pub(super) fn find_vm_to_power<'a>(&self, state: &'a State, name: &str, is_start: bool) -> Result<&'a Vm, Status> {
        let vm = state.compute.vms.find(self.tenant_id(), name)?;
        let is_woken = is_start && vm.spec.suspends_when_idle && vm.saved.is_some();
        if vm.allows(self.user_id()) && (vm.is_job_over() || is_woken) {
            return Ok(vm);
        }
        self.find_owned_vm(state, name)
    }
}
