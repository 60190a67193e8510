//! Users' SSH keys.

use gpucloud_api::v1::user::Role;
use gpucloud_common::Rejection;
use gpucloud_common::ids::SshKeyId;

use crate::store::{SshKey, Vm};
use crate::{Applied, Object, State};

const MAX_KEYS_PER_USER: usize = 100;

impl Object for SshKey {
    type Id = SshKeyId;
    const NOUN: &str = "SSH key";
    const LISTED_BY: &str = "ssh-key list";

    fn id(&self) -> SshKeyId {
        (&self.id).into()
    }
    fn name(&self) -> &str {
        &self.name
    }
    fn scope(&self) -> &str {
        if self.keyring.is_empty() { &self.owner_id } else { &self.keyring }
    }
}

/// The scope of a user's keys. Those that a confined token adds have one of their own, and open only its tenant's VMs.
pub fn keyring(user_id: &str, confined_to: Option<&str>) -> String {
    confined_to.map_or(user_id.to_owned(), |tenant_id| format!("{user_id}/{tenant_id}"))
}

impl State {
    pub(crate) fn add_ssh_key(&mut self, key: SshKey) -> Applied {
        self.access.users.require(&key.owner_id)?;
        let owned = || self.access.ssh_keys.in_scope(key.scope(), "");
        if let Some(same) = owned().find(|known| known.fingerprint == key.fingerprint) {
            return Ok(same.id.clone());
        }
        if owned().count() >= MAX_KEYS_PER_USER {
            return Err(Rejection::exhausted(format!(
                "a user can have at most {MAX_KEYS_PER_USER} SSH keys; remove one with `gcloudctl ssh-key delete`"
            )));
        }
        self.access.ssh_keys.check_name(&key)?;
        self.keys_changed(&key.owner_id);
        let id = key.id.clone();
        self.access.ssh_keys.put(SshKey { create_time_ms: self.now_ms, ..key });
        Ok(id)
    }

    pub(crate) fn delete_ssh_key(&mut self, id: &str) -> Applied {
        let key = self.access.ssh_keys.require(id)?.clone();
        self.access.ssh_keys.remove(&id.into());
        let is_in_reach =
            |vm: &Vm| vm.owner_id == key.owner_id && (key.keyring.is_empty() || vm.tenant_id == key.tenant_id);
        self.withdraw_keys(|vm, given| is_in_reach(vm) && *given == key.public_key);
        self.keys_changed(&key.owner_id);
        Ok(id.to_owned())
    }

    fn keys_changed(&mut self, owner_id: &str) {
        let Ok(user) = self.access.users.require(owner_id) else { return };
        let tenants = self.access.tenants.all().filter(|tenant| user.role_in(&tenant.id).is_some());
        tenants.map(|tenant| tenant.id.clone()).collect::<Vec<_>>().iter().for_each(|id| self.renew_orders_of(id));
    }

    /// Takes keys out of those that VMs were given at their creation.
    pub(crate) fn withdraw_keys(&mut self, goes: impl Fn(&Vm, &String) -> bool) {
        let affected = self.compute.vms.all().filter(|vm| vm.spec().ssh_keys.iter().any(|key| goes(vm, key)));
        for old in affected.cloned().collect::<Vec<_>>() {
            let mut vm = old.clone();
            vm.spec.get_or_insert_default().ssh_keys.retain(|key| !goes(&old, key));
            self.put_vm(vm);
        }
    }

    pub fn keys_of(&self, user_id: &str, tenant_id: &str) -> impl Iterator<Item = &String> + use<'_> {
        let ring = |ring: String| self.access.ssh_keys.in_scope(&ring, "").map(Object::id).collect::<Vec<_>>();
        let ids = [None, Some(tenant_id)].map(|confined_to| ring(keyring(user_id, confined_to))).concat();
        ids.into_iter().filter_map(|id| Some(&self.access.ssh_keys.get(&id)?.public_key))
    }

    /// Its owner's, unless that is a viewer now, its tenant's admins', and its own.
    pub(crate) fn keys_for(&self, vm: &Vm) -> Vec<String> {
        let owner = self.access.users.get(&(&vm.owner_id).into());
        let is_demoted = owner.is_some_and(|owner| owner.role_in(&vm.tenant_id) == Some(Role::Viewer));
        let others = self.access.users.members(&vm.tenant_id, "").filter(|user| user.id != vm.owner_id);
        let admins = others.filter(|user| user.membership(&vm.tenant_id) == Some(Role::Admin));
        let users = owner.filter(|_| !is_demoted).into_iter().chain(admins);
        let given = vm.spec().ssh_keys.iter().filter(|_| !is_demoted);
        users.flat_map(|user| self.keys_of(&user.id, &vm.tenant_id)).chain(given).cloned().collect()
    }
}
