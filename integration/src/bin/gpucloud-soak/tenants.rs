//! The soak test's tenants, who use gcloudctl. One tenant has real VMs, and the others have simulated VMs, free and
//! rented.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpucloud_integration::{Machines, Run, eventually, program, run};
use serde_json::Value;

use crate::{REAL_HOSTS, report_check};

const MAX_VMS: usize = 12;
const SMALL: &str = "--vcpus 1 --memory 512M --disk 2G";
const UNREACHABLE: i32 = 7;

pub struct Tenant {
    pub name: &'static str,
    /// The tenant's own token, and the operator's token.
    tokens: [String; 2],
    home: PathBuf,
    /// VMs whose creation was acknowledged, and whose deletion was never asked for.
    kept: BTreeSet<String>,
    /// VMs whose deletion was acknowledged.
    deleted: BTreeSet<String>,
    pub paid_micros: i64,
    pub tally: BTreeMap<String, u32>,
}

impl Tenant {
    pub fn new(cloud: &Machines, name: &'static str) -> Self {
        cloud.ctl(&format!("tenant create {name}")).ok();
        cloud.ctl(&format!("quota set --tenant {name} --gpus 16")).ok();
        let tokens = [cloud.add_user(name, name, "admin"), cloud.context().token];
        let home = cloud.path(name);
        let mut tenant = Self {
            name,
            tokens,
            home,
            kept: BTreeSet::new(),
            deleted: BTreeSet::new(),
            paid_micros: 0,
            tally: BTreeMap::new(),
        };
        tenant.pay(0);
        tenant
    }

    fn call(&self, token: &str, arguments: &str) -> Run {
        let mut command = Command::new(program("gcloudctl"));
        command
            .env("GCLOUDCTL_TOKEN", token)
            .env("HOME", &self.home)
            .env_remove("XDG_CONFIG_HOME")
            .stdin(Stdio::null());
        let outcome = run(command.args(["--tenant", self.name]).args(arguments.split_whitespace()));
        assert!(outcome.code.is_some_and(|code| code != 101), "it crashed: {outcome:?}");
        outcome
    }

    fn ctl(&self, arguments: &str) -> Run {
        self.call(&self.tokens[0], arguments)
    }

    /// Lists the names of the tenant's objects of one kind, without the VMs of jobs. Returns `None` if the call fails.
    fn names(&self, noun: &str) -> Option<Vec<String>> {
        let outcome = self.ctl(&format!("{noun} list -o json"));
        if !outcome.succeeded() {
            return None;
        }
        let listed = outcome.json();
        let is_own = |object: &&Value| object["job"].as_str().is_none_or(str::is_empty);
        Some(
            listed
                .as_array()?
                .iter()
                .filter(is_own)
                .map(|object| object["name"].as_str().unwrap().to_owned())
                .collect(),
        )
    }

    /// Runs a command, counts its outcome, and returns whether it succeeded. Any refusal is fair, except that of a
    /// misspelt command.
    fn attempt(&mut self, arguments: &str) -> bool {
        let outcome = self.ctl(arguments);
        assert!(!outcome.stderr.contains("--help'"), "{outcome:?}");
        let key = match outcome.code {
            Some(0) => Vec::from_iter(arguments.split(' ').take(2)).join(" "),
            Some(UNREACHABLE) => "(no quorum)".to_owned(),
            _ => "(refused or failed)".to_owned(),
        };
        *self.tally.entry(key).or_default() += 1;
        outcome.succeeded()
    }

    fn pay(&mut self, number: u64) {
        let payment = format!("credit add 25 --key payment-{number}");
        eventually("a payment is acknowledged", || self.call(&self.tokens[1], &payment).succeeded());
        self.paid_micros += 25_000_000;
    }

    pub fn work_until(&mut self, end: Instant) {
        for number in (1..).take_while(|_| Instant::now() < end) {
            if self.name == "real" {
                self.use_a_real_vm(number)
            } else {
                self.take_a_step(number)
            }
            sleep(Duration::from_millis(fastrand::u64(..300)));
        }
    }

