//! What a replay came to.

use std::collections::BTreeMap;

use gpucloud_hostd::HostRow;
use gpucloud_scheduler::Obstacle;
use gpucloud_scheduler::replay::{Fate, Job};
use serde::Serialize;

#[derive(Serialize)]
struct Outcome {
    name: String,
    host: Option<String>,
    preempted_at_s: Option<u64>,
}

#[derive(Default, Serialize)]
struct Admission {
    requests: usize,
    refused: usize,
    gpus_asked: u64,
    gpus_admitted: u64,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub total_gpus: u64,
    /// After the last request.
    allocated_gpus: u64,
    /// From the first request to the last, or after the last if no time passes.
    utilization_percent: f64,
    on_demand: Admission,
    spot: Admission,
    /// By what the host that came closest lacked.
    refusals: BTreeMap<&'static str, usize>,
    evictions: usize,
    lost_gpu_hours: f64,
    /// Of those that have a run_s.
    finished_spot_gpu_hours: f64,
    requests: Vec<Outcome>,
    /// Whether time passes. If not, a request's number stands for its time below.
    #[serde(skip)]
    pub is_timed: bool,
    /// By time: the change in on-demand and in spot GPUs, and those that were refused.
    #[serde(skip)]
    pub steps: BTreeMap<u64, [i64; 3]>,
}

fn lack(obstacle: Option<Obstacle>) -> &'static str {
    match obstacle {
        Some(Obstacle::NoSuchModel) | None => "model",
        Some(Obstacle::Vcpus { .. }) => "vcpus",
        Some(Obstacle::Memory { .. }) => "memory",
        Some(Obstacle::Guaranteed) => "guarantee",
        Some(_) => "gpus",
    }
}

impl Report {
    pub fn of(hosts: &[HostRow], names: Vec<String>, jobs: &[Job], fates: Vec<Fate>) -> Self {
        let [first_s, last_s] = [jobs.first(), jobs.last()].map(|job| job.map_or(0, |job| job.request.now_s));
        let total_gpus = hosts.iter().map(|host| u64::from(host.gpus)).sum();
        let (mut report, mut used_gpu_s) = (Self { total_gpus, is_timed: last_s > first_s, ..Self::default() }, 0);
        for (number, ((name, Job { request, run_s }), fate)) in (0..).zip(names.into_iter().zip(jobs).zip(fates)) {
            let (gpus, start_s, kind) = (u64::from(request.gpus), request.now_s, usize::from(request.spot));
            let (admission, time) = (
                if request.spot { &mut report.spot } else { &mut report.on_demand },
                if report.is_timed { start_s } else { number },
            );
            (admission.requests, admission.gpus_asked) = (admission.requests + 1, admission.gpus_asked + gpus);
            let (host, preempted_at_s) = match fate {
                Fate::Placed { host, preempted_at_s } => (host, preempted_at_s),
                Fate::Refused(obstacle) => {
                    admission.refused += 1;
                    *report.refusals.entry(lack(obstacle)).or_default() += 1;
                    report.steps.entry(time).or_default()[2] += gpus as i64;
                    report.requests.push(Outcome { name, host: None, preempted_at_s: None });
                    continue;
                }
            };
            admission.gpus_admitted += gpus;
            let end_s = preempted_at_s.or(run_s.map(|seconds| start_s + seconds));
            let hours = end_s.map_or(0.0, |end_s| (gpus * (end_s - start_s)) as f64 / 3600.0);
            match preempted_at_s {
                Some(_) => {
                    (report.evictions, report.lost_gpu_hours) = (report.evictions + 1, report.lost_gpu_hours + hours)
                }
                None if request.spot => report.finished_spot_gpu_hours += hours,
                None => {}
            }
            used_gpu_s += gpus * (end_s.unwrap_or(last_s).min(last_s) - start_s);
            report.steps.entry(time).or_default()[kind] += gpus as i64;
            match end_s.filter(|end_s| *end_s <= last_s) {
                Some(end_s) => {
                    report.steps.entry(if report.is_timed { end_s } else { time }).or_default()[kind] -= gpus as i64
                }
                None => report.allocated_gpus += gpus,
            }
            report.requests.push(Outcome { name, host: Some(host), preempted_at_s });
        }
        let mean_gpus =
            if report.is_timed { used_gpu_s as f64 / (last_s - first_s) as f64 } else { report.allocated_gpus as f64 };
        Self { utilization_percent: 100.0 * mean_gpus / total_gpus.max(1) as f64, ..report }
    }

    pub fn lines(&self) -> Vec<String> {
        let admission = |it: &Admission| {
            format!(
                "{} of {} GPUs admitted; {} of {} requests refused",
                it.gpus_admitted, it.gpus_asked, it.refused, it.requests
            )
        };
        let refusals: Vec<_> = self.refusals.iter().map(|(lack, count)| format!("{lack} {count}")).collect();
        let (when, has_spot) = (if self.is_timed { "on average" } else { "at the end" }, self.spot.requests > 0);
        let rows = [
            Some(("Utilisation", format!("{:.1}% of {} GPUs, {when}", self.utilization_percent, self.total_gpus))),
            Some(("On-demand", admission(&self.on_demand))),
            has_spot.then(|| ("Spot", admission(&self.spot))),
            (!refusals.is_empty()).then(|| ("Refused for", refusals.join(", "))),
            has_spot.then(|| {
                ("Lost work", format!("{:.1} GPU-hours, in {} evictions", self.lost_gpu_hours, self.evictions))
            }),
            has_spot.then(|| ("Spot work done", format!("{:.1} GPU-hours", self.finished_spot_gpu_hours))),
        ];
        rows.into_iter().flatten().map(|(label, value)| format!("{:<16}{value}", format!("{label}:"))).collect()
    }
}
