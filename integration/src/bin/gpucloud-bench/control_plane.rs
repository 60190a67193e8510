//! Measures the control plane alone: the time from a request to RUNNING on a simulated host, beside the disk's own
//! fsync.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateVmRequest, WatchVmRequest, vm};
use gpucloud_client::{Client, call};
use gpucloud_integration::{Background, Cloud};
use rustix::process::{Pid, Signal, kill_process};

use crate::{percentile, timed};

const SAMPLES: usize = 200;

/// Always returns true, since this benchmark has no target.
pub fn run() -> bool {
    let cloud = Cloud::simulated(&(0..100).map(|n| format!("h{n},a6000,8,64,524288\n")).collect::<String>(), "");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = cloud.client();
    let sample = |work: &dyn Fn()| (0..SAMPLES).map(|_| timed(work)).collect::<Vec<_>>();
    let create = || runtime.block_on(create_and_wait(&client));
    create();

    let api = sample(&create);
    let cli = sample(&|| drop(cloud.ctl("vm create --gpu a6000").ok()));
    let probe = File::create(cloud.path("probe")).unwrap();
    let fsync = sample(&|| probe.write_all_at(&[1; 4096], 0).and_then(|()| probe.sync_data()).unwrap());
    let fsyncs = count_fsyncs(&cloud, || drop(sample(&create)));

    println!("Request to RUNNING on a simulated host, 100 hosts, {SAMPLES} VMs one after another");
    for (what, samples) in [("API, open connection", &api), ("gcloudctl vm create", &cli), ("one bare fsync", &fsync)] {
        let median = percentile(samples, 50);
        let slow = percentile(samples, 99);
        let ratio = median.div_duration_f64(percentile(&fsync, 50));
        println!("  {what:<21} median {median:>8.2?}, p99 {slow:>8.2?}, {ratio:.1} times a bare fsync");
    }
    println!("  fsyncs for each VM, counted by strace: {:.2}", fsyncs as f64 / SAMPLES as f64);
    true
}

async fn create_and_wait(client: &Client) {
    let request = CreateVmRequest { gpu: "a6000".into(), ..Default::default() };
    let vm = call!(client, VmServiceClient.create_vm, request).await.unwrap();
    let mut updates = call!(client, VmServiceClient.watch_vm, WatchVmRequest { vm: vm.id }).await.unwrap();
    while updates.message().await.unwrap().unwrap().state() != vm::State::Running {}
}

/// Counts the daemon's fsyncs during `work`. The count needs a pass of its own, since tracing slows the daemon.
fn count_fsyncs(cloud: &Cloud, work: impl FnOnce()) -> usize {
    let options =
        format!("-f -e trace=fsync,fdatasync,sync_file_range,syncfs,msync -o trace -p {}", cloud.daemon_pid());
    let strace = cloud.command("strace").args(options.split(' ')).stderr(Stdio::piped()).spawn();
    let mut strace = Background(strace.expect("strace is missing; use `make bench`"));
    let mut messages = BufReader::new(strace.0.stderr.take().unwrap()).lines();
    let first = messages.next().unwrap().unwrap();
    assert!(first.contains("attached"), "{first}");
    work();
    kill_process(Pid::from_child(&strace.0), Signal::INT).unwrap();
    messages.for_each(drop);
    cloud.read("trace").lines().filter(|line| line.contains("sync") && !line.contains("resumed")).count()
}
