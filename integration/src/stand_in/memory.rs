//! A stand-in card's memory. It is kept as runs of equal words, so that 192 GiB take no room.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each key is the address at which a run starts, and its value is the word that fills the run.
pub struct Memory(BTreeMap<u64, u32>);

impl Memory {
    pub fn zeroed() -> Self {
        Self(BTreeMap::from([(0, 0)]))
    }

    pub fn read(&self, address: u64) -> u32 {
        *self.0.range(..=address).next_back().expect("a run starts at 0").1
    }

    pub fn fill(&mut self, range: Range<u64>, word: u32) {
        let following = self.read(range.end);
        self.0.retain(|start, _| !(range.start..=range.end).contains(start));
        if range.start == 0 || self.read(range.start) != word {
            self.0.insert(range.start, word);
        }
        if following != word {
            self.0.insert(range.end, following);
        }
    }

    pub fn is_all(&self, range: Range<u64>, word: u32) -> bool {
        self.read(range.start) == word && self.0.range(range).all(|(_, other)| *other == word)
    }

    /// Returns whether the word is anywhere in the memory.
    pub fn contains(&self, word: u32) -> bool {
        self.0.values().any(|other| *other == word)
    }
}
