//! Billing, compared with stopwatches that no failover, retry or jump of a clock can upset.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_api::link::vm_report::{Phase, Vmm};
use gpucloud_api::link::{Holding, Holdings, VmOrder, VmReport};
use gpucloud_api::unix_ms;
use gpucloud_api::v1::gpu::State as GpuState;
use gpucloud_api::v1::ledger_entry::Kind;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_api::v1::{Charge, GpuRequest, LedgerEntry, PaymentRequest, ShareMount, Timeouts};
use gpucloud_common::RejectionKind;
use gpucloud_common::period::DAY_MS;
use gpucloud_state::proto::command::Action;
use gpucloud_state::proto::{
    Clock, Command, ConfirmRestore, Payment, PutOffer, ReportVms, Restore, SetTimeouts, Settings, StopVm, UpdateHost,
};
use gpucloud_state::{Controller, HOUR_MS, Offer, Pool, State, Vm, VmSpec, decode_ledger_row};
use proptest::prelude::*;
use proptest::sample::select;

use super::placement::new_vm;
use super::{add_host, apply_and_compare_with_snapshot, create_cloud, inventory_with_four_gpus, nth_vm_id, tenant};
use crate::host_contacts::HostContacts;
use crate::placement::{FleetView, LinkStatus, PlacementRequest, plan_request};
use crate::unusable_vms::DriverDeadlines;
use crate::{billing, expiry};

const PROVIDER: &str = "lab";
const POOL: &str = "p";
const TENANTS: [&str; 3] = ["ann", "bob", PROVIDER];
const PULSE_INTERVAL_MS: i64 = 5000;

#[derive(Debug, Clone, Copy)]
struct RentedHost {
    id: &'static str,
    model: &'static str,
    /// The schedule of the host's offer, in Berlin's time.
    schedule: Option<&'static str>,
}

const HOSTS: [RentedHost; 2] = [
    RentedHost { id: "a", model: "t4", schedule: None },
    RentedHost { id: "b", model: "l4", schedule: Some("22:00-02:30") },
];

/// These times are just before two ends of a month, the end of a leap day, the end of a year, and both of Berlin's
/// changes of the clock.
const AWKWARD_STARTS: [&str; 6] = [
    "2027-01-31T23:58:00Z",
    "2027-04-30T22:30:00Z",
    "2028-02-29T23:59:30Z",
    "2027-12-31T23:59:59Z",
    "2027-03-28T00:58:00Z",
    "2027-10-31T00:58:00Z",
];
const PLAIN_START: &str = "2027-06-01T10:00:00Z";

#[derive(Debug, Clone)]
enum Step {
    /// With a bid, the VM is a spot VM.
    Create {
        tenant: &'static str,
        host: RentedHost,
        gpus: u32,
        bid: Option<i64>,
    },
    /// This variant and the next two hold the index of a VM.
    Stop(usize),
    Start(usize),
    Delete(usize),
    /// The hosts report that each VM has got where it was going.
    Report,
    /// This many milliseconds pass, in which the leader hears from every host.
    Pass(i64),
    /// This many milliseconds pass, in which the leader hears from no host.
    Silence(i64),
    /// A new leader takes over after `gap_ms`. Its wall clock is off by `skew_ms`.
    Failover {
        gap_ms: i64,
        skew_ms: i64,
    },
    /// The leader's wall clock jumps by this many milliseconds.
    ClockJump(i64),
    /// A tick, a report or a payment is committed once more. The index counts back from the latest.
    Retry(usize),
    Pay {
        tenant: &'static str,
        kind: Kind,
        amount_micros: i64,
    },
    /// The host's first `gpus` GPUs are quarantined, and the first `lost` of those have left the PCI bus.
    Quarantine {
        host: RentedHost,
        gpus: usize,
        lost: usize,
    },
    /// The cloud is restored from a backup. If the VM at this index is stopped there, its host turns out to be running
    /// it.
    Restore(usize),
}

