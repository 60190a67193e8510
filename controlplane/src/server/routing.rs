//! Takes a call to the leader, on this controller or another, and again if the leader changes under it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use gpucloud_api::link::peer_service_server::SERVICE_NAME as PEER_SERVICE;
use gpucloud_api::methods::Method;
use gpucloud_api::{CONTROLLERS_HEADER, REQUEST_ID_HEADER, RETRY_HEADER, WARNING_HEADER};
use gpucloud_client::web::whole_body;
use gpucloud_client::{Channel, classify};
use http::request::Parts;
use http_body_util::{BodyStream, Full, StreamBody};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Code, Status};
use tower::ServiceExt;

use super::gateway::code_name;
use super::metrics::Calls;
use crate::leader::caller::{Caller, Proof};
use crate::leader::warnings::warnings;
use crate::leader::{Core, Leader, Seat};
use crate::peers::Lane;
use crate::secrets::authority::Origin;
use crate::services::{gate, lease};

/// On a forwarded call: who made it, as [`Origin::to_header`] has it.
const ORIGIN_HEADER: &str = "gpucloud-origin";
/// Twice what an election takes.
const ELECTION_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const MAX_USER_REQUEST_BYTES: usize = 128 << 10;
const MAX_NODE_REQUEST_BYTES: usize = 2 << 20;
const NO_QUORUM: &str = "it is not in touch with a quorum. More than half of the controllers must be up and reach each \
                         other; if they are lost for good, see `gpucloudd restore --help`";

type Response = http::Response<Body>;

pub struct Router {
    pub core: Arc<Core>,
    pub seat: watch::Receiver<Seat>,
    pub routes: Routes,
    pub calls: Calls,
}

fn method_of(head: &Parts) -> Result<&'static Method, Status> {
    Method::at(head.uri.path()).ok_or_else(|| Status::unimplemented("this cloud's release has no such method"))
}

/// Only the leader knows the caller. Neither the request nor the refusal's text is logged, since either may hold a secret.
fn log(method: &Method, id: &http::HeaderValue, caller: Option<&Caller>, code: Code, took: Duration) {
    const MAX_ID_BYTES: usize = 128;
    let request_id = &*String::from_utf8_lossy(&id.as_bytes()[..id.len().min(MAX_ID_BYTES)]);
    let (user, tenant) = caller.map(|it| (it.user.as_str(), it.tenant.as_str())).unzip();
    let (is_routine, method, code, ms) = (method.only_reads(), method.name(), code_name(code), took.as_millis() as u64);
    // A stranger's calls must not fill the disk.
    match is_routine || (code != "OK" && user.is_none()) {
        true => tracing::debug!(request_id, method, code, user, tenant, ms, "call"),
        false => tracing::info!(request_id, method, code, user, tenant, ms, "call"),
    }
}

impl Router {
    pub fn channel(self: &Arc<Self>, origin: Origin) -> Channel {
        let router = self.clone();
        Channel::new(&self.core.peers.own.address, move |request| {
            let response = router.clone().handle(origin.clone(), request);
            Box::pin(async { Ok(response.await) })
        })
    }

    pub async fn handle(self: Arc<Self>, origin: Origin, mut request: http::Request<Body>) -> Response {
        let (start, method) = (Instant::now(), Method::at(request.uri().path()));
        // So that it acts once, however often it is sent from here, and can be found in the logs.
        if gate::service_of(request.uri()) != PEER_SERVICE
            && request.headers().get(REQUEST_ID_HEADER).is_none_or(|id| id.is_empty())
        {
            let id = hex::encode([(); 2].map(|()| self.core.ambient.entropy()).concat());
            request.headers_mut().insert(REQUEST_ID_HEADER, id.parse().expect("hex is ASCII"));
        }
        let (id, is_first_hand) = (request.headers().get(REQUEST_ID_HEADER).cloned(), origin == Origin::Anonymous);
        let mut response = self.route(origin, request).await.unwrap_or_else(Status::into_http);
        if let Some((method, id)) = method.filter(|it| it.is_for_users()).zip(id) {
            let (code, took) = (response.headers().get("grpc-status"), start.elapsed());
            let code = code.map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
            if is_first_hand {
                self.calls.note(method, code, took);
            }
            log(method, &id, response.extensions().get(), code, took);
            response.headers_mut().insert(REQUEST_ID_HEADER, id);
        }
        response
    }

