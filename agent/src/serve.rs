//! The agent's life beside systemd: get the guest ready, then follow the host's settings.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, Once, mpsc};
use std::thread;
use std::time::Duration;

use gpucloud_agent::job::Pull;
use gpucloud_agent::metadata::Metadata;
use gpucloud_agent::{Boot, Settings, Status};
use serde::Serialize;

use crate::activity::Activity;
use crate::channel::Channel;
use crate::telemetry::Telemetry;
use crate::tools::{SYSTEMD_SOCKET, await_boot, brief, run_tool};
use crate::{
    gpus, jobs, keys, kubernetes, lan, network, notice, scrub, share_cache, storage, user_data, warn_if_failed,
};

const DOCKER_SOCKET: &str = "/run/docker.sock";
const EARLY_DOCKER: &str = "/etc/systemd/system/sysinit.target.wants/docker.socket";
/// udev may still be loading the driver, so it has a few before its owner hears of it.
const QUIET_DRIVER_ATTEMPTS: u32 = 3;
const DRIVER_PAUSE: Duration = Duration::from_secs(3);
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
        self.send(&self.status);
    }

    fn send(&self, message: &impl Serialize) {
        if let (Some(mut host), Ok(line)) = (self.host.as_ref(), serde_json::to_string(message)) {
            // The first newline ends any half line that an earlier agent left.
            host.write_all(format!("\n{line}\n").as_bytes()).ok();
        }
    }
}

