//! What guests have said of their GPUs' use in the last hour. It lasts one term.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use gpucloud_common::ids::VmId;

pub const INTERVAL_S: u32 = 10;
const SAMPLES: usize = 3600 / INTERVAL_S as usize;

#[derive(Clone, Default)]
pub struct Trace {
    /// -1 where the guest said nothing.
    pub percents: VecDeque<i8>,
    /// How many samples in a row have been 0.
    idle: u32,
}

impl Trace {
    pub fn with(mut self, percent: Option<u32>) -> Self {
        self.percents.drain(..self.percents.len().saturating_sub(SAMPLES - 1));
        self.percents.push_back(percent.map_or(-1, |percent| percent.min(100) as i8));
        Self { idle: if percent == Some(0) { self.idle.saturating_add(1) } else { 0 }, ..self }
    }

    pub fn idle_s(&self) -> Option<u32> {
        self.idle.checked_sub(1).map(|intervals| intervals.saturating_mul(INTERVAL_S))
    }
}

/// By the VM and the GPU's address, so that no VM gets another's.
#[derive(Default)]
pub struct Traces(pub Mutex<HashMap<(VmId, String), Trace>>);

impl Traces {
    pub fn read<T>(&self, vm: VmId, address: &str, read: impl FnOnce(&Trace) -> T) -> Option<T> {
        self.0.lock().unwrap().get(&(vm, address.to_owned())).map(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_keeps_an_hour_and_only_zeros_in_a_row_are_idle() {
        let after = |samples: &[Option<u32>]| samples.iter().copied().fold(Trace::default(), Trace::with);
        let long = after(&[Some(0); 1000]);
        assert_eq!((long.percents.len(), long.idle_s()), (360, Some(9990)));
        assert_eq!([None, Some(900)].map(|last| after(&[Some(0), last]).idle_s()), [None; 2]);
        assert_eq!(after(&[None, Some(900), Some(0)]).percents, [-1, 100, 0]);
    }
}
