//! Hosts that are alike in their GPUs form a class. A fleet has few classes however large it is, so a decision looks at
//! every class and at few hosts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use crate::host::count_gpus;
use crate::site::Model;
use crate::topology::{Spread, largest_holes};
use crate::{Access, Host, Obstacle, Occupant, Request, Standing, Unit};

/// What a host has of one model, for any tenant.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stock {
    pub free: usize,
    /// With those of VMs that are leaving.
    pub vacated: usize,
    /// And with those of spot VMs.
    pub reclaimable: usize,
    pub total: usize,
    holes: [usize; 3],
    pub rank: u32,
    pub model: Model,
}

impl Stock {
    /// The least that a VM of so many could have.
    pub fn spread(&self, gpus: u32) -> Spread {
        let mut levels = Spread::WITHIN_A_HOST.into_iter().zip(self.holes);
        levels.find(|(_, hole)| *hole >= gpus as usize).map_or(Spread::Host, |(spread, _)| spread)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Class {
    pub free_gpus: usize,
    pub spot_gpus: usize,
    pub closed: Option<Obstacle>,
    pub silent: bool,
    /// No VM has a GPU of it.
    pub is_whole: bool,
    pub stocks: Vec<Stock>,
}

/// A host's place within its class, in the order of preference.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Opening {
    /// The sum of the start times of its spot VMs' GPUs. The less it is, the more work they have done.
    pub spot_starts: u64,
    pub vcpus: u32,
    pub memory_mib: u32,
}

/// All by which a host is filed.
pub(crate) struct Entry {
    pub class: Class,
    pub opening: Opening,
    /// The latest start of a spot VM. The end of time where room may come without one of its own going, and `None`
    /// where none can come.
    pub youngest_s: Option<u64>,
    /// The vCPUs and MiB that its on-demand VMs leave.
    pub reclaimable: (u32, u32),
}

impl Entry {
    pub fn of(host: &Host) -> Self {
        let occupants: Vec<_> = host.occupants.iter().collect();
        let mut by_model: BTreeMap<&Model, Vec<&Unit>> = BTreeMap::new();
        host.units.iter().for_each(|unit| by_model.entry(&unit.models).or_default().push(unit));
        let stock = |(model, mut units): (&Model, Vec<&Unit>)| {
            let rank = units[0].rank;
            units.retain(|unit| unit.access != Access::Nobody);
            let total = count_gpus(&units);
            let mut without = |stays: fn(&Occupant) -> bool| {
                units.retain(|unit| !occupants.iter().any(|other| stays(other) && unit.is_used_by(other)));
                count_gpus(&units)
            };
            let (reclaimable, vacated) = (without(Occupant::is_firm), without(|other| other.spot_since_s().is_some()));
            let free = without(|other| other.standing == Standing::Leaving);
            Stock { free, vacated, reclaimable, total, holes: largest_holes(&units), rank, model: model.clone() }
        };
        let stocks: Vec<_> = by_model.into_iter().map(stock).collect();
        let spot = || occupants.iter().filter_map(|it| Some((it.gpus.len(), it.spot_since_s()?)));
        let is_in_flux = host.power.circuit.is_some() || occupants.iter().any(|it| it.standing == Standing::Leaving);
        let (vcpus, memory_mib) = host.left(&occupants);
        let class = Class {
            free_gpus: stocks.iter().map(|stock| stock.free).sum(),
            spot_gpus: spot().map(|(gpus, _)| gpus).sum(),
            closed: (!host.reachable).then_some(Obstacle::Unreachable).or(host.cordoned.then_some(Obstacle::Cordoned)),
            silent: host.silent,
            is_whole: occupants.iter().all(|it| it.gpus.is_empty()),
            stocks,
        };
        Self {
            class,
            opening: Opening {
                spot_starts: spot().map(|(gpus, since_s)| gpus as u64 * since_s).sum(),
                vcpus,
                memory_mib,
            },
            youngest_s: if is_in_flux { Some(u64::MAX) } else { spot().map(|(_, since_s)| since_s).max() },
            reclaimable: host.left(&Vec::from_iter(host.occupants.iter().filter(|it| it.is_firm()))),
        }
    }
}

impl Class {
    /// Those that the request would take. For a CPU-only one, an empty stock.
    pub fn stocks_for<'a>(&'a self, request: &'a Request) -> impl Iterator<Item = &'a Stock> {
        static NONE: LazyLock<Stock> = LazyLock::new(Stock::default);
        let stocks = if request.gpus == 0 { std::slice::from_ref(&*NONE) } else { &self.stocks };
        stocks.iter().filter(|stock| stock.model.iter().all(|model| request.models.contains(model)))
    }

    /// Those in which it could get enough, by waiting and evicting.
    pub fn prospects<'a>(&'a self, request: &'a Request) -> impl Iterator<Item = &'a Stock> {
        let most = |stock: &Stock| if request.may_evict() { stock.reclaimable } else { stock.vacated };
        let open = self.closed.is_none().then(|| self.stocks_for(request)).into_iter().flatten();
        open.filter(move |stock| most(stock) >= request.gpus as usize)
    }

    /// What rules out all of its hosts.
    pub fn obstacle(&self, request: &Request) -> Option<Obstacle> {
        match self.stocks_for(request).next() {
            _ if self.prospects(request).next().is_some() => None,
            Some(_) => self.closed.or(Some(Obstacle::TooFewGpus)),
            None => self.closed.or(Some(Obstacle::NoSuchModel)),
        }
    }
}

/// A class's hosts, by their positions in the fleet.
#[derive(Default)]
pub(crate) struct Members {
    pub count: usize,
    pub by_opening: BTreeMap<Opening, BTreeSet<usize>>,
    /// Each with its [`Entry::reclaimable`], so that a search passes over the hopeless ones without visiting them.
    pub by_youth: BTreeMap<(Reverse<u64>, usize), (u32, u32)>,
}

impl Members {
    pub fn add(&mut self, entry: &Entry, position: usize) {
        self.count += 1;
        self.by_opening.entry(entry.opening).or_default().insert(position);
        self.by_youth.extend(entry.youngest_s.map(|since_s| ((Reverse(since_s), position), entry.reclaimable)));
    }

    pub fn remove(&mut self, entry: &Entry, position: usize) {
        self.count -= 1;
        if self.by_opening.get_mut(&entry.opening).is_some_and(|hosts| hosts.remove(&position) && hosts.is_empty()) {
            self.by_opening.remove(&entry.opening);
        }
        entry.youngest_s.map(|since_s| self.by_youth.remove(&(Reverse(since_s), position)));
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.by_opening.values().flatten().copied()
    }
}
