//! A keeper's process, which outlives the daemon and which the next daemon can find again.
//!
//! A process is identified by the boot id, its pid and its start time. The child writes these down itself, between fork
//! and exec, while it still shares the daemon's lock on the data directory. However the daemon dies, the next daemon
//! therefore finds the process.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use gpucloud_common::files::if_present;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::data_dir::VmDir;
use crate::records::boot_id;

/// This file has the boot id on one line, and then the process's /proc/PID/stat.
const IDENTITY: &str = "keeper.identity";

pub struct Process {
    pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Clean,
    Crashed,
    /// The process was adopted, and only a process's parent learns how it ended.
    Unknown,
}

impl Process {
    pub fn spawn(dir: &VmDir, mut command: Command) -> Result<Self> {
        let mut identity = File::create(dir.file(IDENTITY))?;
        identity.write_all(boot_id().as_bytes())?;
        let write_identity = move || {
            // A session of its own keeps the terminal's Ctrl-C away from the child.
            rustix::process::setsid()?;
            let stat = rustix::fs::open(c"/proc/self/stat", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
            let mut buffer = [0; 2048];
            let length = rustix::io::read(&stat, &mut buffer)?;
            rustix::io::write(&identity, &buffer[..length])?;
            Ok(())
        };
        // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(write_identity) }.current_dir(dir.path()).spawn()?;
        Ok(Self::open(Pid::from_child(&child))?)
    }

    pub fn open(pid: Pid) -> io::Result<Self> {
        let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        Ok(Self { pid, pidfd: unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }? })
    }

    /// Whether a process has been spawned here since the last [`forget`](Self::forget).
    pub fn was_spawned(dir: &VmDir) -> bool {
        fs::read_to_string(dir.file(IDENTITY)).is_ok_and(|identity| identity.lines().count() > 1)
    }

    pub fn forget(dir: &VmDir) -> io::Result<()> {
        if_present(fs::remove_file(dir.file(IDENTITY))).map(drop)
    }

    /// Finds the process that was spawned in `dir`, if it still runs.
    pub fn adopt(dir: &VmDir) -> Result<Option<Self>> {
        let identity = if_present(fs::read_to_string(dir.file(IDENTITY)))?.unwrap_or_default();
        let Some((pid, start)) = identity.strip_prefix(&boot_id()).and_then(pid_and_start) else {
            return Ok(None);
        };
        let process = match Self::open(pid) {
            // The pid is free, or is now that of a thread.
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::SRCH | Errno::INVAL | Errno::NOENT)) => {
                return Ok(None);
            }
            opened => opened?,
        };
        // The identity is checked after opening, so that the descriptor is known to belong to this very process.
        let now = fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap_or_default();
        // A zombie counts as gone, because a container's init may never reap it.
        let is_zombie = now.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('Z'));
        let is_same_process = pid_and_start(&now) == Some((pid, start));
        Ok(if is_same_process && !is_zombie { Some(process) } else { None })
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw_nonzero().get()
    }

    pub fn signal(&self, signal: Signal) {
        // Sending fails only if the process has gone already.
        pidfd_send_signal(&self.pidfd, signal).ok();
    }

    /// Waits for the process to exit.
    pub async fn wait_for_exit(&self) -> Exit {
        self.pidfd.readable().await.expect("the runtime is running").retain_ready();
        match waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG) {
            Ok(Some(status)) if status.exit_status() == Some(0) => Exit::Clean,
            Ok(Some(_)) => Exit::Crashed,
            _ => Exit::Unknown,
        }
    }
}

/// Parses fields 1 and 22 of a stat file. Field 2 is the program's name in brackets, and may hold any character.
fn pid_and_start(stat: &str) -> Option<(Pid, u64)> {
    let pid = Pid::from_raw(stat.split(' ').next()?.parse().ok()?)?;
    Some((pid, stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data_dir::DataDir;

    #[tokio::test]
    async fn adopts_its_own_process_and_not_one_that_reuses_the_pid() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::open(root.path()).unwrap().vm_dir(&"".into());
        let mut sleep = Command::new("sleep");
        sleep.arg("60");
        let spawned = Process::spawn(&dir, sleep).unwrap();
        let adopted = Process::adopt(&dir).unwrap().unwrap();

        let identity = fs::read_to_string(dir.file(IDENTITY)).unwrap();
        let (_, start) = pid_and_start(identity.lines().nth(1).unwrap()).unwrap();
        for forged in [identity.replace(&format!(" {start} "), " 1 "), format!("other-boot-{identity}")] {
            fs::write(dir.file(IDENTITY), forged).unwrap();
            assert!(Process::adopt(&dir).unwrap().is_none());
        }
        fs::write(dir.file(IDENTITY), identity).unwrap();
        adopted.signal(Signal::KILL);
        adopted.pidfd.readable().await.unwrap().retain_ready();
        assert!(Process::adopt(&dir).unwrap().is_none(), "it is dead, though not yet reaped");
        assert_eq!(spawned.wait_for_exit().await, Exit::Crashed);
    }
}
