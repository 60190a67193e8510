//! The map: one tile for each GPU, by host and NUMA node.

use std::collections::BTreeMap;

use gpucloud_api::v1::gpu::{Kind, State};
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use maud::{Markup, html};

use super::Page;
use crate::visit::Visit;
use crate::{Result, parts};

/// A shorter rest is a job that loads its data.
pub const IDLE_S: u32 = 300;
/// The style sheet has so many colours. Tenants beyond those with the most GPUs share a last one.
const TENANT_COLOURS: usize = 9;
const STATES: [&str; 8] = ["free", "used", "spot", "idle", "changing", "quarantined", "reclaimed", "unknown"];

pub async fn hosts(visit: &Visit<'_>) -> Result<Vec<Host>> {
    list!(visit.client, HostServiceClient.list_hosts, ListHostsRequest, hosts).await
}

/// One of [`STATES`].
fn condition(gpu: &Gpu) -> &'static str {
    match gpu.state() {
        State::Free => "free",
        State::Assigned if gpu.idle_s >= Some(IDLE_S) => "idle",
        State::Assigned if gpu.spot => "spot",
        State::Assigned => "used",
        State::Reserved | State::Resetting | State::Scrubbing => "changing",
        State::Quarantined => "quarantined",
        State::Reclaimed => "reclaimed",
        State::Unknown | State::Unspecified => "unknown",
    }
}

/// As far as the visitor may know.
pub fn holder(gpu: &Gpu) -> String {
    if gpu.holder_vm.is_empty() { gpu.vm.clone() } else { format!("{}/{}", gpu.holder_tenant, gpu.holder_vm) }
}

fn matches(host: &Host, word: &str) -> bool {
    let of_gpus =
        host.gpus.iter().flat_map(|gpu| [&*gpu.model, &gpu.holder_tenant, &gpu.holder_vm, &gpu.vm, condition(gpu)]);
    [&*host.name, &host.pool]
        .into_iter()
        .chain(host.labels.iter().map(String::as_str))
        .chain(of_gpus)
        .any(|it| it.contains(word))
}

/// Empty where tiles are coloured by state.
struct Palette<'a>(Vec<&'a str>);

impl<'a> Palette<'a> {
    fn by_tenant(gpus: impl Iterator<Item = &'a Gpu>) -> Self {
        let mut held: BTreeMap<&str, u32> = BTreeMap::new();
        gpus.filter(|gpu| !gpu.holder_tenant.is_empty())
            .for_each(|gpu| *held.entry(&gpu.holder_tenant).or_default() += 1);
        let mut tenants = Vec::from_iter(held.keys().copied());
        tenants.sort_by_key(|name| std::cmp::Reverse(held[name]));
        tenants.truncate(TENANT_COLOURS);
        // So that colours stay as counts change.
        tenants.sort();
        Self(tenants)
    }

    fn class(&self, gpu: &Gpu) -> String {
        match self.0.iter().position(|name| *name == gpu.holder_tenant) {
            _ if self.0.is_empty() || gpu.holder_tenant.is_empty() => condition(gpu).to_owned(),
            position => format!("t{}", position.unwrap_or(TENANT_COLOURS)),
        }
    }

    fn legend(&self, gpus: impl Iterator<Item = &'a Gpu>) -> Markup {
        let mut counts: BTreeMap<String, u32> = BTreeMap::new();
        gpus.for_each(|gpu| *counts.entry(self.class(gpu)).or_default() += 1);
        let tenants =
            self.0.iter().copied().chain(["others"]).enumerate().map(|(index, name)| (format!("t{index}"), name));
        html! {
            p.legend {
                @for (class, name) in STATES.map(|it| (it.to_owned(), it)).into_iter().chain(tenants) {
                    @if let Some(count) = counts.get(&class) { span { i class=(class) {} (name) " " b { (count) } } }
                }
            }
        }
    }
}

/// Thousands go on one page, so each byte counts.
fn block(link: &str, host: &Host, palette: &Palette) -> Markup {
    let mut nodes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    host.gpus.iter().for_each(|gpu| nodes.entry(gpu.numa_node).or_default().push(gpu));
    let mut models = Vec::from_iter(host.gpus.iter().map(|gpu| gpu.model.as_str()));
    models.dedup();
    let title = |gpu: &Gpu| format!("{} {} {}", gpu.address, condition(gpu), holder(gpu)).trim_end().to_owned();
    html! {
        a href=(link) {
            b { (host.name) }
            small { (models.join(", ")) (parts::kind(host.gpus.first().map_or(Kind::Real, Gpu::kind))) }
            p {
                @for (node, gpus) in nodes {
                    span data-node=[node] { @for gpu in gpus { i class=(palette.class(gpu)) title=(title(gpu)) {} } }
                }
            }
            @if host.state() != host::State::Ready { (parts::badge(host.state().as_str_name())) }
        }
    }
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let (all, query) = (hosts(visit).await?, &visit.request.query);
    let (filter, by_tenant) = (query.get("q").to_lowercase(), query.get("colour") == "tenant");
    let shown =
        Vec::from_iter(all.iter().filter(|host| filter.split_whitespace().take(8).all(|word| matches(host, word))));
    let gpus = || shown.iter().flat_map(|host| &host.gpus);
    let palette = if by_tenant { Palette::by_tenant(gpus()) } else { Palette(Vec::new()) };
    let body = html! {
        form.row data-preview {
            (visit.session_fields())
            label { "Filter" input type="search" name="q" value=(filter) placeholder="host, model, tenant, state"; }
            @if visit.is_operator() {
                label { "Colour by" select name="colour" { option { "state" } option selected[by_tenant] { "tenant" } } }
            }
            noscript { button { "Show" } }
            small { (parts::plural(gpus().count() as u32, "GPU")) " on " (parts::plural(shown.len() as u32, "host")) }
        }
        (palette.legend(gpus()))
        @if all.is_empty() {
            div.empty { (parts::advice("There is no host yet. To add one, give a token from this to `gpucloudd host --join`:", "gcloudctl join-token create --role host")) }
        } @else if shown.is_empty() {
            div.empty { "No host matches. Try fewer words." }
        }
        div.fleet { @for host in &shown { (block(&visit.link(&format!("/hosts/{}", host.name)), host, &palette)) } }
    };
    Ok(Page::new("Fleet", body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_are_grouped_by_numa_node_and_a_hosts_own_words_stay_text() {
        let gpu = |(node, address): (u32, &str)| Gpu {
            numa_node: Some(node),
            address: address.into(),
            state: State::Free.into(),
            ..Gpu::default()
        };
        let host = Host { gpus: [(1, "a"), (0, "\"><b>"), (1, "c")].map(gpu).into(), ..Host::default() };
        let tile = |address: &str| format!(r#"<i class="free" title="{address} free"></i>"#);
        let expected = format!(
            r#"<span data-node="0">{}</span><span data-node="1">{}{}</span>"#,
            tile("&quot;&gt;&lt;b&gt;"),
            tile("a"),
            tile("c")
        );
        assert!(block("/", &host, &Palette(Vec::new())).0.contains(&expected));
    }
}
