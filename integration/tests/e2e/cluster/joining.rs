//! Tests of join tokens and certificates.

use std::thread::sleep;
use std::time::Duration;

use gpucloud_integration::{Machines, eventually, run};

use super::{TWO_HOSTS, await_ready_hosts, names};

/// Returns gpucloudd's arguments for a machine that joins with one simulated host, which has the machine's name.
fn host_arguments(cloud: &Machines, name: &str, token: &str) -> String {
    cloud.write(&format!("{name}.csv"), format!("name,gpu_model,gpus,vcpus,memory_mib\n{name},t4,1,4,4096"));
    format!("host --simulate {name}.csv --join {token}")
}

#[test]
fn a_join_token_works_once_for_its_role_and_its_time() {
    let mut cloud = Machines::on_a_lan();
    cloud.start("c1", "controller");
    let local = run(cloud
        .command_on("c1", "gcloudctl", "--config c1/admin.toml join-token create --role host")
        .arg("--ttl=1s"));
    assert!(local.stderr.contains("warning: this token carries only the loopback address"), "{local:?}");
    cloud.start("c1", "controller --listen 0.0.0.0 --advertise 10.9.0.1");
    let once = cloud.ctl("join-token create --role host");
    assert_eq!(once.stderr, "");
    let once = once.ok();

    // A token of the wrong role or kind is refused, and so are a damaged token and a used token.
    let refused = |cloud: &mut Machines, token: &str, code, cause| {
        let command = host_arguments(cloud, "late", token);
        run(&mut cloud.gpucloudd("late", &command)).fails(code, cause);
    };
    run(&mut cloud.gpucloudd("late", "host")).fails(2, "this machine is in no cloud yet");
    run(&mut cloud.gpucloudd("late", &format!("controller --join {once}"))).fails(2, "--role controller");
    refused(&mut cloud, &once[..once.len() - 9], 2, "token");
    let api_token = cloud.context().token;
    refused(&mut cloud, &api_token, 2, "join-token create");
    cloud.start("first", &host_arguments(&cloud, "first", &once));
    refused(&mut cloud, &once, 1, "has been used");
    // The machine that used the token may give it again, as a service's command line does at each boot.
    cloud.start("first", &host_arguments(&cloud, "first", &once));

    // An expired token is refused.
    let brief = cloud.json("join-token create --role host --ttl 1s");
    eventually("it has expired", || cloud.list("join-token").iter().all(|token| token["id"] != brief["id"]));
    refused(&mut cloud, brief["token"].as_str().unwrap(), 1, "has expired");
    cloud.ctl("join-token create --role host --ttl 366d").fails(2, "from 1s to 365d");

    // A reusable token works until it is deleted.
    let many = cloud.json("join-token create --role host --reusable");
    let id = many["id"].as_str().unwrap();
    let token = many["token"].as_str().unwrap();
    cloud.start("second", &host_arguments(&cloud, "second", token));
    // The token has whitespace around it, as when it is pasted from a mail.
    let command = host_arguments(&cloud, "third", "none");
    let pasted = format!(" {token}\r\n");
    cloud.write("third.toml", format!("join = {pasted:?}"));
    cloud.start("third", &command.replace("--join none", "--config third.toml"));
    run(&mut cloud.gpucloudd("twin", &format!("host --simulate third.csv --join {token}"))).fails(1, "third");
    let listed = cloud.list("join-token").into_iter().find(|token| token["id"] == id).unwrap();
    assert!(listed["uses"] == 2 && listed["token"] == "", "{listed}");
    cloud.ctl(&format!("join-token delete {id} -y")).ok();
    refused(&mut cloud, token, 1, "deleted");
    assert_eq!(names(&cloud.json("host list")), ["first", "second", "third"]);
}

#[test]
fn certificates_renew_themselves() {
    let mut cloud =
        Machines::on_loopback().with_controllers("--certificate-lifetime 6s").with_simulated_hosts(TWO_HOSTS);
    cloud.ctl("controller step-down --to c1").ok();
    let valid_for = |seconds| {
        let fetch = "openssl s_client -connect 127.0.0.2:7443 </dev/null 2>/dev/null";
        cloud.sh(&format!("{fetch} | openssl x509 -noout -checkend {seconds} || true"))
    };
    assert_eq!([valid_for(0), valid_for(7)], ["Certificate will not expire", "Certificate will expire"]);
    sleep(Duration::from_secs(8));

    // Every connection that follows is made after the first certificates have expired.
    cloud.start("c2", "controller");
    cloud.kill("c1");
    await_ready_hosts(&cloud, 2);
    cloud.ctl("vm create it --gpu t4").ok();
}
