//! Overwrites a card's memory through its largest BAR, and reads it back.
//!
//! A BAR that is as large as the memory may still be a small window, or may lead nowhere until a driver has set the
//! card up. Zeros read from such a BAR would prove nothing, so each MiB must first hold a mark of its own.

use std::arch::asm;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gpucloud_common::units::format_mib;
use serde::{Deserialize, Serialize};

use super::access::{Mapping, OpenCard};

const MIB: usize = 1 << 20;
const WORD: usize = size_of::<u64>();
const MAX_THREADS: usize = 8;

#[derive(Debug, Serialize, Deserialize)]
pub struct BarScrub {
    /// The card's memory according to the catalogue. Any memory that is found beyond it is scrubbed too.
    pub vram_mib: u32,
    /// Whether to read all memory back, and not only the word of each MiB that held its mark. Reads cross the bus one
    /// word at a time, and take a hundred times as long as writes.
    pub read_all: bool,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BarScrubbed {
    Zeroed {
        mib: u32,
        took: Duration,
    },
    /// Only this many MiB behind the BAR behave as memory, which is too little.
    Reached(u32),
    /// The scrub was not tried, for this reason.
    NeedsDriver(String),
}

impl BarScrub {
    pub fn perform(&self, card: &OpenCard) -> Result<BarScrubbed> {
        let (bar, bytes) = card.bar_sizes().into_iter().enumerate().max_by_key(|(_, bytes)| *bytes).unwrap_or_default();
        let bar_mib = (bytes / MIB) as u32;
        if bar_mib < self.vram_mib {
            let sizes = format!("{} of {}", format_mib(bar_mib), format_mib(self.vram_mib));
            return Ok(BarScrubbed::NeedsDriver(format!("its largest BAR covers {sizes}")));
        }
        let map = |bytes| card.map_memory(bar, bytes).context("cannot map its BAR");
        // Mapping 128 GiB takes 256 MiB of page tables, which a BAR that leads nowhere is not worth.
        if count_distinct_mib(&map(MIB)?) == 0 {
            return Ok(BarScrubbed::Reached(0));
        }
        self.scrub(&map(bytes)?)
    }

    /// A card has less memory than its name says: its firmware keeps the top 64 to 384 MiB, and no tenant can reach
    /// those either. A BAR may therefore fall short by a hundredth.
    fn min_reachable_mib(&self) -> usize {
        (self.vram_mib - self.vram_mib / 100) as usize
    }

    fn scrub(&self, memory: &impl Memory) -> Result<BarScrubbed> {
        let started = Instant::now();
        let reachable_mib = count_distinct_mib(memory);
        if reachable_mib < self.min_reachable_mib() {
            return Ok(BarScrubbed::Reached(reachable_mib as u32));
        }
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        in_parallel(threads, reachable_mib, |mib| {
            memory.zero(mib);
            Ok(())
        })?;
        let checked_bytes = if self.read_all { MIB } else { WORD };
        in_parallel(threads, reachable_mib, |mib| {
            match (mib * MIB..).take(checked_bytes).step_by(WORD).find(|offset| memory.read(*offset) != 0) {
                Some(offset) => bail!("its memory at {offset:#x} does not read back as written"),
                None => Ok(()),
            }
        })?;
        Ok(BarScrubbed::Zeroed { mib: reachable_mib as u32, took: started.elapsed() })
    }
}

/// A card's memory. Offsets are in bytes, and a write has reached the card when its call returns.
trait Memory: Sync {
    fn mib(&self) -> usize;
    fn read(&self, offset: usize) -> u64;
    fn write(&self, offset: usize, value: u64);
    /// Zeroes the MiB of that number.
    fn zero(&self, mib: usize);
}

/// Counts the MiB from the start that are distinct memory, up to the first MiB that is not.
fn count_distinct_mib(memory: &impl Memory) -> usize {
    // The seed is new each time, so that nothing that a tenant has left can pass for a mark.
    let seed = u64::from_le_bytes(gpucloud_common::ids::random()) | 1 << 63;
    let mark = |mib: usize| memory.write(mib * MIB, seed ^ mib as u64);
    let holds = |mib: usize| memory.read(mib * MIB) == seed ^ mib as u64;
    let is_new_memory = |mib: &usize| {
        mark(*mib);
        holds(*mib) && holds(0)
    };
    let marked = (0..memory.mib()).take_while(is_new_memory).count();
    // A window that wraps around has just overwritten the first mark.
    mark(0);
    (0..marked).take_while(|mib| holds(*mib)).count()
}

/// Does the work for each MiB below `end`, on this thread and as many others as make up `threads`.
fn in_parallel(threads: usize, end: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let share = |first: usize| (first..end).step_by(threads).try_for_each(&work);
    thread::scope(|scope| {
        let running: Vec<_> = (1..threads).map(|first| scope.spawn(move || share(first))).collect();
        share(0)?;
        running.into_iter().try_for_each(|thread| thread.join().expect("the work does not panic"))
    })
}

impl Memory for Mapping {
    fn mib(&self) -> usize {
        self.bytes() / MIB
    }

