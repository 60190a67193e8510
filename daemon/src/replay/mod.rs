//! `gpucloudd plan`: replays a CSV file of requests through the scheduler, and reports how a fleet would serve them.

mod plot;
mod report;
mod workload;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpucloud_api::gpu::Catalogue;
use gpucloud_common::{Invalid, invalid, text};
use gpucloud_hostd::{check_host_columns, read_hosts};
use gpucloud_scheduler::replay::{Replay, ReplayHost, SuspendCosts};
use report::Report;

use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// A CSV file of hosts, with the columns name, gpu_model, gpus, vcpus and memory_mib
    #[arg(long, value_name = "CSV")]
    hosts: PathBuf,
    /// A CSV file of VM requests, with the columns name, gpus, vcpus and memory_mib, and optionally models, spot,
    /// arrive_s and run_s
    #[arg(long, value_name = "CSV")]
    requests: PathBuf,
    /// Also write an SVG chart of the GPUs in use over time
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// No spot VM is evicted before it has run this long
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = gpucloud_common::units::parse_duration)]
    spot_min_runtime: std::time::Duration,
    /// Suspend evicted spot VMs and resume them later, as `--on-preempt suspend` does
    #[arg(long)]
    suspend: bool,
    /// A VM whose memory cannot be saved within this notice loses its work
    #[arg(long, value_name = "DURATION", default_value = "2m", requires = "suspend", value_parser = gpucloud_common::units::parse_duration)]
    spot_notice: std::time::Duration,
    /// How much memory a host saves or loads in a second
    #[arg(long, value_name = "SIZE", default_value = "1G", requires = "suspend", value_parser = parse_disk_speed)]
    disk_speed: u32,
    /// The format of the report
    #[arg(short = 'o', long = "output", default_value = "table")]
    format: Format,
}

fn parse_disk_speed(text: &str) -> Result<u32, Invalid> {
    let mib = gpucloud_common::units::parse_mib(text)?;
    if mib == 0 { Err(invalid!("it must be at least 1M")) } else { Ok(mib) }
}

/// Reads and parses an input file. An error begins with the file's path.
fn read_input<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, Invalid>) -> Result<T, Invalid> {
    parse(&text::read_file(path)?).map_err(|cause| invalid!("{}: {cause}", path.display()))
}

pub fn run(args: Args) -> Result<()> {
    if let Some(plot) = &args.plot
        && plot.exists()
        && [&args.hosts, &args.requests].iter().any(|input| input.canonicalize().ok() == plot.canonicalize().ok())
    {
        return Err(invalid!("--plot would overwrite {}; name another file", plot.display()).into());
    }
    let mut catalogue = Catalogue::builtin();
    let hosts = read_input(&args.hosts, |text| {
        check_host_columns(text, false)?;
        read_hosts(text, &catalogue, |host, _| Ok(host))
    })?;
    for host in hosts.iter().filter(|host| host.gpus > 0) {
        if catalogue.selector(&host.model.name).is_none() {
            let name = text::quoted(&host.model.name);
            eprintln!("note: the catalogue lacks the GPU model {name}, so it is a model of its own");
        }
        catalogue.add_model(&host.model);
    }
    let (names, jobs) =
        read_input(&args.requests, |text| workload::read(text, &catalogue, &hosts, args.spot_min_runtime.as_secs()))?;
    let mut replay = Replay::new(hosts.iter().map(|host| ReplayHost {
        id: host.name.clone(),
        model: &host.model.name,
        rank: host.model.rank,
        gpus: host.gpus,
        vcpus: host.capacity.vcpus,
        memory_mib: host.capacity.memory_mib,
    }));
    let costs =
        args.suspend.then_some(SuspendCosts { notice_s: args.spot_notice.as_secs(), disk_mib_per_s: args.disk_speed });
    replay.suspend_costs = costs;
    for job in &jobs {
        replay.decide(job);
    }
    replay.finish();

    let report = Report::new(&hosts, names, &jobs, replay.outcomes, costs);
    if let Some(path) = &args.plot {
        std::fs::write(path, plot::svg(&report)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    args.format.print(&report, || report.lines())
}
