//! A host with no VMs: it speaks the real protocol and does as it is told at once.
//!
//! It keeps nothing on disk. After a restart it takes its orders as the truth, so its VMs outlive the restart.

mod fleet_file;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
pub use fleet_file::parse_fleet;
use gpucloud_api::guest::shutdown_time;
use gpucloud_api::ids::HostId;
use gpucloud_api::link::vm_order::Goal;
use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{
    GpuOrder, HealthReport, Holding, Holdings, Image, Inventory, Open, VmOrder, VmReport, gpu_order,
};
use gpucloud_api::token::sha256;
use gpucloud_api::v1::gpu;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use crate::Backend;
use crate::membership::Uplink;
use crate::reports::Reports;
use crate::streams::Duplex;

pub struct SimulatedHost {
    id: HostId,
    inventory: watch::Sender<Inventory>,
    reports: Reports,
    notices: Mutex<HashMap<String, AbortHandle>>,
    /// `None` until it has had its first orders.
    vms: Mutex<Option<BTreeMap<String, Holding>>>,
}

impl SimulatedHost {
    /// Its id follows from its name, so that it is the same host at the next start.
    fn new(inventory: Inventory) -> Self {
        let entropy = *sha256(inventory.name.as_bytes()).first_chunk().expect("a digest has 32 bytes");
        Self {
            id: HostId::from_entropy(entropy),
            inventory: watch::Sender::new(inventory),
            reports: Reports::default(),
            notices: Mutex::default(),
            vms: Mutex::default(),
        }
    }

    fn enter(&self, order: &VmOrder, phase: Phase) {
        let mut vms = self.vms.lock().unwrap();
        let (vms, id) = (vms.get_or_insert_default(), order.id.clone());
        if phase == Phase::Deleted {
            vms.remove(&id);
        } else {
            let held = vms.entry(id.clone()).or_default();
            // An order without sizes is a bare goal.
            let known = held.order.take().filter(|_| order.sizes.is_none()).unwrap_or_else(|| order.clone());
            held.order = Some(VmOrder { run: order.run, ssh_keys: Vec::new(), ..known });
            held.active = phase == Phase::Running;
        }
        self.reports.post(VmReport { id, run: order.run, phase: phase.into(), ..VmReport::default() });
    }
}

impl Backend for SimulatedHost {
    fn id(&self) -> &HostId {
        &self.id
    }

    fn inventory(&self) -> Inventory {
        self.inventory.borrow().clone()
    }

    async fn inventory_change(&self, known: &Inventory) {
        self.inventory.subscribe().wait_for(|inventory| inventory != known).await.ok();
    }

    fn health(&self) -> Option<watch::Receiver<HealthReport>> {
        None
    }

    async fn ensure_gpus(&self, orders: Vec<GpuOrder>) {
        self.inventory.send_modify(|inventory| {
            for gpu in &mut inventory.gpus {
                let Some(order) = orders.iter().find(|order| order.gpu_id == gpu.id) else { continue };
                gpu.set_condition(match order.goal() {
                    gpu_order::Goal::Quarantine => gpu::State::Quarantined,
                    gpu_order::Goal::Reclaim => gpu::State::Reclaimed,
                    _ => gpu::State::Unspecified,
                });
                gpu.withheld = gpu.condition() != gpu::State::Unspecified;
                (gpu.reason, gpu.order_seen) = (order.reason.clone(), order.serial);
            }
        });
    }

    fn reports(&self) -> &Reports {
        &self.reports
    }

    fn ensure(self: &Arc<Self>, order: VmOrder) {
        let mut notices = self.notices.lock().unwrap();
        let phase = match order.goal() {
            Goal::Preempt => {
                // Like a guest that keeps working until the power button is pressed.
                let notice = Duration::from_secs(order.notice_s.into());
                let (host, id) = (self.clone(), order.id.clone());
                if !notices.contains_key(&id) {
                    self.enter(&order, Phase::Running);
                }
                let obey = async move {
                    tokio::time::sleep(notice - shutdown_time(notice)).await;
                    host.enter(&order, Phase::Stopped);
                };
                notices.entry(id).or_insert_with(|| tokio::spawn(obey).abort_handle());
                return;
            }
            Goal::Run => Phase::Running,
            Goal::Stop | Goal::Kill => Phase::Stopped,
            Goal::Delete => Phase::Deleted,
            Goal::Unspecified => return,
        };
        if let Some(notice) = notices.remove(&order.id) {
            notice.abort();
        }
        self.enter(&order, phase);
    }

    fn holdings(&self) -> Result<Option<Holdings>> {
        Ok(self.vms.lock().unwrap().as_ref().map(|vms| Holdings { vms: vms.values().cloned().collect() }))
    }

    fn supply(&self, _: &Uplink, _: Option<Image>) {}

    async fn open(&self, _: &Open) -> Result<Duplex> {
        bail!("this VM is simulated, so it has no SSH, console or log; `gpucloudd up --emulate-gpus` runs real guests")
    }
}
