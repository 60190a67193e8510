mod properties;

use std::sync::Arc;

use super::*;

fn host(id: &str, model: &str, rank: u32, unit_sizes: &[usize]) -> Host {
    let unit = |(index, size): (usize, &usize)| Unit {
        gpus: (0..*size).map(|gpu| format!("{index}.{gpu}")).collect(),
        models: Arc::new([model.to_owned()].into()),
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

fn fleet_of(hosts: &[Host]) -> Fleet {
    replay::Replay::on(hosts.to_vec()).fleet
}

fn place(hosts: &[Host], request: &Request) -> Result<Placement, Refusal> {
    fleet_of(hosts).place(request)
}

fn run(hosts: &mut [Host], id: &str, request: &Request) -> Result<Placement, Refusal> {
    let mut fleet = fleet_of(hosts);
    let placement = fleet.place_together(&[id], request)?.remove(0);
    hosts.clone_from_slice(&fleet.hosts().cloned().collect::<Vec<_>>());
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
    Arc::make_mut(&mut fleet[0].units[0].models).insert("h100".into());
    assert!(place(&fleet, &request(2, false)).is_ok());
    assert!(place(&fleet, &Request { models: vec!["t4".into()], ..request(2, false) }).is_err());
}

#[test]
fn takes_the_tightest_gpus_from_the_smallest_hole() {
    // Two nodes with two switches each, and 6 and 7 are bridged.
    let mut fleet = [host("flat", "t4", 1, &[1; 2]), host("big", "t4", 1, &[1; 8])];
    for (index, unit) in fleet[1].units.iter_mut().enumerate() {
        (unit.numa_node, unit.switch) = (Some(index as u32 / 4), (index / 2).to_string());
        unit.nvlinks.extend((index >= 6).then(|| "bridge".to_owned()));
    }
    let mut take =
        |gpus| run(&mut fleet, "", &Request { vcpus: Some(1), memory_mib: Some(1), ..request(gpus, false) }).unwrap();
    let [pair, one, three, two] = [2, 1, 3, 2].map(&mut take).map(|it| format!("{} {}", it.host, it.gpus.join(" ")));
    assert_eq!([pair, one, three, two], ["big 6.0 7.0", "big 4.0", "big 0.0 1.0 2.0", "flat 0.0 1.0"]);
}

#[test]
fn a_flexible_request_keeps_off_a_model_that_others_need_unless_it_asks_by_price() {
    let cheap = (0..16).map(|n| host(&format!("cheap{n}"), "t4", 1, &[1; 2]));
    let mut fleet: Vec<_> = cheap.chain((0..8).map(|n| host(&format!("dear{n}"), "h100", 9, &[1; 4]))).collect();
    assert!(place(&fleet, &request(1, false)).unwrap().host.starts_with("cheap"));
    (0..24)
        .for_each(|_| drop(run(&mut fleet, "", &Request { models: vec!["t4".into()], ..request(1, false) }).unwrap()));
    assert!(place(&fleet, &request(1, false)).unwrap().host.starts_with("dear"));
    assert!(place(&fleet, &Request { by_price: true, ..request(1, false) }).unwrap().host.starts_with("cheap"));
}

#[test]
fn one_vm_goes_rather_than_two_that_are_worth_more_together() {
    let mut fleet = [host("a", "t4", 1, &[1; 4])];
    for (id, gpus, now_s) in [("pair", 2, 3100), ("x", 1, 3000), ("y", 1, 3000)] {
        run(&mut fleet, id, &Request { now_s, ..request(gpus, true) }).unwrap();
    }
    assert_eq!(place(&fleet, &request(2, false)).unwrap().victims, ["pair"]);
    let guaranteed = |spot_guarantee_s| place(&fleet, &Request { spot_guarantee_s, ..request(2, false) });
    assert_eq!(guaranteed(550).unwrap().victims, ["x", "y"]);
    assert_eq!(guaranteed(700).unwrap_err().obstacles, [(Obstacle::Guaranteed, 1)]);
}

#[test]
fn a_circuit_is_never_overdrawn_and_a_spot_vm_on_any_of_its_hosts_gives_way() {
    let mut fleet = [host("a", "t4", 1, &[1; 2]), host("b", "h100", 9, &[1; 2])];
    for host in &mut fleet {
        host.power = Power {
            resting_watts: 200,
            limit_watts: None,
            circuit: Some(Circuit { name: "garage".into(), limit_watts: 1100 }),
        };
        host.units.iter_mut().for_each(|unit| unit.extra_watts = 300);
    }
    assert_eq!(run(&mut fleet, "spot", &request(2, true)).unwrap().host, "a");
    let refusal = place(&fleet, &request(1, true)).unwrap_err();
    assert_eq!((refusal.obstacles[0], refusal.free_gpus.len()), ((Obstacle::Power { free_watts: 100 }, 1), 0));
    let placement = run(&mut fleet, "firm", &Request { models: vec!["h100".into()], ..request(1, false) }).unwrap();
    assert_eq!((placement.host.as_str(), fleet[0].occupants[0].standing), ("b", Standing::Leaving));
}

#[test]
fn a_held_host_takes_only_what_cannot_delay_its_waiter() {
    let mut hosts = [host("busy", "t4", 1, &[1; 4]), host("nearly", "t4", 1, &[1; 4])];
    run(&mut hosts, "full", &request(4, false)).unwrap();
    run(&mut hosts, "brief", &Request { lifetime_s: Some(100), ..request(1, false) }).unwrap();
    let (mut fleet, large) = (fleet_of(&hosts), Request { vcpus: Some(30), memory_mib: Some(1), ..request(4, false) });
    assert_eq!(fleet.hold("large", &large, 1, &[]), ["nearly"]);
    let obstacle = |request: Request| fleet.place(&request).err().map(|refusal| refusal.obstacles[0].0);
    let barred = [
        request(1, false),
        Request { lifetime_s: Some(101), ..request(1, false) },
        Request { spot_guarantee_s: 101, ..request(1, true) },
        Request { vcpus: Some(3), ..request(0, false) },
    ];
    assert_eq!(barred.map(obstacle), [Some(Obstacle::Held); 4]);
    let harmless = [request(1, true), Request { lifetime_s: Some(100), ..request(1, false) }, request(0, false)];
    assert_eq!(harmless.map(obstacle), [None; 3]);
    assert_eq!([1, 2, 3].map(|count| fleet.could_ever_place(&large, count)), [true, true, false]);
}

#[test]
fn a_group_takes_one_rack_and_few_hosts_or_nothing() {
    let racked = |(id, gpus): (&str, usize)| Host {
        rack: id[..1].to_owned(),
        offers: [id[..1].to_owned()].into(),
        ..host(id, "t4", 1, &vec![1; gpus])
    };
    let mut fleet = fleet_of(&[("a1", 4), ("b1", 1), ("b2", 2), ("b3", 3)].map(racked));
    let refusal = fleet.place_together(&["x"; 11], &request(1, false)).unwrap_err();
    assert_eq!((refusal.fitting, fleet.hosts().flat_map(|host| &host.occupants).count()), (10, 0));
    let placed = fleet.place_together(&["x"; 5], &request(1, false)).unwrap();
    assert_eq!(placed.iter().map(|it| it.host.as_str()).collect::<Vec<_>>(), ["b3", "b3", "b3", "b2", "b2"]);
}
