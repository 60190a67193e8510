//! The books, beside a stopwatch that no failover, retry or clock can upset.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_api::link::vm_report::{Phase, Vmm};
use gpucloud_api::link::{Holding, Holdings, VmOrder, VmReport};
use gpucloud_api::unix_ms;
use gpucloud_api::v1::gpu::State as GpuState;
use gpucloud_api::v1::ledger_entry::Kind;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_api::v1::{Charge, GpuRequest, LedgerEntry, PaymentRequest, ShareMount};
use gpucloud_common::RejectionKind;
use gpucloud_common::node::PROTOCOLS;
use gpucloud_common::period::DAY_MS;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::*;
use gpucloud_state::{HOUR_MS, State, entry_in};
use proptest::prelude::*;

use crate::contact::Contacts;
use crate::placement::fleet::Fleet;
use crate::placement::host_view::Presence;
use crate::placement::{Wish, decide};
use crate::tests::{apply_beside_a_snapshot, host};
use crate::{billing, expiry};

const PROVIDER: &str = "lab";
const TENANTS: [&str; 3] = ["ann", "bob", PROVIDER];
/// Each with its model. The second is on offer by night in Berlin.
const HOSTS: [(&str, &str); 2] = [("a", "t4"), ("b", "l4")];
/// Two month ends, a leap day's, a year's, and both of Berlin's changes of the clock.
const STARTS: [&str; 6] = [
    "2027-01-31T23:58:00Z",
    "2027-04-30T22:30:00Z",
    "2028-02-29T23:59:30Z",
    "2027-12-31T23:59:59Z",
    "2027-03-28T00:58:00Z",
    "2027-10-31T00:58:00Z",
];

#[derive(Debug, Clone)]
enum Step {
    Create {
        tenant: usize,
        host: usize,
        gpus: u32,
        bid: Option<i64>,
    },
    Stop(usize),
    Start(usize),
    Delete(usize),
    /// The hosts report that each VM has got where it was going.
    Report,
    Pass(i64),
    Silence(i64),
    Failover {
        gap_ms: i64,
        skew_ms: i64,
    },
    Jump(i64),
    /// A tick, a report or a payment is committed once more.
    Retry(usize),
    Pay(usize, Kind, i64),
    /// The first few GPUs of a host are quarantined, and the first few of those have left the PCI bus.
    Quarantine {
        host: usize,
        gpus: usize,
        lost: usize,
    },
    /// The cloud is restored, and a host turns out to run that VM, if the backup has it stopped.
    Restore(usize),
}

fn any_step() -> impl Strategy<Value = Step> {
    let jump = || prop_oneof![-5000..5000i64, Just(HOUR_MS), Just(-HOUR_MS), -40 * DAY_MS..40 * DAY_MS];
    let create = (0..3usize, 0..2usize, 1..4u32, proptest::option::of(300_000..900_000i64));
    let kind = proptest::sample::select(&[Kind::Credit, Kind::Refund, Kind::Payout]);
    prop_oneof![
        5 => create.prop_map(|(tenant, host, gpus, bid)| Step::Create { tenant, host, gpus, bid }),
        2 => (0..6usize).prop_map(Step::Stop),
        2 => (0..6usize).prop_map(Step::Start),
        1 => (0..6usize).prop_map(Step::Delete),
        6 => Just(Step::Report),
        6 => prop_oneof![1..200_000i64, 1..3 * HOUR_MS].prop_map(Step::Pass),
        1 => (5001..2 * HOUR_MS).prop_map(Step::Silence),
        2 => (0..HOUR_MS, jump()).prop_map(|(gap_ms, skew_ms)| Step::Failover { gap_ms, skew_ms }),
        2 => jump().prop_map(Step::Jump),
        3 => (0..20usize).prop_map(Step::Retry),
        2 => (0..3usize, kind, 1..2_000_000i64).prop_map(|(tenant, kind, amount)| Step::Pay(tenant, kind, amount)),
        2 => (0..2usize, 0..5usize, 0..3usize).prop_map(|(host, gpus, lost)| Step::Quarantine { host, gpus, lost }),
        2 => (0..6usize).prop_map(Step::Restore),
    ]
}

/// The time for which one rental could use each of its GPUs, added up, while its host was heard.
#[derive(Debug, Default)]
struct Stopwatch {
    running_ms: i64,
    /// From its order to stop until it did.
    leaving_ms: i64,
    gpus: i64,
    /// How often the number of its usable GPUs has changed. Each change may round off a second.
    changes: i64,
}

