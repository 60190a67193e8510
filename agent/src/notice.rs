//! Delivers a spot notice to the guest's terminals and hooks. Other warnings from the host go to the terminals too.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use gpucloud_agent::{Notice, RUN_DIR};

use crate::tools::{list_directory, sync};
use crate::{hooks, warn_if_failed};

const HOOK_DIR: &str = "/etc/gpucloud/preempt.d";

fn marker() -> PathBuf {
    Path::new(RUN_DIR).join("preempted")
}

pub fn is_given() -> bool {
    marker().exists()
}

/// Warns every terminal and starts the preemption hooks. This happens once per boot, even if the agent is restarted.
pub fn announce(notice: Notice, spot: bool) {
    if File::create_new(marker()).is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists) {
        return;
    }
    let kind = if spot { "spot VM" } else { "VM" };
    let disk = if notice.deletes { "Its disk will be deleted" } else { "Its disk is kept" };
    write_to_terminals(&format!(
        "this {kind} is being preempted and will be off by {}. {disk}. Save your work now",
        notice.time()
    ));
    // The hooks run side by side, so that one slow hook cannot use up the others' time.
    for hook in hooks::list(HOOK_DIR) {
        thread::spawn(move || warn_if_failed(&format!("run {}", hook.display()), run_hook(&hook, notice)));
    }
    thread::spawn(sync);
}

pub fn write_to_terminals(text: &str) {
    let message = format!("\r\n\x07gpucloud: {text}.\r\n");
    for terminal in
        list_directory("/dev/pts").into_iter().filter(|path| !path.ends_with("ptmx")).chain(["/dev/ttyS0".into()])
    {
        // A terminal that nobody reads must not hold up the rest.
        let opened = OpenOptions::new().write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(terminal);
        warn_if_failed("write to a terminal", opened.and_then(|mut terminal| terminal.write_all(message.as_bytes())));
    }
}

fn run_hook(hook: &Path, notice: Notice) -> io::Result<()> {
    let status = Command::new(hook)
        .env("GPUCLOUD_PREEMPT_ACTION", notice.action())
        .env("GPUCLOUD_PREEMPT_TIME", notice.time())
        .stdin(Stdio::null())
        .status()?;
    // After a sync, what the hook has saved survives the kill, even if the shutdown does not finish.
    sync();
    if status.success() { Ok(()) } else { Err(io::Error::other(status.to_string())) }
}
