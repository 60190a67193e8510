//! Measures the console's map of a large fleet, beside a list of the same hosts from the JSON API.

use std::time::Duration;

use gpucloud_client::Client;
use gpucloud_integration::{Browser, Machines, run as run_program};

use crate::fleet::{self, await_status, run_on_clients};
use crate::{percentile, report_target, timed};

const VMS: usize = 5000;
const SAMPLES: usize = 21;
const MAX_SERVER_RATIO: f64 = 2.0;
/// A page that loads within this time does not break a train of thought.
const MAX_LOAD_S: f64 = 1.0;

/// Makes a request with curl, and returns the time that it took and the reply's size.
fn fetch(cloud: &Machines, arguments: &[&str]) -> (Duration, usize) {
    let mut curl = cloud.command("curl");
    curl.args(["-sSf", "--cacert", "data/ca.pem", "-b", "jar", "-c", "jar", "-o", "reply", "-w", "%{time_total}"]);
    let seconds = run_program(curl.args(arguments)).ok().parse().unwrap();
    (Duration::from_secs_f64(seconds), cloud.read("reply").len())
}

/// Lists every page of hosts, and returns the total time and the total size.
fn all_hosts_as_json(cloud: &Machines) -> (Duration, usize) {
    let token = cloud.context().token;
    let mut next = serde_json::json!(null);
    let mut sum = (Duration::ZERO, 0);
    while next != "" {
        let request = serde_json::json!({"page": {"token": next}}).to_string();
        let (time, size) = fetch(
            cloud,
            &["--oauth2-bearer", &token, "-d", &request, "https://127.0.0.1:7443/gpucloud.v1.HostService/ListHosts"],
        );
        sum = (sum.0 + time, sum.1 + size);
        next = serde_json::from_str::<serde_json::Value>(&cloud.read("reply")).unwrap()["next_page_token"].take();
    }
    sum
}

pub async fn run() -> bool {
    let mut cloud = Machines::on_loopback();
    cloud.start("c1", "controller");
    let cloud = cloud.with_simulated_hosts(&fleet::rows(1));
    let clients = fleet::clients(&cloud, "c1").await;
    run_on_clients(&clients, VMS, async |client: &Client, _| drop(fleet::create(client).await)).await;
    let status = await_status(&clients[0], |status| status.running_vms as usize == VMS).await;
    println!("The fleet page, with {} GPUs on {} hosts and {VMS} VMs", status.gpus, status.hosts);

    fetch(&cloud, &["-D", "headers", &cloud.ctl("console --print-url").ok().replace("http:", "https:")]);
    let page_url = format!("https://127.0.0.1:7443/fleet?{}", cloud.sh("grep -o 'key=[[:graph:]]*' headers"));
    let samples = Vec::from_iter((0..SAMPLES).map(|_| [fetch(&cloud, &[&page_url]), all_hosts_as_json(&cloud)]));
    let [page, json] =
        [0, 1].map(|which| percentile(&Vec::from_iter(samples.iter().map(|sample| sample[which].0)), 50));
    let [page_kib, json_kib] = samples[0].map(|(_, bytes)| bytes >> 10);
    println!("  {page_kib} KiB, {:.2} of the JSON's {json_kib}", page_kib as f64 / json_kib as f64);
    let ratio = page.as_secs_f64() / json.as_secs_f64();
    let met = report_target(
        &format!("{page:.0?} to serve, {ratio:.2} of the JSON's {json:.0?}"),
        "at most 2",
        ratio <= MAX_SERVER_RATIO,
    );

    let browser = Browser::start(&cloud);
    browser.open(&cloud.ctl("console --print-url").ok());
    let load = |path: &str| {
        let once = || {
            browser.open(&format!("http://127.0.0.1:7443{path}"));
            browser.eval("new Promise(painted => requestAnimationFrame(() => setTimeout(painted)))");
        };
        percentile(&Vec::from_iter((0..SAMPLES).map(|_| timed(once))), 50).as_secs_f64()
    };
    let small = load("/clusters");
    let large = load("/fleet");
    assert_eq!(browser.eval("document.querySelectorAll('.fleet i').length"), status.gpus);
    let figure =
        format!("{large:.2} s until Chromium has painted it, {:.1} times an empty page's {small:.2}", large / small);
    report_target(&figure, "at most 1 s", large <= MAX_LOAD_S) & met
}
