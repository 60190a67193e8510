//! Calls the cluster's API server through curl, which every image has. The agent then needs no TLS of its own.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use crate::tools::{run_tool, tool_output};
use crate::warn_if_failed;

pub const CA: &str = "/etc/kubernetes/pki/ca.crt";
const WATCH_S: u32 = 600;
const RETRY_WATCH_S: u32 = 5;
const PAUSE: Duration = Duration::from_secs(2);

pub struct Api<'a> {
    pub server: &'a str,
    /// The path of a file that holds a client certificate and its key.
    pub credential: &'a str,
}

impl Api<'_> {
    fn curl_arguments<'a>(&'a self, url: &'a str) -> Vec<&'a str> {
        let timeouts = ["--connect-timeout", "10", "--keepalive-time", "5"];
        [&["--fail", "--silent", "--show-error", "--cacert", CA, "--cert", self.credential, url][..], &timeouts]
            .concat()
    }

    pub fn host(&self) -> &str {
        self.server.split(':').next().unwrap_or_default()
    }

    pub fn get(&self, path: &str) -> io::Result<Value> {
        let url = format!("https://{}{path}", self.server);
        Ok(serde_json::from_str(&tool_output("curl", &self.curl_arguments(&url))?)?)
    }

    pub fn send(&self, method: &str, path: &str, content_type: &str, body: &Value) -> io::Result<()> {
        let url = format!("https://{}{path}", self.server);
        let header = format!("Content-Type: application/{content_type}");
        let body = body.to_string();
        run_tool(
            "curl",
            &[self.curl_arguments(&url), vec!["-X", method, "-H", &header, "--data-binary", &body]].concat(),
        )
    }

    /// Calls `on_event` with each object and then with each change. The second argument is true for a deletion.
    ///
    /// All objects are passed again after a failure, and every [`WATCH_S`] seconds. `path_and_query` ends in `?` or
    /// `&`.
    pub fn watch(&self, path_and_query: &str, mut on_event: impl FnMut(&Value, bool) -> io::Result<()>) -> ! {
        let mut has_failed = false;
        loop {
            let outcome = self.watch_once(path_and_query, has_failed, &mut on_event);
            has_failed = outcome.is_err();
            warn_if_failed(&format!("follow {path_and_query}"), outcome);
            thread::sleep(PAUSE);
        }
    }

    /// Runs one watch request, and returns its first failure.
    ///
    /// A retry goes on past failures, so that one bad object does not starve the objects behind it.
    fn watch_once(
        &self,
        path_and_query: &str,
        is_retry: bool,
        mut on_event: impl FnMut(&Value, bool) -> io::Result<()>,
    ) -> io::Result<()> {
        let seconds = if is_retry { RETRY_WATCH_S } else { WATCH_S };
        let url = format!("https://{}{path_and_query}watch=1&timeoutSeconds={seconds}", self.server);
        let mut curl =
            Command::new("curl").args(self.curl_arguments(&url)).arg("--no-buffer").stdout(Stdio::piped()).spawn()?;
        let mut outcomes = BufReader::new(curl.stdout.take().expect("stdout is piped")).lines().map(|line| {
            let event: Value = serde_json::from_str(&line?)?;
            on_event(&event["object"], event["type"] == "DELETED")
        });
        let first_failure = outcomes.find(Result::is_err);
        if is_retry {
            outcomes.for_each(drop);
        }
        curl.kill()?;
        curl.wait()?;
        first_failure.unwrap_or(Ok(()))
    }
}

/// Returns a JSON string's content, or "" for any other value.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