fn usable_gpus(state: &State, vm: &Vm) -> i64 {
    let host = state.fleet.hosts.require(&vm.host_id).unwrap();
    vm.gpus.iter().filter(|address| !host.gpu(address).unwrap().is_lost).count() as i64
}

#[derive(Default)]
struct World {
    state: State,
    fleet: Fleet,
    contacts: Contacts,
    reign: u64,
    uptime_ms: i64,
    wall_ms: i64,
    created: u32,
    /// What this leader may send again. Raft commits nothing of an earlier one after it.
    sent: Vec<Action>,
    ledger: BTreeMap<u64, LedgerEntry>,
    stopwatches: BTreeMap<String, Stopwatch>,
    /// By VM.
    disks_ms: BTreeMap<String, i64>,
    payments_made: usize,
}

impl World {
    fn new(start: &str) -> Self {
        let wall_ms = start.parse::<jiff::Timestamp>().unwrap().as_millisecond();
        let mut world = Self { reign: 1, wall_ms, ..Self::default() };
        let tenant = |id: &str| Tenant { id: id.into(), name: id.into(), ..Tenant::default() };
        let user = Some(User { id: "u".into(), operator: true, ..User::default() });
        let settings =
            Settings { allow_test_offers: true, platform_fee_bp: 1234, spot_notice_s: 30, ..Default::default() };
        let pool =
            Pool { id: "p".into(), name: "p".into(), tenant_id: PROVIDER.into(), public: true, ..Pool::default() };
        let cloud = Some(Cloud { protocol: PROTOCOLS.newest, ..Cloud::default() });
        let mut actions = vec![Action::Found(Found { cloud, tenant: Some(tenant("default")), user })];
        actions.extend(TENANTS.map(|id| Action::CreateTenant(tenant(id))));
        actions.extend([Action::Configure(settings), Action::CreatePool(pool)]);
        for ((id, model), schedule) in HOSTS.into_iter().zip(["", "22:00-02:30"]) {
            let offer = Offer {
                id: id.into(),
                pool_id: "p".into(),
                gpu: model.into(),
                price_micros: 1_000_003,
                spot_floor_micros: Some(299_993),
                disk_price_micros: 7_000_001,
                schedule: schedule.into(),
                time_zone: "Europe/Berlin".into(),
                ..Offer::default()
            };

            actions.push(Action::PutOffer(PutOffer { old: None, offer: Some(offer) }));
        }
        actions.into_iter().for_each(|action| assert_eq!(world.apply(action), Ok(())));
        for (id, model) in HOSTS {
            world
                .state
                .import(Record { object: Some(record::Object::Host(Host { pool: "p".into(), ..host(id, model) })) });
        }
        world.take(Step::Pay(0, Kind::Credit, 1_000_000_000));
        // This one runs out.
        world.take(Step::Pay(1, Kind::Credit, 2_000_000));
        world
    }

    fn apply(&mut self, action: Action) -> Result<(), RejectionKind> {
        let Self { reign, uptime_ms, wall_ms: time_ms, .. } = *self;
        let is_payment = matches!(action, Action::Pay(_));
        let command = Command { time_ms, reign, uptime_ms, action: Some(action), request: None };
        let (code, rows) = apply_beside_a_snapshot(&mut self.state, command);
        for entry in rows.iter().filter_map(|row| entry_in(&row.key, &row.value)).filter_map(|row| row.entry) {
            assert_eq!(*self.ledger.entry(entry.number).or_insert(entry.clone()), entry, "an entry has changed");
        }
        assert!(!is_payment || code != Ok(()) || self.payments() <= self.payments_made, "a payment was made twice");
        code
    }

    fn payments(&self) -> usize {
        self.ledger.values().filter(|entry| entry.charge.is_none()).count()
    }

    fn send(&mut self, action: Action) {
        self.sent.push(action.clone());
        _ = self.apply(action);
    }

    fn wish(&mut self, wish: Wish) {
        self.fleet.refresh(&self.state, BTreeSet::new(), |_| Presence::Linked, self.wall_ms);
        if let Ok(action) = decide(&self.state, &mut self.fleet, &wish) {
            let code = self.apply(action);
            assert!([Ok(()), Err(RejectionKind::Exhausted)].contains(&code), "the state rejects a decision: {code:?}");
        }
    }

    fn advance(&mut self, ms: i64) {
        self.uptime_ms += ms;
        self.wall_ms += ms;
    }

