//! Keeps hosts for a request that waits in the queue, so that a stream of smaller ones cannot starve it. Only what cannot
//! delay it may start there meanwhile.

use std::cmp::Reverse;

use crate::class::Stock;
use crate::site::{Model, Site};
use crate::{Fleet, Host, Occupant, Request, Sizes, Standing};

pub(crate) struct Hold {
    waiter: String,
    is_spot: bool,
    model: Model,
    /// For all that it is to start there.
    sizes: Sizes,
}

impl Hold {
    pub fn bars(&self, host: &Host, request: &Request, model: &Model, sizes: Sizes) -> bool {
        let is_in_the_way = |it: &Occupant| host.units_of(it).any(|unit| unit.models == self.model);
        let ends = host.occupants.iter().filter(|it| is_in_the_way(it)).filter_map(|it| match it.standing {
            Standing::OnDemand { until_s } => until_s,
            _ => None,
        });
        // The waiter cannot start before then anyway.
        let earliest_s = ends.max().unwrap_or(request.now_s);
        let stay_s = match (request.spot, self.is_spot) {
            (true, false) => Some(request.spot_guarantee_s.min(request.lifetime_s.unwrap_or(u64::MAX))),
            (false, true) => return false,
            _ => request.lifetime_s,
        };
        if stay_s.is_some_and(|seconds| seconds == 0 || request.now_s.saturating_add(seconds) <= earliest_s) {
            return false;
        }
        let bystanders: Vec<_> =
            host.occupants.iter().filter(|it| !is_in_the_way(it) && (it.is_firm() || self.is_spot)).collect();
        let ((vcpus, memory_mib), is_metered) =
            (host.left(&bystanders), host.power.limit_watts.is_some() || host.power.circuit.is_some());
        (request.gpus > 0 && (*model == self.model || is_metered))
            || vcpus < sizes.vcpus + self.sizes.vcpus
            || memory_mib < sizes.memory_mib + self.sizes.memory_mib
    }
}

/// The sizes that the request would have there once all that it must wait for has gone.
fn eventual_sizes(site: &Site, request: &Request, model: &Model) -> Option<Sizes> {
    // A spot VM cannot keep on-demand ones away, so it waits only for its like.
    let mut staying = site.loads();
    staying.retain(|load| request.spot && load.occupant.is_firm());
    site.check_suits(request).and_then(|()| site.room(request, model, &staying)).ok().map(|room| room.sizes)
}

/// How many VMs of those sizes a host has room for when it is empty.
fn capacity(host: &Host, stock: &Stock, request: &Request, sizes: Sizes) -> u32 {
    let by_gpus = (stock.total as u32).checked_div(request.gpus).unwrap_or(u32::MAX);
    by_gpus.min(host.vcpus / sizes.vcpus.max(1)).min(host.memory_mib / sizes.memory_mib.max(1))
}

impl Fleet {
    /// Lifts those whose waiters `is_kept` does not pick.
    pub fn retain_holds(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.holds.retain(|_, hold| is_kept(&hold.waiter));
    }

    /// Keeps the hosts that are closest to having room for `count` such VMs, and returns their ids. Those in `before` are
    /// preferred, so that it does not give up what it has waited for.
    pub fn hold(&mut self, waiter: &str, request: &Request, count: u32, before: &[String]) -> Vec<String> {
        let (mut chosen, mut missing) = (Vec::<(usize, Hold)>::new(), count);
        let known: Vec<_> = before.iter().filter_map(|id| self.positions.get(id)).collect();
        self.with_classes(request, |classes| {
            let mut leads = Vec::new();
            for (class, members) in classes.iter().filter(|(class, _)| class.closed.is_none()) {
                for stock in class.stocks_for(request).filter(|stock| stock.total >= request.gpus as usize) {
                    let own: Vec<_> = known
                        .iter()
                        .map(|at| **at)
                        .filter(|at| self.hosts[*at].1.class == **class && request.home.is_none())
                        .collect();
                    let nearness = if request.spot { stock.vacated } else { stock.reclaimable };
                    leads.push((Reverse((nearness, !own.is_empty())), stock, own, members));
                }
            }
            leads.sort_by_key(|(nearness, stock, ..)| (*nearness, stock.rank));
            for (_, stock, own, members) in leads {
                for position in own.into_iter().chain(members.positions()) {
                    let (site, is_taken) = (self.site(position), chosen.iter().any(|(at, _)| *at == position));
                    let is_open = missing > 0 && site.hold.is_none() && !is_taken;
                    let Some(one) = is_open.then(|| eventual_sizes(&site, request, &stock.model)).flatten() else {
                        if missing == 0 { return } else { continue }
                    };
                    let vms = capacity(site.host, stock, request, one).clamp(1, missing);
                    let sizes = Sizes { vcpus: one.vcpus * vms, memory_mib: one.memory_mib * vms, disk_mib: 0 };
                    chosen.push((
                        position,
                        Hold { waiter: waiter.to_owned(), is_spot: request.spot, model: stock.model.clone(), sizes },
                    ));
                    missing -= vms;
                }
            }
        });
        if missing > 0 {
            return Vec::new();
        }
        // What another host of its circuit starts takes the power that it waits for.
        let around = |(position, hold): &(usize, Hold)| {
            let like =
                || Hold { waiter: hold.waiter.clone(), model: hold.model.clone(), sizes: Sizes::default(), ..*hold };
            self.neighbours(*position)
                .filter(|_| self.lacks_power(*position, request))
                .map(|other| (other, like()))
                .collect::<Vec<_>>()
        };
        let (ids, neighbours): (_, Vec<_>) = (
            chosen.iter().map(|(at, _)| self.hosts[*at].0.id.clone()).collect(),
            chosen.iter().flat_map(around).collect(),
        );
        for (position, hold) in chosen.into_iter().chain(neighbours) {
            self.holds.entry(position).or_insert(hold);
        }
        ids
    }

    /// Whether it would not fit even with its own host empty.
    fn lacks_power(&self, position: usize, request: &Request) -> bool {
        let site = self.site(position);
        let mut elsewhere = site.loads();
        elsewhere.retain(|load| !load.is_here && (request.spot || load.occupant.is_firm()));
        self.hosts[position]
            .1
            .class
            .stocks_for(request)
            .all(|stock| site.room(request, &stock.model, &elsewhere).is_err())
    }

    /// Whether `count` such VMs would fit if every host were open and had no VM running.
    pub fn could_ever_place(&self, request: &Request, count: u32) -> bool {
        // Deleting something can free disk.
        let request = Request { spot: false, disk_mib: Some(0), luggage_mib: 0, ..request.clone() };
        let mut missing = count;
        self.with_classes(&request, |classes| {
            let hosts = classes
                .iter()
                .flat_map(|(class, members)| class.stocks_for(&request).map(move |stock| (stock, members)));
            let mut hosts = hosts
                .filter(|(stock, _)| stock.total >= request.gpus as usize)
                .flat_map(|(stock, members)| members.positions().map(move |at| (stock, at)));
            hosts.any(|(stock, position)| {
                let site = Site { hold: None, ..self.site(position) };
                let sizes = eventual_sizes(&site, &request, &stock.model);
                missing =
                    missing.saturating_sub(sizes.map_or(0, |one| capacity(site.host, stock, &request, one).max(1)));
                missing == 0
            })
        })
    }
}
