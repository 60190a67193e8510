//! The guests' name server, which runs in each keeper. It resolves the tenant's VMs as `NAME` and `NAME.internal`, and
//! forwards other queries to the host's name server.
//!
//! All of a tenant's keepers on a host listen on the same address, so names resolve for as long as any of its VMs runs.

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
/// The most queries that are handled at once. Further queries are dropped.
const MAX_WAITING: usize = 256;
const MAX_DATAGRAM_BYTES: usize = 4096;

/// What the name server knows. The daemon writes it to a file, and the keepers read that file.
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
    /// Replaces the file atomically. The daemon writes the file again at each start, so it need not be synced.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let staged = path.with_extension("new");
        fs::write(&staged, serde_json::to_vec(self)?)?;
        fs::rename(staged, path)
    }

    /// Decides what to do with a DNS message. Returns `None` if the message is not a single query.
    fn resolve(&self, message: &[u8]) -> Option<Action> {
        let mut reply =
            Packet::parse(message).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?.into_reply();
        let [question] = reply.questions.as_slice() else { return None };
        let asked = question.qname.to_string().to_ascii_lowercase();
        // A reverse query names an address with its octets in reverse order.
        let reversed = asked.strip_suffix(".in-addr.arpa").and_then(|octets| octets.parse::<Ipv4Addr>().ok());
        let reversed = reversed.map(|address| Ipv4Addr::from_bits(address.to_bits().swap_bytes()));
        let reverse_match = self.addresses.iter().find(|(_, address)| Some(**address) == reversed);

        let record =
            match (self.addresses.get(asked.strip_suffix(DOMAIN).unwrap_or(&asked)), reverse_match, self.upstream) {
                (Some(address), ..) => Some((TYPE::A, RData::A((*address).into()))),
                (_, Some((name, _)), _) => Some((TYPE::PTR, RData::PTR(Name::new_unchecked(name).into()))),
                (.., Some(server)) => return Some(Action::Forward((server, PORT).into())),
                _ => None,
            };
        let code = if record.is_some() { RCODE::NoError } else { RCODE::NameError };
        // A VM's name exists for every type of query, but has an answer only for its own type.
        let record = record.filter(|(kind, _)| question.qtype == QTYPE::TYPE(*kind));
        reply.answers =
            Vec::from_iter(record.map(|(_, data)| ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_S, data)));
        reply.name_servers.clear();
        reply.additional_records.clear();
        *reply.rcode_mut() = code;
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.build_bytes_vec().ok().map(Action::Reply)
    }
}

struct Server {
    file: PathBuf,
    /// The names, with the modification time and the inode that their file had when it was read.
    loaded: Mutex<(Option<(SystemTime, u64)>, Names)>,
    waiting: Arc<Semaphore>,
}

impl Server {
    fn resolve(&self, message: &[u8]) -> Option<Action> {
        let (version, names) = &mut *self.loaded.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let now = self.file.metadata().ok().and_then(|file| Some((file.modified().ok()?, file.ino())));
        if now != *version {
            *names = serde_json::from_slice(&fs::read(&self.file).ok()?).ok()?;
            *version = now;
        }
        names.resolve(message)
    }

    /// Handles one query in the background, unless too many are being handled already.
    fn spawn(&self, work: impl Future<Output = io::Result<()>> + Send + 'static) {
        if let Ok(permit) = self.waiting.clone().try_acquire_owned() {
            tokio::spawn(async move {
                timeout(TIMEOUT, work).await.ok();
                drop(permit);
            });
        }
    }

    async fn serve_udp(self: Arc<Self>, socket: Arc<UdpSocket>) {
        loop {
            let mut message = Vec::with_capacity(MAX_DATAGRAM_BYTES);
            let Ok((_, client)) = socket.recv_buf_from(&mut message).await else { continue };
            let server = self.clone();
            let socket = socket.clone();
            self.spawn(async move {
                match server.resolve(&message) {
                    Some(Action::Reply(reply)) => message = reply,
                    Some(Action::Forward(upstream)) => {
                        let upstream_socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
                        upstream_socket.connect(upstream).await?;
                        upstream_socket.send(&message).await?;
                        message.clear();
                        upstream_socket.recv_buf(&mut message).await?;
                    }
                    None => return Ok(()),
                }
                socket.send_to(&message, client).await.map(drop)
            });
        }
    }

    async fn serve_tcp(self: Arc<Self>, listener: TcpListener) {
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
                            let mut upstream_socket = TcpStream::connect(upstream).await?;
                            write_framed(&mut upstream_socket, &message).await?;
                            read_framed(&mut upstream_socket).await?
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

/// Starts the name server in the background. It answers from the [`Names`] in `file`.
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
    tokio::spawn(server.clone().serve_udp(UdpSocket::from_std(datagrams.into())?.into()));
    tokio::spawn(server.serve_tcp(TcpListener::from_std(streams.into())?));
    Ok(())
}
