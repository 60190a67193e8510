//! `gcloudctl ssh-config`: an ssh config of our own, included from the user's.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use gpucloud_api::v1::GetStatusRequest;
use gpucloud_api::v1::cloud_service_client::CloudServiceClient;
use gpucloud_client::{Config, call};
use gpucloud_common::guest::SSH_USER;
use gpucloud_common::hash::sha256;
use gpucloud_common::{files, paths, text};

use super::{command_line, common_options, config_path, own_path};
use crate::error::{Exit, Result};
use crate::session::Session;
use crate::{output, vm};

pub(super) const SUFFIX: &str = ".gpucloud";

#[derive(clap::Args)]
pub struct Args {
    /// Only print the config, and leave ~/.ssh/config alone
    #[arg(long)]
    print: bool,
}

pub fn vm_name(host: &str) -> &str {
    host.strip_suffix(SUFFIX).unwrap_or(host)
}

fn our_file() -> Result<PathBuf> {
    Ok(paths::client_dir()?.join("ssh_config"))
}

fn users_file() -> Result<PathBuf> {
    Ok(paths::home()?.join(".ssh/config"))
}

/// Returns the config.
pub(super) async fn set_up(session: &Session, only_print: bool) -> Result<String> {
    let content = render(session).await?;
    // ssh, and an editor that runs it, will not have this shell's variables.
    if session.config_file.is_none() {
        Config::single("ssh", session.context.clone()).save(&config_for_ssh(session)?)?;
    }
    if !only_print {
        files::write_private(&our_file()?, &content)?;
        include(&users_file()?, &our_file()?)?;
        eprintln!("Included in {}. `ssh NAME` and `ssh NAME{SUFFIX}` now reach your VMs.", users_file()?.display());
    }
    Ok(content)
}

pub async fn run(args: Args, session: &Session) -> Result {
    let content = set_up(session, args.print).await?;
    session.output.json_or(&serde_json::json!({"config": content}), || output::write(content.as_bytes()))
}

/// Keeps the names up to date, if `ssh-config` was last run for this cloud.
pub async fn refresh(session: &Session) {
    let attempt = async {
        if fs::read_to_string(our_file()?).is_ok_and(|old| gcloudctl(session).is_ok_and(|ours| old.contains(&ours))) {
            files::write_private(&our_file()?, render(session).await?)?;
        }
        Result::Ok(())
    };
    if let Err(error) = attempt.await {
        eprintln!("warning: the ssh config was not updated: {}", error.message());
    }
}

fn config_for_ssh(session: &Session) -> Result<PathBuf> {
    let name = format!("ssh-{}.toml", hex::encode(&sha256(session.context.token.as_bytes())[..4]));
    session.config_file.clone().map_or_else(|| Ok(paths::client_dir()?.join(name)), Ok)
}

/// The start of a command that reaches this session's cloud.
fn gcloudctl(session: &Session) -> Result<String> {
    let (program, config) = (own_path()?, config_for_ssh(session)?.to_string_lossy().into_owned());
    let flags = [("--endpoint", &session.context.endpoint), ("--tenant", &session.context.tenant)];
    let flags = flags.into_iter().filter_map(|(flag, value)| Some([flag, value.as_deref()?])).flatten();
    Ok(command_line([&program, "--config", &config].into_iter().chain(flags).chain(["vm"])))
}

async fn render(session: &Session) -> Result<String> {
    let (gcloudctl, taken) = (gcloudctl(session)?, users_own_hosts()?);
    let own = [
        ("User", SSH_USER.to_owned()),
        ("ProxyCommand", format!("{gcloudctl} proxy %n")),
        ("KnownHostsCommand", format!("{gcloudctl} host-key %n")),
        ("UserKnownHostsFile", "/dev/null".to_owned()),
    ];
    let vms = vm::all(session).await?;
    let user = call!(session.client, CloudServiceClient.get_status, GetStatusRequest {}).await?.user;
    // A teammate could name a VM after one of this user's machines, so only VMs that the user named get a bare name.
    let own_vms = vms.iter().filter(|vm| vm.owner == user && !vm.was_given && !vm.simulated);
    // Editors list the names that they find on Host lines.
    let names = own_vms.filter(|vm| !taken.contains(&vm.name)).map(|vm| format!("{} ", vm.name));
    let options: String =
        own.into_iter().chain(common_options()?).map(|(key, value)| format!("  {key} {value}\n")).collect();
    Ok(format!("# Written by `gcloudctl ssh-config`.\nHost {}*{SUFFIX}\n{options}", names.collect::<String>()))
}

/// A VM must not take over a name that already means another machine.
fn users_own_hosts() -> Result<Vec<String>> {
    let (ssh_dir, mut hosts) = (users_file()?.with_file_name(""), vec!["localhost".to_owned()]);
    let (mut unread, mut seen) = (vec![users_file()?], BTreeSet::new());
    while let Some(path) = unread.pop() {
        let Some(path) = path.canonicalize().ok().filter(|path| path.is_file() && seen.insert(path.clone())) else {
            continue;
        };
        for line in text::decode(&fs::read(path)?).lines().filter(|line| !line.contains(SUFFIX)) {
            let (keyword, values) = line.trim().split_once([' ', '\t', '=']).unwrap_or_default();
            let values = values.split([' ', '\t', '=', '"']).filter(|value| !value.is_empty());
            match keyword.to_lowercase().as_str() {
                "host" => hosts.extend(values.map(str::to_lowercase)),
                "include" => unread.extend(values.flat_map(|pattern| included(&ssh_dir, pattern))),
                _ => {}
            }
        }
    }
    Ok(hosts)
}

/// A name with a wildcard stands for all of its directory.
fn included(ssh_dir: &Path, pattern: &str) -> Vec<PathBuf> {
    let in_home = pattern.strip_prefix("~/").and_then(|rest| Some(paths::home().ok()?.join(rest)));
    let path = in_home.unwrap_or_else(|| ssh_dir.join(pattern));
    match pattern.contains(['*', '?', '[']) {
        true => fs::read_dir(path.with_file_name("")).into_iter().flatten().flatten().map(|it| it.path()).collect(),
        false => vec![path],
    }
}

/// At the top, since below a Host line it would apply to that host alone.
fn include(users_file: &Path, ours: &Path) -> Result {
    let line = format!("Include {}", config_path(ours).replace("%%", "%"));
    let old = files::if_present(fs::read(users_file))?.unwrap_or_default();
    if text::decode(&old).lines().any(|known| known.trim() == line) {
        return Ok(());
    }
    files::create_private_dir(&users_file.with_file_name(""))?;
    // In place, to keep a link to a dotfiles repository, and without truncating, since it only grows.
    let file = fs::File::options().write(true).create(true).truncate(false).mode(0o600).open(users_file);
    file.and_then(|mut file| file.write_all(&[line.as_bytes(), b"\n\n", &old].concat())).map_err(|error| {
        Exit::Failed
            .because(format!("cannot write {}: {error}; add this as its first line: {line}", users_file.display()))
    })
}
