//! The controller's end of a host's stream: orders go out, inventories and reports come in.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use gpucloud_api::link::link_service_server::LinkService;
use gpucloud_api::link::*;
use gpucloud_api::v1::Chunk;
use gpucloud_common::ids::HostId;
use gpucloud_common::node::Protocols;
use gpucloud_common::text::bounded;
use gpucloud_planner::images::stock_for;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{Host, ReportStorage, ReportVms, UpdateHost};
use gpucloud_state::{Object, State, Topic};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::Api;
use super::call::{Reply, leader_of};
use super::gate::HOST_LOCKED_OUT;
use super::link_input::{self, MAX_REASON_CHARS, bounded_error, is_providers};
use crate::hosts::links::Chunks;
use crate::kubernetes::authority::bootstrap_token;
use crate::leader::Leader;

const MAX_REPORTS_PER_COMMAND: usize = 128;
const MAX_REPORT_BYTES_PER_COMMAND: usize = 1 << 20;

/// Boxed, since a channel allocates 32 slots at a time.
type Outbox = mpsc::Sender<Box<Result<ControllerMessage, Status>>>;

#[tonic::async_trait]
impl LinkService for Api {
    type LinkStream = BoxStream<'static, Result<ControllerMessage, Status>>;
    type AttachStream = Chunks;
    type FetchBlobStream = Chunks;
    type FetchDiskStream = Chunks;

    async fn link(&self, request: Request<Streaming<HostMessage>>) -> Reply<Self::LinkStream> {
        let (leader, host) = calling_host(&request)?;
        let is_outdated = request.extensions().get::<Protocols>().is_some_and(|spoken| spoken.newest < 2);
        let mut inbox = request.into_inner();
        let Some(host_message::Body::Hello(hello)) = inbox.message().await?.and_then(|first| first.body) else {
            return Err(Status::invalid_argument("a link must begin with a hello"));
        };
        if hello.epoch > leader.epoch {
            return Err(leader.unavailable("the cloud has been restored without it, so it should be stopped"));
        }
        let (outbox, messages) = mpsc::channel(4);
        tokio::spawn(async move {
            let opens = leader.links.connect(host.clone(), is_outdated);
            let serve = async {
                update(&leader, &host, hello.inventory.unwrap_or_default(), hello.holdings).await?;
                tokio::select! {
                    received = receive(&leader, &host, inbox) => received,
                    sent = send(&leader, &host, opens, &outbox) => sent,
                }
            };
            let ended = tokio::select! {
                ended = serve => ended,
                deposed = leader.deposed() => Err(deposed),
                () = outbox.closed() => Ok(()),
            };
            leader.links.disconnect(&host);
            if let Err(cause) = ended {
                tracing::debug!(%host, "the link ended: {}", cause.message());
                outbox.send(Err(cause).into()).await.ok();
            }
        });
        Ok(Response::new(ReceiverStream::new(messages).map(|message| *message).boxed()))
    }

    async fn fetch_blob(&self, request: Request<BlobRange>) -> Reply<Chunks> {
        let ((leader, asker), range) = (calling_host(&request)?, request.into_inner());
        let holders: Vec<_> = leader.read(|state| {
            if !state.may_fetch(state.fleet.hosts.require(asker.as_str())?, &range.digest) {
                return Err(Status::not_found("it is not part of a public image, or of what this host's VMs need"));
            }
            let holders = state.fleet.hosts.all().filter(|host| host.inventory().blobs.contains(&range.digest));
            let holders = holders.filter(|host| host.id() != asker && leader.links.is_connected(&host.id()));
            let (providers, operators): (Vec<_>, Vec<_>) = holders.partition(|host| host.is_providers());
            Ok(if operators.is_empty() { providers } else { operators }.into_iter().map(Object::id).collect())
        })?;
        // At random, so that they share the load and a bad copy is not the only one tried.
        let choice = u64::from_le_bytes(leader.ambient.entropy()) as usize % holders.len().max(1);
        let holder = holders.get(choice).ok_or_else(|| Status::failed_precondition("no host that has it is linked"))?;
        let open = Open { target: open::Target::Blob.into(), blob: Some(range), ..Open::default() };
        leader.links.open(holder.clone(), open, stream::pending().boxed()).await.map(Response::new)
    }

    async fn fetch_disk(&self, request: Request<DiskRange>) -> Reply<Chunks> {
        let ((leader, asker), range) = (calling_host(&request)?, request.into_inner());
        let source = leader.read(|state| {
            let arrival = state.arrival_of(&range.id).filter(|task| task.host_id == asker.as_str());
            arrival.map(|task| HostId::from(&task.from_host_id))
        });
        let source = source.ok_or_else(|| Status::not_found("it is not moving to this host"))?;
        let open = Open { target: open::Target::Disk.into(), disk: Some(range), ..Open::default() };
        leader.links.open(source, open, stream::pending().boxed()).await.map(Response::new)
    }

