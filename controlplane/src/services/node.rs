//! Machines joining, and what a controller asks of the leader for its own machine.

use gpucloud_api::REQUEST_ID_HEADER;
use gpucloud_api::link::node_service_server::NodeService;
use gpucloud_api::link::*;
use gpucloud_api::v1::Chunk;
use gpucloud_api::v1::join_token::Role;
use gpucloud_client::{is_loopback, parse_endpoint};
use gpucloud_common::ids::{self, HostId};
use gpucloud_common::node::PUBLIC_KEY_BYTES;
use gpucloud_common::text::printable;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{self, RequestKey, Settings};
use tonic::{Request, Response, Status, Streaming};

use super::Api;
use super::call::{Reply, leader_of};
use super::gate::HOST_LOCKED_OUT;
use crate::hosts::links::Chunks;
use crate::kubernetes::tunnel;
use crate::leader::Leader;
use crate::secrets::authority::Origin;

fn origin_of<T>(request: &Request<T>) -> &Origin {
    request.extensions().get().unwrap_or(&Origin::Anonymous)
}

/// The id of the token, or none where the caller needs none.
fn entitlement(leader: &Leader, is_trusted: bool, secret: &[u8], role: Role, key: &[u8]) -> Result<String, Status> {
    let token_id = match is_trusted {
        true => String::new(),
        false => leader.read(|state| state.join_token_for(secret, role, key, leader.ambient.now_ms()))?,
    };
    (key.len() == PUBLIC_KEY_BYTES).then_some(token_id).ok_or_else(|| Status::invalid_argument("the key is not P-256"))
}

#[tonic::async_trait]
impl NodeService for Api {
    type TunnelStream = Chunks;

    async fn tunnel(&self, request: Request<Streaming<Chunk>>) -> Reply<Chunks> {
        tunnel::open(leader_of(&request)?, Box::pin(request.into_inner())).await.map(Response::new)
    }

    async fn join_hosts(&self, request: Request<JoinHostsRequest>) -> Reply<JoinHostsResponse> {
        let (leader, is_own) = (leader_of(&request)?, *origin_of(&request) == Origin::Own);
        let mut request = request.into_inner();
        let secret = std::mem::take(&mut request.secret);
        let is_known = |id: &str| {
            leader.read(|state| state.fleet.hosts.require(id).is_ok_and(|host| host.public_key == request.public_key))
        };
        let hosts: Vec<_> = request.hosts.iter().filter(|host| !is_known(&host.id)).cloned().collect();
        // A host that is in already may be given a token only for its addresses.
        if hosts.is_empty() && !request.hosts.is_empty() {
            return Ok(Response::new(JoinHostsResponse {}));
        }
        let token_id = entitlement(&leader, is_own, &secret, Role::Host, &request.public_key)?;
        for host in &hosts {
            ids::check_name("host", &host.name)?;
            let id = Some(HostId::from(&host.id)).filter(HostId::is_well_formed);
            if leader.links.is_connected(&id.ok_or_else(|| Status::invalid_argument("a host's id is malformed"))?) {
                return Err(Status::already_exists(format!("the host {} is linked from another machine", host.name)));
            }
        }
        let request = Some(JoinHostsRequest { hosts, ..request });
        leader.commit(None, Action::JoinHosts(store::JoinHosts { token_id, request })).await?;
        Ok(Response::new(JoinHostsResponse {}))
    }