fn any_step() -> impl Strategy<Value = Step> {
    let jump_ms = || prop_oneof![-5000..5000i64, Just(HOUR_MS), Just(-HOUR_MS), -40 * DAY_MS..40 * DAY_MS];
    let create = (select(&TENANTS), select(&HOSTS), 1..4u32, proptest::option::of(300_000..900_000i64));
    let payment = (select(&TENANTS), select(&[Kind::Credit, Kind::Refund, Kind::Payout]), 1..2_000_000i64);
    let quarantine = (select(&HOSTS), 0..5usize, 0..3usize);
    prop_oneof![
        5 => create.prop_map(|(tenant, host, gpus, bid)| Step::Create { tenant, host, gpus, bid }),
        2 => (0..6usize).prop_map(Step::Stop),
        2 => (0..6usize).prop_map(Step::Start),
        1 => (0..6usize).prop_map(Step::Delete),
        6 => Just(Step::Report),
        6 => prop_oneof![1..200_000i64, 1..3 * HOUR_MS].prop_map(Step::Pass),
        1 => (PULSE_INTERVAL_MS + 1..2 * HOUR_MS).prop_map(Step::Silence),
        2 => (0..HOUR_MS, jump_ms()).prop_map(|(gap_ms, skew_ms)| Step::Failover { gap_ms, skew_ms }),
        2 => jump_ms().prop_map(Step::ClockJump),
        3 => (0..20usize).prop_map(Step::Retry),
        2 => payment.prop_map(|(tenant, kind, amount_micros)| Step::Pay { tenant, kind, amount_micros }),
        2 => quarantine.prop_map(|(host, gpus, lost)| Step::Quarantine { host, gpus, lost }),
        2 => (0..6usize).prop_map(Step::Restore),
    ]
}

/// Measures one rental. It adds up the time for which each of the rental's GPUs was usable while its host was in
/// contact.
#[derive(Debug, Default)]
struct Stopwatch {
    running_gpu_ms: i64,
    /// This is the time from the order to stop until the VM did stop. Some of it may be billed.
    leaving_gpu_ms: i64,
    gpus: i64,
    /// How often the number of usable GPUs has changed. Each change may round off a second.
    gpu_changes: i64,
}

fn usable_gpus(state: &State, vm: &Vm) -> i64 {
    let host = state.host_of(vm).unwrap();
    vm.gpus().iter().filter(|address| !host.gpu(address).unwrap().is_lost).count() as i64
}

#[derive(Default)]
struct World {
    state: State,
    fleet: FleetView,
    contacts: HostContacts,
    term_id: u64,
    uptime_ms: i64,
    wall_ms: i64,
    vms_created: u32,
    /// The commands that this leader may send again. Raft commits nothing of an earlier leader after a failover.
    retryable: Vec<Action>,
    /// The posted entries, by number.
    ledger: BTreeMap<u64, LedgerEntry>,
    stopwatches_by_rental: BTreeMap<String, Stopwatch>,
    /// For how long each VM has existed while its host was in contact, by VM id.
    disk_ms_by_vm: BTreeMap<String, i64>,
    payments_made: usize,
}

impl World {
    /// The tenant ann has plenty of credit, and bob's soon runs out.
    fn new(start: &str) -> Self {
        let wall_ms = start.parse::<jiff::Timestamp>().unwrap().as_millisecond();
        let mut world = Self { term_id: 1, wall_ms, ..Self::default() };
        let settings =
            Settings { allow_test_offers: true, platform_fee_bp: 1234, spot_notice_s: 30, ..Default::default() };
        let pool = Pool {
            id: POOL.into(),
            name: POOL.into(),
            provider_id: Some(PROVIDER.into()),
            public: true,
            ..Pool::default()
        };
        let mut setup = vec![create_cloud("default")];
        setup.extend(TENANTS.map(|name| Action::CreateTenant(tenant(name))));
        setup.extend([Action::Configure(settings), Action::CreatePool(pool.into())]);
        for host in HOSTS {
            let offer = Offer {
                id: host.id.into(),
                pool_id: POOL.into(),
                gpu: host.model.into(),
                price_micros: 1_000_003,
                spot_floor_micros: Some(299_993),
                disk_price_micros: 7_000_001,
                schedule: host.schedule.map(String::from),
                time_zone: "Europe/Berlin".into(),
                ..Offer::default()
            };
            setup.push(Action::PutOffer(PutOffer { old: None, offer: Some(offer.into()) }));
        }
        for action in setup {
            assert_eq!(world.try_apply(action), Ok(()));
        }
        for host in HOSTS {
            add_host(&mut world.state, host.id, host.model, Some(POOL));
        }
        world.pay("ann", Kind::Credit, 1_000_000_000);
        world.pay("bob", Kind::Credit, 2_000_000);
        world
    }