    async fn route(&self, mut origin: Origin, request: http::Request<Body>) -> Result<Response, Status> {
        let (mut head, body) = request.into_parts();
        if gate::service_of(&head.uri) == PEER_SERVICE {
            gate::admit_peer(&self.core, &origin, &mut head)?;
            return Ok(self.dispatch(head, body).await);
        }
        let mut is_forwarded = false;
        if let Origin::Controller { epoch, key } = &origin {
            let forwarded = head.headers.get(ORIGIN_HEADER).map(Origin::from_header);
            is_forwarded = forwarded.is_some();
            // The user whose call a removed controller forwards should try another.
            gate::check_controller(&self.core, *epoch, key)
                .map_err(|refusal| if is_forwarded { Status::unavailable(refusal.message()) } else { refusal })?;
            origin = forwarded.unwrap_or(origin);
        }

        let (method, mut seat) = (method_of(&head)?, self.seat.clone());
        // A stream cannot be sent twice.
        if method.streams_requests {
            return self
                .attempt(&mut seat, Instant::now() + ELECTION_PATIENCE, (&origin, is_forwarded), head, body)
                .await;
        }
        let limit = if method.is_for_users() { MAX_USER_REQUEST_BYTES } else { MAX_NODE_REQUEST_BYTES };
        let message = whole_body(body, limit).await.ok_or_else(|| {
            Status::invalid_argument(format!("a request must arrive whole, and have at most {} KiB", limit >> 10))
        })?;
        let mut first_failure = None;
        loop {
            let give_up = first_failure.unwrap_or_else(Instant::now) + ELECTION_PATIENCE;
            let body = Body::new(Full::new(message.clone()));
            match self.attempt(&mut seat, give_up, (&origin, is_forwarded), head.clone(), body).await {
                Err(failure) if failure.code() == Code::Unavailable && !is_forwarded && Instant::now() < give_up => {
                    first_failure.get_or_insert_with(Instant::now);
                    head.headers.insert(RETRY_HEADER, http::HeaderValue::from_static("1"));
                    let has_stopped = matches!(timeout(RETRY_PAUSE, seat.changed()).await, Ok(Err(_)));
                    if has_stopped {
                        return Err(failure);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    async fn attempt(
        &self,
        seat: &mut watch::Receiver<Seat>,
        give_up: Instant,
        (origin, is_forwarded): (&Origin, bool),
        head: Parts,
        body: Body,
    ) -> Result<Response, Status> {
        let settled = async { seat.wait_for(|seat| !matches!(seat, Seat::Adrift)).await.map(|seat| seat.clone()) };
        let response = match timeout_at(give_up, settled).await {
            Ok(Ok(Seat::Leading(leader))) => tokio::select! {
                biased;
                response = self.lead(&leader, origin, head, body) => response?,
                deposed = leader.deposed() => return Err(deposed),
            },
            Ok(Ok(Seat::Following(_))) if is_forwarded => return Err(self.core.unavailable("it is not the leader")),
            Ok(Ok(Seat::Following(leader))) => {
                let mut changes = seat.clone();
                tokio::select! {
                    biased;
                    response = self.forward(leader, origin, head, body) => response?,
                    _ = changes.changed() => return Err(self.core.unavailable(NO_QUORUM)),
                }
            }
            _ => return Err(self.core.unavailable(NO_QUORUM)),
        };
        match Status::from_header_map(response.headers()) {
            Some(failure) if failure.code() == Code::Unavailable => Err(Status::unavailable(failure.message())),
            _ => Ok(response),
        }
    }

    /// Every answer is linearizable, a refusal too: either the call commits, or the leader confirms that it led while
    /// it read. A write therefore takes one round trip to the followers, not two.
    async fn lead(
        &self,
        leader: &Arc<Leader>,
        origin: &Origin,
        mut head: Parts,
        body: Body,
    ) -> Result<Response, Status> {
        let (proof, method) = (Proof::default(), method_of(&head)?);
        if method.streams_requests {
            leader.confirm().await?;
            proof.give();
        }
        let admitted = gate::admit(leader, origin, method, &proof, &mut head).await;
        let caller = head.extensions.get::<Caller>().cloned();
        let wants_warnings = head.headers.contains_key(WARNING_HEADER) && admitted.is_ok();
        let mut response = match admitted {
            Ok(lease) => match (self.dispatch(head, body).await, lease) {
                (response, Some(lease)) if !response.headers().contains_key("grpc-status") => {
                    response.map(|replies| lease.bound(replies))
                }
                (response, _) => response,
            },
            Err(refusal) => refusal.into_http(),
        };
        if let Some(caller) = caller.as_ref().filter(|_| wants_warnings) {
            for warning in
                leader.read(|state| warnings(state, caller)).into_iter().flat_map(http::HeaderValue::try_from)
            {
                response.headers_mut().append(WARNING_HEADER, warning);
            }
        }
        caller.map(|caller| response.extensions_mut().insert(caller));
        if !proof.is_given() {
            leader.confirm().await?;
        }
        if let Some(addresses) = self.core.peers.header().filter(|_| !response.headers().contains_key("grpc-status")) {
            response.headers_mut().insert(CONTROLLERS_HEADER, addresses);
        }
        Ok(response)
    }

    async fn dispatch(&self, head: Parts, body: Body) -> Response {
        let Ok(response) = self.routes.clone().oneshot(http::Request::from_parts(head, body)).await;
        response
    }

    async fn forward(&self, leader: u64, origin: &Origin, mut head: Parts, body: Body) -> Result<Response, Status> {
        let lane = if method_of(&head)?.is_bulk { Lane::Bulk } else { Lane::Calls };
        head.headers.insert(ORIGIN_HEADER, origin.to_header());
        let sent =
            async { self.core.peers.channel(leader, lane).await?.send(http::Request::from_parts(head, body)).await };
        let response = sent.await.map_err(|_| self.core.unavailable(NO_QUORUM))?;
        if response.headers().contains_key("grpc-status") {
            return Ok(response.map(|_| Body::empty()));
        }
        // A stream that breaks behind this controller ends as UNAVAILABLE, which any client knows to retry.
        let mend = |frame: Result<_, Status>| {
            frame.or_else(|broken| lease::trailers(&Status::unavailable(classify(broken).message())))
        };
        Ok(response.map(|body| Body::new(StreamBody::new(BodyStream::new(body).map(mend)))))
    }
}
