//! What must hold after every step, and once all faults have healed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash};

use gpucloud_api::link::{Holdings, VmOrder};
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_controlplane::Controller;
use gpucloud_state::State;
use gpucloud_state::proto::Vm;
use gpucloud_state::proto::vm::Claim;

use crate::machine::Machine;
use crate::snapshot::Snapshot;
use crate::users::History;
use crate::workloads::{clusters, jobs, rentals, volumes};
use crate::world::World;

#[derive(Default)]
pub struct Checks {
    /// The digest of every state that any controller has ever had, by revision.
    digests: BTreeMap<u64, u64>,
    /// The revision that each controller had at the last step, by its machine.
    revisions: BTreeMap<usize, u64>,
    /// The state with the highest revision so far.
    newest: Snapshot,
    volume_copies: volumes::Copies,
    pub stopwatch: rentals::Stopwatch,
    /// A hash of when each controller reached each revision. Two runs of a seed must agree on it.
    pub trace: DefaultHasher,
}

/// What each host has by its own account, by the host's id.
fn holdings_of(machines: &[Machine]) -> BTreeMap<String, Holdings> {
    machines.iter().flat_map(Machine::holdings).collect()
}

fn running_vms(holdings: &Holdings) -> impl Iterator<Item = &VmOrder> {
    holdings.vms.iter().filter(|vm| vm.active).filter_map(|vm| vm.order.as_ref())
}

fn assert_distinct<T: Ord + Debug>(items: impl Iterator<Item = T>, fault: &str) {
    let mut seen = BTreeSet::new();
    for item in items {
        assert!(seen.replace(item).is_none(), "{fault}: {seen:?}");
    }
}

impl Checks {
    pub fn after_step(
        &mut self,
        step: u64,
        controllers: &[(usize, Controller)],
        machines: &[Machine],
        history: &mut History,
    ) {
        let mut has_changed = false;
        for (machine, controller) in controllers {
            controller.read_state(|state| {
                let revision = state.cloud.revision;
                if self.revisions.insert(*machine, revision) != Some(revision) {
                    (step, machine, revision).hash(&mut self.trace);
                    self.check_state(state, history);
                    has_changed = true;
                }
            });
        }
        for acknowledged in history.vms.values_mut().chain(history.objects.values_mut()) {
            acknowledged.as_of.get_or_insert(self.newest.cloud.revision);
        }
        self.stopwatch.count_step(&self.newest);

        // A host acts on an order in one step, and its report is committed in a later one.
        if has_changed {
            let hosts = holdings_of(machines);
            for holdings in hosts.values() {
                assert_distinct(running_vms(holdings).flat_map(|vm| &vm.gpu_addresses), "two VMs run on one GPU");
            }
            self.volume_copies.check(&hosts, history);
        }
    }

    fn check_state(&mut self, state: &State, history: &History) {
        let snapshot = Snapshot::of(state);
        let revision = snapshot.cloud.revision;
        let first = *self.digests.entry(revision).or_insert(snapshot.digest);
        assert_eq!(first, snapshot.digest, "two controllers had different states at revision {revision}");
        let is_too_soon = state.is_created() && snapshot.cloud.protocol > state.fleet.common_protocol();
        assert!(!is_too_soon, "a protocol version is in force before all controllers speak it");

        check_gpus(&snapshot);
        check_saved_memory(&snapshot);
        check_acknowledged(&snapshot, history);
        jobs::check(&snapshot);
        volumes::check(&snapshot);
        rentals::check(&snapshot, history);
        clusters::check(&snapshot);
        if revision > self.newest.cloud.revision {
            self.newest = snapshot;
        }
    }
}

fn check_gpus(snapshot: &Snapshot) {
    fn gpus(vm: &Vm) -> impl Iterator<Item = (&String, &String)> {
        vm.gpus.iter().map(|gpu| (&vm.host_id, gpu))
    }
    let holding = snapshot.vms.iter().filter(|vm| vm.claim() == Claim::Held);
    assert_distinct(holding.flat_map(gpus), "a GPU has two owners");
    let is_leaving = |vm: &Vm| matches!(vm.state(), VmState::Stopping | VmState::Preempting | VmState::Deleting);
    let staying = snapshot.vms.iter().filter(|vm| vm.claim() != Claim::None && !is_leaving(vm));
    assert_distinct(staying.flat_map(gpus), "a GPU is promised twice");
}

