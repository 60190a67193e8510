//! Sums up the results of a replay: utilisation, refusals and evictions. The field names are the keys of the JSON
//! output.

use std::collections::BTreeMap;

use gpucloud_common::units::format_mib;
use gpucloud_hostd::HostRow;
use gpucloud_scheduler::RefusalReason;
use gpucloud_scheduler::replay::{Ending, ReplayRequest, RequestOutcome, Run, SuspendCosts};
use serde::Serialize;

/// What became of one request.
#[derive(Serialize)]
struct Outcome {
    name: String,
    /// The host of the VM's last run.
    host: Option<String>,
    /// When the VM was evicted for the last time, if it did not run again.
    preempted_at_s: Option<u64>,
}

/// What `--suspend` has assumed, and what came of it.
#[derive(Default, Serialize)]
struct Suspensions {
    notice_s: u64,
    disk_mib_per_s: u32,
    /// The evictions that suspended their VM.
    count: usize,
    /// The part of `lost_gpu_hours` that went into suspending and resuming.
    overhead_gpu_hours: f64,
    /// The time that VMs waited to be resumed, weighted by their GPUs.
    waited_gpu_hours: f64,
    /// The VMs for which there was never room again.
    never_resumed: usize,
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
    /// The work of the spot requests that have a `run_s` and did not lose their work.
    finished_spot_gpu_hours: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    suspensions: Option<Suspensions>,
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

impl Suspensions {
    fn rows(&self) -> [(&'static str, String); 3] {
        let Self { count, overhead_gpu_hours, waited_gpu_hours, never_resumed, notice_s, .. } = self;
        let fixed_s = 2 * SuspendCosts::FIXED_S;
        let speed = format_mib(self.disk_mib_per_s);
        [
            ("Suspended", format!("{count} times, which cost {overhead_gpu_hours:.1} of the lost GPU-hours")),
            (
                "Waited",
                format!("{waited_gpu_hours:.1} GPU-hours for a resume; {never_resumed} VMs never got room again"),
            ),
            (
                "Assumed",
                format!("{fixed_s} s for each suspension, memory copied at {speed} a second, a notice of {notice_s} s"),
            ),
        ]
    }
}

impl Report {
    pub fn new(
        hosts: &[HostRow],
        names: Vec<String>,
        jobs: &[ReplayRequest],
        outcomes: Vec<RequestOutcome>,
        costs: Option<SuspendCosts>,
    ) -> Self {
        let first_s = jobs.first().map_or(0, |job| job.request.now_s);
        let last_s = jobs.last().map_or(0, |job| job.request.now_s);
        let total_gpus = hosts.iter().map(|host| u64::from(host.gpus)).sum();
        let mut report = Self { total_gpus, is_timed: last_s > first_s, ..Self::default() };
        report.suspensions = costs.map(|SuspendCosts { notice_s, disk_mib_per_s }| Suspensions {
            notice_s,
            disk_mib_per_s,
            ..Suspensions::default()
        });
        let mut used_gpu_s = 0;
        for (number, ((name, job), outcome)) in names.into_iter().zip(jobs).zip(outcomes).enumerate() {
            let time = if report.is_timed { job.request.now_s } else { number as u64 };
            let admission = report.admission_of(job);
            admission.requests += 1;
            admission.gpus_asked += u64::from(job.request.gpus);
            match outcome {
                RequestOutcome::Placed(runs) => {
                    report.add_placed(job, &runs);
                    for run in &runs {
                        used_gpu_s += report.add_gpu_use(job, run, time, last_s);
                    }
                    let last = runs.last().expect("a VM that was placed has a run");
                    let preempted_at_s = if last.ending == Ending::Finishes { None } else { last.end_s };
                    report.requests.push(Outcome { name, host: Some(last.host.clone()), preempted_at_s });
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

    /// Counts a request that got a host, and the work that it has done or lost.
    fn add_placed(&mut self, job: &ReplayRequest, runs: &[Run]) {
        let gpus = u64::from(job.request.gpus);
        let gpu_hours = |seconds: u64| (gpus * seconds) as f64 / 3600.0;
        self.admission_of(job).gpus_admitted += gpus;
        for (index, run) in runs.iter().enumerate() {
            let length_s = run.end_s.map_or(u64::MAX, |end_s| end_s - run.start_s);
            let overhead = gpu_hours(run.resume_s.min(length_s));
            self.lost_gpu_hours += overhead;
            self.evictions += usize::from(run.ending != Ending::Finishes);
            match run.ending {
                Ending::Finishes if job.request.spot => {
                    self.finished_spot_gpu_hours += gpu_hours(job.run_s.unwrap_or(0))
                }
                Ending::LosesItsWork => self.lost_gpu_hours += gpu_hours(length_s),
                Ending::Finishes | Ending::IsSuspended => {}
            }
            let Some(suspensions) = &mut self.suspensions else { continue };
            suspensions.overhead_gpu_hours += overhead;
            if run.ending == Ending::IsSuspended {
                suspensions.count += 1;
                match runs.get(index + 1) {
                    Some(next) => suspensions.waited_gpu_hours += gpu_hours(next.start_s - run.start_s - length_s),
                    None => suspensions.never_resumed += 1,
                }
            }
        }
    }

    /// Notes when a run has its GPUs. Returns the GPU-seconds that it used before the replay ended at `last_s`.
    ///
    /// `time` stands for the run's start and end if no time passes.
    fn add_gpu_use(&mut self, job: &ReplayRequest, run: &Run, time: u64, last_s: u64) -> u64 {
        if run.start_s > last_s {
            return 0;
        }
        let gpus = u64::from(job.request.gpus);
        self.add_change(job, if self.is_timed { run.start_s } else { time }, gpus as i64);
        match run.end_s {
            Some(end_s) if end_s <= last_s => {
                self.add_change(job, if self.is_timed { end_s } else { time }, -(gpus as i64));
            }
            _ => self.allocated_gpus += gpus,
        }
        gpus * (run.end_s.unwrap_or(last_s).min(last_s) - run.start_s)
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
        if let Some(suspensions) = &self.suspensions {
            rows.extend(suspensions.rows());
        }
        rows.into_iter().map(|(label, value)| format!("{:<16}{value}", format!("{label}:"))).collect()
    }
}
