//! The controller's port: TLS with the cloud's CA, and HTTP/2.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use gpucloud_api::client::crypto_provider;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Handle};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::body::Body;

use crate::identity::authority::Origin;
use crate::routing::Router;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(30);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// Another controller has no limit: it forwards the links of any number of hosts.
const MAX_CALLS_PER_CONNECTION: u32 = 1024;

pub fn spawn(listener: TcpListener, router: Arc<Router>) -> Result<()> {
    let (provider, mut roots) = (crypto_provider(), RootCertStore::empty());
    roots.add(router.core.identity.member.ca_certificate.clone().into())?;
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).allow_unauthenticated();
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients.build()?)
        .with_cert_resolver(router.core.peers.credentials.certificate.clone());
    (config.alpn_protocols, config.send_tls13_tickets) = (vec![b"h2".to_vec()], 0);
    let acceptor = TlsAcceptor::from(Arc::new(config));

    // After a failover every host shakes hands at once. On a thread of their own they cannot hold up Raft.
    let runtime = Builder::new_current_thread().enable_time().build()?;
    let (handshakes, serving) = (runtime.handle().clone(), Handle::current());
    thread::Builder::new().name("handshakes".into()).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    tokio::spawn(async move {
        loop {
            // It fails when descriptors have run out, until some connection ends.
            let accepted = listener.accept().await.inspect_err(|error| tracing::warn!("cannot accept: {error}"));
            let Ok((tcp, _)) = accepted else {
                sleep(Duration::from_secs(1)).await;
                continue;
            };
            tcp.set_nodelay(true).ok();
            let (handshake, router, serving) = (acceptor.accept(tcp), router.clone(), serving.clone());
            handshakes.spawn(async move {
                if let Ok(Ok(tls)) = timeout(HANDSHAKE_PATIENCE, handshake).await {
                    serving.spawn(serve(tls, router));
                }
            });
        }
    });
    Ok(())
}

async fn serve(tls: TlsStream<TcpStream>, router: Arc<Router>) {
    let certificate = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let origin = certificate.map_or(Origin::Anonymous, |certificate| Origin::of(certificate));
    let limit = (!matches!(origin, Origin::Controller { .. })).then_some(MAX_CALLS_PER_CONNECTION);
    let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
        let response = Box::pin(router.clone().handle(origin.clone(), request.map(Body::new)));
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT);
    builder.max_concurrent_streams(limit).auto_date_header(false);
    builder.serve_connection(TokioIo::new(tls), service).await.ok();
}
