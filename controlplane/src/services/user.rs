use gpucloud_api::v1::user::Role;
use gpucloud_api::v1::user_service_server::UserService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, UserId};
use gpucloud_state::store::command::Action;
use gpucloud_state::{CLOUD, Owned, State, store};
use prost::Message;
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, paginate};

#[tonic::async_trait]
impl UserService for Api {
    async fn add_user(&self, request: Request<AddUserRequest>) -> Reply<User> {
        let call = self.call(request)?;
        ids::check_name("user", &call.message.name)?;
        let enrol = store::Enrol {
            id: UserId::from_entropy(self.core.ambient.entropy()).to_string(),
            name: call.message.name.clone(),
            tenant_id: call.tenant().to_owned(),
            role: call.grantable(call.message.role)?.unwrap_or(Role::Member).into(),
            by_operator: call.caller.is_operator(),
        };
        call.reply_with_user(&call.commit(|_| Ok(Action::AddUser(enrol))).await?)
    }

    async fn list_users(&self, request: Request<ListUsersRequest>) -> Reply<ListUsersResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from =
                |first: &str| state.access.users.members(call.tenant(), first).map(|user| call.user_view(state, user));
            let (users, next_page_token) = paginate(&call.message.page, from, |user| user.name.clone());
            Ok(ListUsersResponse { users, next_page_token })
        })
    }

    async fn update_user(&self, request: Request<UpdateUserRequest>) -> Reply<User> {
        let call = self.call(request)?;
        let role = call.grantable(call.message.role)?.ok_or_else(|| Status::invalid_argument("give the new role"))?;
        call.reply_with_user(&call.set_role(&call.message.user, role).await?)
    }

    async fn remove_user(&self, request: Request<RemoveUserRequest>) -> Reply<RemoveUserResponse> {
        let call = self.call(request)?;
        Ok(Response::new(RemoveUserResponse { id: call.set_role(&call.message.user, Role::Unspecified).await? }))
    }

    async fn list_leftovers(&self, request: Request<ListLeftoversRequest>) -> Reply<ListLeftoversResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let key = |owned: &Owned| format!("{}/{}", owned.kind, owned.name);
            let from = |first: &str| {
                let (first, left) = (first.to_owned(), state.possessions(call.tenant()));
                left.filter(move |owned| owned.owner_id.is_empty() && key(owned) >= first)
            };
            let (left, next_page_token) = paginate(&call.message.page, from, key);
            let leftovers = left.iter().map(|owned| state.possession_view(owned)).collect();
            Ok(ListLeftoversResponse { leftovers, next_page_token })
        })
    }

    async fn set_owner(&self, request: Request<SetOwnerRequest>) -> Reply<Possession> {
        let call = self.call(request)?;
        let SetOwnerRequest { kind, object, user } = &call.message;
        let id = call.commit(|state| {
            let id = state.find_possession(call.tenant(), kind, object)?.id.to_owned();
            Ok(Action::SetOwner(store::SetOwner { id, user_id: call.find_user(state, user)?.id.clone() }))
        });
        let id = id.await?;
        call.reply(|state| Ok(state.possession_view(&state.possession(&id)?)))
    }
}

impl<T: Message> Call<T> {
    fn grantable(&self, role: i32) -> Result<Option<Role>, Status> {
        match role.try_into().map_err(|_| Status::invalid_argument("there is no such role"))? {
            Role::Unspecified => Ok(None),
            Role::Operator if !self.caller.is_operator() => {
                Err(Status::permission_denied("only an operator can make an operator"))
            }
            role => Ok(Some(role)),
        }
    }

    /// A member of the tenant. Operators are in every tenant, so they find each other too.
    pub(super) fn find_user<'a>(&self, state: &'a State, name: &str) -> Result<&'a store::User, Status> {
        let operator =
            || state.access.users.find(CLOUD, name).ok().filter(|user| user.operator && self.caller.is_operator());
        Ok(state.access.users.member(self.tenant(), name).or_else(|missing| operator().ok_or(missing))?)
    }

    pub(super) fn check_may_manage(&self, user: &store::User) -> Result<(), Status> {
        match user.operator && !self.caller.is_operator() {
            true => Err(Status::permission_denied(format!("{} is an operator; only another can do this", user.name))),
            false => Ok(()),
        }
    }

    async fn set_role(&self, name: &str, role: Role) -> Result<String, Status> {
        let id = self.commit(|state| {
            let user = self.find_user(state, name)?;
            self.check_may_manage(user)?;
            let (user_id, tenant_id) = (user.id.clone(), self.tenant().to_owned());
            Ok(Action::SetRole(store::Membership { user_id, tenant_id, role: role.into() }))
        });
        id.await
    }

    fn reply_with_user(&self, id: &str) -> Reply<User> {
        self.reply(|state| Ok(self.user_view(state, state.access.users.require(id)?)))
    }

    fn user_view(&self, state: &State, user: &store::User) -> User {
        let others = user.tenant_ids.iter().filter(|id| *id != self.tenant() && self.caller.is_operator());
        User {
            other_tenants: others.map(|id| state.tenant_name(id)).collect(),
            id: user.id.clone(),
            name: user.name.clone(),
            tenant: state.tenant_name(self.tenant()),
            role: user.role_in(self.tenant()).unwrap_or_default().into(),
        }
    }
}
