//! Stops a paid node that does not become ready, so that its tenant is not billed for it for good.

use std::collections::HashMap;
use std::time::Duration;

use gpucloud_api::v1::cluster::State as ClusterState;
use gpucloud_api::v1::cluster_node::Step;
use gpucloud_state::store::Vm;
use gpucloud_state::store::vm::Claim;
use tokio::time::Instant;

use super::Roster;
use crate::leader::sight::Sight;

const PATIENCE: Duration = Duration::from_secs(3600);

/// Since when each paid node has been seen not to be ready, by its VM's id.
#[derive(Default)]
pub struct Memory(HashMap<String, Instant>);

impl Memory {
    /// The nodes that are overdue, each with the cause. A silent host or a silent cluster makes no ready node overdue.
    pub fn overdue<'a>(&mut self, roster: &'a Roster, sight: &Sight, now: Instant) -> Vec<(&'a Vm, String)> {
        let before = std::mem::take(&mut self.0);
        let mut overdue = Vec::new();
        for vm in roster.workers.iter().filter(|vm| vm.claim() == Claim::Held && vm.pays_for_gpus() && !vm.is_leaving())
        {
            let obstacle = match sight.nodes.get(&vm.id) {
                _ if roster.silent.contains(&vm.id) => continue,
                Some((Step::Joining, obstacle)) => obstacle,
                Some((Step::NotReady, obstacle)) if sight.state == ClusterState::Ready => obstacle,
                _ => continue,
            };
            let since = before.get(&vm.id).copied().unwrap_or(now);
            self.0.insert(vm.id.clone(), since);
            if now - since >= PATIENCE {
                let cause = format!("it has not been a ready node for an hour; {obstacle}");
                overdue.push((vm, cause.trim_end_matches("; ").to_owned()));
            }
        }
        overdue
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpucloud_state::store::Rental;

    #[test]
    fn only_a_paid_node_that_stays_unready_is_overdue() {
        let node = |id: &str, price_micros| {
            let rental = Some(Rental { price_micros, is_live: true, ..Rental::default() }.into());
            Vm { id: id.into(), claim: Claim::Held.into(), rental, ..Vm::default() }
        };
        let roster = Roster {
            workers: vec![node("stuck", 1), node("free", 0), node("silent", 1), node("late", 1), node("cut-off", 1)],
            silent: ["silent".to_owned()].into(),
            ..Roster::default()
        };
        let mut sight = Sight::default();
        sight.state = ClusterState::Unreachable;
        sight.nodes = roster.workers.iter().map(|vm| (vm.id.clone(), (Step::Joining, String::new()))).collect();
        sight.nodes.insert("cut-off".into(), (Step::NotReady, String::new()));
        let (mut memory, start) = (Memory::default(), Instant::now());

        assert_eq!(memory.overdue(&roster, &sight, start), []);
        sight.nodes.insert("late".into(), (Step::Ready, String::new()));
        assert_eq!(memory.overdue(&roster, &sight, start + PATIENCE / 2), []);
        let overdue = memory.overdue(&roster, &sight, start + PATIENCE);
        assert_eq!(Vec::from_iter(overdue.iter().map(|(vm, _)| &vm.id)), ["stuck"]);
    }
}
