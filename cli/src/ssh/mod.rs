//! `vm ssh`, `cp` and `tunnel`: OpenSSH's own programs, with the API as their transport and source of host keys.

pub mod config;
pub mod editors;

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
use crate::wait::Waiting;
use crate::{output, ssh_key, tenant, vm};

#[derive(Args)]
pub struct Shell {
    /// A name or an id
    vm: String,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Goes to the guest's shell, as with ssh; its exit code is returned
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Args)]
pub struct Copy {
    /// The sources, then the destination
    #[arg(required = true, num_args = 2.., value_name = "PATH")]
    pub paths: Vec<String>,
    /// Accepted out of habit; directories are always copied whole
    #[arg(short, long)]
    recursive: bool,
}

#[derive(Args)]
pub struct Tunnel {
    /// A name or an id
    vm: String,
    /// PORT, or LOCAL:PORT; a LOCAL of 0 picks a free one
    #[arg(value_name = "PORT", value_parser = parse_ports)]
    ports: (u16, u16),
}

fn parse_ports(text: &str) -> std::result::Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let ports = local.trim().parse().ok().zip(remote.trim().parse().ok());
    ports.filter(|(_, remote)| *remote != 0).ok_or("expected a port from 1 to 65535, or two as LOCAL:PORT")
}

impl Shell {
    pub async fn run(self, session: &Session) -> Result {
        let vm = reachable(session, &self.vm).await?;
        let mut ssh = client("ssh", session, &vm)?;
        exec(ssh.args(self.tty.then_some("-tt")).args(["--", &vm.name]).args(self.command))
    }
}

/// scp's own rule: a colon before any slash.
pub fn split_remote(path: &str) -> Option<(&str, &str)> {
    path.split_once(':').filter(|(name, _)| !name.is_empty() && !name.contains('/'))
}

impl Copy {
    /// The name before the colons. `noun` is its command's.
    pub fn remote_name(&self, noun: &str) -> Result<&str> {
        let names: Vec<_> = self.paths.iter().filter_map(|path| Some(split_remote(path)?.0)).collect();
        let Some(name) = names.first().filter(|first| names.iter().all(|name| name == *first)) else {
            let what = noun.replace("vm", "VM");
            Err(invalid!("name one {what}, on one side: `{noun} cp FILE NAME:PATH` or `{noun} cp NAME:PATH FILE`"))?
        };
        let sources = &self.paths[..self.paths.len() - 1];
        if let Some(missing) = sources.iter().find(|path| split_remote(path).is_none() && !Path::new(path).exists()) {
            Err(invalid!("there is no file {} on this machine", text::quoted(missing)))?;
        }
        Ok(name)
    }

    pub async fn run(self, session: &Session) -> Result {
        let vm = reachable(session, self.remote_name("vm")?).await?;
        exec(&mut scp(session, &vm, &self.paths)?)
    }
}

pub fn scp(session: &Session, vm: &Vm, paths: &[String]) -> Result<Command> {
    let mut scp = client("scp", session, vm)?;
    scp.args(["-r", "--"]).args(paths);
    Ok(scp)
}

impl Tunnel {
    pub async fn run(self, session: &Session) -> Result {
        let (local, remote) = self.ports;
        let vm = reachable(session, &self.vm).await?;
        let local = local_address(local).map_err(|error| {
            Exit::Failed.because(format!("cannot use the local port {local}: {error}; choose another, as 0:{remote}"))
        })?;
        let announcement = match session.output.is_json() {
            true => serde_json::json!({"address": local.to_string()}).to_string(),
            false => format!("{local} leads to port {remote} of {}; Ctrl-C closes it", vm.name),
        };
        forward(session, &vm, &format!("{local}:localhost:{remote}"), &announcement)
    }
}

fn local_address(port: u16) -> std::io::Result<SocketAddr> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.local_addr()
}

/// ssh prints the announcement once it listens. It is in a variable, since other users can see arguments.
fn forward(session: &Session, vm: &Vm, route: &str, announcement: &str) -> Result {
    let mut ssh = client("ssh", session, vm)?;
    ssh.args(["-N", "-o", "ExitOnForwardFailure=yes", "-o", "PermitLocalCommand=yes"]);
    ssh.args(["-o", "LocalCommand=printenv GCLOUDCTL_ANNOUNCEMENT"]).env("GCLOUDCTL_ANNOUNCEMENT", announcement);
    exec(ssh.args(["-L", route, "--", &vm.name]))
}

