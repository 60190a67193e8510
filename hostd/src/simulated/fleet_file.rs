//! The CSV file of `--simulate`: one host a row, as a spreadsheet may have saved it.

use std::collections::BTreeSet;

use csv::{ReaderBuilder, StringRecord, Trim};
use gpucloud_api::gpu::Catalogue;
use gpucloud_api::guest::DEFAULT_IMAGE;
use gpucloud_api::link::Inventory;
use gpucloud_api::text::quoted;
use gpucloud_api::v1::{GpuModel, Sizes, gpu::Kind};
use gpucloud_api::{Invalid, SIMULATED_VMM, ids, invalid};

use super::SimulatedHost;
use crate::capacity::BASE_SIZES;
use crate::gpu::{MAX_GPUS_PER_HOST, stand_ins};

const COLUMNS: [&str; 5] = ["name", "gpu_model", "gpus", "vcpus", "memory_mib"];
const MAX_HOSTS: usize = 20_000;

pub fn parse_fleet(text: &str, catalogue: &Catalogue) -> Result<Vec<SimulatedHost>, Invalid> {
    let (columns, rows) = [b',', b';', b'\t', b'|']
        .into_iter()
        .find_map(|delimiter| table(text, delimiter))
        .ok_or_else(|| invalid!("there is no header row with the columns {}", COLUMNS.join(", ")))?;
    if !(1..=MAX_HOSTS).contains(&rows.len()) {
        return Err(invalid!("it has {} hosts, and must have from 1 to {MAX_HOSTS}", rows.len()));
    }
    let mut names = BTreeSet::new();
    let parse = |row: &StringRecord| {
        let parsed = inventory(columns.map(|column| row.get(column).unwrap_or("")), catalogue);
        let unique = parsed.and_then(|host| match names.insert(host.name.clone()) {
            true => Ok(SimulatedHost::new(host)),
            false => Err(invalid!("an earlier row has the name {} too", host.name)),
        });
        unique.map_err(|cause| invalid!("line {}: {cause}", line_of(text, row)))
    };
    rows.iter().map(parse).collect()
}

/// Where each of [`COLUMNS`] is, and the rows below the header. Rows above it are titles.
fn table(text: &str, delimiter: u8) -> Option<([usize; 5], Vec<StringRecord>)> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All).comment(Some(b'#'));
    let mut rows = builder.from_reader(text.as_bytes()).into_records().flatten();
    let squeezed = |cell: &str| cell.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let columns = rows.by_ref().find_map(|row| {
        let found = COLUMNS.iter().filter_map(|name| row.iter().position(|cell| squeezed(cell) == squeezed(name)));
        found.collect::<Vec<_>>().try_into().ok()
    })?;
    Some((columns, rows.filter(|row| row.iter().any(|cell| !cell.is_empty())).collect()))
}

/// A record's own position is before any empty lines that precede it.
fn line_of(text: &str, row: &StringRecord) -> u64 {
    let skipped = |start| text.bytes().skip(start).take_while(|byte| *byte == b'\n').count() as u64;
    row.position().map_or(0, |position| position.line() + skipped(position.byte() as usize))
}

fn inventory([name, model, gpus, vcpus, memory]: [&str; 5], catalogue: &Catalogue) -> Result<Inventory, Invalid> {
    let number = |column: &str, cell: &str, least: u32, most: u32| {
        let whole = cell.strip_suffix(".0").or(cell.strip_suffix(".00")).unwrap_or(cell);
        whole.parse().ok().filter(|number| (least..=most).contains(number)).ok_or_else(|| {
            invalid!("{column} is {}; it must be a whole number from {least} to {most}, in digits alone", quoted(cell))
        })
    };
    let lowered = |what, cell: &str| {
        let name = cell.to_ascii_lowercase();
        ids::check_name(what, &name).map(|()| name)
    };
    let name = lowered("host", name)?;
    let count = number("gpus", gpus, 0, MAX_GPUS_PER_HOST)?;
    let capacity = Sizes {
        vcpus: number("vcpus", vcpus, 1, 65_536)?,
        memory_mib: number("memory_mib", memory, 512, 1 << 26)?,
        disk_mib: 0,
    };
    let models = match catalogue.stand_in(model) {
        _ if count == 0 => Vec::new(),
        Some(model) => vec![model],
        None => vec![GpuModel { name: lowered("GPU model", model)?, ..GpuModel::default() }],
    };
    let counted: Vec<_> = models.iter().map(|model| (model.clone(), count)).collect();
    let gpus = stand_ins(&counted, Kind::Simulated).map(|(gpu, _)| gpu).collect();
    let share = |total: u32| (total / count.max(1)).max(1);
    Ok(Inventory {
        name,
        gpus,
        models,
        capacity: Some(capacity),
        share_per_gpu: Some(Sizes {
            vcpus: share(capacity.vcpus),
            memory_mib: share(capacity.memory_mib),
            disk_mib: 0,
        }),
        base_sizes: Some(BASE_SIZES),
        unlimited_disk: true,
        vmm: SIMULATED_VMM.to_owned(),
        release: gpucloud_api::node::RELEASE.to_owned(),
        images: vec![DEFAULT_IMAGE.to_owned()],
        ..Inventory::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<Inventory>, String> {
        let hosts = parse_fleet(text, &Catalogue::builtin()).map_err(|invalid| invalid.0)?;
        Ok(hosts.into_iter().map(|host| host.inventory.borrow().clone()).collect())
    }

    #[test]
    fn reads_a_spreadsheets_export_like_the_plain_file() {
        let plain = parse("name,gpu_model,gpus,vcpus,memory_mib\nh1,a6000,2,8,4096\nh2,g3,1,4,1024\n").unwrap();
        assert_eq!((plain[0].gpus.len(), plain[0].models[0].vram_mib, &*plain[1].gpus[0].model), (2, 49_152, "g3"));
        let export = "Fleet;;\n\nGPUs;Name;GPU Model;vCPUs;Memory (MiB);Note\n2; H1 ;RTX A6000;8.0;4096;\"a;b\"\n;;;\n1;h2;G3;4;1024";
        assert_eq!(parse(export), Ok(plain));
    }

    #[test]
    fn a_bad_cell_is_named_with_its_line() {
        let with = |rows| parse(&format!("name,gpu_model,gpus,vcpus,memory_mib\n{rows}")).unwrap_err();
        assert!(with("\nh,t4,two,8,4096").starts_with("line 3: gpus is \"two\""));
        assert!(with("hôte,t4,2,8,4096").starts_with("line 2: \"hôte\" is not a valid host name"));
        assert!(with("h,t4,2,8").starts_with("line 2: memory_mib is \"\""));
        assert!(with("h,t4,2,8,4096\nh,t4,2,8,4096").starts_with("line 3: an earlier row"));
        assert!(parse("name,gpus\nh,1").unwrap_err().contains("no header row"));
    }
}
