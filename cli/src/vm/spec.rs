//! The flags that describe a VM.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::{Args, ValueEnum};
use gpucloud_api::v1::{CreateVmRequest, NodeSettings, Ports, ShareMounts, Strings, UpdateVmRequest, VolumeMount, vm};
use gpucloud_common::spec::MAX_USER_DATA_BYTES;
use gpucloud_common::units::parse_mib;
use gpucloud_common::{Invalid, invalid, text};

use crate::error::{Exit, Result};
use crate::limits::{Limits, Timeouts};
use crate::market::credit::{Cap, parse_cap};
use crate::ssh_key;
use crate::tenant::but_none;
use crate::wait::Waiting;

#[derive(Clone, Copy, ValueEnum)]
enum OnPreempt {
    /// Keep the disk
    Stop,
    /// Delete the VM and its disk
    Delete,
    /// Keep the disk, and start again when there is room
    Requeue,
}

#[derive(Args)]
struct Shape {
    /// Which GPUs, and how many: a6000x4, 'a100|h100', any, none
    #[arg(long, value_name = "SPEC")]
    gpu: Option<String>,
    /// The number of GPUs, if SPEC does not give it
    #[arg(long, value_name = "N")]
    gpu_count: Option<u32>,
    /// The least memory that each GPU must have, such as 24G
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    min_vram: Option<u32>,
    /// Take spare capacity, and give it up, with notice, when an on-demand VM needs it
    #[arg(long)]
    spot: bool,
    /// The most that it pays for each GPU-hour, which for a spot VM is its bid; none undoes it
    #[arg(long, value_name = "PRICE", value_parser = parse_cap, allow_hyphen_values = true)]
    max_price: Option<Cap>,
    /// What becomes of a preempted spot VM [default: stop]
    #[arg(long)]
    on_preempt: Option<OnPreempt>,
    /// [default: the GPUs' share of the host]
    #[arg(long, value_name = "N")]
    vcpus: Option<u32>,
    /// Such as 64G [default: the GPUs' share of the host]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    memory: Option<u32>,
    /// The root disk, which can grow later but never shrink [default: 10G, or up to 100G for each real GPU]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    disk: Option<u32>,
    /// Open a port on its host, as 22, 20080:80, 53/udp or 22@192.0.2.0/24; may be repeated; none undoes it
    #[arg(long, short, value_name = "[HOST_PORT:]PORT[/udp][@RANGES]")]
    publish: Option<Vec<String>>,
    /// Mount a share, as datasets:/data or datasets:/data:ro; may be repeated; none undoes it
    #[arg(long, value_name = "NAME[:PATH][:ro]")]
    share: Option<Vec<String>>,
    /// Run only on a host with this label; may be repeated; none undoes it
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',')]
    label: Option<Vec<String>>,
    /// In the queue, higher goes first: -100 to 0, for an admin to 100, and for an operator to 1000 [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Cut each GPU into these MIG instances, as 3g.40gb,2g.20gb; none undoes it
    #[arg(long, value_name = "PROFILE", value_delimiter = ',')]
    mig: Option<Vec<String>>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    timeouts: Timeouts,
}

/// `None` if the flag was not given.
fn parse_all<T: FromStr<Err = Invalid>>(texts: &Option<Vec<String>>) -> Result<Option<Vec<T>>> {
    let parse = |texts| but_none(texts).iter().map(|text| text.parse()).collect::<std::result::Result<_, _>>();
    Ok(texts.clone().map(parse).transpose()?)
}

impl Shape {
    fn on_preempt(&self) -> i32 {
        match self.on_preempt {
            None => vm::OnPreempt::Unspecified,
            Some(OnPreempt::Stop) => vm::OnPreempt::Stop,
            Some(OnPreempt::Requeue) => vm::OnPreempt::Requeue,
            Some(OnPreempt::Delete) => vm::OnPreempt::Delete,
        }
        .into()
    }
}

/// A new VM, or each node of a job.
#[derive(Args)]
pub struct Machine {
    #[command(flatten)]
    shape: Shape,
    /// One of `gcloudctl image list` [default: one with the driver for its GPUs]
    #[arg(long)]
    image: Option<String>,
    /// A script or a cloud-config for its first boot, or - for stdin
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
    /// Attach a volume, mounted at /mnt/NAME or at PATH; may be repeated
    #[arg(long, value_name = "NAME[:PATH]")]
    volume: Vec<VolumeMount>,
    /// A public key that opens this VM besides your own; may be repeated
    #[arg(long, value_name = "FILE")]
    ssh_key: Vec<PathBuf>,
    /// Run in this pool, on the terms of `gcloudctl offer list` [default: your own pools, then the operator's]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pool: Option<String>,
    /// On another party's host, put it on your tenant's network all the same, and allow it shares and a cluster
    #[arg(long, requires = "pool")]
    trust_provider: bool,
}

