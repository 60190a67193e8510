//! Authenticates every call before it reaches a service, so that none can forget to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpucloud_api::ids::{HostId, TenantId, UserId};
use gpucloud_api::link::link_service_server::SERVICE_NAME as LINK_SERVICE;
use gpucloud_api::link::node_service_server::SERVICE_NAME as NODE_SERVICE;
use gpucloud_api::node::{HOST_HEADER, PROTOCOL_HEADER, Protocols};
use gpucloud_api::text::quoted;
use gpucloud_api::token::Token;
use gpucloud_api::{REQUEST_ID_HEADER, RETRY_HEADER, TENANT_HEADER};
use gpucloud_raft::Standing;
use http::request::Parts;
use tonic::Status;

use super::authority::Origin;
use crate::core::{Core, Leader};
use crate::state::{CLOUD, Object, State, controller_id};

const MAX_REQUEST_ID_BYTES: usize = 128;
pub const HOST_LOCKED_OUT: &str = "this host has been removed from the cloud, or joined after the backup that the cloud \
                                   was restored from. Its VMs are untouched; give --join a new token to bring it back";
const COME_BACK: &str =
    "To bring it back, start it once with --rejoin --join TOKEN; `gpucloudd host` runs only its host";

/// A user's call. Handlers find it in the request's extensions, as the link's handlers find a `HostId`.
#[derive(Debug, Clone)]
pub struct Caller {
    pub user: UserId,
    pub tenant: TenantId,
    pub is_operator: bool,
    pub method: String,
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

pub fn service_of(head: &Parts) -> &str {
    head.uri.path().split('/').nth(1).unwrap_or_default()
}

pub async fn admit(leader: &Arc<Leader>, origin: &Origin, proof: &Proof, head: &mut Parts) -> Result<(), Status> {
    let check_protocols = |head: &Parts| {
        let in_force = leader.read(|state| state.cloud.protocol);
        spoken_protocols(head)?.check("this machine", in_force).map_err(|cause| Status::failed_precondition(cause.0))
    };
    match (service_of(head), origin) {
        (LINK_SERVICE, Origin::Host { key }) => {
            check_protocols(head)?;
            let host = HostId::from(head.headers.get(HOST_HEADER).and_then(|id| id.to_str().ok()).unwrap_or_default());
            if !leader.read(|state| state.hosts.get(&host).is_some_and(|host| host.public_key == *key)) {
                return Err(Status::permission_denied(HOST_LOCKED_OUT));
            }
            head.extensions.insert(host);
        }
        (LINK_SERVICE, _) => return Err(Status::unauthenticated("this call needs a host's certificate")),
        // Its handlers go by what each message proves.
        (NODE_SERVICE, _) => {
            check_protocols(head)?;
            head.extensions.insert(origin.clone());
        }
        _ => {
            leader.until_open().await;
            let caller = leader.read(|state| identify(state, head, proof))?;
            head.extensions.insert(caller);
        }
    }
    head.extensions.insert(leader.clone());
    Ok(())
}

fn spoken_protocols(head: &Parts) -> Result<Protocols, Status> {
    let spoken = head.headers.get(PROTOCOL_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
    spoken.ok_or_else(|| Status::unauthenticated("this call is for gpucloudd"))
}

pub fn admit_peer(core: &Core, origin: &Origin, head: &mut Parts) -> Result<(), Status> {
    let Origin::Controller { epoch, key } = origin else {
        return Err(Status::unauthenticated("this call needs a controller's certificate"));
    };
    check_controller(core, *epoch, key)?;
    // This copy of the state may be behind, so only a peer that is too old is sure to be wrong.
    let spoken = spoken_protocols(head)?;
    let in_force = core.read(|state| state.cloud.protocol).max(spoken.oldest);
    spoken.check("this machine", in_force).map_err(|cause| Status::failed_precondition(cause.0))?;
    head.extensions.insert(origin.clone());
    Ok(())
}

pub fn check_not_removed(state: &State, key: &[u8]) -> Result<(), Status> {
    match state.cloud.removed_controller_keys.iter().any(|removed| removed == key) {
        true => Err(Status::permission_denied(format!("this controller has been removed from the cloud. {COME_BACK}"))),
        false => Ok(()),
    }
}

pub fn check_controller(core: &Core, epoch: u64, key: &[u8]) -> Result<(), Status> {
    let own_epoch = core.identity.member.epoch;
    if epoch < own_epoch {
        return Err(Status::permission_denied(format!(
            "the cloud has been restored without this controller. {COME_BACK}"
        )));
    }
    let standing = *core.replica.standing().borrow();
    core.read(|state| {
        check_not_removed(state, key)?;
        // One that has fallen behind must be able to catch up from a leader that joined since.
        let may_be_behind = match standing {
            Standing::Leading(_) => false,
            Standing::Following(leader) => state.controllers.get(&controller_id(leader)).is_none(),
            Standing::Adrift => true,
        };
        match epoch == own_epoch && (may_be_behind || state.controller_with_key(key).is_some()) {
            true => Ok(()),
            false => Err(core.unavailable("it does not know the controller that calls")),
        }
    })
}

fn identify(state: &State, head: &Parts, proof: &Proof) -> Result<Caller, Status> {
    let header = |name: &str| head.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let authorization = header("authorization").unwrap_or_default();
    let bearer = authorization.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let (_, token) = bearer.ok_or_else(|| Status::unauthenticated("send a token, as `authorization: Bearer TOKEN`"))?;
    let token = token.parse::<Token>().map_err(|invalid| Status::unauthenticated(invalid.0))?;
    let user = state.user_with_secret(&token.secret).ok_or_else(|| {
        Status::unauthenticated(
            "this cloud does not know the token; on a controller's machine, `gpucloudd admin-token` makes a new one",
        )
    })?;

    let wanted = header(TENANT_HEADER).or(user.tenant_ids.first().map(Into::into)).unwrap_or_default();
    let tenant = state.tenants.find(CLOUD, &wanted).ok().filter(|t| user.may_act_in(t));
    let tenant =
        tenant.ok_or_else(|| Status::not_found(format!("you have no tenant {}; check --tenant", quoted(&wanted))))?;

    let request_id = header(REQUEST_ID_HEADER).map(String::from).filter(|id| !id.is_empty());
    if request_id.as_ref().is_some_and(|id| id.len() > MAX_REQUEST_ID_BYTES) {
        return Err(Status::invalid_argument(format!("a request id can be at most {MAX_REQUEST_ID_BYTES} bytes long")));
    }
    Ok(Caller {
        user: user.id(),
        tenant: tenant.id(),
        is_operator: user.operator,
        method: head.uri.path().to_owned(),
        request_id,
        is_retry: head.headers.contains_key(RETRY_HEADER),
        proof: proof.clone(),
    })
}
