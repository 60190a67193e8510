//! Decides where VMs go. A request becomes one command, which holds both the request and its placement.

pub mod fleet;
pub mod host_view;
pub mod queue;
mod reasons;
mod ways;

use gpucloud_common::Rejection;
use gpucloud_common::ids::VmId;
use gpucloud_state::State;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{CreateJob, CreateVm, CreateVms, Job, Placement, PriceLimit, StartVm, Vm};

use fleet::Fleet;

pub enum Wish {
    /// Of like VMs, which start together.
    Create(Vec<Vm>),
    Run(Box<Job>, Vec<Vm>),
    Start {
        id: VmId,
        queue: bool,
        for_files: bool,
        accepted_prices: Option<PriceLimit>,
    },
    /// Starts it only if it still waits for a place: its owner may have stopped it meanwhile.
    Replace(VmId),
}

/// The placements, or with `queue` none and what they wait for.
pub fn place_or_wait(
    state: &State,
    fleet: &mut Fleet,
    vms: &[&Vm],
    may_move: bool,
    queue: bool,
) -> Result<(Vec<Placement>, String), Rejection> {
    match fleet.place(state, vms, may_move)? {
        Ok(placements) => Ok((placements, String::new())),
        Err(denial) if queue => Ok((Vec::new(), fleet.check_may_wait(state, vms, denial)?)),
        Err(denial) => Err(denial.into_rejection()),
    }
}

pub fn place_new(state: &State, fleet: &mut Fleet, vms: &[Vm]) -> Result<(Vec<Placement>, String), Rejection> {
    vms.iter().try_for_each(|vm| state.compute.vms.check_name(vm).and_then(|()| state.check_mounts(vm)))?;
    place_or_wait(state, fleet, &Vec::from_iter(vms), false, vms[0].queue_time_ms > 0)
}

fn in_the_queue(cause: &str) -> String {
    if cause.is_empty() { String::new() } else { format!("in the queue; when it came: {cause}") }
}

fn creations(state: &State, fleet: &mut Fleet, vms: &[Vm]) -> Result<Vec<CreateVm>, Rejection> {
    let (placements, cause) = place_new(state, fleet, vms)?;
    let (mut placements, reason) = (placements.into_iter(), in_the_queue(&cause));
    let create =
        |vm: &Vm| CreateVm { vm: Some(Vm { reason: reason.clone(), ..vm.clone() }), placement: placements.next() };
    Ok(vms.iter().map(create).collect())
}

pub fn decide(state: &State, fleet: &mut Fleet, wish: &Wish) -> Result<Action, Rejection> {
    let (id, queue, for_files, only_if_queued, accepted_prices) = match wish {
        Wish::Create(vms) => {
            let mut vms = creations(state, fleet, vms)?;
            return Ok(if vms.len() == 1 {
                Action::CreateVm(vms.remove(0))
            } else {
                Action::CreateVms(CreateVms { vms })
            });
        }
        Wish::Run(job, vms) => {
            state.compute.jobs.check_name(job)?;
            return Ok(Action::CreateJob(CreateJob { job: Some((**job).clone()), vms: creations(state, fleet, vms)? }));
        }
        Wish::Start { id, queue, for_files, accepted_prices } => (id, *queue, *for_files, false, *accepted_prices),
        Wish::Replace(id) => (id, false, false, true, None),
    };
    let stored = state.compute.vms.require(id.as_str())?;
    let vm = &Vm { accepted_prices: accepted_prices.or(stored.accepted_prices), ..stored.clone() };
    // No offer is for a VM without GPUs.
    let is_reader =
        vm.spec().gpu().count == 0 && state.home_of(&vm.id).is_some_and(|it| state.is_foreign(it, &vm.tenant_id));
    let for_files = for_files || is_reader;
    let placed = (vm.needs_place()? && !for_files).then(|| place_or_wait(state, fleet, &[vm], !only_if_queued, queue));
    let (mut placements, cause) = placed.transpose()?.unwrap_or_default();
    Ok(Action::StartVm(StartVm {
        id: vm.id.clone(),
        placement: placements.pop(),
        only_if_queued,
        queue,
        for_files,
        reason: in_the_queue(&cause),
        accepted_prices,
    }))
}
