//! One tenant with one VM, which the selftest reaches through the API just as gcloudctl would.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpucloud_api::v1::connect_vm_request::Target;
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call};
use gpucloud_common::guest::DEFAULT_IMAGE;
use gpucloud_common::{files, openssh};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::cloud::Cloud;

const TIMEOUT: Duration = Duration::from_secs(600);

/// Prints, for each GPU, its address and three places in its largest BAR: the start, the middle and the end of the
/// part that is memory. `vram` is in bytes, or 0 if unknown.
const LIST_PLACES: &str = r#"
for gpu in /sys/bus/pci/devices/*.0; do
    read -r class <$gpu/class
    [[ $class == 0x03* || $class == 0x12* ]] || continue
    echo 1 >$gpu/enable
    size=0
    while read -r first last _; do
        if ((last - first + 1 > size)); then size=$((last - first + 1)) start=$((first)); fi
    done < <(head -6 $gpu/resource)
    if ((vram > 0 && vram < size)); then size=$vram; fi
    echo $start $((start + size / 2 + 4096)) $((start + size - 4096))
done"#;

pub struct Guest {
    client: Client,
    directory: PathBuf,
    pub vm: Vm,
    vram_mib: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The VM has the image that a user would get, with the cards' driver.
    WithDriver,
    /// The VM has no driver, so that the checks can reach the cards' memory directly.
    Plain,
    /// Like `Plain`, but a spot VM.
    PlainSpot,
}

impl Guest {
    /// Creates a tenant, and its VM on GPUs like those of `unit`, with the vCPUs and the memory that a user would get.
    pub async fn create(cloud: &Cloud, tenant: &str, unit: &[Gpu], kind: Kind) -> Result<Self> {
        let name = tenant.to_owned();
        call!(cloud.client("default")?, TenantServiceClient.create_tenant, CreateTenantRequest { name }).await?;
        let key = cloud.directory.join("key");
        files::write_private_once(&key, openssh::generate_private_key)?;
        let models: BTreeSet<_> = unit.iter().map(|gpu| gpu.model.as_str()).collect();
        let request = CreateVmRequest {
            name: tenant.to_owned(),
            gpu: Vec::from_iter(models).join("|"),
            gpu_count: Some(unit.len() as u32),
            spot: kind == Kind::PlainSpot,
            disk_mib: if kind == Kind::WithDriver { None } else { Some(2048) },
            ssh_keys: vec![openssh::public_half(&std::fs::read_to_string(key)?)?.line],
            image: if kind == Kind::WithDriver { "" } else { DEFAULT_IMAGE }.to_owned(),
            ..CreateVmRequest::default()
        };
        let client = cloud.client(tenant)?;
        let vm = call!(client, VmServiceClient.create_vm, request).await?;
        let vram_mib = unit.iter().map(|gpu| gpu.vram_mib).min().unwrap_or(0);
        Ok(Self { client, directory: cloud.directory.clone(), vm, vram_mib })
    }

    pub fn addresses(&self) -> String {
        self.vm.gpus.iter().map(|gpu| gpu.address.as_str()).collect::<Vec<_>>().join(", ")
    }

    /// Waits until the VM is in the state `goal`. There is no timeout here, because the host's own deadlines end the
    /// wait.
    pub async fn wait_for_state(&mut self, goal: vm::State) -> Result<()> {
        let mut updates =
            call!(self.client, VmServiceClient.watch_vm, WatchVmRequest { vm: self.vm.id.clone() }).await?;
        loop {
            self.vm = updates.message().await?.context("the VM has vanished")?;
            let Vm { name, reason, console_tail, driver_error, .. } = &self.vm;
            match self.vm.state() {
                state if state == goal => return Ok(()),
                vm::State::Failed | vm::State::Stopped => bail!("the VM {name} has ended: {reason}\n{console_tail}"),
                vm::State::Running if goal == vm::State::Suspended => {
                    bail!("the VM {name} runs on: {}", self.vm.suspend_error)
                }
                vm::State::Starting if !driver_error.is_empty() => bail!("the driver in {name} fails: {driver_error}"),
                _ if reason.starts_with("building") => tracing::info!("{reason}"),
                _ => {}
            }
        }
    }

    pub async fn stop(&mut self, force: bool) -> Result<()> {
        call!(self.client, VmServiceClient.stop_vm, StopVmRequest { vm: self.vm.id.clone(), force }).await?;
        self.wait_for_state(vm::State::Stopped).await
    }

    /// Returns why the VM cannot be suspended now. The text is empty if it can.
    pub async fn suspend_obstacle(&self) -> Result<String> {
        Ok(call!(self.client, VmServiceClient.get_vm, GetVmRequest { vm: self.vm.id.clone(), estimate_start: false })
            .await?
            .suspend_obstacle)
    }

    pub async fn suspend(&mut self) -> Result<()> {
        call!(self.client, VmServiceClient.suspend_vm, SuspendVmRequest { vm: self.vm.id.clone() }).await?;
        self.wait_for_state(vm::State::Suspended).await
    }

    pub async fn start(&mut self) -> Result<()> {
        call!(
            self.client,
            VmServiceClient.start_vm,
            StartVmRequest { vm: self.vm.id.clone(), ..StartVmRequest::default() }
        )
        .await?;
        self.wait_for_state(vm::State::Running).await
    }

    async fn connect(&self, target: Target) -> Result<(mpsc::Sender<ConnectVmRequest>, Streaming<Chunk>)> {
        // An ordinary call comes first, because its retries wait for a daemon that has been restarted.
        call!(self.client, VmServiceClient.get_vm, GetVmRequest { vm: self.vm.id.clone(), estimate_start: false })
            .await?;
        let (sender, messages) = mpsc::channel(4);
        sender.send(ConnectVmRequest { vm: self.vm.id.clone(), target: target.into(), data: Vec::new() }).await?;
        let mut service = VmServiceClient::new(self.client.dialer.connect(gpucloud_client::Purpose::Bulk).await?);
        Ok((sender, service.connect_vm(self.client.request(ReceiverStream::new(messages))).await?.into_inner()))
    }

    /// Runs a bash script as root, and returns what it printed.
    pub async fn run_script(&self, script: &str) -> Result<String> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let hosts = format!("{}.hosts", self.vm.name);
        let input = self.directory.join(format!("{}.sh", self.vm.name));
        std::fs::write(self.directory.join(&hosts), format!("* {}\n", self.vm.ssh_host_key))?;
        std::fs::write(&input, script)?;
        let mut ssh = tokio::process::Command::new("ssh");
        ssh.args(["-F", "/dev/null", "-i", "key", "-o", "BatchMode=yes", "-o", &format!("UserKnownHostsFile={hosts}")]);
        let port = listener.local_addr()?.port().to_string();
        ssh.args(["-p", &port, "-l", &self.vm.ssh_user, "127.0.0.1", "sudo bash -e"]);
        ssh.current_dir(&self.directory).stdin(std::fs::File::open(input)?).kill_on_drop(true);
        let output = tokio::select! {
            output = timeout(TIMEOUT, ssh.output()) => output.context("SSH got no answer")??,
            Err(error) = self.relay_ssh(&listener) => return Err(error),
        };
        ensure!(output.status.success(), "in {}: {}", self.vm.name, String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    /// Accepts ssh's connection on `listener`, and relays it to the VM through the API.
    async fn relay_ssh(&self, listener: &TcpListener) -> Result<()> {
        let (sender, mut chunks) = self.connect(Target::Ssh).await?;
        let (mut reader, mut writer) = listener.accept().await?.0.into_split();
        tokio::spawn(async move {
            let mut data = Vec::new();
            while let Ok(1..) = reader.read_buf(&mut data).await {
                sender.send(ConnectVmRequest { data: std::mem::take(&mut data), ..Default::default() }).await.ok();
            }
        });
        while let Ok(Some(chunk)) = chunks.message().await {
            writer.write_all(&chunk.data).await.ok();
        }
        Ok(())
    }

    /// Reads a 32-bit word at three places of each GPU that the guest sees. If `pattern` is given, it is written there
    /// first.
    pub async fn read_video_memory(&self, pattern: Option<u32>) -> Result<Vec<Vec<u32>>> {
        let write = pattern.map(|pattern| format!("busybox devmem $place 32 {pattern};")).unwrap_or_default();
        let script = format!(
            "set -o pipefail; vram={}\n{LIST_PLACES} | while read -r places; do
                for place in $places; do {write} busybox devmem $place 32; done | xargs
            done",
            u64::from(self.vram_mib) << 20
        );
        let word = |hex: &str| Ok(u32::from_str_radix(hex.trim_start_matches("0x"), 16)?);
        self.run_script(&script).await?.lines().map(|line| line.split(' ').map(word).collect()).collect()
    }

    /// Checks that a shell answers on the serial console, by having it multiply two numbers.
    pub async fn check_console(&self) -> Result<()> {
        let (sender, mut chunks) = self.connect(Target::Console).await?;
        let exchange = async {
            let mut shown = Vec::new();
            while !String::from_utf8_lossy(&shown).contains("42nd") {
                match timeout(Duration::from_secs(3), chunks.message()).await {
                    Ok(chunk) => shown.extend(chunk?.context("the console closed")?.data),
                    Err(_) => {
                        sender
                            .send(ConnectVmRequest { data: b"echo $((6 * 7))nd\n".into(), ..Default::default() })
                            .await?
                    }
                }
            }
            Ok(())
        };
        timeout(TIMEOUT, exchange).await.context("no shell answers on the console")?
    }
}
