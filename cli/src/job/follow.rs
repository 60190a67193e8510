//! Follows a job and its log through the queue, restarts and controller failovers. Each read of the log resumes where
//! the last read ended.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::time::Duration;

use futures_util::future::try_join_all;
use gpucloud_api::v1::job::State;
use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::{Job, JobOutput, ReadJobLogRequest};
use gpucloud_client::call;
use gpucloud_common::invalid;
use gpucloud_common::units::format_duration;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::error::{Error, Exit, Result};
use crate::output;
use crate::session::Session;
use crate::wait::poll;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A line is held back until it is complete, or until it is this long.
const MAX_LINE_BYTES: usize = 64 << 10;

/// Where a job's output goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogTarget {
    /// The job's stdout and stderr go to the same streams here.
    Streams,
    /// Everything goes to stderr, because stdout is kept for JSON.
    Stderr,
    /// Everything is collected, for [`LogPrinter::into_json`].
    Memory,
}

/// How far the log of one of the job's nodes has been read.
#[derive(Default)]
struct NodeLog {
    rank: u32,
    offset: Cell<u64>,
    /// The bytes of stdout and of stderr that have not been printed yet.
    unprinted: RefCell<[Vec<u8>; 2]>,
}

pub struct LogPrinter {
    nodes: Vec<NodeLog>,
    destination: LogTarget,
    /// Each line shows this index, if the logs of several tasks are printed.
    task_index: Option<u32>,
}

impl LogPrinter {
    /// Covers the node with the rank `only_rank`, or else all nodes whose VM has not been deleted.
    pub fn new(job: &Job, only_rank: Option<u32>, destination: LogTarget) -> Result<Self> {
        let count = job.count.max(job.nodes.len() as u32);
        if only_rank.is_some_and(|rank| rank >= count) {
            return Err(invalid!("the ranks of this job's nodes are from 0 to {}", count - 1).into());
        }
        let is_wanted = |rank: &u32| match only_rank {
            Some(only_rank) => only_rank == *rank,
            None => job.nodes.get(*rank as usize).is_none_or(|name| !name.is_empty()),
        };
        let nodes = (0..count).filter(is_wanted).map(|rank| NodeLog { rank, ..NodeLog::default() }).collect();
        Ok(Self { nodes, destination, task_index: None })
    }

    pub fn with_task_index(self, index: u32) -> Self {
        Self { task_index: Some(index), ..self }
    }

    pub fn into_json(self) -> Value {
        let to_json = |node: NodeLog| {
            let [stdout, stderr] =
                node.unprinted.into_inner().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            json!({"node": node.rank, "stdout": stdout, "stderr": stderr})
        };
        self.nodes.into_iter().map(to_json).collect()
    }

    /// Prints a piece of a node's output. The output of a single node is unchanged. With several nodes, each line is
    /// prefixed with its node's rank.
    fn print(&self, node: &NodeLog, stderr: bool, data: &[u8], is_last: bool) -> Result {
        let unprinted = &mut node.unprinted.borrow_mut()[usize::from(stderr)];
        unprinted.extend(data);
        if self.destination == LogTarget::Memory {
            return Ok(());
        }
        let bytes = match (self.task_index, self.nodes.len()) {
            (None, 1) => std::mem::take(unprinted),
            (None, _) => take_prefixed_lines(unprinted, &format!("[{}] ", node.rank), is_last),
            (Some(index), 1) => take_prefixed_lines(unprinted, &format!("[{index}] "), is_last),
            (Some(index), _) => take_prefixed_lines(unprinted, &format!("[{index}.{}] ", node.rank), is_last),
        };
        if stderr || self.destination == LogTarget::Stderr {
            Ok(io::stderr().write_all(&bytes)?)
        } else {
            output::write(&bytes)
        }
    }

    async fn read(&self, session: &Session, job_id: &str, node: &NodeLog, follow: bool) -> Result {
        let request = ReadJobLogRequest {
            job: job_id.to_owned(),
            node: node.rank,
            offset: node.offset.get(),
            follow,
            tail_bytes: 0,
        };
        let mut outputs = call!(session.client, JobServiceClient.read_job_log, request).await?;
        while let Some(JobOutput { data, stderr, next_offset }) = outputs.message().await? {
            node.offset.set(next_offset);
            self.print(node, stderr, &data, false)?;
        }
        Ok(())
    }

