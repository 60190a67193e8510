//! Bounds what those who have not signed in can make a controller hold.
//!
//! A connection is a stranger's until it shows a known machine's certificate or a valid token. Until then it runs up a
//! cost, which is a generous estimate of the memory that it takes. When strangers cost too much or have too many
//! connections, the address that costs most loses its oldest connection. A newcomer therefore always gets in.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;

const MAX_BYTES_IN_ALL: usize = 96 << 20;
const MAX_BYTES_PER_ADDRESS: usize = 32 << 20;
const BYTES_PER_CONNECTION: usize = 8 << 10;
/// The buffers of TLS and HTTP.
pub const BYTES_PER_SESSION: usize = 64 << 10;
pub const BYTES_PER_REQUEST: usize = 32 << 10;
/// What is received is copied and indexed on its way to a handler.
const BYTES_PER_RECEIVED_BYTE: usize = 4;

#[derive(Default)]
struct Address {
    cost: usize,
    /// By their numbers, so the oldest comes first. Each has its cost, and the signal that ends it.
    connections: BTreeMap<u64, (usize, Arc<Notify>)>,
}

#[derive(Default)]
struct Costs {
    addresses: HashMap<IpAddr, Address>,
    by_cost: BTreeSet<(usize, IpAddr)>,
    total_cost: usize,
    connections: usize,
    /// Half of the process's descriptors. The rest stays for controllers, hosts, users and files.
    max_connections: usize,
}

impl Costs {
    fn change(&mut self, ip: IpAddr, change: impl FnOnce(&mut Address)) {
        let mut address = self.addresses.remove(&ip).unwrap_or_default();
        self.by_cost.remove(&(address.cost, ip));
        self.total_cost -= address.cost;
        self.connections -= address.connections.len();
        change(&mut address);
        self.total_cost += address.cost;
        self.connections += address.connections.len();
        if !address.connections.is_empty() {
            self.by_cost.insert((address.cost, ip));
            self.addresses.insert(ip, address);
        }
    }
}

#[derive(Default)]
pub struct Strangers {
    costs: Mutex<Costs>,
    last_number: AtomicU64,
}

impl Strangers {
    pub fn admit(self: &Arc<Self>, ip: IpAddr) -> Arc<Visitor> {
        // One IPv6 machine commonly has a whole /64.
        let ip = match ip.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        };
        let number = self.last_number.fetch_add(1, Ordering::Relaxed);
        let visitor = Visitor { strangers: self.clone(), ip, number, eviction: Arc::default(), is_known: false.into() };
        let connection = (0, visitor.eviction.clone());
        let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        let mut costs = self.costs.lock().unwrap();
        costs.max_connections = descriptors / 2;
        costs.change(ip, |address| drop(address.connections.insert(number, connection)));
        drop(costs);
        visitor.charge(BYTES_PER_CONNECTION);
        visitor.into()
    }

    fn evict_excess(&self, costs: &mut Costs) {
        while let Some(&(cost, ip)) = costs.by_cost.last()
            && (cost > MAX_BYTES_PER_ADDRESS
                || costs.total_cost > MAX_BYTES_IN_ALL
                || costs.connections > costs.max_connections)
        {
            costs.change(ip, |address| {
                if let Some((_, (cost, eviction))) = address.connections.pop_first() {
                    address.cost -= cost;
                    eviction.notify_one();
                }
            });
        }
    }
}

/// One connection.
pub struct Visitor {
    strangers: Arc<Strangers>,
    ip: IpAddr,
    number: u64,
    eviction: Arc<Notify>,
    is_known: AtomicBool,
}

impl Visitor {
    pub fn is_stranger(&self) -> bool {
        !self.is_known.load(Ordering::Relaxed)
    }

    pub fn charge(&self, bytes: usize) {
        if !self.is_stranger() {
            return;
        }
        let mut costs = self.strangers.costs.lock().unwrap();
        costs.change(self.ip, |address| {
            if let Some((cost, _)) = address.connections.get_mut(&self.number) {
                *cost += bytes;
                address.cost += bytes;
            }
        });
        self.strangers.evict_excess(&mut costs);
    }

    /// It has shown who it is, and no longer counts as a stranger.
    pub fn recognise(&self) {
        if !self.is_known.swap(true, Ordering::Relaxed) {
            self.strangers.costs.lock().unwrap().change(self.ip, |address| {
                address.cost -= address.connections.remove(&self.number).map_or(0, |(cost, _)| cost);
            });
        }
    }

    /// Runs `work`, unless the connection is evicted first.
    pub async fn unless_evicted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.eviction.notified() => None,
            outcome = work => Some(outcome),
        }
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        self.recognise();
    }
}

/// A socket that charges its visitor for what it receives.
pub struct MeteredSocket {
    pub tcp: TcpStream,
    pub visitor: Arc<Visitor>,
}

impl AsyncRead for MeteredSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.tcp).poll_read(context, buffer);
        self.visitor.charge((buffer.filled().len() - before) * BYTES_PER_RECEIVED_BYTE);
        outcome
    }
}

impl AsyncWrite for MeteredSocket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.tcp.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}
