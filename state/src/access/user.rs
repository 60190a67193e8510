//! Users, and their roles in tenants.
//!
//! A user that an operator adds belongs to the cloud, and can be in several tenants. One that an admin adds belongs to
//! that tenant alone, so its name neither reveals nor reaches a namesake elsewhere.

use std::collections::BTreeMap;
use std::ops::Deref;

use gpucloud_api::v1::user::Role;
use gpucloud_common::Rejection;
use gpucloud_common::ids::{TenantId, UserId};
use gpucloud_common::text::quoted;

use crate::store::{Enrol, Membership, User};
use crate::table::object;
use crate::{Applied, CLOUD, Object, State, Table, Topic};

const MAX_USERS_PER_TENANT: usize = 1000;

object!(User, UserId, "user", "user list", |it| (&it.name, &it.home_tenant_id));

impl User {
    /// Whether or not it is an operator. A role that is missing or unknown gives the fewest rights.
    pub fn membership(&self, tenant_id: &str) -> Option<Role> {
        let role = self.roles.get(tenant_id).and_then(|role| (*role).try_into().ok()).unwrap_or(Role::Viewer);
        self.tenant_ids.iter().any(|id| id == tenant_id).then_some(role)
    }

    pub fn role_in(&self, tenant_id: &str) -> Option<Role> {
        if self.operator { Some(Role::Operator) } else { self.membership(tenant_id) }
    }

    pub(crate) fn without(mut self, tenant_id: &str) -> Self {
        self.tenant_ids.retain(|id| id != tenant_id);
        self.roles.remove(tenant_id);
        self
    }

    fn with(mut self, tenant_id: &str, role: Role) -> Self {
        self.tenant_ids.extend(self.membership(tenant_id).is_none().then(|| tenant_id.to_owned()));
        self.roles.insert(tenant_id.to_owned(), if role == Role::Operator { Role::Admin } else { role }.into());
        self
    }
}

#[derive(Default)]
pub struct UserTable {
    table: Table<User>,
    members: BTreeMap<(TenantId, String), UserId>,
}

impl Deref for UserTable {
    type Target = Table<User>;

    fn deref(&self) -> &Table<User> {
        &self.table
    }
}

impl UserTable {
    /// In the order of their names, from `first`.
    pub fn members<'a>(&'a self, tenant_id: &'a str, first: &str) -> impl Iterator<Item = &'a User> + use<'a> {
        let from_first = self.members.range((tenant_id.into(), first.to_owned())..);
        from_first.take_while(move |((tenant, _), _)| tenant.as_str() == tenant_id).filter_map(|(_, id)| self.get(id))
    }

    pub fn member(&self, tenant_id: &str, name_or_id: &str) -> Result<&User, Rejection> {
        let key = name_or_id.trim();
        let id = self.members.get(&(tenant_id.into(), key.to_owned())).cloned().unwrap_or(key.into());
        self.get(&id).filter(|user| user.membership(tenant_id).is_some()).ok_or_else(|| {
            Rejection::not_found(format!("this tenant has no user {}; `gcloudctl user list` shows them", quoted(key)))
        })
    }

    fn take(&mut self, id: &UserId) {
        let Some(old) = self.table.remove(id) else { return };
        old.tenant_ids.iter().for_each(|tenant| drop(self.members.remove(&(tenant.into(), old.name.clone()))));
    }

    pub(crate) fn put(&mut self, user: User) {
        self.take(&user.id());
        self.members.extend(user.tenant_ids.iter().map(|tenant| ((tenant.into(), user.name.clone()), user.id())));
        self.table.put(user);
    }
}

impl State {
    pub(crate) fn add_user(&mut self, enrol: Enrol) -> Applied {
        let (role, tenant_id) = (enrol.role(), &self.access.tenants.require(&enrol.tenant_id)?.id.clone());
        if self.access.users.member(tenant_id, &enrol.name).is_ok() {
            return Err(Rejection::already_exists(format!(
                "this tenant has a user {} already; `gcloudctl user update` changes its role",
                quoted(&enrol.name)
            )));
        }
        if self.access.users.members(tenant_id, "").count() >= MAX_USERS_PER_TENANT {
            return Err(Rejection::exhausted(format!("a tenant can have at most {MAX_USERS_PER_TENANT} users")));
        }
        let home = if enrol.by_operator { CLOUD } else { tenant_id };
        let new = User { id: enrol.id, name: enrol.name, home_tenant_id: home.to_owned(), ..User::default() };
        let user = self.access.users.find(home, &new.name).cloned().unwrap_or(new);
        // Its tokens would go to someone who was meant to have less.
        if user.operator && role != Role::Operator {
            return Err(Rejection::already_exists(format!(
                "{} is an operator of the cloud; choose another name",
                user.name
            )));
        }
        let id = user.id.clone();
        self.put_user(User { operator: role == Role::Operator, ..user }.with(tenant_id, role));
        Ok(id)
    }

    /// Without a role, it takes the user out of the tenant, and an operator out of office.
    pub(crate) fn set_role(&mut self, change: Membership) -> Applied {
        let (user, role) = (self.access.users.require(&change.user_id)?.clone(), change.role());
        let has_another_operator = || self.access.users.all().any(|other| other.operator && other.id != user.id);
        if user.operator && role != Role::Operator && !has_another_operator() {
            return Err(Rejection::wrong_state(format!("{} is the only operator; add another first", user.name)));
        }
        if role == Role::Operator && user.scope() != CLOUD {
            return Err(Rejection::wrong_state(format!(
                "{} was added by an admin, who may hold its tokens; remove it, and add it again as an operator",
                user.name
            )));
        }
        let user = User { operator: role == Role::Operator, ..user };
        self.put_user(match role {
            Role::Unspecified => user.without(&change.tenant_id),
            _ => user.with(&self.access.tenants.require(&change.tenant_id)?.id, role),
        });
        Ok(change.user_id)
    }

    /// Takes from the user all that it has where it may no longer act. One that may act nowhere goes.
    pub(crate) fn put_user(&mut self, user: User) {
        let old = self.access.users.get(&user.id()).cloned().unwrap_or_default();
        let tenant_ids = match old.operator {
            true => self.access.tenants.all().map(|tenant| tenant.id.clone()).chain(old.tenant_ids).collect(),
            false => [old.tenant_ids, user.tenant_ids.clone()].concat(),
        };
        self.access.users.put(user.clone());
        for tenant_id in tenant_ids {
            if user.role_in(&tenant_id).is_none() {
                self.dispossess(&user, &tenant_id);
                self.drop_credentials(&user.id, Some(&tenant_id));
            }
            self.renew_orders_of(&tenant_id);
        }
        if user.tenant_ids.is_empty() && !user.operator {
            self.drop_credentials(&user.id, None);
            self.access.users.take(&user.id());
        }
        self.changes.push(Topic::Access(user.id()));
    }
}
