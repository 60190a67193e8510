//! `/metrics`. Every controller tells of itself, and the leader also of the fleet.
//!
//! A label names a method, a state, a model, a tenant, a host or a GPU. None names a VM, a user or a request.

mod fleet;

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use gpucloud_api::methods::Method;
use gpucloud_common::node::RELEASE;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tonic::body::Body;
use tonic::{Code, Status};

use super::gateway;
use super::routing::Router;
use crate::leader::Seat;
use crate::leader::caller::check_may_scrape;

const FORMAT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Those that users have sent to this controller.
pub struct Calls {
    count: Family<[(&'static str, &'static str); 2], Counter>,
    seconds: Family<[(&'static str, &'static str); 1], Histogram>,
}

impl Default for Calls {
    fn default() -> Self {
        Self {
            count: Family::default(),
            seconds: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))),
        }
    }
}

impl Calls {
    pub fn note(&self, method: &Method, code: Code, took: Duration) {
        self.count.get_or_create(&[("method", method.name()), ("code", gateway::code_name(code))]).inc();
        self.seconds.get_or_create(&[("method", method.name())]).observe(took.as_secs_f64());
    }
}

type Gauges = Family<Vec<(&'static str, String)>, Gauge<f64, AtomicU64>>;

/// Gauges that are worked out anew for each scrape.
struct Sheet {
    registry: Registry,
    gauges: HashMap<&'static str, Gauges>,
}

impl Sheet {
    /// Adds to what those labels have so far.
    fn add(&mut self, (name, help): (&'static str, &str), labels: &[(&'static str, &str)], value: impl Into<f64>) {
        let gauges = self.gauges.entry(name).or_insert_with(|| {
            let gauges = Gauges::default();
            self.registry.register(name, help, gauges.clone());
            gauges
        });
        // The encoder escapes nothing, and a provider's host names its own GPUs.
        let plain = |text: &str| text.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.:/+".contains(c), "_");
        gauges.get_or_create(&labels.iter().map(|(key, text)| (*key, plain(text))).collect()).inc_by(value.into());
    }
}

fn resident_bytes() -> Option<f64> {
    let pages: f64 = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as f64)
}

fn render(router: &Router) -> Result<String, Status> {
    let (mut registry, replica, seat) =
        (Registry::with_prefix("gpucloud"), &router.core.replica, router.seat.borrow().clone());
    registry.register("requests", "Users' calls that came to this controller", router.calls.count.clone());
    registry.register("request_duration_seconds", "Until the answer began", router.calls.seconds.clone());
    let mut sheet = Sheet { registry, gauges: HashMap::new() };
    sheet.add(("controller_release", "Always 1"), &[("version", RELEASE)], 1);
    sheet.add(("controller_is_leader", "1 on the leader"), &[], matches!(seat, Seat::Leading(_)));
    sheet.add(("controller_has_quorum", "1 while it knows a leader"), &[], !matches!(seat, Seat::Adrift));
    sheet.add(("controller_disk_failed", "1 once it cannot write"), &[], replica.disk_failure().is_some());
    sheet.add(("controller_log_position", "Its last entry"), &[], replica.log_position() as f64);
    sheet.add(("controller_resident_bytes", "Of its process"), &[], resident_bytes().unwrap_or(f64::NAN));
    if let Seat::Leading(leader) = seat {
        fleet::describe(&leader, &mut sheet);
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &sheet.registry)
        .map_err(|error| Status::internal(error.to_string()))?;
    Ok(text)
}

/// By this controller's own copy of the tokens, so that it answers without a quorum too.
pub fn serve(router: &Router, headers: &HeaderMap) -> http::Response<Body> {
    let allowed = router.core.read(|state| check_may_scrape(state, headers, router.core.ambient.now_ms()));
    allowed.and_then(|()| render(router)).map_or_else(gateway::refusal, |text| {
        let mut response = http::Response::new(Body::new(text));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(FORMAT));
        response
    })
}
