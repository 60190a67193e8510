//! Connections between machines. Like TCP's they deliver in order, stall while a cable is cut, and break after a while,
//! at one end sooner than at the other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream;
use gpucloud_client::{Channel, Credentials, Network, Purpose};
use gpucloud_controlplane::Controller;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tonic::Status;
use tonic::body::Body;

use crate::chance;

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// The steps of silence after which each end gives up, as its pings would have it.
const PATIENCE: [u64; 2] = [400, 2000];
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);

type Delivery = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Wires {
    pub step: u64,
    /// From and to.
    pub cut: BTreeSet<(usize, usize)>,
    pub max_delay_steps: usize,
    /// By machine.
    pub listeners: BTreeMap<usize, (Handle, Controller)>,
    /// These neither send nor answer.
    pub frozen: BTreeSet<usize>,
    connections: Vec<Arc<Connection>>,
}

#[derive(Clone, Default)]
pub struct Net(pub Arc<Mutex<Wires>>);

struct Connection {
    machines: [usize; 2],
    /// By the end that sent them, with the steps that each has yet to wait.
    queues: [Mutex<VecDeque<(usize, Delivery)>>; 2],
    broken: [watch::Sender<bool>; 2],
    last_heard: Mutex<u64>,
    net: Net,
}

pub fn endpoint(machine: usize) -> String {
    format!("m{machine}:7443")
}

impl Net {
    pub fn port(&self, machine: usize) -> Arc<dyn Network> {
        Arc::new(Port { net: self.clone(), machine })
    }

    /// The other ends learn of it at once, as after `kill -9`, unless a cable is cut.
    pub fn crash(&self, machine: usize) {
        let (listener, connections) = {
            let mut wires = self.0.lock().unwrap();
            (wires.listeners.remove(&machine), wires.connections.clone())
        };
        drop(listener);
        for connection in connections {
            (0..2).filter(|end| connection.machines[*end] == machine).for_each(|end| connection.hang_up(end));
        }
    }

    pub fn step(&self) {
        let (connections, cut, frozen, step) = {
            let mut wires = self.0.lock().unwrap();
            wires.step += 1;
            wires.connections.retain(|it| Arc::strong_count(it) > 1 && !it.broken.iter().all(|end| *end.borrow()));
            (wires.connections.clone(), wires.cut.clone(), wires.frozen.clone(), wires.step)
        };
        for connection in connections {
            let [a, b] = connection.machines;
            let is_open = [(a, b), (b, a)].map(|way| !cut.contains(&way));
            let mut last_heard = connection.last_heard.lock().unwrap();
            if is_open == [true; 2] && !frozen.contains(&a) && !frozen.contains(&b) {
                *last_heard = step;
            }
            for end in [CLIENT, SERVER] {
                if step - *last_heard == PATIENCE[end] {
                    connection.hang_up(end);
                }
                let due: Vec<_> = {
                    let mut queue = connection.queues[end].lock().unwrap();
                    queue.iter_mut().for_each(|(wait, _)| *wait = wait.saturating_sub(1));
                    let count = queue.iter().take_while(|(wait, _)| is_open[end] && *wait == 0).count();
                    queue.drain(..count).collect()
                };
                due.into_iter().for_each(|(_, deliver)| deliver());
            }
        }
    }
}

fn lost() -> Status {
    Status::unavailable("the simulated connection broke")
}

impl Connection {
    fn send(&self, from: usize, delivery: impl FnOnce() + Send + 'static) {
        let delay = chance::below(self.net.0.lock().unwrap().max_delay_steps + 1);
        if !*self.broken[from].borrow() {
            self.queues[from].lock().unwrap().push_back((delay, Box::new(delivery)));
        }
    }

    fn hang_up(&self, end: usize) {
        let other = self.broken[1 - end].clone();
        self.send(end, move || _ = other.send_replace(true));
        self.broken[end].send_replace(true);
    }

