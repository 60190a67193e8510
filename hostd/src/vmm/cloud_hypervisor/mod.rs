//! The cloud-hypervisor back end, which drives cloud-hypervisor through the HTTP API on its Unix socket.

mod migration;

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
use super::sandbox::{OUTGOING_SOCKET, into_blocking};
use super::*;
use crate::command::blocking;
use crate::data_dir::{DISK, image_part_path};

/// Older versions have CVE-2026-45782. They also ignore fields that they do not know, such as those that make an
/// overlay disk safe.
const MIN_VERSION: u32 = 52;
const API_SOCKET: &str = "api.sock";
const MAX_REPLY_BYTES: usize = 1 << 20;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// cloud-hypervisor would pass a failed write on to the guest. The keeper therefore keeps this much allocated beyond
/// the end of the disk's file, and pauses the guest when it cannot top that reserve up.
const RESERVE_BYTES: u64 = 1 << 30;

/// Returns the program's path, and its name with its version. It runs the program, so call it only where there is KVM.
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
        .context("cloud-hypervisor does not tell its version; reinstall it")?;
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

    /// Returns whether the reserve is complete. If it is not, the host's disk is full.
    fn top_up_reserve(&self) -> io::Result<bool> {
        let disk = File::options().write(true).open(DISK)?;
        let file = disk.metadata()?;
        let space = rustix::fs::statvfs(".")?;
        // A full qcow2 is a little larger than its content.
        let largest = (u64::from(self.config.disk_mib) << 20) / 100 * 101;
        let wanted = largest.saturating_sub(file.len()).min(RESERVE_BYTES);
        // The keeper is root, and could still allocate space that the VMM's user cannot.
        if space.f_bavail * space.f_frsize < wanted {
            return Ok(false);
        }
        // Where the file system cannot allocate ahead, the check above is all there is.
        Ok(fallocate(disk, FallocateFlags::KEEP_SIZE, file.len(), wanted) != Err(Errno::NOSPC))
    }

    fn require_reserve(&self) -> Result<()> {
        ensure!(self.top_up_reserve()?, "its host's disk is full; an operator must free some space there");
        Ok(())
    }

    /// Asks the guest to give up a device, and does not wait for that.
    async fn request_removal(&self, id: &Value) {
        // This call fails if an earlier request has already removed the device.
        self.put("vm.remove-device", &json!({"id": id}).to_string()).await.ok();
    }

    async fn put(&self, action: &str, body: &str) -> Result<()> {
        self.request(Method::PUT, action, body).await.map(drop)
    }

    /// Makes one call to cloud-hypervisor's API, on a new connection, and returns the body of the reply.
    ///
    /// There is no timeout, because a call may take minutes while the guest's memory is pinned.
    async fn request(&self, method: Method, action: &str, body: &str) -> Result<Bytes> {
        let stream = self.sandbox.wait_for_socket(API_SOCKET).await;
        call_api(stream, method, action, body).await
    }
}

