//! Several tenants and users on one cloud.

mod access;
mod methods;

use gpucloud_integration::Cloud;
use serde_json::Value;

/// The tenants `acme` and `other`, on two simulated hosts.
fn two_tenants() -> Cloud {
    let cloud = Cloud::simulated("a,t4,4,16,65536\nb,t4,4,16,65536", "--spot-notice 1s");
    cloud.ctl("tenant create acme").ok();
    cloud.ctl("tenant create other").ok();
    cloud
}

/// Those fields of each object, as "a b, c d".
fn columns(list: &Value, fields: &[&str]) -> String {
    let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
    let row = |object: &Value| fields.iter().map(|field| text(&object[field])).collect::<Vec<_>>().join(" ");
    list.as_array().unwrap().iter().map(row).collect::<Vec<_>>().join(", ")
}
