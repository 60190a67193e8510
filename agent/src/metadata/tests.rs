//! Tests the metadata service over a real socket on loopback.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use super::*;

const NOTICE: Notice = Notice { deadline_unix_s: 1_767_323_045, deletes: false };
const GOOGLE: &str = "Metadata-Flavor: Google\r\n";

fn start_server() -> (Arc<Metadata>, SocketAddr) {
    let loopback = Ipv4Addr::LOCALHOST;
    let metadata = Arc::new(Metadata::new(BootConfig {
        vm_id: "vm_1".into(),
        name: "box".into(),
        instance_type: "t4x1".into(),
        spot: true,
        address: loopback,
        prefix_length: 8,
        gateway: loopback,
        resolver: loopback,
        mtu: 1500,
        lan: false,
        vsock: false,
        shares: Vec::new(),
        imported: false,
        gpus: Default::default(),
        is_scrub_vm: false,
        may_suspend: false,
    }));
    let listener = TcpListener::bind((loopback, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    metadata.clone().spawn(listener);
    (metadata, address)
}

fn send(address: SocketAddr, request: &str, headers: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n").as_bytes()).unwrap();
    stream
}

/// Returns the response's status, head and body.
fn receive(mut stream: TcpStream) -> (u16, String, String) {
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), head.to_owned(), body.to_owned())
}

#[test]
fn the_ec2_notice_appears_only_once_given() {
    let (metadata, address) = start_server();
    let get = |path| receive(send(address, &format!("GET /latest/meta-data/{path}"), ""));
    assert_eq!(get("spot/instance-action").0, 404);
    assert_eq!(get("events/maintenance/scheduled").2, "[]");
    metadata.give_notice(NOTICE);
    assert_eq!(get("spot/instance-action").2, r#"{"action":"stop","time":"2026-01-02T03:04:05Z"}"#);
    assert_eq!(get("spot/termination-time").0, 404);
    metadata.give_notice(Notice { deletes: true, ..NOTICE });
    assert_eq!(get("spot/termination-time").2, "2026-01-02T03:04:05Z");
}

#[test]
fn ec2_tokens_are_checked_when_given() {
    let (_, address) = start_server();
    let put = |headers| receive(send(address, "PUT /latest/api/token", headers));
    let (_, head, token) = put("x-aws-ec2-metadata-token-ttl-seconds: 600\r\n");
    assert!(head.contains("X-aws-ec2-metadata-token-ttl-seconds: 600"));
    assert_eq!(put("X-aws-ec2-metadata-token-ttl-seconds: 21601\r\n").0, 400);
    assert_eq!(put("X-aws-ec2-metadata-token-ttl-seconds: 1\r\nX-Forwarded-For: a\r\n").0, 403);
    for (token, status) in [(token.as_str(), 200), ("vm_1.5", 401), ("vm_2.99999999999", 401)] {
        let headers = format!("X-aws-ec2-metadata-token: {token}\r\n");
        assert_eq!(receive(send(address, "GET /latest/meta-data/instance-id", &headers)).0, status);
    }
}

#[test]
fn a_gce_long_poll_ends_with_the_notice_and_never_misses_it() {
    let (metadata, address) = start_server();
    let ask =
        |query: &str, headers| send(address, &format!("GET /computeMetadata/v1/instance/preempted?{query}"), headers);
    assert_eq!(receive(ask("", "")).0, 403);
    assert_eq!(receive(ask("wait_for_change=true&last_etag=0", GOOGLE)).2, "FALSE");
    let waiting = ask("wait_for_change=True", GOOGLE);
    assert_eq!(receive(ask("wait_for_change=true&timeout_sec=1", GOOGLE)).2, "FALSE");
    metadata.give_notice(NOTICE);
    assert_eq!(receive(waiting).2, "TRUE");
    assert_eq!(receive(ask("wait_for_change=true", GOOGLE)).2, "TRUE");
}
