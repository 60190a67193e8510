//! Follows a job and its log through the queue, its runs and failovers. Each read goes on where the last one ended.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::time::Duration;

use futures_util::future::try_join_all;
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

const POLL: Duration = Duration::from_secs(1);
/// Of a line that is held back until it is whole.
const MAX_LINE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum To {
    Streams,
    Stderr,
    Memory,
}

#[derive(Default)]
struct Node {
    rank: u32,
    offset: Cell<u64>,
    /// What has not been printed, of stdout and of stderr.
    held: RefCell<[Vec<u8>; 2]>,
}

pub struct Printer {
    nodes: Vec<Node>,
    to: To,
}

impl Printer {
    pub fn new(job: &Job, only: Option<u32>, to: To) -> Result<Self> {
        let count = job.nodes.len() as u32;
        if only.is_some_and(|rank| rank >= count) {
            Err(invalid!("the ranks of this job's nodes are from 0 to {}", count - 1))?;
        }
        let is_wanted = |rank: &u32| only.map_or(!job.nodes[*rank as usize].is_empty(), |only| only == *rank);
        Ok(Self { nodes: (0..count).filter(is_wanted).map(|rank| Node { rank, ..Node::default() }).collect(), to })
    }

    pub fn into_json(self) -> Value {
        let one = |node: Node| {
            let [stdout, stderr] = node.held.into_inner().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            json!({"node": node.rank, "stdout": stdout, "stderr": stderr})
        };
        self.nodes.into_iter().map(one).collect()
    }

    /// One node's bytes go out as they are. Of several, each line gets its rank.
    fn print(&self, node: &Node, stderr: bool, data: &[u8], is_last: bool) -> Result {
        let held = &mut node.held.borrow_mut()[usize::from(stderr)];
        held.extend(data);
        let bytes = match self.to {
            To::Memory => return Ok(()),
            _ if self.nodes.len() == 1 => std::mem::take(held),
            _ => {
                if held.len() > MAX_LINE_BYTES || (is_last && !held.is_empty()) {
                    held.push(b'\n');
                }
                let end = held.iter().rposition(|byte| *byte == b'\n').map_or(0, |index| index + 1);
                let (whole, prefix) = (Vec::from_iter(held.drain(..end)), format!("[{}] ", node.rank));
                whole
                    .split_inclusive(|byte| *byte == b'\n')
                    .flat_map(|line| [prefix.as_bytes(), line].concat())
                    .collect()
            }
        };
        if stderr || self.to == To::Stderr { Ok(io::stderr().write_all(&bytes)?) } else { output::write(&bytes) }
    }

    async fn read(&self, session: &Session, job_id: &str, node: &Node, follow: bool) -> Result {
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

    pub async fn catch_up(&self, session: &Session, job: &Job) -> Result {
        for node in &self.nodes {
            match self.read(session, &job.id, node, false).await {
                Err(gone) if gone.exit == Exit::NotFound => eprintln!("warning: {}", gone.message()),
                read => read?,
            }
            [false, true].into_iter().try_for_each(|stderr| self.print(node, stderr, &[], true))?;
        }
        Ok(())
    }

    /// The job's own state tells of any trouble but a reader that has gone.
    async fn keep_reading(&self, session: &Session, job_id: &str) -> Error {
        let keep_reading = async |node: &Node| loop {
            match self.read(session, job_id, node, true).await {
                Err(error) if error.exit == Exit::ReaderGone => return Result::<()>::Err(error),
                _ => sleep(POLL).await,
            }
        };
        match try_join_all(self.nodes.iter().map(keep_reading)).await {
            Err(error) => error,
            Ok(_) => std::future::pending().await,
        }
    }
}

fn describe(job: &Job) -> String {
    gpucloud_common::text::describe(&job.name, job.state().as_str_name(), &job.reason)
}

async fn watch(session: &Session, mut job: Job, needs_a_guest: bool) -> Result<Job> {
    let mut shown = String::new();
    let mut warned = std::collections::HashSet::new();
    while job.end_time.is_none() {
        if job.simulated && needs_a_guest {
            let name = &job.name;
            return Err(Exit::Failed.because(format!(
                "{name} is on a simulated host, where no command runs; `gcloudctl job cancel {name}` frees its GPUs"
            )));
        }
        if std::mem::replace(&mut shown, describe(&job)) != shown {
            eprintln!("{shown}");
        }
        for warning in job.warnings.iter().filter(|warning| warned.insert(warning.to_string())) {
            eprintln!("warning: {}", gpucloud_common::text::printable(warning));
        }
        job = poll(POLL, async || super::get(session, &job.id).await).await?;
    }
    Ok(job)
}

/// Returns the job as it has ended.
pub async fn until_end(
    session: &Session,
    job: Job,
    printer: Option<&Printer>,
    timeout: Option<Duration>,
) -> Result<Job> {
    let (id, name, limit) = (job.id.clone(), job.name.clone(), timeout.unwrap_or(Duration::MAX));
    let goes_on = format!("The job goes on: see `gcloudctl job logs -f {name}`, or `job cancel {name}`");
    let follow = async {
        let job = tokio::select! {
            job = watch(session, job, printer.is_some()) => job?,
            Some(error) = async { Some(printer?.keep_reading(session, &id).await) } => return Err(error),
        };
        match printer {
            Some(printer) => printer.catch_up(session, &job).await.map(|()| job),
            None => Ok(job),
        }
    };
    tokio::select! {
        outcome = tokio::time::timeout(limit, follow) => outcome.unwrap_or_else(|_| {
            Err(Exit::TimedOut.because(format!("timed out after {}. {goes_on}", format_duration(limit))))
        }),
        _ = tokio::signal::ctrl_c() => Err(Exit::Interrupted.because(format!("stopped following. {goes_on}"))),
    }
}
