//! A stand-in for the world around a sandbox: a LAN machine that is also its name server, and a public web server.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::PathBuf;
use std::sync::mpsc;
use std::{fs, thread};

use crate::Sandbox;
use crate::sandbox::{isolate, shell};

pub struct Outside;

impl Outside {
    /// The sandbox has this address on the LAN.
    pub const HOST: &str = "192.168.77.1";
    pub const LAN_MACHINE: &str = "192.168.77.2";
    /// Every name resolves to this address, which is from a range that is reserved for documentation.
    pub const PUBLIC_SERVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

    /// Connects the sandbox to the LAN. All three addresses then serve the sandbox's directory `www` on port 80.
    pub fn start_around(sandbox: &Sandbox) {
        let host = Self::HOST;
        let lan = Self::LAN_MACHINE;
        let public = Self::PUBLIC_SERVER;
        let www = sandbox.path("www");
        let sandbox_thread = rustix::thread::gettid().as_raw_nonzero();
        let (ready, is_ready) = mpsc::channel();
        thread::spawn({
            let www = www.clone();
            move || {
                isolate();
                shell(&format!(
                    "ip link add wire up type veth peer name lan netns {sandbox_thread}
                     ip address add {lan}/24 dev wire
                     ip address add {public}/32 dev lo"
                ));
                serve_files(www);
                let socket = UdpSocket::bind((lan, 53)).unwrap();
                ready.send(()).unwrap();
                serve_dns(&socket);
            }
        });
        is_ready.recv().unwrap();
        sandbox.sh(&format!(
            "ip address add {host}/24 dev lan
             ip link set lan up
             ip route add {public} via {lan}
             mkdir -p www
             echo nameserver {lan} >resolv.conf
             mount --bind resolv.conf /etc/resolv.conf"
        ));
        serve_files(www);
    }

    /// Makes the sandbox the router, the name server and the public server of [`Machines`](crate::Machines) on a LAN.
    /// Returns the sandbox's address on the LAN, which serves `www` too.
    pub fn start_as_router(sandbox: &Sandbox) -> &'static str {
        let router = "10.9.0.254";
        let public = Self::PUBLIC_SERVER;
        sandbox.sh(&format!(
            "ip address add {public}/32 dev lo; mkdir -p www
             echo nameserver {router} >resolv.conf; mount --bind resolv.conf /etc/resolv.conf
             for machine in $(ls /run/netns); do ip -n $machine route add default via {router}; done"
        ));
        serve_files(sandbox.path("www"));
        let socket = UdpSocket::bind((router, 53)).unwrap();
        thread::spawn(move || serve_dns(&socket));
        router
    }
}

fn serve_files(root: PathBuf) {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let name = head.first().and_then(|line| line.split(' ').nth(1)?.rsplit('/').next()).unwrap_or_default();
            let (status, body) =
                fs::read(root.join(name)).map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
            let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
            stream.write_all(&[head.as_bytes(), &body].concat()).ok();
        }
    });
}

/// Answers every DNS query for an IPv4 address with the public server's address.
fn serve_dns(socket: &UdpSocket) {
    const HEADER: usize = 12;
    let mut query = [0; 512];
    while let Ok((_, asker)) = socket.recv_from(&mut query) {
        let name_end = HEADER + query[HEADER..].iter().position(|byte| *byte == 0).unwrap() + 1;
        let wants_ipv4 = query[name_end..name_end + 2] == [0, 1];
        let mut reply = query[..name_end + 4].to_vec();
        // The header announces a recursive answer with one question, and one record or none.
        reply[2..HEADER].copy_from_slice(&[0x81, 0x80, 0, 1, 0, wants_ipv4.into(), 0, 0, 0, 0]);
        if wants_ipv4 {
            // The record has the question's name, type A, class IN, a lifetime of 60 seconds, and four bytes of data.
            reply.extend([0xc0, HEADER as u8, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]);
            reply.extend(Outside::PUBLIC_SERVER.octets());
        }
        socket.send_to(&reply, asker).ok();
    }
}