    /// Returns a world in which ann has rented one GPU. Her VM has yet to boot.
    fn with_one_rental(start: &str) -> Self {
        let mut world = Self::new(start);
        world.create_vm("ann", "t4", 1, None);
        world
    }

    fn try_apply(&mut self, action: Action) -> Result<(), RejectionKind> {
        let is_payment = matches!(action, Action::Pay(_));
        let command = Command {
            time_ms: self.wall_ms,
            term_id: self.term_id,
            uptime_ms: self.uptime_ms,
            action: Some(action),
            request: None,
        };
        let applied = apply_and_compare_with_snapshot(&mut self.state, command);
        for entry in applied.history.iter().filter_map(|row| decode_ledger_row(&row.key, &row.value)?.entry) {
            assert_eq!(*self.ledger.entry(entry.number).or_insert(entry.clone()), entry, "an entry has changed");
        }
        if is_payment && applied.outcome.is_ok() {
            let payments_posted = self.ledger.values().filter(|entry| entry.charge.is_none()).count();
            assert!(payments_posted <= self.payments_made, "a payment was made twice");
        }
        applied.outcome
    }

    /// Applies the actions, and ignores rejections as a reconciler does.
    fn commit(&mut self, actions: impl IntoIterator<Item = Action>) {
        for action in actions {
            self.try_apply(action).ok();
        }
    }

    fn commit_retryable(&mut self, action: Action) {
        self.retryable.push(action.clone());
        self.commit([action]);
    }

    fn request(&mut self, request: PlacementRequest) {
        self.fleet.refresh(&self.state, BTreeSet::new(), |_| LinkStatus::Connected, self.wall_ms);
        if let Ok(action) = plan_request(&self.state, &mut self.fleet, &request) {
            let outcome = self.try_apply(action);
            assert!(
                matches!(outcome, Ok(()) | Err(RejectionKind::Exhausted)),
                "the state rejects a decision: {outcome:?}"
            );
        }
    }

    fn clock(&self) -> Clock {
        self.state.clock().at(self.term_id, self.uptime_ms, self.wall_ms)
    }

    fn advance_clocks(&mut self, duration_ms: i64) {
        self.uptime_ms += duration_ms;
        self.wall_ms += duration_ms;
    }

    fn hear_all_hosts(&self) {
        for host in HOSTS {
            self.contacts.record_contact(&host.id.into(), self.uptime_ms);
        }
    }

    fn run_billing_round(&mut self) {
        if let Some(tick) = billing::meter_tick(&self.state, &self.contacts, self.clock(), true) {
            self.commit_retryable(tick);
        }
        self.commit(billing::due_actions(&self.state, self.wall_ms));
    }

    fn advance_stopwatches(&mut self, duration_ms: i64) {
        for vm in self.state.compute.vms.all() {
            *self.disk_ms_by_vm.entry(vm.id.to_string()).or_default() += duration_ms;
            if !vm.holds_placement() || vm.vmm() != Vmm::Started {
                continue;
            }
            let Some(rental) = vm.live_rental() else {
                assert!(vm.tenant_id == PROVIDER || vm.is_leaving(), "the VM runs for free: {vm:?}");
                continue;
            };
            let gpu_ms = duration_ms * usable_gpus(&self.state, vm);
            let stopwatch = self.stopwatches_by_rental.entry(rental.id.to_string()).or_default();
            stopwatch.gpus = vm.gpus().len() as i64;
            if vm.is_leaving() {
                stopwatch.leaving_gpu_ms += gpu_ms;
            } else {
                stopwatch.running_gpu_ms += gpu_ms;
            }
        }
    }

    fn pass_time(&mut self, duration_ms: i64) {
        self.advance_stopwatches(duration_ms);
        self.hear_all_hosts();
        let mut left_ms = duration_ms;
        while left_ms > 0 {
            self.advance_clocks(left_ms.min(PULSE_INTERVAL_MS));
            self.hear_all_hosts();
            left_ms -= PULSE_INTERVAL_MS;
        }
        self.run_billing_round();
    }

    fn report_all_vms(&mut self) {
        let vms: Vec<_> = self.state.compute.vms.all().cloned().collect();
        for vm in vms {
            let phase = if vm.state == VmState::Deleting {
                Phase::Deleted
            } else if !vm.holds_placement() {
                continue;
            } else if vm.is_leaving() {
                Phase::Stopped
            } else {
                Phase::Running
            };
            let report = VmReport {
                id: vm.id.to_string(),
                run: vm.latest_run.number,
                phase: phase.into(),
                ..VmReport::default()
            };
            let host_id = vm.host_id().unwrap();
            let heard = self.contacts.spans_of(host_id);
            self.commit_retryable(Action::ReportVms(ReportVms {
                host_id: host_id.to_string(),
                reports: vec![report],
                heard,
            }));
        }
    }

