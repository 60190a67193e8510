//! `vm code` and `vm jupyter`.

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use clap::Args;
use gpucloud_common::guest::SSH_USER;
use serde_json::json;

use super::{cannot_run, client, config, forward, local_address, reachable, register_own_key};
use crate::error::{Exit, Result};
use crate::session::Session;

/// All take VS Code's flags.
const EDITORS: [&str; 4] = ["code", "code-insiders", "codium", "cursor"];
const JUPYTER_PORT: u16 = 8888;

#[derive(Args)]
pub struct Code {
    /// A name or an id
    vm: String,
    /// The folder to open [default: the home directory]
    folder: Option<String>,
}

#[derive(Args)]
pub struct Jupyter {
    /// A name or an id
    vm: String,
    /// On this machine [default: 8888, or else any free one]
    #[arg(long)]
    port: Option<u16>,
}

impl Code {
    pub async fn run(self, session: &Session) -> Result {
        let vm = reachable(session, &self.vm).await?;
        register_own_key(session).await?;
        config::set_up(session, false).await?;
        let folder = match self.folder.unwrap_or_default() {
            path if path.starts_with('/') => path,
            path => format!("/home/{SSH_USER}/{}", path.trim_start_matches("~/")),
        };
        let host = format!("{}{}", vm.name, config::SUFFIX);
        for editor in EDITORS {
            let mut command = Command::new(editor);
            match command.args(["--remote", &format!("ssh-remote+{host}"), &folder]).stdout(std::io::stderr()).status()
            {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(cannot_run(&command, &error)),
                Ok(status) if !status.success() => {
                    return Err(Exit::Failed.because(format!("{editor} ended with {status}")));
                }
                Ok(_) => return session.output.json_or(&json!({"host": host, "folder": folder}), || Ok(())),
            }
        }
        Err(Exit::Failed.because(format!(
            "VS Code's `code` command is not on the PATH; install it, or connect to {host} with Remote-SSH in the editor"
        )))
    }
}

impl Jupyter {
    pub async fn run(self, session: &Session) -> Result {
        let vm = reachable(session, &self.vm).await?;
        let mut ssh = client("ssh", session, &vm)?;
        // The user's own shell may be of another kind.
        let script = format!("sh -c '{}'", include_str!("jupyter.sh").replace('\'', "'\\''"));
        eprintln!("Starting Jupyter in {}.", vm.name);
        let started = ssh.args(["--", &vm.name, &script]).stdin(Stdio::null()).output();
        let started = started.map_err(|error| cannot_run(&ssh, &error))?;
        let answer = String::from_utf8_lossy(&started.stdout);
        let is_plain = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte));
        let found = answer.lines().last().and_then(|line| line.split_once(' '));
        let Some((socket, token)) =
            found.filter(|(socket, token)| started.status.success() && is_plain(socket) && is_plain(token))
        else {
            let said = String::from_utf8_lossy(&started.stderr);
            return Err(Exit::Failed.because(format!("cannot start Jupyter in {}: {}", vm.name, said.trim())));
        };
        let local = self.port.map_or_else(|| local_address(JUPYTER_PORT).or_else(|_| local_address(0)), local_address);
        let local = local.map_err(|error| Exit::Failed.because(format!("cannot use that --port: {error}")))?;
        let url = format!("http://{local}/?token={token}");
        eprintln!("Ctrl-C closes the tunnel, and leaves Jupyter and its kernels running.");
        let announcement = if session.output.is_json() { json!({"url": url}).to_string() } else { url };
        forward(session, &vm, &format!("{local}:{socket}"), &announcement)
    }
}
