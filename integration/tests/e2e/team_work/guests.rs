//! Tests of arrays, inputs, secrets and batch scripts in real guests. `full::parallel` has MPI and PyTorch.

use gpucloud_integration::{Cloud, Sandbox, run};
use serde_json::json;

const SMALL: &str = "--image base --vcpus 1 --memory 512M --disk 2G";

/// The task 2 fails on its first run.
const TASK: &str = r#"#!/bin/bash -l
#SBATCH --array=1-2
#SBATCH --gres=gpu:1
#SBATCH --ntasks=2
#SBATCH --output=results/%x-%2a.log
echo "token $TOKEN, password $PASSWORD, level $LEVEL"
[ "$SLURM_ARRAY_TASK_ID" = 1 ] || [ -n "${SLURM_RESTART_COUNT-}" ] || exit 3
srun bash -c 'echo "$GPUCLOUD_ARRAY_INDEX.$SLURM_PROCID $(cat uploaded)" >results/part-$SLURM_PROCID'
ln -s part-0 results/link
head -c 3000000 /dev/urandom >results/weights
cd results && sha256sum weights >sum
"#;

#[test]
fn a_sweep_passes_its_results_to_the_next_job_and_its_secrets_stay_out_of_the_logs() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4x2 --no-egress");
    cloud.sh("mkdir project; echo once >project/uploaded; echo 'hunter2-token' >token");
    cloud.write("project/sweep.sbatch", TASK);
    cloud.write("vars.env", "PASSWORD='pa$$ word'\nLEVEL=3\n");
    cloud.ctl("secret set TOKEN --from-file token").ok();
    let secrets = "--secret TOKEN --env-file vars.env";
    cloud.ctl(&format!("job submit project/sweep.sbatch --workdir project --retries 1 {secrets} {SMALL}")).ok();

    // The gathering job also runs out of memory, which saves this test a boot.
    let gather = "cat inputs/sweep/*/results/part-1; cd inputs/sweep/2/results; sha256sum -c sum; exec tail /dev/zero";
    let gathered =
        run(cloud.gcloudctl(&format!("job run --name gather --input sweep:results {SMALL} -- sh -c")).arg(gather));
    assert_eq!(
        (gathered.code, gathered.stdout.as_str()),
        (Some(137), "1.1 once\n2.1 once\nweights: OK\n"),
        "{gathered:?}"
    );
    assert!(
        gathered.stderr.contains("ran out of memory") && gathered.stderr.contains("the VM has 512M"),
        "{gathered:?}"
    );
    assert!((200..512).contains(&cloud.json("job get gather")["out_of_memory_peak_mib"].as_u64().unwrap()));

    let line = "token ***, password ***, level 3";
    assert_eq!(cloud.ctl("job logs sweep").ok(), format!("[1] {line}\n[2] {line}\n[2] {line}"));
    assert_eq!(
        json!([cloud.json("job wait sweep")["state"], cloud.json("job get sweep-2")["run"]]),
        json!(["SUCCEEDED", 2])
    );

    let bo = cloud.add_user("bo", "default", "member");
    cloud
        .ctl_as(&bo, "job cp sweep:results out")
        .fails(4, "ask admin or an admin to run `gcloudctl job allow sweep bo`");
    cloud.ctl_as(&bo, "job run -d --input sweep -- true").fails(4, "job allow sweep bo");
    cloud.ctl("job allow sweep bo").ok();
    cloud.ctl_as(&bo, "job cp sweep:results out").ok();
    assert_eq!(
        cloud.sh("cd out/1/results; sha256sum -c --quiet sum; readlink link; cat sweep-01.log"),
        format!("part-0\n{line}")
    );
    cloud.ctl("job cp sweep:absent out").fails(3, "its working directory has no \"absent\"");
    cloud.ctl(&format!("job run --input sweep:absent {SMALL} -- true")).fails(1, "cannot fetch the job's inputs");
}

#[test]
fn a_vm_has_its_secrets_and_lets_in_only_the_teammates_whom_its_owner_allows() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4 --no-egress");
    cloud.write("key", "line 'one' of it\nline $two of it\n");
    cloud.ctl("secret set KEY --from-file key").ok();
    cloud.ctl(&format!("vm create dev --secret KEY {SMALL}")).ok();
    assert_eq!(
        cloud.ssh("dev", r#"printf %s "$KEY"; bash -lc 'echo ${#KEY}'"#).ok(),
        "line 'one' of it\nline $two of it\n33"
    );
    cloud.ssh("dev", r#"echo "it is $KEY" | sudo tee /dev/ttyS0; sudo sync"#).ok();
    gpucloud_integration::eventually("it is masked", || cloud.ctl("vm logs dev").ok().contains("it is ***"));
    assert!(!cloud.ctl("vm logs dev").ok().contains("of it"));
    cloud.sh("! grep -q 'one. of it' data/host/vms/*/disk.qcow2");

    // Bo has a home of his own, and so another SSH key.
    let bo = cloud.add_user("bo", "default", "member");
    let log_in = || run(cloud.gcloudctl_as(&bo, "vm ssh dev -- true").env("HOME", cloud.path("bo")));
    log_in().fails(255, "the VM dev is admin's; ask admin or an admin to run `gcloudctl vm allow dev bo`");
    cloud.ctl_as(&bo, "vm allow dev bo").fails(4, "only its owner");
    cloud.ctl("vm allow dev bo").ok();
    log_in().ok();
    cloud.ctl_as(&bo, "vm stop dev").fails(4, "only its owner");
    cloud.ctl("vm disallow dev bo").ok();
    log_in().fails(255, "vm allow dev bo");
}
