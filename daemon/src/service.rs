//! The package's systemd unit, and `--service`.
//!
//! `--service` is an ordinary start in the unit's data directory, which remembers the settings and spends any join token.
//! Once that is ready, it gives way to the unit. So a mistake shows in the terminal, and no token is stored.

use std::env;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use gpucloud_common::paths::SERVICE_DATA_DIR;
use gpucloud_common::{files, invalid};

use crate::data_dir::DataDir;
use crate::settings::{Role, Settings};

const UNIT: &str = "gpucloud.service";
const CONFIG: &str = "/etc/gpucloud/gpucloud.toml";

/// It is stopped for now. If it ran, dropping this starts it again.
pub struct Service {
    was_active: bool,
}

fn systemctl(arguments: &[&str]) -> bool {
    let mut command = Command::new("systemctl");
    command.args(arguments).arg(UNIT).stdout(Stdio::null()).status().is_ok_and(|status| status.success())
}

impl Service {
    /// Also returns the settings that the unit will have.
    pub fn pause(flags: Settings) -> Result<(Self, Settings)> {
        ensure!(rustix::process::geteuid().is_root(), invalid!("--service needs root; use sudo"));
        ensure!(
            Path::new(CONFIG).exists() && systemctl(&["cat"]),
            invalid!("--service needs systemd, {UNIT} and {CONFIG}; install the package that `make deb` builds")
        );
        let file = Settings::read(Path::new(CONFIG))?;
        let (given, fixed) = (toml::Table::try_from(&flags)?, toml::Table::try_from(&file)?);
        if let Some((key, _)) = given.iter().find(|(key, value)| fixed.get(*key).is_some_and(|it| it != *value)) {
            Err(invalid!("{CONFIG} sets {key}, and would win at the service's next start; change it there"))?;
        }
        let service = Self { was_active: systemctl(&["is-active"]) };
        ensure!(systemctl(&["stop"]), "cannot stop {UNIT}");
        Ok((service, Settings { data_dir: Some(SERVICE_DATA_DIR.into()), ..flags.over(file) }))
    }

    /// Becomes systemctl, which frees the lock and the port. Returns only with a failure.
    pub fn take_over(&self, role: Role, dir: &DataDir) -> Result<()> {
        files::write_private(&dir.service_environment(), format!("ROLE={}\n", role.command()))?;
        tracing::info!("systemd takes over, now and at each boot; `journalctl -u gpucloud` has the log");
        Err(Command::new("systemctl").args(["enable", "--now", "--quiet", UNIT]).exec()).context("cannot run systemctl")
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.was_active {
            systemctl(&["start", "--no-block"]);
        }
    }
}

/// Once this machine's own part works. A boot must not wait for other machines.
pub fn notify_started() {
    if let Some((path, socket)) = env::var_os("NOTIFY_SOCKET").zip(UnixDatagram::unbound().ok()) {
        socket.send_to(b"READY=1", path).ok();
    }
}
