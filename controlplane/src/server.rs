//! The controller's port: TLS with the cloud's CA, and gRPC or JSON. It also takes connections for tenants' clusters.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use gpucloud_api::client::{Client, crypto_provider};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::server::{Accepted, Acceptor, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Handle};
use tokio::time::{sleep, timeout};
use tokio_rustls::server::{StartHandshake, TlsStream};
use tonic::body::Body;

use crate::gateway;
use crate::identity::authority::Origin;
use crate::kubernetes::tunnel;
use crate::routing::Router;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(30);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// Another controller has no limit: it forwards the links of any number of hosts.
const MAX_CALLS_PER_CONNECTION: u32 = 1024;

pub fn spawn(listener: TcpListener, router: Arc<Router>, own: Client) -> Result<()> {
    let (provider, mut roots) = (crypto_provider(), RootCertStore::empty());
    roots.add(router.core.identity.member.ca_certificate.clone().into())?;
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).allow_unauthenticated();
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients.build()?)
        .with_cert_resolver(router.core.peers.credentials.certificate.clone());
    (config.alpn_protocols, config.send_tls13_tickets) = (vec![b"h2".to_vec(), b"http/1.1".to_vec()], 0);
    let config = Arc::new(config);

    // After a failover every host shakes hands at once. On a thread of their own they cannot hold up Raft.
    let runtime = Builder::new_current_thread().enable_time().build()?;
    let (handshakes, serving) = (runtime.handle().clone(), Handle::current());
    thread::Builder::new().name("handshakes".into()).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    tokio::spawn(async move {
        loop {
            // It fails when descriptors have run out, until some connection ends.
            let accepted = listener.accept().await.inspect_err(|error| tracing::warn!("cannot accept: {error}"));
            let Ok((mut tcp, _)) = accepted else {
                sleep(Duration::from_secs(1)).await;
                continue;
            };
            tcp.set_nodelay(true).ok();
            let (config, router, serving, own) = (config.clone(), router.clone(), serving.clone(), own.clone());
            let handshake = async move {
                let (hello, bytes) = read_hello(&mut tcp).await?;
                let name = hello.client_hello().server_name().map(String::from);
                match name.filter(|name| tunnel::ids_in(&router.core.identity.secrets, name).is_some()) {
                    Some(name) => drop(serving.spawn(tunnel::relay(own, name, bytes, tcp))),
                    None => {
                        let tls = StartHandshake::from_parts(hello, tcp).into_stream(config).await.ok()?;
                        serving.spawn(serve(tls, router));
                    }
                }
                Some(())
            };
            handshakes.spawn(async { timeout(HANDSHAKE_PATIENCE, handshake).await });
        }
    });
    Ok(())
}

/// With all that has been read. rustls bounds its size.
async fn read_hello(tcp: &mut TcpStream) -> Option<(Accepted, Vec<u8>)> {
    let (mut acceptor, mut bytes, mut buffer) = (Acceptor::default(), Vec::new(), [0; 2048]);
    loop {
        let length = tcp.read(&mut buffer).await.ok().filter(|length| *length > 0)?;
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

async fn serve(tls: TlsStream<TcpStream>, router: Arc<Router>) {
    let certificate = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let origin = certificate.map_or(Origin::Anonymous, |certificate| Origin::of(certificate));
    let limit = (!matches!(origin, Origin::Controller { .. })).then_some(MAX_CALLS_PER_CONNECTION);
    let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
        let (router, origin, request) = (router.clone(), origin.clone(), request.map(Body::new));
        let content_type = request.headers().get(http::header::CONTENT_TYPE);
        let response = match is_http2 && content_type.is_some_and(|it| it.as_bytes().starts_with(b"application/grpc")) {
            true => router.handle(origin, request).boxed(),
            false => gateway::handle(router.channel(Origin::Anonymous), request).boxed(),
        };
        response.map(Ok::<_, Infallible>)
    });
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT);
        builder.max_concurrent_streams(limit).auto_date_header(false);
        builder.serve_connection(TokioIo::new(tls), service).await.ok();
    } else {
        // The timer ends a connection that sends no request for 30 s.
        http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(tls), service).await.ok();
    }
}
