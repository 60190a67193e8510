//! The replicated state and the commands that change it.
//!
//! Applying is pure and total: time and ids arrive in the command, and a command that would break an invariant is
//! rejected before it changes anything.

mod admission;
mod attachment;
mod audit;
mod changes;
mod clock;
mod cluster;
mod controller;
mod deletion;
mod describe;
mod enrolment;
mod filesystem;
mod funds;
mod gpu;
mod grace;
mod host;
mod image;
mod job;
mod join_token;
mod key_rotation;
mod ledger;
mod meter;
mod meter_table;
mod metering;
mod moves;
mod needs;
mod network;
mod node;
mod node_pool;
mod offer;
mod orders;
mod ownership;
mod pool;
mod ports;
mod power;
mod price_consent;
mod protocol;
mod quota;
mod reader;
mod receipts;
mod reconcile;
mod reconcile_stores;
mod rental;
mod restore;
mod room;
mod settings;
mod share_writers;
mod shelter;
mod ssh_key;
mod stock;
mod store_table;
mod stores;
mod table;
mod tasks;
mod tenant;
mod timeouts;
mod token;
mod usage;
mod user;
mod vm;
mod vm_report;
mod vm_table;
mod webhook;

#[allow(clippy::all, reason = "generated")]
pub mod store {
    include!(concat!(env!("OUT_DIR"), "/gpucloud.store.rs"));
}

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

pub use audit::events_prefix;
pub use cluster::CLAIMS_PATH;
pub use controller::{controller_id, protocols_of};
pub use filesystem::MANAGED_SHARES;
pub use funds::{Limit, TICK_S};
use gpucloud_api::gpu::Catalogue;
use gpucloud_api::link::{Filesystem, Image};
use gpucloud_common::ids::{HostId, JobId, PoolId, TokenId, UserId, VmId};
use gpucloud_raft::{Journal, Row, StateMachine};
pub use image::{image_key, image_name};
pub use ledger::{entry_in, entry_key, payment_key};
pub use meter::HOUR_MS;
use meter_table::MeterTable;
pub use needs::Need;
pub use node::{TUNNEL_DOMAIN, gpu_resource, provider_id};
pub use ownership::Owned;
pub use pool::DEFAULT_POOL;
pub use quota::{Demand, covers};
use receipts::Receipts;
use smol_str::SmolStr;
pub use ssh_key::keyring;
use store::command::Action;
use store::record::Object as Stored;
use store::{
    ApiToken, Cloud, Cluster, Command, Controller, Found, Happening, Host, Job, JoinToken, NodePool, Offer, Outcome,
    Pool, Record, SshKey, Tenant, Webhook,
};
pub use store_table::StoreKind;
use store_table::StoreTable;
pub use table::{CLOUD, Object, Table, not_found};
use tasks::Tasks;
pub use tenant::changed_limits;
pub use timeouts::changed_timeouts;
use tonic::Status;
use usage::Usages;
pub use usage::WHOLE_TENANT;
use user::UserTable;
use vm_table::VmTable;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Topic {
    Vm(VmId),
    /// Something in a host's orders.
    Orders(HostId),
    /// A VM lost its reservation.
    Unplaced,
    /// The queue has changed, or there may be room for something in it.
    Queue,
    /// A drain has begun.
    Drain,
    /// One has been made.
    Clusters,
    Controllers,
    /// What every host is told: the controllers, the images and the filesystems.
    Surroundings,
    Settings,
    Webhooks,
    /// A user's roles or tokens.
    Access(UserId),
}

