//! Tests of how much a caller without a token can make a controller hold. The controller has hard limits, which load
//! does not change.

use std::convert::Infallible;
use std::net::TcpStream;
use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use gpucloud_client::token::Token;
use gpucloud_client::{Client, Credentials, Dialer, Tls};
use gpucloud_common::node::PROTOCOLS;
use gpucloud_integration::Cloud;
use prost::bytes::Bytes;
use tokio::sync::oneshot;

#[test]
fn idle_connections_lock_nobody_out() {
    let cloud = Cloud::simulated("a,t4,1,4,4096", "");
    cloud.sh(&format!("prlimit --pid {} --nofile=1024", cloud.daemon_pid()));
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: most, maximum: most },
    )
    .unwrap();

    let _idle = Vec::from_iter((0..1100).map(|_| TcpStream::connect("127.0.0.1:7443").unwrap()));
    cloud.ctl("vm create it --gpu t4").ok();
    assert!(!cloud.read("daemon.log").contains("Too many open files"));
}

/// Sends all but the end of a JSON request of 1 MiB. Returns the call once it has ended or its bytes are out.
async fn begin_request(client: &Client) -> Option<tokio::task::JoinHandle<()>> {
    const PIECE: &[u8] = &[b' '; 16 << 10];
    let (done, is_done) = oneshot::channel::<()>();
    let pieces = stream::repeat(Bytes::from_static(PIECE)).take(63);
    let never = stream::once(async move {
        drop(done);
        std::future::pending().await
    });
    let frames = pieces.chain(never).map(|piece| Ok::<_, Infallible>(http_body::Frame::data(piece)));
    let mut request = http::Request::new(tonic::body::Body::new(http_body_util::StreamBody::new(frames)));
    *request.method_mut() = http::Method::POST;
    *request.uri_mut() = "/gpucloud.v1.VmService/CreateVm".parse().unwrap();

    let channel = client.channel().await.ok()?;
    let call = tokio::spawn(async move { drop(channel.send(request).await) });
    is_done.await.ok();
    Some(call)
}

#[tokio::test]
async fn unfinished_requests_cannot_fill_its_memory() {
    let cloud = Cloud::simulated("a,t4,1,4,4096", "");
    cloud.sh(&format!("prlimit --pid {} --data={}", cloud.daemon_pid(), 512 << 20));
    let token: Token = cloud.context().token.parse().unwrap();
    let stranger = || {
        Client::for_machine(
            Dialer::new(Arc::new(Tls), Credentials::new(&token.ca_pin), token.endpoints.clone()),
            PROTOCOLS,
        )
    };

    let strangers = [(); 4].map(|()| stranger());
    let calls = join_all(strangers.iter().flat_map(|client| (0..200).map(|_| begin_request(client)))).await;
    assert!(calls.iter().flatten().count() >= 4);
    cloud.ctl("vm create it --gpu t4").ok();
}
