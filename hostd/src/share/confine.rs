//! Makes a virtiofsd, which does all that its guest asks, harmless to the host.
//!
//! It runs as the share's user, in a user namespace where that user is the guest's own. So it is never root to an NFS
//! server, it can make no device node, and it can open only what that user could.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use gpucloud_agent::USER_ID;
use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// virtiofsd holds one for each file that its guest has looked up.
const MAX_OPEN_FILES: u64 = 1 << 20;
/// How many files a virtiofsd can count on holding. It gets more only if the daemon may raise its own limit.
pub fn max_open_files() -> u64 {
    process::getrlimit(Resource::Nofile).maximum.map_or(MAX_OPEN_FILES, |limit| limit.min(MAX_OPEN_FILES))
}

/// Each with the position of its mode.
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
/// These succeed and do nothing, so that every user of the guest acts as the one that there is.
const CHANGES_OF_OWNER: [i64; 7] = [
    libc::SYS_setresuid,
    libc::SYS_setresgid,
    libc::SYS_setgroups,
    libc::SYS_chown,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_lchown,
];

/// The process must have one thread, and is root again afterwards.
pub fn run_as_user<T>(uid: u32, gid: u32, act: impl FnOnce() -> Result<T>) -> Result<T> {
    ensure!(uid != 0 && gid != 0, "it will not act as root");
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

/// A change of user makes the kernel forget that.
pub fn keep_parent_death_signal(change: impl FnOnce() -> Result<()>) -> Result<()> {
    let parent = process::getppid();
    change()?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(process::getppid() == parent, "its parent has gone");
    Ok(())
}

/// For good, and for the program that it runs next.
pub fn become_guest_user(uid: u32, gid: u32) -> Result<()> {
    let most = |files| process::setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });
    most(Some(MAX_OPEN_FILES)).or_else(|_| most(process::getrlimit(Resource::Nofile).maximum))?;
    keep_parent_death_signal(|| enter_namespace(uid, gid))?;
    filter_system_calls()
}

fn enter_namespace(uid: u32, gid: u32) -> Result<()> {
    // With root's capabilities, since many systems let nobody else make a user namespace.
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
    // Those of the new namespace, with which virtiofsd builds its own sandbox.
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

/// A setuid or setgid file would let anyone who can reach it on a host run a tenant's program as the share's user.
fn filter_system_calls() -> Result<()> {
    let has_bit = |position, bit: u32| {
        let is_set =
            SeccompCondition::new(position, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(bit.into()), bit.into());
        SeccompRule::new(vec![is_set?])
    };
    let mut special_modes = BTreeMap::new();
    for (call, position) in CALLS_WITH_A_MODE {
        special_modes.insert(call, vec![has_bit(position, libc::S_ISUID)?, has_bit(position, libc::S_ISGID)?]);
    }
    let always = |calls: &[i64]| calls.iter().map(|call| (*call, Vec::new())).collect();
    // A filter cannot see openat2's mode. virtiofsd does without it.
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
