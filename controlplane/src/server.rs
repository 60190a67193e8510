//! The controller's port: TLS with the cloud's CA, and gRPC, JSON, metrics or the console. It also takes connections for tenants' clusters.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use gpucloud_api::client::{CONTROLLER_NAME, Certificate, Client, crypto_provider};
use gpucloud_console::Transport;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::server::{Accepted, Acceptor, ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{RootCertStore, ServerConfig};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Handle};
use tokio::time::{sleep, timeout};
use tokio_rustls::server::{StartHandshake, TlsStream};
use tonic::body::Body;

use crate::identity::authority::Origin;
use crate::kubernetes::tunnel;
use crate::public_tls::PublicCertificate;
use crate::routing::Router;
use crate::{gateway, metrics};

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(30);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// Another controller has no limit: it forwards the links of any number of hosts.
const MAX_CALLS_PER_CONNECTION: u32 = 1024;

/// The first byte of a connection in TLS.
const HANDSHAKE_RECORD: u8 = 22;

#[derive(Debug)]
struct Certificates {
    own: Arc<Certificate>,
    public: Option<PublicCertificate>,
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().filter(|name| *name != CONTROLLER_NAME);
        self.public.as_ref().zip(name).and_then(|(public, name)| public.for_name(name)).or_else(|| self.own.get())
    }
}

pub fn spawn(listener: TcpListener, router: Arc<Router>, own: Client, public: Option<PublicCertificate>) -> Result<()> {
    let (provider, mut roots) = (crypto_provider(), RootCertStore::empty());
    roots.add(router.core.identity.member.ca_certificate.clone().into())?;
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).allow_unauthenticated();
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients.build()?)
        .with_cert_resolver(Arc::new(Certificates { own: router.core.peers.credentials.certificate.clone(), public }));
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
                let mut first = [0];
                if tcp.peek(&mut first).await.is_ok() && first != [HANDSHAKE_RECORD] {
                    serving.spawn(serve_plain(tcp, router));
                    return None;
                }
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
    let service = service_fn(move |request: http::Request<Incoming>| {
        let (router, request) = (router.clone(), request.map(Body::new));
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
            _ => gpucloud_console::handle(router.channel(Origin::Anonymous), Transport::Tls, request),
        };
        response.map(Ok::<_, Infallible>)
    });
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT);
        builder.max_concurrent_streams(limit).auto_date_header(false);
        builder.serve_connection(TokioIo::new(tls), service).await.ok();
    } else {
        http1_server().serve_connection(TokioIo::new(tls), service).await.ok();
    }
}

/// Its timer ends a connection that sends no request for 30 s.
fn http1_server() -> http1::Builder {
    http1::Builder::new().timer(TokioTimer::new()).clone()
}

/// The console alone, which answers only on loopback.
async fn serve_plain(tcp: TcpStream, router: Arc<Router>) {
    let is_local = [tcp.peer_addr(), tcp.local_addr()]
        .iter()
        .all(|end| end.as_ref().is_ok_and(|it| it.ip().to_canonical().is_loopback()));
    let transport = if is_local { Transport::Loopback } else { Transport::Plain };
    let service = service_fn(move |request: http::Request<Incoming>| {
        gpucloud_console::handle(router.channel(Origin::Anonymous), transport, request.map(Body::new))
            .map(Ok::<_, Infallible>)
    });
    http1_server().serve_connection(TokioIo::new(tcp), service).await.ok();
}
