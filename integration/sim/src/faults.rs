//! One run of the simulation: a cloud grows, faults strike it while users work, and then the faults heal.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::sync::atomic::Ordering;

use crate::checks::converged;
use crate::network::endpoint;
use crate::workloads::{User, clusters, jobs, rentals, volumes};
use crate::world::{FIRST_CONTROLLER, HOSTS, PROVIDERS_HOSTS, USERS, World};
use crate::{random, users};

const DAY_MS: i64 = 86_400_000;

/// Runs the simulation for the current seed, and returns a summary. A failed check ends the process.
pub fn run() -> String {
    let mut world = World::new();
    world.controllers.extend((1..if random::one_in(5) { 5 } else { 3 }).map(|nth| FIRST_CONTROLLER + nth));
    for machine in world.controllers.clone().into_iter().chain(HOSTS) {
        world.start(machine);
    }
    world.run_until(converged);
    let has_rentals = random::one_in(2);
    if has_rentals {
        open_market(&mut world);
    }
    start_workloads(&world, has_rentals);

    let clients = || world.controllers.iter().map(|controller| world.client(USERS, *controller)).collect::<Vec<_>>();
    for _ in 0..3 {
        world.history.lock().unwrap().users += 1;
        world.spawn(users::manage_vms(clients(), world.history.clone()));
    }
    for (client, controller) in clients().into_iter().zip(&world.controllers) {
        world.spawn(users::check_reads(client, world.history.clone(), endpoint(*controller)));
    }

    let mut injector = FaultInjector { has_changed_members: false, failing_disks: BTreeSet::new() };
    for _ in 0..8 {
        injector.inject_fault(&mut world);
        // Now and then a fault lasts long enough for hosts to be given up.
        let steps = if random::one_in(60) { 3000 } else { random::below(200) };
        world.run_steps(steps);
        if random::one_in(2) {
            injector.heal(&mut world);
        }
    }
    injector.heal(&mut world);
    world.run_steps(100);
    world.history.lock().unwrap().is_closing = true;
    world.run_until(converged);
    if has_rentals {
        let renter = world.client_in(Some(rentals::RENTER), USERS, world.controllers[0]);
        let charges = world.finish(rentals::read_charges(renter));
        world.checks.stopwatch.check(&charges);
    }
    format!("trace {:016x} {}", world.checks.trace.finish(), random::format_counters())
}

/// Adds a provider, its hosts and its offer.
fn open_market(world: &mut World) {
    let provider = world.client_in(Some(rentals::PROVIDER), USERS, FIRST_CONTROLLER);
    world.finish(rentals::open_pool(world.client(USERS, FIRST_CONTROLLER), provider.clone()));
    world.hosts.push(PROVIDERS_HOSTS);
    world.start(PROVIDERS_HOSTS);
    world.run_until(converged);
    world.finish(rentals::make_offer(provider));
}

fn start_workloads(world: &World, has_rentals: bool) {
    let user = |tenant| {
        let clients = world.controllers.iter().map(|controller| world.client_in(tenant, USERS, *controller));
        User::new(clients.collect(), world.history.clone())
    };
    if has_rentals {
        world.spawn(rentals::work(user(Some(rentals::RENTER))));
    }
    if random::one_in(2) {
        world.spawn(jobs::work(user(None)));
    }
    if random::one_in(2) {
        world.spawn(volumes::work(user(None)));
    }
    if random::one_in(2) {
        world.spawn(clusters::work(user(None)));
    }
}

struct FaultInjector {
    /// The controllers change only once in a run, since a second change during the first could cost the quorum for
    /// good.
    has_changed_members: bool,
    /// The machines whose disks fail until the next healing.
    failing_disks: BTreeSet<usize>,
}

