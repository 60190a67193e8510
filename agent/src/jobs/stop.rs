//! `agent job-stop`: lets a command save its work at SIGTERM although its output goes into a pipe.
//!
//! systemd sends SIGTERM to all of a job's processes at once. In `python train.py | tee log`, tee would die first, and
//! the script's next print would kill it in the middle of its checkpoint. systemd therefore runs this program first.
//! This program signals all processes except such readers, which end by themselves when their input does.
//!
//! A container ends with its first process, which is often a shell that SIGTERM kills at once. That process is paused
//! until the others have saved their work.

use std::path::{Path, PathBuf};
use std::{env, fs, io, process, thread};

use super::{POLL, UNIT};
use crate::tools::list_directory;

/// The systemd slice that holds a job's container, and nothing else.
pub const CONTAINER_SLICE: &str = "job.slice";

struct Process {
    pid: libc::pid_t,
    parent: libc::pid_t,
    handles_sigterm: bool,
    /// The pipe that is the process's stdin.
    input: Option<PathBuf>,
    /// The pipes that are the process's stdout and stderr.
    outputs: Vec<PathBuf>,
}

impl Process {
    fn read(pid: libc::pid_t) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let parent = field("PPid:")?.parse().ok()?;
        let handles_sigterm = u64::from_str_radix(field("SigCgt:")?, 16).ok()? & (1 << (libc::SIGTERM - 1)) != 0;
        let pipe = |descriptor: u8| {
            let target = fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()?;
            if target.to_str()?.starts_with("pipe:") { Some(target) } else { None }
        };
        Some(Self {
            pid,
            parent,
            handles_sigterm,
            input: pipe(0),
            outputs: [1, 2].into_iter().filter_map(pipe).collect(),
        })
    }
}

fn pids_in(cgroup: &Path) -> Vec<libc::pid_t> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid != process::id() as libc::pid_t).collect()
}

/// Lists the processes in the job's unit, except this process.
fn unit_pids() -> Vec<libc::pid_t> {
    pids_in(&Path::new("/sys/fs/cgroup/system.slice").join(UNIT))
}

fn container_pids() -> Vec<libc::pid_t> {
    list_directory(Path::new("/sys/fs/cgroup").join(CONTAINER_SLICE)).iter().flat_map(|scope| pids_in(scope)).collect()
}

fn signal(pid: libc::pid_t, signal: libc::c_int) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::kill(pid, signal) };
}

/// Lists the processes that SIGTERM would kill, and that read, directly or not, from a process that handles SIGTERM.
fn readers_to_spare(processes: &[Process]) -> Vec<libc::pid_t> {
    let mut spared = Vec::new();
    let mut writers: Vec<_> = processes.iter().filter(|process| process.handles_sigterm).collect();
    while let Some(writer) = writers.pop() {
        for reader in processes.iter().filter(|process| !process.handles_sigterm) {
            if reader.input.as_ref().is_some_and(|pipe| writer.outputs.contains(pipe)) && !spared.contains(&reader.pid)
            {
                spared.push(reader.pid);
                writers.push(reader);
            }
        }
    }
    spared
}

pub fn stop() -> io::Result<()> {
    // systemd sets MAINPID only while the runner lives. Without the variable, the command has ended by itself.
    let Some(runner) = env::var("MAINPID").ok().and_then(|pid| pid.parse::<libc::pid_t>().ok()) else { return Ok(()) };
    let in_container = container_pids();
    let list_pids = if in_container.is_empty() { unit_pids } else { container_pids };
    let mut processes: Vec<_> =
        list_pids().into_iter().filter(|pid| *pid != runner).filter_map(Process::read).collect();
    // Docker's init is left out, because it would pass a signal on to the whole container.
    let init =
        processes.iter().find(|process| in_container.contains(&process.pid) && !in_container.contains(&process.parent));
    let init = init.map(|process| process.pid);
    processes.retain(|process| Some(process.pid) != init);

    let spared = readers_to_spare(&processes);
    let is_awaited = |process: &&Process| process.handles_sigterm || spared.contains(&process.pid);
    let awaited: Vec<_> = processes.iter().filter(is_awaited).map(|process| process.pid).collect();
    let children_of_init = processes.iter().filter(|process| Some(process.parent) == init).map(|process| process.pid);
    let paused: Vec<_> = children_of_init.filter(|pid| !awaited.contains(pid)).collect();
    if awaited.is_empty() || (spared.is_empty() && paused.is_empty()) {
        return Ok(());
    }

    // The runner is signalled first, so that it does not record the command's exit code as the job's result.
    signal(runner, libc::SIGTERM);
    paused.iter().for_each(|pid| signal(*pid, libc::SIGSTOP));
    let others =
        processes.iter().map(|process| process.pid).filter(|pid| !spared.contains(pid) && !paused.contains(pid));
    others.for_each(|pid| signal(pid, libc::SIGTERM));
    while list_pids().iter().any(|pid| awaited.contains(pid)) {
        thread::sleep(POLL);
    }
    for pid in paused {
        signal(pid, libc::SIGTERM);
        signal(pid, libc::SIGCONT);
    }
    // Once this returns, systemd signals all that is left.
    Ok(())
}
