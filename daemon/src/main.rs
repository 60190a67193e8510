//! gpucloudd: the program that runs a controller, a host, or both.
//!
//! This crate parses the flags and the config, and wires `controlplane` and `hostd` together. It also has the commands
//! that nothing else uses: `selftest`, and the reports of `doctor` and `plan`.

mod address;
mod data_dir;
mod doctor;
mod down;
mod host;
mod host_links;
mod image;
mod node;
mod output;
mod recovery;
mod replay;
mod selftest;
mod service;
mod settings;
mod startup;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use gpucloud_common::Invalid;
use settings::Role;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Runs gpucloud's controllers and hosts. Start with `gpucloudd up`, and then use the cloud with gcloudctl.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How much to log: error, warn, info, debug or trace
    #[arg(long, global = true, env = "GPUCLOUD_LOG", default_value = "info", value_name = "LEVEL")]
    log: LevelFilter,
    /// The log's format: text for people, or json for a log collector, with one object on each line
    #[arg(long, global = true, env = "GPUCLOUD_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Run a controller and a host in one process, in the foreground
    ///
    /// The data directory remembers the settings, so a restart needs only --data-dir. VMs keep running when the daemon
    /// is stopped or killed. To shut them down too, use `gpucloudd down`.
    Up(node::Args),
    /// Run only a controller: the first of a new cloud, or with --join another one for an existing cloud
    Controller(node::Args),
    /// Run only a host, which runs VMs. It connects out to the controllers, and joins their cloud with --join
    Host(node::Args),
    /// Stop the daemon and shut down its VMs. Their disks are kept, and the GPUs go back to this machine's drivers
    ///
    /// At the next start the on-demand VMs start again, and the spot VMs count as preempted.
    Down {
        /// The daemon's data directory [default: ~/.local/share/gpucloud]
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
    /// Check which GPUs can be passed through to VMs, and how to fix the others. Changes nothing
    ///
    /// Exits with 0 if at least one GPU is usable, and otherwise with 1.
    Doctor(doctor::Args),
    /// Test this machine's real GPUs end to end in a temporary cloud, and print a report
    ///
    /// The test needs root. The GPUs must be idle, because they are reset and their memory is overwritten. Afterwards
    /// they go back to their drivers.
    Selftest(selftest::Args),
    /// Replay a list of VM requests through the scheduler, to see how well a list of hosts would serve them
    ///
    /// No VM is started. Requests are decided in the order of the file, and are never queued. An evicted spot VM ends
    /// at once and does not start again.
    Plan(replay::Args),
    /// Make a new controller from a backup, or from the data of the last surviving controller
    ///
    /// The new controller is then the cloud's only controller. A host that has connected to it refuses the old
    /// controllers.
    Restore(recovery::Restore),
    /// Print a new API token for the operator. Run this on a controller's machine
    AdminToken(recovery::AdminToken),
    /// Build, list and remove the VM images on this machine
    Image(image::Args),
    /// Print a completion script for your shell
    Completion {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
    /// Write a manual page for each command
    #[command(hide = true)]
    ManPages { directory: PathBuf },
}

fn main() {
    gpucloud_hostd::run_if_helper();
    run();
}

/// These commands share the flags of `up`. Each hides and refuses the flags that are only for the other role.
const SINGLE_ROLES: [Role; 2] = [Role::Controller, Role::Host];

fn build_command() -> clap::Command {
    let mut command = Cli::command();
    for role in SINGLE_ROLES {
        command = command.mut_subcommand(role.command(), |subcommand| {
            subcommand.mut_args(|flag| if role.takes_flag(flag.get_id().as_str()) { flag } else { flag.hide(true) })
        });
    }
    command
}

/// Parses the command line, and exits if it is wrong.
fn parse_arguments() -> Cli {
    let mut command = build_command();
    let matches = command.get_matches_mut();
    for role in SINGLE_ROLES {
        let name = role.command();
        let Some(sub_matches) = matches.subcommand_matches(name) else { continue };
        let Some(subcommand) = command.find_subcommand_mut(name) else { continue };
        let misplaced = subcommand
            .get_arguments()
            .map(|flag| flag.get_id().to_string())
            .filter(|id| !role.takes_flag(id) && id != "help")
            .find(|id| sub_matches.value_source(id) == Some(ValueSource::CommandLine));
        if let Some(id) = misplaced {
            let message = format!(
                "--{} is not for a {name}; `gpucloudd up` runs both a controller and a host, and takes it",
                id.replace('_', "-")
            );
            subcommand.error(clap::error::ErrorKind::UnknownArgument, message).exit();
        }
    }
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn init_logging(level: LevelFilter, format: LogFormat) {
    let is_verbose = level > LevelFilter::INFO;
    let library_level = if is_verbose { LevelFilter::INFO } else { LevelFilter::ERROR.min(level) };
    // openraft is normally silenced, because it reports every unanswered heartbeat as an error.
    let raft_level = if is_verbose { library_level } else { LevelFilter::OFF };
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let layer = if format == LogFormat::Json { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
    let targets =
        Targets::new().with_target("gpucloud", level).with_target("openraft", raft_level).with_default(library_level);
    tracing_subscriber::registry().with(layer).with(targets).init();
}

#[tokio::main]
async fn run() {
    let cli = parse_arguments();
    init_logging(cli.log, cli.log_format);

    let outcome = match cli.command {
        Command::Up(args) => node::run(Role::Up, args).await,
        Command::Controller(args) => node::run(Role::Controller, args).await,
        Command::Host(args) => node::run(Role::Host, args).await,
        Command::Restore(args) => recovery::restore(args).await,
        Command::AdminToken(args) => recovery::print_admin_token(args).await,
        Command::Down { data_dir } => down::run(data_dir).await,
        Command::Doctor(args) => doctor::run(args),
        Command::Plan(args) => replay::run(args),
        Command::Selftest(args) => selftest::run(args).await,
        Command::Image(command) => image::run(command, io::stdin().is_terminal()),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut build_command(), "gpucloudd", &mut script);
            output::write_stdout(&script)
        }
        Command::ManPages { directory } => clap_mangen::generate_to(build_command(), directory).map_err(Into::into),
    };
    let code = match outcome {
        Ok(()) => 0,
        Err(error) => {
            eprintln!("error: {error:#}");
            if error.is::<Invalid>() { 2 } else { 1 }
        }
    };
    // Returning from this function would wait for blocking work, such as an image build.
    std::process::exit(code);
}