    fn pulse(&self) {
        HOSTS.iter().for_each(|(id, _)| self.contacts.hear(&(*id).into(), self.uptime_ms));
    }

    fn run_loop(&mut self) {
        let clock = self.state.clock().at(self.reign, self.uptime_ms, self.wall_ms);
        billing::tick(&self.state, &self.contacts, clock, true).into_iter().for_each(|tick| self.send(tick));
        billing::due(&self.state, self.wall_ms).into_iter().for_each(|action| _ = self.apply(action));
    }

    fn pass(&mut self, mut ms: i64) {
        for vm in self.state.compute.vms.all() {
            *self.disks_ms.entry(vm.id.clone()).or_default() += ms;
            if vm.claim() != Claim::Held || vm.vmm() != Vmm::Started {
                continue;
            }
            let Some(rental) = vm.live_rental() else {
                assert!(vm.tenant_id == PROVIDER || vm.is_leaving(), "it runs for free: {vm:?}");
                continue;
            };
            let gpu_ms = ms * usable_gpus(&self.state, vm);
            let watch = self.stopwatches.entry(rental.id.clone()).or_default();
            watch.gpus = vm.gpus.len() as i64;
            *(if vm.is_leaving() { &mut watch.leaving_ms } else { &mut watch.running_ms }) += gpu_ms;
        }
        self.pulse();
        while ms > 0 {
            self.advance(ms.min(5000));
            self.pulse();
            ms -= 5000;
        }
        self.run_loop();
    }

    fn report(&mut self) {
        for vm in self.state.compute.vms.all().cloned().collect::<Vec<_>>() {
            let phase = match vm.state() {
                VmState::Deleting => Phase::Deleted,
                _ if vm.claim() != Claim::Held => continue,
                _ if vm.is_leaving() => Phase::Stopped,
                _ => Phase::Running,
            };
            let reports = vec![VmReport { id: vm.id, run: vm.run, phase: phase.into(), ..VmReport::default() }];
            let heard = self.contacts.of(&(&vm.host_id).into());
            self.send(Action::ReportVms(ReportVms { host_id: vm.host_id, reports, heard }));
        }
    }

    fn create(&mut self, tenant: &str, model: &str, gpus: u32, bid: Option<i64>) {
        self.created += 1;
        let gpu = Some(GpuRequest { models: vec![model.into()], count: gpus, ..GpuRequest::default() });
        let spec = VmSpec { gpu, spot: bid.is_some(), max_price_micros: bid, pool_id: "p".into(), ..VmSpec::default() };
        let (id, tenant_id) = (format!("vm-{}", self.created), tenant.to_owned());
        let vm = Vm { name: id.clone(), id, tenant_id, owner_id: "u".into(), spec: Some(spec), ..Vm::default() };
        self.wish(Wish::Create(vec![vm]));
    }

    fn quarantine(&mut self, (id, model): (&str, &str), gpus: usize, lost: usize) {
        let mut inventory = host(id, model).inventory.unwrap();
        for (position, gpu) in inventory.gpus[..gpus].iter_mut().enumerate() {
            gpu.set_condition(GpuState::Quarantined);
            (gpu.withheld, gpu.is_lost) = (true, position < lost);
        }
        let rented = |state: &State| {
            let running = state.compute.vms.on_host(id).filter(|vm| vm.claim() == Claim::Held);
            BTreeSet::from_iter(running.filter_map(|vm| Some((vm.live_rental()?.id.clone(), usable_gpus(state, vm)))))
        };
        let before = rented(&self.state);
        _ = self.apply(Action::UpdateHost(UpdateHost { id: id.into(), inventory: Some(inventory), holdings: None }));
        for (rental_id, _) in before.difference(&rented(&self.state)) {
            self.stopwatches.entry(rental_id.clone()).or_default().changes += 1;
        }
    }

