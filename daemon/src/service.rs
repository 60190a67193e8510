//! Implements `--service`, which sets gpucloudd up as the package's systemd unit.
//!
//! `--service` is an ordinary start in the foreground, in the unit's data directory. That start saves the settings and
//! uses up any join token. Once the daemon is ready, it hands over to the unit. A mistake therefore shows in the
//! terminal, and no join token is stored.

use std::env;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use gpucloud_common::paths::SERVICE_DATA_DIR;
use gpucloud_common::{files, invalid};

use crate::data_dir::DataDir;
use crate::settings::{Role, Settings};

const UNIT: &str = "gpucloud.service";
const CONFIG: &str = "/etc/gpucloud/gpucloud.toml";

/// The unit, stopped for the time being. If it was running, dropping this value starts it again.
pub struct PausedService {
    was_active: bool,
}

/// Runs a systemctl command on the unit, and returns whether it succeeded.
fn systemctl(arguments: &[&str]) -> bool {
    let mut command = Command::new("systemctl");
    command.args(arguments).arg(UNIT).stdout(Stdio::null()).status().is_ok_and(|status| status.success())
}

impl PausedService {
    /// Stops the unit. Also returns the settings that the unit will have: the flags, over its config file.
    pub fn pause(flags: Settings) -> Result<(Self, Settings)> {
        ensure!(rustix::process::geteuid().is_root(), invalid!("--service needs root; use sudo"));
        ensure!(
            Path::new(CONFIG).exists() && systemctl(&["cat"]),
            invalid!("--service needs systemd, {UNIT} and {CONFIG}; install the package that `make deb` builds")
        );
        let file = Settings::read(Path::new(CONFIG))?;
        let from_flags = toml::Table::try_from(&flags)?;
        let from_file = toml::Table::try_from(&file)?;
        for (key, value) in &from_flags {
            if from_file.get(key).is_some_and(|in_file| in_file != value) {
                bail!(invalid!("{CONFIG} sets {key}, and would win at the service's next start; change it there"));
            }
        }
        let service = Self { was_active: systemctl(&["is-active"]) };
        ensure!(systemctl(&["stop"]), "cannot stop {UNIT}; `systemctl status {UNIT}` shows why");
        Ok((service, Settings { data_dir: Some(SERVICE_DATA_DIR.into()), ..flags.with_fallback(file) }))
    }

    /// Replaces this process with the systemctl that starts the unit, which frees the lock and the port. It returns
    /// only with a failure.
    pub fn hand_over_to_systemd(&self, role: Role, dir: &DataDir) -> Result<()> {
        files::write_private(&dir.service_environment(), format!("ROLE={}\n", role.command()))?;
        tracing::info!("systemd takes over, now and at each boot; `journalctl -u gpucloud` has the log");
        Err(Command::new("systemctl").args(["enable", "--now", "--quiet", UNIT]).exec()).context("cannot run systemctl")
    }
}

impl Drop for PausedService {
    fn drop(&mut self) {
        if self.was_active {
            systemctl(&["start", "--no-block"]);
        }
    }
}

/// Tells systemd that the daemon has started. This must happen as soon as this machine's own part works, because a boot
/// must not wait for other machines.
pub fn notify_started() {
    if let Some(path) = env::var_os("NOTIFY_SOCKET")
        && let Ok(socket) = UnixDatagram::unbound()
    {
        socket.send_to(b"READY=1", path).ok();
    }
}
