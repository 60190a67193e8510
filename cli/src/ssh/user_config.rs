//! Asks ssh what the user's own config means. `ssh -G` evaluates a config for a host name without connecting.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::config::SUFFIX;

/// No config has a block for this name, other than the blocks for every name.
const UNKNOWN_NAME: &str = "0-unknown-0";
/// ssh logs `FILE line NUMBER: Applying options for PATTERN` for each Host block that it uses.
const HOST_BLOCK_LOG: &str = ": Applying options for ";

/// What a config says about one host name.
struct Evaluation {
    options: String,
    log: String,
}

pub struct UserConfig {
    pub file: PathBuf,
    /// The file that gcloudctl writes, which `file` may include.
    pub generated_file: PathBuf,
}

fn evaluate(file: &Path, name: &str) -> Option<Evaluation> {
    let output = Command::new("ssh").args(["-G", "-vv", "-F"]).arg(file).args(["--", name]).output().ok()?;
    let [options, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    output.status.success().then_some(Evaluation { options, log })
}

impl Evaluation {
    /// Lists the Host blocks that apply, each as its place and its matching pattern.
    fn host_blocks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.log.lines().filter_map(|line| line.split_once(HOST_BLOCK_LOG))
    }

    fn count_match_blocks(&self) -> usize {
        self.log.lines().filter(|line| line.ends_with(": match found")).count()
    }
}

impl UserConfig {
    /// Whether ssh reads the generated file, however the Include line is spelt and wherever it is.
    pub fn includes_generated_file(&self) -> bool {
        let evaluation = evaluate(&self.file, &format!("{UNKNOWN_NAME}{SUFFIX}"));
        evaluation.is_some_and(|evaluation| evaluation.options.contains(" vm host-key "))
    }

    /// Returns those of the names that the config has no meaning for. If ssh cannot tell, there are none.
    pub fn unused_names<'a>(&self, names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
        let names = names.filter(|name| *name != "localhost");
        if !self.file.exists() {
            return names.collect();
        }
        let Some(unknown) = evaluate(&self.file, UNKNOWN_NAME) else { return Vec::new() };
        names.filter(|name| self.is_unused(name, &unknown)).collect()
    }

    fn is_unused(&self, name: &str, unknown: &Evaluation) -> bool {
        let Some(named) = evaluate(&self.file, name) else { return false };
        let mut places: BTreeSet<_> = named.host_blocks().map(|(place, _)| place).collect();
        let generated_place = format!("{} line ", self.generated_file.display());
        places.retain(|place| {
            !place.contains(&generated_place) && unknown.host_blocks().all(|(other, _)| other != *place)
        });
        // A block such as `Host train train.gpucloud` is about the VM.
        if !places.is_empty()
            && let Some(full) = evaluate(&self.file, &format!("{name}{SUFFIX}"))
        {
            places.retain(|place| {
                !full.host_blocks().any(|(other, pattern)| other == *place && pattern.ends_with(SUFFIX))
            });
        }
        places.is_empty() && named.count_match_blocks() == unknown.count_match_blocks()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn ssh_says_which_names_have_a_meaning_and_whether_a_file_is_included() {
        let home = tempfile::tempdir().unwrap();
        let config = UserConfig { file: home.path().join("config"), generated_file: home.path().join("generated") };
        fs::write(&config.generated_file, "Host free train *.gpucloud\n KnownHostsCommand /g vm host-key %n").unwrap();
        let own = "Host tr*\n User ann\nHost=nas\nMatch originalhost lab?\n Port 2\nHost notes notes.gpucloud\nHost *\n Port 3";
        let include = format!("iNCLUDE {}/gen*", home.path().display());
        for (content, is_included) in [
            (own.to_owned(), false),
            (format!("{include}\n{own}"), true),
            (format!("{own}\n{include}"), true),
            (format!("{own}\nHost work\n{include}"), false),
        ] {
            fs::write(&config.file, &content).unwrap();
            let names = ["free", "train", "nas", "lab1", "notes", "localhost"];
            assert_eq!(config.unused_names(names.into_iter()), ["free", "notes"], "{content}");
            assert_eq!(config.includes_generated_file(), is_included, "{content}");
        }
    }
}
