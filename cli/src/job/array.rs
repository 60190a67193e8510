//! The logs and the files of all of an array's tasks.

use std::io::Seek;
use std::path::Path;
use std::{fs, io};

use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::{Job, JobFiles, ListJobsRequest, ReadJobFilesRequest};
use gpucloud_client::{call, list};
use gpucloud_common::invalid;
use serde_json::json;

use super::follow::{self, LogPrinter, LogTarget};
use crate::error::{Exit, Result};
use crate::output;
use crate::session::Session;
use crate::ssh::split_remote;

/// Prints each task's log, with the task's index in front of each line.
pub async fn print_logs(
    session: &Session,
    mut array: Job,
    follow: bool,
    node: Option<u32>,
    destination: LogTarget,
) -> Result {
    if follow {
        array = follow::follow_to_end(session, array, None, None).await?;
    }
    let request = ListJobsRequest { array: array.id, ..ListJobsRequest::default() };
    let mut logs = Vec::new();
    for task in list!(session.client, JobServiceClient.list_jobs, ListJobsRequest, jobs, request).await? {
        let printer = LogPrinter::new(&task, node, destination)?.with_task_index(task.task_index());
        printer.print_so_far(session, &task).await?;
        logs.push(json!({"task": task.task_index(), "nodes": printer.into_json()}));
    }
    session.output.print_if_json(&logs)
}

/// Copies each PATH of each ended task to DEST/INDEX/PATH. No VM is booted for this.
pub async fn copy_files(session: &Session, array: &Job, paths: &[String]) -> Result {
    let (destination, sources) = paths.split_last().expect("clap requires two paths");
    let remote_paths: Option<Vec<_>> = sources.iter().map(|source| Some(split_remote(source)?.1)).collect();
    let Some(remote_paths) = remote_paths.filter(|_| split_remote(destination).is_none()) else {
        return Err(invalid!("files can only be copied from an array; to copy to a task, give that task's name").into());
    };
    fs::create_dir_all(destination).map_err(|error| invalid!("cannot make the directory {destination}: {error}"))?;
    for path in remote_paths {
        let mut archive = tar::Archive::new(download(session, array, path, Path::new(destination)).await?);
        let mut has_entries = false;
        for entry in archive.entries()? {
            // This refuses to write outside the directory, through a link too.
            has_entries |= entry?.unpack_in(destination)?;
        }
        if !has_entries {
            return Err(Exit::NotFound.because(format!("no ended task of {} has {path}", array.name)));
        }
    }
    eprintln!("Each task's files are in {}.", Path::new(destination).join("INDEX").display());
    Ok(())
}

/// The archive is complete before any of it is unpacked, so that a broken connection leaves no half of a file.
async fn download(session: &Session, array: &Job, path: &str, directory: &Path) -> Result<fs::File> {
    let request = ReadJobFilesRequest { job: array.id.clone(), path: path.to_owned() };
    let mut pieces = call!(session.client, JobServiceClient.read_job_files, request).await?;
    let mut archive = tempfile::tempfile_in(directory)?;
    while let Some(JobFiles { data, warning }) = pieces.message().await? {
        if !warning.is_empty() {
            output::print_warnings(&[warning]);
        }
        io::Write::write_all(&mut archive, &data)?;
    }
    archive.rewind()?;
    Ok(archive)
}
