//! `gpucloudd doctor`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gpucloud_common::text::printable;
use gpucloud_hostd::{Diagnosis, Finding, diagnose, write_bundle};

use crate::output::Format;
use crate::settings::Acceptance;

#[derive(clap::Args)]
pub struct Args {
    /// Judge this copy of /sys, or this file from --bundle, and not this machine
    #[arg(long, value_name = "DIR|FILE")]
    sysfs: Option<PathBuf>,
    /// Also write a .tar.gz that --sysfs can replay, for a bug report. It holds no serial numbers or names
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// The host's config file, for its gpu_models and the two settings below
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    acceptance: Acceptance,
    #[arg(short, long, default_value = "table")]
    output: Format,
}

pub fn run(args: Args) -> Result<()> {
    let settings = args.acceptance.into_settings().over_file(args.config.as_deref())?;
    let catalogue = settings.catalogue()?;
    let diagnosis = diagnose(args.sysfs.as_deref(), &catalogue, settings.leeway())?;
    if let Some(file) = &args.bundle {
        write_bundle(args.sysfs.as_deref(), &catalogue, settings.leeway(), file)?;
        eprintln!("Wrote the bundle {0}. To replay it: gpucloudd doctor --sysfs {0}", file.display());
    }
    args.output.print(&diagnosis, || describe(&diagnosis))?;
    ensure!(diagnosis.gpus.iter().any(|gpu| gpu.usable), "no GPU can be passed through");
    Ok(())
}

fn describe(Diagnosis { gpus, problems, warnings }: &Diagnosis) -> Vec<String> {
    let findings = |problems: &[Finding], warnings: &[Finding]| {
        let all =
            problems.iter().map(|found| ("problem", found)).chain(warnings.iter().map(|found| ("warning", found)));
        all.map(|(label, Finding { message, fix })| format!("  {label}: {message}\n      fix: {fix}"))
            .collect::<Vec<_>>()
    };
    let mut lines = Vec::new();
    for gpu in gpus {
        let verdict = match (gpu.usable, gpu.problems.is_empty()) {
            (true, _) => "usable",
            (false, true) => "NOT usable, for this machine's problems below",
            (false, false) => "NOT usable",
        };
        let node = gpu.numa_node.map(|node| format!("NUMA node {node}"));
        let driver = gpu.driver.as_ref().map(|driver| format!("on {driver}"));
        let facts = [gpu.pci_id.clone(), gpu.generation.clone()].into_iter().chain(node).chain(driver);
        let facts = facts.filter(|fact| !fact.is_empty()).collect::<Vec<_>>().join(", ");
        lines.push(format!("{}  {} ({facts}): {verdict}", gpu.address, gpu.model));
        let unit = gpus.iter().filter(|other| other.unit == gpu.unit).flat_map(|other| &other.functions);
        let others: Vec<_> = unit.filter(|function| **function != gpu.address).map(String::as_str).collect();
        if !others.is_empty() {
            lines.push(format!("  goes out with {}", others.join(", ")));
        }
        lines.extend(findings(&gpu.problems, &gpu.warnings));
    }
    if !(problems.is_empty() && warnings.is_empty()) {
        lines.push("This machine".to_owned());
        lines.extend(findings(problems, warnings));
    }
    lines.push(format!(
        "{} of {} GPUs can be passed through.",
        gpus.iter().filter(|gpu| gpu.usable).count(),
        gpus.len()
    ));
    lines.iter().map(|line| printable(line)).collect()
}
