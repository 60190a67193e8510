//! Tenants, users and their tokens.

use gpucloud_api::ids::{TenantId, UserId};
use gpucloud_api::link::AddOperatorTokenRequest;
use gpucloud_api::token::sha256;
use tonic::Status;

use super::store::{ApiToken, Found, Tenant, User};
use super::{Applied, CLOUD, Object, State};

impl Object for Tenant {
    type Id = TenantId;
    const NOUN: &str = "tenant";
    const LISTED_BY: &str = "tenant list";

    fn id(&self) -> TenantId {
        (&self.id).into()
    }
    fn name(&self) -> &str {
        &self.name
    }
    fn scope(&self) -> &str {
        CLOUD
    }
}

impl Object for User {
    type Id = UserId;
    const NOUN: &str = "user";
    const LISTED_BY: &str = "status";

    fn id(&self) -> UserId {
        (&self.id).into()
    }
    fn name(&self) -> &str {
        &self.name
    }
    fn scope(&self) -> &str {
        CLOUD
    }
}

impl User {
    pub fn may_act_in(&self, tenant: &Tenant) -> bool {
        self.operator || self.tenant_ids.contains(&tenant.id)
    }
}

impl State {
    pub(super) fn create_tenant(&mut self, tenant: Tenant) -> Applied {
        self.tenants.check_name(&tenant)?;
        let id = tenant.id.clone();
        self.tenants.put(tenant);
        Ok(id)
    }

    pub fn is_founded(&self) -> bool {
        !self.cloud.id.is_empty()
    }

    pub(super) fn found(&mut self, found: Found) -> Applied {
        if self.is_founded() {
            return Err(Status::already_exists("this cloud has been founded already"));
        }
        self.cloud = found.cloud.unwrap_or_default();
        self.tenants.put(found.tenant.unwrap_or_default());
        self.users.put(found.user.unwrap_or_default());
        found.token.into_iter().for_each(|token| self.put_token(token));
        self.rebuild_catalogue();
        Ok(self.cloud.id.clone())
    }

    pub(super) fn add_operator_token(&mut self, request: AddOperatorTokenRequest) -> Applied {
        let operator = self.users.all().find(|user| user.operator);
        let user_id = operator.ok_or_else(|| Status::failed_precondition("the cloud has no operator"))?.id.clone();
        self.tokens.retain(|_, token| !(request.replaces_all && token.user_id == user_id));
        self.put_token(ApiToken { secret_sha256: request.secret_sha256, user_id: user_id.clone() });
        Ok(user_id)
    }

    pub(super) fn put_token(&mut self, token: ApiToken) {
        self.tokens.insert(token.secret_sha256.clone(), token);
    }

    pub fn user_with_secret(&self, secret: &[u8]) -> Option<&User> {
        self.users.get(&(&self.tokens.get(&sha256(secret))?.user_id).into())
    }
}
