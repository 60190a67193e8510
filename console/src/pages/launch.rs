//! The form for a new VM. The script asks for this page again as it is filled in, which brings the command and the preview.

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
use crate::visit::Visit;
use crate::web::Fields;
use crate::{Result, parts};

const CPU_ONLY: &str = "none";

/// One model in one pool.
#[derive(Default)]
struct Card {
    pool: String,
    model: String,
    kind: Kind,
    vram_mib: u32,
    gpus: u32,
    free: u32,
    /// Those that spot VMs have.
    spot: u32,
    /// `None` where it costs nothing.
    offer: Option<Offer>,
    /// Its pool is another party's.
    is_foreign: bool,
}

impl Card {
    /// With the prices that were shown, so that a VM never pays more.
    fn value(&self) -> String {
        let prices = self.offer.iter().flat_map(|it| [it.price_micros, it.spot_floor_micros]).map(decimal);
        Vec::from_iter([self.model.clone(), self.pool.clone()].into_iter().chain(prices)).join(" ")
    }

    /// With new prices it has a new id, and so is no longer the chosen one.
    fn render(&self, visit: &Visit, chosen: &str) -> Markup {
        html! {
            label.card id=(self.value().replace(' ', "-")) {
                input type="radio" name="card" value=(self.value()) checked[self.value() == chosen];
                b { (self.model) (parts::kind(self.kind)) }
                span { @if self.vram_mib > 0 { (format_mib(self.vram_mib)) " each, " } "in the pool " (self.pool) }
                span.gauge { progress max=(self.gpus) value=(self.free) {} (self.free) " of " (self.gpus) " free" }
                @if self.spot > 0 { small { (self.spot) " more can be taken from spot VMs" } }
                span.price {
                    @match &self.offer {
                        None => "Free of charge",
                        Some(offer) if offer.schedule.is_empty() => {
                            (visit.money(offer.price_micros)) " a GPU-hour" small { "spot from " (visit.money(offer.spot_floor_micros)) }
                        },
                        Some(offer) => { "Spot only, from " (visit.money(offer.spot_floor_micros)) small { (offer.schedule) } },
                    }
                }
                @if self.is_foreign { small { "Its provider can read the VM." } }
            }
        }
    }
}

async fn cards(visit: &Visit<'_>) -> Result<Vec<Card>> {
    let (client, tenant) = (&visit.client, &visit.status.tenant);
    let pools = list!(client, PoolServiceClient.list_pools, ListPoolsRequest, pools).await?;
    let search = ListOffersRequest::default();
    let offers = list!(client, OfferServiceClient.list_offers, ListOffersRequest, offers, search).await?;
    let provider = |name: &str| pools.iter().find(|pool| pool.name == name).map(|pool| pool.provider.as_str());
    // The cheapest comes last, and so stays.
    let listed = BTreeMap::from_iter(offers.iter().rev().map(|it| ((&it.host, &it.model), it)));
    let mut cards: BTreeMap<_, Card> = BTreeMap::new();
    for host in fleet::hosts(visit).await? {
        // The tenant "default" owns the operator's pool.
        let owner = provider(&host.pool).map(|name| if name.is_empty() { "default" } else { name });
        let is_foreign = owner != Some(tenant) && provider(&host.pool) != Some("");
        for gpu in &host.gpus {
            let offer = listed.get(&(&host.name, &gpu.model)).copied().filter(|_| owner != Some(tenant));
            if offer.map_or(is_foreign, |it| !it.is_open) {
                continue;
            }
            let key = (
                is_foreign,
                gpu.model.clone(),
                offer.map(|it| (it.price_micros, it.id.clone())),
                host.pool.clone(),
                gpu.kind,
            );
            let card = cards.entry(key).or_insert_with(|| Card {
                pool: host.pool.clone(),
                model: gpu.model.clone(),
                kind: gpu.kind(),
                vram_mib: gpu.vram_mib,
                offer: offer.cloned(),
                is_foreign,
                ..Card::default()
            });
            let takes_vms = host.state() == host::State::Ready;
            card.gpus += 1;
            card.free += u32::from(takes_vms && gpu.state() == State::Free);
            card.spot += u32::from(takes_vms && gpu.spot);
        }
    }
    Ok(cards.into_values().collect())
}

fn request_for(card: &str, form: &Fields) -> Result<CreateVmRequest> {
    let (words, spot) = (Vec::from_iter(card.split(' ')), form.given("spot").is_some());
    let word = |index: usize| words.get(index).copied();
    let count = form
        .given("count")
        .unwrap_or("1")
        .parse::<u32>()
        .map_err(|_| Status::invalid_argument("the count is a whole number"))?;
    Ok(CreateVmRequest {
        name: form.get("name").to_owned(),
        gpu: word(0).filter(|model| *model != CPU_ONLY).map(|model| format!("{model}x{count}")).unwrap_or_default(),
        pool: word(1).unwrap_or_default().to_owned(),
        max_price_micros: word(if spot { 3 } else { 2 }).map(parse_money).transpose()?,
        spot,
        queue: form.given("queue").is_some(),
        image: form.get("image").to_owned(),
        disk_mib: form.given("disk").map(parse_mib).transpose()?,
        ..CreateVmRequest::default()
    })
}