    fn restore(&mut self, started_id: &str) {
        let before: Vec<_> = self.state.compute.vms.all().filter(|vm| vm.has_disk()).cloned().collect();
        let restore = Restore { controller: Some(Controller::default()), is_recovery: true, ..Restore::default() };
        assert_eq!(self.apply(Action::Restore(restore)), Ok(()));
        self.take(Step::Failover { gap_ms: 0, skew_ms: 0 });
        for (id, _) in HOSTS {
            let here = || before.iter().filter(|vm| vm.host_id == id);
            let taken = Vec::from_iter(here().filter(|vm| vm.claim() == Claim::Held).flat_map(|vm| vm.gpus.clone()));
            let holding = |vm: &Vm| {
                let free = (0..4).map(|number: u32| number.to_string()).filter(|address| !taken.contains(address));
                let free = Vec::from_iter(free.take(vm.spec().gpu().count as usize));
                let has_started = vm.id == started_id
                    && vm.state() == VmState::Stopped
                    && free.len() == vm.spec().gpu().count as usize;
                let order = VmOrder {
                    id: vm.id.clone(),
                    run: vm.run + u64::from(has_started),
                    gpu_addresses: if has_started { free } else { vm.gpus.clone() },
                    sizes: vm.sizes,
                    spot: vm.spec().spot,
                    ..VmOrder::default()
                };
                Holding { order: Some(order), active: has_started || vm.claim() == Claim::Held }
            };
            let holdings = Some(Holdings { vms: here().map(holding).collect(), ..Holdings::default() });
            let inventory = self.state.fleet.hosts.require(id).unwrap().inventory.clone();
            _ = self.apply(Action::UpdateHost(UpdateHost { id: id.into(), inventory, holdings }));
        }
        _ = self.apply(Action::ConfirmRestore(ConfirmRestore {}));
    }

    fn take(&mut self, step: Step) {
        let pick = |n: usize| self.state.compute.vms.all().nth(n).map(|vm| vm.id.clone()).unwrap_or_default();
        match step {
            Step::Create { tenant, host, gpus, bid } => self.create(TENANTS[tenant], HOSTS[host].1, gpus, bid),
            Step::Stop(n) => _ = self.apply(Action::StopVm(StopVm { id: pick(n), force: false })),
            Step::Start(n) => {
                self.wish(Wish::Start { id: (&pick(n)).into(), queue: false, for_files: false, accepted_prices: None })
            }
            Step::Delete(n) => _ = self.apply(Action::DeleteVm(pick(n))),
            Step::Report => self.report(),
            Step::Pass(ms) => self.pass(ms),
            Step::Silence(ms) => {
                self.advance(ms);
                self.run_loop();
            }
            Step::Failover { gap_ms, skew_ms } => {
                self.wall_ms += gap_ms + skew_ms;
                (self.reign, self.uptime_ms) = (self.reign + 1, 0);
                (self.contacts, self.sent) = Default::default();
            }
            Step::Jump(ms) => self.wall_ms += ms,
            Step::Retry(n) => self.sent.iter().rev().nth(n).cloned().into_iter().for_each(|it| _ = self.apply(it)),
            Step::Pay(tenant, kind, amount_micros) => {
                let (tenant_id, request) =
                    (TENANTS[tenant].into(), PaymentRequest { amount_micros, ..Default::default() });
                let earlier_payments = self.state.account(TENANTS[tenant]).payments;
                let pay =
                    Action::Pay(Payment { tenant_id, kind: kind.into(), request: Some(request), earlier_payments });
                self.payments_made += 1;
                match self.apply(pay.clone()) {
                    Ok(()) => self.sent.push(pay),
                    _ => self.payments_made -= 1,
                }
            }
            Step::Quarantine { host, gpus, lost } => self.quarantine(HOSTS[host], gpus, lost),
            Step::Restore(n) => self.restore(&pick(n)),
        }
    }

    fn check_balance(&self) {
        let mut sums = BTreeMap::<&str, i64>::new();
        for entry in self.ledger.values() {
            assert_eq!(entry.postings.iter().map(|posting| posting.amount_micros).sum::<i64>(), 0, "{entry:?}");
            entry
                .postings
                .iter()
                .for_each(|posting| *sums.entry(&posting.account).or_default() += posting.amount_micros);
        }
        let (books, mut sum_of) = (self.state.books(), |account: &str| sums.remove(account).unwrap_or(0));
        assert!(self.ledger.keys().copied().eq(1..=books.last_entry_number), "an entry is missing");
        assert_eq!([sum_of("outside"), sum_of("platform")], [books.outside_micros, books.platform_micros]);
        for (tenant, account) in TENANTS.map(|id| (id, self.state.account(id))) {
            let sums = ["credit", "earnings"].map(|kind| sum_of(&format!("{kind}/{tenant}")));
            assert_eq!(sums, [account.credit_micros, account.earnings_micros]);
        }
        assert_eq!(sums, BTreeMap::new());
    }

    /// The posted ones and the open ones.
    fn charges(&self) -> Vec<Charge> {
        let open = self.state.market.meters.all().flat_map(|meter| meter.open_entries(self.state.clock()));
        self.ledger.values().cloned().chain(open.filter_map(|row| row.entry)).filter_map(|it| it.charge).collect()
    }

