//! Byte streams between this terminal and a guest.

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
/// Ctrl-].
const LEAVE: u8 = 0x1d;
/// After piped input ends, the console stays attached until the guest has been quiet for this long.
const LINGER: Duration = Duration::from_secs(3);

type Outbox = mpsc::Sender<ConnectVmRequest>;

async fn connect(session: &Session, vm: &str, target: Target) -> Result<(Outbox, Streaming<Chunk>)> {
    let (outbox, messages) = mpsc::channel(4);
    outbox
        .try_send(ConnectVmRequest { vm: vm.to_owned(), target: target.into(), data: Vec::new() })
        .expect("it is empty");
    let mut service = VmServiceClient::new(session.client.dialer.connect(Purpose::Bulk).await?);
    Ok((outbox, service.connect_vm(session.client.request(ReceiverStream::new(messages))).await?.into_inner()))
}

/// Sends stdin until it ends or holds `stop`, and then signals.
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

pub async fn pipe(session: &Session, vm: &str, target: Target) -> Result {
    let (outbox, mut chunks) = connect(session, vm, target).await?;
    drop(send_stdin(outbox, None));
    while let Some(Chunk { data }) = chunks.message().await? {
        // Off this thread, which must go on sending while the reader is busy.
        tokio::task::spawn_blocking(move || output::write(&data)).await.map_err(io::Error::from)??;
    }
    Ok(())
}

pub async fn console(session: &Session, vm: &str) -> Result {
    let (outbox, mut chunks) = connect(session, vm, Target::Console).await?;
    let interactive = io::stdin().is_terminal();
    if interactive {
        eprintln!("Attached to {vm}. Press Enter for a prompt, and Ctrl-] to leave.");
    }
    let _raw = interactive.then(RawMode::enter).transpose()?;
    let mut input_ended = send_stdin(outbox.clone(), interactive.then_some(LEAVE));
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

/// The log is the guest's own writing, so escape sequences are taken out.
pub async fn logs(session: &Session, vm: String, follow: bool) -> Result {
    let mut chunks = call!(session.client, VmServiceClient.read_vm_log, ReadVmLogRequest { vm, follow }).await?;
    let show = |bytes: &[u8]| {
        let text = printable(&String::from_utf8_lossy(bytes));
        session.output.json_or(&serde_json::json!({"text": text}), || output::write(text.as_bytes()))
    };
    let mut pending = Vec::new();
    while let Some(chunk) = chunks.message().await? {
        pending.extend(chunk.data);
        // Whole lines, so that no character or escape sequence is cut in two.
        let last_line_end = pending.iter().rposition(|byte| *byte == b'\n').map(|index| index + 1);
        if let Some(end) = last_line_end.or((pending.len() > CHUNK_BYTES).then_some(pending.len())).filter(|_| follow) {
            show(pending.drain(..end).as_slice())?;
        }
    }
    if pending.last().is_some_and(|byte| *byte != b'\n') {
        pending.push(b'\n');
    }
    show(&pending)
}
