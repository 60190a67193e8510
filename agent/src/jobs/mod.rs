//! Runs a job in the guest: starts its runner, hands its log to the host, and stops it on a spot notice.

mod command;
mod launcher;
mod memory;
mod output;
mod plain_guest;
mod runner;
mod slurm;
mod stop;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

use gpucloud_agent::job::{self, Job, LogChunk, LogRequest, MAX_PIECE_BYTES, log_line};
use gpucloud_agent::{AGENT_FILE, BootConfig, RUN_DIR};
pub use plain_guest::{is_plain, power_off_if_plain};
pub use runner::run;
pub use stop::stop;

use crate::tools::{await_boot, run_tool};
use crate::{notice, warn_if_failed};

const UNIT: &str = "gpucloud-job.service";
/// The files that a job's command needs besides its working directory, such as its host file.
const JOB_DIR: &str = "/run/gpucloud/job";
const POLL: Duration = Duration::from_millis(100);
/// The guest keeps this much of the log that the host has already pulled, in case the host loses its end in a power
/// cut.
const KEEP_BYTES: u64 = 256 << 20;
/// The exit code for a failure before the command could start. Docker uses the same code.
const EXIT_NOT_RUN: i32 = 125;

/// Whether a spot notice has stopped the command, or has kept it from starting.
static IS_PREEMPTED: AtomicBool = AtomicBool::new(false);

/// Returns the VM's job, if it has one.
pub fn read() -> Option<Job> {
    serde_json::from_slice(&fs::read(Path::new(RUN_DIR).join(job::FILE)).ok()?).ok()
}

/// The path contains the job's id, because this disk may become an image on which other jobs run.
fn job_file(job: &Job, name: &str) -> PathBuf {
    Path::new("/var/lib/gpucloud").join(&job.id).join(name)
}

fn exit_file() -> PathBuf {
    Path::new(RUN_DIR).join("job.exit")
}

fn open_log(job: &Job) -> io::Result<File> {
    fs::create_dir_all(job_file(job, ""))?;
    File::options().read(true).append(true).create(true).open(job_file(job, "log"))
}

/// Adds a message from gpucloud to the job's stderr.
fn log_message(mut log: &File, text: &str) -> io::Result<()> {
    log.write_all(log_line(true, format!("gpucloud: {text}\n").as_bytes()).as_bytes())
}

/// Starts the job, and returns once its command has ended.
///
/// If `setup_error` is not empty, the job fails with that message instead of running.
pub fn supervise(boot: &BootConfig, job: &Job, setup_error: &str) {
    if let Err(error) = start_and_wait(boot, job, setup_error) {
        warn_if_failed("write the job's log", open_log(job).and_then(|log| log_message(&log, &error.to_string())));
        warn_if_failed("end the job", fs::write(exit_file(), EXIT_NOT_RUN.to_string()));
    }
    IS_PREEMPTED.store(notice::is_given() && !exit_file().exists(), Ordering::SeqCst);
}

fn start_and_wait(boot: &BootConfig, job: &Job, setup_error: &str) -> io::Result<()> {
    // The file keeps a restarted agent from starting the job a second time.
    let is_first_attempt = File::create_new(Path::new(RUN_DIR).join("job.begun")).is_ok();
    if is_first_attempt && !notice::is_given() {
        start_runner(boot, job, setup_error)?;
    }
    let mut is_stopping = false;
    while is_running() {
        if notice::is_given() && !is_stopping {
            is_stopping = true;
            run_tool("systemctl", &["stop", "--no-block", UNIT])?;
        }
        thread::sleep(POLL);
    }
    if exit_file().exists() || notice::is_given() || await_boot() == "stopping" {
        Ok(())
    } else {
        Err(io::Error::other("the job's runner was stopped or killed"))
    }
}

fn is_running() -> bool {
    Path::new("/run/systemd/transient").join(UNIT).exists()
}

