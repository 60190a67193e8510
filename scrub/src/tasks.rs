//! The check, the scrub, the probe and the benchmark of one card.

use std::time::{Duration, Instant};

use crate::failure::Failure;
use crate::memory::{Block, CELL_BYTES, Memory, Pattern};

const SMALLEST_BLOCK_BYTES: usize = 64 << 10;
/// The scrub passes over the memory this often: it marks, compares, zeroes and compares.
const PASSES: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub struct Coverage {
    pub scrubbed_bytes: usize,
    pub total_bytes: usize,
}

pub struct Timing {
    pub scrub: Duration,
    /// The time to allocate the same memory and set it four times with the driver's memset.
    pub baseline: Duration,
}

/// Proves that the card runs kernels and computes the right result.
pub fn check(memory: &impl Memory) -> Result<(), Failure> {
    let counter = allocate_small_block(memory)?;
    try_kernels(memory, counter)?;
    memory.free(counter)
}

/// Takes all the memory that the driver will give, and leaves it zeroed.
pub fn scrub(memory: &impl Memory) -> Result<Coverage, Failure> {
    let total_bytes = memory.total_bytes()?;
    // The counter and the first launch of each kernel need memory, so they come before all of it is taken.
    let counter = allocate_small_block(memory)?;
    try_kernels(memory, counter)?;
    let blocks = allocate_all(memory, total_bytes)?;
    mark_and_zero(memory, &blocks, counter)?;
    Ok(Coverage { scrubbed_bytes: blocks.iter().map(|block| block.bytes).sum(), total_bytes })
}

/// Marks a block, calls `pause`, and checks that the block still has its marks and that kernels still run.
pub fn probe(memory: &impl Memory, pause: impl FnOnce()) -> Result<(), Failure> {
    let counter = allocate_small_block(memory)?;
    let block = allocate_small_block(memory)?;
    memory.set_to_zero(counter)?;
    memory.fill(block, Pattern::Mark)?;
    memory.wait()?;
    pause();
    memory.compare(block, Pattern::Mark, counter)?;
    memory.wait()?;
    if memory.read_counter(counter)? != 0 {
        return Err(Failure::Driver("the card's memory has changed while the process was frozen".into()));
    }
    try_kernels(memory, counter)
}

/// Times the scrub and its baseline. Neither time includes making the context or freeing the memory.
pub fn bench(memory: &impl Memory) -> Result<Timing, Failure> {
    let total_bytes = memory.total_bytes()?;
    // The driver loads its memset at the first use, which should not count against the baseline.
    check(memory)?;

    let start = Instant::now();
    let blocks = allocate_all(memory, total_bytes)?;
    for _ in 0..PASSES {
        blocks.iter().try_for_each(|block| memory.set_to_zero(*block))?;
    }
    memory.wait()?;
    let baseline = start.elapsed();
    blocks.into_iter().try_for_each(|block| memory.free(block))?;

    let start = Instant::now();
    scrub(memory)?;
    Ok(Timing { scrub: start.elapsed(), baseline })
}

fn allocate_small_block(memory: &impl Memory) -> Result<Block, Failure> {
    memory.allocate(SMALLEST_BLOCK_BYTES)?.ok_or_else(|| Failure::Driver("the card has no free memory".into()))
}

/// Runs both kernels on a small block.
fn try_kernels(memory: &impl Memory, counter: Block) -> Result<(), Failure> {
    let sample = allocate_small_block(memory)?;
    mark_and_zero(memory, &[sample], counter)?;
    // A kernel that did nothing would also count no mismatches, so it must find some where there are some.
    if count_mismatches(memory, &[sample], Pattern::Mark, counter)? == 0 {
        return Err(Failure::Driver("a test kernel ran on the card and gave the wrong result".into()));
    }
    memory.free(sample)
}

/// Takes at most `total_bytes`, beyond which a driver might hand out the VM's own memory.
fn allocate_all(memory: &impl Memory, total_bytes: usize) -> Result<Vec<Block>, Failure> {
    let mut blocks = Vec::new();
    let mut left_bytes = total_bytes;
    let mut size = total_bytes.next_power_of_two();
    while size >= SMALLEST_BLOCK_BYTES {
        let block = if size <= left_bytes { memory.allocate(size)? } else { None };
        match block {
            Some(block) => {
                blocks.push(block);
                left_bytes -= size;
            }
            None => size /= 2,
        }
    }
    Ok(blocks)
}

/// The mark comes first, because zeros would also be read from memory that is not there. All blocks are written
/// before any is compared, so that the comparison reads the memory and not the card's cache.
fn mark_and_zero(memory: &impl Memory, blocks: &[Block], counter: Block) -> Result<(), Failure> {
    for pattern in [Pattern::Mark, Pattern::Zero] {
        blocks.iter().try_for_each(|block| memory.fill(*block, pattern))?;
        let mismatches = count_mismatches(memory, blocks, pattern, counter)?;
        if mismatches > 0 {
            let cause = format!("its memory does not read back as written (bad {CELL_BYTES}-byte cells: {mismatches})");
            return Err(Failure::Faulty(cause));
        }
    }
    Ok(())
}

