//! gpucloudd: flags, config and wiring.

mod address;
mod data_dir;
mod doctor;
mod down;
mod host;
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

/// The gpucloud daemon.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How much to log: error, warn, info, debug or trace
    #[arg(long, global = true, env = "GPUCLOUD_LOG", default_value = "info", value_name = "LEVEL")]
    log: LevelFilter,
    /// Lines for people, or one JSON object on each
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
    /// Settings are remembered in the data directory, so a restart needs only --data-dir. Stopping or killing the
    /// daemon leaves its VMs running; `gpucloudd down` shuts them down too.
    Up(node::Args),
    /// Run a controller alone: the first of a new cloud, or with --join a further one
    Controller(node::Args),
    /// Run a host alone; it only dials out, so it needs no open port
    Host(node::Args),
    /// Stop the daemon and shut its VMs down; their disks are kept, and the host gets its GPUs back
    ///
    /// At the next start the on-demand VMs start again, and the spot VMs count as preempted.
    Down {
        /// The cloud's directory [default: ~/.local/share/gpucloud]
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
    /// Tell which GPUs can be passed through, and how to fix the rest; changes nothing
    ///
    /// Exits with 0 if some GPU is usable, and with 1 if not.
    Doctor(doctor::Args),
    /// Try the real cards end to end in a private cloud, and print a report
    ///
    /// It needs root. The cards must be idle: they are reset and overwritten, and then given back.
    Selftest(selftest::Args),
    /// Replay a workload through the scheduler, to see what a fleet would make of it
    ///
    /// Requests are decided in the order of the file, and never queued. An eviction is immediate and final.
    Plan(replay::Args),
    /// Make a new controller from a backup, or from the store of the last controller left
    ///
    /// It is then the cloud's only one, and hosts that have linked to it refuse the old ones.
    Restore(recovery::Restore),
    /// Print a new operator's token, on a controller's own machine
    AdminToken(recovery::AdminToken),
    /// Guest images
    Image(image::Args),
    /// Print a completion script for your shell
    Completion { shell: clap_complete::Shell },
    /// Write a manual page for each command
    #[command(hide = true)]
    ManPages { directory: PathBuf },
}

fn main() {
    gpucloud_hostd::run_if_helper();
    run();
}

/// These have the flags of `up`, and each hides and refuses those that are for the other.
const SINGLE_ROLES: [Role; 2] = [Role::Controller, Role::Host];

fn command() -> clap::Command {
    SINGLE_ROLES.into_iter().fold(Cli::command(), |command, role| {
        command.mut_subcommand(role.command(), |own| {
            own.mut_args(|flag| if role.takes(flag.get_id().as_str()) { flag } else { flag.hide(true) })
        })
    })
}

fn parse() -> Cli {
    let mut command = command();
    let matches = command.get_matches_mut();
    for role in SINGLE_ROLES {
        let name = role.command();
        let Some((given, own)) = matches.subcommand_matches(name).zip(command.find_subcommand_mut(name)) else {
            continue;
        };
        let ids =
            own.get_arguments().map(|flag| flag.get_id().to_string()).filter(|id| !role.takes(id) && id != "help");
        let stray = ids.into_iter().find(|id| given.value_source(id) == Some(ValueSource::CommandLine));
        if let Some(id) = stray {
            let message = format!("--{} is not for a {name}; `gpucloudd up` runs both", id.replace('_', "-"));
            own.error(clap::error::ErrorKind::UnknownArgument, message).exit();
        }
    }
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

#[tokio::main]
async fn run() {
    let cli = parse();
    let detail = if cli.log > LevelFilter::INFO { LevelFilter::INFO } else { LevelFilter::ERROR.min(cli.log) };
    // It reports every unanswered heartbeat as an error.
    let raft = if cli.log > LevelFilter::INFO { detail } else { LevelFilter::OFF };
    let format = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let format =
        if cli.log_format == LogFormat::Json { format.json().flatten_event(true).boxed() } else { format.boxed() };
    tracing_subscriber::registry()
        .with(format)
        .with(Targets::new().with_target("gpucloud", cli.log).with_target("openraft", raft).with_default(detail))
        .init();

    let outcome = match cli.command {
        Command::Up(args) => node::run(Role::Up, args).await,
        Command::Controller(args) => node::run(Role::Controller, args).await,
        Command::Host(args) => node::run(Role::Host, args).await,
        Command::Restore(args) => recovery::restore(args).await,
        Command::AdminToken(args) => recovery::admin_token(args).await,
        Command::Down { data_dir } => down::run(data_dir).await,
        Command::Doctor(args) => doctor::run(args),
        Command::Plan(args) => replay::run(args),
        Command::Selftest(args) => selftest::run(args).await,
        Command::Image(command) => image::run(command, io::stdin().is_terminal()),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "gpucloudd", &mut script);
            output::write(&script)
        }
        Command::ManPages { directory } => clap_mangen::generate_to(command(), directory).map_err(Into::into),
    };
    let code = outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            if error.is::<Invalid>() { 2 } else { 1 }
        },
        |()| 0,
    );
    // Returning would wait for blocking work, such as an image build.
    std::process::exit(code);
}
