//! What holds after any sequence of requests and departures, checked by arithmetic that shares nothing with the scheduler.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::*;

const CIRCUIT_WATTS: u32 = 900;
const GPU_WATTS: u32 = 100;

fn any_host() -> impl Strategy<Value = Host> {
    (vec((1..3usize, 0..2u32, 0..3u32), 0..6), any::<[bool; 2]>(), option::of(100..700u32)).prop_map(
        |(units, [dear, wired], limit_watts)| {
            let sizes: Vec<_> = units.iter().map(|(size, ..)| *size).collect();
            let mut host = if dear { host("", "h100", 9, &sizes) } else { host("", "t4", 1, &sizes) };
            for (unit, (size, node, switch)) in host.units.iter_mut().zip(units) {
                (unit.numa_node, unit.switch, unit.extra_watts) =
                    (Some(node), format!("{node}.{switch}"), size as u32 * GPU_WATTS);
            }
            let circuit = wired.then(|| Circuit { name: "one".into(), limit_watts: CIRCUIT_WATTS });
            Host { power: Power { resting_watts: 100, limit_watts, circuit }, ..host }
        },
    )
}

fn any_request() -> impl Strategy<Value = Request> {
    (0..5u32, 1..20u32, 1..40_000u32, any::<[bool; 2]>()).prop_map(|(gpus, vcpus, memory_mib, [spot, is_choosy])| {
        let mut request =
            Request { vcpus: Some(vcpus), memory_mib: Some(memory_mib), disk_mib: Some(1), ..request(gpus, spot) };
        request.models.truncate(if is_choosy { 1 } else { 2 });
        request
    })
}

/// Whether the request would fit on `host` beside the VMs that `stays` picks.
fn fits(hosts: &[Host], host: &Host, request: &Request, stays: impl Fn(&Occupant) -> bool) -> bool {
    let sum =
        |host: &Host, part: fn(&Occupant) -> u32| host.occupants.iter().filter(|it| stays(it)).map(part).sum::<u32>();
    let watts = |host: &Host| host.power.resting_watts + GPU_WATTS * sum(host, |it| it.gpus.len() as u32);
    let is_free = |unit: &&Unit| !host.occupants.iter().any(|it| stays(it) && it.gpus.contains(&unit.gpus[0]));
    let free = host.units.iter().filter(is_free).filter(|unit| request.models.contains(unit.models.first().unwrap()));
    let reachable_counts = free.fold(1u32, |counts, unit| counts | counts << unit.gpus.len());
    let wired = hosts.iter().filter(|other| other.power.circuit.is_some()).map(watts).sum::<u32>();
    let more = GPU_WATTS * request.gpus;
    reachable_counts >> request.gpus & 1 == 1
        && sum(host, |it| it.vcpus) + request.vcpus.unwrap() <= host.vcpus
        && sum(host, |it| it.memory_mib) + request.memory_mib.unwrap() <= host.memory_mib
        && (more == 0 || watts(host) + more <= host.power.limit_watts.unwrap_or(u32::MAX))
        && (more == 0 || host.power.circuit.is_none() || wired + more <= CIRCUIT_WATTS)
}

fn check_placement(hosts: &[Host], request: &Request, placement: &Placement) {
    let host = hosts.iter().find(|host| host.id == placement.host).unwrap();
    let stays = |it: &Occupant| !placement.victims.contains(&it.id);
    assert!(fits(hosts, host, request, stays), "it overcommits");
    let taken: Vec<_> =
        host.units.iter().filter(|unit| unit.gpus.iter().any(|gpu| placement.gpus.contains(gpu))).collect();
    assert_eq!([placement.gpus.len(), host::count_gpus(&taken)], [request.gpus as usize; 2], "it splits a unit");
    assert!(!host.occupants.iter().any(|it| stays(it) && it.gpus.iter().any(|gpu| placement.gpus.contains(gpu))));
    for victim in hosts.iter().flat_map(|host| &host.occupants).filter(|it| !stays(it)) {
        assert!(!request.spot && !victim.is_firm(), "it evicts what it must not");
        assert!(!fits(hosts, host, request, |it| stays(it) || it.id == victim.id), "it evicts in vain");
    }
    assert_eq!(placement.victims.is_empty(), hosts.iter().any(|host| fits(hosts, host, request, |_| true)));
}

proptest! {
    #[test]
    fn nothing_is_overcommitted_split_wrongly_evicted_or_wrongly_refused(
        hosts in vec(any_host(), 1..9),
        steps in vec((any_request(), option::weighted(0.3, 0..60usize)), 1..60),
    ) {
        let mut fleet = fleet_of(&Vec::from_iter(hosts.into_iter().enumerate().map(|(id, host)| Host { id: id.to_string(), ..host })));
        for (number, (request, departure)) in steps.into_iter().enumerate() {
            let (request, hosts) = (Request { now_s: number as u64 * 100, ..request }, Vec::from_iter(fleet.hosts().cloned()));
            match fleet.place_together(&[&number.to_string()], &request) {
                Ok(placements) => check_placement(&hosts, &request, &placements[0]),
                Err(refusal) => {
                    prop_assert!(!hosts.iter().any(|host| fits(&hosts, host, &request, |it| request.spot || it.is_firm())));
                    prop_assert_eq!(refusal.obstacles.iter().map(|(_, count)| count).sum::<usize>(), hosts.len());
                }
            }
            for host in hosts {
                fleet.release(&host.id, |it| it.standing == Standing::Leaving || it.id.parse().ok() == departure);
            }
        }
    }

    #[test]
    fn a_group_is_refused_only_if_its_vms_would_not_fit_one_by_one(hosts in vec(any_host(), 1..6), request in any_request(), count in 2..9usize) {
        let unwired = |(id, host): (usize, Host)| Host { id: id.to_string(), power: Power { circuit: None, ..host.power }, ..host };
        let hosts = Vec::from_iter(hosts.into_iter().enumerate().map(unwired));
        let (mut together, mut apart) = (fleet_of(&hosts), fleet_of(&hosts));
        let singly = (0..count).all(|_| apart.place_together(&[""], &request).is_ok());
        prop_assert_eq!(together.place_together(&vec![""; count], &request).is_ok(), singly);
        prop_assert_eq!(together.hosts().flat_map(|host| &host.occupants).count(), if singly { count } else { 0 });
    }
}
