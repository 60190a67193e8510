//! `gcloudctl vm ssh`, `cp` and `tunnel`. They run OpenSSH's own programs, which reach the VM through the API and check
//! the host key that the API reports.

pub mod config;
pub mod editors;
mod user_config;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use clap::Args;
use gpucloud_api::v1::Vm;
use gpucloud_api::v1::user::Role;
use gpucloud_api::v1::vm::State;
use gpucloud_client::{ENDPOINT_VARIABLE, TOKEN_VARIABLE};
use gpucloud_common::hash::sha256;
use gpucloud_common::{files, invalid, openssh, paths, text};

use crate::error::{Error, Exit, Result};
use crate::session::Session;
use crate::vm::wait::Goal;
use crate::wait::WaitFlags;
use crate::{output, ssh_key, tenant, vm};

/// ssh exits with this code if it cannot log in.
const SSH_FAILED: i32 = 255;

#[derive(Args)]
pub struct ShellArgs {
    /// The VM's name or id
    vm: String,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// A command for the VM's shell, as with ssh; gcloudctl exits with its exit code [default: an interactive shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Args)]
pub struct CopyArgs {
    /// The sources, then the destination
    #[arg(required = true, num_args = 2.., value_name = "PATH")]
    pub paths: Vec<String>,
    /// Has no effect; directories are always copied recursively
    #[arg(short, long)]
    recursive: bool,
}

#[derive(Args)]
pub struct TunnelArgs {
    /// The VM's name or id
    vm: String,
    /// The VM's port, or LOCAL:PORT to use another port on this machine; a LOCAL of 0 picks a free port
    #[arg(value_name = "PORT", value_parser = parse_ports)]
    ports: (u16, u16),
}

fn parse_ports(text: &str) -> std::result::Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let ports = local.trim().parse().ok().zip(remote.trim().parse().ok());
    ports.filter(|(_, remote)| *remote != 0).ok_or("expected a port from 1 to 65535, or two as LOCAL:PORT")
}

impl ShellArgs {
    pub async fn run(self, session: &Session) -> Result {
        let vm = wait_for_login(session, &self.vm).await?;
        let mut ssh = openssh_command("ssh", session, &vm)?;
        if self.tty {
            ssh.arg("-tt");
        }
        exec(ssh.args(["--", &vm.name]).args(self.command))
    }
}

/// Splits NAME:PATH. As with scp, a path is remote if it has a colon before any slash.
pub fn split_remote(path: &str) -> Option<(&str, &str)> {
    path.split_once(':').filter(|(name, _)| !name.is_empty() && !name.contains('/'))
}

impl CopyArgs {
    /// Returns the name of the one VM or job that the paths refer to. `noun` is `vm` or `job`, for the error message.
    pub fn remote_name(&self, noun: &str) -> Result<&str> {
        let names: Vec<_> = self.paths.iter().filter_map(|path| Some(split_remote(path)?.0)).collect();
        let Some(name) = names.first().filter(|first| names.iter().all(|name| name == *first)) else {
            let what = noun.replace("vm", "VM");
            return Err(invalid!(
                "name one {what}, on one side: `gcloudctl {noun} cp FILE NAME:PATH` \
                 or `gcloudctl {noun} cp NAME:PATH FILE`"
            )
            .into());
        };
        let sources = &self.paths[..self.paths.len() - 1];
        if let Some(missing) = sources.iter().find(|path| split_remote(path).is_none() && !Path::new(path).exists()) {
            return Err(invalid!("there is no file {} on this machine", text::quoted(missing)).into());
        }
        Ok(name)
    }

    pub async fn run(self, session: &Session) -> Result {
        let vm = wait_for_login(session, self.remote_name("vm")?).await?;
        exec(&mut scp_command(session, &vm, &self.paths)?)
    }
}

pub fn scp_command(session: &Session, vm: &Vm, paths: &[String]) -> Result<Command> {
    let mut scp = openssh_command("scp", session, vm)?;
    scp.args(["-r", "--"]).args(paths);
    Ok(scp)
}

impl TunnelArgs {
    pub async fn run(self, session: &Session) -> Result {
        let (local, remote) = self.ports;
        let vm = wait_for_login(session, &self.vm).await?;
        let local = local_address(local).map_err(|error| {
            Exit::Failed.because(format!(
                "cannot use the local port {local}: {error}; choose another, or write 0:{remote} for any free port"
            ))
        })?;
        let announcement = if session.output.is_json() {
            serde_json::json!({"address": local.to_string()}).to_string()
        } else {
            format!("{local} leads to port {remote} of {}; Ctrl-C closes the tunnel", vm.name)
        };
        forward_port(session, &vm, &format!("{local}:localhost:{remote}"), &announcement)
    }
}

