//! The whole simulated world: the network and all machines, which are stepped together and checked after each step.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use gpucloud_client::token::Token;
use gpucloud_client::{Client, Context};
use gpucloud_controlplane::{Controller, ReplicaRole};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

use crate::checks::Checks;
use crate::machine::Machine;
use crate::network::{Net, endpoint};
use crate::users::History;
use crate::workloads::rentals;

/// The machine that runs the users' tasks.
pub const USERS: usize = 0;
/// The machines that run the operator's hosts.
pub const HOSTS: [usize; 2] = [1, 2];
/// The machine that runs a provider's hosts, in the runs that have rentals.
pub const PROVIDERS_HOSTS: usize = 3;
pub const FIRST_CONTROLLER: usize = 4;
const MACHINES: usize = FIRST_CONTROLLER + 6;
/// This many steps are two simulated minutes.
const TIMEOUT_STEPS: usize = 12_000;

/// The step and the machine, for the log.
static NOW: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub fn log_to_stderr() {
    let stamp: fn(&mut Writer<'_>) -> fmt::Result = |line| {
        let [step, machine] = NOW.each_ref().map(|part| part.load(Ordering::Relaxed));
        write!(line, "{:>7.2} s, m{machine}", step as f64 / 100.0)
    };
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_timer(stamp).with_target(false);
    // Another thread installs the logger, so that the order of this thread's hash maps stays as it is in a quiet run.
    let install = || {
        tracing_subscriber::registry()
            .with(format)
            .with(Targets::new().with_target("gpucloud", tracing::Level::DEBUG))
            .init()
    };
    std::thread::spawn(install).join().unwrap();
}

pub struct World {
    pub net: Net,
    pub machines: Vec<Machine>,
    /// The machines that are meant to be controllers.
    pub controllers: Vec<usize>,
    /// The machines that are meant to run hosts.
    pub hosts: Vec<usize>,
    pub history: Arc<Mutex<History>>,
    pub checks: Checks,
    token: Token,
}

impl World {
    /// Creates a world with one controller, which has founded the cloud and is not yet started.
    pub fn new() -> Self {
        // A panic in a task would otherwise end only that task.
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("at {} s: {panic}", NOW[0].load(Ordering::Relaxed) as f64 / 100.0);
            std::process::exit(1);
        }));
        let net = Net::default();
        let mut machines: Vec<_> = (0..MACHINES).map(|number| Machine::new(number, &net)).collect();
        let token = machines[FIRST_CONTROLLER].found_cloud();
        machines[USERS].power_on();
        Self {
            net,
            machines,
            controllers: vec![FIRST_CONTROLLER],
            hosts: HOSTS.into(),
            history: Arc::default(),
            checks: Checks::default(),
            token,
        }
    }

    /// Returns the operator's client on `machine`. The client tries the controller `first` before the others.
    pub fn client(&self, machine: usize, first: usize) -> Client {
        self.client_in(None, machine, first)
    }

    /// Returns a client like [`client`](Self::client), with which the operator acts in `tenant`.
    pub fn client_in(&self, tenant: Option<&str>, machine: usize, first: usize) -> Client {
        let endpoints = self.controllers.iter().copied().map(endpoint).collect();
        let context = Context {
            token: Token { endpoints, ..self.token.clone() }.reveal(),
            tenant: tenant.map(String::from),
            endpoint: None,
        };
        let client = Client::with_network(self.net.port(machine), &context).unwrap();
        client.dialer.prefer(&endpoint(first));
        client
    }

    pub fn start(&mut self, machine: usize) {
        let operator = self.client(machine, FIRST_CONTROLLER);
        if machine == PROVIDERS_HOSTS {
            let provider = self.client_in(Some(rentals::PROVIDER), machine, FIRST_CONTROLLER);
            self.machines[machine].start_hosts(provider, rentals::POOL);
        } else if HOSTS.contains(&machine) {
            self.machines[machine].start_hosts(operator, "");
        } else {
            self.machines[machine].start_controller(operator);
        }
    }

    pub fn spawn(&self, user: impl Future<Output = ()> + Send + 'static) {
        self.machines[USERS].runtime.as_ref().unwrap().spawn(user);
    }

    /// Runs the world until a user's task has ended, and returns its result.
    pub fn finish<T: Send + 'static>(&mut self, task: impl Future<Output = T> + Send + 'static) -> T {
        let (sender, receiver) = std::sync::mpsc::channel();
        self.spawn(async move { sender.send(task.await).unwrap() });
        for _ in 0..TIMEOUT_STEPS {
            if let Ok(result) = receiver.try_recv() {
                return result;
            }
            self.step();
        }
        panic!("a call gets no answer although there is no fault");
    }

    /// Returns each running controller with the number of its machine.
    pub fn running_controllers(&self) -> Vec<(usize, Controller)> {
        self.net
            .0
            .lock()
            .unwrap()
            .listeners
            .iter()
            .map(|(machine, (_, controller))| (*machine, controller.clone()))
            .collect()
    }

    /// Returns a controller that believes that it is the leader.
    pub fn leader(&self) -> Option<(usize, Controller)> {
        self.running_controllers()
            .into_iter()
            .find(|(_, controller)| matches!(*controller.role().borrow(), ReplicaRole::Leading(_)))
    }

    pub fn step(&mut self) {
        self.net.step();
        let (frozen, step) = self.net.0.lock().map(|net_state| (net_state.frozen.clone(), net_state.step)).unwrap();
        NOW[0].store(step, Ordering::Relaxed);
        for machine in &mut self.machines {
            NOW[1].store(machine.number as u64, Ordering::Relaxed);
            machine.step(frozen.contains(&machine.number));
        }
        NOW[1].store(USERS as u64, Ordering::Relaxed);
        let controllers = self.running_controllers();
        self.checks.after_step(step, &controllers, &self.machines, &mut self.history.lock().unwrap());
    }

    pub fn run_steps(&mut self, count: usize) {
        for _ in 0..count {
            self.step();
        }
    }

    /// Steps the world until `missing` returns `Ok`. Its error says what is still not as it should be.
    pub fn run_until(&mut self, missing: impl Fn(&Self) -> Result<(), String>) {
        for _ in 0..TIMEOUT_STEPS / 10 {
            if missing(self).is_ok() {
                return;
            }
            self.run_steps(10);
        }
        missing(self).unwrap_or_else(|cause| panic!("the cloud does not converge: {cause}"));
    }
}
