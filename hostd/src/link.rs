//! The host's end of its stream to the controller.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use gpucloud_api::link::*;
use gpucloud_client::{Purpose, classify};
use gpucloud_common::ids::{HostId, JobId, SnapshotId, VmId, is_store_id};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::sleep;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::membership::{ControllerClient, Membership};
use crate::reports::Reports;
use crate::streams::{self, Duplex};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
const PULSE_INTERVAL: Duration = Duration::from_secs(1);

/// What runs a host's VMs: this machine, or a simulation.
pub trait Backend: Send + Sync + 'static {
    fn id(&self) -> &HostId;
    fn inventory(&self) -> Inventory;
    /// Returns once the inventory differs from `known`.
    fn wait_for_inventory_change(&self, known: &Inventory) -> impl Future<Output = ()> + Send;
    fn reports(&self) -> &Reports;
    fn health(&self) -> Option<watch::Receiver<HealthReport>>;
    /// Returns once the inventory shows that they were seen. The same orders may come again.
    fn ensure_gpus(&self, orders: Vec<GpuOrder>) -> impl Future<Output = ()> + Send;
    /// Works out its own address from those of the controllers.
    fn detect_address(&self, _controllers: Vec<String>) -> impl Future<Output = ()> + Send {
        async {}
    }
    /// Must not wait. With `is_full_list`, those that are not given are empty.
    fn ensure_networks(&self, _networks: Vec<Network>, _is_whole: bool) {}
    /// Must not wait: the work goes on in the background, and the same order may come again.
    fn ensure_vm(self: &Arc<Self>, order: VmOrder);
    /// Likewise. With `is_full_list`, work that is not given is called off.
    fn ensure_storage(self: &Arc<Self>, orders: Vec<StorageOrder>, is_full_list: bool);
    /// Must not wait.
    fn watch_filesystems(&self, _filesystems: Vec<Filesystem>) {}
    /// `None` if it has forgotten them, and takes its orders as the truth.
    fn holdings(&self) -> Result<Option<Holdings>>;
    /// Gives it the means to fetch images, and any news of which to have. Must not wait.
    fn update_images(&self, _uplink: &ControllerClient, _stock: Option<Stock>) {}
    fn open_stream(&self, open: &Open) -> impl Future<Output = Result<Duplex>> + Send;
}

/// Keeps the host linked, and signals `linked` the first time. Returns only if the cloud turns the host away.
pub async fn serve(
    backend: Arc<impl Backend>,
    membership: Arc<Membership>,
    linked: oneshot::Sender<()>,
) -> anyhow::Error {
    let controller = ControllerClient { membership, host: backend.id().clone() };
    let mut link =
        Link { backend, controller, linked: Some(linked), generation: (0, 0), retry: FIRST_RETRY, endpoint: None };
    let mut last_cause = String::new();
    loop {
        let Err(error) = Box::pin(link.session()).await;
        let cause = match error.downcast::<Status>().map(classify) {
            Ok(status) if matches!(status.code(), Code::PermissionDenied | Code::InvalidArgument) => {
                return anyhow::anyhow!("the cloud turns {} away: {}", link.backend.inventory().name, status.message());
            }
            Ok(status) => status.message().to_owned(),
            Err(error) => error.to_string(),
        };
        if let Some(endpoint) = link.endpoint.take() {
            link.controller.note_failure(&endpoint, &cause);
        }
        if link.retry == FIRST_RETRY || cause != last_cause {
            tracing::warn!(host = %link.backend.id(), "no link to a controller: {cause}");
        }
        last_cause = cause;
        sleep(link.retry).await;
        link.retry = SLOWEST_RETRY.min(link.retry * 2);
    }
}

/// Ids become file names.
fn is_well_formed(vms: &[VmOrder], storage_orders: &[StorageOrder]) -> bool {
    let is_vm_id = |id: &str| VmId::from(id).is_well_formed();
    let mut stores =
        vms.iter().flat_map(|vm| vm.volumes.iter().map(|it| &it.id).chain(vm.shares.iter().map(|it| &it.id)));
    vms.iter().all(|vm| is_vm_id(&vm.id))
        && vms.iter().flat_map(|vm| &vm.job).all(|job| JobId::from(&job.id).is_well_formed())
        && stores.all(|id| is_store_id(id))
        && storage_orders.iter().all(|order| is_vm_id(&order.id) || is_store_id(&order.id))
        && storage_orders.iter().flat_map(|order| &order.snapshot_ids).all(|id| SnapshotId::from(id).is_well_formed())
}

struct Link<B> {
    backend: Arc<B>,
    controller: ControllerClient,
    linked: Option<oneshot::Sender<()>>,
    generation: (u64, u64),
    retry: Duration,
    /// Where this session's connection leads.
    endpoint: Option<String>,
}