#[derive(Default)]
pub struct State {
    pub cloud: Cloud,
    pub tenants: Table<Tenant>,
    pub users: UserTable,
    pub tokens: Table<ApiToken>,
    pub ssh_keys: Table<SshKey>,
    pub hosts: Table<Host>,
    pub vms: VmTable,
    pub stores: StoreTable,
    pub tasks: Tasks,
    pub filesystems: Table<Filesystem>,
    pub controllers: Table<Controller>,
    pub join_tokens: Table<JoinToken>,
    /// By [`image_key`].
    pub images: BTreeMap<String, Image>,
    pub jobs: Table<Job>,
    pub clusters: Table<Cluster>,
    pub node_pools: Table<NodePool>,
    /// Each in its provider's scope. Their names are unique in the cloud all the same.
    pub pools: Table<Pool>,
    pub offers: Table<Offer>,
    pub meters: MeterTable,
    pub webhooks: Table<Webhook>,
    pub receipts: Receipts,
    /// Derived: the built-in models, the operator's and the hosts'. No command's effect may depend on it.
    pub catalogue: Catalogue,
    pub usages: Usages,
    /// Circuits, each with a host that is on it.
    wiring: BTreeSet<(String, HostId)>,
    /// By name.
    pool_ids: BTreeMap<String, PoolId>,
    /// The names of pools, each with a host that is in it.
    pool_hosts: BTreeSet<(SmolStr, HostId)>,
    /// The VMs and stores whose meters the command being applied may have started, changed or stopped.
    stirred_meters: BTreeSet<SmolStr>,
    /// Where the command being applied may have let a reservation start.
    stirred_hosts: BTreeSet<String>,
    /// Those of whose nodes it has changed one.
    stirred_jobs: BTreeSet<JobId>,
    /// The digests of working directories, each with a job that still needs it.
    workdirs: BTreeSet<(String, JobId)>,
    /// By their secrets' hashes.
    token_ids: BTreeMap<Vec<u8>, TokenId>,
    /// How many hosts have each key.
    host_keys: BTreeMap<Vec<u8>, usize>,
    /// Not replicated. See [`take_touched_hosts`](Self::take_touched_hosts).
    touched_hosts: Mutex<BTreeSet<HostId>>,
    /// The time of the command being applied.
    now_ms: i64,
    changes: Vec<Topic>,
    /// Of the command being applied.
    happenings: Vec<Happening>,
    journal: Journal,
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

