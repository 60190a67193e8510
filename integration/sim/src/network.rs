//! The simulated connections between machines. Like TCP connections they deliver in order, stall while a cable is cut,
//! and break after a while, at one end sooner than at the other.
//!
//! turmoil is not used, because this network must cut a single direction and freeze a machine.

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

use crate::random;

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// The steps of silence after which the client and the server give up, as their pings would make them do.
const SILENCE_LIMIT_STEPS: [u64; 2] = [400, 2000];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

type Delivery = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct NetState {
    pub step: u64,
    /// The directions in which nothing is delivered, each as the sending machine and the receiving machine.
    pub cut: BTreeSet<(usize, usize)>,
    pub max_delay_steps: usize,
    /// The running controllers, by machine.
    pub listeners: BTreeMap<usize, (Handle, Controller)>,
    /// These machines neither send nor answer.
    pub frozen: BTreeSet<usize>,
    connections: Vec<Arc<Connection>>,
}

#[derive(Clone, Default)]
pub struct Net(pub Arc<Mutex<NetState>>);

struct Connection {
    machines: [usize; 2],
    /// The deliveries in flight, by the end that sent them, with the steps that each has yet to wait.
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

    /// Closes a machine's connections. The other ends learn of that at once, as after `kill -9`, unless a cable is cut.
    pub fn crash(&self, machine: usize) {
        let (listener, connections) = {
            let mut net_state = self.0.lock().unwrap();
            (net_state.listeners.remove(&machine), net_state.connections.clone())
        };
        drop(listener);
        for connection in connections {
            for end in 0..2 {
                if connection.machines[end] == machine {
                    connection.hang_up(end);
                }
            }
        }
    }

    /// Delivers what is due, and breaks the connections that have been silent for too long.
    pub fn step(&self) {
        let (connections, cut, frozen, step) = {
            let mut net_state = self.0.lock().unwrap();
            net_state.step += 1;
            net_state.connections.retain(|connection| {
                Arc::strong_count(connection) > 1 && !connection.broken.iter().all(|end| *end.borrow())
            });
            (net_state.connections.clone(), net_state.cut.clone(), net_state.frozen.clone(), net_state.step)
        };
        for connection in connections {
            let [a, b] = connection.machines;
            let is_open = [(a, b), (b, a)].map(|direction| !cut.contains(&direction));
            let mut last_heard = connection.last_heard.lock().unwrap();
            if is_open == [true; 2] && !frozen.contains(&a) && !frozen.contains(&b) {
                *last_heard = step;
            }
            for end in [CLIENT, SERVER] {
                if step - *last_heard == SILENCE_LIMIT_STEPS[end] {
                    connection.hang_up(end);
                }
                let due: Vec<_> = {
                    let mut queue = connection.queues[end].lock().unwrap();
                    queue.iter_mut().for_each(|(wait, _)| *wait = wait.saturating_sub(1));
                    let count = queue.iter().take_while(|(wait, _)| is_open[end] && *wait == 0).count();
                    queue.drain(..count).collect()
                };
                for (_, deliver) in due {
                    deliver();
                }
            }
        }
    }
}

fn broken_connection_error() -> Status {
    Status::unavailable("the simulated connection broke")
}

impl Connection {
    fn send(&self, from: usize, delivery: impl FnOnce() + Send + 'static) {
        let delay = random::below(self.net.0.lock().unwrap().max_delay_steps + 1);
        if !*self.broken[from].borrow() {
            self.queues[from].lock().unwrap().push_back((delay, Box::new(delivery)));
        }
    }

    fn hang_up(&self, end: usize) {
        let other = self.broken[1 - end].clone();
        self.send(end, move || _ = other.send_replace(true));
        self.broken[end].send_replace(true);
    }

    /// Awaits `work`, or returns `None` if this end of the connection breaks first.
    async fn unless_broken<T>(&self, end: usize, work: impl Future<Output = T>) -> Option<T> {
        let mut broken = self.broken[end].subscribe();
        tokio::select! {
            biased;
            true = async { broken.wait_for(|broken| *broken).await.is_ok() } => None,
            done = work => Some(done),
        }
    }

    /// Returns the body that the other end reads, and the future that sends `body`. Dropping either of them ends the
    /// other.
    fn stream_body(self: &Arc<Self>, from: usize, mut body: Body) -> (Body, impl Future<Output = ()> + use<>) {
        let (frames, arrived) = mpsc::unbounded_channel::<Option<Frame<Bytes>>>();
        let received = stream::try_unfold((self.clone(), arrived), move |(connection, mut arrived)| async move {
            let frame = connection
                .unless_broken(1 - from, arrived.recv())
                .await
                .flatten()
                .ok_or_else(broken_connection_error)?;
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
                let frames = frames.clone();
                let is_last = frame.is_none();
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
        let (head, body) = request.into_parts();
        let (runtime, service) = server.clone();
        let connection = self.clone();
        let (body, pump) = self.stream_body(CLIENT, body);
        let (answer, answered) = oneshot::channel();
        let serve = async move {
            let response = connection.unless_broken(SERVER, service.send(http::Request::from_parts(head, body))).await;
            let Some(Ok(response)) = response else { return };
            let (head, body) = response.into_parts();
            let (body, pump) = connection.stream_body(SERVER, body);
            connection.send(SERVER, move || drop(answer.send(http::Response::from_parts(head, body))));
            pump.await;
        };
        self.send(CLIENT, move || drop(runtime.spawn(serve)));
        tokio::spawn(pump);
        let connection = self.clone();
        Box::pin(async move {
            connection.unless_broken(CLIENT, answered).await.and_then(Result::ok).ok_or_else(broken_connection_error)
        })
    }
}

/// One machine's access to the simulated network.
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
        let net = self.net.clone();
        let from = self.machine;
        let certificate = credentials.certificate.get();
        let to = (0..).find(|machine| endpoint(*machine) == address).unwrap();
        let open = async move {
            loop {
                tokio::time::sleep(Duration::from_millis(20)).await;
                let mut net_state = net.0.lock().unwrap();
                if net_state.cut.contains(&(from, to))
                    || net_state.cut.contains(&(to, from))
                    || net_state.frozen.contains(&to)
                {
                    continue;
                }
                let (runtime, controller) =
                    net_state.listeners.get(&to).ok_or_else(|| Status::unavailable("refused"))?;
                let server =
                    (runtime.clone(), controller.channel(certificate.as_ref().map(|key| key.cert[0].as_ref())));
                let connection = Arc::new(Connection {
                    machines: [from, to],
                    queues: Default::default(),
                    broken: Default::default(),
                    last_heard: net_state.step.into(),
                    net: net.clone(),
                });
                net_state.connections.push(connection.clone());
                return Ok(Channel::new(&endpoint(to), move |request| connection.call(&server, request)));
            }
        };
        Box::pin(async {
            tokio::time::timeout(CONNECT_TIMEOUT, open).await.unwrap_or_else(|_| Err(broken_connection_error()))
        })
    }
}