/// A new VM's place in Kubernetes, or that of each node of a pool.
#[derive(Args)]
pub struct Joining {
    /// Join this Kubernetes cluster
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// A label of its Node, besides the usual ones; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',')]
    node_label: Vec<String>,
    /// A taint of its Node, such as nvidia.com/gpu=present:NoSchedule; may be repeated
    #[arg(long, value_name = "KEY[=VALUE]:EFFECT", value_delimiter = ',')]
    taint: Vec<String>,
    /// Let this many pods share each GPU, with no isolation of memory or faults [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    gpu_replicas: Option<u32>,
    /// Do not advertise the GPUs, since a GPU Operator does
    #[arg(long)]
    no_device_plugin: bool,
}

impl Joining {
    pub fn added_to(&self, request: CreateVmRequest) -> CreateVmRequest {
        let node = Some(NodeSettings {
            labels: self.node_label.clone(),
            taints: self.taint.clone(),
            gpu_replicas: self.gpu_replicas.unwrap_or(0),
            no_device_plugin: self.no_device_plugin,
        });
        CreateVmRequest { cluster: self.cluster.clone().unwrap_or_default(), node, ..request }
    }
}

#[derive(Args)]
pub struct Create {
    /// Lower-case letters, digits and hyphens [default: made up]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    joining: Joining,
    /// Wait in the queue if there is no room or no quota now
    #[arg(long)]
    queue: bool,
    /// Start this many, NAME-1 and so on, close together: all or none
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub count: Option<u32>,
    /// Show where it would go and how many VMs that would evict, and create nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub waiting: Waiting,
}

impl Create {
    pub fn request(&self) -> Result<CreateVmRequest> {
        Ok(self.joining.added_to(CreateVmRequest { queue: self.queue, ..self.machine.request(&self.name)? }))
    }
}

fn read_user_data(file: &Path) -> Result<String> {
    match text::read_file_or_stdin(file)? {
        content if content.trim().is_empty() => Err(invalid!("{} is empty", file.display()).into()),
        content if content.len() > MAX_USER_DATA_BYTES => Err(invalid!(
            "{} is too large: user data can have at most {} KiB",
            file.display(),
            MAX_USER_DATA_BYTES >> 10
        )
        .into()),
        content => Ok(content),
    }
}

impl Machine {
    pub fn request(&self, name: &Option<String>) -> Result<CreateVmRequest> {
        let shape = &self.shape;
        Ok(CreateVmRequest {
            name: name.clone().unwrap_or_default(),
            gpu: shape.gpu.clone().unwrap_or_default(),
            gpu_count: shape.gpu_count,
            min_vram_mib: shape.min_vram,
            spot: shape.spot,
            on_preempt: shape.on_preempt(),
            vcpus: shape.vcpus,
            memory_mib: shape.memory,
            disk_mib: shape.disk,
            image: self.image.clone().unwrap_or_default(),
            ssh_keys: self.ssh_key.iter().map(|file| ssh_key::read(file)).collect::<Result<Vec<_>>>()?.concat(),
            ports: parse_all(&shape.publish)?.unwrap_or_default(),
            limits: shape.limits.given(),
            volumes: self.volume.clone(),
            labels: but_none(shape.label.clone().unwrap_or_default()),
            user_data: self.user_data.as_deref().map(read_user_data).transpose()?.unwrap_or_default(),
            mig: but_none(shape.mig.clone().unwrap_or_default()),
            priority: shape.priority.unwrap_or(0),
            timeouts: shape.timeouts.given(),
            shares: parse_all(&shape.share)?.unwrap_or_default(),
            pool: self.pool.clone().unwrap_or_default(),
            max_price_micros: shape.max_price.and_then(|Cap(price)| price),
            trusts_provider: self.trust_provider,
            ..CreateVmRequest::default()
        })
    }
}

#[derive(Args)]
pub struct Update {
    /// A name or an id
    vm: String,
    #[command(flatten)]
    shape: Shape,
    /// Stop being a spot VM
    #[arg(long, conflicts_with = "spot")]
    on_demand: bool,
}

impl Update {
    pub fn request(&self) -> Result<UpdateVmRequest> {
        let shape = &self.shape;
        let change = UpdateVmRequest {
            vm: String::new(),
            gpu: shape.gpu.clone(),
            gpu_count: shape.gpu_count,
            min_vram_mib: shape.min_vram,
            vcpus: shape.vcpus,
            memory_mib: shape.memory,
            disk_mib: shape.disk,
            spot: (shape.spot || self.on_demand).then_some(shape.spot),
            on_preempt: shape.on_preempt(),
            ports: parse_all(&shape.publish)?.map(|values| Ports { values }),
            shares: parse_all(&shape.share)?.map(|values| ShareMounts { values }),
            labels: shape.label.clone().map(|labels| Strings { values: but_none(labels) }),
            mig: shape.mig.clone().map(|profiles| Strings { values: but_none(profiles) }),
            priority: shape.priority,
            timeouts: shape.timeouts.given(),
            limits: shape.limits.given(),
            max_price_micros: shape.max_price.and_then(|Cap(price)| price),
            lift_max_price: matches!(shape.max_price, Some(Cap(None))),
        };
        if change == UpdateVmRequest::default() {
            return Err(Exit::Usage.because("nothing to change; give --gpu, --vcpus, --memory, --disk or another flag"));
        }
        Ok(UpdateVmRequest { vm: self.vm.clone(), ..change })
    }
}
