//! Lets a job's first node start processes on the other nodes, as mpirun and srun do.
//!
//! Each node runs a second sshd inside the job's unit, as the login user. The job's own key is both that server's host
//! key and the only key that it accepts. A process that comes in this way gets the job's variables and working
//! directory, and gets SIGTERM at a spot notice like the job's other processes.

use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use gpucloud_agent::BootConfig;
use gpucloud_agent::job::{Job, WORKDIR};

use super::{JOB_DIR, POLL, command, slurm};
use crate::environment::{to_shell_exports, write_for_user};
use crate::tools::tool_output;

const PORT: u16 = 2222;
/// The nodes boot at the same time, but each may have to fetch an image, run user data or unpack files first.
const MAX_WAIT: Duration = Duration::from_secs(30 * 60);
const SSH_CONFIG_DIR: &str = "/etc/ssh/ssh_config.d";

fn path_of(name: &str) -> String {
    format!("{JOB_DIR}/{name}")
}

/// Returns the variables with which Open MPI, MPICH and Intel MPI find the other nodes.
pub fn variables(job: &Job, boot: &BootConfig) -> Vec<String> {
    if job.launcher_key.is_empty() {
        return Vec::new();
    }
    // Docker's bridge has the same address on every node, so MPI must keep to the tenant's network.
    let network = std::net::Ipv4Addr::from_bits(boot.address.to_bits() & (u32::MAX << (32 - boot.prefix_length)));
    let mut variables = vec![format!("OMPI_MCA_btl_tcp_if_include={network}/{}", boot.prefix_length)];
    for name in ["GPUCLOUD_HOSTFILE", "OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile"] {
        variables.push(format!("{name}={}", path_of("hostfile")));
    }
    // Open MPI would tie each process to one core, which starves a GPU's data loaders, and fails with fewer cores than
    // slots. Versions 4 and 5 have different names for the setting.
    for name in ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"] {
        variables.push(format!("{name}=none"));
    }
    // A batch script has Slurm's variables, but there is no Slurm for Open MPI to ask.
    for prefix in ["OMPI", "PRTE"] {
        variables.extend(["plm", "ras"].map(|framework| format!("{prefix}_MCA_{framework}=^slurm")));
    }
    for name in ["HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE"] {
        variables.push(format!("{name}={}", path_of("machinefile")));
    }
    variables
}

/// A node has a slot for each task of a batch script, or else for each GPU, or else for each vCPU.
fn slots_per_node(job: &Job) -> u32 {
    match &job.script {
        Some(script) => slurm::tasks_per_node(job, script),
        None if job.gpus > 0 => job.gpus,
        None => slurm::vcpus(),
    }
}

/// Writes the keys and the settings, and returns the command for this node's sshd.
pub fn prepare_server(job: &Job, environment: &[String]) -> io::Result<Command> {
    let [key, public_key, known_hosts, enter] = ["key", "key.pub", "known_hosts", "enter"].map(path_of);
    write_for_user(&key, 0o600, &job.launcher_key)?;
    let public = tool_output("ssh-keygen", &["-y", "-f", &key])?;
    fs::write(&public_key, &public)?;
    fs::write(&known_hosts, format!("* {public}"))?;
    let slots = slots_per_node(job);
    let list_nodes =
        |separator: &str| String::from_iter(job.node_names.iter().map(|name| format!("{name}{separator}{slots}\n")));
    fs::write(path_of("hostfile"), list_nodes(" slots="))?;
    fs::write(path_of("machinefile"), list_nodes(":"))?;

    let names = job.node_names.join(" ");
    let client = format!("Host {names}\n  Port {PORT}\n  IdentityFile {key}\n  UserKnownHostsFile {known_hosts}\n");
    fs::write(path_of("ssh_config"), client)?;
    fs::create_dir_all(SSH_CONFIG_DIR)?;
    fs::write(Path::new(SSH_CONFIG_DIR).join("gpucloud-job.conf"), format!("Include {}\n", path_of("ssh_config")))?;

    let exports = to_shell_exports(environment);
    write_for_user(&enter, 0o700, &format!("{exports}cd {WORKDIR}\neval \"${{SSH_ORIGINAL_COMMAND:-exec bash}}\"\n"))?;
    let server = format!(
        "Port {PORT}\nHostKey {key}\nAuthorizedKeysFile {public_key}\nAuthenticationMethods publickey\nUsePAM no\n\
         StrictModes no\nPidFile none\nMaxStartups 1000\nLogLevel ERROR\nForceCommand bash {enter}\n"
    );
    fs::write(path_of("sshd_config"), server)?;
    let mut sshd = command::as_user("/usr/sbin/sshd");
    sshd.args(["-D", "-e", "-f", &path_of("sshd_config")]);
    Ok(sshd)
}

/// Waits until the sshd of every node answers, or until `is_cancelled` says so.
pub fn wait_for_nodes(job: &Job, is_cancelled: impl Fn() -> bool) -> io::Result<()> {
    let deadline = Instant::now() + MAX_WAIT;
    for name in &job.node_names {
        while TcpStream::connect((name.as_str(), PORT)).is_err() {
            if is_cancelled() || Instant::now() > deadline {
                return Err(io::Error::other(format!("cannot reach the node {name}; the hosts need --net routed")));
            }
            thread::sleep(POLL * 5);
        }
    }
    Ok(())
}

pub fn start_in_background(mut sshd: Command) -> io::Result<()> {
    sshd.stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(drop)
}
