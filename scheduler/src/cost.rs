//! What makes one placement better than another. It expects the VMs to come to be like those that are there.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::class::{Class, Entry, Opening, Stock};
use crate::topology::Spread;
use crate::{Host, Request};

/// Fewer GPUs in use than this say nothing of what is to come.
const MIN_EVIDENCE: i64 = 24;
/// A model's pressure counts in tenths of what it has free, up to this.
const MAX_PRESSURE: f64 = 1.5;
/// Large holes are kept once there are fewer than this many times those expected to be needed.
const HOLE_MARGIN: f64 = 2.0;
/// GPUs are stranded when each has less than the usual vCPUs or memory divided by this.
const STRANDING_DIVISOR: i64 = 2;

/// Lower is better, and the fields are in the order of their importance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost {
    pub lost_gpu_s: u64,
    price: u32,
    /// Of the requests that can take no other model.
    pressure: u8,
    strands_gpus: bool,
    breaks_a_needed_hole: bool,
    rank: u32,
    silent: bool,
    pub spread: Spread,
    opens_a_host: bool,
    /// Large requests evict where there is the least spot work, so a spot VM lasts beside others, and an on-demand one
    /// shields them.
    spot_company: Reverse<usize>,
    spot_work: Reverse<u64>,
    gpus_left: usize,
    vcpus: u32,
}

#[derive(Default)]
struct Supply {
    total: i64,
    free: i64,
}

/// Sums over the hosts that are open.
#[derive(Default)]
pub(crate) struct Tally {
    models: BTreeMap<String, Supply>,
    /// Hosts, by how many of one model they have free.
    holes: BTreeMap<usize, i64>,
    /// GPUs in use, by the sizes of their VMs, and by the models that choosy ones would have taken.
    sizes: BTreeMap<usize, i64>,
    choices: BTreeMap<Vec<String>, i64>,
    /// The GPUs, vCPUs and memory of VMs that chose their sizes.
    sized: [i64; 3],
}

impl Tally {
    /// `sign` is 1 to add the host, and -1 to take it out.
    pub fn count(&mut self, host: &Host, Entry { class, .. }: &Entry, sign: i64) {
        if class.closed.is_some() {
            return;
        }
        for stock in &class.stocks {
            let supply = self.models.entry(stock.model.first().cloned().unwrap_or_default()).or_default();
            (supply.total, supply.free) =
                (supply.total + sign * stock.total as i64, supply.free + sign * stock.free as i64);
            *self.holes.entry(stock.free).or_default() += sign;
        }
        for occupant in host.occupants.iter().filter(|occupant| !occupant.gpus.is_empty()) {
            let gpus = sign * occupant.gpus.len() as i64;
            *self.sizes.entry(occupant.gpus.len()).or_default() += gpus;
            match self.choices.get_mut(&occupant.models) {
                _ if occupant.models.is_empty() => {}
                Some(count) if *count + gpus != 0 => *count += gpus,
                Some(_) => drop(self.choices.remove(&occupant.models)),
                None => drop(self.choices.insert(occupant.models.clone(), gpus)),
            }
            if occupant.is_sized {
                let more = [gpus, sign * i64::from(occupant.vcpus), sign * i64::from(occupant.memory_mib)];
                self.sized = [0, 1, 2].map(|part| self.sized[part] + more[part]);
            }
        }
    }

    pub fn covers_all(&self, models: &[String]) -> bool {
        self.models.iter().all(|(model, supply)| supply.total == 0 || models.contains(model))
    }

    pub fn outlook<'a>(&'a self, request: &'a Request) -> Outlook<'a> {
        let used: i64 = self.sizes.values().sum();
        let mut outlook =
            Outlook { request, pressures: BTreeMap::new(), needed_hole: usize::MAX, least_per_gpu: (0, 0) };
        if used < MIN_EVIDENCE {
            return outlook;
        }
        // What is still to come before the fleet is full, for each GPU that has come.
        let future = self.models.values().map(|supply| supply.free).sum::<i64>() as f64 / used as f64;
        for (choice, gpus) in self.choices.iter().filter(|_| request.models.len() > 1) {
            let supplies = || choice.iter().filter_map(|model| self.models.get_key_value(model));
            let total = supplies().map(|(_, supply)| supply.total).sum::<i64>().max(1) as f64;
            for (model, supply) in supplies() {
                let expected = *gpus as f64 * future * supply.total as f64 / total;
                *outlook.pressures.entry(model).or_default() += expected / supply.free.max(1) as f64;
            }
        }
        if let Some((size, gpus)) = self.sizes.range(2..).max_by_key(|(_, gpus)| **gpus) {
            let room: i64 = self.holes.range(size..).map(|(free, hosts)| (free - free % size) as i64 * hosts).sum();
            if *gpus as f64 * future * HOLE_MARGIN > room as f64 {
                outlook.needed_hole = *size;
            }
        }
        let [gpus, vcpus, memory_mib] = self.sized;
        if gpus >= MIN_EVIDENCE && request.vcpus.is_some() {
            let least = |sum: i64| (sum * 16 / gpus / STRANDING_DIVISOR) as u64;
            outlook.least_per_gpu = (least(vcpus), least(memory_mib));
        }
        outlook
    }
}

/// What is scarce, as it matters to one request.
pub(crate) struct Outlook<'a> {
    request: &'a Request,
    pressures: BTreeMap<&'a String, f64>,
    needed_hole: usize,
    /// vCPUs and MiB, in sixteenths.
    least_per_gpu: (u64, u64),
}

impl Outlook<'_> {
    /// The vCPUs and memory that a host of the class needs, for the request and for the GPUs that are left after it.
    pub fn comfortable(&self, class: &Class) -> (u32, u32) {
        let left = class.free_gpus.saturating_sub(self.request.gpus as usize) as u64;
        let with = |own: Option<u32>, each: u64| {
            u32::try_from(u64::from(own.unwrap_or(0)) + (left * each).div_ceil(16)).unwrap_or(u32::MAX)
        };
        (with(self.request.vcpus, self.least_per_gpu.0), with(self.request.memory_mib, self.least_per_gpu.1))
    }

    pub fn cost(&self, class: &Class, stock: &Stock, opening: Opening, strands_gpus: bool) -> Cost {
        let Request { gpus, by_price, spot, now_s, .. } = *self.request;
        let (wanted, hole) = (gpus as usize, self.needed_hole);
        let pressure = stock.model.first().and_then(|model| self.pressures.get(model)).copied().unwrap_or(0.0);
        Cost {
            lost_gpu_s: 0,
            price: if by_price { stock.rank } else { 0 },
            pressure: (pressure.min(MAX_PRESSURE) * 10.0) as u8,
            strands_gpus,
            breaks_a_needed_hole: wanted < hole && stock.free.saturating_sub(wanted) / hole < stock.free / hole,
            rank: stock.rank,
            silent: class.silent,
            spread: stock.spread(gpus),
            opens_a_host: class.is_whole && class.free_gpus > 0,
            spot_company: Reverse(if spot { class.spot_gpus } else { 0 }),
            spot_work: Reverse((class.spot_gpus as u64 * now_s).saturating_sub(opening.spot_starts)),
            gpus_left: class.free_gpus.saturating_sub(wanted),
            vcpus: opening.vcpus,
        }
    }
}
