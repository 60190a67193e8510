//! Places several VMs, all or none. Like ones go on one model and in one rack if they can, and on few hosts.

use std::collections::BTreeMap;

use crate::{Fleet, Host, Placement, Refusal, Request};

impl Fleet {
    /// Admits them all, or leaves the fleet as it was.
    pub fn place_together(&mut self, ids: &[&str], request: &Request) -> Result<Vec<Placement>, Refusal> {
        if let [id] = ids {
            let placement = self.place(request)?;
            self.admit(id, request, &placement);
            return Ok(vec![placement]);
        }
        let narrowed = self.closest_first(request, ids.len());
        let without_evicting = narrowed.iter().chain([request]).map(|request| (request, false));
        let mut attempts = without_evicting.chain(narrowed.iter().map(|request| (request, true)));
        let close = attempts.find_map(|(request, may_wait)| self.attempt(ids, request, may_wait, |_, _| ()).ok());
        let refuse = |fleet: &Self, fitting| Refusal { fitting, ..fleet.refusal(request, ids.len()) };
        close.map_or_else(|| self.attempt(ids, request, true, refuse), Ok)
    }

    /// Likewise for VMs that differ. Each has requests to try in turn, and at least one.
    pub fn place_each(&mut self, wishes: &[(&str, Vec<Request>)]) -> Result<Vec<Placement>, Refusal> {
        let (mut placements, mut undo) = (Vec::new(), Vec::new());
        for (fitting, (id, requests)) in wishes.iter().enumerate() {
            let mut found = Vec::new();
            // It does nothing once the VM has a place.
            requests.iter().for_each(|request| self.fill(&[id], request, true, &mut found, &mut undo));
            if let (true, Some(last)) = (found.is_empty(), requests.last()) {
                let refusal = Refusal { fitting, ..self.refusal(last, wishes.len()) };
                undo.into_iter().rev().for_each(|host| self.put(host));
                return Err(refusal);
            }
            placements.extend(found);
        }
        Ok(placements)
    }

    /// `explain` sees the fleet with as many as fit, and their number.
    fn attempt<E>(
        &mut self,
        ids: &[&str],
        request: &Request,
        may_wait: bool,
        explain: impl FnOnce(&Self, usize) -> E,
    ) -> Result<Vec<Placement>, E> {
        let (mut placements, mut undo) = (Vec::new(), Vec::new());
        self.fill(ids, request, may_wait, &mut placements, &mut undo);
        if placements.len() == ids.len() {
            return Ok(placements);
        }
        let failure = explain(self, placements.len());
        undo.into_iter().rev().for_each(|host| self.put(host));
        Err(failure)
    }

    /// The request, narrowed to each model and rack that has enough GPUs: racks before none, and the cheapest first.
    fn closest_first(&self, request: &Request, count: usize) -> Vec<Request> {
        let mut supply = BTreeMap::<_, usize>::new();
        for (host, entry) in &self.hosts {
            for stock in entry.class.prospects(request) {
                let racks = [None].into_iter().chain((!host.rack.is_empty()).then_some(Some(&host.rack)));
                racks
                    .for_each(|rack| *supply.entry((rack, stock.rank, &stock.model)).or_default() += stock.reclaimable);
            }
        }
        let mut enough: Vec<_> =
            supply.into_iter().filter(|(_, gpus)| *gpus >= count * request.gpus as usize).collect();
        enough.sort_by_key(|((rack, rank, _), gpus)| (rack.is_none(), *rank, *gpus));
        let narrow = |((rack, _, model), _): ((Option<&String>, _, &crate::site::Model), _)| Request {
            models: model.iter().cloned().collect(),
            needs: request.needs.iter().chain(rack).cloned().collect(),
            ..request.clone()
        };
        enough.into_iter().map(narrow).collect()
    }

    /// Admits as many as it can, each time to a host that has room for the most.
    fn fill(
        &mut self,
        ids: &[&str],
        request: &Request,
        may_wait: bool,
        placed: &mut Vec<Placement>,
        undo: &mut Vec<Host>,
    ) {
        let mut at_once = ids.len();
        while at_once > 0 && placed.len() < ids.len() {
            at_once = at_once.min(ids.len() - placed.len());
            let times = |size: Option<u32>| size.map(|size| size.saturating_mul(at_once as u32));
            let (gpus, vcpus, memory_mib) =
                (request.gpus * at_once as u32, times(request.vcpus), times(request.memory_mib));
            // Evictions are weighed for one VM at a time, so that none is made for the sake of closeness.
            let Some(found) =
                self.find(&Request { gpus, vcpus, memory_mib, ..request.clone() }, may_wait && at_once == 1)
            else {
                at_once -= 1;
                continue;
            };
            let own_disk_mib = request.home.as_ref().map_or(0, |(_, mib)| *mib);
            let (there, before) =
                (Request { home: Some((found.host.clone(), own_disk_mib)), ..request.clone() }, placed.len());
            let mut next = if at_once == 1 { Some(found) } else { self.find(&there, false) };
            while let Some(placement) = next {
                let position = self.positions[&placement.host];
                undo.extend(self.neighbours(position).chain([position]).map(|at| self.hosts[at].0.clone()));
                self.admit(ids[placed.len()], request, &placement);
                placed.push(placement);
                next = (placed.len() < before + at_once).then(|| self.find(&there, false)).flatten();
            }
            at_once -= usize::from(placed.len() == before);
        }
    }
}