    /// `None` if the connection breaks first.
    async fn unless_broken<T>(&self, end: usize, work: impl Future<Output = T>) -> Option<T> {
        let mut broken = self.broken[end].subscribe();
        tokio::select! {
            biased;
            true = async { broken.wait_for(|broken| *broken).await.is_ok() } => None,
            done = work => Some(done),
        }
    }

    /// What the other end reads of `body`, and the work of sending it. Dropping the one ends the other.
    fn carry(self: &Arc<Self>, from: usize, mut body: Body) -> (Body, impl Future<Output = ()> + use<>) {
        let (frames, arrived) = mpsc::unbounded_channel::<Option<Frame<Bytes>>>();
        let received = stream::try_unfold((self.clone(), arrived), move |(connection, mut arrived)| async move {
            let frame = connection.unless_broken(1 - from, arrived.recv()).await.flatten().ok_or_else(lost)?;
            Ok::<_, Status>(frame.map(|frame| (frame, (connection, arrived))))
        });
        let connection = self.clone();
        let pump = async move {
            loop {
                let next = tokio::select! {
                    next = connection.unless_broken(from, body.frame()) => next,
                    () = frames.closed() => return,
                };
                let Some(Ok(frame)) = next.map(Option::transpose) else { break };
                let (frames, is_last) = (frames.clone(), frame.is_none());
                connection.send(from, move || drop(frames.send(frame)));
                if is_last {
                    return;
                }
            }
            // The other end goes on waiting until it learns for itself that the connection is gone.
            let reset = frames.clone();
            connection.send(from, move || drop(reset));
            if *connection.broken[from].borrow() {
                frames.closed().await;
            }
        };
        (Body::new(StreamBody::new(Box::pin(received))), pump)
    }

    fn call(self: &Arc<Self>, server: &(Handle, Channel), request: http::Request<Body>) -> gpucloud_client::Reply {
        let ((head, body), (runtime, service), connection) = (request.into_parts(), server.clone(), self.clone());
        let ((body, pump), (answer, answered)) = (self.carry(CLIENT, body), oneshot::channel());
        let serve = async move {
            let response = connection.unless_broken(SERVER, service.send(http::Request::from_parts(head, body))).await;
            let Some(Ok(response)) = response else { return };
            let (head, body) = response.into_parts();
            let (body, pump) = connection.carry(SERVER, body);
            connection.send(SERVER, move || drop(answer.send(http::Response::from_parts(head, body))));
            pump.await;
        };
        self.send(CLIENT, move || drop(runtime.spawn(serve)));
        tokio::spawn(pump);
        let connection = self.clone();
        Box::pin(async move { connection.unless_broken(CLIENT, answered).await.and_then(Result::ok).ok_or_else(lost) })
    }
}

struct Port {
    net: Net,
    machine: usize,
}

impl Network for Port {
    fn connect(
        &self,
        address: &str,
        credentials: &Credentials,
        _: Purpose,
    ) -> BoxFuture<'static, Result<Channel, Status>> {
        let (net, from, certificate) = (self.net.clone(), self.machine, credentials.certificate.get());
        let to = (0..).find(|machine| endpoint(*machine) == address).unwrap();
        let open = async move {
            loop {
                tokio::time::sleep(Duration::from_millis(20)).await;
                let mut wires = net.0.lock().unwrap();
                if wires.cut.contains(&(from, to)) || wires.cut.contains(&(to, from)) || wires.frozen.contains(&to) {
                    continue;
                }
                let (runtime, controller) = wires.listeners.get(&to).ok_or_else(|| Status::unavailable("refused"))?;
                let server = (runtime.clone(), controller.channel(certificate.as_ref().map(|it| it.cert[0].as_ref())));
                let connection = Arc::new(Connection {
                    machines: [from, to],
                    queues: Default::default(),
                    broken: Default::default(),
                    last_heard: wires.step.into(),
                    net: net.clone(),
                });
                wires.connections.push(connection.clone());
                return Ok(Channel::new(&endpoint(to), move |request| connection.call(&server, request)));
            }
        };
        Box::pin(async { tokio::time::timeout(CONNECT_PATIENCE, open).await.unwrap_or_else(|_| Err(lost())) })
    }
}
