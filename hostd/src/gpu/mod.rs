//! GPUs: what the machine has (`survey`), which of them the host offers and in what condition (`cards`), and the
//! child process that touches them (`worker`).

pub(crate) mod cards;
pub(crate) mod function_resets;
pub(crate) mod survey;
pub(crate) mod worker;

use gpucloud_api::link::HostGpu;
use gpucloud_api::v1::GpuModel;
use gpucloud_api::v1::gpu::Kind;

pub(crate) const MAX_GPUS_PER_HOST: u32 = 64;

/// GPUs that are not real, each a unit of its own, with their models.
pub(crate) fn make_fake_gpus(counted: &[(GpuModel, u32)], kind: Kind) -> impl Iterator<Item = (HostGpu, &GpuModel)> {
    let prefix = if kind == Kind::Emulated { "emu" } else { "sim" };
    let each = counted.iter().flat_map(|(model, count)| std::iter::repeat_n(model, *count as usize));
    each.enumerate().map(move |(index, model)| {
        let address = format!("{prefix}-{index:02}");
        let id = address.clone();
        let unit = address.clone();
        (HostGpu { id, unit, address, model: model.name.clone(), kind: kind.into(), ..HostGpu::default() }, model)
    })
}
