//! What a VM and a node pool's VMs have in common.

use gpucloud_api::gpu::MAX_GPUS_PER_VM;
use gpucloud_api::kubernetes::{MAX_REPLICAS, checked_settings, label, taint};
use gpucloud_api::v1::image_service_client::ImageServiceClient;
use gpucloud_api::v1::{CreateVmRequest, ListImagesRequest, NodeSettings};
use gpucloud_client::list;
use gpucloud_common::invalid;
use gpucloud_common::labels::normal_labels;
use gpucloud_common::spec::{self, DISK_MIB, MEMORY_MIB, VCPUS};
use gpucloud_common::text::quoted;

use super::limits;
use crate::job::{Job, Result};
use crate::kind::{Kind, PRICE, mount_text, port_text};
use crate::meaning::Fault;
use crate::object;
use crate::schema::{Attribute, chosen, optional};
use crate::value::{Object, Value};

pub const VCPU_COUNT: Kind = Kind::Int(*VCPUS.start() as i64..=*VCPUS.end() as i64);

/// From a meaning such as `a6000x4`.
fn count_in(gpu: &Value) -> Value {
    let count = gpu.text().rsplit_once('x').and_then(|(_, count)| count.parse::<u32>().ok());
    if gpu.is_known() { count.into() } else { Value::Unknown }
}

pub fn attributes() -> Vec<Attribute> {
    let mut attributes = vec![
        optional("gpu", Kind::Gpu, "As `a6000x4`, `4xA6000`, `a100|h100` or `any`. None by default.").restarts(),
        optional("gpu_count", Kind::Int(1..=MAX_GPUS_PER_VM.into()), "That in `gpu`, or else 1, by default.")
            .derived(|wanted| count_in(&wanted["gpu"]))
            .restarts(),
        optional("min_vram", Kind::Size(1..=u32::MAX), "The least memory of each GPU, such as `24G`.")
            .needs("gpu")
            .restarts(),
        optional("spot", Kind::Bool, "Whether it may be preempted.").or(false).restarts(),
        optional("max_price", PRICE, "The most for each GPU-hour. For a spot VM that is also its bid.").restarts(),
        chosen("vcpus", VCPU_COUNT, "Its GPUs' share of the host by default.").follows_restarts().restarts(),
        chosen("memory", Kind::Size(MEMORY_MIB), "Such as `64G`. Likewise.").follows_restarts().restarts(),
        chosen("disk", Kind::Size(DISK_MIB), "Of its root disk, such as `200G`.").only_grows().restarts(),
        chosen("image", Kind::Reference, "By default one with the driver for its GPUs.").fixed(),
        optional("user_data", Kind::Text(spec::user_data), "A cloud-config or a script.")
            .sensitive()
            .unreadable()
            .fixed(),
        optional("ports", Kind::set_of(Kind::Port), "To publish, each as `[HOST_PORT:]PORT[/udp][@RANGE,...]`."),
        optional("shares", Kind::set_of(Kind::Mount), "To mount, each as `SHARE[:PATH][:ro]`.").restarts(),
        optional("labels", Kind::Labels(normal_labels), "Those that its host must have.").restarts(),
        optional("mig", Kind::Sequence(spec::mig), "The MIG profiles of each GPU, such as `3g.40gb`.")
            .needs("gpu")
            .restarts(),
        optional("priority", Kind::Int(-100..=1000), "In the queue, higher goes first.").or(0),
        optional("pool", Kind::Reference, "The pool to run or rent in.").fixed(),
        optional("trust_provider", Kind::Bool, "Whether it is on its tenant's network on another party's host.")
            .or(false)
            .needs("pool")
            .fixed(),
    ];
    let node = [
        optional("node_labels", Kind::Labels(|all| all.iter().map(|it| label(it)).collect()), "Of its Node."),
        optional(
            "taints",
            Kind::Texts(|all| all.iter().map(|it| taint(it)).collect()),
            "Each as `KEY[=VALUE]:EFFECT`.",
        ),
        optional("gpu_replicas", Kind::Int(1..=MAX_REPLICAS.into()), "How many pods can share each GPU.").or(1),
        optional("device_plugin", Kind::Bool, "False for a cluster that has a GPU Operator.").or(true),
    ];
    attributes.extend(limits::attributes().into_iter().chain(node.map(|it| it.needs("cluster").fixed())));
    attributes
}

