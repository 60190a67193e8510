//! Who a user's token says is calling, and whether that user may make the call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpucloud_api::methods::Method;
use gpucloud_api::v1::Access;
use gpucloud_api::v1::api_token::Kind;
use gpucloud_api::v1::user::Role;
use gpucloud_api::{REQUEST_ID_HEADER, RETRY_HEADER, TENANT_HEADER};
use gpucloud_client::token::Token;
use gpucloud_common::ids::{TenantId, TokenId, UserId};
use gpucloud_common::text::quoted;
use gpucloud_state::store::{ApiToken, User};
use gpucloud_state::{CLOUD, Object, Owned, State};
use http::HeaderMap;
use tonic::Status;

const MAX_REQUEST_ID_BYTES: usize = 128;
const UNKNOWN_TOKEN: &str = "this cloud does not know the token, or it has been revoked. Ask an admin for a new one; an \
                             operator can run `gpucloudd admin-token` on a controller's machine";

/// A user's call. Handlers find it in the request's extensions, as the link's handlers find a `HostId`.
#[derive(Debug, Clone)]
pub struct Caller {
    pub user: UserId,
    pub token: TokenId,
    pub tenant: TenantId,
    /// The call named its tenant.
    chose_tenant: bool,
    /// Its token reaches no other tenant of its user.
    pub is_confined: bool,
    pub role: Role,
    pub method: &'static Method,
    pub request_id: Option<String>,
    pub is_retry: bool,
    pub proof: Proof,
}

/// That the controller still led after the call arrived. A commit is such proof.
#[derive(Debug, Clone, Default)]
pub struct Proof(Arc<AtomicBool>);

impl Proof {
    pub fn give(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_given(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

fn role(token: &ApiToken, user: &User, tenant_id: &str) -> Option<Role> {
    match token.tenant_id.as_str() {
        "" => user.role_in(tenant_id),
        only => user.membership(tenant_id).filter(|_| only == tenant_id),
    }
}

fn holder<'a>(state: &'a State, token: Option<&'a ApiToken>, now_ms: i64) -> Result<(&'a ApiToken, &'a User), Status> {
    match token.and_then(|token| Some((token, state.access.users.get(&(&token.user_id).into())?))) {
        Some((token, _)) if token.has_expired(now_ms) => {
            Err(Status::unauthenticated("the token has expired; ask an admin for a new one"))
        }
        found => found.ok_or_else(|| Status::unauthenticated(UNKNOWN_TOKEN)),
    }
}

fn bearer<'a>(state: &'a State, headers: &HeaderMap, now_ms: i64) -> Result<(&'a ApiToken, &'a User), Status> {
    let authorization = String::from_utf8_lossy(headers.get("authorization").map_or(&[], |value| value.as_bytes()));
    let bearer = authorization.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let (_, token) = bearer.ok_or_else(|| Status::unauthenticated("send a token, as `authorization: Bearer TOKEN`"))?;
    let token = token.parse::<Token>().map_err(|invalid| Status::unauthenticated(invalid.0))?;
    holder(state, state.token_with_secret(&token.secret), now_ms)
}

pub fn has_valid_token(state: &State, headers: &HeaderMap, now_ms: i64) -> bool {
    bearer(state, headers, now_ms).is_ok()
}

pub fn check_may_scrape(state: &State, headers: &HeaderMap, now_ms: i64) -> Result<(), Status> {
    let (token, user) = bearer(state, headers, now_ms)?;
    let is_operators = user.operator && token.tenant_id.is_empty() && token.kind() != Kind::Link;
    is_operators.then_some(()).ok_or_else(|| Status::permission_denied("only an operator can read the metrics"))
}

/// Whether the token still works in that tenant.
pub fn has_role(state: &State, token_id: &str, tenant_id: &str, now_ms: i64) -> bool {
    holder(state, state.access.tokens.get(&token_id.into()), now_ms)
        .is_ok_and(|(token, user)| role(token, user, tenant_id).is_some())
}

impl Caller {
    pub fn identify(
        state: &State,
        headers: &HeaderMap,
        method: &'static Method,
        proof: &Proof,
        now_ms: i64,
    ) -> Result<Self, Status> {
        let header = |name: &str| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let (token, user) = bearer(state, headers, now_ms)?;
        match token.kind() {
            Kind::Metrics => return Err(Status::permission_denied("this token is only for /metrics")),
            Kind::Link if method.name() != "CreateSession" => {
                return Err(Status::permission_denied("this token is only for signing in to the console"));
            }
            _ => {}
        }

        let chosen = header(TENANT_HEADER);
        let own = [&token.tenant_id].into_iter().chain(&user.tenant_ids).find(|id| !id.is_empty());
        // An operator need not be a member anywhere.
        let usual = own.or_else(|| state.access.tenants.in_scope(CLOUD, "").next().map(|first| &first.id));
        let wanted = chosen.as_deref().or(usual.map(String::as_str)).unwrap_or_default();
        let found = state.access.tenants.find(CLOUD, wanted).ok();
        let (tenant, role) = found
            .and_then(|tenant| Some((tenant.id(), role(token, user, &tenant.id)?)))
            .ok_or_else(|| Status::not_found(format!("you have no tenant {}; check --tenant", quoted(wanted))))?;

        let request_id = header(REQUEST_ID_HEADER).map(String::from).filter(|id| !id.is_empty());
        if request_id.as_ref().is_some_and(|id| id.len() > MAX_REQUEST_ID_BYTES) {
            return Err(Status::invalid_argument(format!(
                "a request id can have at most {MAX_REQUEST_ID_BYTES} bytes"
            )));
        }
        Ok(Self {
            user: user.id(),
            token: token.id(),
            tenant,
            chose_tenant: chosen.is_some(),
            is_confined: !token.tenant_id.is_empty(),
            role,
            method,
            request_id,
            is_retry: headers.contains_key(RETRY_HEADER),
            proof: proof.clone(),
        })
    }

