//! Runs nvidia-smi for the modules that set up and scrub NVIDIA cards.

use std::{fs, io};

use crate::tools::{list_directory, tool_output};

/// [`smi`], or a test's replacement for it.
pub type Smi<'a> = &'a dyn Fn(&[&str]) -> io::Result<String>;

pub fn smi(arguments: &[&str]) -> io::Result<String> {
    tool_output("nvidia-smi", arguments)
}

/// Returns a row for each GPU, with commas between the fields.
pub fn query(smi: Smi, fields: &str) -> io::Result<Vec<String>> {
    let table = smi(&[&format!("--query-gpu={fields}"), "--format=csv,noheader"])?;
    Ok(table.lines().map(|row| row.trim().to_owned()).filter(|row| !row.is_empty()).collect())
}

/// Returns the number of each card's device node, and the card's UUID, in the order of the cards' indexes.
pub fn minors_and_uuids() -> io::Result<Vec<(usize, String)>> {
    // A card's minor number need not be its index, so the number is looked up in the driver's description of the card.
    let descriptions: Vec<_> = list_directory("/proc/driver/nvidia/gpus")
        .into_iter()
        .filter_map(|directory| fs::read_to_string(directory.join("information")).ok())
        .collect();
    let with_minor = |(index, uuid): (usize, String)| {
        let description = descriptions.iter().find(|text| text.contains(&uuid));
        let minor = description
            .and_then(|text| text.lines().find_map(|line| line.strip_prefix("Device Minor:")?.trim().parse().ok()));
        (minor.unwrap_or(index), uuid)
    };
    Ok(query(&smi, "uuid")?.into_iter().enumerate().map(with_minor).collect())
}
