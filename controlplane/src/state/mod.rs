//! The replicated state and the commands that change it.
//!
//! Applying is pure and total: time and ids arrive in the command, and a command that would break an invariant is
//! rejected before it changes anything.

mod access;
mod controller;
mod enrolment;
mod gpu;
mod host;
mod image;
mod join_token;
mod receipts;
mod reconcile;
mod room;
mod ssh_key;
mod table;
mod vm;
mod vm_report;
mod vm_table;

#[allow(clippy::all, reason = "generated")]
pub mod store {
    include!(concat!(env!("OUT_DIR"), "/gpucloud.store.rs"));
}

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

pub use controller::{controller_id, protocols_of};
use gpucloud_api::gpu::Catalogue;
use gpucloud_api::ids::{HostId, VmId};
use gpucloud_api::link::Image;
use gpucloud_raft::StateMachine;
use receipts::Receipts;
use store::command::Action;
use store::record::Object as Stored;
use store::{ApiToken, Cloud, Command, Controller, Host, JoinToken, Outcome, Record, SshKey, Tenant, User};
pub use table::{CLOUD, Object, Table};
use tonic::Status;
use vm_table::VmTable;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Topic {
    Vm(VmId),
    /// Something in a host's orders.
    Orders(HostId),
    /// A VM lost its reservation.
    Unplaced,
    Controllers,
    /// What every host is told: the controllers, and the images.
    Surroundings,
    Settings,
}

const DEFAULT_CERTIFICATE_LIFETIME_S: u32 = 30 * 86_400;

#[derive(Default)]
pub struct State {
    pub cloud: Cloud,
    pub tenants: Table<Tenant>,
    pub users: Table<User>,
    pub ssh_keys: Table<SshKey>,
    pub hosts: Table<Host>,
    pub vms: VmTable,
    pub controllers: Table<Controller>,
    pub join_tokens: Table<JoinToken>,
    /// By name.
    pub images: BTreeMap<String, Image>,
    pub receipts: Receipts,
    /// Derived: the built-in models, the operator's and the hosts'. No command's effect may depend on it.
    pub catalogue: Catalogue,
    tokens: BTreeMap<Vec<u8>, ApiToken>,
    /// How many hosts have each key.
    host_keys: BTreeMap<Vec<u8>, usize>,
    /// Not replicated. See [`take_touched_hosts`](Self::take_touched_hosts).
    touched_hosts: Mutex<BTreeSet<HostId>>,
    /// The time of the command being applied.
    now_ms: i64,
    changes: Vec<Topic>,
}

/// The id of the object that a command acted on, or why it did not.
type Applied = Result<String, Status>;

impl State {
    fn dispatch(&mut self, action: Option<Action>) -> Applied {
        match action.ok_or_else(|| Status::unimplemented("this controller does not know the command"))? {
            Action::Found(found) => self.found(found),
            Action::Configure(settings) => self.configure(settings),
            Action::AddSshKey(key) => self.add_ssh_key(key),
            Action::DeleteSshKey(id) => self.delete_ssh_key(&id),
            Action::RegisterHost(host) => self.register_host(host),
            Action::LoseHost(id) => self.lose_host(&id),
            Action::ReportVms(reports) => self.report_vms(reports),
            Action::CreateVm(create) => self.create_vm(create),
            Action::StartVm(start) => self.start_vm(start),
            Action::StopVm(stop) => self.stop_vm(stop),
            Action::RebootVm(id) => self.reboot_vm(&id),
            Action::PreemptVm(id) => self.preempt_vm(&id),
            Action::DeleteVm(id) => self.delete_vm(&id),
            Action::UpdateVm(update) => self.update_vm(update),
            Action::RefuseVm(refuse) => self.refuse_vm(refuse),
            Action::CreateTenant(tenant) => self.create_tenant(tenant),
            Action::OrderGpu(order) => self.order_gpu(order),
            Action::CreateJoinToken(token) => self.create_join_token(token),
            Action::DeleteJoinToken(id) => self.delete_join_token(&id),
            Action::JoinHosts(join) => self.join_hosts(join),
            Action::UpdateHost(update) => self.update_host(update),
            Action::CordonHost(cordon) => self.cordon_host(cordon),
            Action::RemoveHost(remove) => self.remove_host(remove),
            Action::DeleteOrphan(delete) => self.delete_orphan(delete),
            Action::JoinController(join) => self.join_controller(join),
            Action::UpdateController(greeting) => self.update_controller(greeting),
            Action::DismissController(id) => self.dismiss_controller(&id),
            Action::ForgetController(id) => self.forget_controller(&id),
            Action::RaiseProtocol(version) => self.raise_protocol(version),
            Action::AddOperatorToken(token) => self.add_operator_token(token),
            Action::Note(text) => Ok(text),
            Action::Restore(restore) => self.restore(restore),
            Action::Refuse(refusal) => Err(refusal.status()),
        }
    }