    async fn join_controller(&self, request: Request<JoinControllerRequest>) -> Reply<JoinControllerResponse> {
        let leader = leader_of(&request)?;
        let is_known =
            matches!(origin_of(&request), Origin::Controller { key, .. } if *key == request.get_ref().public_key);
        let request_id = request
            .metadata()
            .get(REQUEST_ID_HEADER)
            .map(|id| hex::encode(gpucloud_common::hash::sha256(id.as_bytes())));
        let JoinControllerRequest { secret, public_key, name, greeting } = request.into_inner();
        let token_id = entitlement(&leader, is_known, &secret, Role::Controller, &public_key)?;
        let greeting = sanitised(greeting.unwrap_or_default())?;
        if !name.is_empty() {
            ids::check_name("controller", &name)?;
        }
        if is_loopback(&greeting.address) != is_loopback(&leader.peers.own.address) {
            return Err(Status::invalid_argument(format!(
                "it would be at {} and the leader is at {}, and other machines cannot reach a loopback address; give \
                 that controller --listen 0.0.0.0 --advertise ADDRESS",
                greeting.address, leader.peers.own.address
            )));
        }
        let once = request_id.map(|id| RequestKey { user_id: hex::encode(&public_key), id, ..RequestKey::default() });
        let controller = store::Controller { name, public_key, greeting: Some(greeting), ..Default::default() };
        let join = Action::JoinController(store::JoinController { token_id, controller: Some(controller) });
        let id = leader.commit(once, join).await?;
        let keys = leader.keys();
        let member = &keys.member;
        Ok(Response::new(JoinControllerResponse {
            id: id.parse().map_err(|_| Status::internal("the controller got no number"))?,
            epoch: member.epoch,
            ca_certificate: member.ca_certificate.clone(),
            sealed_ca_key: member.sealed_ca_key.clone(),
            secrets_key: keys.secrets.bytes(),
            earlier_keys: member.earlier_keys.clone(),
            addresses: leader.peers.addresses.borrow().clone().into_iter().collect(),
        }))
    }

    async fn certify(&self, request: Request<CertifyRequest>) -> Reply<CertifyResponse> {
        let (leader, key) = (leader_of(&request)?, request.into_inner().public_key);
        let lifetime = leader.read(|state| state.knows_host_key(&key).then(|| state.certificate_lifetime()));
        let lifetime_ms = lifetime.ok_or_else(|| Status::permission_denied(HOST_LOCKED_OUT))?.as_millis() as u64;
        let certificate = leader.keys().authority.host_certificate(&key, leader.ambient.now_ms() + lifetime_ms as i64);
        let certificate = certificate.map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(CertifyResponse { certificate, renew_after_ms: lifetime_ms / 3 }))
    }

    async fn add_operator_token(&self, request: Request<AddOperatorTokenRequest>) -> Reply<AddOperatorTokenResponse> {
        let (leader, token) = (leader_of(&request)?, request.into_inner());
        leader.commit(None, Action::AddOperatorToken(token)).await?;
        Ok(Response::new(AddOperatorTokenResponse {}))
    }

    async fn configure(&self, request: Request<ConfigureRequest>) -> Reply<ConfigureResponse> {
        let (leader, wanted) = (leader_of(&request)?, request.into_inner());
        let old = leader.read(|state| state.cloud.settings.clone().unwrap_or_default());
        let new = Settings {
            spot_notice_s: wanted.spot_notice_s.unwrap_or(old.spot_notice_s),
            spot_min_runtime_s: wanted.spot_min_runtime_s.unwrap_or(old.spot_min_runtime_s),
            open_source_only: wanted.open_source_only.unwrap_or(old.open_source_only),
            certificate_lifetime_s: wanted.certificate_lifetime_s.unwrap_or(old.certificate_lifetime_s),
            allow_test_offers: wanted.allow_test_offers.unwrap_or(old.allow_test_offers),
            currency: wanted.currency.or(old.currency.clone()),
            platform_fee_bp: wanted.platform_fee_bp.unwrap_or(old.platform_fee_bp),
            bid_margin_bp: wanted.bid_margin_bp.or(old.bid_margin_bp),
            grace_period_s: wanted.grace_period_s.or(old.grace_period_s),
            job_retention_s: wanted.job_retention_s.or(old.job_retention_s),
            models: wanted.models.map_or(old.models.clone(), |given| given.models),
        };
        if new != old {
            leader.commit(None, Action::Configure(new)).await?;
        }
        Ok(Response::new(ConfigureResponse {}))
    }
}

/// Its text ends up in headers, tokens and on terminals.
pub(super) fn sanitised(greeting: Greeting) -> Result<Greeting, Status> {
    let address = parse_endpoint(&greeting.address)?;
    if address.len() > 300 || address.contains(',') {
        return Err(Status::invalid_argument("a controller's address must be one HOST:PORT"));
    }
    Ok(Greeting { address, release: printable(&greeting.release).chars().take(64).collect(), ..greeting })
}
