//! The Launch page, with the form for a new VM. While the user fills the form in, the script asks for this page again,
//! which updates the preview and the matching gcloudctl command.

use std::collections::BTreeMap;

use gpucloud_api::v1::gpu::{Kind, State};
use gpucloud_api::v1::image_service_client::ImageServiceClient;
use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::ssh_key_service_client::SshKeyServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::money::{decimal, parse_money};
use gpucloud_common::units::{format_mib, parse_mib};
use maud::{Markup, html};
use tonic::Status;

use super::{Page, fleet};
use crate::context::PageContext;
use crate::web::Fields;
use crate::{Result, widgets};

const CPU_ONLY: &str = "none";

/// One choice in the form: a GPU model in a pool, at one price.
#[derive(Default)]
struct GpuChoice {
    pool: String,
    model: String,
    kind: Kind,
    vram_mib: u32,
    gpus: u32,
    free: u32,
    /// How many of the GPUs are in spot VMs, which an on-demand VM can evict.
    spot: u32,
    /// The offer that sets the price, or `None` if the GPUs are free of charge.
    offer: Option<Offer>,
    /// Whether the pool belongs to another tenant.
    is_foreign: bool,
}

impl GpuChoice {
    /// Returns the radio button's value, `MODEL POOL [PRICE SPOT_FLOOR]`. It holds the prices that the user saw, so
    /// that the VM never pays more.
    fn value(&self) -> String {
        let prices = self.offer.iter().flat_map(|offer| [offer.price_micros, offer.spot_floor_micros]).map(decimal);
        Vec::from_iter([self.model.clone(), self.pool.clone()].into_iter().chain(prices)).join(" ")
    }

    /// The element's id includes the prices, so a choice whose prices change is no longer selected.
    fn render(&self, context: &PageContext, chosen: &str) -> Markup {
        html! {
            label.card id=(self.value().replace(' ', "-")) {
                input type="radio" name="card" value=(self.value()) checked[self.value() == chosen];
                b { (self.model) (widgets::gpu_kind_tag(self.kind)) }
                span {
                    @if self.vram_mib > 0 { (format_mib(self.vram_mib)) " each, " }
                    "in the pool " (self.pool)
                }
                span.gauge { progress max=(self.gpus) value=(self.free) {} (self.free) " of " (self.gpus) " free" }
                @if self.spot > 0 { small { (self.spot) " more can be taken from spot VMs" } }
                span.price {
                    @match &self.offer {
                        None => "Free of charge",
                        Some(offer) if offer.schedule.is_empty() => {
                            (context.format_money(offer.price_micros)) " a GPU-hour"
                            small { "spot from " (context.format_money(offer.spot_floor_micros)) }
                        },
                        Some(offer) => {
                            "Spot only, from " (context.format_money(offer.spot_floor_micros))
                            small { (offer.schedule) }
                        },
                    }
                }
                @if self.is_foreign { small { "The host's owner can read your VM's data." } }
            }
        }
    }
}

