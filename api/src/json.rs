//! Converts each public method's messages between JSON and protobuf, for the JSON API.

use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid};
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tonic::Status;

use crate::v1;

pub const OPENAPI: &str = include_str!(concat!(env!("OUT_DIR"), "/openapi.json"));

/// The converters of each method, by its path. A constant is compiled only into the programs that use it.
pub const CONVERTERS: &[(&str, Converter)] = &include!(concat!(env!("OUT_DIR"), "/json.rs"));

/// The converters for one method's messages.
pub struct Converter {
    /// Converts a request from JSON to protobuf.
    pub request: fn(&[u8]) -> Result<Vec<u8>, Invalid>,
    /// Converts a reply from protobuf to JSON.
    pub reply: fn(&[u8]) -> Result<String, Status>,
}

impl Converter {
    const fn of<Q: Message + DeserializeOwned, R: Message + Default + Serialize>() -> Self {
        Self { request: request_from_json::<Q>, reply: reply_to_json::<R> }
    }
}

fn request_from_json<Q: Message + DeserializeOwned>(json: &[u8]) -> Result<Vec<u8>, Invalid> {
    let request: Q = serde_path_to_error::deserialize(parse_object(json)?).map_err(describe_error)?;
    Ok(request.encode_to_vec())
}

fn reply_to_json<R: Message + Default + Serialize>(protobuf: &[u8]) -> Result<String, Status> {
    let message = R::decode(protobuf).map_err(|error| Status::internal(error.to_string()))?;
    serde_json::to_string(&message).map_err(|error| Status::internal(error.to_string()))
}

/// Parses a JSON object in UTF-8 or UTF-16, with or without a byte order mark. An empty body counts as `{}`.
fn parse_object(json: &[u8]) -> Result<Value, Invalid> {
    let from_utf16;
    let json = if matches!(json, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        from_utf16 = gpucloud_common::text::decode(json);
        from_utf16.as_bytes()
    } else {
        json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
    };
    let json = if json.trim_ascii().is_empty() { b"{}" } else { json };
    match serde_json::from_slice(json).map_err(|error| invalid!("the request is not JSON: {error}"))? {
        object @ Value::Object(_) => Ok(without_nulls(object)),
        _ => Err(invalid!("the request must be a JSON object, in {{ and }}")),
    }
}

/// In protobuf's JSON a null means that the field is not set, but pbjson refuses it.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, field)| !field.is_null())
            .map(|(name, field)| (name, without_nulls(field)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn describe_error(error: serde_path_to_error::Error<serde_json::Error>) -> Invalid {
    const MAX_CHARS: usize = 1000;
    let cause: String = error.inner().to_string().chars().take(MAX_CHARS).collect();
    let cause = if cause.contains("untagged enum") { "expected a whole number that is in range" } else { &cause };
    invalid!("the request's field {}: {cause}", quoted(&error.path().to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_golden_document_is_current() {
        let hint = "write what a controller serves at /openapi.json to docs/openapi.json, and review the difference";
        assert!(OPENAPI == include_str!("../../docs/openapi.json"), "{hint}");
    }

    #[test]
    fn a_request_is_read_as_tools_write_it() {
        let expected = v1::CreateVmRequest { gpu_count: Some(2), ..Default::default() }.encode_to_vec();
        let utf16: Vec<_> = "\u{feff}{\"gpu_count\": 2}\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for json in
            [br#"{"gpuCount": "2", "name": null, "ports": null}"#, "\u{feff}{\"gpu_count\":2}".as_bytes(), &utf16]
        {
            assert_eq!(request_from_json::<v1::CreateVmRequest>(json).as_ref(), Ok(&expected));
        }
        for (json, cause) in [
            ("{", "not JSON"),
            ("[]", "JSON object"),
            (r#"{"gpus": 1}"#, "unknown field `gpus`"),
            (r#"{"ports": [{"port": -1}]}"#, "\"ports[0].port\": expected a whole number"),
            (r#"{"on_preempt": "stop"}"#, "`STOP`"),
        ] {
            let refusal = request_from_json::<v1::CreateVmRequest>(json.as_bytes()).unwrap_err().0;
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
