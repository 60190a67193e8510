//! Tests of arrays, of jobs that wait, and of what `job submit` makes of a script.

use gpucloud_integration::{Cloud, eventually};
use serde_json::json;

use super::states;
use crate::jobs::await_job;
use crate::tenants::columns;

const HOST: &str = "a,t4,4,16,65536";

#[test]
fn an_array_is_one_line_keeps_its_limit_and_survives_a_restart() {
    let mut cloud = Cloud::simulated(HOST, "");
    cloud.ctl("job run -d --name sweep --array 2,9-11%2 --gpu t4 --tag study=lr -- train").ok();
    let await_tasks = |cloud: &Cloud, wanted: &str| eventually(wanted, || states(cloud, "job list sweep") == wanted);
    await_tasks(&cloud, "sweep-2 RUNNING, sweep-9 RUNNING");
    assert_eq!(states(&cloud, "job list"), "sweep RUNNING");
    assert!(cloud.ctl("job list").ok().contains("2 running, 2 waiting"));

    cloud.ctl("job cancel sweep-9").ok();
    cloud.kill();
    cloud.start("");
    await_tasks(&cloud, "sweep-2 RUNNING, sweep-9 CANCELLED, sweep-10 RUNNING");
    assert_eq!(states(&cloud, "vm list --label study=lr"), "sweep-2 RUNNING, sweep-10 RUNNING");
    assert_eq!(states(&cloud, "vm list --all --state stopped"), "sweep-9 STOPPED");

    // A task that runs again waits for its turn, ahead of the tasks that have not run.
    cloud.ctl("job rerun sweep").ok();
    assert_eq!(cloud.json("job get sweep-9")["reason"], "it waits for its turn in its array");
    cloud.ctl("job delete sweep-2 -y").ok();
    await_tasks(&cloud, "sweep-9 RUNNING, sweep-10 RUNNING");
    let cancelled = cloud.json("job cancel sweep");
    assert_eq!(
        json!([cancelled["state"], cancelled["array"]["cancelled"], cloud.free_gpus()]),
        json!(["CANCELLED", 4, 4])
    );
    cloud.ctl("job rerun sweep-9").fails(1, "`gcloudctl job rerun sweep` goes on");
    cloud.ctl("job delete sweep -y").ok();
    eventually("its VMs are gone", || states(&cloud, "vm list --all").is_empty());

    cloud.ctl("job run -d --name large --array 1-10000 --gpu t4 -- train").ok();
    eventually("it fills the host", || cloud.json("job get large")["array"]["running"] == 4);
    assert_eq!(cloud.list("queue").len(), 32);
    for (flags, code, cause) in [
        ("--array 5-1", 2, "not a list of indexes"),
        ("--array 0-99999", 2, "at most 20000 tasks"),
        ("--array 0-1 --gpu t4x8", 5, "would not fit in an empty cloud"),
        ("--after nothing", 3, "there is no job"),
        ("--after large:soon", 2, "success, failure and any"),
        ("--input large:../etc", 2, "not a path inside"),
        ("--retries 101", 2, "at most 100"),
        ("--mpi --container ubuntu", 2, "leave --container out"),
    ] {
        cloud.ctl(&format!("job run -d {flags} -- train")).fails(code, cause);
    }
}