    fn read(&self, offset: usize) -> u64 {
        Mapping::read(self, offset)
    }

    fn write(&self, offset: usize, value: u64) {
        Mapping::write(self, offset, value);
        // SAFETY: the fence only empties the CPU's write-combining buffers.
        unsafe { asm!("mfence", options(nostack, preserves_flags)) }
    }

    /// Streaming stores fill whole 64-byte lines, which the CPU sends to the card as single bursts.
    fn zero(&self, mib: usize) {
        let start: *mut u128 = self.address(mib * MIB, MIB / size_of::<u128>());
        // SAFETY: the MiB is aligned and inside the mapping, and the loop writes nothing else.
        unsafe {
            asm!(
                "pxor {zeros}, {zeros}",
                "2:",
                "movntdq [{at}], {zeros}",
                "movntdq [{at} + 16], {zeros}",
                "movntdq [{at} + 32], {zeros}",
                "movntdq [{at} + 48], {zeros}",
                "add {at}, 64",
                "cmp {at}, {end}",
                "jne 2b",
                "mfence",
                at = inout(reg) start => _,
                end = in(reg) start.wrapping_byte_add(MIB),
                zeros = out(xmm_reg) _,
                options(nostack),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Mutex;

    use super::*;

    const TENANTS_DATA: u64 = 7;

    /// A BAR over a tenant's data.
    struct Card {
        bar_mib: usize,
        /// Gives the MiB of memory behind a MiB of the BAR, if there is one.
        decode: fn(usize) -> Option<usize>,
        /// Each MiB's first word, and the value of all its other words.
        cells: Mutex<BTreeMap<usize, [u64; 2]>>,
        stuck: Option<usize>,
    }

    fn card(bar_mib: usize, decode: fn(usize) -> Option<usize>) -> Card {
        let cells = (0..bar_mib).filter_map(decode).map(|mib| (mib, [TENANTS_DATA; 2])).collect();
        Card { bar_mib, decode, cells: Mutex::new(cells), stuck: None }
    }

    impl Card {
        fn change(&self, mib: usize, change: impl FnOnce(&mut [u64; 2])) {
            if let Some(cell) = (self.decode)(mib) {
                self.cells.lock().unwrap().entry(cell).and_modify(change);
            }
        }
    }

    impl Memory for Card {
        fn mib(&self) -> usize {
            self.bar_mib
        }

        fn read(&self, offset: usize) -> u64 {
            if self.stuck == Some(offset) {
                return TENANTS_DATA;
            }
            let word = usize::from(!offset.is_multiple_of(MIB));
            (self.decode)(offset / MIB).map_or(0, |cell| self.cells.lock().unwrap()[&cell][word])
        }

        fn write(&self, offset: usize, value: u64) {
            self.change(offset / MIB, |cell| cell[0] = value);
        }

        fn zero(&self, mib: usize) {
            self.change(mib, |cell| *cell = [0; 2]);
        }
    }

    fn scrub(card: &Card, vram_mib: u32) -> BarScrubbed {
        BarScrub { vram_mib, read_all: false }.scrub(card).unwrap()
    }

    #[test]
    fn all_memory_is_zeroed_even_beyond_what_the_catalogue_says() {
        let card = card(4, |mib| (mib < 3).then_some(mib));
        assert!(matches!(scrub(&card, 2), BarScrubbed::Zeroed { mib: 3, .. }));
        assert!(card.cells.lock().unwrap().values().all(|cell| *cell == [0; 2]));
    }

    #[test]
    fn an_h100_is_scrubbed_although_its_firmware_keeps_the_top_of_its_memory() {
        let h100 = card(128 << 10, |mib| (mib < 81_559).then_some(mib));
        assert!(matches!(scrub(&h100, 80 << 10), BarScrubbed::Zeroed { mib: 81_559, .. }));
        assert_eq!(scrub(&h100, 94 << 10), BarScrubbed::Reached(81_559));
    }

    #[test]
    fn a_bar_that_reads_zeros_or_wraps_around_does_not_count() {
        assert_eq!(scrub(&card(4, |_| None), 4), BarScrubbed::Reached(0));
        assert_eq!(scrub(&card(4, |mib| Some(mib % 2)), 4), BarScrubbed::Reached(2));
    }

    #[test]
    fn one_word_that_keeps_its_content_is_a_failure() {
        let card = Card { stuck: Some(MIB + 0x50), ..card(4, Some) };
        let error = BarScrub { vram_mib: 4, read_all: true }.scrub(&card).unwrap_err();
        assert!(error.to_string().contains("at 0x100050"));
    }
}
