//! Freezes CUDA processes into their own memory, and restores them, through the driver's checkpoint calls.
//!
//! A process goes from running to locked to checkpointed, and back the same way. Both tasks first ask for each
//! process's state, so they can be repeated after a failure.

use std::ffi::{c_int, c_uint};

use crate::driver::open_libcuda;
use crate::failure::{Failure, check_call};

const RUNNING: c_int = 0;
const LOCKED: c_int = 1;
const CHECKPOINTED: c_int = 2;
/// A lock waits for the process's queued work, and fails if that takes longer than this.
const LOCK_TIMEOUT_MS: u64 = 30_000;

/// The old and the new UUID of a card.
pub type CardPair = [[u8; 16]; 2];
/// Each call takes 64 bytes of arguments, of which those that it does not name must be zero.
type Call = unsafe extern "C" fn(pid: c_int, arguments: *mut [u64; 8]) -> c_int;

pub struct Checkpoints {
    state: unsafe extern "C" fn(c_int, *mut c_int) -> c_int,
    lock: Call,
    checkpoint: Call,
    restore: Call,
    unlock: Call,
}

/// Parses two UUIDs as nvidia-smi writes them, with `=` between them.
pub fn parse_pair(text: &str) -> Option<CardPair> {
    let parse = |uuid: &str| u128::from_str_radix(&uuid.strip_prefix("GPU-")?.replace('-', ""), 16).ok();
    let (old, new) = text.split_once('=')?;
    Some([parse(old)?.to_be_bytes(), parse(new)?.to_be_bytes()])
}

fn call(function: Call, verb: &str, pid: c_int, [first, second]: [u64; 2]) -> Result<(), Failure> {
    let mut arguments = [first, second, 0, 0, 0, 0, 0, 0];
    // SAFETY: the arguments have the size that the call takes, and any pointer among them outlives the call.
    check_call(&format!("{verb} the process {pid}"), unsafe { function(pid, &mut arguments) })
}

impl Checkpoints {
    pub fn load() -> Result<Self, Failure> {
        let library = open_libcuda()?;
        // SAFETY: the types are those of cuda.h.
        unsafe {
            let init: unsafe extern "C" fn(c_uint) -> c_int = library.function(c"cuInit")?;
            check_call("start", init(0))?;
            Ok(Self {
                state: library.function(c"cuCheckpointProcessGetState")?,
                lock: library.function(c"cuCheckpointProcessLock")?,
                checkpoint: library.function(c"cuCheckpointProcessCheckpoint")?,
                restore: library.function(c"cuCheckpointProcessRestore")?,
                unlock: library.function(c"cuCheckpointProcessUnlock")?,
            })
        }
    }

    fn state(&self, pid: c_int) -> Result<c_int, Failure> {
        let mut state = RUNNING;
        // SAFETY: the pointer is to a value that outlives the call.
        check_call(&format!("reach the process {pid}"), unsafe { (self.state)(pid, &mut state) })?;
        match state {
            RUNNING | LOCKED | CHECKPOINTED => Ok(state),
            _ => Err(Failure::Driver(format!("the driver has given the process {pid} up; end that process"))),
        }
    }

    /// Calls `step` for each process that is in `state`. A failure for one process does not hold up the others.
    fn for_each_in(
        &self,
        state: c_int,
        pids: &[c_int],
        step: impl Fn(c_int) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let outcomes: Vec<_> =
            pids.iter().map(|pid| if self.state(*pid)? == state { step(*pid) } else { Ok(()) }).collect();
        outcomes.into_iter().collect()
    }

    /// All processes are locked before any is frozen, since one may wait for another's work.
    pub fn freeze(&self, pids: &[c_int]) -> Result<(), Failure> {
        self.for_each_in(RUNNING, pids, |pid| call(self.lock, "lock", pid, [LOCK_TIMEOUT_MS, 0]))?;
        self.for_each_in(LOCKED, pids, |pid| call(self.checkpoint, "freeze", pid, [0, 0]))
    }

    pub fn thaw(&self, pids: &[c_int], pairs: &[CardPair]) -> Result<(), Failure> {
        let has_new_cards = pairs.iter().any(|[old, new]| old != new);
        let arguments = if has_new_cards { [pairs.as_ptr() as u64, pairs.len() as u64] } else { [0, 0] };
        let restored = self.for_each_in(CHECKPOINTED, pids, |pid| call(self.restore, "restore", pid, arguments));
        let unlocked = self.for_each_in(LOCKED, pids, |pid| call(self.unlock, "unlock", pid, [0, 0]));
        restored.and(unlocked)
    }
}
