//! Tests that a tenant pays for what it can use, and never more than it has agreed to.

use gpucloud_integration::eventually;

use super::{Market, number, text};

#[test]
fn a_stopped_vm_starts_at_a_higher_price_only_with_consent() {
    let market = Market::simulated("");
    let offer = market.offer("--price 1 --disk-price 0.10");
    market.ctl_by("ann", "vm create it --pool night --gpu a6000").ok();
    let restart_after = |change: &str, flags: &str| {
        market.ctl_by("ann", "vm stop it").ok();
        market.ctl_by("lab", &format!("offer update {offer} {change}")).ok();
        market.ctl_by("ann", &format!("vm start it {flags}"))
    };
    restart_after("--price 9", "").fails(5, "gcloudctl vm start it --accept-price 9");
    restart_after("--price 9", "--accept-price 8").fails(5, "--accept-price 9");
    restart_after("--price 9", "--accept-price 9").ok();
    restart_after("--price 2", "").ok();
    restart_after("--price 3", "").fails(5, "--accept-price 3");
    restart_after("--price 2 --disk-price 5", "").fails(5, "--accept-disk-price 5");
    restart_after("--disk-price 5", "--accept-disk-price 5").ok();
}

#[test]
fn a_quarantine_leaves_the_meter_running_and_a_running_rental_can_be_paid_out() {
    let mut market = Market::simulated("");
    market.offer("--price 36");
    let vm = market.get("ann", "vm create it --pool night --gpu a6000x2");
    market.ctl_by("lab", &format!("gpu quarantine rig/{}", text(&vm["gpus"][0]["address"]))).ok();
    let credit = |tenant: &str, field: &str| number(&market.get(tenant, "credit get")[field]);
    let before = credit("ann", "spent_micros");
    eventually("it is billed on", || credit("ann", "spent_micros") > before + 60_000);
    let lines = market.get("ann", "invoice")["lines"].take();
    assert!(lines.as_array().unwrap().iter().all(|line| line["gpus"] == 2), "{lines}");

    assert!(credit("lab", "earnings_micros") > 60_000);
    market.ctl("payout create 0.06 --tenant lab --key first").ok();
    let columns = market.ctl_by("ann", "invoice --csv").ok();
    assert!(columns.lines().next().unwrap().contains(",SkuId,SkuPriceId,"), "{columns}");

    market.start("rig", "host");
    market.start("c1", "up");
    eventually("the host is back", || market.json("host get rig")["state"] == "READY");
    market.ctl_by("ann", "vm stop it").ok();
    assert_eq!(
        market.ctl("events").ok().matches("host.gpu-quarantined").count(),
        1,
        "a restart has repeated the event"
    );
}

#[test]
fn a_budget_bounds_disks() {
    let market = Market::simulated("");
    market.offer("--price 0.01 --disk-price 1");
    market.ctl_by("ann", "budget set 30").ok();
    market.ctl_by("ann", "vm create large --pool night --gpu a6000 --disk 40G").fails(5, "over budget");
    market.ctl_by("ann", "vm create it --pool night --gpu a6000 --disk 20G").ok();
    market.ctl_by("ann", "vm stop it").ok();
    market.ctl_by("ann", "vm update it --disk 40G").fails(5, "over budget");
    market.ctl_by("ann", "budget set 10").fails(1, "rented disks alone");
}
