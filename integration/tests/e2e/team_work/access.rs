//! Tests of who can see and use secrets, and of an operator's view of all tenants.

use crate::tenants::{columns, two_tenants};

#[test]
fn a_secret_is_for_its_owner_or_its_tenant_and_is_never_returned() {
    let cloud = two_tenants();
    let [ann, bo] = ["ann", "bo"].map(|name| cloud.add_user(name, "acme", "member"));
    cloud.write("value", "hunter2-hunter2\n");
    cloud.write("vars.env", "PASSWORD=hunter2-of-a-file\n");
    cloud.ctl_as(&ann, "secret set TOKEN --from-file value").ok();
    cloud.ctl_as(&ann, "secret set TEAM --from-file value --shared").fails(4, "for an admin");
    cloud.ctl("secret set TEAM --from-file value --shared --tenant acme").ok();
    for typed in ["TOKEN hunter2", "TOKEN=hunter2"] {
        let refused = cloud.ctl_as(&ann, &format!("secret set {typed}"));
        assert!(refused.code == Some(2) && !refused.stderr.contains("hunter2"), "{refused:?}");
    }
    let names = |token: &str| columns(&cloud.ctl_as(token, "secret list -o json").json(), &["name"]);
    assert_eq!([names(&ann), names(&bo)], ["TEAM, TOKEN", "TEAM"]);
    cloud.ctl_as(&bo, "vm create --secret TOKEN").fails(3, "you have no secret TOKEN");
    cloud.ctl_as(&bo, "secret delete TEAM -y").fails(3, "an admin can delete it");

    cloud.ctl_as(&ann, "vm create dev --secret TOKEN,TEAM --env-file vars.env").ok();
    for command in ["vm get dev", "secret list", "events"] {
        assert!(!cloud.ctl_as(&ann, &format!("{command} -o json")).ok().contains("hunter2"));
    }
    cloud.sh("grep -rq TOKEN data/controller && ! grep -rq hunter2 data/controller");

    // The VM takes none of Ann's secrets to its next owner.
    cloud.ctl("user remove ann --tenant acme -y").ok();
    assert!(cloud.ctl_as(&bo, "vm get dev").ok().contains("its secret TOKEN is gone"));
}

#[test]
fn an_operator_sees_all_tenants_at_once() {
    let cloud = two_tenants();
    let ann = cloud.add_user("ann", "acme", "admin");
    cloud.ctl_as(&ann, "vm create train --gpu t4").ok();
    cloud.ctl("vm create web --tenant other").ok();
    assert_eq!(columns(&cloud.json("vm list --all-tenants"), &["tenant", "name"]), "acme train, other web");
    assert!(cloud.ctl("user list -A").ok().lines().any(|row| row.starts_with("acme") && row.contains("ann")));
    let nouns =
        "job volume share cluster node-pool image quota webhook secret reservation token queue gpu host pool offer";
    for noun in nouns.split(' ') {
        cloud.ctl(&format!("{noun} list --all-tenants")).ok();
    }
    cloud.ctl_as(&ann, "vm list --all-tenants").fails(4, "only an operator");
    assert_eq!([&cloud.json("status")["vms"], &cloud.json("status --tenant acme")["vms"]], [2, 1]);
    assert!(cloud.ctl("gpu list").ok().lines().any(|row| row.contains("acme/train") && row.contains("ann")));
    let outsider = cloud.add_user("oz", "other", "admin");
    assert!(!cloud.ctl_as(&outsider, "gpu list -o json").ok().contains("\"ann\""));
}
