//! `gpucloudd doctor`: prints which GPUs can be passed through, and how to fix the others. hostd makes the diagnosis.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gpucloud_common::text::printable;
use gpucloud_hostd::{Diagnosis, Finding, diagnose, write_bundle};

use crate::output::Format;
use crate::settings::CardFlags;

#[derive(clap::Args)]
pub struct Args {
    /// Check a copy of /sys, or a file written by --bundle, instead of this machine
    #[arg(long, value_name = "DIR|FILE")]
    sysfs: Option<PathBuf>,
    /// Also write a .tar.gz for a bug report, which --sysfs can read. It holds no serial numbers or names
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// The host's config file, to use its gpu_models, take_boot_display and allow_acs_override
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    card_flags: CardFlags,
    /// The format of the report
    #[arg(short, long, default_value = "table")]
    output: Format,
}

pub fn run(args: Args) -> Result<()> {
    let settings = args.card_flags.into_settings().with_config_file(args.config.as_deref())?;
    let catalogue = settings.catalogue()?;
    let diagnosis = diagnose(args.sysfs.as_deref(), &catalogue, settings.leeway())?;
    if let Some(file) = &args.bundle {
        write_bundle(args.sysfs.as_deref(), &catalogue, settings.leeway(), file)?;
        eprintln!("Wrote the bundle {0}. To replay it: gpucloudd doctor --sysfs {0}", file.display());
    }
    args.output.print(&diagnosis, || format_diagnosis(&diagnosis))?;
    ensure!(diagnosis.gpus.iter().any(|gpu| gpu.usable), "no GPU can be passed through");
    Ok(())
}

fn format_diagnosis(Diagnosis { gpus, problems, warnings }: &Diagnosis) -> Vec<String> {
    let mut lines = Vec::new();
    for gpu in gpus {
        let verdict = if gpu.usable {
            "usable"
        } else if gpu.problems.is_empty() {
            "NOT usable, because of this machine's problems below"
        } else {
            "NOT usable"
        };
        let mut facts = vec![gpu.pci_id.clone(), gpu.generation.clone()];
        facts.extend(gpu.numa_node.map(|node| format!("NUMA node {node}")));
        facts.extend(gpu.driver.as_ref().map(|driver| format!("on {driver}")));
        facts.retain(|fact| !fact.is_empty());
        lines.push(format!("{}  {} ({}): {verdict}", gpu.address, gpu.model, facts.join(", ")));

        let unit = gpus.iter().filter(|other| other.unit == gpu.unit).flat_map(|other| &other.functions);
        let others: Vec<_> = unit.filter(|function| **function != gpu.address).map(String::as_str).collect();
        if !others.is_empty() {
            lines.push(format!("  goes to a VM together with {}", others.join(", ")));
        }
        lines.extend(format_findings(&gpu.problems, &gpu.warnings));
    }
    if !problems.is_empty() || !warnings.is_empty() {
        lines.push("This machine".to_owned());
        lines.extend(format_findings(problems, warnings));
    }
    let usable_count = gpus.iter().filter(|gpu| gpu.usable).count();
    lines.push(format!("{usable_count} of {} GPUs can be passed through.", gpus.len()));
    lines.iter().map(|line| printable(line)).collect()
}

fn format_findings(problems: &[Finding], warnings: &[Finding]) -> Vec<String> {
    let mut lines = Vec::new();
    for (label, findings) in [("problem", problems), ("warning", warnings)] {
        for Finding { message, fix } in findings {
            lines.push(format!("  {label}: {message}\n      fix: {fix}"));
        }
    }
    lines
}
