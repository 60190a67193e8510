//! The commands with which hosts join the cloud, are cordoned or drained, and are removed.

use std::collections::BTreeSet;

use gpucloud_api::link::Inventory;
use gpucloud_api::v1::join_token::Role as JoinRole;
use gpucloud_common::Rejection;
use gpucloud_common::ids::{HostId, JoinTokenId, VmId};
use gpucloud_common::text::quoted;

use crate::proto::{CordonHost, JoinHosts, RemoveHost};
use crate::{Applied, CLOUD, DEFAULT_POOL, Fleet, Host, Object, State, Topic, Vm};

/// The operator's pool has no such limit.
const MAX_HOSTS: usize = 2000;

impl Fleet {
    pub fn knows_host_key(&self, key: &[u8]) -> bool {
        self.host_keys.contains_key(key)
    }
}

impl State {
    /// A command without a token comes from a controller, and may also give a known host a new key.
    pub(crate) fn join_hosts(&mut self, JoinHosts { token_id, request }: JoinHosts) -> Applied {
        let request = request.unwrap_or_default();
        let mut names = BTreeSet::new();
        for applicant in &request.hosts {
            let is_taken = match self.fleet.hosts.require(&applicant.id) {
                Ok(known) => known.public_key != request.public_key && !token_id.is_empty(),
                Err(_) if request.may_rename => false,
                Err(_) => self.fleet.hosts.find(CLOUD, &applicant.name).is_ok() || !names.insert(&applicant.name),
            };
            if is_taken {
                return Err(Rejection::already_exists(format!(
                    "the cloud has a host {} already; choose another --name, or `gcloudctl host remove` that one",
                    quoted(&applicant.name)
                )));
            }
        }
        let token = self.fleet.join_tokens.get(&JoinTokenId::from(&token_id));
        let pool = self.market.find_pool(token.and_then(|token| token.pool_id.as_deref()).unwrap_or(DEFAULT_POOL))?;
        if !pool.is_operators() && self.hosts_in(pool).count() + request.hosts.len() > MAX_HOSTS {
            return Err(Rejection::exhausted(format!(
                "a provider's pool can have at most {MAX_HOSTS} hosts; join another pool"
            )));
        }
        let pool_name = pool.name.clone();
        if !token_id.is_empty() {
            self.fleet.use_join_token(&token_id, JoinRole::Host, &request.public_key, self.now_ms)?;
        }
        for applicant in request.hosts {
            let id = HostId::from(applicant.id);
            let host = self.fleet.hosts.get(&id).cloned().unwrap_or_else(|| Host {
                id,
                pool_name: pool_name.clone(),
                inventory: Inventory {
                    name: self.fleet.hosts.find_free_name(CLOUD, &applicant.name),
                    ..Inventory::default()
                },
                join_time_ms: self.now_ms,
                unreachable: true,
                ..Host::default()
            });
            self.put_host(Host { public_key: request.public_key.clone(), ..host });
        }
        Ok(String::new())
    }

    pub(crate) fn cordon_host(&mut self, CordonHost { id, cordoned, drain }: CordonHost) -> Applied {
        let host = self.fleet.hosts.require(&id)?.clone();
        self.put_host(Host { cordoned, draining: drain, stuck_ids: Vec::new(), ..host });
        if cordoned {
            self.release_all_reservations(&id);
        }
        if drain {
            self.changes.push(Topic::Drain);
            let is_running_spot_vm = |vm: &&Vm| vm.spec.spot && vm.holds_placement() && !vm.is_leaving();
            let vm_ids: Vec<VmId> = self.compute.vms.on_host(&id).filter(is_running_spot_vm).map(Vm::id).collect();
            for vm_id in vm_ids {
                self.evict_vm(&vm_id, "preempted because its host is being drained");
            }
        }
        Ok(id)
    }

    pub(crate) fn remove_host(&mut self, RemoveHost { id, force }: RemoveHost) -> Applied {
        let host = self.fleet.hosts.require(&id)?.clone();
        let vms = self.compute.vms.on_host(&id).filter(|vm| vm.has_disk()).count();
        let disks = vms + self.storage.stores.on_host(&id).count() + self.storage.tasks.count_moves_from(&id);
        if disks > 0 && !host.unreachable && !force {
            return Err(Rejection::wrong_state(format!(
                "the host {} still has VMs, volumes or shares ({disks}); move or delete them first, or add --force to give them up",
                host.name()
            )));
        }
        self.release_all_reservations(&id);
        let reason = format!("its host {} was removed, and its disk is there", host.name());
        self.mark_stores_lost(&host, &reason);
        let vms: Vec<Vm> = self.compute.vms.on_host(&id).cloned().collect();
        for vm in vms {
            self.mark_vm_lost(vm, &reason);
        }
        self.take_host(&host.id);
        self.rebuild_catalogue();
        self.update_built_images(&host, &Inventory::default());
        self.changes.push(Topic::Orders(host.id));
        Ok(id)
    }
}
