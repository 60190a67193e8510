//! The last hour of each GPU's utilization, as the guests report it. A reconciler adds a sample at each interval.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use gpucloud_common::ids::VmId;

pub const SAMPLE_INTERVAL_S: u32 = 10;
const MAX_SAMPLES: usize = 3600 / SAMPLE_INTERVAL_S as usize;
/// Stands for a sample that the guest has not reported. The API shows this value as it is.
const NO_SAMPLE: i8 = -1;

/// The samples of one GPU in one VM.
#[derive(Clone, Default)]
pub struct GpuUseTrace {
    /// The utilization in percent, the oldest sample first.
    pub percents: VecDeque<i8>,
    /// How many of the latest samples in a row have been 0.
    idle_samples: u32,
}

impl GpuUseTrace {
    pub fn with_sample(mut self, percent: Option<u32>) -> Self {
        if self.percents.len() >= MAX_SAMPLES {
            self.percents.pop_front();
        }
        self.percents.push_back(percent.map_or(NO_SAMPLE, |percent| percent.min(100) as i8));
        self.idle_samples = if percent == Some(0) { self.idle_samples.saturating_add(1) } else { 0 };
        self
    }

    /// For how long the GPU has been idle, or `None` if the latest sample does not show it idle.
    pub fn idle_s(&self) -> Option<u32> {
        let intervals = self.idle_samples.checked_sub(1)?;
        Some(intervals.saturating_mul(SAMPLE_INTERVAL_S))
    }
}

/// All traces. The key has the VM as well as the GPU's address, so that a VM never sees the trace of an earlier VM.
#[derive(Default)]
pub struct GpuUseTraces(pub Mutex<HashMap<(VmId, String), GpuUseTrace>>);

impl GpuUseTraces {
    pub fn read<T>(&self, vm: &VmId, address: &str, read: impl FnOnce(&GpuUseTrace) -> T) -> Option<T> {
        self.0.lock().unwrap().get(&(vm.clone(), address.to_owned())).map(read)
    }

    /// For how long the VM has left that GPU idle.
    pub fn idle_s(&self, vm: &VmId, address: &str) -> Option<u32> {
        self.read(vm, address, GpuUseTrace::idle_s).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_keeps_an_hour_and_only_zeros_in_a_row_are_idle() {
        let after =
            |samples: &[Option<u32>]| samples.iter().copied().fold(GpuUseTrace::default(), GpuUseTrace::with_sample);
        let long = after(&[Some(0); 1000]);
        assert_eq!((long.percents.len(), long.idle_s()), (360, Some(9990)));
        assert_eq!([None, Some(900)].map(|last| after(&[Some(0), last]).idle_s()), [None; 2]);
        assert_eq!(after(&[None, Some(900), Some(0)]).percents, [-1, 100, 0]);
    }
}
