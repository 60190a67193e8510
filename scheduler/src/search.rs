//! Finds the best placement: one that starts at once, else one that waits for VMs that are leaving, else one that evicts.

use std::cmp::Reverse;

use crate::class::{Class, Entry, Members, Opening, Stock};
use crate::cost::{Cost, Outlook};
use crate::evict::{loss, make_room};
use crate::site::{FLOOR, Room};
use crate::{Fleet, Occupant, Placement, Refusal, Request};

/// Of the hosts in one class on which evictions would make room, those with the youngest spot VMs are compared.
const MAX_COMPARED: usize = 16;

pub(crate) type Classes<'a> = Vec<(&'a Class, &'a Members)>;

#[derive(Default)]
struct Best(Option<(Cost, usize, Placement)>);

impl Best {
    fn is_better_than(&self, bound: Cost) -> bool {
        self.0.as_ref().is_some_and(|(cost, ..)| *cost < bound)
    }

    fn consider(&mut self, fleet: &Fleet, position: usize, cost: Cost, room: &Room, victims: &[&Occupant]) {
        if self.0.as_ref().is_none_or(|(best, first, _)| (cost, position) < (*best, *first)) {
            let (host, gpus) =
                (fleet.hosts[position].0.id.clone(), room.units.iter().flat_map(|unit| unit.gpus.clone()).collect());
            let victims = victims.iter().map(|victim| victim.id.clone()).collect();
            self.0 = Some((cost, position, Placement { host, gpus, sizes: room.sizes, victims }));
        }
    }
}

impl Fleet {
    pub fn place(&self, request: &Request) -> Result<Placement, Refusal> {
        self.find(request, true).ok_or_else(|| self.refusal(request, 1))
    }

    pub(crate) fn find(&self, request: &Request, may_wait: bool) -> Option<Placement> {
        let outlook = self.tally.outlook(request);
        self.with_classes(request, |classes| {
            let later = || may_wait.then(|| self.find_later(request, &outlook, classes))?;
            self.find_now(request, &outlook, classes).or_else(later)
        })
    }

    /// All of them, or for a request that has a home, one with that host alone.
    pub(crate) fn with_classes<T>(&self, request: &Request, look: impl FnOnce(&Classes) -> T) -> T {
        let Some((home, _)) = &request.home else { return look(&self.classes.iter().collect()) };
        let Some(position) = self.positions.get(home) else { return look(&Vec::new()) };
        let (entry, mut alone) = (&self.hosts[*position].1, Members::default());
        alone.add(entry, *position);
        look(&vec![(&entry.class, &alone)])
    }

    fn find_now(&self, request: &Request, outlook: &Outlook, classes: &Classes) -> Option<Placement> {
        let least = (request.vcpus.unwrap_or(FLOOR.vcpus), request.memory_mib.unwrap_or(FLOOR.memory_mib));
        // Each class twice: its hosts that would strand no GPU, and then the rest.
        let mut leads = Vec::new();
        for (class, members) in classes.iter().filter(|(class, _)| class.free_gpus >= request.gpus as usize) {
            let Some(first) = members.by_opening.keys().next() else { continue };
            let (comfortable, first) = (outlook.comfortable(class), Opening { vcpus: 0, ..*first });
            let comfortable = (comfortable.0.max(least.0), comfortable.1.max(least.1));
            for stock in class.prospects(request).filter(|stock| stock.free >= request.gpus as usize) {
                leads.push((outlook.cost(class, stock, first, false), class, stock, members, comfortable, false));
                if comfortable != least {
                    leads.push((outlook.cost(class, stock, first, true), class, stock, members, least, true));
                }
            }
        }
        leads.sort_by_key(|(bound, ..)| *bound);

        let mut best = Best::default();
        for (bound, class, stock, members, (vcpus, memory_mib), strands) in leads {
            if best.is_better_than(bound) {
                break;
            }
            let roomy = members.by_opening.range(Opening { spot_starts: 0, vcpus, memory_mib }..);
            let roomy = roomy.filter(|(opening, _)| opening.vcpus >= vcpus && opening.memory_mib >= memory_mib);
            let found = roomy.flat_map(|(opening, hosts)| hosts.iter().map(move |at| (*opening, *at))).find_map(
                |(opening, position)| {
                    let site = self.site(position);
                    let room = site.check_suits(request).and_then(|()| site.room(request, &stock.model, &site.loads()));
                    Some((opening, position, room.ok()?))
                },
            );
            if let Some((opening, position, room)) = found {
                let mut cost = outlook.cost(class, stock, opening, strands);
                cost.spread = room.spread;
                best.consider(self, position, cost, &room, &[]);
            }
        }
        best.0.map(|(.., placement)| placement)
    }

    fn find_later(&self, request: &Request, outlook: &Outlook, classes: &Classes) -> Option<Placement> {
        let least_loss = |stock: &Stock, youngest_s: u64| match youngest_s {
            u64::MAX => 0,
            _ if !request.may_evict() => u64::MAX,
            _ => loss((request.gpus as usize).saturating_sub(stock.free), youngest_s, request.now_s),
        };
        let mut leads = Vec::new();
        for (class, members) in classes {
            let Some((Reverse(youngest_s), _)) = members.by_youth.keys().next() else { continue };
            leads.extend(class.prospects(request).map(|stock| (least_loss(stock, *youngest_s), stock, members)));
        }
        leads.sort_by_key(|(bound, ..)| *bound);

        let mut best = Best::default();
        for (_, stock, members) in leads {
            let mut compared = 0;
            for ((Reverse(youngest_s), position), (vcpus, memory_mib)) in &members.by_youth {
                let best_loss = best.0.as_ref().map_or(u64::MAX - 1, |(cost, ..)| cost.lost_gpu_s);
                if compared == MAX_COMPARED || least_loss(stock, *youngest_s) > best_loss {
                    break;
                }
                if request.vcpus > Some(*vcpus) || request.memory_mib > Some(*memory_mib) {
                    continue;
                }
                let (site, Entry { class, opening, .. }) = (self.site(*position), &self.hosts[*position].1);
                let Ok(found) = site.check_suits(request).and_then(|()| make_room(&site, request, &stock.model)) else {
                    continue;
                };
                let mut cost = outlook.cost(class, stock, *opening, false);
                (cost.lost_gpu_s, cost.spread, compared) = (found.lost_gpu_s, found.room.spread, compared + 1);
                best.consider(self, *position, cost, &found.room, &found.victims);
            }
        }
        best.0.map(|(.., placement)| placement)
    }
}
