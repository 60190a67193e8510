//! Volumes, shares and filesystems, and the work that hosts do on them. A *store* is a volume or a share.

pub(crate) mod attachment;
mod attachment_proto;
pub(crate) mod commands;
pub(crate) mod filesystem;
pub(crate) mod mounts;
pub(crate) mod move_targets;
pub(crate) mod moves;
pub(crate) mod share_writers;
pub(crate) mod store;
pub(crate) mod store_commands;
mod store_proto;
pub(crate) mod store_table;
pub(crate) mod task;
mod task_proto;

use gpucloud_api::link::Filesystem;

use crate::Table;
use crate::storage::store_table::StoreTable;
use crate::storage::task::TaskTable;

#[derive(Default)]
pub struct Storage {
    pub stores: StoreTable,
    pub tasks: TaskTable,
    pub filesystems: Table<Filesystem>,
}