    async fn attach(&self, request: Request<Streaming<AttachRequest>>) -> Reply<Chunks> {
        let (leader, host) = calling_host(&request)?;
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let gone = || Status::not_found("nobody waits for this stream");
        let pending = leader.links.claim(&host, &first.ticket).ok_or_else(gone)?;
        // The user's side owns `reading`. When it goes, the reply ends, and that tells the host to hang up.
        let (reading, reader_gone) = oneshot::channel::<()>();
        let to_chunk = move |message: AttachRequest| {
            let _owned = &reading;
            Chunk { data: message.data }
        };
        let from_guest = match first.error.is_empty() {
            true => Ok(messages.map_ok(to_chunk).boxed()),
            false => Err(Status::failed_precondition(bounded(&first.error, MAX_REASON_CHARS))),
        };
        pending.from_guest.send(from_guest).map_err(|_| gone())?;
        Ok(Response::new(pending.to_guest.take_until(reader_gone).boxed()))
    }
}

fn calling_host<T>(request: &Request<T>) -> Result<(Arc<Leader>, HostId), Status> {
    let host = request.extensions().get().cloned();
    Ok((leader_of(request)?, host.ok_or_else(|| Status::unauthenticated("this call needs a host's certificate"))?))
}

async fn receive(leader: &Leader, host: &HostId, inbox: Streaming<HostMessage>) -> Result<(), Status> {
    let mut batches = inbox.map_ok(Box::new).ready_chunks(MAX_REPORTS_PER_COMMAND);
    while let Some(batch) = batches.next().await {
        let (mut reports, arrival_ms) = (Vec::new(), leader.uptime_ms());
        for message in batch {
            let body = message?.body;
            leader.contacts.hear(host, arrival_ms);
            match body {
                Some(host_message::Body::Inventory(inventory)) => update(leader, host, inventory, None).await?,
                Some(host_message::Body::Report(report)) => {
                    reports.push(link_input::report(report)?);
                    if reports.iter().map(Message::encoded_len).sum::<usize>() > MAX_REPORT_BYTES_PER_COMMAND {
                        report_vms(leader, host, std::mem::take(&mut reports)).await?;
                    }
                }
                Some(host_message::Body::Storage(report)) => report_storage(leader, host, report).await?,
                Some(host_message::Body::Health(health)) => leader.links.set_health(host, link_input::health(health)?),
                Some(host_message::Body::Hello(_) | host_message::Body::Pulse(_)) | None => {}
            }
        }
        report_vms(leader, host, reports).await?;
    }
    Ok(())
}

async fn report_vms(leader: &Leader, host: &HostId, reports: Vec<VmReport>) -> Result<(), Status> {
    if leader.read(|state| reports.iter().any(|report| state.is_news(host.as_str(), report))) {
        let is_rented = leader.read(|state| state.market.meters.rented_on(host.as_str()).next().is_some());
        let heard = if is_rented { leader.contacts.of(host) } else { Vec::new() };
        leader.commit(None, Action::ReportVms(ReportVms { host_id: host.to_string(), reports, heard })).await?;
    }
    Ok(())
}

async fn report_storage(leader: &Leader, host: &HostId, mut report: StorageReport) -> Result<(), Status> {
    (report.error, report.percent) = (bounded_error(&report.error), report.percent.min(100));
    if leader.read(|state| state.task_changed_by(host.as_str(), &report).is_some()) {
        let action = Action::ReportStorage(ReportStorage { host_id: host.to_string(), report: Some(report) });
        leader.commit(None, action).await?;
    }
    Ok(())
}

/// Ends when the host has gone, has linked anew or has been removed.
async fn send(
    leader: &Leader,
    id: &HostId,
    mut opens: mpsc::Receiver<Box<Open>>,
    outbox: &Outbox,
) -> Result<(), Status> {
    let post = async |body| {
        outbox
            .send(Ok(ControllerMessage { body: Some(body) }).into())
            .await
            .map_err(|_| Status::cancelled("it has gone"))
    };
    let mut orders = leader.replica.subscribe(Topic::Orders(id.clone()));
    let mut surroundings = leader.replica.subscribe(Topic::Surroundings);
    let mut keys = leader.keys.subscribe();
    let (mut sent, mut open, mut is_first, mut has_moved) = (Sent::default(), None, true, true);
    loop {
        if has_moved {
            let now = leader.read(|state| Surroundings {
                controllers: state.fleet.controllers.all().map(|controller| controller.address().to_owned()).collect(),
                filesystems: state.storage.filesystems.all().filter(|_| !is_providers(state, id)).cloned().collect(),
                ca_pin: keys.borrow_and_update().authority.pin(),
            });
            post(controller_message::Body::Surroundings(now)).await?;
        }
        // Orders go before an open, so that a key added just now works for this very connection.
        let desired = leader.read(|state| state.fleet.hosts.get(id).map(|host| delta(state, host, &mut sent)));
        let mut desired = desired.ok_or_else(|| Status::permission_denied(HOST_LOCKED_OUT))?;
        desired.orders.iter_mut().try_for_each(|order| unseal(leader, order))?;
        let no_news = Desired { epoch: desired.epoch, counter: desired.counter, ..Desired::default() };
        if std::mem::take(&mut is_first) || desired != no_news {
            post(controller_message::Body::Desired(desired)).await?;
        }
        if let Some(open) = open {
            post(controller_message::Body::Open(open)).await?;
        }
        (open, has_moved) = tokio::select! {
            () = orders.changed() => (None, false),
            () = surroundings.changed() => (None, true),
            Ok(()) = keys.changed() => (None, true),
            open = opens.recv() => (Some(*open.ok_or_else(|| Status::unavailable("this link has been replaced"))?), false),
        };
    }
}

