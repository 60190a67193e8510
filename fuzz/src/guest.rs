//! The fuzz targets for what comes from a tenant: an agent's lines, requests for metadata, and disks.

use std::fs;

use gpucloud_agent::metadata::Metadata;
use gpucloud_agent::{Notice, Settings};
use gpucloud_hostd::parsers;
use serde_json::json;
use tokio::sync::watch;

/// Plays the input to a host that runs a job, and then reads that job's log.
pub fn agent(input: &[u8]) -> bool {
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    let settings = Settings { revision: 1, ..Settings::default() };
    let wanted = watch::Sender::new(Some(settings));
    let may_pull = watch::Sender::new(true);
    let confirmed = watch::Sender::default();
    let readings = watch::Sender::default();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let mut wanted = wanted.subscribe();
    let mut may_pull = may_pull.subscribe();
    let ends = (input, tokio::io::sink());
    runtime.block_on(parsers::session(ends, &log, &mut wanted, &mut may_pull, &confirmed, &readings)).unwrap();

    let (outputs, end) = parsers::next_outputs(&log, 0).unwrap();
    assert!(end <= input.len() as u64 && outputs.is_sorted_by(|a, b| a.next_offset < b.next_offset));
    confirmed.borrow().ready || !outputs.is_empty()
}

/// Sends the input to the metadata service as an HTTP request, before and after a spot notice.
pub fn metadata(input: &[u8]) -> bool {
    let boot = json!({
        "vm_id": "vm_1", "name": "box", "instance_type": "t4x1", "spot": true, "address": "10.200.0.2", "prefix_length": 16,
        "gateway": "10.200.0.1", "resolver": "10.200.0.1", "mtu": 1370, "lan": false, "vsock": false, "shares": [],
        "imported": false, "gpus": {"count": 0, "mig": [], "cards": []},
    });
    let metadata = Metadata::new(serde_json::from_value(boot).unwrap());
    let ask = || {
        // The request arrives in two reads, as TCP may deliver it.
        let (first, second) = input.split_at(input.len() / 2);
        let mut reply = Vec::new();
        metadata.answer_once(std::io::Read::chain(first, second), &mut reply).unwrap();
        let reply = String::from_utf8(reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(&format!("\r\nContent-Length: {}\r\n", body.len())), "{reply}");
        head.starts_with("HTTP/1.1 200 ")
    };
    let before = ask();
    metadata.give_notice(Notice { deadline_unix_s: 1_800_000_000, deletes: true });
    ask() || before
}

/// Parses the input as the start of an uploaded image, and as a disk that a VMM has left.
pub fn image(input: &[u8]) -> bool {
    const BASE: &str = "base";
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let is_overlay = parsers::checked_size(file.path(), BASE).is_ok();
    assert!(!is_overlay || input.windows(BASE.len()).any(|window| window == BASE.as_bytes()));
    parsers::firmware(input, 1).ok();
    let upload = parsers::qcow2_mib(input);
    assert!(!matches!(upload, Ok(Some(_))) || input[8..16] == [0; 8], "it has a backing file");
    is_overlay || upload.is_ok()
}
