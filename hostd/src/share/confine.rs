//! Confines a virtiofsd, which does whatever its guest asks, so that it cannot harm the host.
//!
//! virtiofsd runs as the share's user, in a user namespace that maps this user to the guest's own. It is therefore
//! never root to an NFS server, it cannot create device nodes, and it can open only what that user could.
//!
//! The namespace and the seccomp filter are set up here because virtiofsd cannot do the job itself: Debian 12's version
//! has no id mapping, and no version refuses setuid files.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use gpucloud_agent::USER_ID;
use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::setgid;

/// virtiofsd holds a descriptor for each file that its guest has looked up.
const MAX_OPEN_FILES: u64 = 1 << 20;

/// How many files a virtiofsd can count on holding. It gets more only if the daemon may raise its own limit.
pub fn max_open_files() -> u64 {
    process::getrlimit(Resource::Nofile).maximum.map_or(MAX_OPEN_FILES, |limit| limit.min(MAX_OPEN_FILES))
}

/// The system calls that set a file's mode, each with the position of its mode argument.
const CALLS_WITH_A_MODE: [(i64, u8); 9] = [
    (libc::SYS_chmod, 1),
    (libc::SYS_fchmod, 1),
    (libc::SYS_fchmodat, 2),
    (libc::SYS_fchmodat2, 2),
    (libc::SYS_creat, 1),
    (libc::SYS_open, 2),
    (libc::SYS_openat, 3),
    (libc::SYS_mknod, 1),
    (libc::SYS_mknodat, 2),
];
/// These system calls succeed and do nothing, so that every user of the guest acts as the share's only user.
const CHANGES_OF_OWNER: [i64; 7] = [
    libc::SYS_setresuid,
    libc::SYS_setresgid,
    libc::SYS_setgroups,
    libc::SYS_chown,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_lchown,
];

/// Runs `act` with this effective user and group, and then becomes root again. The process must have only one thread.
pub fn run_as_user<T>(uid: u32, gid: u32, act: impl FnOnce() -> Result<T>) -> Result<T> {
    ensure!(uid != 0 && gid != 0, "the host will not act as root on a share; choose another user and group");
    thread::set_thread_groups(&[])?;
    keep_parent_death_signal(|| {
        thread::set_thread_res_gid(Gid::ROOT, Gid::from_raw(gid), Gid::ROOT)?;
        Ok(thread::set_thread_res_uid(Uid::ROOT, Uid::from_raw(uid), Uid::ROOT)?)
    })?;
    let outcome = act();
    keep_parent_death_signal(|| {
        Ok(thread::set_thread_uid(Uid::ROOT).and_then(|()| thread::set_thread_gid(Gid::ROOT))?)
    })?;
    outcome
}

/// Runs `change`, and then makes sure that this process dies with its parent. A change of user clears that setting.
pub fn keep_parent_death_signal(change: impl FnOnce() -> Result<()>) -> Result<()> {
    let parent = process::getppid();
    change()?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(process::getppid() == parent, "the share helper's parent has exited");
    Ok(())
}

/// Confines this process permanently, along with the program that it runs next.
pub fn become_guest_user(uid: u32, gid: u32) -> Result<()> {
    let set_limit = |files| process::setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });
    set_limit(Some(MAX_OPEN_FILES)).or_else(|_| set_limit(process::getrlimit(Resource::Nofile).maximum))?;
    keep_parent_death_signal(|| enter_namespace(uid, gid))?;
    filter_system_calls()
}

fn enter_namespace(uid: u32, gid: u32) -> Result<()> {
    // Root's capabilities are kept for now, since many systems let nobody else create a user namespace.
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(gid))?;
    thread::set_thread_uid(Uid::from_raw(uid))?;
    enable_capabilities()?;
    // SAFETY: only unsharing the descriptor table is unsafe, and this flag does not.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWUSER) }.context("cannot make a user namespace")?;
    process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{USER_ID} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{USER_ID} {gid} 1"))?;
    // virtiofsd inherits the capabilities of the new namespace, and builds its own sandbox with them.
    for capability in enable_capabilities()?.iter_names() {
        thread::configure_capability_in_ambient_set(capability.1, true)?;
    }
    Ok(())
}

fn enable_capabilities() -> Result<CapabilitySet> {
    let all = thread::capabilities(None)?.permitted;
    thread::set_capabilities(None, CapabilitySets { effective: all, permitted: all, inheritable: all })?;
    Ok(all)
}

/// Installs the seccomp filters, which above all refuse setuid and setgid files. Such a file would let anyone who can
/// reach it on a host run a tenant's program as the share's user.
fn filter_system_calls() -> Result<()> {
    let has_bit = |position, bit: u32| {
        let is_set =
            SeccompCondition::new(position, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(bit.into()), bit.into());
        SeccompRule::new(vec![is_set?])
    };
    let mut special_modes = BTreeMap::new();
    let mut supervised = BTreeMap::new();
    for (call, position) in CALLS_WITH_A_MODE {
        let mut rules = vec![has_bit(position, libc::S_ISUID)?];
        let is_setgid = has_bit(position, libc::S_ISGID)?;
        if setgid::SUPERVISED_CALLS.contains(&call) {
            supervised.insert(call, vec![is_setgid]);
        } else {
            rules.push(is_setgid);
        }
        special_modes.insert(call, rules);
    }
    setgid::supervise(supervised).context("cannot start the helper for setgid directories")?;
    let always = |calls: &[i64]| calls.iter().map(|call| (*call, Vec::new())).collect();
    // openat2 is turned off because a filter cannot see its mode. virtiofsd manages without that call.
    for (rules, errno) in
        [(special_modes, libc::EPERM), (always(&[libc::SYS_openat2]), libc::ENOSYS), (always(&CHANGES_OF_OWNER), 0)]
    {
        let action = SeccompAction::Errno(errno as u32);
        let architecture = std::env::consts::ARCH.try_into()?;
        let program: BpfProgram = SeccompFilter::new(rules, SeccompAction::Allow, action, architecture)?.try_into()?;
        seccompiler::apply_filter(&program)?;
    }
    Ok(())
}
