//! The teammates whom an owner has let into a VM or a job. Their keys are installed beside the owner's.

use gpucloud_common::Rejection;

use crate::proto::AllowUser;
use crate::{Applied, Job, State, Vm};

const MAX_ALLOWED_USERS: usize = 32;

impl Vm {
    pub fn allows(&self, user_id: &str) -> bool {
        self.spec.allowed_user_ids.iter().any(|id| id == user_id)
    }

    fn set_allowed(&mut self, user_id: &str, is_allowed: bool) {
        self.spec.allowed_user_ids.retain(|id| id != user_id);
        if is_allowed {
            self.spec.allowed_user_ids.push(user_id.to_owned());
        }
    }
}

impl State {
    /// For a job, this covers its nodes and the nodes of its tasks, including those that do not exist yet.
    pub(crate) fn allow_user(&mut self, AllowUser { id, user_id, revoke }: AllowUser) -> Applied {
        let job = self.compute.jobs.get(&id.as_str().into()).cloned();
        let vms: Vec<Vm> = match &job {
            Some(job) => {
                let jobs = [job].into_iter().chain(self.compute.jobs.tasks_of(&job.id, 0));
                jobs.flat_map(|job| self.compute.nodes_of(job)).cloned().collect()
            }
            None => vec![self.compute.vms.require(&id)?.clone()],
        };
        let template = job.as_ref().and_then(|job| job.template.as_deref());
        let Some(first) = template.or(vms.first()) else {
            return Err(Rejection::wrong_state("the task has no VM yet; name its array instead"));
        };
        if !revoke {
            self.access.users.find_member(&first.tenant_id, &user_id)?;
            if first.spec.allowed_user_ids.len() >= MAX_ALLOWED_USERS && !first.allows(&user_id) {
                return Err(Rejection::exhausted(format!(
                    "at most {MAX_ALLOWED_USERS} users can be let in; remove one first"
                )));
            }
        }
        if let Some(mut job @ Job { template: Some(_), .. }) = job {
            job.template.iter_mut().for_each(|template| template.set_allowed(&user_id, !revoke));
            self.compute.put_job(job);
        }
        for mut vm in vms {
            vm.set_allowed(&user_id, !revoke);
            self.put_vm(vm);
        }
        Ok(id)
    }

    /// A user who leaves a tenant and is added again starts without access.
    pub(crate) fn disallow_everywhere(&mut self, tenant_id: &str, user_id: &str) {
        let vms: Vec<Vm> = self.compute.vms.in_scope(tenant_id, "").filter(|vm| vm.allows(user_id)).cloned().collect();
        for mut vm in vms {
            vm.set_allowed(user_id, false);
            self.put_vm(vm);
        }
        self.update_job_templates(
            |vm| vm.tenant_id == tenant_id && vm.allows(user_id),
            |vm| vm.set_allowed(user_id, false),
        );
    }
}
