//! HTTP: what a request says, and what every response carries.

use gpucloud_client::is_loopback;
use gpucloud_client::web::{translate, whole_body};
use gpucloud_common::hash::sha256;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, StatusCode};
use maud::Markup;
use tonic::Status;
use tonic::body::Body;

use crate::{Result, Transport};

const MAX_FORM_BYTES: usize = 64 << 10;
/// A browser sends a cookie to every port of its host, where a guest may listen through a tunnel or a published port. So
/// the cookie lacks the end of the session's token. That part, the key, is a field of the console's own links and forms.
pub const KEY_FIELD: &str = "key";
/// In base 64, this is 130 bits of the token's secret.
const KEY_CHARS: usize = 22;

const ALWAYS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; \
         frame-ancestors 'none'; base-uri 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    // With no-referrer, a form's Origin would be null.
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// Of a query or a form.
#[derive(Default)]
pub struct Fields(Vec<(String, String)>);

impl Fields {
    fn parse(encoded: &[u8]) -> Self {
        Self(form_urlencoded::parse(encoded).into_owned().collect())
    }

    pub fn all(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.trim())
    }

    /// Empty if it is not there.
    pub fn get(&self, name: &'static str) -> &str {
        self.all(name).next().unwrap_or_default()
    }

    pub fn given(&self, name: &'static str) -> Option<&str> {
        Some(self.get(name)).filter(|value| !value.is_empty())
    }
}

pub struct Request {
    pub path: String,
    pub query: Fields,
    pub is_post: bool,
    pub form: Fields,
    is_tls: bool,
    /// As the browser has it, with any port.
    host: String,
    headers: HeaderMap,
}

impl Request {
    pub async fn read(transport: Transport, request: http::Request<Body>) -> Result<Self> {
        let (head, body) = request.into_parts();
        let host = head.uri.authority().map(|it| it.as_str()).or_else(|| head.headers.get(header::HOST)?.to_str().ok());
        let host = host.unwrap_or_default().to_owned();
        // Any site can make its own name lead to 127.0.0.1.
        if transport == Transport::Plain || (transport == Transport::Loopback && !is_loopback(&host)) {
            return Err(Status::permission_denied("plain HTTP is only for 127.0.0.1 and localhost; use https://"));
        }
        if ![Method::GET, Method::HEAD, Method::POST].contains(&head.method) {
            return Err(Status::invalid_argument("the console takes only GET and POST"));
        }
        let form = whole_body(body, MAX_FORM_BYTES)
            .await
            .ok_or_else(|| Status::invalid_argument(format!("a form can have at most {} KiB", MAX_FORM_BYTES >> 10)))?;
        let request = Self {
            path: head.uri.path().to_owned(),
            query: Fields::parse(head.uri.query().unwrap_or_default().as_bytes()),
            is_post: head.method == Method::POST,
            form: Fields::parse(&form),
            is_tls: transport == Transport::Tls,
            host,
            headers: head.headers,
        };
        match request.is_post && request.is_from_elsewhere() {
            true => Err(Status::permission_denied("another site has sent this form, so nothing was done")),
            false => Ok(request),
        }
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap_or_default())
    }

    /// Another port of the same host counts as another site.
    pub fn is_from_elsewhere(&self) -> bool {
        match self.header("sec-fetch-site") {
            Some(site) => !["same-origin", "none"].contains(&site),
            None => {
                self.header("origin").is_some_and(|it| it.split_once("://").is_none_or(|(_, host)| host != self.host))
            }
        }
    }

    /// The script asks for the page's content again.
    pub fn is_refresh(&self) -> bool {
        self.header("gpucloud-refresh").is_some()
    }

    /// Cookies ignore ports, and one machine may have several clouds.
    fn cookie_name(&self) -> String {
        let port = self.host.rsplit(':').next().and_then(|port| port.parse::<u16>().ok()).unwrap_or(0);
        format!("{}gpucloud-{port}", if self.is_tls { "__Host-" } else { "" })
    }

    /// The same for a form that is sent again, by a double click or a reload, so that the API acts once.
    pub fn id_of_form(&self) -> Option<[u8; 16]> {
        self.form.given("nonce")?;
        sha256(format!("{} {:?} {:?}", self.path, self.query.0, self.form.0).as_bytes()).first_chunk().copied()
    }

    /// The session's token, from its cookie and its key.
    pub fn session(&self) -> Option<String> {
        Some(format!("{}{}", self.cookie()?, self.query.given(KEY_FIELD)?))
    }

    pub fn cookie(&self) -> Option<&str> {
        let cookies = self.headers.get_all(header::COOKIE).into_iter().filter_map(|value| value.to_str().ok());
        let mut pairs = cookies.flat_map(|line| line.split(';')).filter_map(|pair| pair.trim().split_once('='));
        pairs.find(|(name, _)| *name == self.cookie_name()).map(|(_, token)| token)
    }

    /// What a form of this session must carry. Only who has its token can work it out.
    pub fn csrf(&self) -> String {
        hex::encode(&sha256(format!("csrf {}", self.session().unwrap_or_default()).as_bytes())[..16])
    }
}

