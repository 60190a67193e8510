//! The JSON API.
//!
//! Each request becomes the gRPC call of the same path, so the two APIs cannot differ in what they allow. A stream, in
//! either direction, has one JSON message on each line.

use futures_util::stream::{self, BoxStream, StreamExt};
use gpucloud_api::json::{CONVERTERS, Converter, OPENAPI};
use gpucloud_api::methods::Method;
use gpucloud_api::{CONTROLLERS_HEADER, REQUEST_ID_HEADER, RETRY_AFTER_HEADER, RETRY_HEADER, TENANT_HEADER};
use gpucloud_client::web::{http_status_of, read_body};
use gpucloud_client::{Channel, classify_status};
use http::header::{ALLOW, AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use prost::bytes::{Buf, BufMut, Bytes};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::{Code, Extensions, Status, Streaming};

/// The limit for a request, or for one line of a stream.
const MAX_JSON_BYTES: usize = 1 << 20;

type Request = http::Request<Body>;
type Response = http::Response<Body>;

pub async fn handle(channel: Channel, request: Request) -> Response {
    let path = request.uri().path();
    let form = CONVERTERS.iter().find(|(form_path, _)| *form_path == path).map(|(_, form)| form);
    let response = match (form.zip(Method::find(path)), request.method().as_str()) {
        (Some((form, method)), "POST") => {
            return call_grpc(channel, method, form, request).await.unwrap_or_else(error_response);
        }
        (Some(_), _) => method_not_allowed(),
        (None, "GET" | "HEAD") if path == "/openapi.json" => json_response(OPENAPI.into()),
        (None, _) => {
            error_response(Status::unimplemented("this cloud's release has no such method; /openapi.json lists them"))
        }
    };
    // HTTP/2 resets a stream whose request is left unread, and curl may then report the reset in place of the answer.
    read_body(request.into_body(), MAX_JSON_BYTES).await;
    response
}

/// `form` converts the method's messages between JSON and protobuf.
async fn call_grpc(
    channel: Channel,
    method: &'static Method,
    form: &'static Converter,
    request: Request,
) -> Result<Response, Status> {
    let (head, body) = request.into_parts();
    let (bad_line_sender, bad_line_receiver) = mpsc::channel(1);
    let mut bad_line = BadRequestLine(bad_line_receiver);
    let messages = if method.streams_requests {
        parse_request_lines(body, form, bad_line_sender)
    } else {
        let json = read_body(body, MAX_JSON_BYTES).await.ok_or_else(too_large)?;
        stream::iter([(form.request)(&json)?]).boxed()
    };
    let headers =
        pick_headers(&head.headers, &[AUTHORIZATION.as_str(), TENANT_HEADER, REQUEST_ID_HEADER, RETRY_HEADER]);
    let request = tonic::Request::from_parts(MetadataMap::from_headers(headers), Extensions::default(), messages);

    let mut grpc = Grpc::new(channel).max_decoding_message_size(usize::MAX);
    let reply = bad_line.interrupt(grpc.streaming(request, PathAndQuery::from_static(method.path), RawCodec)).await?;
    let (metadata, replies, _) = reply.into_parts();
    let mut replies = replies_as_json(replies, form, bad_line);

    // The first reply is awaited here, so that a stream that fails at once gets the HTTP status of that failure.
    let first_reply = replies.next().await.transpose()?;
    let mut response = if method.streams_replies {
        json_lines_response(stream::iter(first_reply.map(Ok)).chain(replies).boxed())
    } else {
        let json = first_reply.ok_or_else(|| Status::unavailable("the reply was lost; try again"))?;
        json_response((json + "\n").into())
    };
    response.headers_mut().extend(pick_headers(metadata.as_ref(), &[CONTROLLERS_HEADER, REQUEST_ID_HEADER]));
    Ok(response)
}

fn replies_as_json(
    replies: Streaming<Bytes>,
    form: &'static Converter,
    bad_line: BadRequestLine,
) -> BoxStream<'static, Result<String, Status>> {
    let json_replies = stream::try_unfold((replies, bad_line), move |(mut replies, mut bad_line)| async move {
        let Some(reply) = bad_line.interrupt(replies.message()).await? else { return Ok(None) };
        let json = (form.reply)(&reply)?;
        Ok(Some((json, (replies, bad_line))))
    });
    json_replies.fuse().boxed()
}