pub fn request(form: &Fields) -> Result<CreateVmRequest> {
    request_for(form.given("card").ok_or_else(|| Status::invalid_argument("choose a GPU"))?, form)
}

fn command(visit: &Visit, vm: &CreateVmRequest) -> String {
    let size = |mib: u32| if mib.is_multiple_of(1024) { format!("{}G", mib / 1024) } else { format!("{mib}M") };
    let (price, disk) =
        (vm.max_price_micros.map(decimal).unwrap_or_default(), vm.disk_mib.map(size).unwrap_or_default());
    let values = [
        ("", &vm.name),
        ("--gpu ", &vm.gpu),
        ("--pool ", &vm.pool),
        ("--max-price ", &price),
        ("--image ", &vm.image),
        ("--disk ", &disk),
    ];
    let values =
        values.into_iter().filter(|(_, it)| !it.is_empty()).map(|(flag, it)| format!(" {flag}{}", parts::word(it)));
    let flags = [(vm.spot, " --spot"), (vm.queue, " --queue")].map(|(is_set, flag)| if is_set { flag } else { "" });
    visit.command(&format!("vm create{}{}", String::from_iter(values), flags.concat()))
}

async fn preview(visit: &Visit<'_>, vm: Result<CreateVmRequest>) -> Result<String> {
    let preview =
        call!(visit.client, VmServiceClient.preview_vms, CreateVmsRequest { vm: Some(vm?), count: 1 }).await?;
    let Some(place) = preview.vms.first() else {
        return Ok(format!("It would wait in the queue: {}.", preview.waiting_for));
    };
    let Sizes { vcpus, memory_mib, disk_mib } = place.sizes.unwrap_or_default();
    let price = place
        .terms
        .as_ref()
        .map_or("free of charge".to_owned(), |it| format!("for {} an hour", visit.rounded(it.hourly_micros)));
    let evictions = if preview.evictions > 0 {
        format!(" Spot VMs that would be preempted: {}.", preview.evictions)
    } else {
        String::new()
    };
    let (memory, disk) = (format_mib(memory_mib), format_mib(disk_mib));
    Ok(format!(
        "It would start on {} with {vcpus} vCPUs, {memory} of memory, {disk} of disk and the image {}, {price}.{evictions}",
        place.host, place.image
    ))
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let (cards, form) = (cards(visit).await?, &visit.request.query);
    let images = list!(visit.client, ImageServiceClient.list_images, ListImagesRequest, images).await?;
    let keys = list!(visit.client, SshKeyServiceClient.list_ssh_keys, ListSshKeysRequest, ssh_keys).await?;
    // Never one that costs money, unless the visitor has chosen it.
    let usual = cards.iter().find(|it| it.free > 0 && it.offer.is_none()).map_or(CPU_ONLY.to_owned(), Card::value);
    let chosen = form.given("card").unwrap_or(&usual);
    let wanted = request_for(chosen, form);
    let outlook = match visit.is_member() {
        true => preview(visit, wanted.clone()).await,
        false => Err(Status::permission_denied("as a viewer you cannot launch a VM; an admin can make you a member")),
    };
    let body = html! {
        form.stack method="post" action=(visit.action("launch")) data-preview {
            (visit.proof())
            fieldset.cards {
                legend { "GPU" }
                @for card in &cards { (card.render(visit, chosen)) }
                label.card #card-none {
                    input type="radio" name="card" value=(CPU_ONLY) checked[chosen == CPU_ONLY];
                    b { "No GPU" } span { "For preparing data" } span.price { "Free of charge" }
                }
            }
            div.row {
                label { "GPUs" input type="number" name="count" min="1" max=(gpucloud_api::gpu::MAX_GPUS_PER_VM) value=(form.given("count").unwrap_or("1")); }
                label { "Name" input name="name" placeholder="made up" autocomplete="off" spellcheck="false" value=(form.get("name")); }
                label { "Image" select name="image" {
                    option value="" { "suited to the GPU" }
                    @for image in images.iter().filter(|it| !it.forbidden) { option selected[image.name == form.get("image")] { (image.name) } }
                } }
                label { "Disk" input name="disk" placeholder="automatic" autocomplete="off" value=(form.get("disk")); }
            }
            label.check { input type="checkbox" name="spot" checked[form.given("spot").is_some()]; "Spot: it may be preempted, with " (parts::duration(visit.status.spot_notice_s)) " of notice, and keeps its disk" }
            label.check { input type="checkbox" name="queue" checked[form.given("queue").is_some()]; "Wait in the queue if there is no room" }
            p #outlook.warning[outlook.is_err()] aria-live="polite" { (parts::sentence(outlook.as_deref().unwrap_or_else(|refusal| refusal.message()))) }
            div { @if let Ok(vm) = &wanted { (parts::command(&command(visit, vm))) } }
            div.row {
                button.primary disabled[!visit.is_member()] { "Launch" }
                @if keys.is_empty() && visit.is_member() { small { "To log in without gcloudctl, " a href=(visit.link("/access")) { "add an SSH key" } "." } }
            }
        }
    };
    Ok(Page::new("Launch a VM", body))
}
