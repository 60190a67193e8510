//! `gcloudctl job run`.

use std::path::PathBuf;
use std::time::Duration;

use gpucloud_api::v1::job::State;
use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::upload_header::Kind;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateJobRequest, CreateVmRequest, CreateVmsRequest};
use gpucloud_client::call;
use gpucloud_common::invalid;
use gpucloud_common::text::quoted;
use gpucloud_common::units::parse_duration;

use super::follow::{self, Printer, To};
use super::workdir;
use crate::error::{Exit, Result};
use crate::session::Session;
use crate::upload;
use crate::vm::spec::Machine;

#[derive(clap::Args)]
#[command(mut_arg("on_preempt", |flag| flag.hide(true)))]
pub struct Args {
    /// Lower-case letters, digits and hyphens [default: made up]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Run the command in this Docker image, with the GPUs and the working directory
    #[arg(long, value_name = "IMAGE")]
    container: Option<String>,
    /// Upload this directory, without what .gitignore names, and run the command in it
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Set a variable, or with a name alone pass on this shell's; may be repeated
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Run it on this many nodes at once, each with its rank and the first one's address
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Return as soon as the job is accepted
    #[arg(long, short, visible_alias = "no-wait")]
    detach: bool,
    /// Stop following after this long, with exit code 6; the job goes on
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    machine: Machine,
    /// The program and its arguments; no shell reads them
    #[arg(trailing_var_arg = true, required_unless_present = "container")]
    command: Vec<String>,
}

fn variable(given: &String) -> Result<String> {
    if given.contains('=') {
        return Ok(given.clone());
    }
    let unset = |_| invalid!("--env {}: this shell has no such variable; write it as NAME=VALUE", quoted(given));
    Ok(format!("{given}={}", std::env::var(given).map_err(unset)?))
}

pub async fn run(args: Args, session @ Session { client, output, .. }: &Session) -> Result {
    let (vm, count) = (args.machine.request(&args.name)?, args.count);
    if vm.on_preempt != 0 {
        Err(invalid!("a preempted job always runs again; leave --on-preempt out"))?;
    }
    let env = args.env.iter().map(variable).collect::<Result<_>>()?;
    let mut workdir_ticket = String::new();
    if let Some(directory) = &args.workdir {
        // So that a mistyped flag costs no upload.
        let trial = CreateVmsRequest { vm: Some(CreateVmRequest { queue: true, ..vm.clone() }), count };
        call!(client, VmServiceClient.preview_vms, trial).await?;
        workdir_ticket = upload::send(session, Kind::Workdir, None, vec![workdir::pack(directory)?]).await?;
    }
    let (command, container) = (args.command, args.container.unwrap_or_default());
    let request = CreateJobRequest { vm: Some(vm), count, command, env, container, workdir_ticket };
    let job = call!(client, JobServiceClient.create_job, request).await?;
    if args.detach {
        eprintln!("Follow it with: gcloudctl job logs -f {}", job.name);
        return output.one(&job);
    }
    let printer = Printer::new(&job, None, if output.is_json() { To::Stderr } else { To::Streams })?;
    let job = follow::until_end(session, job, Some(&printer), args.timeout).await?;
    output.json_or(&job, || Ok(()))?;
    let (name, reason) = (&job.name, &job.reason);
    let files =
        format!("`gcloudctl job cp {name}:PATH .` fetches its files until {}", crate::output::time(job.expire_time));
    match job.state() {
        State::Succeeded => {
            eprintln!("The job {name} has succeeded; {files}.");
            Ok(())
        }
        State::Cancelled => Err(Exit::Failed.because(format!("the job {name} was cancelled; {files}"))),
        _ => {
            let hint = match (job.exit_code, &args.workdir) {
                (Some(2 | 127), None) => ". Without --workdir it had none of your files",
                _ => "",
            };
            Err(Exit::Failed
                .because(format!("the job {name} failed: {reason}{hint}. {files}"))
                .with_code(job.exit_code))
        }
    }
}