            Action::LoseHost(id) => self.lose_host(&id),
            Action::ReportVms(reports) => self.report_vms(reports),
            Action::CreateVm(create) => self.create_vms(vec![create]),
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
            Action::UpdateTenant(update) => self.update_tenant(update),
            Action::DeleteTenant(id) => self.delete_tenant(&id),
            Action::AddUser(enrol) => self.add_user(enrol),
            Action::SetRole(change) => self.set_role(change),
            Action::CreateToken(token) => self.create_token(token),
            Action::RevokeToken(id) => self.revoke_token(&id),
            Action::SetOwner(set) => self.set_owner(set),
            Action::Witness(_) => Ok(String::new()),
            Action::CreateVms(create) => self.create_vms(create.vms),
            Action::StartVms(start) => self.start_vms(start.vms),
            Action::ExpireVm(expire) => self.expire_vm(expire),
            Action::SetQuota(set) => self.set_quota(set),
            Action::SetTimeouts(set) => self.set_timeouts(set),
            Action::ConfigureHost(update) => self.configure_host(update),
            Action::SetCircuit(set) => self.set_circuit(set),
            Action::DeleteCircuit(name) => self.delete_circuit(&name),
            Action::CreateImage(image) => self.create_image(image),
            Action::DeleteImage(key) => self.delete_image(&key),
            Action::CreateJob(create) => self.create_job(create),
            Action::CancelJob(id) => self.cancel_job(&id),
            Action::DeleteJob(id) => self.delete_job(&id),
            Action::CreateCluster(create) => self.create_cluster(create),
            Action::ReattachCluster(cluster) => self.reattach_cluster(cluster),
            Action::DeleteCluster(id) => self.delete_cluster(&id),
            Action::ForgetCluster(id) => self.forget_cluster(&id),
            Action::CreateNodePool(pool) => self.create_node_pool(pool),
            Action::UpdateNodePool(update) => self.update_node_pool(update),
            Action::DeleteNodePool(id) => self.delete_node_pool(&id),
            Action::ScalePool(scale) => self.scale_pool(scale),
            Action::ReleaseNode(release) => self.release_node(release),
            Action::CreateStore(store) => self.create_store(store),
            Action::GrowStore(grow) => self.grow_store(grow),
            Action::DeleteStore(delete) => self.delete_store(delete),
            Action::UseSnapshot(change) => self.use_snapshot(change),
            Action::AttachVolume(attach) => self.attach_volume(attach),
            Action::DetachVolume(id) => self.detach_volume(&id),
            Action::Move(wish) => self.move_to(wish),
            Action::CancelMove(id) => self.cancel_move(&id),
            Action::ReportStorage(report) => self.report_storage(report),
            Action::AddFilesystem(filesystem) => self.add_filesystem(filesystem),
            Action::RemoveFilesystem(id) => self.remove_filesystem(&id),
            Action::CreatePool(pool) => self.create_pool(pool),
            Action::UpdatePool(update) => self.update_pool(update),
            Action::DeletePool(id) => self.delete_pool(&id),
            Action::PutOffer(put) => self.put_offer(put),
            Action::DeleteOffer(id) => self.delete_offer(&id),
            Action::EndRental(end) => self.end_rental(end),
            Action::Tick(tick) => self.tick(tick),
            Action::Pay(payment) => self.pay(payment),
            Action::SetBudget(set) => self.set_budget(set),
            Action::Exhaust(tenant_id) => self.exhaust(&tenant_id),
            Action::Forewarn(warning) => self.forewarn(warning),
            Action::Forfeit(id) => self.forfeit(&id),
            Action::CreateSession(create) => self.create_session(create),
            Action::CreateWebhook(webhook) => self.create_webhook(webhook),
            Action::DeleteWebhook(id) => self.delete_webhook(&id),
            Action::NoteDelivery(note) => self.note_delivery(note),
            Action::RequestRotation(request) => self.request_rotation(request),
            Action::RotateKeys(rotate) => self.rotate_keys(rotate),
            Action::ReplaceSecret(replace) => self.replace_secret(replace),
            Action::ConfirmRestore(_) => self.confirm_restore(),
            Action::UpdateShare(update) => self.update_share(update),
            Action::UpdateFilesystem(update) => self.update_filesystem(update),
            Action::ReleaseClaims(id) => self.release_claims(&id),
            Action::AnnounceDeletion(id) => self.announce_deletion(&id),
        }
    }

    fn dispatch_and_audit(&mut self, action: Option<Action>, by: Option<&store::RequestKey>) -> Applied {
        let tenant_id = by.map_or(CLOUD, |request| &request.tenant_id);
        let happening = action.as_ref().and_then(|action| self.describe(action, tenant_id));
        let happening = happening.map(|happening| self.signed(happening, by));
        let subject = action.as_ref().filter(|_| self.runs_protocol(2)).and_then(changes::Subject::of);
        let before = subject.as_ref().and_then(|subject| self.settings_of(subject));
        let outcome = self.dispatch(action);
        let after = subject.as_ref().and_then(|subject| self.settings_of(subject));
        let happening = match before.zip(after).and_then(|(before, after)| changes::difference(&before, &after)) {
            Some(difference) => happening.map(|happening| happening.because(difference)),
            None => happening,
        };
        self.start_those_stirred();
        while let Some(id) = self.stirred_jobs.pop_first() {
            self.tend_job(&id);
            self.start_those_stirred();
        }
        self.tend_meters();
        self.happenings.splice(..0, happening.filter(|_| outcome.is_ok()));
        self.file_happenings();
        outcome
    }

    pub fn is_founded(&self) -> bool {
        !self.cloud.id.is_empty()
    }

    fn found(&mut self, found: Found) -> Applied {
        if self.is_founded() {
            return Err(Status::already_exists("this cloud has been founded already"));
        }
        self.cloud = found.cloud.unwrap_or_default();
        self.tenants.put(found.tenant.unwrap_or_default());
        self.users.put(found.user.unwrap_or_default());

        self.rebuild_catalogue();
        Ok(self.cloud.id.clone())
    }

    fn apply_once(&mut self, command: Command) -> Applied {
        if let Some(object_id) = command.request.as_ref().map(|it| self.receipts.find(it)).transpose()?.flatten() {
            return Ok(object_id);
        }
        self.wind_clock(&command);
        let Some(request) = command.request else { return self.dispatch_and_audit(command.action, None) };
        let refusal = if let Some(Action::Refuse(refusal)) = &command.action { Some(refusal.clone()) } else { None };
        let outcome = self.dispatch_and_audit(command.action, Some(&request));
        if outcome.is_ok() || refusal.is_some() {
            let object_id = outcome.clone().unwrap_or_default();
            let (tenant_id, clock_ms) =
                if self.runs_protocol(2) { (request.tenant_id, self.clock().now_ms) } else { Default::default() };
            let request = Some(store::RequestKey { token_id: String::new(), tenant_id, ..request });
            self.receipts.add(store::Receipt { request, object_id, refusal, time_ms: self.now_ms, clock_ms });
        }
        outcome
    }

    fn rebuild_catalogue(&mut self) {
        self.catalogue = Catalogue::with_models(&self.settings().models);
        self.hosts.all().flat_map(|host| &host.inventory().models).for_each(|model| self.catalogue.learn(model));
    }

    /// The hosts whose record or VMs have changed since the last call, for the one view that placement keeps.
    pub fn take_touched_hosts(&self) -> BTreeSet<HostId> {
        std::mem::take(&mut self.touched_hosts.lock().unwrap())
    }

    fn touch_host(&mut self, id: &str) {
        self.touched_hosts.get_mut().unwrap().extend((!id.is_empty()).then(|| id.into()));
    }
}

