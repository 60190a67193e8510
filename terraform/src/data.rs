//! The data sources.

use std::collections::{HashMap, HashSet};

use futures_util::future::LocalBoxFuture;
use gpucloud_api::v1::cluster_service_client::ClusterServiceClient;
use gpucloud_api::v1::gpu_service_client::GpuServiceClient;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::image_service_client::ImageServiceClient;
use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call, list};

use crate::job::Result;
use crate::kind::{COUNT, Kind, PRICE, SIZE, TEXT};
use crate::object;
use crate::schema::{Attribute, Schema, optional, output, required};
use crate::value::Object;

const EXAMPLE: &str = include_str!("../examples/lookup.tf");

type Read = for<'a> fn(&'a Client, &'a Object) -> LocalBoxFuture<'a, Result<Object>>;

pub struct Source {
    pub schema: Schema,
    /// From the meaning of its arguments to that of its outputs.
    pub read: Read,
}

fn source(
    (name, example): (&'static str, &'static str),
    about: &'static str,
    mut attributes: Vec<Attribute>,
    read: Read,
) -> Source {
    attributes.push(optional("tenant", Kind::Reference, "The provider's by default."));
    Source { schema: Schema { name, about, example, attributes }, read }
}

fn rows(name: &'static str, about: &'static str, fields: Vec<Attribute>) -> Attribute {
    output(name, Kind::list_of(Kind::Record(fields)), about)
}

pub fn all() -> Vec<Source> {
    vec![gpu_models(), images(), offers(), kubeconfig()]
}

fn gpu_models() -> Source {
    let fields = vec![
        output("name", TEXT, "For a VM's `gpu`."),
        output("vram_mib", COUNT, "Of each."),
        output("generation", TEXT, "Such as `Ampere`."),
        output("gpus", COUNT, "On the hosts that the tenant sees."),
        output("free_gpus", COUNT, "Those that no VM has."),
        output("spot_gpus", COUNT, "Those that spot VMs have, which an on-demand VM can take."),
        output("most_free_on_a_host", COUNT, "The most that one new VM could get without an eviction."),
    ];
    let attributes = vec![
        optional("gpu", Kind::Model, "Only this model or family."),
        optional("available", Kind::Bool, "Only those with a free GPU."),
        rows("models", "By name.", fields),
    ];
    let about = "The GPU models, and how many of each are free.";
    source(("gpu_models", EXAMPLE), about, attributes, |client, wanted| Box::pin(read_gpu_models(client, wanted)))
}

async fn read_gpu_models(client: &Client, wanted: &Object) -> Result<Object> {
    let mut models = list!(client, GpuServiceClient.list_gpu_models, ListGpuModelsRequest, models).await?;
    let gpus = list!(client, GpuServiceClient.list_gpus, ListGpusRequest, gpus).await?;
    let hosts = list!(client, HostServiceClient.list_hosts, ListHostsRequest, hosts).await?;
    let cordoned: HashSet<_> = hosts.iter().filter(|host| host.cordoned).map(|host| &host.name).collect();
    models.retain(|model| wanted["gpu"].is_null() || model.matches(wanted["gpu"].text()));
    let row = |model: GpuModel| {
        let (own, mut free) = (|| gpus.iter().filter(|gpu| gpu.model == model.name), HashMap::new());
        let available = own().filter(|gpu| gpu.state() == gpu::State::Free && !cordoned.contains(&gpu.host));
        available.for_each(|gpu| *free.entry(&gpu.host).or_insert(0) += 1);
        (!free.is_empty() || !wanted.flag("available")).then(|| {
            object! {
                "name": model.name.as_str(),
                "vram_mib": model.vram_mib,
                "generation": model.generation.as_str(),
                "gpus": own().count() as u32,
                "free_gpus": free.values().sum::<u32>(),
                "spot_gpus": own().filter(|gpu| gpu.spot).count() as u32,
                "most_free_on_a_host": free.values().copied().max().unwrap_or(0),
            }
        })
    };
    Ok(object! { "models": Vec::from_iter(models.into_iter().filter_map(row)) })
}

fn images() -> Source {
    let fields = vec![
        output("name", TEXT, "For a VM's `image`."),
        output("public", Kind::Bool, "Whether all tenants have it."),
        output("driver", TEXT, "`nvidia`, `amd` or null."),
        output("driver_version", TEXT, "Null until it has been built."),
        output("cuda_version", TEXT, "The newest that its driver runs."),
        output("kubernetes_version", TEXT, "Null unless its VMs can be nodes."),
        output("proprietary", Kind::Bool, "Whether it has closed software."),
    ];
    let attributes = vec![rows("images", "By name.", fields)];
    source(("images", EXAMPLE), "The images that the tenant may boot.", attributes, |client, _| {
        Box::pin(read_images(client))
    })
}

