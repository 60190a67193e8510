//! Plays a workload through the scheduler. Requests are decided in their order and never queued, a VM that ends frees its
//! place before one that arrives in the same second, and an eviction is immediate and final.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{Fleet, Host, Obstacle, Occupant, Request, Sizes, Standing, Unit};

pub struct Job {
    /// Its `now_s` is when it arrives, which is never before the last one's.
    pub request: Request,
    /// `None` for one that never ends. The scheduler does not learn it.
    pub run_s: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fate {
    /// With what kept it off the host that came closest.
    Refused(Option<Obstacle>),
    Placed {
        host: String,
        preempted_at_s: Option<u64>,
    },
}

/// One that is open to any request, with single GPUs of one model and unlimited disk.
pub fn plain_host(id: &str, (model, rank): (&str, u32), gpus: u32, vcpus: u32, memory_mib: u32) -> Host {
    let unit = |index: u32| Unit {
        gpus: vec![index.to_string()],
        models: Arc::new([model.to_owned()].into()),
        rank,
        ..Unit::default()
    };
    Host {
        id: id.to_owned(),
        reachable: true,
        images: vec![String::new()],
        units: (0..gpus).map(unit).collect(),
        vcpus,
        memory_mib,
        share_per_gpu: Sizes { vcpus: vcpus / gpus.max(1), memory_mib: memory_mib / gpus.max(1), disk_mib: 0 },
        ..Host::default()
    }
}

#[derive(Default)]
pub struct Replay {
    pub fleet: Fleet,
    /// One for each job so far.
    pub fates: Vec<Fate>,
    /// Each end with its job's position.
    ends: BTreeSet<(u64, usize)>,
}

impl Replay {
    pub fn on(hosts: impl IntoIterator<Item = Host>) -> Self {
        let mut replay = Self::default();
        hosts.into_iter().for_each(|host| replay.fleet.put(host));
        replay
    }

    pub fn end_those_due(&mut self, now_s: u64) {
        while let Some((_, job)) = self.ends.first().copied().filter(|(end_s, _)| *end_s <= now_s) {
            self.ends.pop_first();
            if let Fate::Placed { host, preempted_at_s: None } = &self.fates[job] {
                let id = job.to_string();
                self.fleet.release(host, |occupant| occupant.id == id);
            }
        }
    }

    pub fn decide(&mut self, Job { request, run_s }: &Job) {
        self.end_those_due(request.now_s);
        let placement = match self.fleet.place(request) {
            Ok(placement) => placement,
            Err(refusal) => {
                return self.fates.push(Fate::Refused(refusal.obstacles.first().map(|(closest, _)| *closest)));
            }
        };
        self.fleet.admit(&self.fates.len().to_string(), request, &placement);
        for victim in placement.victims.iter().filter_map(|id| id.parse::<usize>().ok()) {
            if let Fate::Placed { host, preempted_at_s } = &mut self.fates[victim] {
                *preempted_at_s = Some(request.now_s);
                self.fleet.release(host, |occupant: &Occupant| occupant.standing == Standing::Leaving);
            }
        }
        self.ends.extend(run_s.map(|seconds| (request.now_s + seconds, self.fates.len())));
        self.fates.push(Fate::Placed { host: placement.host, preempted_at_s: None });
    }
}