    fn first_vm(&self) -> &Vm {
        self.state.compute.vms.all().next().unwrap()
    }

    /// Fills in the id and the run of the first VM, and commits the report.
    fn report_first_vm(&mut self, report: VmReport) {
        let vm = self.first_vm();
        let reports = vec![VmReport { id: vm.id.to_string(), run: vm.latest_run.number, ..report }];
        self.commit([Action::ReportVms(ReportVms {
            host_id: vm.host_id().unwrap().to_string(),
            reports,
            heard: Vec::new(),
        })]);
    }

    fn create_vm(&mut self, tenant: &str, model: &str, gpus: u32, bid: Option<i64>) {
        self.vms_created += 1;
        let gpu = Some(GpuRequest { models: vec![model.into()], count: gpus, ..GpuRequest::default() });
        let spec =
            VmSpec { gpu, spot: bid.is_some(), max_price_micros: bid, pool_id: POOL.into(), ..VmSpec::default() };
        let vm = new_vm(&format!("vm-{}", self.vms_created), tenant, spec, false);
        self.request(PlacementRequest::CreateVms(vec![vm]));
    }

    fn pay(&mut self, tenant: &str, kind: Kind, amount_micros: i64) {
        let payment = Action::Pay(Payment {
            tenant_id: tenant.into(),
            kind: kind.into(),
            request: Some(PaymentRequest { amount_micros, ..Default::default() }),
            earlier_payments: self.state.access.account(tenant).payments,
        });
        self.payments_made += 1;
        match self.try_apply(payment.clone()) {
            Ok(()) => self.retryable.push(payment),
            Err(_) => self.payments_made -= 1,
        }
    }

    fn fail_over(&mut self, gap_ms: i64, skew_ms: i64) {
        self.wall_ms += gap_ms + skew_ms;
        self.term_id += 1;
        self.uptime_ms = 0;
        self.contacts = HostContacts::default();
        self.retryable.clear();
    }

    fn usable_gpus_by_rental(&self, host: RentedHost) -> BTreeMap<String, i64> {
        let running = self.state.compute.vms.on_host(host.id).filter(|vm| vm.holds_placement());
        running.filter_map(|vm| Some((vm.live_rental()?.id.to_string(), usable_gpus(&self.state, vm)))).collect()
    }

    fn quarantine(&mut self, host: RentedHost, gpus: usize, lost: usize) {
        let mut inventory = inventory_with_four_gpus(host.id, host.model);
        for (index, gpu) in inventory.gpus[..gpus].iter_mut().enumerate() {
            gpu.set_condition(GpuState::Quarantined);
            gpu.withheld = true;
            gpu.is_lost = index < lost;
        }
        let before = self.usable_gpus_by_rental(host);
        self.commit([Action::UpdateHost(UpdateHost {
            id: host.id.into(),
            inventory: Some(inventory),
            holdings: None,
        })]);
        let after = self.usable_gpus_by_rental(host);
        for (rental_id, gpus_before) in before {
            if after.get(&rental_id) != Some(&gpus_before) {
                self.stopwatches_by_rental.entry(rental_id).or_default().gpu_changes += 1;
            }
        }
    }

    fn restore_from_backup(&mut self, started_vm_id: &str) {
        let vms_before: Vec<_> = self.state.compute.vms.all().filter(|vm| vm.has_disk()).cloned().collect();
        let restore =
            Restore { controller: Some(Controller::default().into()), is_recovery: true, ..Restore::default() };
        assert_eq!(self.try_apply(Action::Restore(restore)), Ok(()));
        self.fail_over(0, 0);
        for host in HOSTS {
            let vms_on_host: Vec<_> = vms_before.iter().filter(|vm| vm.is_on(host.id)).collect();
            let holdings = Some(holdings_of(&vms_on_host, started_vm_id));
            let inventory = Some(self.state.fleet.hosts.require(host.id).unwrap().inventory.clone());
            self.commit([Action::UpdateHost(UpdateHost { id: host.id.into(), inventory, holdings })]);
        }
        self.commit([Action::ConfirmRestore(ConfirmRestore {})]);
    }

