//! Why a request fits nowhere, and what would fit.

use std::collections::BTreeMap;
use std::mem::discriminant;

use crate::class::Class;
use crate::evict::make_room;
use crate::{Fleet, Request};

/// What rules a host out. A later variant means that the request came closer to fitting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Unreachable,
    Cordoned,
    NoSuchModel,
    TooFewGpus,
    /// It serves another tenant alone.
    OtherTenant,
    NoImage,
    /// A position in the request's needs.
    Lacks {
        need: usize,
    },
    SplitsAUnit,
    Vcpus {
        free: u32,
    },
    Memory {
        free_mib: u32,
    },
    Disk {
        free_mib: u32,
    },
    Power {
        free_watts: u32,
    },
    /// It is kept for a request that is ahead in the queue.
    Held,
    /// The spot VMs in the way have not had their guaranteed time.
    Guaranteed,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// Each kind of obstacle, with the most that any such host has free, and the number of hosts. Closest first.
    pub obstacles: Vec<(Obstacle, usize)>,
    /// For each model, the most GPUs that are free on one host.
    pub free_gpus: BTreeMap<String, usize>,
    /// How many VMs were asked for, and how many would fit. The rest is about the next one.
    pub wanted: usize,
    pub fitting: usize,
}

impl Fleet {
    /// Only hosts that have enough GPUs are looked at one by one.
    pub(crate) fn refusal(&self, request: &Request, wanted: usize) -> Refusal {
        let (mut obstacles, mut free_gpus) = (Vec::new(), BTreeMap::new());
        self.with_classes(request, |classes| {
            for (class, members) in classes {
                match class.obstacle(request) {
                    Some(obstacle) => obstacles.push((obstacle, members.count)),
                    None => obstacles.extend(
                        members.positions().filter_map(|at| self.obstacle(request, class, at)).map(|it| (it, 1)),
                    ),
                }
                for stock in class.stocks.iter().filter(|stock| class.closed.is_none() && stock.free > 0) {
                    let most = free_gpus.entry(Vec::from_iter(stock.model.iter().cloned()).join("|")).or_insert(0);
                    for position in members.positions().filter(|position| !self.holds.contains_key(position)) {
                        if *most >= stock.free {
                            break;
                        }
                        *most = self.site(position).usable_gpus(request, &stock.model).max(*most);
                    }
                }
            }
        });
        free_gpus.retain(|_, most| *most > 0);
        obstacles.sort_by(|a, b| b.cmp(a));
        let kinds = obstacles.chunk_by(|(a, _), (b, _)| match a {
            Obstacle::Lacks { .. } => a == b,
            _ => discriminant(a) == discriminant(b),
        });
        let obstacles = kinds.map(|hosts| (hosts[0].0, hosts.iter().map(|(_, count)| count).sum())).collect();
        Refusal { obstacles, free_gpus, wanted, fitting: 0 }
    }

    fn obstacle(&self, request: &Request, class: &Class, position: usize) -> Option<Obstacle> {
        let site = self.site(position);
        let of_models =
            || class.prospects(request).filter_map(|stock| make_room(&site, request, &stock.model).err()).max();
        site.check_suits(request).err().or_else(of_models)
    }
}
