//! `gcloudctl ssh-config`, which writes an ssh config for the user's VMs and includes it from ~/.ssh/config.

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

use super::user_config::UserConfig;
use super::{common_options, program_path, quote_command, quote_path};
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

/// Returns the VM's name from the host name that ssh was given.
pub fn vm_name(host: &str) -> &str {
    host.strip_suffix(SUFFIX).unwrap_or(host)
}

fn generated_file() -> Result<PathBuf> {
    Ok(paths::client_dir()?.join("ssh_config"))
}

fn user_config_file() -> Result<PathBuf> {
    Ok(paths::home()?.join(".ssh/config"))
}

fn user_config() -> Result<UserConfig> {
    Ok(UserConfig { file: user_config_file()?, generated_file: generated_file()? })
}

/// Returns the generated config and, unless `only_print` is set, installs it.
pub(super) async fn write_config(session: &Session, only_print: bool) -> Result<String> {
    let content = render(session).await?;
    // ssh, or an editor that runs ssh, will not have this shell's variables, so the token is saved in a file.
    if session.config_file.is_none() {
        Config::single("ssh", session.context.clone()).save(&config_for_ssh(session)?)?;
    }
    if !only_print {
        files::write_private(&generated_file()?, &content)?;
        if !user_config()?.includes_generated_file() {
            add_include_line(&user_config_file()?, &generated_file()?)?;
        }
        eprintln!(
            "Included in {}. `ssh NAME` and `ssh NAME{SUFFIX}` now reach your VMs.",
            user_config_file()?.display()
        );
    }
    Ok(content)
}

pub async fn run(args: Args, session: &Session) -> Result {
    let content = write_config(session, args.print).await?;
    session.output.print_json_or(&serde_json::json!({"config": content}), || output::write(content.as_bytes()))
}

/// Updates the VM names in the generated config, if `ssh-config` was last run for this cloud.
pub async fn refresh(session: &Session) {
    let attempt = async {
        if let Ok(old) = fs::read_to_string(generated_file()?)
            && command_prefix(session).is_ok_and(|prefix| old.contains(&prefix))
        {
            files::write_private(&generated_file()?, render(session).await?)?;
        }
        Result::Ok(())
    };
    if let Err(error) = attempt.await {
        eprintln!("warning: the ssh config was not updated: {}", error.message());
    }
}

/// Returns the gcloudctl config that ssh's commands use: the session's own file, or else a file for the session's
/// token.
fn config_for_ssh(session: &Session) -> Result<PathBuf> {
    if let Some(file) = &session.config_file {
        return Ok(file.clone());
    }
    let name = format!("ssh-{}.toml", hex::encode(&sha256(session.context.token.as_bytes())[..4]));
    Ok(paths::client_dir()?.join(name))
}

/// Returns `gcloudctl ... vm`, with the flags that reach this session's cloud.
fn command_prefix(session: &Session) -> Result<String> {
    let program = program_path()?;
    let config = config_for_ssh(session)?.to_string_lossy().into_owned();
    let mut words = vec![program.as_str(), "--config", &config];
    if let Some(endpoint) = &session.context.endpoint {
        words.extend(["--endpoint", endpoint]);
    }
    if let Some(tenant) = &session.context.tenant {
        words.extend(["--tenant", tenant]);
    }
    words.push("vm");
    Ok(quote_command(words))
}

async fn render(session: &Session) -> Result<String> {
    let gcloudctl = command_prefix(session)?;

    let connection_options = [
        ("User", SSH_USER.to_owned()),
        ("ProxyCommand", format!("{gcloudctl} proxy %n")),
        ("KnownHostsCommand", format!("{gcloudctl} host-key %n")),
        ("UserKnownHostsFile", "/dev/null".to_owned()),
    ];
    let vms = vm::list_all(session).await?;
    let user = call!(session.client, CloudServiceClient.get_status, GetStatusRequest {}).await?.user;
    // A teammate could name a VM after one of this user's machines, so only VMs that the user named get a bare name.
    let own_vms = vms.iter().filter(|vm| vm.owner == user && !vm.was_given && !vm.simulated);
    // A VM must not take over a name that already means another machine.
    let names = user_config()?.unused_names(own_vms.map(|vm| vm.name.as_str()));
    // Editors list the names that they find on Host lines.
    let names = names.iter().map(|name| format!("{name} "));
    let options: String = connection_options
        .into_iter()
        .chain(common_options()?)
        .map(|(key, value)| format!("  {key} {value}\n"))
        .collect();
    Ok(format!("# Written by `gcloudctl ssh-config`.\nHost {}*{SUFFIX}\n{options}", names.collect::<String>()))
}

/// Puts the Include line at the top of the user's config, because below a Host line it would apply to that host alone.
fn add_include_line(user_config_file: &Path, generated_file: &Path) -> Result {
    let line = format!("Include {}", quote_path(generated_file).replace("%%", "%"));
    let old = files::if_present(fs::read(user_config_file))?.unwrap_or_default();
    if text::decode(&old).lines().any(|known| known.trim() == line) {
        return Ok(());
    }
    files::create_private_dir(&user_config_file.with_file_name(""))?;
    // The file is written in place, to keep any link to a dotfiles repository. It only grows, so it is not truncated.
    let file = fs::File::options().write(true).create(true).truncate(false).mode(0o600).open(user_config_file);
    file.and_then(|mut file| file.write_all(&[line.as_bytes(), b"\n\n", &old].concat())).map_err(|error| {
        Exit::Failed.because(format!(
            "cannot write {}: {error}; add this as its first line: {line}",
            user_config_file.display()
        ))
    })
}
