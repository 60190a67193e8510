//! Encodes and parses tokens. A token is one string that says where a cloud is, how to recognise it, and who is
//! calling.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use gpucloud_api::v1::join_token::Role;
use gpucloud_common::{Invalid, invalid};
use prost::Message;

const API_PREFIX: &str = "gpc1_";
const CONTROLLER_JOIN_PREFIX: &str = "gpcc1_";
const HOST_JOIN_PREFIX: &str = "gpch1_";
/// The prefix of each kind of token, and its description for a user who has given the wrong kind.
const KINDS: [(&str, &str); 3] = [
    (API_PREFIX, "an API token, for gcloudctl"),
    (CONTROLLER_JOIN_PREFIX, "a controller's join token, for `gpucloudd controller --join` or `gpucloudd up --join`"),
    (HOST_JOIN_PREFIX, "a host's join token, for `gpucloudd host --join`"),
];

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Token {
    /// The controllers' addresses, each as `HOST:PORT`.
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
    if role == Role::Controller { CONTROLLER_JOIN_PREFIX } else { HOST_JOIN_PREFIX }
}

impl Token {
    /// Returns the pin that all tokens of one cloud have in common, however often its CA is replaced.
    pub fn cloud_pin(&self) -> &[u8] {
        if self.first_ca_pin.is_empty() { &self.ca_pin } else { &self.first_ca_pin }
    }

    /// Returns the string that people paste. `Token` has no `Display`, so that the secret cannot slip into a log.
    pub fn reveal(&self) -> String {
        self.encode_with_prefix(API_PREFIX)
    }

    pub fn reveal_for_joining(&self, role: Role) -> String {
        self.encode_with_prefix(join_prefix(role))
    }

    pub fn parse_for_joining(text: &str, role: Role) -> Result<Self, Invalid> {
        let role_name = role.as_str_name().to_lowercase();
        Self::parse(text, join_prefix(role)).map_err(|cause| {
            invalid!("--join: {cause}. To get the right token, run `gcloudctl join-token create --role {role_name}`")
        })
    }

    fn encode_with_prefix(&self, prefix: &str) -> String {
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
        // Mail and chat wrap long strings, and editors add byte order marks.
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
        Self::parse(text, API_PREFIX)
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
