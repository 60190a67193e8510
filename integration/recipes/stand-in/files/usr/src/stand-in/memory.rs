//! One card's memory: what the process has allocated, and how the bytes are reached.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use crate::card::{self, MEMORY_MIB, Mapping, PLAIN_MEMORY_MIB, Registers};

/// Like a real driver, this one keeps the top of the memory to itself.
const RESERVED_BYTES: u64 = 300 << 20;
const ALIGNMENT: u64 = 512;

const ADDRESS: usize = 0x20;
const LENGTH: usize = 0x28;
const VALUE: usize = 0x30;
const COMMAND: usize = 0x34;
const RESULT: usize = 0x38;
const FILL: u32 = 1;
const COMPARE: u32 = 2;

/// How the process reaches the card's bytes.
enum Access {
    /// A server's card fills and compares ranges on command. It cannot copy, so each fill is noted for a restore.
    Commands(Registers),
    Plain(Mapping),
    /// The process is frozen. For a plain card, this has a copy of each allocation.
    Released(Vec<Vec<u8>>),
}

/// Offsets count from the start of the card's memory. Only one process at a time may use a card's memory.
pub struct Memory {
    access: Access,
    /// A real process holds the driver's files open, which is how the agent finds it.
    node: Option<File>,
    pub uuid: String,
    pub total_bytes: u64,
    reserved_bytes: u64,
    /// The length of the allocation at each offset.
    allocations: BTreeMap<u64, u64>,
    /// The card cannot add, so the counters of the compare kernel are kept here, by their offset.
    counters: BTreeMap<u64, u64>,
    /// The offset, length and value of each fill so far.
    fills: Vec<(u64, u64, u32)>,
}

impl Memory {
    pub fn open(address: &str) -> io::Result<Self> {
        let (access, total_mib, reserved_bytes) = if card::is_plain(address) {
            (Access::Plain(Mapping::new(address, 0, (PLAIN_MEMORY_MIB as usize) << 20)?), PLAIN_MEMORY_MIB, 0)
        } else {
            let registers = Registers::open(address)?;
            let total_mib = registers.read(MEMORY_MIB);
            (Access::Commands(registers), total_mib, RESERVED_BYTES)
        };
        Ok(Self {
            access,
            node: File::open("/dev/nvidiactl").ok(),
            uuid: card::uuid(address).unwrap_or_default(),
            total_bytes: u64::from(total_mib) << 20,
            reserved_bytes,
            allocations: BTreeMap::new(),
            counters: BTreeMap::new(),
            fills: Vec::new(),
        })
    }

    /// Returns a range of a plain card.
    pub fn plain_bytes(&mut self, offset: u64, bytes: u64) -> Option<&mut [u8]> {
        let Access::Plain(mapping) = &self.access else { return None };
        assert!(offset + bytes <= self.total_bytes);
        // SAFETY: the range is inside the mapping, which lasts as long as this borrow.
        Some(unsafe { std::slice::from_raw_parts_mut((mapping.base + offset as usize) as *mut u8, bytes as usize) })
    }

    /// Copies the allocations into the process, and lets go of the card. Their bytes stay on the card.
    pub fn release(&mut self) {
        let allocations = self.allocations.clone();
        let copy = |(offset, bytes)| Some(self.plain_bytes(offset, bytes)?.to_vec());
        let copies = allocations.into_iter().filter_map(copy).collect();
        self.access = Access::Released(copies);
        self.node = None;
    }

    /// Puts the allocations onto the card at `address`.
    pub fn restore(&mut self, address: &str) -> io::Result<()> {
        let Self { access, node, uuid, .. } = Self::open(address)?;
        let Access::Released(copies) = std::mem::replace(&mut self.access, access) else { panic!("it is not frozen") };
        self.node = node;
        self.uuid = uuid;
        for (offset, copy) in self.allocations.clone().into_keys().zip(copies) {
            self.plain_bytes(offset, copy.len() as u64).expect("the new card is plain too").copy_from_slice(&copy);
        }
        for (offset, bytes, value) in &self.fills {
            self.run(FILL, *offset, *bytes, *value);
        }
        Ok(())
    }

    fn usable_bytes(&self) -> u64 {
        self.total_bytes.saturating_sub(self.reserved_bytes)
    }

    pub fn free_bytes(&self) -> u64 {
        self.usable_bytes() - self.allocations.values().sum::<u64>()
    }

    /// Takes the first gap that is large enough.
    pub fn allocate(&mut self, bytes: u64) -> Option<u64> {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let mut offset = 0;
        for (start, length) in &self.allocations {
            if offset + bytes <= *start {
                break;
            }
            offset = start + length;
        }
        if offset + bytes > self.usable_bytes() {
            return None;
        }
        self.allocations.insert(offset, bytes);
        Some(offset)
    }

    pub fn free(&mut self, offset: u64) -> bool {
        self.allocations.remove(&offset).is_some()
    }

    pub fn is_allocated(&self, offset: u64, bytes: u64) -> bool {
        self.allocations.range(..=offset).next_back().is_some_and(|(start, length)| offset + bytes <= start + length)
    }

    pub fn fill(&mut self, offset: u64, bytes: u64, value: u32) {
        self.counters.retain(|counter, _| !(offset..offset + bytes).contains(counter));
        if let Some(range) = self.plain_bytes(offset, bytes) {
            return range.chunks_exact_mut(4).for_each(|word| word.copy_from_slice(&value.to_le_bytes()));
        }
        self.fills.push((offset, bytes, value));
        self.run(FILL, offset, bytes, value);
    }

    pub fn holds(&mut self, offset: u64, bytes: u64, value: u32) -> bool {
        match self.plain_bytes(offset, bytes) {
            Some(range) => range.chunks_exact(4).all(|word| word == value.to_le_bytes()),
            None => self.run(COMPARE, offset, bytes, value) == 0,
        }
    }

    pub fn add_to_counter(&mut self, offset: u64, count: u64) {
        *self.counters.entry(offset).or_default() += count;
    }

    /// A server's card can only compare. A range that lacks the last value filled reads as that value's opposite.
    pub fn read(&mut self, offset: u64, into: &mut [u8]) {
        if into.len() == size_of::<u64>() {
            return into.copy_from_slice(&self.counters.get(&offset).unwrap_or(&0).to_le_bytes());
        }
        if let Some(range) = self.plain_bytes(offset, into.len() as u64) {
            return into.copy_from_slice(range);
        }
        let last_filled = self.fills.last().map_or(0, |(.., value)| *value);
        let is_intact = self.holds(offset, into.len() as u64, last_filled);
        let word = if is_intact { last_filled } else { !last_filled }.to_le_bytes();
        for chunk in into.chunks_mut(word.len()) {
            chunk.copy_from_slice(&word[..chunk.len()]);
        }
    }

    /// Gives a server's card a command, and returns the result.
    fn run(&self, command: u32, offset: u64, bytes: u64, value: u32) -> u32 {
        let Access::Commands(registers) = &self.access else { panic!("the card takes no commands") };
        for (register, number) in [(ADDRESS, offset), (LENGTH, bytes)] {
            registers.write(register, number as u32);
            registers.write(register + 4, (number >> 32) as u32);
        }
        registers.write(VALUE, value);
        registers.write(COMMAND, command);
        registers.read(RESULT)
    }
}
