//! A tenant pays in credit and rents a provider's GPUs, on demand and by bidding.

use std::collections::BTreeMap;

use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call};
use gpucloud_state::proto::vm::Claim;

use super::{User, new_name, reply_of, take_any};
use crate::machine::STEP;
use crate::random;
use crate::snapshot::Snapshot;
use crate::users::History;

pub const PROVIDER: &str = "provider";
pub const RENTER: &str = "renter";
pub const POOL: &str = "lab";
/// One GPU-second costs 1,000 micros, so every charge is exact.
const PRICE_MICROS: i64 = 3_600_000;
/// A meter starts and stops at its command's time, which is a little before any controller has applied that command.
const COMMIT_DELAY_S: u64 = 2;

/// Makes the two tenants and the provider's pool. This comes before the first fault.
pub async fn open_pool(operator: Client, provider: Client) {
    for name in [PROVIDER, RENTER] {
        call!(operator, TenantServiceClient.create_tenant, CreateTenantRequest { name: name.into() }).await.unwrap();
    }
    let settings = Some(PoolSettings { public: Some(true), ..Default::default() });
    call!(provider, PoolServiceClient.create_pool, CreatePoolRequest { name: POOL.into(), settings }).await.unwrap();
}

/// This comes once the provider's hosts have joined.
pub async fn make_offer(provider: Client) {
    let terms =
        OfferTerms { price_micros: Some(PRICE_MICROS), disk_price_micros: Some(1_000_000), ..Default::default() };
    let request = CreateOfferRequest { pool: POOL.into(), gpu: "t4".into(), terms: Some(terms) };
    call!(provider, OfferServiceClient.create_offer, request).await.unwrap();
}

pub async fn work(user: User) {
    let mut vms = Vec::new();
    pay(&user).await;
    while user.goes_on().await {
        let client = user.client();
        match (random::below(8), random::pick(&vms).cloned()) {
            (0, _) => pay(&user).await,
            (1, Some(vm)) => {
                reply_of(call!(client, VmServiceClient.stop_vm, StopVmRequest { vm, force: false }).await);
            }
            (2, Some(vm)) => {
                reply_of(call!(client, VmServiceClient.start_vm, StartVmRequest { vm, ..Default::default() }).await);
            }
            (3, Some(_)) => {
                let vm = take_any(&mut vms).unwrap();
                user.note_deleting(&vm);
                reply_of(call!(client, VmServiceClient.delete_vm, DeleteVmRequest { vm }).await);
            }
            _ => {
                let spot = random::one_in(2);
                let bid_micros = PRICE_MICROS * (1 + random::below(3) as i64);
                let request = CreateVmRequest {
                    gpu: format!("t4x{}", 1 + random::below(2)),
                    pool: POOL.into(),
                    spot,
                    max_price_micros: spot.then_some(bid_micros),
                    ..Default::default()
                };
                if let Some(vm) = reply_of(call!(client, VmServiceClient.create_vm, request).await) {
                    user.note_created(&vm.id, "rentals");
                    vms.push(vm.id);
                }
            }
        }
    }
}

/// Sends one payment until it is acknowledged, and sometimes again after that, as a billing system would.
async fn pay(user: &User) {
    let amount_micros = 10_000_000 + random::below(10_000_000) as i64;
    let request = PaymentRequest { amount_micros, key: new_name(), ..Default::default() };
    user.history.lock().unwrap().paid_micros += amount_micros;
    loop {
        let reply = reply_of(call!(user.client(), BillingServiceClient.add_credit, request.clone()).await);
        if reply.is_some() && !random::one_in(3) {
            return random::count_event("payments");
        }
    }
}

pub fn check(snapshot: &Snapshot, history: &History) {
    let books = snapshot.cloud.ledger_totals.unwrap_or_default();
    let accounts = snapshot.tenants.iter().filter_map(|tenant| tenant.account.as_ref());
    let owed_micros: i64 = accounts.map(|account| account.credit_micros + account.earnings_micros).sum();
    assert_eq!(owed_micros + books.platform_micros + books.outside_micros, 0, "the books do not balance");
    assert!(-books.outside_micros <= history.paid_micros, "a payment was credited twice");
}

pub fn settled(snapshot: &Snapshot, history: &History) -> Result<(), String> {
    let credited_micros = -snapshot.cloud.ledger_totals.unwrap_or_default().outside_micros;
    if credited_micros != history.paid_micros {
        return Err(format!("{} was paid, and {credited_micros} credited", history.paid_micros));
    }
    Ok(())
}

/// For how long each VM has held its GPUs, by the simulation's own time, which no machine's clock can change.
#[derive(Default, Clone)]
pub struct Stopwatch {
    steps_by_vm: BTreeMap<String, u64>,
}

impl Stopwatch {
    pub fn count_step(&mut self, newest: &Snapshot) {
        for vm in newest.vms.iter().filter(|vm| vm.rental.is_some() && vm.claim() == Claim::Held) {
            *self.steps_by_vm.entry(vm.id.clone()).or_default() += 1;
        }
    }

    /// No VM may be billed for longer than it has run, and each charge must cost its seconds at its price.
    pub fn check(&self, charges: &[Charge]) {
        let mut billed_s = BTreeMap::<&str, u64>::new();
        for charge in charges.iter().filter(|charge| charge.gpus > 0) {
            let gpu_seconds = i64::from(charge.seconds) * i64::from(charge.gpus);
            assert!((charge.cost_micros - charge.price_micros * gpu_seconds / 3600).abs() <= 1, "{charge:?}");
            *billed_s.entry(&charge.resource_id).or_default() += u64::from(charge.seconds);
        }
        for (vm_id, billed_s) in billed_s {
            random::count_event("bills_checked");
            let held_ms = self.steps_by_vm.get(vm_id).unwrap_or(&0) * STEP.as_millis() as u64;
            let most_s = held_ms / 1000 + COMMIT_DELAY_S;
            assert!(billed_s <= most_s, "{vm_id} ran for {held_ms} ms, and is billed for {billed_s} s: {charges:?}");
        }
    }
}

/// All of the renter's charges, posted or still open.
pub async fn read_charges(renter: Client) -> Vec<Charge> {
    let listed = call!(renter, BillingServiceClient.list_charges, ListChargesRequest::default()).await.unwrap();
    assert_eq!(listed.next_page_token, "", "the charges need more than one page");
    listed.charges
}
