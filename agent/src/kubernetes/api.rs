//! The API server, through curl, which every image has. The agent then needs no TLS of its own.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use crate::tools::{ask_tool, run_tool};
use crate::warn_if_failed;

pub const CA: &str = "/etc/kubernetes/pki/ca.crt";
const WATCH_S: u32 = 600;
const RETRY_WATCH_S: u32 = 5;
const PAUSE: Duration = Duration::from_secs(2);

pub struct Api<'a> {
    pub server: &'a str,
    /// A file with a certificate and its key.
    pub credential: &'a str,
}

impl Api<'_> {
    fn arguments<'a>(&'a self, url: &'a str) -> Vec<&'a str> {
        let patience = ["--connect-timeout", "10", "--keepalive-time", "5"];
        [&["--fail", "--silent", "--show-error", "--cacert", CA, "--cert", self.credential, url][..], &patience]
            .concat()
    }

    pub fn host(&self) -> &str {
        self.server.split(':').next().unwrap_or_default()
    }

    pub fn get(&self, path: &str) -> io::Result<Value> {
        let url = format!("https://{}{path}", self.server);
        Ok(serde_json::from_str(&ask_tool("curl", &self.arguments(&url))?)?)
    }

    pub fn send(&self, method: &str, path: &str, kind: &str, body: &Value) -> io::Result<()> {
        let (url, header) = (format!("https://{}{path}", self.server), format!("Content-Type: application/{kind}"));
        let body = body.to_string();
        run_tool("curl", &[self.arguments(&url), vec!["-X", method, "-H", &header, "--data-binary", &body]].concat())
    }

    /// Shows `follow` each object, each change, and whether that is a deletion. After a failure, and now and then, it
    /// shows all of them again.
    pub fn watch(&self, path_and_query: &str, mut follow: impl FnMut(&Value, bool) -> io::Result<()>) -> ! {
        // After a failure it goes past further ones, so that one bad object does not starve those behind it.
        let mut once = |is_retry: bool| {
            let seconds = if is_retry { RETRY_WATCH_S } else { WATCH_S };
            let url = format!("https://{}{path_and_query}watch=1&timeoutSeconds={seconds}", self.server);
            let mut curl =
                Command::new("curl").args(self.arguments(&url)).arg("--no-buffer").stdout(Stdio::piped()).spawn()?;
            let mut outcomes = BufReader::new(curl.stdout.take().expect("stdout is piped")).lines().map(|line| {
                let event: Value = serde_json::from_str(&line?)?;
                follow(&event["object"], event["type"] == "DELETED")
            });
            let first_failure = outcomes.find(Result::is_err);
            if is_retry {
                outcomes.for_each(drop);
            }
            curl.kill().and_then(|()| curl.wait()).and(first_failure.unwrap_or(Ok(())))
        };
        let mut has_failed = false;
        loop {
            let outcome = once(has_failed);
            has_failed = outcome.is_err();
            warn_if_failed(&format!("follow {path_and_query}"), outcome);
            thread::sleep(PAUSE);
        }
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
