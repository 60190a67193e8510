//! Measures a cloud with a million entries in its ledger, beside a cloud with a thousand.

use std::time::{Duration, Instant};

use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, Context, call};
use gpucloud_common::money::UNIT;
use gpucloud_integration::Machines;

use crate::fleet::{CLIENTS, run_on_clients};
use crate::{peak_mib, percentile, report_target};

const ENTRIES: [usize; 2] = [1000, 1_000_000];
/// This many requests of any kind fill the receipts and the store's cache, which are both bounded.
const LEAST_REQUESTS: usize = 100_000;
const SAMPLES: usize = 1000;
/// Two figures count as the same up to this ratio, which allows for noise.
const MAX_RATIO: f64 = 1.2;

/// Starts a cloud on the machine `name`, and fills its ledger with payments. Returns a client for each tenant.
async fn fill(cloud: &mut Machines, name: &str, entries: usize) -> Vec<Client> {
    let listen = cloud.endpoint(name);
    cloud.use_config_of(name);
    cloud.start(name, &format!("up --listen {listen} --simulate hosts.csv --allow-test-offers"));
    cloud.ctl("offer create --pool default --gpu t4 --price 0.01").ok();
    let tenant = |number: usize| {
        cloud.ctl(&format!("tenant create t{number}")).ok();
        Client::new(&Context { tenant: Some(format!("t{number}")), ..cloud.context() }).unwrap()
    };
    let clients = Vec::from_iter((0..CLIENTS).map(tenant));
    let start = Instant::now();
    let request = async |client: &Client, number: usize| {
        let payment = PaymentRequest { amount_micros: UNIT, key: format!("key-{number}"), reference: String::new() };
        if number < entries {
            call!(client, BillingServiceClient.add_credit, payment).await.unwrap();
        } else {
            call!(client, BillingServiceClient.set_budget, SetBudgetRequest::default()).await.unwrap();
        }
    };
    run_on_clients(&clients, entries.max(LEAST_REQUESTS), request).await;
    let mut booked = 0;
    for client in &clients {
        booked += balance(client).await / UNIT;
    }
    assert_eq!(booked, entries as i64);
    let disk = cloud.sh(&format!("du -sm {name}/controller | cut -f1"));
    println!("  {entries:>7} entries: filled in {:.0?}, {disk} MiB on disk", start.elapsed());
    clients
}

async fn balance(client: &Client) -> i64 {
    call!(client, BillingServiceClient.get_credit, GetCreditRequest {}).await.unwrap().balance_micros
}

/// Returns the time to read a balance, and the time to create a VM that is paid for.
async fn sample(client: &Client) -> [Duration; 2] {
    let start = Instant::now();
    balance(client).await;
    let balanced = start.elapsed();
    let request = CreateVmRequest { gpu: "t4".into(), ..Default::default() };
    assert!(call!(client, VmServiceClient.create_vm, request).await.unwrap().terms.is_some());
    [balanced, start.elapsed() - balanced]
}

pub async fn run() -> bool {
    let mut cloud = Machines::on_loopback();
    let names = ["small", "large"];
    let hosts: String = (0..SAMPLES / 8).map(|number| format!("h{number},t4,8,64,524288\n")).collect();
    cloud.write("hosts.csv", format!("name,gpu_model,gpus,vcpus,memory_mib\n{hosts}"));
    println!("Two controllers, each with payments from {CLIENTS} tenants in its ledger");
    let mut clouds = Vec::new();
    let mut samples = [Vec::new(), Vec::new()];
    for (name, entries) in names.into_iter().zip(ENTRIES) {
        clouds.push(fill(&mut cloud, name, entries).await);
    }
    // The two clouds take turns, so that a change in the machine's load affects both.
    for turn in 0..2 * SAMPLES {
        samples[turn % 2].push(sample(&clouds[turn % 2][turn / 2 % CLIENTS]).await);
    }
    let median_ms = |which: usize| {
        samples
            .each_ref()
            .map(|all| percentile(&Vec::from_iter(all.iter().map(|times| times[which])), 50).as_secs_f64() * 1e3)
    };
    let memory = names.map(|name| peak_mib(cloud.pid(name)));
    let figures = [("MiB at the peak", memory), ("ms for a balance", median_ms(0)), ("ms for a create", median_ms(1))];
    let mut met = true;
    for (what, [small, large]) in figures {
        let figure = format!("{what}: {small:.2} and {large:.2}, {:.2} times", large / small);
        met &= report_target(&figure, &format!("at most {MAX_RATIO}"), large / small <= MAX_RATIO);
    }
    met
}
