//! A connection to one controller, and the trait for networks that make such connections.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tonic::Status;
use tonic::body::Body;

use crate::Credentials;

pub type Reply = BoxFuture<'static, Result<http::Response<Body>, Status>>;

/// A connection on which any generated gRPC client can run.
///
/// A channel does not reconnect. Once it is broken, every call fails with `Unavailable`.
#[derive(Clone)]
pub struct Channel {
    endpoint: Arc<str>,
    send: Arc<dyn Fn(http::Request<Body>) -> Reply + Send + Sync>,
}

impl Channel {
    pub fn new(endpoint: &str, send: impl Fn(http::Request<Body>) -> Reply + Send + Sync + 'static) -> Self {
        Self { endpoint: endpoint.into(), send: Arc::new(send) }
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    pub fn send(&self, request: http::Request<Body>) -> Reply {
        (self.send)(request)
    }

    /// Returns whether both channels are clones of the same connection.
    pub fn is_same_connection(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.endpoint, &other.endpoint)
    }

    /// Returns the same connection, with a header added to every call. The value must be ASCII.
    pub fn with_header(self, name: &'static str, value: &str) -> Self {
        let value: http::HeaderValue = value.parse().expect("the value is ASCII");
        let send = self.send;
        let send = move |mut request: http::Request<Body>| {
            request.headers_mut().insert(name, value.clone());
            send(request)
        };
        Self { endpoint: self.endpoint, send: Arc::new(send) }
    }
}

impl tower::Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = Status;
    type Future = Reply;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Reply {
        self.send(request)
    }
}

/// A channel also serves as a network, in which every address leads to that one connection.
impl Network for Channel {
    fn connect(&self, _: &str, _: &Credentials, _: Purpose) -> BoxFuture<'static, Result<Channel, Status>> {
        Box::pin(std::future::ready(Ok(self.clone())))
    }
}

/// What a connection is for, which decides how soon silence ends it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Ordinary API calls.
    Calls,
    /// A host's long-lived stream. Thousands of hosts dial at once after a failover, so they wait longer for their
    /// turn.
    Link,
    /// SSH, images and backups. A ping may have to queue behind their data.
    Bulk,
}

/// Makes connections to controllers. [`Tls`](crate::Tls) is the real network, and the simulation has its own.
pub trait Network: Send + Sync {
    /// Fails with `Unauthenticated` if the server belongs to another cloud, and otherwise with `Unavailable`.
    fn connect(
        &self,
        endpoint: &str,
        credentials: &Credentials,
        purpose: Purpose,
    ) -> BoxFuture<'static, Result<Channel, Status>>;
}
