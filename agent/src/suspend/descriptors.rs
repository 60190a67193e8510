//! Makes another process let go of files that it never uses. The driver cannot be unloaded while any file of it is
//! open.
//!
//! Linux has no call for this, so the agent stops the process as a debugger would, and has it make the calls itself.
//! Each descriptor is replaced and not closed, so that its number is not given to another file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use crate::tools::check_syscall;

const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];
const PTRACE_GETSIGMASK: u32 = 0x420a;
const PTRACE_SETSIGMASK: u32 = 0x420b;

/// Replaces each of the descriptors with one that leads nowhere.
pub fn replace(pid: i32, descriptors: &[i32]) -> io::Result<()> {
    let process = Stopped::attach(pid)?;
    let flags = libc::O_CLOEXEC as u64;
    let harmless = process.call(libc::SYS_eventfd2, [0, flags, 0])?;
    for descriptor in descriptors {
        process.call(libc::SYS_dup3, [harmless, *descriptor as u64, flags])?;
    }
    process.call(libc::SYS_close, [harmless, 0, 0]).map(drop)
}

/// A process that this thread has stopped. It goes on as it was when this value is dropped.
struct Stopped {
    pid: i32,
    registers: libc::user_regs_struct,
    blocked_signals: u64,
    /// A signal that the process was about to get when it stopped, or 0.
    pending_signal: usize,
    syscall_address: u64,
}

/// # Safety
/// `data` must be what the request takes.
unsafe fn trace(request: u32, pid: i32, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: the caller vouches for the arguments.
    check_syscall(unsafe { libc::ptrace(request, pid, address, data) }).map(drop)
}

/// Waits until the process stops, and returns the signal that it was about to get, or 0.
fn wait_for_stop(pid: i32) -> io::Result<i32> {
    let mut status = 0;
    // SAFETY: the pointer is to a value that outlives the call.
    check_syscall(unsafe { libc::waitpid(pid, &mut status, libc::__WALL) })?;
    if !libc::WIFSTOPPED(status) {
        return Err(io::Error::from_raw_os_error(libc::ESRCH));
    }
    let is_for_signal = status >> 16 == 0;
    Ok(if is_for_signal { libc::WSTOPSIG(status) } else { 0 })
}

/// Finds a `syscall` instruction in the code that the kernel maps into every process.
fn find_syscall_instruction(pid: i32) -> io::Result<u64> {
    let maps = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps"))?).into_owned();
    let vdso = maps.lines().find(|line| line.ends_with("[vdso]")).and_then(|line| line.split('-').next());
    let start = vdso.and_then(|start| u64::from_str_radix(start, 16).ok()).ok_or(io::ErrorKind::NotFound)?;
    let mut code = vec![0; 8192];
    let length = File::open(format!("/proc/{pid}/mem"))?.read_at(&mut code, start)?;
    let offset =
        code[..length].windows(2).position(|bytes| bytes == SYSCALL_INSTRUCTION).ok_or(io::ErrorKind::NotFound)?;
    Ok(start + offset as u64)
}

impl Stopped {
    fn attach(pid: i32) -> io::Result<Self> {
        let syscall_address = find_syscall_instruction(pid)?;
        // SAFETY: zeros are valid registers, and each pointer is to a value of the request's type that outlives the
        // call.
        unsafe {
            trace(libc::PTRACE_SEIZE, pid, 0, 0)?;
            trace(libc::PTRACE_INTERRUPT, pid, 0, 0)?;
            let pending_signal = wait_for_stop(pid)? as usize;
            let mut registers: libc::user_regs_struct = std::mem::zeroed();
            let mut blocked_signals = 0;
            trace(libc::PTRACE_GETREGS, pid, 0, &raw mut registers as usize)?;
            trace(PTRACE_GETSIGMASK, pid, size_of::<u64>(), &raw mut blocked_signals as usize)?;
            let stopped = Self { pid, registers, blocked_signals, pending_signal, syscall_address };
            // Other signals wait until the end. Each single step raises SIGTRAP.
            let all_but_trap = !(1_u64 << (libc::SIGTRAP - 1));
            trace(PTRACE_SETSIGMASK, pid, size_of::<u64>(), &raw const all_but_trap as usize)?;
            Ok(stopped)
        }
    }

    /// Has the process make one system call, and returns the result.
    fn call(&self, number: i64, [rdi, rsi, rdx]: [u64; 3]) -> io::Result<u64> {
        // The process may have been stopped inside a call, which the kernel would restart unless `orig_rax` is -1.
        let mut registers = libc::user_regs_struct {
            rip: self.syscall_address,
            rax: number as u64,
            orig_rax: u64::MAX,
            rdi,
            rsi,
            rdx,
            ..self.registers
        };
        // SAFETY: each pointer is to registers that outlive the call.
        unsafe {
            trace(libc::PTRACE_SETREGS, self.pid, 0, &raw const registers as usize)?;
            while registers.rip == self.syscall_address {
                trace(libc::PTRACE_SINGLESTEP, self.pid, 0, 0)?;
                wait_for_stop(self.pid)?;
                trace(libc::PTRACE_GETREGS, self.pid, 0, &raw mut registers as usize)?;
            }
        }
        match registers.rax as i64 {
            error @ ..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            _ => Ok(registers.rax),
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // These calls fail only if the process has been killed.
        // SAFETY: each pointer is to a value of the request's type that outlives the call.
        unsafe {
            trace(libc::PTRACE_SETREGS, self.pid, 0, &raw const self.registers as usize).ok();
            trace(PTRACE_SETSIGMASK, self.pid, size_of::<u64>(), &raw const self.blocked_signals as usize).ok();
            trace(libc::PTRACE_DETACH, self.pid, 0, self.pending_signal).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_loses_a_file_and_goes_on_with_the_call_that_it_was_in() {
        let mut shell = Command::new("sh");
        shell.args(["-c", "exec 7</dev/null; echo opened; read word; echo got $word"]);
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "opened");

        replace(child.id() as i32, &[7]).unwrap();
        let link = fs::read_link(format!("/proc/{}/fd/7", child.id())).unwrap();
        assert_eq!(link.to_string_lossy(), "anon_inode:[eventfd]");
        writeln!(child.stdin.take().unwrap(), "this").unwrap();
        assert_eq!(lines.next().unwrap(), "got this");
        assert!(child.wait().unwrap().success());
    }
}
