//! Answers the paths of GCE's metadata server, including its long poll.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use super::Metadata;
use super::http::{Request, Response};
use crate::{BootConfig, Notice};

/// A long poll checks this often whether its client is still there.
const ABANDON_CHECK: Duration = Duration::from_secs(5);

pub fn answer(metadata: &Metadata, request: &Request, path: &str) -> Response {
    if request.header("Metadata-Flavor") != Some("Google") || request.header("X-Forwarded-For").is_some() {
        return Response::status(403);
    }
    if request.method != "GET" {
        return Response::status(405);
    }
    let read = |notice| value(&metadata.boot, notice, path);
    let Some(first) = read(metadata.notice()) else { return Response::status(404) };

    let wants_change = request.parameter("wait_for_change").is_some_and(|wait| wait.eq_ignore_ascii_case("true"));
    let is_up_to_date = match request.parameter("last_etag") {
        Some(last) => last == etag(&first),
        // A poller that reconnects just after the notice would otherwise miss it.
        None => !(path == "instance/preempted" && first == "TRUE"),
    };
    if wants_change && is_up_to_date {
        let limit = request.parameter("timeout_sec").and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
        let started = Instant::now();
        let time_left = || limit.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
        let unchanged = |notice| read(notice).as_ref() == Some(&first);
        while unchanged(metadata.notice()) && !time_left().is_zero() && !(request.is_abandoned)() {
            metadata.wait_while(time_left().min(ABANDON_CHECK), unchanged);
        }
    }
    let current = read(metadata.notice()).unwrap_or(first);
    Response::text(&current).header("ETag", etag(&current))
}

fn value(boot: &BootConfig, notice: Option<Notice>, path: &str) -> Option<String> {
    let flag = |set| if set { "TRUE" } else { "FALSE" };
    let text = match path {
        "instance/preempted" => flag(notice.is_some()),
        "instance/scheduling/preemptible" => flag(boot.spot),
        "instance/maintenance-event" => "NONE",
        "instance/id" => &boot.vm_id,
        "instance/name" | "instance/hostname" => &boot.name,
        _ => return None,
    };
    Some(text.to_owned())
}

fn etag(value: &str) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
