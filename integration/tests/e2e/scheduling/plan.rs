//! Tests of `gpucloudd plan`, which replays a list of requests on a list of hosts.

use gpucloud_integration::{Run, Sandbox, run};
use serde_json::json;

use crate::tenants::columns;

const HOSTS: &str = "name,gpu_model,gpus,vcpus,memory_mib\nBox 1,g3,2,16,65536\n";
const REQUESTS: &str = "name,gpus,models,vcpus,memory_mib,spot,arrive_s,run_s
old,1,,1,1024,true,0,36000
young,1,g3|t4,1,1024,true,3600,36000
firm,1,,1,1024,false,7200,3600
late,1,,1,1024,true,9000,60
<next>,1,,1,1024,true,10800,60
odd,1,t4,1,1024,false,14400,60
";

fn plan(sandbox: &Sandbox, requests: impl AsRef<[u8]>, flags: &str) -> Run {
    sandbox.write("hosts.csv", HOSTS);
    sandbox.write("requests.csv", requests);
    run(&mut sandbox.program_command("gpucloudd", &format!("plan --hosts hosts.csv --requests requests.csv {flags}")))
}

#[test]
fn a_replay_follows_its_rules_however_a_spreadsheet_saved_it() {
    let sandbox = Sandbox::enter();
    let report = plan(&sandbox, REQUESTS, "-o json --plot plot.svg").json();
    assert_eq!(
        columns(&report["requests"], &["name", "host", "preempted_at_s"]),
        "old Box 1 null, young Box 1 7200, firm Box 1 null, late null null, <next> Box 1 null, odd null null"
    );
    assert_eq!(
        json!([report["total_gpus"], report["lost_gpu_hours"], report["refusals"]]),
        json!([2, 1.0, {"gpus": 1, "model": 1}])
    );
    assert!(plan(&sandbox, REQUESTS, "").ok().contains("75.2% of 2 GPUs, on average"));
    let plot = sandbox.read("plot.svg");
    assert!(plot.starts_with("<svg") && plot.contains(">hours<") && !plot.contains("next"), "{plot}");

    let saved = format!(
        "\u{feff}My workload;;\n;;\n{}\n;;;",
        REQUESTS.replace(',', ";").replace("true", "TRUE").replace("run_s", "Run (s)")
    );
    assert_eq!(plan(&sandbox, saved.replace('\n', "\r\n"), "-o json").json(), report);
    plan(&sandbox, REQUESTS.replace("firm,1,,1", "\nfirm,1,,one"), "")
        .fails(2, "requests.csv: line 5, column 4: vcpus is \"one\"");
    plan(&sandbox, REQUESTS.replace("9000", "90"), "")
        .fails(2, "line 5, column 7: it arrives at 90, before the row above");
    plan(&sandbox, REQUESTS.replace("firm,", "Total,"), "")
        .fails(2, "line 4, column 1: this looks like a row of totals");
    plan(&sandbox, REQUESTS.replace("models", "gpu_model"), "")
        .fails(2, "the column \"gpu_model\" is unknown; rename it to models");
    plan(&sandbox, REQUESTS.replace("vcpus", "cores"), "").fails(2, "lacks the column vcpus");
    let with_owner = plan(&sandbox, "name,gpus,vcpus,memory_mib,Owner\na,1,1,\"1,024\",ann", "");
    assert!(with_owner.succeeded() && with_owner.stderr.contains("not used: \"Owner\""), "{with_owner:?}");
    plan(&sandbox, REQUESTS, "--plot ./hosts.csv").fails(2, "would overwrite");
}

#[test]
fn a_suspended_vm_waits_for_room_and_loses_only_the_stated_costs() {
    let sandbox = Sandbox::enter();
    let report = plan(&sandbox, REQUESTS, "--suspend -o json").json();
    // The suspension costs 30 s, and 1 s for loading 1 GiB. The VM waits as long as `firm` runs.
    let suspensions = &report["suspensions"];
    assert_eq!(
        json!([
            suspensions["count"],
            suspensions["waited_gpu_hours"],
            report["lost_gpu_hours"],
            report["finished_spot_gpu_hours"]
        ]),
        json!([1, 1.0, 31.0 / 3600.0, 20.0])
    );
    assert!(
        plan(&sandbox, REQUESTS, "--suspend").ok().contains("30 s for each suspension, memory copied at 1G a second")
    );
    let too_slow = plan(&sandbox, REQUESTS, "--suspend --disk-speed 5M -o json").json();
    assert_eq!(json!([too_slow["suspensions"]["count"], too_slow["lost_gpu_hours"]]), json!([0, 1.0]));
    plan(&sandbox, REQUESTS, "--disk-speed 2G").fails(2, "--suspend");
}

#[test]
fn cards_are_found_by_the_names_that_vendors_tools_print() {
    let sandbox = Sandbox::enter();
    let hosts = "name,gpu_model,gpus,vcpus,memory_mib
        a,NVIDIA H100 80GB HBM3,8,64,524288
        b,NVIDIA A100-SXM4-80GB,8,64,524288
        c,NVIDIA RTX 6000 Ada Generation,4,32,262144
        d,NVIDIA RTX A2000,1,32,262144";
    let requests = "name,gpus,models,vcpus,memory_mib
        family,1,h100,4,8192
        form,1,h100-sxm,4,8192
        printed,1,NVIDIA A100-SXM4-80GB,4,8192
        short,1,rtx6000ada,4,8192
        unlisted,1,a2000,4,8192
        absent,1,NVIDIA H100 PCIe,4,8192";
    sandbox.write("hosts.csv", hosts);
    sandbox.write("requests.csv", requests);
    let planned =
        run(&mut sandbox.program_command("gpucloudd", "plan --hosts hosts.csv --requests requests.csv -o json"));
    assert!(planned.stderr.contains("the catalogue lacks the GPU model \"rtxa2000\""), "{planned:?}");
    assert!(planned.stderr.contains("no host has a GPU that matches \"NVIDIA H100 PCIe\""), "{planned:?}");
    assert_eq!(
        columns(&planned.json()["requests"], &["name", "host"]),
        "family a, form a, printed b, short c, unlisted d, absent null"
    );
}

#[test]
fn a_cell_without_a_column_is_refused_except_in_a_fleet_that_is_already_stored() {
    let mut cloud = gpucloud_integration::Cloud::simulated("a,t4,1,16,65536", "");
    cloud.kill();
    cloud.sh("sed 's/65536/65536,spare/' hosts.csv >odd.csv");
    run(&mut cloud.program_command("gpucloudd", "up --data-dir data --simulate odd.csv"))
        .fails(2, "odd.csv: line 2 has more cells than the header row");
    cloud.sh("cp odd.csv data/simulated-hosts.csv");
    cloud.start("");
    cloud.ctl("vm create --gpu t4").ok();
}
