//! The state as a list of records, for snapshots and backups.
//!
//! One list holds all parts, because their order matters: importing a record updates the indexes of those before it.

use crate::store::Record;
use crate::store::record::Object as Stored;
use crate::{State, image_key};

impl State {
    pub fn export(&self) -> impl Iterator<Item = Record> {
        let objects = [Stored::Cloud(self.cloud.clone())]
            .into_iter()
            .chain(self.access.tenants.all().cloned().map(Stored::Tenant))
            .chain(self.access.users.all().cloned().map(Stored::User))
            .chain(self.access.tokens.all().cloned().map(Stored::Token))
            .chain(self.access.ssh_keys.all().cloned().map(Stored::SshKey))
            .chain(self.fleet.controllers.all().cloned().map(Stored::Controller))
            .chain(self.fleet.join_tokens.all().cloned().map(Stored::JoinToken))
            .chain(self.compute.images.values().cloned().map(Stored::Image))
            .chain(self.market.pools.all().cloned().map(Stored::Pool))
            .chain(self.market.offers.all().cloned().map(Stored::Offer))
            .chain(self.market.meters.all().cloned().map(Stored::Meter))
            .chain(self.fleet.hosts.all().cloned().map(Stored::Host))
            .chain(self.compute.vms.all().cloned().map(Stored::Vm))
            .chain(self.compute.jobs.all().cloned().map(Stored::Job))
            .chain(self.kubernetes.clusters.all().cloned().map(Stored::Cluster))
            .chain(self.kubernetes.node_pools.all().cloned().map(Stored::NodePool))
            .chain(self.storage.stores.all().cloned().map(Stored::Store))
            .chain(self.storage.tasks.all().cloned().map(Stored::Task))
            .chain(self.storage.filesystems.all().cloned().map(Stored::Filesystem))
            .chain(self.audit.webhooks.all().cloned().map(Stored::Webhook))
            .chain(self.access.receipts.all().cloned().map(Stored::Receipt));
        objects.map(|object| Record { object: Some(object) })
    }

    /// Adds a record to a state that began as the default. Records come in the order of [`export`](Self::export).
    pub fn import(&mut self, record: Record) {
        match record.object {
            Some(Stored::Cloud(cloud)) => {
                self.cloud = cloud;
                self.rebuild_catalogue();
            }
            Some(Stored::Tenant(tenant)) => self.access.tenants.put(tenant),
            Some(Stored::User(user)) => self.access.users.put(user),
            Some(Stored::Token(token)) => self.put_token(token),
            Some(Stored::SshKey(key)) => self.access.ssh_keys.put(key),
            Some(Stored::Controller(controller)) => self.put_controller(controller),
            Some(Stored::JoinToken(token)) => self.fleet.join_tokens.put(token),
            Some(Stored::Image(image)) => {
                drop(self.compute.images.insert(image_key(&image.tenant_id, &image.name), image))
            }
            Some(Stored::Job(job)) => self.put_job(job),
            Some(Stored::Cluster(cluster)) => self.kubernetes.clusters.put(cluster),
            Some(Stored::NodePool(pool)) => self.kubernetes.node_pools.put(pool),
            Some(Stored::Pool(pool)) => self.put_pool(pool),
            Some(Stored::Offer(offer)) => self.market.offers.put(offer),
            Some(Stored::Meter(meter)) => self.market.meters.put(meter),
            Some(Stored::Host(host)) => self.put_host(host),
            Some(Stored::Vm(vm)) => self.put_vm(vm),
            Some(Stored::Store(store)) => self.put_store(store),
            Some(Stored::Task(task)) => self.put_task(task),
            Some(Stored::Filesystem(filesystem)) => self.storage.filesystems.put(filesystem),
            Some(Stored::Webhook(webhook)) => self.audit.webhooks.put(webhook),
            Some(Stored::Receipt(receipt)) => self.access.receipts.insert(receipt),
            Some(Stored::History(row)) => self.audit.journal.push(row),
            // The store's format version keeps out records that this release does not know.
            None => {}
        }
    }
}