    fn take_step(&mut self, step: Step) {
        match step {
            Step::Create { tenant, host, gpus, bid } => self.create_vm(tenant, host.model, gpus, bid),
            Step::Stop(index) => {
                self.commit([Action::StopVm(StopVm { id: nth_vm_id(&self.state, index).into(), force: false })])
            }
            Step::Start(index) => {
                let id = nth_vm_id(&self.state, index);
                self.request(PlacementRequest::StartVm { id, queue: false, for_files: false, accepted_prices: None });
            }
            Step::Delete(index) => self.commit([Action::DeleteVm(nth_vm_id(&self.state, index).into())]),
            Step::Report => self.report_all_vms(),
            Step::Pass(duration_ms) => self.pass_time(duration_ms),
            Step::Silence(duration_ms) => {
                self.advance_clocks(duration_ms);
                self.run_billing_round();
            }
            Step::Failover { gap_ms, skew_ms } => self.fail_over(gap_ms, skew_ms),
            Step::ClockJump(jump_ms) => self.wall_ms += jump_ms,
            Step::Retry(index) => self.commit(self.retryable.iter().rev().nth(index).cloned()),
            Step::Pay { tenant, kind, amount_micros } => self.pay(tenant, kind, amount_micros),
            Step::Quarantine { host, gpus, lost } => self.quarantine(host, gpus, lost),
            Step::Restore(index) => self.restore_from_backup(nth_vm_id(&self.state, index).as_str()),
        }
    }

    /// Checks that every entry balances, and that every account's balance is the sum of its postings.
    fn check_ledger(&self) {
        let mut sums_by_account = BTreeMap::<&str, i64>::new();
        for entry in self.ledger.values() {
            assert_eq!(entry.postings.iter().map(|posting| posting.amount_micros).sum::<i64>(), 0, "{entry:?}");
            for posting in &entry.postings {
                *sums_by_account.entry(&posting.account).or_default() += posting.amount_micros;
            }
        }
        let books = self.state.ledger_totals();
        assert!(self.ledger.keys().copied().eq(1..=books.last_entry_number), "an entry is missing");

        let mut take_sum = |account: &str| sums_by_account.remove(account).unwrap_or(0);
        assert_eq!(take_sum("outside"), books.outside_micros);
        assert_eq!(take_sum("platform"), books.platform_micros);
        for tenant in TENANTS {
            let account = self.state.access.account(tenant);
            assert_eq!(take_sum(&format!("credit/{tenant}")), account.credit_micros);
            assert_eq!(take_sum(&format!("earnings/{tenant}")), account.earnings_micros);
        }
        assert_eq!(sums_by_account, BTreeMap::new(), "these accounts are unknown");
    }

    /// Returns the posted charges, followed by those that the meters have yet to post.
    fn charges(&self) -> Vec<Charge> {
        let open_rows = self.state.market.meters.all().flat_map(|meter| meter.open_rows(self.state.clock()));
        let entries = self.ledger.values().cloned().chain(open_rows.filter_map(|row| row.entry));
        entries.filter_map(|entry| entry.charge).collect()
    }

    fn gpu_charges(&self) -> impl Iterator<Item = Charge> {
        self.charges().into_iter().filter(|charge| !charge.is_for_disk())
    }

    fn seconds_of_gpu_charges(&self) -> Vec<u32> {
        self.gpu_charges().map(|charge| charge.seconds).collect()
    }

    fn check_charges_against_stopwatches(&self) {
        let mut charges_by_rental = BTreeMap::<String, Vec<Charge>>::new();
        let mut disk_seconds_by_vm = BTreeMap::<String, i64>::new();
        for charge in self.charges() {
            let start_ms = unix_ms(charge.start_time.unwrap());
            let end_ms = unix_ms(charge.end_time.unwrap());
            assert_eq!(start_ms / DAY_MS, (end_ms - 1) / DAY_MS, "the charge spans two days: {charge:?}");
            assert!(charge.tenant != PROVIDER || charge.cost_micros == 0, "the owner pays: {charge:?}");
            if charge.is_for_disk() {
                *disk_seconds_by_vm.entry(charge.resource_id).or_default() += i64::from(charge.seconds);
            } else if !charge.rental_id.is_empty() {
                charges_by_rental.entry(charge.rental_id.clone()).or_default().push(charge);
            }
        }
        for (vm_id, seconds) in disk_seconds_by_vm {
            let existed_ms = self.disk_ms_by_vm[&vm_id];
            assert!(seconds * 1000 <= existed_ms, "{seconds} s are billed for a disk that existed for {existed_ms} ms");
        }
        for (rental_id, stopwatch) in &self.stopwatches_by_rental {
            check_rental(stopwatch, &charges_by_rental.remove(rental_id).unwrap_or_default());
        }
        assert_eq!(charges_by_rental, BTreeMap::new(), "these rentals never ran");
    }
}

