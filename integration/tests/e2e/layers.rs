//! Which crate may know which.

use std::collections::BTreeSet;
use std::fs;

const ALLOWED: [(&str, &str); 12] = [
    ("api", ""),
    ("agent", ""),
    ("raft", ""),
    ("scheduler", ""),
    ("scrub", ""),
    ("cli", "api"),
    ("console", "api"),
    ("terraform", "api"),
    ("images", "api"),
    ("hostd", "agent api images"),
    ("controlplane", "api console images raft scheduler"),
    ("daemon", "api controlplane hostd images scheduler"),
];

#[test]
fn crates_use_each_other_as_the_architecture_page_says() {
    for (directory, allowed) in ALLOWED {
        let manifest = fs::read_to_string(format!("{}/../{directory}/Cargo.toml", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let used = manifest.lines().filter_map(|line| line.strip_prefix("gpucloud-")?.split(['.', ' ']).next());
        assert_eq!(BTreeSet::from_iter(used), allowed.split_whitespace().collect(), "{directory}");
    }
}
