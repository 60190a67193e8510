//! Builds an image from a recipe, by running `build.sh` with the rights that it needs.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use gpucloud_api::v1::Manifest;
use gpucloud_common::text;
use rustix::process::{getegid, geteuid};

use crate::{Recipe, require_program};

pub(crate) const SCRIPT: &str = include_str!("build.sh");
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Whether sudo may ask for a password.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Prompting {
    Allowed,
    Never,
}

/// Builds an image, and leaves its `root`, `kernel` and `initramfs` in the directory `work`.
///
/// The build's output goes to `log`, which is the open file at `log_path`.
pub(crate) fn build(
    recipe: &Recipe,
    work: &Path,
    log: File,
    log_path: &Path,
    prompting: Prompting,
    progress: &dyn Fn(&str),
) -> Result<Manifest> {
    require_program("mmdebstrap", "mmdebstrap")?;
    require_program("mke2fs", "e2fsprogs")?;
    ensure!(
        Path::new(KEYRING).exists(),
        "{KEYRING} is missing; install it: sudo apt-get install debian-archive-keyring"
    );
    let (as_root, owner) = find_root_command(prompting)?;

    let layers = work.join("layers");
    gpucloud_common::files::if_present(fs::remove_dir_all(&layers))?;
    for (script, tree) in recipe.write_layers(&layers)? {
        progress("fetching programs");
        let mut fetch = Command::new("env");
        fetch.args(recipe.variables()).args(["bash", "-c", script]).current_dir(tree).stdin(Stdio::null());
        let status = fetch.stdout(log.try_clone()?).stderr(log.try_clone()?).status().context("cannot run bash")?;
        ensure!(status.success(), "{} (the whole log is in {})", summarize_errors(log_path)?, log_path.display());
    }
    fs::write(work.join("build.sh"), SCRIPT)?;
    let mut child = Command::new(as_root[0])
        .args(&as_root[1..])
        .args(["--mount", "--pid", "--fork", "--mount-proc", "env"])
        .args(recipe.variables())
        .arg("bash")
        .args([work.join("build.sh").as_path(), work])
        .args([&recipe.suite, &recipe.components.join(","), &recipe.all_packages().join(","), &owner])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()
        .with_context(|| format!("cannot run {}", as_root[0]))?;
    // The script ends when its stdin closes, so a build cannot outlive this process, however the process dies.
    let _open_stdin = child.stdin.take();
    for step in BufReader::new(child.stdout.take().context("stdout is piped")?).lines() {
        progress(&step?);
    }
    if !child.wait()?.success() {
        bail!(
            "{} (the whole log is in {}; a build needs Debian's mirrors)",
            summarize_errors(log_path)?,
            log_path.display()
        );
    }
    let read_fact = |name| fs::read_to_string(work.join("facts").join(name)).unwrap_or_default().trim().to_owned();
    Ok(Manifest {
        driver_version: read_fact("driver_version"),
        cuda_version: read_fact("cuda_version"),
        packages: read_fact("packages").lines().map(String::from).collect(),
        ..recipe.manifest.clone()
    })
}

/// Returns the first of apt's error lines in the log, or else the log's last line.
fn summarize_errors(log: &Path) -> Result<String> {
    let output = text::printable(&text::decode(&fs::read(log)?));
    let mut errors: Vec<_> = output.lines().filter(|line| line.starts_with("E: ")).take(4).collect();
    if errors.is_empty() {
        errors.extend(output.lines().last());
    }
    Ok(errors.join("; "))
}

/// Returns the start of an `unshare` command that runs as root, and this process's `USER:GROUP` as that root sees them.
fn find_root_command(prompting: Prompting) -> Result<(&'static [&'static str], String)> {
    const USER_NAMESPACE: &[&str] = &["unshare", "--user", "--map-auto", "--map-root-user"];
    let works = |command: &[&str], rest: &[&str]| {
        let status = Command::new(command[0]).args(&command[1..]).args(rest).stderr(Stdio::null()).status();
        status.is_ok_and(|status| status.success())
    };
    if geteuid().is_root() {
        Ok((&["unshare"], "0:0".to_owned()))
    } else if works(USER_NAMESPACE, &["--mount", "--pid", "--fork", "--mount-proc", "true"]) {
        Ok((USER_NAMESPACE, "0:0".to_owned()))
    } else if works(&["sudo", "-n"], &["true"]) || (prompting == Prompting::Allowed && works(&["sudo"], &["true"])) {
        Ok((&["sudo", "-n", "unshare"], format!("{}:{}", geteuid().as_raw(), getegid().as_raw())))
    } else {
        bail!(
            "a build needs user namespaces or sudo, and neither works here. Install uidmap and give this user a \
             range in /etc/subuid and /etc/subgid, or run `gpucloudd image build` in a terminal, where sudo can ask \
             for a password"
        )
    }
}
