//! Converts [`Store`] from and to its stored message.

use crate::convert::{non_empty, or_empty};
use crate::{Owner, Store, proto};

impl From<proto::Store> for Store {
    fn from(message: proto::Store) -> Self {
        Self {
            id: message.id.into(),
            name: message.name,
            tenant_id: message.tenant_id.into(),
            owner: Owner::from_proto(message.owner_id, message.former_owner),
            create_time_ms: message.create_time_ms,
            size_mib: message.size_mib,
            made_mib: message.made_mib,
            host_id: non_empty(message.host_id),
            snapshots: message.snapshots,
            directory: message.directory,
            filesystem_id: non_empty(message.filesystem_id),
            read_only: message.read_only,
            error: non_empty(message.error),
            lost_host_id: non_empty(message.lost_host_id),
            only_owner_writes: message.only_owner_writes,
        }
    }
}

impl From<Store> for proto::Store {
    fn from(store: Store) -> Self {
        let (owner_id, former_owner) = store.owner.into_proto();
        Self {
            id: store.id.into(),
            name: store.name,
            tenant_id: store.tenant_id.into(),
            owner_id,
            former_owner,
            create_time_ms: store.create_time_ms,
            size_mib: store.size_mib,
            made_mib: store.made_mib,
            host_id: or_empty(store.host_id),
            snapshots: store.snapshots,
            directory: store.directory,
            filesystem_id: or_empty(store.filesystem_id),
            read_only: store.read_only,
            error: or_empty(store.error),
            lost_host_id: or_empty(store.lost_host_id),
            only_owner_writes: store.only_owner_writes,
        }
    }
}
