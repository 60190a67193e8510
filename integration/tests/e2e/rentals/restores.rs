//! Tests of restores in a cloud with rentals. A backup is out of date, so a restore must not act on its tokens or its
//! books.

use std::thread::sleep;
use std::time::Duration;

use gpucloud_integration::{Run, eventually, run};

use super::{Market, number};

fn back_up(market: &Market) {
    market.write("phrase", "open sesame");
    market.ctl("backup cloud.backup --passphrase-file phrase").ok();
}

fn restore(market: &mut Market) -> Run {
    market.kill("c1");
    let restored = run(&mut market.gpucloudd("c1", "restore cloud.backup --passphrase-file phrase --force"));
    market.start("c1", "up");
    eventually("the provider's host is back", || market.json("host get rig")["state"] == "READY");
    restored
}

#[test]
fn a_restore_voids_tokens_says_who_comes_back_and_bills_a_vm_that_has_started_since() {
    let mut market = Market::simulated("");
    market.offer("--price 36");
    let former = market.add_user("former", "default", "operator");
    market.ctl_by("ann", "vm create it --pool night --gpu a6000").ok();
    market.ctl_by("ann", "vm stop it").ok();
    back_up(&market);
    market.ctl("user remove former -y").ok();
    market.ctl_by("ann", "vm start it").ok();

    let report = restore(&mut market).stderr;
    market.ctl_as(&former, "status").fails(4, "does not know the token");
    for part in ["Operators: admin, former", "Tenant ann: credit", "ann-admin: admin", "confirm-restore"] {
        assert!(report.contains(part), "{report}");
    }
    assert!(market.json("status")["warnings"].to_string().contains("the cloud has been restored"));

    market.ctl("--tenant ann vm wait it").ok();
    let spent = || number(&market.json("--tenant ann credit get")["spent_micros"]);
    let before = spent();
    eventually("the adopted VM is billed", || spent() > before + 20_000);
}

#[test]
fn credit_stops_and_timed_deletions_wait_until_the_books_are_confirmed() {
    let mut market = Market::simulated("--spot-notice 1s --job-retention 20s");
    // Ann's credit lasts for 20 s, and the backup lacks her later payment.
    market.offer("--price 18000");
    market.ctl_by("ann", "vm create it --pool night --gpu a6000").ok();
    market.ctl("job run -d --name old --gpu t4 -- true").ok();
    market.ctl("job cancel old").ok();
    back_up(&market);
    market.ctl("credit add 1000000 --tenant ann").ok();

    restore(&mut market).ok();
    eventually("its credit has gone", || {
        number(&market.json("--tenant ann credit get")["balance_micros"]) < -50_000_000
    });
    sleep(Duration::from_secs(2));
    assert_eq!((market.state("it --tenant ann"), market.list("job").len()), ("RUNNING".into(), 1));

    market.ctl("confirm-restore -y").ok();
    market.ctl("--tenant ann vm wait it --state stopped").ok();
    eventually("the job has gone", || market.list("job").is_empty());
    market.ctl("confirm-restore -y").fails(1, "no restore waits");
}