/// Checks that the port is free on loopback, and returns its address. The port 0 picks a free port.
fn local_address(port: u16) -> std::io::Result<SocketAddr> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.local_addr()
}

/// Forwards a local port, and has ssh print `announcement` once it listens. The announcement is passed in a variable,
/// because it may hold a token, and other users can see a program's arguments.
fn forward_port(session: &Session, vm: &Vm, route: &str, announcement: &str) -> Result {
    let mut ssh = openssh_command("ssh", session, vm)?;
    ssh.args(["-N", "-o", "ExitOnForwardFailure=yes", "-o", "PermitLocalCommand=yes"]);
    ssh.args(["-o", "LocalCommand=printenv GCLOUDCTL_ANNOUNCEMENT"]).env("GCLOUDCTL_ANNOUNCEMENT", announcement);
    exec(ssh.args(["-L", route, "--", &vm.name]))
}

/// Like [`wait_for_ssh`], but also says whom to ask if the user cannot log in.
pub async fn wait_for_login(session: &Session, name: &str) -> Result<Vm> {
    let (vm, role) = get_vm_and_role(session, name).await?;
    let advice = vm.login_advice.clone();
    let vm = wait_until_reachable(session, vm, role).await?;
    // The owner may have put the user's key into the guest by hand, so only a try can tell.
    if !advice.is_empty() {
        let mut ssh = openssh_command("ssh", session, &vm)?;
        let tried = ssh.args(["-o", "BatchMode=yes", "--", &vm.name, "true"]).output();
        if tried.is_ok_and(|tried| String::from_utf8_lossy(&tried.stderr).contains("Permission denied")) {
            return Err(Exit::Denied.because(advice).with_code(Some(SSH_FAILED)));
        }
    }
    Ok(vm)
}

/// Returns the VM once SSH works, and waits if it is booting. A VM under a spot notice counts as reachable, so that its
/// user can save their work.
pub async fn wait_for_ssh(session: &Session, name: &str) -> Result<Vm> {
    let (vm, role) = get_vm_and_role(session, name).await?;
    wait_until_reachable(session, vm, role).await
}

async fn get_vm_and_role(session: &Session, name: &str) -> Result<(Vm, Role)> {
    let (vm, tenant) = tokio::try_join!(vm::get(session, name), tenant::get(session, String::new()))?;
    Ok((vm, tenant.role()))
}

async fn wait_until_reachable(session: &Session, vm: Vm, role: Role) -> Result<Vm> {
    // The cloud would refuse too, but only after ssh has taken over, and the exit code would then be ssh's.
    if role == Role::Viewer {
        return Err(Exit::Denied.because("only a member or an admin can log in to a VM, and your role is viewer"));
    }
    let name = &vm.name;
    let state = vm.state().as_str_name();
    let refusal = match vm.state() {
        _ if vm.simulated => {
            format!("{name} is simulated and has no SSH; `gpucloudd up --emulate-gpus a6000x8` runs real guests")
        }
        State::Queued | State::Starting => return WaitFlags::default().wait_for_vm(session, vm, Goal::Reachable).await,
        State::Running | State::Preempting => return Ok(vm),
        // A VM fails when its host is removed, and cannot start again without that host's disk.
        State::Failed if vm.host.is_empty() => format!("{name} is {state}: {}", vm.reason),
        _ if vm::sleeps_until_used(&vm) => return vm::wake(session, vm).await,
        State::Stopped | State::Suspended | State::Failed => {
            format!("{name} is {state}; start it with `gcloudctl vm start {name}`")
        }
        _ => format!("{name} is {state} and cannot be reached; `gcloudctl vm get {name}` says why"),
    };
    Err(Exit::Failed.because(refusal))
}

const KNOWN_HOSTS_MAX_AGE: std::time::Duration = std::time::Duration::from_secs(30 * 86_400);

/// Writes the known_hosts file that holds this VM's host key, and returns its path.
fn write_known_hosts(vm: &Vm) -> Result<PathBuf> {
    let path = paths::client_dir()?.join("known_hosts").join(vm.id.replace('/', ""));
    let directory = path.with_file_name("");
    files::create_private_dir(&directory)?;
    let line = known_hosts_line(vm);
    if fs::read_to_string(&path).ok().as_ref() != Some(&line) {
        // Every VM that was ever reached has a file. Old files are removed, and are written again when needed.
        for file in fs::read_dir(&directory)?.flatten() {
            let age = file.metadata().ok().and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
            if age > Some(KNOWN_HOSTS_MAX_AGE) {
                fs::remove_file(file.path()).ok();
            }
        }
        files::write_private(&path, line)?;
    }
    Ok(path)
}