    fn check_charges(&self) {
        let (mut rentals, mut disks) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, i64>::new());
        for charge in self.charges() {
            let [start, end] = [charge.start_time, charge.end_time].map(|time| unix_ms(time.unwrap()));
            assert_eq!(start / DAY_MS, (end - 1) / DAY_MS, "it is in two days: {charge:?}");
            assert!(charge.tenant != PROVIDER || charge.cost_micros == 0, "the owner pays: {charge:?}");
            if charge.is_for_disk() {
                *disks.entry(charge.resource_id).or_default() += i64::from(charge.seconds);
            } else if !charge.rental_id.is_empty() {
                rentals.entry(charge.rental_id.clone()).or_default().push(charge);
            }
        }
        assert!(disks.iter().all(|(id, seconds)| seconds * 1000 <= self.disks_ms[id]), "{disks:?} {:?}", self.disks_ms);
        for (id, watch) in &self.stopwatches {
            let charges = rentals.remove(id).unwrap_or_default();
            let gpu_seconds = |charge: &Charge| i64::from(charge.seconds) * i64::from(charge.gpus);
            let billed: i64 = charges.iter().map(gpu_seconds).sum();
            let rounding_ms = 999 * watch.gpus * (watch.changes + 1);
            let fair_ms = watch.running_ms - rounding_ms..=watch.running_ms + watch.leaving_ms;
            assert!(fair_ms.contains(&(billed * 1000)), "{billed} GPU-seconds are billed for {watch:?}: {charges:?}");
            let exact = charges.first().map_or(0, |charge| charge.price_micros) * billed / 3600;
            let cost: i64 = charges.iter().map(|charge| charge.cost_micros).sum();
            assert!((exact - watch.changes..=exact).contains(&cost), "{cost} is billed, and not {exact}");
        }
        assert_eq!(rentals, BTreeMap::new(), "these never ran");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(256))]
    #[test]
    fn the_ledger_balances_and_each_second_is_billed_once(
        start in proptest::sample::select(&STARTS),
        steps in proptest::collection::vec(any_step(), 1..60),
    ) {
        let mut world = World::new(start);
        for step in steps {
            world.take(step);
            world.check_balance();
            world.check_charges();
        }
    }
}

/// With one rented VM of one GPU that is yet to boot.
fn renting(start: &str) -> World {
    let mut world = World::new(start);
    world.create("ann", "t4", 1, None);
    world
}

fn gpu_seconds(world: &World) -> Vec<u32> {
    world.charges().iter().filter(|charge| !charge.is_for_disk()).map(|charge| charge.seconds).collect()
}

fn tell(world: &mut World, phase: Phase, vmm: Vmm) {
    let Vm { id, run, host_id, .. } = world.state.compute.vms.all().next().unwrap().clone();
    let reports = vec![VmReport { id, run, phase: phase.into(), vmm: vmm.into(), ..VmReport::default() }];
    _ = world.apply(Action::ReportVms(ReportVms { host_id, reports, heard: Vec::new() }));
}

#[test]
fn a_rental_across_a_months_end_is_cut_there_although_the_leader_changes() {
    let mut world = renting("2027-01-31T23:58:00Z");
    let failover = Step::Failover { gap_ms: 10_000, skew_ms: 0 };
    [Step::Report, Step::Pass(100_000), failover, Step::Pass(50_000)].into_iter().for_each(|step| world.take(step));
    assert_eq!(gpu_seconds(&world), [110, 40]);
    assert_eq!(world.state.account("ann").spent_micros.len(), 1, "January's is posted, and February's is open");
}

#[test]
fn a_guest_cannot_shorten_its_bill_nor_a_host_lengthen_it() {
    let mut world = renting("2027-06-01T10:00:00Z");
    world.pass(300_000);
    tell(&mut world, Phase::Unspecified, Vmm::Started);
    world.pass(200_000);
    assert_eq!(gpu_seconds(&world), [80], "a guest that never says that it is ready pays after 120 s");
    world.take(Step::Stop(0));
    world.pass(900_000);
    assert_eq!(gpu_seconds(&world), [140], "a host that never says that it has stopped earns for 60 s");
}