impl StateMachine for State {
    type Command = Command;
    type Outcome = Outcome;
    type Record = Record;
    type Topic = Topic;
    const FORMAT: u32 = 7;
    const OLDEST_FORMAT: u32 = 6;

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

    fn journal(&self) -> Option<&Journal> {
        Some(&self.journal)
    }

    fn export(&self) -> impl Iterator<Item = Record> {
        let objects = [Stored::Cloud(self.cloud.clone())]
            .into_iter()
            .chain(self.tenants.all().cloned().map(Stored::Tenant))
            .chain(self.users.all().cloned().map(Stored::User))
            .chain(self.tokens.all().cloned().map(Stored::Token))
            .chain(self.ssh_keys.all().cloned().map(Stored::SshKey))
            .chain(self.controllers.all().cloned().map(Stored::Controller))
            .chain(self.join_tokens.all().cloned().map(Stored::JoinToken))
            .chain(self.images.values().cloned().map(Stored::Image))
            .chain(self.pools.all().cloned().map(Stored::Pool))
            .chain(self.offers.all().cloned().map(Stored::Offer))
            .chain(self.meters.all().cloned().map(Stored::Meter))
            .chain(self.hosts.all().cloned().map(Stored::Host))
            .chain(self.vms.all().cloned().map(Stored::Vm))
            .chain(self.jobs.all().cloned().map(Stored::Job))
            .chain(self.clusters.all().cloned().map(Stored::Cluster))
            .chain(self.node_pools.all().cloned().map(Stored::NodePool))
            .chain(self.stores.all().cloned().map(Stored::Store))
            .chain(self.tasks.all().cloned().map(Stored::Task))
            .chain(self.filesystems.all().cloned().map(Stored::Filesystem))
            .chain(self.webhooks.all().cloned().map(Stored::Webhook))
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
            Some(Stored::Image(image)) => drop(self.images.insert(image_key(&image.tenant_id, &image.name), image)),
            Some(Stored::Job(job)) => self.put_job(job),
            Some(Stored::Cluster(cluster)) => self.clusters.put(cluster),
            Some(Stored::NodePool(pool)) => self.node_pools.put(pool),
            Some(Stored::Pool(pool)) => self.put_pool(pool),
            Some(Stored::Offer(offer)) => self.offers.put(offer),
            Some(Stored::Meter(meter)) => self.meters.put(meter),
            Some(Stored::Host(host)) => self.put_host(host),
            Some(Stored::Vm(vm)) => self.put_vm(vm),
            Some(Stored::Store(store)) => self.put_store(store),
            Some(Stored::Task(task)) => self.put_task(task),
            Some(Stored::Filesystem(filesystem)) => self.filesystems.put(filesystem),
            Some(Stored::Webhook(webhook)) => self.webhooks.put(webhook),
            Some(Stored::Receipt(receipt)) => self.receipts.insert(receipt),
            Some(Stored::History(row)) => self.journal.add([Row { key: row.key, value: row.value.into() }]),
            // The store's format version keeps out records that this release does not know.
            None => {}
        }
    }
}

#[cfg(test)]
mod tests;
