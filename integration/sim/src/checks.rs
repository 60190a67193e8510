//! What must hold after every step, and once all faults have healed.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use gpucloud_api::v1::vm::State as VmState;
use gpucloud_controlplane::Controller;
use gpucloud_hostd::{Backend, SimulatedHost};
use gpucloud_state::State;
use gpucloud_state::store::vm::Claim;
use prost::Message;

use crate::machine::Machine;
use crate::users::Ledger;
use crate::world::World;

#[derive(Default)]
pub struct Checks {
    /// Of every state that any controller has ever had, by revision.
    digests: BTreeMap<u64, u64>,
    /// By machine.
    revisions: BTreeMap<usize, u64>,
    /// Of when each controller reached each revision. Two runs of a seed must agree on it.
    pub trace: DefaultHasher,
}

/// The VMs that run on it, by the host's own account.
fn running_on(host: &SimulatedHost) -> Vec<gpucloud_api::link::VmOrder> {
    let holdings = host.holdings().unwrap().unwrap_or_default();
    holdings.vms.into_iter().filter(|held| held.active).filter_map(|held| held.order).collect()
}

fn assert_distinct<T: Ord + std::fmt::Debug>(items: impl Iterator<Item = T>, fault: &str) {
    let mut seen = BTreeSet::new();
    items.for_each(|item| assert!(seen.replace(item).is_none(), "{fault}: {seen:?}"));
}

impl Checks {
    pub fn after_step(
        &mut self,
        step: u64,
        controllers: &[(usize, Controller)],
        machines: &[Machine],
        ledger: &mut Ledger,
    ) {
        let mut has_changed = false;
        for (machine, controller) in controllers {
            controller.inspect(|state| {
                let revision = state.cloud.revision;
                if self.revisions.insert(*machine, revision) != Some(revision) {
                    (step, machine, revision).hash(&mut self.trace);
                    self.check_state(state, ledger);
                    has_changed = true;
                }
            });
        }
        let newest = self.digests.keys().next_back().copied();
        ledger.vms.values_mut().for_each(|promise| promise.as_of = promise.as_of.or(newest));
        // A host acts on an order in one step, and its report is committed in a later one.
        for host in machines.iter().flat_map(|machine| &machine.hosts).filter(|_| has_changed) {
            assert_distinct(running_on(host).into_iter().flat_map(|vm| vm.gpu_addresses), "two VMs run on one GPU");
        }
    }

    fn check_state(&mut self, state: &State, ledger: &Ledger) {
        let (revision, mut digest) = (state.cloud.revision, DefaultHasher::new());
        state.export().for_each(|record| record.encode_to_vec().hash(&mut digest));
        let first = *self.digests.entry(revision).or_insert(digest.finish());
        assert_eq!(first, digest.finish(), "two controllers had different states at revision {revision}");

        let gpus_of = |has: fn(&gpucloud_state::store::Vm) -> bool| {
            state
                .compute
                .vms
                .all()
                .filter(move |vm| has(vm))
                .flat_map(|vm| vm.gpus.iter().map(|gpu| (&vm.host_id, gpu)))
        };
        assert_distinct(gpus_of(|vm| vm.claim() == Claim::Held), "a GPU has two owners");
        assert_distinct(gpus_of(|vm| vm.claim() != Claim::None && !vm.is_leaving()), "a GPU is promised twice");
        let tags = state.compute.vms.all().filter_map(|vm| vm.spec().disk_mib);
        assert_distinct(
            tags.chain(ledger.refused.iter().copied()),
            "a create made two VMs, or was refused and made one",
        );
        assert!(
            state.cloud.protocol <= state.common_protocol() || !state.is_founded(),
            "a version is in force too soon"
        );

        for (id, promise) in ledger.vms.iter().filter(|(_, promise)| promise.as_of.is_some_and(|at| at <= revision)) {
            match state.compute.vms.require(id) {
                Ok(vm) => {
                    assert!(!promise.is_deleted || vm.state() == VmState::Deleting, "the deletion of {id} is lost")
                }
                Err(_) => assert!(promise.is_being_deleted, "the acknowledged VM {id} is lost"),
            }
        }
    }
}

pub fn converged(world: &World) -> Result<(), String> {
    let require = |holds: bool, what: &str| holds.then_some(()).ok_or_else(|| what.to_owned());
    require(world.ledger.lock().unwrap().users == 0, "a user still waits for an answer")?;
    let (_, leader) = world.leader().ok_or("there is no leader")?;
    let (running, newest) = (world.running_controllers(), world.checks.digests.keys().next_back().copied());
    for machine in &world.controllers {
        let controller =
            running.iter().find(|(number, _)| number == machine).ok_or(format!("m{machine} is not running"))?;
        require(Some(controller.1.inspect(|state| state.cloud.revision)) == newest, &format!("m{machine} is behind"))?;
    }
    let members = leader.members();
    require(members.len() == world.controllers.len() && members.iter().all(|it| it.voter), &format!("{members:?}"))?;
    leader.inspect(|state| {
        require(state.fleet.controllers.all().count() == members.len(), "a controller is still on its way in or out")?;
        let spoken = world.controllers.iter().map(|machine| world.machines[*machine].newest_protocol).min();
        require(Some(state.cloud.protocol) == spoken, "the newest common version is not in force")?;
        for vm in state.compute.vms.all() {
            let is_settled =
                matches!(vm.state(), VmState::Running | VmState::Stopped | VmState::Failed) || vm.is_in_line();
            require(is_settled, &format!("{} is {:?}: {}", vm.id, vm.state(), vm.reason))?;
        }
        for host in world.machines.iter().flat_map(|machine| &machine.hosts) {
            let (id, running) = (host.id().as_str(), running_on(host));
            let known = state.fleet.hosts.require(id).map_err(|_| "a host has not joined")?;
            require(!known.unreachable && known.orphans.is_empty(), &format!("{known:?}"))?;
            let holding =
                state.compute.vms.on_host(id).filter(|vm| vm.claim() == Claim::Held).map(|vm| (&vm.id, &vm.gpus));
            require(
                holding.eq(running.iter().map(|vm| (&vm.id, &vm.gpu_addresses))),
                &format!("{id} runs {running:?}"),
            )?;
        }
        Ok(())
    })
}
