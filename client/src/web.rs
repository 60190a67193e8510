//! Helpers that the JSON API and the console share as HTTP servers.

use std::time::Duration;

use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use prost::bytes::Bytes;
use tonic::Code;
use tonic::body::Body;

/// A body is read before its sender is authenticated, so a stranger must not be able to hold that memory for long.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// Reads a whole body. Returns `None` if it is larger than `max_bytes`, breaks off or takes too long.
pub async fn read_body(body: Body, max_bytes: usize) -> Option<Bytes> {
    let collected = tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, max_bytes).collect()).await.ok()?;
    Some(collected.ok()?.to_bytes())
}

/// Returns the HTTP status for a gRPC code, and the code's name in the JSON API.
pub fn http_status_of(code: Code) -> (StatusCode, &'static str) {
    match code {
        Code::Ok => (StatusCode::OK, "OK"),
        Code::InvalidArgument => (StatusCode::BAD_REQUEST, "INVALID_ARGUMENT"),
        Code::OutOfRange => (StatusCode::BAD_REQUEST, "OUT_OF_RANGE"),
        Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "UNAUTHENTICATED"),
        Code::PermissionDenied => (StatusCode::FORBIDDEN, "PERMISSION_DENIED"),
        Code::NotFound => (StatusCode::NOT_FOUND, "NOT_FOUND"),
        Code::Unimplemented => (StatusCode::NOT_FOUND, "UNIMPLEMENTED"),
        Code::AlreadyExists => (StatusCode::CONFLICT, "ALREADY_EXISTS"),
        Code::FailedPrecondition => (StatusCode::CONFLICT, "FAILED_PRECONDITION"),
        Code::Aborted => (StatusCode::CONFLICT, "ABORTED"),
        Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "RESOURCE_EXHAUSTED"),
        Code::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "UNAVAILABLE"),
        Code::DeadlineExceeded => (StatusCode::GATEWAY_TIMEOUT, "DEADLINE_EXCEEDED"),
        Code::DataLoss => (StatusCode::INTERNAL_SERVER_ERROR, "DATA_LOSS"),
        Code::Cancelled | Code::Unknown | Code::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL"),
    }
}
