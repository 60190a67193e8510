//! Waits until a VM reaches a state, for `gcloudctl vm wait` and every other command that waits for a VM.

use std::time::{Duration, Instant};

use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{Vm, WatchVmRequest};
use gpucloud_client::call;
use gpucloud_common::units::parse_duration;
use indicatif::ProgressBar;

use crate::error::{Exit, Result};
use crate::session::Session;
use crate::wait::{Abandoned, RECONNECT_TIMEOUT, WaitFlags};

#[derive(clap::Args)]
pub struct Args {
    /// The VM's name or id
    vm: String,
    /// The state to wait for, such as running, stopped or deleted
    #[arg(long, visible_alias = "for", default_value = "running", value_parser = parse_goal)]
    state: Goal,
    /// Give up after this long, with exit code 6
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

/// What a wait is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// The VM is running. The wait fails if this run ends first.
    Started,
    /// Like `Started`, but working SSH is enough, even if the GPU driver has failed.
    Reachable,
    /// The VM's current run has ended.
    Stopped,
    /// The VM's memory has been saved. The wait fails if the attempt does.
    Suspended,
    Moved,
    Deleted,
    /// The VM is in this state, in this run or a later one.
    InState(State),
}

fn parse_goal(text: &str) -> std::result::Result<Goal, &'static str> {
    match text.trim().to_uppercase().as_str() {
        "DELETED" => Ok(Goal::Deleted),
        name => State::from_str_name(name)
            .map(Goal::InState)
            .ok_or("expected running, stopped, deleted or another VM state"),
    }
}

pub async fn run(Args { vm, state, timeout }: Args, session: &Session) -> Result {
    let vm = match super::get(session, &vm).await {
        Err(error) if error.exit == Exit::NotFound && state == Goal::Deleted => None,
        found => Some(WaitFlags { no_wait: false, timeout }.wait_for_vm(session, found?, state).await?),
    };
    match vm {
        Some(vm) if state != Goal::Deleted => session.output.print_one(&vm),
        _ => session.output.print_if_json(&serde_json::json!({})),
    }
}

impl Goal {
    /// Returns whether the wait is over, or an error if the VM can no longer reach the goal.
    fn is_reached(self, vm: &Vm) -> Result<bool> {
        let state = vm.state();
        let may_still_start = matches!(state, State::Queued | State::Starting | State::Unknown);
        match self {
            Self::Started | Self::Reachable if state == State::Running => Ok(true),
            Self::Reachable if !vm.driver_error.is_empty() => Ok(true),
            Self::Started | Self::InState(State::Running) if !vm.driver_error.is_empty() => Err(start_error(vm)),
            Self::Started | Self::Reachable if !may_still_start => Err(start_error(vm)),
            Self::Stopped => Ok(!matches!(
                state,
                State::Stopping | State::Suspending | State::Preempting | State::Deleting | State::Unknown
            )),
            Self::Suspended if vm.saved_memory_mib > 0 => Ok(true),
            Self::Suspended if matches!(state, State::Suspending | State::Preempting | State::Unknown) => Ok(false),
            Self::Suspended if state == State::Running => Err(Exit::Failed
                .because(format!("the VM {} was not suspended, and runs on: {}", vm.name, vm.suspend_error))),
            Self::Suspended => Err(Exit::Failed.because(format!("{}. It keeps its disk", describe(vm)))),
            Self::Moved if !vm.moving_to.is_empty() => Ok(false),
            Self::Moved if vm.move_error.is_empty() => Ok(true),
            Self::Moved => Err(Exit::Failed.because(format!("{}. No data was lost", vm.move_error))),
            Self::InState(wanted) if state == wanted => Ok(true),
            Self::InState(_) if state == State::Failed => Err(start_error(vm)),
            Self::Started | Self::Reachable | Self::InState(_) | Self::Deleted => Ok(false),
        }
    }
}

fn describe(vm: &Vm) -> String {
    gpucloud_common::text::describe(&vm.name, vm.state().as_str_name(), &vm.reason)
}

/// Explains why the VM did not start, and what to do next.
fn start_error(vm: &Vm) -> crate::error::Error {
    let mut message = describe(vm);
    if !vm.console_tail.is_empty() {
        message += &format!("\nThe end of the VM's console log:\n  {}", vm.console_tail.replace('\n', "\n  "));
    }
    let name = &vm.name;
    if !vm.driver_error.is_empty() {
        message +=
            &format!("\nThe VM keeps its GPUs, and SSH works: `gcloudctl vm ssh {name} -- sudo dmesg` may say more.");
    }
    if vm.state() == State::Failed && vm.saved_memory_mib > 0 {
        message += &format!(
            "\nIts saved memory is kept. Retry with `gcloudctl vm start {name}`, or first discard that memory with \
             `gcloudctl vm stop {name} --force` to boot from the disk."
        );
    } else if vm.state() == State::Failed && !vm.host.is_empty() {
        message += &format!(
            "\nIts GPUs are free again. Retry with `gcloudctl vm start {name}`, or \
             remove the VM with `gcloudctl vm delete {name}`."
        );
    }
    Exit::Failed.because(message)
}

impl WaitFlags {
    /// Waits until the VM reaches the goal, and returns its last known state.
    pub async fn wait_for_vm(self, session: &Session, mut vm: Vm, goal: Goal) -> Result<Vm> {
        if self.no_wait || goal.is_reached(&vm)? {
            return Ok(vm);
        }
        let progress = ProgressBar::new_spinner();
        if !progress.is_hidden() {
            progress.enable_steady_tick(Duration::from_millis(120));
        }
        let outcome = self.with_timeout(watch_with_reconnects(session, &mut vm, goal, &progress)).await;
        progress.finish_and_clear();
        match outcome {
            Ok(outcome) => outcome.map(|()| vm),
            Err(Abandoned { exit, reason }) => Err(exit.because(format!(
                "{reason}; {}. The work goes on; check it with `gcloudctl vm get {}`",
                describe(&vm),
                vm.name
            ))),
        }
    }
}

/// Watches the VM, and opens a new watch whenever the controller comes back.
async fn watch_with_reconnects(session: &Session, vm: &mut Vm, goal: Goal, progress: &ProgressBar) -> Result {
    let mut last_contact = Instant::now();
    loop {
        let mut connected = false;
        let outcome = watch(session, vm, goal, progress, &mut connected).await;
        if connected {
            last_contact = Instant::now();
        }
        match outcome {
            Err(error) if error.exit == Exit::Unreachable && last_contact.elapsed() < RECONNECT_TIMEOUT => {}
            Err(error) if error.exit == Exit::NotFound && matches!(goal, Goal::Stopped | Goal::Deleted) => {
                vm.gpus.clear();
                vm.set_state(State::Deleting);
                return Ok(());
            }
            outcome => return outcome,
        }
    }
}

async fn watch(session: &Session, vm: &mut Vm, goal: Goal, progress: &ProgressBar, connected: &mut bool) -> Result {
    let mut updates = call!(session.client, VmServiceClient.watch_vm, WatchVmRequest { vm: vm.id.clone() }).await?;
    *connected = true;
    while let Some(update) = updates.message().await? {
        *vm = update;
        if goal.is_reached(vm)? {
            return Ok(());
        }
        if progress.is_hidden() && progress.message() != describe(vm) {
            eprintln!("{}", describe(vm));
        }
        progress.set_message(describe(vm));
    }
    Err(Exit::NotFound.because(format!("the VM {} was deleted", vm.name)))
}