pub struct Response(http::Response<String>);

impl Response {
    pub fn of(content_type: &str, body: impl Into<String>) -> Self {
        Self(http::Response::new(body.into())).header(header::CONTENT_TYPE, &format!("{content_type}; charset=utf-8"))
    }

    pub fn html(markup: Markup) -> Self {
        Self::of("text/html", markup)
    }

    /// Only ever to a page of this console.
    pub fn redirect(target: &str) -> Self {
        let is_plain = target.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
        let is_local = is_plain && target.starts_with('/') && !target.starts_with("//");
        Self::of("text/plain", "")
            .with(StatusCode::SEE_OTHER)
            .header(header::LOCATION, if is_local { target } else { "/" })
    }

    pub fn with(mut self, status: StatusCode) -> Self {
        *self.0.status_mut() = status;
        self
    }

    fn header(mut self, name: HeaderName, value: &str) -> Self {
        self.0.headers_mut().extend(HeaderValue::from_str(value).ok().map(|value| (name, value)));
        self
    }

    /// `None` ends it. With SameSite=Strict, a link from a chat would lead to the sign-in page.
    pub fn with_session(self, request: &Request, token: Option<&str>) -> Self {
        let (secure, end) =
            (if request.is_tls { "; Secure" } else { "" }, if token.is_none() { "; Max-Age=0" } else { "" });
        let cookie = format!(
            "{}={}; Path=/; HttpOnly; SameSite=Lax{secure}{end}",
            request.cookie_name(),
            token.unwrap_or_default()
        );
        self.header(header::SET_COOKIE, &cookie)
    }

    /// Spares a refresh the content that it has.
    pub fn unless_known_to(self, request: &Request) -> Self {
        if !request.is_refresh() || self.0.status() != StatusCode::OK {
            return self;
        }
        match format!("\"{}\"", hex::encode(&sha256(self.0.body().as_bytes())[..16])) {
            tag if request.header("if-none-match") == Some(&tag) => {
                Self::of("text/html", "").with(StatusCode::NOT_MODIFIED)
            }
            tag => self.header(header::ETAG, &tag),
        }
    }

    pub fn finish(mut self) -> http::Response<Body> {
        self.0
            .headers_mut()
            .extend(ALWAYS.map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value))));
        self.0.map(Body::new)
    }
}

pub fn problem(failure: &Status, page: Markup) -> Response {
    Response::html(page).with(translate(failure.code()).0)
}

/// Splits a session's token into its cookie and its key.
pub fn split_session(token: &str) -> (&str, &str) {
    token.split_at(token.len().saturating_sub(KEY_CHARS))
}

/// With those of `query` that have a value.
pub fn url(path: &str, query: &[(&str, &str)]) -> String {
    let pairs = query.iter().filter(|(_, value)| !value.is_empty());
    format!("{path}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish())
        .trim_end_matches('?')
        .to_owned()
}