/// Prepares `ssh` or `scp` for the VM. The user's own ssh config is not read, so that nothing in it can interfere.
fn openssh_command(program: &str, session: &Session, vm: &Vm) -> Result<Command> {
    let known_hosts = write_known_hosts(vm)?;
    let program_path = program_path()?;
    let tenant = session.context.tenant.iter().flat_map(|tenant| ["--tenant", tenant]);
    let proxy = quote_command([program_path.as_str()].into_iter().chain(tenant).chain(["vm", "proxy", &vm.id]));
    let vm_options =
        [("User", vm.ssh_user.clone()), ("ProxyCommand", proxy), ("UserKnownHostsFile", quote_path(&known_hosts))];

    let mut command = Command::new(program);
    command.args(["-F", "/dev/null"]);
    for (option, value) in vm_options.into_iter().chain(common_options()?) {
        command.arg("-o").arg(format!("{option}={value}"));
    }
    command.env(TOKEN_VARIABLE, &session.context.token);
    command.envs(session.context.endpoint.iter().map(|endpoint| (ENDPOINT_VARIABLE, endpoint)));
    Ok(command)
}

fn common_options() -> Result<Vec<(&'static str, String)>> {
    let fixed = [
        ("IdentitiesOnly", "yes"),
        ("StrictHostKeyChecking", "yes"),
        ("GlobalKnownHostsFile", "/dev/null"),
        ("UpdateHostKeys", "no"),
        ("ServerAliveInterval", "30"),
    ];
    let identity = ("IdentityFile", quote_path(&ensure_own_key()?));
    Ok([identity].into_iter().chain(fixed.map(|(option, value)| (option, value.to_owned()))).collect())
}

/// Replaces this process with the command, and returns only on failure. Signals and the exit code are then ssh's.
fn exec(command: &mut Command) -> Result {
    let error = command.exec();
    Err(spawn_error(command, &error))
}

pub fn spawn_error(command: &Command, error: &std::io::Error) -> Error {
    let fix =
        if error.kind() == ErrorKind::NotFound { "; install it: sudo apt-get install openssh-client" } else { "" };
    Exit::Failed.because(format!("cannot run {}: {error}{fix}", command.get_program().display()))
}

/// Returns a known_hosts line for any host name. The file holds only this VM's key, so the name need not match.
fn known_hosts_line(vm: &Vm) -> String {
    format!("* {}\n", vm.ssh_host_key)
}

pub async fn print_host_key(session: &Session, name: &str) -> Result {
    let vm = wait_for_ssh(session, name).await?;
    let key = serde_json::json!({"ssh_host_key": vm.ssh_host_key});
    session.output.print_json_or(&key, || output::write(known_hosts_line(&vm).as_bytes()))
}

/// Returns the path of the private key that gcloudctl generates on first use, so that SSH needs no setup.
fn ensure_own_key() -> Result<PathBuf> {
    files::create_private_dir(&paths::client_dir()?)?;
    let path = paths::client_dir()?.join("id_ed25519");
    files::write_private_once(&path, openssh::generate_private_key)?;
    Ok(path)
}

/// Adds gcloudctl's own key to the user's keys in the cloud, unless it is there already.
pub async fn register_own_key(session: &Session) -> Result {
    let path = ensure_own_key()?;
    let key = openssh::public_half(&text::read_file(&path)?);
    let key = key.map_err(|cause| invalid!("{}: {cause}; delete it to get a new one", path.display()))?;
    if ssh_key::list_all(session).await?.iter().all(|known| known.fingerprint != key.fingerprint) {
        let name = format!("gcloudctl-{}", hex::encode(&sha256(key.line.as_bytes())[..4]));
        ssh_key::add(session, name, key.line).await?;
    }
    Ok(())
}

fn program_path() -> Result<String> {
    Ok(env::current_exe()?.to_string_lossy().into_owned())
}

/// Quotes a path for ssh's config, where % begins a token.
fn quote_path(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%"))
}

/// Quotes a command for ssh's config, which passes it to a shell.
fn quote_command<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let is_plain = |word: &str| {
        !word.is_empty()
            && word.chars().all(|character| character.is_ascii_alphanumeric() || "/._-:".contains(character))
    };
    let quote =
        |word: &str| if is_plain(word) { word.to_owned() } else { format!("'{}'", word.replace('\'', "'\\''")) };
    words.into_iter().map(quote).collect::<Vec<_>>().join(" ").replace('%', "%%")
}
