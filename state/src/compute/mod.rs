//! VMs, jobs and images.

pub(crate) mod admission;
pub(crate) mod blobs;
pub(crate) mod commands;
pub(crate) mod file_access;
pub(crate) mod image;
pub(crate) mod job;
pub(crate) mod orders;
pub(crate) mod timeouts;
pub(crate) mod vm;
pub(crate) mod vm_report;
pub(crate) mod vm_table;

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_api::link::Image;
use gpucloud_common::ids::JobId;
use vm_table::VmTable;

use crate::Table;
use crate::store::Job;

#[derive(Default)]
pub struct Compute {
    pub vms: VmTable,
    /// By [`image_key`](crate::image_key).
    pub images: BTreeMap<String, Image>,
    pub jobs: Table<Job>,
    /// Where the command being applied may have let a reservation start.
    pub(crate) stirred_hosts: BTreeSet<String>,
    /// Those of whose nodes it has changed one.
    pub(crate) stirred_jobs: BTreeSet<JobId>,
    /// The digests of working directories, each with a job that still needs it.
    pub(crate) workdirs: BTreeSet<(String, JobId)>,
}
