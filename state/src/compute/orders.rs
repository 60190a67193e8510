//! The orders that a host gets for its VMs.

use std::collections::BTreeSet;

use gpucloud_api::link::vm_order::Goal;
use gpucloud_api::link::{Image, VmOrder};
use gpucloud_api::v1::vm::{OnPreempt, State as VmState};
use gpucloud_common::ids::{HostId, is_store_id};

use crate::network::private::network_id;
use crate::store::vm::Claim;
use crate::store::{Host, Vm};
use crate::{State, Topic, image_name};

impl State {
    /// For a change that may concern any of a tenant's running VMs.
    pub(crate) fn renew_orders_of(&mut self, tenant_id: &str) {
        let running = self.compute.vms.in_scope(tenant_id, "").filter(|vm| vm.claim() == Claim::Held);
        let hosts: BTreeSet<HostId> = running.map(|vm| (&vm.host_id).into()).collect();
        self.changes.extend(hosts.into_iter().map(Topic::Orders));
    }

    /// Their secrets are still sealed.
    pub fn orders_for<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = VmOrder> {
        let doomed = host.orphans.iter().filter(|orphan| orphan.deleting && !is_store_id(&orphan.order().id));
        let doomed = doomed.map(|orphan| {
            let VmOrder { id, run, .. } = orphan.order();
            VmOrder { id: id.clone(), run: *run, goal: Goal::Delete.into(), ..VmOrder::default() }
        });
        let is_here = |vm: &&Vm| vm.has_disk() && self.storage.tasks.get(&host.id, &vm.id).is_none();
        self.compute.vms.on_host(&host.id).filter(is_here).map(|vm| self.order(host, vm)).chain(doomed)
    }

    fn order(&self, host: &Host, vm: &Vm) -> VmOrder {
        let goal = match vm.state() {
            VmState::Starting | VmState::Running => Goal::Run,
            VmState::Preempting if vm.node().is_drained => Goal::Stop,
            VmState::Preempting => Goal::Preempt,
            VmState::Deleting => Goal::Delete,
            _ if vm.force_stop => Goal::Kill,
            _ => Goal::Stop,
        };
        let bare = VmOrder { id: vm.id.clone(), run: vm.run, goal: goal.into(), ..VmOrder::default() };
        if vm.claim() != Claim::Held {
            return bare;
        }
        let spec = vm.spec();
        VmOrder {
            name: vm.name.clone(),
            tenant_id: vm.tenant_id.clone(),
            gpu_addresses: vm.gpus.clone(),
            sizes: vm.sizes,
            image: image_name(vm.image_key()).to_owned(),
            image_parts: self.image_needed_by(vm).or_else(|| host.own_image_for(vm)).map(Image::without_packages),
            user_data: spec.sealed_user_data.clone(),
            mig: spec.mig.clone(),
            job: self.job_order(vm),
            cluster: self.cluster_order(vm).filter(|_| vm.shelved.is_none()),
            ip_address: vm.ip_address,
            ssh_keys: self.keys_for(vm),
            adds_no_ssh_keys: self.is_restore_unconfirmed(),
            spot: spec.spot,
            on_preempt: match spec.on_preempt() {
                _ if vm.is_deleted_on_preemption() => OnPreempt::Delete,
                OnPreempt::Requeue => OnPreempt::Requeue,
                _ => OnPreempt::Stop,
            }
            .into(),
            idle_timeout_s: self.timeouts_of(vm).idle_timeout_s(),
            cause: if vm.has_expired { &vm.reason } else { &vm.forewarning }.clone(),
            network_id: self.apart_network_of(vm).map(network_id).unwrap_or_default(),
            notice_s: vm.notice_s,
            instance_type: if vm.gpus.is_empty() {
                "cpu".to_owned()
            } else {
                format!("{}x{}", vm.gpu_model, vm.gpus.len())
            },
            limits: Some(self.limits_of(vm)),
            bridge: self.bridge_of(vm).unwrap_or_default().to_owned(),
            shares: self.share_orders(vm),
            volumes: self.volume_orders(vm),
            ..bare
        }
    }
}
