//! Hosts coming into the cloud, being kept free of VMs, and leaving it.

use std::collections::BTreeSet;

use gpucloud_api::link::Inventory;
use gpucloud_api::v1::join_token::Role;
use gpucloud_common::Rejection;
use gpucloud_common::text::quoted;

use crate::market::pool::MAX_HOSTS;
use crate::store::vm::Claim;
use crate::store::{CordonHost, Host, JoinHosts, RemoveHost};
use crate::{Applied, CLOUD, DEFAULT_POOL, Object, State, Topic};

impl State {
    pub fn knows_host_key(&self, key: &[u8]) -> bool {
        self.fleet.host_keys.contains_key(key)
    }

    /// Without a token it is a controller's word, which can also give a known host a new key.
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
        let token = self.fleet.join_tokens.get(&(&token_id).into()).filter(|token| !token.pool_id.is_empty());
        let pool = self.pool(token.map_or(DEFAULT_POOL, |token| &token.pool_id))?;
        if !pool.is_operators() && self.hosts_in(pool).count() + request.hosts.len() > MAX_HOSTS {
            return Err(Rejection::exhausted(format!("a provider's pool can have at most {MAX_HOSTS} hosts")));
        }
        let pool = pool.name.clone();
        if !token_id.is_empty() {
            self.spend_join_token(&token_id, Role::Host, &request.public_key)?;
        }
        for applicant in request.hosts {
            let host = self.fleet.hosts.require(&applicant.id).cloned().unwrap_or_else(|_| Host {
                inventory: Some(Inventory {
                    name: self.fleet.hosts.free_name(CLOUD, &applicant.name),
                    ..Default::default()
                }),
                id: applicant.id,
                pool: pool.clone(),
                join_time_ms: self.now_ms,
                unreachable: true,
                ..Host::default()
            });
            self.put_host(Host { public_key: request.public_key.clone(), ..host });
        }
        Ok(String::new())
    }

    pub(crate) fn cordon_host(&mut self, CordonHost { id, cordoned, drain }: CordonHost) -> Applied {
        self.put_host(Host {
            cordoned,
            draining: drain,
            stuck_ids: Vec::new(),
            ..self.fleet.hosts.require(&id)?.clone()
        });
        self.changes.extend(drain.then_some(Topic::Drain));
        self.release_reservations(&id, |_, _| cordoned);
        let spot =
            self.compute.vms.on_host(&id).filter(|vm| vm.spec().spot && vm.claim() == Claim::Held && !vm.is_leaving());
        for vm in spot.filter(|_| drain).cloned().collect::<Vec<_>>() {
            self.evict(&vm.id, "preempted because its host is being drained");
        }
        Ok(id)
    }

    pub(crate) fn remove_host(&mut self, RemoveHost { id, force }: RemoveHost) -> Applied {
        let host = self.fleet.hosts.require(&id)?.clone();
        let vms = self.compute.vms.on_host(&id).filter(|vm| vm.has_disk()).count();
        let disks = vms + self.storage.stores.on_host(&id).count() + self.copies_from(&host);
        if disks > 0 && !host.unreachable && !force {
            return Err(Rejection::wrong_state(format!(
                "the host {} still has VMs, volumes or shares ({disks}); move or delete them first, or add --force to give them up",
                host.name()
            )));
        }
        self.release_reservations(&id, |_, _| true);
        let reason = format!("its host {} was removed, and its disk is there", host.name());
        self.give_up_stores_of(&host, &reason);
        for vm in self.compute.vms.on_host(&id).cloned().collect::<Vec<_>>() {
            self.give_up(vm, &reason);
        }
        self.take_host(&host.id());
        self.rebuild_catalogue();
        self.follow_images(&host, &Inventory::default());
        self.changes.push(Topic::Orders(host.id()));
        Ok(id)
    }
}