async fn call_api(stream: UnixStream, method: Method, action: &str, body: &str) -> Result<Bytes> {
    let request = Request::builder()
        .method(method)
        .uri(format!("/api/v1/{action}"))
        .header(HOST, "localhost")
        .body(Full::new(Bytes::from(body.to_owned())))?;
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

fn disk_group(config: &VmConfig) -> Option<&str> {
    (config.disk_limits != DiskLimits::default()).then_some(DISK_GROUP)
}

/// Builds the body of the call `vm.create`.
fn create_request(config: &VmConfig) -> Value {
    let bucket = |size: u64| if size > 0 { json!({"size": size, "refill_time": 1000}) } else { Value::Null };
    let DiskLimits { bytes_per_s, operations_per_s } = config.disk_limits;
    let limiter = json!({"bandwidth": bucket(bytes_per_s), "ops": bucket(operations_per_s)});
    let mut request = json!({
        "payload": {
            "kernel": image_part_path(&config.image.kernel),
            "initramfs": image_part_path(&config.image.initramfs),
            "cmdline": KERNEL_COMMAND_LINE,
        },
        "cpus": cpus_json(config),
        "memory": {"size": 0, "zones": memory_zones_json(config)},
        "disks": [
            {"path": DISK, "image_type": "Qcow2", "backing_files": true, "rate_limit_group": disk_group(config)},
            {"path": HANDOVER_DISK, "image_type": "Raw", "readonly": true, "sparse": false},
        ],
        "rate_limit_groups": disk_group(config).map(|id| json!([{"id": id, "rate_limiter_config": limiter}])),
        "net": config.taps().iter().map(|tap| json!({"tap": tap.name, "mac": tap.mac})).collect::<Vec<_>>(),
        "fs": shares_json(config),
        "devices": devices_json(&config.layout),
        "vsock": {"cid": 3, "socket": Sandbox::socket(CHANNEL_SOCKET)},
        "serial": {"mode": "Socket", "socket": Sandbox::socket(SERIAL_SOCKET)},
        "console": {"mode": "Off"},
    });
    if config.layout.nodes.len() > 1 {
        add_numa_nodes(&mut request, config);
    }
    request
}

fn cpus_json(config: &VmConfig) -> Value {
    let layout = &config.layout;
    let mut affinity = Vec::new();
    for node in layout.nodes.iter().filter(|node| !node.host_cpus.is_empty()) {
        affinity.extend(node.vcpus.clone().map(|vcpu| json!({"vcpu": vcpu, "host_cpus": node.host_cpus})));
    }
    // The guest needs addresses for its memory and its BARs. A MiB takes 20 bits, and one more bit leaves room to
    // spare.
    let needed_bits = 21 + (u64::from(layout.memory_mib()) + layout.mmio_window_mib()).next_power_of_two().ilog2();
    json!({
        "boot_vcpus": config.vcpus,
        "max_vcpus": config.vcpus,
        "max_phys_bits": needed_bits.max(46).min(layout.max_address_bits.unwrap_or(52)),
        "nested": config.allows_nesting,
        "affinity": affinity,
    })
}

fn memory_zones_json(config: &VmConfig) -> Value {
    let layout = &config.layout;
    let zone = |(index, node): (usize, &Node)| {
        json!({
            "id": format!("node{index}"),
            "size": u64::from(node.memory_mib) << 20,
            "host_numa_node": node.host_node,
            "shared": config.shares_memory(),
            "hugepages": layout.hugepage_mib.is_some(),
            "hugepage_size": layout.hugepage_mib.map(|mib| u64::from(mib) << 20),
            // Prefaulting touches the pages in parallel, whereas VFIO would touch them one by one.
            "prefault": layout.hugepage_mib.is_some() || layout.has_real_cards(),
        })
    };
    layout.nodes.iter().enumerate().map(zone).collect()
}

fn shares_json(config: &VmConfig) -> Value {
    if !config.shares_memory() {
        return Value::Null;
    }
    let share =
        |(index, tag)| json!({"tag": tag, "socket": HostShare::socket(index), "num_queues": 1, "queue_size": 1024});
    config.share_tags().enumerate().map(share).collect()
}

/// cloud-hypervisor has no PCI bridges, so the cards of each NUMA node get a PCI segment of their own.
fn devices_json(layout: &Layout) -> Vec<Value> {
    let mut devices = Vec::new();
    for (segment, node) in layout.nodes.iter().enumerate() {
        for slot in &node.slots {
            for (number, path) in slot.functions.iter().enumerate() {
                let clique = if number == 0 { slot.clique } else { None };
                let id = format!("card{}", devices.len());
                devices.push(json!({"id": id, "path": path, "pci_segment": segment, "x_nv_gpudirect_clique": clique}));
            }
        }
    }
    devices
}

/// Each node's PCI segment takes a share of the address space in proportion to its devices.
fn add_numa_nodes(request: &mut Value, config: &VmConfig) {
    let nodes = &config.layout.nodes;
    let numa = |(index, node): (usize, &Node)| {
        let cpus = Vec::from_iter(node.vcpus.clone());
        let zone = format!("node{index}");
        json!({"guest_numa_id": index, "cpus": cpus, "memory_zones": [zone], "pci_segments": [index]})
    };
    let segment = |(index, node): (usize, &Node)| {
        let weight = node.slots.len().max(1);
        json!({"pci_segment": index, "mmio32_aperture_weight": weight, "mmio64_aperture_weight": weight})
    };
    request["numa"] = nodes.iter().enumerate().map(numa).collect();
    request["pci_segments"] = nodes.iter().enumerate().map(segment).collect();
    request["platform"] = json!({"num_pci_segments": nodes.len()});
    request["cpus"]["topology"] =
        json!({"threads_per_core": 1, "cores_per_die": 1, "dies_per_package": 1, "packages": config.vcpus});
}

#[tonic::async_trait(?Send)]
impl Vmm for CloudHypervisor<'_> {
    async fn create(&self) -> Result<()> {
        self.require_reserve()?;
        self.put("vm.create", &create_request(self.config).to_string()).await
    }

    async fn boot(&self) -> Result<()> {
        self.put(if self.is_paused.take() { "vm.resume" } else { "vm.boot" }, "").await
    }

    async fn connect_agent(&self) -> io::Result<UnixStream> {
        let handshake = async {
            let mut stream = self.sandbox.connect(CHANNEL_SOCKET).await?;
            stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
            // The reply is "OK" and a port. The guest's own bytes follow at once, so nothing may be read ahead.
            while stream.read_u8().await? != b'\n' {}
            Ok(stream)
        };
        timeout(HANDSHAKE_TIMEOUT, handshake).await?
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
        self.request_removal(&json!(id)).await;
        loop {
            let info: Value = serde_json::from_slice(&self.request(Method::GET, "vm.info", "").await?)?;
            if info["device_tree"].get(id).is_none() {
                return Ok(());
            }
            tokio::time::sleep(UNPLUG_POLL).await;
        }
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

    async fn check_can_save(&self) -> Result<()> {
        self.require_reserve()
    }

    /// This must not poll `vm.info`. Its reply refers to each card, so the API's thread could be the one that closes a
    /// card, which that thread's seccomp filter punishes by killing the VMM.
    async fn unplug_cards(&self) -> Result<()> {
        for device in devices_json(&self.config.layout) {
            self.request_removal(&device["id"]).await;
        }
        Ok(())
    }

    async fn plug_cards(&self) -> Result<()> {
        for device in devices_json(&self.config.layout) {
            self.put("vm.add-device", &device.to_string()).await?;
        }
        Ok(())
    }

    async fn machine_type(&self) -> Result<Option<String>> {
        Ok(None)
    }

    async fn save(&self, file: Writer) -> Result<Writer> {
        let listener = self.sandbox.listen_for_memory(self.config.user)?;
        if !self.is_paused.replace(true) {
            self.put("vm.pause", "").await?;
        }
        let request = json!({"destination_url": format!("unix:{OUTGOING_SOCKET}")}).to_string();
        let copy = async {
            let stream = into_blocking(listener.accept().await?.0)?;
            blocking(move || migration::receive(stream, file)).await
        };
        let (file, ()) = tokio::try_join!(copy, self.put("vm.send-migration", &request))?;
        // cloud-hypervisor closes the disks as it exits, and only then is all of a qcow2's metadata sure to be written.
        self.wait_for_exit().await?;
        Ok(file)
    }

    /// The volumes are part of the saved configuration.
    async fn load(&self, _: &[Volume], file: Reader) -> Result<()> {
        self.require_reserve()?;
        let config = create_request(self.config);
        let request = json!({"receiver_url": format!("unix:{}", Sandbox::socket(INCOMING_SOCKET))}).to_string();
        let copy = self.sandbox.send_saved_memory(move |stream| migration::send(stream, file, &config));
        tokio::try_join!(copy, self.put("vm.receive-migration", &request))?;
        self.is_paused.set(true);
        Ok(())
    }

    fn pid(&self) -> Option<i32> {
        Some(self.child.pid.as_raw_nonzero().get())
    }

    fn kill(&self) {
        self.child.kill();
    }

    async fn wait_for_exit(&self) -> Result<()> {
        let ended = self.child.wait_for_exit().await;
        // Setting the file's length frees the reserve beyond its end.
        let disk = File::options().write(true).open(DISK)?;
        disk.set_len(disk.metadata()?.len())?;
        ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Answers one call with `reply` and keeps the connection open, as cloud-hypervisor does. Returns the request and
    /// the call's result.
    async fn exchange(method: Method, body: &str, reply: &str) -> (String, Result<Bytes>) {
        let (client, mut server) = UnixStream::pair().unwrap();
        let serve = async {
            let mut request = String::new();
            while !request.ends_with(&format!("\r\n\r\n{body}")) {
                request.push(server.read_u8().await.unwrap().into());
            }
            server.write_all(reply.as_bytes()).await.unwrap();
            request
        };
        tokio::join!(serve, call_api(client, method, "vm.test", body))
    }

    #[tokio::test]
    async fn a_call_ends_with_its_reply_although_the_connection_stays_open() {
        let (request, reply) = exchange(Method::PUT, "", "HTTP/1.1 204 \r\nConnection: keep-alive\r\n\r\n").await;
        assert_eq!(request, "PUT /api/v1/vm.test HTTP/1.1\r\nHost: localhost\r\n\r\n");
        assert_eq!(reply.unwrap(), "");

        let (request, reply) = exchange(Method::PUT, "{}", "HTTP/1.1 200 \r\nContent-Length: 2\r\n\r\n[]").await;
        assert_eq!(request, "PUT /api/v1/vm.test HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}");
        assert_eq!(reply.unwrap(), "[]");

        let (_, reply) = exchange(Method::GET, "", "HTTP/1.1 500 \r\nContent-Length: 4\r\n\r\nbusy").await;
        assert_eq!(reply.unwrap_err().to_string(), "cloud-hypervisor refused vm.test: busy");
    }

    #[test]
    fn an_old_or_nameless_version_is_refused() {
        assert_eq!(check_version("cloud-hypervisor v52.0.0\nMigration: 1\n").unwrap(), "cloud-hypervisor 52.0.0");
        assert!(check_version("cloud-hypervisor v51.2-7-gabc").unwrap_err().to_string().contains("too old"));
        assert!(check_version("").is_err());
    }
}
