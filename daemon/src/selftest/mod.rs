//! `gpucloudd selftest`: a private cloud on this machine's real cards, tried as tenants would.
//!
//! It is also the conformance suite of the VMM back ends, which the tests run on the rig.

mod cloud;
mod driver;
mod guest;
mod script;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gpucloud_common::files;
use gpucloud_hostd::{GpuWish, Gpus, diagnose, find_virtiofsd};
use gpucloud_images::require_program;
use serde::Serialize;

use crate::output::Format;
use crate::settings::{Acceptance, CleanChoice, Settings, VmmChoice, given};

/// A host share, and the file in it.
const SHARE: (&str, &str) = ("selftest", "greeting");

#[derive(clap::Args)]
pub struct Args {
    /// The cards to try; they are taken from the host's driver and overwritten [default: all]
    #[arg(long, value_name = "LIST")]
    gpus: Option<String>,
    /// What runs the guests [default: auto]
    #[arg(long)]
    vmm: Option<VmmChoice>,
    /// Only reset the cards, to see what that leaves behind
    #[arg(long)]
    no_scrub: bool,
    /// The host's config file; its data directory, addresses, shares and rules between tenants are not used
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the private cloud has its files; it needs 20G, and 4G for each card
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    work_dir: PathBuf,
    #[command(flatten)]
    acceptance: Acceptance,
    #[arg(short, long, default_value = "table")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    outcome: Outcome,
    detail: String,
}

#[derive(Default, Serialize)]
struct Report {
    passed: bool,
    vmm: String,
    vmm_reason: String,
    confinement: String,
    checks: Vec<Check>,
}

impl Check {
    fn line(&self) -> String {
        let outcome = match self.outcome {
            Outcome::Passed => "passed ",
            Outcome::Failed => "FAILED ",
            Outcome::Skipped => "skipped",
        };
        format!("{outcome}  {:<20}{}", self.name, self.detail)
    }
}

impl Report {
    fn note(&mut self, name: &'static str, outcome: Outcome, detail: impl Into<String>) {
        let check = Check { name, outcome, detail: gpucloud_common::text::printable(&detail.into()) };
        tracing::info!("{}", check.line());
        self.checks.push(check);
    }

    fn judge(&mut self, name: &'static str, result: Result<String>) {
        match result {
            Ok(detail) => self.note(name, Outcome::Passed, detail),
            Err(error) => match error.downcast_ref::<tonic::Status>() {
                Some(status) => self.note(name, Outcome::Failed, status.message()),
                None => self.note(name, Outcome::Failed, format!("{error:#}")),
            },
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let flags = Settings {
        gpus: args.gpus,
        vmm: args.vmm,
        no_scrub: args.no_scrub.then_some(true),
        ..args.acceptance.into_settings()
    };
    let host = flags.over_file(args.config.as_deref())?;
    let real = given(&host.gpus).unwrap_or("all").to_owned();
    let (catalogue, leeway) = (host.catalogue()?, host.leeway());
    require_program("ssh", "openssh-client")?;
    let directory = tempfile::Builder::new().prefix("gpucloud-selftest-").tempdir_in(&args.work_dir);
    let directory = directory.context("cannot use --work-dir")?;
    // It refuses as the daemon would, but before anything has started.
    Gpus::select(
        directory.path(),
        GpuWish { real: real.clone(), leeway, catalogue: catalogue.clone(), ..GpuWish::default() },
    )?;
    files::create_private_dir(&directory.path().join(SHARE.0))?;
    files::write_private(&directory.path().join(SHARE.0).join(SHARE.1), SHARE.1)?;
    let settings = Settings {
        listen: Some("127.0.0.1:0".into()),
        gpus: Some(real),
        no_egress: Some(true),
        spot_notice: Some("4s".into()),
        host_share: find_virtiofsd().is_ok().then(|| vec![format!("{0}={0}", SHARE.0)]),
        image_cache: host.image_cache.map(std::path::absolute).transpose()?,
        vmm: host.vmm,
        accel: host.accel,
        no_scrub: host.no_scrub,
        // A card that cannot be scrubbed fails a check, and must not keep the other checks from running.
        require_clean: Some(CleanChoice::Reset),
        boot_timeout: host.boot_timeout,
        gpu_models: host.gpu_models,
        take_boot_display: host.take_boot_display,
        allow_acs_override: host.allow_acs_override,
        ..Settings::default()
    };

    let mut report = Report::default();
    let before = diagnose(None, &catalogue, leeway)?.gpus;
    for gpu in &before {
        if let Some(problem) = gpu.problems.first() {
            report.note("doctor", Outcome::Skipped, format!("{} ({}): {problem}", gpu.address, gpu.model));
        }
    }
    let mut cloud = cloud::Cloud::prepare(directory.path(), &settings)?;
    let finished = tokio::select! {
        finished = script::run(&mut cloud, &settings, &mut report) => finished,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    if let Err(error) = finished {
        report.judge("run to the end", Err(error));
    }
    let restored = async {
        cloud.down().await?;
        let after = diagnose(None, &catalogue, leeway)?.gpus;
        for was in before.iter().filter(|was| was.driver.is_some()) {
            let is_back = after.iter().any(|now| now.address == was.address && now.driver == was.driver);
            ensure!(is_back, "{} is not back on its driver", was.address);
        }
        Ok("each card is back on the driver that it had".to_owned())
    };
    report.judge("give back", restored.await);

    report.passed = report.checks.iter().all(|check| check.outcome != Outcome::Failed);
    args.output.print(&report, || {
        let head = format!("VMM: {} ({})\nConfinement: {}", report.vmm, report.vmm_reason, report.confinement);
        [head].into_iter().chain(report.checks.iter().map(Check::line)).collect()
    })?;
    ensure!(report.passed, "some checks failed; the logs are in {}", directory.keep().display());
    Ok(())
}
