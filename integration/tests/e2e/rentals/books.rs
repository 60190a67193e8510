//! Tests of credit, budgets, payments, statements, and what is not charged.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use gpucloud_integration::{Cloud, Machines, eventually};
use rustix::process::Signal;

use super::{Market, number, text};
use crate::tenants::columns;

/// At this price a GPU costs 1 for each second.
const HIGH_PRICE: &str = "--price 3600";

#[test]
fn credit_that_runs_out_warns_stops_and_after_the_grace_period_deletes() {
    let market = Market::simulated("--spot-notice 2s --grace-period 20s");
    market.offer(HIGH_PRICE);
    market.ctl("credit refund 90 --tenant ann").ok();
    market.ctl_by("ann", "vm create --pool night --gpu a6000").fails(5, "not enough credit");
    market.ctl("credit add 10 --tenant ann").ok();
    market.ctl_by("bob", "budget set 20").ok();
    for tenant in ["ann", "bob"] {
        market.ctl_by(tenant, "vm create vm --pool night --gpu a6000").ok();
    }
    // Each tenant is warned before its VM is stopped, and spends no more than its limit.
    for (tenant, limit) in [("ann", "credit"), ("bob", "budget for this month")] {
        let stopped = market.get(tenant, "vm wait vm --state stopped");
        assert_eq!(text(&stopped["reason"]), format!("its tenant's {limit} has run out"));
        let events = market.ctl_by(tenant, "events").ok();
        let [warned, noticed] =
            [&format!("{limit} runs out within"), "vm.notice"].map(|text| events.find(text).expect(text));
        assert!(warned < noticed, "{events}");
        assert!((1..=20_000_000).contains(&number(&market.get(tenant, "credit get")["spent_micros"])));
    }
    market.ctl_by("bob", "vm start vm").fails(5, "over budget");
    // The same warning is shown once an hour, and the commands above have had it.
    market.sh("rm -f ./*/.cache/gcloudctl/warnings");
    let next_command = market.ctl_by("ann", "ssh-key list");
    assert!(next_command.stderr.contains("the vm vm will be deleted"), "{next_command:?}");
    eventually("ann's disk is deleted", || market.get("ann", "vm list")[0].is_null());
    let events = market.ctl_by("ann", "events").ok();
    let [warned, deleted] = ["vm.deletion-due", "its grace period is over"].map(|text| events.find(text).expect(text));
    assert!(warned < deleted, "{events}");
    market.ctl_by("bob", "budget set none").ok();
    market.ctl_by("bob", "vm start vm").ok();
}

#[test]
fn payments_act_once_and_the_statements_agree() {
    let market = Market::simulated("--platform-fee 25%");
    market.offer(&format!("{HIGH_PRICE} --disk-price 1"));
    market.ctl_by("ann", "credit add 5").fails(4, "only an operator");
    market.ctl("credit add -5 --tenant ann").fails(2, "negative");
    market.ctl("credit add 99 --tenant ann --key first").fails(2, "a different payment");
    // Six payments at once with the same key act once.
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| market.ctl("credit add 900 --tenant ann --key k --reference pi_1").ok());
        }
    });
    assert_eq!(market.get("ann", "credit get")["balance_micros"], "1000000000");

    // The invoice, the usage report and the CSV export have the same total.
    market.ctl_by("ann", "vm create 1e5 --pool night --gpu a6000x2 --disk 100G").ok();
    eventually("it has cost something", || number(&market.get("ann", "credit get")["spent_micros"]) > 0);
    market.ctl_by("ann", "vm delete 1e5 -y").ok();
    let invoice = market.get("ann", "invoice");
    let total = number(&invoice["total_micros"]);
    let [gpus, disk] = [0, 1].map(|line| &invoice["lines"][line]);
    assert_eq!(total, number(&gpus["seconds"]) * 2_000_000 + number(&disk["seconds"]) * 100_000_000 / (730 * 3600));
    assert_eq!(columns(&invoice["payments"], &["amount_micros", "reference"]), "100000000 , 900000000 pi_1");
    assert_eq!(number(&market.json("usage --by tenant")[0]["cost_micros"]), total);
    assert_eq!(market.get("bob", "usage").to_string(), "[]");

    let export = market.ctl_by("ann", "invoice --csv").ok();
    let rows: Vec<BTreeMap<String, String>> =
        csv::Reader::from_reader(export.as_bytes()).deserialize().map(Result::unwrap).collect();
    let billed = rows.iter().map(|row| gpucloud_common::money::parse_money(&row["BilledCost"]).unwrap());
    assert_eq!(billed.sum::<i64>(), total);
    assert!(rows.iter().all(|row| row["ResourceName"] == "'1e5" && row["ChargePeriodStart"] < row["ChargePeriodEnd"]));
    assert_eq!(market.ctl("usage --csv").ok(), export);
    assert_eq!(market.ctl("invoice --csv").ok().lines().count(), 1, "that is the operator's own");

    // The provider earns that total less the platform's fee.
    market.ctl_by("lab", "pool update night --tariff 0,30 --hardware-cost 9000").ok();
    let estimated = market.get("lab", "pool earnings");
    let measured = market.get("lab", "pool earnings --kwh 2");
    assert!(estimated["kwh_source"] == "ESTIMATED" && estimated["occupancy"].as_f64() > Some(0.0), "{estimated}");
    let earned = total - number(&measured["fee_micros"]);
    assert!((earned - total * 3 / 4).abs() <= 2 && measured["payback_days"].as_f64() > Some(0.0), "{measured}");
    assert_eq!([&measured["revenue_micros"], &measured["profit_micros"]].map(number), [total, earned - 600_000]);

    // A payout acts once, and the ledger's outside account mirrors all payments and payouts.
    market.ctl("payout create 100000 --tenant lab").fails(1, "its unpaid earnings are only");
    let pay = || number(&market.json("payout create 1 --tenant lab --key june --reference tr_1")["earnings_micros"]);
    assert_eq!([pay(), pay()], [earned - 1_000_000; 2]);
    let ledger = market.json("ledger");
    let postings = ledger.as_array().unwrap().iter().flat_map(|entry| entry["postings"].as_array().unwrap());
    let outside =
        postings.filter(|posting| posting["account"] == "outside").map(|posting| number(&posting["amount_micros"]));
    assert_eq!(outside.sum::<i64>(), -1_099_000_000);
}