fn node_settings(wanted: &Object) -> NodeSettings {
    NodeSettings {
        labels: wanted["node_labels"].texts(),
        taints: wanted["taints"].texts(),
        gpu_replicas: wanted["gpu_replicas"].int().unwrap_or(1),
        no_device_plugin: wanted["device_plugin"] == false.into(),
    }
}

pub fn check(wanted: &Object) -> Result<(), Fault> {
    checked_settings(&node_settings(wanted)).map(drop).map_err(|cause| ("cluster", cause))
}

/// Its tenant may not exist yet, and then this finds nothing.
pub async fn review(job: &Job<'_>, wanted: &Object, changed: &[&str]) -> Result<(), Fault> {
    let name = wanted["image"].text();
    if name.is_empty() || !changed.contains(&"image") {
        return Ok(());
    }
    match list!(job.client, ImageServiceClient.list_images, ListImagesRequest, images).await {
        Ok(images) if images.iter().all(|image| image.name != name) => {
            let names = Vec::from_iter(images.into_iter().map(|image| image.name)).join(", ");
            Err(("image", invalid!("there is no image {}; there are: {names}", quoted(name))))
        }
        _ => Ok(()),
    }
}

pub fn request(wanted: &Object) -> Result<CreateVmRequest> {
    Ok(CreateVmRequest {
        gpu: wanted.text("gpu"),
        min_vram_mib: wanted["min_vram"].int(),
        spot: wanted.flag("spot"),
        max_price_micros: wanted["max_price"].int(),
        vcpus: wanted["vcpus"].int(),
        memory_mib: wanted["memory"].int(),
        disk_mib: wanted["disk"].int(),
        image: wanted.text("image"),
        user_data: wanted.text("user_data"),
        ports: wanted["ports"].texts().iter().map(|port| port.parse()).collect::<Result<_, _>>()?,
        shares: wanted["shares"].texts().iter().map(|mount| mount.parse()).collect::<Result<_, _>>()?,
        labels: wanted["labels"].texts(),
        mig: wanted["mig"].texts(),
        priority: wanted["priority"].int().unwrap_or(0),
        pool: wanted.text("pool"),
        trusts_provider: wanted.flag("trust_provider"),
        limits: limits::io(wanted),
        timeouts: limits::timeouts(wanted),
        cluster: wanted.text("cluster"),
        node: (!wanted["cluster"].is_null()).then(|| node_settings(wanted)),
        ..CreateVmRequest::default()
    })
}

pub fn meaning(spec: CreateVmRequest) -> Object {
    let (node, gpu) = (spec.node.unwrap_or_default(), Value::from(spec.gpu));
    limits::meaning(spec.limits, spec.timeouts).with(object! {
        "gpu_count": count_in(&gpu),
        "gpu": gpu,
        "min_vram": spec.min_vram_mib,
        "spot": spec.spot,
        "max_price": spec.max_price_micros,
        "vcpus": spec.vcpus,
        "memory": spec.memory_mib,
        "disk": spec.disk_mib,
        "image": spec.image,
        "ports": Vec::from_iter(spec.ports.iter().map(port_text)),
        "shares": Vec::from_iter(spec.shares.iter().map(mount_text)),
        "labels": spec.labels,
        "mig": spec.mig,
        "priority": spec.priority,
        "pool": spec.pool,
        "trust_provider": spec.trusts_provider,
        "cluster": spec.cluster,
        "node_labels": node.labels,
        "taints": node.taints,
        "gpu_replicas": node.gpu_replicas.max(1),
        "device_plugin": !node.no_device_plugin,
    })
}
