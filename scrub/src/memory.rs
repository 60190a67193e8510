//! The operations on one card's memory that the check and the scrub need. The driver implements them, and so does the
//! tests' fake card.

use crate::failure::Failure;

/// The kernels read and write memory in cells of this size.
pub const CELL_BYTES: usize = 16;

/// A piece of a card's memory. The address is the card's, and means nothing in this process.
#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    /// Each cell holds a value that is derived from its address.
    Mark,
    Zero,
}

impl Pattern {
    /// The kernels compute the mark and keep these bits of it.
    pub fn mask(self) -> u64 {
        match self {
            Self::Mark => u64::MAX,
            Self::Zero => 0,
        }
    }
}

/// `set_to_zero`, `fill` and `compare` only queue their work, which the card does in order.
pub trait Memory {
    fn total_bytes(&self) -> Result<usize, Failure>;
    /// Returns `None` if there is not that much left.
    fn allocate(&self, bytes: usize) -> Result<Option<Block>, Failure>;
    fn free(&self, block: Block) -> Result<(), Failure>;
    /// Uses the driver's own memset, not our kernel.
    fn set_to_zero(&self, block: Block) -> Result<(), Failure>;
    fn fill(&self, block: Block, pattern: Pattern) -> Result<(), Failure>;
    /// Adds the number of cells that differ from the pattern to the first eight bytes of `counter`.
    fn compare(&self, block: Block, pattern: Pattern, counter: Block) -> Result<(), Failure>;
    /// Returns once the card has done all queued work.
    fn wait(&self) -> Result<(), Failure>;
    fn read_counter(&self, counter: Block) -> Result<u64, Failure>;
}
