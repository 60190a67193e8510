//! The commands of this part of the state, and their lines in the audit trail.

use std::ops::ControlFlow;

use gpucloud_api::v1::UpdateTenantRequest;
use gpucloud_api::v1::api_token::Kind as TokenKind;
use gpucloud_api::v1::user::Role;

use crate::audit::events::{about, happening};
use crate::store::Happening;
use crate::store::command::Action;
use crate::{Applied, CLOUD, Object, State};

fn role_name(role: Role) -> String {
    role.as_str_name().to_lowercase()
}

fn tenant_changes(update: &UpdateTenantRequest) -> String {
    let changes = [
        update.requests_per_second.map(|rate| format!("{rate} requests a second")),
        update.allowed_ranges.as_ref().map(|ranges| format!("allowed ranges [{}]", ranges.values.join(", "))),
        update.bridge.as_ref().map(|bridge| format!("bridge {bridge:?}")),
        update.weight.map(|weight| format!("weight {weight}")),
        update.vm_limits.map(|_| "limits of its VMs".to_owned()),
    ];
    changes.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

impl State {
    /// Applies a command of this part, and passes any other on.
    pub(crate) fn apply_to_access(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::AddSshKey(key) => self.add_ssh_key(key),
            Action::DeleteSshKey(id) => self.delete_ssh_key(&id),
            Action::CreateTenant(tenant) => self.create_tenant(tenant),
            Action::AddOperatorToken(token) => self.add_operator_token(token),
            Action::Refuse(refusal) => Err(refusal.rejection()),
            Action::UpdateTenant(update) => self.update_tenant(update),
            Action::DeleteTenant(id) => self.delete_tenant(&id),
            Action::AddUser(enrol) => self.add_user(enrol),
            Action::SetRole(change) => self.set_role(change),
            Action::CreateToken(token) => self.create_token(token),
            Action::RevokeToken(id) => self.revoke_token(&id),
            Action::SetOwner(set) => self.set_owner(set),
            Action::SetQuota(set) => self.set_quota(set),
            Action::CreateSession(create) => self.create_session(create),
            Action::ReplaceSecret(replace) => self.replace_secret(replace),
            other => return ControlFlow::Continue(other),
        })
    }

    /// The audit event of a command of this part. The cloud's routine has none.
    pub(crate) fn describe_in_access(&self, action: &Action, tenant_id: &str) -> Option<Happening> {
        let owned = |verb: &str, id: &str| self.possession(id).ok().map(|owned| Happening::to(&owned, verb));
        let user_name = |id: &str| self.access.users.require(id).map_or("", Object::name);
        Some(match action {
            Action::AddSshKey(key) => happening("ssh-key.add", tenant_id, &key.id, &key.name).because(&key.fingerprint),
            Action::DeleteSshKey(id) => about(&self.access.ssh_keys, "ssh-key.delete", tenant_id, id),
            Action::SetQuota(set) if set.user_id.is_empty() => {
                about(&self.access.tenants, "quota.set", &set.tenant_id, &set.tenant_id)
            }
            Action::SetQuota(set) => about(&self.access.users, "quota.set", &set.tenant_id, &set.user_id),
            Action::SetOwner(set) => owned("give", &set.id)?.because(format!("to {}", user_name(&set.user_id))),
            Action::CreateTenant(tenant) => happening("tenant.create", &tenant.id, &tenant.id, &tenant.name),
            Action::UpdateTenant(update) => {
                about(&self.access.tenants, "tenant.update", &update.tenant, &update.tenant)
                    .because(tenant_changes(update))
            }
            Action::DeleteTenant(id) => about(&self.access.tenants, "tenant.delete", id, id),
            Action::AddUser(enrol) => {
                happening("user.add", &enrol.tenant_id, &enrol.id, &enrol.name).because(role_name(enrol.role()))
            }
            Action::SetRole(change) => match change.role() {
                Role::Unspecified => about(&self.access.users, "user.remove", &change.tenant_id, &change.user_id),
                role => about(&self.access.users, "user.update", &change.tenant_id, &change.user_id)
                    .because(role_name(role)),
            },
            Action::CreateToken(token) => self.about_token("token.create", tenant_id, &token.id, &token.user_id),
            Action::RevokeToken(id) => {
                self.about_token("token.revoke", tenant_id, id, &self.access.tokens.require(id).ok()?.user_id)
            }
            Action::AddOperatorToken(_) => Happening::of_the_cloud("token.create").because("by gpucloudd admin-token"),
            Action::CreateSession(create) => {
                let token = create.token.as_ref().filter(|token| token.kind() == TokenKind::Session)?;
                self.about_token("token.sign-in", tenant_id, &token.id, &token.user_id)
            }
            _ => return None,
        })
    }

    /// It is filed under a tenant of the token's user: an operator need not name that tenant, and the one that the call
    /// acted in must not hear of a stranger.
    fn about_token(&self, action: &str, tenant_id: &str, id: &str, user_id: &str) -> Happening {
        let Ok(user) = self.access.users.require(user_id) else { return happening(action, CLOUD, id, id) };
        let own = user.tenant_ids.iter().find(|own| *own == tenant_id).or(user.tenant_ids.first());
        happening(action, own.map_or(CLOUD, String::as_str), id, id).because(format!("of {}", user.name))
    }
}
