//! A token: one string that says where a cloud is, how to recognise it, and who is calling.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use gpucloud_api::v1::join_token::Role;
use gpucloud_common::{Invalid, invalid};
use prost::Message;

const API: &str = "gpc1_";
const JOIN_AS_CONTROLLER: &str = "gpcc1_";
const JOIN_AS_HOST: &str = "gpch1_";
/// Each kind's prefix, and what it is.
const KINDS: [(&str, &str); 3] = [
    (API, "an API token, for gcloudctl"),
    (JOIN_AS_CONTROLLER, "a controller's join token, for `gpucloudd controller --join` or `gpucloudd up --join`"),
    (JOIN_AS_HOST, "a host's join token, for `gpucloudd host --join`"),
];

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Token {
    /// Each as `HOST:PORT`.
    #[prost(string, repeated, tag = "1")]
    pub endpoints: Vec<String>,
    /// The SHA-256 of the cloud's CA certificate.
    #[prost(bytes, tag = "2")]
    pub ca_pin: Vec<u8>,
    #[prost(bytes, tag = "3")]
    pub secret: Vec<u8>,
    /// The pin of the cloud's first CA, once that has been replaced.
    #[prost(bytes, tag = "4")]
    pub first_ca_pin: Vec<u8>,
}

fn join_prefix(role: Role) -> &'static str {
    if role == Role::Controller { JOIN_AS_CONTROLLER } else { JOIN_AS_HOST }
}

impl Token {
    /// What all tokens of one cloud have in common, however often its CA is replaced.
    pub fn cloud_pin(&self) -> &[u8] {
        if self.first_ca_pin.is_empty() { &self.ca_pin } else { &self.first_ca_pin }
    }

    /// The string that people paste. It is not `Display`, so that it cannot slip into a log.
    pub fn reveal(&self) -> String {
        self.with_prefix(API)
    }

    pub fn reveal_for_joining(&self, role: Role) -> String {
        self.with_prefix(join_prefix(role))
    }

    pub fn parse_for_joining(text: &str, role: Role) -> Result<Self, Invalid> {
        let role_name = role.as_str_name().to_lowercase();
        Self::parse(text, join_prefix(role)).map_err(|cause| {
            invalid!("--join: {cause}. `gcloudctl join-token create --role {role_name}` makes the one needed here")
        })
    }

    fn with_prefix(&self, prefix: &str) -> String {
        format!("{prefix}{}", URL_SAFE_NO_PAD.encode(self.encode_to_vec()))
    }

    fn parse(text: &str, prefix: &str) -> Result<Self, Invalid> {
        let decode = |text: &str| {
            let bytes = URL_SAFE_NO_PAD.decode(text.strip_prefix(prefix)?).ok()?;
            Self::decode(bytes.as_slice()).ok().filter(|token| token.ca_pin.len() == 32 && token.secret.len() == 32)
        };
        if let Some(token) = decode(text) {
            return Ok(token);
        }
        // Mail and chat wrap long strings, and editors add marks.
        let text: String = gpucloud_common::text::decode(text.as_bytes()).split_whitespace().collect();
        let text = text.trim_matches(['"', '\'']);
        decode(text).ok_or_else(|| match KINDS.iter().find(|(kind, _)| text.starts_with(kind)) {
            Some((kind, _)) if *kind == prefix => invalid!("the token is damaged or cut short; copy all of it again"),
            Some((_, other)) => invalid!("this is {other}"),
            None => invalid!("this is not a gpucloud token: those start with {prefix}"),
        })
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Token").field("endpoints", &self.endpoints).finish_non_exhaustive()
    }
}

impl FromStr for Token {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text, API)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn survives_pasting_but_not_truncation() {
        let token = Token {
            endpoints: vec!["cloud.example:7443".into()],
            ca_pin: vec![1; 32],
            secret: vec![2; 32],
            ..Token::default()
        };
        let text = token.reveal();
        assert_eq!(format!("\u{feff} {}\r\n{} \r\n", &text[..40], &text[40..]).parse(), Ok(token));
        for length in 0..text.len() {
            assert!(text[..length].parse::<Token>().is_err());
        }
    }
}
