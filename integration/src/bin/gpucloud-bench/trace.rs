//! Reads the hosts and the requests of a trace, from the directory that `make bench TRACES=DIR` names.

use std::path::PathBuf;

use gpucloud_common::Invalid;
use gpucloud_hostd::{CsvTable, Row};

pub const FILL_LISTS: [&str; 3] = ["fill-default", "fill-multigpu50", "fill-gpuspec33"];
const VARIABLE: &str = "GPUCLOUD_BENCH_TRACES";

/// The numbers of GPUs, vCPUs and MiB, in that order.
pub type Amounts = [u32; 3];

pub struct TraceHost {
    pub name: String,
    pub model: String,
    pub size: Amounts,
}

pub struct TraceRequest {
    pub name: String,
    /// An empty list accepts any model.
    pub models: Vec<String>,
    pub size: Amounts,
    pub spot: bool,
    pub arrive_s: u64,
    pub run_s: Option<u64>,
}

/// Returns whether a trace was given, and otherwise prints that `benchmark` is not run.
pub fn is_given(benchmark: &str) -> bool {
    let is_given = std::env::var_os(VARIABLE).is_some_and(|directory| !directory.is_empty());
    if !is_given {
        println!("NOT RUN: {benchmark} needs `make bench TRACES=DIR`; docs/benchmarks.md lists the files");
    }
    is_given
}

pub fn path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(VARIABLE).expect(VARIABLE)).join(format!("{name}.csv"))
}

fn read<T>(name: &str, convert: impl Fn(Row, Amounts) -> Result<T, Invalid>) -> Vec<T> {
    let size = |row: Row| {
        let number = |column| row.number(column, 0..=u32::MAX);
        Ok([number("gpus")?, number("vcpus")?, number("memory_mib")?])
    };
    let all = gpucloud_common::text::read_file(&path(name)).and_then(|text| {
        CsvTable::parse(&text, &["name", "gpus"], 1_000_000)?.rows().map(|row| convert(row, size(row)?)).collect()
    });
    all.unwrap_or_else(|cause| panic!("{name}.csv: {cause}"))
}

pub fn hosts(name: &str) -> Vec<TraceHost> {
    read(name, |row, size| Ok(TraceHost { name: row.text("name").into(), model: row.text("gpu_model").into(), size }))
}

pub fn requests(name: &str) -> Vec<TraceRequest> {
    read(name, |row, size| {
        let seconds = |column| row.optional(column, |row, column| row.number(column, 0..=u64::MAX));
        Ok(TraceRequest {
            name: row.text("name").into(),
            models: row.text("models").split_terminator('|').map(String::from).collect(),
            size,
            spot: row.boolean("spot")?,
            arrive_s: seconds("arrive_s")?.unwrap_or(0),
            run_s: seconds("run_s")?,
        })
    })
}

pub fn percent_of(hosts: &[TraceHost], gpus: u64) -> f64 {
    100.0 * gpus as f64 / hosts.iter().map(|host| f64::from(host.size[0])).sum::<f64>()
}
