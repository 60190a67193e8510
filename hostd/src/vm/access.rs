//! How the rest of the daemon reaches a VM: giving it orders, and opening SSH, its console or its log.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpucloud_api::link::vm_order::Goal;
use gpucloud_api::link::{VmOrder, open::Target};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;

use super::agent::Confirmed;
use super::{Facilities, Vm};
use crate::keeper::{self, CONSOLE_LOG, CONSOLE_SOCKET, log};
use crate::storage::VmDir;
use crate::stored::Active;
use crate::streams::Duplex;

const SSH_PORT: u16 = 22;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Handle {
    dir: VmDir,
    host: Arc<Facilities>,
    orders: watch::Sender<Option<VmOrder>>,
    live: watch::Receiver<Option<Active>>,
    confirmed: watch::Receiver<Confirmed>,
    visits: watch::Sender<()>,
}

impl Handle {
    pub(super) fn new(vm: &Vm, orders: watch::Sender<Option<VmOrder>>) -> Self {
        let (live, confirmed) = (vm.live.subscribe(), vm.confirmed.subscribe());
        Self { dir: vm.dir.clone(), host: vm.host.clone(), orders, live, confirmed, visits: vm.visits.clone() }
    }

    pub fn order(&self, order: VmOrder) {
        self.orders.send_replace(Some(order));
    }

    /// Whether the VM's task has ended, which it does on deletion.
    pub fn is_gone(&self) -> bool {
        self.orders.is_closed()
    }

    pub async fn until_gone(&self) {
        self.orders.closed().await;
    }

    pub async fn open(mut self, target: Target) -> Result<Duplex> {
        match target {
            Target::Ssh => {
                let run = self.running().await?;
                // A guest whose agent is broken may still accept the keys that it has.
                let keys = self.orders.borrow().as_ref().map(|order| order.ssh_keys.clone());
                timeout(PATIENCE, self.confirmed.wait_for(|confirmed| confirmed.ssh_keys == keys)).await.ok();
                let connected = timeout(PATIENCE, self.connect_ssh(&run)).await.unwrap_or_else(|late| Err(late.into()));
                connected.map(Duplex::new).context("the guest's SSH server does not answer; try `gcloudctl vm console`")
            }
            Target::Console => {
                self.running().await?;
                Ok(Duplex::new(self.dir.connect(CONSOLE_SOCKET).await.context("cannot open the console")?))
            }
            Target::Log | Target::FollowLog => Ok(self.read_log(target == Target::FollowLog)),
            Target::Unspecified | Target::Blob | Target::Disk => bail!("this host does not know that kind of stream"),
        }
    }

    async fn running(&mut self) -> Result<Active> {
        self.visits.send_replace(());
        let live = timeout(PATIENCE, self.live.wait_for(Option::is_some)).await;
        live.ok().and_then(|live| live.ok()?.clone()).context("the guest has not begun to boot; try again shortly")
    }

    async fn connect_ssh(&self, run: &Active) -> Result<TcpStream> {
        let stream = match run.routed {
            true => self.host.networks.connect(run, SSH_PORT).await?,
            false => {
                let port: u16 = std::fs::read_to_string(self.dir.file(keeper::SSH_PORT))?.parse()?;
                TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?
            }
        };
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    fn read_log(self, follow: bool) -> Duplex {
        let (near, mut far) = tokio::io::duplex(64 << 10);
        tokio::spawn(async move {
            let is_to_run = || self.orders.borrow().as_ref().is_some_and(|order| order.goal() == Goal::Run);
            let more = || follow && (self.live.borrow().is_some() || is_to_run());
            // A failure means that the reader has gone.
            log::copy(&self.dir.file(CONSOLE_LOG), &mut far, more).await.ok();
        });
        Duplex::new(near)
    }
}
