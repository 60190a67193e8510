//! Tests of several tenants and users on one cloud.

mod access;
mod methods;
mod networks;
mod shares;
mod storage_rules;
mod volumes;

use gpucloud_integration::{Cloud, Machines, built_image};
use serde_json::Value;

const SMALL: &str = "--vcpus 1 --memory 512M --disk 2G";

/// Starts a cloud of two simulated hosts, with the tenants `acme` and `other`.
pub fn two_tenants() -> Cloud {
    let cloud = Cloud::simulated("a,t4,4,16,65536\nb,t4,4,16,65536", "--spot-notice 1s");
    cloud.ctl("tenant create acme").ok();
    cloud.ctl("tenant create other").ok();
    cloud
}

/// Starts two real hosts on a LAN: `h1` at 10.9.0.1 with the controller and t4 cards, and `h2` at 10.9.0.2 with l4
/// cards.
fn two_machines(prepare: impl FnOnce(&Machines), flags: &str) -> Machines {
    let mut cloud = Machines::on_a_lan();
    built_image("base");
    let listen = cloud.endpoint("h1");
    cloud.address("h2");
    prepare(&cloud);
    cloud.start("h1", &format!("up --name h1 --listen {listen} --accel tcg --emulate-gpus t4x2 {flags}"));
    let token = cloud.join_token("host");
    cloud.start("h2", &format!("host --name h2 --accel tcg --emulate-gpus l4x2 --join {token} {flags}"));
    cloud.ctl("tenant create other").ok();
    cloud
}

/// Returns the named fields of each object in a list, as "a b, c d".
pub fn columns(list: &Value, fields: &[&str]) -> String {
    let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
    let row = |object: &Value| fields.iter().map(|field| text(&object[field])).collect::<Vec<_>>().join(" ");
    list.as_array().unwrap().iter().map(row).collect::<Vec<_>>().join(", ")
}
