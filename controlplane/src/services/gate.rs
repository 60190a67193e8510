//! Lets a call reach its service only if its method declares that this caller may make it, so that no handler can forget.

use std::sync::Arc;

use gpucloud_api::methods::Method;
use gpucloud_api::v1::Access;
use gpucloud_common::ids::HostId;
use gpucloud_common::node::{HOST_HEADER, PROTOCOL_HEADER, Protocols};
use gpucloud_raft::Standing;
use gpucloud_state::{State, controller_id};
use http::request::Parts;
use tonic::Status;

use super::lease::Lease;
use crate::leader::caller::{Caller, Proof};
use crate::leader::{Core, Leader};
use crate::secrets::authority::Origin;

pub const HOST_LOCKED_OUT: &str = "this host has been removed from the cloud, or joined after the backup that the cloud \
                                   was restored from. Its VMs are untouched; give --join a new token to bring it back";
const COME_BACK: &str =
    "To bring it back, start it once with --rejoin --join TOKEN; `gpucloudd host` runs only its host";

pub fn service_of(uri: &http::Uri) -> &str {
    uri.path().split('/').nth(1).unwrap_or_default()
}

/// Returns the lease under which a user's stream is to run.
pub async fn admit(
    leader: &Arc<Leader>,
    origin: &Origin,
    method: &'static Method,
    proof: &Proof,
    head: &mut Parts,
) -> Result<Option<Lease>, Status> {
    let check_protocols = |head: &Parts| {
        let (spoken, in_force) = (spoken_protocols(head)?, leader.read(|state| state.cloud.protocol));
        // Hosts are upgraded after the controllers, so any version that this controller still speaks will do.
        // A controller that asks to join is checked again by the state.
        if (leader.peers.own.oldest_protocol..in_force).contains(&spoken.newest) {
            return Ok(());
        }
        spoken.check("this machine", in_force).map_err(|cause| Status::failed_precondition(cause.0))
    };
    head.extensions.insert(leader.clone());
    match (method.access, origin) {
        (Access::Host, Origin::Host { key }) => {
            check_protocols(head)?;
            let host = HostId::from(head.headers.get(HOST_HEADER).and_then(|id| id.to_str().ok()).unwrap_or_default());
            if !leader.read(|state| state.fleet.hosts.get(&host).is_some_and(|host| host.public_key == *key)) {
                return Err(Status::permission_denied(HOST_LOCKED_OUT));
            }
            head.extensions.insert(host);
            head.extensions.insert(spoken_protocols(head)?);
        }
        (Access::Host, _) => return Err(Status::unauthenticated("this call needs a host's certificate")),
        (Access::Machine, _) | (Access::Controller, Origin::Own) => {
            check_protocols(head)?;
            head.extensions.insert(origin.clone());
        }
        (Access::Controller, _) => return Err(Status::unauthenticated("this call is for controllers")),
        (Access::Unspecified, _) => return Err(Status::unimplemented("this method does not say who may call it")),
        (Access::Operator | Access::Admin | Access::Member | Access::Viewer, _) => {
            leader.until_open().await;
            let (caller, rate) = leader.read(|state| {
                let caller = Caller::identify(state, &head.headers, method, proof, leader.ambient.now_ms())?;
                let rate = state.access.tenants.require(caller.tenant.as_str())?.rate();
                Ok::<_, Status>((caller, rate))
            })?;
            let permit = leader.throttle.admit(&caller, rate)?;
            // For the log, even if it is refused.
            head.extensions.insert(caller.clone());
            caller.check_access()?;
            let lease = method.streams_replies.then(|| Lease { core: leader.core.clone(), caller, permit });
            return Ok(lease);
        }
    }
    Ok(None)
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
    let own_epoch = core.epoch;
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
            Standing::Following(leader) => state.fleet.controllers.get(&controller_id(leader)).is_none(),
            Standing::Adrift => true,
        };
        match epoch == own_epoch && (may_be_behind || state.controller_with_key(key).is_some()) {
            true => Ok(()),
            false => Err(core.unavailable("it does not know the controller that calls")),
        }
    })
}
