//! The agent's life beside systemd: get the guest ready, then follow the host's settings.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use gpucloud_agent::{Boot, RUN_DIR, Settings, Status};

use crate::activity::Activity;
use crate::channel::Channel;
use crate::metadata::Metadata;
use crate::telemetry::Telemetry;
use crate::{lan, network, notice, storage, warn_if_failed};

/// Once this exists, a first command may be `sudo systemctl`.
const SYSTEMD_SOCKET: &str = "/run/systemd/private";
const POLL: Duration = Duration::from_millis(50);
const HOST_AWAY_PAUSE: Duration = Duration::from_millis(250);
const READING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Reporter {
    host: Option<File>,
    status: Status,
    wants_pulse: bool,
}

impl Reporter {
    /// What a host misses, it gets with the answer to its settings.
    fn report(&mut self, change: impl FnOnce(&mut Status)) {
        change(&mut self.status);
        if let (Some(host), Ok(line)) = (&mut self.host, serde_json::to_string(&self.status)) {
            // The first newline ends any half line that an earlier agent left.
            host.write_all(format!("\n{line}\n").as_bytes()).ok();
        }
    }
}

pub fn run(boot: Boot) -> io::Result<()> {
    let shares = boot.shares.clone();
    let mounting = thread::spawn(move || {
        warn_if_failed("grow the root file system", storage::run_tool("resize2fs", &["/dev/vda"]));
        storage::mount_shares(&shares)
    });
    let metadata = Arc::new(Metadata::new(boot.clone()));
    let serving = network::configure(&boot).map(|listener| metadata.clone().spawn(listener));
    warn_if_failed("set up the network and the metadata service", serving);

    let channel = Channel::open(boot.vsock)?;
    let reporter = Arc::new(Mutex::new(Reporter::default()));
    thread::spawn({
        let reporter = reporter.clone();
        move || {
            let share_error = mounting.join().expect("the thread does not panic");
            while !(Path::new(SYSTEMD_SOCKET).exists() && ssh_listens()) {
                thread::sleep(POLL);
            }
            reporter.lock().unwrap().report(|status| (status.ready, status.share_error) = (true, share_error));
            warn_if_failed("watch the GPUs", report_readings(&reporter));
        }
    });

    if boot.lan {
        let (boot, reporter) = (boot.clone(), reporter.clone());
        let changed = move |address| reporter.lock().unwrap().report(|status| status.lan_address = Some(address));
        thread::spawn(move || warn_if_failed("join the LAN", lan::join(&boot, changed)));
    }

    let (volumes, wishes) = mpsc::channel();
    thread::spawn({
        let reporter = reporter.clone();
        move || {
            storage::tend_volumes(&wishes, |outcomes| {
                reporter.lock().unwrap().report(|status| status.volumes = outcomes)
            })
        }
    });

    let mut told = Vec::new();
    loop {
        let host = channel.next()?;
        let mut greeting = reporter.lock().unwrap();
        greeting.host = Some(host.try_clone()?);
        greeting.report(|_| ());
        drop(greeting);
        let lines = BufReader::new(host).split(b'\n').map_while(Result::ok);
        for settings in lines.filter_map(|line| serde_json::from_slice::<Settings>(&line).ok()) {
            warn_if_failed("install the SSH keys", install_keys(&settings.ssh_keys));
            if let Some(notice) = settings.notice {
                metadata.give_notice(notice);
                notice::announce(notice, boot.spot);
            }
            settings.warnings.iter().filter(|new| !told.contains(*new)).for_each(|new| notice::tell_terminals(new));
            told = settings.warnings;
            volumes.send(settings.volumes).ok();
            let mut reporter = reporter.lock().unwrap();
            reporter.wants_pulse = settings.wants_pulse;
            reporter.report(|status| status.revision = settings.revision);
        }
        thread::sleep(HOST_AWAY_PAUSE);
    }
}

fn report_readings(reporter: &Mutex<Reporter>) -> io::Result<()> {
    thread::sleep(READING_INTERVAL);
    let (mut telemetry, mut activity) = (Telemetry::open()?, Activity::default());
    loop {
        let wants_pulse = reporter.lock().unwrap().wants_pulse;
        let (gpus, pulse) = (telemetry.as_mut().map(Telemetry::read), wants_pulse.then(|| activity.pulse()).flatten());
        reporter.lock().unwrap().report(|status| (status.gpus, status.pulse) = (gpus.unwrap_or_default(), pulse));
        thread::sleep(READING_INTERVAL);
    }
}

/// Reads the socket table, because a trial connection would make sshd start a session process.
fn ssh_listens() -> bool {
    const LISTEN: &str = "0A";
    let is_ssh = |row: &str| {
        let mut columns = row.split_whitespace().skip(1).step_by(2);
        columns.next().is_some_and(|local| local.ends_with(":0016")) && columns.next() == Some(LISTEN)
    };
    ["/proc/net/tcp", "/proc/net/tcp6"].iter().any(|path| fs::read_to_string(path).is_ok_and(|t| t.lines().any(is_ssh)))
}

/// These keys have a file of their own, so the tenant's ~/.ssh/authorized_keys stays the tenant's.
fn install_keys(keys: &[String]) -> io::Result<()> {
    let staged = Path::new(RUN_DIR).join("authorized_keys.new");
    fs::write(&staged, keys.join("\n") + "\n")?;
    fs::rename(&staged, staged.with_extension(""))
}
