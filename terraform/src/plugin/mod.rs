//! The plugin process that Terraform starts: the handshake, and a small gRPC server on a Unix socket.
//!
//! The server is our own, because the tf-provider crate needs protoc and an older tonic. Terraform's client certificate
//! uses P-521, which ring cannot verify, so the socket is guarded by a directory that only this user can enter.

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

/// Makes a TLS acceptor with a new self-signed certificate, and returns it with that certificate in base64.
fn make_tls_acceptor() -> Result<(TlsAcceptor, String)> {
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
    // A terminal sends Ctrl-C to this process too. It must survive, because Terraform then asks it to stop, and still
    // needs its answers.
    let _handled = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let directory = tempfile::Builder::new().prefix("gpucloud").permissions(private).tempdir()?;
    let path = directory.path().join("socket");
    let listener =
        UnixListener::bind(&path).with_context(|| format!("cannot listen at {}; check TMPDIR", path.display()))?;
    let (tls, certificate) = env::var_os("PLUGIN_CLIENT_CERT").map(|_| make_tls_acceptor()).transpose()?.unzip();
    let service = Rc::new(Service::new());
    let parent = getppid();
    println!("1|{PROTOCOL}|unix|{}|grpc|{}", path.display(), certificate.unwrap_or_default());
    // The process ends soon after Terraform is killed, so that the journal's locks are released for the next apply.
    while getppid() == parent {
        tokio::select! {
            accepted = listener.accept() => {
                let (stream, _) = accepted?;
                let tls = tls.clone();
                let service = service.clone();
                spawn_local(async move {
                    match tls {
                        Some(tls) => serve_connection(tls.accept(stream).await.ok()?, service).await,
                        None => serve_connection(stream, service).await,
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
struct LocalExecutor;

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}

async fn serve_connection(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, service: Rc<Service>) -> Option<()> {
    let handler = hyper::service::service_fn(move |request| {
        let service = service.clone();
        async move { Ok::<_, Infallible>(handle_call(&service, request).await.unwrap_or_else(Status::into_http)) }
    });
    http2::Builder::new(LocalExecutor)
        .max_concurrent_streams(None)
        .serve_connection(TokioIo::new(stream), handler)
        .await
        .ok()
}

async fn handle_call(service: &Service, request: http::Request<Incoming>) -> Result<http::Response<Body>, Status> {
    // A gRPC message starts with a compression flag and its length.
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
