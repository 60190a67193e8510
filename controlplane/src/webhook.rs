//! One message to one webhook, signed as Standard Webhooks has it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use gpucloud_api::v1::Event;
use gpucloud_client::crypto_provider;
use gpucloud_common::{Invalid, invalid};
use gpucloud_state::store::Webhook;
use http::header::{CONTENT_TYPE, HOST, RETRY_AFTER, USER_AGENT};
use http::response::Parts;
use http::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use ring::hmac;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use crate::kubernetes::client::brief;
use crate::kubernetes::route;
use crate::leader::{Core, Leader};

const MAX_URL_BYTES: usize = 2000;
const PATIENCE: Duration = Duration::from_secs(20);

/// With the CAs of this machine.
static TLS: LazyLock<TlsConnector> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let builder = ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
    Arc::new(builder.expect("ring has them").with_root_certificates(roots).with_no_client_auth()).into()
});

pub struct Url {
    is_tls: bool,
    host: String,
    port: u16,
    authority: String,
    path: String,
}

impl Url {
    /// No error quotes it, since its path may be a secret.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let malformed = || invalid!("write the URL as https://example.com/path, in at most {MAX_URL_BYTES} bytes");
        let uri = text.trim().parse::<Uri>().ok().filter(|_| text.len() <= MAX_URL_BYTES).ok_or_else(malformed)?;
        let (scheme, authority) = uri.scheme_str().zip(uri.authority()).ok_or_else(malformed)?;
        let (is_tls, host) = (scheme == "https", authority.host().to_ascii_lowercase());
        if authority.as_str().contains(['@', '[']) {
            return Err(invalid!("a webhook's URL can have no password and no IPv6 address"));
        }
        let usual = (authority.as_str().len() == host.len()).then_some(if is_tls { 443 } else { 80 });
        let port = authority.port_u16().or(usual).filter(|_| !host.is_empty() && (is_tls || scheme == "http"));
        let path = format!("{}{}", uri.path(), uri.query().map(|query| format!("?{query}")).unwrap_or_default());
        Ok(Self { is_tls, host, port: port.ok_or_else(malformed)?, authority: authority.to_string(), path })
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", if self.is_tls { "https" } else { "http" }, self.authority)
    }
}

fn key(core: &Core, webhook: &Webhook) -> Vec<u8> {
    core.keys().secrets.key_of(&webhook.sealed_url).derive(&webhook.id)
}

pub fn secret(core: &Core, webhook: &Webhook) -> String {
    format!("whsec_{}", BASE64_STANDARD.encode(key(core, webhook)))
}

pub struct Message<'a> {
    /// The same in every attempt.
    pub id: String,
    pub kind: &'a str,
    pub event: &'a Event,
}

/// Why a message has not arrived.
pub struct Failure {
    /// This is for people.
    pub cause: String,
    /// The server has answered 410, which means that it wants no more messages.
    pub is_gone: bool,
    /// The server has asked for a pause of this length.
    pub retry_after: Option<Duration>,
}

/// `Retry-After` is a number of seconds or a date.
fn parse_retry_after(value: &str, now_ms: i64) -> Option<Duration> {
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
    Some(Duration::from_millis((date.as_millisecond() - now_ms).try_into().ok()?))
}

async fn post(socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, request: Request<String>) -> Result<Parts> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?.into_parts().0)
}

/// Each further `attempt` leaves from another host.
pub async fn send(leader: &Leader, webhook: &Webhook, message: &Message<'_>, attempt: usize) -> Result<(), Failure> {
    let exchange = async {
        let url = Url::parse(str::from_utf8(&leader.keys().secrets.open(&webhook.sealed_url)?)?)?;
        let body = json!({"type": message.kind, "timestamp": message.event.time, "data": message.event}).to_string();
        let (now_s, key) = (leader.ambient.now_ms() / 1000, hmac::Key::new(hmac::HMAC_SHA256, &key(leader, webhook)));
        let signature = hmac::sign(&key, format!("{}.{now_s}.{body}", message.id).as_bytes());
        let request = Request::post(&url.path)
            .header(HOST, &url.authority)
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, "gpucloud")
            .header("webhook-id", &message.id)
            .header("webhook-timestamp", now_s)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)))
            .body(body)?;
        let server = format!("{}:{}", url.host, url.port);
        let socket =
            route::socket(|sent| route::open_server(leader, &webhook.tenant_id, &server, attempt, sent)).await?;
        match url.is_tls {
            true => post(TLS.connect(ServerName::try_from(url.host)?, socket).await?, request).await,
            false => post(socket, request).await,
        }
    };
    let answer = tokio::time::timeout(PATIENCE, exchange).await.context("no answer").flatten();
    let Parts { status, headers, .. } =
        answer.map_err(|error| Failure { cause: brief(&format!("{error:#}")), is_gone: false, retry_after: None })?;
    // A redirect is not followed.
    if status.is_success() {
        return Ok(());
    }
    let retry_after = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    Err(Failure {
        cause: format!("it answered {status}"),
        is_gone: status == StatusCode::GONE,
        retry_after: retry_after.and_then(|value| parse_retry_after(value, leader.ambient.now_ms())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let seconds = |value| parse_retry_after(value, 946_684_700_000).map(|pause| pause.as_secs());
        assert_eq!(seconds("120"), Some(120));
        assert_eq!(seconds("Fri, 31 Dec 1999 23:59:59 GMT"), Some(99));
        assert_eq!([seconds("Fri, 31 Dec 1999 00:00:00 GMT"), seconds("-1"), seconds("soon")], [None; 3]);
    }

    #[test]
    fn a_url_leads_where_it_seems_to_or_is_refused() {
        let url = Url::parse(" HTTPS://Hooks.example?k=1#x\r\n").unwrap();
        assert_eq!((url.is_tls, url.host.as_str(), url.port, url.path.as_str()), (true, "hooks.example", 443, "/?k=1"));
        for text in [
            "",
            "example.com/x",
            "ftp://a/",
            "http://a:70000/",
            "http://a:b@c/",
            "http://[::1]/",
            "http://a/ b",
            "http://:80",
        ] {
            assert!(Url::parse(text).is_err(), "{text}");
        }
    }
}
