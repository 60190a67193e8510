//! Following a VM until it gets somewhere.

use std::time::{Duration, Instant};

use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{Vm, WatchVmRequest};
use gpucloud_client::call;
use gpucloud_common::units::parse_duration;
use indicatif::ProgressBar;

use crate::error::{Exit, Result};
use crate::session::Session;
use crate::wait::{RESTART_PATIENCE, Waiting};

#[derive(clap::Args)]
pub struct Args {
    /// A name or an id
    vm: String,
    /// One of the VM states, or deleted
    #[arg(long, visible_alias = "for", default_value = "running", value_parser = parse_goal)]
    state: Goal,
    /// Give up after this long, with exit code 6
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Running, and any end of this run is a failure.
    Up,
    /// Likewise, but SSH is enough.
    Reachable,
    /// This run has ended.
    Down,
    Moved,
    Gone,
    /// That state, whenever it comes.
    In(State),
}

fn parse_goal(text: &str) -> std::result::Result<Goal, &'static str> {
    match text.trim().to_uppercase().as_str() {
        "DELETED" => Ok(Goal::Gone),
        name => {
            State::from_str_name(name).map(Goal::In).ok_or("expected running, stopped, deleted or another VM state")
        }
    }
}

pub async fn run(Args { vm, state, timeout }: Args, session: &Session) -> Result {
    let vm = match super::get(session, &vm).await {
        Err(error) if error.exit == Exit::NotFound && state == Goal::Gone => None,
        found => Some(Waiting { no_wait: false, timeout }.until(session, found?, state).await?),
    };
    match vm.filter(|_| state != Goal::Gone) {
        Some(vm) => session.output.one(&vm),
        None => session.output.json_or(&serde_json::json!({}), || Ok(())),
    }
}

impl Goal {
    fn is_reached(self, vm: &Vm) -> Result<bool> {
        let state = vm.state();
        let is_on_its_way = matches!(state, State::Queued | State::Starting | State::Unknown);
        match self {
            Self::Up | Self::Reachable if state == State::Running => Ok(true),
            Self::Reachable if !vm.driver_error.is_empty() => Ok(true),
            Self::Up | Self::In(State::Running) if !vm.driver_error.is_empty() => Err(dead_end(vm)),
            Self::Up | Self::Reachable if !is_on_its_way => Err(dead_end(vm)),
            Self::Down => Ok(!matches!(state, State::Stopping | State::Preempting | State::Deleting | State::Unknown)),
            Self::Moved if !vm.moving_to.is_empty() => Ok(false),
            Self::Moved if vm.move_error.is_empty() => Ok(true),
            Self::Moved => Err(Exit::Failed.because(format!("{}. Nothing is lost", vm.move_error))),
            Self::In(wanted) if state == wanted => Ok(true),
            Self::In(_) if state == State::Failed => Err(dead_end(vm)),
            Self::Up | Self::Reachable | Self::In(_) | Self::Gone => Ok(false),
        }
    }
}

fn describe(vm: &Vm) -> String {
    gpucloud_common::text::describe(&vm.name, vm.state().as_str_name(), &vm.reason)
}

fn dead_end(vm: &Vm) -> crate::error::Error {
    let mut message = describe(vm);
    if !vm.console_tail.is_empty() {
        message += &format!("\nThe end of its console log:\n  {}", vm.console_tail.replace('\n', "\n  "));
    }
    let name = &vm.name;
    if !vm.driver_error.is_empty() {
        message +=
            &format!("\nIt keeps its GPUs, and SSH works: `gcloudctl vm ssh {name} -- sudo dmesg` may say more.");
    }
    if vm.state() == State::Failed {
        message +=
            &format!("\nIts GPUs are free again. Retry with `gcloudctl vm start {name}`, or `vm delete {name}`.");
    }
    Exit::Failed.because(message)
}

impl Waiting {
    /// Returns the VM as it last was.
    pub async fn until(self, session: &Session, mut vm: Vm, goal: Goal) -> Result<Vm> {
        if self.no_wait || goal.is_reached(&vm)? {
            return Ok(vm);
        }
        let progress = ProgressBar::new_spinner();
        if !progress.is_hidden() {
            progress.enable_steady_tick(Duration::from_millis(120));
        }
        let gave_up = self.bound(follow(session, &mut vm, goal, &progress)).await;
        progress.finish_and_clear();
        match gave_up {
            Ok(outcome) => outcome.map(|()| vm),
            Err((exit, what)) => Err(exit.because(format!(
                "{what}; {}. The work goes on, and `gcloudctl vm get {}` shows it",
                describe(&vm),
                vm.name
            ))),
        }
    }
}

/// Watches again whenever the controller comes back.
async fn follow(session: &Session, vm: &mut Vm, goal: Goal, progress: &ProgressBar) -> Result {
    let mut last_contact = Instant::now();
    loop {
        let mut heard = false;
        let outcome = watch(session, vm, goal, progress, &mut heard).await;
        if heard {
            last_contact = Instant::now();
        }
        match outcome {
            Err(error) if error.exit == Exit::Unreachable && last_contact.elapsed() < RESTART_PATIENCE => {}
            Err(error) if error.exit == Exit::NotFound && matches!(goal, Goal::Down | Goal::Gone) => {
                vm.gpus.clear();
                vm.set_state(State::Deleting);
                return Ok(());
            }
            outcome => return outcome,
        }
    }
}

async fn watch(session: &Session, vm: &mut Vm, goal: Goal, progress: &ProgressBar, heard: &mut bool) -> Result {
    let mut updates = call!(session.client, VmServiceClient.watch_vm, WatchVmRequest { vm: vm.id.clone() }).await?;
    *heard = true;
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
