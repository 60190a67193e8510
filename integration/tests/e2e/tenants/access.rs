//! Tests of users, tokens, owners, the audit trail and limits, through gcloudctl.

use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateVmRequest, ListVmsRequest, WatchVmRequest};
use gpucloud_client::{Client, Context, call};
use gpucloud_integration::{eventually, run};
use tonic::Code;

use super::{columns, two_tenants};

fn client(token: &str) -> Client {
    Client::new(&Context { token: token.to_owned(), ..Context::default() }).unwrap()
}

#[test]
fn members_change_their_own_and_an_admin_finds_what_they_leave() {
    let mut cloud = two_tenants();
    let boss = cloud.add_user("boss", "acme", "admin");
    let [ann, bob, vic] = [("ann", "member"), ("bob", "member"), ("vic", "viewer")].map(|(name, role)| {
        cloud.ctl_as(&boss, &format!("user add {name} --role {role}")).ok();
        cloud.ctl_as(&boss, &format!("token create --user {name}")).ok()
    });
    // Each role is refused what it may not do.
    cloud.ctl_as(&ann, "vm create train --gpu t4").ok();
    cloud.ctl_as(&bob, "vm stop train").fails(4, "the vm train is ann's");
    cloud.ctl_as(&bob, "vm console train").fails(4, "the vm train is ann's");
    cloud.ctl_as(&bob, "token create --user ann").fails(4, "only an admin");
    cloud.ctl_as(&vic, "vm create mine").fails(4, "your role is viewer");
    cloud.ctl_as(&vic, "vm ssh train").fails(4, "your role is viewer");
    cloud.ctl_as(&boss, "user add root --role operator").fails(4, "only an operator");
    cloud.ctl_as(&boss, "user add ann").fails(2, "has a user \"ann\" already");
    assert_eq!(columns(&cloud.ctl_as(&vic, "vm list -o json").json(), &["name", "owner"]), "train ann");

    cloud.ctl_as(&boss, "user remove ann -y").ok();
    cloud.ctl_as(&ann, "status").fails(4, "revoked");
    // A new user with the same name inherits nothing.
    cloud.ctl_as(&boss, "user add ann").ok();
    cloud.kill();
    cloud.start("");
    assert_eq!(
        columns(&cloud.ctl_as(&boss, "user leftovers -o json").json(), &["kind", "name", "owner"]),
        "vm train ann"
    );
    cloud.ctl_as(&boss, "user give bob vm train").ok();
    cloud.ctl_as(&bob, "vm stop train").ok();
    assert_eq!(cloud.ctl_as(&boss, "user leftovers -o json").ok(), "[]");

    // The audit trail names who did what, and a new tenant with an old name starts with an empty trail.
    let trail = cloud.ctl_as(&vic, "events -n 5 -o json").json();
    assert_eq!(
        columns(&trail, &["user", "action", "object"]),
        "ann vm.create train, boss user.remove ann, boss user.add ann, boss vm.give train, bob vm.stop train"
    );
    cloud.ctl("tenant delete acme -y").fails(1, "still has the vm train");
    cloud.ctl_as(&bob, "vm delete train -y").ok();
    cloud.ctl("tenant delete acme -y").ok();
    cloud.ctl_as(&boss, "status").fails(4, "revoked");
    assert_eq!(
        columns(&cloud.json("events --object acme"), &["tenant", "action"]),
        "acme tenant.create, acme tenant.delete"
    );
    cloud.ctl("tenant create acme").ok();
    assert_eq!(columns(&cloud.json("events --tenant acme"), &["action"]), "tenant.create");
    cloud.ctl("user remove admin -y").fails(1, "the only operator");
}

