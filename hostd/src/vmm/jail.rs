//! Runs a VMM as a user of its own, who sees only the VMM's sandbox, the system's programs and the VM's own devices.
//!
//! The jail is a mount namespace and not Landlock. A namespace works the same for both VMMs and on any kernel, and the
//! data directory can stay closed to the VMMs' users.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{self, MountFlags, UnmountFlags};
use rustix::process::{self, Gid, Pid, PidfdFlags, Resource, Rlimit, Signal, Uid};
use rustix::thread::{UnshareFlags, set_no_new_privs, unshare_unsafe};
use tokio::sync::watch;

use super::sandbox::{self, Sandbox};
use super::{Accel, VmConfig, resets};
use crate::bounded_log;
use crate::data_dir::VMM_LOG;
use crate::net::Nic;

/// VMMs' user ids start above the ranges that systemd and the usual subordinate ids take.
pub const FIRST_USER: u32 = 0x7000_0000;
pub const USERS: u32 = 1 << 24;
/// The parts of the host's file system that a VMM can read.
const SYSTEM: [&str; 9] =
    ["usr", "bin", "lib", "lib64", "nix", "sys", "etc/ld.so.cache", "etc/alternatives", "etc/resolv.conf"];

/// Checks that this machine lets the daemon make a jail. The check leaves nothing behind.
pub fn probe() -> io::Result<()> {
    let attempt = || {
        sandbox::unshare_mounts()?;
        // Any directory will do, since nothing else sees this thread's mounts.
        let place = Path::new("/sys");
        sandbox::mount_tmpfs(place)?;
        make_node(Path::new("/dev/null"), &place.join("null"), FIRST_USER + USERS - 1)?;
        fs::File::open(place.join("null")).map(drop)
    };
    thread::spawn(attempt).join().expect("the attempt does not panic")
}

fn make_node(like: &Path, path: &Path, user: u32) -> io::Result<()> {
    rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, like.metadata()?.rdev())?;
    chown(path, Some(user), Some(user))
}

/// Adds the system's programs and the VM's device nodes to the sandbox at `root`.
fn populate_root(root: &Path, config: &VmConfig, user: u32) -> Result<()> {
    let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    // A VMM that was built from source has its firmware beside it.
    let firmware = config.program.ancestors().nth(2).map(|prefix| prefix.join("share/qemu"));
    for path in SYSTEM.iter().map(|name| Path::new("/").join(name)).chain([config.program.clone()]).chain(firmware) {
        match fs::read_link(&path) {
            Ok(target) if path.parent() == Some(Path::new("/")) => symlink(target, inside(&path))?,
            _ if path.exists() && !inside(&path).exists() => sandbox::bind(&path, &inside(&path), false)?,
            _ => {}
        }
    }
    let mut nodes = Vec::from(["/dev/null", "/dev/urandom"].map(PathBuf::from));
    if config.accel == Accel::Kvm {
        nodes.push("/dev/kvm".into());
    }
    if matches!(config.nic, Nic::Taps { .. }) {
        nodes.push("/dev/net/tun".into());
    }
    if config.layout.has_real_cards() {
        nodes.push("/dev/vfio/vfio".into());
    }
    for node in nodes.into_iter().chain(config.layout.vfio_groups()) {
        fs::create_dir_all(inside(node.parent().unwrap_or(&node)))?;
        make_node(&node, &inside(&node), user).with_context(|| format!("cannot give the VMM {}", node.display()))?;
    }
    fs::create_dir(root.join("proc"))?;
    // The VMM must not be able to replace the paths that the keeper looks up in the sandbox.
    chown(root, Some(0), Some(0))?;
    Ok(fs::set_permissions(root, Permissions::from_mode(0o755))?)
}

/// Makes the working directory, which is the sandbox's root, the root of the process. Runs between fork and exec.
fn enter(user: u32, locked_bytes: Option<u64>) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and these flags do not.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS) }?;
    // Some containers refuse a new /proc. The VMMs can do without.
    mount::mount(c"proc", c"proc", c"proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None).ok();
    process::pivot_root(c".", c".")?;
    mount::unmount(c".", UnmountFlags::DETACH)?;
    process::chdir(sandbox::HOME)?;
    if locked_bytes.is_some() {
        process::setrlimit(Resource::Memlock, Rlimit { current: locked_bytes, maximum: locked_bytes })?;
    }
    become_user(user)
}

