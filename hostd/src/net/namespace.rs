//! Creates and enters network namespaces.
//!
//! The namespaces have no names. A namespace lasts while a descriptor or a process holds it, and the keepers hold each
//! tenant's. It therefore survives the daemon, and can never be left behind.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::{io, thread};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use tokio::net::TcpSocket;

pub const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

/// Runs `work` on a new thread, because a thread that has changed its namespace must not go back to a pool.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| scope.spawn(work).join().expect("the work does not panic"))
}

fn enter(namespace: &OwnedFd) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Creates a namespace with IP forwarding turned on.
pub fn create() -> io::Result<OwnedFd> {
    on_own_thread(|| {
        // SAFETY: only unsharing the descriptor table is unsafe, and this flag does not.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        fs::write(FORWARDING, "1")?;
        File::open("/proc/thread-self/ns/net").map(Into::into)
    })
}

/// Opens the namespace in which a process runs.
pub fn of_process(pid: i32) -> io::Result<OwnedFd> {
    File::open(format!("/proc/{pid}/ns/net")).map(Into::into)
}

/// Opens the namespace that a process holds as its stdin, if it holds one.
pub fn held_by(pid: i32) -> Option<OwnedFd> {
    let path = format!("/proc/{pid}/fd/0");
    if !fs::read_link(&path).ok()?.to_string_lossy().starts_with("net:") {
        return None;
    }
    File::open(path).ok().map(Into::into)
}

pub fn run_in(command: &mut Command, namespace: Arc<OwnedFd>) {
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(move || enter(&namespace)) };
}

/// Creates a socket inside the namespace. The socket stays there, whichever thread uses it.
pub fn tcp_socket(namespace: &OwnedFd) -> io::Result<TcpSocket> {
    on_own_thread(|| enter(namespace).and_then(|()| TcpSocket::new_v4()))
}
