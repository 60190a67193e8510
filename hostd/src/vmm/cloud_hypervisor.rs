//! The cloud-hypervisor back end.

use std::cell::Cell;
use std::fs::File;
use std::process::Command;

use anyhow::{Context, anyhow, ensure};
use gpucloud_agent::VSOCK_PORT;
use gpucloud_images::find_program;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::jail::Child;
use super::layout::Node;
use super::*;
use crate::data_dir::{DISK, image_part_path};

/// Older ones ignore fields that they do not know, such as those that make an overlay safe, and have CVE-2026-45782.
const MIN_VERSION: u32 = 52;
const API_SOCKET: &str = "api.sock";
const MAX_REPLY_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);
/// It would pass a failed write on to the guest. So this much is kept allocated beyond the end of the disk's file, and
/// the guest is paused when that cannot be topped up.
const RESERVE_BYTES: u64 = 1 << 30;

/// The program, and its name with its version. Call it only where there is KVM.
pub fn find() -> Result<(PathBuf, String)> {
    let program = find_program("cloud-hypervisor").context("cloud-hypervisor is not on the PATH")?.canonicalize()?;
    let output = Command::new(&program).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    Ok((program, check_version(&String::from_utf8_lossy(&output.stdout))?))
}

fn check_version(output: &str) -> Result<String> {
    let version = output.split_whitespace().nth(1).unwrap_or_default().trim_start_matches('v');
    let major: u32 = version
        .split('.')
        .next()
        .and_then(|major| major.parse().ok())
        .context("cloud-hypervisor does not tell its version")?;
    ensure!(major >= MIN_VERSION, "cloud-hypervisor {version} is too old; install {MIN_VERSION} or later");
    Ok(format!("cloud-hypervisor {version}"))
}

pub struct CloudHypervisor<'a> {
    config: &'a VmConfig,
    sandbox: &'a Sandbox,
    child: Child,
    is_paused: Cell<bool>,
}

impl<'a> CloudHypervisor<'a> {
    pub fn spawn(config: &'a VmConfig, sandbox: &'a Sandbox) -> Result<Self> {
        let arguments = ["--api-socket", &Sandbox::socket(API_SOCKET), "--seccomp", "true"].map(String::from);
        Ok(Self {
            config,
            sandbox,
            child: Child::spawn(config, sandbox, arguments.into())?,
            is_paused: Cell::new(false),
        })
    }

    fn top_up_reserve(&self) -> io::Result<bool> {
        let disk = File::options().write(true).open(DISK)?;
        let file = disk.metadata()?;
        let space = rustix::fs::statvfs(".")?;
        // A full qcow2 is a little larger than its content.
        let largest = (u64::from(self.config.disk_mib) << 20) / 100 * 101;
        let wanted = largest.saturating_sub(file.len()).min(RESERVE_BYTES);
        // Root could still allocate where the VMM cannot.
        if space.f_bavail * space.f_frsize < wanted {
            return Ok(false);
        }
        // Where the file system cannot allocate ahead, the check above is all there is.
        Ok(fallocate(disk, FallocateFlags::KEEP_SIZE, file.len(), wanted) != Err(Errno::NOSPC))
    }

    async fn put(&self, action: &str, body: &str) -> Result<()> {
        self.request(Method::PUT, action, body).await.map(drop)
    }

    /// Makes one call to cloud-hypervisor's API, on a new connection, and returns the body of the reply.
    ///
    /// There is no timeout, because a call may take minutes while the guest's memory is pinned.
    async fn request(&self, method: Method, action: &str, body: &str) -> Result<Bytes> {
        let request = Request::builder()
            .method(method)
            .uri(format!("/api/v1/{action}"))
            .header(HOST, "localhost")
            .body(Full::new(Bytes::from(body.to_owned())))?;
        let stream = self.sandbox.wait_for_socket(API_SOCKET).await;
        let exchange = async {
            let (mut sender, connection) =
                http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(|error| anyhow!(error))?;
            anyhow::Ok((head.status, body.to_bytes()))
        };
        let (status, reply) = exchange.await.with_context(|| format!("cloud-hypervisor did not answer {action}"))?;
        ensure!(status.is_success(), "cloud-hypervisor refused {action}: {}", String::from_utf8_lossy(&reply));
        Ok(reply)
    }
}

