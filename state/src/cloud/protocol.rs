//! Which version of the protocol is in force, and what changes when it rises.
//!
//! Controllers of two releases apply the same log during an upgrade, and must come to the same state. A rule that a
//! version adds therefore asks [`State::runs_protocol`] first.

use std::collections::BTreeSet;

use gpucloud_common::Rejection;

use crate::market::pool::OPERATORS_TENANT;
use crate::store::Vm;
use crate::{Applied, CLOUD, Object, State};

impl State {
    /// Whether this version of the protocol, or a later one, is in force.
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
        if version > self.common_protocol() {
            return Err(Rejection::stale("a controller does not speak that version"));
        }
        let enters_version_2 = version >= 2 && !self.runs_protocol(2);
        self.cloud.protocol = self.cloud.protocol.max(version);
        if enters_version_2 {
            self.migrate_to_protocol_2();
        }
        Ok(String::new())
    }

    fn migrate_to_protocol_2(&mut self) {
        let ended_jobs = self.compute.jobs.all().filter(|job| job.end_time_ms > 0);
        for node in Vec::from_iter(ended_jobs.flat_map(|job| self.nodes_of(job)).cloned()) {
            self.put_vm(Vm { is_job_over: true, ..node });
        }

        // A filesystem stays open to the tenants that have created shares on it, and to the operator's own.
        let operators = self.access.tenants.find(CLOUD, OPERATORS_TENANT).ok().map(|tenant| tenant.id.clone());
        for mut filesystem in Vec::from_iter(self.storage.filesystems.all().cloned()) {
            let shares = self
                .storage
                .stores
                .all()
                .filter(|share| share.filesystem_id == filesystem.id && share.has_files_on_a_filesystem());
            let tenant_ids = BTreeSet::from_iter(shares.map(|share| share.tenant_id.clone()).chain(operators.clone()));
            filesystem.tenant_ids = tenant_ids.into_iter().collect();
            self.storage.filesystems.put(filesystem);
        }

        // A host without isolation stays with the tenant that has been using it, if there is only one.
        for mut host in Vec::from_iter(self.fleet.hosts.all().filter(|host| !host.isolates_tenants()).cloned()) {
            let mut tenant_ids = Vec::from_iter(self.compute.vms.on_host(&host.id).map(|vm| vm.tenant_id.clone()));
            tenant_ids.dedup();
            if let [only] = &tenant_ids[..] {
                host.only_tenant_id = only.clone();
            }
            self.put_host(host);
        }
        self.fleet.touched_hosts.get_mut().unwrap().extend(self.fleet.hosts.all().map(Object::id));
    }
}
