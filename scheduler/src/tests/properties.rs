//! What must hold after any sequence of requests and departures. The checks do their own arithmetic, so that they
//! cannot share a mistake with the scheduler.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::*;

const CIRCUIT_WATTS: u32 = 900;
const GPU_WATTS: u32 = 100;

prop_compose! {
    fn any_host()(
        units in vec((1..3usize, 0..2u32, 0..3u32), 0..6),
        is_expensive: bool,
        is_on_circuit: bool,
        limit_watts in option::of(100..700u32),
    ) -> Host {
        let sizes: Vec<_> = units.iter().map(|(size, ..)| *size).collect();
        let mut host = if is_expensive { host("", "h100", 9, &sizes) } else { host("", "t4", 1, &sizes) };
        for (unit, (size, numa_node, switch)) in host.units.iter_mut().zip(units) {
            unit.numa_node = Some(numa_node);
            unit.switch = format!("{numa_node}.{switch}");
            unit.extra_watts = size as u32 * GPU_WATTS;
        }
        host.power = Power { resting_watts: 100, limit_watts, circuit: None };
        if is_on_circuit {
            host.power.circuit = Some(Circuit { name: "one".into(), limit_watts: CIRCUIT_WATTS });
        }
        host
    }
}

prop_compose! {
    fn any_request()(
        gpus in 0..5u32,
        vcpus in 1..20u32,
        memory_mib in 1..40_000u32,
        spot: bool,
        accepts_one_model: bool,
    ) -> Request {
        let request =
            Request { spot, vcpus: Some(vcpus), memory_mib: Some(memory_mib), disk_mib: Some(1), ..on_demand(gpus) };
        if accepts_one_model { only_model("t4", request) } else { request }
    }
}

fn with_distinct_ids(hosts: Vec<Host>) -> Vec<Host> {
    hosts.into_iter().enumerate().map(|(index, host)| Host { id: index.to_string(), ..host }).collect()
}

/// Whether `request` would fit on `host` beside the VMs that `stays` picks.
fn fits(hosts: &[Host], host: &Host, request: &Request, stays: impl Fn(&PlacedVm) -> bool) -> bool {
    let used =
        |host: &Host, amount: fn(&PlacedVm) -> u32| -> u32 { host.vms.iter().filter(|vm| stays(vm)).map(amount).sum() };
    let watts = |host: &Host| host.power.resting_watts + GPU_WATTS * used(host, |vm| vm.gpus.len() as u32);

    // Bit n is set if some free units have exactly n GPUs between them.
    let mut possible_counts = 1u32;
    for unit in &host.units {
        let is_free = !host.vms.iter().any(|vm| stays(vm) && vm.gpus.contains(&unit.gpus[0]));
        if is_free && request.models.contains(unit.models.first().unwrap()) {
            possible_counts |= possible_counts << unit.gpus.len();
        }
    }
    let circuit_watts: u32 = hosts.iter().filter(|other| other.power.circuit.is_some()).map(watts).sum();
    let extra_watts = GPU_WATTS * request.gpus;
    let is_within_host_limit = watts(host) + extra_watts <= host.power.limit_watts.unwrap_or(u32::MAX);
    let is_within_circuit_limit = host.power.circuit.is_none() || circuit_watts + extra_watts <= CIRCUIT_WATTS;

    (possible_counts >> request.gpus) & 1 == 1
        && used(host, |vm| vm.vcpus) + request.vcpus.unwrap() <= host.vcpus
        && used(host, |vm| vm.memory_mib) + request.memory_mib.unwrap() <= host.memory_mib
        && (extra_watts == 0 || (is_within_host_limit && is_within_circuit_limit))
}

fn check_placement(hosts: &[Host], request: &Request, placement: &Placement) {
    let host = hosts.iter().find(|host| host.id == placement.host).unwrap();
    let stays = |vm: &PlacedVm| !placement.victims.contains(&vm.id);
    assert!(fits(hosts, host, request, stays), "the host is overcommitted");

    let overlaps_placement = |gpus: &[String]| gpus.iter().any(|gpu| placement.gpus.contains(gpu));
    let taken_units: Vec<_> = host.units.iter().filter(|unit| overlaps_placement(&unit.gpus)).collect();
    assert_eq!(placement.gpus.len(), request.gpus as usize);
    assert_eq!(host::count_gpus(&taken_units), request.gpus as usize, "a unit is split");
    assert!(!host.vms.iter().any(|vm| stays(vm) && overlaps_placement(&vm.gpus)), "a GPU is given out twice");

    for victim in hosts.iter().flat_map(|host| &host.vms).filter(|vm| !stays(vm)) {
        assert!(!request.spot && !victim.is_on_demand(), "the eviction is not allowed");
        assert!(!fits(hosts, host, request, |vm| stays(vm) || vm.id == victim.id), "the eviction is not needed");
    }
    let fits_without_eviction = hosts.iter().any(|host| fits(hosts, host, request, |_| true));
    assert_eq!(placement.victims.is_empty(), fits_without_eviction);
}

fn check_refusal(hosts: &[Host], request: &Request, refusal: &Refusal) {
    let cannot_be_evicted = |vm: &PlacedVm| request.spot || vm.is_on_demand();
    assert!(!hosts.iter().any(|host| fits(hosts, host, request, cannot_be_evicted)), "the request would have fit");
    assert_eq!(refusal.ruled_out.iter().map(|ruled_out| ruled_out.hosts).sum::<usize>(), hosts.len());
}

proptest! {
    /// Each step is a request, and perhaps the number of an earlier step whose VM then leaves.
    #[test]
    fn nothing_is_overcommitted_split_wrongly_evicted_or_wrongly_refused(
        hosts in vec(any_host(), 1..9),
        steps in vec((any_request(), option::weighted(0.3, 0..60usize)), 1..60),
    ) {
        let mut fleet = fleet_of(&with_distinct_ids(hosts));
        for (number, (request, departure)) in steps.into_iter().enumerate() {
            let request = Request { now_s: number as u64 * 100, ..request };
            let hosts_before: Vec<_> = fleet.hosts().cloned().collect();
            match fleet.place_identical_vms(&[&number.to_string()], &request) {
                Ok(placements) => check_placement(&hosts_before, &request, &placements[0]),
                Err(refusal) => check_refusal(&hosts_before, &request, &refusal),
            }
            for host in hosts_before {
                fleet.remove_vms(&host.id, |vm| vm.is_leaving() || vm.id.parse().ok() == departure);
            }
        }
    }

    #[test]
    fn a_group_is_refused_only_if_its_vms_would_not_fit_one_by_one(
        hosts in vec(any_host(), 1..6),
        request in any_request(),
        vm_count in 2..9usize,
    ) {
        let mut hosts = with_distinct_ids(hosts);
        for host in &mut hosts {
            host.power.circuit = None;
        }
        let mut fleet = fleet_of(&hosts);
        let fit_one_by_one = (0..vm_count).all(|_| fleet.place_identical_vms(&[""], &request).is_ok());

        let mut fleet = fleet_of(&hosts);
        prop_assert_eq!(fleet.place_identical_vms(&vec![""; vm_count], &request).is_ok(), fit_one_by_one);
        prop_assert_eq!(count_vms(&fleet), if fit_one_by_one { vm_count } else { 0 });
    }
}