async fn list_choices(context: &PageContext<'_>) -> Result<Vec<GpuChoice>> {
    let client = &context.client;
    let tenant = &context.status.tenant;
    let pools = list!(client, PoolServiceClient.list_pools, ListPoolsRequest, pools).await?;
    let search = ListOffersRequest::default();
    let offers = list!(client, OfferServiceClient.list_offers, ListOffersRequest, offers, search).await?;
    let provider = |name: &str| pools.iter().find(|pool| pool.name == name).map(|pool| pool.provider.as_str());
    // The API lists the cheapest offer first. In reverse order it is inserted last, and so replaces the others.
    let listed = BTreeMap::from_iter(offers.iter().rev().map(|offer| ((&offer.host, &offer.model), offer)));
    let mut choices: BTreeMap<_, GpuChoice> = BTreeMap::new();
    for host in fleet::list_hosts(context).await? {
        // The tenant "default" owns the operator's pool.
        let owner = provider(&host.pool).map(|name| if name.is_empty() { "default" } else { name });
        let is_foreign = owner != Some(tenant) && provider(&host.pool) != Some("");
        for gpu in &host.gpus {
            let is_own = owner == Some(tenant);
            let offer = if is_own { None } else { listed.get(&(&host.name, &gpu.model)).copied() };
            let is_available = match offer {
                Some(offer) => offer.is_open,
                None => !is_foreign,
            };
            if !is_available {
                continue;
            }
            let key = (
                is_foreign,
                gpu.model.clone(),
                offer.map(|offer| (offer.price_micros, offer.id.clone())),
                host.pool.clone(),
                gpu.kind,
            );
            let choice = choices.entry(key).or_insert_with(|| GpuChoice {
                pool: host.pool.clone(),
                model: gpu.model.clone(),
                kind: gpu.kind(),
                vram_mib: gpu.vram_mib,
                offer: offer.cloned(),
                is_foreign,
                ..GpuChoice::default()
            });
            let takes_vms = host.state() == host::State::Ready;
            choice.gpus += 1;
            choice.free += u32::from(takes_vms && gpu.state() == State::Free);
            choice.spot += u32::from(takes_vms && gpu.spot);
        }
    }
    Ok(choices.into_values().collect())
}

/// Builds the request from the form and from `choice`, which is a [`GpuChoice::value`].
fn request_for(choice: &str, form: &Fields) -> Result<CreateVmRequest> {
    let spot = form.non_empty("spot").is_some();
    let words: Vec<_> = choice.split(' ').collect();
    let word = |index: usize| words.get(index).copied();
    let count = form
        .non_empty("count")
        .unwrap_or("1")
        .parse::<u32>()
        .map_err(|_| Status::invalid_argument("the number of GPUs must be a whole number"))?;
    Ok(CreateVmRequest {
        name: form.get("name").to_owned(),
        gpu: word(0).filter(|model| *model != CPU_ONLY).map(|model| format!("{model}x{count}")).unwrap_or_default(),
        pool: word(1).unwrap_or_default().to_owned(),
        max_price_micros: word(if spot { 3 } else { 2 }).map(parse_money).transpose()?,
        spot,
        queue: form.non_empty("queue").is_some(),
        image: form.get("image").to_owned(),
        disk_mib: form.non_empty("disk").map(parse_mib).transpose()?,
        ..CreateVmRequest::default()
    })
}

pub fn request(form: &Fields) -> Result<CreateVmRequest> {
    request_for(form.non_empty("card").ok_or_else(|| Status::invalid_argument("choose a GPU"))?, form)
}

/// Returns the gcloudctl command that makes the same request.
fn equivalent_command(context: &PageContext, vm: &CreateVmRequest) -> String {
    let format_size = |mib: u32| if mib.is_multiple_of(1024) { format!("{}G", mib / 1024) } else { format!("{mib}M") };
    let price = vm.max_price_micros.map(decimal).unwrap_or_default();
    let disk = vm.disk_mib.map(format_size).unwrap_or_default();
    let values = [
        ("", &vm.name),
        ("--gpu ", &vm.gpu),
        ("--pool ", &vm.pool),
        ("--max-price ", &price),
        ("--image ", &vm.image),
        ("--disk ", &disk),
    ];
    let mut arguments = "vm create".to_owned();
    for (flag, value) in values {
        if !value.is_empty() {
            arguments += &format!(" {flag}{}", widgets::shell_quote(value));
        }
    }
    if vm.spot {
        arguments += " --spot";
    }
    if vm.queue {
        arguments += " --queue";
    }
    context.cli_command(&arguments)
}

