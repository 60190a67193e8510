//! `gcloudctl vm`.

mod create;
mod show;
pub mod spec;
mod streams;
pub mod wait;

use clap::Subcommand;
use gpucloud_api::v1::connect_vm_request::Target;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::money::parse_money;
use wait::Goal;

use crate::error::Result;
use crate::session::Session;
use crate::ssh;
use crate::wait::Waiting;

/// One VM, and how long to wait for it.
#[derive(clap::Args)]
pub struct Subject {
    /// A name or an id
    vm: String,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create a VM, and wait until SSH works and it has joined any cluster
    Create(Box<spec::Create>),
    /// List the tenant's VMs
    #[command(visible_alias = "ls")]
    List,
    /// Show one VM
    Get { vm: String },
    /// Change a stopped VM's GPUs, sizes and shares, or any VM's ports, limits, timeouts and priority
    Update(spec::Update),
    /// Start a stopped VM again, with its files, on another host if its own is full
    Start {
        #[command(flatten)]
        subject: Subject,
        /// Wait in the queue if there is no room or no quota now
        #[arg(long)]
        queue: bool,
        /// Start a rented VM without GPUs, free of charge and for at most an hour, to fetch its files
        #[arg(long, conflicts_with = "queue")]
        for_files: bool,
        /// Agree to pay up to this much for each GPU-hour, where that is more than it last paid
        #[arg(long, value_name = "AMOUNT", value_parser = parse_money)]
        accept_price: Option<i64>,
        /// The same for each GiB-month of its disk
        #[arg(long, value_name = "AMOUNT", value_parser = parse_money)]
        accept_disk_price: Option<i64>,
    },
    /// Shut a VM down; it keeps its disk and frees its GPUs
    Stop {
        #[command(flatten)]
        subject: Subject,
        /// Cut the power without asking the guest
        #[arg(long)]
        force: bool,
    },
    /// Shut a VM down and boot it again, keeping its GPUs
    Reboot(Subject),
    /// Rehearse an eviction of a spot VM, with the full notice
    Preempt(Subject),
    /// Move a stopped VM, with its volumes, to another host
    Move {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        destination: crate::storage::Destination,
    },
    /// Delete VMs and their disks; their volumes and shares stay
    #[command(visible_alias = "rm")]
    Delete {
        /// Names or ids
        #[arg(required = true, value_name = "VM")]
        vms: Vec<String>,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Wait until a VM is in some state
    Wait(wait::Args),
    /// Open a shell in a VM, or run a command there
    Ssh(ssh::Shell),
    /// Copy files or directories to or from a VM; write its side as NAME:PATH
    Cp(ssh::Copy),
    /// Make a VM's port reachable on this machine's loopback, until Ctrl-C
    Tunnel(ssh::Tunnel),
    /// Open a VM in VS Code, over SSH
    Code(ssh::editors::Code),
    /// Start Jupyter in a VM, and print a URL that leads to it until Ctrl-C
    Jupyter(ssh::editors::Jupyter),
    /// Attach to the serial console; Ctrl-] leaves
    Console { vm: String },
    /// Print the serial console's output since the VM last started
    Logs {
        vm: String,
        /// Keep printing until the VM stops
        #[arg(short, long)]
        follow: bool,
    },
    /// Join stdin and stdout to a VM's SSH server, as ssh's ProxyCommand
    Proxy { vm: String },
    /// Print a VM's host key, as ssh's KnownHostsCommand
    HostKey { vm: String },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create(args) => create::run(&args, session).await,
        Command::List => output.list(&all(session).await?, "There is no VM. Create one: gcloudctl vm create --gpu any"),
        Command::Get { vm } => output.one(&get(session, &vm).await?),
        Command::Update(update) => output.one(&call!(client, VmServiceClient.update_vm, update.request()?).await?),
        Command::Start { subject: Subject { vm, waiting }, queue, for_files, accept_price, accept_disk_price } => {
            let request = StartVmRequest {
                vm,
                queue,
                for_files,
                accept_price_micros: accept_price,
                accept_disk_price_micros: accept_disk_price,
            };
            let vm = call!(client, VmServiceClient.start_vm, request).await?;
            create::tell_price(session, &vm);
            output.one(&waiting.until(session, vm, Goal::Up).await?)
        }
        Command::Stop { subject: Subject { vm, waiting }, force } => {
            let vm = call!(client, VmServiceClient.stop_vm, StopVmRequest { vm, force }).await?;
            output.one(&waiting.until(session, vm, Goal::Down).await?)
        }
        Command::Reboot(Subject { vm, waiting }) => {
            let vm = call!(client, VmServiceClient.reboot_vm, RebootVmRequest { vm }).await?;
            output.one(&waiting.until(session, vm, Goal::Up).await?)
        }
        Command::Preempt(Subject { vm, waiting }) => {
            let before = get(session, &vm).await?;
            if before.spot && before.on_preempt() == vm::OnPreempt::Delete {
                output.confirm(&format!("delete the VM {} and its disk, as --on-preempt delete asks", before.name))?;
            }
            let vm = call!(client, VmServiceClient.preempt_vm, PreemptVmRequest { vm: before.id }).await?;
            output.one(&waiting.until(session, vm, Goal::Down).await?)
        }
        Command::Move { subject: Subject { vm, mut waiting }, destination } => {
            let request = MoveVmRequest { vm, host: destination.host(), cancel: destination.cancel };
            waiting.no_wait |= destination.cancel;
            output.one(
                &waiting.until(session, call!(client, VmServiceClient.move_vm, request).await?, Goal::Moved).await?,
            )
        }
        Command::Delete { vms, waiting } => delete(session, &vms, waiting).await,
        Command::Wait(args) => wait::run(args, session).await,
        Command::Ssh(shell) => shell.run(session).await,
        Command::Cp(copy) => copy.run(session).await,
        Command::Tunnel(tunnel) => tunnel.run(session).await,
        Command::Code(code) => code.run(session).await,
        Command::Jupyter(jupyter) => jupyter.run(session).await,
        Command::Console { vm } => streams::console(session, &vm).await,
        Command::Logs { vm, follow } => streams::logs(session, vm, follow).await,
        Command::Proxy { vm } => {
            ssh::register_own_key(session).await?;
            streams::pipe(session, ssh::config::vm_name(&vm), Target::Ssh).await
        }
        Command::HostKey { vm } => ssh::print_host_key(session, ssh::config::vm_name(&vm)).await,
    }
}

