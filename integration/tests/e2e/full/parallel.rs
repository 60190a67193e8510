//! Runs Open MPI, PyTorch and a batch script with `srun` across two VMs.

use gpucloud_integration::{Cloud, Sandbox, built_image};

const WITH_MPI: &str = "import os
from mpi4py import MPI
world = MPI.COMM_WORLD
places = world.gather(f\"{MPI.Get_processor_name()}:{os.environ['GREETING']}\")
total = world.allreduce(world.rank + 1)
if world.rank == 0:
    print(total, *places)
";

const WITH_TORCH: &str = "import torch
import torch.distributed as distributed
distributed.init_process_group('gloo')
total = torch.tensor([distributed.get_rank() + 1])
distributed.all_reduce(total)
print('sum', total.item(), 'of', distributed.get_world_size())
distributed.destroy_process_group()
";

const WITH_SRUN: &str = r#"#!/bin/bash
#SBATCH --job-name=steps --nodes=2 --ntasks-per-node=2
export FIRST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
srun bash -c 'echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $(hostname) $FIRST $(ls sum.py)' | sort
export GREETING=ho
srun python3 sum.py
mpirun hostname | sort | xargs
srun -N1 -n1 -w steps-2 sh -c 'hostname; exit 5'
"#;

fn cloud_with(program: &str) -> Cloud {
    built_image("parallel");
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4x4 --net routed --no-egress");
    cloud.sh("mkdir project");
    cloud.write("project/sum.py", program);
    cloud
}

const FLAGS: &str = "--image parallel --workdir project --vcpus 1 --memory 1536M --disk 6G";

#[test]
fn mpirun_and_srun_start_their_processes_on_all_nodes() {
    let cloud = cloud_with(WITH_MPI);
    let command =
        format!("job run --name mpi --count 2 --mpi --gpu t4x2 --env GREETING=hi {FLAGS} -- mpirun python3 sum.py");
    assert_eq!(cloud.ctl(&command).ok(), "[0] 10 mpi-1:hi mpi-1:hi mpi-2:hi mpi-2:hi");

    cloud.write("steps.sbatch", WITH_SRUN);
    cloud.ctl(&format!("job submit steps.sbatch {FLAGS}")).ok();
    assert_eq!(cloud.ctl("job wait steps").code, Some(5));
    let expected = "0/4 0 steps-1 steps-1 sum.py\n1/4 1 steps-1 steps-1 sum.py\n\
                    2/4 0 steps-2 steps-1 sum.py\n3/4 1 steps-2 steps-1 sum.py\n\
                    10 steps-1:ho steps-1:ho steps-2:ho steps-2:ho\nsteps-1 steps-1 steps-2 steps-2\nsteps-2";
    assert_eq!(cloud.ctl("job logs steps --node 0").ok(), expected);
}

#[test]
fn torchrun_needs_no_flags_to_find_the_other_node() {
    let cloud = cloud_with(WITH_TORCH);
    // Debian builds PyTorch without libuv, which its default store needs.
    let output = cloud.ctl(&format!("job run --count 2 --gpu t4 --env USE_LIBUV=0 {FLAGS} -- torchrun sum.py")).ok();
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort();
    assert_eq!(lines, ["[0] sum 3 of 2", "[1] sum 3 of 2"]);
}
