//! Gives the VM's secrets to the login user's shells. The values stay in /run, and never reach the root disk.

use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::Path;
use std::{fs, io};

use gpucloud_agent::RUN_DIR;
use gpucloud_agent::variables::{self, Variables};

use crate::keys::login_user;

const SHELL_FILE: &str = "/run/gpucloud/env";
const SOURCE_LINE: &str = "if [ -r /run/gpucloud/env ]; then . /run/gpucloud/env; fi\n";
const FOR_LOGIN_SHELLS: &str = "/etc/profile.d/gpucloud-env.sh";
/// Debian's bash reads this file for a command that comes over SSH, which is not run by a login shell.
const FOR_SSH_COMMANDS: &str = "/etc/bash.bashrc";

pub fn read() -> Variables {
    let json = fs::read(Path::new(RUN_DIR).join(variables::FILE)).unwrap_or_default();
    serde_json::from_slice(&json).unwrap_or_default()
}

/// Returns shell commands that export the variables. A variable whose name no shell accepts is left out.
pub fn to_shell_exports(variables: &[String]) -> String {
    let is_name = |name: &str| {
        !name.starts_with(|first: char| first.is_ascii_digit())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
    };
    let pairs = variables.iter().filter_map(|variable| variable.split_once('=')).filter(|(name, _)| is_name(name));
    pairs.map(|(name, value)| format!("export {name}='{}'\n", value.replace('\'', r"'\''"))).collect()
}

/// Writes a file that belongs to the login user, and that nobody else can read.
pub fn write_for_user(path: &str, mode: u32, content: &str) -> io::Result<()> {
    let (user, group) = login_user().ok_or_else(|| io::Error::other("the login user does not exist"))?;
    let mut file = fs::File::options().write(true).create(true).truncate(true).mode(mode).open(path)?;
    file.write_all(content.as_bytes())?;
    chown(path, Some(user), Some(group))
}

pub fn install() -> io::Result<()> {
    let Variables { all, .. } = read();
    if all.is_empty() {
        return Ok(());
    }
    write_for_user(SHELL_FILE, 0o600, &to_shell_exports(&all))?;
    fs::write(FOR_LOGIN_SHELLS, SOURCE_LINE)?;
    // The line goes first, because the file returns early in a shell that is not interactive.
    match fs::read_to_string(FOR_SSH_COMMANDS) {
        Ok(old) if !old.contains(SOURCE_LINE) => {
            crate::tools::replace_file(FOR_SSH_COMMANDS, [SOURCE_LINE, &old].concat())
        }
        _ => Ok(()),
    }
}