    fn take_a_step(&mut self, number: u64) {
        let Some(vms) = self.names("vm") else { return };
        let any = |choices: &[&str]| fastrand::choice(choices).unwrap().to_string();
        let kind =
            any(&["", "--queue", "--spot", "--spot --on-preempt requeue", "--pool night", "--pool night --spot"]);
        let flags = format!("--gpu a6000x{} {kind}", any(&["1", "1", "2", "4", "8"]));
        match (fastrand::u8(..20), fastrand::choice(&vms)) {
            (0, _) => self.pay(number),
            (1, _) => {
                for job in self.names("job").unwrap_or_default() {
                    self.attempt(&format!("job cancel {job} --no-wait"));
                    self.attempt(&format!("job delete {job} -y"));
                }
                self.attempt("job run --detach --gpu a6000 --count 2 --spot true");
            }
            (2..8, _) | (_, None) if vms.len() < MAX_VMS => {
                if self.attempt(&format!("vm create v{number} {flags} --no-wait")) {
                    self.kept.insert(format!("v{number}"));
                }
            }
            (8..16, Some(vm)) => {
                self.attempt(&format!("vm {} {vm} --no-wait", any(&["stop", "start", "start", "reboot", "preempt"])));
            }
            (_, vm) => {
                let vm = vm.unwrap();
                self.kept.remove(vm);
                if self.attempt(&format!("vm delete {vm} -y --no-wait")) {
                    self.deleted.insert(vm.clone());
                }
            }
        }
    }

    /// Boots a real VM, and checks that its volume survives a forced stop. The previous VM is deleted only afterwards,
    /// so that two hosts often share a network.
    fn use_a_real_vm(&mut self, number: u64) {
        let vm = format!("v{number}");
        let patience = "--timeout 90s";
        let spot = if number.is_multiple_of(3) { "--spot" } else { "" };
        let create = format!("vm create {vm} --gpu t4x2 {SMALL} {spot} --volume {vm}:/data --publish 22 {patience}");
        let has_written = self.attempt(&format!("volume create {vm} --size 64M"))
            && self.attempt(&create)
            && self.attempt(&format!("vm ssh {vm} -- echo {vm} >/data/file; sync"));
        if has_written
            && self.attempt(&format!("vm stop {vm} --force {patience}"))
            && self.attempt(&format!("vm start {vm} {patience}"))
        {
            let read = self.ctl(&format!("vm ssh {vm} -- cat /data/file"));
            assert!(
                read.stdout.trim() == vm || !(read.succeeded() || read.stderr.contains("No such file")),
                "{read:?}"
            );
        }
        for noun in ["vm", "volume"] {
            for old in self.names(noun).unwrap_or_default().iter().filter(|name| **name != vm) {
                self.attempt(&format!("{noun} delete {old} -y {patience}"));
            }
        }
    }

    /// Boots a VM on each real host, so that what a host keeps for good, such as an image, is there before the start.
    pub fn use_each_real_host(&self) {
        for host in REAL_HOSTS {
            self.ctl(&format!("volume create {host} --size 64M --host {host}")).ok();
            self.ctl(&format!("vm create {host} --gpu t4x2 {SMALL} --volume {host} --publish 22")).ok();
        }
    }

    pub fn delete_all(&self) {
        for noun in ["job", "vm", "volume"] {
            eventually(&format!("{} has no {noun}", self.name), || {
                let names = self.names(noun);
                for name in names.iter().flatten() {
                    if noun == "job" {
                        drop(self.ctl(&format!("job cancel {name}")));
                    }
                    drop(self.ctl(&format!("{noun} delete {name} -y")));
                }
                names.is_some_and(|names| names.is_empty())
            });
        }
    }

    /// Returns whether each acknowledged create and delete still holds.
    pub fn check_acknowledged_vms(&self) -> bool {
        let listed = self.ctl("vm list -o json").json();
        let staying = listed.as_array().unwrap().iter().filter(|vm| vm["state"] != "DELETING");
        let names: BTreeSet<_> = staying.map(|vm| vm["name"].as_str().unwrap().to_owned()).collect();
        let lost = &self.kept - &names;
        let back = &self.deleted & &names;
        let finding = format!("{} has lost the VMs {lost:?}, and deleted ones that are back are {back:?}", self.name);
        report_check(&finding, lost.is_empty() && back.is_empty())
    }
}
