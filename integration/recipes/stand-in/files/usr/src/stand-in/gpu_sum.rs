//! A tenant's program for the tests of suspending. It keeps a running checksum in its card's memory, and nowhere else.
//!
//! Each round mixes the round's number into every word of a block on the card, and prints that number. The program ends
//! once the file `stop` exists, or after the number of rounds that its argument gives. It then does all rounds again in
//! its own memory, and prints whether the two sums agree. Like a training script, it has a forked worker that has
//! inherited the driver's files, and it knows nothing of being frozen.

mod cuda;

use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs, thread};

const WORDS: usize = 1024;
/// The block begins with this text, for which a test searches the next tenant's card and the saved memory.
const SECRET: &[u8] = b"the weights of the first tenant.";
const ROUND_TIME: Duration = Duration::from_millis(200);

unsafe extern "C" {
    fn fork() -> c_int;
}

fn mix(block: &mut [u8], round: u32) {
    for (index, word) in block[SECRET.len()..].as_chunks_mut().0.iter_mut().enumerate() {
        *word = (u32::from_le_bytes(*word).wrapping_mul(31) ^ round).wrapping_add(index as u32).to_le_bytes();
    }
}

fn first_block() -> Vec<u8> {
    [SECRET, &[0; WORDS * 4]].concat()
}

/// Forks a worker that echoes what it is sent, and returns the connection to it.
fn fork_worker() -> io::Result<UnixStream> {
    let (parent, child) = UnixStream::pair()?;
    // SAFETY: the child only copies between descriptors, and then exits.
    if unsafe { fork() } == 0 {
        drop(parent);
        std::process::exit(io::copy(&mut &child, &mut &child).is_err().into());
    }
    Ok(parent)
}

fn run(max_rounds: u32) -> io::Result<bool> {
    let call = |name, arguments| {
        // SAFETY: each use below gives the call's arguments, with pointers to values that outlive it.
        match unsafe { cuda::call(c"libcuda.so.1", name, arguments) } {
            0 => Ok(()),
            code => Err(io::Error::other(format!("{name:?} failed with error {code}"))),
        }
    };
    let mut block = first_block();
    let mut context = 0usize;
    let mut on_card = 0usize;
    call(c"cuInit", [0; 3])?;
    call(c"cuCtxCreate_v2", [cuda::pointer_to(&mut context), 0, 0])?;
    call(c"cuMemAlloc_v2", [cuda::pointer_to(&mut on_card), block.len(), 0])?;
    call(c"cuMemcpyHtoD_v2", [on_card, block.as_ptr() as usize, block.len()])?;
    let mut worker = fork_worker()?;
    let mut rounds = 0;
    loop {
        call(c"cuMemcpyDtoH_v2", [block.as_mut_ptr() as usize, on_card, block.len()])?;
        if rounds == max_rounds || fs::exists("stop")? {
            break;
        }
        let mut echo = [0; 4];
        worker.write_all(&rounds.to_le_bytes())?;
        worker.read_exact(&mut echo)?;
        mix(&mut block, u32::from_le_bytes(echo));
        call(c"cuMemcpyHtoD_v2", [on_card, block.as_ptr() as usize, block.len()])?;
        block.fill(0);
        println!("round {rounds}");
        rounds += 1;
        thread::sleep(ROUND_TIME);
    }
    let mut expected = first_block();
    (0..rounds).for_each(|round| mix(&mut expected, round));
    Ok(block == expected)
}

fn main() -> io::Result<ExitCode> {
    let is_right = run(env::args().nth(1).and_then(|rounds| rounds.parse().ok()).unwrap_or(u32::MAX))?;
    println!("the sum is {}", if is_right { "right" } else { "wrong" });
    Ok(if is_right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