    fn apply_once(&mut self, command: Command) -> Applied {
        let Some(request) = command.request else { return self.dispatch(command.action) };
        if let Some(object_id) = self.receipts.find(&request)? {
            return Ok(object_id);
        }
        let refusal = if let Some(Action::Refuse(refusal)) = &command.action { Some(refusal.clone()) } else { None };
        let outcome = self.dispatch(command.action);
        if outcome.is_ok() || refusal.is_some() {
            let object_id = outcome.clone().unwrap_or_default();
            self.receipts.add(store::Receipt { request: Some(request), object_id, refusal, time_ms: self.now_ms });
        }
        outcome
    }

    fn configure(&mut self, settings: store::Settings) -> Applied {
        self.cloud.settings = Some(settings);
        self.changes.push(Topic::Settings);
        self.rebuild_catalogue();
        Ok(self.cloud.id.clone())
    }

    fn rebuild_catalogue(&mut self) {
        self.catalogue = Catalogue::with_models(self.cloud.settings.as_ref().map_or(&[], |settings| &settings.models));
        self.hosts.all().flat_map(|host| &host.inventory().models).for_each(|model| self.catalogue.learn(model));
    }

    pub fn certificate_lifetime(&self) -> Duration {
        let given = self.cloud.settings.as_ref().map(|settings| settings.certificate_lifetime_s);
        Duration::from_secs(given.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_CERTIFICATE_LIFETIME_S).into())
    }

    /// The hosts whose record or VMs have changed since the last call, for the one view that placement keeps.
    pub fn take_touched_hosts(&self) -> BTreeSet<HostId> {
        std::mem::take(&mut self.touched_hosts.lock().unwrap())
    }

    fn touch_host(&mut self, id: &str) {
        self.touched_hosts.get_mut().unwrap().extend((!id.is_empty()).then(|| id.into()));
    }

    pub fn spot_notice_s(&self) -> u32 {
        self.cloud.settings.as_ref().map_or(0, |settings| settings.spot_notice_s)
    }
}

impl StateMachine for State {
    type Command = Command;
    type Outcome = Outcome;
    type Record = Record;
    type Topic = Topic;
    const FORMAT: u32 = 2;

    fn apply(&mut self, command: Command) -> Outcome {
        self.now_ms = command.time_ms;
        self.cloud.revision += 1;
        match self.apply_once(command) {
            Ok(object_id) => Outcome { object_id, ..Outcome::default() },
            Err(status) => {
                Outcome { code: status.code().into(), message: status.message().into(), ..Outcome::default() }
            }
        }
    }

    fn is_urgent(command: &Command) -> bool {
        !matches!(command.action, Some(Action::ReportVms(_)))
    }

    fn take_changes(&mut self) -> impl IntoIterator<Item = Topic> {
        std::mem::take(&mut self.changes)
    }

    fn export(&self) -> impl Iterator<Item = Record> {
        let objects = [Stored::Cloud(self.cloud.clone())]
            .into_iter()
            .chain(self.tenants.all().cloned().map(Stored::Tenant))
            .chain(self.users.all().cloned().map(Stored::User))
            .chain(self.tokens.values().cloned().map(Stored::Token))
            .chain(self.ssh_keys.all().cloned().map(Stored::SshKey))
            .chain(self.controllers.all().cloned().map(Stored::Controller))
            .chain(self.join_tokens.all().cloned().map(Stored::JoinToken))
            .chain(self.images.values().cloned().map(Stored::Image))
            .chain(self.hosts.all().cloned().map(Stored::Host))
            .chain(self.vms.all().cloned().map(Stored::Vm))
            .chain(self.receipts.all().cloned().map(Stored::Receipt));
        objects.map(|object| Record { object: Some(object) })
    }

    fn import(&mut self, record: Record) {
        match record.object {
            Some(Stored::Cloud(cloud)) => {
                self.cloud = cloud;
                self.rebuild_catalogue();
            }
            Some(Stored::Tenant(tenant)) => self.tenants.put(tenant),
            Some(Stored::User(user)) => self.users.put(user),
            Some(Stored::Token(token)) => self.put_token(token),
            Some(Stored::SshKey(key)) => self.ssh_keys.put(key),
            Some(Stored::Controller(controller)) => self.put_controller(controller),
            Some(Stored::JoinToken(token)) => self.join_tokens.put(token),
            Some(Stored::Image(image)) => drop(self.images.insert(image.name.clone(), image)),
            Some(Stored::Host(host)) => self.put_host(host),
            Some(Stored::Vm(vm)) => self.put_vm(vm),
            Some(Stored::Receipt(receipt)) => self.receipts.add(receipt),
            // The store's format version keeps out records that this release does not know.
            None => {}
        }
    }
}

#[cfg(test)]
mod tests;