fn disk_group(config: &VmConfig) -> Option<&str> {
    (config.disk_limits != DiskLimits::default()).then_some(DISK_GROUP)
}

/// It has no bridges. Each NUMA node's cards get a PCI segment, which takes a share of the address space by weight.
fn create_request(config: &VmConfig) -> Value {
    let layout = &config.layout;
    let nodes = || layout.nodes.iter().enumerate();
    let pinned = layout.nodes.iter().filter(|node| !node.host_cpus.is_empty());
    let affinity =
        pinned.flat_map(|node| node.vcpus.clone().map(|vcpu| json!({"vcpu": vcpu, "host_cpus": node.host_cpus})));
    let zone = |(index, node): (usize, &Node)| {
        json!({
            "id": format!("node{index}"),
            "size": u64::from(node.memory_mib) << 20,
            "host_numa_node": node.host_node,
            "shared": config.shares_memory(),
            "hugepages": layout.hugepage_mib.is_some(),
            "hugepage_size": layout.hugepage_mib.map(|mib| u64::from(mib) << 20),
            // In parallel, where VFIO would fault the pages in one by one.
            "prefault": layout.hugepage_mib.is_some() || layout.has_real_cards(),
        })
    };
    let mut devices = Vec::new();
    for (segment, slot) in nodes().flat_map(|(index, node)| node.slots.iter().map(move |slot| (index, slot))) {
        for (number, path) in slot.functions.iter().enumerate() {
            let clique = slot.clique.filter(|_| number == 0);
            devices.push(json!({"path": path, "pci_segment": segment, "x_nv_gpudirect_clique": clique}));
        }
    }
    let share = |(index, tag)| json!({"tag": tag, "socket": Share::socket(index), "num_queues": 1, "queue_size": 1024});
    let bucket = |size: u64| (size > 0).then(|| json!({"size": size, "refill_time": 1000}));
    let DiskLimits { bytes_per_s, operations_per_s } = config.disk_limits;
    let limiter = json!({"bandwidth": bucket(bytes_per_s), "ops": bucket(operations_per_s)});
    let needed_bits = 21 + (u64::from(layout.memory_mib()) + layout.mmio_window_mib()).next_power_of_two().ilog2();
    let mut request = json!({
        "payload": {
            "kernel": image_part_path(&config.image.kernel),
            "initramfs": image_part_path(&config.image.initramfs),
            "cmdline": KERNEL_COMMAND_LINE,
        },
        "cpus": {
            "boot_vcpus": config.vcpus,
            "max_vcpus": config.vcpus,
            "max_phys_bits": needed_bits.max(46).min(layout.max_address_bits.unwrap_or(52)),
            "nested": config.allows_nesting,
            "affinity": affinity.collect::<Vec<_>>(),
        },
        "memory": {"size": 0, "zones": nodes().map(zone).collect::<Vec<_>>()},
        "disks": [
            {"path": DISK, "image_type": "Qcow2", "backing_files": true, "rate_limit_group": disk_group(config)},
            {"path": HANDOVER_DISK, "image_type": "Raw", "readonly": true, "sparse": false},
        ],
        "rate_limit_groups": disk_group(config).map(|id| json!([{"id": id, "rate_limiter_config": limiter}])),
        "net": config.taps().iter().map(|tap| json!({"tap": tap.name, "mac": tap.mac})).collect::<Vec<_>>(),
        "fs": config.shares_memory().then(|| config.share_tags().enumerate().map(share).collect::<Vec<_>>()),
        "devices": devices,
        "vsock": {"cid": 3, "socket": Sandbox::socket(CHANNEL_SOCKET)},
        "serial": {"mode": "Socket", "socket": Sandbox::socket(SERIAL_SOCKET)},
        "console": {"mode": "Off"},
    });
    if layout.nodes.len() > 1 {
        let numa = |(index, node): (usize, &Node)| {
            let cpus = Vec::from_iter(node.vcpus.clone());
            let zone = format!("node{index}");
            json!({"guest_numa_id": index, "cpus": cpus, "memory_zones": [zone], "pci_segments": [index]})
        };
        let segment = |(index, node): (usize, &Node)| {
            let weight = node.slots.len().max(1);
            json!({"pci_segment": index, "mmio32_aperture_weight": weight, "mmio64_aperture_weight": weight})
        };
        request["numa"] = nodes().map(numa).collect();
        request["pci_segments"] = nodes().map(segment).collect();
        request["platform"] = json!({"num_pci_segments": layout.nodes.len()});
        request["cpus"]["topology"] =
            json!({"threads_per_core": 1, "cores_per_die": 1, "dies_per_package": 1, "packages": config.vcpus});
    }
    request
}