    pub fn is_operator(&self) -> bool {
        self.role == Role::Operator
    }

    pub fn sees_whole_cloud(&self) -> bool {
        self.is_operator() && !self.chose_tenant
    }

    /// An operator is one too.
    pub fn is_admin(&self) -> bool {
        matches!(self.role, Role::Operator | Role::Admin)
    }

    pub fn check_access(&self) -> Result<(), Status> {
        let needed = match (self.method.access, self.role) {
            (Access::Viewer, _) | (_, Role::Operator) | (Access::Admin | Access::Member, Role::Admin) => return Ok(()),
            (Access::Member, Role::Member) => return Ok(()),
            (Access::Member, _) => "a member or an admin",
            (Access::Admin, _) => "an admin",
            _ => "an operator",
        };
        let role = self.role.as_str_name().to_lowercase();
        Err(Status::permission_denied(format!("only {needed} can do this, and your role is {role}")))
    }

    /// For a stream that is open: it must end when its token does, or its user's role shrinks. Returns the token's end.
    pub fn check_again(&self, state: &State, now_ms: i64) -> Result<i64, Status> {
        let (token, user) = holder(state, state.access.tokens.get(&self.token), now_ms)?;
        // The roles are numbered from the strongest down.
        match role(token, user, self.tenant.as_str()) {
            Some(role) if role <= self.role => Ok(token.expire_time_ms),
            _ => Err(Status::permission_denied("your role in this tenant has changed")),
        }
    }

    /// Members change only what they own.
    pub fn check_owns(&self, state: &State, owned: &Owned) -> Result<(), Status> {
        if self.is_admin() || owned.owner_id == self.user.as_str() {
            return Ok(());
        }
        let (kind, name, owner) = (owned.kind, owned.name, state.owner_name(owned));
        Err(Status::permission_denied(format!(
            "the {kind} {name} is {owner}'s; only its owner or an admin can do this"
        )))
    }

    pub fn role_in(&self, state: &State, tenant_id: &str) -> Option<Role> {
        let held = state.access.tokens.get(&self.token).zip(state.access.users.get(&self.user));
        held.and_then(|(token, user)| role(token, user, tenant_id))
    }
}