    /// Prints all that the nodes have written so far.
    pub async fn print_so_far(&self, session: &Session, job: &Job) -> Result {
        for node in &self.nodes {
            match self.read(session, &job.id, node, false).await {
                Err(error) if error.exit == Exit::NotFound => eprintln!("warning: {}", error.message()),
                read => read?,
            }
            for stderr in [false, true] {
                self.print(node, stderr, &[], true)?;
            }
        }
        Ok(())
    }

    /// Prints the logs as they grow, and returns only when stdout has been closed. Other failures are retried, because
    /// the job's own state reports any real trouble.
    async fn print_continuously(&self, session: &Session, job_id: &str) -> Error {
        let follow_node = async |node: &NodeLog| loop {
            match self.read(session, job_id, node, true).await {
                Err(error) if error.exit == Exit::BrokenPipe => return Result::<()>::Err(error),
                _ => sleep(POLL_INTERVAL).await,
            }
        };
        match try_join_all(self.nodes.iter().map(follow_node)).await {
            Err(error) => error,
            Ok(_) => std::future::pending().await,
        }
    }
}

/// Removes the complete lines from `buffer`, and returns them with the prefix in front of each.
fn take_prefixed_lines(buffer: &mut Vec<u8>, prefix: &str, is_last: bool) -> Vec<u8> {
    if buffer.len() > MAX_LINE_BYTES || (is_last && !buffer.is_empty()) {
        buffer.push(b'\n');
    }
    let end = buffer.iter().rposition(|byte| *byte == b'\n').map_or(0, |index| index + 1);
    let lines: Vec<u8> = buffer.drain(..end).collect();

    lines.split_inclusive(|byte| *byte == b'\n').flat_map(|line| [prefix.as_bytes(), line].concat()).collect()
}

fn describe(job: &Job) -> String {
    let detail = match &job.array {
        Some(array) if job.state() == State::Running => super::show::describe_tasks(array),
        _ => job.reason.clone(),
    };
    gpucloud_common::text::describe(&job.name, job.state().as_str_name(), &detail)
}

/// Polls the job until it ends, and prints each new state and warning.
async fn poll_until_ended(session: &Session, mut job: Job, needs_a_guest: bool) -> Result<Job> {
    let mut shown = String::new();
    let mut warned = std::collections::HashSet::new();
    while job.end_time.is_none() {
        if job.simulated && needs_a_guest {
            let name = &job.name;
            return Err(Exit::Failed.because(format!(
                "{name} is on a simulated host, where no command runs; `gcloudctl job cancel {name}` frees its GPUs"
            )));
        }
        let description = describe(&job);
        if description != shown {
            eprintln!("{description}");
            shown = description;
        }
        for warning in job.warnings.iter().filter(|warning| warned.insert(warning.to_string())) {
            eprintln!("warning: {}", gpucloud_common::text::printable(warning));
        }
        job = poll(POLL_INTERVAL, async || super::get(session, &job.id).await).await?;
    }
    Ok(job)
}

/// Follows the job until it ends, and returns its final state. A timeout or Ctrl-C leaves the job running.
pub async fn follow_to_end(
    session: &Session,
    job: Job,
    printer: Option<&LogPrinter>,
    timeout: Option<Duration>,
) -> Result<Job> {
    let id = job.id.clone();
    let name = job.name.clone();
    let limit = timeout.unwrap_or(Duration::MAX);
    let advice = format!(
        "The job goes on: follow it with `gcloudctl job logs -f {name}`, or end it with `gcloudctl job cancel {name}`"
    );
    let follow = async {
        let job = tokio::select! {
            job = poll_until_ended(session, job, printer.is_some()) => job?,
            Some(error) = async { Some(printer?.print_continuously(session, &id).await) } => return Err(error),
        };
        if let Some(printer) = printer {
            printer.print_so_far(session, &job).await?;
        }
        Ok(job)
    };
    tokio::select! {
        outcome = tokio::time::timeout(limit, follow) => outcome.unwrap_or_else(|_| {
            Err(Exit::TimedOut.because(format!("timed out after {}. {advice}", format_duration(limit))))
        }),
        _ = tokio::signal::ctrl_c() => Err(Exit::Interrupted.because(format!("stopped following. {advice}"))),
    }
}
