//! Gives a Slurm batch script what it expects: the SLURM_ variables, `srun`, `scontrol show hostnames`, and its output
//! files.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::{fs, io, thread};

use gpucloud_agent::USER;
use gpucloud_agent::job::{BatchScript, Job, WORKDIR};

use super::JOB_DIR;
use crate::environment::write_for_user;

pub const SCRIPT: &str = "/run/gpucloud/job/script";
const PROGRAMS: [(&str, &str); 2] = [("srun", include_str!("srun.sh")), ("scontrol", include_str!("scontrol.sh"))];

pub fn vcpus() -> u32 {
    thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

pub fn tasks_per_node(job: &Job, script: &BatchScript) -> u32 {
    script.tasks.div_ceil(job.nodes).max(1)
}

/// Scripts do sums with a job's id, as when they make a port from it, so it must be a number of several digits.
fn numeric_id(id: &str) -> u32 {
    let digits = id.get(id.len().saturating_sub(7)..).unwrap_or_default();
    10_000_000 + u32::from_str_radix(digits, 16).unwrap_or(0)
}

/// The tasks of an array have the array's name, as in Slurm.
fn job_name(job: &Job) -> &str {
    job.array.as_ref().map_or(&job.name, |array| &array.name)
}

/// Writes the script, and the programs that it may call.
pub fn install(script: &BatchScript) -> io::Result<()> {
    write_for_user(SCRIPT, 0o700, &script.text)?;
    fs::create_dir_all(format!("{JOB_DIR}/bin"))?;
    for (name, text) in PROGRAMS {
        let path = format!("{JOB_DIR}/bin/{name}");
        fs::write(&path, text)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        // A script that begins with `#!/bin/bash -l` gets a new PATH, so the program must be in a usual directory.
        match symlink(path, format!("/usr/local/bin/{name}")) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

pub fn variables(job: &Job) -> Vec<String> {
    let Some(script) = &job.script else { return Vec::new() };
    let Job { nodes, gpus, .. } = *job;
    let tasks_per_node = tasks_per_node(job, script);
    let mut variables = Vec::new();
    let mut set = |names: &str, value: &dyn ToString| {
        variables.extend(names.split(' ').map(|name| format!("SLURM_{name}={}", value.to_string())));
    };
    set("JOB_ID JOBID", &numeric_id(&job.id));
    set("JOB_NAME", &job_name(job));
    set("JOB_USER", &USER);
    set("SUBMIT_DIR", &WORKDIR);
    set("JOB_NUM_NODES NNODES", &nodes);
    set("JOB_NODELIST NODELIST", &job.node_names.join(","));
    set("NTASKS NPROCS", &if script.tasks == 0 { nodes } else { script.tasks });
    set("NTASKS_PER_NODE", &tasks_per_node);
    set("TASKS_PER_NODE", &if nodes > 1 { format!("{tasks_per_node}(x{nodes})") } else { tasks_per_node.to_string() });
    set("NODEID", &job.rank);
    set("PROCID LOCALID", &0);
    set("CPUS_ON_NODE JOB_CPUS_PER_NODE", &vcpus());
    set("MEM_PER_NODE", &job.memory_mib);
    if script.cpus_per_task > 0 {
        set("CPUS_PER_TASK", &script.cpus_per_task);
    }
    if gpus > 0 {
        set("GPUS_ON_NODE GPUS_PER_NODE", &gpus);
        set("GPUS", &(gpus * nodes));
        set("JOB_GPUS", &Vec::from_iter((0..gpus).map(|index| index.to_string())).join(","));
    }
    if job.run > 1 {
        set("RESTART_COUNT", &(job.run - 1));
    }
    if let Some(array) = &job.array {
        set("ARRAY_JOB_ID", &numeric_id(&array.id));
        set("ARRAY_TASK_ID", &array.index);
        set("ARRAY_TASK_COUNT", &array.count);
        set("ARRAY_TASK_MIN", &array.first_index);
        set("ARRAY_TASK_MAX", &array.last_index);
    }
    variables.extend(job.node_names.get(job.rank as usize).map(|name| format!("SLURMD_NODENAME={name}")));

    variables
}

/// Returns the name of the file that gets a copy of the script's stdout or stderr, if there is one.
pub fn output_file(job: &Job, is_stderr: bool) -> Option<String> {
    let script = job.script.as_ref()?;
    let pattern = if is_stderr && !script.error_file.is_empty() { &script.error_file } else { &script.output_file };
    if pattern.is_empty() || job.rank > 0 {
        return None;
    }
    let array = job.array.as_ref();
    Some(expand_pattern(pattern, |letter| match letter {
        'j' | 'J' => Some(numeric_id(&job.id).to_string()),
        'A' => Some(numeric_id(array.map_or(&job.id, |array| &array.id)).to_string()),
        'a' => Some(array.map_or(0, |array| array.index).to_string()),
        'x' => Some(job_name(job).to_owned()),
        'u' => Some(USER.to_owned()),
        'N' => job.node_names.first().cloned(),
        'n' | 't' => Some("0".to_owned()),
        's' => Some("batch".to_owned()),
        '%' => Some("%".to_owned()),
        _ => None,
    }))
}

/// Replaces each %LETTER that has a value. Digits before the letter pad a number with zeros, to at most ten places.
fn expand_pattern(pattern: &str, value_of: impl Fn(char) -> Option<String>) -> String {
    let mut name = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        name += before;
        let from_letter = after.trim_start_matches(|character: char| character.is_ascii_digit());
        let width = after[..after.len() - from_letter.len()].parse().unwrap_or(0).min(10);
        let Some(value) = from_letter.chars().next().and_then(&value_of) else {
            name.push('%');
            rest = after;
            continue;
        };
        name += &if value.parse::<u32>().is_ok() { format!("{value:0>width$}") } else { value };
        rest = &from_letter[1..];
    }
    name + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_of_an_output_file_is_expanded_as_slurm_does() {
        let value_of = |letter| {
            [('a', "7"), ('x', "run"), ('%', "%")].iter().find(|pair| pair.0 == letter).map(|pair| pair.1.to_owned())
        };
        assert_eq!(expand_pattern("logs/%4x_%3a-%a.100%%.%é%", value_of), "logs/run_007-7.100%.%é%");
    }
}
