//! Implements just enough HTTP for metadata: each connection carries one request of bounded size.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: usize = 8192;
const IO_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    query: &'a str,
    headers: &'a [httparse::Header<'a>],
    /// Tells whether the client has gone. Pollers drop a long poll and ask again, and each dropped poll would otherwise
    /// keep its connection slot.
    pub is_abandoned: &'a dyn Fn() -> bool,
}

impl Request<'_> {
    pub fn header(&self, name: &str) -> Option<&str> {
        let header = self.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
        str::from_utf8(header.value).ok().map(str::trim)
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }
}

fn is_abandoned(stream: &TcpStream) -> bool {
    let peeked = stream.set_nonblocking(true).and_then(|()| stream.peek(&mut [0]));
    let open = peeked.map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |bytes| bytes > 0);
    stream.set_nonblocking(false).is_err() || !open
}

pub struct Response {
    status: u16,
    headers: String,
    body: String,
}

impl Response {
    pub fn status(status: u16) -> Self {
        Self { status, headers: String::new(), body: String::new() }
    }

    pub fn text(body: impl ToString) -> Self {
        Self { body: body.to_string(), ..Self::status(200) }.header("Content-Type", "text/plain")
    }

    pub fn header(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

pub fn serve(listener: &TcpListener, answer: impl Fn(&Request) -> Response + Sync) {
    let open = AtomicUsize::new(0);
    thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            if open.load(Ordering::Relaxed) >= MAX_CONNECTIONS {
                respond(&stream, &Response::status(503)).ok();
                continue;
            }
            open.fetch_add(1, Ordering::Relaxed);
            let open = &open;
            let answer = &answer;
            scope.spawn(move || {
                // A failure here is a client that went away.
                stream
                    .set_read_timeout(Some(IO_TIMEOUT))
                    .and_then(|()| exchange(&stream, &stream, &|| is_abandoned(&stream), answer))
                    .ok();
                open.fetch_sub(1, Ordering::Relaxed);
            });
        }
    });
}

/// Reads one request, and writes its response.
pub fn exchange(
    mut input: impl Read,
    output: impl Write,
    is_abandoned: &dyn Fn() -> bool,
    answer: impl Fn(&Request) -> Response,
) -> io::Result<()> {
    let mut buffer = [0; MAX_REQUEST_BYTES];
    let mut filled = 0;
    loop {
        let read = input.read(&mut buffer[filled..])?;
        filled += read;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut headers);
        match (parsed.parse(&buffer[..filled]), parsed.method, parsed.path) {
            (Ok(httparse::Status::Complete(_)), Some(method), Some(target)) => {
                let (path, query) = target.split_once('?').unwrap_or((target, ""));
                return respond(
                    output,
                    &answer(&Request { method, path, query, headers: parsed.headers, is_abandoned }),
                );
            }
            (Ok(_), ..) if read > 0 && filled < MAX_REQUEST_BYTES => {}
            _ => return respond(output, &Response::status(400)),
        }
    }
}

fn respond(mut output: impl Write, Response { status, headers, body }: &Response) -> io::Result<()> {
    let phrase = match status {
        200 => "OK",
        400 => "Bad Request",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        _ => "Service Unavailable",
    };
    let length = body.len();
    let text =
        format!("HTTP/1.1 {status} {phrase}\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n{body}");
    output.write_all(text.as_bytes())
}
