//! Sets right what has gone stale while the VM was suspended. The guest's processes are still frozen at this point.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use gpucloud_agent::Resume;

use crate::tools::check_syscall;
use crate::{lan, network, warn_if_failed};

/// This request makes the kernel's generator take in its pool at once.
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

pub fn catch_up(resume: &Resume) {
    warn_if_failed("set the clock", set_clock(resume.unix_ms));
    warn_if_failed("reseed the random generator", reseed(&resume.seed));
    // The gateway of another host has another hardware address.
    warn_if_failed("forget the neighbours", network::ip("neighbour flush all"));
    // The lease may have run out, and udhcpc's timer has stood still.
    if let Some(pid) = fs::read_to_string(lan::pid_file()).ok().and_then(|pid| pid.trim().parse().ok()) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::kill(pid, libc::SIGUSR1) };
    }
}

fn set_clock(unix_ms: i64) -> io::Result<()> {
    let time = libc::timespec { tv_sec: unix_ms / 1000, tv_nsec: unix_ms % 1000 * 1_000_000 };
    // SAFETY: the pointer is to a value that outlives the call.
    check_syscall(unsafe { libc::clock_settime(libc::CLOCK_REALTIME, &time) }).map(drop)
}

fn reseed(seed: &[u8]) -> io::Result<()> {
    let mut random = File::options().write(true).open("/dev/urandom")?;
    random.write_all(seed)?;
    // SAFETY: the descriptor is open, and the request takes no argument.
    check_syscall(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) }).map(drop)
}
