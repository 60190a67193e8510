//! Tests webhooks, from a real host's network to a server that checks their signatures.

use std::fs;

use gpucloud_integration::{Background, Machines, Outside, eventually, program, run};
use serde_json::Value;

use super::text;
use crate::console::make_certificate;

/// Returns a webhook's messages in order, each as "TYPE ACTION OBJECT". A message that has come twice counts once, as
/// at any receiver.
fn received(cloud: &Machines, name: &str) -> String {
    let lines = fs::read_to_string(cloud.path(&format!("{name}.received"))).unwrap_or_default();
    let mut messages: Vec<Value> = lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    messages.dedup_by_key(|message| message["id"].clone());
    let brief = |message: &Value| {
        [&message["type"], &message["data"]["action"], &message["data"]["object"]].map(text).join(" ")
    };
    Vec::from_iter(messages.iter().map(brief)).join(", ")
}

#[track_caller]
fn await_last(cloud: &Machines, name: &str, last: &str) {
    eventually(&format!("{name} has {last}"), || received(cloud, name).ends_with(last));
}

#[test]
fn signed_messages_arrive_in_order_through_a_failover_and_only_where_the_tenant_may_go() {
    let mut cloud = Machines::on_a_lan();
    for machine in ["c1", "c2", "c3", "h1", "fleet"] {
        cloud.address(machine);
    }
    let lan_machine = Outside::start_as_router(&cloud);
    make_certificate(&cloud, "hooks.example");
    cloud.sh("mount --bind test-ca.pem /etc/ssl/certs/ca-certificates.crt");
    cloud.write("receiver.py", include_str!("receiver.py"));
    run(cloud.command(program("ruff")).args(["check", "receiver.py"])).ok();
    let (_receiver, mut lines) = Background::spawn_with_stdout(cloud.command(program("python3")).arg("receiver.py"));
    assert_eq!(lines.next().as_deref(), Some("ready"));
    let mut cloud = cloud
        .with_controllers("--allow-test-offers --spot-notice 1s --job-retention 10s")
        .with_simulated_hosts("sim,l4,4,16,65536\n");
    cloud.ctl("tenant create acme").ok();
    let ann = cloud.add_user("ann", "acme", "admin");
    let add = |cloud: &Machines, token: &str, name: &str, origin: &str, flags: &str| {
        let secret = cloud.ctl_as(token, &format!("webhook create {name} --url {origin}/{name} {flags}")).ok();
        cloud.write(&format!("{name}.secret"), secret);
    };
    add(&cloud, &ann, "own", "https://hooks.example", "");
    cloud.ctl_as(&ann, "webhook test own").fails(1, "no host of the operator's");
    cloud.start("h1", &format!("host --name h1 --accel tcg --join {}", cloud.join_token("host")));
    cloud.ctl_as(&ann, "webhook test own").ok();

    // A webhook reaches only what its tenant's VMs may reach, and only with a valid certificate.
    for (origin, cause) in [
        (format!("http://{lan_machine}:8080"), "this tenant may not reach"),
        ("http://10.9.0.1:7443".to_owned(), "this tenant may not reach"),
        ("http://localhost:8080".to_owned(), "no VM can reach 127.0.0.1"),
        ("https://another.example".to_owned(), "not valid for name"),
    ] {
        add(&cloud, &ann, "barred", &origin, "");
        cloud.ctl_as(&ann, "webhook test barred").fails(1, cause);
        cloud.ctl_as(&ann, "webhook delete barred -y").ok();
    }
    cloud.ctl_as(&ann, "webhook create all --url https://hooks.example/ --whole-cloud").fails(4, "only an operator");
    cloud.ctl(&format!("tenant update default --allow {lan_machine}")).ok();
    add(
        &cloud,
        &cloud.context().token,
        "all",
        &format!("http://{lan_machine}:8080"),
        "--whole-cloud --on quarantine,host-lost",
    );

    for name in ["busy", "gone"] {
        add(&cloud, &ann, name, "https://hooks.example", "");
    }

    cloud.ctl("offer create --pool default --gpu l4 --price 1").ok();
    cloud.ctl("credit add 10 --tenant acme").ok();
    cloud.ctl("vm create theirs --gpu l4 --spot").ok();
    cloud.ctl("vm preempt theirs").ok();
    cloud.ctl_as(&ann, "vm create one --gpu l4 --spot --count 2").ok();
    await_last(&cloud, "own", "low-credit tenant.run-low acme");

    // Messages wait while the receiver is down, and arrive in order after a failover.
    cloud.write("down", "");
    cloud.ctl_as(&ann, "vm preempt one-1").ok();
    eventually("the failure shows", || cloud.ctl_as(&ann, "webhook list").ok().contains("it answered 503"));
    let gpu = cloud.ctl_as(&ann, "vm get one-2 -o json").json()["gpus"][0]["address"].take();
    cloud.ctl(&format!("gpu quarantine sim/{}", text(&gpu))).ok();
    eventually("the webhook is gone", || cloud.ctl_as(&ann, "webhook list").ok().contains("410 Gone"));
    eventually("the server is busy", || cloud.ctl_as(&ann, "webhook list").ok().contains("it answered 429"));
    cloud.kill(&cloud.leader());
    cloud.sh("rm down");
    await_last(&cloud, "own", "vm.gpu-quarantined one-2");
    cloud.kill("fleet");
    await_last(&cloud, "own", "vm.unreachable one-2");
    assert_eq!(
        received(&cloud, "own"),
        "test webhook.test own, low-credit tenant.run-low acme, preemption vm.notice one-1, \
         quarantine vm.gpu-quarantined one-2, host-lost vm.unreachable one-2"
    );
    await_last(&cloud, "all", "host-lost host.unreachable sim, host-lost vm.unreachable one-2");
    assert!(
        received(&cloud, "all").starts_with("quarantine host.gpu-quarantined sim")
            && received(&cloud, "barred").is_empty()
    );
    cloud.start("fleet", "host");
    cloud.ctl_as(&ann, "job run -d --name old -- true").ok();
    cloud.ctl_as(&ann, "job cancel old").ok();
    await_last(&cloud, "own", "job-ended job.end old, deletion job.deletion-due old");
    // An array counts as one job.
    cloud.ctl_as(&ann, "job run -d --name sweep --array 1-2 -- true").ok();
    cloud.ctl_as(&ann, "job cancel sweep-1 sweep-2").ok();
    eventually("the failure arrives", || received(&cloud, "own").contains("old, job-failed job.end sweep"));

    // A new leader does not know of a pause, so the busy server hears from each leader once.
    assert_eq!(cloud.read("busy.attempts"), "tenant.run-low\n".repeat(2));
    assert_eq!(cloud.read("gone.attempts"), "tenant.run-low\n");
    assert!(!cloud.ctl_as(&ann, "webhook list -o json").ok().contains("/own"));
}
