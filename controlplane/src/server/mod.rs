//! The controller's port: TLS with the cloud's CA, and gRPC, JSON, metrics or the console. It also takes connections for tenants' clusters.

mod gateway;
mod metrics;
pub mod public_tls;
pub mod routing;
mod strangers;
mod tls;

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use gpucloud_client::{Channel, Client};
use gpucloud_console::Transport;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use public_tls::PublicCertificate;
use routing::Router;
use rustls::server::{Accepted, Acceptor};
use strangers::{BYTES_PER_REQUEST, BYTES_PER_SESSION, MeteredSocket, Strangers, Visitor};
use tls::ServerTls;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};
use tokio::time::{sleep, timeout};
use tokio_rustls::server::{StartHandshake, TlsStream};
use tonic::body::Body;

use crate::kubernetes::tunnel;
use crate::leader::caller::has_valid_token;
use crate::secrets::authority::Origin;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(30);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// Another controller has no limit: it forwards the links of any number of hosts.
const MAX_CALLS_PER_CONNECTION: u32 = 1024;

/// The first byte of a connection in TLS.
const HANDSHAKE_RECORD: u8 = 22;

pub fn spawn(listener: TcpListener, router: Arc<Router>, own: Client, public: Option<PublicCertificate>) -> Result<()> {
    let tls = Arc::new(ServerTls::new(router.core.clone(), public)?);
    let strangers = Arc::<Strangers>::default();

    // After a failover every host shakes hands at once. On a thread of their own they cannot hold up Raft.
    let runtime = Builder::new_current_thread().enable_time().build()?;
    let (handshakes, serving) = (runtime.handle().clone(), Handle::current());
    thread::Builder::new().name("handshakes".into()).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    tokio::spawn(async move {
        loop {
            // It fails when descriptors have run out, until some connection ends.
            let accepted = listener.accept().await.inspect_err(|error| tracing::warn!("cannot accept: {error}"));
            let Ok((tcp, peer)) = accepted else {
                sleep(Duration::from_secs(1)).await;
                continue;
            };
            tcp.set_nodelay(true).ok();
            let visitor = strangers.admit(peer.ip());
            let mut socket = MeteredSocket { tcp, visitor: visitor.clone() };
            let (tls, router, serving, own) = (tls.clone(), router.clone(), serving.clone(), own.clone());
            let handshake = async move {
                let mut first = [0];
                if socket.tcp.peek(&mut first).await.is_ok() && first != [HANDSHAKE_RECORD] {
                    serving.spawn(serve_plain(socket, router));
                    return None;
                }
                let (hello, bytes) = read_hello(&mut socket).await?;
                let name = hello.client_hello().server_name().map(String::from);
                match name.filter(|name| tunnel::ids_in(&router.core.keys().secrets, name).is_some()) {
                    Some(name) => drop(serving.spawn(tunnel::relay(own, name, bytes, socket.tcp))),
                    None => {
                        let stream =
                            StartHandshake::from_parts(hello, socket).into_stream(tls.config().ok()?).await.ok()?;
                        let origin = tls.origin_of(stream.get_ref().1.peer_certificates().unwrap_or_default());
                        serving.spawn(serve(stream, origin, router));
                    }
                }
                Some(())
            };
            handshakes.spawn(async move { timeout(HANDSHAKE_PATIENCE, visitor.unless_evicted(handshake)).await });
        }
    });
    Ok(())
}

/// With all that has been read. rustls bounds its size.
async fn read_hello(socket: &mut MeteredSocket) -> Option<(Accepted, Vec<u8>)> {
    let (mut acceptor, mut bytes, mut buffer) = (Acceptor::default(), Vec::new(), [0; 2048]);
    loop {
        let length = socket.read(&mut buffer).await.ok().filter(|length| *length > 0)?;
        bytes.extend(&buffer[..length]);
        let mut unread = &buffer[..length];
        while !unread.is_empty() {
            acceptor.read_tls(&mut unread).ok().filter(|taken| *taken > 0)?;
        }
        if let Some(hello) = acceptor.accept().ok()? {
            return Some((hello, bytes));
        }
    }
}

