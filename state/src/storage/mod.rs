//! Volumes, shares and filesystems, and the work that hosts do on them.

pub(crate) mod attachment;
pub(crate) mod commands;
pub(crate) mod evacuation;
pub(crate) mod filesystem;
pub(crate) mod moves;
pub(crate) mod share_writers;
pub(crate) mod store_table;
pub(crate) mod stores;
pub(crate) mod tasks;

use gpucloud_api::link::Filesystem;
use store_table::StoreTable;
use tasks::Tasks;

use crate::Table;

#[derive(Default)]
pub struct Storage {
    pub stores: StoreTable,
    pub tasks: Tasks,
    pub filesystems: Table<Filesystem>,
}