impl FaultInjector {
    /// Causes one random fault. The victim is the leader more often than any other controller.
    fn inject_fault(&mut self, world: &mut World) {
        let any_controller = *random::pick(&world.controllers).unwrap();
        let leader = world.leader().map(|(machine, _)| machine).filter(|machine| world.controllers.contains(machine));
        let victim = match leader {
            Some(leader) if random::one_in(2) => leader,
            _ => any_controller,
        };
        let host = *random::pick(&world.hosts).unwrap();
        let everyone = 0..world.machines.len();
        let net = world.net.clone();
        let operator = world.client(USERS, any_controller);
        let cut = |directions: &mut dyn Iterator<Item = (usize, usize)>| net.0.lock().unwrap().cut.extend(directions);
        let mut others = everyone.clone().filter(|other| *other != victim && *other != USERS);
        let fault = match random::below(16) {
            0 | 1 => {
                cut(&mut others.flat_map(|other| [(victim, other), (other, victim)]));
                "partitions"
            }
            2 => {
                cut(&mut others.map(|other| (victim, other)));
                "one_way_partitions"
            }
            3 => {
                cut(&mut others.map(|other| (other, victim)));
                "one_way_partitions"
            }
            4 => {
                let other = others.nth(random::below(world.controllers.len())).unwrap();
                cut(&mut [(victim, other), (other, victim)].into_iter());
                "partitions"
            }
            5 => {
                cut(&mut everyone.flat_map(|other| [(host, other), (other, host)]));
                "hosts_cut_off"
            }
            6 => {
                net.0.lock().unwrap().max_delay_steps = 1 + random::below(30);
                "delays"
            }
            7 | 8 => {
                let machine = if random::one_in(4) { host } else { victim };
                world.machines[machine].power_off();
                "crashes"
            }
            9 => {
                for machine in world.controllers.clone() {
                    world.machines[machine].power_off();
                }
                "blackouts"
            }
            10 => {
                net.0.lock().unwrap().frozen.insert(victim);
                "freezes"
            }
            11 => {
                let jump_ms = (random::below(2 * DAY_MS as usize) as i64 - DAY_MS) >> random::below(12);
                world.machines[victim].clock.0.fetch_add(jump_ms, Ordering::Relaxed);
                "clock_jumps"
            }
            12 if world.running_controllers().iter().any(|(machine, _)| *machine == victim) => {
                self.failing_disks.insert(victim);
                world.machines[victim].files.lock().unwrap().disk.fail();
                "failed_disks"
            }
            13 if random::one_in(2) => {
                world.spawn(users::drain_for_a_while(operator, format!("h{host}a")));
                "drains"
            }
            14 if !self.has_changed_members => {
                self.has_changed_members = true;
                change_members(world, victim)
            }
            15 if random::one_in(2) => {
                upgrade_controllers(world);
                "upgrades"
            }
            _ => {
                world.spawn(users::step_down(operator));
                "step_downs_asked"
            }
        };
        tracing::info!("FAULT: {fault} (controller m{victim}, host m{host})");
        random::count_event(fault);
    }

    /// Repairs the network and the disks, and starts every machine that is off and should run.
    fn heal(&mut self, world: &mut World) {
        tracing::info!("HEALED");
        let mut net_state = world.net.0.lock().unwrap();
        net_state.cut.clear();
        net_state.frozen.clear();
        net_state.max_delay_steps = 0;
        drop(net_state);
        for machine in std::mem::take(&mut self.failing_disks) {
            world.machines[machine].power_off();
        }
        for machine in 1..world.machines.len() {
            let files = world.machines[machine].files.lock().unwrap();
            let was_member = files.identity.is_some() && !files.is_locked_out;
            drop(files);
            let is_wanted = was_member || world.hosts.contains(&machine) || world.controllers.contains(&machine);
            if is_wanted && world.machines[machine].runtime.is_none() {
                world.start(machine);
            }
        }
    }
}

/// Restarts the controllers one by one with a newer protocol version. Now and then a controller is left out.
fn upgrade_controllers(world: &mut World) {
    for machine in world.controllers.clone() {
        if random::one_in(8) {
            continue;
        }
        world.machines[machine].newest_protocol = 2;
        world.machines[machine].power_off();
        world.start(machine);
        world.run_steps(random::below(60));
    }
}

/// Adds a controller, removes `victim`, or makes `victim` lose its store. Returns the fault's name.
fn change_members(world: &mut World, victim: usize) -> &'static str {
    match random::below(3) {
        0 => {
            let new = FIRST_CONTROLLER + world.controllers.len();
            world.machines[new].newest_protocol = 2;
            world.controllers.push(new);
            world.start(new);
            "joins"
        }
        1 => {
            let number = world.machines[victim].files.lock().unwrap().identity.as_ref().unwrap().member.id;
            world.controllers.retain(|machine| *machine != victim);
            world.spawn(users::remove_controller(world.client(USERS, victim), format!("controller-{number}")));
            "removals"
        }
        _ => {
            world.machines[victim].power_off();
            let mut files = world.machines[victim].files.lock().unwrap();
            // A real controller notes the other controllers' addresses in its file as it runs.
            let member = &mut files.identity.as_mut().unwrap().member;
            let others = world.controllers.iter().filter(|machine| **machine != victim);
            member.addresses = (100..).zip(others.map(|machine| endpoint(*machine))).collect();
            files.has_lost_its_store = true;
            "lost_stores"
        }
    }
}