fn count_mismatches(memory: &impl Memory, blocks: &[Block], pattern: Pattern, counter: Block) -> Result<u64, Failure> {
    memory.set_to_zero(counter)?;
    blocks.iter().try_for_each(|block| memory.compare(*block, pattern, counter))?;
    memory.wait()?;
    memory.read_counter(counter)
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    const CARD_BYTES: usize = 37 * SMALLEST_BLOCK_BYTES;
    const CELLS: usize = CARD_BYTES / CELL_BYTES;
    const SECRET: u64 = 7;

    #[derive(Clone, Copy, PartialEq)]
    enum Defect {
        None,
        /// The last cell always holds this value.
        Stuck(u64),
        /// The last cell's address reaches the cell before it.
        Aliased,
        KernelsDoNothing,
    }

    struct FakeCard {
        cells: RefCell<Vec<u64>>,
        taken_bytes: Cell<usize>,
        total_bytes: usize,
        defect: Defect,
    }

    impl FakeCard {
        fn new(defect: Defect) -> Self {
            Self { cells: vec![SECRET; CELLS].into(), taken_bytes: Cell::new(0), total_bytes: CARD_BYTES * 2, defect }
        }

        /// Calls `visit` with each cell of the block and the value that the pattern gives it.
        fn run_kernel(&self, block: Block, pattern: Pattern, mut visit: impl FnMut(&mut u64, u64)) {
            if self.defect == Defect::KernelsDoNothing {
                return;
            }
            let mut cells = self.cells.borrow_mut();
            let first = block.address as usize / CELL_BYTES;
            for index in first..first + block.bytes / CELL_BYTES {
                let reached = if self.defect == Defect::Aliased { index.min(CELLS - 2) } else { index };
                visit(&mut cells[reached], !(index as u64) & pattern.mask());
            }
            if let Defect::Stuck(value) = self.defect {
                cells[CELLS - 1] = value;
            }
        }
    }

    impl Memory for FakeCard {
        fn total_bytes(&self) -> Result<usize, Failure> {
            Ok(self.total_bytes)
        }

        fn allocate(&self, bytes: usize) -> Result<Option<Block>, Failure> {
            let address = self.taken_bytes.get();
            if address + bytes > CARD_BYTES {
                return Ok(None);
            }
            self.taken_bytes.set(address + bytes);
            Ok(Some(Block { address: address as u64, bytes }))
        }

        fn free(&self, block: Block) -> Result<(), Failure> {
            self.taken_bytes.set(self.taken_bytes.get() - block.bytes);
            Ok(())
        }

        fn set_to_zero(&self, block: Block) -> Result<(), Failure> {
            self.cells.borrow_mut()[block.address as usize / CELL_BYTES..][..block.bytes / CELL_BYTES].fill(0);
            Ok(())
        }

        fn fill(&self, block: Block, pattern: Pattern) -> Result<(), Failure> {
            self.run_kernel(block, pattern, |cell, value| *cell = value);
            Ok(())
        }

        fn compare(&self, block: Block, pattern: Pattern, counter: Block) -> Result<(), Failure> {
            let mut mismatches = 0;
            self.run_kernel(block, pattern, |cell, value| mismatches += u64::from(*cell != value));
            self.cells.borrow_mut()[counter.address as usize / CELL_BYTES] += mismatches;
            Ok(())
        }

        fn wait(&self) -> Result<(), Failure> {
            Ok(())
        }

        fn read_counter(&self, counter: Block) -> Result<u64, Failure> {
            Ok(self.cells.borrow()[counter.address as usize / CELL_BYTES])
        }
    }

    #[test]
    fn all_that_the_driver_gives_is_zeroed() {
        let card = FakeCard::new(Defect::None);
        let scrubbed_bytes = CARD_BYTES - SMALLEST_BLOCK_BYTES;
        assert_eq!(scrub(&card), Ok(Coverage { scrubbed_bytes, total_bytes: card.total_bytes }));
        assert!(card.cells.borrow().iter().all(|cell| *cell == 0));
    }

    #[test]
    fn no_more_is_taken_than_the_card_has() {
        let total_bytes = 3 * SMALLEST_BLOCK_BYTES;
        let card = FakeCard { total_bytes, ..FakeCard::new(Defect::None) };
        assert_eq!(scrub(&card), Ok(Coverage { scrubbed_bytes: total_bytes, total_bytes }));
    }

    #[test]
    fn one_bad_cell_makes_a_card_faulty() {
        for defect in [Defect::Stuck(SECRET), Defect::Stuck(0), Defect::Aliased] {
            assert!(matches!(scrub(&FakeCard::new(defect)), Err(Failure::Faulty(_))));
        }
    }

    #[test]
    fn kernels_that_do_nothing_pass_neither_the_check_nor_the_scrub() {
        assert_eq!(check(&FakeCard::new(Defect::None)), Ok(()));
        assert!(matches!(check(&FakeCard::new(Defect::KernelsDoNothing)), Err(Failure::Driver(_))));
        assert!(matches!(scrub(&FakeCard::new(Defect::KernelsDoNothing)), Err(Failure::Driver(_))));
    }
}
