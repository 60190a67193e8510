//! The data directory's layout, and the lock that keeps it to one daemon.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gpucloud_common::{files, paths};
use gpucloud_controlplane::Home;

/// A killed daemon takes a moment to die, and a restart may follow at once.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub struct DataDir(PathBuf);

/// Held for as long as this lives.
pub struct Lock(#[allow(dead_code, reason = "closing it unlocks")] File);

impl DataDir {
    pub fn at(path: Option<PathBuf>) -> Result<Self> {
        Ok(Self(std::path::absolute(path.map_or_else(paths::data_dir, Ok)?)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn settings(&self) -> PathBuf {
        self.0.join("settings.toml")
    }

    pub fn service_environment(&self) -> PathBuf {
        self.0.join("service.env")
    }

    pub fn simulated_hosts(&self) -> PathBuf {
        self.0.join("simulated-hosts.csv")
    }

    pub fn admin_config(&self) -> PathBuf {
        self.0.join(paths::ADMIN_CONFIG)
    }

    pub fn home(&self) -> Home {
        Home { directory: self.0.join("controller"), admin_config: self.admin_config(), ca_file: self.0.join("ca.pem") }
    }

    pub fn membership(&self) -> PathBuf {
        self.0.join("membership")
    }

    pub fn host(&self) -> PathBuf {
        self.0.join("host")
    }

    fn lock_file(&self) -> PathBuf {
        self.0.join("lock")
    }

    fn unusable(&self) -> String {
        format!("cannot use the data directory {}", self.0.display())
    }

    pub fn has_been_used(&self) -> Result<bool> {
        self.lock_file().try_exists().with_context(|| self.unusable())
    }

    /// Takes the lock, or gives the process id of its holder, if that has written it yet.
    pub fn try_lock(&self) -> Result<Result<Lock, Option<i32>>> {
        files::create_private_dir(&self.0)?;
        let path = self.lock_file();
        let opened = File::options().create(true).append(true).open(&path);
        let mut file = opened.with_context(|| self.unusable())?;
        match file.try_lock() {
            Ok(()) => {
                file.set_len(0)?;
                writeln!(file, "{}", std::process::id())?;
                Ok(Ok(Lock(file)))
            }
            Err(TryLockError::WouldBlock) => Ok(Err(fs::read_to_string(path)?.trim().parse().ok())),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    pub async fn lock(&self) -> Result<Lock> {
        let give_up = Instant::now() + LOCK_PATIENCE;
        loop {
            match self.try_lock()? {
                Ok(lock) => return Ok(lock),
                Err(holder) if Instant::now() > give_up => bail!(
                    "the data directory {0} is in use by another gpucloudd{1}; stop it with \
                     `gpucloudd down --data-dir {0}`, or choose another --data-dir",
                    self.0.display(),
                    holder.map(|pid| format!(" (process {pid})")).unwrap_or_default()
                ),
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }
}