fn start_runner(boot: &BootConfig, job: &Job, setup_error: &str) -> io::Result<()> {
    let mut log = open_log(job)?;
    // After a power cut, the guest's log may be shorter than the host's copy, and its last line may be torn.
    log.set_len(log.metadata()?.len().max(job.log_length))?;
    log.write_all(b"\n")?;
    if job.run > 1 {
        log_message(&log, &format!("run {} of the job {} begins", job.run, job.name))?;
    }
    if !setup_error.is_empty() {
        return Err(io::Error::other(setup_error));
    }
    if let Some(name) = crate::environment::read().missing_secrets.first() {
        return Err(io::Error::other(format!("the secret {name} is gone; set it with `gcloudctl secret set {name}`")));
    }
    let agent = format!("{RUN_DIR}/{AGENT_FILE}");
    let stop_command = format!("ExecStop={agent} job-stop");
    let mount_dependencies = Vec::from_iter(job.mounts.iter().map(|path| format!("RequiresMountsFor={path:?}")));
    let mut properties = vec![
        stop_command.as_str(),
        // At a shutdown, the job must stop before the agent and Docker do.
        "After=gpucloud-agent.service docker.service",
        // The host enforces the deadline.
        "TimeoutStopSec=infinity",
        "OOMPolicy=continue",
        "LimitMEMLOCK=infinity",
        "LimitNOFILE=524288",
        "TasksMax=infinity",
    ];
    if is_plain(boot) {
        // Without systemd's default dependencies the unit starts at once, but needs its own order for the shutdown.
        properties.extend([
            "DefaultDependencies=no",
            "Conflicts=shutdown.target",
            "Before=shutdown.target",
            "StandardOutput=kmsg",
        ]);
        // The job gets the CPU ahead of the rest of the boot.
        properties.push("StartupCPUWeight=1000");
        // At a shutdown, the job must stop before its shares and volumes are unmounted.
        properties.extend(mount_dependencies.iter().map(String::as_str));
    }
    let mut arguments = vec!["--collect", "--unit", UNIT];
    arguments.extend(properties.into_iter().flat_map(|property| ["--property", property]).chain([&agent, "job"]));
    run_tool("systemd-run", &arguments)
}

/// Answers each of the host's pulls, as soon as there is new output or an exit code.
pub fn serve_log(job: &Job, mut pull: LogRequest, pulls: &Receiver<LogRequest>, send: impl Fn(&LogChunk)) {
    loop {
        // These two are read before the log, so that no output can follow the piece that carries the exit code.
        let exit_code = fs::read_to_string(exit_file()).ok().and_then(|code| code.parse().ok());
        let is_preempted = IS_PREEMPTED.load(Ordering::SeqCst);
        let mut bytes = vec![0; MAX_PIECE_BYTES];
        let length =
            File::open(job_file(job, "log")).and_then(|log| log.read_at(&mut bytes, pull.log_from)).unwrap_or(0);
        if length == 0 && exit_code.is_none() {
            if is_preempted {
                return warn_if_failed("power off", run_tool("systemctl", &["poweroff"]));
            }
            pull = pulls.recv_timeout(POLL).unwrap_or(pull);
            continue;
        }
        // A power cut can leave zeros in the log. Each becomes a newline, so that the offsets stay the same.
        let text = bytes[..length].iter().map(|byte| if byte.is_ascii_graphic() { char::from(*byte) } else { '\n' });
        let exit_code = if length == 0 { exit_code } else { None };
        let out_of_memory_peak_mib = exit_code.and_then(|_| memory::recorded_peak_mib());
        send(&LogChunk { log_from: pull.log_from, text: text.collect(), exit_code, out_of_memory_peak_mib });
        free_pulled_log(job, pull.log_from);
        let Ok(next) = pulls.recv() else { return };
        pull = next;
    }
}

/// Frees the disk space of the log that the host has pulled, except for the last [`KEEP_BYTES`]. Offsets do not change.
fn free_pulled_log(job: &Job, pulled_bytes: u64) {
    let excess = pulled_bytes.saturating_sub(KEEP_BYTES);
    if excess > 0
        && let Ok(log) = open_log(job)
    {
        let hole = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the descriptor is open for the whole call, which touches no memory.
        unsafe { libc::fallocate(log.as_raw_fd(), hole, 0, excess as i64) };
    }
}