fn check_saved_memory(snapshot: &Snapshot) {
    for vm in &snapshot.vms {
        match vm.state() {
            VmState::Suspended => {
                assert!(vm.saved.is_some() && vm.claim() == Claim::None && !vm.host_id.is_empty(), "{vm:?}")
            }
            VmState::Running | VmState::Stopped => assert!(vm.saved.is_none(), "saved memory is out of date: {vm:?}"),
            _ => {}
        }
    }
}

/// What the cloud has acknowledged must be in every later state, and what it has refused in none.
fn check_acknowledged(snapshot: &Snapshot, history: &History) {
    let tags = snapshot.vms.iter().filter_map(|vm| vm.spec.as_ref()?.disk_mib);
    assert_distinct(tags.chain(history.refused.iter().copied()), "a create made two VMs, or was refused and made one");
    for (id, acknowledged) in history.vms.iter().chain(&history.objects) {
        if acknowledged.as_of.is_none_or(|revision| revision > snapshot.cloud.revision) {
            continue;
        }
        assert!(acknowledged.is_being_deleted || snapshot.has(id), "{id} was acknowledged, and is lost");
        let is_alive = snapshot.vms.iter().any(|vm| vm.id == *id && vm.state() != VmState::Deleting);
        assert!(!(acknowledged.is_deleted && is_alive), "the deletion of {id} is lost");
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}

/// Returns what is still not as it must be in a cloud without faults.
pub fn converged(world: &World) -> Result<(), String> {
    let history = world.history.lock().unwrap();
    require(history.users == 0, "a user still waits for an answer")?;
    controllers_agree(world)?;

    let newest = &world.checks.newest;
    for vm in &newest.vms {
        let is_in_queue = vm.state() == VmState::Queued && vm.claim() == Claim::None && vm.queue_time_ms != 0;
        let is_at_rest =
            matches!(vm.state(), VmState::Running | VmState::Stopped | VmState::Suspended | VmState::Failed);
        // Under protocol 1, a group keeps its other reservations when one member goes back to the queue. That version's
        // commands must do what its release does.
        let has_member_in_queue =
            || newest.vms.iter().any(|member| vm.group_ids.contains(&member.id) && member.claim() == Claim::None);
        let waits_for_group = newest.cloud.protocol == 1 && vm.claim() == Claim::Reserved && has_member_in_queue();
        require(
            is_at_rest || is_in_queue || waits_for_group,
            &format!("{} is {:?}: {}", vm.id, vm.state(), vm.reason),
        )?;
    }
    let hosts = holdings_of(&world.machines);
    for (id, holdings) in &hosts {
        let known = newest.hosts.iter().find(|host| host.id == *id).ok_or("a host has not joined")?;
        require(known.inventory.as_ref().is_some_and(|inventory| !inventory.gpus.is_empty()), "a host has not linked")?;
        require(!known.unreachable && known.orphans.is_empty(), &format!("{known:?}"))?;
        let recorded = newest.vms.iter().filter(|vm| vm.host_id == *id && vm.claim() == Claim::Held);
        let running = running_vms(holdings).map(|vm| (&vm.id, &vm.gpu_addresses));
        require(running.eq(recorded.map(|vm| (&vm.id, &vm.gpus))), &format!("{id} has {:?}", holdings.vms))?;
    }
    jobs::settled(newest)?;
    volumes::settled(newest, &hosts)?;
    rentals::settled(newest, &history)?;
    clusters::settled(newest)
}

fn controllers_agree(world: &World) -> Result<(), String> {
    let (_, leader) = world.leader().ok_or("there is no leader")?;
    let cloud = &world.checks.newest.cloud;
    let running = world.running_controllers();
    for machine in &world.controllers {
        let (_, controller) =
            running.iter().find(|(number, _)| number == machine).ok_or(format!("m{machine} is not running"))?;
        require(
            controller.read_state(|state| state.cloud.revision) == cloud.revision,
            &format!("m{machine} is behind"),
        )?;
    }
    let members = leader.members();
    let all_vote = members.len() == world.controllers.len() && members.iter().all(|member| member.voter);
    require(all_vote, &format!("{members:?}"))?;
    let recorded = leader.read_state(|state| state.fleet.controllers.all().count());
    require(recorded == members.len(), "a controller is still on its way in or out")?;
    let spoken = world.controllers.iter().map(|machine| world.machines[*machine].newest_protocol).min();
    require(Some(cloud.protocol) == spoken, "the newest common version is not in force")
}
