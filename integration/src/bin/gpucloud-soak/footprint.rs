//! Counts from outside what the daemons have on their machines, such as processes, files and mounts, to find leaks.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::Duration;

use gpucloud_integration::Machines;

use crate::{DAEMONS, REAL_HOSTS, report_check};

/// Each of three controllers opens two connections to each other controller when it first needs them, and each
/// connection has two ends.
const PEER_SOCKETS: usize = 3 * 2 * 2 * 2;

/// How many there are of each thing, by its kind.
pub struct Footprint(BTreeMap<&'static str, BTreeMap<String, usize>>);

/// Returns a process's resident memory, without the pages of its program.
pub fn memory_mib(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<f64>().ok());
    kib.unwrap() / 1024.0
}

/// Returns the names of the living processes below `pid`.
fn processes(pid: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    let below = |child: &str| {
        let stat = fs::read_to_string(format!("/proc/{child}/stat")).unwrap_or_default();
        // The soak test itself would have to reap orphaned processes that have ended, but a daemon's own zombies are a
        // leak.
        let is_gone = stat.is_empty() || (pid == "self" && stat.contains(") Z "));
        let mut names = Vec::new();
        if !is_gone {
            names.extend(stat.split(['(', ')']).nth(1).map(String::from));
        }
        names.extend(processes(child));
        names
    };
    children.split_whitespace().flat_map(below).collect()
}

/// Sockets are counted together, since a host may link through any controller.
fn descriptors(cloud: &Machines, daemon: &str) -> Vec<String> {
    let all = fs::read_dir(format!("/proc/{}/fd", cloud.pid(daemon))).unwrap().flatten();
    let owner = if Machines::CONTROLLERS.contains(&daemon) { "controllers" } else { daemon };
    let kind = |target: String| format!("{owner}: {}", target.split(":[").next().unwrap());
    all.filter_map(|link| fs::read_link(link.path()).ok()).map(|target| kind(target.display().to_string())).collect()
}

impl Footprint {
    fn now(cloud: &Machines) -> Self {
        let on_hosts = |script: &str| {
            let on = |host: &str| cloud.sh(&format!("host={host} pid={}; {script}", cloud.pid(host)));
            REAL_HOSTS
                .into_iter()
                .flat_map(|host| Vec::from_iter(on(host).lines().map(|line| format!("{host}: {line}"))))
                .collect()
        };
        let kinds: [(_, Vec<String>); 6] = [
            ("processes", processes("self")),
            ("descriptors", DAEMONS.into_iter().flat_map(|daemon| descriptors(cloud, daemon)).collect()),
            ("files", cloud.sh(&format!("find {}", DAEMONS.join(" "))).lines().map(String::from).collect()),
            ("interfaces", on_hosts("ip -n $host -br link | cut -d' ' -f1")),
            ("firewall tables", on_hosts("ip netns exec $host nft list tables")),
            ("mounts", on_hosts("cut -d' ' -f5 /proc/$pid/mountinfo | grep -v ^/run/netns")),
        ];
        let counted = |things: Vec<String>| {
            let mut counts = BTreeMap::new();
            for thing in things {
                *counts.entry(thing).or_default() += 1;
            }
            counts
        };
        Self(kinds.into_iter().map(|(kind, things)| (kind, counted(things))).collect())
    }

    /// Takes the least count of each thing over a minute, in which passing work ends and dead connections time out.
    pub fn at_rest(cloud: &Machines) -> Self {
        let mut least = Self::now(cloud);
        for _ in 0..20 {
            sleep(Duration::from_secs(3));
            for (kind, now) in Self::now(cloud).0 {
                let counts = least.0.get_mut(kind).unwrap();
                for (thing, count) in counts {
                    *count = now.get(thing).map_or(0, |now| *now.min(count));
                }
            }
        }
        least
    }

    /// Prints what `later` has in excess of this footprint, and returns whether nothing has leaked.
    pub fn check_for_leaks(&self, later: &Self) -> bool {
        let mut holds = true;
        for (kind, after) in &later.0 {
            let before = &self.0[kind];
            let allowed = |thing: &String| {
                before.get(thing).unwrap_or(&0) + if thing == "controllers: socket" { PEER_SOCKETS } else { 0 }
            };
            let leaked = Vec::from_iter(after.iter().filter(|(thing, count)| **count > allowed(thing)));
            let [before, after] = [before, after].map(|counts| counts.values().sum::<usize>());
            holds &= report_check(
                &format!("{kind}: {before} before and {after} after, leaked {leaked:?}"),
                leaked.is_empty(),
            );
        }
        holds
    }
}
