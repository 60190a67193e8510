//! `gcloudctl job run`, which uploads the working directory, creates the job, and follows it to its end.

use std::path::PathBuf;
use std::time::Duration;

use gpucloud_api::v1::job::State;
use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::upload_header::Kind;
use gpucloud_api::v1::vm::OnPreempt;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateJobRequest, CreateVmRequest, CreateVmsRequest, Job};
use gpucloud_client::call;
use gpucloud_common::invalid;
use gpucloud_common::text::quoted;
use gpucloud_common::units::parse_duration;

use super::follow::{self, LogPrinter, LogTarget};
use super::workdir;
use crate::error::{Exit, Result};
use crate::session::Session;
use crate::upload;
use crate::vm::flags::NewVmFlags;

const ON_PREEMPT_HELP: &str = "Suspend a preempted job and resume it later [default: run the command again]";

#[derive(clap::Args)]
#[command(mut_arg("on_idle", |flag| flag.hide(true)))]
#[command(mut_arg("on_preempt", |flag| flag.hide_possible_values(true).value_name("suspend").help(ON_PREEMPT_HELP)))]
pub struct Args {
    /// A name for the job, of lower-case letters, digits and hyphens [default: generated]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Run the command in this Docker image, with the GPUs and the working directory
    #[arg(long, value_name = "IMAGE")]
    container: Option<String>,
    /// Upload this directory, except what .gitignore names, and run the command in it
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Set an environment variable; NAME alone passes on this shell's value; may be repeated
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Run the command on this many nodes at once; each node is told its rank and the first node's address
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Return as soon as the job is accepted
    #[arg(long, short, visible_alias = "no-wait")]
    detach: bool,
    /// Stop following the job after this long, with exit code 6; the job keeps running
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    new_vm: NewVmFlags,
    /// The program and its arguments, which are not passed through a shell
    #[arg(trailing_var_arg = true, required_unless_present = "container")]
    command: Vec<String>,
}

/// Returns an --env value as NAME=VALUE, and takes a missing value from this process's environment.
fn resolve_env_flag(given: &String) -> Result<String> {
    if given.contains('=') {
        return Ok(given.clone());
    }
    let unset = |_| invalid!("--env {}: this shell has no such variable; write it as NAME=VALUE", quoted(given));
    Ok(format!("{given}={}", std::env::var(given).map_err(unset)?))
}

pub async fn run(args: Args, session @ Session { client, output, .. }: &Session) -> Result {
    let vm = args.new_vm.to_request(&args.name)?;
    let count = args.count;
    if !matches!(vm.on_preempt(), OnPreempt::Unspecified | OnPreempt::Suspend) {
        return Err(invalid!(
            "a preempted job always runs again, or is suspended; leave --on-preempt out, or give `suspend`"
        )
        .into());
    }
    let env = args.env.iter().map(resolve_env_flag).collect::<Result<_>>()?;
    let mut workdir_ticket = String::new();
    if let Some(directory) = &args.workdir {
        // The request is previewed first, so that a mistyped flag is reported before a long upload.
        let trial = CreateVmsRequest { vm: Some(CreateVmRequest { queue: true, ..vm.clone() }), count };
        call!(client, VmServiceClient.preview_vms, trial).await?;
        workdir_ticket = upload::send(session, Kind::Workdir, None, vec![workdir::pack(directory)?]).await?;
    }
    let container = args.container.unwrap_or_default();
    let request = CreateJobRequest { vm: Some(vm), count, command: args.command, env, container, workdir_ticket };
    let job = call!(client, JobServiceClient.create_job, request).await?;
    if args.detach {
        eprintln!("Follow the job with: gcloudctl job logs -f {}", job.name);
        return output.print_one(&job);
    }
    let printer = LogPrinter::new(&job, None, if output.is_json() { LogTarget::Stderr } else { LogTarget::Streams })?;
    let job = follow::follow_to_end(session, job, Some(&printer), args.timeout).await?;
    output.print_if_json(&job)?;
    report_outcome(&job, args.workdir.is_some())
}

/// Says how the job ended. A failed job's exit code becomes this program's exit code.
fn report_outcome(job: &Job, has_workdir: bool) -> Result {
    let name = &job.name;
    let expiry = crate::output::format_time(job.expire_time);
    let files = format!("`gcloudctl job cp {name}:PATH .` fetches its files until {expiry}");
    match job.state() {
        State::Succeeded => {
            eprintln!("The job {name} has succeeded; {files}.");
            Ok(())
        }
        State::Cancelled => Err(Exit::Failed.because(format!("the job {name} was cancelled; {files}"))),
        _ => {
            // Shells and interpreters exit with these codes when the program or the script is missing.
            let may_lack_files = matches!(job.exit_code, Some(2 | 127)) && !has_workdir;
            let hint = if may_lack_files { ". Without --workdir the job had none of your files" } else { "" };
            let message = format!("the job {name} failed: {}{hint}. {files}", job.reason);
            Err(Exit::Failed.because(message).with_code(job.exit_code))
        }
    }
}
