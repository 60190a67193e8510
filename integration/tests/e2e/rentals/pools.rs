//! Tests of who sees, manages and may use a provider's hosts.

use super::{HEADER, Market, text};
use crate::tenants::columns;

#[test]
fn a_pool_is_private_shared_or_public_and_a_vm_lands_there_only_if_it_asks() {
    let market = Market::simulated("--spot-notice 1s");
    market.offer("--price 0.40");
    market.ctl_by("ann", "vm create --gpu a6000").fails(5, "1 host without such a GPU");
    assert_eq!(market.get("ann", "vm create --gpu any")["host"], "own");
    market.ctl_by("ann", "vm create --pool night").fails(1, "only VMs that have a --gpu");
    market.ctl_by("ann", "share create data").ok();
    market.ctl_by("ann", "vm create --pool night --gpu any --share data").fails(1, "--trust-provider allows that");
    market.ctl_by("ann", "volume create data --size 1G --host rig").fails(1, "another party's");

    // A private pool is visible only to its provider and to the tenants that it is shared with.
    market.ctl_by("lab", "pool update night --private --share-with bob").ok();
    for (tenant, hosts, offers) in [("ann", "own", 0), ("bob", "own, rig", 1), ("lab", "own, rig", 1)] {
        assert_eq!(columns(&market.get(tenant, "host list"), &["name"]), hosts);
        assert_eq!(market.get(tenant, "offer list").as_array().unwrap().len(), offers);
    }
    market.ctl_by("ann", "vm create --pool night --gpu a6000").fails(3, "there is no pool");
    assert!(!market.ctl_by("ann", "gpu list").ok().contains("a6000"));
    assert_eq!(market.get("bob", "vm create --pool night --gpu a6000")["host"], "rig");
    assert_eq!(market.get("lab", "vm create --gpu any")["host"], "rig", "its own pool comes first");

    market.ctl_by("lab", "pool delete night -y").fails(1, "still has the host rig");
    market.ctl_by("ann", "pool create night").fails(2, "choose another name");
    market.ctl("tenant delete lab -y").fails(1, "still has");
}

#[test]
fn a_provider_manages_only_its_own_hosts_and_learns_nothing_of_a_renter() {
    let market = Market::simulated("--spot-notice 1s");
    let offer = market.offer("--price 0.40");
    let vm = market.get("ann", "vm create hush --pool night --gpu a6000x2");
    for command in
        ["host cordon own", "gpu quarantine own/sim-00", "join-token create --role host", "pool earnings default"]
    {
        market.ctl_by("lab", command).fails(4, "an operator");
    }
    let of_the_pool = ["host drain rig", "pool rentals night", "join-token create --role host --pool night"];
    for command in of_the_pool.into_iter().chain([&*format!("offer delete {offer} -y")]) {
        market.ctl_by("ann", command).fails(4, "only its provider");
    }
    let seen =
        ["host get rig", "gpu list", "pool get night", "pool rentals", "pool earnings", "events", "usage", "vm list"];
    for shown in seen.map(|command| market.get("lab", command).to_string()) {
        assert!(["hush", "ann", &text(&vm["id"])].iter().all(|secret| !shown.contains(secret)), "{shown}");
    }

    // The provider cannot take back what is rented on demand, but can close its host to new renters.
    market.ctl_by("lab", "vm create --gpu a6000").fails(5, "no capacity");
    market.ctl_by("lab", "gpu reclaim rig/sim-00 -y").fails(1, "on-demand");
    market.ctl_by("lab", "host remove rig --force -y").fails(1, "renters have VMs or disks on it");
    assert_eq!(market.get("lab", "host cordon rig")["cordoned"], true);
    assert!(market.ctl_by("lab", "pool get night").ok().contains("the host rig is cordoned"));
    assert_eq!(market.get("bob", "offer list").to_string(), "[]");
    assert_eq!(market.get("ann", "vm get hush")["state"], "RUNNING");
}

#[test]
fn an_eviction_needs_a_reason_bars_the_renter_and_costs_reliability() {
    let mut market = Market::simulated("--spot-notice 1s");
    market.offer("--price 0.40");
    market.ctl_by("ann", "vm create miner --pool night --gpu a6000").ok();
    let reliability = |market: &Market| market.get("bob", "offer list")[0]["reliability"].as_f64();
    gpucloud_integration::eventually("it has been measured", || reliability(&market) > Some(0.5));
    let rental = text(&market.get("lab", "pool rentals")[0]["id"]);
    market.ctl_by("lab", &format!("pool evict night {rental} --reason ' ' -y")).fails(2, "needs a --reason");
    market.ctl_by("lab", &format!("pool evict night {rental} --reason 'port scans' -y")).ok();
    let stopped = market.get("ann", "vm wait miner --state stopped");
    assert!(
        stopped["reason"] == "evicted by its provider: port scans" && stopped["delete_time"].is_string(),
        "{stopped}"
    );
    market.ctl_by("ann", "vm start miner").fails(1, "may not rent");
    assert!(reliability(&market).is_some_and(|reliability| reliability < 0.01));

    market.add_hosts("again", &format!("{HEADER}\nfresh,a6000,2,16,65536"));
    assert_eq!(market.get("bob", "offer list --min-reliability 50%").to_string(), "[]", "a new host wipes the slate");
    market.ctl_by("lab", "pool update night --readmit").ok();
    assert!(market.get("ann", "vm start miner")["delete_time"].is_null());
}
