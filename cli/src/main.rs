//! gcloudctl: the command line of gpucloud.

mod backup;
mod cluster;
mod console;
mod context;
mod controller;
mod error;
mod events;
mod gpu;
mod host;
mod image;
mod job;
mod join_token;
mod limits;
mod market;
mod output;
mod power;
mod queue;
mod quota;
mod session;
mod ssh;
mod ssh_key;
mod status;
mod storage;
mod tenant;
mod token;
mod upload;
mod user;
mod vm;
mod wait;
mod warning;
mod webhook;

use clap::{CommandFactory, Parser, Subcommand};
use error::Result;
use output::Output;
use session::Session;

/// Create and use GPU VMs in a gpucloud.
#[derive(Parser)]
#[command(version, after_help = error::EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: session::Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Virtual machines
    #[command(subcommand)]
    Vm(Box<vm::Command>),
    /// Commands that run on VMs of their own, through the queue
    #[command(subcommand)]
    Job(Box<job::Command>),
    /// Kubernetes clusters that VMs join by themselves
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Like nodes of a cluster, which come and go with its pods
    #[command(subcommand)]
    NodePool(cluster::pool::Command),
    /// What VMs boot from
    #[command(subcommand)]
    Image(image::Command),
    /// The VMs that wait for room
    #[command(subcommand)]
    Queue(queue::Command),
    /// How much a tenant and its users may have at once
    #[command(subcommand)]
    Quota(quota::Command),
    /// Disks that outlive VMs
    #[command(subcommand)]
    Volume(storage::volume::Command),
    /// Files that many VMs mount at once
    #[command(subcommand)]
    Share(storage::share::Command),
    /// Network file systems that hold shares for many hosts
    #[command(subcommand)]
    Filesystem(storage::filesystem::Command),
    /// The hosts of one provider, and what they earn
    #[command(subcommand)]
    Pool(market::pool::Command),
    /// GPUs for rent
    #[command(subcommand)]
    Offer(market::offer::Command),
    /// What a tenant has paid ahead
    #[command(subcommand)]
    Credit(market::credit::Command),
    /// The most that a tenant spends in a month
    #[command(subcommand)]
    Budget(market::credit::Budget),
    /// What providers have been paid
    #[command(subcommand)]
    Payout(market::credit::Payout),
    /// GPU-hours and their cost, by tenant, user and model
    Usage(market::statement::UsageArgs),
    /// A tenant's charges and payments in one month
    Invoice(market::statement::InvoiceArgs),
    /// Every entry that has moved money, for an operator
    Ledger(market::Period),
    /// The GPUs and their models
    #[command(subcommand)]
    Gpu(gpu::Command),
    /// The machines that run VMs
    #[command(subcommand)]
    Host(host::Command),
    /// Power limits that several hosts share
    #[command(subcommand)]
    Circuit(power::Command),
    /// The machines that keep the cloud's state
    #[command(subcommand)]
    Controller(controller::Command),
    /// What a further host or controller needs to join
    #[command(subcommand)]
    JoinToken(join_token::Command),
    /// Save the cloud's state and keys under a passphrase, for `gpucloudd restore`
    Backup(backup::Args),
    /// Say that the users and the books of a restored cloud are right again
    ConfirmRestore,
    /// Groups that share hosts and nothing else
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// The people and programs of a tenant
    #[command(subcommand)]
    User(user::Command),
    /// What users sign in with
    #[command(subcommand)]
    Token(token::Command),
    /// Sign in with a token, and keep it as the current context
    Login(context::Login),
    /// The clouds and users that you have signed in as
    #[command(subcommand)]
    Context(context::Command),
    /// Open the web console, signed in as you
    Console(console::Args),
    /// Messages to your own server about preemptions, quarantines, lost hosts, low credit and timed deletions
    #[command(subcommand)]
    Webhook(webhook::Command),
    /// Who did what, the oldest first
    Events(events::Args),
    /// Public keys that open all of your VMs
    #[command(subcommand)]
    SshKey(ssh_key::Command),
    /// Set up plain ssh, rsync and VS Code to reach your VMs by name
    SshConfig(ssh::config::Args),
    /// The cloud at a glance
    Status,
    /// Print the cloud's CA certificate, with which curl and other programs verify it
    Ca,
    /// Print a completion script for your shell
    Completion { shell: clap_complete::Shell },
    /// Write a manual page for each command
    #[command(hide = true)]
    ManPages { directory: std::path::PathBuf },
}

async fn run(Cli { command, output, connection }: Cli) -> Result {
    let session = || Session::open(&connection, output);
    match command {
        Command::Vm(command) => vm::run(*command, &session()?).await,
        Command::Job(command) => job::run(*command, &session()?).await,
        Command::Cluster(command) => cluster::run(command, &session()?).await,
        Command::NodePool(command) => cluster::pool::run(command, &session()?).await,
        Command::Image(command) => image::run(command, &session()?).await,
        Command::Volume(command) => storage::volume::run(command, &session()?).await,
        Command::Share(command) => storage::share::run(command, &session()?).await,
        Command::Filesystem(command) => storage::filesystem::run(command, &session()?).await,
        Command::Queue(command) => queue::run(command, &session()?).await,
        Command::Quota(command) => quota::run(command, &session()?).await,
        Command::Circuit(command) => power::run(command, &session()?).await,
        Command::Pool(command) => market::pool::run(command, &session()?).await,
        Command::Offer(command) => market::offer::run(command, &session()?).await,
        Command::Credit(command) => market::credit::run(command, &session()?).await,
        Command::Budget(command) => market::credit::budget(command, &session()?).await,
        Command::Payout(command) => market::credit::pay_out(command, &session()?).await,
        Command::Usage(args) => market::statement::usage(args, &session()?).await,
        Command::Invoice(args) => market::statement::invoice(args, &session()?).await,
        Command::Ledger(period) => market::statement::ledger(period, &session()?).await,
        Command::Gpu(command) => gpu::run(command, &session()?).await,
        Command::Host(command) => host::run(command, &session()?).await,
        Command::Controller(command) => controller::run(command, &session()?).await,
        Command::JoinToken(command) => join_token::run(command, &session()?).await,
        Command::Backup(args) => backup::run(args, &session()?).await,
        Command::ConfirmRestore => backup::confirm_restore(&session()?).await,
        Command::Tenant(command) => tenant::run(command, &session()?).await,
        Command::User(command) => user::run(command, &session()?).await,
        Command::Token(command) => token::run(command, &session()?).await,
        Command::Login(login) => context::login(login, &connection, output).await,
        Command::Context(command) => context::run(command, &connection, output),
        Command::Console(args) => console::run(args, &session()?).await,
        Command::Webhook(command) => webhook::run(command, &session()?).await,
        Command::Events(args) => events::run(args, &session()?).await,
        Command::SshKey(command) => ssh_key::run(command, &session()?).await,
        Command::SshConfig(args) => ssh::config::run(args, &session()?).await,
        Command::Status => status::run(&session()?).await,
        Command::Ca => status::ca(&session()?).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gcloudctl", &mut script);
            output::write(&script)
        }
        Command::ManPages { directory } => Ok(clap_mangen::generate_to(Cli::command(), directory)?),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let code = run(Cli::parse()).await.map_or_else(error::Error::report, |()| 0);
    // Returning would wait for a thread that is reading stdin.
    std::process::exit(code);
}
