//! The data sources. Each has a schema, and a function that reads its outputs from the API.

use std::collections::{HashMap, HashSet};

use futures_util::future::LocalBoxFuture;
use gpucloud_api::v1::cluster_service_client::ClusterServiceClient;
use gpucloud_api::v1::gpu_service_client::GpuServiceClient;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::image_service_client::ImageServiceClient;
use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call, list};

use crate::kind::{COUNT, Kind, PRICE, SIZE, TEXT};
use crate::object;
use crate::operation::Result;
use crate::schema::{Attribute, Schema, optional, output, required};
use crate::value::Object;

const EXAMPLE: &str = include_str!("../examples/lookup.tf");

type Read = for<'a> fn(&'a Client, &'a Object) -> LocalBoxFuture<'a, Result<Object>>;

pub struct DataSource {
    pub schema: Schema,
    /// Takes the normalized arguments, and returns the normalized outputs.
    pub read: Read,
}

fn declare(
    name: &'static str,
    description: &'static str,
    example: &'static str,
    mut attributes: Vec<Attribute>,
    read: Read,
) -> DataSource {
    attributes.push(optional("tenant", Kind::Reference, "The tenant to read in. Defaults to the provider's tenant."));
    DataSource { schema: Schema { name, description, example, attributes }, read }
}

fn output_list(name: &'static str, description: &'static str, fields: Vec<Attribute>) -> Attribute {
    output(name, Kind::list_of(Kind::Record(fields)), description)
}

pub fn all() -> Vec<DataSource> {
    vec![gpu_models(), images(), offers(), kubeconfig()]
}

fn gpu_models() -> DataSource {
    let fields = vec![
        output("name", TEXT, "The model's name, for a VM's `gpu`."),
        output("vram_mib", COUNT, "The memory of each GPU, in MiB."),
        output("generation", TEXT, "The GPU's architecture, such as `Ampere`."),
        output("gpus", COUNT, "The number of these GPUs on the hosts that the tenant can see."),
        output("free_gpus", COUNT, "The number of these GPUs that no VM has."),
        output("spot_gpus", COUNT, "The number of these GPUs in spot VMs, which an on-demand VM can evict."),
        output("most_free_on_a_host", COUNT, "The most GPUs that one new VM could get without an eviction."),
    ];
    let attributes = vec![
        optional("gpu", Kind::Model, "Lists only this model or family."),
        optional("available", Kind::Bool, "Lists only the models that have a free GPU."),
        output_list("models", "The matching models, sorted by name.", fields),
    ];
    let description = "The GPU models, and how many of each are free.";
    declare("gpu_models", description, EXAMPLE, attributes, |client, wanted| Box::pin(read_gpu_models(client, wanted)))
}

async fn read_gpu_models(client: &Client, wanted: &Object) -> Result<Object> {
    let mut models = list!(client, GpuServiceClient.list_gpu_models, ListGpuModelsRequest, models).await?;
    let gpus = list!(client, GpuServiceClient.list_gpus, ListGpusRequest, gpus).await?;
    let hosts = list!(client, HostServiceClient.list_hosts, ListHostsRequest, hosts).await?;
    let cordoned: HashSet<_> = hosts.iter().filter(|host| host.cordoned).map(|host| &host.name).collect();
    models.retain(|model| wanted["gpu"].is_null() || model.matches(wanted["gpu"].text()));
    let mut rows = Vec::new();
    for model in models {
        let of_model: Vec<_> = gpus.iter().filter(|gpu| gpu.model == model.name).collect();
        let mut free_by_host = HashMap::new();
        for gpu in &of_model {
            if gpu.state() == gpu::State::Free && !cordoned.contains(&gpu.host) {
                *free_by_host.entry(&gpu.host).or_insert(0) += 1;
            }
        }
        if free_by_host.is_empty() && wanted.flag("available") {
            continue;
        }
        rows.push(object! {
            "name": model.name.as_str(),
            "vram_mib": model.vram_mib,
            "generation": model.generation.as_str(),
            "gpus": of_model.len() as u32,
            "free_gpus": free_by_host.values().sum::<u32>(),
            "spot_gpus": of_model.iter().filter(|gpu| gpu.spot).count() as u32,
            "most_free_on_a_host": free_by_host.values().copied().max().unwrap_or(0),
        });
    }
    Ok(object! { "models": rows })
}

fn images() -> DataSource {
    let fields = vec![
        output("name", TEXT, "The image's name, for a VM's `image`."),
        output("public", Kind::Bool, "Whether all tenants can use the image."),
        output("driver", TEXT, "The image's GPU driver: `nvidia`, `amd` or null."),
        output("driver_version", TEXT, "The driver's version. Null until the image has been built."),
        output("cuda_version", TEXT, "The newest CUDA version that the driver supports."),
        output("kubernetes_version", TEXT, "The Kubernetes version. Null if the image's VMs cannot be nodes."),
        output("proprietary", Kind::Bool, "Whether the image contains proprietary software."),
    ];
    let attributes = vec![output_list("images", "The images, sorted by name.", fields)];
    let description = "The images that the tenant may boot.";
    declare("images", description, EXAMPLE, attributes, |client, _| Box::pin(read_images(client)))
}

