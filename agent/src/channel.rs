//! The guest's end of the channel to its host: a virtio-serial port or a vsock socket, never the tenant's network.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;
use std::process::Command;

use gpucloud_agent::{PORT_NAME, VSOCK_PORT};

use crate::tools::check_syscall;

pub enum Channel {
    /// A virtio-serial port, which stays open while the host connects and disconnects.
    Serial(File),
    /// A listening socket. The host connects anew each time.
    Vsock(File),
}

impl Channel {
    pub fn open(vsock: bool) -> io::Result<Self> {
        if vsock { listen().map(Self::Vsock) } else { open_port().map(Self::Serial) }
    }

    /// Returns the next connection to the host, which the caller reads until it ends.
    pub fn accept(&self) -> io::Result<File> {
        let listener = match self {
            Self::Serial(port) => return port.try_clone(),
            Self::Vsock(listener) => listener,
        };
        loop {
            let mut peer = vsock_address(0);
            let mut length = size_of::<libc::sockaddr_vm>() as libc::socklen_t;
            // SAFETY: the address has the length given, and the call returns a new descriptor that nothing else owns.
            let connection = unsafe {
                File::from_raw_fd(check_syscall(libc::accept4(
                    listener.as_raw_fd(),
                    (&raw mut peer).cast(),
                    &mut length,
                    libc::SOCK_CLOEXEC,
                ))?)
            };
            // Only the host is let in. Any user of the guest could connect over loopback, and could then set the SSH
            // keys.
            if peer.svm_cid == libc::VMADDR_CID_HOST {
                return Ok(connection);
            }
        }
    }
}

fn vsock_address(cid: u32) -> libc::sockaddr_vm {
    let svm_family = libc::AF_VSOCK as libc::sa_family_t;
    libc::sockaddr_vm { svm_family, svm_reserved1: 0, svm_port: VSOCK_PORT, svm_cid: cid, svm_zero: [0; 4] }
}

fn listen() -> io::Result<File> {
    // udev has not started yet, so nothing else has loaded the module.
    Command::new("modprobe").arg("vmw_vsock_virtio_transport").status()?;
    let any_address = vsock_address(libc::VMADDR_CID_ANY);
    // SAFETY: the descriptor is new and nothing else owns it, and the address has the length given.
    unsafe {
        let socket =
            File::from_raw_fd(check_syscall(libc::socket(libc::AF_VSOCK, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0))?);
        check_syscall(libc::bind(
            socket.as_raw_fd(),
            (&raw const any_address).cast(),
            size_of_val(&any_address) as libc::socklen_t,
        ))?;
        check_syscall(libc::listen(socket.as_raw_fd(), 4))?;
        Ok(socket)
    }
}

/// Finds the port through sysfs, since udev has not yet made its link.
fn open_port() -> io::Result<File> {
    for entry in fs::read_dir("/sys/class/virtio-ports")?.flatten() {
        if fs::read_to_string(entry.path().join("name")).is_ok_and(|name| name.trim() == PORT_NAME) {
            return File::options().read(true).write(true).open(Path::new("/dev").join(entry.file_name()));
        }
    }
    Err(io::Error::other(format!("there is no virtio-serial port named {PORT_NAME}")))
}
