//! The console's map of a large fleet, beside the same hosts from the JSON API.

use std::time::Duration;

use gpucloud_client::Client;
use gpucloud_integration::{Browser, Cluster, run as run_program};

use crate::fleet::{self, await_status, share_out};
use crate::{percentile, timed, verdict};

const VMS: usize = 5000;
const SAMPLES: usize = 21;
const MAX_SERVER_RATIO: f64 = 2.0;
/// Up to this a page does not break a train of thought.
const MAX_LOAD_S: f64 = 1.0;

/// Its time and its size.
fn fetch(cluster: &Cluster, arguments: &[&str]) -> (Duration, usize) {
    let mut curl = cluster.command("curl");
    curl.args(["-sSf", "--cacert", "data/ca.pem", "-b", "jar", "-c", "jar", "-o", "reply", "-w", "%{time_total}"]);
    let seconds = run_program(curl.args(arguments)).ok().parse().unwrap();
    (Duration::from_secs_f64(seconds), cluster.read("reply").len())
}

fn all_hosts_as_json(cluster: &Cluster) -> (Duration, usize) {
    let (token, mut next, mut sum) = (cluster.context().token, serde_json::json!(null), (Duration::ZERO, 0));
    while next != "" {
        let request = serde_json::json!({"page": {"token": next}}).to_string();
        let (time, size) = fetch(
            cluster,
            &["--oauth2-bearer", &token, "-d", &request, "https://127.0.0.1:7443/gpucloud.v1.HostService/ListHosts"],
        );
        sum = (sum.0 + time, sum.1 + size);
        next = serde_json::from_str::<serde_json::Value>(&cluster.read("reply")).unwrap()["next_page_token"].take();
    }
    sum
}

pub async fn run() -> bool {
    let mut cluster = Cluster::on_loopback();
    cluster.start("c1", "controller");
    let cluster = cluster.with_simulated_hosts(&fleet::rows(1));
    let clients = fleet::clients(&cluster, "c1").await;
    share_out(&clients, VMS, async |client: &Client, _| drop(fleet::create(client).await)).await;
    let status = await_status(&clients[0], |status| status.running_vms as usize == VMS).await;
    println!("The fleet page, with {} GPUs on {} hosts and {VMS} VMs", status.gpus, status.hosts);

    fetch(&cluster, &["-D", "headers", &cluster.ctl("console --print-url").ok().replace("http:", "https:")]);
    let page_url = format!("https://127.0.0.1:7443/fleet?{}", cluster.sh("grep -o 'key=[[:graph:]]*' headers"));
    let samples = Vec::from_iter((0..SAMPLES).map(|_| [fetch(&cluster, &[&page_url]), all_hosts_as_json(&cluster)]));
    let [page, json] = [0, 1].map(|which| percentile(&Vec::from_iter(samples.iter().map(|it| it[which].0)), 50));
    let [page_kib, json_kib] = samples[0].map(|(_, bytes)| bytes >> 10);
    println!("  {page_kib} KiB, {:.2} of the JSON's {json_kib}", page_kib as f64 / json_kib as f64);
    let ratio = page.as_secs_f64() / json.as_secs_f64();
    let met = verdict(
        &format!("{page:.0?} to serve, {ratio:.2} of the JSON's {json:.0?}"),
        "at most 2",
        ratio <= MAX_SERVER_RATIO,
    );

    let browser = Browser::start(&cluster);
    browser.open(&cluster.ctl("console --print-url").ok());
    let load = |path: &str| {
        let once = || {
            browser.open(&format!("http://127.0.0.1:7443{path}"));
            browser.eval("new Promise(painted => requestAnimationFrame(() => setTimeout(painted)))");
        };
        percentile(&Vec::from_iter((0..SAMPLES).map(|_| timed(once))), 50).as_secs_f64()
    };
    let (small, large) = (load("/clusters"), load("/fleet"));
    assert_eq!(browser.eval("document.querySelectorAll('.fleet i').length"), status.gpus);
    let figure =
        format!("{large:.2} s until Chromium has painted it, {:.1} times an empty page's {small:.2}", large / small);
    verdict(&figure, "at most 1 s", large <= MAX_LOAD_S) & met
}