#[test]
fn a_silent_host_earns_nothing_and_a_failover_bills_nothing_twice() {
    let mut market = Market::on_cloud(Machines::on_loopback().with_controllers("--allow-test-offers")).with_rig();
    market.offer("--price 3.60");
    let start = Instant::now();
    let silence = Duration::from_secs(10);
    market.ctl_by("ann", "vm create vm --pool night --gpu a6000").ok();
    let billed_s = |market: &Market| number(&market.get("ann", "credit get")["spent_micros"]) / 1000;
    let goes_on = |market: &Market| {
        let before = billed_s(market);
        eventually("it is billed", || billed_s(market) > before + 1);
    };
    goes_on(&market);
    market.signal("rig", Signal::STOP);
    thread::sleep(silence);
    market.signal("rig", Signal::CONT);
    let leader = market.leader();
    market.kill(&leader);
    market.leader();
    goes_on(&market);
    assert_eq!(market.json("credit add 100 --tenant bob --key first")["balance_micros"], "100000000");
    market.ctl_by("ann", "vm stop vm").ok();
    let billed = billed_s(&market);
    let most = (start.elapsed() - silence).as_secs();
    assert!(billed as u64 <= most, "{billed} s are billed of {most}");
}

#[test]
fn a_cloud_without_prices_has_usage_all_the_same() {
    let cloud = Cloud::simulated("a,t4,2,16,65536\nb,l4,2,16,65536", "");
    cloud.ctl("tenant create acme").ok();
    let ann = cloud.add_user("ann", "acme", "member");
    assert!(cloud.ctl_as(&ann, "vm create vm --gpu t4x2 -o json").json()["terms"].is_null());
    cloud.ctl("vm create vm --gpu l4").ok();
    let usage = || columns(&cloud.json("usage"), &["tenant", "user", "model", "cost_micros"]);
    eventually("both are counted", || usage() == "acme ann t4 0, default admin l4 0");
    assert_eq!(columns(&cloud.ctl_as(&ann, "usage --by model -o json").json(), &["model"]), "t4");
    assert_eq!(cloud.json("usage --month 2020-01").to_string(), "[]");
    cloud.ctl("usage --from 03/04/2027").fails(2, "not a date");
}

#[test]
fn a_suspended_vm_pays_for_its_disk_and_its_saved_memory_alone() {
    let market = Market::simulated("");
    // At this price a GiB costs 1 for each hour.
    market.offer("--price 2.5 --disk-price 730");
    market.ctl("credit add 1000 --tenant ann").ok();
    let hourly = |command: &str| number(&market.get("ann", command)["terms"]["hourly_micros"]) as f64 / 1e6;
    assert_eq!(hourly("vm create vm --pool night --gpu a6000 --memory 4G --disk 10G"), 12.5);
    assert_eq!(hourly("vm suspend vm"), 14.0);
    let spent = || number(&market.get("ann", "credit get")["spent_micros"]);
    let first = spent();
    eventually("the disk is charged", || spent() > first);
    // Charges grow by whole seconds, and with the GPU or without the memory a second would cost another amount.
    let seconds = (spent() - first) as f64 / (14e6 / 3600.0);
    assert!((seconds - seconds.round()).abs() < 0.001, "{seconds}");
    assert_eq!(hourly("vm start vm"), 12.5);
}