#[test]
fn an_admin_gains_nothing_from_a_user_who_is_in_other_tenants_too() {
    let cloud = two_tenants();
    let boss = cloud.add_user("boss", "acme", "admin");
    let own = cloud.add_user("pat", "other", "member");
    cloud.ctl("user add pat --tenant acme").ok();
    assert_eq!(columns(&cloud.ctl_as(&own, "tenant list -o json").json(), &["name"]), "acme, other");
    cloud.sh("ssh-keygen -q -t ed25519 -N '' -f own; ssh-keygen -q -t ed25519 -N '' -f planted");
    cloud.ctl_as(&own, "ssh-key add own own.pub").ok();

    // A token that an admin creates for the user is valid only in that admin's tenant.
    let minted = cloud.ctl_as(&boss, "token create --user pat").ok();
    let derived = cloud.ctl_as(&minted, "token create").ok();
    for token in [&minted, &derived] {
        cloud.ctl_as(token, "vm list --tenant other").fails(3, "you have no tenant");
        assert_eq!(cloud.ctl_as(token, "token list -o json").json().as_array().unwrap().len(), 2);
    }
    cloud.ctl_as(&minted, "ssh-key add planted planted.pub").ok();
    let keys = |token| columns(&cloud.ctl_as(token, "ssh-key list -o json").json(), &["name"]);
    assert_eq!([keys(&own), keys(&minted)], ["own", "planted"]);

    // The name of another tenant's user is free, and leads to a new user.
    cloud.add_user("sam", "other", "member");
    cloud.ctl_as(&boss, "user add sam").ok();
    let sam = cloud.ctl_as(&boss, "token create --user sam").ok();
    assert_eq!(columns(&cloud.ctl_as(&sam, "tenant list -o json").json(), &["name"]), "acme");
    cloud.ctl("token create --user sam").fails(2, "add --tenant");

    // An admin has no power over an operator, and removes a user only from its own tenant.
    cloud.ctl("user add admin --tenant acme --role admin").fails(2, "is an operator of the cloud");
    cloud.ctl("user add admin --tenant acme --role operator").ok();
    cloud.ctl_as(&boss, "token create --user admin").fails(4, "is an operator");
    cloud.ctl_as(&boss, "user remove admin -y").fails(4, "is an operator");
    cloud.ctl_as(&boss, "user remove pat -y").ok();
    cloud.ctl_as(&minted, "status").fails(4, "revoked");
    assert_eq!(columns(&cloud.ctl_as(&own, "tenant list -o json").json(), &["name"]), "other");
}

#[tokio::test]
async fn a_token_ends_with_its_streams_when_it_expires_or_is_revoked() {
    let cloud = two_tenants();
    let ann = cloud.add_user("ann", "acme", "member");
    cloud.ctl_as(&ann, "vm create it").ok();
    cloud.ctl_as(&ann, "token create --ttl never").fails(4, "outlasts");
    let second = cloud.ctl_as(&ann, "token create -o json").json();
    let brief = cloud.ctl("token create --user ann --ttl 5s").ok();
    let mut watches = Vec::new();
    for token in [&brief, second["token"].as_str().unwrap(), &ann] {
        let mut watch =
            call!(client(token), VmServiceClient.watch_vm, WatchVmRequest { vm: "it".into() }).await.unwrap();
        watch.message().await.unwrap();
        watches.push(watch);
    }
    let mut end_of = async |index: usize| watches[index].message().await.unwrap_err().message().to_owned();
    cloud.ctl_as(&ann, &format!("token revoke -y {}", second["id"].as_str().unwrap())).ok();
    assert!(end_of(1).await.contains("revoked"));
    assert!(end_of(0).await.contains("expired"));
    cloud.ctl_as(&brief, "status").fails(4, "expired");
    assert_eq!(columns(&cloud.ctl_as(&ann, "token list -o json").json(), &["user", "current"]), "ann true");
    cloud.ctl("user update ann --role viewer --tenant acme").ok();
    assert!(end_of(2).await.contains("role in this tenant has changed"));
}