fn check_rental(stopwatch: &Stopwatch, charges: &[Charge]) {
    let billed_gpu_s: i64 = charges.iter().map(|charge| i64::from(charge.seconds) * i64::from(charge.gpus)).sum();
    let rounding_ms = 999 * stopwatch.gpus * (stopwatch.gpu_changes + 1);
    let fair_gpu_ms = stopwatch.running_gpu_ms - rounding_ms..=stopwatch.running_gpu_ms + stopwatch.leaving_gpu_ms;
    assert!(fair_gpu_ms.contains(&(billed_gpu_s * 1000)), "{billed_gpu_s} GPU-seconds for {stopwatch:?}: {charges:?}");

    let exact_cost = charges.first().map_or(0, |charge| charge.price_micros) * billed_gpu_s / 3600;
    let cost: i64 = charges.iter().map(|charge| charge.cost_micros).sum();
    assert!(
        (exact_cost - stopwatch.gpu_changes..=exact_cost).contains(&cost),
        "{cost} is billed, and not {exact_cost}"
    );
}

/// Returns what a host with `vms` reports after a restore. The VM `started_vm_id` has been started since the backup,
/// provided that it was stopped and that the host has enough free GPUs.
fn holdings_of(vms: &[&Vm], started_vm_id: &str) -> Holdings {
    let is_running = |vm: &Vm| vm.holds_placement();
    let is_taken = |address: &String| vms.iter().any(|vm| is_running(vm) && vm.gpus().contains(address));
    let free_gpus: Vec<_> = (0..4).map(|index: u32| index.to_string()).filter(|address| !is_taken(address)).collect();
    let mut holdings = Holdings::default();
    for vm in vms {
        let mut order = VmOrder {
            id: vm.id.to_string(),
            run: vm.latest_run.number,
            gpu_addresses: vm.gpus().to_vec(),
            sizes: vm.placement.sizes,
            spot: vm.spec.spot,
            ..VmOrder::default()
        };
        let mut active = is_running(vm);
        if vm.id == started_vm_id
            && vm.state == VmState::Stopped
            && let Some(gpus) = free_gpus.get(..vm.spec.gpu().count as usize)
        {
            order.run += 1;
            order.gpu_addresses = gpus.to_vec();
            active = true;
        }
        holdings.vms.push(Holding { order: Some(order), active });
    }
    holdings
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(256))]
    #[test]
    fn the_ledger_balances_and_each_second_is_billed_once(
        start in select(&AWKWARD_STARTS),
        steps in proptest::collection::vec(any_step(), 1..60),
    ) {
        let mut world = World::new(start);
        for step in steps {
            world.take_step(step);
            world.check_ledger();
            world.check_charges_against_stopwatches();
        }
    }
}

#[test]
fn a_rental_across_a_months_end_is_cut_there_although_the_leader_changes() {
    let mut world = World::with_one_rental("2027-01-31T23:58:00Z");
    world.report_all_vms();
    world.pass_time(100_000);
    world.fail_over(10_000, 0);
    world.pass_time(50_000);
    assert_eq!(world.seconds_of_gpu_charges(), [110, 40]);
    assert_eq!(
        world.state.access.account("ann").spent_micros.len(),
        1,
        "January's charge is posted, and February's is open"
    );
}

#[test]
fn a_guest_cannot_shorten_its_bill_nor_a_host_lengthen_it() {
    let mut world = World::with_one_rental(PLAIN_START);
    world.pass_time(300_000);
    world.report_first_vm(VmReport { vmm: Vmm::Started.into(), ..VmReport::default() });
    world.pass_time(200_000);
    assert_eq!(world.seconds_of_gpu_charges(), [80], "a guest that never says that it is ready pays after 120 s");
    world.take_step(Step::Stop(0));
    world.pass_time(900_000);
    assert_eq!(world.seconds_of_gpu_charges(), [140], "a host that never reports the stop earns for 60 s");
}

