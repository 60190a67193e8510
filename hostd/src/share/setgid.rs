//! Lets a guest make setgid directories on a share, although it can make no setgid files.
//!
//! A seccomp filter cannot tell a directory from a file. The filter therefore hands each such call of virtiofsd to a
//! small supervisor, as seccomp_unotify(2) describes. The supervisor makes the change itself, through a descriptor that
//! can only be a directory's, so virtiofsd cannot swap the target after a check.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};

/// virtiofsd changes a mode through a descriptor, or through that descriptor's number in /proc/self/fd.
pub const SUPERVISED_CALLS: [i64; 2] = [libc::SYS_fchmod, libc::SYS_fchmodat];

/// Starts the supervisor, and sends it this process's calls that match `rules`. The process must have only one thread.
pub fn supervise(rules: BTreeMap<i64, Vec<SeccompRule>>) -> Result<()> {
    let (ours, supervisors) = UnixStream::pair()?;
    // SAFETY: the process has one thread, so the child can do anything that the parent can.
    let child = unsafe { libc::fork() };
    ensure!(child >= 0, io::Error::last_os_error());
    if child == 0 {
        drop(ours);
        // SAFETY: nothing in the child uses stdin, which is the socket on which virtiofsd is to listen.
        unsafe { libc::close(libc::STDIN_FILENO) };
        std::process::exit(answer_calls(&supervisors).is_err().into());
    }
    let listener = install_filter(rules)?;
    let descriptors = [listener.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(&ours, &[IoSlice::new(b"!")], &mut control, SendFlags::empty())?;
    Ok(())
}

/// seccompiler knows neither this action nor the flag that returns the listener, so another action stands in for it.
fn install_filter(rules: BTreeMap<i64, Vec<SeccompRule>>) -> Result<OwnedFd> {
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Log, std::env::consts::ARCH.try_into()?)?;
    let mut program = BpfProgram::try_from(filter)?;
    for instruction in &mut program {
        if u32::from(instruction.code) == libc::BPF_RET | libc::BPF_K && instruction.k == libc::SECCOMP_RET_LOG {
            instruction.k = libc::SECCOMP_RET_USER_NOTIF;
        }
    }
    rustix::thread::set_no_new_privs(true)?;
    let header = libc::sock_fprog { len: program.len().try_into()?, filter: program.as_mut_ptr().cast() };
    // SAFETY: the header points to the whole program, whose instructions have the kernel's layout.
    let listener = unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER, &header)
    };
    ensure!(listener >= 0, io::Error::last_os_error());
    // SAFETY: the call has returned a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as i32) })
}

/// Runs until virtiofsd has exited.
fn answer_calls(socket: &UnixStream) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let listener = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut descriptors)) => descriptors.next(),
        _ => None,
    };
    let listener = listener.context("virtiofsd has not started")?;
    loop {
        let mut watched = [PollFd::new(&listener, PollFlags::IN)];
        poll(&mut watched, None)?;
        if !watched[0].revents().contains(PollFlags::IN) {
            return Ok(());
        }
        // SAFETY: the struct has only integers, and the kernel wants it zeroed.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel writes one such struct. The call fails if the caller has been killed meanwhile.
        if unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } < 0 {
            continue;
        }
        let errno = match change_mode_of_directory(&call) {
            Ok(()) => 0,
            Err(error) => error.raw_os_error().filter(|errno| *errno != libc::ENOTDIR).unwrap_or(libc::EPERM),
        };
        let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: -errno, flags: 0 };
        // SAFETY: the kernel reads one such struct.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) };
    }
}

fn change_mode_of_directory(call: &libc::seccomp_notif) -> io::Result<()> {
    let [first, second, third, ..] = call.data.args;
    let (descriptor, mode) = if i64::from(call.data.nr) == libc::SYS_fchmod {
        (first, second)
    } else {
        (read_number(call.pid, second)?, third)
    };
    let path = format!("/proc/{}/fd/{descriptor}", call.pid);
    let directory = rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    fs::set_permissions(format!("/proc/self/fd/{}", directory.as_raw_fd()), Permissions::from_mode(mode as u32))
}

/// Reads a decimal number from a C string in another process.
fn read_number(pid: u32, address: u64) -> io::Result<u64> {
    let mut bytes = [0; 12];
    let length = File::open(format!("/proc/{pid}/mem"))?.read_at(&mut bytes, address)?;
    let digits = bytes[..length].split(|byte| *byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(digits).parse().map_err(io::Error::other)
}