impl<B: Backend> Link<B> {
    async fn session(&mut self) -> Result<std::convert::Infallible> {
        let backend = self.backend.clone();
        let (mut client, endpoint) = self.controller.dial(Purpose::Link).await?;
        self.endpoint = Some(endpoint);
        let (outbox, messages) = mpsc::channel(16);
        let send = async |body| {
            // The stream has ended, and `inbox` is about to say why.
            if outbox.send(Box::new(HostMessage { body: Some(body) })).await.is_err() {
                sleep(SLOWEST_RETRY).await;
                bail!("the controller no longer listens");
            }
            Ok(())
        };
        backend.detect_address(self.controller.membership.dialer.endpoints()).await;
        let mut inventory = backend.inventory();
        let epoch = self.controller.membership.epoch();
        let hello = Hello { inventory: Some(inventory.clone()), epoch, holdings: backend.holdings()? };
        send(host_message::Body::Hello(hello)).await?;
        let mut inbox = client.link(ReceiverStream::new(messages).map(|message| *message)).await?.into_inner();
        backend.reports().resend_all();

        let news = async {
            loop {
                let report = tokio::select! {
                    () = backend.wait_for_inventory_change(&inventory) => None,
                    report = backend.reports().next() => Some(report),
                };
                // First, so that the controller hears of a quarantine before it hears that the card's VM has gone.
                let now = backend.inventory();
                if now != inventory {
                    inventory = now;
                    send(host_message::Body::Inventory(inventory.clone())).await?;
                }
                if let Some(report) = report {
                    send(report).await?;
                }
            }
        };
        let health = async {
            let Some(mut health) = backend.health() else { return std::future::pending().await };
            loop {
                let report = health.borrow_and_update().clone();
                send(host_message::Body::Health(report)).await?;
                health.changed().await?;
            }
        };
        let wants_pulse = watch::Sender::new(false);
        let pulse = async {
            loop {
                wants_pulse.subscribe().wait_for(|wants| *wants).await?;
                send(host_message::Body::Pulse(Pulse {})).await?;
                sleep(PULSE_INTERVAL).await;
            }
        };
        let orders = async {
            let mut is_first = true;
            while let Some(message) = inbox.message().await? {
                if let Some(controller_message::Body::Desired(desired)) = &message.body {
                    desired.wants_pulse.map(|wants| wants_pulse.send_replace(wants));
                }
                self.handle_message(message.body, &mut is_first).await?;
            }
            bail!("the controller closed the stream")
        };
        tokio::select! {
            ended = news => ended,
            ended = health => ended,
            ended = pulse => ended,
            ended = orders => ended,
        }
    }

    async fn handle_message(&mut self, body: Option<controller_message::Body>, is_first: &mut bool) -> Result<()> {
        match body {
            Some(controller_message::Body::Desired(desired)) => {
                let generation = (desired.epoch, desired.counter);
                let is_current = generation >= self.generation && desired.epoch >= self.controller.membership.epoch();
                ensure!(is_current, "its orders are older than ones that this host has seen");
                if desired.epoch > self.generation.0 {
                    self.controller.membership.advance_epoch(desired.epoch)?;
                }
                self.generation = generation;
                self.retry = FIRST_RETRY;
                if !desired.gpu_orders.is_empty() {
                    self.backend.ensure_gpus(desired.gpu_orders).await;
                }
                self.backend.update_images(&self.controller, desired.stock);
                // Before the VMs, so that none starts without its limits.
                let is_full_list = std::mem::take(is_first);
                if is_full_list || !desired.networks.is_empty() {
                    self.backend.ensure_networks(desired.networks, is_full_list);
                }
                ensure!(is_well_formed(&desired.orders, &desired.storage_orders), "it sent a malformed id");
                desired.orders.into_iter().for_each(|order| self.backend.ensure_vm(order));
                self.backend.ensure_storage(desired.storage_orders, is_full_list);
                self.linked.take().map(|linked| linked.send(()));
            }
            Some(controller_message::Body::Open(open)) => {
                tokio::spawn(streams::attach(self.backend.clone(), self.controller.clone(), open));
            }
            Some(controller_message::Body::Surroundings(Surroundings { controllers, filesystems, ca_pin })) => {
                if let Err(error) = self.controller.membership.trust_ca(ca_pin) {
                    tracing::warn!("cannot remember the cloud's CA: {error:#}");
                }
                self.backend.watch_filesystems(filesystems);
                self.controller.membership.remember_controllers(controllers);
                self.backend.detect_address(self.controller.membership.dialer.endpoints()).await;
            }
            None => {}
        }
        Ok(())
    }
}