fn unseal(leader: &Leader, order: &mut VmOrder) -> Result<(), Status> {
    if let Some(node) = order.cluster.as_mut().and_then(|cluster| cluster.node.as_mut()) {
        let (id, secret) = bootstrap_token(leader, &order.id, order.run);
        node.token = format!("{id}.{secret}");
    }
    let (env, ca_key) = (order.job.as_mut().map(|it| &mut it.env), order.cluster.as_mut().map(|it| &mut it.ca_key));
    let secrets = [Some(&mut order.user_data), env, ca_key].into_iter().flatten();
    for secret in secrets.filter(|secret| !secret.is_empty()) {
        *secret = leader.keys().secrets.open(secret).map_err(|error| Status::internal(error.to_string()))?;
    }
    Ok(())
}

#[derive(Default)]
struct Sent {
    stock: Option<Stock>,
    vms: HashMap<String, VmOrder>,
    gpus: Vec<GpuOrder>,
    networks: Vec<Network>,
    storage: Vec<StorageOrder>,
    wants_pulse: bool,
}

/// The orders that differ from those in `sent`, which it brings up to date.
fn delta(state: &State, host: &Host, sent: &mut Sent) -> Desired {
    let vms: HashMap<_, _> = state.orders_for(host).map(|order| (order.id.clone(), order)).collect();
    let orders = vms.values().filter(|order| sent.vms.get(&order.id) != Some(order)).cloned().collect();
    let gpu_orders = host.gpu_orders.iter().filter(|order| !sent.gpus.contains(order)).cloned().collect();
    let all: Vec<_> = state.networks_for(host).collect();
    let left = sent.networks.iter().filter(|old| all.iter().all(|network| network.tenant_id != old.tenant_id));
    let emptied = left.map(|old| Network { tenant_id: old.tenant_id.clone(), ..Network::default() });
    let networks = all.iter().filter(|network| !sent.networks.contains(network)).cloned().chain(emptied).collect();
    let tasks = state.storage.tasks.on_host(&host.id).filter(|task| task.kind() != storage_order::Kind::Keep);
    let storage: Vec<_> = tasks.map(|task| task.order().clone()).collect();
    let storage_orders = storage.iter().filter(|order| !sent.storage.contains(order)).cloned().collect();
    let now = Some(Stock { has_one_tenant: state.access.tenants.all().nth(1).is_none(), ..stock_for(state, host) });
    let stock = now.clone().filter(|_| now != sent.stock);
    let is_rented = state.market.meters.rented_on(&host.id).next().is_some();
    let wants_pulse = Some(is_rented).filter(|_| is_rented != sent.wants_pulse);
    *sent = Sent { stock: now, vms, gpus: host.gpu_orders.clone(), networks: all, storage, wants_pulse: is_rented };
    let (epoch, counter) = (state.cloud.epoch, state.cloud.revision);
    Desired { epoch, counter, orders, gpu_orders, networks, storage_orders, stock, wants_pulse }
}

async fn update(
    leader: &Leader,
    id: &HostId,
    mut inventory: Inventory,
    mut holdings: Option<Holdings>,
) -> Result<(), Status> {
    leader.read(|state| link_input::check_inventory(state, id, &mut inventory, holdings.as_mut()))?;
    leader.read(|state| state.fleet.hosts.get(id).map(|host| keep_confirmed_orders(host, &mut inventory)));
    let update = UpdateHost { id: id.to_string(), inventory: Some(inventory), holdings };
    if leader.read(|state| state.is_news_of_host(&update)) {
        leader.commit(None, Action::UpdateHost(update)).await?;
    }
    Ok(())
}

/// A host that has forgotten an order for a GPU is about to get it again. Its GPU keeps its recorded condition until
/// then, so that a quarantine does not seem to end and begin anew.
fn keep_confirmed_orders(host: &Host, inventory: &mut Inventory) {
    for gpu in inventory.gpus.iter_mut().filter(|gpu| gpu.order_seen == 0) {
        let Some(recorded) = host.inventory().gpus.iter().find(|recorded| recorded.id == gpu.id) else { continue };
        if host.gpu_orders.iter().any(|order| order.gpu_id == gpu.id && order.serial == recorded.order_seen) {
            gpu.clone_from(recorded);
        }
    }
}