/// Drops root for good. It is safe to call between fork and exec.
pub fn become_user(user: u32) -> io::Result<()> {
    let uid = Uid::from_raw(user);
    let gid = Gid::from_raw(user);
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    Ok(set_no_new_privs(true)?)
}

/// Returns a command that starts the VMM as `user` inside its sandbox, or unconfined if there is no such user.
fn jailed_command(config: &VmConfig, sandbox: &Sandbox, user: Option<u32>) -> Result<Command> {
    let mut command = Command::new(&config.program);
    if let Some((root, user)) = sandbox.root.as_ref().zip(user) {
        populate_root(root, config, user)?;
        command.current_dir(root);
    }
    // VFIO pins all of the guest's memory.
    let locked_bytes = if config.layout.has_real_cards() { Some(config.memory_limit_mib() << 20) } else { None };
    let filter = if config.may_reset_cards { None } else { Some(resets::filter_that_skips_resets()?) };
    let prepare = move || {
        if let Some(user) = user {
            enter(user, locked_bytes)?;
        }
        if let Some(filter) = &filter {
            seccompiler::apply_filter(filter).map_err(|_| io::Error::last_os_error())?;
        }
        // This comes last, since a change of user clears the signal.
        Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}

/// Spawns the VMM. It consumes `command`, which closes the keeper's copies of the write end of the VMM's output.
fn spawn_child(mut command: Command, has_pid_namespace: bool) -> io::Result<(OwnedFd, std::process::Child)> {
    if has_pid_namespace {
        // SAFETY: only unsharing the descriptor table is unsafe, and this flag does not.
        unsafe { unshare_unsafe(UnshareFlags::NEWPID) }?;
    }
    let child = command.spawn()?;
    Ok((process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?, child))
}

/// A VMM that the keeper has started. It dies with the keeper.
pub struct Child {
    pub pid: Pid,
    pidfd: OwnedFd,
    status: watch::Receiver<Option<ExitStatus>>,
}

impl Child {
    pub fn spawn(config: &VmConfig, sandbox: &Sandbox, arguments: Vec<String>) -> Result<Self> {
        let (mut output, sink) = io::pipe()?;
        let user = sandbox.root.as_ref().and(config.user);
        let mut command = jailed_command(config, sandbox, user)?;
        command.args(arguments).env_clear().stdin(Stdio::null()).stdout(sink.try_clone()?).stderr(sink);

        let (started, has_started) = mpsc::channel();
        let (ended, status) = watch::channel(None);
        let mut log = bounded_log::Writer::open(VMM_LOG)?;
        // The VMM gets a thread to itself, because a thread that has unshared its PID namespace can start no threads.
        thread::spawn(move || {
            let (pidfd, mut child) = match spawn_child(command, user.is_some()) {
                Ok(spawned) => spawned,
                Err(error) => return drop(started.send(Err(error))),
            };
            started.send(Ok((Pid::from_child(&child), pidfd))).ok();
            let mut buffer = [0; 4096];
            while let Ok(read @ 1..) = output.read(&mut buffer) {
                log.write(&buffer[..read]);
            }
            ended.send_replace(child.wait().ok());
        });
        let (pid, pidfd) = has_started.recv()?.with_context(|| format!("cannot start {}", config.program.display()))?;
        Ok(Self { pid, pidfd, status })
    }

    pub fn kill(&self) {
        // Sending fails only if the process has gone already.
        process::pidfd_send_signal(&self.pidfd, Signal::KILL).ok();
    }

    pub async fn wait_for_exit(&self) -> Result<()> {
        let status = self.status.clone().wait_for(Option::is_some).await?.unwrap_or_default();
        ensure!(status.success(), "the VMM ended with {status}");
        Ok(())
    }
}