async fn read_images(client: &Client) -> Result<Object> {
    let images = list!(client, ImageServiceClient.list_images, ListImagesRequest, images).await?;
    let row = |image: Image| {
        let manifest = image.manifest.unwrap_or_default();
        object! {
            "name": image.name,
            "public": image.public,
            "driver": (manifest.driver() != manifest::Driver::NoDriver).then(|| manifest.driver().as_str_name().to_lowercase()),
            "driver_version": manifest.driver_version,
            "cuda_version": manifest.cuda_version,
            "kubernetes_version": manifest.kubernetes_version,
            "proprietary": manifest.proprietary,
        }
    };
    Ok(object! { "images": Vec::from_iter(images.into_iter().filter(|image| !image.forbidden).map(row)) })
}

fn offers() -> Source {
    let fields = vec![
        output("id", TEXT, "The offer's."),
        output("pool", TEXT, "For a VM's `pool`."),
        output("host", TEXT, "That lists it."),
        output("model", TEXT, "For a VM's `gpu`."),
        output("vram_mib", COUNT, "Of each GPU."),
        output("gpus", COUNT, "That the host lists."),
        output("free_gpus", COUNT, "Those that no VM has."),
        output("price", PRICE, "For each GPU-hour on demand. Null for one that has a schedule."),
        output("spot_floor", PRICE, "The least for a spot VM."),
        output("disk_price", PRICE, "For each GiB and month."),
        output("currency", TEXT, "Of those three."),
        output("nvlink", Kind::Bool, "By the host's own word."),
        output("reliability", Kind::Float, "From 0 to 1, once it has been measured."),
        output("end_time", TEXT, "If it has one."),
    ];
    let attributes = vec![
        optional("gpu", Kind::Gpu, "Which GPUs, and at least how many on one host, as `a6000x4`."),
        optional("min_vram", SIZE, "The least memory of each, such as `24G`."),
        optional("pool", Kind::Reference, "Only this pool's."),
        optional("spot", Kind::Bool, "Filter and sort by the spot floors."),
        optional("max_price", PRICE, "For each GPU-hour."),
        rows("offers", "One for each offer and host, the cheapest first.", fields),
    ];
    let about = "The offers on which the tenant could begin to rent now.";
    source(("offers", EXAMPLE), about, attributes, |client, wanted| Box::pin(read_offers(client, wanted)))
}

async fn read_offers(client: &Client, wanted: &Object) -> Result<Object> {
    let search = ListOffersRequest {
        gpu: wanted.text("gpu"),
        min_vram_mib: wanted["min_vram"].int(),
        pool: wanted.text("pool"),
        spot: wanted.flag("spot"),
        max_price_micros: wanted["max_price"].int(),
        ..ListOffersRequest::default()
    };
    let mut offers = list!(client, OfferServiceClient.list_offers, ListOffersRequest, offers, search).await?;
    offers.retain(|it| it.is_open && it.problem.is_empty() && (search.spot || it.schedule.is_empty()));
    let row = |it: Offer| {
        object! {
            "id": it.id,
            "pool": it.pool,
            "host": it.host,
            "model": it.model,
            "vram_mib": it.vram_mib,
            "gpus": it.gpus,
            "free_gpus": it.free_gpus,
            "price": it.schedule.is_empty().then_some(it.price_micros),
            "spot_floor": it.spot_floor_micros,
            "disk_price": it.disk_price_micros,
            "currency": it.currency,
            "nvlink": it.nvlink,
            "reliability": it.reliability,
            "end_time": it.end_time,
        }
    };
    Ok(object! { "offers": Vec::from_iter(offers.into_iter().map(row)) })
}

fn kubeconfig() -> Source {
    let attributes = vec![
        required("cluster", Kind::Reference, "One that is not attached."),
        optional("ttl", Kind::Seconds(600..=7 * 86_400), "`12h` by default."),
        output("content", TEXT, "The whole file.").sensitive(),
        output("host", TEXT, "This and the next three are for the kubernetes and helm providers."),
        output("tls_server_name", TEXT, "By it a controller passes the connection on.").sensitive(),
        output("cluster_ca_certificate", TEXT, "PEM."),
        output("token", TEXT, "A new one at each read.").sensitive(),
        output("expire_time", TEXT, "Of the token."),
    ];
    let (example, about) = (include_str!("../examples/kubeconfig.tf"), "Access to a cluster, for the provider's user.");
    source(("kubeconfig", example), about, attributes, |client, wanted| Box::pin(read_kubeconfig(client, wanted)))
}

async fn read_kubeconfig(client: &Client, wanted: &Object) -> Result<Object> {
    let request = CreateKubeconfigRequest { cluster: wanted.text("cluster"), ttl_s: wanted["ttl"].int() };
    let (issued, channel) =
        (call!(client, ClusterServiceClient.create_kubeconfig, request).await?, client.channel().await?);
    Ok(object! {
        "content": issued.file(channel.endpoint()),
        "host": format!("https://{}", channel.endpoint()),
        "tls_server_name": issued.tls_server_name,
        "cluster_ca_certificate": issued.certificate_authority,
        "token": issued.token,
        "expire_time": issued.expire_time,
    })
}
