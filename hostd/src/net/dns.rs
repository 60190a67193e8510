//! The guests' name server. It knows the tenant's VMs, as `NAME` and `NAME.internal`, and asks the host's server the rest.
//!
//! All of a tenant's keepers on a host share its address, so names resolve for as long as any VM runs.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use gpucloud_common::guest::RESOLVER;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

const PORT: u16 = 53;
const DOMAIN: &str = ".internal";
const TTL_S: u32 = 5;
const TIMEOUT: Duration = Duration::from_secs(10);
/// Further questions are dropped.
const MAX_WAITING: usize = 256;
const MAX_DATAGRAM_BYTES: usize = 4096;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Names {
    pub addresses: BTreeMap<String, Ipv4Addr>,
    pub upstream: Option<Ipv4Addr>,
}

enum Action {
    Reply(Vec<u8>),
    Forward(SocketAddr),
}

impl Names {
    /// It is made again at each start, so it need not be durable.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let staged = path.with_extension("new");
        fs::write(&staged, serde_json::to_vec(self)?)?;
        fs::rename(staged, path)
    }

    /// `None` for what is not a question.
    fn resolve(&self, message: &[u8]) -> Option<Action> {
        let mut reply =
            Packet::parse(message).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?.into_reply();
        let [question] = reply.questions.as_slice() else { return None };
        let asked = question.qname.to_string().to_ascii_lowercase();
        let reversed = asked.strip_suffix(".in-addr.arpa").and_then(|octets| octets.parse::<Ipv4Addr>().ok());
        let reversed = reversed.map(|address| Ipv4Addr::from_bits(address.to_bits().swap_bytes()));
        let owner = self.addresses.iter().find(|(_, address)| Some(**address) == reversed);

        let record = match (self.addresses.get(asked.strip_suffix(DOMAIN).unwrap_or(&asked)), owner, self.upstream) {
            (Some(address), ..) => Some((TYPE::A, RData::A((*address).into()))),
            (_, Some((name, _)), _) => Some((TYPE::PTR, RData::PTR(Name::new_unchecked(name).into()))),
            (.., Some(server)) => return Some(Action::Forward((server, PORT).into())),
            _ => None,
        };
        let code = if record.is_some() { RCODE::NoError } else { RCODE::NameError };
        let record = record.filter(|(kind, _)| question.qtype == QTYPE::TYPE(*kind));
        reply.answers =
            Vec::from_iter(record.map(|(_, data)| ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_S, data)));
        reply.name_servers = Vec::new();
        reply.additional_records = Vec::new();
        *reply.rcode_mut() = code;
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.build_bytes_vec().ok().map(Action::Reply)
    }
}

struct Server {
    file: PathBuf,
    /// With the time and the inode of the file as it was read.
    loaded: Mutex<(Option<(SystemTime, u64)>, Names)>,
    waiting: Arc<Semaphore>,
}

impl Server {
    fn resolve(&self, message: &[u8]) -> Option<Action> {
        let (version, names) = &mut *self.loaded.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let now = self.file.metadata().ok().and_then(|file| Some((file.modified().ok()?, file.ino())));
        if now != *version {
            *version = now;
            *names = serde_json::from_slice(&fs::read(&self.file).ok()?).ok()?;
        }
        names.resolve(message)
    }

    fn spawn(&self, work: impl Future<Output = io::Result<()>> + Send + 'static) {
        if let Ok(permit) = self.waiting.clone().try_acquire_owned() {
            tokio::spawn(async move { (timeout(TIMEOUT, work).await.ok(), drop(permit)) });
        }
    }

    async fn serve_datagrams(self: Arc<Self>, socket: Arc<UdpSocket>) {
        loop {
            let mut message = Vec::with_capacity(MAX_DATAGRAM_BYTES);
            let Ok((_, client)) = socket.recv_buf_from(&mut message).await else { continue };
            let server = self.clone();
            let socket = socket.clone();
            self.spawn(async move {
                match server.resolve(&message) {
                    Some(Action::Reply(reply)) => message = reply,
                    Some(Action::Forward(upstream)) => {
                        let onward = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
                        onward.connect(upstream).await?;
                        onward.send(&message).await?;
                        message.clear();
                        onward.recv_buf(&mut message).await?;
                    }
                    None => return Ok(()),
                }
                socket.send_to(&message, client).await.map(drop)
            });
        }
    }

    async fn serve_streams(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((mut client, _)) = listener.accept().await else {
                sleep(TIMEOUT).await;
                continue;
            };
            let server = self.clone();
            self.spawn(async move {
                loop {
                    let message = read_framed(&mut client).await?;
                    let reply = match server.resolve(&message) {
                        Some(Action::Reply(reply)) => reply,
                        Some(Action::Forward(upstream)) => {
                            let mut onward = TcpStream::connect(upstream).await?;
                            write_framed(&mut onward, &message).await?;
                            read_framed(&mut onward).await?
                        }
                        None => return Ok(()),
                    };
                    write_framed(&mut client, &reply).await?;
                }
            });
        }
    }
}

async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

pub fn serve(file: &Path) -> io::Result<()> {
    let bind = |kind| {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, kind, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_reuseport(&socket, true)?;
        rustix::net::bind(&socket, &SocketAddrV4::new(RESOLVER, PORT)).map(|()| socket)
    };
    let datagrams = bind(SocketType::DGRAM)?;
    let streams = bind(SocketType::STREAM)?;
    rustix::net::listen(&streams, 64)?;
    let waiting = Semaphore::new(MAX_WAITING).into();
    let server = Arc::new(Server { file: file.to_owned(), loaded: Mutex::default(), waiting });
    tokio::spawn(server.clone().serve_datagrams(UdpSocket::from_std(datagrams.into())?.into()));
    tokio::spawn(server.serve_streams(TcpListener::from_std(streams.into())?));
    Ok(())
}
