use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn host(id: &str, model: &str, rank: u32, unit_sizes: &[usize]) -> Host {
    let unit = |(index, size): (usize, &usize)| Unit {
        gpus: (0..*size).map(|gpu| format!("{index}.{gpu}")).collect(),
        models: [model.to_owned()].into(),
        rank,
        ..Unit::default()
    };
    Host {
        id: id.to_owned(),
        reachable: true,
        images: vec![String::new()],
        units: unit_sizes.iter().enumerate().map(unit).collect(),
        vcpus: 32,
        memory_mib: 65_536,
        free_disk_mib: Some(100_000),
        share_per_gpu: Sizes { vcpus: 8, memory_mib: 16_384, disk_mib: 0 },
        base_sizes: Sizes { vcpus: 2, memory_mib: 2048, disk_mib: 4096 },
        ..Host::default()
    }
}

fn request(gpus: u32, spot: bool) -> Request {
    Request { gpus, spot, now_s: 3600, models: vec!["t4".into(), "h100".into()], ..Request::default() }
}

fn run(fleet: &mut [Host], id: &str, request: &Request) -> Result<Placement, Refusal> {
    let placement = place(fleet, request)?;
    fleet.iter_mut().find(|host| host.id == placement.host).unwrap().admit(id, request, &placement);
    Ok(placement)
}

#[test]
fn takes_the_cheapest_model_then_the_fullest_host() {
    let fleet = [host("dear", "h100", 9, &[1]), host("large", "t4", 1, &[1; 4]), host("small", "t4", 1, &[1; 2])];
    assert_eq!(place(&fleet, &request(1, false)).unwrap().host, "small");
}

#[test]
fn default_sizes_are_the_gpus_share_or_what_is_free() {
    let mut fleet = [host("a", "t4", 1, &[1; 4])];
    run(&mut fleet, "greedy", &Request { vcpus: Some(29), ..request(1, false) }).unwrap();
    let sizes = place(&fleet, &request(2, false)).unwrap().sizes;
    assert_eq!(sizes, Sizes { vcpus: 3, memory_mib: 32_768, disk_mib: 4096 });
}

#[test]
fn evicts_the_youngest_spot_vm_and_keeps_its_place_for_the_requester() {
    let mut fleet = [host("a", "t4", 1, &[1; 4])];
    run(&mut fleet, "old", &request(2, true)).unwrap();
    let young = run(&mut fleet, "young", &request(2, true)).unwrap();
    fleet[0].occupants[0].standing = Standing::Spot { since_s: 0 };
    assert!(place(&fleet, &request(1, true)).is_err());
    let placement = run(&mut fleet, "urgent", &request(2, false)).unwrap();
    assert_eq!((placement.victims, placement.gpus), (vec!["young".to_owned()], young.gpus));
    assert!(place(&fleet, &request(1, true)).is_err());
}

#[test]
fn nobody_is_evicted_when_disk_is_short() {
    let mut fleet = [host("a", "t4", 1, &[1])];
    run(&mut fleet, "spot", &Request { disk_mib: Some(90_000), ..request(1, true) }).unwrap();
    let refusal = place(&fleet, &Request { disk_mib: Some(20_000), ..request(1, false) }).unwrap_err();
    assert_eq!(refusal.obstacles, [(Obstacle::Disk { free_mib: 10_000 }, 1)]);
}

#[test]
fn a_refusal_says_what_is_free() {
    let fleet = [host("pairs", "t4", 1, &[2, 2]), host("one", "h100", 9, &[1]), host("other", "l4", 2, &[1; 8])];
    let refusal = place(&fleet, &request(3, false)).unwrap_err();
    assert_eq!(refusal.obstacles, [(Obstacle::SplitsAUnit, 1), (Obstacle::TooFewGpus, 1), (Obstacle::NoSuchModel, 1)]);
    assert_eq!(refusal.free_gpus, [("h100".into(), 1), ("l4".into(), 8), ("t4".into(), 4)].into());
}

#[test]
fn a_bridged_pair_stays_with_one_tenant() {
    let mut fleet = [host("a", "t4", 1, &[1; 2])];
    fleet[0].units.iter_mut().for_each(|unit| unit.nvlinks = ["pair".to_owned()].into());
    let by = |tenant: &str, spot| Request { tenant: tenant.into(), ..request(1, spot) };
    run(&mut fleet, "first", &by("ann", true)).unwrap();
    assert!(place(&fleet, &by("ann", true)).is_ok());
    assert!(place(&fleet, &by("bob", true)).unwrap_err().free_gpus.is_empty());
    assert_eq!(place(&fleet, &by("bob", false)).unwrap().victims, ["first"]);
}

