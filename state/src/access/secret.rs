//! Secrets: values that VMs get as environment variables.
//!
//! A VM names its secrets, and they are looked up for its owner whenever its order is built. So a new value reaches the
//! VM's next boot, and a VM that is given to another user takes none of its former owner's secrets along.

use gpucloud_api::link::SecretOrder;
use gpucloud_common::Rejection;
use gpucloud_common::ids::{SecretId, TenantId, UserId};

use crate::proto::SetSecret;
use crate::table::impl_object;
use crate::{Access, Applied, State, Vm, WHOLE_TENANT};

const MAX_PER_SCOPE: usize = 100;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Secret {
    pub id: SecretId,
    pub name: String,
    pub tenant_id: TenantId,
    /// A secret without an owner is shared by the whole tenant.
    pub owner_id: Option<UserId>,
    /// This is the [`secret_scope`] of the two fields above.
    pub(crate) scope: String,
    pub sealed_value: Vec<u8>,
    pub update_time_ms: i64,
}

impl_object!(Secret, SecretId, "secret", "secret list", |secret| (&secret.name, &secret.scope));

/// Returns the scope of a user's secrets in a tenant. The shared secrets have the user [`WHOLE_TENANT`].
pub fn secret_scope(tenant_id: &str, user_id: &str) -> String {
    format!("{tenant_id}/{user_id}")
}

impl Access {
    /// Returns the user's own secret of that name, or else the tenant's shared secret.
    pub fn secret_for(&self, tenant_id: &str, user_id: Option<&str>, name: &str) -> Option<&Secret> {
        let mut scopes = user_id.into_iter().chain([WHOLE_TENANT]).map(|user_id| secret_scope(tenant_id, user_id));
        scopes.find_map(|scope| self.secrets.find(&scope, name).ok())
    }

    /// The values are still encrypted.
    pub fn secret_orders(&self, vm: &Vm) -> Vec<SecretOrder> {
        let order = |name: &String| {
            let secret = self.secret_for(&vm.tenant_id, vm.owner.user_id(), name);
            SecretOrder {
                name: name.clone(),
                value: secret.map(|secret| secret.sealed_value.clone()).unwrap_or_default(),
            }
        };
        vm.spec.secrets.iter().map(order).collect()
    }
}

impl State {
    pub(crate) fn set_secret(&mut self, SetSecret { secret, only_if_new }: SetSecret) -> Applied {
        let mut secret = Secret { update_time_ms: self.now_ms, ..secret.unwrap_or_default().into() };
        self.access.tenants.require(&secret.tenant_id)?;
        if let Some(owner_id) = &secret.owner_id {
            self.access.users.require(owner_id)?;
        }
        match self.access.secrets.find(&secret.scope, &secret.name) {
            Ok(_) if only_if_new => self.access.secrets.check_name(&secret)?,
            Ok(old) => secret.id = old.id.clone(),
            Err(_) if self.access.secrets.in_scope(&secret.scope, "").count() >= MAX_PER_SCOPE => {
                return Err(Rejection::exhausted(format!(
                    "a user or a tenant can have at most {MAX_PER_SCOPE} secrets; delete one first"
                )));
            }
            Err(_) => {}
        }
        self.renew_orders_for_tenant(&secret.tenant_id);
        let id = secret.id.to_string();
        self.access.secrets.put(secret);
        Ok(id)
    }

    pub(crate) fn delete_secret(&mut self, id: &str) -> Applied {
        let Secret { id, tenant_id, .. } = self.access.secrets.require(id)?.clone();
        self.access.secrets.remove(&id);
        self.renew_orders_for_tenant(&tenant_id);
        Ok(id.into())
    }
}