/// A connection is no longer a stranger's once one of its requests has a valid token.
fn look_for_token(router: &Router, visitor: &Visitor, headers: &http::HeaderMap) {
    let core = &router.core;
    if visitor.is_stranger() && core.read(|state| has_valid_token(state, headers, core.ambient.now_ms())) {
        visitor.recognise();
    }
}

/// The console's way to the API. Its token shows only in the calls that it makes there.
fn console_channel(router: &Arc<Router>, visitor: &Arc<Visitor>) -> Channel {
    let (api, router, visitor) = (router.channel(Origin::Anonymous), router.clone(), visitor.clone());
    Channel::new(&router.core.peers.own.address.clone(), move |request| {
        look_for_token(&router, &visitor, request.headers());
        api.send(request)
    })
}

async fn serve(tls: TlsStream<MeteredSocket>, origin: Origin, router: Arc<Router>) {
    let visitor = tls.get_ref().0.visitor.clone();
    let is_known = router.core.read(|state| match &origin {
        Origin::Host { key } => state.knows_host_key(key),
        Origin::Controller { key, .. } => !state.cloud.removed_controller_keys.contains(key),
        _ => false,
    });
    if is_known {
        visitor.recognise();
    }
    visitor.charge(BYTES_PER_SESSION);
    let connection = visitor.clone();
    let limit = (!matches!(origin, Origin::Controller { .. })).then_some(MAX_CALLS_PER_CONNECTION);
    let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    let service = service_fn(move |request: http::Request<Incoming>| {
        let (router, request) = (router.clone(), request.map(Body::new));
        look_for_token(&router, &visitor, request.headers());
        visitor.charge(BYTES_PER_REQUEST);
        let is_grpc = request
            .headers()
            .get(http::header::CONTENT_TYPE)
            .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        let response = match request.uri().path() {
            _ if is_http2 && is_grpc => router.handle(origin.clone(), request).boxed(),
            "/metrics" => async move { metrics::serve(&router, request.headers()) }.boxed(),
            path if path.starts_with("/gpucloud.") || path == "/openapi.json" => {
                gateway::handle(router.channel(Origin::Anonymous), request).boxed()
            }
            _ => gpucloud_console::handle(console_channel(&router, &visitor), Transport::Tls, request),
        };
        response.map(Ok::<_, Infallible>)
    });
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT);
        builder.max_concurrent_streams(limit).auto_date_header(false);
        connection.unless_evicted(builder.serve_connection(TokioIo::new(tls), service)).await;
    } else {
        connection.unless_evicted(http1_server().serve_connection(TokioIo::new(tls), service)).await;
    }
}

/// Its timer ends a connection that sends no request for 30 s.
fn http1_server() -> http1::Builder {
    http1::Builder::new().timer(TokioTimer::new()).clone()
}

/// The console alone, which answers only on loopback.
async fn serve_plain(socket: MeteredSocket, router: Arc<Router>) {
    let visitor = socket.visitor.clone();
    visitor.charge(BYTES_PER_SESSION);
    let is_local = [socket.tcp.peer_addr(), socket.tcp.local_addr()]
        .iter()
        .all(|end| end.as_ref().is_ok_and(|it| it.ip().to_canonical().is_loopback()));
    let transport = if is_local { Transport::Loopback } else { Transport::Plain };
    let service = service_fn(|request: http::Request<Incoming>| {
        visitor.charge(BYTES_PER_REQUEST);
        gpucloud_console::handle(console_channel(&router, &visitor), transport, request.map(Body::new))
            .map(Ok::<_, Infallible>)
    });
    visitor.unless_evicted(http1_server().serve_connection(TokioIo::new(socket), service)).await;
}
