//! The host's own child processes. Each is this same program, started under another name.

use std::env;
use std::ffi::CStr;
use std::os::unix::process::CommandExt;
use std::process::Command;

pub(crate) const CARD_WORKER: &CStr = c"gpucloud-card";
pub(crate) const KEEPER: &CStr = c"gpucloud-keeper";
pub(crate) const SHARE: &CStr = c"gpucloud-share";

/// It still leads to this very program after an upgrade has replaced its file.
pub(crate) const CURRENT_EXE: &str = "/proc/self/exe";

pub(crate) fn command(name: &CStr) -> Command {
    let mut command = Command::new(CURRENT_EXE);
    command.arg0(name.to_string_lossy().as_ref());
    command
}

/// Must come first in `main`, before any thread is started. It returns only if this process is no helper.
pub fn run_if_helper() {
    let mut arguments = env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    let own = arguments.next().unwrap_or_default();
    let Some(name) = [CARD_WORKER, KEEPER, SHARE].into_iter().find(|name| name.to_bytes() == own.as_bytes()) else {
        return;
    };
    rustix::thread::set_name(name).ok();
    let mut next = || arguments.next().unwrap_or_default();
    let outcome = match name {
        _ if name == KEEPER => crate::keeper::main(),
        _ if name == SHARE => crate::share::main(&next(), &next()),
        _ => crate::gpu::worker::main(&next()),
    };
    if let Err(error) = &outcome {
        eprintln!("{error:#}");
    }
    std::process::exit(outcome.is_err().into());
}