#[test]
fn nobody_is_evicted_for_a_card_that_the_requester_may_not_have() {
    let mut fleet = [host("a", "t4", 1, &[1; 2])];
    (fleet[0].units[0].access, fleet[0].units[1].access) = (Access::Nobody, Access::Only("ann".into()));
    let by = |tenant: &str, spot| Request { tenant: tenant.into(), ..request(1, spot) };
    assert_eq!(run(&mut fleet, "first", &by("ann", true)).unwrap().gpus, ["1.0"]);
    assert!(place(&fleet, &by("bob", false)).is_err());
}

#[test]
fn a_unit_of_two_models_goes_only_to_a_request_that_accepts_both() {
    let mut fleet = [host("a", "t4", 1, &[2])];
    fleet[0].units[0].models.insert("h100".into());
    assert!(place(&fleet, &request(2, false)).is_ok());
    assert!(place(&fleet, &Request { models: vec!["t4".into()], ..request(2, false) }).is_err());
}

proptest! {
    #[test]
    fn the_index_places_as_well_as_a_look_at_every_host(
        layouts in vec((vec(1..3usize, 0..6), any::<[bool; 3]>()), 1..6),
        requests in vec((0..4u32, proptest::option::of(1..20u32), any::<bool>()), 1..40),
    ) {
        let layout = |(i, (units, [dear, silent, cordoned])): (usize, &(Vec<_>, [bool; 3]))| Host {
            silent: *silent,
            cordoned: *cordoned && i == 0,
            ..if *dear { host(&i.to_string(), "h100", 9, units) } else { host(&i.to_string(), "t4", 1, units) }
        };
        let (mut hosts, mut fleet): (Vec<_>, _) = (layouts.iter().enumerate().map(layout).collect(), Fleet::default());
        hosts.iter().for_each(|host| fleet.put(host.clone()));
        for (index, (gpus, vcpus, spot)) in requests.into_iter().enumerate() {
            let asked = Request { vcpus, ..request(gpus, spot) };
            let cost = |placed: Placement| fit::on_host(&hosts[placed.host.parse::<usize>().unwrap()], &asked).unwrap().cost;
            prop_assert_eq!(fleet.place(&asked).map(cost), place(&hosts, &asked).map(cost));
            let Ok(placement) = fleet.place(&asked) else { continue };
            fleet.admit(&index.to_string(), &asked, &placement);
            hosts[placement.host.parse::<usize>().unwrap()].admit(&index.to_string(), &asked, &placement);
        }
    }

    #[test]
    fn nothing_is_overcommitted_split_or_wrongly_evicted(
        layouts in vec(vec(1..3usize, 0..6), 1..4),
        requests in vec((0..5u32, 1..20u32, any::<bool>()), 1..30),
    ) {
        let mut fleet: Vec<_> = layouts.iter().enumerate().map(|(i, units)| host(&i.to_string(), "t4", 1, units)).collect();
        for (index, (gpus, vcpus, spot)) in requests.iter().copied().enumerate() {
            let asked = Request { vcpus: Some(vcpus), ..request(gpus, spot) };
            let fits_without_eviction = place(&fleet, &Request { spot: true, ..asked.clone() }).is_ok();
            let Ok(placement) = run(&mut fleet, &index.to_string(), &asked) else { continue };
            prop_assert_eq!(placement.gpus.len(), gpus as usize);
            prop_assert_eq!(placement.victims.is_empty(), fits_without_eviction);
            prop_assert!(placement.victims.iter().all(|victim| requests[victim.parse::<usize>().unwrap()].2));
            for host in &fleet {
                let staying: Vec<_> = host.occupants.iter().filter(|o| o.standing != Standing::Leaving).collect();
                prop_assert!(staying.iter().map(|o| o.vcpus).sum::<u32>() <= host.vcpus);
                prop_assert!(staying.iter().map(|o| o.memory_mib).sum::<u32>() <= host.memory_mib);
                for unit in &host.units {
                    let owners = unit.gpus.iter().map(|gpu| staying.iter().position(|o| o.gpus.contains(gpu)));
                    prop_assert_eq!(owners.collect::<BTreeSet<_>>().len(), 1);
                    prop_assert!(staying.iter().filter(|o| unit.is_used_by(o)).count() <= 1);
                }
            }
        }
    }
}
