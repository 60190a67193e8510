//! What a user may ask of a VM or its storage, as far as that does not depend on the cloud.

use std::ops::RangeInclusive;

use crate::text::{self, quoted};
use crate::units::GIB;
use crate::{Invalid, invalid};

pub const MAX_USER_DATA_BYTES: usize = 64 << 10;
pub const VCPUS: RangeInclusive<u32> = 1..=255;
pub const MEMORY_MIB: RangeInclusive<u32> = 256..=8 * GIB * GIB;
pub const DISK_MIB: RangeInclusive<u32> = 2 * GIB..=16 * GIB * GIB;
/// A guest reports its activity this often, so a shorter timeout cannot work.
pub const MIN_IDLE_TIMEOUT_S: u32 = 10;
/// The sizes that a volume or a share can have.
pub const STORE_MIB: RangeInclusive<u32> = 16..=15 * GIB * GIB;
const CLOUD_CONFIG: &str = "#cloud-config";
const MAX_MIG_SLICES: u32 = 7;
/// The first characters of each kind of user data that cloud-init knows.
/// Every gzip file begins like this in base64.
const GZIP_IN_BASE64: &str = "H4sI";
const USER_DATA_STARTS: [&str; 7] =
    ["#!", CLOUD_CONFIG, "#cloud-boothook", "#include", "## template: jinja", "content-type:", "mime-version:"];

/// Checks MIG profiles such as `3g.40gb` or `1g.10gb+me`. Only the driver knows whether a card has a profile.
pub fn mig(given: &[String]) -> Result<Vec<String>, Invalid> {
    let profiles: Vec<_> = given.iter().map(|profile| profile.trim().to_ascii_lowercase()).collect();
    let slices = |profile: &String| {
        let parsed = profile.split_once("g.").and_then(|(slices, rest)| {
            let (gb, extras) = rest.split_once("gb")?;
            let is_plain =
                extras.len() < 16 && extras.bytes().all(|byte| byte.is_ascii_lowercase() || b"+-.".contains(&byte));
            slices.parse::<u8>().ok().filter(|slices| *slices > 0 && is_plain && gb.parse::<u16>().is_ok())
        });
        parsed.map(u32::from).ok_or_else(|| invalid!("{} is not a MIG profile; write one as 3g.40gb", quoted(profile)))
    };
    match profiles.iter().map(slices).sum::<Result<u32, _>>()? {
        ..=MAX_MIG_SLICES => Ok(profiles),
        sum => Err(invalid!("these MIG profiles take {sum} slices, and a GPU has at most {MAX_MIG_SLICES}")),
    }
}

/// Returns the user data with the line ends that a guest needs. Fails for a kind that cloud-init would silently ignore.
pub fn user_data(given: &str) -> Result<String, Invalid> {
    if given.len() > MAX_USER_DATA_BYTES {
        return Err(invalid!("user data can have at most {} KiB", MAX_USER_DATA_BYTES >> 10));
    }
    let content = text::decode(given.as_bytes()).trim_start().to_owned();
    let lower = content.to_lowercase();
    // Editors and formatters put a comment or a document marker above the #cloud-config line.
    let mut preamble =
        lower.lines().map(str::trim).take_while(|line| ["", "---"].contains(line) || line.starts_with('#'));
    if USER_DATA_STARTS.iter().any(|start| lower.starts_with(start)) {
        Ok(content)
    } else if preamble.any(|line| line == CLOUD_CONFIG) {
        Ok(format!("{CLOUD_CONFIG}\n{content}"))
    } else if content.starts_with(GZIP_IN_BASE64) {
        Err(invalid!(
            "this user data is compressed and in base64; give it as text. For Terraform's cloudinit_config, set gzip \
             and base64_encode to false"
        ))
    } else {
        Err(invalid!("user data must begin with #cloud-config, or with a script's #! line, such as #!/bin/sh"))
    }
}