pub async fn get(session: &Session, vm: &str) -> Result<Vm> {
    Ok(call!(session.client, VmServiceClient.get_vm, GetVmRequest { vm: vm.to_owned() }).await?)
}

pub async fn all(session: &Session) -> Result<Vec<Vm>> {
    Ok(list!(session.client, VmServiceClient.list_vms, ListVmsRequest, vms).await?)
}

/// Looks all of them up first, so that a mistyped name deletes nothing.
async fn delete(session: &Session, names: &[String], waiting: Waiting) -> Result {
    let mut vms: Vec<Vm> = Vec::new();
    for name in names {
        let vm = get(session, name).await?;
        vms.retain(|other| other.id != vm.id);
        vms.push(vm);
    }
    let list = vms.iter().map(|vm| vm.name.as_str()).collect::<Vec<_>>().join(", ");
    session.output.confirm(&format!("delete {list}, with all files"))?;
    let mut replies = Vec::new();
    for vm in &vms {
        replies.push(call!(session.client, VmServiceClient.delete_vm, DeleteVmRequest { vm: vm.id.clone() }).await?);
    }
    for vm in vms {
        waiting.until(session, vm, Goal::Gone).await?;
    }
    ssh::config::refresh(session).await;
    match replies.as_slice() {
        [one] => session.output.json_or(one, || Ok(())),
        several => session.output.json_or(several, || Ok(())),
    }
}