/// Says where the VM would run and what it would cost. "It" is the VM that the form above the sentence describes.
async fn describe_placement(context: &PageContext<'_>, vm: Result<CreateVmRequest>) -> Result<String> {
    let preview =
        call!(context.client, VmServiceClient.preview_vms, CreateVmsRequest { vm: Some(vm?), count: 1 }).await?;
    let Some(place) = preview.vms.first() else {
        return Ok(format!("It would wait in the queue: {}.", preview.waiting_for));
    };
    let Sizes { vcpus, memory_mib, disk_mib } = place.sizes.unwrap_or_default();
    let price = place.terms.as_ref().map_or("free of charge".to_owned(), |terms| {
        format!("for {} an hour", context.format_money_rounded(terms.hourly_micros))
    });
    let evictions = if preview.evictions > 0 {
        format!(" Spot VMs that would be preempted: {}.", preview.evictions)
    } else {
        String::new()
    };
    let memory = format_mib(memory_mib);
    let disk = format_mib(disk_mib);
    Ok(format!(
        "It would start on {} with {vcpus} vCPUs, {memory} of memory, {disk} of \
         disk and the image {}, {price}.{evictions}",
        place.host, place.image
    ))
}

/// Renders the fields below the choice of GPU, with the values that the user has entered so far.
fn settings_fields(context: &PageContext, form: &Fields, images: &[Image]) -> Markup {
    let max_gpus = gpucloud_api::gpu::MAX_GPUS_PER_VM;
    let count = form.non_empty("count").unwrap_or("1");
    let notice = widgets::format_duration_s(context.status.spot_notice_s);
    html! {
        div.row {
            label { "GPUs" input type="number" name="count" min="1" max=(max_gpus) value=(count); }
            label {
                "Name"
                input name="name" placeholder="automatic" autocomplete="off" spellcheck="false"
                    value=(form.get("name"));
            }
            label { "Image" select name="image" {
                option value="" { "suited to the GPU" }
                @for image in images.iter().filter(|image| !image.forbidden) {
                    option selected[image.name == form.get("image")] { (image.name) }
                }
            } }
            label { "Disk" input name="disk" placeholder="automatic" autocomplete="off" value=(form.get("disk")); }
        }
        label.check {
            input type="checkbox" name="spot" checked[form.non_empty("spot").is_some()];
            "Spot: the VM may be stopped with " (notice) " of notice to make room for another VM, and keeps its disk"
        }
        label.check {
            input type="checkbox" name="queue" checked[form.non_empty("queue").is_some()];
            "Wait in the queue if there is no room"
        }
    }
}

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    let choices = list_choices(context).await?;
    let form = &context.request.query;
    let images = list!(context.client, ImageServiceClient.list_images, ListImagesRequest, images).await?;
    let keys = list!(context.client, SshKeyServiceClient.list_ssh_keys, ListSshKeysRequest, ssh_keys).await?;
    // The default is never a choice that costs money.
    let first_free = choices.iter().find(|choice| choice.free > 0 && choice.offer.is_none());
    let default_choice = first_free.map_or(CPU_ONLY.to_owned(), GpuChoice::value);
    let chosen = form.non_empty("card").unwrap_or(&default_choice);
    let wanted = request_for(chosen, form);
    let placement = if context.is_member() {
        describe_placement(context, wanted.clone()).await
    } else {
        Err(Status::permission_denied("as a viewer you cannot launch a VM; an admin can make you a member"))
    };
    let body = html! {
        form.stack method="post" action=(context.action_url("launch")) data-preview {
            (context.post_fields())
            fieldset.cards {
                legend { "GPU" }
                @for choice in &choices { (choice.render(context, chosen)) }
                label.card #card-none {
                    input type="radio" name="card" value=(CPU_ONLY) checked[chosen == CPU_ONLY];
                    b { "No GPU" } span { "For preparing data" } span.price { "Free of charge" }
                }
            }
            (settings_fields(context, form, &images))
            p #outlook.warning[placement.is_err()] aria-live="polite" {
                (widgets::sentence(placement.as_deref().unwrap_or_else(|refusal| refusal.message())))
            }
            div { @if let Ok(vm) = &wanted { (widgets::copyable_command(&equivalent_command(context, vm))) } }
            div.row {
                button.primary disabled[!context.is_member()] { "Launch" }
                @if keys.is_empty() && context.is_member() {
                    small { "To log in without gcloudctl, " a href=(context.link("/access")) { "add an SSH key" } "." }
                }
            }
        }
    };
    Ok(Page::new("Launch a VM", body))
}
