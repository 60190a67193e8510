//! Starts sshd and the agent without waiting for systemd, which spends its first seconds loading.
//!
//! `agent head-start` starts the processes. `agent adopt` later hands each process to its systemd unit, and from then
//! on they are ordinary services.

use std::fs::{self, File};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use gpucloud_agent::RUN_DIR;

use crate::warn_if_failed;

/// The units that start early, each with the command that it has in the image.
const SERVICES: [(&str, &str); 2] =
    [("gpucloud-agent.service", "/run/gpucloud/agent serve"), ("ssh.service", "/usr/sbin/sshd -D")];
const ENABLED_UNITS: &str = "/etc/systemd/system/sysinit.target.wants";
/// The limit that systemd gives a service. Logins inherit it from sshd.
const OPEN_FILES: libc::rlimit = libc::rlimit { rlim_cur: 1024, rlim_max: 524_288 };

fn pid_file(unit: &str) -> PathBuf {
    Path::new(RUN_DIR).join(unit).with_extension("pid")
}

pub fn start() -> io::Result<()> {
    // SAFETY: the pointer is to a value that outlives the call.
    unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &OPEN_FILES) };
    fs::create_dir_all("/run/sshd")?;
    enable_memory_cgroups()?;
    for (unit, command) in SERVICES {
        // A masked unit is a link to /dev/null.
        if Path::new(ENABLED_UNITS).join(unit).is_file() {
            warn_if_failed(&format!("start {unit} early"), spawn(unit, command));
        }
    }
    Ok(())
}

/// Does what systemd is about to do, but while no other CPU is busy.
///
/// Enabling memory cgroups makes the kernel patch its allocator's code. QEMU's software emulation can go on running the
/// half-patched code on another CPU, which ends in "Oops: int3".
fn enable_memory_cgroups() -> io::Result<()> {
    let flags = libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
    let kind = c"cgroup2";
    let mount_point = c"/sys/fs/cgroup";
    let options = c"nsdelegate,memory_recursiveprot";
    // SAFETY: all four pointers are to C strings.
    if unsafe { libc::mount(kind.as_ptr(), mount_point.as_ptr(), kind.as_ptr(), flags, options.as_ptr().cast()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
    fs::create_dir("/sys/fs/cgroup/init.scope")
}

fn spawn(unit: &str, command: &str) -> io::Result<()> {
    let mut words = command.split(' ');
    let child = Command::new(words.next().unwrap_or_default())
        .args(words)
        .env_clear()
        .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::options().write(true).open("/dev/kmsg")?)
        .spawn()?;
    fs::write(pid_file(unit), child.id().to_string())
}

/// Runs as a unit's main process, and makes the process that started early the main process instead.
///
/// If there is no such process, or it cannot be used, this process executes `command`.
pub fn adopt(command: &[String]) -> io::Result<()> {
    let [program, arguments @ ..] = command else { return Err(io::Error::other("adopt needs a command")) };
    let own_cgroups = fs::read_to_string("/proc/self/cgroup")?;
    let cgroup = own_cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
    let unit = cgroup.rsplit('/').next().unwrap_or_default();
    if let Some(pid) = fs::read_to_string(pid_file(unit)).ok().and_then(|pid| pid.parse().ok()) {
        fs::remove_file(pid_file(unit))?;
        // The tenant may have given the unit other options.
        if SERVICES.contains(&(unit, &command.join(" "))) && move_into_unit(cgroup, pid).is_ok() {
            return Ok(());
        }
        // SAFETY: the call takes no pointers.
        while unsafe { libc::kill(pid, libc::SIGKILL) } == 0 {
            thread::sleep(Duration::from_millis(20));
        }
    }
    Err(Command::new(program).args(arguments).exec())
}

fn move_into_unit(cgroup: &str, pid: i32) -> io::Result<()> {
    fs::write(format!("/sys/fs/cgroup{cgroup}/cgroup.procs"), pid.to_string())?;
    fs::write(format!("/proc/{pid}/oom_score_adj"), lowest_oom_score(pid)?.to_string())?;
    let notify_socket = env::var("NOTIFY_SOCKET").map_err(io::Error::other)?;
    UnixDatagram::unbound()?.send_to(format!("MAINPID={pid}\nREADY=1").as_bytes(), notify_socket).map(drop)
}

/// Returns the unit's OOM score adjustment or the process's, whichever is lower. sshd lowers its own.
fn lowest_oom_score(pid: i32) -> io::Result<i32> {
    let read = |process: &str| -> io::Result<i32> {
        fs::read_to_string(format!("/proc/{process}/oom_score_adj"))?.trim().parse().map_err(io::Error::other)
    };
    Ok(read("self")?.min(read(&pid.to_string())?))
}
