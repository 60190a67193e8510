//! Relays the keeper's sockets, which the daemon connects to, to the VMM's sockets for the agent and the console.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use gpucloud_common::files::if_present;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::sleep;

use crate::bounded_log;
use crate::data_dir::{CONSOLE_LOG, CONSOLE_SOCKET};
use crate::vmm::sandbox::Sandbox;
use crate::vmm::{SERIAL_SOCKET, Vmm};

const CHUNK_BYTES: usize = 4096;
/// A serial port sends byte by byte. This pause gathers the bytes, and bounds the work that a guest can cause.
const PACE: Duration = Duration::from_millis(1);
/// How far each viewer of the console may fall behind. A viewer that is slower misses some output.
const BACKLOG_CHUNKS: usize = 256;

pub fn listen(path: &Path) -> io::Result<UnixListener> {
    if_present(std::fs::remove_file(path))?;
    UnixListener::bind(path)
}

/// Relays between the daemon and the guest's agent, for one connection at a time. Never returns.
pub async fn relay_agent(listener: &UnixListener, vmm: &dyn Vmm) {
    loop {
        let Ok((mut daemon, _)) = listener.accept().await else { continue };
        let Ok(mut guest) = vmm.connect_agent().await else { continue };
        let (mut from_daemon, mut to_daemon) = daemon.split();
        let (mut from_guest, mut to_guest) = guest.split();
        tokio::select! {
            _ = copy(&mut from_daemon, &mut to_guest) => {}
            _ = copy(&mut from_guest, &mut to_daemon) => {}
        }
    }
}

/// Copies the serial console's output to its log and to every viewer, and takes input from all viewers.
pub struct Console {
    listener: UnixListener,
    is_connected: watch::Sender<bool>,
}

impl Console {
    pub fn open() -> io::Result<Self> {
        Ok(Self { listener: listen(Path::new(CONSOLE_SOCKET))?, is_connected: watch::Sender::new(false) })
    }

    /// Returns once all that the VMM wrote is in the log.
    pub async fn drained(&self) {
        self.is_connected.subscribe().wait_for(|is_connected| !is_connected).await.ok();
    }

    /// Relays the console. Returns only if the log cannot be opened.
    pub async fn relay(&self, sandbox: &Sandbox, mut serial: UnixStream) -> Result<()> {
        let mut log = bounded_log::Writer::open(CONSOLE_LOG)?;
        let output = broadcast::Sender::new(BACKLOG_CHUNKS);
        let (input, mut typed) = mpsc::channel::<Vec<u8>>(16);
        let accept_viewers = async {
            loop {
                if let Ok((viewer, _)) = self.listener.accept().await {
                    tokio::spawn(serve_viewer(viewer, output.subscribe(), input.clone()));
                }
            }
        };
        let relay_serial = async {
            loop {
                self.is_connected.send_replace(true);
                let (mut reader, mut writer) = serial.split();
                let copy_output = async {
                    let mut buffer = [0; CHUNK_BYTES];
                    while let Ok(read @ 1..) = reader.read(&mut buffer).await {
                        log.write(&buffer[..read]);
                        output.send(buffer[..read].to_vec()).ok();
                        sleep(PACE).await;
                    }
                };
                let copy_input = async {
                    while let Some(bytes) = typed.recv().await {
                        writer.write_all(&bytes).await.ok();
                    }
                };
                tokio::select! {
                    () = copy_output => {}
                    () = copy_input => {}
                }
                self.is_connected.send_replace(false);
                // cloud-hypervisor makes the socket anew when its guest reboots.
                sleep(Duration::from_millis(100)).await;
                serial = sandbox.wait_for_socket(SERIAL_SOCKET).await;
            }
        };
        tokio::select! {
            () = accept_viewers => Ok(()),
            () = relay_serial => Ok(()),
        }
    }
}

async fn serve_viewer(mut viewer: UnixStream, mut output: broadcast::Receiver<Vec<u8>>, input: mpsc::Sender<Vec<u8>>) {
    let (mut reader, mut writer) = viewer.split();
    let copy_output = async {
        loop {
            match output.recv().await {
                Ok(bytes) if writer.write_all(&bytes).await.is_ok() => {}
                Err(broadcast::error::RecvError::Lagged(_)) => {}
                _ => return,
            }
        }
    };
    let copy_input = async {
        let mut buffer = [0; CHUNK_BYTES];
        while let Ok(read @ 1..) = reader.read(&mut buffer).await {
            input.send(buffer[..read].to_vec()).await.ok();
        }
    };
    tokio::select! {
        () = copy_output => {}
        () = copy_input => {}
    }
}
