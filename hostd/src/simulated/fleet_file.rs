//! Reads the CSV file of hosts that `--simulate` and `plan` take.

use std::collections::BTreeSet;

use gpucloud_api::SIMULATED_VMM;
use gpucloud_api::gpu::Catalogue;
use gpucloud_api::link::Inventory;
use gpucloud_api::v1::gpu::Kind;
use gpucloud_api::v1::{GpuModel, Sizes};
use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, ids, invalid};

use super::SimulatedHost;
use super::sheet::{CsvTable, OptionalColumn, Row};
use crate::capacity::BASE_SIZES;
use crate::gpu::{MAX_GPUS_PER_HOST, make_fake_gpus};

const COLUMNS: [&str; 5] = ["name", "gpu_model", "gpus", "vcpus", "memory_mib"];
const TOPOLOGY_COLUMNS: [OptionalColumn; 3] = [
    OptionalColumn { name: "gpus_per_nvlink", keyword: "pernvlink" },
    OptionalColumn { name: "gpus_per_switch", keyword: "perswitch" },
    OptionalColumn { name: "gpus_per_numa_node", keyword: "pernuma" },
];
const MAX_HOSTS: usize = 20_000;

pub struct HostRow {
    pub name: String,
    /// The model of the host's GPUs, which need not be in the catalogue.
    pub model: GpuModel,
    pub gpus: u32,
    pub capacity: Sizes,
}

/// Makes sure that no cell of the file is dropped in silence. `reads_topology` says whether those columns are used.
pub fn check_host_columns(text: &str, reads_topology: bool) -> Result<(), Invalid> {
    let optional: &[_] = if reads_topology { &TOPOLOGY_COLUMNS } else { &[] };
    CsvTable::parse(text, &COLUMNS, MAX_HOSTS)?.check_columns(&COLUMNS, optional)
}

/// Checks each row, and passes it to `convert`, which may also refuse the row.
pub fn read_hosts<T>(
    text: &str,
    catalogue: &Catalogue,
    convert: impl Fn(HostRow, Row) -> Result<T, Invalid>,
) -> Result<Vec<T>, Invalid> {
    let sheet = CsvTable::parse(text, &COLUMNS, MAX_HOSTS)?;
    let mut names = BTreeSet::new();
    if sheet.rows().len() == 0 {
        return Err(invalid!("it has no hosts"));
    }
    let read = |row: Row| {
        let name = row.text("name");
        let model = row.text("gpu_model");
        let gpus = row.number("gpus", 0..=MAX_GPUS_PER_HOST)?;
        let vcpus = row.number("vcpus", 1..=65_536)?;
        let memory_mib = row.number("memory_mib", 512..=1 << 26)?;
        match name {
            "" => return Err(row.error("name", "the host has no name")),
            _ if !names.insert(name.to_lowercase()) => {
                return Err(row.error("name", format!("an earlier row has the name {} too", quoted(name))));
            }
            _ if gpus > 0 && model.is_empty() => return Err(row.error("gpu_model", "the host has GPUs, but no model")),
            _ => {}
        }
        let model = catalogue.emulated_model(model).unwrap_or_else(|| unlisted_model(model));
        convert(HostRow { name: name.to_owned(), model, gpus, capacity: Sizes { vcpus, memory_mib, disk_mib: 0 } }, row)
    };
    sheet.rows().map(read).collect()
}

/// Makes a model for a name that the catalogue lacks. `NVIDIA RTX A2000` becomes `rtxa2000`, as on a real host.
fn unlisted_model(typed: &str) -> GpuModel {
    let name = typed.to_lowercase();
    let product = GpuModel::from_title(typed);
    let is_product_name = ids::check_name("GPU model", &name).is_err() && typed.is_ascii() && !product.name.is_empty();
    if is_product_name { product } else { GpuModel { name, ..GpuModel::default() } }
}

pub fn parse_fleet(text: &str, catalogue: &Catalogue) -> Result<Vec<SimulatedHost>, Invalid> {
    read_hosts(text, catalogue, |host, row| build_inventory(host, row).map(SimulatedHost::new))
}