#[tonic::async_trait(?Send)]
impl Vmm for CloudHypervisor<'_> {
    async fn create(&self) -> Result<()> {
        ensure!(self.top_up_reserve()?, "its host's disk is full");
        self.put("vm.create", &create_request(self.config).to_string()).await
    }

    async fn boot(&self) -> Result<()> {
        self.put("vm.boot", "").await
    }

    async fn connect_agent(&self) -> io::Result<UnixStream> {
        let handshake = async {
            let mut stream = self.sandbox.connect(CHANNEL_SOCKET).await?;
            stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
            // "OK" and a port. The guest's own bytes follow at once, so none may be read ahead.
            while stream.read_u8().await? != b'\n' {}
            Ok(stream)
        };
        timeout(TIMEOUT, handshake).await?
    }

    async fn press_power_button(&self) -> Result<()> {
        self.put("vm.power-button", "").await
    }

    async fn plug(&self, volume @ Volume { id, .. }: &Volume) -> Result<()> {
        let path = volume.path();
        let group = disk_group(self.config);
        let disk = json!({"path": path, "id": id, "serial": id, "image_type": "Raw", "rate_limit_group": group});
        self.put("vm.add-disk", &disk.to_string()).await
    }

    async fn unplug(&self, Volume { id, .. }: &Volume) -> Result<()> {
        // It fails if an earlier request is done.
        self.put("vm.remove-device", &json!({"id": id}).to_string()).await.ok();
        while serde_json::from_slice::<Value>(&self.request(Method::GET, "vm.info", "").await?)?["device_tree"]
            .get(id)
            .is_some()
        {
            tokio::time::sleep(UNPLUG_POLL).await;
        }
        Ok(())
    }

    async fn resize(&self, volume: &Volume, bytes: u64) -> Result<()> {
        self.put("vm.resize-disk", &json!({"id": volume.id, "desired_size": bytes}).to_string()).await
    }

    async fn check_guest(&self) -> Result<()> {
        let is_full = !self.top_up_reserve()?;
        if is_full != self.is_paused.get() {
            self.put(if is_full { "vm.pause" } else { "vm.resume" }, "").await?;
            self.is_paused.set(is_full);
        }
        Ok(())
    }

    fn kill(&self) {
        self.child.kill();
    }

    async fn exit(&self) -> Result<()> {
        let ended = self.child.exit().await;
        // Setting the length frees what is allocated beyond it.
        let disk = File::options().write(true).open(DISK)?;
        disk.set_len(disk.metadata()?.len())?;
        ended
    }
}

#[cfg(test)]
mod tests {
    use super::check_version;

    #[test]
    fn an_old_or_nameless_version_is_refused() {
        assert_eq!(check_version("cloud-hypervisor v52.0.0\nMigration: 1\n").unwrap(), "cloud-hypervisor 52.0.0");
        assert!(check_version("cloud-hypervisor v51.2-7-gabc").unwrap_err().to_string().contains("too old"));
        assert!(check_version("").is_err());
    }
}
