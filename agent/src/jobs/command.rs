//! Builds the process that runs a job's command, directly on the VM or in a container.

use std::process::{Command, Stdio};
use std::{fs, io};

use gpucloud_agent::job::{ArrayTask, Job, WORKDIR};
use gpucloud_agent::{BootConfig, USER};

use super::stop::CONTAINER_SLICE;
use super::{launcher, slurm};
use crate::cdi;

/// PyTorch's usual port for the rendezvous.
const MASTER_PORT: u16 = 29_500;
const CONTAINER_WORKDIR: &str = "/workspace";

fn user_path() -> String {
    format!("/home/{USER}/.local/bin:/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin")
}

/// Returns a command that runs `program` as the login user, in a clean environment.
pub fn as_user(program: &str) -> Command {
    let mut command = Command::new("/usr/bin/setpriv");
    command.args(["--reuid", USER, "--regid", USER, "--init-groups", "--", program]).env_clear().stdin(Stdio::null());
    command.env("PATH", user_path()).env("HOME", format!("/home/{USER}"));
    command.envs([("USER", USER), ("LOGNAME", USER), ("LANG", "C.UTF-8")]);
    command
}

/// Returns the job's environment. The job's own variables come last, so they override the others.
pub fn environment(job: &Job, boot: &BootConfig, secrets: &[String]) -> Vec<String> {
    let Job { name, run, first_address, .. } = job;
    let mut variables = vec![
        format!("MASTER_ADDR={first_address}"),
        format!("MASTER_PORT={MASTER_PORT}"),
        format!("GPUCLOUD_JOB={name}"),
        format!("GPUCLOUD_JOB_RUN={run}"),
        "PYTHONUNBUFFERED=1".to_owned(),
    ];
    if let Some(ArrayTask { name, index, count, .. }) = &job.array {
        variables.extend([
            format!("GPUCLOUD_ARRAY={name}"),
            format!("GPUCLOUD_ARRAY_INDEX={index}"),
            format!("GPUCLOUD_ARRAY_COUNT={count}"),
        ]);
    }
    // mpirun and srun give their processes ranks of their own, and a node's rank would be mistaken for those.
    if job.launcher_key.is_empty() && job.script.is_none() {
        variables.extend(rank_variables(job));
    }
    [&variables, &launcher::variables(job, boot), &slurm::variables(job), secrets, &job.env].concat()
}

fn rank_variables(job: &Job) -> Vec<String> {
    let Job { rank, nodes, first_address, .. } = job;
    // torchrun takes each of its options from a variable with the prefix PET_.
    let for_torchrun = [
        format!("NODE_RANK={rank}"),
        format!("NNODES={nodes}"),
        format!("MASTER_ADDR={first_address}"),
        format!("MASTER_PORT={MASTER_PORT}"),
    ];
    let prefixed = for_torchrun.clone().map(|variable| format!("PET_{variable}"));
    [&for_torchrun[..], &prefixed, &[format!("RANK={rank}"), format!("WORLD_SIZE={nodes}")]].concat()
}

pub fn build(job: &Job, boot: &BootConfig, environment: &[String]) -> io::Result<Command> {
    let mut command = if job.container.is_empty() {
        build_direct(job, environment)
    } else {
        build_in_container(job, boot, environment)?
    };
    command.current_dir(WORKDIR);
    Ok(command)
}

fn build_direct(job: &Job, environment: &[String]) -> Command {
    let program = if job.script.is_some() { slurm::SCRIPT } else { job.command.first().map_or("", String::as_str) };
    let mut command = as_user(program);
    command.args(job.command.iter().skip(1));
    command.envs(environment.iter().filter_map(|variable| variable.split_once('=')));
    command
}

fn build_in_container(job: &Job, boot: &BootConfig, environment: &[String]) -> io::Result<Command> {
    let memory = fs::read_to_string("/proc/meminfo")?;
    let memory_kib = memory.split_whitespace().nth(1).unwrap_or_default();
    let mut docker = as_user("docker");
    // Docker's init passes SIGTERM on, which a program that is process 1 would otherwise ignore.
    docker.args(["run", "--rm", "--init", "--env=TINI_KILL_PROCESS_GROUP=1", "--network=host", "--log-driver=none"]);
    docker.arg(format!("--cgroup-parent={CONTAINER_SLICE}"));
    docker.args(["--ulimit=memlock=-1", &format!("--shm-size={memory_kib}k"), "--workdir", CONTAINER_WORKDIR]);
    docker.args(boot.gpus.driver.and_then(cdi::all_gpus).map(|gpus| format!("--device={gpus}")));
    let mounts = job.mounts.iter().map(|path| (path.as_str(), path.as_str())).chain([(WORKDIR, CONTAINER_WORKDIR)]);
    docker.args(mounts.map(|(from, to)| format!("--volume={from}:{to}")));
    docker.args(environment.iter().map(|variable| format!("--env={variable}")));
    docker.args(["--", &job.container]).args(&job.command);
    Ok(docker)
}
