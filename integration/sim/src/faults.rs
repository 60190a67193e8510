//! One run: a cloud grows, suffers while users work, and heals.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::sync::atomic::Ordering;

use crate::checks::converged;
use crate::network::endpoint;
use crate::workloads::{User, clusters, jobs, rentals, volumes};
use crate::world::{FIRST_CONTROLLER, HOSTS, PROVIDERS_HOSTS, USERS, World};
use crate::{chance, users};

const DAY_MS: i64 = 86_400_000;

/// Returns a summary. It ends the process if a check fails.
pub fn run() -> String {
    let mut world = World::new();
    world.controllers.extend((1..if chance::one_in(5) { 5 } else { 3 }).map(|nth| FIRST_CONTROLLER + nth));
    world.controllers.clone().into_iter().chain(HOSTS).for_each(|machine| world.start(machine));
    world.run_until(converged);
    let has_rentals = chance::one_in(2);
    if has_rentals {
        open_market(&mut world);
    }
    start_workloads(&world, has_rentals);

    let clients = || world.controllers.iter().map(|controller| world.client(USERS, *controller)).collect::<Vec<_>>();
    for _ in 0..3 {
        world.ledger.lock().unwrap().users += 1;
        world.spawn(users::user(clients(), world.ledger.clone()));
    }
    for (client, controller) in clients().into_iter().zip(&world.controllers) {
        world.spawn(users::reader(client, world.ledger.clone(), endpoint(*controller)));
    }

    let mut storm = Storm { has_changed_members: false, failing: BTreeSet::new() };
    for _ in 0..8 {
        storm.strike(&mut world);
        // Now and then a fault lasts long enough for hosts to be given up.
        let steps = if chance::one_in(60) { 3000 } else { chance::below(200) };
        (0..steps).for_each(|_| world.step());
        if chance::one_in(2) {
            storm.heal(&mut world);
        }
    }
    storm.heal(&mut world);
    (0..100).for_each(|_| world.step());
    world.ledger.lock().unwrap().is_closing = true;
    world.run_until(converged);
    if has_rentals {
        let renter = world.client_in(Some(rentals::RENTER), USERS, world.controllers[0]);
        let charges = world.finish(rentals::read_charges(renter));
        world.checks.stopwatch.check(&charges);
    }
    format!("trace {:016x} {}", world.checks.trace.finish(), chance::tally())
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
        User::new(clients.collect(), world.ledger.clone())
    };
    if has_rentals {
        world.spawn(rentals::work(user(Some(rentals::RENTER))));
    }
    if chance::one_in(2) {
        world.spawn(jobs::work(user(None)));
    }
    if chance::one_in(2) {
        world.spawn(volumes::work(user(None)));
    }
    if chance::one_in(2) {
        world.spawn(clusters::work(user(None)));
    }
}

struct Storm {
    /// Once in a run, since a second change during the first could cost the quorum for good.
    has_changed_members: bool,
    failing: BTreeSet<usize>,
}

impl Storm {
    fn strike(&mut self, world: &mut World) {
        let any = *chance::among(&world.controllers).unwrap();
        let leader = world.leader().map(|(machine, _)| machine).filter(|machine| world.controllers.contains(machine));
        let victim = leader.filter(|_| chance::one_in(2)).unwrap_or(any);
        let (host, everyone) = (*chance::among(&world.hosts).unwrap(), 0..world.machines.len());
        let (net, operator) = (world.net.clone(), world.client(USERS, any));
        let cut = |ways: &mut dyn Iterator<Item = (usize, usize)>| net.0.lock().unwrap().cut.extend(ways);
        let mut others = everyone.clone().filter(|other| *other != victim && *other != USERS);
        let fault = match chance::below(16) {
            0 | 1 => (cut(&mut others.flat_map(|other| [(victim, other), (other, victim)])), "partitions").1,
            2 => (cut(&mut others.map(|other| (victim, other))), "one_way_partitions").1,
            3 => (cut(&mut others.map(|other| (other, victim))), "one_way_partitions").1,
            4 => {
                let other = others.nth(chance::below(world.controllers.len())).unwrap();
                (cut(&mut [(victim, other), (other, victim)].into_iter()), "partitions").1
            }
            5 => (cut(&mut everyone.flat_map(|other| [(host, other), (other, host)])), "hosts_cut_off").1,
            6 => (net.0.lock().unwrap().max_delay_steps = 1 + chance::below(30), "delays").1,
            7 | 8 => (world.machines[if chance::one_in(4) { host } else { victim }].power_off(), "crashes").1,
            9 => (world.controllers.clone().into_iter().for_each(|it| world.machines[it].power_off()), "blackouts").1,
            10 => (net.0.lock().unwrap().frozen.insert(victim), "freezes").1,
            11 => {
                let jump = (chance::below(2 * DAY_MS as usize) as i64 - DAY_MS) >> chance::below(12);
                (world.machines[victim].clock.0.fetch_add(jump, Ordering::Relaxed), "clock_jumps").1
            }
            12 if world.running_controllers().iter().any(|(machine, _)| *machine == victim) => {
                self.failing.insert(victim);
                (world.machines[victim].files.lock().unwrap().disk.fail(), "failed_disks").1
            }
            13 if chance::one_in(2) => {
                (world.spawn(users::drain_for_a_while(operator, format!("h{host}a"))), "drains").1
            }
            14 if !std::mem::replace(&mut self.has_changed_members, true) => change_members(world, victim),
            15 if chance::one_in(2) => {
                for machine in world.controllers.clone().into_iter().filter(|_| !chance::one_in(8)) {
                    world.machines[machine].newest_protocol = 2;
                    world.machines[machine].power_off();
                    world.start(machine);
                    (0..chance::below(60)).for_each(|_| world.step());
                }
                "upgrades"
            }
            _ => (world.spawn(users::step_down(operator)), "step_downs_asked").1,
        };
        tracing::info!("FAULT: {fault} (controller m{victim}, host m{host})");
        chance::count(fault);
    }

    fn heal(&mut self, world: &mut World) {
        tracing::info!("HEALED");
        let mut wires = world.net.0.lock().unwrap();
        (wires.cut, wires.frozen, wires.max_delay_steps) = Default::default();
        drop(wires);
        std::mem::take(&mut self.failing).into_iter().for_each(|machine| world.machines[machine].power_off());
        for machine in 1..world.machines.len() {
            let files = world.machines[machine].files.lock().unwrap();
            let was_in = files.identity.is_some() && !files.is_locked_out;
            drop(files);
            let is_wanted = was_in || world.hosts.contains(&machine) || world.controllers.contains(&machine);
            if is_wanted && world.machines[machine].runtime.is_none() {
                world.start(machine);
            }
        }
    }
}

fn change_members(world: &mut World, victim: usize) -> &'static str {
    match chance::below(3) {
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
            // The real one notes these in its file as it runs.
            let member = &mut files.identity.as_mut().unwrap().member;
            member.addresses =
                (100..).zip(world.controllers.iter().filter(|it| **it != victim).map(|it| endpoint(*it))).collect();
            files.has_lost_its_store = true;
            "lost_stores"
        }
    }
}