#[test]
fn a_job_waits_for_other_jobs_and_for_its_volume() {
    let cloud = Cloud::simulated(HOST, "");
    for flags in
        ["first", "good --after first", "last --after good", "bad --after first:failure", "any --after first:any"]
    {
        cloud.ctl(&format!("job run -d --name {flags} -- step")).ok();
    }
    await_job(&cloud, "first", "RUNNING");
    assert_eq!(cloud.json("job get last")["start_estimate"]["why_none"], "it waits for the job good");
    assert_eq!(cloud.list("vm").len(), 1);
    cloud.ctl("job wait last --timeout 1s").fails(6, "timed out");
    cloud.ctl("vm stop first").ok();
    let wanted = "any RUNNING, bad RUNNING, first FAILED, good CANCELLED, last CANCELLED";
    eventually(wanted, || states(&cloud, "job list") == wanted);
    let waited = cloud.ctl("job wait good");
    assert!(waited.code == Some(1) && waited.stderr.contains("only if the job first succeeded"), "{waited:?}");

    // A filter takes only the caller's own jobs, and a rerun goes in the order of the pipeline.
    let bo = cloud.add_user("bo", "default", "member");
    cloud.ctl_as(&bo, "job run -d --name bos -- step").ok();
    cloud.ctl("job rerun good").fails(1, "rerun that job first");
    cloud.ctl("job rerun --state failed,cancelled").ok();
    await_job(&cloud, "first", "RUNNING");
    assert_eq!(states(&cloud, "job list --state queued"), "good QUEUED, last QUEUED");
    cloud.ctl("job cancel first misspelt").fails(3, "misspelt");
    cloud.ctl("job cancel --state running,queued").fails(2, "add -y");
    cloud.ctl("job cancel --state running,queued -y").ok();
    cloud.ctl("job delete --state cancelled -y").ok();
    assert_eq!([states(&cloud, "job list"), states(&cloud, "job list --user admin")], ["bos RUNNING", ""]);

    // The jobs get the volume in the order in which they were created.
    cloud.ctl("volume create data --size 1G").ok();
    cloud.ctl("vm create desk --volume data").ok();
    for name in ["one", "two", "three"] {
        cloud.ctl(&format!("job run -d --name {name} --volume data -- step")).ok();
    }
    assert_eq!(cloud.json("job get one")["reason"], "it waits for the volume data, which is attached to the VM desk");
    cloud.ctl("volume detach data").ok();
    for name in ["one", "two", "three"] {
        await_job(&cloud, name, "RUNNING");
        cloud.ctl(&format!("job cancel {name}")).ok();
    }
}

#[test]
fn a_batch_script_becomes_a_job_and_each_ignored_line_is_named() {
    let cloud = Cloud::simulated("a,t4,4,16,65536\nb,t4,4,16,65536", "");
    let script = "#!/bin/bash\n#SBATCH -J My_Run\n#SBATCH --nodes=2 --gres=gpu:t4:2 -c 3\n#SBATCH --mem=2G\n\
                  #SBATCH --time=1:00:00\n#SBATCH --partition=gpu\nsrun train\n";
    cloud.write("train.sbatch", format!("\u{feff}{}", script.replace('\n', "\r\n")));
    let submitted = cloud.ctl("job submit train.sbatch --no-workdir --parsable");
    assert!(submitted.stderr.contains("train.sbatch, line 6: --partition is not honoured"), "{submitted:?}");
    assert_eq!(submitted.ok(), "my-run");
    let nodes = cloud.json("vm list");
    assert_eq!(columns(&nodes, &["name", "vcpus", "memory_mib"]), "my-run-1 3 2560, my-run-2 3 2560");
    assert_eq!(json!([nodes[0]["gpu_request"]["count"], nodes[0]["timeouts"]["max_duration_s"]]), json!([2, 3900]));

    let second = cloud.json("job submit train.sbatch --no-workdir --dependency afterany:my-run --count 1 --gpu t4");
    assert!(second["name"].as_str().unwrap().starts_with("my-run-"));
    assert_eq!(
        json!([second["after"][0]["condition"], second["count"], second["gpu_request"]["count"]]),
        json!(["ANY", 1, 1])
    );
    cloud.write("bad.sbatch", "#!/bin/sh\n#SBATCH --dependency=singleton\n");
    cloud.ctl("job submit bad.sbatch").fails(2, "bad.sbatch, line 2: --dependency");
    cloud.write("bad.sbatch", "");
    cloud.ctl("job submit bad.sbatch").fails(2, "is empty");
}
