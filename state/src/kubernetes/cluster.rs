//! Tenants' Kubernetes clusters. `loops/clusters` does all that needs their API servers.

use std::net::Ipv4Addr;

use gpucloud_common::Rejection;
use gpucloud_common::ids::ClusterId;

use crate::store::{Cluster, CreateCluster, DeleteStore, Happening, Store, Vm};
use crate::table::object;
use crate::{Applied, Object, Owned, State, Topic};

const MAX_PER_TENANT: usize = 16;
const API_PORT: u16 = 6443;
/// Where the control plane mounts its volume for claims. The agent knows this path.
pub const CLAIMS_PATH: &str = "/srv/claims";

object!(Cluster, ClusterId, "cluster", "cluster list", |it| (&it.name, &it.tenant_id));

impl Cluster {
    pub fn owned(&self) -> Owned<'_> {
        let Self { id, name, tenant_id, owner_id, former_owner, .. } = self;
        Owned { kind: "cluster", id, name, tenant_id, owner_id, former_owner }
    }

    pub fn is_attached(&self) -> bool {
        self.control_plane.is_none()
    }

    fn volume_ids(&self) -> impl Iterator<Item = &str> {
        self.control_plane.iter().flat_map(Vm::store_ids)
    }

    fn claims_volume_id(&self) -> Option<&str> {
        let mut attachments = self.control_plane.iter().flat_map(|vm| &vm.volumes);
        attachments.find(|attachment| attachment.path == CLAIMS_PATH).map(|attachment| attachment.volume_id.as_str())
    }

    pub fn check_stays(&self) -> Result<(), Rejection> {
        match self.deleting {
            true => Err(Rejection::wrong_state(format!("the cluster {} is being deleted", self.name))),
            false => Ok(()),
        }
    }
}

impl State {
    fn vms_of<'a>(&'a self, cluster: &'a Cluster) -> impl Iterator<Item = &'a Vm> {
        self.compute.vms.in_scope(&cluster.tenant_id, "").filter(|vm| vm.node().cluster_id == cluster.id)
    }

    pub fn workers_of<'a>(&'a self, cluster: &'a Cluster) -> impl Iterator<Item = &'a Vm> {
        self.vms_of(cluster).filter(|vm| vm.is_worker())
    }

    pub fn control_plane_of<'a>(&'a self, cluster: &Cluster) -> Option<&'a Vm> {
        let named = self.compute.vms.find(&cluster.tenant_id, &cluster.control_plane.as_ref()?.name).ok();
        named.filter(|vm| vm.node().cluster_id == cluster.id && vm.node().is_control_plane)
    }

    pub(crate) fn create_cluster(&mut self, CreateCluster { cluster, volumes }: CreateCluster) -> Applied {
        let mut cluster = Cluster { create_time_ms: self.now_ms, ..cluster.unwrap_or_default() };
        self.kubernetes.clusters.check_name(&cluster)?;
        self.check_may_own(&cluster.owned())?;
        if let Some(vm) = &mut cluster.control_plane {
            self.compute.vms.check_name(vm)?;
            vm.ip_address = self.free_address(&vm.tenant_id)?;
            cluster.server = format!("{}:{API_PORT}", Ipv4Addr::from_bits(vm.ip_address));
        }
        if self.kubernetes.clusters.in_scope(&cluster.tenant_id, "").count() >= MAX_PER_TENANT {
            return Err(Rejection::exhausted(format!("a tenant can have at most {MAX_PER_TENANT} clusters")));
        }
        let mut made = Vec::new();
        let outcome = volumes.into_iter().try_for_each(|volume| self.create_store(volume).map(|id| made.push(id)));
        outcome.inspect_err(|_| made.iter().for_each(|id| self.remove_store(id)))?;
        self.changes.push(Topic::Clusters);
        let id = cluster.id.clone();
        self.kubernetes.clusters.put(cluster);
        Ok(id)
    }

    pub(crate) fn reattach_cluster(&mut self, Cluster { id, server, ca, sealed_secret, .. }: Cluster) -> Applied {
        let old = self.kubernetes.clusters.require(&id)?;
        if old.ca != ca && self.workers_of(old).next().is_some() {
            return Err(Rejection::wrong_state(format!(
                "that kubeconfig has another CA than {}, which has nodes; attach it under another name",
                old.name
            )));
        }
        self.kubernetes.clusters.put(Cluster { server, ca, sealed_secret, ..old.clone() });
        Ok(id)
    }

    pub(crate) fn delete_cluster(&mut self, id: &str) -> Applied {
        let mut cluster = self.kubernetes.clusters.require(id)?.clone();
        if !cluster.deleting {
            cluster.deleting = true;
            cluster.keeps_claims = self.runs_protocol(2) && self.may_have_claims(&cluster);
        }
        for pool in self.kubernetes.node_pools.in_scope(id, "").map(Object::id).collect::<Vec<_>>() {
            self.kubernetes.node_pools.remove(&pool);
        }
        for node in self.workers_of(&cluster).map(|vm| vm.id.clone()).collect::<Vec<_>>() {
            self.delete_vm(&node)?;
        }
        self.kubernetes.clusters.put(cluster);
        Ok(id.to_owned())
    }

    /// Whether a real control plane has had its volume for claims.
    fn may_have_claims(&self, cluster: &Cluster) -> bool {
        let volume = cluster.claims_volume_id().and_then(|id| self.storage.stores.get(id));
        volume
            .and_then(|volume| self.fleet.hosts.get(&(&volume.host_id).into()))
            .is_some_and(|host| !host.is_simulated())
    }

    pub(crate) fn release_claims(&mut self, id: &str) -> Applied {
        self.kubernetes.clusters.put(Cluster { keeps_claims: false, ..self.kubernetes.clusters.require(id)?.clone() });
        Ok(id.to_owned())
    }

    /// Removes a cluster whose control plane has gone, and its volumes. A volume that another VM has taken since stays.
    pub(crate) fn forget_cluster(&mut self, id: &str) -> Applied {
        let Some(cluster) = self.kubernetes.clusters.remove(&id.into()) else { return Ok(id.to_owned()) };
        for volume_id in cluster.volume_ids() {
            if !cluster.keeps_claims || cluster.claims_volume_id() != Some(volume_id) {
                self.delete_store(DeleteStore { id: volume_id.to_owned(), host_id: String::new() }).ok();
            } else if let Ok(volume) = self.possession(volume_id) {
                let cause =
                    format!("the cluster {} had a claim that is marked Retain, or could not be asked", cluster.name);
                self.observe(Happening::to(&volume, "keep").because(cause));
            }
        }
        Ok(id.to_owned())
    }

    /// Fails if a cluster's control plane needs it, or a pool's next node.
    pub(crate) fn check_no_cluster_needs(&self, store: &Store) -> Result<(), Rejection> {
        for cluster in self.kubernetes.clusters.in_scope(&store.tenant_id, "") {
            let mut shares = self
                .kubernetes
                .node_pools
                .in_scope(&cluster.id, "")
                .flat_map(|pool| &pool.spec)
                .flat_map(|it| &it.shares);
            if cluster.volume_ids().any(|id| id == store.id) || shares.any(|mount| mount.share == store.id) {
                let (name, title) = (&cluster.name, store.title());
                return Err(Rejection::wrong_state(format!(
                    "the cluster {name} or one of its node pools needs {title}"
                )));
            }
        }
        Ok(())
    }
}
