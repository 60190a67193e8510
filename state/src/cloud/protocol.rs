//! Which version of the protocol is in force, and what changes when the version rises.
//!
//! Controllers of two releases apply the same log during an upgrade, and must reach the same state. A rule that a
//! version adds therefore asks [`State::runs_protocol`] first.

use std::collections::BTreeSet;

use gpucloud_api::link::Filesystem;
use gpucloud_common::Rejection;

use crate::{Applied, Host, State, Vm};

impl State {
    /// Whether this version of the protocol, or a later version, is in force.
    pub fn runs_protocol(&self, version: u32) -> bool {
        self.cloud.protocol >= version
    }

    /// Refuses a request that a controller of the previous release could not apply.
    pub fn check_protocol(&self, version: u32, feature: &str) -> Result<(), Rejection> {
        if self.runs_protocol(version) {
            return Ok(());
        }
        Err(Rejection::wrong_state(format!("{feature} works only once every controller has been upgraded")))
    }

    pub(crate) fn raise_protocol(&mut self, version: u32) -> Applied {
        if version > self.fleet.common_protocol() {
            return Err(Rejection::stale(format!("a controller does not speak protocol version {version}")));
        }
        let enters_version_2 = version >= 2 && !self.runs_protocol(2);
        self.cloud.protocol = self.cloud.protocol.max(version);
        if enters_version_2 {
            self.migrate_ended_jobs();
            self.migrate_filesystem_access();
            self.migrate_hosts_without_isolation();
        }
        Ok(String::new())
    }

    /// From version 2 on, the nodes of an ended job know that it has ended.
    fn migrate_ended_jobs(&mut self) {
        let ended_jobs = self.compute.jobs.all().filter(|job| job.end_time_ms.is_some());
        let nodes: Vec<Vm> = ended_jobs.flat_map(|job| self.compute.nodes_of(job)).cloned().collect();
        for mut node in nodes {
            if let Some(job_node) = &mut node.job {
                job_node.is_job_over = true;
            }
            self.put_vm(node);
        }
    }

    /// In version 2, a filesystem stays open to the operator's tenant and to the tenants that have created shares on it.
    fn migrate_filesystem_access(&mut self) {
        let operators_id = self.access.operators_tenant().map(|tenant| tenant.id.to_string());
        let filesystems: Vec<Filesystem> = self.storage.filesystems.all().cloned().collect();
        for mut filesystem in filesystems {
            let shares =
                self.storage.stores.on_filesystem(&filesystem.id).filter(|share| share.owns_files_on_filesystem());
            let tenant_ids: BTreeSet<String> =
                shares.map(|share| share.tenant_id.to_string()).chain(operators_id.clone()).collect();
            filesystem.tenant_ids = tenant_ids.into_iter().collect();
            self.storage.filesystems.put(filesystem);
        }
    }

    /// In version 2, a host without isolation stays with the tenant that has been using it, if there is only one.
    fn migrate_hosts_without_isolation(&mut self) {
        let hosts: Vec<Host> = self.fleet.hosts.all().filter(|host| !host.isolates_tenants()).cloned().collect();
        for mut host in hosts {
            let mut tenant_ids: Vec<_> = self.compute.vms.on_host(&host.id).map(|vm| vm.tenant_id.clone()).collect();
            tenant_ids.dedup();
            if let [only] = &tenant_ids[..] {
                host.only_tenant_id = Some(only.clone());
            }
            self.put_host(host);
        }
        self.fleet.mark_all_changed();
    }
}
