//! Parses and inspects endpoints: the `HOST:PORT` addresses of controllers.

use std::net::IpAddr;

use gpucloud_common::node::host_of;
use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid};

pub const DEFAULT_PORT: u16 = 7443;

/// Normalises `HOST`, `HOST:PORT` or `https://HOST:PORT/` to `HOST:PORT`.
pub fn parse_endpoint(text: &str) -> Result<String, Invalid> {
    parse_endpoint_or(text, DEFAULT_PORT)
}

/// Like [`parse_endpoint`], but with another port for a text that has none.
pub fn parse_endpoint_or(text: &str, default_port: u16) -> Result<String, Invalid> {
    let malformed = || invalid!("{} is not an address: write it as HOST:PORT, such as 127.0.0.1:7443", quoted(text));
    let bare = text.trim().trim_start_matches("https://").trim_end_matches('/');
    let authority: http::uri::Authority = bare.parse().map_err(|_| malformed())?;
    let host = authority.host();
    if host.is_empty() {
        return Err(malformed());
    }
    match authority.port_u16() {
        Some(port) if !bare.contains('@') => Ok(format!("{host}:{port}")),
        _ if host == bare => Ok(format!("{host}:{default_port}")),
        _ => Err(malformed()),
    }
}

/// Returns whether only this machine can reach the endpoint.
pub fn is_loopback(endpoint: &str) -> bool {
    let host = host_of(endpoint);
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_are_normalised() {
        for (text, endpoint) in [("a.example", "a.example:7443"), (" https://a:1/\r", "a:1"), ("[::1]:2", "[::1]:2")] {
            assert_eq!(parse_endpoint(text).as_deref(), Ok(endpoint));
        }
        for text in ["", ":1", "a:port", "a:70000", "http://a:1", "a b", "me@a:1"] {
            assert!(parse_endpoint(text).is_err(), "{text}");
        }
    }
}
