//! A controller's state as it would be stored. The checks read this, so they trust none of the state's own indexes.

use std::hash::{DefaultHasher, Hash, Hasher};

use gpucloud_state::State;
use gpucloud_state::proto::record::Object;
use gpucloud_state::proto::{Cloud, Cluster, Host, Job, Reservation, StorageTask, Store, Tenant, Vm};
use prost::Message;

#[derive(Default)]
pub struct Snapshot {
    /// This covers every record, including the kinds that are not kept below.
    pub digest: u64,
    pub cloud: Cloud,
    pub tenants: Vec<Tenant>,
    pub hosts: Vec<Host>,
    pub vms: Vec<Vm>,
    pub jobs: Vec<Job>,
    pub reservations: Vec<Reservation>,
    pub stores: Vec<Store>,
    pub tasks: Vec<StorageTask>,
    pub clusters: Vec<Cluster>,
}

impl Snapshot {
    pub fn of(state: &State) -> Self {
        let mut snapshot = Self::default();
        let mut digest = DefaultHasher::new();
        for record in state.export() {
            record.encode_to_vec().hash(&mut digest);
            match record.object {
                Some(Object::Cloud(cloud)) => snapshot.cloud = cloud,
                Some(Object::Tenant(tenant)) => snapshot.tenants.push(tenant),
                Some(Object::Host(host)) => snapshot.hosts.push(host),
                Some(Object::Vm(vm)) => snapshot.vms.push(vm),
                Some(Object::Job(job)) => snapshot.jobs.push(job),
                Some(Object::Reservation(reservation)) => snapshot.reservations.push(reservation),
                Some(Object::Store(store)) => snapshot.stores.push(store),
                Some(Object::Task(task)) => snapshot.tasks.push(task),
                Some(Object::Cluster(cluster)) => snapshot.clusters.push(cluster),
                _ => {}
            }
        }
        Self { digest: digest.finish(), ..snapshot }
    }

    /// Whether there is a VM, a job, a volume or a cluster with that id.
    pub fn has(&self, id: &str) -> bool {
        self.vms.iter().any(|vm| vm.id == id)
            || self.jobs.iter().any(|job| job.id == id)
            || self.stores.iter().any(|store| store.id == id)
            || self.clusters.iter().any(|cluster| cluster.id == id)
    }
}
