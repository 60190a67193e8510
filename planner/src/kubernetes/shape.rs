//! What a node is, or would be once it had joined.

use std::collections::BTreeMap;

use gpucloud_api::link::HostGpu;
use gpucloud_api::link::node_order::PodNetwork;
use gpucloud_api::v1::{GpuModel, Sizes};
use gpucloud_state::store::node::Reach;
use gpucloud_state::store::{Cluster, Host, Node, NodePool, Vm};
use gpucloud_state::{State, gpu_resource};

use super::address::{dial, serving_vm};
use super::demand::Shape;
use super::objects::{Amounts, Taint};
use super::version::check_skew;
use crate::images;

/// The kubelet's default.
const MAX_PODS: f64 = 110.0;
/// What the guest's kernel and the kubelet leave of it.
const USABLE_MEMORY: f64 = 0.95;
const MIB: f64 = 1_048_576.0;

/// Without its settings or its pool.
pub fn joining(state: &State, cluster: &Cluster, has_network_add_on: bool) -> Node {
    let reach = match serving_vm(state, cluster) {
        Some(_) => Reach::Private,
        None if dial(state, cluster).bridge.is_empty() => Reach::Published,
        None => Reach::Lan,
    };
    let pod_network = match (cluster.is_attached(), has_network_add_on) {
        (false, _) => PodNetwork::Routed,
        (true, true) => PodNetwork::AddOn,
        (true, false) => PodNetwork::Local,
    };
    Node { cluster_id: cluster.id.clone(), reach: reach.into(), pod_network: pod_network.into(), ..Node::default() }
}

/// The pool's next VM, without its id, its name and its owner.
pub fn node_of(state: &State, cluster: &Cluster, pool: &NodePool, has_network_add_on: bool) -> Vm {
    let (pool_id, pool_name, settings) = (pool.id.clone(), pool.name.clone(), pool.settings.clone());
    let node = Some(Node { pool_id, pool_name, settings, ..joining(state, cluster, has_network_add_on) }.into());
    let vm = Vm { tenant_id: cluster.tenant_id.clone(), spec: pool.spec.clone(), node, ..Vm::default() };
    Vm { image: (!vm.takes_any_image()).then(|| images::choice(state, &vm.spec().image)), ..vm }
}

/// Each host that it could go to, with a GPU of each model that it could get there.
fn prospects<'a>(
    state: &'a State,
    vm: &'a Vm,
) -> impl Iterator<Item = (&'a Host, Option<(&'a HostGpu, &'a GpuModel)>)> {
    let wanted = vm.spec().gpu();
    state.fleet.hosts.all().filter(|host| state.pool_of(host).is_asked_by(vm)).flat_map(move |host| {
        let inventory = host.inventory();
        let with_enough = |model: &'a GpuModel| {
            let gpu = inventory
                .gpus
                .iter()
                .filter(|gpu| gpu.model == model.name)
                .nth(wanted.count.checked_sub(1)? as usize)?;
            (wanted.accepts(model) && images::suits(vm, model)).then_some(Some((gpu, model)))
        };
        let options: Vec<_> =
            inventory.models.iter().filter_map(with_enough).chain((wanted.count == 0).then_some(None)).collect();
        options.into_iter().map(move |gpu| (host, gpu))
    })
}

/// Fails if any image that a new VM could get is of the wrong version for the cluster.
pub fn check_images(state: &State, vm: &Vm, version: &str) -> Result<(), String> {
    if let Some(image) = &vm.image {
        return check_skew(image, version);
    }
    let kinds: BTreeMap<_, _> =
        prospects(state, vm).map(|it| (it.1.map(|(gpu, _)| (&gpu.model, gpu.kind)), it)).collect();
    kinds.into_values().try_for_each(|(host, gpu)| {
        let addresses = Vec::from_iter(gpu.map(|(gpu, _)| gpu.address.clone()));
        check_skew(&images::default_for(state, vm, &host.id, &addresses), version)
    })
}

fn shape(vm: &Vm, model: Option<&GpuModel>, sizes: Sizes) -> Shape {
    let pair = |label: &str| label.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()));
    let own = vm.node_labels(model);
    let labels =
        ["kubernetes.io/os=linux", "kubernetes.io/arch=amd64"].into_iter().chain(own.iter().map(String::as_str));
    let taint = |text: &String| {
        let (rest, effect) = text.rsplit_once(':')?;
        let (key, value) = pair(rest).unwrap_or((rest.to_owned(), String::new()));
        Some(Taint { key, value, effect: effect.to_owned() })
    };
    let room = [
        ("pods", MAX_PODS),
        ("cpu", sizes.vcpus.into()),
        ("memory", f64::from(sizes.memory_mib) * MIB * USABLE_MEMORY),
        ("ephemeral-storage", f64::from(sizes.disk_mib) * MIB),
    ];
    let gpus = model.map(|model| (gpu_resource(model), (vm.spec().gpu().count * vm.node().replicas()).into()));
    Shape {
        labels: labels.filter_map(pair).collect(),
        taints: vm.node().settings().taints.iter().filter_map(taint).collect(),
        room: Amounts::from_iter(room.into_iter().chain(gpus).map(|(resource, amount)| (resource.to_owned(), amount))),
    }
}

/// One if it has its place, and else one for each model that it could get, with the largest sizes that go with that.
pub fn shapes_of(state: &State, vm: &Vm) -> Vec<Shape> {
    if !vm.host_id.is_empty() && vm.gpus.len() == vm.spec().gpu().count as usize {
        return vec![shape(vm, state.model_of(vm), vm.sizes())];
    }
    let (spec, mut largest) = (vm.spec(), BTreeMap::<_, (_, Sizes)>::new());
    for (host, gpu) in prospects(state, vm) {
        let [share, base] =
            [host.inventory().share_per_gpu, host.inventory().base_sizes].map(Option::unwrap_or_default);
        let model = gpu.map(|(_, model)| model);
        let (_, most) = largest.entry(model.map(|it| &it.name)).or_insert((model, Sizes::default()));
        let size = |asked: Option<u32>, field: fn(&Sizes) -> u32| {
            let default =
                Some(field(&share).saturating_mul(spec.gpu().count)).filter(|it| *it > 0).unwrap_or(field(&base));
            asked.unwrap_or(default.max(field(most)))
        };
        *most = Sizes {
            vcpus: size(spec.vcpus, |it| it.vcpus),
            memory_mib: size(spec.memory_mib, |it| it.memory_mib),
            disk_mib: size(spec.disk_mib, |it| it.disk_mib),
        };
    }
    largest.into_values().map(|(model, sizes)| shape(vm, model, sizes)).collect()
}
