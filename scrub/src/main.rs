//! Takes all the memory that each GPU's driver will give, overwrites it and reads it back. It prints how many MiB that
//! was, a line for each GPU.
//!
//! It is a program apart from the agent because that one is static, and so cannot load the driver's library.

mod driver;

use std::process::ExitCode;

use driver::Driver;

const MIB: usize = 1 << 20;
const LARGEST_BLOCK: usize = 1024 * MIB;
const SMALLEST_BLOCK: usize = 64 << 10;
const READ_BYTES: usize = 32 * MIB;
const EXIT_FAULTY: u8 = 3;

/// One GPU's. Addresses are the device's.
trait Memory {
    /// `None` if there is not that much left.
    fn allocate(&self, bytes: usize) -> Result<Option<u64>, String>;
    fn fill(&self, address: u64, value: u8, bytes: usize) -> Result<(), String>;
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), String>;
}

#[derive(Debug, PartialEq, Eq)]
enum Failure {
    Driver(String),
    Faulty(String),
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self::Driver(cause)
    }
}

/// Returns the number of bytes. It takes at most `total`, beyond which a driver might hand out the host's memory.
fn scrub(memory: &impl Memory, total: usize) -> Result<usize, Failure> {
    let (mut blocks, mut size, mut taken) = (Vec::new(), LARGEST_BLOCK, 0);
    while size >= SMALLEST_BLOCK {
        match if taken + size <= total { memory.allocate(size)? } else { None } {
            Some(address) => {
                blocks.push((address, size));
                taken += size;
            }
            None => size /= 2,
        }
    }
    let mut buffer = vec![0; READ_BYTES.min(total)];
    // A mark first, since zeros would also be read from memory that is not there.
    for value in [0xa5, 0] {
        blocks.iter().try_for_each(|(address, size)| memory.fill(*address, value, *size))?;
        let expected = vec![value; buffer.len()];
        for (address, size) in &blocks {
            for offset in (0..*size).step_by(buffer.len()) {
                let (at, length) = (address + offset as u64, expected.len().min(size - offset));
                memory.read(at, &mut buffer[..length])?;
                if buffer[..length] != expected[..length] {
                    return Err(Failure::Faulty(format!("its memory near {at:#x} does not read back as written")));
                }
            }
        }
    }
    Ok(taken)
}

fn run(api: &str) -> Result<(), Failure> {
    let driver = Driver::load(api)?;
    for index in 0..driver.count()? {
        println!("{}", scrub(&driver, driver.select(index)?)? / MIB);
    }
    Ok(())
}

fn main() -> ExitCode {
    let (code, cause) = match run(&std::env::args().nth(1).unwrap_or_default()) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Driver(cause)) => (1, cause),
        Err(Failure::Faulty(cause)) => (EXIT_FAULTY, cause),
    };
    eprintln!("{cause}");
    ExitCode::from(code)
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    struct Card {
        cells: RefCell<Vec<u8>>,
        taken: Cell<usize>,
        stuck: Option<(usize, u8)>,
    }

    impl Memory for Card {
        fn allocate(&self, bytes: usize) -> Result<Option<u64>, String> {
            let fits = self.taken.get() + bytes <= self.cells.borrow().len();
            Ok(fits.then(|| self.taken.replace(self.taken.get() + bytes) as u64))
        }

        fn fill(&self, address: u64, value: u8, bytes: usize) -> Result<(), String> {
            self.cells.borrow_mut()[address as usize..][..bytes].fill(value);
            self.stuck.inspect(|(cell, value)| self.cells.borrow_mut()[*cell] = *value);
            Ok(())
        }

        fn read(&self, address: u64, into: &mut [u8]) -> Result<(), String> {
            into.copy_from_slice(&self.cells.borrow()[address as usize..][..into.len()]);
            Ok(())
        }
    }

    #[test]
    fn all_that_the_driver_gives_is_zeroed_and_one_stuck_byte_is_a_fault() {
        let bytes = 37 * MIB + SMALLEST_BLOCK;
        let card = |stuck| Card { cells: vec![7; bytes].into(), taken: Cell::new(0), stuck };
        let sound = card(None);
        assert_eq!(scrub(&sound, 40 * MIB), Ok(bytes));
        assert!(*sound.cells.borrow() == vec![0; bytes]);
        assert_eq!(scrub(&card(None), 3 * MIB), Ok(3 * MIB));
        for stuck in [(bytes - 1, 7), (33 * MIB, 0)] {
            assert!(matches!(scrub(&card(Some(stuck)), 40 * MIB), Err(Failure::Faulty(_))));
        }
    }
}
