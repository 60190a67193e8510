//! The selftest's temporary cloud: a real `gpucloudd up`, which the test can kill the moment that it logs a step.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context as _, Result, bail};
use gpucloud_client::{Client, Config, Context};
use gpucloud_common::files;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use crate::data_dir::DataDir;
use crate::settings::Settings;

pub struct Cloud {
    pub directory: PathBuf,
    /// The running daemon, and the lines of its log with the times at which they came.
    daemon: Option<(Child, mpsc::UnboundedReceiver<(Instant, String)>)>,
}

impl Cloud {
    pub fn prepare(directory: &Path, settings: &Settings) -> Result<Self> {
        files::write_private(&directory.join("config.toml"), toml::to_string(settings)?)?;
        Ok(Self { directory: directory.to_owned(), daemon: None })
    }

    fn data_dir(&self) -> PathBuf {
        self.directory.join("data")
    }

    pub fn spawn(&mut self) -> Result<()> {
        self.spawn_with(&[])
    }

    /// Restarts the daemon with a further flag, which it then remembers. Its VMs keep running.
    pub async fn restart_with(&mut self, flag: &str) -> Result<()> {
        self.kill("").await?;
        self.spawn_with(&[flag])?;
        self.await_message("ready").await
    }

    fn spawn_with(&mut self, flags: &[&str]) -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["up", "--log", "info", "--log-format", "text", "--data-dir", "data"]).args(flags);
        command.current_dir(&self.directory).env_remove("GPUCLOUD_JOIN_TOKEN");
        // A restart uses the settings that the data directory remembers, including the port.
        if !self.data_dir().exists() {
            command.args(["--config", "config.toml"]);
        }
        // A process group of its own keeps Ctrl-C away from the daemon, so that the cards can be given back in order.
        let mut child = command.process_group(0).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(child.stderr.take().context("stderr is piped")?).lines();
        let mut log = File::options().create(true).append(true).open(self.directory.join("daemon.log"))?;
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                writeln!(log, "{line}").ok();
                sender.send((Instant::now(), line)).ok();
            }
        });
        self.daemon = Some((child, receiver));
        Ok(())
    }

    /// Waits for a message that begins with `word`. A quarantine, a failed VM or the daemon's end is a failure.
    pub async fn await_message(&mut self, word: &str) -> Result<()> {
        let (_, lines) = self.daemon.as_mut().context("the daemon is not running")?;
        let mut last = String::new();
        while let Some((_, line)) = lines.recv().await {
            match first_word(&line) {
                found if found == word => return Ok(()),
                "quarantined:" | "failed:" if word != "ready" => bail!("{line}"),
                _ => last = line,
            }
        }
        bail!("the daemon exited: {last}")
    }

    /// Returns the first word of each log message that has not been read yet, and when the message came.
    pub fn take_messages(&mut self) -> Vec<(String, Instant)> {
        let mut messages = Vec::new();
        while let Some((time, line)) = self.daemon.as_mut().and_then(|(_, lines)| lines.try_recv().ok()) {
            messages.push((first_word(&line).to_owned(), time));
        }
        messages
    }

    /// Kills the daemon with SIGKILL. Returns whether it had already logged a message that begins with `next`.
    pub async fn kill(&mut self, next: &str) -> Result<bool> {
        let (mut child, mut lines) = self.daemon.take().context("the daemon is not running")?;
        child.kill().await?;
        let mut has_logged_next = false;
        while let Some((_, line)) = lines.recv().await {
            has_logged_next |= first_word(&line) == next;
        }
        Ok(has_logged_next)
    }

    pub fn client(&self, tenant: &str) -> Result<Client> {
        let context = Config::load_context(&DataDir::at(Some(self.data_dir()))?.admin_config())?;
        Ok(Client::new(&Context { tenant: Some(tenant.to_owned()), ..context })?)
    }

    pub async fn down(&mut self) -> Result<()> {
        crate::down::stop(&DataDir::at(Some(self.data_dir()))?).await.map(drop)
    }
}

/// Returns the first word of a log line's message, which follows the time and the level.
fn first_word(line: &str) -> &str {
    line.split_whitespace().nth(2).unwrap_or_default()
}