#[test]
fn login_keeps_contexts() {
    let cloud = two_tenants();
    let ann = cloud.add_user("ann", "acme", "member");
    let bob = cloud.add_user("bob", "other", "viewer");
    let ctl = |arguments: &str| run(&mut cloud.program_command("gcloudctl", arguments));
    ctl("status").fails(4, "gcloudctl login");
    ctl(&format!("login {}", &ann[..50])).fails(2, "cut short");
    ctl(&format!("login {ann}")).ok();
    cloud.write("mailed", format!("\u{feff}{}\r\n{}\r\n", &bob[..60], &bob[60..]));
    run(cloud
        .program_command("gcloudctl", "login - --name work")
        .stdin(std::fs::File::open(cloud.path("mailed")).unwrap()))
    .ok();
    assert_eq!(columns(&ctl("context list -o json").json(), &["name", "current"]), "ann-acme false, work true");
    assert_eq!(ctl("status -o json").json()["role"], "VIEWER");
    ctl("context use home").fails(3, "there is no context");
    ctl("context use ann-acme").ok();
    cloud.ctl("user remove bob --tenant other -y").ok();
    ctl(&format!("login {bob} --name ann-acme")).fails(4, "revoked");
    assert_eq!(ctl("status -o json").json()["user"], "ann");
    assert_eq!(cloud.sh("stat -c %a .config/gcloudctl/config.toml"), "600");
}

#[tokio::test]
async fn a_tenant_over_its_limits_is_refused_and_the_others_are_not() {
    let cloud = two_tenants();
    let [loud, quiet] = ["acme", "other"].map(|tenant| cloud.add_user(tenant, tenant, "member"));
    cloud.ctl_as(&loud, "vm create it").ok();
    let flooder = client(&loud);
    let huge = CreateVmRequest { name: "x".repeat(200_000), ..Default::default() };
    assert!(call!(flooder, VmServiceClient.create_vm, huge).await.unwrap_err().message().contains("128 KiB"));

    // The number of open streams is bounded, whatever the rate limit.
    cloud.ctl("tenant update acme --rate 100000").ok();
    let watch = async || call!(flooder, VmServiceClient.watch_vm, WatchVmRequest { vm: "it".into() }).await;
    let mut open = Vec::new();
    for _ in 0..512 {
        open.push(watch().await.unwrap());
    }
    assert_eq!(watch().await.unwrap_err().code(), Code::ResourceExhausted);
    drop(open);
    while watch().await.is_err() {}

    // The rate limit holds back only this tenant's users.
    cloud.ctl("tenant update acme --rate 1").ok();
    let mut served = 0;
    let refusal = loop {
        match call!(flooder, VmServiceClient.list_vms, ListVmsRequest::default()).await {
            Ok(_) => served += 1,
            Err(refusal) => break refusal,
        }
        assert!(served < 1000, "it is never refused");
    };
    assert!(
        refusal.code() == Code::ResourceExhausted && refusal.message().contains("1 requests a second"),
        "{refusal}"
    );
    cloud.ctl_as(&quiet, "vm create mine").ok();
    cloud.ctl("vm list --tenant acme").ok();
    eventually("it is served again", || cloud.ctl_as(&loud, "vm list").succeeded());
}

#[test]
fn the_audit_trail_has_old_and_new_values() {
    let cloud = two_tenants();
    cloud.add_user("ann", "acme", "member");
    for (command, change) in [
        ("user update ann --role admin", "role from member to admin"),
        ("quota set --gpus 4", "GPU limit from none to 4"),
        ("quota set --gpus 8", "GPU limit from 4 to 8"),
    ] {
        cloud.ctl(&format!("--tenant acme {command}")).ok();
        assert_eq!(cloud.json("events -n 1")[0]["detail"], change);
    }
}

#[test]
fn a_host_without_isolation_serves_one_tenant() {
    let cloud = gpucloud_integration::Cloud::emulated_without_root("--name h --emulate-gpus t4 --no-egress");
    cloud.ctl("tenant create other").ok();
    let place = |tenant: &str| cloud.ctl(&format!("--tenant {tenant} vm create --gpu t4 --dry-run"));
    place("default").ok();
    place("other").fails(5, "serves another tenant alone");
    cloud.ctl("host update h --only-tenant other").ok();
    place("other").ok();
    place("default").fails(5, "serves another tenant alone");
}
