//! Byte streams between this terminal and a guest: `vm proxy`, `vm console` and `vm logs`.

use std::io::{self, IsTerminal, Read};
use std::thread;
use std::time::Duration;

use gpucloud_api::v1::connect_vm_request::Target;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{Chunk, ConnectVmRequest, ReadVmLogRequest};
use gpucloud_client::{Purpose, call};
use gpucloud_common::text::printable;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::error::Result;
use crate::output;
use crate::session::Session;

const CHUNK_BYTES: usize = 64 << 10;
/// Ctrl-], which detaches from the console.
const DETACH_KEY: u8 = 0x1d;
/// After piped input ends, the console stays attached until the guest has been quiet for this long.
const LINGER: Duration = Duration::from_secs(3);

type Outbox = mpsc::Sender<ConnectVmRequest>;

async fn connect(session: &Session, vm: &str, target: Target) -> Result<(Outbox, Streaming<Chunk>)> {
    let (outbox, messages) = mpsc::channel(4);
    let first = ConnectVmRequest { vm: vm.to_owned(), target: target.into(), data: Vec::new() };
    outbox.try_send(first).expect("a new channel has room");
    let mut service = VmServiceClient::new(session.client.dialer.connect(Purpose::Bulk).await?);
    let chunks = service.connect_vm(session.client.request(ReceiverStream::new(messages))).await?.into_inner();
    Ok((outbox, chunks))
}

/// Sends stdin from another thread, until stdin ends or contains the byte `stop`. The returned channel then fires.
fn send_stdin(outbox: Outbox, stop: Option<u8>) -> oneshot::Receiver<()> {
    let (done, ended) = oneshot::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(read @ 1..) = io::stdin().read(&mut buffer) {
            let end = stop.and_then(|stop| buffer[..read].iter().position(|byte| *byte == stop));
            let message = ConnectVmRequest { data: buffer[..end.unwrap_or(read)].to_vec(), ..Default::default() };
            if outbox.blocking_send(message).is_err() || end.is_some() {
                break;
            }
        }
        done.send(())
    });
    ended
}

pub async fn proxy_stdio(session: &Session, vm: &str, target: Target) -> Result {
    let (outbox, mut chunks) = connect(session, vm, target).await?;
    drop(send_stdin(outbox, None));
    while let Some(Chunk { data }) = chunks.message().await? {
        // The write may block, and this thread must keep sending while stdout's reader is busy.
        tokio::task::spawn_blocking(move || output::write(&data)).await.map_err(io::Error::from)??;
    }
    Ok(())
}

pub async fn attach_console(session: &Session, vm: &str) -> Result {
    let (outbox, mut chunks) = connect(session, vm, Target::Console).await?;
    let interactive = io::stdin().is_terminal();
    if interactive {
        eprintln!("Attached to {vm}. Press Enter for a prompt, and Ctrl-] to leave.");
    }
    let _raw_mode = if interactive { Some(RawMode::enter()?) } else { None };
    let detach_key = if interactive { Some(DETACH_KEY) } else { None };
    let mut input_ended = send_stdin(outbox.clone(), detach_key);
    let mut lingering = false;
    loop {
        tokio::select! {
            chunk = chunks.message() => match chunk? {
                Some(chunk) => output::write(&chunk.data)?,
                None => return Ok(()),
            },
            _ = &mut input_ended, if !lingering => lingering = true,
            () = tokio::time::sleep(if interactive { Duration::ZERO } else { LINGER }), if lingering => return Ok(()),
        }
    }
}

/// Keeps the terminal in raw mode until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let original = termios::tcgetattr(io::stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0).ok();
        eprintln!();
    }
}

/// Prints a VM's console log. The guest wrote it, so escape sequences are removed.
pub async fn print_logs(session: &Session, vm: String, follow: bool) -> Result {
    let mut chunks = call!(session.client, VmServiceClient.read_vm_log, ReadVmLogRequest { vm, follow }).await?;
    let show = |bytes: &[u8]| {
        let text = printable(&String::from_utf8_lossy(bytes));
        session.output.print_json_or(&serde_json::json!({"text": text}), || output::write(text.as_bytes()))
    };
    let mut pending = Vec::new();
    while let Some(chunk) = chunks.message().await? {
        pending.extend(chunk.data);
        if !follow {
            continue;
        }
        // Only whole lines are printed, so that no character or escape sequence is cut in two.
        let end = match pending.iter().rposition(|byte| *byte == b'\n') {
            Some(index) => index + 1,
            None if pending.len() > CHUNK_BYTES => pending.len(),
            None => continue,
        };
        show(pending.drain(..end).as_slice())?;
    }
    if pending.last().is_some_and(|byte| *byte != b'\n') {
        pending.push(b'\n');
    }
    show(&pending)
}