fn build_inventory(HostRow { name, model, gpus: count, capacity }: HostRow, row: Row) -> Result<Inventory, Invalid> {
    let name = name.to_ascii_lowercase();
    let models = if count > 0 { vec![model] } else { Vec::new() };
    ids::check_name("host", &name).map_err(|cause| row.error("name", cause))?;
    for model in &models {
        ids::check_name("GPU model", &model.name).map_err(|cause| row.error("gpu_model", cause))?;
    }
    let counted: Vec<_> = models.iter().map(|model| (model.clone(), count)).collect();
    let mut gpus: Vec<_> = make_fake_gpus(&counted, Kind::Simulated).map(|(gpu, _)| gpu).collect();
    let group_size = |column| row.optional(column, |row, column| row.number(column, 1..=MAX_GPUS_PER_HOST));
    let link = group_size("gpus_per_nvlink")?;
    let switch = group_size("gpus_per_switch")?;
    let node = group_size("gpus_per_numa_node")?;
    for (index, gpu) in (0..).zip(&mut gpus) {
        let group = |size: Option<u32>| size.map(|size| (index / size).to_string()).unwrap_or_default();
        gpu.nvlink = group(link);
        gpu.switch = group(switch);
        gpu.numa_node = node.map(|size| index / size);
    }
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
        release: gpucloud_common::node::RELEASE.to_owned(),
        images: gpucloud_images::Recipe::built_in_names().collect(),
        ..Inventory::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<Inventory>, String> {
        check_host_columns(text, true).map_err(|invalid| invalid.0)?;
        let hosts = parse_fleet(text, &Catalogue::builtin()).map_err(|invalid| invalid.0)?;
        Ok(hosts.into_iter().map(|host| host.inventory.borrow().clone()).collect())
    }

    #[test]
    fn reads_a_spreadsheets_export_like_the_plain_file() {
        let plain = parse("name,gpu_model,gpus,vcpus,memory_mib\nh1,a6000,2,8,4096\nh2,g3,1,4,1024\n").unwrap();
        assert_eq!((plain[0].gpus.len(), plain[0].models[0].vram_mib, &*plain[1].gpus[0].model), (2, 49_152, "g3"));
        let export = "Fleet;;\n\nGPUs;Name;GPU Model;vCPUs;Memory (MiB);Note\n2; H1 ;RTX A6000;8.0;4096;\"a;b\"\n;;;\n1;h2;G3;4;1024";
        assert_eq!(parse(export).as_ref(), Ok(&plain));
        let numbered =
            "#,name,gpu_model,gpus,vcpus,memory_mib\n#1,h1,a6000,2,8,4096\n#sold\n# new, in May\n#2,h2,g3,1,4,1024";
        assert_eq!(parse(numbered), Ok(plain));
    }

    #[test]
    fn a_bad_cell_is_named_with_its_line() {
        let with = |rows| parse(&format!("name,gpu_model,gpus,vcpus,memory_mib\n{rows}")).unwrap_err();
        assert!(with("\nh,t4,two,8,4096").starts_with("line 3, column 3: gpus is \"two\""));
        assert!(with("hôte,t4,2,8,4096").starts_with("line 2, column 1: \"hôte\" is not a valid host name"));
        assert!(with("h,t4,2,8").starts_with("line 2, column 5: memory_mib is \"\""));
        assert!(with("h,t4,2,8,4096\nh,t4,2,8,4096").starts_with("line 3, column 1: an earlier row"));
        assert!(with("h,t4,2,8,524,288").starts_with("line 2 has more cells than the header row"));
    }

    #[test]
    fn a_bad_header_is_named_with_its_column() {
        for (text, cause) in [
            ("h,t4,2,8,4096", "no header row"),
            ("Fleet\nname;gpu_model;gpus;vcpus\nh;t4;2;8", "lacks the column memory_mib"),
            ("name,gpu_model,gpus,vcpus,memory_mib,GPUs\nh,t4,2,8,4096,4", "the column \"GPUs\" twice"),
            ("name,gpu_model,gpus,vcpus,memory_mib,gpus_per_numa\nh,t4,2,8,4096,1", "rename it to gpus_per_numa_node"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn digits_may_be_grouped_where_that_cannot_be_a_fraction() {
        let memory_mib = |delimiter: &str, cell: &str| {
            let text = format!("name|gpu_model|gpus|vcpus|memory_mib\nh|t4|2|8|\"{cell}\"").replace('|', delimiter);
            parse(&text).ok().map(|hosts| hosts[0].capacity.unwrap().memory_mib)
        };
        for (delimiter, cell) in [(",", "524,288"), (",", "524,288.00"), (";", "524 288"), (";", "524'288,00")] {
            assert_eq!(memory_mib(delimiter, cell), Some(524_288), "{cell}");
        }
        for (delimiter, cell) in [(";", "524,288"), (",", "524.288"), (",", "5242,88"), (",", ",600")] {
            assert_eq!(memory_mib(delimiter, cell), None, "{cell}");
        }
    }
}
