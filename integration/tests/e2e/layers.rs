//! Which crate may know which, and which folder of the control plane.

use std::collections::BTreeSet;
use std::fs;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

const ALLOWED: [(&str, &str); 14] = [
    ("common", ""),
    ("agent", ""),
    ("raft", ""),
    ("scheduler", ""),
    ("scrub", ""),
    ("api", "common"),
    ("client", "api common"),
    ("cli", "api client common"),
    ("console", "api client common"),
    ("terraform", "api client common"),
    ("images", "api common"),
    ("hostd", "agent api client common images"),
    ("controlplane", "api client common console images raft scheduler"),
    ("daemon", "api client common controlplane hostd images scheduler"),
];

#[test]
fn crates_use_each_other_as_the_architecture_page_says() {
    for (directory, allowed) in ALLOWED {
        let manifest = fs::read_to_string(format!("{ROOT}/{directory}/Cargo.toml")).unwrap();
        let used = manifest.lines().filter_map(|line| line.strip_prefix("gpucloud-")?.split(['.', ' ']).next());
        assert_eq!(BTreeSet::from_iter(used), allowed.split_whitespace().collect(), "{directory}");
    }
}