#[test]
fn the_time_after_a_vmm_has_exited_is_free() {
    let mut world = renting("2027-06-01T10:00:00Z");
    world.report();
    world.pass(30_000);
    tell(&mut world, Phase::Unspecified, Vmm::Exited);
    world.pass(600_000);
    assert_eq!(gpu_seconds(&world), [30]);
    assert_eq!(world.ledger.values().filter_map(|it| it.charge.as_ref()).filter(|it| it.gpus == 1).count(), 1);
}

#[test]
fn a_vm_pays_for_a_quarantined_gpu_that_it_can_use_and_not_for_a_lost_one() {
    let mut world = World::new("2027-06-01T10:00:00Z");
    world.create("ann", "t4", 4, None);
    world.report();
    for (quarantined, lost) in [(0, 0), (4, 0), (1, 1), (4, 4), (0, 0)] {
        world.quarantine(HOSTS[0], quarantined, lost);
        world.pass(10_000);
    }
    let charges = world.charges().into_iter().filter(|charge| !charge.is_for_disk());
    assert_eq!(Vec::from_iter(charges.map(|charge| (charge.gpus, charge.seconds))), [(4, 20), (3, 10), (4, 10)]);
}

#[test]
fn a_paid_vm_whose_driver_has_failed_is_stopped_after_half_an_hour() {
    let mut world = renting("2027-06-01T10:00:00Z");
    let Vm { id, run, host_id, .. } = world.state.compute.vms.all().next().unwrap().clone();
    let report = VmReport {
        id,
        run,
        phase: Phase::Starting.into(),
        vmm: Vmm::Started.into(),
        driver_error: "no GPU".into(),
        ..VmReport::default()
    };
    _ = world.apply(Action::ReportVms(ReportVms { host_id, reports: vec![report], heard: Vec::new() }));
    let mut failures = expiry::DriverFailures::default();
    assert_eq!([0, 1_799_000].map(|uptime_ms| failures.due(&world.state, uptime_ms).len()), [0, 0]);

    failures.due(&world.state, 1_800_000).into_iter().for_each(|stop| _ = world.apply(stop));
    world.report();
    let vm = world.state.compute.vms.all().next().unwrap();
    assert!(vm.state() == VmState::Stopped && vm.has_disk() && vm.reason.contains("costs no more: no GPU"), "{vm:?}");
}

#[test]
fn a_jump_of_the_clock_neither_ends_a_vm_early_nor_changes_its_bill() {
    for jump_ms in [40 * DAY_MS, -40 * DAY_MS] {
        let mut world = renting("2027-06-01T10:00:00Z");
        let timeouts = Some(gpucloud_api::v1::Timeouts { max_duration_s: Some(3600), ..Default::default() });
        _ = world.apply(Action::SetTimeouts(SetTimeouts { tenant_id: "ann".into(), timeouts, by_operator: true }));
        world.report();
        let mut is_leaving_after = |step| {
            world.take(step);
            // The first round moves the deadlines, and the second compares them.
            for _ in 0..2 {
                let clock = world.state.clock().at(world.reign, world.uptime_ms, world.wall_ms);
                expiry::due_at(&world.state, clock).into_iter().for_each(|action| _ = world.apply(action));
            }
            world.state.compute.vms.all().all(Vm::is_leaving)
        };
        let steps = [Step::Pass(600_000), Step::Jump(jump_ms), Step::Pass(2_600_000), Step::Pass(200_000)];
        assert_eq!(steps.map(&mut is_leaving_after), [false, false, false, true]);
        assert_eq!(gpu_seconds(&world).iter().sum::<u32>(), 3400);
    }
}

#[test]
fn a_vm_pays_for_as_long_as_it_may_write_out_its_storage() {
    let seconds_after = |protocol: u32, ending: fn(String) -> Action| {
        let mut world = renting("2027-06-01T10:00:00Z");
        world.state.cloud.protocol = protocol;
        world.report();
        let mut vm = world.state.compute.vms.all().next().unwrap().clone();
        vm.spec.get_or_insert_default().shares.push(ShareMount { share: "team".into(), ..ShareMount::default() });
        world.state.import(Record { object: Some(record::Object::Vm(vm.clone())) });
        _ = world.apply(ending(vm.id));
        world.pass(900_000);
        gpu_seconds(&world).iter().sum::<u32>()
    };
    assert_eq!(seconds_after(2, |id| Action::StopVm(StopVm { id, force: true })), 30);
    assert_eq!(seconds_after(2, Action::DeleteVm), 90);
    assert_eq!(seconds_after(1, Action::DeleteVm), 0, "controllers of both releases must keep the same books");
}