async fn read_images(client: &Client) -> Result<Object> {
    let images = list!(client, ImageServiceClient.list_images, ListImagesRequest, images).await?;
    let row = |image: Image| {
        let manifest = image.manifest.unwrap_or_default();
        let driver = match manifest.driver() {
            manifest::Driver::NoDriver => None,
            driver => Some(driver.as_str_name().to_lowercase()),
        };
        object! {
            "name": image.name,
            "public": image.public,
            "driver": driver,
            "driver_version": manifest.driver_version,
            "cuda_version": manifest.cuda_version,
            "kubernetes_version": manifest.kubernetes_version,
            "proprietary": manifest.proprietary,
        }
    };
    Ok(object! { "images": Vec::from_iter(images.into_iter().filter(|image| !image.forbidden).map(row)) })
}

fn offers() -> DataSource {
    let fields = vec![
        output("id", TEXT, "The offer's id."),
        output("pool", TEXT, "The offer's pool, for a VM's `pool`."),
        output("host", TEXT, "The host that has the GPUs."),
        output("model", TEXT, "The GPU model, for a VM's `gpu`."),
        output("vram_mib", COUNT, "The memory of each GPU, in MiB."),
        output("gpus", COUNT, "The number of GPUs that the host offers."),
        output("free_gpus", COUNT, "The number of those GPUs that no VM has."),
        output(
            "price",
            PRICE,
            "The on-demand price for each GPU-hour. Null for an offer with a schedule, which is only for spot VMs.",
        ),
        output("spot_floor", PRICE, "The least that a spot VM pays for each GPU-hour."),
        output("disk_price", PRICE, "The price for each GiB-month of disk."),
        output("currency", TEXT, "The currency of the prices."),
        output("nvlink", Kind::Bool, "Whether the GPUs have NVLink, as the host reports."),
        output("reliability", Kind::Float, "The host's reliability, from 0 to 1. Null until it has been measured."),
        output("end_time", TEXT, "When the offer ends, if it has an end."),
    ];
    let attributes = vec![
        optional("gpu", Kind::Gpu, "The GPU model, and how many one host must have, such as `a6000x4`."),
        optional("min_vram", SIZE, "The least memory that each GPU must have, such as `24G`."),
        optional("pool", Kind::Reference, "Lists only this pool's offers."),
        optional("spot", Kind::Bool, "Filters and sorts by `spot_floor`, instead of `price`."),
        optional("max_price", PRICE, "The highest price for each GPU-hour."),
        output_list("offers", "One entry for each offer and host, the cheapest first.", fields),
    ];
    let description = "The offers under which the tenant could rent GPUs now.";
    declare("offers", description, EXAMPLE, attributes, |client, wanted| Box::pin(read_offers(client, wanted)))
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
    offers.retain(|offer| offer.is_open && offer.problem.is_empty() && (search.spot || offer.schedule.is_empty()));
    let row = |offer: Offer| {
        object! {
            "id": offer.id,
            "pool": offer.pool,
            "host": offer.host,
            "model": offer.model,
            "vram_mib": offer.vram_mib,
            "gpus": offer.gpus,
            "free_gpus": offer.free_gpus,
            "price": offer.schedule.is_empty().then_some(offer.price_micros),
            "spot_floor": offer.spot_floor_micros,
            "disk_price": offer.disk_price_micros,
            "currency": offer.currency,
            "nvlink": offer.nvlink,
            "reliability": offer.reliability,
            "end_time": offer.end_time,
        }
    };
    Ok(object! { "offers": Vec::from_iter(offers.into_iter().map(row)) })
}

fn kubeconfig() -> DataSource {
    let attributes = vec![
        required("cluster", Kind::Reference, "The cluster's name or id. It must not be an attached cluster."),
        optional("ttl", Kind::Seconds(600..=7 * 86_400), "How long the credentials work. Defaults to `12h`."),
        output("content", TEXT, "The whole kubeconfig file.").sensitive(),
        output("host", TEXT, "The API server's URL, for the kubernetes and helm providers."),
        output(
            "tls_server_name",
            TEXT,
            "The TLS server name, by which a controller routes the connection to the \
             cluster. For the kubernetes and helm providers.",
        )
        .sensitive(),
        output(
            "cluster_ca_certificate",
            TEXT,
            "The cluster's CA certificate in PEM, for the kubernetes and helm providers.",
        ),
        output("token", TEXT, "The bearer token, for the kubernetes and helm providers. Each read issues a new token.")
            .sensitive(),
        output("expire_time", TEXT, "When the token expires."),
    ];
    let example = include_str!("../examples/kubeconfig.tf");
    let description = "Credentials for a Kubernetes cluster, for the user that the provider signs in as.";
    declare("kubeconfig", description, example, attributes, |client, wanted| Box::pin(read_kubeconfig(client, wanted)))
}

async fn read_kubeconfig(client: &Client, wanted: &Object) -> Result<Object> {
    let request = CreateKubeconfigRequest { cluster: wanted.text("cluster"), ttl_s: wanted["ttl"].int() };
    let issued = call!(client, ClusterServiceClient.create_kubeconfig, request).await?;
    let channel = client.channel().await?;
    Ok(object! {
        "content": issued.file(channel.endpoint()),
        "host": format!("https://{}", channel.endpoint()),
        "tls_server_name": issued.tls_server_name,
        "cluster_ca_certificate": issued.certificate_authority,
        "token": issued.token,
        "expire_time": issued.expire_time,
    })
}
