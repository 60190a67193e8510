//! Runs programs for a test, and waits for conditions.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

/// This timeout is generous, since it only bounds a test that has already failed.
const TIMEOUT: Duration = Duration::from_secs(600);

/// A finished command.
#[derive(Debug)]
#[must_use]
pub struct Run {
    command: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end, and captures its output.
pub fn run(command: &mut Command) -> Run {
    let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
    let description = format!("{words:?}");
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {description}: {error}; use `make test`"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Run { command: description, code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

impl Run {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// Asserts success, and returns stdout without its last newline.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.succeeded(), "{} exited with {:?}\n{}{}", self.command, self.code, self.stdout, self.stderr);
        self.stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let stdout = self.ok();
        serde_json::from_str(&stdout).unwrap_or_else(|error| panic!("not JSON ({error}): {stdout}"))
    }

    /// Asserts the exit code, that stderr names `cause`, and that stdout stayed clean.
    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) {
        let as_expected = self.code == Some(code) && self.stderr.contains(cause) && self.stdout.is_empty();
        assert!(as_expected, "expected exit {code} and {cause:?} from {self:#?}");
    }
}

/// A running program, which is killed when this value is dropped.
pub struct Background(pub Child);

impl Background {
    /// Starts the command, and also returns the lines of its stdout.
    pub fn spawn_with_stdout(command: &mut Command) -> (Self, impl Iterator<Item = String> + use<>) {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        (Self(child), lines)
    }

    pub fn has_exited(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// Polls until `condition` holds. After the timeout, the test fails with a message that contains `what`.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let give_up = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < give_up, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}