/// Receives the error about a line of a streamed request. That error ends the call, whatever the call is waiting for.
struct BadRequestLine(mpsc::Receiver<Status>);

impl BadRequestLine {
    /// Runs one step of the call, unless a bad line is found first.
    async fn interrupt<T>(&mut self, step: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        tokio::select! {
            Some(error) = self.0.recv() => Err(error),
            outcome = step => outcome.map_err(classify_status),
        }
    }
}

/// Gives one protobuf message for each line that is not blank.
///
/// After a bad line the stream stays open until the call has gone. Otherwise the handler would take the lines so far
/// for the whole request.
fn parse_request_lines(
    body: Body,
    form: &'static Converter,
    errors: mpsc::Sender<Status>,
) -> BoxStream<'static, Vec<u8>> {
    let lines = LineReader { chunks: body.into_data_stream().fuse().boxed(), unread: Bytes::new() };
    let messages = stream::unfold((lines, errors), move |(mut lines, errors)| async move {
        let line = lines.next_line().await.transpose()?;
        match line.and_then(|line| (form.request)(&line).map_err(Status::from)) {
            Ok(message) => Some((message, (lines, errors))),
            Err(error) => {
                errors.send(error).await.ok();
                errors.closed().await;
                None
            }
        }
    });
    messages.fuse().boxed()
}

struct LineReader {
    chunks: BoxStream<'static, Result<Bytes, Status>>,
    /// The rest of the latest chunk.
    unread: Bytes,
}

impl LineReader {
    /// Returns the next line that is not blank, or `None` at the end of the body.
    async fn next_line(&mut self) -> Result<Option<Vec<u8>>, Status> {
        let mut line = Vec::new();
        loop {
            let newline = self.unread.iter().position(|byte| *byte == b'\n');
            let length = newline.map_or(self.unread.len(), |position| position + 1);
            line.extend_from_slice(&self.unread.split_to(length));
            if line.len() > MAX_JSON_BYTES {
                return Err(too_large());
            }
            match newline {
                Some(_) if line.trim_ascii().is_empty() => line.clear(),
                Some(_) => return Ok(Some(line)),
                None => match self.chunks.next().await {
                    Some(chunk) => self.unread = chunk.map_err(|_| too_large())?,
                    None if line.trim_ascii().is_empty() => return Ok(None),
                    None => return Ok(Some(line)),
                },
            }
        }
    }
}

fn pick_headers(headers: &HeaderMap, names: &[&str]) -> HeaderMap {
    headers
        .iter()
        .filter(|(name, _)| names.contains(&name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

fn too_large() -> Status {
    Status::invalid_argument(format!("a JSON message must arrive whole, and have at most {} MiB", MAX_JSON_BYTES >> 20))
}

pub fn response_with_type(content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn json_response(json: Bytes) -> Response {
    response_with_type("application/json", Body::new(Full::new(json)))
}

fn json_lines_response(replies: BoxStream<'static, Result<String, Status>>) -> Response {
    let frames = replies.map(|reply| {
        let line = match reply {
            Ok(json) => format!("{{\"result\":{json}}}\n"),
            Err(failure) => format!("{}\n", json!({"error": error_json(&failure)})),
        };
        Ok::<_, Status>(Frame::data(Bytes::from(line)))
    });
    response_with_type("application/x-ndjson", Body::new(StreamBody::new(frames)))
}

/// The name of a gRPC status code, such as `NOT_FOUND`.
pub fn code_name(code: Code) -> &'static str {
    let (_, name) = http_status_of(code);
    name
}

fn error_json(failure: &Status) -> Value {
    json!({"code": code_name(failure.code()), "message": failure.message()})
}

pub fn error_response(failure: Status) -> Response {
    let (http_status, _) = http_status_of(failure.code());
    let mut response = json_response(format!("{}\n", error_json(&failure)).into());
    *response.status_mut() = http_status;
    response.headers_mut().extend(pick_headers(failure.metadata().as_ref(), &[RETRY_AFTER_HEADER, REQUEST_ID_HEADER]));
    if http_status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn method_not_allowed() -> Response {
    let mut response = error_response(Status::invalid_argument("every method is called with POST"));
    *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("POST"));
    response
}

/// Passes on messages that are already encoded as protobuf.
struct RawCodec;

impl Codec for RawCodec {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for RawCodec {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
