//! Reads the CSV file of requests that `gpucloudd plan` replays.

use std::collections::{BTreeMap, HashMap};

use gpucloud_api::gpu::Catalogue;
use gpucloud_api::v1::GpuModel;
use gpucloud_common::Invalid;
use gpucloud_common::text::quoted;
use gpucloud_hostd::{CsvTable, HostRow, OptionalColumn, Row};
use gpucloud_scheduler::Request;
use gpucloud_scheduler::replay::ReplayRequest;

const COLUMNS: [&str; 4] = ["name", "gpus", "vcpus", "memory_mib"];
const OPTIONAL_COLUMNS: [OptionalColumn; 4] = [
    OptionalColumn { name: "models", keyword: "model" },
    OptionalColumn { name: "spot", keyword: "spot" },
    OptionalColumn { name: "arrive_s", keyword: "arriv" },
    OptionalColumn { name: "run_s", keyword: "run" },
];
const MAX_REQUESTS: usize = 500_000;
/// This is about 300 years, so that times since 1970 work too.
const MAX_SECONDS: u64 = 10_000_000_000;

/// Returns the names of the hosts' models that a `models` cell accepts.
///
/// A name that no host has is not an error. Such a request is refused, which is what the fleet would do.
fn find_accepted_models(cell: &str, catalogue: &Catalogue, models: &BTreeMap<&str, &GpuModel>) -> Vec<String> {
    let wanted: Vec<_> =
        cell.split('|').map(|name| name.trim().to_lowercase()).filter(|name| !name.is_empty()).collect();
    let matches_name = |model: &GpuModel, name: &String| {
        name == "any"
            || *name == model.name
            || catalogue.selector(name).is_some_and(|selector| model.matches(&selector))
    };
    let matching =
        models.values().filter(|model| wanted.is_empty() || wanted.iter().any(|name| matches_name(model, name)));
    let accepted: Vec<_> = matching.map(|model| model.name.clone()).collect();
    if accepted.is_empty() && !wanted.is_empty() {
        eprintln!("note: no host has a GPU that matches {}, so the requests for it are refused", quoted(cell));
    }
    accepted
}

/// Returns the requests' names and the requests, in the same order.
pub fn read(
    text: &str,
    catalogue: &Catalogue,
    hosts: &[HostRow],
    spot_min_runtime_s: u64,
) -> Result<(Vec<String>, Vec<ReplayRequest>), Invalid> {
    let models =
        hosts.iter().filter(|host| host.gpus > 0).map(|host| (host.model.name.as_str(), &host.model)).collect();
    let sheet = CsvTable::parse(text, &COLUMNS, MAX_REQUESTS)?;
    sheet.check_columns(&COLUMNS, &OPTIONAL_COLUMNS)?;
    let mut accepted_by_cell = HashMap::new();
    let mut now_s = 0;
    let seconds = |row: Row, column| row.optional(column, |row, column| row.number(column, 0..=MAX_SECONDS));
    let mut names = Vec::new();
    let mut jobs = Vec::new();
    for row in sheet.rows() {
        if ["total", "totals", "sum", "grand total"].contains(&&*row.text("name").to_lowercase()) {
            return Err(row.error("name", "this looks like a row of totals; delete it, or rename the request"));
        }
        let arrive_s = seconds(row, "arrive_s")?.unwrap_or(now_s);
        if arrive_s < now_s {
            return Err(row.error(
                "arrive_s",
                format!("it arrives at {arrive_s}, before the row above; sort the rows by arrive_s"),
            ));
        }
        now_s = arrive_s;
        let request = Request {
            gpus: row.number("gpus", 0..=1024)?,
            models: accepted_by_cell
                .entry(row.text("models"))
                .or_insert_with_key(|cell| find_accepted_models(cell, catalogue, &models))
                .clone(),
            vcpus: Some(row.number("vcpus", 0..=65_536)?),
            memory_mib: Some(row.number("memory_mib", 0..=1 << 26)?),
            spot: row.boolean("spot")?,
            now_s,
            spot_min_runtime_s,
            ..Request::default()
        };
        names.push(row.text("name").to_owned());
        jobs.push(ReplayRequest { request, run_s: seconds(row, "run_s")? });
    }
    Ok((names, jobs))
}
