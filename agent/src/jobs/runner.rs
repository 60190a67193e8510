//! `agent job`: runs a job's command in a systemd unit of its own, so that it depends on neither the agent nor the
//! host.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use gpucloud_agent::BootConfig;
use gpucloud_agent::job::{Job, WORKDIR, WORKDIR_OFFSET};

use super::output::Output;
use super::{EXIT_NOT_RUN, JOB_DIR, command, exit_file, job_file, launcher, log_message, memory, open_log, slurm};
use crate::tools::{replace_file, sync};
use crate::{environment, warn_if_failed};

const HANDOVER_DISK: &str = "/dev/vdb";
/// After the command has exited, its background processes may go on writing to the log for this long.
const LINGER: Duration = Duration::from_secs(2);
/// At a shutdown the agent stops right after the runner. This pause lets the agent hand over the end of the log.
const LOG_HANDOVER_PAUSE: Duration = Duration::from_secs(1);

static IS_TERMINATED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_termination(_: libc::c_int) {
    IS_TERMINATED.store(true, Ordering::SeqCst);
}

/// Runs the job and records its exit code.
///
/// After SIGTERM no exit code is recorded, because many commands save a checkpoint then and exit with 0.
pub fn run(boot: &BootConfig) -> io::Result<()> {
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::signal(libc::SIGTERM, note_termination as *const () as libc::sighandler_t) };
    let job = super::read().ok_or_else(|| io::Error::other("this VM has no job"))?;
    let log = open_log(&job)?;
    let outcome = unpack_workdir(&job).and_then(|()| unpack_inputs(&job)).and_then(|()| execute(&job, boot, &log));
    if IS_TERMINATED.load(Ordering::SeqCst) {
        thread::sleep(LOG_HANDOVER_PAUSE);
        return Ok(());
    }
    if outcome.as_ref().is_ok_and(|code| *code != 0) {
        warn_if_failed("look for a lack of memory", memory::record_if_out_of_memory());
    }
    let code = outcome.or_else(|error| log_message(&log, &error.to_string()).map(|()| EXIT_NOT_RUN));
    replace_file(exit_file(), code.unwrap_or(EXIT_NOT_RUN).to_string())
}

/// Unpacks the working directory on the first run only, so that a later run finds what an earlier run has left.
fn unpack_workdir(job: &Job) -> io::Result<()> {
    let marker = job_file(job, "unpacked");
    if marker.exists() {
        return Ok(());
    }
    prepare_files("make the working directory", command::as_user("mkdir").args(["-p", WORKDIR]))?;
    if job.has_workdir {
        prepare_files("unpack the working directory", &mut tar_from_handover_disk(WORKDIR_OFFSET)?)?;
    }
    sync();
    File::create(marker)?.sync_all()
}

/// Unpacks the inputs at every run, because an earlier job may have run again since.
fn unpack_inputs(job: &Job) -> io::Result<()> {
    if let Some(offset) = job.inputs_offset {
        prepare_files("unpack the inputs", &mut tar_from_handover_disk(offset)?)?;
    }
    Ok(())
}

fn tar_from_handover_disk(offset: u64) -> io::Result<Command> {
    let mut archive = File::open(HANDOVER_DISK)?;
    archive.seek(SeekFrom::Start(offset))?;
    let mut tar = command::as_user("tar");
    tar.args(["-xp", "--warning=no-timestamp", "-f", "-", "-C", WORKDIR]).stdin(archive);
    Ok(tar)
}

fn prepare_files(action: &str, command: &mut Command) -> io::Result<()> {
    let output = command.output()?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(format!("cannot {action}: {}", String::from_utf8_lossy(&output.stderr).trim())))
}

/// Returns what this node runs. With a launcher, every node but the first runs only an sshd, until the job ends.
fn prepare_command(job: &Job, boot: &BootConfig, secrets: &[String]) -> io::Result<Command> {
    let environment = command::environment(job, boot, secrets);
    fs::create_dir_all(JOB_DIR)?;
    if let Some(script) = &job.script {
        slurm::install(script)?;
    }
    if !job.launcher_key.is_empty() {
        let sshd = launcher::prepare_server(job, &environment)?;
        if job.rank > 0 {
            return Ok(sshd);
        }
        launcher::start_in_background(sshd)?;
        launcher::wait_for_nodes(job, || IS_TERMINATED.load(Ordering::SeqCst))?;
    }
    command::build(job, boot, &environment)
}

/// Runs the command, copies its output to the log, and returns its exit code.
fn execute(job: &Job, boot: &BootConfig, log: &File) -> io::Result<i32> {
    let variables = environment::read();
    let mut command = prepare_command(job, boot, &variables.all)?;
    let mut outputs =
        [Output::new(job, false, &variables.masked, log)?, Output::new(job, true, &variables.masked, log)?];
    if IS_TERMINATED.load(Ordering::SeqCst) {
        return Err(io::ErrorKind::Interrupted.into());
    }
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut stdout = child.stdout.take().expect("stdout is piped");
    let mut stderr = child.stderr.take().expect("stderr is piped");
    let mut watched =
        [stdout.as_raw_fd(), stderr.as_raw_fd()].map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let pipes = [&mut stdout as &mut dyn Read, &mut stderr];
    let mut buffer = [0; 16 << 10];
    let mut exited_at = None;
    while watched.iter().any(|pipe| pipe.fd >= 0) {
        watched.iter_mut().for_each(|pipe| pipe.revents = 0);
        // SAFETY: the pointer is to as many entries as are given.
        unsafe { libc::poll(watched.as_mut_ptr(), 2, 200) };
        for (index, pipe) in watched.iter_mut().enumerate().filter(|(_, pipe)| pipe.revents != 0) {
            match pipes[index].read(&mut buffer)? {
                0 => pipe.fd = -1,
                length => outputs[index].write(&buffer[..length], false),
            }
        }
        // After SIGTERM a shell is gone at once, while its children still save their work.
        let has_exited = child.try_wait()?.is_some() && !IS_TERMINATED.load(Ordering::SeqCst);
        if has_exited && exited_at.get_or_insert_with(Instant::now).elapsed() > LINGER {
            break;
        }
    }
    outputs.iter_mut().for_each(|output| output.write(&[], true));
    let status = child.wait()?;
    Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
}