pub fn run(boot: Boot) -> io::Result<()> {
    let shares = boot.shares.clone();
    if let Some(limit) = shares.iter().map(|share| share.max_open_files).filter(|limit| *limit > 0).min() {
        thread::spawn(move || warn_if_failed("bound the cache of the shares", share_cache::keep_below(limit)));
    }
    let grows_root = !boot.imported && !boot.is_scrub_vm;
    let mounting = thread::spawn(move || {
        if grows_root {
            warn_if_failed("grow the root file system", run_tool("resize2fs", &["/dev/vda"]));
        }
        storage::mount_shares(&shares)
    });
    let metadata = Arc::new(Metadata::new(boot.clone()));
    let serving = network::configure(&boot).map(|listener| metadata.clone().spawn(listener));
    warn_if_failed("set up the network and the metadata service", serving);

    let channel = Channel::open(boot.vsock)?;
    let reporter = Arc::new(Mutex::new(Reporter::default()));
    let (pulls, pulled) = mpsc::channel();
    thread::spawn({
        let (boot, reporter) = (boot.clone(), reporter.clone());
        move || {
            if boot.is_scrub_vm {
                return run_scrub(&boot, &reporter);
            }
            let share_error = mounting.join().expect("the thread does not panic");
            await_logins(&boot);
            await_driver(&boot, &reporter);
            reporter.lock().unwrap().report(|status| (status.ready, status.share_error) = (true, share_error));
            thread::scope(|scope| {
                scope.spawn(|| warn_if_failed("watch the GPUs", report_readings(&reporter)));
                work(&boot, &reporter, pulled);
            });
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
    let mut attached = Vec::new();
    loop {
        let host = channel.next()?;
        let mut greeting = reporter.lock().unwrap();
        greeting.host = Some(host.try_clone()?);
        greeting.report(|_| ());
        drop(greeting);
        let lines = BufReader::new(host).split(b'\n').map_while(Result::ok);
        for line in lines {
            // First, since anything would pass for settings.
            if let Ok(pull) = serde_json::from_slice::<Pull>(&line) {
                pulls.send(pull).ok();
                continue;
            }
            let Ok(settings) = serde_json::from_slice::<Settings>(&line) else { continue };
            if settings.flush {
                storage::flush(&attached);
                reporter
                    .lock()
                    .unwrap()
                    .report(|status| (status.revision, status.is_flushed) = (settings.revision, true));
                continue;
            }
            warn_if_failed("install the SSH keys", install_keys(&boot, &settings.ssh_keys));
            if let Some(notice) = settings.notice {
                metadata.give_notice(notice);
                notice::announce(notice, boot.spot);
            }
            settings.warnings.iter().filter(|new| !told.contains(*new)).for_each(|new| notice::tell_terminals(new));
            told = settings.warnings;
            attached.clone_from(&settings.volumes);
            volumes.send(settings.volumes).ok();
            let mut reporter = reporter.lock().unwrap();
            reporter.wants_pulse = settings.wants_pulse;
            reporter.report(|status| status.revision = settings.revision);
        }
        thread::sleep(HOST_AWAY_PAUSE);
    }
}

fn install_keys(boot: &Boot, keys: &[String]) -> io::Result<()> {
    if !boot.imported {
        return keys::install(keys);
    }
    // cloud-init makes the user, and puts the keys of the boot there, before sshd starts.
    await_logins(boot);
    keys::install_in_imported(keys, keys::login_user().ok_or(io::ErrorKind::NotFound)?)
}

/// Only once: an owner who stops sshd later must still get a notice.
fn await_logins(boot: &Boot) {
    static WAITED: Once = Once::new();
    WAITED.call_once(|| {
        while !takes_logins(boot) {
            thread::sleep(POLL);
        }
    });
}

fn takes_logins(boot: &Boot) -> bool {
    let exists = |path: &str| Path::new(path).exists();
    let is_prepared = match boot.imported {
        true => keys::login_user().is_some(),
        false => exists(SYSTEMD_SOCKET) && (!exists(EARLY_DOCKER) || exists(DOCKER_SOCKET)),
    };
    is_prepared && ssh_listens()
}

/// It goes on trying, so that a VM becomes ready once its owner has mended the driver.
fn await_driver(boot: &Boot, reporter: &Mutex<Reporter>) {
    for attempt in 1.. {
        let Err(error) = gpus::bring_up(&boot.gpus) else { break };
        if attempt >= QUIET_DRIVER_ATTEMPTS {
            let error = brief(&error.to_string());
            reporter.lock().unwrap().report(|status| status.driver_error = error);
        }
        thread::sleep(DRIVER_PAUSE * attempt.min(10));
    }
    reporter.lock().unwrap().status.driver_error.clear();
}

/// A scrub VM does nothing else, and does not wait for the rest of its boot.
fn run_scrub(boot: &Boot, reporter: &Mutex<Reporter>) {
    let report_ready = || reporter.lock().unwrap().report(|status| status.ready = true);
    let result = scrub::run(&boot.gpus, report_ready);
    reporter.lock().unwrap().report(|status| status.scrub = Some(result));
}

/// What the VM has been given to do, once it is ready.
fn work(boot: &Boot, reporter: &Mutex<Reporter>, pulls: mpsc::Receiver<Pull>) {
    let job = jobs::read();
    if user_data::is_given() || job.is_some() {
        await_boot();
    }
    if user_data::is_given() {
        let error = user_data::apply();
        reporter.lock().unwrap().report(|status| status.user_data_error = error);
    }
    if let Some(membership) = kubernetes::read() {
        let complain = |error| reporter.lock().unwrap().report(|status| status.cluster_error = error);
        return kubernetes::run(boot, &membership, &complain);
    }
    let Some((job, first)) = job.and_then(|job| Some((job, pulls.recv().ok()?))) else { return };
    let Status { share_error, user_data_error, volumes, .. } = reporter.lock().unwrap().status.clone();
    let mut errors = volumes.into_iter().map(|volume| volume.error).chain([share_error, user_data_error]);
    let obstacle = errors.find(|error| !error.is_empty()).unwrap_or_default();
    thread::scope(|scope| {
        scope.spawn(|| jobs::see_through(&job, &obstacle));
        jobs::serve_log(&job, first, &pulls, |piece| reporter.lock().unwrap().send(piece));
    });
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
