//! What the daemons have on their machines, seen from outside.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::Duration;

use gpucloud_integration::Cluster;

use crate::{DAEMONS, REAL_HOSTS, verdict};

/// Each of three controllers opens two connections to each other one when it first needs them, and each has two ends.
const PEER_SOCKETS: usize = 3 * 2 * 2 * 2;

/// How many there are of each thing, by its kind.
pub struct Footprint(BTreeMap<&'static str, BTreeMap<String, usize>>);

/// Without the pages of its program.
pub fn memory_mib(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<f64>().ok());
    kib.unwrap() / 1024.0
}

/// The names of the living ones below `pid`.
fn processes(pid: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    let below = |child: &str| {
        let stat = fs::read_to_string(format!("/proc/{child}/stat")).unwrap_or_default();
        // Orphans that have ended are ours to reap, but a daemon's own zombies are a leak.
        let is_gone = stat.is_empty() || (pid == "self" && stat.contains(") Z "));
        [stat.split(['(', ')']).nth(1).filter(|_| !is_gone).map(String::from).into_iter().collect(), processes(child)]
            .concat()
    };
    children.split_whitespace().flat_map(below).collect()
}

/// Sockets are counted together, since a host may link through any controller.
fn descriptors(cloud: &Cluster, daemon: &str) -> Vec<String> {
    let all = fs::read_dir(format!("/proc/{}/fd", cloud.pid(daemon))).unwrap().flatten();
    let owner = if Cluster::CONTROLLERS.contains(&daemon) { "controllers" } else { daemon };
    let kind = |target: String| format!("{owner}: {}", target.split(":[").next().unwrap());
    all.filter_map(|link| fs::read_link(link.path()).ok()).map(|target| kind(target.display().to_string())).collect()
}

impl Footprint {
    fn now(cloud: &Cluster) -> Self {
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
            things.into_iter().for_each(|thing| *counts.entry(thing).or_default() += 1);
            counts
        };
        Self(kinds.into_iter().map(|(kind, things)| (kind, counted(things))).collect())
    }

    /// The least of each over a minute, in which passing work ends and dead connections time out.
    pub fn at_rest(cloud: &Cluster) -> Self {
        let mut least = Self::now(cloud);
        for _ in 0..20 {
            sleep(Duration::from_secs(3));
            for (kind, now) in Self::now(cloud).0 {
                let counts = least.0.get_mut(kind).unwrap();
                counts.iter_mut().for_each(|(thing, count)| *count = now.get(thing).map_or(0, |now| *now.min(count)));
            }
        }
        least
    }

    pub fn is_no_smaller_than(&self, later: &Self) -> bool {
        later.0.iter().fold(true, |holds, (kind, after)| {
            let before = &self.0[kind];
            let allowed = |thing: &String| {
                before.get(thing).unwrap_or(&0) + if thing == "controllers: socket" { PEER_SOCKETS } else { 0 }
            };
            let leaked = Vec::from_iter(after.iter().filter(|(thing, count)| **count > allowed(thing)));
            let [before, after] = [before, after].map(|counts| counts.values().sum::<usize>());
            verdict(&format!("{kind}: {before} before and {after} after, leaked {leaked:?}"), leaked.is_empty()) & holds
        })
    }
}