#[test]
fn the_time_after_a_vmm_has_exited_is_free() {
    let mut world = World::with_one_rental(PLAIN_START);
    world.report_all_vms();
    world.pass_time(30_000);
    world.report_first_vm(VmReport { vmm: Vmm::Exited.into(), ..VmReport::default() });
    world.pass_time(600_000);
    assert_eq!(world.seconds_of_gpu_charges(), [30]);
    let posted_charges = world.ledger.values().filter_map(|entry| entry.charge.as_ref());
    assert_eq!(posted_charges.filter(|charge| charge.gpus == 1).count(), 1);
}

#[test]
fn a_vm_pays_for_a_quarantined_gpu_that_it_can_use_and_not_for_a_lost_one() {
    let mut world = World::new(PLAIN_START);
    world.create_vm("ann", "t4", 4, None);
    world.report_all_vms();
    for (quarantined, lost) in [(0, 0), (4, 0), (1, 1), (4, 4), (0, 0)] {
        world.quarantine(HOSTS[0], quarantined, lost);
        world.pass_time(10_000);
    }
    let gpus_and_seconds: Vec<_> = world.gpu_charges().map(|charge| (charge.gpus, charge.seconds)).collect();
    assert_eq!(gpus_and_seconds, [(4, 20), (3, 10), (4, 10)]);
}

#[test]
fn a_paid_vm_whose_driver_has_failed_is_stopped_after_half_an_hour() {
    let mut world = World::with_one_rental(PLAIN_START);
    world.report_first_vm(VmReport {
        phase: Phase::Starting.into(),
        vmm: Vmm::Started.into(),
        driver_error: "no GPU".into(),
        ..VmReport::default()
    });
    let mut deadlines = DriverDeadlines::default();
    assert_eq!(deadlines.due_actions(&world.state, 0), []);
    assert_eq!(deadlines.due_actions(&world.state, 1_799_000), []);

    world.commit(deadlines.due_actions(&world.state, 1_800_000));
    world.report_all_vms();
    let vm = world.first_vm();
    assert!(vm.state == VmState::Stopped && vm.has_disk() && vm.reason.contains("costs no more: no GPU"), "{vm:?}");
}

#[test]
fn a_jump_of_the_clock_neither_ends_a_vm_early_nor_changes_its_bill() {
    for jump_ms in [40 * DAY_MS, -40 * DAY_MS] {
        let mut world = World::with_one_rental(PLAIN_START);
        let timeouts = Some(Timeouts { max_duration_s: Some(3600), ..Timeouts::default() });
        world.commit([Action::SetTimeouts(SetTimeouts { tenant_id: "ann".into(), timeouts, by_operator: true })]);
        world.report_all_vms();
        let is_leaving_after = |step| {
            world.take_step(step);
            // The first round shifts the deadlines, and the second compares them with the time.
            for _ in 0..2 {
                world.commit(expiry::due_actions(&world.state, world.clock()));
            }
            world.first_vm().is_leaving()
        };
        let steps = [Step::Pass(600_000), Step::ClockJump(jump_ms), Step::Pass(2_600_000), Step::Pass(200_000)];
        assert_eq!(steps.map(is_leaving_after), [false, false, false, true]);
        assert_eq!(world.seconds_of_gpu_charges().iter().sum::<u32>(), 3400);
    }
}

#[test]
fn a_vm_pays_for_as_long_as_it_may_write_out_its_storage() {
    let seconds_billed_after = |protocol: u32, ending: fn(String) -> Action| {
        let mut world = World::with_one_rental(PLAIN_START);
        world.state.cloud.protocol = protocol;
        world.report_all_vms();
        let mut vm = world.first_vm().clone();
        vm.spec.shares.push(ShareMount { share: "team".into(), ..ShareMount::default() });
        world.state.import(vm.clone().into());
        world.commit([ending(vm.id.into())]);
        world.pass_time(900_000);
        world.seconds_of_gpu_charges().iter().sum::<u32>()
    };
    assert_eq!(seconds_billed_after(2, |id| Action::StopVm(StopVm { id, force: true })), 30);
    assert_eq!(seconds_billed_after(2, Action::DeleteVm), 90);
    assert_eq!(seconds_billed_after(1, Action::DeleteVm), 0, "controllers of both releases must keep the same books");
}
