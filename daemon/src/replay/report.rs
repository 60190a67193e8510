//! Sums up the results of a replay: utilisation, refusals and evictions. The field names are the keys of the JSON
//! output.

use std::collections::BTreeMap;

use gpucloud_hostd::HostRow;
use gpucloud_scheduler::RefusalReason;
use gpucloud_scheduler::replay::{ReplayRequest, RequestOutcome};
use serde::Serialize;

/// What became of one request.
#[derive(Serialize)]
struct Outcome {
    name: String,
    host: Option<String>,
    preempted_at_s: Option<u64>,
}

/// The totals for one kind of request: on-demand or spot.
#[derive(Default, Serialize)]
struct Admission {
    requests: usize,
    refused: usize,
    gpus_asked: u64,
    gpus_admitted: u64,
}

/// What happens at one point in time, in numbers of GPUs.
#[derive(Default)]
pub struct Change {
    pub on_demand: i64,
    pub spot: i64,
    pub refused: i64,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub total_gpus: u64,
    /// The GPUs in use after the last request.
    allocated_gpus: u64,
    /// The mean from the first request to the last. If no time passes, the value after the last request.
    utilization_percent: f64,
    on_demand: Admission,
    spot: Admission,
    /// The number of refused requests, by what the host that came closest lacked.
    refusals: BTreeMap<&'static str, usize>,
    evictions: usize,
    lost_gpu_hours: f64,
    /// The work of the spot requests that have a `run_s` and were not evicted.
    finished_spot_gpu_hours: f64,
    requests: Vec<Outcome>,
    /// Whether time passes. If it does not, a request's number stands for its time in `changes`.
    #[serde(skip)]
    pub is_timed: bool,
    /// The changes in the GPUs in use, and the refusals, by time.
    #[serde(skip)]
    pub changes: BTreeMap<u64, Change>,
}

fn shortage(obstacle: Option<RefusalReason>) -> &'static str {
    match obstacle {
        Some(RefusalReason::NoSuchModel) | None => "model",
        Some(RefusalReason::Vcpus { .. }) => "vcpus",
        Some(RefusalReason::Memory { .. }) => "memory",
        Some(RefusalReason::SpotMinRuntime) => "guarantee",
        Some(_) => "gpus",
    }
}

impl Report {
    pub fn new(hosts: &[HostRow], names: Vec<String>, jobs: &[ReplayRequest], outcomes: Vec<RequestOutcome>) -> Self {
        let first_s = jobs.first().map_or(0, |job| job.request.now_s);
        let last_s = jobs.last().map_or(0, |job| job.request.now_s);
        let total_gpus = hosts.iter().map(|host| u64::from(host.gpus)).sum();
        let mut report = Self { total_gpus, is_timed: last_s > first_s, ..Self::default() };
        let mut used_gpu_s = 0;
        for (number, ((name, job), outcome)) in names.into_iter().zip(jobs).zip(outcomes).enumerate() {
            let time = if report.is_timed { job.request.now_s } else { number as u64 };
            let admission = report.admission_of(job);
            admission.requests += 1;
            admission.gpus_asked += u64::from(job.request.gpus);
            match outcome {
                RequestOutcome::Placed { host, preempted_at_s } => {
                    used_gpu_s += report.add_placed(job, time, preempted_at_s, last_s);
                    report.requests.push(Outcome { name, host: Some(host), preempted_at_s });
                }
                RequestOutcome::Refused(obstacle) => {
                    report.add_refused(job, time, obstacle);
                    report.requests.push(Outcome { name, host: None, preempted_at_s: None });
                }
            }
        }
        let mean_gpus =
            if report.is_timed { used_gpu_s as f64 / (last_s - first_s) as f64 } else { report.allocated_gpus as f64 };
        report.utilization_percent = 100.0 * mean_gpus / total_gpus.max(1) as f64;
        report
    }

    fn admission_of(&mut self, job: &ReplayRequest) -> &mut Admission {
        if job.request.spot { &mut self.spot } else { &mut self.on_demand }
    }

    fn add_refused(&mut self, job: &ReplayRequest, time: u64, obstacle: Option<RefusalReason>) {
        self.admission_of(job).refused += 1;
        *self.refusals.entry(shortage(obstacle)).or_default() += 1;
        self.changes.entry(time).or_default().refused += i64::from(job.request.gpus);
    }

    /// Counts a request that got a host. Returns the GPU-seconds that it used before the replay ended at `last_s`.
    fn add_placed(&mut self, job: &ReplayRequest, time: u64, preempted_at_s: Option<u64>, last_s: u64) -> u64 {
        let gpus = u64::from(job.request.gpus);
        let start_s = job.request.now_s;
        let end_s = preempted_at_s.or(job.run_s.map(|seconds| start_s + seconds));
        self.admission_of(job).gpus_admitted += gpus;

        let gpu_hours = end_s.map_or(0.0, |end_s| (gpus * (end_s - start_s)) as f64 / 3600.0);
        if preempted_at_s.is_some() {
            self.evictions += 1;
            self.lost_gpu_hours += gpu_hours;
        } else if job.request.spot {
            self.finished_spot_gpu_hours += gpu_hours;
        }

        self.add_change(job, time, gpus as i64);
        match end_s {
            Some(end_s) if end_s <= last_s => {
                self.add_change(job, if self.is_timed { end_s } else { time }, -(gpus as i64));
            }
            _ => self.allocated_gpus += gpus,
        }
        gpus * (end_s.unwrap_or(last_s).min(last_s) - start_s)
    }

    fn add_change(&mut self, job: &ReplayRequest, time: u64, gpus: i64) {
        let change = self.changes.entry(time).or_default();
        if job.request.spot {
            change.spot += gpus;
        } else {
            change.on_demand += gpus;
        }
    }

    /// Returns the report as text for people.
    pub fn lines(&self) -> Vec<String> {
        let describe = |Admission { requests, refused, gpus_asked, gpus_admitted }: &Admission| {
            format!("{gpus_admitted} of {gpus_asked} GPUs admitted; {refused} of {requests} requests refused")
        };
        let when = if self.is_timed { "on average" } else { "at the end" };
        let has_spot = self.spot.requests > 0;
        let mut rows = vec![
            ("Utilisation", format!("{:.1}% of {} GPUs, {when}", self.utilization_percent, self.total_gpus)),
            ("On-demand", describe(&self.on_demand)),
        ];
        if has_spot {
            rows.push(("Spot", describe(&self.spot)));
        }
        if !self.refusals.is_empty() {
            let refusals: Vec<_> =
                self.refusals.iter().map(|(shortage, count)| format!("{shortage} {count}")).collect();
            rows.push(("Refused for", refusals.join(", ")));
        }
        if has_spot {
            rows.push(("Lost work", format!("{:.1} GPU-hours, in {} evictions", self.lost_gpu_hours, self.evictions)));
            rows.push(("Spot work done", format!("{:.1} GPU-hours", self.finished_spot_gpu_hours)));
        }
        rows.into_iter().map(|(label, value)| format!("{:<16}{value}", format!("{label}:"))).collect()
    }
}
