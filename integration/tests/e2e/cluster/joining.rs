//! Join tokens and certificates.

use std::thread::sleep;
use std::time::Duration;

use gpucloud_integration::{Cluster, eventually, run};

use super::{TWO_HOSTS, await_ready_hosts, names};

/// The command of a machine with one simulated host of its name.
fn host(cluster: &Cluster, name: &str, token: &str) -> String {
    cluster.write(&format!("{name}.csv"), format!("name,gpu_model,gpus,vcpus,memory_mib\n{name},t4,1,4,4096"));
    format!("host --simulate {name}.csv --join {token}")
}

#[test]
fn a_join_token_works_once_for_its_role_and_its_time() {
    let mut cluster = Cluster::on_a_lan();
    cluster.start("c1", "controller");
    let local =
        run(cluster.on("c1", "gcloudctl", "--config c1/admin.toml join-token create --role host").arg("--ttl=1s"));
    assert!(local.stderr.contains("warning: this token carries only the loopback address"), "{local:?}");
    cluster.start("c1", "controller --listen 0.0.0.0 --advertise 10.9.0.1");
    let once = cluster.ctl("join-token create --role host");
    assert_eq!(once.stderr, "");
    let once = once.ok();

    let refused = |cluster: &mut Cluster, token: &str, code, cause| {
        let command = host(cluster, "late", token);
        run(&mut cluster.gpucloudd("late", &command)).fails(code, cause);
    };
    run(&mut cluster.gpucloudd("late", "host")).fails(2, "this machine is in no cloud yet");
    run(&mut cluster.gpucloudd("late", &format!("controller --join {once}"))).fails(2, "--role controller");
    refused(&mut cluster, &once[..once.len() - 9], 2, "token");
    let api_token = cluster.context().token;
    refused(&mut cluster, &api_token, 2, "join-token create");
    cluster.start("first", &host(&cluster, "first", &once));
    refused(&mut cluster, &once, 1, "has been used");
    // As a service's command line has it at each boot.
    cluster.start("first", &host(&cluster, "first", &once));

    let brief = cluster.json("join-token create --role host --ttl 1s");
    eventually("it has expired", || cluster.list("join-token").iter().all(|token| token["id"] != brief["id"]));
    refused(&mut cluster, brief["token"].as_str().unwrap(), 1, "has expired");
    cluster.ctl("join-token create --role host --ttl 366d").fails(2, "from 1s to 365d");

    let many = cluster.json("join-token create --role host --reusable");
    let (id, token) = (many["id"].as_str().unwrap(), many["token"].as_str().unwrap());
    cluster.start("second", &host(&cluster, "second", token));
    // As it comes out of a mail.
    let (command, pasted) = (host(&cluster, "third", "none"), format!(" {token}\r\n"));
    cluster.write("third.toml", format!("join = {pasted:?}"));
    cluster.start("third", &command.replace("--join none", "--config third.toml"));
    run(&mut cluster.gpucloudd("twin", &format!("host --simulate third.csv --join {token}"))).fails(1, "third");
    let listed = cluster.list("join-token").into_iter().find(|token| token["id"] == id).unwrap();
    assert!(listed["uses"] == 2 && listed["token"] == "", "{listed}");
    cluster.ctl(&format!("join-token delete {id} -y")).ok();
    refused(&mut cluster, token, 1, "deleted");
    assert_eq!(names(&cluster.json("host list")), ["first", "second", "third"]);
}

#[test]
fn certificates_renew_themselves() {
    let mut cluster =
        Cluster::on_loopback().with_controllers("--certificate-lifetime 6s").with_simulated_hosts(TWO_HOSTS);
    cluster.ctl("controller step-down --to c1").ok();
    let valid_for = |seconds| {
        let fetch = "openssl s_client -connect 127.0.0.2:7443 </dev/null 2>/dev/null";
        cluster.sh(&format!("{fetch} | openssl x509 -noout -checkend {seconds} || true"))
    };
    assert_eq!([valid_for(0), valid_for(7)], ["Certificate will not expire", "Certificate will expire"]);
    sleep(Duration::from_secs(8));

    // Every connection that follows is made after the first certificates have expired.
    cluster.start("c2", "controller");
    cluster.kill("c1");
    await_ready_hosts(&cluster, 2);
    cluster.ctl("vm create it --gpu t4").ok();
}
