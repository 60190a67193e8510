//! Runs the system's tools, and moves blocking work off the async runtime.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs `command` with `input` on its stdin, and returns its stdout. On failure, the error holds its stderr.
pub fn run_command(command: &mut Command, input: &str) -> Result<String> {
    let name = Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.with_context(|| format!("cannot run {name}"))?;
    // A tool that stops reading has failed, and says why below.
    child.stdin.take().context("stdin is piped")?.write_all(input.as_bytes()).ok();
    let output = child.wait_with_output()?;
    let stderr = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    // Our own helpers print a complete message, which needs no prefix.
    let is_ours = command.get_program() == crate::helpers::CURRENT_EXE && !stderr.is_empty();
    ensure!(output.status.success(), if is_ours { stderr } else { format!("{name} failed: {stderr}") });
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Does the same as [`run_command`], without blocking the runtime.
pub async fn run_command_async(mut command: Command, input: &str) -> Result<String> {
    let input = input.to_owned();
    blocking(move || run_command(&mut command, &input)).await
}

/// Runs `work` on a thread that may block.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
