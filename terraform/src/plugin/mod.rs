//! The process that Terraform starts: the handshake, and gRPC on a Unix socket.
//!
//! Terraform's client certificate is P-521, which ring cannot verify. The socket's directory admits only this user instead.

mod messages;
mod service;
mod wire;

use std::convert::Infallible;
use std::env;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use gpucloud_client::crypto_provider;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http2;
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, Rlimit, getppid, getrlimit, setrlimit};
use rustls::pki_types::PrivateKeyDer;
use service::Service;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};
use tokio_rustls::TlsAcceptor;
use tonic::Status;
use tonic::body::Body;

const PROTOCOL: &str = "6";

pub fn is_started_by_terraform() -> bool {
    env::var_os("TF_PLUGIN_MAGIC_COOKIE").is_some()
}

pub fn serve() -> Result<()> {
    let offered = env::var("PLUGIN_PROTOCOL_VERSIONS").unwrap_or_default();
    ensure!(offered.split(',').any(|version| version == PROTOCOL), "this provider needs Terraform 1.0 or later");
    // The journal keeps a file open for each resource that is created.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();
    LocalSet::new().block_on(&tokio::runtime::Builder::new_current_thread().enable_all().build()?, listen())
}

/// With its certificate in base64.
fn acceptor() -> Result<(TlsAcceptor, String)> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new(["localhost".to_owned()])?.self_signed(&key)?;
    let mut config = rustls::ServerConfig::builder_with_provider(crypto_provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok((Arc::new(config).into(), BASE64_STANDARD_NO_PAD.encode(certificate.der())))
}

async fn listen() -> Result<()> {
    // A terminal sends Ctrl-C here too. Terraform then asks for a stop, and still needs the answers.
    let _handled = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let directory = tempfile::Builder::new().prefix("gpucloud").permissions(private).tempdir()?;
    let path = directory.path().join("socket");
    let listener =
        UnixListener::bind(&path).with_context(|| format!("cannot listen at {}; check TMPDIR", path.display()))?;
    let (tls, certificate) = env::var_os("PLUGIN_CLIENT_CERT").map(|_| acceptor()).transpose()?.unzip();
    let (service, parent) = (Rc::new(Service::new()), getppid());
    println!("1|{PROTOCOL}|unix|{}|grpc|{}", path.display(), certificate.unwrap_or_default());
    // Once Terraform has been killed, the journal's locks must not outlast it for long.
    while getppid() == parent {
        tokio::select! {
            accepted = listener.accept() => {
                let ((stream, _), tls, service) = (accepted?, tls.clone(), service.clone());
                spawn_local(async move {
                    match tls {
                        Some(tls) => converse(tls.accept(stream).await.ok()?, service).await,
                        None => converse(stream, service).await,
                    }
                });
            }
            () = service.closed.notified() => break,
            () = tokio::time::sleep(Duration::from_millis(50)) => {}
        }
    }
    Ok(())
}

#[derive(Clone)]
struct OnThisThread;

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, service: Rc<Service>) -> Option<()> {
    let calls = hyper::service::service_fn(move |request| {
        let service = service.clone();
        async move { Ok::<_, Infallible>(answer(&service, request).await.unwrap_or_else(Status::into_http)) }
    });
    http2::Builder::new(OnThisThread)
        .max_concurrent_streams(None)
        .serve_connection(TokioIo::new(stream), calls)
        .await
        .ok()
}

async fn answer(service: &Service, request: http::Request<Incoming>) -> Result<http::Response<Body>, Status> {
    // A flag for compression, and the length.
    const PREFIX_BYTES: usize = 5;
    let (head, body) = request.into_parts();
    let method = head.uri.path().strip_prefix("/tfplugin6.Provider/");
    let method = method.or(head.uri.path().strip_prefix("/plugin.GRPCController/")).ok_or(Status::unimplemented(""))?;
    let request = body.collect().await.map_err(|error| Status::cancelled(error.to_string()))?.to_bytes();
    let reply = service.call(method, request.get(PREFIX_BYTES..).unwrap_or_default()).await?;
    let framed = Bytes::from([&[0][..], &(reply.len() as u32).to_be_bytes(), &reply].concat());
    let trailers = [(Status::GRPC_STATUS, 0.into())].into_iter().collect();
    let mut response =
        http::Response::new(Body::new(Full::new(framed).with_trailers(std::future::ready(Some(Ok(trailers))))));
    response.headers_mut().insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/grpc"));
    Ok(response)
}
