//! A thin client of an API server. The `kube` crate would take minutes to compile, for a dozen calls.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use gpucloud_client::{crypto_provider, host_of};
use gpucloud_common::text::printable;
use gpucloud_planner::kubernetes::objects::Status;
use gpucloud_state::store::{Cluster, ClusterCredential};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, USER_AGENT};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use prost::Message;
use prost::bytes::Bytes;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::{authority, route};
use crate::leader::Leader;

const PATIENCE: Duration = Duration::from_secs(20);
const MAX_REPLY_BYTES: usize = 16 << 20;
/// An empty object takes two bytes there and hundreds here, so these two bound the memory. A pod has some 500 values.
const MAX_VALUES: usize = 1 << 20;
pub const MAX_ITEMS: usize = 1000;
const MAX_MESSAGE_CHARS: usize = 300;

#[derive(Debug)]
pub struct Failure {
    /// `None` without an answer.
    pub code: Option<StatusCode>,
    pub message: String,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn silence(cause: impl ToString) -> Self {
        Self { code: None, message: brief(&cause.to_string()) }
    }
}

fn malformed(_: serde_json::Error) -> Failure {
    Failure::silence("its answer is not Kubernetes's")
}

/// For what a cluster has said.
pub fn brief(text: &str) -> String {
    printable(text).replace(['\n', '\t'], " ").chars().take(MAX_MESSAGE_CHARS).collect()
}

/// What is not there gives `None`.
pub fn if_found<T>(outcome: Outcome<T>) -> Outcome<Option<T>> {
    outcome
        .map(Some)
        .or_else(|failure| if failure.code == Some(StatusCode::NOT_FOUND) { Ok(None) } else { Err(failure) })
}

pub fn tls_config(ca: &str, credential: &ClusterCredential) -> anyhow::Result<ClientConfig> {
    let certificates = |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect::<Vec<_>>();
    let (provider, mut roots) = (crypto_provider(), RootCertStore::empty());
    anyhow::ensure!(roots.add_parsable_certificates(certificates(ca)).0 > 0, "its CA is no certificate");
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let builder = builder.with_root_certificates(roots);
    if credential.key.is_empty() {
        return Ok(builder.with_no_client_auth());
    }
    let key = PrivateKeyDer::from_pem_slice(credential.key.as_bytes()).ok();
    let key =
        key.and_then(|key| provider.key_provider.load_private_key(key).ok()).context("its key is of no known kind")?;
    // rustls's own check of the pair refuses X.509 version 1, which OpenSSL makes by default and Kubernetes takes.
    let pair = CertifiedKey::new(certificates(&credential.certificate), key);
    Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair))))
}

fn credential_of(leader: &Leader, cluster: &Cluster) -> anyhow::Result<ClusterCredential> {
    let secret = leader.keys().secrets.open(&cluster.sealed_secret)?;
    match cluster.is_attached() {
        true => Ok(ClusterCredential::decode(secret.as_slice())?),
        false => authority::admin_credential(str::from_utf8(&secret)?, leader.ambient.now_ms()),
    }
}

/// One connection, for one call after another.
pub struct Kube {
    sender: SendRequest<String>,
    server: String,
    token: String,
}

impl Kube {
    pub async fn connect(leader: &Leader, cluster: &Cluster, attempt: usize) -> Outcome<Self> {
        let connect = async {
            let credential = credential_of(leader, cluster)?;
            let near = route::socket(|sent| route::open(leader, cluster, attempt, sent)).await?;
            let connector = TlsConnector::from(Arc::new(tls_config(&cluster.ca, &credential)?));
            let tls = connector.connect(ServerName::try_from(host_of(&cluster.server).to_owned())?, near).await?;
            let (sender, connection) = http1::handshake(TokioIo::new(tls)).await?;
            tokio::spawn(connection);
            anyhow::Ok(Self { sender, server: cluster.server.clone(), token: credential.token })
        };
        let connected = timeout(PATIENCE, connect).await.map_err(|_| Failure::silence("no answer"))?;
        connected.map_err(|error| Failure::silence(format!("{error:#}")))
    }

    async fn call<T: DeserializeOwned>(&mut self, method: Method, path: &str, kind: &str, body: String) -> Outcome<T> {
        serde_json::from_slice(&self.exchange(method, path, kind, body).await?).map_err(malformed)
    }

    async fn exchange(&mut self, method: Method, path: &str, kind: &str, body: String) -> Outcome<Bytes> {
        let mut request = Request::builder().method(method).uri(path).header(HOST, &self.server);
        request = request.header(CONTENT_TYPE, format!("application/{kind}")).header(USER_AGENT, "gpucloud");
        if !self.token.is_empty() {
            request = request.header(AUTHORIZATION, format!("Bearer {}", self.token));
        }
        let exchange = async {
            self.sender.ready().await?;
            let (head, body) = self.sender.send_request(request.body(body)?).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
            anyhow::Ok((head.status, body.to_bytes()))
        };
        let answer = timeout(PATIENCE, exchange).await.map_err(|_| Failure::silence("no answer"))?;
        let (code, body) = answer.map_err(|error| Failure::silence(format!("{error:#}")))?;
        if body.iter().filter(|byte| b",{".contains(byte)).count() > MAX_VALUES {
            return Err(Failure::silence("its answer is too large"));
        }
        if code.is_success() {
            return Ok(body);
        }
        let status: Status = serde_json::from_slice(&body).unwrap_or_default();
        let message = if status.message.is_empty() { code.to_string() } else { brief(&status.message) };
        Err(Failure { code: Some(code), message })
    }

    pub async fn get<T: DeserializeOwned>(&mut self, path: &str) -> Outcome<T> {
        self.call(Method::GET, path, "json", String::new()).await
    }

    pub async fn list<T: DeserializeOwned>(&mut self, path: &str) -> Outcome<Vec<T>> {
        #[derive(Deserialize)]
        struct List<'a> {
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        let body = self.exchange(Method::GET, path, "json", String::new()).await?;
        let items = serde_json::from_slice::<List>(&body).map_err(malformed)?.items.into_iter().flatten();
        items.take(MAX_ITEMS).map(|item| serde_json::from_str(item.get()).map_err(malformed)).collect()
    }

    pub async fn post<T: DeserializeOwned>(&mut self, path: &str, object: Value) -> Outcome<T> {
        self.call(Method::POST, path, "json", object.to_string()).await
    }

    /// Makes the object, or sets those of its fields. `path` may end in a query.
    pub async fn apply(&mut self, path: &str, object: Value) -> Outcome {
        let path = format!("{path}{}fieldManager=gpucloud&force=true", if path.contains('?') { '&' } else { '?' });
        self.call(Method::PATCH, &path, "apply-patch+yaml", object.to_string()).await.map(|IgnoredAny| ())
    }

    pub async fn patch(&mut self, path: &str, change: Value) -> Outcome {
        if_found::<IgnoredAny>(self.call(Method::PATCH, path, "merge-patch+json", change.to_string()).await).map(drop)
    }

    pub async fn delete(&mut self, path: &str) -> Outcome {
        if_found::<IgnoredAny>(self.call(Method::DELETE, path, "json", String::new()).await).map(drop)
    }
}
