//! Who may mount a share writable: the whole tenant, or only the share's owner and the admins.

use gpucloud_api::v1::UpdateShareRequest;
use gpucloud_api::v1::share::Writers;
use gpucloud_api::v1::user::Role;
use gpucloud_common::Rejection;

use crate::{Applied, Owner, State, Store, VmSpec};

impl Store {
    pub fn writers(&self) -> Writers {
        if self.only_owner_writes { Writers::Owner } else { Writers::Tenant }
    }
}

impl State {
    pub(crate) fn update_share(&mut self, update: UpdateShareRequest) -> Applied {
        let share = Store {
            only_owner_writes: update.writers() != Writers::Tenant,
            ..self.storage.stores.require(&update.share)?.clone()
        };
        if share.only_owner_writes
            && let Some(writer) = self.other_writer_of(&share)
        {
            return Err(Rejection::wrong_state(format!(
                "{writer} is another member's, and has {} writable; mount it there with :ro first",
                share.title()
            )));
        }
        self.put_store(share);
        Ok(update.share)
    }

    /// Names a VM or a node pool that has the share writable, and that belongs neither to its owner nor to an admin.
    fn other_writer_of(&self, share: &Store) -> Option<String> {
        let is_other_writer = |owner: &Owner, spec: &VmSpec| {
            let user = owner.user_id().and_then(|id| self.access.users.get(&id.into()));
            let role = user.and_then(|user| user.role_in(&share.tenant_id));
            let is_privileged =
                owner.user_id() == share.owner.user_id() || matches!(role, Some(Role::Admin | Role::Operator));
            !is_privileged
                && !share.read_only
                && spec.shares.iter().any(|mount| share.id == mount.share && !mount.read_only)
        };
        if let Some(vm) = self.compute.vms.using(&share.id).find(|vm| is_other_writer(&vm.owner, &vm.spec)) {
            return Some(format!("the VM {}", vm.name));
        }
        self.kubernetes.clusters.in_scope(&share.tenant_id, "").find_map(|cluster| {
            let mut pools = self.kubernetes.node_pools.in_scope(&cluster.id, "");
            let pool = pools.find(|pool| is_other_writer(&cluster.owner, &pool.spec))?;
            Some(format!("the node pool {}", pool.name))
        })
    }
}
