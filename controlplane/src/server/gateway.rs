//! The JSON API. Each request becomes the gRPC call of the same path, so that the two cannot differ in what they allow.

use futures_util::stream::{self, BoxStream, StreamExt};
use gpucloud_api::json::{FORMS, Form, OPENAPI};
use gpucloud_api::methods::Method;
use gpucloud_api::{CONTROLLERS_HEADER, REQUEST_ID_HEADER, RETRY_AFTER_HEADER, RETRY_HEADER, TENANT_HEADER};
use gpucloud_client::web::{translate, whole_body};
use gpucloud_client::{Channel, classify};
use http::header::{ALLOW, AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use prost::bytes::{Buf, BufMut, Bytes};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

/// Of a request, or of one line of a stream.
const MAX_JSON_BYTES: usize = 1 << 20;

type Response = http::Response<Body>;

pub async fn handle(channel: Channel, request: http::Request<Body>) -> Response {
    let (path, verb) = (request.uri().path(), request.method().as_str());
    let form = FORMS.iter().find(|(known, _)| *known == path).map(|(_, form)| form);
    let response = match (form.zip(Method::at(path)), verb) {
        (Some((form, method)), "POST") => return call(channel, method, form, request).await.unwrap_or_else(refusal),
        (Some(_), _) => {
            let mut response = refusal(Status::invalid_argument("every method is called with POST"));
            *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("POST"));
            response
        }
        (None, "GET" | "HEAD") if path == "/openapi.json" => whole(OPENAPI.into()),
        (None, _) => {
            refusal(Status::unimplemented("this cloud's release has no such method; /openapi.json lists them"))
        }
    };
    // HTTP/2 resets a stream whose request is left unread, and curl may then report that in place of the answer.
    whole_body(request.into_body(), MAX_JSON_BYTES).await;
    response
}

async fn call(
    channel: Channel,
    method: &'static Method,
    form: &'static Form,
    request: http::Request<Body>,
) -> Result<Response, Status> {
    let ((head, body), (faults, fault)) = (request.into_parts(), mpsc::channel(1));
    let messages = match method.streams_requests {
        true => streamed(body, form, faults),
        false => {
            let json = whole_body(body, MAX_JSON_BYTES).await.ok_or_else(too_large)?;
            stream::iter([(form.request)(&json)?]).boxed()
        }
    };
    let headers = only(&head.headers, &[AUTHORIZATION.as_str(), TENANT_HEADER, REQUEST_ID_HEADER, RETRY_HEADER]);
    let request = tonic::Request::from_parts(MetadataMap::from_headers(headers), Default::default(), messages);
    let (mut grpc, mut fault) = (tonic::client::Grpc::new(channel).max_decoding_message_size(usize::MAX), Fault(fault));
    let reply = fault.or(grpc.streaming(request, http::uri::PathAndQuery::from_static(method.path), Encoded)).await?;
    let (metadata, replies, _) = reply.into_parts();

    let mut replies = stream::try_unfold((replies, fault), move |(mut replies, mut fault)| async move {
        let Some(reply) = fault.or(replies.message()).await? else { return Ok::<_, Status>(None) };
        Ok(Some(((form.reply)(&reply)?, (replies, fault))))
    })
    .fuse()
    .boxed();
    // A stream that fails at once gets the status of that failure.
    let first = replies.next().await.transpose()?;
    let mut response = match method.streams_replies {
        true => lines(stream::iter(first.map(Ok)).chain(replies).boxed()),
        false => whole((first.ok_or_else(|| Status::unavailable("the reply was lost; try again"))? + "\n").into()),
    };
    response.headers_mut().extend(only(metadata.as_ref(), &[CONTROLLERS_HEADER, REQUEST_ID_HEADER]));
    Ok(response)
}

fn only(headers: &HeaderMap, names: &[&str]) -> HeaderMap {
    headers
        .iter()
        .filter(|(name, _)| names.contains(&name.as_str()))
        .map(|(name, it)| (name.clone(), it.clone()))
        .collect()
}

fn too_large() -> Status {
    Status::invalid_argument(format!("a JSON message must arrive whole, and have at most {} MiB", MAX_JSON_BYTES >> 20))
}

/// What was wrong with a line of the request. It ends the call, whatever that is waiting for.
struct Fault(mpsc::Receiver<Status>);

impl Fault {
    async fn or<T>(&mut self, step: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        tokio::select! {
            Some(fault) = self.0.recv() => Err(fault),
            outcome = step => outcome.map_err(classify),
        }
    }
}

/// One message for each line that is not blank. After a fault it does not end, lest the call take what it has for all.
fn streamed(body: Body, form: &'static Form, faults: mpsc::Sender<Status>) -> BoxStream<'static, Vec<u8>> {
    let start = (body.into_data_stream().fuse(), Bytes::new(), faults);
    let messages = stream::unfold(start, move |(mut chunks, mut unread, faults)| async move {
        match next_line(&mut chunks, &mut unread).await.transpose()?.and_then(|line| Ok((form.request)(&line)?)) {
            Ok(message) => Some((message, (chunks, unread, faults))),
            Err(fault) => {
                faults.send(fault).await.ok();
                faults.closed().await;
                None
            }
        }
    });
    messages.fuse().boxed()
}

async fn next_line(
    chunks: &mut (impl StreamExt<Item = Result<Bytes, Status>> + Unpin),
    unread: &mut Bytes,
) -> Result<Option<Vec<u8>>, Status> {
    let mut line = Vec::new();
    loop {
        let end = unread.iter().position(|byte| *byte == b'\n');
        line.extend_from_slice(&unread.split_to(end.map_or(unread.len(), |end| end + 1)));
        match end {
            _ if line.len() > MAX_JSON_BYTES => return Err(too_large()),
            Some(_) if line.trim_ascii().is_empty() => line.clear(),
            Some(_) => return Ok(Some(line)),
            None => match chunks.next().await {
                Some(chunk) => *unread = chunk.map_err(|_| too_large())?,
                None => return Ok(Some(line).filter(|line| !line.trim_ascii().is_empty())),
            },
        }
    }
}

fn typed(content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn whole(json: Bytes) -> Response {
    typed("application/json", Body::new(Full::new(json)))
}

fn lines(replies: BoxStream<'static, Result<String, Status>>) -> Response {
    let line = |reply| match reply {
        Ok(json) => format!("{{\"result\":{json}}}\n"),
        Err(failure) => format!("{}\n", json!({"error": error(&failure).1})),
    };
    let frames = replies.map(line).map(|line| Ok::<_, Status>(Frame::data(Bytes::from(line))));
    typed("application/x-ndjson", Body::new(StreamBody::new(frames)))
}

pub fn code_name(code: Code) -> &'static str {
    translate(code).1
}

fn error(failure: &Status) -> (StatusCode, Value) {
    let (status, code) = translate(failure.code());
    (status, json!({"code": code, "message": failure.message()}))
}

pub fn refusal(failure: Status) -> Response {
    let (status, json) = error(&failure);
    let mut response = whole(format!("{json}\n").into());
    *response.status_mut() = status;
    response.headers_mut().extend(only(failure.metadata().as_ref(), &[RETRY_AFTER_HEADER, REQUEST_ID_HEADER]));
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// Passes on messages that are protobuf already.
struct Encoded;

impl Codec for Encoded {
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

impl Encoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