/// Waits out a boot. A VM under notice can still be reached, to save its work.
pub async fn reachable(session: &Session, name: &str) -> Result<Vm> {
    let (vm, tenant) = tokio::try_join!(vm::get(session, name), tenant::get(session, String::new()))?;
    // The cloud would refuse too, but only once ssh has taken over, with its own exit code.
    if tenant.role() == Role::Viewer {
        return Err(Exit::Denied.because("only a member or an admin can log in to a VM, and your role is viewer"));
    }
    let (name, state) = (&vm.name, vm.state().as_str_name());
    let refusal = match vm.state() {
        _ if vm.simulated => {
            format!("{name} is simulated and has no SSH; `gpucloudd up --emulate-gpus` runs real guests")
        }
        State::Queued | State::Starting => return Waiting::default().until(session, vm, Goal::Reachable).await,
        State::Running | State::Preempting => return Ok(vm),
        State::Stopped | State::Failed => format!("{name} is {state}; start it with `gcloudctl vm start {name}`"),
        _ => format!("{name} is {state} and cannot be reached; `gcloudctl vm get {name}` says why"),
    };
    Err(Exit::Failed.because(refusal))
}

const HOST_KEY_LIFE: std::time::Duration = std::time::Duration::from_secs(30 * 86_400);

/// The user's own ssh config is left out, so that nothing in it can get in the way.
fn client(program: &str, session: &Session, vm: &Vm) -> Result<Command> {
    let known_hosts = paths::client_dir()?.join("known_hosts").join(vm.id.replace('/', ""));
    files::create_private_dir(&known_hosts.with_file_name(""))?;
    let line = known_hosts_line(vm);
    if fs::read_to_string(&known_hosts).ok().as_ref() != Some(&line) {
        // There is one for each VM ever reached, and any is written again when it is needed.
        let others = fs::read_dir(known_hosts.with_file_name(""))?.flatten();
        let age = |file: &fs::DirEntry| file.metadata().ok()?.modified().ok()?.elapsed().ok();
        others.filter(|file| age(file) > Some(HOST_KEY_LIFE)).for_each(|old| drop(fs::remove_file(old.path())));
        files::write_private(&known_hosts, line)?;
    }
    let own_path = own_path()?;
    let tenant = session.context.tenant.iter().flat_map(|tenant| ["--tenant", tenant]);
    let proxy = command_line([own_path.as_str()].into_iter().chain(tenant).chain(["vm", "proxy", &vm.id]));
    let own =
        [("User", vm.ssh_user.clone()), ("ProxyCommand", proxy), ("UserKnownHostsFile", config_path(&known_hosts))];

    let mut command = Command::new(program);
    command.args(["-F", "/dev/null"]);
    for (option, value) in own.into_iter().chain(common_options()?) {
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
    let identity = ("IdentityFile", config_path(&own_key()?));
    Ok([identity].into_iter().chain(fixed.map(|(option, value)| (option, value.to_owned()))).collect())
}

/// Returns only on failure. From here on, signals and the exit code are ssh's.
fn exec(command: &mut Command) -> Result {
    let error = command.exec();
    Err(cannot_run(command, &error))
}

pub fn cannot_run(command: &Command, error: &std::io::Error) -> Error {
    let fix =
        if error.kind() == ErrorKind::NotFound { "; install it: sudo apt-get install openssh-client" } else { "" };
    Exit::Failed.because(format!("cannot run {}: {error}{fix}", command.get_program().display()))
}

/// A file that holds one VM's key serves for whatever name that VM is called by.
fn known_hosts_line(vm: &Vm) -> String {
    format!("* {}\n", vm.ssh_host_key)
}

pub async fn print_host_key(session: &Session, name: &str) -> Result {
    let vm = reachable(session, name).await?;
    let key = serde_json::json!({"ssh_host_key": vm.ssh_host_key});
    session.output.json_or(&key, || output::write(known_hosts_line(&vm).as_bytes()))
}

/// The private key that gcloudctl makes for itself, so that SSH needs no set-up.
fn own_key() -> Result<PathBuf> {
    files::create_private_dir(&paths::client_dir()?)?;
    let path = paths::client_dir()?.join("id_ed25519");
    files::write_private_once(&path, openssh::generate_private_key)?;
    Ok(path)
}

pub async fn register_own_key(session: &Session) -> Result {
    let path = own_key()?;
    let key = openssh::public_half(&text::read_file(&path)?);
    let key = key.map_err(|cause| invalid!("{}: {cause}; delete it to get a new one", path.display()))?;
    if ssh_key::all(session).await?.iter().all(|known| known.fingerprint != key.fingerprint) {
        let name = format!("gcloudctl-{}", hex::encode(&sha256(key.line.as_bytes())[..4]));
        ssh_key::add(session, name, key.line).await?;
    }
    Ok(())
}

fn own_path() -> Result<String> {
    Ok(env::current_exe()?.to_string_lossy().into_owned())
}

/// A path as a value in ssh's config, where % begins a token.
fn config_path(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%"))
}

/// Words as a command in ssh's config, which a shell will split again.
fn command_line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let is_plain =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:".contains(c));
    let quote =
        |word: &str| if is_plain(word) { word.to_owned() } else { format!("'{}'", word.replace('\'', "'\\''")) };
    words.into_iter().map(quote).collect::<Vec<_>>().join(" ").replace('%', "%%")
}
