//! Runs qemu-img on a tenant's disk: as a user with no rights, without a network, and with limits.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;
use gpucloud_api::images::{MAX_IMAGE_MIB, whole_mib};
use gpucloud_api::invalid;
use gpucloud_api::text::printable;
use gpucloud_api::units::{format_duration, format_mib};
use gpucloud_images::require_program;
use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::io::AsyncReadExt;

use crate::keeper::jail;

const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);
/// How `qemu-img check` ends when a file is sound but for wasted space.
const ONLY_LEAKS: i32 = 3;
const MAX_MESSAGE_BYTES: u64 = 4096;
const MEMORY_LIMIT_BYTES: u64 = 2 << 30;

pub struct Converter<'a> {
    /// The user can write to nothing in it but its output.
    pub directory: &'a Path,
    /// `None` where the daemon has no other to give.
    pub user: Option<u32>,
    pub free_bytes: u64,
}

impl Converter<'_> {
    /// Into a qcow2 file that stands alone.
    pub async fn flatten(&self, source: &str, format: &str) -> Result<PathBuf> {
        // A conversion reads zeros where a file has been cut short.
        if format == "qcow2" {
            self.run(&["check", "-q", "-U", "-f", format, source], "flat").await?;
        }
        // Without -U it would hold a lock, and a VM that started meanwhile would fail.
        self.run(&["convert", "-U", "-f", format, "-O", "qcow2", source, "flat"], "flat").await
    }

    pub async fn first_sector(&self) -> Result<Vec<u8>> {
        let arguments = ["dd", "-f", "qcow2", "-O", "raw", "bs=512", "count=1", "if=flat", "of=sector"];
        Ok(fs::read(self.run(&arguments, "sector").await?)?)
    }

    async fn run(&self, arguments: &[&str], output: &str) -> Result<PathBuf> {
        let (output, user) = (self.directory.join(output), self.user);
        File::create(&output)?.set_permissions(fs::Permissions::from_mode(0o644))?;
        chown(&output, user, user)?;
        let most_bytes = self.free_bytes.min(u64::from(MAX_IMAGE_MIB) << 20);
        let confine = move || -> io::Result<()> {
            for (resource, limit) in
                [(Resource::Fsize, most_bytes), (Resource::Data, MEMORY_LIMIT_BYTES), (Resource::Core, 0)]
            {
                setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
            }
            if let Some(user) = user {
                // SAFETY: only unsharing the descriptor table is unsafe, and these flags do not.
                unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWIPC) }?;
                jail::become_user(user)?;
            }
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        let mut command = tokio::process::Command::new(require_program("qemu-img", "qemu-utils")?);
        command.args(arguments).current_dir(self.directory).env_clear().stdin(Stdio::null()).kill_on_drop(true);
        // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(confine) };
        let late = |_| invalid!("the disk was not converted within {}", format_duration(TIME_LIMIT));
        let (mut child, mut said) = (command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?, Vec::new());
        let finish = async {
            // It has a line for each damaged cluster.
            let mut stderr = child.stderr.take().expect("it is piped");
            (&mut stderr).take(MAX_MESSAGE_BYTES).read_to_end(&mut said).await?;
            tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await?;
            child.wait().await
        };
        let status = tokio::time::timeout(TIME_LIMIT, finish).await.map_err(late)??;
        let said = printable(&String::from_utf8_lossy(&said));
        match () {
            () if matches!(status.code(), Some(0 | ONLY_LEAKS)) => {}
            () if status.signal() == Some(libc::SIGXFSZ) || said.contains("File too large") => Err(invalid!(
                "the disk holds more than {}, which is all that an image may take here",
                format_mib(whole_mib(most_bytes))
            ))?,
            () => Err(invalid!("the disk is damaged or cut short: {}", said.lines().next().unwrap_or_default()))?,
        }
        chown(&output, user.map(|_| 0), user.map(|_| 0))?;
        Ok(output)
    }
}
