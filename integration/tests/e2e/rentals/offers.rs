//! Tests of offers: their terms, the search among them, bids, schedules and end dates.

use gpucloud_integration::{Cloud, eventually};
use jiff::{SignedDuration, Timestamp};

use super::{HEADER, Market, number, text};
use crate::tenants::columns;

#[test]
fn prices_are_read_as_people_write_them_and_offers_are_found() {
    let mut market = Market::simulated("--currency eur");
    let offer = market.offer("--price 9");
    for price in ["0.40", "$0.40", "0,40"] {
        assert_eq!(market.get("lab", &format!("offer update {offer} --price {price}"))["price_micros"], "400000");
    }
    for (flags, cause) in [
        ("--price 1,000", "ambiguous"),
        ("--price -0.40", "negative"),
        ("--price 1 --spot-floor 2", "must not be above"),
        ("--price 1 --end 2020-01-01", "in the past"),
        ("--price 1 --schedule nightly", "not part of a schedule"),
        ("--price 1 --time-zone Mars/Olympus", "not a time zone"),
        ("--price 1 --only own", "not in that pool"),
        ("--price 1", "already"),
        ("", "needs a --price"),
    ] {
        market.ctl_by("lab", &format!("offer create --pool night --gpu a6000 {flags}")).fails(2, cause);
    }

    // The list of offers can be sorted and filtered.
    market.add_hosts("more", &format!("{HEADER},gpus_per_nvlink\nlarge,a100-80gb,4,16,65536,2\nsmall,t4,1,16,65536,1"));
    market.ctl_by("lab", "offer create --pool night --gpu a100 --price 1.20 --spot-floor 0.05").ok();
    market.ctl_by("lab", "offer create --pool night --gpu t4 --price 0.10").ok();
    for (flags, hosts) in [
        ("", "small, rig, large"),
        ("--spot", "large, small, rig"),
        ("--sort vram", "large, rig, small"),
        ("--sort model", "large, rig, small"),
        ("--sort nvlink", "large, small, rig"),
        ("--min-vram 24G --max-price 1", "rig"),
        ("--gpu any:3", "large"),
        ("--nvlink", "large"),
        ("--min-scrub verified", ""),
        ("--min-link-width x16", ""),
    ] {
        assert_eq!(columns(&market.get("ann", &format!("offer list {flags}")), &["host"]), hosts, "{flags}");
    }
    assert!(market.ctl_by("ann", "vm create --pool night --gpu a6000x2 --dry-run").ok().contains("0.80 EUR an hour"));
    assert_eq!(market.get("ann", "vm create --pool night --gpu any --min-vram 24G")["host"], "rig");
    market.ctl_by("ann", "vm create --pool night --gpu a100 --max-price 1").fails(5, "above its --max-price");

    // A simulated host can be offered only with --allow-test-offers.
    let plain = Cloud::simulated("a,t4,1,4,4096", "");
    plain.ctl("offer create --pool default --gpu t4 --price 1").fails(1, "--allow-test-offers");
}

/// This test follows the example in docs/rentals.md.
#[test]
fn a_bid_wins_by_the_margin_and_after_the_minimum_run_time_and_pays_the_bid_that_it_displaced() {
    let mut market = Market::simulated("--spot-notice 1s --spot-min-runtime 1h");
    let offer = market.offer("--price 1 --spot-floor 0.20");
    let bid = |name: &str, gpus: u32, price: &str| {
        format!("vm create {name} --pool night --gpu a6000x{gpus} --spot --max-price {price}")
    };
    market.ctl_by("ann", &bid("low", 1, "0.19")).fails(5, "above its --max-price");
    for (name, price) in [("low", "0.30"), ("high", "0.50")] {
        assert_eq!(market.get("ann", &bid(name, 1, price))["terms"]["price_micros"], "200000");
    }
    market.ctl_by("bob", &bid("early", 2, "0.90")).fails(5, "guaranteed run time");

    // Without a guaranteed run time, a bid wins if it is higher by the margin.
    market.start("c1", "up --spot-min-runtime 0s");
    eventually("its host is back", || market.json("status")["ready_hosts"] == 2);
    assert_eq!(market.get("bob", "offer list")[0]["winning_bid_micros"], "330000");
    market.ctl_by("bob", &bid("short", 2, "0.549")).fails(5, "or bid more");
    assert_eq!(market.get("bob", &bid("winner", 2, "0.55"))["terms"]["price_micros"], "500000");
    assert_eq!(market.get("ann", "vm get high")["reason"], "preempted by a higher bid");

    market.ctl_by("lab", &format!("offer update {offer} --price 5 --spot-floor 4")).ok();
    assert_eq!(market.get("bob", "vm get winner")["terms"]["hourly_micros"], "1000000", "its terms are frozen");
    assert_eq!(market.get("ann", "vm create firm --pool night --gpu a6000")["terms"]["price_micros"], "5000000");
}

#[test]
fn a_schedule_is_for_spot_vms_and_an_on_demand_renter_is_warned_of_the_end_date() {
    let market = Market::simulated("--spot-notice 1s --grace-period 1h");
    let hour_in =
        |hours: i64| (Timestamp::now() + SignedDuration::from_hours(hours)).in_tz("Asia/Tokyo").unwrap().hour();
    let hours = |from, to| format!("--schedule {}:00-{}:00 --time-zone Asia/Tokyo", hour_in(from), hour_in(to));
    let offer = market.offer(&format!("--spot-floor 0.10 {}", hours(2, 4)));
    market.ctl_by("ann", "vm create --pool night --gpu a6000 --spot").fails(5, "is closed now");
    market.ctl_by("ann", "vm create owl --pool night --gpu a6000 --spot --queue --no-wait").ok();
    market.ctl_by("lab", &format!("offer update {offer} {}", hours(-1, 2))).ok();
    assert!(market.get("ann", "vm wait owl")["terms"]["end_time"].is_string());
    market.ctl_by("ann", "vm create --pool night --gpu a6000").fails(5, "only for --spot");
    market.ctl_by("ann", "vm delete owl -y").ok();

    // A rental runs until its end date although the offer is withdrawn, and its files can be fetched afterwards.
    let end = Timestamp::now() + SignedDuration::from_secs(20);
    market.ctl_by("lab", &format!("offer update {offer} --schedule none --price 1 --end {end}")).ok();
    market.ctl_by("ann", "vm create firm --pool night --gpu a6000").ok();
    market.ctl_by("lab", &format!("offer delete {offer} -y")).ok();
    let stopped = market.get("ann", "vm wait firm --state stopped");
    assert!(Timestamp::now() >= end && stopped["reason"] == "its rental has reached its end date", "{stopped}");
    assert!(market.ctl_by("ann", "events --object firm").ok().contains("its rental ends at"));
    assert!(text(&stopped["warnings"][0]).contains("--for-files"), "{stopped}");

    let reader = market.get("ann", "vm start firm --for-files");
    assert!(reader["state"] == "RUNNING" && reader["gpus"][0].is_null() && number(&reader["vcpus"]) == 1, "{reader}");
}
